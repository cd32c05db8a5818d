"""Reads an offline run's files, since wandb does not say what such a run holds.

A file is a short header and then a LevelDB log: blocks of fragments, which join up to records.
The format is not public. Each function raises RunUnreadable for anything that it does not know.
"""

import glob
import heapq
import json
import struct
import zlib
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from tbshim._upload.client import RunUnreadable
from tbshim._wandb import compat

_FILE_HEADER = b":W&B\xe1\xbe\x00"  # a name, a magic number and the version
_FRAGMENT_HEADER = struct.Struct("<IHB")  # checksum, length and type
_BLOCK_BYTES = 32 * 1024
_WHOLE = 1
_FIRST = 2
_MIDDLE = 3
_LAST = 4
# The last row is usually in the last block. If not, each further look goes back this much further.
_LOOK_BACK_FACTOR = 8


def next_step(path: Path) -> int:
    """Return one past the `_step` of the last whole row; 0 if there is none."""
    if not path.exists():
        return 0
    blocks = path.stat().st_size // _BLOCK_BYTES
    look_back = 1
    while True:
        records = read_records(path, first_block=max(0, blocks - look_back))
        steps = [record.history.step.num for record in records if record.HasField("history")]
        if steps or look_back >= blocks:
            return int(max(steps, default=-1)) + 1
        look_back *= _LOOK_BACK_FACTOR


def read_rows(path: Path, start: int) -> Iterator[dict[str, Any]]:
    """Yield the rows from a `_step` on, from every part of the run that this file belongs to."""
    parts = path.parent.parent.glob(f"offline-run-*/{glob.escape(path.name)}")
    by_part = [_rows_of_part(part, start) for part in parts]
    return iter(heapq.merge(*by_part, key=itemgetter("_step")))


def _rows_of_part(path: Path, start: int) -> Iterator[dict[str, Any]]:
    for record in read_records(path):
        if record.HasField("history") and record.history.step.num >= start:
            yield _row_of(record.history) | {"_step": record.history.step.num}


def read_records(path: Path, first_block: int = 0) -> Iterator[Any]:
    """Yield wandb's `Record` protos, up to the first that a crash has torn."""
    try:
        parse = compat.record_parser()
        for data in _joined_fragments(path, first_block):
            record = parse(data)
            if record.WhichOneof("record_type") is None:
                raise RunUnreadable(f"{path} has a kind of record that this wandb does not know")
            yield record
    except (DecodeError, compat.MissingPart) as error:
        raise RunUnreadable(f"cannot read {path}: {error}") from error


def _row_of(history: Any) -> dict[str, Any]:
    """Of a nested value, only the name is kept."""
    row: dict[str, Any] = {}
    for item in history.item:
        name, *nested = item.nested_key or [item.key]
        if nested:
            row[name] = {}
        else:
            row[name] = json.loads(item.value_json)
    return row


def _joined_fragments(path: Path, first_block: int) -> Iterator[bytes]:
    record: bytes | None = None  # None until the start of a record has been seen
    for kind, data in _fragments(path, first_block):
        if kind not in (_WHOLE, _FIRST, _MIDDLE, _LAST):
            raise RunUnreadable(f"{path} has fragments of the unknown type {kind}")
        if kind in (_WHOLE, _FIRST):
            record = b""
        if record is not None:
            record += data
            if kind in (_WHOLE, _LAST):
                yield record
                record = None


def _fragments(path: Path, first_block: int) -> Iterator[tuple[int, bytes]]:
    """Yield each fragment's type and data."""
    with path.open("rb") as file:
        header = file.read(len(_FILE_HEADER))
        if not _FILE_HEADER.startswith(header.rstrip(b"\0")):  # a crash may have torn it
            raise RunUnreadable(f"{path} has the unknown header {header!r}")
        file.seek(first_block * _BLOCK_BYTES)
        position = max(0, len(_FILE_HEADER) - file.tell())
        while block := file.read(_BLOCK_BYTES):
            while position + _FRAGMENT_HEADER.size <= len(block):
                checksum, length, kind = _FRAGMENT_HEADER.unpack_from(block, position)
                start = position + _FRAGMENT_HEADER.size
                position = start + length
                if zlib.crc32(block[start - 1 : position]) != checksum:  # it covers the type too
                    return
                yield kind, block[start:position]
            position = 0
