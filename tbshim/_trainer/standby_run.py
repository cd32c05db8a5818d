"""The trainer's side of `uploader="process"`: it relays streams to an uploader in the standby.

The standby could read the folder instead. But then a hung disk would stop W&B, every float would
be rounded to float32, and `with_tensorboard=False` would leave it nothing to read.
"""

import dataclasses
import itertools
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._folder.log_folder import LogFolder
from tbshim._trainer.standby import standby
from tbshim._upload.standby_messages import StreamUpdate, UploadCommand, UploadStatus, WriterInfo
from tbshim._upload.stream_cache import StreamCache
from tbshim._upload.upload_thread import UploadState

if TYPE_CHECKING:
    from tbshim._wandb.thread_run import Writer

_upload_keys = itertools.count()
_open_runs: list["StandbyRun"] = []


@dataclass
class _RelayedStream:
    """A stream, and how much of it the current standby process has been sent."""

    folder: LogFolder
    cache: StreamCache
    spec_version: int | None = None
    position: int = 0

    def next_update(self) -> StreamUpdate | None:
        cache = self.cache
        spec_version = cache.spec.version
        end = cache.end
        if spec_version == self.spec_version and end == self.position:
            return None
        batches = []
        while self.position < end:
            if batch := cache.read(self.position):
                batches.append(batch)
                self.position = batch.end
            else:  # the uploader reads from the folder what is no longer here
                self.position = cache.next_start(self.position)
        spec = None
        if spec_version != self.spec_version:
            spec = cache.spec.copy()
            self.spec_version = spec_version
        folder = str(self.folder.path)
        return StreamUpdate(folder, cache.has_files, spec, batches, self.position, cache.offered)


class StandbyUpload:
    """Stands in for an `UploadThread` that runs in the standby process. See that class."""

    def __init__(self, writer: WriterInfo, reporter: Reporter) -> None:
        self.state = UploadState.CONNECTING
        self.url: str | None = None
        self.has_started = Flag()
        self.has_run_object = self.has_started
        self.has_ended = Flag()
        self._writer = writer
        self._reporter = reporter
        self._key = next(_upload_keys)
        self._streams: list[_RelayedStream] = []
        self._drains: list[Flag] = []
        self._is_ending = False
        self._has_deadline_passed = False
        self._last_command = UploadCommand()
        self._run_names: dict[str, Any] = {}
        standby.uploads[self._key] = self

    def add(self, folder: LogFolder, cache: StreamCache) -> None:
        cache.has_reader = not self.has_ended.is_set
        self._streams.append(_RelayedStream(folder, cache))
        standby.update_soon()

    def remove(self, folder: LogFolder, cache: StreamCache) -> None:
        """Only the program's `wandb.init` moves a stream, and it does not touch these runs."""

    def hurry(self) -> None:
        """The standby starts its run at once anyway."""

    def need_run(self) -> None:
        """The trainer never has its Run object."""

    def drain(self, done: Flag) -> None:
        self._drains.append(done)
        if self.has_ended.is_set:
            done.set()
        standby.update_soon()

    def end(self) -> None:
        self._is_ending = True
        standby.update_soon()

    def stop_retrying(self) -> None:
        self._has_deadline_passed = True

    def run_names(self) -> dict[str, Any]:
        return self._run_names

    def next_command(self, is_new_process: bool) -> UploadCommand | None:
        """Return what the standby has yet to hear, or None. Only the standby's worker calls it."""
        # Before the streams are read: all that came before an end or a drain must go with it.
        requests = UploadCommand(
            drains=len(self._drains),
            is_ending=self._is_ending,
            has_deadline_passed=self._has_deadline_passed,
        )
        command = dataclasses.replace(requests, updates={})
        if is_new_process:
            command.writer = self._writer
        for stream in list(self._streams):
            if is_new_process:
                stream.spec_version = None
                stream.position = 0
            if update := stream.next_update():
                command.updates[stream.cache.stream] = update
        is_new = command != self._last_command
        self._last_command = requests
        if requests.has_deadline_passed:
            self._stop_relaying()
        if is_new:
            return command
        return None

    def take_status(self, status: UploadStatus) -> None:
        self.url = status.url
        self._run_names = status.run_names
        self._set_state(UploadState(status.state))
        for line in status.lines:
            self._reporter.once(line, line)
        for stream in self._streams:
            if counts := status.counts.get(stream.cache.stream):
                stream.cache.counts.update(counts)
        for done in self._drains[: status.drains]:
            done.set()
        if status.has_started:
            self.has_started.set()
        if status.has_ended:
            for stream in self._streams:
                stream.cache.clear()
            self._stop_relaying()

    def fail(self) -> None:
        """There will be no standby, so nobody is to wait for it."""
        self._set_state(UploadState.FAILED)
        self.has_started.set()
        self._stop_relaying()
        for done in self._drains:
            done.set()

    def _set_state(self, state: UploadState) -> None:
        self.state = state
        for stream in self._streams:
            stream.cache.has_reader = state not in (UploadState.DISABLED, UploadState.FAILED)

    def _stop_relaying(self) -> None:
        standby.uploads.pop(self._key, None)
        self.has_ended.set()


class StandbyRun:
    """As `ThreadRun`, for a run that the standby uploads. The program's wandb is not touched."""

    is_programs = False
    awaits_confirmation = False
    run = None

    def __init__(self, writer: "Writer", info: WriterInfo) -> None:
        self.folder = writer.folder
        self.names = writer.names
        self.writers: list[Writer] = []
        self.upload = StandbyUpload(info, writer.reporter)

    @property
    def url(self) -> str | None:
        return self.upload.url

    def remove_writer(self, writer: "Writer") -> None:
        self.writers.remove(writer)
        if not self.writers:
            _open_runs.remove(self)

    def undo_patches(self) -> None:
        """It has patched nothing."""

    def kill_core(self) -> None:
        """The core process is the standby's, and ends with it."""


def run_for(writer: "Writer", info: WriterInfo) -> StandbyRun:
    """Return the run for a writer's first point, with the writer added. One folder has one run."""
    for run in _open_runs:
        if run.folder.path == writer.folder.path and writer.names.items() <= run.names.items():
            break
    else:
        run = StandbyRun(writer, info)
        _open_runs.append(run)
    run.writers.append(writer)
    return run


os.register_at_fork(after_in_child=_open_runs.clear)
