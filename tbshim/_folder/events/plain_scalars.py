"""Writes and reads many events of the commonest kind at once, far faster than one by one.

A plain scalar is an event with a time, a step, one tag and its `simple_value`, and nothing else.
"""

import functools
import re
import struct
from array import array
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._folder.events.framing import frame_all

# Enough for a tag of 200 bytes. Anything longer is likely to be media, and is not read twice.
_MAX_RECORD_BYTES = 256
# In protobuf, a field is a byte for its number and type, and then its value. A whole number, such
# as a length, ends with its first byte below 0x80.
_RECORD = re.compile(
    rb"""
    .{12}  # the length and its checksum
    (?P<event>
        \x09 (?P<walltime> .{8} )
        (?P<step> \x10 [\x80-\xff]{0,9} [\x00-\x7f] | )  # step 0 is left out
        (?P<summary_up_to_value>
            \x2a [\x80-\xff]? [\x00-\x7f]  # the summary
            \x0a [\x80-\xff]? [\x00-\x7f]  # its one item
            \x0a [\x80-\xff]? [\x00-\x7f] [^\x15]{1,256}  # the tag
            \x15
        )
        (?P<value> .{4} )
    )
    .{4}  # the event's checksum
    """,
    re.VERBOSE | re.DOTALL,
)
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
    """Return the events between two offsets; None unless they are `count` undamaged plain scalars.

    Raises OSError if the file cannot be read.
    """
    if not 0 < stop - start <= count * _MAX_RECORD_BYTES:
        return None
    with path.open("rb") as file:
        file.seek(start)
        content = file.read(stop - start)
    # Not `findall`: its tuples would set off full garbage collections, which stall a trainer.
    pieces = _RECORD.split(content)

    def column(group: str) -> list[bytes]:
        return pieces[_RECORD.groupindex[group] :: _RECORD.groups + 1]

    events = column("event")
    # Framing them again tests every length and checksum, and that nothing lies between them.
    if len(events) != count or frame_all(events) != content:
        return None
    try:
        return PlainScalars(
            tags=list(map(_tag_of, column("summary_up_to_value"))),
            values=list(struct.unpack(f"<{count}f", b"".join(column("value")))),
            steps=list(map(_step_of, column("step"))),
            walltimes=list(struct.unpack(f"<{count}d", b"".join(column("walltime")))),
        )
    except (DecodeError, ValueError):
        return None


@functools.lru_cache(maxsize=_CACHED_TAGS)
def _summary_up_to_value(tag: str) -> bytes:
    event = Event()
    event.summary.value.add(tag=tag, simple_value=0)
    return bytes(event.SerializeToString()).removesuffix(_ZERO_AS_FLOAT)


@functools.lru_cache(maxsize=_CACHED_TAGS)
def _tag_of(summary_up_to_value: bytes) -> str:
    """Raises DecodeError or ValueError if the bytes only look like a plain scalar's."""
    (item,) = Event.FromString(summary_up_to_value + _ZERO_AS_FLOAT).summary.value
    if _summary_up_to_value(item.tag) != summary_up_to_value:
        raise ValueError("not a plain scalar")
    return str(item.tag)


@functools.lru_cache(maxsize=16)  # a step's points come together, among those on a few other axes
def _step_of(field: bytes) -> int:
    return int(Event.FromString(field).step)
