"""Finds and decodes all the simple scalars in some bytes of an event file at once, with NumPy.

The record of a simple scalar is, with the sizes in bytes:

    length (8), its checksum (4)
    0x09, wall time (8)
    0x10, step (1 to 10), unless the step is 0
    the summary up to its value: some lengths, the tag, and 0x15
    value (4)
    the event's checksum (4)
"""

import functools
from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._folder.event_files import CRC_OFFSET, MAX_SCALAR_BYTES, frame

_HEADER_BYTES, _CHECKSUM_BYTES, _VALUE_BYTES = 12, 4, 4
_MAX_LENGTH = MAX_SCALAR_BYTES - _HEADER_BYTES - _CHECKSUM_BYTES
_WALLTIME_FIELD, _STEP_FIELD, _VALUE_FIELD = 0x09, 0x10, 0x15
_STEP_FIELD_AT = _HEADER_BYTES + 9
_MAX_STEP_BYTES = 10

# These tables are indexed by a length.
_ZEROS = [bytes(length) for length in range(_MAX_LENGTH + 1)]
_CHECKSUM_OF_LENGTH = np.frombuffer(b"".join(frame(zeros)[8:12] for zeros in _ZEROS), "<u4")
_CRC_OF_ZEROS = np.array([crc32c(zeros) for zeros in _ZEROS], "<u4")
_ONES_THEN_ZEROS = np.tri(MAX_SCALAR_BYTES, k=-1, dtype=np.uint8)

_Array = NDArray[Any]


class ScalarBlock:
    """The simple scalars in `content`, which lies at `offset` in its file, as columns.

    Other records may lie between them. If any of the scalars is damaged, the block has none.
    """

    def __init__(self, content: bytes, offset: int) -> None:
        data = np.frombuffer(bytearray(content + bytes(2 * MAX_SCALAR_BYTES)), np.uint8)
        starts, ends = _short_records(data, len(content))
        steps, summaries_at = _steps_at(data, starts + _STEP_FIELD_AT)
        values_at = ends - _CHECKSUM_BYTES - _VALUE_BYTES
        tags = _tags_between(data, summaries_at, values_at)
        is_simple = tags.astype(bool) & (data[values_at - 1] == _VALUE_FIELD)
        starts, ends = starts[is_simple], ends[is_simple]
        values = _at_each_byte(data, "<f4")[values_at[is_simple]]
        walltimes = _at_each_byte(data, "<f8")[starts + _HEADER_BYTES + 1]
        self._columns = tags[is_simple], values, steps[is_simple], walltimes
        if not _are_checksums_valid(data, starts + _HEADER_BYTES, ends):
            starts = ends = starts[:0]
        # Single items are read much faster from a memoryview than from an array.
        self.starts, self.ends = (starts + offset).data, (ends + offset).data
        self._gaps = (np.flatnonzero(starts[1:] != ends[:-1]) + 1).tolist()  # the index after each

    def columns(self, indexes: slice) -> list[list[Any]]:
        """Return the tags, values, steps and wall times of some of the scalars."""
        return [column[indexes].tolist() for column in self._columns]

    def groups_by_offset(self, min_size: int) -> dict[int, slice]:
        """Return the indexes of each group of consecutive scalars, by the group's file offset."""
        groups = pairwise([0, *self._gaps, len(self.starts)])
        return {self.starts[a]: slice(a, b) for a, b in groups if b - a >= min_size}

    def find(self, start: int, stop: int, count: int) -> slice | None:
        """Return the indexes of the scalars between two offsets, if exactly `count` fill them."""
        first = bisect_left(self.starts, start)
        last = first + count - 1
        if last >= len(self.starts) or (self.starts[first], self.ends[last]) != (start, stop):
            return None
        has_gap = bisect_right(self._gaps, first) != bisect_right(self._gaps, last)
        return None if has_gap else slice(first, last + 1)


def _at_each_byte(data: _Array, dtype: str) -> _Array:
    """Return a view whose item i is the number that begins at byte i."""
    return np.ndarray((len(data) - 8,), dtype, data, strides=(1,))


def _short_records(data: _Array, size: int) -> tuple[_Array, _Array]:
    """Return the starts and ends of the complete short records that begin with a wall time."""
    starts = np.flatnonzero(data[_HEADER_BYTES:size] == _WALLTIME_FIELD)
    starts = starts[_at_each_byte(data, "<u8")[starts] <= _MAX_LENGTH]
    lengths = data[starts]
    ends = starts + lengths + _HEADER_BYTES + _CHECKSUM_BYTES
    is_record = _at_each_byte(data, "<u4")[starts + 8] == _CHECKSUM_OF_LENGTH[lengths]
    is_record &= ends <= size
    return starts[is_record], ends[is_record]


def _steps_at(data: _Array, fields: _Array) -> tuple[_Array, _Array]:
    """Return the steps, which are protobuf varints, and the offset after each."""
    has_more = data[fields] == _STEP_FIELD
    offsets = fields + has_more
    steps = np.zeros(len(fields), np.int64)
    for index in range(_MAX_STEP_BYTES):
        byte = data[offsets] * has_more
        steps |= (byte & 0x7F).astype(np.int64) << 7 * index
        offsets += has_more
        has_more = byte >= 0x80
        if not has_more.any():
            break
    return steps, offsets


def _padded(data: _Array, starts: _Array, ends: _Array) -> _Array:
    """Return each range of bytes as a row, padded with zeros."""
    sizes = np.maximum(ends - starts, 0)
    width = sizes.max(initial=1)
    rows: _Array = sliding_window_view(data, width)[starts]
    rows *= _ONES_THEN_ZEROS[:, :width].take(sizes, axis=0)
    return rows


def _tags_between(data: _Array, starts: _Array, ends: _Array) -> _Array:
    rows = _padded(data, starts, ends)
    summaries = rows.view(f"S{rows.shape[1]}").ravel().tolist()  # this drops the padding
    return np.fromiter(map(_tag_of, summaries), object, len(summaries))


@functools.lru_cache(maxsize=2**15)  # more tags than nearly any run has, in a few MB at most
def _tag_of(summary_up_to_value: bytes) -> str:
    """Return the tag in a simple scalar's summary, or "" if the bytes are something else."""
    serialised = summary_up_to_value + bytes(_VALUE_BYTES)
    try:
        (item,) = Event.FromString(serialised).summary.value
    except (DecodeError, ValueError):
        return ""
    simple = Event(summary={"value": [{"tag": item.tag, "simple_value": 0}]})
    return str(item.tag) if simple.SerializeToString() == serialised else ""


def _are_checksums_valid(data: _Array, starts: _Array, ends: _Array) -> bool:
    """Test the events, each followed by its checksum, with one CRC. This overwrites the checksums.

    CRCs are linear. So an event followed by its CRC, less the CRC of as many zeros, adds the same
    to the CRC of a longer text as zeros would.
    """
    words, offsets = _at_each_byte(data, "<u4"), ends - _CHECKSUM_BYTES
    rotated = words[offsets] - np.uint32(CRC_OFFSET)
    words[offsets] = (rotated << 15 | rotated >> 17) ^ _CRC_OF_ZEROS[offsets - starts]
    text = _padded(data, starts, ends).tobytes()
    return bool(crc32c(text) == crc32c(bytes(len(text))))
