"""Reads a run's rows back from the server, and adds up their stamps."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tbshim._base.threads.pace import paced
from tbshim._upload.protocols import PAGE_ROWS, RunPath, RunUnreadable, Server
from tbshim._upload.rows.stamps import STAMP_KEY, Stamp
from tbshim._upload.rows.tag_mapping import STEP_AXIS
from tbshim._upload.state.notes import Checkpoint

# A range with one row too many may come back with every second row.
_MAY_BE_SAMPLED = PAGE_ROWS // 2
_ROWS_AIMED_AT = 400  # where steps are sparse: safely below that
_NARROWING = 32  # of a sampled range; twice that brings a million rows down to one page
# The server fetches every row of a range before it samples them, so a range grows only so fast.
_WIDENING = 16
_MAX_WIDTH = 2**48
_STEP_LIMIT = 2**53  # every `_step` is below this

ServerRow = Mapping[str, Any]


def read_rows(
    server: Server, run: RunPath, start: int, rows: int, stop: int, may_go_on: bool = False
) -> Iterator[ServerRow]:
    """Yield so many rows from a `_step` on, in order; fewer if the server does not show them yet.

    They are expected below the `_step` `stop`, and looked for beyond it only if they `may_go_on`.
    Raises RunUnreadable.
    """
    limit = _STEP_LIMIT if may_go_on else stop
    width = (stop - start) * _ROWS_AIMED_AT // max(_ROWS_AIMED_AT, rows)
    while rows > 0 and start < limit:
        width = min(max(width, PAGE_ROWS), _MAX_WIDTH)
        page = server.read_page(run, start, min(start + width, limit))
        if width > PAGE_ROWS and len(page) >= _MAY_BE_SAMPLED:
            width = min(width // 2, page[len(page) // _NARROWING]["_step"] - start)
            continue
        yield from page[:rows]
        rows -= len(page)
        start += width
        width = min(width * _WIDENING, width * _ROWS_AIMED_AT // max(1, len(page)))


@dataclass(frozen=True)
class History:
    """One run's rows on the server. Its methods raise RunUnreadable.

    `stamp_without_key` is asked for the stamp of each row that does not carry one.
    """

    server: Server
    run: RunPath
    stamp_without_key: Callable[[ServerRow], Stamp | None]

    def count(self) -> int | None:
        """Return how many rows the server counts, or None if it has no such run."""
        return self.server.count_rows(self.run)

    def read_on(
        self, known: Checkpoint, count: int, expected: Checkpoint, may_go_on: bool = False
    ) -> Checkpoint:
        """Return the sum of the run's first `count` rows, or of as many as the server shows.

        Only the rows after `known` are read, unless the run has changed below it. No row past the
        last of `expected` is looked for, unless the run `may_go_on`.
        """
        if count == known.rows:
            return known
        if known.rows == 0 or count < known.rows:
            known = Checkpoint()
            rows = read_rows(self.server, self.run, 0, count, expected.next_step, may_go_on)
            return self._add_up(known, rows, expected)
        # With the last known row, to see that nobody has cut the run or written over it.
        start = known.next_step - 1
        wanted = count - known.rows + 1
        rows = read_rows(self.server, self.run, start, wanted, expected.next_step, may_go_on)
        first = next(rows, None)
        if first is None and not may_go_on:
            return known
        if first and self._is_last_row_of(known, first):
            further = self._add_up(known, rows, expected)
            if further.rows == count or not may_go_on:
                return further
        return self.read_on(Checkpoint(), count, expected, may_go_on)

    def read_up_to(self, last_step: int) -> Checkpoint:
        """Return the sum of the rows up to a `_step`, which is what a rewind to it leaves."""
        rows = read_rows(self.server, self.run, 0, last_step + 1, last_step + 1)
        return self._add_up(Checkpoint(), rows, Checkpoint())

    def _add_up(
        self, known: Checkpoint, rows: Iterator[ServerRow], expected: Checkpoint
    ) -> Checkpoint:
        further = known.copy()
        last_expected = None  # the last row that lies where ours should
        for row in paced(rows):
            step = row.get(STEP_AXIS)
            step = int(step) if isinstance(step, int | float) and step - step == 0 else None
            further.add(int(row["_step"]), self._stamp_of(row), step)
            if row["_step"] < expected.next_step:
                last_expected = row
        has_no_stamp = further.own_rows == known.own_rows < expected.own_rows
        if has_no_stamp and last_expected and _seems_ours(last_expected, expected):
            raise RunUnreadable(f"W&B returns our rows without their key {STAMP_KEY}")
        return further

    def _stamp_of(self, row: ServerRow) -> Stamp | None:
        return Stamp.from_text(row.get(STAMP_KEY)) or self.stamp_without_key(row)

    def _is_last_row_of(self, known: Checkpoint, row: ServerRow) -> bool:
        stamp = self._stamp_of(row)
        spans = stamp.spans if stamp else []
        return row["_step"] == known.next_step - 1 and spans == known.last_spans


def _seems_ours(row: ServerRow, expected: Checkpoint) -> bool:
    """A program may log `global_step` too, so that alone says it only where no program has."""
    if row["_step"] == expected.next_step - 1:
        return STEP_AXIS in row and row[STEP_AXIS] == expected.last_step
    return STEP_AXIS in row and expected.rows == expected.own_rows
