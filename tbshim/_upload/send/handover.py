"""Keeps a run's notes up to date while rows are handed to wandb and confirmed by the server."""

import threading
from typing import NamedTuple

from tbshim._folder.storage import stored
from tbshim._upload.protocols import RunInfo
from tbshim._upload.rows.grouping import Row
from tbshim._upload.rows.sent_ranges import SentRanges
from tbshim._upload.rows.stamps import Stamp
from tbshim._upload.state.notes import (
    NO_NOTE,
    Checkpoint,
    Handed,
    HandedRow,
    Instant,
    Notes,
    RunState,
)
from tbshim._upload.state.run_lease import RunLease

# The count confirms rows in groups of about this long. wandb uploads every 15 s anyway.
_GROUP_SECONDS = 2
# In an outage, the groups become longer instead of more.
_MAX_GROUPS = 32
# An object store answers within this, unless it is down. W&B then goes on without it.
_PUBLISH_SECONDS = 2


class _Group(NamedTuple):
    """The rows that had been handed over by some time."""

    began: float
    own_rows: int
    note: bytes  # a `Handed`, as it was stored


class Handover:
    """The notes of one connection. The monitor's threads call it beside the uploader's.

    `start` is what the run has, or is assumed to have. Unless that `is_confirmed`, it is not known
    to be on the server. The rows of an offline run are noted apart, and never confirmed.
    """

    def __init__(
        self, lease: RunLease, notes: Notes, start: Checkpoint, is_confirmed: bool, info: RunInfo
    ) -> None:
        self.state = notes.state or RunState()
        self.is_offline = info.is_offline
        self._lease = lease
        self._machine = lease.folder.machine
        self._lock = threading.Lock()  # never held while waiting
        self._handed = Handed(start.copy(), is_count_exact=is_confirmed, start_id=info.start_id)
        self._earlier_handed = notes.handed
        # `_handed` as it is stored, which is the cheapest copy of it.
        self._last_note = self._before_last_rows = stored.encode(self._handed)
        self._groups: list[_Group] = []
        self._is_waiting = False  # whether the files say that rows are on their way
        self._is_closed = False
        self.state.ending = None
        if is_confirmed:
            self.state.confirm(start, self._machine.time())
        self._save_state()
        if is_confirmed and notes.handed:
            self._write_handed(NO_NOTE)
        elif start.own_rows > self.state.confirmed.own_rows:
            self._save_handed()
        if notes.exported and not self.is_offline:
            lease.note_writer.put(lease.note_files.exported, NO_NOTE)

    @property
    def handed(self) -> Checkpoint:
        """The run as it will be if every row arrives. Only the uploader's thread may read it."""
        return self._handed.checkpoint

    @property
    def is_waiting(self) -> bool:
        return self._is_waiting

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def notes(self) -> Notes:
        """Return the notes as they are stored, once this has been closed."""
        if self.is_offline:
            return Notes(self.state, self._earlier_handed, self._handed)
        return Notes(self.state, self._handed if self._is_waiting else None)

    def add(self, rows: list[Row], is_among_others: bool) -> None:
        """Note rows that are about to be handed over, so that the next uploader waits for them."""
        was_waiting = self._is_waiting
        with self._lock:
            self._handed.is_count_exact &= not is_among_others
            self._before_last_rows = self._last_note
            self._add(rows)
        self._lease.note_writer.wait()
        if not (was_waiting or self.is_offline):
            self._lease.note_writer.publish().wait(_PUBLISH_SECONDS)

    def correct(self, rows: list[Row]) -> None:
        """Say that, of the rows of the last `add`, only these are on their way."""
        with self._lock:
            self._handed.checkpoint = stored.decode(self._before_last_rows, Handed).checkpoint
            self._groups = [
                group for group in self._groups if group.own_rows <= self.handed.own_rows
            ]
            self._add(rows)

    def add_without_row(self, stamp: Stamp) -> None:
        """Note positions that make no row, or axes. They are stored with the next change."""
        with self._lock:
            self.state.add_without_row(stamp, self.handed.sent)

    def sum_with(
        self, checkpoint: Checkpoint | None, refused: list[Stamp], current_pass: int
    ) -> SentRanges:
        """See `RunState.sum_with`. None stands for all that has been handed over."""
        with self._lock:
            return self.state.sum_with(checkpoint or self.handed, refused, current_pass)

    def note_error(self, error: str) -> None:
        with self._lock:
            if error != self.state.last_error:
                self.state.last_error = error
                self._save_state()

    def beat(self) -> None:
        """Say that the uploader is alive, so that wandb may still be uploading."""
        with self._lock:
            if self._is_waiting and not self.is_offline:
                self._handed.alive_at = Instant.now(self._machine)
                self._write_handed(stored.encode(self._handed))

    def expected(self) -> Checkpoint:
        """Return a copy of `handed`. Any thread may call it."""
        with self._lock:
            return self.handed.copy()

    def counted(self, count: int) -> Checkpoint | None:
        """Return what a count confirms by itself, or None if the rows have to be read."""
        with self._lock:
            if not self._handed.is_count_exact or count > self.handed.rows:
                return None
            arrived = count - self.handed.rows + self.handed.own_rows
            notes = [group.note for group in self._groups if group.own_rows <= arrived]
        return stored.decode(notes[-1], Handed).checkpoint if notes else self.state.confirmed

    def confirm(self, checkpoint: Checkpoint) -> bool:
        """Note what the server has. Return whether that is news."""
        with self._lock:
            if self._is_closed or checkpoint == self.state.confirmed:
                return False
            self.state.confirm(checkpoint, self._machine.time())
            self._groups = [group for group in self._groups if group.own_rows > checkpoint.own_rows]
            self._save_state()
            has_last_row = checkpoint.next_step >= self.handed.next_step
            if has_last_row and checkpoint.own_rows == self.handed.own_rows:
                start_id = self._handed.start_id
                self._handed = Handed(checkpoint.copy(), is_count_exact=True, start_id=start_id)
                self._save_handed()
        return True

    def close(self, is_delivered: bool) -> None:
        """No more rows follow. If they are `is_delivered`, wandb says that it has uploaded them."""
        with self._lock:
            if self._is_closed:
                return
            self._save_state()
            self._handed.is_last = True
            self._handed.is_delivered = is_delivered
            if self._is_waiting:
                self._save_handed(is_durable=True)
            self._is_closed = True

    def _add(self, rows: list[Row]) -> None:
        if self._handed.start_id:
            self._handed.before_last_rows = self.handed.copy()
            self._handed.last_rows = [HandedRow(r.number, r.step, r.stamp.to_text()) for r in rows]
        for row in rows:
            self.handed.add(row.number, row.stamp, row.step)
        self._save_handed()

    def _save_state(self) -> None:
        if not self._is_closed:
            path = self._lease.note_files.state
            self._lease.note_writer.put(path, stored.encode(self.state), is_durable=True)

    def _save_handed(self, is_durable: bool = False) -> None:
        self._is_waiting = self.is_offline or self.handed.own_rows > self.state.confirmed.own_rows
        self._handed.alive_at = Instant.now(self._machine)
        note = self._last_note = stored.encode(self._handed)
        if self.is_offline:
            self._lease.note_writer.put(self._lease.note_files.exported, note, is_durable)
            return
        self._write_handed(note if self._is_waiting else NO_NOTE, is_durable)
        if not self._is_waiting:
            return
        began = self._machine.uptime()
        if self._groups and began < self._groups[-1].began + _GROUP_SECONDS:
            began = self._groups.pop().began
        self._groups.append(_Group(began, self.handed.own_rows, note))
        if len(self._groups) > _MAX_GROUPS:
            del self._groups[-2::-2]

    def _write_handed(self, note: bytes, is_durable: bool = False) -> None:
        if not self._is_closed:
            self._lease.note_writer.put(self._lease.note_files.handed, note, is_durable)
