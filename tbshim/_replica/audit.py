"""Compares a folder with its run point by point, for when the ledger's word is not enough."""

import bisect
import contextlib
import functools
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tbshim._base.pace import paced
from tbshim._replica.feed import Outbox
from tbshim._replica.ledger import Held
from tbshim._replica.link import Link
from tbshim._replica.registry import Claim
from tbshim._replica.routes import STEP_AXIS
from tbshim._replica.rows import Row, Rows
from tbshim._replica.streams import AnySource, Streams

_FLOAT32 = struct.Struct("<f")
_SPELLED_OUT = ("NaN", "Infinity", "-Infinity")

ReadRows = Callable[[], Iterable[Mapping[str, Any]]]


class _Singles(Rows):
    """Gives each point a row of its own, with the key that the run's copy of it has."""

    def __init__(self) -> None:
        super().__init__()
        self.points: list[tuple[str, int, Row]] = []

    def add(self, values: Mapping[str, Any], step: int, walltime: float) -> Row:
        return self._single(values, STEP_AXIS, step)

    def join(self, values: Mapping[str, Any], walltime: float, counted: bool = False) -> Row:
        axis = "" if counted else list(values)[-1]
        return self._single(values, axis, values.get(axis))

    def _single(self, values: Mapping[str, Any], axis: str, x: Any) -> Row:
        name = next(iter(values))
        self.points.append((name, _key(name, axis, x, values[name]), row := Row(0, 0)))
        return row


class _Found:
    """The points in a run's rows. Each takes 8 bytes for each axis that it may be on."""

    def __init__(self, rows: Iterable[Mapping[str, Any]], axes: set[str]) -> None:
        keys = array("q")
        for row in paced(rows):
            places = [("", None), *((axis, row[axis]) for axis in axes if axis in row)]
            for name, value in row.items():
                # wandb stores a chart as its table.
                for own in {name, name.removesuffix("_table") if type(value) is dict else name}:
                    keys.extend(_key(own, axis, x, value) for axis, x in places)
        unique, counts = np.unique(np.frombuffer(keys, np.int64), return_counts=True)
        self._keys, self._left = array("q", unique.tobytes()), array("q", counts.tobytes())
        self._last: dict[str, int] = {}

    def take(self, name: str, key: int) -> bool:
        """An identical repeat may have been sent once for both."""
        index = bisect.bisect_left(self._keys, key)
        if index < len(self._keys) and self._keys[index] == key and self._left[index]:
            self._left[index] -= 1
            self._last[name] = key
        return self._last.get(name) == key


def reconcile(
    claim: Claim, streams: Streams, link: Link, next_step: int, doubts_all: bool, tails_too: bool
) -> Held:
    """Cut the ledger where the run stands; and where it cannot be trusted, mend it from the run.

    That is past its end, if it was cut short; past the end of a torn journal; and wherever an
    offline part may have been uploaded, or not, by `wandb sync`.
    """
    run, ledger, in_pass = claim.identity, claim.ledger, streams.current_pass
    was_out_of_sight = run.was_offline and run.offline_file is None
    trusted = 0 if doubts_all else min(run.on_server, next_step) if was_out_of_sight else next_step
    held = ledger.read(trusted, in_pass, streams.torn_ends())
    line = Row(0, 0)
    if held.next_step < next_step:
        line, _ = compare(streams, held, lambda: link.rows(held.next_step, next_step), tails_too)
    ledger.cut(held)
    if not line.spans:
        return held
    line.number, line.marks["pass"] = next_step - 1, in_pass
    ledger.append([line])
    return ledger.read(next_step, in_pass)


def compare(
    streams: Streams, held: Held, read_rows: ReadRows | None = None, tails_too: bool = False
) -> tuple[Row, int]:
    """Look in the run's rows for the points that `held` lacks.

    Returns a ledger line for those that are there, and the number of those that are not.
    The rows are read only if there is a point to look for.
    """
    found = functools.cache(lambda: _Found(read_rows() if read_rows else (), streams.axes()))
    line, missing = Row(0, 0), 0
    outbox, last_spans = Outbox(singles := _Singles()), dict[str, list[Any]]()
    sources = streams.sources() if tails_too else streams.stored()
    for name, key, row in _points(sources, streams, held, outbox, singles):
        if not found().take(name, key):
            missing += sum(span[3] for span in row.spans)
            continue
        line.marks.setdefault("overwritten", {}).update(row.marks.get("overwritten", {}))
        for span in row.spans:
            if (last := last_spans.get(span[0])) and last[2] == span[1]:
                last[2], last[3] = span[2], last[3] + span[3]
            else:
                line.spans.append(span)
                last_spans[span[0]] = span
    line.marks |= {"axes": outbox.axes} if line.spans else {}
    return line, missing


def _points(
    sources: list[AnySource], streams: Streams, held: Held, outbox: Outbox, singles: _Singles
) -> Iterator[tuple[str, int, Row]]:
    for source in sources:
        source.rewind()
        feed = streams.feed(source, held, outbox)
        for piece in source.pieces(held):
            feed.take(piece)
            yield from paced(singles.points)
            singles.points.clear()


def _key(name: str, axis: str, x: Any, value: Any) -> int:
    """Numbers are compared as event files hold them. Of media, only the place is."""
    if isinstance(value, int | float) or (type(value) is str and value in _SPELLED_OUT):
        number, value = value, None
        with contextlib.suppress(OverflowError):
            number = float(number)
            value = "NaN" if number != number else _FLOAT32.pack(number + 0.0)
    return hash((name, axis, str(x), value if isinstance(value, str | bytes) else None))
