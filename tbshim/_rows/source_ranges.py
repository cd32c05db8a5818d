"""Which positions of which streams a row holds, and their sum over the rows of a run."""

import bisect
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from tbshim._folder import formats

# A stamp is the text with which a row says what it holds, such as `a1b2c3d4:120-150`.
#
# It is uploaded with the row, in one write. So a run itself says what it has, whatever has become
# of the job that sent it. docs/formats.md has the grammar.

SOURCES_KEY = "_tbshim"


@dataclass(slots=True)
class SourceRange:
    """The positions `start` up to `end` of a stream, and how many points for W&B they hold."""

    stream: str
    start: int
    end: int
    points: int = 0
    every: int = 1  # the stream's thinning
    thinned: int = 0  # how many further points it holds, which that leaves out
    is_last: bool = False  # its points were left out in another span, and are their series' last


class RecordId(NamedTuple):
    """Names one journal record."""

    stream: str
    position: int


class RowSources(msgspec.Struct):
    """The positions that went into a row, and what else the next uploader needs to know of it."""

    ranges: list[SourceRange] = msgspec.field(default_factory=list, name="spans")
    backfill: int = msgspec.field(default=0, name="in_pass")  # see `SentRanges`
    repeats: int = 0  # points of the spans that the row had already, as when logged both ways
    left_out: int = 0  # points that were too large for W&B, or that wandb could not encode
    axes: dict[str, str] = msgspec.field(
        default_factory=dict
    )  # of the series that begin in this row
    # By name: the summary record whose value a point of this row replaces.
    overwritten: dict[str, RecordId] = msgspec.field(default_factory=dict)

    @property
    def points(self) -> int:
        return sum(source_range.points for source_range in self.ranges) - self.repeats

    def to_text(self) -> str:
        text = ",".join(map(_range_to_text, self.ranges))
        # The first test is a short cut for the usual row.
        if self.backfill or self.repeats or self.left_out or self.axes or self.overwritten:
            details = {name: value for name, value in formats.to_plain(self).items() if value}
            details.pop("spans", None)
            return f"{text} {json.dumps(details, separators=(',', ':'))}"
        return text or " {}"

    @classmethod
    def from_text(cls, text: Any) -> "RowSources | None":
        """Return None for anything that is not a stamp."""
        if not (text and isinstance(text, str)):
            return None
        ranges, has_details, details = text.partition(" {")
        try:
            sources = formats.from_plain(json.loads("{" + details), cls) if has_details else cls()
            sources.ranges = [_range_from_text(part) for part in ranges.split(",") if part]
        except formats.DECODE_ERRORS:
            return None
        return sources


def _range_to_text(source_range: SourceRange) -> str:
    text = f"{source_range.stream}:{source_range.start}-{source_range.end}"
    if source_range.points != source_range.end - source_range.start:
        text += f"/{source_range.points}"
    if source_range.every > 1:
        text += f"~{source_range.every}+{'last' if source_range.is_last else source_range.thinned}"
    return text


def _range_from_text(text: str) -> SourceRange:
    stream, _, numbers = text.rpartition(":")
    numbers, _, thinning = numbers.partition("~")
    positions, _, points = numbers.partition("/")
    start, end = map(int, positions.split("-"))
    source_range = SourceRange(stream, start, end, int(points or end - start))
    if thinning:
        every, thinned = thinning.split("+")
        source_range.every, source_range.is_last = int(every), thinned == "last"
        source_range.thinned = 0 if source_range.is_last else int(thinned)
    return source_range


# Which positions of which streams have gone into a run's rows.

# As the current pass, it keeps the ranges of all passes apart.
EVERY_BACKFILL = sys.maxsize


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

    def add(self, source_range: SourceRange) -> None:
        self.points += source_range.thinned
        if source_range.is_last:
            self.points -= source_range.points
            self.last_points.add(source_range.start, source_range.end)


class SentRanges(msgspec.Struct):
    """A sum of stamps.

    Ranges are kept by pass. Pass 0 sends the series that the writer's settings name. Each
    `tbshim sync --axes` starts a further pass over the folder, for the series that it adds.
    """

    current_backfill: int = msgspec.field(default=EVERY_BACKFILL, name="current_pass")
    ranges: dict[str, dict[int, Ranges]] = msgspec.field(default_factory=dict)  # by stream and pass
    calls: dict[str, int] = msgspec.field(
        default_factory=dict
    )  # by stream: its points, repeats included
    repeats: dict[str, int] = msgspec.field(default_factory=dict)  # by stream; see `RowSources`
    left_out: int = 0  # see `RowSources`
    thinned: dict[str, Thinned] = msgspec.field(default_factory=dict)  # by stream
    axes: dict[str, str] = msgspec.field(default_factory=dict)  # the x-axis of each series
    # By name: the summary record whose value a later point has replaced.
    overwritten: dict[str, RecordId] = msgspec.field(default_factory=dict)

    @classmethod
    def union(
        cls, parts: Iterable["SentRanges"], current_backfill: int = EVERY_BACKFILL
    ) -> "SentRanges":
        """Return the sum of sums that have no point in common, as it looks to a pass."""
        whole = cls(current_backfill)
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

    def add(self, sources: RowSources) -> None:
        for source_range in sources.ranges:
            if source_range.every > 1:
                self.thinned.setdefault(source_range.stream, Thinned(source_range.every)).add(
                    source_range
                )
            if not source_range.is_last:
                self.add_range(
                    source_range.stream, source_range.start, source_range.end, sources.backfill
                )
            self.calls[source_range.stream] = (
                self.calls.get(source_range.stream, 0) + source_range.points
            )
        if sources.repeats and sources.ranges:
            stream = sources.ranges[0].stream
            self.repeats[stream] = self.repeats.get(stream, 0) + sources.repeats
        self.left_out += sources.left_out
        self.axes.update(sources.axes)
        self.overwritten.update(sources.overwritten)

    def add_range(self, stream: str, start: int, end: int, backfill: int) -> None:
        by_backfill = self.ranges.setdefault(stream, {})
        backfill = min(
            backfill, self.current_backfill
        )  # a later pass has sent all that this one would
        if backfill not in by_backfill:
            by_backfill[backfill] = Ranges()
        by_backfill[backfill].add(start, end)

    def add_ranges_of(self, other: "SentRanges") -> None:
        """Take in another's positions and axes, but not its counts."""
        for stream, by_backfill in other.ranges.items():
            for backfill, ranges in by_backfill.items():
                for part in ranges:
                    self.add_range(stream, part.start, part.stop, backfill)
        self.axes.update(other.axes)

    def unsent(self, stream: str, start: int, end: int) -> list[range]:
        """Return the positions from `start` up to `end` that the current pass has yet to send."""
        return self.by_backfill(stream).get(self.current_backfill, Ranges()).gaps(start, end)

    def by_backfill(self, stream: str) -> dict[int, Ranges]:
        return self.ranges.get(stream, {})

    def has(self, stream: str, position: int) -> bool:
        """Return whether any pass has sent a position."""
        return any(position in ranges for ranges in self.by_backfill(stream).values())

    def overlaps(self, stream: str, start: int, end: int) -> bool:
        """Return whether any pass has sent any of the positions from `start` up to `end`."""
        return any(ranges.overlaps(start, end) for ranges in self.by_backfill(stream).values())

    def end_of(self, stream: str) -> int:
        """Return the position after the last that any pass has sent of a stream."""
        return max(
            (ranges.edges[-1] for ranges in self.by_backfill(stream).values() if ranges), default=0
        )
