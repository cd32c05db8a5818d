"""Reads an offline run's files, since wandb does not say what such a run holds."""

import glob
import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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


def rows(path: Path, start: int, stop: int) -> Iterator[dict[str, Any]]:
    """From every part of the run that has this file as one."""
    for part in path.parent.parent.glob(f"offline-run-*/{glob.escape(path.name)}"):
        for record in map(Record.FromString, records(part)):
            if record.HasField("history") and start <= record.history.step.num < stop:
                row: dict[str, Any] = {}
                for item in record.history.item:
                    name, *nested = item.nested_key or [item.key]
                    row[name] = {} if nested else json.loads(item.value_json)
                yield row


def records(path: Path, first_block: int = 0) -> Iterator[bytes]:
    """Up to the first that a crash has torn."""
    with path.open("rb") as file:
        file.seek(first_block * _BLOCK_BYTES)
        position = 0 if first_block else _FILE_HEADER_BYTES
        record: bytes | None = None
        while block := file.read(_BLOCK_BYTES):
            while position + _FRAGMENT.size <= len(block):
                checksum, length, part = _FRAGMENT.unpack_from(block, position)
                position += _FRAGMENT.size + length
                if zlib.crc32(block[position - length - 1 : position]) != checksum:
                    return
                if part in (_WHOLE, _FIRST):
                    record = b""
                if record is not None:
                    record += block[position - length : position]
                    if part in (_WHOLE, _LAST):
                        yield record
                        record = None
            position = 0
