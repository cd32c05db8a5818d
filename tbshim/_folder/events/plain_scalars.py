"""Writes and reads many events of the commonest kind at once, far faster than one by one.

A plain scalar is an event with a time, a step, one tag and its `simple_value`, and nothing else.
"""

import functools
import struct
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event

from tbshim._folder.events.framing import MAX_SCALAR_BYTES, StoredEvent, read_bytes, read_events

if TYPE_CHECKING:
    from tbshim._folder.events.scalar_block import ScalarBlock

# Some 2,500 scalars, which hides the cost of a call to NumPy.
_BLOCK_BYTES = 128 * 1024
# Fewer are read one by one. So the side process of most jobs does without NumPy, and its 10 MB.
_MIN_BYTES = 16 * 1024
_MIN_STRETCH = 8
_ZERO_AS_FLOAT = bytes(4)
_pack_walltime = functools.partial(struct.Struct("<Bd").pack, 0x09)
_pack_value = struct.Struct("<f").pack
# More tags than nearly any run has, in a few MB at most.
_CACHED_TAGS = 2**15


class PlainScalars(NamedTuple):
    """Neighbouring events, as columns."""

    tags: list[str]
    values: list[float]
    steps: list[int]
    walltimes: list[float]


class StoredScalars(NamedTuple):
    """Neighbouring events, the offset of the first in its file, and the offset after each."""

    start: int
    ends: list[int]
    scalars: PlainScalars

    @property
    def end(self) -> int:
        return self.ends[-1]


def serialise(scalars: PlainScalars) -> list[bytes]:
    """Return the events as protobuf would write them. No wall time may be 0, which it omits."""
    step_fields = {step: Event(step=step).SerializeToString() for step in set(scalars.steps)}
    fields = zip(
        map(_pack_walltime, scalars.walltimes),
        map(step_fields.__getitem__, scalars.steps),
        map(_summary_up_to_value, scalars.tags),
        map(_pack_value, array("f", scalars.values)),  # the array makes a huge value infinite
        strict=True,
    )
    return list(map(b"".join, fields))


def read_plain_scalars(path: Path, start: int, stop: int, count: int) -> PlainScalars | None:
    """Return the events between two offsets, if they are `count` undamaged plain scalars.

    Otherwise, and near the file's end, return None. Raises OSError if the file cannot be read.
    """
    status = path.stat()
    if not 0 < stop - start <= count * MAX_SCALAR_BYTES or status.st_size < start + _MIN_BYTES:
        return None
    if stop - start > _MIN_BYTES:
        block = _read_block(path, start, stop - start)
    else:  # the next calls will ask for what follows
        block = _shared_block(
            path, start - start % _BLOCK_BYTES, status.st_size, status.st_ctime_ns
        )
    part = block.filling(start, stop)
    return _scalars_in(block, part) if part and part.stop - part.start == count else None


def read_in_bulk(
    path: Path, start: int, stop: int, on_corrupt: Callable[[str], None]
) -> Iterator[StoredEvent | StoredScalars]:
    """As `read_events`, but a stretch of plain scalars comes as one item."""
    while stop - start >= _MIN_BYTES:
        block_end = min(stop, start + _BLOCK_BYTES)
        block = _read_block(path, start, block_end - start)
        stretches = (part for part in block.stretches() if part.stop - part.start >= _MIN_STRETCH)
        by_start = {int(block.starts[part.start]): part for part in stretches}
        events = None
        while start < block_end - MAX_SCALAR_BYTES:
            item: StoredEvent | StoredScalars | None
            if part := by_start.get(start):
                item = StoredScalars(start, block.ends[part].tolist(), _scalars_in(block, part))
                events = None
            else:
                events = events or read_events(path, start, stop, on_corrupt)
                item = next(events, None)
            if item is None:
                return
            yield item
            start = item.end
    yield from read_events(path, start, stop, on_corrupt)


def _read_block(path: Path, start: int, size: int) -> "ScalarBlock":
    from tbshim._folder.events.scalar_block import ScalarBlock  # see _MIN_BYTES

    return ScalarBlock(read_bytes(path, start, size), start)


@functools.lru_cache(maxsize=64)  # of 100 kB each, for files that are read side by side
def _shared_block(path: Path, start: int, file_size: int, changed_at: int) -> "ScalarBlock":
    """The last two arguments keep the cache from answering for a file that has changed."""
    return _read_block(path, start, _BLOCK_BYTES + _MIN_BYTES)


def _scalars_in(block: "ScalarBlock", part: slice) -> PlainScalars:
    columns = block.tags, block.values, block.steps, block.walltimes
    return PlainScalars(*(column[part].tolist() for column in columns))


@functools.lru_cache(maxsize=_CACHED_TAGS)
def _summary_up_to_value(tag: str) -> bytes:
    event = Event()
    event.summary.value.add(tag=tag, simple_value=0)
    return bytes(event.SerializeToString()).removesuffix(_ZERO_AS_FLOAT)
