"""Groups points into one row per step.

W&B drops a row logged behind its own `_step`, and training code does go back. So each row
carries its true step, and is numbered `max(its step, next free number)`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_MAX_OPEN_ROWS = 16
_FAR_STEP = 2**52  # a row numbered from here on would leave too few numbers for the rest


@dataclass(slots=True, eq=False)
class Row:
    step: int
    walltime: float
    values: dict[str, Any] = field(default_factory=dict)
    spans: list[list[Any]] = field(default_factory=list)  # [stream, start, end, points]
    marks: dict[str, Any] = field(default_factory=dict)  # what else the ledger keeps with it
    number: int = 0  # W&B's `_step`
    counted: frozenset[str] = frozenset()  # names whose identical repeat is another point


def number_rows(rows: list[Row], next_free: int) -> int:
    """Give each row its `_step`, and return the next free one."""
    for row in rows:
        row.number = row.step if next_free < row.step < _FAR_STEP else next_free
        next_free = row.number + 1
    return next_free


class Rows:
    """A row stays open until `take`, so that a burst fills it in whatever order it comes.

    The values of one name leave in the order in which they came.
    """

    def __init__(self) -> None:
        self.step = 0  # of the latest point
        self._open: dict[int, Row] = {}
        self._closed: list[Row] = []
        self._waiting: Row | None = None  # values for a step that has not been seen yet
        self._step_of: dict[str, int] = {}
        self._due: int | None = None  # the highest open step that some name has left behind
        self._last_joined: int | None = None
        self._highest_closed = -1

    def add(self, values: Mapping[str, Any], step: int, walltime: float) -> Row:
        """Put values together in the row of their step, and return that row."""
        for name in values:
            before, self._step_of[name] = self._step_of.get(name, step), step
            if before != step and before in self._open:
                if before > step:
                    self._close_through(before)
                    continue
                self._due = before if self._due is None else max(before, self._due)
                if before <= self._highest_closed < step:  # the late row must not go last
                    self._highest_closed = -_FAR_STEP
        row = self._open.get(step)
        if row is not None and _clash(row.values, values):
            self._close_through(step)
        if step not in self._open:
            self._open[step] = Row(step, walltime)
        row, self.step = self._open[step], step
        row.values.update(values)
        if (waiting := self._waiting) and self._may_join(row, waiting.values, waiting.counted):
            row.values.update(waiting.values)
            row.spans += waiting.spans
            row.marks |= waiting.marks
            row.counted |= waiting.counted
            self._waiting, self._last_joined = None, step
        return row

    def join(self, values: Mapping[str, Any], walltime: float, counted: bool = False) -> Row:
        """Put values that have no step in the current row; if they clash, in the next one.

        `counted` values have no x of their own, so logging them again makes new points.
        """
        names = frozenset(values if counted else ())
        row = self._waiting or self._open.get(self.step)
        if row is None or not self._may_join(row, values, names):
            if self._waiting:
                self.close_all()
            row = self._waiting = Row(self.step, walltime)
        elif row is not self._waiting:
            self._last_joined = row.step
        row.values.update(values)
        row.counted |= names
        return row

    def close_all(self) -> None:
        self._close_through(max(self._open, default=0))
        if self._waiting:
            self._closed.append(self._waiting)
            self._waiting = None

    def take(self) -> list[Row]:
        """End a burst: the rows that are complete, in the order in which to send them."""
        if self._due is not None:
            self._close_through(self._due)
        if len(self._open) > _MAX_OPEN_ROWS:
            self._close_through(sorted(self._open)[-_MAX_OPEN_ROWS - 1])
        closed, self._closed = self._closed, []
        return closed

    def _close_through(self, last_step: int) -> None:
        steps = sorted((step for step in self._open if step <= last_step), key=self._order)
        self._closed += [self._open.pop(step) for step in steps]
        self._highest_closed = max([self._highest_closed, *filter(_FAR_STEP.__gt__, steps)])
        if self._due is not None and self._due <= last_step:
            self._due = None

    def _order(self, step: int) -> tuple[bool, int]:
        # A late row goes last, so that it does not take the `_step` of a punctual one.
        return not self._highest_closed < step < _FAR_STEP, step

    def _may_join(self, row: Row, values: Mapping[str, Any], counted: frozenset[str]) -> bool:
        last = self._last_joined
        if row is not self._waiting and last is not None and last in self._open:  # noqa: SIM102
            if row.step < last or self._order(row.step) < self._order(last):
                return False
        return row.counted.isdisjoint(counted) and not _clash(row.values, values)


def _clash(held: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    for name, value in new.items():  # noqa: SIM110  a generator would double the cost of a point
        if name in held and not _same(held[name], value):
            return True
    return False


def _same(old: Any, new: Any) -> bool:
    comparable = isinstance(old, int | float | str) and isinstance(new, int | float | str)
    return comparable and bool(old == new or (old != old and new != new))  # NaN repeats NaN
