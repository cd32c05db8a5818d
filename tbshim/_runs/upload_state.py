"""How far a run's upload has got, as the folder stores it and as W&B's rows show it."""

import contextlib
import copy
import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from tbshim._base.reporter import Reporter, report_background_error
from tbshim._base.threads import Flag
from tbshim._folder import formats, leases, state_file
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import Machine
from tbshim._folder.state_file import RecordFile
from tbshim._rows.source_ranges import SOURCES_KEY, RowSources, SentRanges, SourceRange
from tbshim._rows.tag_mapping import step_of
from tbshim._runs.protocols import PAGE_ROWS, RunPath, RunUnreadable, Server

# What an uploader notes of its run for the next one. Losing the notes costs only time.

# An uploader with rows on their way notes the time this often.
HEARTBEAT_SECONDS = 5
# No cluster's clocks are further apart than this.
_MAX_SKEW_SECONDS = 3600

_Record = TypeVar("_Record")


class UploadProgress(msgspec.Struct):
    """The sum of the stamps in a run's first rows."""

    sent: SentRanges = msgspec.field(default_factory=SentRanges)
    rows: int = 0  # with those that others have logged
    own_rows: int = 0  # those that have a stamp
    next_step: int = 0  # one past the `_step` of the last row
    last_ranges: list[SourceRange] = msgspec.field(
        default_factory=list, name="last_spans"
    )  # by which that row is known again
    last_step: int | None = None  # the training step of the last row that has a stamp

    def add(self, number: int, sources: RowSources | None, step: int | None) -> None:
        """Add the next row: its `_step`, and if it is ours, its stamp and its training step."""
        self.rows += 1
        self.next_step = number + 1
        self.last_ranges = sources.ranges if sources else []
        if sources:
            self.sent.add(sources)
            self.own_rows += 1
            self.last_step = step

    def copy(self) -> "UploadProgress":
        other = copy.copy(self)
        other.sent = SentRanges.union([self.sent])
        return other


class Timestamp(NamedTuple):
    """A time, by both clocks of one machine."""

    host: str
    uptime: float
    time: float

    @classmethod
    def now(cls, machine: Machine) -> "Timestamp":
        return cls(machine.host(), machine.uptime(), machine.time())

    def min_age(self, machine: Machine) -> float:
        """Return how many seconds have surely passed since."""
        if self.host == machine.host():
            return machine.uptime() - self.uptime
        return machine.time() - self.time - _MAX_SKEW_SECONDS


class InFlightRow(NamedTuple):
    """A row that may have reached wandb-core."""

    number: int  # its `_step`
    step: int
    sources: str


class InFlight(msgspec.Struct):
    """Says that rows have been handed to wandb which the server has not confirmed."""

    progress: UploadProgress = msgspec.field(name="checkpoint")  # as it will be if they all arrive
    alive_at: Timestamp | None = None  # the uploader's last sign of life
    is_dead: bool = False  # its uploader process has seen it dead, and `alive_at` says when
    is_count_exact: bool = False  # nobody else has logged rows, and no earlier row is in doubt
    is_last: bool = False  # the uploader has said that it hands over no more
    is_delivered: bool = False  # and wandb has said that it uploaded them all
    # For a wandb-core that outlives the uploader, which may die in the middle of its last rows.
    start_id: str | None = None  # see `RunInfo`
    before_last_rows: UploadProgress | None = None
    last_rows: list[InFlightRow] = msgspec.field(default_factory=list)

    def up_to(self, next_step: int) -> "InFlight":
        """Return the note less the rows that its wandb-core, whose next `_step` is given, lacks."""
        progress = (self.before_last_rows or self.progress).copy()
        for number, step, sources in self.last_rows:
            if number < next_step:
                progress.add(number, RowSources.from_text(sources), step)
        return InFlight(progress, self.alive_at, start_id=self.start_id)


class RunEnding(NamedTuple):
    """With what an uploader has ended the run."""

    exit_code: int | None
    streams_over: int  # how many of its streams were no longer being written


@dataclass
class ServerState:
    """What is known of the run on the server."""

    confirmed: UploadProgress = field(default_factory=UploadProgress)
    confirmed_at: float | None = None
    # Positions that have been read and make no row; and the x-axis of each series.
    without_rows: SentRanges = field(default_factory=SentRanges)
    # By stream: how many of its points had been sent by then. Some of those positions may have
    # made no row only because an earlier pass had sent them.
    calls_needed: dict[str, int] = field(default_factory=dict)
    ending: RunEnding | None = None
    last_error: str | None = None  # with the server's address; None once a later row is confirmed

    def confirm(self, progress: UploadProgress, now: float) -> None:
        if progress.own_rows > self.confirmed.own_rows:
            self.confirmed_at = now
            self.last_error = None
        self.confirmed = progress

    def add_without_row(self, sources: RowSources, sent_so_far: SentRanges) -> None:
        for stream in {source_range.stream for source_range in sources.ranges}:
            calls = sent_so_far.calls.get(stream, 0)
            if calls < self.calls_needed.get(stream, 0):  # what was noted before no longer holds
                self.without_rows.ranges.pop(stream, None)
            self.calls_needed[stream] = calls
        self.without_rows.add(sources)

    def sent_ranges_with(
        self, progress: UploadProgress, refused: Iterable[RowSources], current_backfill: int
    ) -> SentRanges:
        """Return all that a pass need not send if the run has a checkpoint's rows."""
        calls = progress.sent.calls
        ranges = self.without_rows.ranges.items()
        still_true = {
            s: by_backfill
            for s, by_backfill in ranges
            if calls.get(s, 0) >= self.calls_needed.get(s, 0)
        }
        without_rows = SentRanges(ranges=still_true, axes=self.without_rows.axes)
        sent = SentRanges.union([without_rows, progress.sent], current_backfill)
        for sources in refused:
            sent.add(sources)
        return sent


@dataclass
class UploadState:
    """A run's notes. Each is a record, and None if there is no such record."""

    server_state: ServerState | None = None
    in_flight: InFlight | None = None
    offline: InFlight | None = None  # the same for wandb's offline files, since the run was online

    @property
    def confirmed(self) -> UploadProgress:
        return self.server_state.confirmed if self.server_state else UploadProgress()

    @property
    def latest_progress(self) -> UploadProgress:
        """The run as it would be if nothing had been lost."""
        latest = self.offline or self.in_flight
        return latest.progress if latest else self.confirmed


class UploadStateFiles:
    """Where a run's notes are.

    The uploader that has the run's lease keeps them in its writer's file, which needs no lock. They
    move to the folder's shared records when it lets go, or once another process finds it dead.
    """

    def __init__(self, folder: LogFolder, run_id: str) -> None:
        self.state = formats.run_file(folder.path, run_id, "checkpoint")
        self.in_flight = formats.run_file(folder.path, run_id, "handed")
        self.offline = formats.run_file(folder.path, run_id, "exported")
        self.paths = (self.state, self.in_flight, self.offline)
        self._lease = formats.run_lease_path(folder.path, run_id)
        self._folder = folder

    def load(self) -> UploadState:
        # In the reverse order of their writing, so that rows that are being confirmed are in one.
        in_flight = self._read(self.in_flight)
        upload_state = UploadState(
            _decode(self._read(self.state), ServerState),
            _decode(in_flight, InFlight),
            _decode(self._read(self.offline), InFlight),
        )
        if (
            in_flight not in (None, EMPTY_RECORD) and upload_state.in_flight is None
        ):  # a crash has torn it
            upload_state.in_flight = InFlight(upload_state.confirmed)
        return upload_state

    def save(self, upload_state: UploadState) -> None:
        """Write them now, while nobody has the run's lease. Raises OSError."""
        records = zip(
            self.paths,
            (upload_state.server_state, upload_state.in_flight, upload_state.offline),
            strict=True,
        )
        self._share({path: formats.encode(note) for path, note in records})

    def collect(self) -> None:
        """Move them from the last uploader's file to the shared records, and end its lease."""
        if leases.writer_file_of(self._lease):
            self._share({path: self._read(path) for path in self.paths})

    def _share(self, records: dict[Path, bytes | None]) -> None:
        records[self._lease] = leases.released(self._lease)
        state_file.write(records, self._folder.machine)
        self._folder.upload([self.state.with_name(formats.STATE)])

    def _read(self, path: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            writer_file = leases.writer_file_of(self._lease)
            content = RecordFile(writer_file).read(path.name) if writer_file else None
            return state_file.read(path) if content is None else content
        return None


# What is written in the place of a note that no longer holds.
EMPTY_RECORD = formats.encode(None)


def _decode(content: bytes | None, kind: type[_Record]) -> _Record | None:
    with contextlib.suppress(*formats.DECODE_ERRORS):
        return formats.decode(content or b"", kind)
    return None


# Writes a run's notes in the background, so that a disk which fails or hangs does not stop W&B.

# A write takes milliseconds. A disk that needs this long is hanging, and W&B goes on without it.
_WRITE_SECONDS = 2
# Each upload to an object store is a request, which costs money.
_UPLOAD_INTERVAL_SECONDS = 60
# Long enough for a store's client to finish its own retries.
_LAST_UPLOAD_SECONDS = 60


class UploadStateWriter:
    """Writes files in the order of the calls. Of several contents, only the last is kept.

    Any thread may call it. A write that fails is tried again with the next. Nothing is written
    once the run's lease `is_lost`. Those of `own_paths` go to `writer_file`, and others to the
    folder's shared records.
    """

    def __init__(
        self,
        folder: LogFolder,
        writer_file: Path,
        own_paths: Collection[Path],
        is_lost: Callable[[], bool],
        reporter: Reporter,
    ) -> None:
        self._own_file = RecordFile(writer_file, folder.machine)
        self._own_paths = own_paths
        self._is_lost = is_lost
        self._folder = folder
        self._reporter = reporter
        self._lock = threading.Lock()
        self._unwritten: dict[Path, tuple[bytes, bool]] = {}
        self._writes = folder.machine.queue("the run's notes", reporter.failure)
        self._uploads = folder.machine.queue(
            "the upload of the run's notes", report_background_error
        )
        self._last_write = self._writes.put()
        self._is_hanging = False
        self._is_closed = False
        self._uploaded_at = -math.inf

    def put(self, path: Path, content: bytes, is_durable: bool = False) -> None:
        """Queue a write, without waiting."""
        with self._lock:
            if self._is_closed:
                return
            self._unwritten.pop(path, None)
            self._unwritten[path] = (content, is_durable)
        self._last_write = self._writes.put(self._write)

    def wait(self) -> None:
        """Wait for the writes so far. While the disk hangs, only the first call waits."""
        if not self._is_hanging:
            self._is_hanging = not self._last_write.wait(_WRITE_SECONDS)

    def publish(self) -> Flag:
        """Let other nodes see the files now. The flag is set once they can, or that has failed."""
        self._uploaded_at = self._folder.machine.uptime()
        paths = [self._own_file.path, self._folder.path / formats.STATE]
        return self._uploads.put(lambda: self._folder.upload(paths))

    def close(self) -> None:
        """Take no more writes, and wait for the last ones."""
        with self._lock:
            self._is_closed = True
        if self._writes.put(self._write).wait(_WRITE_SECONDS):
            self.publish().wait(_LAST_UPLOAD_SECONDS)

    def _write(self) -> None:
        if self._is_lost():
            return
        with self._lock:
            unwritten = dict(self._unwritten)
        try:
            own = {path.name: write for path, write in unwritten.items() if path in self._own_paths}
            if own:
                is_durable = any(durable for _, durable in own.values())
                self._own_file.write(
                    {name: content for name, (content, _) in own.items()}, is_durable
                )
            if self._own_file.path.exists():  # else it is another folder, with the same path
                shared = {
                    path: content
                    for path, (content, _) in unwritten.items()
                    if path.name not in own
                }
                state_file.write(shared, self._folder.machine)
            with self._lock:
                for path, write in unwritten.items():
                    if self._unwritten.get(path) is write:
                        del self._unwritten[path]
        except FileNotFoundError:
            pass  # its user has removed the folder
        except OSError as error:
            self._reporter.failure("cannot record which rows were sent; retrying", error)
        self._is_hanging = False
        if self._folder.machine.uptime() > self._uploaded_at + _UPLOAD_INTERVAL_SECONDS:
            self.publish()


# Reads a run's rows back from the server, and adds up their stamps.

# A range with one row too many may come back with every second row.
_MAY_BE_SAMPLED = PAGE_ROWS // 2
_ROWS_AIMED_AT = 400  # where steps are sparse: safely below that
_NARROWING = 32  # of a sampled range; twice that brings a million rows down to one page
# The server fetches every row of a range before it samples them, so a range grows only so fast.
_WIDENING = 16
STEP_LIMIT = 2**53  # every `_step` is below this

ServerRow = Mapping[str, Any]


def read_rows(
    server: Server, run: RunPath, steps: range, rows: int, search_until: int = 0
) -> Iterator[ServerRow]:
    """Yield the rows of a range of `_step`s, in order. Raises RunUnreadable.

    `rows` is about how many to expect. If the range has fewer, the search goes on past it, until
    so many have been found and a page is empty, or up to the `_step` `search_until`.
    """
    start = steps.start
    width = (steps.stop - start) * _ROWS_AIMED_AT // max(_ROWS_AIMED_AT, rows)
    may_have_more = False
    while start < steps.stop or (start < search_until and (rows > 0 or may_have_more)):
        width = max(width, PAGE_ROWS)
        end = min(start + width, steps.stop if start < steps.stop else search_until)
        page = server.read_page(run, start, end)
        if end - start > PAGE_ROWS and len(page) >= _MAY_BE_SAMPLED:
            width = min(width // 2, int(page[len(page) // _NARROWING]["_step"]) - start)
            continue
        yield from page
        rows -= len(page)
        may_have_more = bool(page) and end > steps.stop
        start = end
        width = min(width * _WIDENING, width * _ROWS_AIMED_AT // max(1, len(page)))


@dataclass(frozen=True)
class RunHistory:
    """One run's rows on the server. Its methods raise RunUnreadable.

    `legacy_sources_of` is asked for the stamp of each row that does not carry one.
    """

    server: Server
    run: RunPath
    legacy_sources_of: Callable[[ServerRow], RowSources | None]

    def count(self) -> int | None:
        """Return how many rows the server counts, or None if it has no such run."""
        return self.server.count_rows(self.run)

    def read_more(
        self, known: UploadProgress, count: int, expected: UploadProgress, is_settled: bool = False
    ) -> UploadProgress:
        """Return `known` with the later rows added; all are read if the run has changed below it.

        While rows are arriving, no more are taken than the server counts. Once the count
        `is_settled` it is only a hint, and the range of `expected` is read to its end.
        """
        if count == known.rows and not (is_settled and known.next_step < expected.next_step):
            return known
        if known.rows == 0 or count < known.rows:
            return self._add_up(
                UploadProgress(), self._rows(0, count, count, expected, is_settled), expected
            )
        # With the last known row, to see that nobody has cut the run or written over it.
        rows = self._rows(known.next_step - 1, count - known.rows + 1, count, expected, is_settled)
        first = next(rows, None)
        if first is None and not is_settled:
            return known
        if first and self._is_last_row_of(known, first):
            return self._add_up(known, rows, expected)
        return self.read_more(UploadProgress(), count, expected, is_settled)

    def read_up_to(self, last_step: int) -> UploadProgress:
        """Return the sum of the rows up to a `_step`, which is what a rewind to it leaves."""
        rows = read_rows(self.server, self.run, range(last_step + 1), last_step + 1)
        return self._add_up(UploadProgress(), rows, UploadProgress())

    def _rows(
        self, start: int, wanted: int, count: int, expected: UploadProgress, is_settled: bool
    ) -> Iterator[ServerRow]:
        steps = range(start, expected.next_step)
        if not is_settled:
            return itertools.islice(read_rows(self.server, self.run, steps, wanted), wanted)
        # Rows that others have added may be anywhere. Ours that were sent again come right after.
        until = STEP_LIMIT if count > expected.rows else expected.next_step + PAGE_ROWS
        return read_rows(self.server, self.run, steps, wanted, until)

    def _add_up(
        self, known: UploadProgress, rows: Iterator[ServerRow], expected: UploadProgress
    ) -> UploadProgress:
        further = known.copy()
        last_expected = None  # the last row that lies where ours should
        for row in rows:
            step = step_of(row)
            step = int(step) if isinstance(step, int | float) and step - step == 0 else None
            further.add(int(row["_step"]), self._sources_of(row), step)
            if row["_step"] < expected.next_step:
                last_expected = row
        has_no_sources = further.own_rows == known.own_rows < expected.own_rows
        if has_no_sources and last_expected and _seems_ours(last_expected, expected):
            raise RunUnreadable(f"W&B returns our rows without their key {SOURCES_KEY}")
        return further

    def _sources_of(self, row: ServerRow) -> RowSources | None:
        return RowSources.from_text(row.get(SOURCES_KEY)) or self.legacy_sources_of(row)

    def _is_last_row_of(self, known: UploadProgress, row: ServerRow) -> bool:
        sources = self._sources_of(row)
        ranges = sources.ranges if sources else []
        return row["_step"] == known.next_step - 1 and ranges == known.last_ranges


def _seems_ours(row: ServerRow, expected: UploadProgress) -> bool:
    """A script may log `global_step` too, so that alone says it only where no script has."""
    if row["_step"] == expected.next_step - 1:
        return step_of(row) is not None and step_of(row) == expected.last_step
    return step_of(row) is not None and expected.rows == expected.own_rows
