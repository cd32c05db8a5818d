"""Source ranges: which positions of which streams a row holds, and their sum over a run.

Each row is uploaded with its source ranges as text, such as `a1b2c3d4:120-150`. So the run itself
shows what it has, even if the job that sent the row has died. docs/formats.md has the grammar.
"""

import bisect
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from tbshim._folder import formats

SOURCES_KEY = "_tbshim"
# As `SentRanges.current_backfill`, this keeps the ranges of all backfills apart.
EVERY_BACKFILL = sys.maxsize


@dataclass(slots=True)
class SourceRange:
    """The positions `start` up to `end` of a stream, and how many points for W&B they hold."""

    stream: str
    start: int
    end: int
    points: int = 0
    every: int = 1  # the stream's `every=N`
    thinned: int = 0  # further points in the range, which thinning leaves out
    is_last: bool = False  # it has last points of series, which another range counts as thinned


class RecordId(NamedTuple):
    """Identifies one journal record."""

    stream: str
    position: int


class RowSources(msgspec.Struct):
    """The source ranges of one row, and what else a later uploader needs to know about it."""

    ranges: list[SourceRange] = msgspec.field(default_factory=list, name="spans")
    backfill: int = msgspec.field(default=0, name="in_pass")  # see `SentRanges`
    repeats: int = 0  # duplicates, such as a value that went to both the writer and `wandb.log`
    left_out: int = 0  # points that were too large for W&B, or that wandb could not encode
    axes: dict[str, str] = {}  # of the series that begin in this row
    # By name: the summary record whose value a point of this row replaces.
    overwritten: dict[str, RecordId] = {}

    @property
    def points(self) -> int:
        return sum(part.points for part in self.ranges) - self.repeats

    def to_text(self) -> str:
        """Return the text that the row stores under `SOURCES_KEY`."""
        text = ",".join(map(_range_to_text, self.ranges))
        # The first test is a short cut for the usual row.
        if self.backfill or self.repeats or self.left_out or self.axes or self.overwritten:
            details = {name: value for name, value in formats.to_plain(self).items() if value}
            details.pop("spans", None)
            return f"{text} {json.dumps(details, separators=(',', ':'))}"
        return text or " {}"

    @classmethod
    def from_text(cls, text: Any) -> "RowSources | None":
        """Parse the result of `to_text`. Return None for any other value."""
        if not (text and isinstance(text, str)):
            return None
        ranges, has_details, details = text.partition(" {")
        try:
            sources = formats.from_plain(json.loads("{" + details), cls) if has_details else cls()
            sources.ranges = [_range_from_text(part) for part in ranges.split(",") if part]
        except formats.DECODE_ERRORS:
            return None
        return sources


def _range_to_text(part: SourceRange) -> str:
    text = f"{part.stream}:{part.start}-{part.end}"
    if part.points != part.end - part.start:
        text += f"/{part.points}"
    if part.every > 1:
        text += f"~{part.every}+{'last' if part.is_last else part.thinned}"
    return text


def _range_from_text(text: str) -> SourceRange:
    stream, _, numbers = text.rpartition(":")
    numbers, _, thinning = numbers.partition("~")
    positions, _, points = numbers.partition("/")
    start, end = map(int, positions.split("-"))
    part = SourceRange(stream, start, end, int(points or end - start))
    if thinning:
        every, thinned = thinning.split("+")
        part.every, part.is_last = int(every), thinned == "last"
        part.thinned = 0 if part.is_last else int(thinned)
    return part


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
        # An odd index is inside a range, whose edge is then kept.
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
    """What the sent rows show about a stream that is thinned with `every=N`."""

    every: int
    points: int = 0  # how many are left out
    last_points: Ranges = field(default_factory=Ranges)  # the positions of series' last points


class SentRanges(msgspec.Struct):
    """The sum of the source ranges of many rows.

    Ranges are kept by backfill. Backfill 0 sends the series that the writer's settings name. Each
    `tbshim sync --axes` starts a further backfill, for the series that it adds.
    """

    current_backfill: int = msgspec.field(default=EVERY_BACKFILL, name="current_pass")
    ranges: dict[str, dict[int, Ranges]] = {}  # by stream and backfill
    calls: dict[str, int] = {}  # by stream: its points, repeats included
    repeats: dict[str, int] = {}  # by stream; see `RowSources`
    left_out: int = 0  # see `RowSources`
    thinned: dict[str, Thinned] = {}  # by stream
    axes: dict[str, str] = {}  # the x-axis of each series
    # By name: the summary record whose value a later point has replaced.
    overwritten: dict[str, RecordId] = {}

    @classmethod
    def union(
        cls, parts: Iterable["SentRanges"], current_backfill: int = EVERY_BACKFILL
    ) -> "SentRanges":
        """Return the sum of parts that have no point in common."""
        total = cls(current_backfill)
        for part in parts:
            total.add_ranges_of(part)
            for stream, calls in part.calls.items():
                total.calls[stream] = total.calls.get(stream, 0) + calls
            for stream, repeats in part.repeats.items():
                total.repeats[stream] = total.repeats.get(stream, 0) + repeats
            for stream, thinned in part.thinned.items():
                merged = total.thinned.setdefault(stream, Thinned(thinned.every))
                merged.points += thinned.points
                for last in thinned.last_points:
                    merged.last_points.add(last.start, last.stop)
            total.left_out += part.left_out
            total.overwritten.update(part.overwritten)
        return total

    @property
    def points(self) -> int:
        return sum(self.calls.values()) - sum(self.repeats.values())

    def points_of(self, streams: Iterable[str]) -> int:
        """Return how many points of some streams have been sent."""
        return sum(self.calls.get(name, 0) - self.repeats.get(name, 0) for name in streams)

    @property
    def thinned_points(self) -> int:
        return sum(thinned.points for thinned in self.thinned.values())

    def every_for(self, stream: str, wanted: int) -> int:
        """Return a stream's `every=N`, which cannot change once one of its points has been sent."""
        if stream in self.thinned:
            return self.thinned[stream].every
        return 1 if self.calls.get(stream) else wanted

    def add(self, sources: RowSources) -> None:
        """Add the source ranges and counts of one row."""
        for part in sources.ranges:
            if part.every > 1:
                thinned = self.thinned.setdefault(part.stream, Thinned(part.every))
                thinned.points += part.thinned
                if part.is_last:
                    thinned.points -= part.points
                    thinned.last_points.add(part.start, part.end)
            if not part.is_last:
                self.add_range(part.stream, part.start, part.end, sources.backfill)
            self.calls[part.stream] = self.calls.get(part.stream, 0) + part.points
        if sources.repeats and sources.ranges:
            stream = sources.ranges[0].stream
            self.repeats[stream] = self.repeats.get(stream, 0) + sources.repeats
        self.left_out += sources.left_out
        self.axes.update(sources.axes)
        self.overwritten.update(sources.overwritten)

    def add_range(self, stream: str, start: int, end: int, backfill: int) -> None:
        by_backfill = self.ranges.setdefault(stream, {})
        backfill = min(backfill, self.current_backfill)  # a later backfill includes this one
        if backfill not in by_backfill:
            by_backfill[backfill] = Ranges()
        by_backfill[backfill].add(start, end)

    def add_ranges_of(self, other: "SentRanges") -> None:
        """Add the positions and axes of another sum, but not its counts."""
        for stream, by_backfill in other.ranges.items():
            for backfill, ranges in by_backfill.items():
                for part in ranges:
                    self.add_range(stream, part.start, part.stop, backfill)
        self.axes.update(other.axes)

    def unsent(self, stream: str, start: int, end: int) -> list[range]:
        """Return the positions from `start` up to `end` that the current backfill has not sent."""
        return self.by_backfill(stream).get(self.current_backfill, Ranges()).gaps(start, end)

    def by_backfill(self, stream: str) -> dict[int, Ranges]:
        return self.ranges.get(stream, {})

    def has(self, stream: str, position: int) -> bool:
        """Return whether any backfill has sent a position."""
        return any(position in ranges for ranges in self.by_backfill(stream).values())

    def overlaps(self, stream: str, start: int, end: int) -> bool:
        """Return whether any backfill has sent any of the positions from `start` up to `end`."""
        return any(ranges.overlaps(start, end) for ranges in self.by_backfill(stream).values())

    def end_of(self, stream: str) -> int:
        """Return the position after the last one that any backfill has sent of a stream."""
        return max((r.edges[-1] for r in self.by_backfill(stream).values() if r), default=0)
