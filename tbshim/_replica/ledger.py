"""Records which bytes of the event files went into which W&B row.

W&B tells a resumed run its next free `_step`. Every row from that step on never arrived, so
the ledger, cut there, says exactly what the run lacks.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

from tbshim._replica.rows import Row


class Coverage:
    """The byte ranges of one file that W&B holds. Ranges that touch are merged."""

    def __init__(self) -> None:
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def add(self, start: int, end: int) -> None:
        if end > self._end_of.get(start, start):
            start, end = self._start_of.pop(start, start), self._end_of.pop(end, end)
            self._end_of[start], self._start_of[end] = end, start

    def gaps(self, position: int, size: int) -> Iterator[tuple[int, int]]:
        """The uncovered ranges between `position` and `size`."""
        for start, end in [*sorted(self._end_of.items()), (size, size)]:
            if position < min(start, size):
                yield position, min(start, size)
            position = max(position, end)


class Ledger:
    """One JSON line per row: `[_step, points, [[event file, start, end], ...]]`."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.covered: dict[str, Coverage] = defaultdict(Coverage)  # as of the last `rewind`

    def append(self, rows: list[Row]) -> None:
        """Call before the rows are logged: `rewind` can undo a line, but not invent one."""
        lines = [json.dumps([row.number, row.points, row.spans]) for row in rows]
        self.file.write("\n".join(["", *lines]).encode())  # the first newline ends a torn line

    def next_step(self) -> int:
        return max((step + 1 for _, step, _, _ in self._lines()), default=0)

    def rewind(self, next_step: int) -> int:
        """Forget the rows from `next_step` on, and return how many points they held."""
        self.covered.clear()
        cut, forgotten = None, 0
        for offset, step, points, spans in self._lines():
            if cut is None and max(step, 0) < next_step:
                for file, start, end in spans:
                    self.covered[file].add(start, end)
            else:
                cut, forgotten = offset if cut is None else cut, forgotten + points
        if cut is not None:
            self.file.truncate(cut)
        return forgotten

    def _lines(self) -> Iterator[tuple[int, int, int, Any]]:
        offset = self.file.seek(0)
        with open(self.file.fileno(), "rb", closefd=False) as buffered:
            for line in buffered:
                try:
                    step, points, spans = json.loads(line)
                except (ValueError, TypeError):
                    pass  # torn by a kill or a full disk
                else:
                    yield offset, step, points, spans
                offset += len(line)
