"""What the first lines of a journal add up to, so that a reader need not read them again."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base.records import JournalRecord
from tbshim._folder.journal.journal_file import JournalLine, JournalReader, Place
from tbshim._folder.journal.run_spec import SPEC_TOPICS, RunSpec
from tbshim._folder.journal.thinning import ThinningState
from tbshim._folder.storage import formats, stored
from tbshim._folder.storage.machine import Machine


@dataclass
class JournalIndex:
    """A journal, up to a `place`. Stored, it is only a cache: losing it costs time."""

    place: Place = field(default_factory=Place)
    end: int = 0  # the position after those lines
    has_points: bool = False
    logged_at: float | None = None  # of the last of those lines that has a point
    longest_pause: float = 0  # between two such lines, from the first scalar on
    is_closed: bool = False  # the writer has been closed since, though its stream goes on
    last_step: int | None = None  # of the series that has the most steps
    spec: RunSpec = field(default_factory=RunSpec)
    event_files: dict[int, str] = field(default_factory=dict)  # names by number
    described_bytes: dict[str, int] = field(default_factory=dict)  # by event file
    summary: dict[str, JournalLine] = field(default_factory=dict)  # each name's last write
    given_up: set[str] = field(default_factory=set)  # event files that get no more of their bytes
    thinning: ThinningState | None = None  # as of `end`
    is_over: bool = False  # its writer had gone when it was stored

    def reader(self, path: Path, on_corrupt: Callable[[str], None]) -> JournalReader:
        """Return a reader of the lines that come next."""
        return JournalReader(path, on_corrupt, self.place, self.event_files, self.is_over)

    def read_on(
        self,
        path: Path,
        on_corrupt: Callable[[str], None],
        may_take: Callable[[JournalLine], bool] = lambda line: True,
    ) -> None:
        """Take in the journal's further lines, up to the first that `may_take` refuses."""
        reader = self.reader(path, on_corrupt)
        for line in reader.new_lines():
            if not may_take(line):
                break
            self._take(line)
        self.place = reader.place
        self.event_files = reader.event_files
        if self.spec.end.get("awaits_exit") and (code := formats.true_exit_code(path)) is not None:
            self.spec.apply(JournalRecord("end", {"exit_code": code, "awaits_exit": False}))

    def summary_lines(self) -> list[JournalLine]:
        """Return records that leave the summary as all of those lines together would."""
        return sorted(self.summary.values(), key=lambda line: line.position)

    def save(self, path: Path, machine: Machine) -> None:
        """Raises OSError."""
        machine.replace(path, stored.encode(self))

    @classmethod
    def load(cls, path: Path, journal_path: Path) -> "JournalIndex":
        """Return the stored index; an empty one if it is missing, torn, or of another journal."""
        with contextlib.suppress(OSError, *stored.DAMAGED):
            index = stored.decode(path.read_bytes(), cls)
            with journal_path.open("rb") as file:
                if index.place.is_in(file):
                    return index
        return cls()

    def _take(self, line: JournalLine) -> None:
        topic, data = line.record
        if topic in SPEC_TOPICS:
            self.spec.apply(line.record)
            return
        self.end = max(self.end, line.end)
        if topic in ("events", "log", "table"):
            self._note_point(line.time)
        if data.get("is_given_up"):
            self.given_up.add(data["file"])
        elif topic in ("file", "events"):
            self.described_bytes[data["file"]] = data.get("end", 0)
            self.last_step = data.get("step", self.last_step)
            self.has_points |= line.end > line.position
        elif topic == "log" and not data["joins"]:
            self.last_step = data["step"]
        elif topic == "summary":
            self._take_summary(line)
        elif topic == "closed":
            self.is_closed = True

    def _note_point(self, time: float) -> None:
        if self.logged_at is not None and self.last_step is not None:
            self.longest_pause = max(self.longest_pause, time - self.logged_at)
        self.logged_at = time
        self.is_closed = False

    def _take_summary(self, line: JournalLine) -> None:
        data = line.record.data
        changes: dict[str, dict[str, Any]] = {}
        for name in data.get("removed", ()):
            changes[name] = {"values": {}, "removed": [name]}
        for name, value in data["values"].items():
            changes[name] = {"values": {name: value}}
        for name, change in changes.items():
            record = JournalRecord("summary", change | {"by_program": data.get("by_program")})
            self.summary[name] = line._replace(record=record)
