"""A file of named records, which is changed in place and survives a crash at any byte.

The folder is its user's, who may delete it at any moment. So no file is created or renamed there to
replace another. A change writes its records and a new table of contents into unused space, and then
a pointer to that table. There are two pointers, which are written in turn.
"""

import contextlib
import json
import os
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

from tbshim._folder.storage.machine import THIS_MACHINE, Machine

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
