"""Reads a run's rows back from the server, and adds up their stamps."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tbshim._upload.protocols import PAGE_ROWS, RunPath, RunUnreadable, Server
from tbshim._upload.rows.stamps import STAMP_KEY, Stamp
from tbshim._upload.rows.tag_mapping import step_of
from tbshim._upload.state.notes import Checkpoint

# A range with one row too many may come back with every second row.
_MAY_BE_SAMPLED = PAGE_ROWS // 2
_ROWS_AIMED_AT = 400  # where steps are sparse: safely below that
_NARROWING = 32  # of a sampled range; twice that brings a million rows down to one page
# The server fetches every row of a range before it samples them, so a range grows only so fast.
_WIDENING = 16
STEP_LIMIT = 2**53  # every `_step` is below this

ServerRow = Mapping[str, Any]


def read_rows(
    server: Server, run: RunPath, steps: range, rows: int, search_until: int = 0
) -> Iterator[ServerRow]:
    """Yield the rows of a range of `_step`s, in order. Raises RunUnreadable.

    `rows` is about how many to expect. If the range has fewer, the search goes on past it, until
    so many have been found and a page is empty, or up to the `_step` `search_until`.
    """
    start = steps.start
    width = (steps.stop - start) * _ROWS_AIMED_AT // max(_ROWS_AIMED_AT, rows)
    may_have_more = False
    while start < steps.stop or (start < search_until and (rows > 0 or may_have_more)):
        width = max(width, PAGE_ROWS)
        end = min(start + width, steps.stop if start < steps.stop else search_until)
        page = server.read_page(run, start, end)
        if end - start > PAGE_ROWS and len(page) >= _MAY_BE_SAMPLED:
            width = min(width // 2, int(page[len(page) // _NARROWING]["_step"]) - start)
            continue
        yield from page
        rows -= len(page)
        may_have_more = bool(page) and end > steps.stop
        start = end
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
        self, known: Checkpoint, count: int, expected: Checkpoint, is_settled: bool = False
    ) -> Checkpoint:
        """Return `known` with the later rows added; all are read if the run has changed below it.

        While rows are arriving, no more are taken than the server counts. Once the count
        `is_settled` it is only a hint, and the range of `expected` is read to its end.
        """
        if count == known.rows and not (is_settled and known.next_step < expected.next_step):
            return known
        if known.rows == 0 or count < known.rows:
            return self._add_up(
                Checkpoint(), self._rows(0, count, count, expected, is_settled), expected
            )
        # With the last known row, to see that nobody has cut the run or written over it.
        rows = self._rows(known.next_step - 1, count - known.rows + 1, count, expected, is_settled)
        first = next(rows, None)
        if first is None and not is_settled:
            return known
        if first and self._is_last_row_of(known, first):
            return self._add_up(known, rows, expected)
        return self.read_on(Checkpoint(), count, expected, is_settled)

    def read_up_to(self, last_step: int) -> Checkpoint:
        """Return the sum of the rows up to a `_step`, which is what a rewind to it leaves."""
        rows = read_rows(self.server, self.run, range(last_step + 1), last_step + 1)
        return self._add_up(Checkpoint(), rows, Checkpoint())

    def _rows(
        self, start: int, wanted: int, count: int, expected: Checkpoint, is_settled: bool
    ) -> Iterator[ServerRow]:
        steps = range(start, expected.next_step)
        if not is_settled:
            return itertools.islice(read_rows(self.server, self.run, steps, wanted), wanted)
        # Rows that others have added may be anywhere. Ours that were sent again come right after.
        until = STEP_LIMIT if count > expected.rows else expected.next_step + PAGE_ROWS
        return read_rows(self.server, self.run, steps, wanted, until)

    def _add_up(
        self, known: Checkpoint, rows: Iterator[ServerRow], expected: Checkpoint
    ) -> Checkpoint:
        further = known.copy()
        last_expected = None  # the last row that lies where ours should
        for row in rows:
            step = step_of(row)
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
        return step_of(row) is not None and step_of(row) == expected.last_step
    return step_of(row) is not None and expected.rows == expected.own_rows
