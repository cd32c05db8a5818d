"""Finds a stream's main series, and notices when a loss stops being finite."""

import functools
import math
import re
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import msgspec

# A loss scaler in fp16 overflows once or twice in a row, and then recovers.
DIVERGED_POINTS = 5
# It may take a dozen steps to find its scale at the start.
DIVERGED_POINTS_FROM_START = 20
_LOSS_SCALE = re.compile(r"loss[\W_]*scal(e(?!d)|ing)")


class SeriesStart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The first two steps of a series.

    There may be thousands, so the collector passes them over.
    """

    first: int
    second: int | None = None  # the next that differs from it
    steps_in_format_4: int = 0


class NonFiniteStreak(NamedTuple):
    """The latest points of a series, none of which is finite."""

    first_step: int
    points: int  # counted up to DIVERGED_POINTS_FROM_START
    last_finite_step: int | None = None
    fifth_step: int = 0  # or its latest, if it has fewer points


@functools.lru_cache(maxsize=2**14)
def is_loss(tag: str) -> bool:
    return "loss" in tag.lower() and not _LOSS_SCALE.search(tag.lower())


def may_be_main(tag: str) -> bool:
    """Lightning logs `epoch` beside every value, of training and of validation."""
    return tag.rpartition("/")[2].lower() != "epoch"


class SeriesTracker:
    """Is told of a stream's scalars on the step axis, in order.

    How they are batched changes nothing. The main series is the first loss to reach two steps;
    until there is one, the first of any name.
    """

    def __init__(self) -> None:
        self.starts: dict[str, SeriesStart] = {}
        self.main: str | None = None
        self.main_step: int | None = None  # its latest; while there is none, that of any series
        self.main_went_back_to: int | None = None  # the lowest such step
        self._losses: set[str] = set()
        self._ignored: set[str] = set()  # past their second step, and of no further interest
        self._last_finite: dict[str, int] = {}
        self._not_finite: dict[str, NonFiniteStreak] = {}
        self._reported: set[str] = set()
        self._new_starts: dict[str, SeriesStart] = {}
        self._new_not_finite: dict[str, NonFiniteStreak | None] = {}

    def add(self, tags: Sequence[str], values: Sequence[float], steps: Sequence[int]) -> bool:
        """Take in some points. Return whether one of them shows that training is going on."""
        of_interest = set(tags) - self._ignored
        for index in compress(range(len(tags)), map(of_interest.__contains__, tags)):
            self._add_point(tags[index], values[index], steps[index])
        return any(map(self.is_watched, of_interest))

    def is_watched(self, tag: str) -> bool:
        """Return whether alerts go by a series: any loss, or else the main series."""
        return is_loss(tag) or (not self._losses and self.main in (None, tag))

    def take_new_starts(self) -> dict[str, SeriesStart]:
        """Return the series that have got their first or second step since the last call."""
        starts, self._new_starts = self._new_starts, {}
        return starts

    def take_not_finite(self) -> dict[str, NonFiniteStreak | None]:
        """Return the changes that an alert may follow from.

        None says that a series has recovered.
        """
        changes, self._new_not_finite = self._new_not_finite, {}
        return changes

    def _add_point(self, tag: str, value: float, step: int) -> None:
        start = self.starts.get(tag)
        if start is None or (start.second is None and step != start.first):
            self._add_step(tag, start, step)
        if tag == self.main and self.main_step is not None and step < self.main_step:
            lowest = self.main_went_back_to
            self.main_went_back_to = step if lowest is None else min(step, lowest)
        if self.main in (None, tag):
            self.main_step = step
        if not math.isfinite(value):
            self._add_not_finite(tag, step)
            return
        self._last_finite[tag] = step
        if self._not_finite.pop(tag, None) and tag in self._reported:
            self._reported.remove(tag)
            self._new_not_finite[tag] = None

    def _add_step(self, tag: str, start: SeriesStart | None, step: int) -> None:
        start = SeriesStart(start.first, step) if start else SeriesStart(step)
        self.starts[tag] = self._new_starts[tag] = start
        if is_loss(tag):
            self._losses.add(tag)
        if start.second is not None:
            if may_be_main(tag) and (
                self.main is None or (is_loss(tag) and not is_loss(self.main))
            ):
                self.main = tag
                self.main_step = start.first
                self.main_went_back_to = None
            elif not is_loss(tag):
                self._ignored.add(tag)

    def _add_not_finite(self, tag: str, step: int) -> None:
        run = self._not_finite.get(tag) or NonFiniteStreak(step, 0, self._last_finite.get(tag))
        if run.points == DIVERGED_POINTS_FROM_START:
            return
        fifth_step = step if run.points < DIVERGED_POINTS else run.fifth_step
        self._not_finite[tag] = run = run._replace(points=run.points + 1, fifth_step=fifth_step)
        # One that begins so is reported too, or a restart would take it to have been finite here.
        has_begun_so = run.points == 1 and run.last_finite_step is None
        is_due = has_begun_so or run.points in (DIVERGED_POINTS, DIVERGED_POINTS_FROM_START)
        if is_due and self.is_watched(tag):
            watched = {t: r for t, r in self._not_finite.items() if self.is_watched(t)}
            self._new_not_finite.update(watched)
            self._reported.update(watched)
