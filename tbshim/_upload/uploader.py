"""The loop that sends a run what its log folder has, and retries after a fault."""

import math
import os
import shlex
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

from tbshim._base import environment
from tbshim._base.reporter import Reporter, describe_error
from tbshim._folder import formats
from tbshim._folder.batches import Batch
from tbshim._folder.machine import Machine
from tbshim._folder.record_kinds import Log
from tbshim._reading import journal_stream
from tbshim._reading.journal_stream import LiveStream
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.grouping import Row
from tbshim._rows.source_ranges import SentRanges
from tbshim._runs.protocols import (
    Client,
    ContentRefused,
    LeaseLost,
    RateLimited,
    RunBroken,
    RunCancelled,
    RunLiveElsewhere,
    ServerUnreachable,
    StopSignals,
    UploadPolicy,
    UploadRefused,
    UploadStopped,
)
from tbshim._runs.run_lease import RunLease
from tbshim._runs.upload_state import EMPTY_RECORD, RunEnding, RunHistory, ServerState, UploadState
from tbshim._upload import readback
from tbshim._upload.connect import StartedRun, UploadContext, connect
from tbshim._upload.monitor import LiveAlerts, Monitor, RowRate
from tbshim._upload.readback import Deadline, ReadbackResult, read_back
from tbshim._upload.sender import Sender, SenderContext

# Says whether an uploader tries again after a fault, and how long it pauses first.

# The pause between attempts starts below the time that a restart of wandb takes. It doubles up to
# 10 s, so we reconnect within that time once an outage is over.
_FIRST_PAUSE_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 10

# Few, because the caller is waiting; but enough for a stray error or a dead core process.
_ATTEMPTS_AT_SHUTDOWN = 4

# A refusal may last, so the pause after each one in a row is longer. The first may be a stray one.
_PAUSES_AFTER_REFUSALS = (0.25, 5, 60, 300, 600)


class Retries:
    """For one uploader. A row is `settled` once it has arrived or has been given up."""

    def __init__(
        self, waits_out_outages: bool, signals: StopSignals, machine: Machine, reporter: Reporter
    ) -> None:
        self._waits_out_outages = waits_out_outages
        self._signals = signals
        self._machine = machine
        self._reporter = reporter
        self._refusals_in_a_row = 0
        self._settled_at_refusal: int | None = None

    def note_refusal(self, settled: int) -> bool:
        """Return whether rows have been settled since the last one, which ends a series of them.

        Nothing else does, since starting the run works each time.
        """
        has_progressed = settled != self._settled_at_refusal
        if has_progressed:
            self._settled_at_refusal = settled
            self._refusals_in_a_row = 0
        return has_progressed

    def is_allowed(self, error: Exception, attempts: int) -> bool:
        """Retry for ever while training runs. During shutdown, retry an outage until the
        deadline, and any other error a few times.
        """
        if self._signals.deadline_passed.is_set:
            return False
        if not self._signals.shutdown.is_set:
            return True
        if isinstance(error, ServerUnreachable):
            return self._waits_out_outages
        return attempts < _ATTEMPTS_AT_SHUTDOWN

    def pause_after(self, error: Exception, attempts: int) -> None:
        """Report the error, and wait. The shutdown ends the wait, unless it is for an outage."""
        if isinstance(error, UploadRefused):
            pause = _PAUSES_AFTER_REFUSALS[: self._refusals_in_a_row + 1][-1]
            self._refusals_in_a_row += 1
            self._reporter.failure("W&B has refused an upload; retrying in the background", error)
        else:
            doublings = min(attempts - 1, 32)
            pause = min(_FIRST_PAUSE_SECONDS * 2**doublings, _MAX_PAUSE_SECONDS)
            self._reporter.failure("cannot upload to W&B; retrying in the background", error)
        self._reporter.debug(
            f"attempt {attempts} failed, retrying in {pause} s: {describe_error(error)}"
        )
        is_outage = isinstance(error, ServerUnreachable)
        signals = self._signals
        self._machine.wait(signals.deadline_passed if is_outage else signals.shutdown, pause)

    def wait_out_outage(self) -> bool:
        """Pause, and return True; or return False if there is no time for that."""
        if not self._waits_out_outages:
            return False
        return not self._machine.wait(self._signals.deadline_passed, _MAX_PAUSE_SECONDS)


# The uploader: it compares a log folder with its W&B run, and sends what the run lacks.
#
# Live logging, a restart, a crash, a dead core process and `tbshim sync` are all this one loop.
# They differ in their policy, and in who calls it when.

# Rows are sent whenever this much has been read. It bounds memory, and is still enough for tags
# that are logged one after another, each for a thousand steps, to share their rows.
_BURST_POINTS = 2**15
_BURST_BYTES = 64 * 2**20
# A check is a round trip to wandb's core, which uploads only every 15 s anyway.
_CHECK_SECONDS = 5
# How late a wait for the server's count notices that it is to stop.
_STOP_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class UploadTotals:
    """What an uploader has done so far, in points."""

    sent: int
    calls: Counter[str]  # the same by stream, with a value that is logged both ways as two
    lost: int  # refused by the server, or too large for it
    skipped: int  # excluded, or without an x-axis
    was_interrupted: bool  # there may be batches that it has not read


class Uploader:
    """Sends a folder's points to one W&B run, each once. One thread calls it at a time.

    The methods that reach W&B connect if need be, and retry after a fault. They raise
    UploadStopped once W&B has refused the run or the signals allow no more retries. The host must
    then call `abandon`; and it releases the lease in any case. After `finish` and that release, it
    calls `confirm`. `on_batch` is told of each batch that has been read, and `on_sent` of the
    points that have been sent in all.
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
        on_sent: Callable[[int], None] = lambda points: None,
    ) -> None:
        self.record = lease.record
        self.progress = 0  # see `UploadStatus`
        self._lease = lease
        self._streams = streams
        self._client = client
        self._policy = policy
        self._signals = signals
        self._reporter = reporter
        self._on_batch = on_batch
        self._on_sent = on_sent
        self._machine = lease.folder.machine
        self._monitor = Monitor(streams, lambda: client.address, reporter)
        deadline = Deadline(self._machine, self._pause_for_count, policy.idle_count)
        self._context = UploadContext(
            client, lease, streams, deadline, policy.default_labels, reporter
        )
        self._sender_parts = SenderContext(
            context=self._context,
            monitor=self._monitor,
            reconnect=self._reconnect,
            exit_code=self.exit_code,
            on_all_refused=self._pause_while_all_is_refused,
            on_lost=self._count_lost,
            on_rows=self._watch_rate,
        )
        self._alerts = LiveAlerts(streams, reporter)
        self._retries = Retries(policy.wait_out_outages, signals, self._machine, reporter)
        self._row_rate = RowRate(reporter)
        self._upload_state = lease.upload_state  # as they stand while there is no connection
        self._sender: Sender | None = None  # of the latest connection
        self._history: RunHistory | None = None
        self._is_connected = False
        self._was_refused = False  # the last connection, for what an upload held
        self._at_start = SentRanges()
        self._own_names: set[str] = set()
        self._lost = 0
        self._was_interrupted = False
        self._next_check_at = 0.0
        self._ended_at = 0.0

    @property
    def is_connected(self) -> bool:
        return self._is_connected

    def add_stream(self, live: LiveStream) -> None:
        """Upload a stream of the trainer that this uploader works for, too."""
        name = os.path.relpath(live.stream.path, self._lease.folder.path)
        self._streams.add_live(name, live)
        self._own_names.add(live.stream.name)
        self._lease.add_streams([name])
        self.record.exit_code = None
        self._lease.save()

    def verify(self) -> ReadbackResult:
        """Read the whole run back, and go by that from now on. Raises UploadStopped."""
        if self.record.is_shared:
            raise UploadStopped("a run in shared mode cannot be read back")
        history = self._lease.registry.history_of(self.record, self._client.server())
        try:
            result = read_back(history, self._upload_state, self._context.deadline, verify=True)
        except ServerUnreachable as error:
            raise UploadStopped(str(error)) from error
        if result.problem:
            raise UploadStopped(str(result.problem))
        if result.exists:
            state = self._upload_state.server_state or ServerState()
            state.confirm(result.progress, self._machine.time())
            self._upload_state = self._lease.upload_state = UploadState(
                state, offline=self._upload_state.offline
            )
            self._lease.state_writer.put(self._lease.state_files.state, formats.encode(state), True)
            self._lease.state_writer.put(self._lease.state_files.in_flight, EMPTY_RECORD)
        return result

    def connect(self) -> None:
        """Start or resume the run, if that has not been done."""
        self._with_retries(lambda sender: None)

    def sync_once(self) -> UploadTotals:
        """Read all that is new, and send the rows that are complete."""
        self._with_retries(self._sync)
        return self.totals()

    def drain(self) -> UploadTotals:
        """Read all that is new, and send every row, open ones too."""
        self._with_retries(self._drain)
        return self.totals()

    def interrupt(self) -> None:
        """Have `finish` read no more."""
        self._was_interrupted = True

    def finish(self) -> UploadTotals:
        """Send everything, and end the run.

        After an interruption nothing more is read. Open rows are then left for the next uploader,
        which sends them whole.
        """
        self._with_retries(self._drain_and_end_run)
        self._monitor.stop()
        self._note_end()
        totals = self.totals()
        self._reporter.debug(f"run {self.record.id} is done: {totals}")
        return totals

    def abandon(self) -> None:
        """Give up the run after an error."""
        self._reporter.debug(f"run {self.record.id} is given up: {self.totals()}")
        self._monitor.stop()
        self._disconnect()

    def confirm(self, seconds: float = math.inf, first_look: float = 0) -> int | None:
        """Wait, at most so long, for the server to show the rows of a run that has ended.

        The server is first asked after that share of its lag has passed since the end.

        A line says so if it does not. Return the run's row count if it does. For a run of the
        script's, call it once the script has ended that.
        """
        state = self._upload_state.server_state
        if self._sender is None or state is None or not self._client.has_ended_complete():
            return None
        if self._client.is_joined:
            self._forget_media()
            self._lease.save()
        in_flight = self._upload_state.latest_progress
        confirmed = in_flight
        if self._history and self._upload_state.in_flight:
            look_at = self._ended_at + first_look * self._history.server.max_lag
            self._machine.wait(self._signals.interrupted, max(0, look_at - self._machine.uptime()))
            result = self._wait_for_last_rows(self._history, seconds)
            if result.problem and self._client.is_joined:  # as after the script's `teardown`
                return None  # the uploader process asks again
            confirmed = result.progress
            state.confirm(confirmed, self._machine.time())
            self._monitor.update_stats(state)
        if not self._lease.is_folder_gone():
            self._monitor.index_journals(
                state.sent_ranges_with(confirmed, self.record.streams.refused, 0)
            )
        if (waiting := in_flight.sent.points - confirmed.sent.points) <= 0:
            return confirmed.rows
        command = shlex.join(["tbshim", "status", "--verify", str(self._streams.folder)])
        self._reporter.warn(
            f"the last {waiting:,} points were uploaded, and are not confirmed yet; to ask W&B"
            f" again, run: {command}"
        )
        return None

    def totals(self) -> UploadTotals:
        if self._sender is None:
            return UploadTotals(0, Counter(), self._lost, 0, self._was_interrupted)
        now = self._sender.tracker.submitted.sent
        calls = Counter(now.calls) - Counter(self._at_start.calls)
        skipped = self._sender.reader.skipped().total()
        return UploadTotals(
            self._points_sent(now), calls, self._lost, skipped, self._was_interrupted
        )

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
                self._streams.refresh_own()
                action(self._connected_sender())
                return
            except UploadStopped as error:
                if not isinstance(error, RunCancelled | LeaseLost | RunLiveElsewhere):
                    self._note_error(str(error))
                raise
            except Exception as error:
                self._note_error(describe_error(error))
                self._disconnect()
                if isinstance(error, RateLimited) and not self._signals.deadline_passed.is_set:
                    continue  # the next question waits for as long as W&B asks
                if self._client.has_lost_run_object:
                    raise RunBroken(describe_error(error)) from error
                has_progressed = isinstance(error, UploadRefused) and self._note_refusal()
                if isinstance(error, ContentRefused):
                    self._was_refused = True
                    if has_progressed and not self._signals.deadline_passed.is_set:
                        self._reporter.debug(f"searching for a refused row: {error}")
                        continue
                attempts += 1
                if not self._retries.is_allowed(error, attempts):
                    raise UploadStopped(str(error)) from error
                self._retries.pause_after(error, attempts)

    def _note_refusal(self) -> bool:
        settled = self._upload_state.confirmed.own_rows + len(self.record.streams.refused)
        return self._retries.note_refusal(settled)

    def _pause_while_all_is_refused(self) -> None:
        self._note_refusal()
        self._retries.pause_after(UploadRefused("it takes no row"), attempts=0)

    def _note_error(self, message: str) -> None:
        error = self._monitor.format_upload_error(message)
        if self._sender and not self._sender.tracker.is_closed:
            self._sender.tracker.set_error(error)
            return
        state = self._upload_state.server_state = self._upload_state.server_state or ServerState()
        if error != state.last_error:
            state.last_error = error
            self._lease.state_writer.put(
                self._lease.state_files.state, formats.encode(state), is_durable=True
            )

    def _disconnect(self) -> None:
        self._is_connected = False
        self._monitor.disconnect()
        self._client.disconnect(self.exit_code())
        self._close_tracker(is_delivered=False)

    def _close_tracker(self, is_delivered: bool) -> None:
        if self._sender and not self._sender.tracker.is_closed:
            self._sender.tracker.close(is_delivered)
            self._upload_state = self._sender.tracker.upload_state()

    def _note_end(self) -> None:
        self._ended_at = self._machine.uptime()
        self._is_connected = False
        if self._sender is None:
            return
        tracker = self._sender.tracker
        is_delivered = self._client.has_ended_complete()
        self.record.exit_code = self._streams.exit_code()
        if not self._was_interrupted:
            tracker.state.ending = self._ending()
            self._lease.unregister_live_run()
            self.record.is_rebuild_done = bool(self.record.streams.rebuilt_to)
        if self.record.is_shared:  # wandb's word is all that there will ever be
            tracker.confirm(tracker.expected())
            self._monitor.update_stats(tracker.state)
        if is_delivered:
            self._forget_media()
        self._close_tracker(is_delivered)
        self._sum_up_finished_streams()
        self._lease.save()

    def _ending(self) -> RunEnding:
        """At exit, wandb ends a run of the script's with that process's own status."""
        ending = self._streams.ending()
        own = [s.spec.end for s in self._streams.all() if s.own and s.spec.end]
        if self._client.is_joined and own:
            return ending._replace(exit_code=own[-1].exit_code)
        return ending

    def _forget_media(self) -> None:
        """wandb has uploaded the files of the run's last online start, if this was one."""
        if not self.record.is_offline:
            self.record.media_folder = None

    def _wait_for_last_rows(self, history: RunHistory, seconds: float) -> ReadbackResult:
        give_up_at = self._machine.uptime() + seconds

        def pause(wanted: float) -> bool:
            left = give_up_at - self._machine.uptime()
            is_cut_short = self._machine.wait(self._signals.interrupted, max(0, min(wanted, left)))
            return wanted <= left and not is_cut_short

        deadline = Deadline(self._machine, pause)
        registry = self._lease.registry
        try:
            return readback.confirm_rows(
                registry, self.record, self._upload_state, history.server, deadline, gives_up=False
            )
        except ServerUnreachable as error:
            return ReadbackResult(self._upload_state.confirmed, problem=error)

    def _pause_for_count(self, seconds: float) -> bool:
        """See `Deadline`. An uploader never starts the run too soon: it raises instead."""
        end = self._machine.uptime() + seconds
        while (left := end - self._machine.uptime()) > 0:
            self.progress += 1
            if self._signals.interrupted.is_set:
                self._was_interrupted = True
                raise RunCancelled("it was interrupted before it had started the run")
            if self._machine.wait(self._signals.deadline_passed, min(left, _STOP_POLL_SECONDS)):
                raise UploadStopped("W&B had yet to show the rows that were sent before")
        return True

    def _connected_sender(self) -> Sender:
        """Connect if need be. Reading then starts again, after what the run turns out to have."""
        if self._sender and self._is_connected:
            return self._sender
        is_first = self._sender is None
        is_start = is_first and not self._policy.takes_over
        started = self._connect(is_start)
        if is_first:
            self._at_start = SentRanges.union([started.tracker.submitted.sent])
            self._sum_up_finished_streams()
        suspects = max(1, started.lost_rows) if self._was_refused else 0
        self._was_refused = False
        self._sender = Sender(self._sender_parts, started, suspects)
        self._sender.send_description()
        self._is_connected = True
        self._next_check_at = 0.0
        return self._sender

    def _reconnect(self) -> StartedRun:
        if self._sender:
            self._upload_state = self._sender.tracker.upload_state()
        return self._connect(is_start=False)

    def _connect(self, is_start: bool) -> StartedRun:
        self._stop_if_lease_is_lost()
        started = connect(self._context, self._upload_state, is_start)
        self._history = started.history
        sent = started.tracker.submitted
        self._reporter.debug(
            f"run {self.record.id} resumes at _step {sent.next_step}, with {sent.sent.points}"
            f" points in {sent.own_rows} rows; {started.lost_rows} rows had not arrived"
        )
        return started

    def _sum_up_finished_streams(self) -> None:
        if content := self._streams.finished_indexes():
            path = journal_stream.finished_indexes_path(
                self._lease.registry.folder.path, self.record.id
            )
            self._lease.state_writer.put(path, content, is_durable=True)

    def _sync(self, sender: Sender) -> None:
        self._read_and_send(sender)
        if self._was_interrupted:
            return
        sender.pending.close_idle_rows(self._policy.idle_seconds, self._machine.uptime())
        self._send(sender)
        self._send_live_alerts(sender, is_end=False)
        sender.record_positions_without_rows(is_end=False)
        sender.read_again_if_needed()
        if self._machine.uptime() >= self._next_check_at:
            self._next_check_at = self._machine.uptime() + _CHECK_SECONDS
            self._client.check()

    def _drain(self, sender: Sender) -> None:
        self._read_and_send(sender)
        if self._was_interrupted:
            return
        sender.pending.rows.close_all()
        self._send(sender)
        if sender.read_again_if_needed():
            self._drain(sender)
            return
        sender.send_trials()
        self._send_live_alerts(sender, is_end=True)
        sender.record_positions_without_rows(is_end=True)
        self._client.check()

    def _drain_and_end_run(self, sender: Sender) -> None:
        if not self._was_interrupted:
            self._drain(sender)
            sender.send_last_rows(self._retries.wait_out_outage)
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
            self.progress += 1
            if self._signals.interrupted.is_set:
                self._was_interrupted = True
                return
            points += len(batch.record.values if isinstance(batch.record, Log) else batch.tags) + 1
            media_bytes += batch.media_bytes
            if points >= _BURST_POINTS or media_bytes >= _BURST_BYTES:
                self._send(sender)
                points = 0
                media_bytes = 0

    def _send(self, sender: Sender) -> None:
        self._stop_if_lease_is_lost()
        sender.send_complete_rows()
        self._on_sent(self._points_sent(sender.tracker.submitted.sent))

    def _send_live_alerts(self, sender: Sender, is_end: bool) -> None:
        if self._own_names:  # else this is a sync
            for due in self._alerts.due(is_end):
                sender.send_alert(*due)

    def _watch_rate(self, rows: list[Row]) -> None:
        if own := self._own_names:
            ranges = (row.sources.ranges for row in rows)
            self._row_rate.add([*compress(rows, (s and s[0].stream in own for s in ranges))])

    def _stop_if_lease_is_lost(self) -> None:
        if self._lease.is_lost():
            raise LeaseLost("another process took the run over while this one was paused")

    def _points_sent(self, now: SentRanges) -> int:
        return max(0, now.points - now.left_out - self._at_start.points + self._at_start.left_out)

    def _was_preempted(self) -> bool:
        if self._streams.exit_code() == 0 or not (journals := self._streams.journals()):
            return False
        last = journals.get(self._streams.jobs().trainer_streams()[-1].key)
        start = last.spec.settings.slurm if last else None
        return bool(start and environment.was_preempted(start))

    def _count_lost(self, stream: str, points: int) -> None:
        self._lost += points
        if live := self._streams.own().get(stream):
            live.delivery.refused += points
