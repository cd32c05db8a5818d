"""What an uploader notes of its run for the next one. Losing the notes costs only time."""

import contextlib
import copy
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from tbshim._folder import leases, state
from tbshim._folder.storage import formats, stored
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.machine import Machine
from tbshim._folder.storage.record_file import RecordFile
from tbshim._upload.rows.sent_ranges import SentRanges
from tbshim._upload.rows.stamps import Span, Stamp

# An uploader with rows on their way notes the time this often.
BEAT_SECONDS = 5
# No cluster's clocks are further apart than this.
_MAX_SKEW_SECONDS = 3600

_Note = TypeVar("_Note")


@dataclass
class Checkpoint:
    """The sum of the stamps in a run's first rows."""

    sent: SentRanges = field(default_factory=SentRanges)
    rows: int = 0  # with those that others have logged
    own_rows: int = 0  # those that have a stamp
    next_step: int = 0  # one past the `_step` of the last row
    last_spans: list[Span] = field(default_factory=list)  # by which that row is known again
    last_step: int | None = None  # the training step of the last row that has a stamp

    def add(self, number: int, stamp: Stamp | None, step: int | None) -> None:
        """Add the next row: its `_step`, and if it is ours, its stamp and its training step."""
        self.rows += 1
        self.next_step = number + 1
        self.last_spans = stamp.spans if stamp else []
        if stamp:
            self.sent.add(stamp)
            self.own_rows += 1
            self.last_step = step

    def copy(self) -> "Checkpoint":
        other = copy.copy(self)
        other.sent = SentRanges.union([self.sent])
        return other


class Instant(NamedTuple):
    """A time, by both clocks of one machine."""

    host: str
    uptime: float
    time: float

    @classmethod
    def now(cls, machine: Machine) -> "Instant":
        return cls(machine.host(), machine.uptime(), machine.time())

    def least_age(self, machine: Machine) -> float:
        """Return how many seconds have surely passed since."""
        if self.host == machine.host():
            return machine.uptime() - self.uptime
        return machine.time() - self.time - _MAX_SKEW_SECONDS


class HandedRow(NamedTuple):
    """A row that may have reached wandb-core."""

    number: int  # its `_step`
    step: int
    stamp: str


@dataclass
class Handed:
    """Says that rows have been handed to wandb which the server has not confirmed."""

    checkpoint: Checkpoint  # as it will be if they all arrive
    alive_at: Instant | None = None  # the uploader's last sign of life
    is_dead: bool = False  # its side process has seen it dead, and `alive_at` says when
    is_count_exact: bool = False  # nobody else has logged rows, and no earlier row is in doubt
    is_last: bool = False  # the uploader has said that it hands over no more
    is_delivered: bool = False  # and wandb has said that it uploaded them all
    # For a wandb-core that outlives the uploader, which may die in the middle of its last rows.
    start_id: str | None = None  # see `RunInfo`
    before_last_rows: Checkpoint | None = None
    last_rows: list[HandedRow] = field(default_factory=list)

    def up_to(self, next_step: int) -> "Handed":
        """Return the note less the rows that its wandb-core, whose next `_step` is given, lacks."""
        checkpoint = (self.before_last_rows or self.checkpoint).copy()
        for number, step, stamp in self.last_rows:
            if number < next_step:
                checkpoint.add(number, Stamp.from_text(stamp), step)
        return Handed(checkpoint, self.alive_at, start_id=self.start_id)


class Ending(NamedTuple):
    """With what an uploader has ended the run."""

    exit_code: int | None
    streams_over: int  # how many of its streams were no longer being written


@dataclass
class RunState:
    """What is known of the run on the server."""

    confirmed: Checkpoint = field(default_factory=Checkpoint)
    confirmed_at: float | None = None
    # Positions that have been read and make no row; and the x-axis of each series.
    without_rows: SentRanges = field(default_factory=SentRanges)
    # By stream: how many of its points had been sent by then. Some of those positions may have
    # made no row only because an earlier pass had sent them.
    calls_needed: dict[str, int] = field(default_factory=dict)
    ending: Ending | None = None
    last_error: str | None = None  # with the server's address; None once a later row is confirmed

    def confirm(self, checkpoint: Checkpoint, now: float) -> None:
        if checkpoint.own_rows > self.confirmed.own_rows:
            self.confirmed_at = now
            self.last_error = None
        self.confirmed = checkpoint

    def add_without_row(self, stamp: Stamp, sent_so_far: SentRanges) -> None:
        for stream in {span.stream for span in stamp.spans}:
            calls = sent_so_far.calls.get(stream, 0)
            if calls < self.calls_needed.get(stream, 0):  # what was noted before no longer holds
                self.without_rows.ranges.pop(stream, None)
            self.calls_needed[stream] = calls
        self.without_rows.add(stamp)

    def sum_with(
        self, checkpoint: Checkpoint, refused: Iterable[Stamp], current_pass: int
    ) -> SentRanges:
        """Return all that a pass need not send if the run has a checkpoint's rows."""
        calls = checkpoint.sent.calls
        ranges = self.without_rows.ranges.items()
        still_true = {
            s: by_pass for s, by_pass in ranges if calls.get(s, 0) >= self.calls_needed.get(s, 0)
        }
        without_rows = SentRanges(ranges=still_true, axes=self.without_rows.axes)
        sent = SentRanges.union([without_rows, checkpoint.sent], current_pass)
        for stamp in refused:
            sent.add(stamp)
        return sent


@dataclass
class Notes:
    """A run's notes. Each is a record, and None if there is no such record."""

    state: RunState | None = None
    handed: Handed | None = None
    exported: Handed | None = None  # the same for wandb's offline files, since the run was online

    @property
    def confirmed(self) -> Checkpoint:
        return self.state.confirmed if self.state else Checkpoint()

    @property
    def furthest(self) -> Checkpoint:
        """The run as it would be if nothing had been lost."""
        latest = self.exported or self.handed
        return latest.checkpoint if latest else self.confirmed


class NoteFiles:
    """Where a run's notes are.

    The uploader that has the run's lease keeps them in its writer's file, which needs no lock. They
    move to the folder's shared records when it lets go, or once another process finds it dead.
    """

    def __init__(self, folder: LogFolder, run_id: str) -> None:
        self.state = formats.run_file(folder.path, run_id, "checkpoint")
        self.handed = formats.run_file(folder.path, run_id, "handed")
        self.exported = formats.run_file(folder.path, run_id, "exported")
        self.paths = (self.state, self.handed, self.exported)
        self._lease = formats.run_lease_path(folder.path, run_id)
        self._folder = folder

    def load(self) -> Notes:
        # In the reverse order of their writing, so that rows that are being confirmed are in one.
        handed = self._read(self.handed)
        notes = Notes(
            _decode(self._read(self.state), RunState),
            _decode(handed, Handed),
            _decode(self._read(self.exported), Handed),
        )
        if handed not in (None, NO_NOTE) and notes.handed is None:  # a crash has torn it
            notes.handed = Handed(notes.confirmed)
        return notes

    def save(self, notes: Notes) -> None:
        """Write them now, while nobody has the run's lease. Raises OSError."""
        records = zip(self.paths, (notes.state, notes.handed, notes.exported), strict=True)
        self._share({path: stored.encode(note) for path, note in records})

    def collect(self) -> None:
        """Move them from the last uploader's file to the shared records, and end its lease."""
        if leases.writers_file_of(self._lease):
            self._share({path: self._read(path) for path in self.paths})

    def _share(self, records: dict[Path, bytes | None]) -> None:
        records[self._lease] = leases.released(self._lease)
        state.write(records, self._folder.machine)
        self._folder.upload([self.state.with_name(formats.STATE)])

    def _read(self, path: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            writers_file = leases.writers_file_of(self._lease)
            content = RecordFile(writers_file).read(path.name) if writers_file else None
            return state.read(path) if content is None else content
        return None


# What is written in the place of a note that no longer holds.
NO_NOTE = stored.encode(None)


def _decode(content: bytes | None, kind: type[_Note]) -> _Note | None:
    with contextlib.suppress(*stored.DAMAGED):
        return stored.decode(content or b"", kind)
    return None
