"""Which positions of which streams have gone into a run's rows."""

import bisect
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple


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

    def __init__(self, current_pass: int = 0) -> None:
        self.current_pass = current_pass
        self.next_step = 0  # one past the `_step` of the last row
        self.total_points = 0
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
