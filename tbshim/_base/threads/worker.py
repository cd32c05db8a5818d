"""A thread and a flag that share no lock with their caller, who may be a signal handler."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import NamedTuple

from tbshim._base.threads.daemons import Daemon

# How long an idle thread stays. It is longer than any regular pause between tasks.
LINGER_SECONDS = 1


class Flag:
    """A threading.Event, less the lock that an interrupted thread could be holding."""

    def __init__(self) -> None:
        self.is_set = False
        self._gate = threading.Lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        with contextlib.suppress(RuntimeError):  # it is open already
            self._gate.release()

    def wait(self, seconds: float = -1) -> bool:
        """Wait until the flag is set, by default for ever. Return whether it is."""
        if not self.is_set and self._gate.acquire(timeout=seconds):
            self.set()  # opens the gate for the next waiter
        return self.is_set


class Task(NamedTuple):
    """A function to run, and the flag to set afterwards."""

    run: Callable[[], object]
    done: Flag


def do_nothing() -> None:
    """An empty task. Its flag tells when the tasks before it are done."""


class Worker:
    """Runs tasks in order, on a thread that exists while there is work.

    `tick` runs whenever the tasks are done. It returns the seconds until it is to run again, or
    None to wait for the next task. An exception in either goes to `on_error`.
    """

    def __init__(
        self,
        name: str,
        on_error: Callable[[str, Exception], None],
        tick: Callable[[], float | None] = lambda: None,
    ) -> None:
        self._name = name
        self._on_error = on_error
        self._tick = tick
        self._pid = 0
        self._reset_after_fork()

    def put(self, task: Callable[[], object] = do_nothing, done: Flag | None = None) -> Flag:
        """Queue a task, without waiting. Return `done`, or a new flag, which is set after it."""
        self._reset_after_fork()
        done = done or Flag()
        self._tasks.put(Task(task, done))
        if not self._running.locked():  # if two threads start, one of them ends at once
            Daemon(self._name, self._run, self._wake).start()
        return done

    def has_tasks_waiting(self) -> bool:
        return not self._tasks.empty()

    def _wake(self) -> None:
        self._tasks.put(Task(do_nothing, Flag()))

    def _reset_after_fork(self) -> None:
        if self._pid != os.getpid():
            self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
            self._running = threading.Lock()
            self._pid = os.getpid()

    def _run(self) -> None:
        # A task may arrive just as the thread gives up, so it looks once more.
        while not self._tasks.empty() and self._running.acquire(blocking=False):
            self._serve_until_idle()
            self._running.release()

    def _serve_until_idle(self) -> None:
        pause: float | None = None
        while True:
            try:
                self._run_task(self._tasks.get(timeout=pause or LINGER_SECONDS))
            except queue.Empty:
                if pause is None:
                    return
            if self._tasks.empty():
                pause = self._run_tick()

    def _run_task(self, task: Task) -> None:
        try:
            task.run()
        except Exception as error:
            self._on_error(f"the thread for {self._name} failed", error)
        task.done.set()

    def _run_tick(self) -> float | None:
        try:
            return self._tick()
        except Exception as error:
            self._on_error(f"the thread for {self._name} failed", error)
            return LINGER_SECONDS
