"""Works out what a run already has, each time that the uploader has connected to it."""

from typing import NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._upload.client import Connection, RunInfo, RunUnreadable, UploadStopped
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.value_match import match_points


class ResumePoint(NamedTuple):
    """What the run has, and the `_step` for its next row."""

    sent: SentRanges
    next_step: int


def resume(
    lease: RunLease,
    streams: RunStreams,
    connection: Connection,
    verify: bool,
    is_first_connection: bool,
    reporter: Reporter,
) -> ResumePoint:
    """Make the ledger say what the run has, no more and no less, and store the run's record.

    With `verify`, the whole run is read back, and UploadStopped is raised if it cannot be.
    """
    record = lease.record
    next_step = _next_step(lease, connection.info)
    record.upload.steps_in_run = next_step
    lease.save()
    trusted_below = _first_step_in_doubt(lease, next_step, verify)
    try:
        sent = _mend_ledger(lease, streams, connection, trusted_below, is_first_connection)
    except RunUnreadable as error:
        if verify:
            raise UploadStopped(str(error)) from error
        reporter.failure("the ledger is in doubt; check with tbshim status --verify", error)
        prefix = lease.ledger.read(streams.current_pass, next_step)
        lease.ledger.truncate(prefix)
        sent = prefix.sent
        if record.needs_offline_check:  # the next uploader is to look again
            return ResumePoint(sent, next_step)
    if record.upload.offline_file is None and not record.address.is_shared:
        record.upload.steps_on_server = next_step
        record.upload.was_offline = False
        lease.save()
    return ResumePoint(sent, next_step)


def _next_step(lease: RunLease, info: RunInfo) -> int:
    next_step = info.next_step
    if not info.sees_all_rows:
        next_step = max(next_step, lease.ledger.read(current_pass=0).sent.next_step)
    if info.offline_file or info.is_shared:  # then no server has said otherwise
        next_step = max(next_step, lease.record.upload.steps_in_run)
    return next_step


def _first_step_in_doubt(lease: RunLease, next_step: int, verify: bool) -> int:
    upload = lease.record.upload
    if verify:
        return 0
    if upload.was_offline and upload.offline_file is None:
        # `wandb sync` may have uploaded the offline part, and left a hole before it.
        return min(upload.steps_on_server, next_step)
    return next_step


def _mend_ledger(
    lease: RunLease,
    streams: RunStreams,
    connection: Connection,
    trusted_below: int,
    is_first_connection: bool,
) -> SentRanges:
    """Truncate the ledger at the first row in doubt, and add what the run's later rows hold.

    The run is also ahead of the ledger if a crash has cut that or a journal short. Raises RunUnreadable,
    and then leaves the ledger as it was.
    """
    next_step = lease.record.upload.steps_in_run
    prefix = lease.ledger.read(streams.current_pass, trusted_below, streams.torn_journal_ends())
    if prefix.sent.next_step >= next_step:
        lease.ledger.truncate(prefix)
        return prefix.sent
    match = match_points(
        streams,
        prefix.sent,
        read_rows=lambda: connection.read_rows(prefix.sent.next_step, next_step),
        # A live stream can be in the run only if this uploader has put it there.
        wanted=lambda stream: stream.cache is None or not is_first_connection,
    )
    lease.ledger.truncate(prefix)
    if match.found.spans:
        match.found.step = next_step - 1
        lease.ledger.append([match.found])
        match.found.add_to(prefix.sent)
    return prefix.sent
