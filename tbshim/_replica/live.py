"""Runs a follower in a thread, for streams that are being written now."""

import enum
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tbshim._base.guard import Reporter
from tbshim._base.pace import resting_while
from tbshim._base.worker import Flag, Worker
from tbshim._events.folders import find_runs
from tbshim._replica.claims import claim_for_writer
from tbshim._replica.follower import Follower
from tbshim._replica.link import Cancelled, Link
from tbshim._replica.source import Tail
from tbshim._replica.streams import Streams

THREAD = "W&B"
_POLL_SECONDS = 0.25
_IDLE_SECONDS = 30


class LinkState(enum.Enum):
    """The values are those of `stats()`."""

    CONNECTING = "connecting"
    LIVE = "running"
    REFUSED = "failed"
    ENDED = "closed"
    DISABLED = "disabled"


class LiveFollower:
    """Its methods only queue work, and any thread may call them."""

    def __init__(
        self, link: Link, reporter: Reporter, after: Flag | None, grace: float, in_trainer: bool
    ) -> None:
        self.state = LinkState.CONNECTING
        self.claimed, self.wanted, self.started = Flag(), Flag(), Flag()
        self.closing, self.expired, self.ended = Flag(), Flag(), Flag()
        self._link, self._reporter, self._in_trainer = link, reporter, in_trainer
        self._start_at = time.monotonic() + grace  # unless the run is wanted sooner
        self._follower: Follower | None = None
        self._last_follower: Follower | None = None
        self._tails: list[Tail] = []
        self._worker = Worker(THREAD, self._give_up, self._tick)
        if after:  # the follower before this one may still hold the run
            self._worker.put(after.wait)

    def add(self, log_dir: str, tail: Tail) -> None:
        tail.is_followed = self.state not in (LinkState.DISABLED, LinkState.REFUSED)
        self._worker.put(lambda: self._add(log_dir, tail))

    def remove(self, tail: Tail) -> None:
        """The stream goes to another run, with all its points."""
        self._tails = [other for other in self._tails if other is not tail]
        self._worker.put(lambda: self._remove(tail))

    def drain(self, done: Flag) -> None:
        self._worker.put(lambda: self._send(Follower.drain), done)

    def end(self) -> None:
        self.closing.set()
        self._worker.put(self._end, self.ended)

    def confirm(self) -> None:
        """The program has finished its run."""
        if self._last_follower and self.state is LinkState.ENDED:
            self._last_follower.confirm()

    def names(self) -> dict[str, Any]:
        """What makes a later stream continue the run."""
        run = self._last_follower and self._last_follower.claim.identity
        return {"run_id": run.wandb_id, "project": run.project, "entity": run.entity} if run else {}

    def _add(self, log_dir: str, tail: Tail) -> None:
        self._tails.append(tail)
        if self._link.is_disabled():
            self._stop(LinkState.DISABLED)
        elif self._follower:
            self._follower.add(os.path.join(log_dir, tail.stream), tail)
        elif self.state is LinkState.CONNECTING:
            settings = tail.setup.settings
            claim = claim_for_writer(log_dir, tail.stream, settings, self.expired, self._reporter)
            home = Path(claim.log_dir)
            streams = Streams(home, claim.identity, self._reporter, self._reporter.say)
            follower = Follower(claim, streams, self._link, self._reporter)
            self._follower = self._last_follower = follower
            follower.closing, follower.expired = self.closing, self.expired
            follower.on_connect = self._connected
            self.claimed.set()
            follower.add(os.path.join(log_dir, tail.stream), tail)
            if len(claim.identity.owners) > 1:
                streams.find(find_runs(home).get(home, []))

    def _remove(self, tail: Tail) -> None:
        self._tails = [other for other in self._tails if other is not tail]
        if self._follower:
            self._follower.remove(tail)

    def _connected(self) -> None:
        self.state = LinkState.LIVE
        self.started.set()

    def _tick(self) -> float | None:
        if self._follower and not self.wanted.is_set and time.monotonic() < self._start_at:
            return 0.02
        with resting_while(self._may_rest):
            self._send(lambda follower: follower.catch_up(_IDLE_SECONDS))
        return _POLL_SECONDS if self._follower else None

    def _may_rest(self) -> bool:
        """Not while the program may be waiting for this thread."""
        is_wanted = self.wanted.is_set and not self.started.is_set
        return self._in_trainer and not (is_wanted or self._worker.has_jobs_waiting())

    def _end(self) -> None:
        if self._follower:
            self._send(Follower.finish)
            self._stop(LinkState.ENDED)

    def _send(self, action: Callable[[Follower], None]) -> None:
        if follower := self._follower:
            try:
                action(follower)
            except Cancelled:
                return
            earlier = follower.held.points.keys() - {tail.stream for tail in self._tails}
            if self._tails and (healed := sum(map(follower.sent, earlier))):
                self._tails[0].counts.healed = healed
                self._reporter.once("healed", f"sent {healed:,} earlier points that the run lacked")

    def _give_up(self, _: str, error: Exception) -> None:
        if not self.expired.is_set:  # else closing has had the last word
            self._reporter.failure("W&B logging has stopped", error)
        if self._follower:
            self._link.drop(self._follower.streams.exit_code())
        self._stop(LinkState.REFUSED)

    def _stop(self, state: LinkState) -> None:
        follower, self._follower, self.state = self._follower, None, state
        for tail in self._tails:
            tail.is_followed = False
        if follower:
            follower.claim.release()
        self.claimed.set()
        self.started.set()
