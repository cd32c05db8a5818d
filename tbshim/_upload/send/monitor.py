"""Keeps asking the server what it has while rows are on their way, and says when none arrives."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from tbshim._base import redact
from tbshim._base.counts import Confirmation
from tbshim._base.reporter import Reporter
from tbshim._upload.protocols import Connection, RunUnreadable
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.rows.sent_ranges import SentRanges
from tbshim._upload.send.handover import Handover
from tbshim._upload.state.history import History
from tbshim._upload.state.notes import BEAT_SECONDS, RunState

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
    handover: Handover
    history: History | None  # None if the run cannot be read back: it is offline or shared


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

    def watch(self, connection: Connection, handover: Handover, history: History | None) -> None:
        """Begin with a new connection."""
        self._watched = _Watched(connection, handover, history)
        self.take_in(handover.state)
        if not self._is_running:
            self._is_running = True
            self._ticks.put_later(BEAT_SECONDS, self._tick)

    def disconnect(self) -> None:
        """Ask no more about the connection. Rows that were waiting still count as waiting."""
        self._watched = None

    def stop(self) -> None:
        self._watched = None
        self._is_running = False

    def note_sent(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = self._machine.uptime()

    def describe_error(self, message: str) -> str:
        """Return an error as `tbshim status` shows it, and let `stats()` see it."""
        text = " ".join(redact.scrub(message).split())[:_MAX_ERROR_CHARACTERS]
        error = self._last_error = f"{self._address()}: {text}"
        for live in self._streams.own().values():
            live.delivery.confirmation = live.delivery.confirmation._replace(last_error=error)
        return error

    def take_in(self, state: RunState) -> None:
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
            if self._watched and self._watched.handover.is_waiting:
                self.note_sent()
            if self._has_reported_stall:
                self._has_reported_stall = False
                self._reporter.say(f"W&B confirms rows again, up to step {confirmed.last_step}")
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
        self._ticks.put_later(BEAT_SECONDS, self._tick)
        watched = self._watched
        if watched:
            watched.handover.beat()
            if error := watched.connection.take_error():
                watched.handover.note_error(self.describe_error(error))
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
        handover, history = watched.handover, watched.history
        refused = self._streams.record.streams.refused
        if history is None:  # nothing will ever be confirmed, nor sent again
            self._waiting_since = None
            self.index_journals(handover.sum_with(None, refused, 0))
            return
        try:
            count = history.count() or 0
            further = handover.counted(count) or history.read_on(
                handover.state.confirmed, count, handover.expected()
            )
        except RunUnreadable as error:
            handover.note_error(self.describe_error(str(error)))
            return
        if self._watched is watched and handover.confirm(further):
            self.take_in(handover.state)
            self.index_journals(handover.sum_with(further, refused, 0))

    def _report_stall(self) -> None:
        if self._has_reported_stall:
            return
        self._has_reported_stall = True
        cause = self._last_error or f"{self._address()} has reported no error"
        self._reporter.say(
            f"W&B has confirmed no row for {_STALL_SECONDS / 60:g} minutes, though rows are"
            f" waiting; training goes on. Last error: {cause}"
        )
