"""The one executor for work on a disk or an object store, where any call may hang.

Each file has a `DiskQueue` that keeps its jobs in order. All queues share the executor's threads.
There are usually two: one works, and one stands by in case that work hangs.
"""

import contextlib
import heapq
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tbshim._base.threads.daemons import Daemon
from tbshim._base.threads.worker import LINGER_SECONDS, Flag, Job, do_nothing

_IDLE_THREADS_KEPT = 2
# At exit, a thread that was interrupted may never let go of the lock.
_WAKE_SECONDS = 0.01


class _Scheduled(NamedTuple):
    """A function to run. Those due at the same time keep their order."""

    due: float
    order: int
    run: Callable[[], object]


class _Executor:
    """A pool that starts another thread only when all that it has are busy."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._scheduled: list[_Scheduled] = []  # a heap
        self._order = itertools.count()
        self._idle_threads = 0

    def submit(self, run: Callable[[], object], delay: float = 0) -> None:
        """Run a function, which must not raise, after `delay` seconds."""
        with self._changed:
            job = _Scheduled(time.monotonic() + delay, next(self._order), run)
            heapq.heappush(self._scheduled, job)
            self._keep_a_thread_idle()
            self._changed.notify_all()

    def _keep_a_thread_idle(self) -> None:
        if self._scheduled and not self._idle_threads:
            with contextlib.suppress(
                RuntimeError
            ):  # no thread to be had; a busy one takes it later
                Daemon("disk", self._serve, self._wake).start()
                self._idle_threads += 1

    def _serve(self) -> None:
        while self._run_next():
            with self._changed:
                self._idle_threads += 1

    def _run_next(self) -> bool:
        """Wait for a job and run it. Return False if the thread is no longer needed."""
        leave_at = time.monotonic() + LINGER_SECONDS
        with self._changed:
            while (wait := self._seconds_to_next_job()) > 0:
                if time.monotonic() >= leave_at and self._has_a_thread_to_spare():
                    self._idle_threads -= 1
                    return False
                self._changed.wait(wait)
            job = heapq.heappop(self._scheduled)
            self._idle_threads -= 1
            self._keep_a_thread_idle()
        job.run()
        return True

    def _seconds_to_next_job(self) -> float:
        if not self._scheduled:
            return LINGER_SECONDS
        return min(LINGER_SECONDS, self._scheduled[0].due - time.monotonic())

    def _has_a_thread_to_spare(self) -> bool:
        if self._scheduled:
            return self._idle_threads > _IDLE_THREADS_KEPT
        return True

    def _wake(self) -> None:
        if self._changed.acquire(timeout=_WAKE_SECONDS):
            self._changed.notify_all()
            self._changed.release()


class DiskQueue:
    """Runs jobs one at a time, in order. A job that hangs holds up its own queue and no other.

    An exception in a job goes to `on_error`. A signal handler must not call these methods.
    `submit` runs a function after a delay; by default, on the executor.
    """

    def __init__(
        self,
        name: str,
        on_error: Callable[[str, Exception], None],
        submit: Callable[[Callable[[], object], float], None] | None = None,
    ) -> None:
        self._submit = submit or _executor.submit
        self._name = name
        self._on_error = on_error
        self._jobs: deque[Job] = deque()  # the first is the one that is running
        self._lock = threading.Lock()

    def put(self, job: Callable[[], object] = do_nothing, done: Flag | None = None) -> Flag:
        """Queue a job, without waiting. Return `done`, or a new flag, which is set after it."""
        done = done or Flag()
        with self._lock:
            self._jobs.append(Job(job, done))
            is_first = len(self._jobs) == 1
        if is_first:
            self._submit(self._run_all, 0)
        return done

    def put_later(self, seconds: float, job: Callable[[], object]) -> None:
        """Queue a job once that many seconds have passed."""
        self._submit(lambda: self.put(job), seconds)

    def _run_all(self) -> None:
        while True:
            job = self._jobs[0]
            try:
                job.run()
            except Exception as error:
                self._on_error(f"the work on {self._name} failed", error)
            job.done.set()
            with self._lock:
                self._jobs.popleft()
                if not self._jobs:
                    return


def ignore_error(what: str, error: Exception) -> None:
    """For a queue whose jobs are tried again anyway."""


_executor = _Executor()
os.register_at_fork(after_in_child=_executor.__init__)  # type: ignore[misc]
