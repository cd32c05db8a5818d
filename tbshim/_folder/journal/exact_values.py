"""What a journal needs in order to give back the exact scalars that an event file has as float32.

That is four bytes for each, and usually none for values that came from tensors.
"""

import base64
import contextlib
import struct
from array import array
from operator import add, sub
from typing import NamedTuple

import msgspec

_Numbers = list[int | float]
_EXACT_INTEGERS = 2**53  # a float holds any below this
_MANY_VALUES = 500


class Packed(NamedTuple):
    """The fields of an `Events` record that have those names."""

    remainders: str = ""  # each value's bits as a float64, less those of its float32, in Base64
    integers: str = ""  # a 1 for each value that is an integer, in hexadecimal
    exact: str = ""  # all the values in MessagePack, where the other two cannot say it


def pack(values: _Numbers) -> Packed:
    """Return what the event file loses of these numbers."""
    integers = ""
    if int in set(map(type, values)):
        integers = f"{int(''.join('01'[type(value) is int] for value in values), 2):x}"
    if not integers or all(type(v) is not int or abs(v) < _EXACT_INTEGERS for v in values):
        with contextlib.suppress(OverflowError):  # a value is too large or too small for float32
            remainders = array("i", map(sub, _bits(array("d", values)), _bits_of_float32(values)))
            return Packed(
                base64.b64encode(remainders).decode() if any(remainders) else "", integers
            )
    return Packed(exact=base64.b64encode(msgspec.msgpack.encode(values)).decode())


def unpack(packed: Packed, rounded: list[float]) -> _Numbers:
    """Return the exact numbers, given those of the event file. Raises ValueError for damage."""
    values: _Numbers = list(rounded)
    if packed.exact:
        values = msgspec.msgpack.decode(
            base64.b64decode(packed.exact, validate=True), type=_Numbers
        )
    if packed.remainders:
        remainders = array("i", base64.b64decode(packed.remainders, validate=True))
        if len(remainders) != len(rounded):
            raise ValueError(f"{len(remainders)} values stand for {len(rounded)} events")
        values = array("d", _sums(_bits_of_float32(values), remainders)).tolist()
    if len(values) != len(rounded):
        raise ValueError(f"{len(values)} values stand for {len(rounded)} events")
    if packed.integers:
        flags = f"{int(packed.integers, 16):0{len(values)}b}"
        values = [int(v) if flag == "1" else v for flag, v in zip(flags, values, strict=True)]
    return values


def _sums(bits: "array[int]", remainders: "array[int]") -> bytes:
    if len(bits) < _MANY_VALUES:
        return array("q", map(add, bits, remainders)).tobytes()
    import numpy  # which the side process of most jobs does without

    return numpy.add(bits, remainders).tobytes()


def _bits(floats: "array[float]") -> "array[int]":
    return array("q", floats.tobytes())


def _bits_of_float32(values: _Numbers) -> "array[int]":
    # `struct` takes many numbers faster than an array does, but refuses those that are too large.
    return array("q", struct.pack(f"{len(values)}d", *array("f", values)))
