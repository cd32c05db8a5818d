"""Counts the steps of each of a stream's series, for its journal. They tell trainer from others."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field

import msgspec

# All counts are written again once the points have grown by this factor: 93 times for a billion.
_GROWTH = 1.25


class SeriesSteps(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The steps of one tag. There may be thousands, so the garbage collector passes them over."""

    first: int
    second: int | None  # the next that differs from it
    steps: int  # how many distinct ones
    last: int  # the highest


@dataclass(slots=True)
class _Tally:
    """The steps of one tag so far.

    It is changed in place, and its list is used again. With thousands of tags, a new object for
    each in every batch would keep setting off full garbage collections, which stall the trainer.
    """

    first: int
    last: int
    second: int | None = None
    steps: int = 0
    latest: int | None = None  # before the batch
    in_batch: list[int] = field(default_factory=list)

    def count_batch(self) -> None:
        if self.second is None:
            self.second = next((step for step in self.in_batch if step != self.first), None)
        self.steps += len({*self.in_batch} - {self.latest})
        self.last = max(self.last, self.in_batch[-1])

    def end_batch(self) -> None:
        self.latest = self.in_batch[-1]
        self.in_batch.clear()

    def so_far(self) -> SeriesSteps:
        return SeriesSteps(self.first, self.second, self.steps, self.last)


class SeriesCounter:
    """Is told of the scalars on the step axis, in their order."""

    def __init__(self) -> None:
        self.leading_step = 0  # the latest of the series that has the most steps
        self.went_back_to: int | None = None  # where that series has first gone back
        self._tallies: dict[str, _Tally] = {}
        self._leader = _Tally(first=0, last=0)  # any tag overtakes it
        self._news: set[str] = set()
        self._points = 0
        self._points_when_written = 0

    @property
    def tags(self) -> Set[str]:
        return self._tallies.keys()

    def all_series(self) -> dict[str, SeriesSteps]:
        return {tag: tally.so_far() for tag, tally in self._tallies.items()}

    def add(self, tags: Sequence[str], steps: Sequence[int]) -> None:
        """Count a batch of points."""
        self._points += len(tags)
        tallies = self._tallies
        for tag, step in zip(tags, steps, strict=True):
            if tag not in tallies:
                tallies[tag] = _Tally(first=step, last=step)
                self._news.add(tag)
            tallies[tag].in_batch.append(step)
        in_batch = {tag: tallies[tag] for tag in dict.fromkeys(tags)}
        for tag, tally in in_batch.items():
            second = tally.second
            tally.count_batch()
            if tally.second != second:
                self._news.add(tag)
            if tally.steps > self._leader.steps:
                self._leader = tally
        self._follow_leader()
        for tally in in_batch.values():
            tally.end_batch()

    def take_news(self, is_end: bool = False) -> dict[str, SeriesSteps]:
        """Return the series whose entries in the journal are due to be replaced."""
        news, self._news = self._news, set()
        if self._points > self._points_when_written * (1 if is_end else _GROWTH):
            self._points_when_written = self._points
            return self.all_series()
        return {tag: self._tallies[tag].so_far() for tag in news}

    def _follow_leader(self) -> None:
        before = self._leader.latest
        for step in self._leader.in_batch:
            if before is not None and step < before and self.went_back_to is None:
                self.went_back_to = step
            self.leading_step = before = step
