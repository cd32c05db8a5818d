"""The record format of event files: length, its checksum, data, its checksum."""

import functools
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.pace import paced

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_MAX_EVENT_BYTES = 2**31  # protobuf's limit
_READ_BYTES = 64 * 1024


def frame(data: bytes) -> bytes:
    return _header(len(data)) + data + _checksum(data)


def read_events(
    path: Path, start: int, stop: int, on_corrupt: Callable[[str], None]
) -> Iterator[tuple[int, int, Any]]:
    """Yield (start, end, event) for each whole record in a range; None for a corrupt event."""
    for begin, end, data in paced(read_records(path, start, stop, on_corrupt)):
        try:
            yield begin, end, None if data is None else Event.FromString(data)
        except DecodeError:
            on_corrupt(f"{path}: the record at byte {begin} is not an event")
            yield begin, end, None


def read_records(
    path: Path, start: int, stop: int, on_corrupt: Callable[[str], None]
) -> Iterator[tuple[int, int, bytes | None]]:
    """A half-written last record ends the range quietly. No length is believed beyond `stop`."""
    buffer, base = b"", start

    def load(size: int) -> bool:
        nonlocal buffer, base
        if start + size > stop:
            return False
        with path.open("rb") as file:  # not held open: one run may have thousands of files
            file.seek(start)
            buffer, base = file.read(max(size, _READ_BYTES)), start
        return len(buffer) >= size

    while start < stop:
        if start + _HEADER.size > base + len(buffer) and not load(_HEADER.size):
            return
        length, _ = _HEADER.unpack_from(buffer, start - base)
        if length >= _MAX_EVENT_BYTES or not buffer.startswith(_header(length), start - base):
            if not _is_blank_from(path, start + _HEADER.size - 1):
                on_corrupt(f"{path}: corrupt record length at byte {start}; the rest is unreadable")
            return
        end = start + _HEADER.size + length + _CHECKSUM.size
        if end > stop or (end > base + len(buffer) and not load(end - start)):
            return
        data = buffer[start - base + _HEADER.size : end - base - _CHECKSUM.size]
        if buffer.startswith(_checksum(data), end - base - _CHECKSUM.size):
            yield start, end, data
        elif _is_blank_from(path, end - 1):
            return
        else:
            on_corrupt(f"{path}: corrupt record at byte {start}; it is skipped")
            yield start, end, None
        start = end


def _is_blank_from(path: Path, start: int) -> bool:
    """A machine that crashes can leave NUL bytes where a file's last writes should be."""
    with path.open("rb") as file:
        file.seek(start)
        return not any(block.strip(b"\0") for block in iter(lambda: file.read(_READ_BYTES), b""))


@functools.lru_cache(maxsize=1024)
def _header(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
