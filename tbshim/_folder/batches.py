"""Batches of consecutive points of a stream, and their thinning with `every=N`."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import msgspec

from tbshim._base.records import Media, Point
from tbshim._folder.record_kinds import JournalRecord

# A restart reads up to this many points again, which takes a fraction of a second.
_POINTS_BETWEEN_SNAPSHOTS = 100_000
_BATCH_COST_IN_POINTS = 50
_COLUMNS = ("tags", "values", "steps", "walltimes", "ends")


@dataclass(slots=True, eq=False)
class Batch:
    """The positions `start` up to `end` of a stream: one journal record, or points as columns."""

    stream: str
    start: int
    end: int
    time: float  # when it was recorded; the batches of several streams are merged by this time
    record: JournalRecord | None = None
    tags: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    walltimes: list[float] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the position after each point's event
    media_bytes: int = 0
    file_bytes: int = 0  # the size of its events in the event file

    def add_event(self, points: list[Point], event: Any, end: int) -> None:
        """Extend the batch up to position `end`, with the points of one event."""
        for tag, value in points:
            self.tags.append(tag)
            self.values.append(value)
            self.steps.append(event.step)
            self.walltimes.append(event.wall_time)
            self.ends.append(end)
            if type(value) is Media:
                self.media_bytes += value.size
        self.end = end

    def with_only(self, is_kept: list[bool]) -> "Batch":
        """Return a batch of the same positions, with only the points that `is_kept` selects."""
        return self._map_columns(lambda column: list(compress(column, is_kept)))

    def split_before(self, index: int) -> "tuple[Batch, Batch | None]":
        """Return the points before an index, and the rest.

        An event is never split: in that case the result is the whole batch, and None.
        """
        position = self.ends[index - 1]
        if self.ends[index] == position:
            return self, None
        first = self._map_columns(lambda column: column[:index])
        rest = self._map_columns(lambda column: column[index:])
        first.end = rest.start = position
        rest.media_bytes = rest.file_bytes = 0
        return first, rest

    def _map_columns(self, function: Callable[[list[Any]], Any]) -> "Batch":
        columns = {name: function(getattr(self, name)) for name in _COLUMNS}
        return dataclasses.replace(self, **columns)


class LatestPoint(NamedTuple):
    """The latest point of a series."""

    end: int  # the position after the point
    value: Any  # a snapshot has None in place of media
    step: int
    walltime: float
    window: tuple[int, int]  # the writer's highest step and the point's step, each // `every`
    is_kept: bool


class ThinningState(msgspec.Struct):
    """All that a `Thinner` remembers of a stream, up to the position `end`."""

    every: int
    backfill: int = msgspec.field(name="in_pass")  # see `SentRanges`
    end: int = 0
    highest_step: int | None = None
    latest: dict[str, LatestPoint] = msgspec.field(default_factory=dict)  # by tag


class Thinner:
    """Decides which points of a stream W&B gets. It must see each point after `state.end` in order.

    A series keeps its first point in each window of `every` steps, the point at which it stops
    being finite, and its last point. `on_snapshot` gets states from which another `Thinner` can
    continue. `read_again` returns a tag's value at a position, for media that a snapshot lacks.
    """

    def __init__(
        self,
        state: ThinningState,
        on_snapshot: Callable[[ThinningState], None] = lambda state: None,
        read_again: Callable[[str, int], Any] = lambda tag, position: None,
    ) -> None:
        self.every = state.every
        self._state = state
        self._on_snapshot = on_snapshot
        self._read_again = read_again
        self._points_since_snapshot = 0

    def keeps(
        self, tag: str, value: Any, step: int, walltime: float, end: int, is_iteration: bool
    ) -> bool:
        """Return whether W&B gets the next point. `is_iteration`: its step counts iterations."""
        state = self._state
        if is_iteration and (state.highest_step is None or step > state.highest_step):
            state.highest_step = step
        # The point's step matters where it has gone back, or the writer has no iterations.
        point_step = step if is_iteration or state.highest_step is None else 0
        window = (state.highest_step or 0) // state.every, point_step // state.every
        previous = state.latest.get(tag)
        is_kept = previous is None or previous.window != window
        if previous and _is_not_finite(value):
            is_kept |= not _is_not_finite(previous.value)
        state.latest[tag] = LatestPoint(end, value, step, walltime, window, is_kept)
        return is_kept

    def end_batch(self, batch: Batch) -> None:
        """Advance past a batch whose points `keeps` has seen, and take a snapshot if one is due."""
        self._state.end = max(self._state.end, batch.end)
        self._points_since_snapshot += len(batch.tags) + _BATCH_COST_IN_POINTS
        if self._points_since_snapshot >= _POINTS_BETWEEN_SNAPSHOTS:
            self._snapshot()

    def pop_last_points(self, is_sent: Callable[[int], bool]) -> list[tuple[str, LatestPoint]]:
        """Return, in order, each series' last point if it was left out. Call it after the end.

        `is_sent` tells by a point's position whether W&B has received the point since.
        """
        if self._points_since_snapshot:
            self._snapshot()
        due = []
        for tag, point in self._state.latest.items():
            if not (point.is_kept or is_sent(point.end - 1)):
                value = self._read_again(tag, point.end - 1) if point.value is None else point.value
                due.append((tag, point._replace(value=value, is_kept=True)))
        self._state.latest.update(due)
        due.sort(key=lambda item: item[1].end)
        return [(tag, point) for tag, point in due if point.value is not None]

    def _snapshot(self) -> None:
        self._points_since_snapshot = 0
        latest = {
            tag: point._replace(value=None) if type(point.value) is Media else point
            for tag, point in self._state.latest.items()
        }
        self._on_snapshot(msgspec.structs.replace(self._state, latest=latest))


def _is_not_finite(value: Any) -> bool:
    return type(value) is float and not math.isfinite(value)
