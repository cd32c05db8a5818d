"""Keeps asking the server how many rows it has, and records what that confirms."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from tbshim._base import redact
from tbshim._base.counts import Health
from tbshim._base.pace import resting_while
from tbshim._base.reporter import Reporter
from tbshim._folder.disk import DiskQueue
from tbshim._upload.checkpoint import Checkpoint
from tbshim._upload.client import Connection, RunUnreadable, UploadStopped
from tbshim._upload.comparison import compare
from tbshim._upload.resume import ResumePoint
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_record import Confirmed
from tbshim._upload.run_streams import RunStreams

# At most two questions a minute, and none while no row is waiting.
_ASK_SECONDS = 30
# wandb uploads every 15 s, so a row has arrived this long after it was sent.
_ARRIVAL_SECONDS = 20
# How often the monitor looks at the clock and at wandb's errors. That costs no request.
_TICK_SECONDS = 5
# Longer than the outages that nobody needs to hear of.
_STALL_SECONDS = 300
# An error can quote a whole page of HTML.
_MAX_ERROR_CHARACTERS = 300


class _Watched(NamedTuple):
    """A connection, and how far it is confirmed."""

    connection: Connection
    checkpoint: Checkpoint
    next_step: int  # the run has the ledger's rows below this `_step`
    server_rows: int | None  # and this many in all, if that is known


class Monitor:
    """Watches one run on the disk's executor, so that no answer is waited for by the uploader.

    The uploader's thread calls every method. `may_rest` says whether to leave the GIL to training.
    """

    def __init__(
        self,
        lease: RunLease,
        streams: RunStreams,
        address: Callable[[], str],
        may_rest: Callable[[], bool],
        reporter: Reporter,
    ) -> None:
        self._lease = lease
        self._history = lease.record.upload
        self._streams = streams
        self._address = address
        self._may_rest = may_rest
        self._reporter = reporter
        self._queue = DiskQueue("confirming rows", reporter.failure)
        self._lock = threading.Lock()  # held while progress is recorded, and never for a request
        self._watched: _Watched | None = None
        self._whole: Checkpoint | None = None  # of the whole ledger, once nothing more is sent
        self._is_running = False
        self._sent_below = 0  # every row that has been sent has a lower `_step`
        self._others_below = 0  # there may be rows of others among ours below this `_step`
        self._waiting_since: float | None = None  # while rows are waiting: since the last progress
        self._asked_at = -math.inf
        self._has_reported_stall = False
        self._is_in_doubt = False  # of the rows that earlier uploaders sent

    def watch(self, connection: Connection, start: ResumePoint) -> None:
        """Begin with a new connection, and record what the run had at its start."""
        self._sent_below = start.checkpoint.sent.next_step
        self._is_in_doubt = start.is_in_doubt
        watched = _Watched(connection, start.checkpoint, start.next_step, start.server_rows)
        if start.is_confirmed:
            self._history.was_offline = False
        elif not connection.info.offline_file:  # its unconfirmed rows are still to be looked for
            next_step = self._history.confirmed.next_step
            checkpoint = self._lease.checkpoints.below(next_step)
            watched = _Watched(connection, checkpoint, next_step, server_rows=None)
            if connection.info.is_continued:
                watched = watched._replace(server_rows=self._history.confirmed.server_rows)
        self._history.steps_in_run = start.next_step
        self._watched = watched
        if start.is_confirmed or connection.info.offline_file:
            self._record(watched)
        else:
            self._lease.save()
        if not (self._is_running or connection.info.is_shared):  # a shared run cannot be read
            self._is_running = True
            self._queue.put_later(_TICK_SECONDS, self._tick)

    def disconnect(self) -> None:
        """Record nothing more of the connection, since the ledger is about to be changed."""
        with self._lock:
            self._watched = None

    def stop(self) -> None:
        """Ask no more, since the lease is about to be released. `confirm_end` may still follow."""
        with self._lock:
            self._is_running = False
        if watched := self._watched:
            self._whole = watched.checkpoint.advance(self._lease.ledger)

    def note_sent(self, next_step: int) -> None:
        """Rows up to a `_step` are being sent."""
        self._sent_below = next_step
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()

    def note_others_below(self, step: int) -> None:
        """Someone else may have logged rows below a `_step`, so the count does not tell ours."""
        self._others_below = step

    def note_error(self, message: str) -> None:
        text = " ".join(redact.scrub(message).split())[:_MAX_ERROR_CHARACTERS]
        error = f"{self._address()}: {text}"
        if error != self._history.last_error:
            self._history.last_error = error
            self._publish()
            self._lease.save()

    def confirm_now(self) -> bool:
        """Ask the server, and return whether it has every row so far."""
        if watched := self._watched:
            self._ask(watched)
        return self._is_all_confirmed()

    def confirm_end(self, next_step: int) -> None:
        """Record that wandb says that the run has ended with every row. Call `stop` first.

        Raises UploadStopped if the server has fewer rows.
        """
        watched = self._watched
        whole = self._whole
        if watched is None or whole is None:
            return
        info = watched.connection.info
        if self._lease.record.needs_offline_check and not info.offline_file:
            return
        server_rows = None
        if not (info.offline_file or info.is_shared):
            server_rows = self._count_at_end(watched, whole)
            if server_rows is None and self._is_in_doubt:
                return
        self._record(_Watched(watched.connection, whole, next_step, server_rows))

    def _count_at_end(self, watched: _Watched, whole: Checkpoint) -> int | None:
        try:
            server_rows = watched.connection.count_rows()
        except RunUnreadable:
            return None
        expected = whole.sent.rows
        if watched.server_rows is not None:
            expected += watched.server_rows - watched.checkpoint.sent.rows
        if server_rows >= expected:
            return server_rows
        problem = f"the run has {expected - server_rows:,} rows fewer than wandb says it uploaded"
        # A count cannot tell which, so the next uploader is to read the whole run.
        self._history.confirmed = dataclasses.replace(self._history.confirmed, server_rows=None)
        self.note_error(problem)
        raise UploadStopped(problem)

    def _tick(self) -> None:
        if not self._is_running:
            return
        self._queue.put_later(_TICK_SECONDS, self._tick)
        watched = self._watched
        if watched and (error := watched.connection.take_error()):
            self.note_error(error)
        now = time.monotonic()
        waiting_since = self._waiting_since
        if waiting_since is None:
            return
        if now - waiting_since >= _STALL_SECONDS and not self._history.offline_file:
            self._report_stall()
        if watched and now >= max(self._asked_at + _ASK_SECONDS, waiting_since + _ARRIVAL_SECONDS):
            with resting_while(self._may_rest):
                self._ask(watched)

    def _ask(self, watched: _Watched) -> None:
        self._asked_at = time.monotonic()
        try:
            further = self._find_progress(watched)
        except RunUnreadable as error:
            if not watched.connection.info.offline_file:
                self.note_error(str(error))
            return
        except ValueError:  # the ledger has been closed meanwhile
            return
        with self._lock:
            # The connection may have been lost meanwhile, or another thread may have been quicker.
            is_current = self._is_running and self._watched is watched
            if is_current and further.checkpoint.sent.rows > watched.checkpoint.sent.rows:
                self._record(further)

    def _find_progress(self, watched: _Watched) -> _Watched:
        connection, checkpoint, next_step, server_rows = watched
        ledger = self._lease.ledger
        if connection.info.offline_file:
            further = checkpoint.advance(ledger, below_step=connection.stored_next_step())
            return _Watched(connection, further, further.sent.next_step, None)
        if server_rows is not None:
            new_rows = connection.count_rows() - server_rows
            further = checkpoint.advance(ledger, max_rows=checkpoint.sent.rows + new_rows)
            are_all_ours = further.sent.rows == checkpoint.sent.rows + new_rows
            if are_all_ours and next_step >= self._others_below:
                return _Watched(connection, further, further.sent.next_step, server_rows + new_rows)
        return self._find_progress_by_reading(watched)

    def _find_progress_by_reading(self, watched: _Watched) -> _Watched:
        connection, checkpoint, next_step, server_rows = watched
        ledger = self._lease.ledger
        # A row's entry is written before it is sent, so the entries are read along with the rows.
        sent_below = self._sent_below
        rows = takewhile(lambda row: row["_step"] < sent_below, connection.read_rows(next_step))
        comparison = compare(ledger.entries(checkpoint.offset), rows, next_step)
        if comparison.has_hole:
            return watched
        if server_rows is not None:
            server_rows += comparison.rows_read
        further = checkpoint.advance(ledger, below_step=comparison.next_step)
        return _Watched(connection, further, comparison.next_step, server_rows)

    def _record(self, further: _Watched) -> None:
        """Store progress: in the run's record, and as a checkpoint."""
        self._watched = further
        is_offline = further.connection.info.offline_file is not None
        self._history.steps_in_run = further.next_step
        if not is_offline:
            self._confirm(further)
        self._waiting_since = None
        if not self._is_all_confirmed():
            self._waiting_since = time.monotonic()
        self._lease.save()
        journals = {stream.name: stream.path for stream in self._streams.journals().values()}
        self._lease.save_checkpoint(further.checkpoint, journals, is_offline)

    def _confirm(self, further: _Watched) -> None:
        sent = further.checkpoint.sent
        before = self._history.confirmed
        is_progress = sent.rows > before.ledger_rows
        confirmed_at = before.time
        if is_progress:
            confirmed_at = time.time()
            self._history.last_error = None
        self._history.confirmed = Confirmed(
            further.next_step, sent.rows, further.server_rows, sent.last_step, confirmed_at
        )
        for stream, cache in self._streams.caches().items():
            cache.counts.confirmed[stream] = sent.points[stream]
        self._publish()
        if is_progress and self._has_reported_stall:
            self._has_reported_stall = False
            self._reporter.say(f"W&B confirms rows again, up to step {sent.last_step}")

    def _is_all_confirmed(self) -> bool:
        watched = self._watched
        return watched is not None and watched.checkpoint.sent.next_step >= self._sent_below

    def _publish(self) -> None:
        """Let `stats()` see the run's health."""
        confirmed = self._history.confirmed
        for cache in self._streams.caches().values():
            cache.counts.health = Health(
                confirmed.last_step, confirmed.time, self._history.last_error
            )

    def _report_stall(self) -> None:
        if self._has_reported_stall:
            return
        self._has_reported_stall = True
        cause = self._history.last_error or f"{self._address()} has reported no error"
        self._reporter.say(
            f"W&B has confirmed no row for {_STALL_SECONDS / 60:g} minutes, though rows are"
            f" waiting; training goes on. Last error: {cause}"
        )
