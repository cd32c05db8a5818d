"""Counts the steps of each of a stream's series, for its journal. They tell trainer from others."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# All counts are written again once the points have grown by this factor: 93 times for a billion.
_GROWTH = 1.25


class SeriesSteps(NamedTuple):
    """The steps of one tag."""

    first: int
    second: int | None  # the next that differs from it
    steps: int  # how many distinct ones
    last: int  # the highest


class SeriesCounter:
    """Is told of the scalars on the step axis, in their order."""

    def __init__(self) -> None:
        self.series: dict[str, SeriesSteps] = {}
        self.leading_step = 0  # the latest of the series that has the most steps
        self.went_back_to: int | None = None  # where that series has first gone back
        self._leader = ""
        self._latest: dict[str, int] = {}
        self._with_second: set[str] = set()
        self._news: set[str] = set()
        self._points = 0
        self._points_when_written = 0

    def add(self, tags: Sequence[str], steps: Sequence[int]) -> None:
        if not tags:
            return
        self._points += len(tags)
        # Not a set of pairs: so many tuples would set off garbage collections in the trainer.
        by_tag: dict[str, list[int]] = defaultdict(list)
        for tag, step in zip(tags, steps, strict=True):
            by_tag[tag].append(step)
        counts = {tag: len({*own} - {self._latest.get(tag)}) for tag, own in by_tag.items()}
        latest = {tag: own[-1] for tag, own in by_tag.items()}
        if not self._with_second.issuperset(latest):
            self._note_first_steps(tags, steps)
        for tag, count in counts.items():
            first, second, so_far, last = self.series[tag]
            self.series[tag] = SeriesSteps(first, second, so_far + count, max(last, latest[tag]))
            if tag != self._leader and so_far + count > self._steps_of_leader():
                self._leader = tag
        self._follow_leader(by_tag[self._leader])
        self._latest.update(latest)

    def take_news(self, is_end: bool = False) -> dict[str, SeriesSteps]:
        """Return the series whose entries in the journal are due to be replaced."""
        news = {tag: self.series[tag] for tag in self._news}
        self._news = set()
        if self._points > self._points_when_written * (1 if is_end else _GROWTH):
            self._points_when_written = self._points
            return dict(self.series)
        return news

    def _steps_of_leader(self) -> int:
        return self.series[self._leader].steps if self._leader in self.series else 0

    def _note_first_steps(self, tags: Sequence[str], steps: Sequence[int]) -> None:
        for tag, step in zip(tags, steps, strict=True):
            if tag in self._with_second:
                continue
            series = self.series.get(tag)
            if series is None:
                self.series[tag] = SeriesSteps(step, None, 0, step)
                self._news.add(tag)
            elif step != series.first:
                self.series[tag] = series._replace(second=step)
                self._with_second.add(tag)
                self._news.add(tag)

    def _follow_leader(self, steps: list[int]) -> None:
        before = self._latest.get(self._leader)
        for step in steps:
            if before is not None and step < before and self.went_back_to is None:
                self.went_back_to = step
            self.leading_step = before = step
