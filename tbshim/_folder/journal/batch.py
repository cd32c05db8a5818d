"""Neighbouring positions of a stream, as the recorder makes them and a reader finds them."""

import dataclasses
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from tbshim._base.records import Media, Point
from tbshim._folder.journal.record_kinds import JournalRecord


@dataclass(slots=True, eq=False)
class Batch:
    """The positions `start` up to `end` of a stream: one journal record, or points as columns."""

    stream: str
    start: int
    end: int
    time: float  # when it was recorded; the batches of several streams are merged by it
    record: JournalRecord | None = None
    tags: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    walltimes: list[float] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the position after each point's event
    media_bytes: int = 0
    file_bytes: int = 0  # how much of an event file it stands for

    def add_event(self, points: list[Point], event: Any, end: int) -> None:
        """Extend the batch up to position `end`, with the points of one event."""
        for tag, value in points:
            self.tags.append(tag)
            self.values.append(value)
            self.steps.append(event.step)
            self.walltimes.append(event.wall_time)
            self.ends.append(end)
            if type(value) is Media:
                self.media_bytes += value.size
        self.end = end

    def with_only(self, is_kept: list[bool]) -> "Batch":
        """Return a batch of the same positions, with some of the points."""
        return dataclasses.replace(
            self,
            tags=list(compress(self.tags, is_kept)),
            values=list(compress(self.values, is_kept)),
            steps=list(compress(self.steps, is_kept)),
            walltimes=list(compress(self.walltimes, is_kept)),
            ends=list(compress(self.ends, is_kept)),
        )

    def split_before(self, index: int) -> "tuple[Batch, Batch | None]":
        """Return the points before an index and the rest, or None if they are of one event."""
        position = self.ends[index - 1]
        if self.ends[index] == position:
            return self, None
        first = self._part(slice(index), self.start, position)
        first.media_bytes = self.media_bytes
        first.file_bytes = self.file_bytes
        return first, self._part(slice(index, None), position, self.end)

    def _part(self, points: slice, start: int, end: int) -> "Batch":
        return Batch(
            self.stream,
            start,
            end,
            self.time,
            tags=self.tags[points],
            values=self.values[points],
            steps=self.steps[points],
            walltimes=self.walltimes[points],
            ends=self.ends[points],
        )
