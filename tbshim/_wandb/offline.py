"""Finds the last row in an offline run's file, which wandb does not report on resuming."""

import struct
from collections.abc import Iterator
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

# The file is a LevelDB log after a short header: blocks of fragments, each with this header.
_FRAGMENT = struct.Struct("<IHB")
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32 * 1024
_WHOLE, _FIRST, _LAST = 1, 2, 4


def next_step(path: Path) -> int:
    """One past the `_step` of the last whole row; 0 if there is none."""
    blocks = path.stat().st_size // _BLOCK_BYTES if path.exists() else -1
    tail = 1
    while blocks >= 0:
        parsed = map(Record.FromString, records(path, max(0, blocks - tail)))
        steps = [record.history.step.num for record in parsed if record.HasField("history")]
        if steps or tail >= blocks:
            return int(max(steps, default=-1)) + 1
        tail *= 8
    return 0


def records(path: Path, first_block: int = 0) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(first_block * _BLOCK_BYTES)
        position = 0 if first_block else _FILE_HEADER_BYTES
        record: bytes | None = None
        while block := file.read(_BLOCK_BYTES):
            while position + _FRAGMENT.size <= len(block):
                _, length, part = _FRAGMENT.unpack_from(block, position)
                position += _FRAGMENT.size + length
                if position > len(block):
                    return
                if part in (_WHOLE, _FIRST):
                    record = b""
                if record is not None:
                    record += block[position - length : position]
                    if part in (_WHOLE, _LAST):
                        yield record
                        record = None
            position = 0
