"""What the first lines of a journal add up to, so that a reader need not read them again."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tbshim._folder import state
from tbshim._folder.journal import record_kinds as kinds
from tbshim._folder.journal.journal_file import JournalLine, JournalReader, Place
from tbshim._folder.journal.run_spec import RunSpec
from tbshim._folder.journal.thinning import ThinningState
from tbshim._folder.storage import formats, stored
from tbshim._folder.storage.machine import Machine
from tbshim._folder.storage.open_folders import OpenFolders


class _SummaryLine(NamedTuple):
    """A journal line that changes one name in the summary."""

    record: kinds.SummaryChange
    position: int
    time: float


@dataclass
class JournalIndex:
    """A journal, up to a `place`. Stored, it is only a cache: losing it costs time."""

    place: Place = field(default_factory=Place)
    end: int = 0  # the position after those lines
    has_points: bool = False
    logged_at: float | None = None  # of the last of those lines with a point that alerts go by
    longest_pause: float = 0  # between two such lines, from the first scalar on
    is_closed: bool = False  # the writer has been closed since, though its stream goes on
    last_step: int | None = None  # of the main series
    spec: RunSpec = field(default_factory=RunSpec)
    event_files: dict[int, str] = field(default_factory=dict)  # names by number
    described_bytes: dict[str, int] = field(default_factory=dict)  # by event file
    summary: dict[str, _SummaryLine] = field(default_factory=dict)  # each name's last write
    given_up: set[str] = field(default_factory=set)  # event files that get no more of their bytes
    thinning: ThinningState | None = None  # as of `end`
    is_over: bool = False  # its writer had gone when it was stored

    def reader(
        self, path: Path, on_corrupt: Callable[[str], None], folders: OpenFolders | None = None
    ) -> JournalReader:
        """Return a reader of the lines that come next."""
        return JournalReader(path, on_corrupt, self.place, self.event_files, self.is_over, folders)

    def read_on(
        self,
        path: Path,
        on_corrupt: Callable[[str], None],
        may_take: Callable[[JournalLine], bool] = lambda line: True,
        folders: OpenFolders | None = None,
    ) -> None:
        """Take in the journal's further lines, up to the first that `may_take` refuses."""
        reader = self.reader(path, on_corrupt, folders)
        for line in reader.new_lines():
            if not may_take(line):
                break
            self._take(line)
        self.place = reader.place
        self.event_files = reader.event_files
        end = self.spec.end
        if end and end.awaits_exit and (code := formats.true_exit_code(path)) is not None:
            self.spec.apply(kinds.End(code, end.time))

    def summary_lines(self) -> list[JournalLine]:
        """Return records that leave the summary as all of those lines together would."""
        return sorted(
            (JournalLine(*line) for line in self.summary.values()), key=lambda line: line.position
        )

    def save(self, path: Path, machine: Machine) -> None:
        """Raises OSError."""
        state.write({path: stored.encode(self)}, machine)

    @classmethod
    def load(cls, path: Path, journal_path: Path) -> "JournalIndex":
        """Return the stored index; an empty one if it is missing, torn, or of another journal."""
        with contextlib.suppress(OSError, *stored.DAMAGED):
            index = stored.decode(state.read(path) or b"", cls)
            with journal_path.open("rb") as file:
                if index.place.is_in(file):
                    return index
        return cls()

    def _take(self, line: JournalLine) -> None:
        match line.record:
            case kinds.SpecRecord() as record:
                self.spec.apply(record)
                return
            case kinds.EventFile(is_given_up=True):
                self.given_up.add(line.event_file)
            case kinds.EventFile():
                self.described_bytes[line.event_file] = 0
            case kinds.Events() as events:
                self._note_point(line.time, events.step, is_watched=events.step is not None)
                self.described_bytes[line.event_file] = events.end
                self.has_points |= events.count > 0
            case kinds.Log() as log:
                step = log.step if log.main_step is None and not log.joins else log.main_step
                self._note_point(line.time, step, log.is_watched)
            case kinds.Table():
                self._note_point(line.time, None, is_watched=False)
            case kinds.SummaryChange() as change:
                self._take_summary(change, line)
            case kinds.Closed():
                self.is_closed = True
        self.end = max(self.end, line.end)

    def _note_point(self, time: float, step: int | None, is_watched: bool) -> None:
        self.is_closed = False
        if self.last_step is not None and not is_watched:
            return
        if self.logged_at is not None and self.last_step is not None:
            self.longest_pause = max(self.longest_pause, time - self.logged_at)
        self.logged_at = time
        self.last_step = self.last_step if step is None else step

    def _take_summary(self, change: kinds.SummaryChange, line: JournalLine) -> None:
        by_name = {name: kinds.SummaryChange({}, [name]) for name in change.removed}
        for name, value in change.values.items():
            by_name[name] = kinds.SummaryChange({name: value}, by_program=change.by_program)
        for name, record in by_name.items():
            self.summary[name] = _SummaryLine(record, line.position, line.time)
