"""Watches an upload: its rows in flight, their rate, and the alerts that are due."""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tbshim._base import redact
from tbshim._base.records import Confirmation
from tbshim._base.reporter import Reporter
from tbshim._folder import formats
from tbshim._reading import run_description
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.grouping import Row
from tbshim._rows.source_ranges import RowSources, SentRanges
from tbshim._runs import jobs
from tbshim._runs.jobs import Alert, diverged_alert, find_divergences
from tbshim._runs.protocols import Connection, RunInfo, RunUnreadable
from tbshim._runs.run_lease import RunLease
from tbshim._runs.upload_state import (
    EMPTY_RECORD,
    HEARTBEAT_SECONDS,
    InFlight,
    InFlightRow,
    RunHistory,
    ServerState,
    Timestamp,
    UploadProgress,
    UploadState,
)

# Keeps a run's notes up to date while rows are handed to wandb and confirmed by the server.

# The count confirms rows in groups of about this long. wandb uploads every 15 s anyway.
_GROUP_SECONDS = 2
# In an outage, the groups become longer instead of more.
_MAX_GROUPS = 32
# An object store answers within this, unless it is down. W&B then goes on without it.
_PUBLISH_SECONDS = 2


class _Group(NamedTuple):
    """The rows that had been handed over by some time."""

    began: float
    own_rows: int
    note: bytes  # a `InFlight`, as it was stored


class InFlightTracker:
    """The notes of one connection. The monitor's threads call it beside the uploader's.

    `start` is what the run has, or is assumed to have. Unless that `is_confirmed`, it is not known
    to be on the server. The rows of an offline run are noted apart, and never confirmed.
    """

    def __init__(
        self,
        lease: RunLease,
        upload_state: UploadState,
        start: UploadProgress,
        is_confirmed: bool,
        info: RunInfo,
    ) -> None:
        self.state = upload_state.server_state or ServerState()
        self.is_offline = info.is_offline
        self._lease = lease
        self._machine = lease.folder.machine
        self._lock = threading.Lock()  # never held while waiting
        self._in_flight = InFlight(
            start.copy(), is_count_exact=is_confirmed, start_id=info.start_id
        )
        self._earlier_in_flight = upload_state.in_flight
        # `_in_flight` as it is stored, which is the cheapest copy of it.
        self._last_note = self._before_last_rows = formats.encode(self._in_flight)
        self._groups: list[_Group] = []
        self._is_waiting = False  # whether the files say that rows are on their way
        self._is_closed = False
        self.state.ending = None
        if is_confirmed:
            self.state.confirm(start, self._machine.time())
        self._save_state()
        if is_confirmed and upload_state.in_flight:
            self._write_in_flight(EMPTY_RECORD)
        elif start.own_rows > self.state.confirmed.own_rows:
            self._save_in_flight()
        if upload_state.offline and not self.is_offline:
            lease.state_writer.put(lease.state_files.offline, EMPTY_RECORD)

    @property
    def submitted(self) -> UploadProgress:
        """The run as it will be if every row arrives. Only the uploader's thread may read it."""
        return self._in_flight.progress

    @property
    def is_waiting(self) -> bool:
        return self._is_waiting

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def upload_state(self) -> UploadState:
        """Return the notes as they are stored, once this has been closed."""
        if self.is_offline:
            return UploadState(self.state, self._earlier_in_flight, self._in_flight)
        return UploadState(self.state, self._in_flight if self._is_waiting else None)

    def add(self, rows: list[Row], has_other_writers: bool) -> None:
        """Note rows that are about to be handed over, so that the next uploader waits for them."""
        was_waiting = self._is_waiting
        with self._lock:
            self._in_flight.is_count_exact &= not has_other_writers
            self._before_last_rows = self._last_note
            self._add(rows)
        self._lease.state_writer.wait()
        if not (was_waiting or self.is_offline):
            self._lease.state_writer.publish().wait(_PUBLISH_SECONDS)

    def correct(self, rows: list[Row]) -> None:
        """Say that, of the rows of the last `add`, only these are on their way."""
        with self._lock:
            self._in_flight.progress = formats.decode(self._before_last_rows, InFlight).progress
            self._groups = [
                group for group in self._groups if group.own_rows <= self.submitted.own_rows
            ]
            self._add(rows)

    def add_without_row(self, sources: RowSources) -> None:
        """Note positions that make no row, or axes. They are stored with the next change."""
        with self._lock:
            self.state.add_without_row(sources, self.submitted.sent)

    def sent_ranges_with(
        self, progress: UploadProgress | None, refused: list[RowSources], current_backfill: int
    ) -> SentRanges:
        """See `ServerState.sent_ranges_with`. None stands for all that has been handed over."""
        with self._lock:
            return self.state.sent_ranges_with(
                progress or self.submitted, refused, current_backfill
            )

    def set_error(self, error: str) -> None:
        with self._lock:
            if error != self.state.last_error:
                self.state.last_error = error
                self._save_state()

    def heartbeat(self) -> None:
        """Say that the uploader is alive, so that wandb may still be uploading."""
        with self._lock:
            if self._is_waiting and not self.is_offline:
                self._in_flight.alive_at = Timestamp.now(self._machine)
                self._write_in_flight(formats.encode(self._in_flight))

    def expected(self) -> UploadProgress:
        """Return a copy of `submitted`. Any thread may call it."""
        with self._lock:
            return self.submitted.copy()

    def counted(self, count: int) -> UploadProgress | None:
        """Return what a count confirms by itself, or None if the rows have to be read."""
        with self._lock:
            if not self._in_flight.is_count_exact or count > self.submitted.rows:
                return None
            arrived = count - self.submitted.rows + self.submitted.own_rows
            upload_state = [group.note for group in self._groups if group.own_rows <= arrived]
        return (
            formats.decode(upload_state[-1], InFlight).progress
            if upload_state
            else self.state.confirmed
        )

    def confirm(self, progress: UploadProgress) -> bool:
        """Note what the server has. Return whether that is news."""
        with self._lock:
            if self._is_closed or progress == self.state.confirmed:
                return False
            self.state.confirm(progress, self._machine.time())
            self._groups = [group for group in self._groups if group.own_rows > progress.own_rows]
            self._save_state()
            has_last_row = progress.next_step >= self.submitted.next_step
            if has_last_row and progress.own_rows == self.submitted.own_rows:
                start_id = self._in_flight.start_id
                self._in_flight = InFlight(progress.copy(), is_count_exact=True, start_id=start_id)
                self._save_in_flight()
        return True

    def close(self, is_delivered: bool) -> None:
        """No more rows follow. If they are `is_delivered`, wandb says that it has uploaded them."""
        with self._lock:
            if self._is_closed:
                return
            self._save_state()
            self._in_flight.is_last = True
            self._in_flight.is_delivered = is_delivered
            if self._is_waiting:
                self._save_in_flight(is_durable=True)
            self._is_closed = True

    def _add(self, rows: list[Row]) -> None:
        if self._in_flight.start_id:
            self._in_flight.before_last_rows = self.submitted.copy()
            self._in_flight.last_rows = [
                InFlightRow(r.number, r.step, r.sources.to_text()) for r in rows
            ]
        for row in rows:
            self.submitted.add(row.number, row.sources, row.step)
        self._save_in_flight()

    def _save_state(self) -> None:
        if not self._is_closed:
            path = self._lease.state_files.state
            self._lease.state_writer.put(path, formats.encode(self.state), is_durable=True)

    def _save_in_flight(self, is_durable: bool = False) -> None:
        self._is_waiting = (
            self.is_offline or self.submitted.own_rows > self.state.confirmed.own_rows
        )
        self._in_flight.alive_at = Timestamp.now(self._machine)
        note = self._last_note = formats.encode(self._in_flight)
        if self.is_offline:
            self._lease.state_writer.put(self._lease.state_files.offline, note, is_durable)
            return
        self._write_in_flight(note if self._is_waiting else EMPTY_RECORD, is_durable)
        if not self._is_waiting:
            return
        began = self._machine.uptime()
        if self._groups and began < self._groups[-1].began + _GROUP_SECONDS:
            began = self._groups.pop().began
        self._groups.append(_Group(began, self.submitted.own_rows, note))
        if len(self._groups) > _MAX_GROUPS:
            del self._groups[-2::-2]

    def _write_in_flight(self, note: bytes, is_durable: bool = False) -> None:
        if not self._is_closed:
            self._lease.state_writer.put(self._lease.state_files.in_flight, note, is_durable)


# Keeps asking the server what it has while rows are on their way, and says when none arrives.

# At most two questions a minute, and none while no row is waiting.
_ASK_SECONDS = 30
# wandb uploads every 15 s, and the server shows a row a few seconds later.
_ARRIVAL_SECONDS = 20
# Longer than the outages that nobody needs to hear of.
_STALL_SECONDS = 300
# An error can quote a whole page of HTML.
_MAX_ERROR_CHARACTERS = 300


class _Watched(NamedTuple):
    """A connection, and what has been handed to it."""

    connection: Connection
    tracker: InFlightTracker
    history: RunHistory | None  # None if the run cannot be read back: it is offline or shared


class Monitor:
    """Watches one run in the background, so that no answer is waited for by the uploader.

    The uploader's thread calls every method.
    """

    def __init__(
        self,
        streams: RunStreams,
        address: Callable[[], str],
        reporter: Reporter,
    ) -> None:
        self._streams = streams
        self._machine = streams.folder.machine
        self._address = address
        self._reporter = reporter
        self._ticks = self._machine.queue("watching the upload", reporter.failure)
        self._questions = self._machine.queue("confirming rows", reporter.failure)
        self._last_question = self._questions.put()
        self._watched: _Watched | None = None
        self._is_running = False
        self._own_rows_confirmed = 0
        self._waiting_since: float | None = None  # while rows are waiting: since the last progress
        self._asked_at = -math.inf
        self._has_reported_stall = False
        self._last_error: str | None = None

    def watch(
        self, connection: Connection, tracker: InFlightTracker, history: RunHistory | None
    ) -> None:
        """Begin with a new connection."""
        self._watched = _Watched(connection, tracker, history)
        self.update_stats(tracker.state)
        if not self._is_running:
            self._is_running = True
            self._ticks.put_later(HEARTBEAT_SECONDS, self._tick)

    def disconnect(self) -> None:
        """Ask no more about the connection. Rows that were waiting still count as waiting."""
        self._watched = None

    def stop(self) -> None:
        self._watched = None
        self._is_running = False

    def mark_sent(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = self._machine.uptime()

    def format_upload_error(self, message: str) -> str:
        """Return an error as `tbshim status` shows it, and let `stats()` see it."""
        text = " ".join(redact.scrub(message).split())[:_MAX_ERROR_CHARACTERS]
        error = self._last_error = f"{self._address()}: {text}"
        for live in self._streams.own().values():
            live.delivery.confirmation = live.delivery.confirmation._replace(last_error=error)
        return error

    def update_stats(self, state: ServerState) -> None:
        """Let `stats()` see what has been confirmed, and say if a stall is over."""
        confirmed = state.confirmed
        self._last_error = state.last_error
        for stream, live in self._streams.own().items():
            live.delivery.confirmed = confirmed.sent.calls.get(stream, 0)
            live.delivery.confirmation = Confirmation(
                confirmed.last_step, state.confirmed_at, state.last_error
            )
        if confirmed.own_rows > self._own_rows_confirmed:
            self._waiting_since = None
            if self._watched and self._watched.tracker.is_waiting:
                self.mark_sent()
            if self._has_reported_stall:
                self._has_reported_stall = False
                self._reporter.warn(f"W&B confirms rows again, up to step {confirmed.last_step}")
        self._own_rows_confirmed = confirmed.own_rows

    def index_journals(self, sent: SentRanges) -> None:
        """Index the journals that may still grow, as far as no uploader has to read them again."""
        for stream in self._streams.journals().values():
            if not stream.index.is_over:
                with contextlib.suppress(OSError):
                    stream.store_index(sent, self._machine)

    def _tick(self) -> None:
        if not self._is_running:
            return
        self._ticks.put_later(HEARTBEAT_SECONDS, self._tick)
        watched = self._watched
        if watched:
            watched.tracker.heartbeat()
            if error := watched.connection.take_error():
                watched.tracker.set_error(self.format_upload_error(error))
        now = self._machine.uptime()
        waiting_since = self._waiting_since
        if waiting_since is None:
            return
        if now - waiting_since >= _STALL_SECONDS and not (watched and watched.history is None):
            self._report_stall()
        is_due = now >= max(self._asked_at + _ASK_SECONDS, waiting_since + _ARRIVAL_SECONDS)
        if watched and is_due and self._last_question.is_set:
            self._asked_at = now
            self._last_question = self._questions.put(lambda: self._ask(watched))

    def _ask(self, watched: _Watched) -> None:
        tracker, history = watched.tracker, watched.history
        refused = self._streams.record.streams.refused
        if history is None:  # nothing will ever be confirmed, nor sent again
            self._waiting_since = None
            self.index_journals(tracker.sent_ranges_with(None, refused, 0))
            return
        try:
            count = history.count() or 0
            further = tracker.counted(count) or history.read_more(
                tracker.state.confirmed, count, tracker.expected()
            )
        except RunUnreadable as error:
            tracker.set_error(self.format_upload_error(str(error)))
            return
        if self._watched is watched and tracker.confirm(further):
            self.update_stats(tracker.state)
            self.index_journals(tracker.sent_ranges_with(further, refused, 0))

    def _report_stall(self) -> None:
        if self._has_reported_stall:
            return
        self._has_reported_stall = True
        cause = self._last_error or f"{self._address()} has reported no error"
        self._reporter.warn(
            f"W&B has confirmed no row for {_STALL_SECONDS / 60:g} minutes, though rows are"
            f" waiting; training goes on. Last error: {cause}"
        )


# Finds the alerts that are due for a run whose trainer is live, each once.

_LOOK_SECONDS = 2


class DueAlert(NamedTuple):
    """An alert, and its place among those with its key. See `StreamList.alerted`."""

    key: str
    number: int
    alert: Alert


class LiveAlerts:
    """For a live job's uploader. A stall is noticed elsewhere, in `_uploader_process/main.py`."""

    def __init__(self, streams: RunStreams, reporter: Reporter) -> None:
        self._streams = streams
        self._reporter = reporter
        self._watched: set[str] = set()
        self._named: set[tuple[str, str]] = set()  # the series that have had an alert, by stream
        self._version: int | None = None
        self._next_look_at = 0.0

    def due(self, is_end: bool) -> Iterator[DueAlert]:
        now = self._streams.folder.machine.uptime()
        if is_end or now >= self._next_look_at:
            self._next_look_at = now + _LOOK_SECONDS
            yield from self._stalls()
        if (version := run_description.description_version(self._streams)) != self._version:
            yield from self._divergences()
            self._version = version  # only now, since sending an alert may fail

    def _stalls(self) -> Iterator[DueAlert]:
        for key, stream in self._streams.journals().items():
            if (stream.has_writer or stream.own) and (note := jobs.read_stall(stream.path)):
                # Each rank of a job has a note of its own.
                job = next(
                    job for job in self._streams.jobs().jobs if key in (s.key for s in job.streams)
                )
                alert = Alert(note.title, note.text, note.level)
                yield DueAlert(f"{job.streams[0].key} stall", note.number, alert)

    def _divergences(self) -> Iterator[DueAlert]:
        journals = self._streams.journals()
        self._watched.update(key for key, s in journals.items() if s.has_writer or s.own)
        if not any(journals[key].spec.not_finite for key in self._watched & journals.keys()):
            return
        jobs = self._streams.jobs()
        for found in find_divergences(jobs):
            key = found.stream.key
            if not self._wants_alerts(key):
                continue
            job = jobs.job_of(found.stream)
            job_key = job.streams[0].key if job else key
            series = {(job_key, name) for name in found.series}
            if not series.isdisjoint(self._named):
                self._named |= series
                continue
            due = DueAlert(f"{job_key} {next(iter(found.series))}", 0, diverged_alert(found))
            if due.number >= self._streams.record.streams.alerted.get(due.key, 0):
                self._reporter.warn_once(due[:2], due.alert.text)
                yield due
            self._named |= series

    def _wants_alerts(self, key: str) -> bool:
        if key not in self._watched:
            return False
        settings = self._streams.journals()[key].spec.settings
        return not (settings.is_without_alerts or settings.is_interactive)


# Notices a job that keeps sending more rows than W&B advises, and says what would do.

_ADVISED_ROWS = 1000  # a minute
_MINUTES = 5


@dataclass
class _Minute:
    """By the rows' own times, so that a backlog does not count as speed."""

    number: int
    first_step: int
    highest_step: int
    rows: int = 0


class RowRate:
    """Is told of the rows of live streams."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._minutes: deque[_Minute] = deque(maxlen=_MINUTES + 1)
        self._has_advised = False

    def add(self, rows: list[Row]) -> None:
        if self._has_advised:
            return
        for row in rows:
            # The script's own rows cannot be thinned, and a wall time is its to choose.
            if row.names_with_step or row.stepless_names or not math.isfinite(row.walltime):
                continue
            number = int(row.walltime // 60)
            if not self._minutes or number > self._minutes[-1].number:
                self._minutes.append(_Minute(number, row.step, row.step))
                self._advise(
                    max((source_range.every for source_range in row.sources.ranges), default=1)
                )
            minute = self._minutes[-1]
            minute.rows += 1
            minute.highest_step = max(minute.highest_step, row.step)

    def _advise(self, every: int) -> None:
        *whole, latest = self._minutes
        if len(whole) < _MINUTES or latest.number - whole[0].number != _MINUTES:
            return
        if self._has_advised or min(minute.rows for minute in whole) <= _ADVISED_ROWS:
            return
        steps = max(minute.highest_step - minute.first_step + 1 for minute in whole)
        round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
        enough = next(n for n in round_numbers if steps <= n * _ADVISED_ROWS)
        if enough > every:
            self._has_advised = True
            rate = sum(minute.rows for minute in whole) // _MINUTES
            self._reporter.warn(
                f"this job sends {rate:,} rows a minute, and W&B advises {_ADVISED_ROWS:,}."
                f" To thin what W&B gets, set every={enough} or TBSHIM_EVERY={enough}"
            )
