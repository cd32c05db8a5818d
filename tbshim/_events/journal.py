"""A stream's journal: the order of its events, and all that event files cannot hold."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base import redact
from tbshim._base.pace import paced
from tbshim._base.records import Note

FORMAT = 2
REGISTRY = "tbshim.json"
LEASE_SUFFIX = ".stream.lease"
SETUP_TOPICS = ("settings", "config", "arguments", "hparams", "define", "end")
_READ_BYTES = 2**20


class NewerFormat(Exception):
    pass


@dataclass
class Setup:
    """What a stream's notes say of its run, whichever rows the run has."""

    settings: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    hparams: dict[str, Any] = field(default_factory=dict)
    define: dict[str, Any] = field(default_factory=dict)
    end: dict[str, Any] = field(default_factory=dict)
    changes: int = 0

    def take(self, note: Note) -> None:
        getattr(self, note.topic).update(note.data)
        if note.topic == "config":  # hparams win over the config, but not over a later change
            self.hparams.update({k: v for k, v in note.data.items() if k in self.hparams})
        self.changes += 1

    def notes(self) -> list[Note]:
        return [Note(topic, dict(data)) for topic in SETUP_TOPICS if (data := getattr(self, topic))]

    def copy(self) -> "Setup":
        changes = self.changes  # first, so that a change made meanwhile is seen as one
        return Setup(**dict(self.notes()), changes=changes)


def journal_path(folder: Path | str, stream: str) -> Path:
    """A stream from another folder is named by its path: `../val/0123abcd`."""
    place, name = os.path.split(stream)
    return Path(os.path.normpath(os.path.join(folder, place, f"tbshim-{name}.journal")))


def streams_in(folder: Path) -> list[str]:
    return [path.stem.removeprefix("tbshim-") for path in folder.glob("tbshim-*.journal")]


def check_format(folder: Path) -> None:
    """Raise NewerFormat if a later release has written here."""
    for path in (folder / REGISTRY, *folder.glob("tbshim-*.journal")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            with path.open("rb") as file:
                head = json.loads(file.read() if path.name == REGISTRY else file.readline())
            if (version := head["version"]) > FORMAT:
                known = f"and this tbshim knows up to {FORMAT}; upgrade tbshim"
                raise NewerFormat(f"{path} has format version {version}, {known}")


def header() -> bytes:
    return b'{"version": %d}\n' % FORMAT


def line(note: Note, position: int, time: float) -> bytes:
    data = note.data
    if "values" in data and note.topic in ("log", "summary"):  # the program's: any object at all
        data = {**data, "values": {}}
        for name, value in note.data["values"].items():
            with contextlib.suppress(TypeError, RecursionError):
                data["values"][name] = _plain(value)
    return json.dumps([note.topic, position, time, data], separators=(",", ":")).encode() + b"\n"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if not isinstance(value, str | int | float | None):
        raise TypeError
    return redact.scrub(value) if isinstance(value, str) else value


class JournalReader:
    """Yields (note, position, time), from where it left off. A line is read once it is let go."""

    def __init__(self, path: Path, on_corrupt: Callable[[str], None]) -> None:
        self._path, self._on_corrupt, self._offset = path, on_corrupt, len(header())
        self._files: dict[int, str] = {}

    def __iter__(self) -> Iterator[tuple[Note, int, float]]:
        while lines := self._whole_lines():
            for text in paced(lines):
                try:
                    topic, position, time, data = json.loads(text)
                    if topic == "file":
                        self._files[data["file"]] = data["name"]
                    if topic in ("file", "events"):
                        data["file"] = self._files[data["file"]]
                except (ValueError, TypeError, KeyError):
                    self._on_corrupt(f"{self._path}: corrupt line at byte {self._offset}")
                else:
                    yield Note(topic, data), position, time
                self._offset += len(text)

    def _whole_lines(self) -> list[bytes]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as f:
            f.seek(self._offset)
            return [text for text in f.readlines(_READ_BYTES) if text.endswith(b"\n")]
        return []
