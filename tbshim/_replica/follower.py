"""Compares a log folder with its W&B run, and sends what the run lacks.

Live logging, a restart, a full queue, a dead core process and `tbshim sync` are all this loop.
"""

import heapq
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from tbshim._base import slurm
from tbshim._base.guard import Reporter
from tbshim._base.pace import paced
from tbshim._base.records import Piece
from tbshim._base.worker import Flag
from tbshim._replica import audit
from tbshim._replica.feed import Feed, Outbox
from tbshim._replica.ledger import Held
from tbshim._replica.limits import fit
from tbshim._replica.link import GaveUp, Link, Unreachable, Unreadable
from tbshim._replica.registry import Claim
from tbshim._replica.rows import Row, number_rows
from tbshim._replica.source import Tail
from tbshim._replica.streams import AnySource, Streams

_BURST_POINTS, _BURST_BYTES = 2**15, 64 * 2**20
_HEALING_WEIGHT = 8
_CHECK_SECONDS = 5
_MAX_RETRY_SECONDS = 10


class Follower:
    """`catch_up` and `finish` raise GaveUp once W&B has refused the run, or time has run out."""

    def __init__(self, claim: Claim, streams: Streams, link: Link, reporter: Reporter) -> None:
        self.claim, self.streams, self.link = claim, streams, link
        link.claim = claim
        self.closing = Flag()  # from now on, only an outage is worth waiting out
        self.expired = Flag()  # and now not even that
        self.waits_out_outages, self.doubts_all = True, False
        self.is_interrupted: Callable[[Piece], bool] = lambda piece: False
        self.on_connect: Callable[[], None] = lambda: None
        self.feeds: dict[AnySource, Feed] = {}
        self.held = Held()
        self.refused = 0
        self._reporter = reporter
        self._next_step: int | None = None  # None while there is no run
        self._points_before: dict[str, int] | None = None

    def sent(self, stream: str) -> int:
        """How many points of a stream this follower has added to the run."""
        return self.held.points[stream] - (self._points_before or {}).get(stream, 0)

    def add(self, path: str, tail: Tail) -> None:
        owner = os.path.relpath(path, self.claim.log_dir)
        self.streams.add_tail(owner, tail)
        owners = list(dict.fromkeys([*self.claim.identity.owners, owner]))
        self.claim.update(owners=owners, exit_code=None, fingerprint=None)

    def remove(self, tail: Tail) -> None:
        owners = self.claim.identity.owners
        others = [owner for owner in owners if os.path.basename(owner) != tail.stream]
        self.claim.update(owners=others, exit_code=0)
        self.streams.forget(tail.stream)

    def catch_up(self, idle_seconds: float) -> None:
        """Send the rows that are complete, and the others if nothing has come for so long."""
        self._retrying(lambda: self._catch_up(idle_seconds))

    def drain(self) -> None:
        """Send everything."""
        self._retrying(self._drain)

    def finish(self, is_whole: bool = True) -> None:
        """End the run. Cut short, the open rows are left for the next follower to send whole."""

        def finish() -> None:
            if is_whole:
                self._drain()
            exit_code, starts = self.streams.exit_code(), self.streams.slurm_starts()
            self.link.finish(
                exit_code, bool(exit_code and starts and slurm.was_preempted(starts[-1]))
            )

        self._retrying(finish)
        self._count(is_confirmed=True)
        self.confirm(is_whole)

    def confirm(self, is_whole: bool = True) -> None:
        """Note how the run was left, if it has ended with every row."""
        if self.link.has_ended_whole():
            step, run = self._next_step, self.claim.identity
            known: dict[str, Any] = {"exit_code": self.streams.ending()}
            known |= {} if run.offline_file else {"unconfirmed_files": None}
            known |= {} if run.has_unseen_part else {"on_server": step}
            fingerprint = self.streams.fingerprint() if is_whole else None
            self.claim.update(**known, safe_step=step, fingerprint=fingerprint)

    def _retrying(self, action: Callable[[], None]) -> None:
        delay = 0.25
        while True:
            try:
                if self._next_step is None:
                    self._connect()
                return action()
            except GaveUp:
                raise
            except Exception as error:
                self._next_step = None
                self.link.drop(self.streams.exit_code())
                is_outage = isinstance(error, Unreachable)
                patience = self.expired if is_outage else self.closing
                is_hopeless = not self.waits_out_outages if is_outage else delay > 1
                if self.expired.is_set or (self.closing.is_set and is_hopeless):
                    raise GaveUp(str(error)) from error
                self._reporter.failure("W&B is interrupted; retrying in the background", error)
                patience.wait(delay)
                delay = min(2 * delay, _MAX_RETRY_SECONDS)

    def _connect(self) -> None:
        """Ask the run where it stands, and start every source again from what that covers."""
        config, _ = self.streams.config()
        next_step = self.link.connect(self.streams.settings(), config)
        self.held = self._reconcile(next_step)
        self._outbox, self.feeds, self._changes = Outbox(), {}, -1
        self._next_step, self._next_check, self._last_piece = next_step, 0.0, time.monotonic()
        self.streams.rewind()
        self._send_setup()
        self.link.define(self.held.axes, {})  # W&B forgets those that a process does not repeat
        if self._points_before is None:
            self._points_before = dict(self.held.points)
        self._count(is_confirmed=True)
        self.on_connect()

    def _reconcile(self, next_step: int) -> Held:
        claim, has_sent = self.claim, self._points_before is not None
        try:
            held = audit.reconcile(
                claim, self.streams, self.link, next_step, self.doubts_all, has_sent
            )
        except Unreadable as error:
            if self.doubts_all:
                raise GaveUp(str(error)) from error
            self._reporter.failure(
                "the ledger is in doubt; check with tbshim status --verify", error
            )
            claim.ledger.cut(held := claim.ledger.read(next_step, self.streams.current_pass))
            if claim.identity.has_unseen_part:  # the next follower is to look again
                return held
        if claim.identity.offline_file is None and not claim.identity.is_shared:
            claim.update(on_server=next_step, was_offline=False)
        return held

    def _catch_up(self, idle_seconds: float) -> None:
        points, size, is_in_trainer = 0, 0, bool(self.streams.tails())
        timelines = [self._timeline(source) for source in self.streams.sources()]
        for piece, feed in heapq.merge(*timelines, key=lambda item: item[0].time):
            feed.take(piece)
            if self.is_interrupted(piece):
                return
            # Rows that stay long set off a full garbage collection, which is slow in a trainer.
            weight = _HEALING_WEIGHT if piece.file_bytes and is_in_trainer else 1
            points, size = points + weight * len(piece.tags) + 1, size + piece.size
            if points >= _BURST_POINTS or size >= _BURST_BYTES:
                self._send()
                points = size = 0
            self._last_piece = time.monotonic() if piece.end > piece.start else self._last_piece
        is_idle = time.monotonic() - self._last_piece >= idle_seconds
        if is_idle and not self._outbox.program_holds_rows:
            self._outbox.rows.close_all()
        self._send()
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _CHECK_SECONDS
            self.link.check()

    def _drain(self) -> None:
        self._catch_up(0)
        self._outbox.rows.close_all()
        self._send()
        self._note([span for feed in self.feeds.values() for span in feed.take_rowless_spans()], {})
        self.link.check()

    def _timeline(self, source: AnySource) -> Iterator[tuple[Piece, Feed]]:
        if source not in self.feeds:
            self.feeds[source] = self.streams.feed(source, self.held, self._outbox)
        elif not self.streams.may_grow(source):
            return
        yield from ((piece, self.feeds[source]) for piece in source.pieces(self.held))
        if not self.streams.may_grow(source):
            self._outbox.rows.close_all()

    def _send(self) -> None:
        if self.claim.lease.is_lost():
            raise GaveUp("another process took the run over while this one stood still")
        outbox = self._outbox
        self._send_setup()
        for feed in self.feeds.values():
            feed.routes.report_held_back()
        axes, outbox.axes = outbox.axes, {}
        if axes:
            self.link.define(axes, {})
            self.held.axes.update(axes)
            self._note([], {"axes": axes})
        shared = {axis for feed in self.feeds.values() for axis in feed.routes.axes.values()}
        ready = paced(outbox.rows.take())
        rows = [part for row in ready for part in fit(row, shared, self._refuse, self._reporter)]
        if rows:
            self._next_step = number_rows(rows, max(self._next_step or 0, self.link.next_step()))
            self._record(rows)
            self.link.log(rows, self._refuse)
        self._send_summary(rows)
        while outbox.alerts:
            self._send_alert(outbox.alerts.pop(0))

    def _send_setup(self) -> None:
        if (changes := self.streams.changes()) != self._changes:
            config, overwriting = self.streams.config(self.link.is_joined)
            self.link.update("config", config, overwrite=False)
            self.link.update("config", {name: config[name] for name in overwriting}, overwrite=True)
            self.link.define({}, self.streams.definitions())
            self._changes = changes

    def _send_summary(self, rows: list[Row]) -> None:
        """The program has made its own writes; they are made again if a row went over them."""
        summary, new = self._outbox.summary, self._outbox.new_in_summary
        forced = {name for row in rows for name in summary.keys() & row.values.keys()}
        for name in new & summary.keys():
            piece = summary[name][0]
            is_ours = piece.note and not piece.note.data.get("by_program")
            if not self.link.is_joined or (is_ours and self.streams.tail_of(piece.stream)):
                forced.add(name)
        for names, overwrite in ((forced, True), (new & summary.keys() - forced, False)):
            self.link.update("summary", {name: summary[name][1] for name in names}, overwrite)
        new.clear()

    def _send_alert(self, piece: Piece) -> None:
        """At most once: W&B does not say which alerts it has had."""
        identity = self.claim.identity
        key = f"{piece.stream}{' offline' if identity.offline_file else ''}"
        if piece.note and piece.start >= identity.alerted.get(key, 0):
            self.link.alert(**piece.note.data)
            self.claim.update(alerted={**identity.alerted, key: piece.end})

    def _note(self, spans: list[list[Any]], marks: dict[str, Any]) -> None:
        """A ledger line that is no row. It stands or falls with the last one."""
        if spans or marks:
            self._record([Row(0, 0, spans=spans, marks=marks, number=(self._next_step or 0) - 1)])

    def _record(self, rows: list[Row]) -> None:
        for row in rows:
            row.marks |= {"pass": self.held.current_pass} if self.held.current_pass else {}
            for stream, _, _, points in row.spans:
                self.held.points[stream] += points
        self.claim.ledger.append(rows)
        self._count()

    def _refuse(self, row: Row, name: str, error: Exception) -> None:
        self._reporter.failure(f"{name[:200]!r} is left out of W&B", error)
        self.refused += 1
        if row.spans and (tail := self.streams.tail_of(row.spans[0][0])):
            tail.counts.drop("refused")

    def _count(self, is_confirmed: bool = False) -> None:
        for tail in self.streams.tails():
            tail.counts.sent[tail.stream] = self.held.points[tail.stream]
            if is_confirmed:
                tail.counts.confirmed[tail.stream] = self.held.points[tail.stream]
