"""Waits for a closing writer's outputs, and rescues the points that are not in its log folder."""

from __future__ import annotations

import itertools
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbshim._base.threads import Flag
from tbshim._folder import formats
from tbshim._folder.batches import Batch
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import THIS_MACHINE
from tbshim._folder.record_kinds import JournalRecord, Settings
from tbshim._runs.protocols import TrainerStream
from tbshim._uploader_process.proxy import UploadProxy
from tbshim._writer.appender import Appender, Write
from tbshim._writer.dispatch import FLUSH_SECONDS, dispatcher

if TYPE_CHECKING:
    from tbshim._writer.session import Session

# Shares of `close_timeout`:
_SHARE_FOR_DEVICE = 0.5  # a hung GPU must leave time to write the calls behind its tensors
_SHARE_FOR_DISK = 0.25  # a stuck disk must leave time to save and upload the rest elsewhere
_SHARE_FOR_OUTPUTS = 0.95  # the rest is for the last warning, and to tell the uploader of the exit
_POLL_SECONDS = 0.1
# `close()` gives up on W&B after the first time, if the upload has been stalled for the second.
_CLOSE_SECONDS = 9.5
_STALLED_SECONDS = 6
# The temporary directory is local, and takes milliseconds.
_LOCAL_WRITE_SECONDS = 2


@dataclass
class _Close:
    """What one close waits for, and until when."""

    flags: list[Flag]
    started_at: float
    deadline: float
    is_dispatched: Flag  # all calls before the close have left the queue

    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())


class Shutdown:
    """Waits for a session's outputs, within `close_timeout`.

    `begin` and `wait` are separate, so that at exit all writers can close at the same time.
    """

    def __init__(self, session: Session, timeout: float) -> None:
        self.timeout = timeout
        self.has_timed_out = False  # in the last close
        self.current: _Close | None = None
        # Where the unwritten points went if the disk was stuck, and their upload.
        self.rescue_folder: Path | None = None
        self.rescue_upload: UploadProxy | None = None
        self._session = session
        self._stuck_seconds = min(FLUSH_SECONDS, timeout * _SHARE_FOR_DISK)

    def begin(self, flags: list[Flag]) -> None:
        """Start the clock. The close is complete once these flags are set."""
        now = time.monotonic()
        # This deadline is for the calls queued so far, even if nobody waits for the close.
        key = object()
        dispatcher.device_deadlines[key] = now + self.timeout * _SHARE_FOR_DEVICE
        dispatched = self._session.queue.put_task(lambda: dispatcher.device_deadlines.pop(key))
        self.current = _Close(flags, now, now + self.timeout * _SHARE_FOR_OUTPUTS, dispatched)

    def wait(self) -> bool:
        """Wait for the flags or the deadline. Return whether this call has completed a close.

        It has not if none was in progress, or if a signal handler has closed again meanwhile.
        """
        close = self.current
        if close is None:
            return False
        results = [flag.wait(close.seconds_left()) for flag in close.flags]
        if self.current is not close:
            return False
        self.current = None
        self.has_timed_out = not all(results)
        return True

    def wait_unless_stalled(self, done: Flag, upload: UploadProxy) -> bool:
        """Wait for a flag of the upload, but not through an outage. Return whether it is set."""
        close = self.current
        while close and close.seconds_left() and not done.wait(_POLL_SECONDS):
            is_stalled = upload.seconds_without_progress() > _STALLED_SECONDS
            if is_stalled and time.monotonic() > close.started_at + _CLOSE_SECONDS:
                break
        return done.is_set

    def rescue_if_disk_is_stuck(self) -> None:
        """Wait for the files. If the disk is stuck, write and upload a temporary log folder."""
        session, close = self._session, self.current
        appender, run = session.appender, session.binding.run
        if not close or session.binding.is_bound or not self._is_disk_stuck(close):
            return
        upload = run.upload if run and not run.writers else None
        if upload:
            upload.stop()
            if not upload.has_ended.wait(self._stuck_seconds):
                upload.kill()
        written = Flag()
        streams: list[TrainerStream] = []
        self.rescue_folder = None
        saved = session.queue.put_task(lambda: streams.extend(self._save(appender, written)))
        if not (saved.wait(_LOCAL_WRITE_SECONDS) and self.rescue_folder):
            return
        close.flags.append(written)
        problem = f"{appender.folder} cannot be written"
        session.reporter.warn(f"{problem}, so the rest is in {self.rescue_folder}")
        if run and upload and not upload.status.is_follower:
            setup = upload.setup if run.is_script_run else upload.setup.with_own_wandb_core()
            self.rescue_upload = upload = UploadProxy(setup, session.reporter)
            for stream in streams:
                upload.add(stream, written, session.recorder.counts)
            upload.end(written, THIS_MACHINE.uptime() + close.seconds_left() - self.timeout)
            close.flags.append(upload.has_ended)

    def clean_up_private_folder(self) -> None:
        """Remove the private folder if W&B has all of it. Else record its run there, for a sync."""
        session = self._session
        appender, run = session.appender, session.binding.run
        stats = session.stats()["wandb"]
        if not stats["pending"] and stats["state"] != "failed":
            if not (run and run.upload.status.awaits_confirmation):  # else the uploader removes it
                removed = session.queue.put_disk_task(appender.remove_private_folder)
                removed.wait(_LOCAL_WRITE_SECONDS)
        elif run and appender.is_private:
            last_streams = list(session.recorder.streams)[-1:]
            writes = [self._run_names_write(stream, session.folder) for stream in last_streams]
            session.queue.put_task(lambda: appender.put(writes))
            session.queue.when_written().wait(_LOCAL_WRITE_SECONDS)

    def _is_disk_stuck(self, close: _Close) -> bool:
        """Wait until the files are written, the disk is stuck, or the time is up."""
        if close.is_dispatched.wait(close.seconds_left()):
            written = self._session.queue.when_written()
            while close.seconds_left() and not written.wait(_POLL_SECONDS):
                if self._session.appender.seconds_stuck() > self._stuck_seconds:
                    return True
        return False

    def _save(self, stuck: Appender, written: Flag) -> list[TrainerStream]:
        """Copy what a stuck appender has not written to `rescue_folder`. Return its streams.

        They keep their names. So if the disk comes back and both folders are synced, no point is
        sent twice.
        """
        recorder, reporter = self._session.recorder, self._session.reporter
        try:
            folder = Path(tempfile.mkdtemp(prefix="tbshim-"))
        except OSError as error:
            reporter.failure("the last points are lost, as TMPDIR cannot be written either", error)
            return []
        writes = [w for w in stuck.unwritten.copy() if w.batch.stream in recorder.streams]
        writer_id = formats.writer_of_stream(next(iter(recorder.streams), ""))
        appender = Appender(LogFolder(folder), writer_id, "", 0, reporter)
        streams = {}
        for name, stream_writes in itertools.groupby(writes, key=lambda write: write.batch.stream):
            spec = recorder.streams[name].spec
            delivery = recorder.counts.deliveries.get(name)
            sent_up_to = delivery.position if delivery else 0
            copied = [_record_write(name, r) for r in spec.as_records() if r is not spec.end]
            copied.append(self._run_names_write(name, stuck.folder))
            copied += [write for write in stream_writes if _is_unsent(write, sent_up_to)]
            if spec.end:
                copied.append(_record_write(name, spec.end))
            appender.put(copied)
            streams[name] = TrainerStream(name, folder, appender.private_folder)
        appender.when_written(written)
        self.rescue_folder = folder
        return list(streams.values())

    def _run_names_write(self, stream: str, log_folder: LogFolder) -> Write:
        """Return a record that ties a stream outside its log folder to that folder's run."""
        run = self._session.binding.run
        names: dict[str, Any] = run.upload.status.run_names if run else {}
        settings = names | {"resume": "allow", "stands_in_for": str(log_folder)}
        return _record_write(stream, Settings(settings))


def _is_unsent(write: Write, sent_up_to: int) -> bool:
    """Return False for points that W&B has been sent, and for records that the spec repeats."""
    if write.batch.end > write.batch.start:
        return write.batch.end > sent_up_to
    return write.calls is not None


def _record_write(stream: str, record: JournalRecord) -> Write:
    return Write(Batch(stream, 0, 0, time=0), None, record)
