"""Which positions of which streams have gone into a run's rows."""

import bisect
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

# As the current pass, it keeps the ranges of all passes apart.
EVERY_PASS = sys.maxsize


@dataclass(slots=True)
class Span:
    """The positions `start` up to `end` of a stream, and how many points for W&B they hold."""

    stream: str
    start: int
    end: int
    points: int = 0


class RecordId(NamedTuple):
    """Names one journal record."""

    stream: str
    position: int


class Ranges:
    """A set of positions, kept as ranges. Ranges that touch are merged."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # start, end, start, end...

    def __iter__(self) -> Iterator[range]:
        return map(range, self._edges[::2], self._edges[1::2])

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __contains__(self, position: int) -> bool:
        return bisect.bisect(self._edges, position) % 2 == 1

    def add(self, start: int, end: int) -> None:
        if start >= end:
            return
        left = bisect.bisect_left(self._edges, start)
        right = bisect.bisect(self._edges, end)
        # An odd index is inside a range, whose own edge then stays.
        new_edges = []
        if left % 2 == 0:
            new_edges.append(start)
        if right % 2 == 0:
            new_edges.append(end)
        self._edges[left:right] = new_edges

    def gaps(self, start: int, end: int) -> list[range]:
        """Return the positions from `start` up to `end` that are not in the set."""
        if start >= end:
            return []
        left = bisect.bisect(self._edges, start)
        right = bisect.bisect_left(self._edges, end)
        edges = [start, *self._edges[left:right], end]
        if start in self:
            del edges[0]
        return [range(a, b) for a, b in zip(edges[::2], edges[1::2], strict=False)]

    def overlaps(self, start: int, end: int) -> bool:
        return start < end and self.gaps(start, end) != [range(start, end)]


class SentRanges:
    """What the rows of a run hold, added up from its ledger.

    Ranges are kept by pass. Pass 0 sends the series that the writer's settings name. Each
    `tbshim sync --axes` starts a further pass over the folder, for the series that it adds.
    """

    def __init__(self, current_pass: int = EVERY_PASS) -> None:
        self.current_pass = current_pass
        self.next_step = 0  # one past the `_step` of the last row
        self.rows = 0
        self.last_step: int | None = None  # the training step of the last row
        self.total_points = 0
        self.refused_points = 0  # they are part of the total, but W&B would not take them
        self.points: Counter[str] = Counter()  # by stream
        self.axes: dict[str, str] = {}  # the x-axis of each series
        # By name: the summary record whose value a later point has replaced.
        self.overwritten: dict[str, RecordId] = {}
        self._ranges: dict[str, dict[int, Ranges]] = defaultdict(lambda: defaultdict(Ranges))

    def add_span(self, span: Span, in_pass: int) -> None:
        # A later pass has sent all that the current one would.
        self._ranges[span.stream][min(in_pass, self.current_pass)].add(span.start, span.end)
        self.points[span.stream] += span.points

    def unsent(self, stream: str, start: int, end: int) -> list[range]:
        """Return the positions from `start` up to `end` that the current pass has yet to send."""
        return self._ranges[stream][self.current_pass].gaps(start, end)

    def by_pass(self, stream: str) -> dict[int, Ranges]:
        return self._ranges[stream]

    def has(self, stream: str, position: int) -> bool:
        """Return whether any pass has sent a position."""
        return any(position in ranges for ranges in self._ranges[stream].values())

    def overlaps(self, stream: str, start: int, end: int) -> bool:
        """Return whether any pass has sent any of the positions from `start` up to `end`."""
        return any(ranges.overlaps(start, end) for ranges in self._ranges.get(stream, {}).values())

    def ends(self) -> dict[str, int]:
        """Return `end_of` for each stream of which anything has been sent."""
        return {stream: end for stream in list(self._ranges) if (end := self.end_of(stream))}

    def end_of(self, stream: str) -> int:
        """Return the position after the last that any pass has sent of a stream."""
        ends = [part.stop for ranges in self._ranges[stream].values() for part in ranges]
        return max(ends, default=0)

    def copy(self, current_pass: int = EVERY_PASS) -> "SentRanges":
        """Return a copy, as it looks to a pass."""
        return SentRanges.from_stored(self.to_stored(), current_pass)

    def to_stored(self) -> dict[str, Any]:
        """Return what a checkpoint holds of it."""
        ranges = [
            [stream, in_pass, part.start, part.stop]
            for stream, by_pass in self._ranges.items()
            for in_pass, of_pass in by_pass.items()
            for part in of_pass
        ]
        return {
            "next_step": self.next_step,
            "rows": self.rows,
            "last_step": self.last_step,
            "total_points": self.total_points,
            "refused_points": self.refused_points,
            "points": self.points,
            "axes": self.axes,
            "overwritten": self.overwritten,
            "ranges": ranges,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any], current_pass: int = EVERY_PASS) -> "SentRanges":
        sent = cls(current_pass)
        for stream, in_pass, start, end in stored["ranges"]:
            sent.add_span(Span(stream, start, end), in_pass)
        sent.next_step = stored["next_step"]
        sent.rows = stored["rows"]
        sent.last_step = stored["last_step"]
        sent.total_points = stored["total_points"]
        sent.refused_points = stored["refused_points"]
        sent.points = Counter(stored["points"])
        sent.axes = dict(stored["axes"])
        sent.overwritten = {
            name: RecordId(*record) for name, record in stored["overwritten"].items()
        }
        return sent
