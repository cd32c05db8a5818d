"""Threads that never hold up the program's end, and do not abort it either.

Python ends a daemon thread where it stands, with pthread_exit. If that is inside pydantic, which
wandb's settings use, or inside torch, the process dies of SIGABRT. So ours are unwound first.
"""

import atexit
import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable

# The most that this adds to a program's exit. A thread that runs Python code reacts at once.
_UNWIND_SECONDS = 0.25
# How soon the exception is raised again, in case a library has swallowed it.
_RETRY_SECONDS = 0.01


class Daemon(threading.Thread):
    """Runs `work`, and is stopped with SystemExit after the program's last exit handler.

    `wake` must interrupt the wait that `work` is in when it has nothing to do.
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


def on_our_thread(name: str = "") -> bool:
    """Return whether this is a thread of tbshim's whose name starts with `name`."""
    return threading.current_thread().name.startswith(f"tbshim {name}")


def _unwind_all() -> None:
    """A thread that does not react is waiting for a disk or a server, where it can safely end."""
    deadline = time.monotonic() + _UNWIND_SECONDS
    while time.monotonic() < deadline:
        alive = [t for t in threading.enumerate() if isinstance(t, Daemon) and t.is_alive()]
        if not alive:
            return
        # Until its exception is taken, Python 3.11 lets no traced thread enter a function.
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
