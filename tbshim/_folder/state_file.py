"""The file of small records that a folder's processes share, and the lock that guards it.

The user may delete the folder at any moment, and `rm -rf` fails if files appear meanwhile. So
neither the records nor the lock create or rename a file. Each record is addressed by a path in the
folder, because up to format 4 it was a file. Such a file is still read if the record is missing.
"""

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
from tbshim._folder import formats, machine
from tbshim._folder.machine import THIS_MACHINE, Machine, ProcessId, this_host

RESERVED_BYTES = 1024  # at the start of a record file, for a lease and its heartbeat
_POINTER = struct.Struct("<QQQI")  # the number of the change, and the `_Extent` of its table
_FIRST_FREE_BYTE = RESERVED_BYTES + 2 * _POINTER.size
_READ_ATTEMPTS = 5  # a writer may reuse the space that a reader is about to read

# The offsets of the lock's slots. Each has its own page, since an NFS client writes whole pages.
_LAST_CONTENDER, _HOLDER, _FAST_HOLDER = 0, 4096, 8192
_SLOT_BYTES = 256
_HEARTBEAT = _HOLDER + _SLOT_BYTES
_BEAT_SECONDS = 1
_STALE_SECONDS = 5  # a holder on another host is dead after this long without a heartbeat
# Longer than any process takes from seeing the lock free to writing its name there.
_COLLISION_SECONDS = 0.5
# From about as long as the lock is held, up to a pause that leaves the CPU to hundreds of ranks.
_FIRST_RETRY_SECONDS = 0.005
_MAX_RETRY_SECONDS = 0.25

_thread_locks: dict[str, threading.RLock] = defaultdict(threading.RLock)  # by lock file
_held: set[str] = set()
_random = random.Random()  # the global generator is the training script's
os.register_at_fork(after_in_child=_thread_locks.clear)
os.register_at_fork(after_in_child=_held.clear)


def create_files(folder: Path) -> None:
    """Create the shared files that a folder lacks. Raises OSError or NewerFormat.

    Only a writer that is starting, or a command, may call this for a user's folder.
    """
    formats.check_format(folder)
    machine.create_shared(folder / formats.LOCK)
    machine.create_shared(folder / formats.STATE)
    no_runs = json.dumps({"version": formats.FORMAT, "runs": []})
    machine.create_shared(folder / formats.REGISTRY, no_runs.encode())


def read(path: Path) -> bytes | None:
    """Return a record: None if it is missing, and b"" if it is damaged. Raises OSError."""
    content = RecordFile(path.with_name(formats.STATE)).read(path.name)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes() if content is None else content
    return None


def find(folder: Path, pattern: str) -> list[Path]:
    """Return the records whose names match a glob."""
    names = fnmatch.filter(RecordFile(folder / formats.STATE).names(), pattern)
    return sorted({*(folder / name for name in names), *folder.glob(pattern)})


def write(records: Mapping[Path, bytes | None], machine: Machine) -> None:
    """Set or remove records of one folder atomically. Raises OSError."""
    if records:
        folder = next(iter(records)).parent
        with locked(folder):
            by_name = {path.name: content for path, content in records.items()}
            RecordFile(folder / formats.STATE, machine).write(by_name)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock, which is reentrant. Raises FileNotFoundError if the folder is gone."""
    path = folder / formats.LOCK
    key = os.path.realpath(path)
    with _thread_locks[key]:
        if key in _held:
            yield
            return
        with _FileLock(path).held():
            _held.add(key)
            try:
                yield
            finally:
                _held.discard(key)


class _Extent(NamedTuple):
    """A range of bytes in a record file."""

    offset: int
    size: int
    checksum: int

    def read(self, file: IO[bytes]) -> bytes:
        """Return the bytes. Raises ValueError if they have been overwritten or torn."""
        is_in_file = self.offset + self.size <= os.fstat(file.fileno()).st_size
        content = os.pread(file.fileno(), self.size, self.offset) if is_in_file else b""
        if (len(content), zlib.crc32(content)) != (self.size, self.checksum):
            raise ValueError("a record is damaged")
        return content


class _Table(NamedTuple):
    """A table of contents, the number of the change that wrote it, and the table's own extent."""

    changes: int
    records: dict[str, _Extent]
    extent: _Extent | None


class RecordFile:
    """A file of named records, which is changed in place and survives a crash at any byte.

    A change writes its records and a new table of contents into unused space, and then a pointer to
    that table. There are two pointers, which are written in turn. Any process may read, and one at
    a time may write. The methods may raise OSError.
    """

    def __init__(self, path: Path, machine: Machine = THIS_MACHINE) -> None:
        self.path = path
        self._machine = machine

    def read(self, name: str) -> bytes | None:
        """Return a record: None if it or the file is missing, and b"" if it is damaged."""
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
        """Set records atomically, and remove those that are None. The file must exist.

        Unless the change `is_durable`, a crash of the machine may undo it, or damage its records.
        """
        with self.path.open("rb") as file:
            table = _read_table(file)
        in_use = [*table.records.values(), *filter(None, [table.extent])]
        pieces: list[tuple[int, bytes]] = []

        def allocate(content: bytes) -> _Extent:
            extent = _Extent(_free_space(in_use, len(content)), len(content), zlib.crc32(content))
            in_use.append(extent)
            pieces.append((extent.offset, content))
            return extent

        extents = {name: extent for name, extent in table.records.items() if name not in records}
        extents |= {name: allocate(data) for name, data in records.items() if data is not None}
        new_table = allocate(json.dumps(extents, separators=(",", ":")).encode())
        self._machine.write_in_place(self.path, pieces, is_durable)
        changes = table.changes + 1
        pointer = (RESERVED_BYTES + changes % 2 * _POINTER.size, _POINTER.pack(changes, *new_table))
        self._machine.write_in_place(self.path, [pointer], is_durable)
        os.truncate(self.path, max(extent.offset + extent.size for extent in in_use))


def _read_table(file: IO[bytes]) -> _Table:
    """Return the newest undamaged table; an empty table if there is none."""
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
    """Return the first offset at which `size` bytes are unused."""
    offset = _FIRST_FREE_BYTE
    for extent in sorted(in_use):
        if offset + size <= extent.offset:
            break
        offset = max(offset, extent.offset + extent.size)
    return offset


class _FileLock:
    """One use of a short exclusive lock between processes on any hosts.

    `flock` is not enough: Lustre may refuse it, and GPFS keeps it within a node. So this is Alur
    and Taubenfeld's fast mutual exclusion, with three slots of the file as its shared variables.
    Where `flock` works, only one process at a time gets as far as that algorithm.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        owner = [this_host(), *ProcessId.of(os.getpid()), secrets.token_hex(8)]
        self._name = json.dumps(owner).encode()
        self._is_held = False
        self._pause = _FIRST_RETRY_SECONDS
        self._last_seen: tuple[bytes, float] | None = None  # the holder's heartbeat, and since when
        self._beats = machine.DiskQueue("the log folder", report_background_error)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._path.open("r+b", buffering=0) as file:
            self._wait_for_flock(file)
            while not self._try_to_acquire():
                self._sleep()
            self._is_held = True
            self._beats.put_later(_BEAT_SECONDS, self._beat)
            try:
                yield
            finally:
                self._is_held = False
                with contextlib.suppress(OSError):
                    for slot in (_FAST_HOLDER, _HOLDER):
                        if self._read(slot) == self._name:
                            self._write(slot, b"")
                    fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have the descriptor too

    def _wait_for_flock(self, file: IO[bytes]) -> None:
        """Wait for `flock`, unless the file system lacks it or its holder is dead."""
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:  # Lustre releases the lock of a dead node late
                if self._is_holder_silent() and self._is_free(_HOLDER):
                    return
            except OSError:
                return
            self._sleep()

    def _try_to_acquire(self) -> bool:
        """Run one round of the algorithm, and return whether we hold the lock."""
        if not self._is_free(_HOLDER):
            return False
        self._write(_LAST_CONTENDER, self._name)
        if not self._is_free(_HOLDER):
            return False
        self._write(_HOLDER, self._name)
        if self._read(_LAST_CONTENDER) == self._name:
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
        return self._is_holder_silent()

    def _is_holder_silent(self) -> bool:
        """Return whether neither the holder nor its heartbeat has changed for a long time."""
        content = self._read(_HOLDER) + self._read(_HEARTBEAT)
        if self._last_seen is None or self._last_seen[0] != content:
            self._last_seen = content, time.monotonic()
        return time.monotonic() > self._last_seen[1] + _STALE_SECONDS

    def _beat(self) -> None:
        if self._is_held:
            self._write(_HEARTBEAT, secrets.token_hex(8).encode())
            self._beats.put_later(_BEAT_SECONDS, self._beat)

    def _sleep(self) -> None:
        time.sleep(_random.uniform(0.5, 1) * self._pause)
        self._pause = min(2 * self._pause, _MAX_RETRY_SECONDS)

    def _read(self, slot: int) -> bytes:
        with self._path.open("rb", buffering=0) as file:  # NFS looks for changes at each `open`
            return os.pread(file.fileno(), _SLOT_BYTES, slot).rstrip(b"\0")

    def _write(self, slot: int, content: bytes) -> None:
        with self._path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), content.ljust(_SLOT_BYTES, b"\0"), slot)
