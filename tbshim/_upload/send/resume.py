"""Finds out what a run has. Resuming, verifying and confirming an end all follow this one rule:

1. Let the server's row count settle, if rows may be on their way.
2. Read the rows after the checkpoint, and add their stamps to it. To verify, read them all.
   The count is only a hint: a row that cannot be read is missing.

If the server cannot be read, `assume` goes by what was handed to wandb.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from tbshim._base.threads.worker import Flag
from tbshim._folder.storage.machine import Machine
from tbshim._upload.protocols import RunUnreadable, ServerUnreachable
from tbshim._upload.state.history import History
from tbshim._upload.state.notes import BEAT_SECONDS, Checkpoint, Notes

# Of the server's lag: the first pause between two counts. Each later pause is twice as long.
_FIRST_PAUSE = 1 / 40
# The same, for the pauses before rows that are counted and cannot be read are looked for again.
_PAUSES_FOR_UNREADABLE_ROWS = (1 / 4, 3 / 4)


@dataclass
class Finding:
    """What a run has, as far as the server has said."""

    checkpoint: Checkpoint
    exists: bool = False
    has_waited: bool = False
    is_settled: bool = True  # no more rows are to be expected
    has_all_handed: bool = False  # the last row that was handed over is there
    problem: RunUnreadable | None = None  # why the server has not said it all


@dataclass(frozen=True)
class Patience:
    """How to wait for a server. `pause` waits, and returns False if there is no time for that."""

    machine: Machine
    pause: Callable[[float], bool]
    idle_count: int | None = None  # a row count at which this process has seen the run come to rest

    @classmethod
    def until(cls, stop: Flag, machine: Machine) -> "Patience":
        """Return the patience to wait for as long as it takes, unless a flag is set."""
        return cls(machine, lambda seconds: not machine.wait(stop, seconds))


def catch_up(history: History, notes: Notes, patience: Patience, verify: bool = False) -> Finding:
    """Return what the run has. Raises ServerUnreachable, and what `patience.pause` raises."""
    start = patience.machine.uptime()
    finding = Finding(Checkpoint() if verify else notes.confirmed)
    lag = history.server.max_lag
    deadline = start + seconds_on_their_way(notes, lag, patience.machine)
    try:
        count = history.count()
        finding.exists = count is not None
        is_idle = notes.state and not notes.exported and count == notes.confirmed.rows
        if not (is_idle or notes.handed or count in (None, patience.idle_count)):
            deadline = start + lag  # someone has uploaded of whom the notes say nothing
        count = count or 0
        if deadline > start:
            count = _settle(finding, history, notes, count, deadline, patience, verify)
        if finding.exists or count:
            _read_the_rest(finding, history, notes, count, patience)
        else:
            finding.checkpoint = Checkpoint()
    except ServerUnreachable:
        raise
    except RunUnreadable as error:
        finding.problem = error
        # wandb takes its offset from the count, whether or not we can read that.
        finding.is_settled = _wait_until(deadline, finding, patience)
    return finding


def assume(notes: Notes, finding: Finding | None) -> Checkpoint:
    """Return the run as it is if all that was handed over has arrived.

    This is for a run that cannot be read back. A hole can be filled later, but a second copy of a
    row cannot be taken back.
    """
    read = finding.checkpoint if finding else Checkpoint()
    assumed = max(notes.furthest, read, key=lambda checkpoint: checkpoint.own_rows).copy()
    for known in (notes.furthest, read):
        assumed.sent.add_ranges_of(known.sent)
        assumed.next_step = max(assumed.next_step, known.next_step)
    return assumed


def seconds_on_their_way(notes: Notes, lag: float, machine: Machine) -> float:
    """Return for how long the rows that the last uploader handed over may yet turn up."""
    handed = notes.handed
    if handed is None:
        return 0
    if handed.is_last or handed.alive_at is None or notes.exported:
        return lag
    dead_for = handed.alive_at.least_age(machine)
    if not handed.is_dead:  # it may have lived on until its next sign of life was overdue
        dead_for -= 2 * BEAT_SECONDS
    return max(0, lag - max(0, dead_for))


def _knows_last_row(notes: Notes) -> bool:
    return bool(notes.exported or (notes.handed and notes.handed.is_last))


def _settle(
    finding: Finding,
    history: History,
    notes: Notes,
    count: int,
    deadline: float,
    patience: Patience,
    verify: bool,
) -> int:
    """Return the count once the last row has arrived, or as it is after the deadline."""
    pause = _FIRST_PAUSE * history.server.max_lag
    while True:
        next_look = deadline
        if _knows_last_row(notes):
            if _take_last_rows(finding, history, notes, count, verify):
                return count
            next_look = min(deadline, patience.machine.uptime() + pause)
            pause *= 2
        if not _wait_until(next_look, finding, patience):
            finding.is_settled = False
            return count
        count = history.count() or 0
        if next_look >= deadline:
            _take_last_rows(finding, history, notes, count, verify)
            return count


def _read_the_rest(
    finding: Finding, history: History, notes: Notes, count: int, patience: Patience
) -> None:
    """Read the rows that the checkpoint lacks. Raises RunUnreadable if the run shows none.

    The newest rows may be counted before they can be read, so they get the server's lag to show.
    """
    expected = notes.furthest
    found = history.read_on(finding.checkpoint, count, expected, finding.is_settled)
    for share in _PAUSES_FOR_UNREADABLE_ROWS if finding.is_settled else ():
        has_newest = count <= expected.rows and found.next_step >= expected.next_step
        if found.rows >= count or has_newest:
            break
        finding.checkpoint = found
        if not patience.pause(share * history.server.max_lag):
            raise RunUnreadable("W&B does not show all of the run's rows yet")
        finding.has_waited = True
        found = history.read_on(found, count, expected, is_settled=True)
    if finding.is_settled and count and not found.rows:
        raise RunUnreadable("W&B counts the run's rows, and shows none of them")
    # With the server's own count, by which the next uploader sees that nothing has changed.
    finding.checkpoint = dataclasses.replace(found, rows=count) if finding.is_settled else found
    finding.has_all_handed = _has_last_row(found, expected)


def _take_last_rows(
    finding: Finding, history: History, notes: Notes, count: int, verify: bool
) -> bool:
    """Return whether the last row that was handed over has arrived, and so the wait is over."""
    expected = notes.furthest
    if count < expected.rows:
        return False
    handed = None if verify or notes.exported else notes.handed
    if handed and handed.is_delivered and handed.is_count_exact and count == expected.rows:
        finding.checkpoint = expected  # reading them back could tell no more
    else:
        finding.checkpoint = history.read_on(finding.checkpoint, count, expected)
        if _has_last_row(finding.checkpoint, expected):  # others may have logged after it
            finding.checkpoint = history.read_on(
                finding.checkpoint, count, expected, is_settled=True
            )
    return _has_last_row(finding.checkpoint, expected) and finding.checkpoint.rows >= count


def _has_last_row(checkpoint: Checkpoint, expected: Checkpoint) -> bool:
    return checkpoint.next_step >= expected.next_step and checkpoint.own_rows >= expected.own_rows


def _wait_until(moment: float, finding: Finding, patience: Patience) -> bool:
    seconds = moment - patience.machine.uptime()
    finding.has_waited |= seconds > 0
    return seconds <= 0 or patience.pause(seconds)
