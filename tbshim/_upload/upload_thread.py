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
from tbshim._folder.discovery import event_files_of
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.acquire import lease_for_writer
from tbshim._upload.client import Client, RunCancelled, UploadStopped
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.stream_cache import StreamCache
from tbshim._upload.uploader import Progress, StopSignals, Uploader, UploadPolicy

THREAD_NAME = "W&B"
# As often as the dispatcher hands over new batches.
_POLL_SECONDS = 0.25
# While the start is put off, someone may ask for the run, and then waits at most this much longer.
_POLL_BEFORE_START_SECONDS = 0.02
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
    """Uploads live streams to one run. Any thread may call its methods, which only queue work.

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
    ) -> None:
        self.state = UploadState.CONNECTING
        # Each of these is also set if the upload stops before it gets that far.
        self.has_chosen_run = Flag()
        self.has_started = Flag()
        self.has_ended = Flag()
        self._client = client
        self._reporter = reporter
        self._shares_gil = shares_gil
        self._start_at = time.monotonic() + start_delay
        self._is_hurried = False
        self._signals = StopSignals()
        self._lease: RunLease | None = None
        self._uploader: Uploader | None = None
        self._caches: list[StreamCache] = []
        self._worker = Worker(THREAD_NAME, self._give_up, self._tick)
        if after:
            self._worker.put(after.wait)

    @property
    def is_active(self) -> bool:
        return self.state in (UploadState.CONNECTING, UploadState.RUNNING)

    def add(self, folder: LogFolder, cache: StreamCache) -> None:
        """Upload a stream. The first one decides which run this is."""
        cache.has_reader = self.state not in (UploadState.DISABLED, UploadState.FAILED)
        self._worker.put(lambda: self._add(folder, cache))

    def remove(self, folder: LogFolder, cache: StreamCache) -> None:
        """Give up a stream, because it moves to another run with all its points."""
        # At once, or `_stop` could clear `has_reader` after the stream's next run has set it.
        self._forget(cache)
        self._worker.put(lambda: self._remove(folder, cache))

    def hurry(self) -> None:
        """Start the run now, since the program is waiting for it."""
        self._is_hurried = True

    def drain(self, done: Flag) -> None:
        """Send every row so far, and then set `done`."""
        self._worker.put(lambda: self._send(Uploader.drain), done)

    def end(self) -> None:
        """Send everything and end the run, and then set `has_ended`."""
        if not self._signals.shutdown.is_set:
            self._signals.shutdown.set()
            self._worker.put(self._end, self.has_ended)

    def stop_retrying(self) -> None:
        """The time for the end has run out."""
        self._signals.deadline_passed.set()

    def note_finished_by_program(self) -> Flag:
        """The program has ended its run. Return a flag that is set once the folder says so."""
        return self._worker.put(self._record_if_ended_whole)

    def run_names(self) -> dict[str, Any]:
        """Return the settings that would make a later stream continue this run."""
        if self._uploader is None:
            return {}
        record = self._uploader.record
        address = record.address
        return {"run_id": record.wandb_id, "project": address.project, "entity": address.entity}

    def _add(self, folder: LogFolder, cache: StreamCache) -> None:
        self._caches.append(cache)
        if self._client.is_disabled():
            self._reporter.debug("wandb's own settings have disabled W&B")
            self._stop(UploadState.DISABLED)
        elif self.is_active and self._uploader:
            self._uploader.add_stream(folder.path, cache)
        elif self.is_active:
            self._choose_run(folder, cache)

    def _choose_run(self, folder: LogFolder, cache: StreamCache) -> None:
        reporter = self._reporter
        stop = self._signals.deadline_passed
        lease = lease_for_writer(folder, cache.stream, cache.spec.settings, stop, reporter)
        self._lease = lease
        streams = RunStreams(
            lease.folder,
            lease.record,
            reporter,
            reporter.say,
            state_folder=lease.registry.folder.path,
        )
        policy = dataclasses.replace(_POLICY, shares_gil=self._shares_gil)
        self._uploader = Uploader(lease, streams, self._client, policy, self._signals, reporter)
        self.has_chosen_run.set()
        self._uploader.add_stream(folder.path, cache)
        if len(lease.record.streams.active) > 1:  # earlier writers may have left points unsent
            streams.find(event_files_of(lease.folder.path))

    def _remove(self, folder: LogFolder, cache: StreamCache) -> None:
        self._forget(cache)
        if self.is_active and self._uploader:
            self._uploader.remove_stream(folder.path, cache)

    def _forget(self, cache: StreamCache) -> None:
        self._caches = [other for other in self._caches if other is not cache]

    def _tick(self) -> float | None:
        if not (self.is_active and self._uploader):
            return None
        if not self._is_hurried and time.monotonic() < self._start_at:
            return _POLL_BEFORE_START_SECONDS
        with resting_while(self._may_rest):
            self._send(self._sync_unless_jobs_wait)
        return _POLL_SECONDS

    def _sync_unless_jobs_wait(self, uploader: Uploader) -> Progress:
        """Let a queued `add` run first, so that all streams go into the same rows."""
        if self._worker.has_jobs_waiting():
            return uploader.progress()
        return uploader.sync_once()

    def _may_rest(self) -> bool:
        """Never while the program may be waiting for this thread."""
        is_run_awaited = self._is_hurried and not self.has_started.is_set
        return self._shares_gil and not is_run_awaited and not self._worker.has_jobs_waiting()

    def _end(self) -> None:
        if not (self.is_active and self._uploader):
            return
        try:
            self._call(self._uploader, Uploader.finish)
        except RunCancelled:
            self._uploader.abandon()
        self._stop(UploadState.CLOSED)
        for cache in self._caches:
            cache.clear()

    def _record_if_ended_whole(self) -> None:
        if self._uploader and self.state is UploadState.CLOSED:
            try:
                self._uploader.record_if_ended_whole()
            except UploadStopped as error:
                self._reporter.failure("to complete the run, use tbshim sync", error)

    def _send(self, method: Callable[[Uploader], Progress]) -> None:
        if self.is_active and self._uploader:
            with contextlib.suppress(RunCancelled):  # its writers are about to end this upload
                self._call(self._uploader, method)

    def _call(self, uploader: Uploader, method: Callable[[Uploader], Progress]) -> None:
        uploader.connect()
        self.state = UploadState.RUNNING
        self.has_started.set()
        self._report_earlier_points(method(uploader))

    def _report_earlier_points(self, progress: Progress) -> None:
        live_streams = {cache.stream for cache in self._caches}
        earlier = sum(n for stream, n in progress.sent.items() if stream not in live_streams)
        if earlier and self._caches:
            self._caches[0].counts.sent_for_others = earlier
            self._reporter.once("earlier", f"sent {earlier:,} earlier points that the run lacked")

    def _give_up(self, what: str, error: Exception) -> None:
        self._reporter.debug(f"the upload stops: {describe(error)}")
        if not self._signals.deadline_passed.is_set:  # else `close()` has reported the loss
            self._reporter.failure("W&B logging has stopped", error)
        try:
            if self.is_active and self._uploader:
                self._uploader.abandon()
        finally:
            self._stop(UploadState.FAILED)

    def _stop(self, state: UploadState) -> None:
        self.state = state
        for cache in self._caches:
            cache.has_reader = False
        if lease := self._lease:
            self._lease = None
            lease.release()
        self.has_chosen_run.set()
        self.has_started.set()
