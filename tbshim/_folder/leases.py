"""Leases: small files that say that a process is still using a run or a stream.

File locks alone cannot say so. GPFS keeps `flock` within a node, and Lustre releases a dead node's
locks late. So a lease names its process, which decides on the same host. From another host, its
heartbeat does. Inodes are not trusted, since on a FUSE mount they may change at each look.
"""

import contextlib
import enum
import fcntl
import json
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from tbshim._base.reporter import report_background_error
from tbshim._folder.storage import formats
from tbshim._folder.storage.files import replacing
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.machine import Machine
from tbshim._folder.storage.processes import ProcessId, this_host

# A busy node misses a beat or two. A restart waits for this many, so they are few.
_MISSED_BEATS = 5
# A lock that is still held is a sign of life, so that holder gets three times as long.
_MISSED_BEATS_IF_LOCKED = 15
# A heartbeat that we have seen change vouches for its holder until the next one is overdue.
_FRESH_BEATS = 2
# Removing a file takes milliseconds. If the disk hangs, the lease expires by itself.
_RELEASE_SECONDS = 2


class LeaseState(enum.Enum):
    """Who holds a lease. The names of the last two are stored in it."""

    FREE = enum.auto()
    UNDECIDED = enum.auto()  # on another host, and neither heard from nor silent for long yet
    FINISHING = enum.auto()  # a sync, or any process that is ending the run
    LIVE = enum.auto()  # a process that may go on for weeks

    @property
    def is_worth_waiting_for(self) -> bool:
        return self in (LeaseState.UNDECIDED, LeaseState.FINISHING)


@dataclass
class _Content:
    """What a lease file holds."""

    host: str
    process: ProcessId
    trainer: ProcessId | None  # if the holder is a side process that works for one
    state: LeaseState
    heartbeat_seconds: float
    token: str  # tells this lease from any other of the same name
    locked_at: str | None  # the file's real path, if its file system has locks

    def to_bytes(self) -> bytes:
        stored = {
            "host": self.host,
            "process": self.process,
            "trainer": self.trainer or [],
            "holder": self.state.name,
            "beat": self.heartbeat_seconds,
            "token": self.token,
            "locked_at": self.locked_at,
        }
        return json.dumps(stored).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "_Content":
        stored = json.loads(content)
        trainer = None
        if stored["trainer"]:
            trainer = ProcessId(*stored["trainer"])
        return cls(
            host=stored["host"],
            process=ProcessId(*stored["process"]),
            trainer=trainer,
            state=LeaseState[stored["holder"]],
            heartbeat_seconds=stored["beat"],
            token=stored.get("token", ""),
            locked_at=stored.get("locked_at"),
        )


class _Heartbeat(NamedTuple):
    """The latest heartbeat that this process has seen of another host's lease."""

    modified: float  # the file's time, by that host's clock
    first_seen: float  # by our monotonic clock
    is_change: bool  # we had seen an earlier one


# By real path. Closing any descriptor of a file drops a process's POSIX lock on it, so only the
# Lease object itself reads its file.
_ours: dict[str, Machine] = {}
_heartbeats: dict[Path, _Heartbeat] = {}
_trainer: ProcessId | None = None


class Lease:
    """A lease that this process holds until `release`. The constructor may raise OSError.

    One that nobody else `can_take` is written again if another process removes it as abandoned.
    One that `is_trainers` holds until the trainer ends, even if its side process dies.
    """

    def __init__(
        self,
        folder: LogFolder,
        path: Path,
        state: LeaseState = LeaseState.LIVE,
        can_take: bool = True,
        is_trainers: bool = False,
    ) -> None:
        self.state = state
        self._can_be_taken = can_take
        self._process = _trainer if is_trainers and _trainer else ProcessId.of(os.getpid())
        self._folder = folder
        self._path = path
        self._real_path = os.path.realpath(path)
        self._token = secrets.token_hex(8)
        # The one at `path` is last. Earlier ones have been moved with their folder, or deleted.
        self._files: list[IO[bytes]] = []
        # First, or another thread could take the file for abandoned.
        _ours[self._real_path] = folder.machine
        try:
            self._write()
        except OSError:
            _ours.pop(self._real_path, None)
            raise
        self._last_beat = time.monotonic()
        self._is_lost = False
        self._queue = folder.machine.queue("a lease", report_background_error)
        self._queue.put(self._beat)

    def is_lost(self) -> bool:
        """Return whether another process has taken this one for dead, and the lease from it."""
        if self._has_stood_still():  # else the last beat has just looked
            self._look()
        return self._is_lost

    def change_state(self, state: LeaseState) -> None:
        """Tell other processes that the holder is now in another state."""
        self.state = state
        self._queue.put(self._rewrite).wait(_RELEASE_SECONDS)

    def release(self) -> None:
        self._queue.put(self._remove).wait(_RELEASE_SECONDS)
        _ours.pop(self._real_path, None)

    def _write(self) -> None:
        with replacing(self._path) as draft:
            content = _Content(
                host=this_host(),
                process=self._process,
                trainer=_trainer,
                state=self.state,
                heartbeat_seconds=self._folder.heartbeat_seconds,
                token=self._token,
                locked_at=None,
            )
            if _lock(draft):
                content.locked_at = self._real_path
            draft.write(content.to_bytes())
        self._files.append(self._path.open("r+b", buffering=0))
        _lock(self._files[-1])

    def _rewrite(self) -> None:
        if self._look():
            self._write()
            self._folder.upload_lease(self._path)

    def _beat(self) -> None:
        if not self._files or self._is_lost:
            return
        self._queue.put_later(self._folder.heartbeat_seconds, self._beat)
        is_in_place = self._look()
        self._last_beat = time.monotonic()
        if self._is_lost:
            return
        for file in self._files[:-1]:
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
        if self.state is LeaseState.LIVE and _trainer and not _trainer.is_running():
            self.state = LeaseState.FINISHING
            self._write()
        elif not is_in_place:  # someone has emptied the folder, or moved it
            self._write()
        os.utime(self._path)
        self._folder.upload_lease(self._path)

    def _look(self) -> bool:
        """Return whether the file at our path is this lease, and note if it has been taken."""
        try:
            is_ours = _Content.from_bytes(self._path.read_bytes()).token == self._token
            self._is_lost |= not is_ours
        except FileNotFoundError:
            is_ours = False
            # Whoever took it may have finished already.
            self._is_lost |= self._can_be_taken and self._has_stood_still()
        except (OSError, ValueError, LookupError, TypeError):
            is_ours = False
        for file in self._files[-1:]:
            _lock(file)  # reading the file has dropped the lock
        return is_ours

    def _has_stood_still(self) -> bool:
        silence = time.monotonic() - self._last_beat
        return silence > self._folder.heartbeat_seconds * _MISSED_BEATS

    def _remove(self) -> None:
        if self._look():
            self._folder.delete(self._path)
        while self._files:
            with self._files.pop() as file, contextlib.suppress(OSError):
                file.truncate(0)  # so that one that was moved is free, too


def state_of(path: Path) -> LeaseState:
    """Return who holds a lease. This never waits: ask again while it is undecided."""
    if os.path.realpath(path) in _ours:
        return LeaseState.LIVE
    try:
        with path.open("rb") as file:
            content = _Content.from_bytes(file.read())
            status = os.fstat(file.fileno())
            is_locked = _is_locked(file.fileno())
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError):
        return LeaseState.FREE
    except OSError:  # such as NFS's ESTALE, for a file that has just been replaced
        return LeaseState.UNDECIDED
    if content.host != this_host():
        return _state_by_heartbeat(path, content, status.st_mtime, is_locked)
    if content.locked_at not in (None, os.path.realpath(path)) and not is_locked:
        return LeaseState.FREE  # it came with a copy; one that was moved would still be locked
    # With our own pid, it is the program that `exec` replaced by this one.
    if content.process.pid == os.getpid() or not content.process.is_running():
        return LeaseState.FREE
    if content.trainer and not content.trainer.is_running():
        return LeaseState.FINISHING
    return content.state


def holder_of(path: Path) -> str:
    """Return who holds a lease, in words."""
    if os.path.realpath(path) in _ours:
        return "this process"
    try:
        content = _Content.from_bytes(path.read_bytes())
    except (OSError, ValueError, LookupError, TypeError):
        return "another process"
    process = content.trainer or content.process
    return f"process {process.pid} on {content.host.partition(' ')[0]}"


def is_of_own_trainer(path: Path) -> bool:
    """Return whether a lease is that of this side process's trainer, and so ours to renew."""
    if _trainer is None or os.path.realpath(path) in _ours:
        return False
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        content = _Content.from_bytes(path.read_bytes())
        return content.host == this_host() and content.process.pid == _trainer.pid
    return False


def states_in(folder: LogFolder) -> dict[Path, LeaseState]:
    """Return the states of all the leases in a folder."""
    return {path: state_of(path) for path in folder.path.glob(formats.LEASES)}


def remove_abandoned(folder: LogFolder, paths: list[Path]) -> None:
    """Remove those of a folder's leases whose holders have died. Hold the registry lock."""
    for path in paths:
        if path.parent == folder.path and state_of(path) is LeaseState.FREE:
            with contextlib.suppress(OSError):
                folder.delete(path)


def hold_on_behalf_of(trainer: ProcessId) -> None:
    """Make this process's leases live only while that process runs, and finishing afterwards."""
    global _trainer
    _trainer = trainer


def _state_by_heartbeat(
    path: Path, content: _Content, modified: float, is_locked: bool
) -> LeaseState:
    """Only a silence that this process has watched counts, since the other clock may be behind."""
    if path not in _heartbeats or _heartbeats[path].modified != modified:
        _heartbeats[path] = _Heartbeat(modified, time.monotonic(), is_change=path in _heartbeats)
    heartbeat = _heartbeats[path]
    beats_watched = (time.monotonic() - heartbeat.first_seen) / content.heartbeat_seconds
    if heartbeat.is_change and beats_watched < _FRESH_BEATS:
        return content.state
    if beats_watched > (_MISSED_BEATS_IF_LOCKED if is_locked else _MISSED_BEATS):
        return LeaseState.FREE
    return LeaseState.UNDECIDED


def _lock(file: IO[bytes]) -> bool:
    """Return False on a file system without locks."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (OSError, ValueError):  # the latter if another thread has just closed it
        return False
    return True


def _is_locked(descriptor: int) -> bool:
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


os.register_at_fork(after_in_child=_ours.clear)
