"""Keeps rows within W&B's limits, past which wandb drops a whole row."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

from tbshim._base.guard import Reporter
from tbshim._base.plain import MAX_VALUE_BYTES
from tbshim._base.records import Media, Tally
from tbshim._replica.rows import Row

_MAX_ROW_BYTES = 9_000_000
_NUMBER_BYTES = 32
_MEDIA_BYTES_IN_ROW = 25_000  # the largest histogram; other media leave only a reference


def fit(row: Row, axes: Collection[str], tally: Tally, reporter: Reporter) -> list[Row]:
    """The row without its oversized values, split if it is still too large. Sets `size`."""
    values = row.values
    sizes = {name: _size(value) for name, value in values.items() if type(value) is not float}
    row.size = sum(map(len, values)) + _NUMBER_BYTES * len(values) + sum(sizes.values())
    if row.size <= MAX_VALUE_BYTES:
        return [row]
    shared = {name: values[name] for name in axes if name in values}
    parts, room = [Row(row.step, row.walltime, dict(shared))], _MAX_ROW_BYTES
    for name, value in values.items():
        held = len(json.dumps(name)) + _NUMBER_BYTES + sizes.get(name, 0)
        size = min(held, _MEDIA_BYTES_IN_ROW) if isinstance(value, Media) else held
        if size > MAX_VALUE_BYTES:
            message = (
                f"{name[:200]!r} is left out of W&B: it is {size:,} bytes, past the 1 MB limit"
            )
            reporter.once(("size", name), message)
            row.points -= 1
            tally.lost += 1
            continue
        if size > room:
            reporter.once(
                "row size", f"step {row.step} is past W&B's 10 MB limit; its row is split"
            )
            parts.append(Row(row.step, row.walltime, dict(shared)))
            room = _MAX_ROW_BYTES
        parts[-1].values[name] = value
        parts[-1].size += held
        room -= size
    parts[-1].points, parts[-1].spans = row.points, row.spans
    return parts


def _size(value: Any) -> int:
    if isinstance(value, Media):
        return value.size
    try:
        return len(json.dumps(value, skipkeys=True, default=lambda _: ""))
    except (ValueError, RecursionError):
        return 0  # wandb will refuse it, and that is reported
