"""Threads that never hold up the program's end, and do not abort it either.

Python ends a daemon thread where it stands, with pthread_exit. If that is inside pydantic, which
wandb's settings use, or inside torch, the process dies of SIGABRT. So ours are unwound first.
"""

import atexit
import contextlib
import ctypes
import threading
import time
from collections.abc import Callable

_UNWIND_SECONDS = 0.25
_RETRY_SECONDS = 0.01


class Daemon(threading.Thread):
    """`wake` interrupts the wait that `work` is in when it has nothing to do."""

    def __init__(self, name: str, work: Callable[[], None], wake: Callable[[], None]) -> None:
        super().__init__(name=name, daemon=True)
        self._work, self._wake = work, wake

    def run(self) -> None:
        with contextlib.suppress(SystemExit):
            self._work()

    def interrupt(self) -> None:
        thread_id = ctypes.c_ulong(self.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))
        self._wake()


def _unwind_all() -> None:
    """A thread that does not react is waiting for a disk or a server, where it can safely end."""
    deadline = time.monotonic() + _UNWIND_SECONDS
    while time.monotonic() < deadline:
        alive = [t for t in threading.enumerate() if isinstance(t, Daemon) and t.is_alive()]
        if not alive:
            return
        for thread in alive:  # in every round, since a library may swallow the exception
            thread.interrupt()
        alive[0].join(_RETRY_SECONDS)


class _AfterExitHandlers:
    """atexit lets go of its handlers once the last has run, and any of them may log."""

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():  # else someone has cleared the handlers
            _unwind_all()


atexit.register(_AfterExitHandlers())
