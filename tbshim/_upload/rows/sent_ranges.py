"""Which positions of which streams have gone into a run's rows."""

import bisect
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tbshim._upload.rows.stamps import RecordId, Span, Stamp

# As the current pass, it keeps the ranges of all passes apart.
EVERY_PASS = sys.maxsize


@dataclass(slots=True)
class Ranges:
    """A set of positions, kept as ranges. Ranges that touch are merged."""

    edges: list[int] = field(default_factory=list)  # start, end, start, end...

    def __iter__(self) -> Iterator[range]:
        return map(range, self.edges[::2], self.edges[1::2])

    def __bool__(self) -> bool:
        return bool(self.edges)

    def __contains__(self, position: int) -> bool:
        return bisect.bisect(self.edges, position) % 2 == 1

    def add(self, start: int, end: int) -> None:
        if start >= end:
            return
        left = bisect.bisect_left(self.edges, start)
        right = bisect.bisect(self.edges, end)
        # An odd index is inside a range, whose own edge then stays.
        new_edges = []
        if left % 2 == 0:
            new_edges.append(start)
        if right % 2 == 0:
            new_edges.append(end)
        self.edges[left:right] = new_edges

    def gaps(self, start: int, end: int) -> list[range]:
        """Return the positions from `start` up to `end` that are not in the set."""
        if start >= end:
            return []
        left = bisect.bisect(self.edges, start)
        right = bisect.bisect_left(self.edges, end)
        edges = [start, *self.edges[left:right], end]
        if start in self:
            del edges[0]
        return [range(a, b) for a, b in zip(edges[::2], edges[1::2], strict=False)]

    def overlaps(self, start: int, end: int) -> bool:
        return start < end and self.gaps(start, end) != [range(start, end)]


@dataclass
class Thinned:
    """What the stamps say of a stream that is thinned."""

    every: int
    points: int = 0  # that are left out
    last_points: Ranges = field(default_factory=Ranges)  # the positions of those sent at its end

    def add(self, span: Span) -> None:
        self.points += span.thinned
        if span.is_last:
            self.points -= span.points
            self.last_points.add(span.start, span.end)


@dataclass
class SentRanges:
    """A sum of stamps.

    Ranges are kept by pass. Pass 0 sends the series that the writer's settings name. Each
    `tbshim sync --axes` starts a further pass over the folder, for the series that it adds.
    """

    current_pass: int = EVERY_PASS
    ranges: dict[str, dict[int, Ranges]] = field(default_factory=dict)  # by stream and pass
    calls: dict[str, int] = field(default_factory=dict)  # by stream: its points, repeats included
    repeats: dict[str, int] = field(default_factory=dict)  # by stream; see `Stamp`
    left_out: int = 0  # see `Stamp`
    thinned: dict[str, Thinned] = field(default_factory=dict)  # by stream
    axes: dict[str, str] = field(default_factory=dict)  # the x-axis of each series
    # By name: the summary record whose value a later point has replaced.
    overwritten: dict[str, RecordId] = field(default_factory=dict)

    @classmethod
    def union(cls, parts: Iterable["SentRanges"], current_pass: int = EVERY_PASS) -> "SentRanges":
        """Return the sum of sums that have no point in common, as it looks to a pass."""
        whole = cls(current_pass)
        for part in parts:
            whole.add_ranges_of(part)
            for stream, calls in part.calls.items():
                whole.calls[stream] = whole.calls.get(stream, 0) + calls
            for stream, repeats in part.repeats.items():
                whole.repeats[stream] = whole.repeats.get(stream, 0) + repeats
            for stream, thinned in part.thinned.items():
                total = whole.thinned.setdefault(stream, Thinned(thinned.every))
                total.points += thinned.points
                for last in thinned.last_points:
                    total.last_points.add(last.start, last.stop)
            whole.left_out += part.left_out
            whole.overwritten.update(part.overwritten)
        return whole

    @property
    def points(self) -> int:
        return sum(self.calls.values()) - sum(self.repeats.values())

    def points_of(self, streams: Iterable[str]) -> int:
        """Return the points of some streams. A run may also have those of other folders."""
        return sum(self.calls.get(name, 0) - self.repeats.get(name, 0) for name in streams)

    @property
    def thinned_points(self) -> int:
        return sum(thinned.points for thinned in self.thinned.values())

    def every_for(self, stream: str, wanted: int) -> int:
        """Return a stream's thinning. Once a point of it has been sent, that cannot change."""
        if stream in self.thinned:
            return self.thinned[stream].every
        return 1 if self.calls.get(stream) else wanted

    def add(self, stamp: Stamp) -> None:
        for span in stamp.spans:
            if span.every > 1:
                self.thinned.setdefault(span.stream, Thinned(span.every)).add(span)
            if not span.is_last:
                self.add_range(span.stream, span.start, span.end, stamp.in_pass)
            self.calls[span.stream] = self.calls.get(span.stream, 0) + span.points
        if stamp.repeats and stamp.spans:
            stream = stamp.spans[0].stream
            self.repeats[stream] = self.repeats.get(stream, 0) + stamp.repeats
        self.left_out += stamp.left_out
        self.axes.update(stamp.axes)
        self.overwritten.update(stamp.overwritten)

    def add_range(self, stream: str, start: int, end: int, in_pass: int) -> None:
        by_pass = self.ranges.setdefault(stream, {})
        in_pass = min(in_pass, self.current_pass)  # a later pass has sent all that this one would
        if in_pass not in by_pass:
            by_pass[in_pass] = Ranges()
        by_pass[in_pass].add(start, end)

    def add_ranges_of(self, other: "SentRanges") -> None:
        """Take in another's positions and axes, but not its counts."""
        for stream, by_pass in other.ranges.items():
            for in_pass, ranges in by_pass.items():
                for part in ranges:
                    self.add_range(stream, part.start, part.stop, in_pass)
        self.axes.update(other.axes)

    def unsent(self, stream: str, start: int, end: int) -> list[range]:
        """Return the positions from `start` up to `end` that the current pass has yet to send."""
        return self.by_pass(stream).get(self.current_pass, Ranges()).gaps(start, end)

    def by_pass(self, stream: str) -> dict[int, Ranges]:
        return self.ranges.get(stream, {})

    def has(self, stream: str, position: int) -> bool:
        """Return whether any pass has sent a position."""
        return any(position in ranges for ranges in self.by_pass(stream).values())

    def overlaps(self, stream: str, start: int, end: int) -> bool:
        """Return whether any pass has sent any of the positions from `start` up to `end`."""
        return any(ranges.overlaps(start, end) for ranges in self.by_pass(stream).values())

    def end_of(self, stream: str) -> int:
        """Return the position after the last that any pass has sent of a stream."""
        return max(
            (ranges.edges[-1] for ranges in self.by_pass(stream).values() if ranges), default=0
        )
