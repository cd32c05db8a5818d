"""The record format of event files: length, its checksum, data, its checksum."""

import contextlib
import functools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google_crc32c import value as crc32c

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
CRC_OFFSET = 0xA282EAD8
# A record with a tag of 200 bytes. Anything longer is likely to be media.
MAX_SCALAR_BYTES = 256
_MAX_EVENT_BYTES = 2**31  # protobuf's limit
# About a thousand scalars. A run may have a thousand files that are read side by side.
_READ_BYTES = 64 * 1024


@dataclass(slots=True)
class StoredEvent:
    """An event, and the bytes `start` up to `end` that it takes in its file."""

    start: int
    end: int
    event: Any  # None if the record is corrupt


def frame(data: bytes) -> bytes:
    """Return a serialised event as a record."""
    return _header(len(data)) + data + _checksum(data)


def frame_all(events: list[bytes]) -> bytes:
    """As `frame` for each, with no call of a Python function for each."""
    masked = [((c >> 15 | c << 17) + CRC_OFFSET) & 0xFFFFFFFF for c in map(crc32c, events)]
    parts = [b""] * (3 * len(events))
    parts[0::3] = map(_header, map(len, events))
    parts[1::3] = events
    parts[2::3] = map(_CHECKSUM.pack, masked)
    return b"".join(parts)


def read_events(
    path: Path, start: int, stop: int, on_corrupt: Callable[[str], None]
) -> Iterator[StoredEvent]:
    """Yield each whole record between two offsets. Raises OSError if the file cannot be read.

    A half-written last record ends the range quietly. Other damage is named to `on_corrupt`.
    """
    # A guest's side process reads no events, and these are a sixth of its memory.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    buffer = b""
    buffer_start = start
    while start + _HEADER.size <= stop:
        if start + _HEADER.size > buffer_start + len(buffer):
            buffer = read_bytes(path, start, _READ_BYTES)
            buffer_start = start
            if len(buffer) < _HEADER.size:
                return
        length, _ = _HEADER.unpack_from(buffer, start - buffer_start)
        if length >= _MAX_EVENT_BYTES or not buffer.startswith(
            _header(length), start - buffer_start
        ):
            if not _is_blank_from(path, start + _HEADER.size - 1):
                on_corrupt(f"{path}: corrupt record length at byte {start}; the rest is unreadable")
            return
        end = start + _HEADER.size + length + _CHECKSUM.size
        if end > stop:
            return
        if end > buffer_start + len(buffer):
            buffer = read_bytes(path, start, max(end - start, _READ_BYTES))
            buffer_start = start
            if len(buffer) < end - start:
                return
        data_end = end - buffer_start - _CHECKSUM.size
        data = buffer[data_end - length : data_end]
        event = None
        if buffer.startswith(_checksum(data), data_end):
            try:
                event = Event.FromString(data)
            except DecodeError:
                on_corrupt(f"{path}: the record at byte {start} is not an event")
        elif _is_blank_from(path, end - 1):
            return
        else:
            on_corrupt(f"{path}: corrupt record at byte {start}; it is skipped")
        yield StoredEvent(start, end, event)
        start = end


def events_in(path: Path) -> Iterator[Any]:
    """Yield a file's events, for a look at them. Whoever uploads it reports any damage or error."""
    with contextlib.suppress(OSError):
        for stored in read_events(path, 0, path.stat().st_size, lambda problem: None):
            if stored.event:
                yield stored.event


def first_record_after(path: Path, offset: int) -> int | None:
    """Return where a record starts at or soon after an offset, if one does. Raises OSError."""
    buffer = read_bytes(path, offset, _READ_BYTES)
    for start in range(len(buffer) - _HEADER.size):
        length, _ = _HEADER.unpack_from(buffer, start)
        if length < _MAX_EVENT_BYTES and buffer.startswith(_header(length), start):
            return offset + start
    return None


def read_bytes(path: Path, start: int, size: int) -> bytes:
    with path.open("rb") as file:  # not held open: one run may have thousands of files
        file.seek(start)
        return file.read(size)


def _is_blank_from(path: Path, start: int) -> bool:
    """A machine that crashes can leave NUL bytes where a file's last writes should be."""
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(_READ_BYTES):
            if block.strip(b"\0"):
                return False
    return True


@functools.lru_cache(maxsize=1024)  # scalars come in few lengths
def _header(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    """TensorFlow's masked CRC."""
    crc = crc32c(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + CRC_OFFSET) & 0xFFFFFFFF)
