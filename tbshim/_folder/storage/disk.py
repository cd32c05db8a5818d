"""The one executor for work on a disk or an object store, where any call may hang.

Each file has a `DiskQueue` that keeps its tasks in order. All queues share the executor's threads.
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
from tbshim._base.threads.worker import LINGER_SECONDS, Flag, Task, do_nothing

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
            task = _Scheduled(time.monotonic() + delay, next(self._order), run)
            heapq.heappush(self._scheduled, task)
            self._keep_a_thread_idle()
            self._changed.notify_all()

    def _keep_a_thread_idle(self) -> None:
        if self._scheduled and not self._idle_threads:
            # If no thread is to be had, a busy one takes it later.
            with contextlib.suppress(RuntimeError):
                Daemon("disk", self._serve, self._wake).start()
                self._idle_threads += 1

    def _serve(self) -> None:
        while self._run_next():
            with self._changed:
                self._idle_threads += 1

    def _run_next(self) -> bool:
        """Wait for a task and run it. Return False if the thread is no longer needed."""
        leave_at = time.monotonic() + LINGER_SECONDS
        with self._changed:
            while (wait := self._seconds_to_next_task()) > 0:
                if time.monotonic() >= leave_at and self._has_a_thread_to_spare():
                    self._idle_threads -= 1
                    return False
                self._changed.wait(wait)
            task = heapq.heappop(self._scheduled)
            self._idle_threads -= 1
            self._keep_a_thread_idle()
        task.run()
        return True

    def _seconds_to_next_task(self) -> float:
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
    """Runs tasks one at a time, in order. A task that hangs holds up its own queue and no other.

    An exception in a task goes to `on_error`. A signal handler must not call these methods.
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
        self._tasks: deque[Task] = deque()  # the first is the one that is running
        self._lock = threading.Lock()

    def put(self, task: Callable[[], object] = do_nothing, done: Flag | None = None) -> Flag:
        """Queue a task, without waiting. Return `done`, or a new flag, which is set after it."""
        done = done or Flag()
        with self._lock:
            self._tasks.append(Task(task, done))
            is_first = len(self._tasks) == 1
        if is_first:
            self._submit(self._run_all, 0)
        return done

    def put_later(self, seconds: float, task: Callable[[], object]) -> None:
        """Queue a task once that many seconds have passed."""
        self._submit(lambda: self.put(task), seconds)

    def _run_all(self) -> None:
        while True:
            task = self._tasks[0]
            try:
                task.run()
            except Exception as error:
                self._on_error(f"the work on {self._name} failed", error)
            task.done.set()
            with self._lock:
                self._tasks.popleft()
                if not self._tasks:
                    return


_executor = _Executor()
os.register_at_fork(after_in_child=_executor.__init__)  # type: ignore[misc]
