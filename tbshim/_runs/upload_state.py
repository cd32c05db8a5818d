"""How far a run's upload has got, as the log folder stores it and as W&B's rows show it.

The stored state is only a cache: without it, the next uploader reads the run's rows back.
"""

import contextlib
import copy
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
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

HEARTBEAT_SECONDS = 5  # how often an uploader with rows in flight stores the time
EMPTY_RECORD = formats.encode(None)  # replaces a record that no longer applies
STEP_LIMIT = 2**53  # every `_step` is below this

_MAX_CLOCK_SKEW_SECONDS = 3600  # between two hosts of a cluster
# A write takes milliseconds. A disk that needs this long is hanging, and the upload continues.
DISK_TIMEOUT_SECONDS = 2
_PUBLISH_INTERVAL_SECONDS = 60  # each request to an object store costs money
_LAST_PUBLISH_SECONDS = 60  # long enough for an object store's client to finish its retries

# If a range of steps has more than PAGE_ROWS rows, W&B returns a sample, of at least half as many.
_MIN_SAMPLE_ROWS = PAGE_ROWS // 2
_TARGET_PAGE_ROWS = 400
_NARROWING = 32  # of a sampled range; twice that brings a million rows down to one page
_MAX_WIDENING = 16  # the server fetches every row of a range before it samples them

ServerRow = Mapping[str, Any]
_Record = TypeVar("_Record")


class UploadProgress(msgspec.Struct):
    """The sum of the source ranges in a run's first rows."""

    sent: SentRanges = msgspec.field(default_factory=SentRanges)
    rows: int = 0  # including the rows that others have logged
    own_rows: int = 0  # the rows that have source ranges
    next_step: int = 0  # one past the `_step` of the last row
    last_ranges: list[SourceRange] = msgspec.field(default=[], name="last_spans")  # of the last row
    last_step: int | None = None  # the training step of our last row

    def add(self, number: int, sources: RowSources | None, step: int | None) -> None:
        """Add the next row: its `_step`, and if it is ours, its sources and its training step."""
        self.rows += 1
        self.next_step = number + 1
        self.last_ranges = sources.ranges if sources else []
        if sources:
            self.sent.add(sources)
            self.own_rows += 1
            self.last_step = step

    def has_reached(self, other: "UploadProgress") -> bool:
        """Return whether this includes the last row of `other`, and as many of our rows."""
        return self.next_step >= other.next_step and self.own_rows >= other.own_rows

    def copy(self) -> "UploadProgress":
        other = copy.copy(self)
        other.sent = SentRanges.union([self.sent])
        return other


class Timestamp(NamedTuple):
    """A time, by the monotonic clock and the wall clock of one host."""

    host: str
    uptime: float
    time: float

    def min_age(self, machine: Machine) -> float:
        """Return how many seconds have certainly passed since this time."""
        if self.host == machine.host():
            return machine.uptime() - self.uptime
        return machine.time() - self.time - _MAX_CLOCK_SKEW_SECONDS


class InFlight(msgspec.Struct):
    """Describes the rows that wandb has been given, and that the server has not confirmed."""

    progress: UploadProgress = msgspec.field(name="checkpoint")  # as it will be if they all arrive
    alive_at: Timestamp | None = None  # the uploader's last heartbeat
    is_dead: bool = False  # the uploader is known to have died by `alive_at`
    is_count_exact: bool = False  # nobody else has logged rows, and no earlier row is in doubt
    is_last: bool = False  # the uploader will give wandb no more rows
    is_delivered: bool = False  # wandb has reported that it uploaded all of them
    # For a wandb-core that outlives the uploader, which may die in the middle of its last rows.
    start_id: str | None = None  # see `RunInfo`
    before_last_rows: UploadProgress | None = None
    last_rows: list[tuple[int, int, str]] = []  # the `_step`, training step and sources of each

    def set_alive_at(self, machine: Machine, seconds_ago: float = 0, is_dead: bool = False) -> None:
        """Set the time of the last heartbeat, and whether the uploader had died by then."""
        uptime, time = machine.uptime() - seconds_ago, machine.time() - seconds_ago
        self.alive_at = Timestamp(machine.host(), uptime, time)
        self.is_dead = is_dead

    def up_to(self, next_step: int) -> "InFlight":
        """Return a copy with only the rows that wandb-core has received, given its next `_step`."""
        progress = (self.before_last_rows or self.progress).copy()
        for number, step, sources in self.last_rows:
            if number < next_step:
                progress.add(number, RowSources.from_text(sources), step)
        return InFlight(progress, self.alive_at, start_id=self.start_id)


class RunEnding(NamedTuple):
    """The state of a run's streams at the time when an uploader ended the run."""

    exit_code: int | None
    streams_over: int  # how many streams were no longer being written


@dataclass
class ServerState:
    """What is known about the run on the server."""

    confirmed: UploadProgress = field(default_factory=UploadProgress)
    confirmed_at: float | None = None
    # The positions that were read and produced no row, and the x-axis of each series.
    without_rows: SentRanges = field(default_factory=SentRanges)
    # By stream: how many sent points the run must have for `without_rows` to be valid. A position
    # may have produced no row only because an earlier backfill had sent it.
    calls_needed: dict[str, int] = field(default_factory=dict)
    ending: RunEnding | None = None
    last_error: str | None = None  # with the server's address; None once a later row is confirmed

    def confirm(self, progress: UploadProgress, now: float) -> None:
        """Record that the server has these rows."""
        if progress.own_rows > self.confirmed.own_rows:
            self.confirmed_at = now
            self.last_error = None
        self.confirmed = progress

    def add_without_row(self, sources: RowSources, sent_so_far: SentRanges) -> None:
        """Record axes, or positions that produced no row."""
        for stream in {source.stream for source in sources.ranges}:
            calls = sent_so_far.calls.get(stream, 0)
            if calls < self.calls_needed.get(stream, 0):  # the earlier ranges are no longer valid
                self.without_rows.ranges.pop(stream, None)
            self.calls_needed[stream] = calls
        self.without_rows.add(sources)

    def sent_ranges_with(
        self, progress: UploadProgress, refused: Iterable[RowSources], current_backfill: int
    ) -> SentRanges:
        """Return the positions that need not be sent to a run that has the rows of `progress`."""
        valid = {
            stream: ranges
            for stream, ranges in self.without_rows.ranges.items()
            if progress.sent.calls.get(stream, 0) >= self.calls_needed.get(stream, 0)
        }
        without_rows = SentRanges(ranges=valid, axes=self.without_rows.axes)
        sent = SentRanges.union([without_rows, progress.sent], current_backfill)
        for sources in refused:
            sent.add(sources)
        return sent


@dataclass
class UploadState:
    """A run's three stored records. A missing record is None."""

    server_state: ServerState | None = None
    in_flight: InFlight | None = None
    offline: InFlight | None = None  # the rows in wandb's offline files, since the run was online

    @property
    def known(self) -> ServerState:
        """The server state, or an empty one if none is stored."""
        return self.server_state or ServerState()

    @property
    def confirmed(self) -> UploadProgress:
        return self.known.confirmed

    @property
    def ending(self) -> RunEnding | None:
        return self.known.ending

    @property
    def latest_progress(self) -> UploadProgress:
        """The run as it would be if no row had been lost."""
        latest = self.offline or self.in_flight
        return latest.progress if latest else self.confirmed

    def seconds_in_flight(self, lag: float, machine: Machine) -> float:
        """Return for how much longer the last uploader's rows may appear on the server."""
        in_flight = self.in_flight
        if in_flight is None:
            return 0
        if in_flight.is_last or in_flight.alive_at is None or self.offline:
            return lag
        dead_for = in_flight.alive_at.min_age(machine)
        if not in_flight.is_dead:  # the uploader may have lived until its heartbeat was overdue
            dead_for -= 2 * HEARTBEAT_SECONDS
        return max(0, lag - max(0, dead_for))


class UploadStateFiles:
    """Loads and saves a run's upload state.

    The holder of the run's lease keeps the records in its writer's file, which needs no lock. They
    move to the folder's state file when the lease is released, or its holder is found dead.
    """

    def __init__(self, folder: LogFolder, run_id: str) -> None:
        self.folder = folder
        self.server_state = formats.run_file(folder.path, run_id, "checkpoint")
        self.in_flight = formats.run_file(folder.path, run_id, "handed")
        self.offline = formats.run_file(folder.path, run_id, "exported")
        self.paths = (self.server_state, self.in_flight, self.offline)
        self.lease = formats.run_lease_path(folder.path, run_id)

    def load(self) -> UploadState:
        # Read in the reverse order of writing, so that rows being confirmed are in either record.
        in_flight = self._read(self.in_flight)
        state = UploadState(
            _decode(self._read(self.server_state), ServerState),
            _decode(in_flight, InFlight),
            _decode(self._read(self.offline), InFlight),
        )
        if state.in_flight is None and in_flight not in (None, EMPTY_RECORD):  # torn by a crash
            state.in_flight = InFlight(state.confirmed)
        return state

    def save(self, state: UploadState) -> None:
        """Write the records, while nobody has the run's lease. Raises OSError."""
        contents = map(formats.encode, (state.server_state, state.in_flight, state.offline))
        self._write_shared(dict(zip(self.paths, contents, strict=True)))

    def move_to_state_file(self) -> None:
        """Move the records out of the last uploader's file, and end that uploader's lease."""
        if leases.writer_file_of(self.lease):
            self._write_shared({path: self._read(path) for path in self.paths})

    def _write_shared(self, records: dict[Path, bytes | None]) -> None:
        records[self.lease] = leases.released(self.lease)
        state_file.write(records, self.folder.machine)
        self.folder.upload([self.folder.path / formats.STATE])

    def _read(self, path: Path) -> bytes | None:
        with contextlib.suppress(OSError):
            writer_file = leases.writer_file_of(self.lease)
            content = RecordFile(writer_file).read(path.name) if writer_file else None
            return state_file.read(path) if content is None else content
        return None


def _decode(content: bytes | None, kind: type[_Record]) -> _Record | None:
    with contextlib.suppress(*formats.DECODE_ERRORS):
        return formats.decode(content or b"", kind)
    return None


class UploadStateWriter:
    """Writes a lease holder's records in the background, so that a bad disk cannot stop the upload.

    Any thread may call it. Records are written in the order of the calls, and a failed write is
    repeated with the next one. Nothing is written once the lease is lost.
    """

    def __init__(
        self, files: UploadStateFiles, writer_file: Path, lease: leases.Lease, reporter: Reporter
    ) -> None:
        self.files = files
        self._machine = files.folder.machine
        self._writer_file = RecordFile(writer_file, self._machine)
        self._lease = lease
        self._reporter = reporter
        self._lock = threading.Lock()
        self._unwritten: dict[Path, tuple[bytes, bool]] = {}  # the content, and whether to fsync
        self._writes = self._machine.queue("recording sent rows", reporter.failure)
        self._uploads = self._machine.queue("uploading tbshim's files", report_background_error)
        self._last_write = self._writes.put()
        self._is_hanging = False
        self._is_closed = False
        self._published_at = -math.inf

    def put(self, path: Path, content: bytes, is_durable: bool = False) -> None:
        """Queue a write. Any record other than the upload state goes to the folder's state file."""
        with self._lock:
            if self._is_closed:
                return
            self._unwritten.pop(path, None)
            self._unwritten[path] = (content, is_durable)
        self._last_write = self._writes.put(self._write)

    def put_server_state(self, state: ServerState) -> None:
        self.put(self.files.server_state, formats.encode(state), is_durable=True)

    def wait(self) -> None:
        """Wait for the queued writes. While the disk hangs, only the first call waits."""
        if not self._is_hanging:
            self._is_hanging = not self._last_write.wait(DISK_TIMEOUT_SECONDS)

    def publish(self) -> Flag:
        """Upload the records to the folder's object store. The flag is set after the attempt."""
        self._published_at = self._machine.uptime()
        folder = self.files.folder
        paths = [self._writer_file.path, folder.path / formats.STATE]
        return self._uploads.put(lambda: folder.upload(paths))

    def close(self) -> None:
        """Accept no more writes, and wait for the queued ones."""
        with self._lock:
            self._is_closed = True
        if self._writes.put(self._write).wait(DISK_TIMEOUT_SECONDS):
            self.publish().wait(_LAST_PUBLISH_SECONDS)

    def _write(self) -> None:
        """Write all queued records."""
        if self._lease.is_lost():
            return
        with self._lock:
            writes = dict(self._unwritten)
        contents = {path: content for path, (content, _) in writes.items()}
        state = {path.name: contents.pop(path) for path in writes if path in self.files.paths}
        try:
            if state:
                self._writer_file.write(state, any(fsync for _, fsync in writes.values()))
            if self._writer_file.path.exists():  # else another folder has taken the path
                state_file.write(contents, self._machine)
            with self._lock:
                for path, write in writes.items():
                    if self._unwritten.get(path) is write:
                        del self._unwritten[path]
        except FileNotFoundError:
            pass  # the user has removed the folder
        except OSError as error:
            self._reporter.failure("cannot record which rows were sent; retrying", error)
        self._is_hanging = False
        if self._machine.uptime() > self._published_at + _PUBLISH_INTERVAL_SECONDS:
            self.publish()


def read_rows(
    server: Server, run: RunPath, steps: range, rows: int, search_until: int = 0
) -> Iterator[ServerRow]:
    """Yield the rows in a range of `_step`s, in order. Raises RunUnreadable.

    `rows` is about how many to expect. If the range has fewer, the search continues after it, until
    that many were found and a page is empty, or up to the `_step` `search_until`.
    """
    start = steps.start
    width = (steps.stop - start) * _TARGET_PAGE_ROWS // max(_TARGET_PAGE_ROWS, rows)
    may_have_more = False
    while start < steps.stop or (start < search_until and (rows > 0 or may_have_more)):
        width = max(width, PAGE_ROWS)
        end = min(start + width, steps.stop if start < steps.stop else search_until)
        page = server.read_page(run, start, end)
        if end - start > PAGE_ROWS and len(page) >= _MIN_SAMPLE_ROWS:  # this may be a sample
            width = min(width // 2, int(page[len(page) // _NARROWING]["_step"]) - start)
            continue
        yield from page
        rows -= len(page)
        may_have_more = bool(page) and end > steps.stop
        start = end
        width = min(width * _MAX_WIDENING, width * _TARGET_PAGE_ROWS // max(1, len(page)))


@dataclass(frozen=True)
class RunHistory:
    """Reads one run's rows from the server. The methods raise RunUnreadable."""

    server: Server
    run: RunPath
    legacy_sources_of: Callable[[ServerRow], RowSources | None]  # for rows of formats 1 to 3

    def count(self) -> int | None:
        """Return how many rows the server counts, or None if it has no such run."""
        return self.server.count_rows(self.run)

    def read_more(
        self, known: UploadProgress, count: int, expected: UploadProgress, is_settled: bool = False
    ) -> UploadProgress:
        """Return `known` plus the later rows. If the known rows have changed, read all rows again.

        While rows are arriving, at most `count` are used. Once the count `is_settled` it is only a
        hint, and all steps of `expected` are read.
        """
        if count == known.rows and not (is_settled and known.next_step < expected.next_step):
            return known
        if known.rows == 0 or count < known.rows:
            rows = self._rows(0, count, count, expected, is_settled)
            return self._add_up(UploadProgress(), rows, expected)
        # Start at the last known row, to check that nobody has cut the run or overwritten it.
        rows = self._rows(known.next_step - 1, count - known.rows + 1, count, expected, is_settled)
        first = next(rows, None)
        if first is None and not is_settled:
            return known
        if first and first["_step"] == known.next_step - 1:
            sources = self._sources_of(first)
            if (sources.ranges if sources else []) == known.last_ranges:
                return self._add_up(known, rows, expected)
        return self.read_more(UploadProgress(), count, expected, is_settled)

    def read_up_to(self, last_step: int) -> UploadProgress:
        """Return the sum of the rows up to a `_step`, which is what a rewind to that step keeps."""
        rows = read_rows(self.server, self.run, range(last_step + 1), last_step + 1)
        return self._add_up(UploadProgress(), rows, UploadProgress())

    def _rows(
        self, start: int, wanted: int, count: int, expected: UploadProgress, is_settled: bool
    ) -> Iterator[ServerRow]:
        """Return the rows from the `_step` `start` on, of which there should be `wanted`."""
        steps = range(start, expected.next_step)
        if not is_settled:
            return itertools.islice(read_rows(self.server, self.run, steps, wanted), wanted)
        # Others' rows may be at any step. Rows that we have sent again follow the expected ones.
        until = STEP_LIMIT if count > expected.rows else expected.next_step + PAGE_ROWS
        return read_rows(self.server, self.run, steps, wanted, until)

    def _add_up(
        self, known: UploadProgress, rows: Iterator[ServerRow], expected: UploadProgress
    ) -> UploadProgress:
        """Return `known` plus `rows`. Raises if our rows come back without their sources."""
        total = known.copy()
        last_expected = None  # the last row among the steps where we expect ours
        for row in rows:
            step = step_of(row)
            step = int(step) if isinstance(step, int | float) and step - step == 0 else None
            total.add(int(row["_step"]), self._sources_of(row), step)
            if row["_step"] < expected.next_step:
                last_expected = row
        has_no_sources = total.own_rows == known.own_rows < expected.own_rows
        if has_no_sources and last_expected and _seems_ours(last_expected, expected):
            raise RunUnreadable(f"W&B returns our rows without their key {SOURCES_KEY}")
        return total

    def _sources_of(self, row: ServerRow) -> RowSources | None:
        return RowSources.from_text(row.get(SOURCES_KEY)) or self.legacy_sources_of(row)


def _seems_ours(row: ServerRow, expected: UploadProgress) -> bool:
    """Guess whether a row without sources is ours. The script may log `global_step` too."""
    if row["_step"] == expected.next_step - 1:
        return step_of(row) is not None and step_of(row) == expected.last_step
    return step_of(row) is not None and expected.rows == expected.own_rows
