"""Looks for a folder's points in a run's rows by name, x and value.

This is slow and inexact, so it is only for rows that the ledger cannot account for.
"""

import bisect
import contextlib
import struct
from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tbshim._base.pace import paced
from tbshim._upload.ledger import LedgerEntry
from tbshim._upload.reader import RunReader
from tbshim._upload.row_builder import PendingRows
from tbshim._upload.rows import Row, RowGrouper
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges, Span
from tbshim._upload.stream import Stream
from tbshim._upload.tag_mapping import STEP_AXIS

_FLOAT32 = struct.Struct("<f")
_NUMBERS_AS_TEXT = ("NaN", "Infinity", "-Infinity")  # JSON has no such numbers
_NO_AXIS = ""

ReadRows = Callable[[], Iterable[Mapping[str, Any]]]


class Match(NamedTuple):
    """The outcome of a search."""

    found: LedgerEntry  # covers the points that are in the run; its step is left to the caller
    missing: int


def match_points(
    streams: RunStreams,
    sent: SentRanges,
    read_rows: ReadRows,
    wanted: Callable[[Stream], bool] = lambda stream: True,
) -> Match:
    """Look in a run's rows for the points that `sent` does not cover.

    `read_rows` is called only if there is a point to look for, and what it raises is passed on.
    """
    points = _SinglePoints()
    reader = RunReader(streams, sent, PendingRows(points), wanted)
    index = None
    found = LedgerEntry(step=0, spans=[], points=0, in_pass=streams.current_pass)
    last_spans: dict[str, Span] = {}  # by stream
    missing = 0
    for _ in reader.read():
        for point in paced(points.take_points()):
            index = index or _PointIndex(read_rows(), _axes_of(streams))
            if index.take(point):
                _add_row(found, point.row, last_spans)
            else:
                missing += sum(span.points for span in point.row.spans)
    if found.spans:
        found.axes = reader.pending.new_axes
    return Match(found, missing)


def count_unsent(streams: RunStreams, sent: SentRanges) -> int:
    """Return the number of points that `sent` does not cover."""
    return match_points(streams, sent, read_rows=tuple).missing


class _Point(NamedTuple):
    """A point of the folder, to be looked for in the run."""

    name: str
    key: int  # equal for the point in the folder and its copy in the run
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
        self._points.append(_Point(name, _key(name, axis, x, values[name]), row))
        return row


class _PointIndex:
    """The keys of the points in a run's rows. A point has one for each axis that it may be on."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], axes: set[str]) -> None:
        keys = array("q")  # 8 bytes each, where a set would take 70
        for row in paced(rows):
            places = [(_NO_AXIS, None), *((axis, row[axis]) for axis in axes if axis in row)]
            for name, value in row.items():
                names = {name}
                if type(value) is dict:  # wandb stores a chart as its table
                    names.add(name.removesuffix("_table"))
                keys.extend(_key(own, axis, x, value) for own in names for axis, x in places)
        unique, counts = np.unique(np.frombuffer(keys, np.int64), return_counts=True)
        self._keys = array("q", unique.tobytes())
        self._untaken = array("q", counts.tobytes())
        self._last_taken: dict[str, int] = {}  # by name

    def take(self, point: _Point) -> bool:
        """Return whether the run has a copy of the point that no other point has been matched to.

        An identical repeat is sent only once, so it matches the same copy as the point before it.
        """
        index = bisect.bisect_left(self._keys, point.key)
        if index < len(self._keys) and self._keys[index] == point.key and self._untaken[index]:
            self._untaken[index] -= 1
            self._last_taken[point.name] = point.key
        return self._last_taken.get(point.name) == point.key


def _add_row(entry: LedgerEntry, row: Row, last_spans: dict[str, Span]) -> None:
    entry.overwritten.update(row.overwritten)
    for span in row.spans:
        entry.points += span.points
        last = last_spans.get(span.stream)
        if last and last.end == span.start:
            last.end = span.end
            last.points += span.points
        else:
            entry.spans.append(span)
            last_spans[span.stream] = span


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
