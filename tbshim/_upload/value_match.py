"""Looks for a folder's points in a run's rows by name, x and value.

This is slow and inexact, so it is only for rows that the ledger has no entry for.
"""

import bisect
import contextlib
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tbshim._base.pace import paced
from tbshim._upload.ledger import LedgerEntry
from tbshim._upload.reader import RunReader
from tbshim._upload.row_builder import PendingRows
from tbshim._upload.rows import Row, RowGrouper
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import Ranges, SentRanges
from tbshim._upload.stream import Stream
from tbshim._upload.tag_mapping import STEP_AXIS

_FLOAT32 = struct.Struct("<f")
_NUMBERS_AS_TEXT = ("NaN", "Infinity", "-Infinity")  # JSON has no such numbers
_NO_AXIS = ""


def match_points(
    streams: RunStreams,
    sent: SentRanges,
    steps: Ranges,
    read_rows: Callable[[int], Iterable[Mapping[str, Any]]],
    wanted: Callable[[Stream], bool] = lambda stream: True,
) -> list[LedgerEntry]:
    """Look for the points that `sent` does not cover in the rows at some steps.

    Returns an entry for each row that holds any, in order. What `read_rows` raises is passed on.
    """
    if not steps:
        return []
    points = _SinglePoints()
    reader = RunReader(streams, sent, PendingRows(points), wanted)
    rows = _rows_at(steps, read_rows)
    index = None
    found: dict[int, LedgerEntry] = {}  # by step
    for _ in reader.read():
        for point in paced(points.take_points()):
            index = index or _PointIndex(rows, _axes_of(streams))
            step = index.take(point)
            if step is not None:
                empty = LedgerEntry(step, [], points=0, in_pass=streams.current_pass)
                _add_row(found.setdefault(step, empty), point.row)
    entries = [found[step] for step in sorted(found)]
    if entries:
        entries[0].axes = reader.pending.new_axes
    return entries


class Unsent(NamedTuple):
    """The points that some sent ranges do not cover."""

    points: int
    oldest: float | None  # when the first of them was recorded


def find_unsent(streams: RunStreams, sent: SentRanges, only_oldest: bool = False) -> Unsent:
    """Count the points that `sent` does not cover. With `only_oldest`, stop at the first."""
    points = _SinglePoints()
    count = 0
    oldest = None
    for batch in RunReader(streams, sent, PendingRows(points)).read():
        count += sum(span.points for point in points.take_points() for span in point.row.spans)
        if count and oldest is None:
            oldest = batch.time
            if only_oldest:
                break
    return Unsent(count, oldest)


class _Point(NamedTuple):
    """A point of the folder, to be looked for in the run."""

    name: str
    axis: str
    x: Any
    value: Any
    row: Row  # it has only this point's spans


class _SinglePoints(RowGrouper):
    """Takes the place of the grouper, and gives each point a row of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._points: list[_Point] = []

    def add(self, values: Mapping[str, Any], step: int, walltime: float) -> Row:
        return self._keep(values, STEP_AXIS, step)

    def join(self, values: Mapping[str, Any], walltime: float, is_stepless: bool = False) -> Row:
        if is_stepless:
            return self._keep(values, _NO_AXIS, None)
        _, axis = values
        return self._keep(values, axis, values[axis])

    def take_points(self) -> list[_Point]:
        points = self._points
        self._points = []
        return points

    def _keep(self, values: Mapping[str, Any], axis: str, x: Any) -> Row:
        """The values of one `wandb.log` call share a row, so the first speaks for them all."""
        name = next(iter(values))
        row = Row(0, 0)
        self._points.append(_Point(name, axis, x, values[name], row))
        return row


class _PointIndex:
    """The points in a run's rows, by key. A point has a key for each axis that it may be on."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], axes: set[str]) -> None:
        keys = array("q")  # 8 bytes each, where a dict would take 100
        steps = array("q")
        for row in paced(rows):
            places = [(_NO_AXIS, None), *((axis, row[axis]) for axis in axes if axis in row)]
            for name, value in _as_logged(row).items():
                keys.extend(_key(name, axis, x, value) for axis, x in places)
            steps.extend([int(row["_step"])] * (len(keys) - len(steps)))
        order = np.argsort(np.frombuffer(keys, np.int64), kind="stable")
        self._keys = array("q", np.frombuffer(keys, np.int64)[order].tobytes())
        self._steps = array("q", np.frombuffer(steps, np.int64)[order].tobytes())
        self._taken = array("q", bytes(8 * len(keys)))  # at a key's first place: how many copies
        self._last_taken: dict[tuple[str, str], int] = {}  # by name and axis: a place

    def take(self, point: _Point) -> int | None:
        """Return the `_step` of a copy of the point that no other has been matched to, or None.

        An identical repeat is sent only once, so it matches the same copy as the point before it.
        """
        key = _key(point.name, point.axis, point.x, point.value)
        first = bisect.bisect_left(self._keys, key)
        if self._has(key, first) and self._has(key, first + self._taken[first]):
            self._last_taken[point.name, point.axis] = first + self._taken[first]
            self._taken[first] += 1
        place = self._last_taken.get((point.name, point.axis))
        if place is None or not self._has(key, place):
            return None
        return self._steps[place]

    def _has(self, key: int, place: int) -> bool:
        return place < len(self._keys) and self._keys[place] == key


def _rows_at(
    steps: Ranges, read_rows: Callable[[int], Iterable[Mapping[str, Any]]]
) -> Iterator[Mapping[str, Any]]:
    for row in read_rows(next(iter(steps)).start):
        if row["_step"] in steps:
            yield row


def _as_logged(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's values under each name that they may have been logged with."""
    values = dict(row)
    for name, value in row.items():
        containers = [name[:index] for index, letter in enumerate(name) if letter == "."]
        if type(value) is dict:
            containers.append(name)
        for container in containers:  # the server flattens a nested value to dotted names
            values.setdefault(container, {})
            values.setdefault(container.removesuffix("_table"), {})  # a chart is kept as its table
    return values


def _add_row(entry: LedgerEntry, row: Row) -> None:
    entry.overwritten.update(row.overwritten)
    for span in row.spans:
        entry.points += span.points
        spans = entry.spans
        if spans and spans[-1].stream == span.stream and spans[-1].end == span.start:
            spans[-1].end = span.end
            spans[-1].points += span.points
        else:
            spans.append(span)


def _axes_of(streams: RunStreams) -> set[str]:
    axes = {STEP_AXIS}
    for stream in streams.all():
        axes.update(streams.tag_mapping(stream, streams.current_pass).axes.values())
    return axes


def _key(name: str, axis: str, x: Any, value: Any) -> int:
    """Numbers are compared as float32, as event files hold them; media only by name and x."""
    compared: str | bytes | None = None
    if isinstance(value, int | float) or (type(value) is str and value in _NUMBERS_AS_TEXT):
        with contextlib.suppress(OverflowError):
            compared = _as_float32(float(value))
    elif isinstance(value, str):
        compared = value
    return hash((name, axis, str(x), compared))


def _as_float32(number: float) -> bytes:
    if number != number:
        return b"NaN"
    return _FLOAT32.pack(number + 0.0)  # the sum makes -0.0 into 0.0
