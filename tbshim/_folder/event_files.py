"""TensorBoard's event files: their record format, their names and their fingerprints.

A record is an event's length, the checksum of that length, the event, and the event's checksum.
A fingerprint identifies a file wherever it has been moved or copied in its log folder.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from google_crc32c import value as crc32c

from tbshim._base.reporter import OnProblem
from tbshim._folder.formats import file_size

CRC_OFFSET = 0xA282EAD8
# A record with a tag of 200 bytes. A longer record is likely to be media.
MAX_SCALAR_BYTES = 256
# A file starts with up to three events that hold no summary; with a graph, a few more.
MAX_HEADER_EVENTS = 10

_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")
_MAX_EVENT_BYTES = 2**31  # protobuf's limit
# About a thousand scalars. A run may have a thousand files that are read side by side.
_READ_BYTES = 64 * 1024
_WRITER_ID = re.compile(r"\.tbshim-([0-9a-f]{8})")
_ORIGIN = re.compile(r"tfevents\.\d+\.(.+)\.\d+\.tbshim-")
# rsync writes a file as `.NAME.XXXXXX`, and renames it when it is complete.
_RSYNC_NAME = re.compile(r"(?P<folder>.*/)?\.(?P<name>[^/]+)\.[0-9A-Za-z]{6}")

_file_numbers = itertools.count()


@dataclass(slots=True)
class StoredEvent:
    """An event, and the bytes `start` up to `end` that it takes in its file."""

    start: int
    end: int
    event: Any  # None if the record is corrupt


class FoundFile(NamedTuple):
    """A file's present path relative to the log folder, and its fingerprint if that is known."""

    path: str
    fingerprint: str | None


def frame(*events: bytes) -> bytes:
    """Return the records of serialised events, without a Python function call for each."""
    masked = [((c >> 15 | c << 17) + CRC_OFFSET) & 0xFFFFFFFF for c in map(crc32c, events)]
    parts = [b""] * (3 * len(events))
    parts[0::3] = map(_header, map(len, events))
    parts[1::3] = events
    parts[2::3] = map(_CHECKSUM.pack, masked)
    return b"".join(parts)


def read_events(path: Path, start: int, stop: int, on_corrupt: OnProblem) -> Iterator[StoredEvent]:
    """Yield each complete record between two offsets. Raises OSError if the file cannot be read.

    A half-written last record ends the range quietly. Other damage is reported to `on_corrupt`.
    """
    # A follower's uploader process reads no events, and these would be a sixth of its memory.
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    def report(problem: str) -> None:
        on_corrupt(f"{path}: {problem}. If you have an intact copy of the file, restore it")

    buffer, buffer_start = b"", start
    while start + _HEADER.size <= stop:
        if start + _HEADER.size > buffer_start + len(buffer):
            buffer, buffer_start = read_bytes(path, start, _READ_BYTES), start
            if len(buffer) < _HEADER.size:
                return
        length = _length_at(buffer, start - buffer_start)
        if length is None:
            if not _is_blank_from(path, start + _HEADER.size - 1):
                report(f"corrupt record length at byte {start}; the rest is unreadable")
            return
        end = start + _HEADER.size + length + _CHECKSUM.size
        if end > stop:
            return
        if end > buffer_start + len(buffer):
            buffer, buffer_start = read_bytes(path, start, max(end - start, _READ_BYTES)), start
            if len(buffer) < end - start:
                return
        data_end = end - buffer_start - _CHECKSUM.size
        data = buffer[data_end - length : data_end]
        event = None
        if buffer.startswith(_checksum(data), data_end):
            try:
                event = Event.FromString(data)
            except DecodeError:
                report(f"the record at byte {start} is not an event; it is skipped")
        elif _is_blank_from(path, end - 1):
            return
        else:
            report(f"corrupt record at byte {start}; it is skipped")
        yield StoredEvent(start, end, event)
        start = end


def events_in(path: Path) -> Iterator[Any]:
    """Yield a file's readable events. Damage and errors are ignored: the upload reports them."""
    return (stored.event for stored in _read_quietly(path) if stored.event)


def first_record_after(path: Path, offset: int) -> int | None:
    """Return where a record starts at or soon after an offset, if one does. Raises OSError."""
    buffer = read_bytes(path, offset, _READ_BYTES)
    candidates = range(len(buffer) - _HEADER.size)
    return next((offset + at for at in candidates if _length_at(buffer, at) is not None), None)


def read_bytes(path: Path, start: int, size: int) -> bytes:
    """Return a part of a file. No file is kept open, since one run may have thousands."""
    with path.open("rb") as file:
        file.seek(start)
        return file.read(size)


def new_file_name(writer_id: str, suffix: str) -> str:
    """Return a name for a writer's next event file."""
    # TensorBoard reads a folder's files in name order, hence the padding.
    ending = f"{next(_file_numbers):06d}.tbshim-{writer_id}{suffix}"
    return f"events.out.tfevents.{int(time.time()):010d}.{this_origin()}.{ending}"


def new_wandb_only_file_name(writer_id: str) -> str:
    """Return a name for a file of events that TensorBoard is not to read."""
    return f"tbshim-{next(_file_numbers):06d}.tbshim-{writer_id}.events"


def this_origin() -> str:
    """Return this host and process, as they appear in the name of an event file."""
    return f"{socket.gethostname()}.{os.getpid()}"


def origin_of_file(file: str) -> str:
    """Return `this_origin` of the tbshim writer that made an event file; "" if that is unknown."""
    match = _ORIGIN.search(os.path.basename(file))
    return match[1] if match else ""


def writer_of_file(file: str) -> str | None:
    """Return the id of the tbshim writer that made an event file; None for any other writer."""
    match = _WRITER_ID.search(os.path.basename(file))
    return match[1] if match else None


def stream_of_file(file: str) -> str:
    """Return the name under which a run lists an event file: its writer's id, or else its path."""
    return writer_of_file(file) or file


def plain_stream_name(fingerprint: str) -> str:
    """Return the name by which source ranges refer to a plain event file."""
    return f"@{fingerprint}"


def is_plain_stream(stream: str) -> bool:
    return stream.startswith("@")


def fingerprint_of(path: Path) -> str | None:
    """Return a hash of a file's records up to its first summary; None if it has no summary yet.

    The first record alone is not unique: some writers give it a time in whole seconds. If a file
    starts with many other events, such as graphs, the hash of those is used.
    """
    digest = hashlib.sha256()
    for number, stored in enumerate(_read_quietly(path), start=1):
        if stored.event:
            digest.update(stored.event.SerializeToString(deterministic=True))
        if number == MAX_HEADER_EVENTS or (stored.event and stored.event.HasField("summary")):
            return digest.hexdigest()[:16]
    return None


def identify_files(
    folder: Path, event_files: list[str], known: Mapping[str, str | None]
) -> dict[str, FoundFile]:
    """Return event files by their names, which are the paths at which they were first seen.

    `known` maps the names so far to their fingerprints, or to None. Of several copies of a file,
    the longest is returned.
    """
    fingerprints = {path: known.get(path) for path in event_files}
    new_paths = [path for path in event_files if path not in known]
    fingerprints |= {path: fingerprint_of(folder / path) for path in new_paths}
    if any(fingerprints[path] for path in new_paths):  # a new file may be a copy of any other
        fingerprints = {p: fingerprints[p] or fingerprint_of(folder / p) for p in event_files}
    by_fingerprint = {fingerprint: name for name, fingerprint in known.items() if fingerprint}
    by_base_name = {os.path.basename(name): name for name in known if not known[name]}
    found: dict[str, FoundFile] = {}
    for path in sorted(event_files, key=lambda path: (path not in known, path != _final(path))):
        fingerprint = fingerprints[path]
        if path in known:
            name = path
        elif fingerprint in by_fingerprint:
            name = by_fingerprint[fingerprint]
        else:
            earlier = _match_base_name(path, by_base_name)
            name = earlier if earlier and earlier not in fingerprints else _final(path)
        if fingerprint:
            by_fingerprint.setdefault(fingerprint, name)
        if name not in found or file_size(folder / path) > file_size(folder / found[name].path):
            found[name] = FoundFile(path, fingerprint)
    return found


class FirstMetadata:
    """Completes the events of one file, for a reader that has skipped the earlier events.

    TensorFlow 1 says only in a tag's first event whether its tensors are images, text and so on.
    """

    def __init__(self, path: Path) -> None:
        self._unread = events_in(path)
        self._by_tag: dict[str, Any] = {}

    def complete(self, event: Any) -> None:
        """Give each tensor that names no plugin the metadata of its tag's first event."""
        for value in event.summary.value:
            if value.HasField("tensor") and not value.metadata.plugin_data.plugin_name:
                while value.tag not in self._by_tag and (earlier := next(self._unread, None)):
                    for item in earlier.summary.value:
                        self._by_tag.setdefault(item.tag, item.metadata)
                if value.tag in self._by_tag:
                    value.metadata.CopyFrom(self._by_tag[value.tag])


def _read_quietly(path: Path) -> Iterator[StoredEvent]:
    with contextlib.suppress(OSError):
        yield from read_events(path, 0, path.stat().st_size, lambda problem: None)


def _length_at(buffer: bytes, offset: int) -> int | None:
    """Return the event length in the record header at an offset; None if that is no header."""
    length: int = _HEADER.unpack_from(buffer, offset)[0]
    is_valid = length < _MAX_EVENT_BYTES and buffer.startswith(_header(length), offset)
    return length if is_valid else None


def _is_blank_from(path: Path, start: int) -> bool:
    """Return whether the rest of a file is NUL bytes, as a crash of the machine can leave it."""
    with path.open("rb") as file:
        file.seek(start)
        return not any(block.strip(b"\0") for block in iter(lambda: file.read(_READ_BYTES), b""))


@functools.lru_cache(maxsize=1024)  # scalars come in few lengths
def _header(length: int) -> bytes:
    packed = length.to_bytes(8, "little")
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    """Return TensorFlow's masked CRC."""
    crc = crc32c(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + CRC_OFFSET) & 0xFFFFFFFF)


def _match_base_name(path: str, by_base_name: Mapping[str, str]) -> str | None:
    """Return the known name that has the same base name as a path."""
    base_name = os.path.basename(_final(path))
    if writer_of_file(path):  # the name of a tbshim file is unique even inside a longer name
        base_name = next((n for n in by_base_name if writer_of_file(n) and n in base_name), "")
    return by_base_name.get(base_name)


def _final(path: str) -> str:
    """Return the path that a file will have once rsync has finished copying it."""
    temporary = _RSYNC_NAME.fullmatch(path)
    return temporary.expand(r"\g<folder>\g<name>") if temporary else path
