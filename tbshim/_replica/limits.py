"""Keeps rows within W&B's limits, past which wandb drops a whole row."""

import json
import math
from collections.abc import Callable, Collection
from typing import Any

from tbshim._base.guard import Reporter
from tbshim._base.plain import MAX_VALUE_BYTES
from tbshim._base.records import Media
from tbshim._replica.rows import Row

_MAX_ROW_BYTES = 9_000_000
_MAX_TABLE_ROWS, _MAX_TABLE_CELLS = 10_000, 250_000
_NUMBER_BYTES = 32
_MEDIA_BYTES = 25_000  # the largest histogram; other media leave only a reference in the row


class PastLimit(ValueError):
    pass


def check_table(shape: tuple[int, ...]) -> None:
    if shape[0] > _MAX_TABLE_ROWS or math.prod(shape) > _MAX_TABLE_CELLS:
        limit = f"{_MAX_TABLE_ROWS:,} rows and {_MAX_TABLE_CELLS:,} cells"
        raise PastLimit(f"a table takes {limit}; this has shape {shape}")


def fit(
    row: Row,
    axes: Collection[str],
    refuse: Callable[[Row, str, Exception], None],
    reporter: Reporter,
) -> list[Row]:
    """The row without its oversized values, split if it is still too large."""
    values = row.values
    sizes = {name: _size(value) for name, value in values.items() if type(value) is not float}
    if sum(map(len, values)) + _NUMBER_BYTES * len(values) + sum(sizes.values()) <= MAX_VALUE_BYTES:
        return [row]
    shared = {name: values[name] for name in axes if name in values}
    parts, room = [Row(row.step, row.walltime, dict(shared))], _MAX_ROW_BYTES
    for name, value in values.items():
        size = len(json.dumps(name)) + _NUMBER_BYTES + sizes.get(name, 0)
        if size > MAX_VALUE_BYTES:
            refuse(row, name, PastLimit(f"it is {size:,} bytes, past the 1 MB limit"))
            continue
        if size > room:
            reporter.once("row", f"step {row.step} is past W&B's 10 MB limit; its row is split")
            parts.append(Row(row.step, row.walltime, dict(shared)))
            room = _MAX_ROW_BYTES
        parts[-1].values[name] = value
        room -= size
    parts[-1].spans, parts[-1].marks = row.spans, row.marks
    return parts


def _size(value: Any) -> int:
    if isinstance(value, Media):
        return min(value.size, _MEDIA_BYTES)
    try:
        return len(json.dumps(value, skipkeys=True, default=lambda _: ""))
    except (ValueError, RecursionError):
        return 0  # wandb will refuse it, and that is reported
