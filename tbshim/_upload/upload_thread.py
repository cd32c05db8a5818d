"""Hosts an uploader on a thread, for streams that are being written now."""

import contextlib
import dataclasses
import enum
import time
from collections.abc import Callable
from typing import Any

from tbshim._base.pace import resting_while
from tbshim._base.reporter import Reporter, describe
from tbshim._base.worker import Flag, Worker
from tbshim._folder import formats
from tbshim._folder.leases import LeaseState
from tbshim._folder.log_folder import LogFolder
from tbshim._upload import journal_stream
from tbshim._upload.claim import WriterClaim
from tbshim._upload.client import Client, RunCancelled, UploadStopped
from tbshim._upload.holder import Holder
from tbshim._upload.run_record import RunRecord
from tbshim._upload.stream_cache import LiveStream, StreamCache
from tbshim._upload.uploader import StopSignals, UploadPolicy

THREAD_NAME = "W&B"
# As often as the dispatcher hands over new batches.
_POLL_SECONDS = 0.25
# While the start is put off, someone may ask for the run, and then waits at most this much longer.
_POLL_BEFORE_START_SECONDS = 0.02
# A guest reads the run's lease this often, which is once for each of its heartbeats.
_GUEST_POLL_SECONDS = 2
# Of `close_timeout`. The wait for a confirmation must be over before the program gives up on us.
_SHARE_FOR_CONFIRMING = 0.8
_POLICY = UploadPolicy(
    # Evaluation may add to a row some seconds after training. Later, a second row is better than
    # a chart that lags.
    idle_seconds=30,
    # Rows that stay in memory for long set off a full garbage collection, slow in a trainer.
    backlog_burst_points=4096,
)


class UploadState(enum.Enum):
    """How an upload stands. The values are the words that `stats()` uses."""

    CONNECTING = "connecting"
    RUNNING = "running"
    FAILED = "failed"
    CLOSED = "closed"
    DISABLED = "disabled"


class UploadThread:
    """Gets live streams to one run. Any thread may call its methods, which only queue work.

    It uploads while this process holds the run, and is a guest while another does; see `claim.py`.
    It starts once the flag `after` is set, and the run `start_delay` seconds later, unless
    `hurry` is called. With `shares_gil`, it rests now and then so that training can run.
    """

    def __init__(
        self,
        client: Client,
        reporter: Reporter,
        after: Flag | None,
        start_delay: float,
        shares_gil: bool,
        close_timeout: float,
    ) -> None:
        self._close_timeout = close_timeout
        self._confirm_until = 0.0
        self.state = UploadState.CONNECTING
        self.has_joined_live_run = False  # another process was uploading to it at the start
        self.is_confirmed = False  # for the program's run: W&B has shown our last rows
        # Each of these is also set if the upload stops before it gets that far.
        self.has_chosen_run = Flag()
        self.has_started = Flag()  # here, or in the process whose guest this is
        self.has_run_object = Flag()  # after `need_run`
        self.has_ended = Flag()
        self._client = client
        self._reporter = reporter
        self._shares_gil = shares_gil
        self._start_at = time.monotonic() + start_delay
        self._is_hurried = False
        self._needs_run = client.is_joined
        self._signals = StopSignals()
        self._claim: WriterClaim | None = None
        self._holder: Holder | None = None
        self._last_holder: Holder | None = None  # it stays after the end
        self._record: RunRecord | None = None
        self._was_guest = False
        self._streams: list[LiveStream] = []
        self._worker = Worker(THREAD_NAME, self._give_up, self._tick)
        # A thread of its own, since the other may be busy for long with a backlog or an outage.
        self._pinner = Worker("pin", reporter.failure)
        self._has_pinned = False
        self._has_connected = False  # the present holder
        if after:
            self._worker.put(after.wait)

    @property
    def is_active(self) -> bool:
        return self.state in (UploadState.CONNECTING, UploadState.RUNNING)

    @property
    def stored_url(self) -> str | None:
        """The run's page, as the folder has it."""
        if self._record is None or self._record.last_start.is_offline:
            return None
        return self._record.address.url

    def add(self, folder: LogFolder, cache: StreamCache) -> None:
        """Upload a stream. The first one decides which run this is."""
        cache.has_reader = self.state not in (UploadState.DISABLED, UploadState.FAILED)
        self._worker.put(lambda: self._add(LiveStream(folder, cache)))

    def remove(self, folder: LogFolder, cache: StreamCache) -> None:
        """Give up a stream, because it moves to another run with all its points."""
        # At once, or `_stop` could clear `has_reader` after the stream's next run has set it.
        self._forget(cache)
        self._worker.put(lambda: self._remove(LiveStream(folder, cache)))

    def hurry(self) -> None:
        """Start the run now, since the program is waiting for it."""
        self._is_hurried = True

    def need_run(self) -> None:
        """Have the run in this process from now on, and then set `has_run_object`."""
        if not self._needs_run:
            self._needs_run = True
            self._pinner.put(self._pin)

    def drain(self, done: Flag) -> None:
        """Send every row so far, and then set `done`."""
        self._worker.put(lambda: self._send(Holder.drain), done)

    def end(self) -> None:
        """Send everything and end the run, or leave that to its holder. Then set `has_ended`."""
        if not self._signals.shutdown.is_set:
            self._confirm_until = time.monotonic() + _SHARE_FOR_CONFIRMING * self._close_timeout
            self._signals.shutdown.set()
            self._worker.put(self._end, self.has_ended)

    def stop_retrying(self) -> None:
        """The time for the end has run out."""
        self._signals.deadline_passed.set()

    def note_finished_by_program(self) -> Flag:
        """The program has ended its run. Return a flag that is set once W&B has been asked."""
        return self._worker.put(self._confirm_programs_run)

    def run_names(self) -> dict[str, Any]:
        """Return the settings that would make a later stream continue this run."""
        record = self._record
        if record is None:
            return {}
        address = record.address
        return {"run_id": record.wandb_id, "project": address.project, "entity": address.entity}

    def has_earlier_streams(self) -> bool:
        """Return whether the run is one that another writer began."""
        return self._record is not None and len(self._record.streams.active) > len(self._streams)

    def exit_code(self) -> int:
        """Return the run's status, as of this process's last look at the folder."""
        if self._last_holder is None:
            return 0
        return self._last_holder.uploader.exit_code()

    def _add(self, stream: LiveStream) -> None:
        folder, cache = stream
        self._streams.append(stream)
        # Nobody else could read its points; or wandb lets each process write to the run.
        self._needs_run |= not cache.has_files or cache.spec.settings.get("mode") == "shared"
        if self._client.is_disabled():
            self._reporter.debug("wandb's own settings have disabled W&B")
            self._stop(UploadState.DISABLED)
        if not self.is_active:
            return
        if self._claim is None:
            stop = self._signals.deadline_passed
            settings = cache.spec.settings
            self._claim = WriterClaim(folder, cache.stream, settings, stop, self._reporter)
        else:
            self._claim.add_stream(folder.path, cache.stream)
        if self._holder:
            self._holder.uploader.add_stream(folder.path, cache)
        else:
            self._try_to_hold(self._claim)

    def _remove(self, stream: LiveStream) -> None:
        folder, cache = stream
        self._forget(cache)
        if self.is_active and self._claim:
            self._claim.remove_stream(folder.path, cache.stream)
        if self.is_active and self._holder:
            self._holder.uploader.remove_stream(folder.path, cache)

    def _forget(self, cache: StreamCache) -> None:
        self._streams = [stream for stream in self._streams if stream.cache is not cache]

    def _try_to_hold(self, claim: WriterClaim) -> None:
        claim.needs_run = self._needs_run
        lease = claim.try_to_hold()
        self._record = claim.record
        self.has_joined_live_run = claim.has_joined_live_run
        own_streams = self._streams
        if lease and own_streams:
            policy = dataclasses.replace(
                _POLICY, shares_gil=self._shares_gil, takes_over=self._was_guest
            )
            self._holder = Holder(
                lease,
                own_streams,
                self._client,
                policy,
                self._signals,
                lambda: claim.has_pin,
                self._reporter,
            )
            self._last_holder = self._holder
            self._has_pinned = claim.needs_run
            self.has_chosen_run.set()
            self._holder.begin()
        elif lease:  # its streams have just moved to another run
            lease.release()
        else:
            self._reporter.debug("another process holds the run, and uploads this one's points")
            self._was_guest = True
            self.has_chosen_run.set()

    def _tick(self) -> float | None:
        claim = self._claim
        if not (self.is_active and claim and self._streams):
            return None
        if self._holder and self._needs_run and not claim.needs_run:
            self._pin()
        if self._holder and self._holder.is_asked_to_hand_over.is_set:
            self._hand_over(self._holder)
        if self._holder is None and (self._needs_run or claim.state_of_run() is LeaseState.FREE):
            self._try_to_hold(claim)
        if self._holder is None:
            return self._wait_as_guest(claim)
        if not self._is_hurried and time.monotonic() < self._start_at:
            return _POLL_BEFORE_START_SECONDS
        with resting_while(self._may_rest):
            self._send(self._sync_unless_jobs_wait)
        return _POLL_SECONDS

    def _pin(self) -> None:
        """Keep the run here. If another process has asked for it first, move on to another."""
        holder = self._holder
        claim = self._claim
        if holder and claim:
            claim.needs_run = True
            self._has_pinned = claim.pin()
            if not self._has_pinned:
                holder.is_asked_to_hand_over.set()
            elif self._has_connected:
                self.has_run_object.set()
        else:
            self._worker.put()

    def _hand_over(self, holder: Holder) -> None:
        self._reporter.debug("another process needs the run, and gets it")
        if holder.uploader.is_connected:
            with contextlib.suppress(RunCancelled):
                holder.finish()
        self._holder = None
        self._has_connected = False
        self._was_guest = True
        holder.release()

    def _wait_as_guest(self, claim: WriterClaim) -> float:
        self.state = UploadState.RUNNING
        for _, cache in self._streams:
            cache.leave_to_the_disk()
            cache.counts.sent[cache.stream] = cache.offered  # the rest is up to the holder
        if not self.has_started.is_set and self._is_hurried:
            self._record = claim.stored_record() or self._record
            if self._record and (self._record.address.url or self._record.last_start.is_offline):
                self.has_started.set()
            return _POLL_SECONDS
        return _GUEST_POLL_SECONDS

    def _sync_unless_jobs_wait(self, holder: Holder) -> None:
        """Let a queued `add` run first, so that all streams go into the same rows."""
        if not self._worker.has_jobs_waiting():
            holder.sync_once()

    def _may_rest(self) -> bool:
        """Never while the program may be waiting for this thread."""
        is_run_awaited = self._is_hurried and not self.has_started.is_set
        return self._shares_gil and not is_run_awaited and not self._worker.has_jobs_waiting()

    def _end(self) -> None:
        if not (self.is_active and self._claim):
            return
        if self._holder is None:
            self._end_as_guest(self._claim)
        if holder := self._holder:
            try:
                self._call(holder, Holder.finish)
            except RunCancelled:
                holder.uploader.abandon()
            if holder.uploader.progress().was_interrupted:  # by a process that wants the run
                self._hand_over(holder)
                self._end()
        holder = self._holder
        self._stop(UploadState.CLOSED)
        if holder:
            holder.uploader.confirm(self._confirm_until - time.monotonic())
        for _, cache in self._streams:
            cache.clear()

    def _end_as_guest(self, claim: WriterClaim) -> None:
        """Return once some holder is sure to upload our last points. That may be this process."""
        if not self._streams:
            claim.leave()
            return
        poll_seconds = self._streams[0].folder.poll_seconds
        while self._holder is None:
            if all(map(_is_written, self._streams)):
                state = claim.state_of_run()
                is_free = state is LeaseState.FREE
                if state is LeaseState.LIVE or (is_free and claim.has_run_ended_whole()):
                    self._wait_as_guest(claim)
                    return
                if is_free:
                    self._try_to_hold(claim)
                    continue
            if self._signals.deadline_passed.wait(poll_seconds):
                raise UploadStopped("the process that uploads this run did not finish in time")

    def _confirm_programs_run(self) -> None:
        if self._claim:
            self._claim.release()
        if self._last_holder and self.state is UploadState.CLOSED:
            seconds = _SHARE_FOR_CONFIRMING * self._close_timeout
            self.is_confirmed = self._last_holder.uploader.confirm(seconds) is not None

    def _send(self, method: Callable[[Holder], None]) -> None:
        if self.is_active and self._holder:
            with contextlib.suppress(RunCancelled):  # its writers are about to end this upload
                self._call(self._holder, method)

    def _call(self, holder: Holder, method: Callable[[Holder], None]) -> None:
        holder.uploader.connect()
        self.state = UploadState.RUNNING
        self._has_connected = True
        self.has_started.set()
        if self._has_pinned:
            self.has_run_object.set()
        method(holder)

    def _give_up(self, what: str, error: Exception) -> None:
        self._reporter.debug(f"the upload stops: {describe(error)}")
        if not self._signals.deadline_passed.is_set:  # else `close()` has reported the loss
            self._reporter.failure("W&B logging has stopped", error)
        try:
            if self.is_active and self._holder:
                self._holder.uploader.abandon()
        finally:
            self._stop(UploadState.FAILED)

    def _stop(self, state: UploadState) -> None:
        self.state = state
        for _, cache in self._streams:
            cache.has_reader = False
        is_program_still_uploading = False
        if holder := self._holder:
            self._holder = None
            holder.release()
            has_guests = bool(holder.streams.others_live())
            is_program_still_uploading = self._client.is_joined and has_guests
        # A guest must not resume the run before the program has ended it.
        if self._claim and not is_program_still_uploading:
            self._claim.release()
        self.has_chosen_run.set()
        self.has_started.set()
        self.has_run_object.set()


def _is_written(stream: LiveStream) -> bool:
    """Return whether all of a stream that has ended is in the folder."""
    journal = formats.journal_path(stream.folder.path, stream.cache.stream)
    return journal.exists() and not journal_stream.is_leased(journal)
