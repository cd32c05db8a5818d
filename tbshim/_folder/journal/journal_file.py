"""A stream's journal: JSON lines with the order of its events, and all that they cannot hold."""

import contextlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from tbshim._folder.journal.record_kinds import (
    EventFile,
    Events,
    JournalRecord,
    Log,
    record_of,
)
from tbshim._folder.storage import formats, stored
from tbshim._folder.storage.formats import FORMAT
from tbshim._folder.storage.open_folders import OpenFolders

HEADER = b'{"version": %d}\n' % FORMAT
_encode = json.JSONEncoder(separators=(",", ":")).encode
# Some thousand lines: few reads, and little memory.
_READ_BYTES = 2**20


class _Stored(NamedTuple):
    """A line as JSON has it."""

    topic: str
    position: int
    time: float
    data: dict[str, Any]


class JournalLine(NamedTuple):
    """A record, with its position in the stream and the time at which it was made."""

    record: JournalRecord
    position: int
    time: float
    event_file: str = ""  # a reader fills in the name of the one that the record gives by number

    @property
    def end(self) -> int:
        """The position after this line's."""
        return self.position + self.record.positions

    def to_bytes(self) -> bytes:
        """Return the line as it is stored."""
        line = _Stored(self.record.topic, self.position, self.time, self.record.to_data())
        if isinstance(self.record, Log):
            # msgspec writes floats ten times as fast, but NaN as null, and no lone surrogate.
            with contextlib.suppress(UnicodeError):
                if b"null" not in (text := msgspec.json.encode(line)):
                    return text + b"\n"
        return _encode(line).encode() + b"\n"


class Place(NamedTuple):
    """Where a reader is in a journal, and by what it knows that journal again."""

    offset: int = len(HEADER)
    line_bytes: int = 0  # of the line before
    checksum: int = 0  # of that line

    def after(self, text: bytes) -> "Place":
        return Place(self.offset + len(text), len(text), zlib.crc32(text))

    def is_in(self, file: IO[bytes]) -> bool:
        """Return whether a file has that line here. Afterwards the file is at the offset."""
        file.seek(self.offset - self.line_bytes)
        return zlib.crc32(file.read(self.line_bytes)) == self.checksum


class JournalReader:
    """Reads a journal, which may still be growing. A corrupt line is reported and skipped.

    To go on where another reader stopped, pass its `place` and `event_files`. A journal that
    `is_over` is not opened unless its size has changed. NFS may show a live one's size late.

    When a folder is renamed or deleted, its writer begins another part of the journal. The parts
    that `folders` finds are read in their order.
    """

    def __init__(
        self,
        path: Path,
        on_corrupt: Callable[[str], None],
        place: Place,
        event_files: Mapping[int, str],
        is_over: bool,
        folders: OpenFolders | None = None,
    ) -> None:
        self.place = place
        self.event_files = dict(event_files)  # names by number
        self.corrupt_lines = 0  # so far
        self._is_over = is_over
        self._path = path
        self._on_corrupt = on_corrupt
        self._folders = folders or OpenFolders()

    def new_lines(self) -> Iterator[JournalLine]:
        """Yield the whole lines that have not been read yet.

        A line counts as read when the next is asked for. So the line at which a loop breaks comes
        again in the next call.
        """
        while texts := self._read_ahead():
            for text in texts:
                try:
                    line = self._parse(text)
                except stored.DAMAGED:
                    if not text.startswith(formats.EXIT_PREFIX):
                        self.corrupt_lines += 1
                        place = f"{self._path}: corrupt line at byte {self.place.offset}"
                        self._on_corrupt(f"{place}; its points are taken from the event files")
                else:
                    yield line
                self.place = self.place.after(text)

    def _parse(self, text: bytes) -> JournalLine:
        topic, position, time, data = stored.from_plain(json.loads(text), _Stored)
        record = record_of(topic, data)
        if isinstance(record, EventFile):
            self.event_files[record.file] = record.name
        name = (
            self.event_files.get(record.file, "") if isinstance(record, EventFile | Events) else ""
        )
        return JournalLine(record, position, time, name)

    def _read_ahead(self) -> list[bytes]:
        is_at_start = self.place == Place()  # which is a place in every part
        texts = None if is_at_start else self._texts_in(self._path, self.place)
        return self._read_in_any_part() if texts is None else texts

    def _read_in_any_part(self) -> list[bytes]:
        """Go on in the part that has the reader's place, or else at the start of the next one."""
        parts = sorted([*self._folders.places_of(self._path), self._path], key=_number_of_part)
        later_parts = parts
        for index, part in enumerate(parts):
            texts = self._texts_in(part, self.place)
            if texts:
                return texts
            if texts is not None:
                later_parts = parts[index + 1 :]
        for part in later_parts:
            if texts := self._texts_in(part, Place()):
                self.place = Place()
                return texts
        return []

    def _texts_in(self, part: Path, place: Place) -> list[bytes] | None:
        """Return the next whole lines after a place, or None if the file lacks that or is gone."""
        try:
            if self._is_over and part.stat().st_size == place.offset:
                return []
            with part.open("rb") as file:
                if not place.is_in(file):
                    return None
                return [text for text in file.readlines(_READ_BYTES) if text.endswith(b"\n")]
        except (FileNotFoundError, NotADirectoryError):
            return None


def lines_of(path: Path, folders: OpenFolders | None = None) -> Iterator[JournalLine]:
    """Yield a journal's lines from its start. Damage is left to the reader that uploads it."""
    reader = JournalReader(path, lambda problem: None, Place(), {}, is_over=False, folders=folders)
    return reader.new_lines()


def _number_of_part(path: Path) -> int:
    """It is in the first record."""
    with contextlib.suppress(OSError, *stored.DAMAGED), path.open("rb") as file:
        file.readline()
        return int(_Stored(*json.loads(file.readline())).data["part"])
    return 0
