"""The standby's side of `uploader="process"`: it follows streams that the trainer relays."""

import os
import sys
import time
from collections.abc import Iterator

from tbshim._base import leases
from tbshim._base.counts import Counts
from tbshim._base.guard import Reporter
from tbshim._base.orders import News, Order, Report, Wish
from tbshim._base.records import Note
from tbshim._base.worker import Flag
from tbshim._replica.live import LinkState, LiveFollower
from tbshim._replica.source import Tail
from tbshim._wandb import sdk
from tbshim._wandb.link import WandbLink


class _Forwarder(Reporter):
    """This process has no standard streams, so the trainer says its lines."""

    def __init__(self, order: Order) -> None:
        super().__init__(speaks_flags=order.cfg._speaks_flags)
        self.lines: list[str] = []

    def say(self, message: str) -> None:
        self.lines.append(message)


class _Upload:
    def __init__(self, order: Order, trainer: int, after: Flag | None) -> None:
        self.folder, self._reporter, self._is_refused = order.folder, _Forwarder(order), False
        os.environ.update(order.environment)
        sys.argv = order.argv  # the run's metadata is to describe the trainer
        try:
            options = sdk.options_for(order.cfg, self._reporter)
        except ValueError as error:
            self._reporter.failure("W&B logging has stopped", error)
            options, self._is_refused = {"mode": "disabled"}, True
        options |= {"program": order.argv[0], "x_stats_pid": trainer}
        self._link = WandbLink(options, self._reporter)
        self.follower = LiveFollower(self._link, self._reporter, after, grace=0, in_trainer=False)
        self.tails: dict[str, Tail] = {}
        self._drains: list[Flag] = []
        self._last_report: Report | None = None

    def take(self, wish: Wish) -> None:
        for stream, news in wish.news.items():
            self._extend(stream, news)
        while len(self._drains) < wish.drains:
            self._drains.append(done := Flag())
            self.follower.drain(done)
        if wish.is_expired:
            self.follower.expired.set()
        if wish.is_ending and not self.follower.closing.is_set:
            self.follower.end()

    def report(self) -> Report | None:
        """None if nothing has changed."""
        follower, url, lines = self.follower, self._link.url, self._reporter.lines
        has_started, has_ended = follower.started.is_set, follower.ended.is_set
        drains = sum(done.is_set for done in self._drains)
        state = LinkState.REFUSED if self._is_refused else follower.state
        counts = {stream: Counts().take_over(tail.counts) for stream, tail in self.tails.items()}
        report = Report(
            state.value, url, follower.names(), counts, drains, has_started, has_ended, lines[:]
        )
        before, self._last_report = self._last_report, report
        return report if report != before else None

    def _extend(self, stream: str, news: News) -> None:
        is_new = stream not in self.tails
        tail = self.tails.setdefault(stream, Tail(stream, Counts(stream), news.is_stored))
        if news.setup:
            vars(tail.setup).update(vars(news.setup))
        for piece in news.pieces if tail.is_followed else ():
            piece.is_stored = news.is_stored  # it will be, long before the tail is full
            if not tail.add(piece):
                tail.counts.drop("full", len(piece.tags))
        tail.end = news.end
        if is_new:
            self.follower.add(news.folder, tail)


class Uploader:
    def __init__(self, trainer: int) -> None:
        self._trainer = trainer
        leases.hold_for(trainer)
        self._uploads: dict[int, _Upload] = {}
        self._last_ended: dict[str, Flag] = {}  # by folder

    def take(self, wishes: dict[int, Wish]) -> None:
        for key, wish in wishes.items():
            if order := wish.order:
                after = self._last_ended.get(order.folder)
                self._uploads[key] = _Upload(order, self._trainer, after)
            if upload := self._uploads.get(key):
                upload.take(wish)
                if wish.is_ending:
                    self._last_ended[upload.folder] = upload.follower.ended

    def reports(self) -> Iterator[tuple[int, Report]]:
        for key, upload in list(self._uploads.items()):
            if report := upload.report():
                yield key, report
                if report.has_ended:
                    del self._uploads[key]

    def end_as_failed(self) -> None:
        for upload in self._uploads.values():
            for tail in upload.tails.values():
                if not tail.setup.end:
                    tail.setup.take(Note("end", {"exit_code": 1, "time": time.time()}))
            upload.follower.end()
        for upload in self._uploads.values():
            upload.follower.ended.wait()
