"""Background threads that are safe with signal handlers, forks and the exit of the script."""

import _thread
import atexit
import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

# How long an idle thread stays. It is longer than any regular pause between tasks.
LINGER_SECONDS = 1
# The most that stopping our threads adds to an exit. A thread in Python code reacts at once.
_UNWIND_SECONDS = 0.25
# How soon SystemExit is raised again, in case a library has swallowed it.
_RETRY_SECONDS = 0.01
_INVALID_THREAD_ID = -1  # PYTHREAD_INVALID_THREAD_ID, as a signed number

Task = tuple[Callable[[], object], "Flag"]  # a function to run, and the flag to set afterwards
OnError = Callable[[str, Exception], None]  # gets what has failed, and the error
Tick = Callable[[], float | None]  # see `Worker`

_c_callbacks: list[object] = []  # C code may call these at any time, so they are never freed


class Daemon(threading.Thread):
    """Runs `work`, and is stopped with SystemExit after the script's last exit handler.

    Python would end the thread with pthread_exit, which inside pydantic or torch aborts the whole
    process. `wake` must interrupt the wait that `work` is in when it has nothing to do.
    """

    def __init__(self, name: str, work: Callable[[], None], wake: Callable[[], None]) -> None:
        super().__init__(name=f"tbshim {name}", daemon=True)
        self._work = work
        self._wake = wake

    def run(self) -> None:
        with contextlib.suppress(SystemExit):
            self._work()

    def interrupt(self) -> None:
        """Raise SystemExit in the thread, the next time that it runs Python code."""
        thread_id = ctypes.c_ulong(self.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
        self._wake()


def on_tbshim_thread(name: str = "") -> bool:
    """Return whether this is a thread of tbshim's whose name starts with `name`."""
    return threading.current_thread().name.startswith(f"tbshim {name}")


def _unwind_all() -> None:
    """Stop every `Daemon`. One that does not react is blocked on I/O, where it can safely end."""
    deadline = time.monotonic() + _UNWIND_SECONDS
    while time.monotonic() < deadline:
        alive = [t for t in threading.enumerate() if isinstance(t, Daemon) and t.is_alive()]
        if not alive:
            return
        # While an exception is pending, Python 3.11 lets no traced thread enter a function.
        sys.setprofile(None)
        sys.settrace(None)
        for thread in alive:
            thread.interrupt()
        alive[0].join(_RETRY_SECONDS)


class _AfterExitHandlers:
    """Unwinds our threads when atexit drops its handlers, which it does after the last has run.

    An ordinary exit handler would be too early: a later one may still log.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # else someone has cleared the handlers
            _unwind_all()


atexit.register(_AfterExitHandlers())


def _start_thread(function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    """Start a thread as `threading` does, or through the C API if Python refuses at its exit."""
    try:
        _thread.start_new_thread(function, arguments)
    except RuntimeError as error:
        if "interpreter shutdown" not in str(error) or sys.is_finalizing():
            raise
        callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda unused: function(*arguments))
        _c_callbacks.append(callback)
        if ctypes.pythonapi.PyThread_start_new_thread(callback, None) == _INVALID_THREAD_ID:
            raise


def allow_threads_at_exit() -> None:
    """Let threads start until the last exit handler has run, as most releases of Python do.

    Python 3.12.0 to 3.12.2 start none once the main thread has ended, but closing a writer needs
    threads. Nothing is changed if a library such as gevent starts threads its own way.
    """
    is_affected = (3, 12, 0) <= sys.version_info < (3, 12, 3)
    if is_affected and vars(threading)["_start_new_thread"] is _thread.start_new_thread:
        vars(threading)["_start_new_thread"] = _start_thread


class Flag:
    """A `threading.Event` that a signal handler may use, since no caller ever holds its lock."""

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


def do_nothing() -> None:
    """Do nothing. As a task, its flag tells when the tasks before it are done."""


class Worker:
    """Runs tasks in order, on a thread that exists while there is work. Safe in a signal handler.

    `tick` runs whenever the tasks are done. It returns the seconds until it is to run again, or
    None to wait for the next task. An exception in either goes to `on_error`.
    """

    def __init__(self, name: str, on_error: OnError, tick: Tick = lambda: None) -> None:
        self._name = name
        self._on_error = on_error
        self._tick = tick
        self._pid = 0
        self._reset_after_fork()

    def put(self, task: Callable[[], object] = do_nothing, done: Flag | None = None) -> Flag:
        """Queue a task, without waiting. Return `done`, or a new flag, which is set after it."""
        self._reset_after_fork()
        done = done or Flag()
        self._tasks.put((task, done))
        if not self._running.locked():  # if two threads start, one of them ends at once
            Daemon(self._name, self._run, self._wake).start()
        return done

    def has_tasks_waiting(self) -> bool:
        return not self._tasks.empty()

    def _wake(self) -> None:
        self._tasks.put((do_nothing, Flag()))

    def _reset_after_fork(self) -> None:
        if self._pid != os.getpid():
            self._tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
            self._running = threading.Lock()
            self._pid = os.getpid()

    def _run(self) -> None:
        # A task may arrive just as the thread stops, so it checks once more.
        while not self._tasks.empty() and self._running.acquire(blocking=False):
            self._serve_until_idle()
            self._running.release()

    def _serve_until_idle(self) -> None:
        pause: float | None = None
        while True:
            try:
                task, done = self._tasks.get(timeout=pause or LINGER_SECONDS)
            except queue.Empty:
                if pause is None:
                    return
            else:
                self._call(task)
                done.set()
                del task  # or an idle thread would keep the task's objects alive
            if self._tasks.empty():
                pause = self._call(self._tick)

    def _call(self, function: Callable[[], Any]) -> Any:
        """Return a function's result. After an error, return the pause before the next tick."""
        try:
            return function()
        except Exception as error:
            self._on_error(f"the thread for {self._name} failed", error)
            return LINGER_SECONDS
