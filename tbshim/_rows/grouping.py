"""Groups points into one row per step.

W&B drops a row that is logged behind its own `_step`, and training code does go back. So each row
carries its true step, and its `_step` is `max(its step, the next free number)`.
"""

import contextlib
import struct
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._folder.record_kinds import Log
from tbshim._rows.source_ranges import RowSources
from tbshim._rows.tag_mapping import STEP_AXIS

# A row is complete when one of its tags moves on. If tags never repeat, the oldest rows leave once
# there are this many; real scripts have two or three steps open at a time.
_MAX_OPEN_ROWS = 16
# JSON numbers are exact up to 2**53. A `_step` from here on would leave too few for later rows.
_FAR_STEP = 2**52
_FLOAT32 = struct.Struct("f")


@dataclass(slots=True, eq=False)
class Row:
    """The values of one step, and the positions of the streams that they came from."""

    step: int
    walltime: float
    values: dict[str, Any] = field(default_factory=dict)
    sources: RowSources = field(default_factory=RowSources)
    number: int = 0  # W&B's `_step`, given when the row is sent
    # The names that the script logged without a step. Logging one again makes another point.
    stepless_names: frozenset[str] = frozenset()
    # Those that it logged with `step=`, which W&B charts at `_step` unless it is told otherwise.
    names_with_step: frozenset[str] = frozenset()
    step_names: tuple[str, ...] = (STEP_AXIS,)  # the keys under which W&B gets `step`

    def count_repeats(self, axes: Set[str]) -> None:
        """Note in the stamp how many of its points the row has as one. An x value is no point."""
        points = len(self.values) - len(self.values.keys() & axes) if axes else len(self.values)
        self.sources.repeats = max(0, self.sources.points + self.sources.repeats - points)


class _Size(NamedTuple):
    """How many values a row has had, and since when."""

    values: int
    since: float


def number_rows(rows: list[Row], next_free: int) -> int:
    """Give each row its `_step`, and return the next free one."""
    for row in rows:
        row.number = row.step if next_free < row.step < _FAR_STEP else next_free
        next_free = row.number + 1
    return next_free


class RowGrouper:
    """Collects values in open rows, and decides when each row is complete.

    A row stays open until `take_complete`, so a burst of points can fill it in any order. The
    values of one name leave in the order in which they came.
    """

    def __init__(self) -> None:
        self.step = 0  # of the latest point
        self._open: dict[int, Row] = {}  # by step
        self._complete: list[Row] = []
        self._next_row: Row | None = None  # values without a step that wait for the next one
        self._latest_step_of: dict[str, int] = {}  # by name
        # The highest open step that some name has moved on from. The rows up to it are complete.
        self._complete_through: int | None = None
        self._last_joined: int | None = None  # the step that values without one last went to
        self._last_stepless: Row | None = None  # the open row that the script last logged to
        self._last_with_step: Row | None = None  # the same, with `step=`
        self._uncommitted: Row | None = None  # the same, if the script may still change it
        self._first_step_of: dict[str, int] = {}  # by name, of the writer's points
        self._on_two_scales: set[str] = set()  # the names that are logged both ways, at two steps
        self._highest_closed = -1
        self._sizes: dict[Row, _Size] = {}  # at the last `close_idle`

    def add(self, name: str, value: Any, step: int, walltime: float) -> Row:
        """Put a point of the writer's in the row of its step, and return the row that has it."""
        is_first = self._first_step_of.setdefault(name, step) == step
        theirs = self._last_with_step
        if theirs and name in theirs.names_with_step and self._open.get(theirs.step) is theirs:
            is_copy = theirs.step != step and _is_same(theirs.values.get(name), value)
            if is_copy and (is_first or name in self._on_two_scales):
                self._on_two_scales.add(name)
                return theirs
        return self._add({name: value}, step, walltime)

    def add_with_step(self, values: Mapping[str, Any], log: Log) -> Row:
        """Put the values of a `wandb.log(step=...)` in the row of their step, and return that row.

        As in wandb, they replace those of a call at that step which did not commit. A value that
        the writer has just logged at another step, such as an epoch, is one point, at this step.
        """
        step = log.step
        copies = [name for name in values if name in self._first_step_of]
        emptied = [
            row for name in copies if (row := self._take_back_copy(name, values[name], step))
        ]
        if (row := self._open.get(step)) and row is self._uncommitted and log.replaces:
            for name in row.names_with_step.intersection(values):
                row.values.pop(name, None)
        row = self._last_with_step = self._add(values, step, log.walltime)
        self._uncommitted = row if log.is_uncommitted else None
        row.names_with_step = row.names_with_step.union(values)
        for other in emptied:
            row.sources.ranges += other.sources.ranges
            row.sources.overwritten.update(other.sources.overwritten)
        return row

    def _take_back_copy(self, name: str, value: Any, step: int) -> Row | None:
        """Remove the writer's copy of a value from another step. Return its row, if that is empty.

        A series that begins on one scale with the script's may merely have stayed constant.
        """
        row = self._open.get(self._latest_step_of.get(name, step))
        if row is None or row.step == step or name in row.names_with_step:
            return None
        may_be_copy = name in self._on_two_scales or self._first_step_of[name] == row.step
        if not (may_be_copy and _is_same(row.values.get(name), value)):
            return None
        self._on_two_scales.add(name)
        del row.values[name]
        self._latest_step_of[name] = step
        return None if row.values else self._open.pop(row.step)

    def _add(self, values: Mapping[str, Any], step: int, walltime: float) -> Row:
        if self._last_stepless and self._last_stepless.step != step:
            self._take_back_early_copies(self._last_stepless, values)
        latest_step_of = self._latest_step_of
        for name in values:
            previous = latest_step_of.get(name, step)
            latest_step_of[name] = step
            if previous != step and previous in self._open:
                self._leave(previous, step)
        row = self._open.get(step)
        # The first test is a short cut for the usual case.
        if row and not row.values.keys().isdisjoint(values) and _clash(row.values, values):
            self._close_through(step)
            row = None
        if row is None:
            row = Row(step, walltime)
            self._open[step] = row
        self.step = step
        row.values.update(values)
        if self._next_row:
            self._merge_if_possible(self._next_row, row)
        return row

    def join(self, values: Mapping[str, Any], walltime: float, is_stepless: bool = False) -> Row:
        """Put values in the current row or, if they clash with it, in the next; return that row.

        This is for values that bring an x-axis of their own, and for `is_stepless` ones, which the
        script logged without any.
        """
        stepless_names: frozenset[str] = frozenset()
        if is_stepless:
            stepless_names = frozenset(values)
        row = self._next_row or self._open.get(self.step)
        if row is None or not self._may_join(row, values, stepless_names):
            if self._next_row:
                self.close_all()
            row = Row(self.step, walltime)
            self._next_row = row
        elif row is not self._next_row:
            self._last_joined = row.step
            if is_stepless:
                self._last_stepless = row
        row.values.update(values)
        row.stepless_names |= stepless_names
        return row

    def has_any(self) -> bool:
        return bool(self._open or self._complete or self._next_row)

    def close_all(self) -> None:
        """Take every row for complete."""
        self._close_through(max(self._open, default=0))
        if self._next_row:
            self._complete.append(self._next_row)
            self._next_row = None

    def close_idle(self, seconds: float, now: float, is_held: Callable[[Row], bool]) -> None:
        """Take for complete each row that has had no new value for so long, unless it is held.

        Call it regularly, since a row counts as idle only from the first call that sees it.
        """
        self._close_complete()
        rows = [self._open[step] for step in sorted(self._open, key=self._send_order)]
        sizes = {}
        for row in filter(None, (*rows, self._next_row)):
            size = self._sizes.get(row)
            if size is None or size.values != len(row.values):
                size = _Size(len(row.values), since=now)
            if now - size.since < seconds or is_held(row):
                sizes[row] = size
            elif row is self._next_row:
                self._complete.append(row)
                self._next_row = None
            else:
                self._close(row.step)
        self._sizes = sizes

    def take_complete(self) -> list[Row]:
        """Remove and return the rows that are complete, in the order in which to send them."""
        self._close_complete()
        if len(self._open) > _MAX_OPEN_ROWS:
            self._close_through(sorted(self._open)[-_MAX_OPEN_ROWS - 1])
        complete = self._complete
        self._complete = []
        return complete

    def _take_back_early_copies(self, earlier: Row, values: Mapping[str, Any]) -> None:
        """The script may log a value without a step, and only then give it to the writer with one.

        Its copy has joined the row of the step before, and is removed from there.
        """
        if self._open.get(earlier.step) is not earlier:
            self._last_stepless = None
            return
        for name in earlier.stepless_names & values.keys() & earlier.values.keys():
            is_writers_too = self._latest_step_of.get(name) == earlier.step
            if not is_writers_too and _is_same(earlier.values[name], values[name]):
                del earlier.values[name]

    def _leave(self, previous: int, step: int) -> None:
        """A name has moved from an open row to another step."""
        if previous > step:  # training has gone back, and the later values must leave first
            self._close_through(previous)
            return
        if self._complete_through is None or previous > self._complete_through:
            self._complete_through = previous
        if previous <= self._highest_closed < step:
            # Sending the late row last would swap this name's two values. So no row is to count
            # as late, and they leave in the order of their steps.
            self._highest_closed = -_FAR_STEP

    def _merge_if_possible(self, waiting: Row, row: Row) -> None:
        if self._may_join(row, waiting.values, waiting.stepless_names):
            row.values.update(waiting.values)
            row.sources.ranges += waiting.sources.ranges
            row.sources.overwritten.update(waiting.sources.overwritten)
            row.stepless_names |= waiting.stepless_names
            self._next_row = None
            self._last_joined = row.step

    def _close_complete(self) -> None:
        """Beside a script's steps, the latest row stays: its values may be about to come again."""
        if self._complete_through is not None:
            self._close_through(self._complete_through, self.step if self._last_with_step else None)

    def _close_through(self, last_step: int, but: int | None = None) -> None:
        steps = sorted((s for s in self._open if but != s <= last_step), key=self._send_order)
        for step in steps:
            self._close(step)
        if self._complete_through is not None and self._complete_through <= last_step:
            self._complete_through = None

    def _close(self, step: int) -> None:
        self._complete.append(self._open.pop(step))
        if self._highest_closed < step < _FAR_STEP:
            self._highest_closed = step

    def _send_order(self, step: int) -> tuple[bool, int]:
        """Return the key by which rows are sorted for sending.

        A row is late if a row of its step or a higher one has been closed, or if its step is too
        large for a `_step`. It goes last, or it would take the `_step` that another row should get.
        """
        is_late = not self._highest_closed < step < _FAR_STEP
        return is_late, step

    def _may_join(self, row: Row, values: Mapping[str, Any], stepless: frozenset[str]) -> bool:
        if row is not self._next_row and self._is_sent_before_last_joined(row):
            return False
        # A call that brings no new name is another point. One that does may repeat some others,
        # such as the counter that Lightning adds to every call.
        is_repeated_call = bool(stepless) and stepless <= row.stepless_names
        return not is_repeated_call and not _clash(row.values, values)

    def _is_sent_before_last_joined(self, row: Row) -> bool:
        """If it is, values that joined it would overtake those that joined a row earlier."""
        last = self._last_joined
        if last is None or last not in self._open:
            return False
        return row.step < last or self._send_order(row.step) < self._send_order(last)


def _clash(held: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether a name has another value in `new` than in `held`."""
    return any(name in held and not _is_same(held[name], value) for name, value in new.items())


def _is_same(old: Any, new: Any) -> bool:
    if not (isinstance(old, int | float | str) and isinstance(new, int | float | str)):
        return False
    are_both_nan = old != old and new != new
    return old == new or are_both_nan or _is_rounded(old, new) or _is_rounded(new, old)


def _is_rounded(rounded: Any, exact: Any) -> bool:
    """A value that is logged both ways is float32 if the writer was given a finished summary."""
    if type(rounded) is float and type(exact) is float:
        with contextlib.suppress(OverflowError):
            return (rounded,) == _FLOAT32.unpack(_FLOAT32.pack(exact))
    return False
