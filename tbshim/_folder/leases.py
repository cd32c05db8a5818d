"""Leases, which say that a process is still writing a stream, or uploading to a run.

A lease names its process, which decides on the same host. From another host, its heartbeat does.
That is in the content of a file, since a file's times may be cached for a minute.

Each writer has a file of its own, which holds its stream's lease and the heartbeat. The lease of a
run is a record of the folder's, and names such a file. Either is addressed as if it were a file
itself, which it was up to format 4.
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
from typing import NamedTuple

import msgspec
import psutil

from tbshim._base.reporter import report_background_error
from tbshim._folder import formats, state_file
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import Machine, OpenFolders, ProcessId, this_host
from tbshim._folder.state_file import RESERVED_BYTES

# A writer's file begins with the heartbeat, and then has the lease of its stream.
_HEARTBEAT_BYTES = 16
# A busy node misses a beat or two. A restart waits for this many, so they are few.
_MISSED_BEATS = 5
# gcsfuse shows a file's content up to a minute late.
_SILENT_SECONDS_ON_FUSE = 75
# A heartbeat that we have seen change vouches for its holder until the next one is overdue.
_FRESH_BEATS = 2
# Writing a record takes milliseconds. If the disk hangs, the lease expires by itself.
_RELEASE_SECONDS = 2


class LeaseState(enum.Enum):
    """Who holds a lease. The last two are stored in it."""

    FREE = "FREE"
    UNDECIDED = "UNDECIDED"  # on another host, and neither heard from nor silent for long yet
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
    trainer: list[int | float | None] = []  # its `ProcessId`, if the holder is an uploader process
    token: str = ""  # tells this lease from any other of the same name; for a stream, its name
    writer_file: str | None = msgspec.field(
        default=None, name="writers_file"
    )  # relative to the folder
    # Of the file that it is written in. In a copy of the folder, both are others.
    path_checksum: int | None = None
    inode: int | None = None


class _Found(NamedTuple):
    """A lease, the file that it is in, and the file that has its heartbeat."""

    content: _Content
    file: Path
    heartbeat_file: Path


class _Heartbeat(NamedTuple):
    """The latest heartbeat that this process has seen in another host's file."""

    value: tuple[bytes, int]
    first_seen: float  # by our monotonic clock
    is_change: bool  # we had seen an earlier one


_ours: dict[str, Machine] = {}  # by real path
_heartbeats: dict[Path, _Heartbeat] = {}
_trainer: ProcessId | None = None


class StreamLease:
    """The lease on a writer's stream, in its file, until `release`. Any write of it may fail.

    If the folder is moved, the lease stays live in all the `places` that it has been in.
    """

    def __init__(self, folder: LogFolder, stream: str, places: OpenFolders) -> None:
        self._folder = folder
        self._places = places
        self._path = formats.writer_file(folder.path, stream)
        self._key = os.path.realpath(
            formats.stream_lease_path(formats.journal_path(folder.path, stream))
        )
        self._stream = stream
        self._is_held = True
        self._queue = folder.machine.queue("a lease", report_background_error)
        _ours[self._key] = folder.machine
        self.write()
        self._queue.put(self._beat)

    def write(self) -> None:
        """Write it now, as it has to be in a file that is new."""
        with contextlib.suppress(OSError):
            content = _new_content(self._folder, self._path, LeaseState.LIVE, self._stream)
            _write_at(_HEARTBEAT_BYTES, content, [self._path])

    def release(self) -> None:
        """Give it up. The disk may take longer than this waits."""
        self._is_held = False
        self._queue.put(self._erase).wait(_RELEASE_SECONDS)
        _ours.pop(self._key, None)

    def _beat(self) -> None:
        if self._is_held:
            self._queue.put_later(self._folder.heartbeat_seconds, self._beat)
            self.write()
            _write_at(0, _new_heartbeat(), self._places.locations_of(self._path))
            self._folder.upload([self._path])

    def _erase(self) -> None:
        _write_at(_HEARTBEAT_BYTES, b"", [self._path, *self._places.locations_of(self._path)])
        self._folder.upload([self._path])


class Lease:
    """A lease in a folder's shared records, until `release`. Create it under the folder's lock.

    Its heartbeat goes to `writer_file`. One that `for_trainer` holds until the trainer ends, even
    if its uploader process dies. The constructor may raise OSError.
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
        self._writer_file = writer_file
        self._process = _trainer if for_trainer else None
        self._key = os.path.realpath(path)
        self._token = secrets.token_hex(8)
        self._write()
        _ours[self._key] = folder.machine
        self._last_beat = time.monotonic()
        self._is_held = True
        self._is_lost = False
        self._queue = folder.machine.queue("a lease", report_background_error)
        self._queue.put(self._beat)

    def is_lost(self) -> bool:
        """Return whether another process has taken this one for dead, and the lease from it."""
        if self._has_stood_still():  # else the last beat has just looked
            self._look()
        return self._is_lost

    def change_state(self, lease_state: LeaseState) -> None:
        """Tell other processes that the holder is now in another state."""
        self.state = lease_state
        self._queue.put(self._rewrite).wait(_RELEASE_SECONDS)

    def release(self, before: Callable[[], None] = lambda: None) -> None:
        """Give it up. `before` is called under the folder's lock, unless the lease is lost."""
        self._is_held = False
        self._queue.put(lambda: self._remove(before)).wait(_RELEASE_SECONDS)
        _ours.pop(self._key, None)

    def _write(self) -> None:
        file = self._path.with_name(formats.STATE)
        relative = os.path.relpath(self._writer_file, self._path.parent)
        content = _new_content(self._folder, file, self.state, self._token, relative, self._process)
        state_file.write({self._path: content}, self._folder.machine)

    def _rewrite(self) -> None:
        """A folder without the writer's file is another, which only has the same path."""
        if self._is_held and self._writer_file.exists():
            with state_file.locked(self._path.parent):
                self._look()
                if not self._is_lost:
                    self._write()
            self._folder.upload([self._path.with_name(formats.STATE)])

    def _beat(self) -> None:
        if not self._is_held or self._is_lost:
            return
        self._queue.put_later(self._folder.heartbeat_seconds, self._beat)
        is_in_place = self._look()
        self._last_beat = time.monotonic()
        if self.state is LeaseState.LIVE and _trainer and not _trainer.is_running():
            self.state = LeaseState.FINISHING
            is_in_place = False
        if not is_in_place:  # the writer may have made its folder again
            self._rewrite()
        _write_at(0, _new_heartbeat(), [self._writer_file])
        self._folder.upload([self._writer_file, self._path.with_name(formats.STATE)])

    def _look(self) -> bool:
        """Return whether the folder has this lease, and note if it has been taken."""
        try:
            if not self._writer_file.exists():
                return False
            found = _find(self._path)
        except OSError:
            return True
        if found is None:  # whoever took it may have finished already
            self._is_lost |= self._has_stood_still()
            return False
        self._is_lost |= found.content.token != self._token
        return not self._is_lost

    def _has_stood_still(self) -> bool:
        silence = time.monotonic() - self._last_beat
        return silence > self._folder.heartbeat_seconds * _MISSED_BEATS

    def _remove(self, before: Callable[[], None]) -> None:
        with state_file.locked(self._path.parent):
            if (found := _find(self._path)) and found.content.token == self._token:
                before()
                state_file.write({self._path: released(self._path)}, self._folder.machine)
        self._folder.upload([self._path.with_name(formats.STATE)])


def released(path: Path) -> bytes | None:
    """Return the record for a lease that is free. It has to hide the file of an earlier format."""
    return b"null" if path.exists() else None


def state_of(path: Path) -> LeaseState:
    """Return who holds a lease. This never waits: ask again while it is undecided."""
    if os.path.realpath(path) in _ours:
        return LeaseState.LIVE
    try:
        if (found := _find(path)) is None:
            return LeaseState.FREE
        content = found.content
        if content.host != this_host():
            return _state_by_heartbeat(found)
        if _is_copy(found):
            return LeaseState.FREE
    except FileNotFoundError:
        return LeaseState.FREE
    except OSError:  # such as NFS's ESTALE
        return LeaseState.UNDECIDED
    # With our own pid, it is the script that `exec` replaced by this one.
    if content.process.pid == os.getpid() or not content.process.is_running():
        return LeaseState.FREE
    if (trainer := _trainer_in(content)) and not trainer.is_running():
        return LeaseState.FINISHING
    return content.state


def describe_owner(path: Path) -> str:
    """Return who holds a lease, in words."""
    if os.path.realpath(path) in _ours:
        return "this process"
    with contextlib.suppress(OSError):
        if found := _find(path):
            process = _trainer_in(found.content) or found.content.process
            return f"process {process.pid} on {found.content.host.partition(' ')[0]}"
    return "another process"


def writer_file_of(path: Path) -> Path | None:
    """Return the file of the writer whose uploader has a run's lease, or has died with it."""
    found = _find(path)
    return found.heartbeat_file if found and found.content.writer_file else None


def seconds_silent(path: Path) -> float:
    """Return for how long this process has watched another host's lease without a heartbeat."""
    found = _find(path)
    heartbeat = _heartbeats.get(found.heartbeat_file) if found else None
    return time.monotonic() - heartbeat.first_seen if heartbeat else 0


def is_held_by_own_trainer(path: Path) -> bool:
    """Return whether a lease is that of this uploader process's trainer, and so ours to renew."""
    if _trainer is None or os.path.realpath(path) in _ours or not (found := _find(path)):
        return False
    return found.content.host == this_host() and found.content.process.pid == _trainer.pid


def streams_with_leases(folder: Path) -> list[str]:
    """Return the streams whose writers may be alive."""
    streams = []
    for path in _files_in_use(folder):
        if path.name.endswith(".stream.lease"):
            streams.append(path.name.removeprefix("tbshim-").removesuffix(".stream.lease"))
        elif len(path.suffixes) == 1 and (content := _parse(_stream_lease_in(path))):
            streams.append(content.token)
    return streams


def states_in(folder: LogFolder) -> dict[Path, LeaseState]:
    """Return the states of all the leases in a folder."""
    journals = (
        formats.journal_path(folder.path, name) for name in streams_with_leases(folder.path)
    )
    paths = [
        *map(formats.stream_lease_path, journals),
        *state_file.find(folder.path, "tbshim-*.*.lease"),
    ]
    return {path: state_of(path) for path in paths}


def clear_abandoned(folder: LogFolder, states: dict[Path, LeaseState]) -> None:
    """Empty the files of writers that have gone, so that nobody reads them. Hold the lock."""
    in_use = set()
    for path in state_file.find(folder.path, "tbshim-*.*.lease"):
        in_use.add(writer_file_of(path))
    for stream in streams_with_leases(folder.path):
        path = formats.stream_lease_path(formats.journal_path(folder.path, stream))
        if states.get(path) is not LeaseState.FREE:
            in_use |= {path, formats.writer_file(folder.path, stream)}
    for path in set(_files_in_use(folder.path)) - in_use:
        if len(path.suffixes) == 1 or states.get(path) is LeaseState.FREE:
            with contextlib.suppress(OSError):
                os.truncate(path, 0)
                folder.upload([path])


def set_trainer_process(trainer: ProcessId) -> None:
    """Make this process's leases live only while that process runs, and finishing afterwards."""
    global _trainer
    _trainer = trainer


def _new_heartbeat() -> bytes:
    return secrets.token_hex(_HEARTBEAT_BYTES // 2).encode()


def _write_at(offset: int, content: bytes, writer_files: list[Path]) -> None:
    """Write the heartbeat, or the stream's lease after it, in those files that can be written."""
    if offset:
        content = content.ljust(RESERVED_BYTES - offset)
    for path in writer_files:
        with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), content, offset)


def _new_content(
    folder: LogFolder,
    file: Path,
    lease_state: LeaseState,
    token: str,
    writer_file: str | None = None,
    process: ProcessId | None = None,
) -> bytes:
    process = process or ProcessId.of(os.getpid())
    trainer = list(_trainer or ())
    beat = folder.heartbeat_seconds
    content = _Content(this_host(), process, lease_state, beat, trainer, token, writer_file)
    if folder.can_be_shared:  # every mirror of an object store is a copy
        content.path_checksum, content.inode = _identity_of(file)
    return json.dumps(formats.to_plain(content)).encode()


def _find(path: Path) -> _Found | None:
    """Return a lease, unless it is missing or released. Raises OSError."""
    folder = path.parent
    if path.name.endswith(".stream.lease"):
        stream = path.name.removeprefix("tbshim-").removesuffix(".stream.lease")
        file = formats.writer_file(folder, stream)
        if (content := _parse(_stream_lease_in(file))) and content.token == stream:
            return _Found(content, file, file)
    if (content := _parse(state_file.read(path))) is None:
        return None
    if content.writer_file is None:
        return _Found(content, path, path)
    heartbeat_file = Path(os.path.normpath(folder / content.writer_file))
    return _Found(content, folder / formats.STATE, heartbeat_file)


def _files_in_use(folder: Path) -> list[Path]:
    paths = []
    for path in folder.glob(formats.LEASES):
        with contextlib.suppress(OSError):
            paths += [path] if path.stat().st_size else []
    return paths


def _stream_lease_in(writer_file: Path) -> bytes | None:
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        writer_file.open("rb") as file,
    ):
        return file.read(RESERVED_BYTES)[_HEARTBEAT_BYTES:]
    return None


def _parse(content: bytes | None) -> _Content | None:
    with contextlib.suppress(*formats.DECODE_ERRORS):
        return formats.from_plain(json.loads(content or b""), _Content)
    return None


def _trainer_in(content: _Content) -> ProcessId | None:
    return formats.from_plain(content.trainer, ProcessId) if content.trainer else None


def _identity_of(file: Path) -> tuple[int, int]:
    return zlib.crc32(os.fsencode(os.path.realpath(file))), file.stat().st_ino


def _is_copy(found: _Found) -> bool:
    """A moved file keeps its inode. On a FUSE mount, that may change at each look."""
    path_checksum, inode = _identity_of(found.file)
    content = found.content
    return content.path_checksum not in (None, path_checksum) and content.inode != inode


def _state_by_heartbeat(found: _Found) -> LeaseState:
    """Only a silence that this process has watched counts, since the other clock may be behind."""
    path = found.heartbeat_file
    with path.open("rb") as file:
        is_old_format = len(path.suffixes) > 1  # then only its time changes
        value = file.read(_HEARTBEAT_BYTES), os.fstat(file.fileno()).st_mtime_ns * is_old_format
    if path not in _heartbeats or _heartbeats[path].value != value:
        _heartbeats[path] = _Heartbeat(value, time.monotonic(), is_change=path in _heartbeats)
    heartbeat = _heartbeats[path]
    silence = time.monotonic() - heartbeat.first_seen
    if heartbeat.is_change and silence < _FRESH_BEATS * found.content.heartbeat_seconds:
        return found.content.state
    if silence > _MISSED_BEATS * found.content.heartbeat_seconds and (
        silence > _SILENT_SECONDS_ON_FUSE or not _is_on_fuse(path.parent)
    ):
        return LeaseState.FREE
    return LeaseState.UNDECIDED


@functools.lru_cache(maxsize=64)
def _is_on_fuse(folder: Path) -> bool:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(m.mountpoint)
    ]
    return bool(mounts) and max(
        reversed(mounts), key=lambda m: len(m.mountpoint)
    ).fstype.startswith("fuse")


os.register_at_fork(after_in_child=_ours.clear)
