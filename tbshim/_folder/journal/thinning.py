"""Decides which of a writer's points W&B gets with `every=N`. It goes by the points alone."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._base.records import Batch, Media

# So much is read again after a restart, which takes a fraction of a second.
_WORK_BETWEEN_SNAPSHOTS = 100_000
_WORK_FOR_A_BATCH = 50  # in points


class Latest(NamedTuple):
    """The latest point of a series."""

    end: int  # the position after it
    value: Any  # None in a snapshot, if it is media
    step: int
    walltime: float
    window: int
    is_kept: bool


@dataclass
class ThinningState:
    """All that the rule remembers of a stream, up to the position `end`."""

    every: int
    in_pass: int  # see `SentRanges`
    end: int = 0
    highest_step: int | None = None
    latest: dict[str, Latest] = field(default_factory=dict)  # by tag


class Thinner:
    """Is shown each point of one stream, in order, from the position that `state` has reached.

    A series keeps its first point in each window, the first at which it stops being finite, and
    its last. `on_snapshot` gets states from which another `Thinner` would decide the same.
    """

    def __init__(self, state: ThinningState, on_snapshot: Callable[[ThinningState], None]) -> None:
        self.every = state.every
        self._state = state
        self._on_snapshot = on_snapshot
        self._snapshot: ThinningState | None = None  # it may lack media that is still needed
        self._work = 0

    def keeps(
        self, tag: str, value: Any, step: int, walltime: float, end: int, is_iteration: bool
    ) -> bool:
        state = self._state
        if is_iteration and (state.highest_step is None or step > state.highest_step):
            state.highest_step = step
        window = (state.highest_step or 0) // state.every
        before = state.latest.get(tag)
        is_kept = before is None or before.window != window
        if before and _is_not_finite(value):
            is_kept |= not _is_not_finite(before.value)
        state.latest[tag] = Latest(end, value, step, walltime, window, is_kept)
        return is_kept

    def end_batch(self, batch: Batch) -> None:
        self._state.end = max(self._state.end, batch.end)
        self._work += len(batch.tags) + _WORK_FOR_A_BATCH
        if self._work >= _WORK_BETWEEN_SNAPSHOTS:
            self._take_snapshot()

    def take_last_points(self) -> list[tuple[str, Latest]]:
        """The writer has ended. Return, in order, the last points that had been left out."""
        if self._work:
            self._take_snapshot()
        latest = self._state.latest
        left_out = [(tag, point) for tag, point in latest.items() if not point.is_kept]
        latest.update((tag, point._replace(is_kept=True)) for tag, point in left_out)
        return sorted(left_out, key=lambda item: item[1].end)

    def _take_snapshot(self) -> None:
        self._work = 0
        self._pass_on_snapshot()
        latest = {
            tag: point._replace(value=None) if type(point.value) is Media else point
            for tag, point in self._state.latest.items()
        }
        self._snapshot = dataclasses.replace(self._state, latest=latest)
        self._pass_on_snapshot()

    def _pass_on_snapshot(self) -> None:
        """Media that a later point has followed is no series' last, and so is not needed."""
        snapshot, now = self._snapshot, self._state.latest
        if snapshot and all(
            point.is_kept or point.value is not None or now.get(tag, point).end > point.end
            for tag, point in snapshot.latest.items()
        ):
            self._snapshot = None
            self._on_snapshot(snapshot)


def _is_not_finite(value: Any) -> bool:
    return type(value) is float and not math.isfinite(value)
