"""Waits for a closing writer's outputs, within its `close_timeout`."""

import time
from typing import NamedTuple

from tbshim._base.threads.worker import Flag
from tbshim._folder.appender import Appender
from tbshim._hosting.hosted_upload import HostedUpload
from tbshim._writer.queue.dispatch import dispatcher
from tbshim._writer.queue.event_files import FLUSH_SECONDS
from tbshim._writer.queue.writer_queue import WriterQueue

# A hung device gets half of the time, so that the calls behind its tensors can still be written.
_SHARE_FOR_DEVICE = 0.5
# The rest is for the last log line, and for the side process to hear of the exit.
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
        self.patience = min(FLUSH_SECONDS, timeout * _SHARE_FOR_DISK)  # with a disk that is stuck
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
            if appender.seconds_stuck() > self.patience:
                return False
        return True

    def wait_while_upload_gets_on(self, done: Flag, upload: HostedUpload) -> bool:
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
