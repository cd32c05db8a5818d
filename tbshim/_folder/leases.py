"""Leases, which say that a process is still writing a stream, or uploading to a run.

On the holder's host, a lease is held while its process runs. From another host, it is held while
its heartbeat changes. That is in a file's content, since a file's times may be cached for a minute.

Each writer has a writer file, which holds the heartbeat and then its stream's lease. The lease of a
run is a record in the folder's state file, and names a writer file. Both kinds are addressed by a
path, because up to format 4 each lease was a file. Such files are still respected.
"""

import contextlib
import enum
import functools
import json
import os
import secrets
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from tbshim._base.reporter import report_background_error
from tbshim._folder import formats, state_file
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import Machine, OpenFolders, ProcessId, this_host

_HEARTBEAT_BYTES = 16
# A busy node misses a beat or two. A restart waits for this many, so they are few.
_MISSED_BEATS = 5
# gcsfuse shows a file's content up to a minute late.
_SILENT_SECONDS_ON_FUSE = 75
# After we have seen a heartbeat change, its holder counts as alive for this many beats.
_FRESH_BEATS = 2
# Writing a record takes milliseconds. If the disk hangs, the lease expires by itself.
_WRITE_SECONDS = 2
_LEASE_NAMES = "tbshim-*.*.lease"  # a writer file has only one suffix


class LeaseState(enum.Enum):
    """Who holds a lease. The last two states are stored in the lease."""

    FREE = "FREE"
    UNDECIDED = "UNDECIDED"  # on another host, with neither a heartbeat nor a long silence yet
    FINISHING = "FINISHING"  # a sync, or any process that is ending the run
    LIVE = "LIVE"  # a process that may go on for weeks

    @property
    def will_end_soon(self) -> bool:
        return self in (LeaseState.UNDECIDED, LeaseState.FINISHING)


class _Content(msgspec.Struct):
    """A lease, as it is stored."""

    host: str
    process: ProcessId
    state: LeaseState = msgspec.field(name="holder")
    heartbeat_seconds: float = msgspec.field(name="beat")
    trainer: list[Any] = []  # the trainer's `ProcessId`, if the holder is an uploader process
    token: str = ""  # tells this lease from others of the same name; for a stream, its name
    writer_file: str | None = msgspec.field(default=None, name="writers_file")  # a relative path
    # Of the file that holds the lease. In a copy of the folder, both differ.
    path_checksum: int | None = None
    inode: int | None = None


class _Found(NamedTuple):
    """A lease, the file that holds it, and the file that has its heartbeat."""

    content: _Content
    file: Path
    heartbeat_file: Path


class _Heartbeat(NamedTuple):
    """The latest heartbeat that this process has seen in another host's file."""

    value: tuple[bytes, int]
    first_seen: float  # by our monotonic clock
    is_change: bool  # we had seen an earlier heartbeat


_held_here: dict[str, Machine] = {}  # the leases of this process, by real path
_heartbeats: dict[Path, _Heartbeat] = {}
_trainer: ProcessId | None = None
os.register_at_fork(after_in_child=_held_here.clear)


class StreamLease:
    """Holds the lease on a stream until `release`. Errors in writing the lease are ignored.

    If the log folder is moved, the lease stays live in all of the `folders`.
    """

    def __init__(self, folder: LogFolder, stream: str, folders: OpenFolders) -> None:
        self._folder = folder
        self._folders = folders
        self._path = formats.writer_file(folder.path, stream)
        self._key = os.path.realpath(_lease_of_stream(folder.path, stream))
        self._stream = stream
        # Encoding takes many system calls, so it is repeated only for another file.
        self._encoded = b""
        self._inode: int | None = None
        self._is_held = True
        self._queue = folder.machine.queue("the log folder", report_background_error)
        _held_here[self._key] = folder.machine
        self.write()
        self._queue.put(self._beat)

    def write(self) -> None:
        """Write the lease now. A writer file that was created again lacks it."""
        with contextlib.suppress(OSError):
            if (inode := self._path.stat().st_ino) != self._inode:
                content = _new_content(self._folder, LeaseState.LIVE, self._stream)
                self._encoded, self._inode = _encode(content, self._folder, self._path), inode
            _write_stream_lease(self._encoded, [self._path])

    def release(self) -> None:
        """Release the lease, and wait briefly for the disk."""
        self._is_held = False
        self._queue.put(self._erase).wait(_WRITE_SECONDS)
        _held_here.pop(self._key, None)

    def _beat(self) -> None:
        if self._is_held:
            self._queue.put_later(self._folder.heartbeat_seconds, self._beat)
            self.write()
            _write_heartbeat(self._folders.locations_of(self._path))
            self._folder.upload([self._path])

    def _erase(self) -> None:
        _write_stream_lease(b"", [self._path, *self._folders.locations_of(self._path)])
        self._folder.upload([self._path])


class Lease:
    """Holds a lease in a folder's state file until `release`. Create it under the folder's lock.

    The heartbeat goes to `writer_file`. With `for_trainer`, the lease holds until the trainer ends,
    even if its uploader process dies. The constructor may raise OSError.
    """

    def __init__(
        self,
        folder: LogFolder,
        path: Path,
        writer_file: Path,
        lease_state: LeaseState = LeaseState.LIVE,
        for_trainer: bool = False,
    ) -> None:
        self.state = lease_state
        self._folder = folder
        self._path = path
        self._state_file = path.with_name(formats.STATE)
        self._writer_file = writer_file
        self._key = os.path.realpath(path)
        self._content = _new_content(folder, lease_state, secrets.token_hex(8))
        self._content.writer_file = os.path.relpath(writer_file, path.parent)
        if for_trainer and _trainer:
            self._content.process = _trainer
        self._write()
        _held_here[self._key] = folder.machine
        self._last_beat = time.monotonic()
        self._is_held = True
        self._is_lost = False
        self._queue = folder.machine.queue("the log folder", report_background_error)
        self._queue.put(self._beat)

    def is_lost(self) -> bool:
        """Return whether another process has presumed this one dead, and taken the lease."""
        if self._has_missed_beats():  # otherwise the last beat has just checked
            self._verify()
        return self._is_lost

    def change_state(self, lease_state: LeaseState) -> None:
        """Tell other processes that the holder is now in another state."""
        self.state = lease_state
        self._queue.put(self._rewrite).wait(_WRITE_SECONDS)

    def release(self, before: Callable[[], None] = lambda: None) -> None:
        """Release the lease. `before` is called under the folder's lock, if the lease is ours."""
        self._is_held = False
        self._queue.put(lambda: self._remove(before)).wait(_WRITE_SECONDS)
        _held_here.pop(self._key, None)

    def _write(self) -> None:
        self._content.state = self.state
        content = _encode(self._content, self._folder, self._state_file)
        state_file.write({self._path: content}, self._folder.machine)

    def _rewrite(self) -> None:
        # A folder without the writer file is another folder at the same path.
        if self._is_held and self._writer_file.exists():
            with state_file.locked(self._path.parent):
                self._verify()
                if not self._is_lost:
                    self._write()
            self._folder.upload([self._state_file])

    def _beat(self) -> None:
        """Write the heartbeat, after writing the lease again if it is missing or out of date."""
        if not self._is_held or self._is_lost:
            return
        self._queue.put_later(self._folder.heartbeat_seconds, self._beat)
        is_up_to_date = self._verify()  # the writer may have created its folder again
        self._last_beat = time.monotonic()
        if self.state is LeaseState.LIVE and _trainer and not _trainer.is_running():
            self.state = LeaseState.FINISHING
            is_up_to_date = False
        if not is_up_to_date:
            self._rewrite()
        _write_heartbeat([self._writer_file])
        self._folder.upload([self._writer_file, self._state_file])

    def _verify(self) -> bool:
        """Return whether the folder has this lease. Mark it as lost if another process took it."""
        try:
            if not self._writer_file.exists():
                return False
            found = _find(self._path)
        except OSError:
            return True
        if found is None:  # the process that took it may have finished already
            self._is_lost |= self._has_missed_beats()
            return False
        self._is_lost |= found.content.token != self._content.token
        return not self._is_lost

    def _has_missed_beats(self) -> bool:
        return time.monotonic() - self._last_beat > self._folder.heartbeat_seconds * _MISSED_BEATS

    def _remove(self, before: Callable[[], None]) -> None:
        with state_file.locked(self._path.parent):
            if (found := _find(self._path)) and found.content.token == self._content.token:
                before()
                state_file.write({self._path: released(self._path)}, self._folder.machine)
        self._folder.upload([self._state_file])


def set_trainer_process(trainer: ProcessId) -> None:
    """Make this process's leases live only while the trainer runs, and finishing afterwards."""
    global _trainer
    _trainer = trainer


def released(path: Path) -> bytes | None:
    """Return the record of a free lease: none, unless it has to hide a lease file of format 4."""
    return b"null" if path.exists() else None


def state_of(path: Path) -> LeaseState:
    """Return who holds a lease. This never waits: ask again while the state is undecided."""
    if os.path.realpath(path) in _held_here:
        return LeaseState.LIVE
    try:
        if (found := _find(path)) is None:
            return LeaseState.FREE
        content = found.content
        if content.host != this_host():
            return _state_by_heartbeat(found)
        # A moved file keeps its inode. On a FUSE mount, the inode may change at each `stat`.
        path_checksum, inode = _identity_of(found.file)
    except FileNotFoundError:
        return LeaseState.FREE
    except OSError:  # such as NFS's ESTALE
        return LeaseState.UNDECIDED
    is_copy = content.path_checksum not in (None, path_checksum) and content.inode != inode
    # A lease with our own pid belongs to the script that `exec` replaced by this one.
    if is_copy or content.process.pid == os.getpid() or not content.process.is_running():
        return LeaseState.FREE
    if content.trainer and not ProcessId(*content.trainer).is_running():
        return LeaseState.FINISHING
    return content.state


def states_in(folder: LogFolder) -> dict[Path, LeaseState]:
    """Return the states of all the leases in a folder."""
    paths = [_lease_of_stream(folder.path, stream) for stream in streams_with_leases(folder.path)]
    return {path: state_of(path) for path in paths + state_file.find(folder.path, _LEASE_NAMES)}


def streams_with_leases(folder: Path) -> list[str]:
    """Return the streams whose writers may be alive."""
    streams = []
    for path in _non_empty_lease_files(folder):
        if stream := _stream_of_lease(path):  # up to format 4
            streams.append(stream)
        elif not path.match(_LEASE_NAMES) and (content := _stream_lease_in(path)):
            streams.append(content.token)
    return streams


def describe_owner(path: Path) -> str:
    """Return who holds a lease, in words."""
    if os.path.realpath(path) in _held_here:
        return "this process"
    with contextlib.suppress(OSError):
        if found := _find(path):
            pid = (found.content.trainer or found.content.process)[0]
            return f"process {pid} on {found.content.host.partition(' ')[0]}"
    return "another process"


def writer_file_of(path: Path) -> Path | None:
    """Return the writer file of the uploader that holds a run's lease, or died holding it."""
    found = _find(path)
    return found.heartbeat_file if found and found.content.writer_file else None


def seconds_silent(path: Path) -> float:
    """Return for how long this process has watched another host's lease without a heartbeat."""
    found = _find(path)
    heartbeat = _heartbeats.get(found.heartbeat_file) if found else None
    return time.monotonic() - heartbeat.first_seen if heartbeat else 0


def is_held_by_own_trainer(path: Path) -> bool:
    """Return whether a lease names this uploader process's trainer, so that we may renew it."""
    if _trainer is None or os.path.realpath(path) in _held_here or not (found := _find(path)):
        return False
    return found.content.host == this_host() and found.content.process.pid == _trainer.pid


def clear_abandoned(folder: LogFolder, states: dict[Path, LeaseState]) -> None:
    """Empty the files of writers that are gone, so that nobody reads them. Call it when locked."""
    in_use = set(map(writer_file_of, state_file.find(folder.path, _LEASE_NAMES)))
    for stream in streams_with_leases(folder.path):
        if states.get(_lease_of_stream(folder.path, stream)) is not LeaseState.FREE:
            in_use.add(formats.writer_file(folder.path, stream))
    for path in set(_non_empty_lease_files(folder.path)) - in_use:
        if not path.match(_LEASE_NAMES) or states.get(path) is LeaseState.FREE:
            with contextlib.suppress(OSError):
                os.truncate(path, 0)
                folder.upload([path])


def _lease_of_stream(folder: Path, stream: str) -> Path:
    return formats.stream_lease_path(formats.journal_path(folder, stream))


def _stream_of_lease(path: Path) -> str | None:
    """Return the stream that a lease is for, or None if it is another kind of lease."""
    name = path.name.removeprefix("tbshim-")
    return name.removesuffix(".stream.lease") if name.endswith(".stream.lease") else None


def _write_heartbeat(writer_files: list[Path]) -> None:
    _write_at(0, secrets.token_hex(_HEARTBEAT_BYTES // 2).encode(), writer_files)


def _write_stream_lease(content: bytes, writer_files: list[Path]) -> None:
    padded = content.ljust(state_file.RESERVED_BYTES - _HEARTBEAT_BYTES)
    _write_at(_HEARTBEAT_BYTES, padded, writer_files)


def _write_at(offset: int, content: bytes, paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), content, offset)


def _new_content(folder: LogFolder, state: LeaseState, token: str) -> _Content:
    """Return a lease that this process holds."""
    process, trainer = ProcessId.of(os.getpid()), list(_trainer or ())
    return _Content(this_host(), process, state, folder.heartbeat_seconds, trainer, token)


def _encode(content: _Content, folder: LogFolder, file: Path) -> bytes:
    """Return a lease as it is to be stored in `file`."""
    if folder.can_be_shared:  # every mirror of an object store is a copy
        content.path_checksum, content.inode = _identity_of(file)
    return json.dumps(formats.to_plain(content)).encode()


def _find(path: Path) -> _Found | None:
    """Return a lease, unless it is missing or released. Raises OSError."""
    folder = path.parent
    if stream := _stream_of_lease(path):
        file = formats.writer_file(folder, stream)
        if (content := _stream_lease_in(file)) and content.token == stream:
            return _Found(content, file, file)
    if (content := _parse(state_file.read(path))) is None:
        return None
    if content.writer_file is None:  # up to format 4
        return _Found(content, path, path)
    heartbeat_file = Path(os.path.normpath(folder / content.writer_file))
    return _Found(content, folder / formats.STATE, heartbeat_file)


def _non_empty_lease_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob(formats.LEASES) if formats.file_size(path)]


def _stream_lease_in(path: Path) -> _Content | None:
    """Return the stream lease in a writer file, if there is one. Raises OSError."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        return _parse(file.read(state_file.RESERVED_BYTES)[_HEARTBEAT_BYTES:])
    return None


def _parse(content: bytes | None) -> _Content | None:
    with contextlib.suppress(*formats.DECODE_ERRORS):
        return formats.from_plain(json.loads(content or b""), _Content)
    return None


def _identity_of(file: Path) -> tuple[int, int]:
    return zlib.crc32(os.fsencode(os.path.realpath(file))), file.stat().st_ino


def _state_by_heartbeat(found: _Found) -> LeaseState:
    """Return the state of another host's lease. Only our clock is used: the other may be wrong."""
    path = found.heartbeat_file
    with path.open("rb") as file:
        is_format_4 = path.match(_LEASE_NAMES)  # whose heartbeat is the file's time
        value = file.read(_HEARTBEAT_BYTES), os.fstat(file.fileno()).st_mtime_ns * is_format_4
    if path not in _heartbeats or _heartbeats[path].value != value:
        _heartbeats[path] = _Heartbeat(value, time.monotonic(), is_change=path in _heartbeats)
    silence = time.monotonic() - _heartbeats[path].first_seen
    missed_beats = silence / found.content.heartbeat_seconds
    if _heartbeats[path].is_change and missed_beats < _FRESH_BEATS:
        return found.content.state
    if missed_beats <= _MISSED_BEATS:
        return LeaseState.UNDECIDED
    may_be_cached = silence <= _SILENT_SECONDS_ON_FUSE and _is_on_fuse(path.parent)
    return LeaseState.UNDECIDED if may_be_cached else LeaseState.FREE


@functools.lru_cache(maxsize=64)
def _is_on_fuse(folder: Path) -> bool:
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((types[p] for p in (folder, *folder.parents) if p in types), "").startswith("fuse")
