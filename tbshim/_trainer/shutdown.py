"""Waits for a closing writer's outputs, within its `close_timeout`."""

import time
from typing import NamedTuple

from tbshim._base.worker import Flag
from tbshim._trainer.dispatch import dispatcher
from tbshim._trainer.writer_queue import WriterQueue

# A hung device gets half of the time, so that the calls behind its tensors can still be written.
_SHARE_FOR_DEVICE = 0.5
# The rest is for the last log line, and for ending the standby.
_SHARE_FOR_OUTPUTS = 0.95


class _Wait(NamedTuple):
    """What one close waits for, and until when."""

    flags: list[Flag]
    deadline: float


class Shutdown:
    """A close has two halves, so that at exit all writers can close at the same time."""

    def __init__(self, timeout: float, queue: WriterQueue) -> None:
        self.timeout = timeout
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
        wait = _Wait(flags, now + self.timeout * _SHARE_FOR_OUTPUTS)
        # The deadline is for the calls queued so far, whether or not anyone waits for this close.
        key = object()
        dispatcher.set_device_deadline(key, now + self.timeout * _SHARE_FOR_DEVICE)
        self._queue.put_task(lambda: dispatcher.clear_device_deadline(key))
        self._wait = wait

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
