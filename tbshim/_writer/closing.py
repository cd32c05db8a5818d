"""Waits for a closing writer's outputs, and saves what a stuck disk has not taken."""

import itertools
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag, do_nothing
from tbshim._folder import formats
from tbshim._folder.batches import Batch
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import THIS_MACHINE
from tbshim._folder.record_kinds import JournalRecord, Settings
from tbshim._runs.protocols import TrainerStream
from tbshim._sharing.live_runs import LiveRun
from tbshim._uploader_process.proxy import UploadProxy
from tbshim._writer.appender import Appender, Write
from tbshim._writer.dispatch import FLUSH_SECONDS, EventFiles, WriterQueue, dispatcher
from tbshim._writer.recorder import Recorder
from tbshim._writer.run_binding import RunBinding

# Waits for a closing writer's outputs, within its `close_timeout`.

# A hung device gets half of the time, so that the calls behind its tensors can still be written.
_SHARE_FOR_DEVICE = 0.5
# The rest is for the last log line, and for the uploader process to hear of the exit.
_SHARE_FOR_OUTPUTS = 0.95
# The rest is for saving and uploading what such a disk has not taken.
_SHARE_FOR_DISK = 0.25
_POLL_SECONDS = 0.1
# `close()` waits so long for W&B. If the upload is getting on, it waits until that has stood still.
_CLOSE_SECONDS = 9.5
_STANDSTILL_SECONDS = 6


class _Wait(NamedTuple):
    """What one close waits for, and until when."""

    flags: list[Flag]
    began: float
    deadline: float
    is_recorded: Flag  # the dispatcher has got to the close


class Shutdown:
    """A close has two halves, so that at exit all writers can close at the same time."""

    def __init__(self, timeout: float, queue: WriterQueue) -> None:
        self.timeout = timeout
        self.stuck_timeout = min(
            FLUSH_SECONDS, timeout * _SHARE_FOR_DISK
        )  # with a disk that is stuck
        self.has_timed_out = False  # the last time
        self._queue = queue
        self._wait: _Wait | None = None

    @property
    def is_under_way(self) -> bool:
        return self._wait is not None

    def has_work_left(self) -> bool:
        wait = self._wait
        return wait is not None and not all(flag.is_set for flag in wait.flags)

    def begin(self, flags: list[Flag]) -> None:
        """Start the clock. The close is complete once these flags are set."""
        now = time.monotonic()
        wait = _Wait(flags, now, now + self.timeout * _SHARE_FOR_OUTPUTS, Flag())
        # The deadline is for the calls queued so far, whether or not anyone waits for this close.
        key = object()
        dispatcher.set_device_deadline(key, now + self.timeout * _SHARE_FOR_DEVICE)
        self._queue.put_task(lambda: dispatcher.clear_device_deadline(key))
        self._queue.put_task(wait.is_recorded.set)
        self._wait = wait

    def also_wait_for(self, flag: Flag) -> None:
        if wait := self._wait:
            wait.flags.append(flag)

    def seconds_left(self) -> float:
        wait = self._wait
        return max(0, wait.deadline - time.monotonic()) if wait else 0

    def wait_unless_stuck(self, appender: Appender) -> bool:
        """Wait for the files, until the deadline. Return False if the disk is stuck."""
        wait = self._wait
        if wait is None or not wait.is_recorded.wait(self.seconds_left()):
            return True
        written = Flag()
        self._queue.put_task(lambda: appender.when_written(written))
        while self.seconds_left() and not written.wait(_POLL_SECONDS):
            if appender.seconds_stuck() > self.stuck_timeout:
                return False
        return True

    def wait_while_upload_progresses(self, done: Flag, upload: UploadProxy) -> bool:
        """For `close()`: wait for a flag of the upload's, but not for an outage.

        Return its state.
        """
        wait = self._wait
        while wait and self.seconds_left() and not done.wait(_POLL_SECONDS):
            is_standing_still = upload.seconds_without_progress() > _STANDSTILL_SECONDS
            if is_standing_still and time.monotonic() > wait.began + _CLOSE_SECONDS:
                break
        return done.is_set

    def cut_short(self, seconds: float) -> None:
        """Bring the deadline forward."""
        if wait := self._wait:
            self._wait = wait._replace(deadline=min(wait.deadline, time.monotonic() + seconds))

    def wait(self) -> bool:
        """Wait for the flags or the deadline. Return whether this call has ended a close.

        It has not if none was under way, or if a signal handler has closed again meanwhile.
        """
        wait = self._wait
        if wait is None:
            return False
        are_set = [flag.wait(max(0, wait.deadline - time.monotonic())) for flag in wait.flags]
        if self._wait is not wait:
            return False
        self._wait = None
        self.has_timed_out = not all(are_set)
        return True


# Saves what is queued for a disk that has not come back by the end, in a temporary log folder.


class Spill(NamedTuple):
    """A log folder whose streams continue those of the real one, under the same names.

    So if that disk comes back after all, and both are synced, no point is sent twice.
    """

    folder: Path
    streams: list[TrainerStream]
    written: Flag


def spill_to_temporary_folder(
    stuck: Appender, recorder: Recorder, run_names: dict[str, Any], reporter: Reporter
) -> Spill:
    """Begin to write the folder. Raises OSError if the temporary directory is no better."""
    folder = Path(tempfile.mkdtemp(prefix="tbshim-"))
    writes = [write for write in stuck.unwritten() if write.batch.stream in recorder.streams]
    names = list(dict.fromkeys(write.batch.stream for write in writes))
    writer_id = formats.writer_of_stream(next(iter(recorder.streams), ""))
    appender = Appender(LogFolder(folder), writer_id, "", 0, reporter)
    for name, of_stream in itertools.groupby(writes, key=lambda write: write.batch.stream):
        spec = recorder.streams[name].spec
        delivery = recorder.counts.deliveries.get(name)
        in_flight = delivery.position if delivery else 0
        appender.put(
            [
                *(_setting(name, r) for r in spec.as_records() if r is not spec.end),
                run_name_record(name, run_names, stuck.folder),
                *(write for write in of_stream if _is_left(write, in_flight)),
                *([_setting(name, spec.end)] if spec.end else []),
            ]
        )
    written = Flag()
    appender.when_written(written)
    return Spill(
        folder, [TrainerStream(name, folder, appender.private_folder) for name in names], written
    )


def run_name_record(stream: str, run_names: dict[str, Any], log_folder: LogFolder) -> Write:
    """Return the record with which a stream that is kept elsewhere names its log folder's run."""
    settings = run_names | {"resume": "allow", "stands_in_for": str(log_folder)}
    return _setting(stream, Settings(settings))


def _is_left(write: Write, in_flight: int) -> bool:
    """Return False for what W&B has been sent from the real folder, and for the stream's spec."""
    if write.batch.end > write.batch.start:
        return write.batch.end > in_flight
    return write.calls is not None


def _setting(stream: str, record: JournalRecord) -> Write:
    return Write(Batch(stream, 0, 0, time=0), None, record)


# Sees to the points that a closing writer has outside its log folder.

# The temporary directory is local, and takes milliseconds.
_WRITE_SECONDS = 2


class UnwrittenPoints:
    """They are in a private folder, or still in memory because the disk is stuck."""

    def __init__(
        self, binding: RunBinding, recorder: Recorder, shutdown: Shutdown, files: EventFiles
    ) -> None:
        self.upload: UploadProxy | None = None  # of what was saved from memory
        self._saved_in: Path | None = None
        self._binding = binding
        self._recorder = recorder
        self._shutdown = shutdown
        self._files = files
        self._appender = files.appender

    def folder_to_sync(self) -> str:
        return str(self._saved_in or (self._appender or self._binding).folder)

    def forget(self) -> None:
        """The writer is open again."""
        self.upload = self._saved_in = None

    def save_if_disk_is_stuck(self) -> None:
        """Wait for the files of a close. If they are stuck, write and upload a temporary folder."""
        binding, appender = self._binding, self._appender
        if appender is None or binding.is_bound or self._shutdown.wait_unless_stuck(appender):
            return
        run = binding.run
        is_alone = run is not None and not run.writers
        if run and is_alone:
            run.upload.stop()
            if not run.upload.has_ended.wait(self._shutdown.stuck_timeout):
                run.upload.kill()
        saved = self._save(appender, run.upload.status.run_names if run else {})
        if saved is None:
            return
        self._saved_in = saved.folder
        self._shutdown.also_wait_for(saved.written)
        binding.reporter.warn(
            f"{appender.folder} cannot be written, so the rest is in {saved.folder}"
        )
        if run and is_alone and not run.upload.status.is_follower:
            self._upload(saved, run)

    def clean_up_private_folder(self, stats: dict[str, Any]) -> None:
        """Remove it if W&B has all that it holds. Else make it name its run, for a sync."""
        appender, run = self._appender, self._binding.run
        if appender is None:
            return
        if not stats["pending"] and stats["state"] != "failed":
            if not (
                run and run.upload.status.awaits_confirmation
            ):  # else the uploader process does
                self._files.after_writes(appender.remove_private_folder).wait(_WRITE_SECONDS)
        elif run and appender.is_private:
            names, folder = run.upload.status.run_names, self._binding.folder
            naming = [run_name_record(s, names, folder) for s in list(self._recorder.streams)[-1:]]
            self._files.on_dispatcher(lambda: appender.put(naming))
            self._files.after_writes(do_nothing).wait(_WRITE_SECONDS)

    def _save(self, appender: Appender, names: dict[str, Any]) -> Spill | None:
        reporter = self._binding.reporter
        saved: list[Spill] = []

        def save() -> None:
            try:
                saved.append(spill_to_temporary_folder(appender, self._recorder, names, reporter))
            except OSError as error:
                reporter.failure("what the log folder has not taken cannot be saved", error)

        self._files.on_dispatcher(save).wait(_WRITE_SECONDS)
        return saved[0] if saved else None

    def _upload(self, saved: Spill, run: LiveRun) -> None:
        setup = run.upload.setup if run.is_script_run else run.upload.setup.with_own_wandb_core()
        self.upload = upload = UploadProxy(setup, self._binding.reporter)
        for stream in saved.streams:
            upload.add(stream, saved.written, self._recorder.counts)
        began = THIS_MACHINE.uptime() + self._shutdown.seconds_left() - self._shutdown.timeout
        upload.end(saved.written, began)
        self._shutdown.also_wait_for(upload.has_ended)
