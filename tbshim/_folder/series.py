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
# At the start, the scaler may take a dozen steps to find its scale.
DIVERGED_POINTS_FROM_START = 20
_LOSS_SCALE = re.compile(r"loss[\W_]*scal(e(?!d)|ing)")


class SeriesStart(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The first two steps of a series. A run may have thousands, hence `gc=False`."""

    first: int
    second: int | None = None  # the next step that differs from the first
    steps_in_format_4: int = 0


class NonFiniteStreak(NamedTuple):
    """The latest points of a series, none of which is finite."""

    first_step: int
    points: int  # counted up to DIVERGED_POINTS_FROM_START
    last_finite_step: int | None = None
    fifth_step: int = 0  # or the latest step, if there are fewer points


@functools.lru_cache(maxsize=2**14)
def is_loss(tag: str) -> bool:
    return "loss" in tag.lower() and not _LOSS_SCALE.search(tag.lower())


def may_be_main(tag: str) -> bool:
    """Return False for `epoch`, which Lightning logs in both training and validation."""
    return tag.rpartition("/")[2].lower() != "epoch"


class SeriesTracker:
    """Follows a stream's scalars on the step axis. How they are batched changes nothing.

    The main series is the first loss to reach two steps; until then, the first series of any name.
    """

    def __init__(self) -> None:
        self.starts: dict[str, SeriesStart] = {}
        self.main: str | None = None
        self.main_step: int | None = None  # the latest; of any series while there is no main series
        self.main_went_back_to: int | None = None  # the lowest step after a higher step
        self._has_loss = False
        self._ignored: set[str] = set()  # past their second step, and of no further interest
        self._last_finite: dict[str, int] = {}
        self._streaks: dict[str, NonFiniteStreak] = {}
        self._reported: set[str] = set()
        self._new_starts: dict[str, SeriesStart] = {}
        self._changed_streaks: dict[str, NonFiniteStreak | None] = {}

    def add(self, tags: Sequence[str], values: Sequence[float], steps: Sequence[int]) -> bool:
        """Add the next points. Return whether alerts watch any of their series."""
        of_interest = set(tags) - self._ignored
        for index in compress(range(len(tags)), map(of_interest.__contains__, tags)):
            self._add_point(tags[index], values[index], steps[index])
        return any(map(self.is_watched, of_interest))

    def is_watched(self, tag: str) -> bool:
        """Return whether alerts watch a series: any loss, or else the main series."""
        return is_loss(tag) or (not self._has_loss and self.main in (None, tag))

    def pop_new_starts(self) -> dict[str, SeriesStart]:
        """Return the series that have got their first or second step since the last call."""
        starts, self._new_starts = self._new_starts, {}
        return starts

    def pop_not_finite(self) -> dict[str, NonFiniteStreak | None]:
        """Return the streaks to report since the last call. None means that a series recovered."""
        changes, self._changed_streaks = self._changed_streaks, {}
        return changes

    def _add_point(self, tag: str, value: float, step: int) -> None:
        start = self.starts.get(tag)
        if start is None or (start.second is None and step != start.first):
            self._set_start(tag, SeriesStart(start.first, step) if start else SeriesStart(step))
        if tag == self.main and self.main_step is not None and step < self.main_step:
            lowest = self.main_went_back_to
            self.main_went_back_to = step if lowest is None else min(step, lowest)
        if self.main in (None, tag):
            self.main_step = step
        if not math.isfinite(value):
            self._extend_streak(tag, step)
            return
        self._last_finite[tag] = step
        if self._streaks.pop(tag, None) and tag in self._reported:
            self._reported.remove(tag)
            self._changed_streaks[tag] = None

    def _set_start(self, tag: str, start: SeriesStart) -> None:
        """Store a series' first steps. With its second step, it may become the main series."""
        self.starts[tag] = self._new_starts[tag] = start
        self._has_loss |= is_loss(tag)
        if start.second is None:
            return
        if may_be_main(tag) and (self.main is None or (is_loss(tag) and not is_loss(self.main))):
            self.main = tag
            self.main_step = start.first
            self.main_went_back_to = None
        elif not is_loss(tag):
            self._ignored.add(tag)

    def _extend_streak(self, tag: str, step: int) -> None:
        """Count a point that is not finite, and report the streaks when one reaches a limit."""
        streak = self._streaks.get(tag) or NonFiniteStreak(step, 0, self._last_finite.get(tag))
        if streak.points == DIVERGED_POINTS_FROM_START:
            return
        points = streak.points + 1
        fifth_step = step if points <= DIVERGED_POINTS else streak.fifth_step
        self._streaks[tag] = streak._replace(points=points, fifth_step=fifth_step)
        # A series' very first point is reported too, or a restart would assume that it was finite.
        is_first_point = points == 1 and streak.last_finite_step is None
        is_due = is_first_point or points in (DIVERGED_POINTS, DIVERGED_POINTS_FROM_START)
        if is_due and self.is_watched(tag):
            watched = {name: s for name, s in self._streaks.items() if self.is_watched(name)}
            self._changed_streaks.update(watched)
            self._reported.update(watched)
