"""The uploader: it compares a log folder with its W&B run, and sends what the run lacks.

Live logging, a restart, a full queue, a dead core process, the standby and `tbshim sync` are all
this one loop. They differ in their policy, and in who calls it when.
"""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base import slurm
from tbshim._base.counts import DropReason
from tbshim._base.records import Batch
from tbshim._base.reporter import Reporter, describe
from tbshim._base.worker import Flag
from tbshim._folder.encoder import stream_of_file
from tbshim._upload.client import (
    Client,
    ContentRefused,
    RunCancelled,
    ServerUnreachable,
    UploadRefused,
    UploadStopped,
)
from tbshim._upload.connect import connect
from tbshim._upload.monitor import Monitor
from tbshim._upload.processes import failed_process
from tbshim._upload.refusals import RefusalSearch
from tbshim._upload.resume import Resumption
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sender import Sender, SenderParts
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.stream_cache import StreamCache

# Rows are sent whenever this much has been read. It bounds memory, and is still enough for tags
# that are logged one after another, each for a thousand steps, to share their rows.
_BURST_POINTS = 2**15
_BURST_BYTES = 64 * 2**20
# A check is a round trip to wandb's core, which uploads only every 15 s anyway.
_CHECK_SECONDS = 5
# The pause between attempts starts below the time that a restart of wandb takes. It doubles up to
# 10 s, so we reconnect within that time once an outage is over.
_FIRST_RETRY_SECONDS = 0.25
_MAX_RETRY_SECONDS = 10
# Few, because the caller is waiting; but enough for a stray error or a dead core process.
_ATTEMPTS_AT_SHUTDOWN = 4
# A refusal may last, so the pause after each one in a row is longer. The first may be a stray one.
_PAUSES_AFTER_REFUSALS = (0.25, 5, 60, 300, 600)


@dataclass(frozen=True)
class UploadPolicy:
    """How an uploader behaves. Its host chooses this once."""

    idle_seconds: float  # an open row is sent when it has had no new value for this long
    wait_out_outages: bool = True  # at shutdown too, until the deadline
    verify_first: bool = False  # read the whole run back, and do not trust the ledger
    backlog_burst_points: int = _BURST_POINTS  # the size of a burst that is read from the disk
    shares_gil: bool = False  # with training, so that work in the background is to rest
    takes_over: bool = False  # another uploader may have sent points of the live streams
    default_labels: dict[str, Any] = field(default_factory=dict)  # for a run without a name


@dataclass(frozen=True)
class StopSignals:
    """How a host, on any thread, tells an uploader to stop. A flag is never cleared."""

    # Someone is waiting for the end, so errors are no longer retried for ever.
    shutdown: Flag = field(default_factory=Flag)
    # The time for the shutdown has run out, so nothing is retried.
    deadline_passed: Flag = field(default_factory=Flag)
    # Stop reading after the current batch.
    interrupted: Flag = field(default_factory=Flag)


@dataclass(frozen=True)
class Progress:
    """What an uploader has done so far, in points."""

    sent: Counter[str]  # by stream, the refused ones included
    refused: int  # W&B would not take them
    skipped: int  # excluded, or without an x-axis
    was_interrupted: bool  # there may be batches that it has not read


class Uploader:
    """Sends a folder's points to one W&B run, each once. One thread calls it at a time.

    The methods that reach W&B connect if need be, and retry after a fault. They raise
    UploadStopped once W&B has refused the run or the signals allow no more retries. The host must
    then call `abandon`; and it releases the lease in any case. `on_batch` is told of each batch
    that has been read.
    """

    def __init__(
        self,
        lease: RunLease,
        streams: RunStreams,
        client: Client,
        policy: UploadPolicy,
        signals: StopSignals,
        reporter: Reporter,
        on_batch: Callable[[Batch], None] = lambda batch: None,
    ) -> None:
        self.record = lease.record
        self._lease = lease
        self._streams = streams
        self._client = client
        self._policy = policy
        self._signals = signals
        self._reporter = reporter
        self._on_batch = on_batch
        self._monitor = Monitor(lease, streams, lambda: client.address, self._may_rest, reporter)
        self._search = RefusalSearch()
        self._sender_parts = SenderParts(
            lease=lease,
            streams=streams,
            client=client,
            monitor=self._monitor,
            search=self._search,
            give_up=signals.deadline_passed,
            on_refused=self._count_refused,
            reporter=reporter,
        )
        self._sender: Sender | None = None  # of the latest connection
        self._is_connected = False
        self._points_at_start: Counter[str] = Counter()
        self._refused = 0
        self._refusals_in_a_row = 0
        self._confirmed_at_refusal = 0
        self._was_interrupted = False
        self._next_check_at = 0.0

    @property
    def is_connected(self) -> bool:
        return self._is_connected

    def add_stream(self, folder: Path, cache: StreamCache) -> None:
        """Upload a stream that a live writer is writing in `folder`, too."""
        name = self._name_in_record(folder, cache)
        self._streams.add_live(name, cache)
        self._lease.add_streams([name])
        self.record.without_journal.exit_code = None
        self.record.upload.fingerprint = None
        self._lease.save()

    def remove_stream(self, folder: Path, cache: StreamCache) -> None:
        """Give up a live stream, because it moves to another run with all its points."""
        name = self._name_in_record(folder, cache)
        self._streams.remove(name)
        self._lease.remove_stream(name)
        self.record.without_journal.exit_code = 0
        self._lease.save()

    def connect(self) -> None:
        """Start or resume the run, if that has not been done."""
        self._with_retries(lambda sender: None)

    def sync_once(self) -> Progress:
        """Read all that is new, and send the rows that are complete."""
        self._with_retries(self._sync)
        return self.progress()

    def drain(self) -> Progress:
        """Read all that is new, and send every row, open ones too."""
        self._with_retries(self._drain)
        return self.progress()

    def finish(self) -> Progress:
        """Send everything, and end the run.

        After an interruption nothing more is read. Open rows are then left for the next uploader,
        which sends them whole.
        """
        self._with_retries(self._drain_and_end_run)
        self._is_connected = False
        self._monitor.stop()
        self.record_if_ended_whole()
        progress = self.progress()
        self._reporter.debug(f"run {self.record.id} is done: {progress}")
        return progress

    def abandon(self) -> None:
        """Give up the run after an error."""
        self._reporter.debug(f"run {self.record.id} is given up: {self.progress()}")
        self._monitor.disconnect()
        self._monitor.stop()
        self._client.disconnect(self.exit_code())

    def record_if_ended_whole(self) -> None:
        """Note that nothing is missing, if the run has ended with every row.

        `finish` does this. For a run of the program's, call it once the program has ended that.
        Raises UploadStopped if wandb says so, but the server has fewer rows.
        """
        if self._sender is None or not self._client.has_ended_whole():
            return
        upload = self.record.upload
        self.record.without_journal.exit_code = self._streams.exit_code()
        upload.steps_in_run = self._sender.next_step
        if upload.offline_file is None:
            upload.media_folder = None
        self._monitor.confirm_end(self._sender.next_step)
        if not self._was_interrupted:
            upload.fingerprint = self._streams.fingerprint()
            self.record.rebuild.is_done = bool(self.record.rebuild.ends)
        self._lease.save()

    def progress(self) -> Progress:
        sent: Counter[str] = Counter()
        skipped = 0
        if self._sender:
            sent = self._sender.sent.points - self._points_at_start
            skipped = self._sender.reader.skipped().total()
        return Progress(sent, self._refused, skipped, self._was_interrupted)

    def exit_code(self) -> int:
        """Return the status with which the run would end now."""
        exit_code = self._streams.exit_code()
        if exit_code is None:  # the writer was killed
            return 1
        return exit_code

    def _with_retries(self, action: Callable[[Sender], None]) -> None:
        attempts = 0
        while True:
            try:
                action(self._connected_sender())
                return
            except UploadStopped as error:
                if not isinstance(error, RunCancelled):
                    self._monitor.note_error(str(error))
                raise
            except Exception as error:
                self._is_connected = False
                self._monitor.disconnect()
                self._monitor.note_error(describe(error))
                self._client.disconnect(self.exit_code())
                if self._narrows_down_refused_row(error):
                    self._reporter.debug(f"searching for a refused row: {error}")
                    continue
                attempts += 1
                if not self._should_retry(error, attempts):
                    raise UploadStopped(str(error)) from error
                self._wait_before_retry(error, attempts)

    def _narrows_down_refused_row(self, error: Exception) -> bool:
        """Return whether the error is a step of the search, and so is worth no pause."""
        if not isinstance(error, ContentRefused):
            return False
        self._search.note_refusal()
        return self._search.is_making_progress and not self._signals.deadline_passed.is_set

    def _should_retry(self, error: Exception, attempts: int) -> bool:
        """Retry for ever while training runs. During shutdown, retry an outage until the
        deadline, and any other error a few times.
        """
        if self._signals.deadline_passed.is_set:
            return False
        if not self._signals.shutdown.is_set:
            return True
        if isinstance(error, ServerUnreachable):
            return self._policy.wait_out_outages
        return attempts < _ATTEMPTS_AT_SHUTDOWN

    def _wait_before_retry(self, error: Exception, attempts: int) -> None:
        if isinstance(error, UploadRefused):
            pause = self._pause_after_refusal()
            self._reporter.failure("W&B has refused an upload; retrying in the background", error)
        else:
            doublings = min(attempts - 1, 32)
            pause = min(_FIRST_RETRY_SECONDS * 2**doublings, _MAX_RETRY_SECONDS)
            self._reporter.failure("cannot upload to W&B; retrying in the background", error)
        self._reporter.debug(f"attempt {attempts} failed, retrying in {pause} s: {describe(error)}")
        if isinstance(error, ServerUnreachable):
            self._signals.deadline_passed.wait(pause)
        else:
            self._signals.shutdown.wait(pause)

    def _pause_after_refusal(self) -> float:
        """Starting the run works each time, so only a row that arrives ends a series of these."""
        confirmed_rows = self.record.upload.confirmed.ledger_rows
        if confirmed_rows != self._confirmed_at_refusal:
            self._confirmed_at_refusal = confirmed_rows
            self._refusals_in_a_row = 0
        pause = _PAUSES_AFTER_REFUSALS[
            min(self._refusals_in_a_row, len(_PAUSES_AFTER_REFUSALS) - 1)
        ]
        self._refusals_in_a_row += 1
        return pause

    def _connected_sender(self) -> Sender:
        """Connect if need be. Reading then starts again, after what the run turns out to have."""
        if self._sender and self._is_connected:
            return self._sender
        is_first = self._sender is None
        lease = self._lease
        labels = self._policy.default_labels
        is_start = is_first and not self._policy.takes_over
        connection = connect(self._client, lease, self._streams, labels, is_start, self._reporter)
        lease.save()
        verify = self._policy.verify_first and is_first
        start = Resumption(
            lease, self._streams, connection, verify, not is_start, self._reporter
        ).run()
        points = start.checkpoint.sent.points
        self._note_what_rewinds_have_left(start.checkpoint.sent)
        self._reporter.debug(
            f"run {self.record.id} resumes at _step {start.next_step}; {start.lost_rows} rows had"
            f" not arrived, and it has these points, by stream: {dict(points)}"
        )
        if is_first:
            self._points_at_start = points.copy()
        for stream, cache in self._streams.caches().items():
            cache.counts.sent[stream] = points[stream]
        self._search.note_resumed(start.lost_rows)
        self._monitor.watch(connection, start)
        self._sender = Sender(self._sender_parts, connection, start)
        self._sender.send_description()
        self._is_connected = True
        self._next_check_at = 0.0
        return self._sender

    def _note_what_rewinds_have_left(self, sent: SentRanges) -> None:
        """A copy of the folder has no ledger, and is still to get just that much."""
        streams = self.record.streams
        retired = set(streams.retired) - set(streams.active)
        retired |= set(map(os.path.basename, retired))  # as the ledger names another folder's
        ends = {name: end for name, end in sent.ends().items() if stream_of_file(name) in retired}
        streams.cut_at = streams.cut_at | ends

    def _sync(self, sender: Sender) -> None:
        self._read_and_send(sender)
        if self._was_interrupted:
            return
        sender.pending.close_idle_rows(self._policy.idle_seconds)
        self._send(sender)
        if time.monotonic() >= self._next_check_at:
            self._next_check_at = time.monotonic() + _CHECK_SECONDS
            self._client.check()

    def _drain(self, sender: Sender) -> None:
        self._read_and_send(sender)
        if self._was_interrupted:
            return
        sender.pending.rows.close_all()
        self._send(sender)
        sender.send_trials()
        sender.record_positions_without_rows()
        self._client.check()

    def _drain_and_end_run(self, sender: Sender) -> None:
        if not self._was_interrupted:
            self._drain(sender)
            sender.retry_refused_rows()
        exit_code = self.exit_code()
        was_preempted = self._was_preempted()
        self._reporter.debug(f"run {self.record.id} ends: {exit_code=}, {was_preempted=}")
        self._client.finish(exit_code, was_preempted)
        sender.record_refused_rows()

    def _read_and_send(self, sender: Sender) -> None:
        """Read every new batch, and send the complete rows after each burst of them."""
        points = 0
        media_bytes = 0
        for batch in sender.reader.read():
            self._on_batch(batch)
            if self._signals.interrupted.is_set:
                self._was_interrupted = True
                return
            points += len(batch.tags) + 1
            media_bytes += batch.media_bytes
            if points >= self._burst_points(batch) or media_bytes >= _BURST_BYTES:
                self._send(sender)
                points = 0
                media_bytes = 0

    def _burst_points(self, batch: Batch) -> int:
        if batch.file_bytes:
            return self._policy.backlog_burst_points
        return _BURST_POINTS

    def _send(self, sender: Sender) -> None:
        if self._lease.is_lost():
            raise UploadStopped("another process took the run over while this one was paused")
        sender.send_complete_rows()

    def _was_preempted(self) -> bool:
        failed = failed_process(self._streams.processes())
        start = failed and failed.streams[-1].spec.settings.get("slurm")
        return bool(start and slurm.was_preempted(start))

    def _count_refused(self, stream: str, points: int) -> None:
        self._refused += points
        if cache := self._streams.caches().get(stream):
            cache.counts.drop(DropReason.REFUSED, points)

    def _may_rest(self) -> bool:
        return self._policy.shares_gil and not self._signals.shutdown.is_set

    def _name_in_record(self, folder: Path, cache: StreamCache) -> str:
        return os.path.relpath(folder / cache.stream, self._lease.folder.path)
