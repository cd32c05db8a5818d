"""TensorBoard's event files: their record format, their names and their fingerprints."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from google_crc32c import value as crc32c

# The record format of event files: length, its checksum, data, its checksum.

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
    # A follower's uploader process reads no events, and these are a sixth of its memory.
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


# The names of tbshim's event files, and what they say of their writer.

_WRITER_ID = re.compile(r"\.tbshim-([0-9a-f]{8})")
_ORIGIN = re.compile(r"tfevents\.\d+\.(.+)\.\d+\.tbshim-")

_file_numbers = itertools.count()


def new_file_name(writer_id: str, suffix: str) -> str:
    """Return a name for a writer's next event file."""
    # TensorBoard reads a folder's files in name order, hence the padding.
    ending = f"{next(_file_numbers):06d}.tbshim-{writer_id}{suffix}"
    return f"events.out.tfevents.{int(time.time()):010d}.{this_origin()}.{ending}"


def new_wandb_only_file_name(writer_id: str) -> str:
    """Return a name for a file of events that TensorBoard is not to read."""
    return f"tbshim-{next(_file_numbers):06d}.tbshim-{writer_id}.events"


def this_origin() -> str:
    """Return this host and process, as the name of an event file has them."""
    return f"{socket.gethostname()}.{os.getpid()}"


def origin_of_file(file: str) -> str:
    """Return `this_origin` of the tbshim writer that made an event file; "" if that is unknown."""
    match = _ORIGIN.search(os.path.basename(file))
    return match[1] if match else ""


def writer_of_file(file: str) -> str | None:
    """Return the id of the tbshim writer that made an event file; None for any other writer."""
    if match := _WRITER_ID.search(os.path.basename(file)):
        return match[1]
    return None


def stream_of_file(file: str) -> str:
    """Return the name under which a run lists an event file: its writer's id, or its own path."""
    return writer_of_file(file) or file


# Knows an event file by what it is, wherever it has been moved or copied in its log folder.

# rsync writes a file as `.NAME.XXXXXX`, and renames it when it is whole.
_TEMPORARY_NAME = re.compile(r"\.(?P<name>.+)\.[0-9A-Za-z]{6}")
# A file starts with up to three events that hold no summary; with a graph, a few more.
MAX_HEADER_EVENTS = 10


class FoundFile(NamedTuple):
    """Where a file is now, relative to the log folder; and its mark, if that had to be read."""

    path: str
    fingerprint: str | None


def identify_files(
    folder: Path, event_files: list[str], known: Mapping[str, str | None]
) -> dict[str, FoundFile]:
    """Return the files by their names, which are the paths at which they were first seen.

    `known` has the names so far, with their marks where those are known. Of several copies of a
    file, the longest is returned.
    """
    fingerprints = {path: known.get(path) for path in event_files}
    fingerprints |= {
        path: fingerprint_of(folder / path) for path in event_files if path not in known
    }
    if any(
        fingerprints[path] for path in event_files if path not in known
    ):  # it may be a copy of any
        fingerprints = {
            path: fingerprint or fingerprint_of(folder / path)
            for path, fingerprint in fingerprints.items()
        }
    by_fingerprint = {fingerprint: name for name, fingerprint in known.items() if fingerprint}
    without_fingerprint = {os.path.basename(name): name for name in known if not known[name]}
    found: dict[str, FoundFile] = {}
    for path in sorted(event_files, key=lambda path: (path not in known, path != _final(path))):
        fingerprint = fingerprints[path]
        if path in known:
            name = path
        elif fingerprint in by_fingerprint:
            name = by_fingerprint[fingerprint]
        elif (
            namesake := _namesake(path, without_fingerprint)
        ) and namesake not in fingerprints:  # it has moved
            name = namesake
        else:
            name = _final(path)
        if fingerprint:
            by_fingerprint.setdefault(fingerprint, name)
        if name not in found or _size(folder / path) > _size(folder / found[name].path):
            found[name] = FoundFile(path, fingerprint)
    return found


def fingerprint_of(path: Path) -> str | None:
    """Return a hash of a file's records up to its first summary; None if it has none yet.

    The first record alone would not do: some writers give it a time in whole seconds. If a file
    starts with many other events, such as graphs, those will do.
    """
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):
        events = read_events(path, 0, path.stat().st_size, lambda problem: None)
        for number, stored in enumerate(events, start=1):
            if stored.event:
                digest.update(stored.event.SerializeToString(deterministic=True))
            if number == MAX_HEADER_EVENTS or (stored.event and stored.event.HasField("summary")):
                return digest.hexdigest()[:16]
    return None


def plain_stream_name(fingerprint: str) -> str:
    """Return the name under which stamps know a file, when its positions are byte offsets."""
    return f"@{fingerprint}"


def is_plain_stream(stream: str) -> bool:
    return stream.startswith("@")


def _namesake(path: str, names: Mapping[str, str]) -> str | None:
    """`names` are by their last parts. That of a tbshim file says enough even inside another."""
    base_name = os.path.basename(_final(path))
    if writer_of_file(path):
        parts = (part for part in names if writer_of_file(part) and part in base_name)
        return names.get(next(parts, ""))
    return names.get(base_name)


def _final(path: str) -> str:
    place, name = os.path.split(path)
    if temporary := _TEMPORARY_NAME.fullmatch(name):
        return os.path.join(place, temporary["name"])
    return path


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


# TensorFlow 1 says only in a tag's first event whether its tensors are images, text and so on.


class FirstMetadata:
    """Completes the events of one file, for a reader that has skipped the earlier ones."""

    def __init__(self, path: Path) -> None:
        self._unread = events_in(path)
        self._by_tag: dict[str, Any] = {}

    def complete(self, event: Any) -> None:
        """Give each tensor that names no plugin the metadata of its tag."""
        for value in event.summary.value:
            is_unnamed = value.HasField("tensor") and not value.metadata.plugin_data.plugin_name
            if is_unnamed and (metadata := self._metadata_of(value.tag)):
                value.metadata.CopyFrom(metadata)

    def _metadata_of(self, tag: str) -> Any:
        """The file is read only as far as the tag's first event."""
        while tag not in self._by_tag and (event := next(self._unread, None)):
            for value in event.summary.value:
                self._by_tag.setdefault(value.tag, value.metadata)
        return self._by_tag.get(tag)
