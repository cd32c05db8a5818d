"""Finds out which rows W&B has, and compares them with the log folder."""

import contextlib
import dataclasses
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
from tbshim._runs.protocols import Client, RunUnreadable, Server, ServerUnreachable
from tbshim._runs.registry import Registry, UnreadableRegistry
from tbshim._runs.run_record import RunRecord
from tbshim._runs.upload_state import (
    HEARTBEAT_SECONDS,
    RunHistory,
    ServerState,
    Timestamp,
    UploadProgress,
    UploadState,
    UploadStateFiles,
)
from tbshim._settings.defaults import server_lag
from tbshim._upload import run_choice

# Finds out what a run has. Resuming, verifying and confirming an end all follow this one rule:
#
# 1. Let the server's row count settle, if rows may be on their way.
# 2. Read the rows after the checkpoint, and add their stamps to it. To verify, read them all.
#    The count is only a hint: a row that cannot be read is missing.
#
# If the server cannot be read, `assume_all_arrived` goes by what was handed to wandb.

# Of the server's lag: the first pause between two counts. Each later pause is twice as long.
_FIRST_PAUSE = 1 / 40
# The same, for the pauses before rows that are counted and cannot be read are looked for again.
_PAUSES_FOR_UNREADABLE_ROWS = (1 / 4, 3 / 4)


@dataclass
class ReadbackResult:
    """What a run has, as far as the server has said."""

    progress: UploadProgress
    exists: bool = False
    has_waited: bool = False
    is_settled: bool = True  # no more rows are to be expected
    has_all_in_flight: bool = False  # the last row that was handed over is there
    problem: RunUnreadable | None = None  # why the server has not said it all


@dataclass(frozen=True)
class Deadline:
    """How to wait for a server. `pause` waits, and returns False if there is no time for that."""

    machine: Machine
    pause: Callable[[float], bool]
    idle_count: int | None = None  # a row count at which this process has seen the run come to rest

    @classmethod
    def until(cls, stop: Flag, machine: Machine) -> "Deadline":
        """Return the patience to wait for as long as it takes, unless a flag is set."""
        return cls(machine, lambda seconds: not machine.wait(stop, seconds))


def read_back(
    history: RunHistory, upload_state: UploadState, deadline: Deadline, verify: bool = False
) -> ReadbackResult:
    """Return what the run has. Raises ServerUnreachable, and what `deadline.pause` raises."""
    start = deadline.machine.uptime()
    result = ReadbackResult(UploadProgress() if verify else upload_state.confirmed)
    lag = history.server.max_lag
    settle_by = start + seconds_in_flight(upload_state, lag, deadline.machine)
    try:
        count = history.count()
        result.exists = count is not None
        is_idle = (
            upload_state.server_state
            and not upload_state.offline
            and count == upload_state.confirmed.rows
        )
        if not (is_idle or upload_state.in_flight or count in (None, deadline.idle_count)):
            settle_by = start + lag  # someone has uploaded of whom the notes say nothing
        count = count or 0
        if settle_by > start:
            count = _settle(result, history, upload_state, count, settle_by, deadline, verify)
        if result.exists or count:
            _read_the_rest(result, history, upload_state, count, deadline)
        else:
            result.progress = UploadProgress()
    except ServerUnreachable:
        raise
    except RunUnreadable as error:
        result.problem = error
        # wandb takes its offset from the count, whether or not we can read that.
        result.is_settled = _wait_until(settle_by, result, deadline)
    return result


def assume_all_arrived(upload_state: UploadState, result: ReadbackResult | None) -> UploadProgress:
    """Return the run as it is if all that was handed over has arrived.

    This is for a run that cannot be read back. A hole can be filled later, but a second copy of a
    row cannot be taken back.
    """
    read = result.progress if result else UploadProgress()
    assumed = max(upload_state.latest_progress, read, key=lambda progress: progress.own_rows).copy()
    for known in (upload_state.latest_progress, read):
        assumed.sent.add_ranges_of(known.sent)
        assumed.next_step = max(assumed.next_step, known.next_step)
    return assumed


def seconds_in_flight(upload_state: UploadState, lag: float, machine: Machine) -> float:
    """Return for how long the rows that the last uploader handed over may yet turn up."""
    in_flight = upload_state.in_flight
    if in_flight is None:
        return 0
    if in_flight.is_last or in_flight.alive_at is None or upload_state.offline:
        return lag
    dead_for = in_flight.alive_at.min_age(machine)
    if not in_flight.is_dead:  # it may have lived on until its next sign of life was overdue
        dead_for -= 2 * HEARTBEAT_SECONDS
    return max(0, lag - max(0, dead_for))


def _knows_last_row(upload_state: UploadState) -> bool:
    return bool(upload_state.offline or (upload_state.in_flight and upload_state.in_flight.is_last))


def _settle(
    result: ReadbackResult,
    history: RunHistory,
    upload_state: UploadState,
    count: int,
    settle_by: float,
    deadline: Deadline,
    verify: bool,
) -> int:
    """Return the count once the last row has arrived, or as it is after the deadline."""
    pause = _FIRST_PAUSE * history.server.max_lag
    while True:
        next_look = settle_by
        if _knows_last_row(upload_state):
            if _take_last_rows(result, history, upload_state, count, verify):
                return count
            next_look = min(settle_by, deadline.machine.uptime() + pause)
            pause *= 2
        if not _wait_until(next_look, result, deadline):
            result.is_settled = False
            return count
        count = history.count() or 0
        if next_look >= settle_by:
            _take_last_rows(result, history, upload_state, count, verify)
            return count


def _read_the_rest(
    result: ReadbackResult,
    history: RunHistory,
    upload_state: UploadState,
    count: int,
    deadline: Deadline,
) -> None:
    """Read the rows that the checkpoint lacks. Raises RunUnreadable if the run shows none.

    The newest rows may be counted before they can be read, so they get the server's lag to show.
    """
    expected = upload_state.latest_progress
    found = history.read_more(result.progress, count, expected, result.is_settled)
    for share in _PAUSES_FOR_UNREADABLE_ROWS if result.is_settled else ():
        has_newest = count <= expected.rows and found.next_step >= expected.next_step
        if found.rows >= count or has_newest:
            break
        result.progress = found
        if not deadline.pause(share * history.server.max_lag):
            raise RunUnreadable("W&B does not show all of the run's rows yet")
        result.has_waited = True
        found = history.read_more(found, count, expected, is_settled=True)
    if result.is_settled and count and not found.rows:
        raise RunUnreadable("W&B counts the run's rows, and shows none of them")
    # With the server's own count, by which the next uploader sees that nothing has changed.
    result.progress = msgspec.structs.replace(found, rows=count) if result.is_settled else found
    result.has_all_in_flight = _has_last_row(found, expected)


def _take_last_rows(
    result: ReadbackResult, history: RunHistory, upload_state: UploadState, count: int, verify: bool
) -> bool:
    """Return whether the last row that was handed over has arrived, and so the wait is over."""
    expected = upload_state.latest_progress
    if count < expected.rows:
        return False
    in_flight = None if verify or upload_state.offline else upload_state.in_flight
    if in_flight and in_flight.is_delivered and in_flight.is_count_exact and count == expected.rows:
        result.progress = expected  # reading them back could tell no more
    else:
        result.progress = history.read_more(result.progress, count, expected)
        if _has_last_row(result.progress, expected):  # others may have logged after it
            result.progress = history.read_more(result.progress, count, expected, is_settled=True)
    return _has_last_row(result.progress, expected) and result.progress.rows >= count


def _has_last_row(progress: UploadProgress, expected: UploadProgress) -> bool:
    return progress.next_step >= expected.next_step and progress.own_rows >= expected.own_rows


def _wait_until(moment: float, result: ReadbackResult, deadline: Deadline) -> bool:
    seconds = moment - deadline.machine.uptime()
    result.has_waited |= seconds > 0
    return seconds <= 0 or deadline.pause(seconds)


# How a run stands against its folder, for a process that does not hold its lease.

# A few writes, or requests to an object store. If they fail, the next uploader asks W&B again.
_SAVE_SECONDS = 5


def confirm_rows(
    registry: Registry,
    record: RunRecord,
    upload_state: UploadState,
    server: Server,
    deadline: Deadline,
    gives_up: bool = True,
) -> ReadbackResult:
    """Find out what a run has, and note that unless an uploader has come meanwhile.

    If it `gives_up` on the rows that have not turned up in time, the next uploader does not wait
    for them again. Raises ServerUnreachable.
    """
    result = read_back(registry.history_of(record, server), upload_state, deadline)
    is_at_rest = result.is_settled and (result.has_all_in_flight or gives_up)
    if result.exists and not result.problem and (is_at_rest or upload_state.in_flight):
        state = dataclasses.replace(upload_state.server_state or ServerState())
        state.confirm(result.progress, deadline.machine.time())
        confirmed = UploadState(
            state, None if is_at_rest else upload_state.in_flight, upload_state.offline
        )
        _replace_upload_state(registry, record, upload_state, confirmed)
    return result


def wait_for_last_rows(
    registry: Registry, record: RunRecord, open_client: Callable[[], Client], stop: Flag
) -> None:
    """Wait for the rows that an uploader has left on their way, and that has just gone."""
    machine = registry.folder.machine
    upload_state = _note_death(registry, record)
    if not (upload_state.in_flight and upload_state.in_flight.is_last):
        machine.wait(stop, seconds_in_flight(upload_state, server_lag(), machine))
    elif open_client().mode() == "online":  # the script has left the end of its run to wandb
        with contextlib.suppress(ServerUnreachable):
            confirm_rows(
                registry,
                record,
                upload_state,
                open_client().server(),
                Deadline.until(stop, machine),
            )


def _note_death(registry: Registry, record: RunRecord) -> UploadState:
    """Spare others the doubt of how long the uploader has lived."""
    upload_state = registry.upload_state_of(record)
    if (
        upload_state.in_flight is None
        or upload_state.in_flight.is_dead
        or upload_state.in_flight.is_last
    ):
        return upload_state
    now = Timestamp.now(registry.folder.machine)
    in_flight = msgspec.structs.replace(upload_state.in_flight, alive_at=now, is_dead=True)
    _replace_upload_state(
        registry, record, upload_state, dataclasses.replace(upload_state, in_flight=in_flight)
    )
    return dataclasses.replace(upload_state, in_flight=in_flight)


def is_complete(streams: RunStreams, upload_state: UploadState, rows: UploadProgress) -> bool:
    """Return whether a run that has these rows was ended with all that its streams hold now."""
    if upload_state.server_state is None or upload_state.server_state.ending != streams.ending():
        return False
    return not has_unread_positions(streams, streams.sent_ranges_for(rows, upload_state))


def has_ended_complete(folder: LogFolder, registry: Registry, record: RunRecord) -> bool:
    """Return whether an uploader has handed over all that the folder has, and ended the run."""
    upload_state = registry.upload_state_of(record)
    if upload_state.server_state is None or upload_state.server_state.ending is None:
        return False
    streams = RunStreams(
        folder, record, SilentReporter(), lambda problem: None, state_folder=registry.folder.path
    )
    streams.find(event_files_of(folder.path))
    return is_complete(streams, upload_state, upload_state.latest_progress)


def _replace_upload_state(
    registry: Registry, record: RunRecord, old: UploadState, new: UploadState
) -> None:
    def replace() -> None:
        with registry.editing() as runs:
            is_free = record.id in (run.id for run in runs) and not run_lease.is_leased(
                registry, record.id
            )
            if is_free and registry.upload_state_of(record) == old:
                UploadStateFiles(registry.folder, record.id).save(new)

    if new != old:
        with contextlib.suppress(OSError, UnreadableRegistry):
            run_choice.call_with_timeout(registry.folder, replace, lambda _: None, _SAVE_SECONDS)
