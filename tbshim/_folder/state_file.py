"""The file of small records that a folder's processes share, and the lock that guards it."""

import contextlib
import fcntl
import fnmatch
import json
import os
import random
import secrets
import struct
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from tbshim._base.reporter import report_background_error
from tbshim._folder import formats
from tbshim._folder.machine import (
    THIS_MACHINE,
    DiskQueue,
    Machine,
    ProcessId,
    create_shared,
    this_host,
)

# A file of named records, which is changed in place and survives a crash at any byte.
#
# The folder is its user's, who may delete it at any moment. So no file is created or renamed there
# to replace another. A change writes its records and a new table of contents into unused space, and
# then a pointer to that table. There are two pointers, which are written in turn.

RESERVED_BYTES = 1024  # at the start of the file, for its owner to use
_POINTER = struct.Struct("<QQQI")  # the number of the change, and the `_Extent` of its table
_FIRST_FREE_BYTE = RESERVED_BYTES + 2 * _POINTER.size
_READ_ATTEMPTS = 5  # a writer may reuse the space that a reader is about to read


class _Extent(NamedTuple):
    """Some bytes of the file."""

    offset: int
    size: int
    checksum: int

    def read(self, file: IO[bytes]) -> bytes:
        """Return them. Raises ValueError if they have been overwritten or torn."""
        is_in_file = self.offset + self.size <= os.fstat(file.fileno()).st_size
        content = os.pread(file.fileno(), self.size, self.offset) if is_in_file else b""
        if (len(content), zlib.crc32(content)) != (self.size, self.checksum):
            raise ValueError("a record is damaged")
        return content


class _Table(NamedTuple):
    """The table of contents after so many changes, and where it is itself."""

    changes: int
    records: dict[str, _Extent]
    extent: _Extent | None


class RecordFile:
    """Any process may read it, and one at a time may write. Its methods may raise OSError."""

    def __init__(self, path: Path, machine: Machine = THIS_MACHINE) -> None:
        self.path = path
        self._machine = machine

    def read(self, name: str) -> bytes | None:
        """Return a record: None if it or the file is missing, and no bytes if it is damaged."""
        for _ in range(_READ_ATTEMPTS):
            try:
                with self.path.open("rb") as file:
                    extent = _read_table(file).records.get(name)
                    return extent.read(file) if extent else None
            except (FileNotFoundError, NotADirectoryError):
                return None
            except ValueError:
                continue
        return b""

    def names(self) -> list[str]:
        """Return the names of the records."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.path.open("rb") as f:
            return list(_read_table(f).records)
        return []

    def write(self, records: Mapping[str, bytes | None], is_durable: bool = True) -> None:
        """Set records in one step, or remove those that are None. The file must exist.

        Unless the change `is_durable`, a crash of the machine may undo it, or damage its records.
        """
        with self.path.open("rb") as file:
            table = _read_table(file)
        in_use = [*table.records.values(), *filter(None, [table.extent])]
        pieces: list[tuple[int, bytes]] = []

        def place(content: bytes) -> _Extent:
            in_use.append(
                _Extent(_free_space(in_use, len(content)), len(content), zlib.crc32(content))
            )
            pieces.append((in_use[-1].offset, content))
            return in_use[-1]

        kept = {name: extent for name, extent in table.records.items() if name not in records}
        kept |= {name: place(content) for name, content in records.items() if content is not None}
        new = place(json.dumps(kept, separators=(",", ":")).encode())
        self._machine.write_in_place(self.path, pieces, is_durable)
        changes = table.changes + 1
        pointer = (RESERVED_BYTES + changes % 2 * _POINTER.size, _POINTER.pack(changes, *new))
        self._machine.write_in_place(self.path, [pointer], is_durable)
        os.truncate(self.path, max(extent.offset + extent.size for extent in in_use))


def _read_table(file: IO[bytes]) -> _Table:
    """Return the newest table that is whole; an empty one if there is none."""
    for _ in range(_READ_ATTEMPTS):
        stored = os.pread(file.fileno(), 2 * _POINTER.size, RESERVED_BYTES)
        pointers = _POINTER.iter_unpack(stored.ljust(2 * _POINTER.size, b"\0"))
        for changes, *extent in sorted(pointers, reverse=True):
            with contextlib.suppress(ValueError):
                records = json.loads(_Extent(*extent).read(file))
                extents = {name: _Extent(*fields) for name, fields in records.items()}
                return _Table(changes, extents, _Extent(*extent))
        if not stored.strip(b"\0"):
            break
    return _Table(0, {}, None)


def _free_space(in_use: list[_Extent], size: int) -> int:
    """Return the first offset at which so many bytes are unused."""
    offset = _FIRST_FREE_BYTE
    for extent in sorted(in_use):
        if offset + size <= extent.offset:
            break
        offset = max(offset, extent.offset + extent.size)
    return offset


# A short exclusive lock for the processes that share a folder, on any hosts.
#
# It cannot rest on `flock`: Lustre may refuse that, and GPFS keeps it within a node. Nor may it
# create and remove a file, in a folder that its user may be deleting. So it is Alur and
# Taubenfeld's fast mutual exclusion, with three slots of one file as its shared variables. Where
# `flock` works, that lets only one process at a time get so far.

# Each slot has a page of its own, since an NFS client writes whole pages.
_LAST_TO_COME, _HOLDER, _FAST_HOLDER = 0, 4096, 8192
_SLOT_BYTES = 256
# A holder touches the file every second. One on another host that misses this many has died.
_BEAT_SECONDS = 1
_STALE_SECONDS = 5
# Longer than any process takes from seeing the lock free to writing its name there.
_COLLISION_SECONDS = 0.5
# From about as long as the lock is held, up to a pause that leaves the CPU to hundreds of ranks.
_FIRST_RETRY_SECONDS = 0.005
_MAX_RETRY_SECONDS = 0.25

_thread_locks: dict[str, threading.RLock] = defaultdict(threading.RLock)
_held: set[str] = set()
_random = random.Random()  # the global one is the training script's


@contextlib.contextmanager
def exclusive_lock(path: Path) -> Iterator[None]:
    """Hold the lock in a file, which must exist. A thread may take it again. Raises OSError."""
    key = os.path.realpath(path)
    with _thread_locks[key]:
        if key in _held:
            yield
            return
        with _Lock(path):
            _held.add(key)
            try:
                yield
            finally:
                _held.discard(key)


class _Lock:
    """One use of the lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        owner = [this_host(), *ProcessId.of(os.getpid()), secrets.token_hex(8)]
        self._name = json.dumps(owner).encode()
        self._is_held = False
        self._pause = _FIRST_RETRY_SECONDS
        self._last_seen: tuple[bytes, float] | None = None  # the file's content, and since when

    def __enter__(self) -> None:
        self._file = self._path.open("r+b", buffering=0)
        try:
            self._wait_for_flock()
            while not self._try_to_take():
                self._sleep()
        except BaseException:
            self._file.close()
            raise
        self._is_held = True
        self._beats = DiskQueue("a lock", report_background_error)
        self._beats.put_later(_BEAT_SECONDS, self._beat)

    def __exit__(self, *error: object) -> None:
        self._is_held = False
        with self._file, contextlib.suppress(OSError):
            for slot in (_FAST_HOLDER, _HOLDER):
                if self._read(slot) == self._name:
                    self._write(slot, b"")
            fcntl.flock(self._file, fcntl.LOCK_UN)  # a forked child may have the descriptor too

    def _wait_for_flock(self) -> None:
        """Lustre releases the lock of a dead node late, so that is not waited for."""
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if self._has_stood_still() and self._is_free(_HOLDER):
                    return
            except OSError:
                return
            self._sleep()

    def _try_to_take(self) -> bool:
        if not self._is_free(_HOLDER):
            return False
        self._write(_LAST_TO_COME, self._name)
        if not self._is_free(_HOLDER):
            return False
        self._write(_HOLDER, self._name)
        if self._read(_LAST_TO_COME) == self._name:
            self._write(_FAST_HOLDER, self._name)
            return True
        time.sleep(_COLLISION_SECONDS)
        while self._read(_HOLDER) == self._name:
            if self._is_free(_FAST_HOLDER):
                return True
            self._sleep()
        return False

    def _is_free(self, slot: int) -> bool:
        """Return whether a slot is empty, or names a process that has died."""
        try:
            host, pid, started, _ = json.loads(self._read(slot))
        except (ValueError, TypeError):
            return True
        if host == this_host():
            return pid == os.getpid() or not ProcessId(pid, started).is_running()
        return self._has_stood_still()

    def _has_stood_still(self) -> bool:
        """The same name stays in the holder's slot, and the count beside it does not grow."""
        content = self._read(_HOLDER) + self._read(_HOLDER + _SLOT_BYTES)
        if self._last_seen is None or self._last_seen[0] != content:
            self._last_seen = content, time.monotonic()
        return time.monotonic() > self._last_seen[1] + _STALE_SECONDS

    def _beat(self) -> None:
        if self._is_held:
            self._write(_HOLDER + _SLOT_BYTES, secrets.token_hex(8).encode())
            self._beats.put_later(_BEAT_SECONDS, self._beat)

    def _sleep(self) -> None:
        time.sleep(_random.uniform(0.5, 1) * self._pause)
        self._pause = min(2 * self._pause, _MAX_RETRY_SECONDS)

    def _read(self, slot: int) -> bytes:
        """The file is opened each time, since that is when NFS looks for changes."""
        with self._path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), _SLOT_BYTES, slot).rstrip(b"\0")

    def _write(self, slot: int, content: bytes) -> None:
        with self._path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), content.ljust(_SLOT_BYTES, b"\0"), slot)


def _forget_parent() -> None:
    _thread_locks.clear()
    _held.clear()


os.register_at_fork(after_in_child=_forget_parent)


# The small records that a folder's processes share, such as upload progress and indexes.
#
# They are all in one file, and each is named as if it were a file beside that. Up to format 4 it
# was one, and that is still read where the record is missing.


def create_files(folder: Path) -> None:
    """Create those of the shared files that a folder lacks. Raises OSError or NewerFormat.

    Only a writer that is starting, or a command, may call this for a user's folder.
    """
    formats.check_format(folder)
    create_shared(folder / formats.LOCK)
    create_shared(folder / formats.STATE)
    no_runs = json.dumps({"version": formats.FORMAT, "runs": []})
    create_shared(folder / formats.REGISTRY, no_runs.encode())


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Return the folder's lock. Entering it raises FileNotFoundError if the folder is gone."""
    return exclusive_lock(folder / formats.LOCK)


def read(path: Path) -> bytes | None:
    """Return a record: None if there is none, and no bytes if it is damaged. Raises OSError."""
    content = RecordFile(path.with_name(formats.STATE)).read(path.name)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes() if content is None else content
    return None


def find(folder: Path, pattern: str) -> list[Path]:
    """Return the records whose names match a glob."""
    names = fnmatch.filter(RecordFile(folder / formats.STATE).names(), pattern)
    return sorted({*(folder / name for name in names), *folder.glob(pattern)})


def write(records: Mapping[Path, bytes | None], machine: Machine) -> None:
    """Set or remove records of one folder, in one step. Raises OSError."""
    if records:
        folder = next(iter(records)).parent
        with locked(folder):
            by_name = {path.name: content for path, content in records.items()}
            RecordFile(folder / formats.STATE, machine).write(by_name)
