"""The exact values of a batch of scalars, for the journal. An event file rounds them to float32."""

import base64

import msgspec

_Numbers = list[int | float]
_decoder = msgspec.msgpack.Decoder(_Numbers)


def pack(values: _Numbers) -> str:
    """Return the numbers as a text. It is far quicker to write than JSON."""
    return base64.b64encode(msgspec.msgpack.encode(values)).decode()


def unpack(text: str, count: int) -> _Numbers:
    """The reverse of `pack`. Raises ValueError unless the text holds so many numbers."""
    values: _Numbers = _decoder.decode(base64.b64decode(text, validate=True))
    if len(values) != count:
        raise ValueError(f"{len(values)} values stand for {count} events")
    return values
