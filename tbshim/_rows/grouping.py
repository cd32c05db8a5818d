"""Groups points into one row per step.

W&B drops a row that is logged behind its own `_step`, and training code does go back. So each row
carries its true step, and its `_step` is `max(its step, the next free number)`.
"""

import contextlib
import struct
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from tbshim._folder.record_kinds import Log
from tbshim._rows.source_ranges import RowSources
from tbshim._rows.tag_mapping import STEP_AXIS

# A row is complete when one of its tags is logged at another step. If tags never repeat, the oldest
# rows are completed once there are this many; real scripts have two or three steps open at a time.
_MAX_OPEN_ROWS = 16
# JSON numbers are exact up to 2**53. A `_step` from here on would leave too few for later rows.
_MAX_STEP = 2**52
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
    # The names that the script logged with `step=`. By default, W&B charts them against `_step`.
    names_with_step: frozenset[str] = frozenset()
    step_names: tuple[str, ...] = (STEP_AXIS,)  # the keys under which W&B gets `step`

    def count_repeats(self, axes: Set[str]) -> None:
        """Record how many points of the row's source ranges were duplicates of others."""
        points = len(self.values) - len(self.values.keys() & axes) if axes else len(self.values)
        self.sources.repeats = max(0, self.sources.points + self.sources.repeats - points)


def number_rows(rows: list[Row], next_free: int) -> int:
    """Give each row its `_step`, and return the next free one."""
    for row in rows:
        row.number = row.step if next_free < row.step < _MAX_STEP else next_free
        next_free = row.number + 1
    return next_free


class RowGrouper:
    """Collects values in open rows, and decides when each row is complete.

    A row stays open until `pop_complete`, so a burst of points can fill it in any order. The
    values of one name are sent in the order in which they were logged.
    """

    def __init__(self) -> None:
        self.step = 0  # of the latest point
        self._open: dict[int, Row] = {}  # by step
        self._complete: list[Row] = []
        self._next_row: Row | None = None  # values that wait for the next step's row
        self._latest_step_of: dict[str, int] = {}  # by name
        # The highest open step that a name has advanced from. The rows up to it are complete.
        self._complete_through: int | None = None
        self._last_joined: int | None = None  # the step of the last row that `join` added to
        self._last_stepless: Row | None = None  # the open row that the script last logged to
        self._last_with_step: Row | None = None  # the same, with `step=`
        self._uncommitted: Row | None = None  # the same, if the script may still change it
        self._first_step_of: dict[str, int] = {}  # by name, of the writer's points
        self._logged_at_two_steps: set[str] = set()  # by the writer and by `wandb.log`
        self._highest_closed = -1
        self._sizes: dict[Row, tuple[int, float]] = {}  # how many values, and since when

    def add(self, name: str, value: Any, step: int, walltime: float) -> Row:
        """Put a writer's point in the row of its step, and return the row that has the point."""
        is_first = self._first_step_of.setdefault(name, step) == step
        row = self._last_with_step  # the script may have logged the same value there
        if row and name in row.names_with_step and self._open.get(row.step) is row:
            is_copy = row.step != step and _is_same(row.values.get(name), value)
            if is_copy and (is_first or name in self._logged_at_two_steps):
                self._logged_at_two_steps.add(name)
                return row
        return self._add({name: value}, step, walltime)

    def add_with_step(self, values: Mapping[str, Any], log: Log) -> Row:
        """Put the values of a `wandb.log(step=...)` in the row of their step, and return that row.

        As in wandb, they replace those of a call at that step which did not commit. A value that
        the writer has just logged at another step, such as an epoch, is one point, at this step.
        """
        step = log.step
        copies = [name for name in values if name in self._first_step_of]
        emptied = [self._remove_writers_copy(name, values[name], step) for name in copies]
        if (row := self._open.get(step)) and row is self._uncommitted and log.replaces:
            for name in row.names_with_step.intersection(values):
                row.values.pop(name, None)
        row = self._last_with_step = self._add(values, step, log.walltime)
        self._uncommitted = row if log.is_uncommitted else None
        row.names_with_step = row.names_with_step.union(values)
        for other in filter(None, emptied):
            row.sources.ranges += other.sources.ranges
            row.sources.overwritten.update(other.sources.overwritten)
        return row

    def _remove_writers_copy(self, name: str, value: Any, step: int) -> Row | None:
        """Remove the writer's copy of a value from another step. Return that row if it is empty.

        If a series began at the same step both ways, an equal value may just be a constant one.
        """
        row = self._open.get(self._latest_step_of.get(name, step))
        if row is None or row.step == step or name in row.names_with_step:
            return None
        may_be_copy = name in self._logged_at_two_steps or self._first_step_of[name] == row.step
        if not (may_be_copy and _is_same(row.values.get(name), value)):
            return None
        self._logged_at_two_steps.add(name)
        del row.values[name]
        self._latest_step_of[name] = step
        return None if row.values else self._open.pop(row.step)

    def _add(self, values: Mapping[str, Any], step: int, walltime: float) -> Row:
        """Put values in the open row of a step, or in a new row if they conflict with it."""
        if self._last_stepless and self._last_stepless.step != step:
            self._remove_early_copies(self._last_stepless, values)
        latest_step_of = self._latest_step_of
        for name in values:
            previous = latest_step_of.get(name, step)
            latest_step_of[name] = step
            if previous != step and previous in self._open:
                self._on_step_change(previous, step)
        row = self._open.get(step)
        # The first test is a short cut for the usual case.
        if row and not row.values.keys().isdisjoint(values) and _conflicts(row.values, values):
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
        """Put values in the current row or, if they conflict with it, in the next. Return the row.

        This is for values that have another x-axis, and for `is_stepless` values, which the script
        logged without a step.
        """
        stepless_names = frozenset(values if is_stepless else ())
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
        """Mark every row as complete."""
        self._close_through(max(self._open, default=0))
        if self._next_row:
            self._complete.append(self._next_row)
            self._next_row = None

    def close_idle(self, seconds: float, now: float, waiting_streams: Set[str]) -> None:
        """Complete the rows without a new value for some seconds, except of `waiting_streams`.

        Call this regularly, since a row counts as idle only from the first call that sees it.
        """
        self._close_complete()
        rows = [self._open[step] for step in sorted(self._open, key=self._send_order)]
        sizes = {}
        for row in filter(None, (*rows, self._next_row)):
            size, since = self._sizes.get(row, (len(row.values), now))
            since = since if size == len(row.values) else now
            streams = (part.stream for part in row.sources.ranges)
            if now - since < seconds or not waiting_streams.isdisjoint(streams):
                sizes[row] = len(row.values), since
            elif row is self._next_row:
                self._complete.append(row)
                self._next_row = None
            else:
                self._close(row.step)
        self._sizes = sizes

    def pop_complete(self) -> list[Row]:
        """Remove and return the rows that are complete, in the order in which to send them."""
        self._close_complete()
        if len(self._open) > _MAX_OPEN_ROWS:
            self._close_through(sorted(self._open)[-_MAX_OPEN_ROWS - 1])
        complete = self._complete
        self._complete = []
        return complete

    def _remove_early_copies(self, earlier: Row, values: Mapping[str, Any]) -> None:
        """Remove values from an earlier row if the writer now logs them at their true step.

        A script may call `wandb.log` without a step first, and that copy joins the previous row.
        """
        if self._open.get(earlier.step) is not earlier:
            self._last_stepless = None
            return
        for name in earlier.stepless_names & values.keys() & earlier.values.keys():
            is_from_writer = self._latest_step_of.get(name) == earlier.step
            if not is_from_writer and _is_same(earlier.values[name], values[name]):
                del earlier.values[name]

    def _on_step_change(self, previous: int, step: int) -> None:
        """Update which rows are complete, after a name has moved from an open row to a new step."""
        if previous > step:  # training has gone back, and the older values must be sent first
            self._close_through(previous)
            return
        if self._complete_through is None or previous > self._complete_through:
            self._complete_through = previous
        if previous <= self._highest_closed < step:
            # Sending the late row last would swap this name's two values. So no row counts as
            # late, and all are sent in the order of their steps.
            self._highest_closed = -_MAX_STEP

    def _merge_if_possible(self, waiting: Row, row: Row) -> None:
        """Move the values that wait for the next step into a row, unless they conflict with it."""
        if self._may_join(row, waiting.values, waiting.stepless_names):
            row.values.update(waiting.values)
            row.sources.ranges += waiting.sources.ranges
            row.sources.overwritten.update(waiting.sources.overwritten)
            row.stepless_names |= waiting.stepless_names
            self._next_row = None
            self._last_joined = row.step

    def _close_complete(self) -> None:
        """Close the rows that some name has advanced from."""
        if self._complete_through is not None:
            # The script's `wandb.log(step=...)` may be about to repeat the latest row's values.
            # Before its first such call, that matters only for the first point of a series.
            latest = self._open.get(self.step)
            names = latest.values if latest else ()
            starts_series = any(self._first_step_of.get(name) == self.step for name in names)
            may_be_repeated = self._last_with_step or starts_series
            self._close_through(self._complete_through, self.step if may_be_repeated else None)

    def _close_through(self, last_step: int, except_step: int | None = None) -> None:
        """Close the open rows up to a step."""
        steps = [step for step in self._open if step <= last_step and step != except_step]
        for step in sorted(steps, key=self._send_order):
            self._close(step)
        if self._complete_through is not None and self._complete_through <= last_step:
            self._complete_through = None

    def _close(self, step: int) -> None:
        self._complete.append(self._open.pop(step))
        if self._highest_closed < step < _MAX_STEP:
            self._highest_closed = step

    def _send_order(self, step: int) -> tuple[bool, int]:
        """Return the key by which rows are sorted for sending.

        A row is late if a row of its step or a higher one has been closed, or if its step is too
        large for a `_step`. It goes last, or it would take the `_step` that another row should get.
        """
        is_late = not self._highest_closed < step < _MAX_STEP
        return is_late, step

    def _may_join(self, row: Row, values: Mapping[str, Any], stepless: frozenset[str]) -> bool:
        """Return whether values can be added to a row without losing or reordering a point."""
        if row is not self._next_row and self._is_sent_before_last_joined(row):
            return False
        # A call that brings no new name is another point. Any other call may repeat some names,
        # such as the counter that Lightning adds to every call.
        is_repeated_call = bool(stepless) and stepless <= row.stepless_names
        return not is_repeated_call and not _conflicts(row.values, values)

    def _is_sent_before_last_joined(self, row: Row) -> bool:
        """Return whether values that joined this row would overtake values that joined earlier."""
        last = self._last_joined
        if last is None or last not in self._open:
            return False
        return row.step < last or self._send_order(row.step) < self._send_order(last)


def _conflicts(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Return whether a name has another value in `new` than in `old`."""
    return any(name in old and not _is_same(old[name], value) for name, value in new.items())


def _is_same(old: Any, new: Any) -> bool:
    """Return whether two values are the same number or text, allowing for NaN and float32."""
    if not (isinstance(old, int | float | str) and isinstance(new, int | float | str)):
        return False
    are_both_nan = old != old and new != new
    return old == new or are_both_nan or _is_rounded(old, new) or _is_rounded(new, old)


def _is_rounded(rounded: Any, exact: Any) -> bool:
    """Return whether one value is the other as float32, as in a summary that the script built."""
    if type(rounded) is float and type(exact) is float:
        with contextlib.suppress(OverflowError):
            return (rounded,) == _FLOAT32.unpack(_FLOAT32.pack(exact))
    return False
