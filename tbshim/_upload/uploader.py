"""The loop that sends a W&B run the points that it lacks, and retries after a fault.

Live logging, a restart, recovery from a crash and `tbshim sync` all use this one loop. They differ
only in their `UploadPolicy`, and in when they call it.
"""

import math
import os
import shlex
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tbshim._base import environment
from tbshim._base.reporter import Reporter, describe_error
from tbshim._folder.batches import Batch
from tbshim._folder.record_kinds import Log
from tbshim._reading.journal_stream import LiveStream
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.source_ranges import SentRanges
from tbshim._runs import protocols
from tbshim._runs.protocols import ServerUnreachable, UploadRefused, UploadStopped
from tbshim._runs.run_lease import RunLease
from tbshim._runs.upload_state import EMPTY_RECORD, UploadState
from tbshim._upload.connect import RunStarter
from tbshim._upload.monitor import LiveAlerts, Monitor, RowRate
from tbshim._upload.readback import Deadline, ReadbackResult, confirm_rows, read_back
from tbshim._upload.sender import Sender

# The pause between attempts doubles, up to a limit that lets us reconnect soon after an outage.
_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 10
_PAUSES_AFTER_REFUSALS = (0.25, 5, 60, 300, 600)  # the first may be a stray one; others may last
_ATTEMPTS_AT_SHUTDOWN = 4  # enough for a stray error or a dead wandb-core; the caller is waiting
# Rows are sent whenever this much has been read. That bounds memory, and still lets tags that are
# logged one after another, each for a thousand steps, share their rows.
_BURST_POINTS = 2**15
_BURST_BYTES = 64 * 2**20
_CHECK_SECONDS = 5  # a check is a round trip to wandb-core, which uploads only every 15 s anyway
_STOP_POLL_SECONDS = 0.25  # how soon a wait for the server's count notices an interruption


class UploadTotals(NamedTuple):
    """What an uploader has done so far, in points."""

    sent: int
    calls: Counter[str]  # `sent` by stream; a value logged to the writer and to wandb counts twice
    lost: int  # refused by the server, or too large for it
    skipped: int  # excluded, or without an x-axis
    was_interrupted: bool  # some batches may not have been read


class Uploader:
    """Sends a folder's points to one W&B run, each once. One thread calls it at a time.

    The methods that reach W&B connect if necessary, and retry after a fault. They raise
    UploadStopped if W&B refuses the run or the signals allow no more retries; then call `abandon`.
    In any case, release the lease. After `finish` and that release, call `confirm`.

    `on_batch` gets each batch that is read, and `on_sent` the number of points sent so far.
    """

    def __init__(
        self,
        lease: RunLease,
        streams: RunStreams,
        client: protocols.Client,
        policy: protocols.UploadPolicy,
        signals: protocols.StopSignals,
        reporter: Reporter,
        on_batch: Callable[[Batch], None] = lambda batch: None,
        on_sent: Callable[[int], None] = lambda points: None,
    ) -> None:
        self.record = lease.record
        self.progress = 0  # see `UploadStatus`
        self.is_connected = False
        self.was_interrupted = False  # once this is set, no more batches are read
        self._lease = lease
        self._streams = streams
        self._client = client
        self._policy = policy
        self._signals = signals
        self._reporter = reporter
        self._on_batch = on_batch
        self._on_sent = on_sent
        self._machine = lease.folder.machine
        self._deadline = Deadline(self._machine, self._pause_or_raise, policy.idle_count)
        self._starter = RunStarter(lease, streams, client, self._deadline, policy.default_labels)
        self._monitor = Monitor(streams, client)
        self._alerts = LiveAlerts(streams)
        self._row_rate = RowRate(streams)
        self._sender: Sender | None = None  # of the latest connection
        self._sent_at_start = SentRanges()
        self._was_content_refused = False  # that is how the last connection ended
        self._refusals_in_a_row = 0
        self._rows_done_at_refusal: int | None = None
        self._next_check_at = 0.0
        self._ended_at = 0.0

    def add_stream(self, live: LiveStream) -> None:
        """Add a stream of this uploader's own trainer to the run."""
        name = os.path.relpath(live.stream.path, self._lease.folder.path)
        self._streams.add_live(name, live)
        if self._sender:  # the stream may have been found in the folder, and sent, before now
            self._monitor.publish_sent(self._sender.tracker.submitted.sent)
        self._lease.add_streams([name])
        self.record.exit_code = None
        self._lease.save()

    def verify(self) -> ReadbackResult:
        """Read the whole run back, and replace the upload state with the result."""
        if self.record.is_shared:
            raise UploadStopped("a run in shared mode cannot be read back")
        lease, writer = self._lease, self._lease.state_writer
        history = lease.registry.history_of(self.record, self._client.server())
        try:
            result = read_back(history, lease.upload_state, self._deadline, verify=True)
        except ServerUnreachable as error:
            raise UploadStopped(str(error)) from error
        if result.problem:
            raise UploadStopped(str(result.problem))
        if result.exists:
            state = lease.upload_state.known
            state.confirm(result.progress, self._machine.time())
            lease.upload_state = UploadState(state, offline=lease.upload_state.offline)
            writer.put_server_state(state)
            writer.put(writer.files.in_flight, EMPTY_RECORD)
        return result

    def connect(self) -> None:
        """Start or resume the run, unless it is connected."""
        self._with_retries(lambda sender: None)

    def sync_once(self) -> None:
        """Read all new batches, and send the rows that are complete."""
        self._with_retries(self._sync)

    def drain(self) -> None:
        """Read all new batches, and send every row, even those that may still get values."""
        self._with_retries(self._drain)

    def finish(self) -> None:
        """Send everything, and end the run.

        After an interruption, incomplete rows are left for the next uploader, which completes them.
        """
        sender = self._with_retries(self._drain_and_end_run)
        self._monitor.stop()
        self._record_end(sender)
        self._reporter.debug(f"run {self.record.id} is done: {self.totals()}")

    def abandon(self) -> None:
        """Stop uploading after an error."""
        self._reporter.debug(f"run {self.record.id} is abandoned: {self.totals()}")
        self._monitor.stop()
        self._disconnect()

    def confirm(self, seconds: float = math.inf, first_query: float = 0) -> int | None:
        """Wait up to `seconds` for the server to show all rows, once the run has been ended.

        Return the row count, or else warn and return None. The first query comes when the fraction
        `first_query` of the server's lag has passed since the end.
        """
        stored, sender = self._lease.upload_state, self._sender
        state = stored.server_state
        if sender is None or state is None or not self._client.has_ended_complete():
            return None
        if self._client.is_joined:
            self._forget_media_folder()
            self._lease.save()
        confirmed = submitted = stored.latest_progress
        if sender.history and stored.in_flight:
            server, stop = sender.history.server, self._signals.interrupted
            first_query_at = self._ended_at + first_query * server.max_lag
            self._machine.wait(stop, max(0, first_query_at - self._machine.uptime()))
            deadline = Deadline.until(stop, self._machine, seconds)
            try:
                result = confirm_rows(
                    self._lease.registry, self.record, stored, server, deadline, gives_up=False
                )
            except ServerUnreachable as error:
                result = ReadbackResult(state.confirmed, problem=error)
            if result.problem and self._client.is_joined:  # as after the script's `teardown`
                return None  # the uploader process asks again
            confirmed = result.progress
            state.confirm(confirmed, self._machine.time())
            self._monitor.publish_confirmed(state)
        if not self._lease.is_folder_gone():
            refused = self.record.streams.refused
            self._monitor.index_journals(state.sent_ranges_with(confirmed, refused, 0))
        if (unconfirmed := submitted.sent.points - confirmed.sent.points) <= 0:
            return confirmed.rows
        command = shlex.join(["tbshim", "status", "--verify", str(self._streams.folder)])
        self._reporter.warn(
            f"the last {unconfirmed:,} points were uploaded, and are not confirmed yet; to ask W&B"
            f" again, run: {command}"
        )
        return None

    def totals(self) -> UploadTotals:
        lost = self._monitor.lost_points
        if self._sender is None:
            return UploadTotals(0, Counter(), lost, 0, self.was_interrupted)
        sent = self._sender.tracker.submitted.sent
        calls = Counter(sent.calls) - Counter(self._sent_at_start.calls)
        points, skipped = self._points_since_start(sent), self._sender.reader.skipped().total()
        return UploadTotals(points, calls, lost, skipped, self.was_interrupted)

    def _with_retries(self, action: Callable[[Sender], None]) -> Sender:
        """Call `action`, and reconnect and call it again after each fault. Return its sender."""
        attempts = 0
        while True:
            try:
                self._streams.refresh_own()
                sender = self._connected_sender()
                action(sender)
                return sender
            except (protocols.RunCancelled, protocols.LeaseLost, protocols.RunLiveElsewhere):
                raise
            except UploadStopped as error:
                self._record_error(str(error))
                raise
            except Exception as error:
                self._record_error(describe_error(error))
                self._disconnect()
                has_time = not self._signals.deadline_passed.is_set
                if isinstance(error, protocols.RateLimited) and has_time:
                    continue  # the next request waits for as long as W&B asks
                if self._client.has_lost_run_object:
                    raise protocols.RunBroken(describe_error(error)) from error
                has_progressed = isinstance(error, UploadRefused) and self._record_refusal()
                if isinstance(error, protocols.ContentRefused):
                    self._was_content_refused = True
                    if has_progressed and has_time:
                        self._reporter.debug(f"searching for a refused row: {error}")
                        continue
                attempts += 1
                if not (has_time and self._may_retry(error, attempts)):
                    raise UploadStopped(str(error)) from error
                self._pause_after(error, attempts)

    def _may_retry(self, error: Exception, attempts: int) -> bool:
        """Return whether to retry: always during training, and within limits at shutdown."""
        if not self._signals.shutdown.is_set:
            return True
        if isinstance(error, ServerUnreachable):
            return self._policy.wait_out_outages
        return attempts < _ATTEMPTS_AT_SHUTDOWN

    def _record_refusal(self) -> bool:
        """Return whether a row has arrived or been given up since the previous refusal.

        Only that resets the pauses, since starting the run succeeds even while rows are refused.
        """
        done = self._lease.upload_state.confirmed.own_rows + len(self.record.streams.refused)
        has_progressed = done != self._rows_done_at_refusal
        if has_progressed:
            self._rows_done_at_refusal = done
            self._refusals_in_a_row = 0
        return has_progressed

    def _pause_after(self, error: Exception, attempts: int) -> None:
        """Report an error, and sleep. The shutdown ends the sleep, except in an outage."""
        if isinstance(error, UploadRefused):
            pause = _PAUSES_AFTER_REFUSALS[: self._refusals_in_a_row + 1][-1]
            self._refusals_in_a_row += 1
            self._reporter.failure("W&B has refused an upload; retrying in the background", error)
        else:
            pause = min(_FIRST_PAUSE_SECONDS * 2 ** min(attempts - 1, 32), _MAX_PAUSE_SECONDS)
            self._reporter.failure("cannot upload to W&B; retrying in the background", error)
        cause = describe_error(error)
        self._reporter.debug(f"attempt {attempts} failed, retrying in {pause} s: {cause}")
        is_outage = isinstance(error, ServerUnreachable)
        stop = self._signals.deadline_passed if is_outage else self._signals.shutdown
        self._machine.wait(stop, pause)

    def _pause_in_outage(self) -> bool:
        """Sleep and return True, or return False if the outage is not to be waited out."""
        stop = self._signals.deadline_passed
        return self._policy.wait_out_outages and not self._machine.wait(stop, _MAX_PAUSE_SECONDS)

    def _pause_or_raise(self, seconds: float) -> bool:
        """Sleep for a readback. Raises if told to stop, since the run must not start too early."""
        end = self._machine.uptime() + seconds
        while (left := end - self._machine.uptime()) > 0:
            self.progress += 1
            if self._signals.interrupted.is_set:
                self.was_interrupted = True
                raise protocols.RunCancelled("it was interrupted before it had started the run")
            if self._machine.wait(self._signals.deadline_passed, min(left, _STOP_POLL_SECONDS)):
                raise UploadStopped("W&B had yet to show the rows that were sent before")
        return True

    def _record_error(self, message: str) -> None:
        """Store an error for `tbshim status`, and show it in `stats()`."""
        error = self._monitor.publish_error(message)
        if self._sender and not self._sender.tracker.is_closed:
            self._sender.tracker.set_error(error)
            return
        upload_state = self._lease.upload_state
        state = upload_state.server_state = upload_state.known
        if error != state.last_error:
            state.last_error = error
            self._lease.state_writer.put_server_state(state)

    def _connected_sender(self) -> Sender:
        """Return the sender. A new connection gets a new one, which skips what the run has."""
        if self._sender and self.is_connected:
            return self._sender
        run = self._starter.start(is_first=self._sender is None and not self._policy.takes_over)
        if self._sender is None:
            self._sent_at_start = SentRanges.union([run.tracker.submitted.sent])
            self._streams.store_finished_indexes(self._lease.state_writer)
        suspects = max(1, run.lost_rows) if self._was_content_refused else 0
        self._was_content_refused = False
        self._sender = Sender(self._starter, self._monitor, run, suspects)
        self._sender.send_description()
        self.is_connected = True
        self._next_check_at = 0.0
        return self._sender

    def _disconnect(self) -> None:
        self.is_connected = False
        self._monitor.disconnect()
        self._client.disconnect(self._streams.exit_code_for_wandb())
        if self._sender:
            self._sender.tracker.close(is_delivered=False)

    def _sync(self, sender: Sender) -> None:
        self._read_and_send(sender)
        if self.was_interrupted:
            return
        now, pending = self._machine.uptime(), sender.pending
        pending.rows.close_idle(self._policy.idle_seconds, now, pending.waiting_streams)
        self._send(sender)
        self._alerts.send_due(sender.send_alert, is_end=False)
        sender.record_positions_without_rows(is_end=False)
        sender.restart_if_rows_were_skipped()
        if self._machine.uptime() >= self._next_check_at:
            self._next_check_at = self._machine.uptime() + _CHECK_SECONDS
            self._client.check()

    def _drain(self, sender: Sender) -> None:
        self._read_and_send(sender)
        if self.was_interrupted:
            return
        sender.pending.rows.close_all()
        self._send(sender)
        if sender.restart_if_rows_were_skipped():
            self._drain(sender)
            return
        sender.send_trials()
        self._alerts.send_due(sender.send_alert, is_end=True)
        sender.record_positions_without_rows(is_end=True)
        self._client.check()

    def _drain_and_end_run(self, sender: Sender) -> None:
        if not self.was_interrupted:
            self._drain(sender)
            sender.send_last_rows(self._pause_in_outage)
        exit_code, was_preempted = self._streams.exit_code_for_wandb(), self._was_preempted()
        self._reporter.debug(f"run {self.record.id} ends: {exit_code=}, {was_preempted=}")
        self._client.finish(exit_code, was_preempted)
        sender.record_refused_rows()

    def _read_and_send(self, sender: Sender) -> None:
        """Read every new batch, and send the complete rows after each burst of batches."""
        points = media_bytes = 0
        for batch in sender.reader.read():
            self._on_batch(batch)
            self.progress += 1
            if self._signals.interrupted.is_set:
                self.was_interrupted = True
                return
            points += len(batch.record.values if isinstance(batch.record, Log) else batch.tags) + 1
            media_bytes += batch.media_bytes
            if points >= _BURST_POINTS or media_bytes >= _BURST_BYTES:
                self._send(sender)
                points = media_bytes = 0

    def _send(self, sender: Sender) -> None:
        """Send the complete rows. While the server refuses every row, pause first."""
        self._lease.raise_if_lost()
        rows = sender.pop_complete_rows()
        self._row_rate.add(rows)
        if rows and sender.search.is_all_refused:
            self._record_refusal()
            self._pause_after(UploadRefused("it refuses every row"), attempts=0)
        sender.send(rows)
        self._on_sent(self._points_since_start(sender.tracker.submitted.sent))

    def _record_end(self, sender: Sender) -> None:
        """Store how the run has ended, in its record and its upload state."""
        self._ended_at = self._machine.uptime()
        self.is_connected = False
        tracker = sender.tracker
        is_delivered = self._client.has_ended_complete()
        self.record.exit_code = self._streams.exit_code()
        if not self.was_interrupted:
            ending = self._streams.ending()
            ends = [s.spec.end for s in self._streams.all() if s.own and s.spec.end]
            if self._client.is_joined and ends:  # wandb ends the run with the script's exit code
                ending = ending._replace(exit_code=ends[-1].exit_code)
            tracker.state.ending = ending
            self._lease.unregister_live_run()
            self.record.is_rebuild_done = bool(self.record.streams.rebuilt_to)
        if self.record.is_shared:  # it cannot be read back, so wandb's report must do
            tracker.confirm(tracker.copy_submitted())
            self._monitor.publish_confirmed(tracker.state)
        if is_delivered:
            self._forget_media_folder()
        tracker.close(is_delivered)
        self._streams.store_finished_indexes(self._lease.state_writer)
        self._lease.save()

    def _forget_media_folder(self) -> None:
        """Record that wandb has uploaded all media files, unless the run is offline."""
        if not self.record.is_offline:
            self.record.media_folder = None

    def _points_since_start(self, sent: SentRanges) -> int:
        before = self._sent_at_start
        return max(0, (sent.points - sent.left_out) - (before.points - before.left_out))

    def _was_preempted(self) -> bool:
        """Return whether Slurm has preempted the trainer's last attempt."""
        if self._streams.exit_code() == 0 or not (journals := self._streams.journals()):
            return False
        last = journals.get(self._streams.jobs().trainer_streams()[-1].key)
        slurm_job = last.spec.settings.slurm if last else None
        return bool(slurm_job and environment.was_preempted(slurm_job))
