"""Threads and waits that share no lock with their caller, who may be a signal handler."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable

from tbshim._base.daemons import Daemon

_LINGER_SECONDS = 1


class Flag:
    """A threading.Event, less the lock that an interrupted thread could be holding."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        with contextlib.suppress(RuntimeError):
            self._gate.release()

    def wait(self, seconds: float = -1) -> bool:
        if not self.is_set and self._gate.acquire(timeout=seconds):
            self.set()  # opens the gate for the next waiter
        return self.is_set


# From Python 3.12, an exit handler that logs cannot start a thread, so ours stay from then on.
exiting = Flag()


class Worker:
    """Runs jobs in order, on a thread that exists while there is work.

    `tick` runs whenever the jobs are done. It returns the seconds until its next turn, or None.
    """

    def __init__(
        self,
        name: str,
        on_error: Callable[[str, Exception], None],
        tick: Callable[[], float | None] = lambda: None,
    ) -> None:
        self._name, self._on_error, self._tick, self._pid = name, on_error, tick, 0
        self._reset_after_fork()

    def put(self, job: Callable[[], object] = lambda: None, done: Flag | None = None) -> Flag:
        self._reset_after_fork()
        self._jobs.put((job, done := done or Flag()))
        if not self._running.locked():  # if two threads start, one of them ends at once
            Daemon(f"tbshim {self._name}", self._run, self._wake).start()
        return done

    def has_jobs_waiting(self) -> bool:
        return not self._jobs.empty()

    def _wake(self) -> None:
        self._jobs.put((lambda: None, Flag()))

    def _reset_after_fork(self) -> None:
        if self._pid != os.getpid():
            self._jobs: queue.SimpleQueue[tuple[Callable[[], object], Flag]] = queue.SimpleQueue()
            self._running, self._pid = threading.Lock(), os.getpid()

    def _run(self) -> None:
        while not self._jobs.empty() and self._running.acquire(blocking=False):
            pause: float | None = None
            while True:
                try:
                    job, done = self._jobs.get(timeout=pause or _LINGER_SECONDS)
                except queue.Empty:
                    if pause is None and not exiting.is_set:
                        break
                else:
                    self._attempt(job)
                    done.set()
                if self._jobs.empty():
                    pause = self._attempt(self._tick)
            self._running.release()

    def _attempt(self, job: Callable[[], object]) -> float | None:
        try:
            result = job()
        except Exception as error:
            self._on_error(f"the thread for {self._name} failed", error)
            return _LINGER_SECONDS
        return result if isinstance(result, int | float) else None


def on_worker(name: str = "") -> bool:
    return threading.current_thread().name.startswith(f"tbshim {name}")
