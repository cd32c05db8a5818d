"""Reads the file of an offline W&B run, for the demo, the tests and the benchmark.

It is a short header and then a LevelDB log: blocks of fragments, which join up to records. The
format is not public, and tbshim itself does not read it.
"""

import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

_FILE_HEADER_BYTES = 7
_FRAGMENT_HEADER = struct.Struct("<IHB")  # checksum, length and type
_BLOCK_BYTES = 32 * 1024
_WHOLE, _LAST = 1, 4


def read_records(path: Path) -> Iterator[Any]:
    """Yield wandb's `Record` protos, up to the first that a crash has torn."""
    record = b""
    with path.open("rb") as file:
        position = _FILE_HEADER_BYTES
        while block := file.read(_BLOCK_BYTES):
            while position + _FRAGMENT_HEADER.size <= len(block):
                checksum, length, kind = _FRAGMENT_HEADER.unpack_from(block, position)
                start = position + _FRAGMENT_HEADER.size
                position = start + length
                if zlib.crc32(block[start - 1 : position]) != checksum:  # it covers the type too
                    return
                record += block[start:position]
                if kind in (_WHOLE, _LAST):
                    yield Record.FromString(record)
                    record = b""
            position = 0
