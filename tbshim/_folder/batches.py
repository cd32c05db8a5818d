"""Batches of neighbouring points of a stream, and their thinning with `every=N`."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import msgspec

from tbshim._base.records import Media, Point
from tbshim._folder.record_kinds import JournalRecord

# Neighbouring positions of a stream, as the recorder makes them and a reader finds them.


@dataclass(slots=True, eq=False)
class Batch:
    """The positions `start` up to `end` of a stream: one journal record, or points as columns."""

    stream: str
    start: int
    end: int
    time: float  # when it was recorded; the batches of several streams are merged by it
    record: JournalRecord | None = None
    tags: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    walltimes: list[float] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the position after each point's event
    media_bytes: int = 0
    file_bytes: int = 0  # how much of an event file it stands for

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
        """Return a batch of the same positions, with some of the points."""
        return dataclasses.replace(
            self,
            tags=list(compress(self.tags, is_kept)),
            values=list(compress(self.values, is_kept)),
            steps=list(compress(self.steps, is_kept)),
            walltimes=list(compress(self.walltimes, is_kept)),
            ends=list(compress(self.ends, is_kept)),
        )

    def split_before(self, index: int) -> "tuple[Batch, Batch | None]":
        """Return the points before an index and the rest, or None if they are of one event."""
        position = self.ends[index - 1]
        if self.ends[index] == position:
            return self, None
        first = self._part(slice(index), self.start, position)
        first.media_bytes = self.media_bytes
        first.file_bytes = self.file_bytes
        return first, self._part(slice(index, None), position, self.end)

    def _part(self, points: slice, start: int, end: int) -> "Batch":
        return Batch(
            self.stream,
            start,
            end,
            self.time,
            tags=self.tags[points],
            values=self.values[points],
            steps=self.steps[points],
            walltimes=self.walltimes[points],
            ends=self.ends[points],
        )


# Decides which of a writer's points W&B gets with `every=N`. It goes by the points alone.

# So much is read again after a restart, which takes a fraction of a second.
_WORK_BETWEEN_SNAPSHOTS = 100_000
_WORK_FOR_A_BATCH = 50  # in points


class LatestPoint(NamedTuple):
    """The latest point of a series."""

    end: int  # the position after it
    value: Any  # None in a snapshot, if it is media
    step: int
    walltime: float
    window: tuple[int, int]  # by the writer's highest step, and by its own
    is_kept: bool


class ThinningState(msgspec.Struct):
    """All that the rule remembers of a stream, up to the position `end`."""

    every: int
    backfill: int = msgspec.field(name="in_pass")  # see `SentRanges`
    end: int = 0
    highest_step: int | None = None
    latest: dict[str, LatestPoint] = msgspec.field(default_factory=dict)  # by tag


class Thinner:
    """Is shown each point of one stream, in order, from the position that `state` has reached.

    A series keeps its first point in each window, the first at which it stops being finite, and
    its last. `on_snapshot` gets states from which another `Thinner` would decide the same.
    `read_again` returns the value of a tag at a position, for media that a snapshot lacks.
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
        self._work = 0

    def keeps(
        self, tag: str, value: Any, step: int, walltime: float, end: int, is_iteration: bool
    ) -> bool:
        state = self._state
        if is_iteration and (state.highest_step is None or step > state.highest_step):
            state.highest_step = step
        # Its own step counts too where it has gone back, or the writer has no step to go by.
        own_step = step if is_iteration or state.highest_step is None else 0
        window = (state.highest_step or 0) // state.every, own_step // state.every
        before = state.latest.get(tag)
        is_kept = before is None or before.window != window
        if before and _is_not_finite(value):
            is_kept |= not _is_not_finite(before.value)
        state.latest[tag] = LatestPoint(end, value, step, walltime, window, is_kept)
        return is_kept

    def end_batch(self, batch: Batch) -> None:
        self._state.end = max(self._state.end, batch.end)
        self._work += len(batch.tags) + _WORK_FOR_A_BATCH
        if self._work >= _WORK_BETWEEN_SNAPSHOTS:
            self._take_snapshot()

    def take_last_points(self, is_sent: Callable[[int], bool]) -> list[tuple[str, LatestPoint]]:
        """The writer has ended. Return, in order, the last points that had been left out.

        `is_sent` says, by its position, whether W&B has got one since.
        """
        if self._work:
            self._take_snapshot()
        due = []
        for tag, point in self._state.latest.items():
            if not (point.is_kept or is_sent(point.end - 1)):
                value = self._read_again(tag, point.end - 1) if point.value is None else point.value
                due.append((tag, point._replace(value=value, is_kept=True)))
        self._state.latest.update(due)
        return sorted((item for item in due if item[1].value is not None), key=lambda i: i[1].end)

    def _take_snapshot(self) -> None:
        self._work = 0
        latest = {
            tag: point._replace(value=None) if type(point.value) is Media else point
            for tag, point in self._state.latest.items()
        }
        self._on_snapshot(msgspec.structs.replace(self._state, latest=latest))


def _is_not_finite(value: Any) -> bool:
    return type(value) is float and not math.isfinite(value)
