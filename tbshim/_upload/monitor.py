"""Watches an upload: its rows in flight, their rate, and the alerts that are due."""

import contextlib
import itertools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from tbshim._base import redact
from tbshim._base.records import Confirmation
from tbshim._folder import formats
from tbshim._reading import run_description
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.grouping import Row
from tbshim._rows.source_ranges import RowSources, SentRanges
from tbshim._runs import upload_state
from tbshim._runs.jobs import Alert, diverged_alert, find_divergences, read_stall
from tbshim._runs.protocols import Client, Connection, RunInfo, RunUnreadable
from tbshim._runs.run_lease import RunLease
from tbshim._runs.upload_state import EMPTY_RECORD, InFlight, UploadProgress, UploadState

_SNAPSHOT_SECONDS = 2  # the least time between two snapshots; wandb uploads every 15 s anyway
_MAX_SNAPSHOTS = 32  # beyond that, as in an outage, every second snapshot is dropped
_QUERY_SECONDS = 30  # the least time between two queries for the row count
_ARRIVAL_SECONDS = 20  # wandb uploads every 15 s, and the server shows a row a few seconds later
_STALL_SECONDS = 300  # shorter outages get no warning
_MAX_ERROR_CHARACTERS = 300  # an error can quote a whole page of HTML
_ALERT_POLL_SECONDS = 2
_ADVISED_ROWS_PER_MINUTE = 1000
_MINUTES_BEFORE_ADVICE = 5

_SendAlert = Callable[[str, int, Alert], None]


class _Snapshot(NamedTuple):
    """The rows in flight at some time. A row count that is high enough confirms all of them."""

    time: float
    own_rows: int
    encoded: bytes  # the `InFlight` as it was stored, which is the cheapest copy


class InFlightTracker:
    """Keeps the stored upload state current during one connection. It is thread-safe.

    `start` is what the run has, or is only assumed to have unless it `is_confirmed`. The rows of an
    offline run go to a separate record, and are never confirmed.
    """

    def __init__(
        self,
        lease: RunLease,
        previous: UploadState,
        start: UploadProgress,
        is_confirmed: bool,
        info: RunInfo,
    ) -> None:
        self.state = previous.known
        self.is_offline = info.is_offline
        self.has_unconfirmed_rows = False
        self.is_closed = False
        self._lease = lease
        self._writer = lease.state_writer
        self._machine = lease.folder.machine
        self._lock = threading.Lock()  # never held while waiting
        self._in_flight = InFlight(
            start.copy(), is_count_exact=is_confirmed, start_id=info.start_id
        )
        self._previous_in_flight = previous.in_flight
        self._encoded = self._encoded_before_add = formats.encode(self._in_flight)
        self._snapshots: list[_Snapshot] = []
        self.state.ending = None
        if is_confirmed:
            self.state.confirm(start, self._machine.time())
        self._writer.put_server_state(self.state)
        if is_confirmed and previous.in_flight:
            self._writer.put(self._writer.files.in_flight, EMPTY_RECORD)
        elif start.own_rows > self.state.confirmed.own_rows:
            self._save_in_flight()
        if previous.offline and not self.is_offline:
            self._writer.put(self._writer.files.offline, EMPTY_RECORD)

    @property
    def submitted(self) -> UploadProgress:
        """The run as it will be if every row arrives. Only the uploader's thread may read it."""
        return self._in_flight.progress

    def copy_submitted(self) -> UploadProgress:
        with self._lock:
            return self.submitted.copy()

    def add(self, rows: list[Row], has_other_writers: bool) -> None:
        """Store rows before wandb gets them, so that the next uploader knows to wait for them."""
        had_unconfirmed_rows = self.has_unconfirmed_rows
        with self._lock:
            self._in_flight.is_count_exact &= not has_other_writers
            self._encoded_before_add = self._encoded
            self._add(rows)
        self._writer.wait()
        if not (had_unconfirmed_rows or self.is_offline):
            self._writer.publish().wait(upload_state.DISK_TIMEOUT_SECONDS)

    def replace_last_rows(self, rows: list[Row]) -> None:
        """Undo the last `add`, and add these rows instead."""
        with self._lock:
            self._in_flight.progress = formats.decode(self._encoded_before_add, InFlight).progress
            self._snapshots = [s for s in self._snapshots if s.own_rows <= self.submitted.own_rows]
            self._add(rows)

    def add_without_row(self, sources: RowSources) -> None:
        """Record axes, or positions that produced no row. They are stored with the next change."""
        with self._lock:
            self.state.add_without_row(sources, self.submitted.sent)

    def sent_ranges(self, progress: UploadProgress | None = None, backfill: int = 0) -> SentRanges:
        """Return the positions that need no sending, given `progress` or all submitted rows."""
        refused = self._lease.record.streams.refused
        with self._lock:
            return self.state.sent_ranges_with(progress or self.submitted, refused, backfill)

    def set_error(self, error: str) -> None:
        with self._lock:
            if error != self.state.last_error:
                self.state.last_error = error
                if not self.is_closed:
                    self._writer.put_server_state(self.state)

    def heartbeat(self) -> None:
        """Store that the uploader is alive, which means that wandb may still be uploading."""
        with self._lock:
            if self.has_unconfirmed_rows and not (self.is_offline or self.is_closed):
                self._in_flight.set_alive_at(self._machine)
                self._writer.put(self._writer.files.in_flight, formats.encode(self._in_flight))

    def confirmed_by_count(self, count: int) -> UploadProgress | None:
        """Return the rows that a row count confirms, or None if the rows must be read."""
        with self._lock:
            if not self._in_flight.is_count_exact or count > self.submitted.rows:
                return None
            own_rows = count - self.submitted.rows + self.submitted.own_rows
            arrived = [s.encoded for s in self._snapshots if s.own_rows <= own_rows]
        return formats.decode(arrived[-1], InFlight).progress if arrived else self.state.confirmed

    def confirm(self, progress: UploadProgress) -> bool:
        """Store that the server has these rows. Return whether that has changed anything."""
        with self._lock:
            if self.is_closed or progress == self.state.confirmed:
                return False
            self.state.confirm(progress, self._machine.time())
            self._snapshots = [s for s in self._snapshots if s.own_rows > progress.own_rows]
            self._writer.put_server_state(self.state)
            has_last_row = progress.next_step >= self.submitted.next_step
            if has_last_row and progress.own_rows == self.submitted.own_rows:
                start_id = self._in_flight.start_id
                self._in_flight = InFlight(progress.copy(), is_count_exact=True, start_id=start_id)
                self._save_in_flight()
        return True

    def close(self, is_delivered: bool) -> None:
        """Store that no more rows follow, and whether wandb reports having uploaded all of them."""
        with self._lock:
            if self.is_closed:
                return
            self._writer.put_server_state(self.state)
            self._in_flight.is_last = True
            self._in_flight.is_delivered = is_delivered
            if self.has_unconfirmed_rows:
                self._save_in_flight(is_durable=True)
            self.is_closed = True
        if self.is_offline:
            stored = UploadState(self.state, self._previous_in_flight, self._in_flight)
        else:
            stored = UploadState(self.state, self._in_flight if self.has_unconfirmed_rows else None)
        self._lease.upload_state = stored

    def _add(self, rows: list[Row]) -> None:
        if self._in_flight.start_id:
            self._in_flight.before_last_rows = self.submitted.copy()
            self._in_flight.last_rows = [(r.number, r.step, r.sources.to_text()) for r in rows]
        for row in rows:
            self.submitted.add(row.number, row.sources, row.step)
        self._save_in_flight()

    def _save_in_flight(self, is_durable: bool = False) -> None:
        """Store the rows in flight, and take a snapshot of them."""
        own_rows = self.submitted.own_rows
        self.has_unconfirmed_rows = self.is_offline or own_rows > self.state.confirmed.own_rows
        self._in_flight.set_alive_at(self._machine)
        self._encoded = formats.encode(self._in_flight)
        path = self._writer.files.offline if self.is_offline else self._writer.files.in_flight
        content = self._encoded if self.has_unconfirmed_rows else EMPTY_RECORD
        self._writer.put(path, content, is_durable)
        if self.has_unconfirmed_rows and not self.is_offline:
            time = self._machine.uptime()
            if self._snapshots and time < self._snapshots[-1].time + _SNAPSHOT_SECONDS:
                time = self._snapshots.pop().time
            self._snapshots.append(_Snapshot(time, own_rows, self._encoded))
            if len(self._snapshots) > _MAX_SNAPSHOTS:
                del self._snapshots[-2::-2]


class StartedRun(NamedTuple):
    """A connection to a run, with the state of the rows sent through it."""

    connection: Connection
    tracker: InFlightTracker
    history: upload_state.RunHistory | None  # None if the run is offline or shared
    lost_rows: int  # rows of the previous connection that never arrived
    has_other_writers: bool  # the server's count may include rows that we do not know


class Monitor:
    """Confirms rows in the background, warns of stalls, and keeps the numbers for `stats()`.

    The uploader's thread calls the public methods, and so never waits for a query.
    """

    def __init__(self, streams: RunStreams, client: Client) -> None:
        self.lost_points = 0  # refused by the server, or too large for it
        self._streams = streams
        self._client = client
        self._reporter = reporter = streams.reporter
        self._machine = streams.folder.machine
        self._ticks = self._machine.queue("watching the upload", reporter.failure)
        self._queries = self._machine.queue("confirming rows", reporter.failure)
        self._last_query = self._queries.put()
        self._queried_at = -math.inf
        self._run: StartedRun | None = None
        self._is_running = False
        self._confirmed_rows = 0
        self._waiting_since: float | None = None  # for a confirmation, while rows are in flight
        self._has_reported_stall = False
        self._last_error: str | None = None

    def watch(self, run: StartedRun) -> None:
        """Start watching a new connection."""
        self._run = run
        self.publish_confirmed(run.tracker.state)
        self.publish_sent(run.tracker.submitted.sent)
        if not self._is_running:
            self._is_running = True
            self._ticks.put_later(upload_state.HEARTBEAT_SECONDS, self._tick)

    def disconnect(self) -> None:
        """Stop querying the server. The timer for a stall keeps running."""
        self._run = None

    def stop(self) -> None:
        self._run = None
        self._is_running = False

    def start_waiting(self) -> None:
        """Start the timer for the confirmation of rows, unless it is running."""
        if self._waiting_since is None:
            self._waiting_since = self._machine.uptime()

    def count_lost(self, stream: str, points: int) -> None:
        self.lost_points += points
        if live := self._streams.own().get(stream):
            live.delivery.refused += points

    def publish_error(self, message: str) -> str:
        """Show an error in `stats()`, and return its text as `tbshim status` shows it."""
        text = " ".join(redact.scrub(message).split())[:_MAX_ERROR_CHARACTERS]
        error = self._last_error = f"{self._client.address}: {text}"
        for live in self._streams.own().values():
            live.delivery.confirmation = live.delivery.confirmation._replace(last_error=error)
        return error

    def publish_sent(self, sent: SentRanges) -> None:
        """Show in `stats()` how many points of each live stream were sent, refused or thinned."""
        refused: Counter[str] = Counter()
        for sources in self._streams.record.streams.refused:
            for source in sources.ranges:
                refused[source.stream] += source.points
        for stream, live in self._streams.own().items():
            live.delivery.sent = sent.calls.get(stream, 0) + refused[stream]
            live.delivery.thinned = sent.thinned[stream].points if stream in sent.thinned else 0
            live.delivery.position = sent.end_of(stream)

    def publish_confirmed(self, state: upload_state.ServerState) -> None:
        """Show in `stats()` what the server has confirmed, and report the end of a stall."""
        confirmed = state.confirmed
        self._last_error = state.last_error
        confirmation = Confirmation(confirmed.last_step, state.confirmed_at, state.last_error)
        for stream, live in self._streams.own().items():
            live.delivery.confirmed = confirmed.sent.calls.get(stream, 0)
            live.delivery.confirmation = confirmation
        if confirmed.own_rows > self._confirmed_rows:
            self._waiting_since = None
            if (run := self._run) and run.tracker.has_unconfirmed_rows:
                self.start_waiting()
            if self._has_reported_stall:
                self._has_reported_stall = False
                self._reporter.warn(f"W&B confirms rows again, up to step {confirmed.last_step}")
        self._confirmed_rows = confirmed.own_rows

    def index_journals(self, sent: SentRanges) -> None:
        """Store an index of each unfinished journal, so that no uploader reads `sent` again."""
        for stream in self._streams.journals().values():
            if not stream.index.is_over:
                with contextlib.suppress(OSError):
                    stream.store_index(sent, self._machine)

    def _tick(self) -> None:
        """Store a heartbeat. While rows are in flight, query the server and check for a stall."""
        if not self._is_running:
            return
        self._ticks.put_later(upload_state.HEARTBEAT_SECONDS, self._tick)
        if run := self._run:
            run.tracker.heartbeat()
            if error := run.connection.pop_error():
                run.tracker.set_error(self.publish_error(error))
        now, waiting_since = self._machine.uptime(), self._waiting_since
        if waiting_since is None:
            return
        is_stalled = now - waiting_since >= _STALL_SECONDS and not (run and run.history is None)
        if is_stalled and not self._has_reported_stall:
            self._has_reported_stall = True
            cause = self._last_error or f"{self._client.address} has reported no error"
            self._reporter.warn(
                f"W&B has confirmed no row for {_STALL_SECONDS / 60:g} minutes; training goes on,"
                f" and the log folder keeps the points. Check the connection. Last error: {cause}"
            )
        is_due = now >= max(self._queried_at + _QUERY_SECONDS, waiting_since + _ARRIVAL_SECONDS)
        if run and is_due and self._last_query.is_set:
            self._queried_at = now
            self._last_query = self._queries.put(lambda: self._query(run))

    def _query(self, run: StartedRun) -> None:
        """Ask the server once which rows have arrived, and confirm them."""
        tracker, history = run.tracker, run.history
        if history is None:  # no row will ever be confirmed, or sent again
            self._waiting_since = None
            self.index_journals(tracker.sent_ranges())
            return
        try:
            count = history.count() or 0
            arrived = tracker.confirmed_by_count(count) or history.read_more(
                tracker.state.confirmed, count, tracker.copy_submitted()
            )
        except RunUnreadable as error:
            tracker.set_error(self.publish_error(str(error)))
            return
        if self._run is run and tracker.confirm(arrived):
            self.publish_confirmed(tracker.state)
            self.index_journals(tracker.sent_ranges(arrived))


class LiveAlerts:
    """Finds a live job's alerts: for a series that has diverged, and for stalled training."""

    def __init__(self, streams: RunStreams) -> None:
        self._streams = streams
        self._seen_live: set[str] = set()  # the keys of streams
        self._alerted: set[tuple[str, str]] = set()  # the job's key and the name of a series
        self._version: int | None = None
        self._next_poll_at = 0.0

    def send_due(self, send: _SendAlert, is_end: bool) -> None:
        """Call `send` with the key, number and content of each alert. See `StreamList.alerted`."""
        if not self._streams.own():  # this is a sync
            return
        now = self._streams.folder.machine.uptime()
        if is_end or now >= self._next_poll_at:
            self._next_poll_at = now + _ALERT_POLL_SECONDS
            self._send_stalls(send)
        if (version := run_description.description_version(self._streams)) != self._version:
            self._send_divergences(send)
            self._version = version  # only now, since sending an alert may fail

    def _send_stalls(self, send: _SendAlert) -> None:
        """Send the stalls that uploader processes have stored. A job's ranks share one key."""
        for key, stream in self._streams.journals().items():
            if (stream.has_writer or stream.own) and (stall := read_stall(stream.path)):
                jobs = self._streams.jobs().jobs
                job = next(job for job in jobs if key in (s.key for s in job.streams))
                alert = Alert(stall.title, stall.text, stall.level)
                send(f"{job.streams[0].key} stall", stall.number, alert)

    def _send_divergences(self, send: _SendAlert) -> None:
        """Send an alert for each group of a job's series that has become NaN or infinite."""
        journals = self._streams.journals()
        self._seen_live.update(key for key, s in journals.items() if s.has_writer or s.own)
        if not any(journals[key].spec.not_finite for key in self._seen_live & journals.keys()):
            return
        jobs = self._streams.jobs()
        for found in find_divergences(jobs):
            if found.stream.key not in self._seen_live:
                continue
            settings = journals[found.stream.key].spec.settings
            if settings.is_without_alerts or settings.is_interactive:
                continue
            job = jobs.job_of(found.stream)
            job_key = job.streams[0].key if job else found.stream.key
            series = {(job_key, name) for name in found.series}
            key = f"{job_key} {next(iter(found.series))}"
            was_sent = self._streams.record.streams.alerted.get(key)
            if series.isdisjoint(self._alerted) and not was_sent:
                alert = diverged_alert(found)
                self._streams.reporter.warn_once(("diverged", key), alert.text)
                send(key, 0, alert)
            self._alerted |= series


@dataclass
class _Minute:
    """The rows of one minute by their own wall times, so that a backlog does not count as speed."""

    number: int
    first_step: int
    highest_step: int
    rows: int = 0


class RowRate:
    """Warns once if a job keeps sending more rows than W&B advises, and suggests `every`."""

    def __init__(self, streams: RunStreams) -> None:
        self._streams = streams
        self._minutes: deque[_Minute] = deque(maxlen=_MINUTES_BEFORE_ADVICE + 1)
        self._has_warned = False

    def add(self, rows: list[Row]) -> None:
        """Count the rows that come from the job's live streams."""
        live = self._streams.own()
        for row in rows:
            if self._has_warned or not live:
                return
            if not row.sources.ranges or row.sources.ranges[0].stream not in live:
                continue
            # Rows from `wandb.log` cannot be thinned, and the script may pass any wall time.
            if row.names_with_step or row.stepless_names or not math.isfinite(row.walltime):
                continue
            number = int(row.walltime // 60)
            if not self._minutes or number > self._minutes[-1].number:
                self._minutes.append(_Minute(number, row.step, row.step))
                self._warn_if_too_fast(max(source.every for source in row.sources.ranges))
            minute = self._minutes[-1]
            minute.rows += 1
            minute.highest_step = max(minute.highest_step, row.step)

    def _warn_if_too_fast(self, every: int) -> None:
        *past, current = self._minutes
        has_no_gap = len(past) == _MINUTES_BEFORE_ADVICE == current.number - self._minutes[0].number
        if not has_no_gap or min(minute.rows for minute in past) <= _ADVISED_ROWS_PER_MINUTE:
            return
        steps = max(minute.highest_step - minute.first_step + 1 for minute in past)
        round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        enough = next(n for n in round_numbers if steps <= n * _ADVISED_ROWS_PER_MINUTE)
        if enough > every:
            self._has_warned = True
            rate = sum(minute.rows for minute in past) // len(past)
            self._streams.reporter.warn(
                f"this job sends {rate:,} rows a minute, and W&B advises"
                f" {_ADVISED_ROWS_PER_MINUTE:,}. To thin what W&B gets, set every={enough} or"
                f" TBSHIM_EVERY={enough}"
            )
