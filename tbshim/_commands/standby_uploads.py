"""The standby's side of `uploader="process"`: it uploads the streams that the trainer relays."""

import os
import sys
import time
from collections.abc import Iterator

from tbshim._base.counts import DropReason, PointCounts
from tbshim._base.records import JournalRecord
from tbshim._base.worker import Flag
from tbshim._commands.standby_log import StandbyReporter
from tbshim._folder import leases
from tbshim._folder.locations import open_folder
from tbshim._upload.client import UploadStopped
from tbshim._upload.standby_messages import (
    StandbyMessage,
    StreamUpdate,
    UploadCommand,
    UploadStatus,
    WriterInfo,
)
from tbshim._upload.stream_cache import StreamCache
from tbshim._upload.upload_thread import UploadState, UploadThread
from tbshim._wandb.client import WandbClient
from tbshim._wandb.options import options_for


class _Upload:
    """One run's upload thread, with this process's copies of the trainer's caches."""

    def __init__(self, writer: WriterInfo, trainer_pid: int, after: Flag | None) -> None:
        self.folder = writer.folder
        self._reporter = StandbyReporter(writer)
        self._has_failed = False
        os.environ.update(writer.environment)
        sys.argv = writer.argv  # the run's metadata is to describe the trainer
        try:
            options = options_for(writer.config, self._reporter)
        except (ValueError, UploadStopped) as error:
            self._reporter.failure("W&B logging has stopped", error)
            self._has_failed = True
            options = {"mode": "disabled"}
        options |= {"program": writer.argv[0], "x_stats_pid": trainer_pid}
        self._client = WandbClient(options, self._reporter)
        self.thread = UploadThread(
            self._client,
            self._reporter,
            after,
            start_delay=0,
            shares_gil=False,
            close_timeout=writer.config.close_timeout,
        )
        self.thread.hurry()
        self._caches: dict[str, StreamCache] = {}
        self._drains: list[Flag] = []
        self._last_status: UploadStatus | None = None

    def take(self, command: UploadCommand) -> None:
        for stream, update in command.updates.items():
            self._extend(stream, update)
        while len(self._drains) < command.drains:
            self._drains.append(Flag())
            self.thread.drain(self._drains[-1])
        if command.has_deadline_passed:
            self.thread.stop_retrying()
        if command.is_ending:
            self.thread.end()

    def changed_status(self) -> UploadStatus | None:
        """Return the status, or None if it is the same as at the last call."""
        # The flags first: whatever they announce is then in the rest of the status.
        has_ended = self.thread.has_ended.is_set
        has_started = self.thread.has_started.is_set
        drains = sum(done.is_set for done in self._drains)
        state = self.thread.state
        if self._has_failed:
            state = UploadState.FAILED
        counts = {stream: PointCounts() for stream in self._caches}
        for stream, cache in self._caches.items():
            counts[stream].update(cache.counts)
        status = UploadStatus(
            state=state.value,
            url=self._client.url or self.thread.stored_url,
            run_names=self.thread.run_names(),
            counts=counts,
            drains=drains,
            has_started=has_started,
            has_ended=has_ended,
            lines=list(self._reporter.warnings),
        )
        if status == self._last_status:
            return None
        self._last_status = status
        if has_ended:  # the trainer may dismiss this process as soon as it hears
            self._reporter.wait_for_lines()
        return status

    def end_as_failed(self) -> None:
        for cache in self._caches.values():
            if not cache.spec.end:
                cache.spec.apply(JournalRecord("end", {"exit_code": 1, "time": time.time()}))
        self.thread.end()

    def _extend(self, stream: str, update: StreamUpdate) -> None:
        is_new = stream not in self._caches
        if is_new:
            self._caches[stream] = StreamCache(stream, PointCounts(stream), update.has_files)
        cache = self._caches[stream]
        if update.spec:
            vars(cache.spec).update(vars(update.spec))  # in place: the uploader refers to it
        for batch in update.batches:
            batch.is_on_disk = update.has_files  # it will be, long before the cache is full
            if cache.has_reader and not cache.add(batch):
                cache.counts.drop(DropReason.QUEUE_FULL, len(batch.tags))
        cache.end = update.end
        cache.offered = update.offered
        if is_new:
            self.thread.add(open_folder(update.folder), cache)


class StandbyUploads:
    """All the runs that the standby uploads for its trainer."""

    def __init__(self, trainer_pid: int) -> None:
        leases.hold_on_behalf_of(trainer_pid)
        self._trainer_pid = trainer_pid
        self._uploads: dict[int, _Upload] = {}
        self._last_ended: dict[str, Flag] = {}  # by folder; set once its lease is free

    def take(self, commands: dict[int, UploadCommand]) -> None:
        for key, command in commands.items():
            if command.writer:
                after = self._last_ended.get(command.writer.folder)
                self._uploads[key] = _Upload(command.writer, self._trainer_pid, after)
            if upload := self._uploads.get(key):
                upload.take(command)
                if command.is_ending:
                    self._last_ended[upload.folder] = upload.thread.has_ended

    def changed_statuses(self) -> Iterator[StandbyMessage]:
        for key, upload in list(self._uploads.items()):
            if status := upload.changed_status():
                yield StandbyMessage(key, status)
                if status.has_ended:
                    del self._uploads[key]

    def end_as_failed(self) -> None:
        """The trainer has died. Upload what it has sent, end the runs, and wait for that."""
        for upload in self._uploads.values():
            upload.end_as_failed()
        for upload in self._uploads.values():
            upload.thread.has_ended.wait()
