"""Keeps rows within W&B's limits, past which wandb drops a whole row."""

import json
import math
from collections.abc import Collection
from typing import Any, NamedTuple

from tbshim._base.plain import MAX_VALUE_BYTES
from tbshim._base.records import Media
from tbshim._upload.protocols import LeftOut
from tbshim._upload.rows.grouping import Row

_MAX_ROW_BYTES = 9_000_000  # W&B's limit is about 10 MB, and the stamp and wandb add to it
_MAX_TABLE_ROWS = 10_000  # wandb cuts a logged table there
_MAX_TABLE_CELLS = 250_000  # wandb checks each cell in Python, which then takes seconds
_NUMBER_BYTES = 32  # the longest float as JSON, with its punctuation
_MEDIA_BYTES = 25_000  # the largest histogram; other media leave only a reference in the row


class PastLimit(ValueError):
    """A value is larger than W&B takes."""


class FittedRow(NamedTuple):
    """The rows to send in the place of one, and the values that none of them could take."""

    parts: list[Row]
    left_out: list[LeftOut]


def check_table(shape: tuple[int, ...]) -> None:
    """Raise PastLimit if a table of this shape is too large."""
    if shape[0] > _MAX_TABLE_ROWS or math.prod(shape) > _MAX_TABLE_CELLS:
        limit = f"{_MAX_TABLE_ROWS:,} rows and {_MAX_TABLE_CELLS:,} cells"
        raise PastLimit(f"a table takes {limit}; this has shape {shape}")


def fit(row: Row, axes: Collection[str]) -> FittedRow:
    """Leave out a row's oversized values, and split it if it is still too large.

    Every part gets the values named in `axes`. The last part gets the row's stamp.
    """
    values = row.values
    sizes = {name: _size(value) for name, value in values.items() if type(value) is not float}
    if sum(map(len, values)) + _NUMBER_BYTES * len(values) + sum(sizes.values()) <= MAX_VALUE_BYTES:
        return FittedRow([row], [])
    x_values = {name: values[name] for name in axes if name in values}
    parts = [Row(row.step, row.walltime, dict(x_values))]
    left_out = []
    room = _MAX_ROW_BYTES
    for name, value in values.items():
        size = len(json.dumps(name)) + _NUMBER_BYTES + sizes.get(name, 0)
        if size > MAX_VALUE_BYTES:
            error = PastLimit(f"it is {size:,} bytes, past the 1 MB limit")
            left_out.append(LeftOut(row, name, error))
            continue
        if size > room:
            parts.append(Row(row.step, row.walltime, dict(x_values)))
            room = _MAX_ROW_BYTES
        parts[-1].values[name] = value
        room -= size
    parts[-1].stamp = row.stamp
    row.stamp.left_out += len(left_out)
    parts[-1].names_with_step = row.names_with_step
    return FittedRow(parts, left_out)


def _size(value: Any) -> int:
    if isinstance(value, Media):
        return min(value.size, _MEDIA_BYTES)
    try:
        return len(json.dumps(value, skipkeys=True, default=lambda _: ""))
    except (ValueError, RecursionError):
        return 0  # wandb will refuse it, and that is reported
