"""Works out what a run already has, each time that the uploader has connected to it.

The server's row count is the one figure that is always fresh. It says how many rows have arrived
since the last confirmation. Those rows are read back, and compared with the ledger.
"""

import heapq
import math
import time
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._upload.checkpoint import Checkpoint
from tbshim._upload.client import Connection, RunUnreadable, UploadStopped
from tbshim._upload.comparison import Comparison, compare, within_journals
from tbshim._upload.ledger import LedgerEntry
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_record import Confirmed
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.value_match import match_points

# Rows can be counted before they can be read. That is thought to last seconds, if it happens.
_READ_ATTEMPTS = 4
_READ_PAUSE_SECONDS = 2


class ResumePoint(NamedTuple):
    """What the run has."""

    checkpoint: Checkpoint  # of the whole ledger
    next_step: int  # for the next row
    lost_rows: int  # that were in the ledger, and had not arrived
    is_confirmed: bool  # the server has said so, as opposed to wandb or the ledger itself
    server_rows: int | None  # how many rows it has in all, if that is known
    is_in_doubt: bool  # the ledger may be wrong, and the server could not say


class _Finding(NamedTuple):
    """How the run differs from the ledger's entries after `start`."""

    start: Checkpoint
    comparison: Comparison
    is_confirmed: bool = False
    server_rows: int | None = None
    is_in_doubt: bool = False


class Resumption:
    """Makes the ledger say what the run has, no more and no less.

    With `verify`, the whole run is read back. `may_have_live_rows` says whether this uploader has
    been connected before, so that the run may have points of the streams that are live.
    """

    def __init__(
        self,
        lease: RunLease,
        streams: RunStreams,
        connection: Connection,
        verify: bool,
        may_have_live_rows: bool,
        reporter: Reporter,
    ) -> None:
        self._lease = lease
        self._ledger = lease.ledger
        self._history = lease.record.upload
        self._streams = streams
        self._connection = connection
        self._verify = verify
        self._may_have_live_rows = may_have_live_rows
        self._reporter = reporter
        self._journal_ends = streams.torn_journal_ends()

    def run(self) -> ResumePoint:
        """Raises OSError, and with `verify` UploadStopped if the run cannot be read back."""
        self._ledger.flush()
        info = self._connection.info
        try:
            if info.offline_file or info.is_shared or info.is_continued:
                return self._mend_ledger(self._find_without_server())
            return self._mend_ledger(self._find_on_server())
        except RunUnreadable as error:
            if self._verify:
                raise UploadStopped(str(error)) from error
            return self._mend_ledger(self._guess(error))

    def _find_without_server(self) -> _Finding:
        """Go by wandb's word, and where wandb cannot tell, by the ledger's."""
        info = self._connection.info
        next_step = max(info.next_step, self._history.steps_in_run)
        if not info.sees_all_rows:
            next_step = max(next_step, self._lease.checkpoints.below(math.inf).sent.next_step)
        start = self._lease.checkpoints.below(next_step)
        is_ledger_short = start.sent.next_step < info.next_step and not info.is_continued
        if self._verify or is_ledger_short or self._goes_past_a_journal(start):
            # The rows that are online cannot be seen from here, and are not missing for that.
            comparison = Comparison.up_to(next_step)
            comparison.unknown = self._read_back(Checkpoint(), first_step=0).unknown
            return _Finding(Checkpoint(), comparison)
        return _Finding(start, Comparison.up_to(next_step))

    def _find_on_server(self) -> _Finding:
        server_rows = self._connection.count_rows()
        if self._history.confirmed.server_rows is None and not (self._verify or self._journal_ends):
            # As in a folder of an earlier format. If the counts agree, no row need be read.
            whole = self._lease.checkpoints.below(math.inf)
            if whole.sent.rows == server_rows:
                return _Finding(whole, Comparison.up_to(whole.sent.next_step), True, server_rows)
        known, start = self._confirmed_part(server_rows)
        finding = self._find_new_rows(known, start, server_rows)
        if finding is None and known.next_step > 0:  # someone may have added rows before that
            finding = self._find_new_rows(Confirmed(), Checkpoint(), server_rows)
        if finding is None:
            raise RunUnreadable("W&B does not return all of the run's rows yet")
        return finding

    def _confirmed_part(self, server_rows: int) -> tuple[Confirmed, Checkpoint]:
        """Return what was last confirmed and its checkpoint, or nothing if that no longer holds."""
        known = self._history.confirmed
        if self._verify or known.server_rows is None or server_rows < known.server_rows:
            return Confirmed(), Checkpoint()
        start = self._lease.checkpoints.below(known.next_step)
        if start.sent.rows != known.ledger_rows or self._goes_past_a_journal(start):
            return Confirmed(), Checkpoint()
        return known, start

    def _find_new_rows(
        self, known: Confirmed, start: Checkpoint, server_rows: int
    ) -> _Finding | None:
        """Return None if the server shows fewer rows than it has counted, and keeps doing so."""
        old_rows = known.server_rows or 0
        new_rows = server_rows - old_rows
        if new_rows == 0:
            return _Finding(start, Comparison.up_to(known.next_step), True, server_rows)
        for _ in range(_READ_ATTEMPTS):
            try:
                comparison = self._read_back(start, known.next_step)
            except RunUnreadable:
                if counted := self._count_on(start, new_rows):
                    return _Finding(start, counted, True, server_rows)
                raise
            if comparison.rows_read >= new_rows:
                return _Finding(start, comparison, True, old_rows + comparison.rows_read)
            is_only_late = not (comparison.has_hole or comparison.foreign_rows)
            if is_only_late and (counted := self._count_on(start, new_rows)):
                return _Finding(start, counted, True, server_rows)
            time.sleep(_READ_PAUSE_SECONDS)
        return None

    def _read_back(self, start: Checkpoint, first_step: int) -> Comparison:
        return compare(
            self._entries_after(start), self._connection.read_rows(first_step), first_step
        )

    def _count_on(self, start: Checkpoint, new_rows: int) -> Comparison | None:
        """Rows arrive in order, so the new ones are the ledger's next. None if they cannot be."""
        end = start.advance(self._ledger, max_rows=start.sent.rows + new_rows)
        may_have_hole = self._verify or self._history.was_offline or self._journal_ends
        if may_have_hole or end.sent.rows < start.sent.rows + new_rows:
            return None
        return Comparison.up_to(end.sent.next_step)

    def _guess(self, error: RunUnreadable) -> _Finding:
        """Without the server's answer, go by the ledger: a hole can be filled later, but a second
        copy of a row cannot be taken back.

        wandb resumes at a `_step` no lower than the row count. If the ledger has as many rows
        below that `_step`, the run can have no others.
        """
        resumed_at = self._connection.info.next_step
        start = self._lease.checkpoints.below(resumed_at)
        if start.sent.rows == resumed_at and not self._history.was_offline:
            return _Finding(start, Comparison.up_to(resumed_at))
        whole = self._lease.checkpoints.below(math.inf)
        has_unconfirmed_rows = whole.sent.rows > self._history.confirmed.ledger_rows
        is_in_doubt = has_unconfirmed_rows or whole.sent.next_step < resumed_at
        if is_in_doubt:
            self._reporter.failure("cannot tell which rows W&B has; run tbshim sync later", error)
        next_step = max(resumed_at, whole.sent.next_step, self._history.steps_in_run)
        return _Finding(whole, Comparison.up_to(next_step), is_in_doubt=is_in_doubt)

    def _entries_after(self, start: Checkpoint) -> Iterator[LedgerEntry]:
        return within_journals(self._ledger.entries(start.offset), self._journal_ends)

    def _goes_past_a_journal(self, checkpoint: Checkpoint) -> bool:
        return any(checkpoint.sent.end_of(name) > end for name, end in self._journal_ends.items())

    def _mend_ledger(self, finding: _Finding) -> ResumePoint:
        """Remove the entries of missing rows, and add entries for rows of ours that have none.

        Raises RunUnreadable, and then leaves the ledger as it was.
        """
        start = finding.start
        comparison = finding.comparison
        sent = start.sent.copy()
        first_change = math.inf
        lost_rows = 0
        for entry in self._ledger.entries(start.offset):
            if self._keeps(entry, comparison):
                entry.add_to(sent)
            else:
                first_change = min(first_change, entry.start)
                lost_rows += entry.is_row
        found = self._entries_for_unknown_rows(comparison, sent)
        if found:
            first_change = start.offset
        if first_change < math.inf:
            self._rewrite(start, int(first_change), comparison, found)
        whole = start.advance(self._ledger)
        next_step = max(comparison.next_step, whole.sent.next_step, self._connection.info.next_step)
        server_rows = finding.server_rows
        if self._connection.info.is_joined and self._connection.info.next_step < next_step:
            # wandb has resumed too early, so the program's own rows may come in among old ones.
            server_rows = None
        return ResumePoint(
            whole, next_step, lost_rows, finding.is_confirmed, server_rows, finding.is_in_doubt
        )

    def _keeps(self, entry: LedgerEntry, comparison: Comparison) -> bool:
        return comparison.keeps(entry) and any(within_journals([entry], self._journal_ends))

    def _entries_for_unknown_rows(
        self, comparison: Comparison, sent: SentRanges
    ) -> list[LedgerEntry]:
        """The run has such rows if a crash has cut the ledger or a journal short."""
        return match_points(
            self._streams,
            sent.copy(self._streams.current_pass),
            comparison.unknown,
            self._connection.read_rows,
            wanted=lambda stream: stream.cache is None or self._may_have_live_rows,
        )

    def _rewrite(
        self, start: Checkpoint, offset: int, comparison: Comparison, found: list[LedgerEntry]
    ) -> None:
        if start.offset == 0:
            self._lease.checkpoints.remove()
        kept = (entry for entry in self._ledger.entries(offset) if self._keeps(entry, comparison))
        merged = heapq.merge(kept, found, key=attrgetter("step"))
        self._ledger.replace_from(offset, _not_after(merged, comparison.next_step - 1))


def _not_after(entries: Iterator[LedgerEntry], last_step: int) -> Iterator[LedgerEntry]:
    """An entry without a row may have followed one that is gone, and takes an earlier step."""
    for entry in entries:
        entry.step = min(entry.step, last_step)
        yield entry
