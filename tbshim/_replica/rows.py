"""Groups points into one row per step.

W&B drops a row logged behind its own `_step`, and training code does go back. So each row
carries its true step, and is numbered `max(its step, next free number)`.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_MAX_OPEN_ROWS = 16


@dataclass(slots=True, eq=False)
class Row:
    step: int
    walltime: float
    values: dict[str, Any] = field(default_factory=dict)
    points: int = 0
    spans: list[list[Any]] = field(default_factory=list)  # [event file, start, end]
    number: int = 0  # W&B's `_step`
    size: int = 0  # roughly, in bytes
    counted: frozenset[str] = frozenset()  # names whose identical repeat is another point


def number_rows(rows: list[Row], next_free: int) -> int:
    """Give each row its `_step`, and return the next free one."""
    for row in rows:
        row.number = max(row.step, next_free)
        next_free = row.number + 1
    return next_free


class Rows:
    """The open rows. A finished one moves to `ready`."""

    def __init__(self) -> None:
        self.ready: list[Row] = []
        self._open: dict[int, Row] = {}
        self._waiting: Row | None = None  # values for a step that has not been seen yet
        self._step = 0
        self._highest_sent = -1
        self._changed = False
        self._quiet_since = time.monotonic()

    def add(self, values: Mapping[str, Any], step: int, walltime: float) -> Row:
        """Put values together in the row of their step, and return that row."""
        for row in tuple(self._open.values()):
            if not row.values.keys().isdisjoint(values) and (
                row.step != step or _clash(row.values, values)
            ):
                self._send_through(row.step)
        if step not in self._open:
            if len(self._open) >= _MAX_OPEN_ROWS:
                self._send_through(min(self._open))
            self._open[step] = Row(step, walltime)
        row = self._open[step]
        row.values.update(values)
        waiting = self._waiting
        if waiting and _fits(row, waiting.values, waiting.counted):
            row.values.update(waiting.values)
            row.points += waiting.points
            row.counted |= waiting.counted
            row.spans += waiting.spans
            self._waiting = None
        self._step, self._changed = step, True
        return row

    def ride(self, values: Mapping[str, Any], walltime: float, counted: bool = False) -> Row:
        """Put values that have no step in the current row; if they clash, in the next one.

        `counted` values have no x of their own, so logging them again makes new points.
        """
        names = frozenset(values if counted else ())
        row = self._waiting or self._open.get(self._step)
        if row is None or not _fits(row, values, names):
            if self._waiting:
                self.send_all()
            row = self._waiting = Row(self._step, walltime)
        row.values.update(values)
        row.counted |= names
        self._changed = True
        return row

    def send_all(self) -> None:
        if self._open:
            self._send_through(max(self._open))
        if self._waiting:
            self.ready.append(self._waiting)
            self._waiting = None

    def send_if_idle(self, seconds: float) -> None:
        if self._changed:
            self._changed, self._quiet_since = False, time.monotonic()
        elif time.monotonic() - self._quiet_since >= seconds:
            self.send_all()

    def take_ready(self) -> list[Row]:
        ready, self.ready = self.ready, []
        return ready

    def _send_through(self, last_step: int) -> None:
        steps = [step for step in self._open if step <= last_step]
        # A late row goes last, so that it does not take the `_step` of a punctual one.
        steps.sort(key=lambda step: (step <= self._highest_sent, step))
        self.ready += [self._open.pop(step) for step in steps]
        self._highest_sent = max([self._highest_sent, *steps])


def _fits(row: Row, values: Mapping[str, Any], counted: frozenset[str]) -> bool:
    return row.counted.isdisjoint(counted) and not _clash(row.values, values)


def _clash(held: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return any(name in held and not _same(held[name], value) for name, value in new.items())


def _same(old: Any, new: Any) -> bool:
    comparable = isinstance(old, int | float | str) and isinstance(new, int | float | str)
    return comparable and bool(old == new or (old != old and new != new))  # NaN repeats NaN
