"""What the first lines of a journal add up to, so that a reader need not read them again."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base.records import JournalRecord
from tbshim._folder import journal
from tbshim._folder.files import checksum_before, replacing
from tbshim._folder.formats import FORMAT
from tbshim._folder.journal import JournalLine, JournalReader
from tbshim._folder.run_spec import SPEC_TOPICS, RunSpec


@dataclass
class JournalIndex:
    """A journal, up to the byte `offset`. Stored, it is only a cache: losing it costs time."""

    offset: int = len(journal.HEADER)
    end: int = 0  # the position after those lines
    has_points: bool = False
    last_time: float = 0  # of the last of those lines
    last_step: int | None = None  # of the stream's first tag
    spec: RunSpec = field(default_factory=RunSpec)
    event_files: dict[int, str] = field(default_factory=dict)  # names by number
    described_bytes: dict[str, int] = field(default_factory=dict)  # by event file
    summary: dict[str, JournalLine] = field(default_factory=dict)  # each name's last write

    def reader(self, path: Path, on_corrupt: Callable[[str], None]) -> JournalReader:
        """Return a reader of the lines that come next."""
        return JournalReader(path, on_corrupt, self.offset, self.event_files)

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
        self.offset = reader.offset
        self.event_files = reader.event_files

    def summary_lines(self) -> list[JournalLine]:
        """Return records that leave the summary as all of those lines together would."""
        return sorted(self.summary.values(), key=lambda line: line.position)

    def save(self, path: Path, journal_path: Path) -> None:
        """Raises OSError."""
        with journal_path.open("rb") as file:
            checksum = checksum_before(file, self.offset)
        stored = {
            "version": FORMAT,
            "offset": self.offset,
            "checksum": checksum,
            "end": self.end,
            "has_points": self.has_points,
            "last_time": self.last_time,
            "last_step": self.last_step,
            "spec": {f.name: getattr(self.spec, f.name) for f in dataclasses.fields(self.spec)},
            "event_files": self.event_files,
            "described_bytes": self.described_bytes,
            "summary": self.summary,
        }
        with replacing(path) as file:
            file.write(json.dumps(stored).encode())

    @classmethod
    def load(cls, path: Path, journal_path: Path) -> "JournalIndex":
        """Return the stored index; an empty one if it is missing, torn, or of another journal."""
        try:
            stored = json.loads(path.read_bytes())
            with journal_path.open("rb") as file:
                checksum = checksum_before(file, stored["offset"])
            if stored["version"] == FORMAT and stored["checksum"] == checksum:
                return cls._from_stored(stored)
        except (OSError, ValueError, LookupError, TypeError):
            pass
        return cls()

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> "JournalIndex":
        summary = {
            name: JournalLine(JournalRecord(*record), position, time)
            for name, (record, position, time) in stored["summary"].items()
        }
        return cls(
            offset=stored["offset"],
            end=stored["end"],
            has_points=stored["has_points"],
            last_time=stored["last_time"],
            last_step=stored["last_step"],
            spec=RunSpec(**stored["spec"]),
            event_files={int(number): name for number, name in stored["event_files"].items()},
            described_bytes=stored["described_bytes"],
            summary=summary,
        )

    def _take(self, line: JournalLine) -> None:
        topic, data = line.record
        self.last_time = max(self.last_time, line.time)
        if topic in SPEC_TOPICS:
            self.spec.apply(line.record)
            return
        self.end = line.end
        if topic in ("file", "events"):
            self.described_bytes[data["file"]] = data.get("end", 0)
            self.last_step = data.get("step", self.last_step)
            self.has_points |= line.end > line.position
        elif topic == "summary":
            self._take_summary(line)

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
