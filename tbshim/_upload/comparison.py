"""Compares a ledger with the rows that its run really has, row by row."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tbshim._base.pace import paced
from tbshim._upload.ledger import LedgerEntry
from tbshim._upload.sent_ranges import Ranges
from tbshim._upload.tag_mapping import STEP_AXIS

_NO_END = sys.maxsize


@dataclass
class Comparison:
    """How a run differs from its ledger. The ranges are of `_step`."""

    next_step: int  # one past the run's last row
    missing: Ranges = field(default_factory=Ranges)  # the ledger's rows in these are not in the run
    unknown: Ranges = field(default_factory=Ranges)  # rows that may be ours, and have no entry
    rows_read: int = 0
    foreign_rows: int = 0  # of those, the ones that have no entry

    @classmethod
    def up_to(cls, next_step: int) -> "Comparison":
        """Return the comparison for a run that is known to have just the rows below a `_step`."""
        comparison = cls(next_step)
        comparison.missing.add(next_step, _NO_END)
        return comparison

    @property
    def has_hole(self) -> bool:
        """Whether a row is missing although a later one is there."""
        return self.missing.overlaps(0, self.next_step)

    def keeps(self, entry: LedgerEntry) -> bool:
        """Return whether an entry is still true."""
        if entry.is_row:
            return entry.step not in self.missing
        if entry.refused_in is not None:
            return entry.refused_in not in self.missing
        return bool(entry.refused) or max(entry.step, 0) < self.next_step


def compare(
    entries: Iterable[LedgerEntry], rows: Iterable[Mapping[str, Any]], first_step: int
) -> Comparison:
    """Compare the entries and the rows from a `_step` on. Both come in the order of their steps."""
    comparison = Comparison(next_step=first_step)
    row_entries = (entry for entry in entries if entry.is_row)
    entry = next(row_entries, None)
    gap_start = first_step  # a range starts where the last row ended, so that neighbours merge
    for row in paced(rows):
        step = int(row["_step"])
        comparison.rows_read += 1
        while entry and entry.step < step:
            comparison.missing.add(min(gap_start, entry.step), entry.step + 1)
            entry = next(row_entries, None)
        if entry and entry.step == step and _is_row_of(entry, row):
            entry = next(row_entries, None)
            gap_start = step + 1
        else:
            comparison.foreign_rows += 1
            if STEP_AXIS in row:  # each of our rows has that
                comparison.unknown.add(min(comparison.next_step, step), step + 1)
        comparison.next_step = step + 1
    if entry:
        comparison.missing.add(entry.step, _NO_END)
    return comparison


def within_journals(
    entries: Iterable[LedgerEntry], journal_ends: Mapping[str, int]
) -> Iterator[LedgerEntry]:
    """Leave out the entries for positions that a torn journal no longer has."""
    for entry in entries:
        if not any(span.end > journal_ends.get(span.stream, span.end) for span in entry.spans):
            yield entry


def _is_row_of(entry: LedgerEntry, row: Mapping[str, Any]) -> bool:
    """Someone else may have logged a row under the `_step` of one of ours that was lost."""
    training_step = row.get(STEP_AXIS)
    if not isinstance(training_step, int | float):
        return False
    return entry.training_step is None or float(training_step) == float(entry.training_step)
