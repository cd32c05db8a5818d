"""Stores typed records as JSON, and checks their types when it reads them."""

import json
from typing import Any, TypeVar

import msgspec

from tbshim._folder.storage.formats import FORMAT

_Record = TypeVar("_Record")

# What `decode` and `from_plain` raise. msgspec's own error is a ValueError.
DAMAGED = (ValueError, LookupError, TypeError, RecursionError)
_READABLE = (4, FORMAT)  # format 5 has only added fields


def encode(record: object) -> bytes:
    """Return a file's content. Not by msgspec's own encoder, which loses NaN and odd file names."""
    stored = {"version": FORMAT, "content": to_plain(record)}
    return json.dumps(stored, separators=(",", ":")).encode()


def decode(content: bytes, kind: type[_Record]) -> _Record:
    """The reverse of `encode`. Raises one of DAMAGED, also for a file of another format."""
    stored = json.loads(content)
    if stored["version"] not in _READABLE:
        raise ValueError(f"it has format version {stored['version']!r:.20}")
    return from_plain(stored["content"], kind)


def to_plain(record: object) -> Any:
    """Return a record as dicts and lists."""
    return msgspec.to_builtins(record, str_keys=True)


def from_plain(plain: Any, kind: type[_Record]) -> _Record:
    """The reverse of `to_plain`. Raises one of DAMAGED."""
    return msgspec.convert(plain, kind, str_keys=True)
