"""Leases: small files that say that a process is still using a run or a stream.

File locks alone cannot say so. GPFS keeps `flock` within a node, and Lustre releases a dead node's
locks late. So a lease names its process, which decides on the same host. From another host, its
heartbeat does.
"""

import contextlib
import enum
import fcntl
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tbshim._folder import formats
from tbshim._folder.disk import DiskQueue, ignore_error
from tbshim._folder.files import replacing
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.processes import ProcessId, this_host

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
    FINISHING = enum.auto()  # a standby or a sync, which is worth waiting for
    LIVE = enum.auto()  # a process that may go on for weeks


@dataclass
class _Content:
    """What a lease file holds."""

    host: str
    process: ProcessId
    trainer: ProcessId | None  # if the holder is a standby that works for one
    state: LeaseState
    heartbeat_seconds: float
    inode: int  # of the file itself, so that a copy is not taken for a lease

    def to_bytes(self) -> bytes:
        stored = {
            "host": self.host,
            "process": self.process,
            "trainer": self.trainer or [],
            "holder": self.state.name,
            "beat": self.heartbeat_seconds,
            "inode": self.inode,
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
            inode=stored["inode"],
        )


class _Heartbeat(NamedTuple):
    """The latest heartbeat that this process has seen of another host's lease."""

    modified: float  # the file's time, by that host's clock
    first_seen: float  # by our monotonic clock
    is_change: bool  # we had seen an earlier one


# By real path. Closing any descriptor of a file drops a process's POSIX lock on it, so a process
# never opens its own leases to read them.
_ours: set[str] = set()
_heartbeats: dict[Path, _Heartbeat] = {}
_trainer: ProcessId | None = None


class Lease:
    """A lease that this process holds until `release`. The constructor may raise OSError."""

    def __init__(self, folder: LogFolder, path: Path, state: LeaseState = LeaseState.LIVE) -> None:
        self.state = state
        self._folder = folder
        self._path = path
        self._real_path = os.path.realpath(path)
        _ours.add(self._real_path)  # first, or another thread could take the file for abandoned
        try:
            self._write()
        except OSError:
            _ours.discard(self._real_path)
            raise
        self._last_beat = time.monotonic()
        self._is_lost = False
        self._queue = DiskQueue("a lease", ignore_error)
        self._queue.put(self._beat)

    def is_lost(self) -> bool:
        """Return whether this process stood still for so long that another took it for dead."""
        silence = time.monotonic() - self._last_beat
        if silence > self._folder.heartbeat_seconds * _MISSED_BEATS and not self._is_in_place():
            self._is_lost = True
        return self._is_lost

    def release(self) -> None:
        self._queue.put(self._remove).wait(_RELEASE_SECONDS)
        _ours.discard(self._real_path)

    def _write(self) -> None:
        with replacing(self._path) as draft:
            content = _Content(
                host=this_host(),
                process=ProcessId.of(os.getpid()),
                trainer=_trainer,
                state=self.state,
                heartbeat_seconds=self._folder.heartbeat_seconds,
                inode=os.fstat(draft.fileno()).st_ino,
            )
            draft.write(content.to_bytes())
        self._file = self._path.open("r+b", buffering=0)
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _beat(self) -> None:
        if self._file.closed or self.is_lost():
            return
        self._last_beat = time.monotonic()
        with contextlib.suppress(OSError):
            if self.state is LeaseState.LIVE and _trainer and not _trainer.is_running():
                self.state = LeaseState.FINISHING
                self._write()
            elif not self._path.exists():  # someone has emptied the folder
                self._write()
            os.utime(self._path)
            self._folder.upload_lease(self._path)
        self._queue.put_later(self._folder.heartbeat_seconds, self._beat)

    def _remove(self) -> None:
        with self._file:
            if self._is_in_place():
                self._folder.delete(self._path)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        except OSError:
            return False


def state_of(folder: LogFolder, path: Path) -> LeaseState:
    """Return who holds a lease. This never waits: ask again while it is undecided."""
    if os.path.realpath(path) in _ours:
        return LeaseState.LIVE
    try:
        with path.open("rb") as file:
            content = _Content.from_bytes(file.read())
            status = os.fstat(file.fileno())
            is_locked = _is_locked(file.fileno())
    except (OSError, ValueError, LookupError, TypeError):
        return LeaseState.FREE
    if folder.has_stable_inodes and content.inode != status.st_ino:  # it came with a copy
        return LeaseState.FREE
    if content.host != this_host():
        return _state_by_heartbeat(path, content, status.st_mtime, is_locked)
    # With our own pid, it is the program that `exec` replaced by this one.
    if content.process.pid == os.getpid() or not content.process.is_running():
        return LeaseState.FREE
    if content.trainer and not content.trainer.is_running():
        return LeaseState.FINISHING
    return content.state


def states_in(folder: LogFolder) -> set[LeaseState]:
    """Return the states of all the leases in a folder."""
    return {state_of(folder, path) for path in folder.path.glob(formats.LEASES)}


def remove_abandoned(folder: LogFolder) -> None:
    """Remove the leases whose holders have died."""
    for path in folder.path.glob(formats.LEASES):
        if state_of(folder, path) is LeaseState.FREE:
            with contextlib.suppress(OSError):
                folder.delete(path)


def hold_on_behalf_of(trainer_pid: int) -> None:
    """Make this process's leases live only while that process runs, and finishing afterwards."""
    global _trainer
    _trainer = ProcessId.of(trainer_pid)


def _state_by_heartbeat(
    path: Path, content: _Content, modified: float, is_locked: bool
) -> LeaseState:
    if path not in _heartbeats or _heartbeats[path].modified != modified:
        _heartbeats[path] = _Heartbeat(modified, time.monotonic(), is_change=path in _heartbeats)
    heartbeat = _heartbeats[path]
    beats_watched = (time.monotonic() - heartbeat.first_seen) / content.heartbeat_seconds
    beats_by_clock = (time.time() - modified) / content.heartbeat_seconds
    beats_missed = max(beats_watched, beats_by_clock)
    if heartbeat.is_change and beats_watched < _FRESH_BEATS:
        return content.state
    if is_locked:  # its clock may be behind ours, so we must have seen the silence ourselves
        is_dead = beats_watched > _FRESH_BEATS and beats_missed > _MISSED_BEATS_IF_LOCKED
    else:
        is_dead = beats_missed > _MISSED_BEATS
    if is_dead:
        return LeaseState.FREE
    return LeaseState.UNDECIDED


def _is_locked(descriptor: int) -> bool:
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


os.register_at_fork(after_in_child=_ours.clear)
