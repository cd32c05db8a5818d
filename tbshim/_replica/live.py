"""Runs a follower in a thread of the process that writes its streams."""

import enum
from collections.abc import Callable
from pathlib import Path

from tbshim._base.guard import Reporter
from tbshim._base.worker import Flag, Worker
from tbshim._events.folders import find_runs
from tbshim._replica.claims import claim_for_writer
from tbshim._replica.follower import Follower
from tbshim._replica.link import Link
from tbshim._replica.registry import Identity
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

    def __init__(self, log_dir: str, link: Link, reporter: Reporter, after: Flag | None) -> None:
        self.state = LinkState.CONNECTING
        self.started, self.closing, self.expired, self.ended = Flag(), Flag(), Flag(), Flag()
        self._log_dir, self._link, self._reporter = log_dir, link, reporter
        self._follower: Follower | None = None
        self.identity: Identity | None = None
        self._tails: list[Tail] = []
        self._worker = Worker(THREAD, self._give_up, self._tick)
        if after:  # the follower before this one may still hold the run
            self._worker.put(after.wait)

    def add(self, tail: Tail) -> None:
        self._worker.put(lambda: self._add(tail))

    def drain(self, done: Flag) -> None:
        self._worker.put(lambda: self._send(Follower.drain), done)

    def end(self) -> None:
        self._worker.put(self._end, self.ended)

    def _add(self, tail: Tail) -> None:
        self._tails.append(tail)
        if self._link.is_disabled():
            self._stop(LinkState.DISABLED)
            return
        claim = claim_for_writer(self._log_dir, tail.stream, tail.setup.settings, self._reporter)
        folder = Path(self._log_dir)
        streams = Streams(folder, claim.identity, self._reporter, self._reporter.say)
        follower = self._follower = Follower(claim, streams, self._link, self._reporter)
        follower.closing, follower.expired = self.closing, self.expired
        follower.on_connect = self._connected
        streams.add_tail(tail.stream, tail)
        if len(claim.identity.owners) > 1:
            streams.find(find_runs(folder).get(folder, []))

    def _connected(self) -> None:
        self.state = LinkState.LIVE
        self.started.set()

    def _tick(self) -> float | None:
        self._send(lambda follower: follower.catch_up(_IDLE_SECONDS))
        return _POLL_SECONDS if self._follower else None

    def _end(self) -> None:
        if self._follower:
            self._send(Follower.finish)
            self._stop(LinkState.ENDED)

    def _send(self, action: Callable[[Follower], None]) -> None:
        if follower := self._follower:
            action(follower)
            earlier = follower.held.points.keys() - {tail.stream for tail in self._tails}
            if healed := sum(map(follower.sent, earlier)):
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
            self.identity = follower.claim.identity
            follower.claim.release()
        self.started.set()
