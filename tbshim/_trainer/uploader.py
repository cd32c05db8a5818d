"""The trainer's side of `uploader="process"`: it relays streams to the standby's follower."""

import itertools
import os
from dataclasses import dataclass
from typing import Any

from tbshim._base.guard import Reporter
from tbshim._base.orders import News, Order, Report, Wish
from tbshim._base.worker import Flag
from tbshim._replica.live import LinkState
from tbshim._replica.source import Tail
from tbshim._trainer.standby import standby

_keys = itertools.count()
_shares: list["RemoteShare"] = []


@dataclass
class _Relay:
    folder: str
    tail: Tail
    changes: int = -1
    position: int = 0


class RemoteFollower:
    """See `LiveFollower`. Only the standby's worker calls `wish`."""

    def __init__(self, order: Order, reporter: Reporter) -> None:
        self.state = LinkState.CONNECTING
        self.url: str | None = None
        self.wanted, self.started, self.expired, self.ended = Flag(), Flag(), Flag(), Flag()
        self._order, self._reporter, self._key = order, reporter, next(_keys)
        self._relays: list[_Relay] = []
        self._drains: list[Flag] = []
        self._is_ending, self._last_wish = False, Wish()
        self._names: dict[str, Any] = {}
        standby.uploads[self._key] = self

    def add(self, log_dir: str, tail: Tail) -> None:
        tail.is_followed = not self.ended.is_set
        self._relays.append(_Relay(log_dir, tail))
        standby.tell()

    def drain(self, done: Flag) -> None:
        self._drains.append(done)
        standby.tell(done if self.ended.is_set else None)

    def end(self) -> None:
        self._is_ending = True
        standby.tell()

    def names(self) -> dict[str, Any]:
        return self._names

    def wish(self, from_the_start: bool) -> Wish | None:
        # Read before the streams: all that came before an end or a drain goes with it.
        asked = len(self._drains), self._is_ending, self.expired.is_set
        before, self._last_wish = self._last_wish, Wish(None, {}, *asked)
        wish = Wish(self._order if from_the_start else None, {}, *asked)
        for relay in list(self._relays):
            if from_the_start:
                relay.changes, relay.position = -1, 0
            if news := self._news(relay):
                wish.news[relay.tail.stream] = news
        if self.expired.is_set:
            self._retire()
        return wish if wish != before else None

    def hear(self, report: Report) -> None:
        self.state, self.url, self._names = LinkState(report.state), report.url, report.names
        for line in report.lines:
            self._reporter.once(line, line)
        for relay in self._relays:
            relay.tail.is_followed = self.state not in (LinkState.DISABLED, LinkState.REFUSED)
            if counts := report.counts.get(relay.tail.stream):
                relay.tail.counts.take_over(counts)
        for done in self._drains[: report.drains]:
            done.set()
        if report.has_started:
            self.started.set()
        if report.has_ended:
            self._retire()

    def fail(self) -> None:
        self.hear(Report(LinkState.REFUSED.value, None, self._names, {}, 2**62, True, True, []))

    def _news(self, relay: _Relay) -> News | None:
        tail, pieces = relay.tail, []
        changes, end = tail.setup.changes, tail.end
        if (changes, end) == (relay.changes, relay.position):
            return None
        while relay.position < end:  # the follower reads from the folder what is no longer here
            piece = tail.pieces.get(relay.position)
            pieces += [piece] if piece else []
            relay.position = tail.read = piece.end if piece else tail.next_after(relay.position)
        setup, relay.changes = tail.setup.copy() if changes != relay.changes else None, changes
        return News(relay.folder, tail.has_files, setup, pieces, relay.position)

    def _retire(self) -> None:
        standby.uploads.pop(self._key, None)
        self.ended.set()


class RemoteShare:
    """See `Share`. Writers on one folder share its run, and the program's runs are not touched."""

    is_programs, run = False, None

    def __init__(self, order: Order, names: dict[str, Any], reporter: Reporter) -> None:
        self.folder, self.names, self.writers = order.folder, names, list[Any]()
        self.follower = RemoteFollower(order, reporter)

    @property
    def url(self) -> str | None:
        return self.follower.url

    def dismiss(self, writer: Any) -> None:
        self.writers.remove(writer)
        if not self.writers:
            _shares.remove(self)

    def let_go(self) -> None:
        """It has patched nothing."""

    def kill_core(self) -> None:
        """The core is the standby's, and ends with it."""


def remote_share_for(writer: Any, order: Order) -> RemoteShare:
    same = (s for s in _shares if s.folder == order.folder)
    share = next((s for s in same if writer.names.items() <= s.names.items()), None)
    if share is None:
        _shares.append(share := RemoteShare(order, writer.names, writer.reporter))
    share.writers.append(writer)
    return share


os.register_at_fork(after_in_child=_shares.clear)
