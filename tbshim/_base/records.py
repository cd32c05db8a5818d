"""The data that travels from a call to the log folder, and from there to a row."""

import dataclasses
import enum
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

from tbshim._base.redact import scrub_name

INT64_LIMIT = 2**63
# The limits of each queue. A million points take about 70 MB, and last a fast job for minutes.
MAX_QUEUED_POINTS = 2**20
# Room for some hundred large images, and little beside the memory of a trainer.
MAX_QUEUED_BYTES = 256 * 2**20
# A full queue waits this long for a disk that writes nothing, and then drops points. It is longer
# than a loaded shared file system takes, and far below NCCL's timeout.
STUCK_SECONDS = 10


class CallKind(enum.Enum):
    """What the value of a queued call is."""

    SCALAR = enum.auto()  # a Python number
    FLOAT_TENSOR = enum.auto()  # a Python number, written with torch's `new_style`
    DOUBLE_TENSOR = enum.auto()  # the same, with `double_precision`
    EVENT = enum.auto()  # an Event proto
    NEW_FILE = enum.auto()  # nothing: the folder starts another event file
    RECORD = enum.auto()  # a JournalRecord
    TASK = enum.auto()  # a function to run once the calls before it are recorded


SCALAR_KINDS = (CallKind.SCALAR, CallKind.FLOAT_TENSOR, CallKind.DOUBLE_TENSOR)


class Calls(NamedTuple):
    """Neighbouring calls of one kind, as columns of equal length."""

    kind: CallKind
    subfolder: str  # of the log folder; "" for the log folder itself
    tags: list[str]
    values: list[Any]
    steps: list[int]
    walltimes: list[float]


class JournalRecord(NamedTuple):
    """Something that an event file cannot hold. docs/formats.md lists the topics."""

    topic: str
    data: dict[str, Any]


class Media(NamedTuple):
    """The data for a W&B image, histogram or table, which is built when its row is sent."""

    kind: str
    parts: tuple[Any, ...]  # the arguments of that kind's builder in `_wandb/media.py`
    size: int  # in bytes


class Point(NamedTuple):
    """One value of an event: a number, a text, Media, or a dict of hyperparameters."""

    tag: str
    value: Any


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


def scalars_folder(main_tag: str, key: str) -> str:
    """Return the sub-folder in which torch's `add_scalars` writes a key."""
    return f"{scrub_name(main_tag).replace('/', '_')}_{scrub_name(key)}"


def series_name(subfolder: str, tag: str) -> str:
    """Return `main/key` for a tag in a sub-folder of `add_scalars`, else the tag."""
    if not subfolder:
        return tag
    key = subfolder[len(tag) + 1 :]
    return f"{tag}/{key}"
