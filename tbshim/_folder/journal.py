"""A stream's journal: JSON lines with the order of its events, and all that they cannot hold."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base.pace import paced
from tbshim._base.records import JournalRecord
from tbshim._folder import stored
from tbshim._folder.formats import FORMAT
from tbshim._folder.record_shapes import check_record
from tbshim._folder.run_spec import SPEC_TOPICS

HEADER = b'{"version": %d}\n' % FORMAT
# These hold what the program gave to wandb, which may be any object at all.
_TOPICS_WITH_OBJECTS = ("log", "summary")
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

    @property
    def end(self) -> int:
        """The position after this line's."""
        if self.record.topic == "events":
            return self.position + int(self.record.data["count"])
        if self.record.topic == "file" or self.record.topic in SPEC_TOPICS:
            return self.position
        return self.position + 1

    def to_bytes(self) -> bytes:
        """Return the line as it is stored. Values that JSON cannot hold are left out."""
        data = self.record.data
        if self.record.topic in _TOPICS_WITH_OBJECTS:
            data = data | {"values": _storable(data["values"])}
        line = [self.record.topic, self.position, self.time, data]
        return json.dumps(line, separators=(",", ":")).encode() + b"\n"


class JournalReader:
    """Reads a journal, which may still be growing. A corrupt line is reported and skipped.

    To go on where another reader stopped, pass its `offset` and `event_files`. A journal that
    `is_over` is not opened unless its size has changed. NFS may show a live one's size late.
    """

    def __init__(
        self,
        path: Path,
        on_corrupt: Callable[[str], None],
        offset: int = len(HEADER),
        event_files: Mapping[int, str] | None = None,
        is_over: bool = False,
    ) -> None:
        self._is_over = is_over
        self.offset = offset
        self.event_files = dict(event_files or {})  # names by number
        self._path = path
        self._on_corrupt = on_corrupt

    def new_lines(self) -> Iterator[JournalLine]:
        """Yield the whole lines that have not been read yet.

        A line counts as read when the next is asked for. So the line at which a loop breaks comes
        again in the next call. In `file` and `events` records, `file` is the event file's name.
        """
        while texts := self._read_ahead():
            for text in paced(texts):
                try:
                    line = self._parse(text)
                except stored.DAMAGED:
                    self._on_corrupt(
                        f"{self._path}: corrupt line at byte {self.offset}; it is skipped"
                    )
                else:
                    yield line
                self.offset += len(text)

    def _parse(self, text: bytes) -> JournalLine:
        topic, position, time, data = stored.from_plain(json.loads(text), _Stored)
        check_record(topic, data)
        if topic == "file":
            self.event_files[data["file"]] = data["name"]
        if topic in ("file", "events"):
            data["file"] = self.event_files[data["file"]]
        return JournalLine(JournalRecord(topic, data), position, time)

    def _read_ahead(self) -> list[bytes]:
        try:
            if self._is_over and self._path.stat().st_size == self.offset:
                return []
            with self._path.open("rb") as file:
                if len(HEADER) <= file.seek(0, os.SEEK_END) < self.offset:
                    self.offset = len(HEADER)  # the folder was moved, and its writer began anew
                file.seek(self.offset)
                return [text for text in file.readlines(_READ_BYTES) if text.endswith(b"\n")]
        except (FileNotFoundError, NotADirectoryError):
            return []


def _storable(values: dict[str, Any]) -> dict[str, Any]:
    storable = {}
    for name, value in values.items():
        with contextlib.suppress(TypeError, RecursionError):
            storable[name] = _plain(value)
    return storable


def _plain(value: Any) -> Any:
    """Return a copy. Raises TypeError for anything that JSON cannot hold."""
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError
