"""Finds out which rows W&B has. Resuming, verifying and confirming a run all use `read_back`.

1. If rows may be in flight, wait until the server's row count has settled.
2. Read the rows after the confirmed ones (or all rows, to verify), and add up their source ranges.
   The count is only a hint: a row that cannot be read is missing.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from tbshim._base.reporter import SilentReporter
from tbshim._base.threads import Flag
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import Machine
from tbshim._reading.plain_files import event_files_of
from tbshim._reading.reader import has_unread_positions
from tbshim._reading.run_streams import RunStreams
from tbshim._runs import run_lease
from tbshim._runs.protocols import RunUnreadable, Server, ServerUnreachable
from tbshim._runs.registry import Registry, UnreadableRegistry
from tbshim._runs.run_record import RunRecord
from tbshim._runs.upload_state import RunHistory, UploadProgress, UploadState
from tbshim._upload import run_choice

# Pauses, as fractions of the server's lag. The pause between two counts doubles each time.
_FIRST_PAUSE = 1 / 40
_PAUSES_FOR_UNREADABLE_ROWS = (1 / 4, 3 / 4)
# The time limit for storing a result. If that fails, the next uploader asks W&B again.
_SAVE_SECONDS = 5


@dataclass
class ReadbackResult:
    """The rows that a run has, according to the server."""

    progress: UploadProgress
    exists: bool = False
    has_waited: bool = False
    is_settled: bool = True  # no more rows are expected
    has_all_in_flight: bool = False  # the last row that was given to wandb has arrived
    problem: RunUnreadable | None = None  # why the result is incomplete


@dataclass(frozen=True)
class Deadline:
    """Limits the wait for a server. `pause(seconds)` sleeps, and returns False when time is up."""

    machine: Machine
    pause: Callable[[float], bool]
    idle_count: int | None = None  # a row count that is known to be final, and so needs no wait

    @classmethod
    def until(cls, stop: Flag, machine: Machine, seconds: float = math.inf) -> "Deadline":
        """Return a deadline that passes when `stop` is set, or after `seconds`."""
        end = machine.uptime() + seconds

        def pause(wanted: float) -> bool:
            left = end - machine.uptime()
            is_stopped = machine.wait(stop, max(0, min(wanted, left)))
            return wanted <= left and not is_stopped

        return cls(machine, pause)


def read_back(
    history: RunHistory, upload_state: UploadState, deadline: Deadline, verify: bool = False
) -> ReadbackResult:
    """Return what the run has. Raises ServerUnreachable, and what `deadline.pause` raises."""
    return _Readback(history, upload_state, deadline, verify).run()


def confirm_rows(
    registry: Registry,
    record: RunRecord,
    upload_state: UploadState,
    server: Server,
    deadline: Deadline,
    gives_up: bool = True,
) -> ReadbackResult:
    """Call `read_back` without the run's lease, and store the result. Raises ServerUnreachable.

    With `gives_up`, the next uploader does not wait again for rows that have not arrived in time.
    """
    result = read_back(registry.history_of(record, server), upload_state, deadline)
    is_final = result.is_settled and (result.has_all_in_flight or gives_up)
    if result.exists and not result.problem and (is_final or upload_state.in_flight):
        state = dataclasses.replace(upload_state.known)
        state.confirm(result.progress, deadline.machine.time())
        in_flight = None if is_final else upload_state.in_flight
        confirmed = UploadState(state, in_flight, upload_state.offline)
        _compare_and_swap(registry, record, upload_state, confirmed)
    return result


def record_uploader_death(registry: Registry, record: RunRecord) -> UploadState:
    """Store that the run's last uploader is dead by now, and return the upload state.

    Later processes then know how long its rows may still take to arrive.
    """
    old = registry.upload_state_of(record)
    if old.in_flight is None or old.in_flight.is_dead or old.in_flight.is_last:
        return old
    in_flight = copy.copy(old.in_flight)
    in_flight.set_alive_at(registry.folder.machine, is_dead=True)
    new = dataclasses.replace(old, in_flight=in_flight)
    _compare_and_swap(registry, record, old, new)
    return new


def is_complete(streams: RunStreams, upload_state: UploadState, rows: UploadProgress) -> bool:
    """Return whether the run was ended, and `rows` cover all that its streams hold now."""
    if upload_state.ending != streams.ending():
        return False
    return not has_unread_positions(streams, streams.sent_ranges_for(rows, upload_state))


def has_ended_complete(folder: LogFolder, registry: Registry, record: RunRecord) -> bool:
    """Return whether an uploader has given wandb all of the run's points, and ended the run."""
    upload_state = registry.upload_state_of(record)
    if upload_state.ending is None:
        return False
    streams = RunStreams(
        folder, record, SilentReporter(), lambda problem: None, state_folder=registry.folder.path
    )
    streams.find(event_files_of(folder.path))
    return is_complete(streams, upload_state, upload_state.latest_progress)


@dataclass(eq=False)
class _Readback:
    """The state of one call to `read_back`."""

    history: RunHistory
    state: UploadState
    deadline: Deadline
    verify: bool

    def __post_init__(self) -> None:
        self._lag = self.history.server.max_lag
        self._expected = self.state.latest_progress
        self._result = ReadbackResult(UploadProgress() if self.verify else self.state.confirmed)

    def run(self) -> ReadbackResult:
        """Wait for the count to settle, and then read the rows."""
        state, result, machine = self.state, self._result, self.deadline.machine
        start = machine.uptime()
        settled_at = start + state.seconds_in_flight(self._lag, machine)
        try:
            count = self.history.count()
            result.exists = count is not None
            is_idle = state.server_state and not state.offline and count == state.confirmed.rows
            if not (is_idle or state.in_flight or count in (None, self.deadline.idle_count)):
                settled_at = start + self._lag  # an unknown uploader has added rows
            count = count or 0
            if settled_at > start:
                count = self._settled_count(count, settled_at)
            if result.exists or count:
                self._read_remaining_rows(count)
            else:
                result.progress = UploadProgress()
        except ServerUnreachable:
            raise
        except RunUnreadable as error:
            result.problem = error
            # wandb takes its upload offset from the count, even if we cannot read the count.
            result.is_settled = self._sleep_until(settled_at)
        return result

    def _settled_count(self, count: int, settled_at: float) -> int:
        """Return the row count once the last row has arrived, or at the time `settled_at`."""
        in_flight = self.state.in_flight
        is_last_row_known = self.state.offline or (in_flight and in_flight.is_last)
        pause = _FIRST_PAUSE * self._lag
        while True:
            next_count_at = settled_at
            if is_last_row_known:
                if self._read_last_rows(count):
                    return count
                next_count_at = min(settled_at, self.deadline.machine.uptime() + pause)
                pause *= 2
            if not self._sleep_until(next_count_at):
                self._result.is_settled = False
                return count
            count = self.history.count() or 0
            if next_count_at >= settled_at:
                self._read_last_rows(count)
                return count

    def _read_last_rows(self, count: int) -> bool:
        """Add the new rows if the count is high enough. Return whether our last row has arrived."""
        result, expected = self._result, self._expected
        if count < expected.rows:
            return False
        in_flight = None if self.verify or self.state.offline else self.state.in_flight
        can_trust_count = in_flight and in_flight.is_delivered and in_flight.is_count_exact
        if can_trust_count and count == expected.rows:
            found = expected
        else:
            found = result.progress = self.history.read_more(result.progress, count, expected)
            if found.has_reached(expected):  # others may have logged after our last row
                found = self.history.read_more(found, count, expected, is_settled=True)
        result.progress = found
        return found.has_reached(expected) and found.rows >= count

    def _read_remaining_rows(self, count: int) -> None:
        """Add the rows that the result still lacks. Raises RunUnreadable if the run shows none."""
        result, expected = self._result, self._expected
        found = self.history.read_more(result.progress, count, expected, result.is_settled)
        if result.is_settled:
            # The newest rows may be counted before they can be read.
            for fraction in _PAUSES_FOR_UNREADABLE_ROWS:
                has_newest = count <= expected.rows and found.next_step >= expected.next_step
                if found.rows >= count or has_newest:
                    break
                result.progress = found
                if not self.deadline.pause(fraction * self._lag):
                    raise RunUnreadable("W&B does not show all of the run's rows yet")
                result.has_waited = True
                found = self.history.read_more(found, count, expected, is_settled=True)
            if count and not found.rows:
                raise RunUnreadable("W&B counts the run's rows, and shows none of them")
            # With the server's own count, the next uploader can see that nothing has changed.
            found = msgspec.structs.replace(found, rows=count)
        result.progress = found
        result.has_all_in_flight = found.has_reached(expected)

    def _sleep_until(self, uptime: float) -> bool:
        """Sleep until a time. Return False if the deadline has passed first."""
        seconds = uptime - self.deadline.machine.uptime()
        self._result.has_waited |= seconds > 0
        return seconds <= 0 or self.deadline.pause(seconds)


def _compare_and_swap(
    registry: Registry, record: RunRecord, old: UploadState, new: UploadState
) -> None:
    """Store `new`, unless the run has an uploader now or its stored state is no longer `old`."""

    def swap() -> None:
        with registry.editing() as runs:
            exists = any(run.id == record.id for run in runs)
            is_free = exists and not run_lease.is_leased(registry, record.id)
            if is_free and registry.upload_state_of(record) == old:
                registry.state_files(record.id).save(new)

    if new != old:
        with contextlib.suppress(OSError, UnreadableRegistry):
            run_choice.call_with_timeout(registry.folder, swap, lambda _: None, _SAVE_SECONDS)
