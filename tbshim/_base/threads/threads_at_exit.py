"""Lets threads start while the program exits, on the three releases of Python that refuse it.

Python 3.12.0 to 3.12.2 start no thread once the main thread has ended. That is when a writer is
closed, and tbshim and wandb both need threads to do so. Other releases refuse only after the last
exit handler, and this module gives those three the same rule.
"""

import _thread
import ctypes
import sys
import threading
from collections.abc import Callable

_IS_AFFECTED = (3, 12, 0) <= sys.version_info < (3, 12, 3)
_FAILED = -1  # PYTHREAD_INVALID_THREAD_ID, as a signed number

_ThreadBody = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_bodies: list[object] = []  # C code may call these at any time, so they are never freed


def _start_thread(function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    """Start a thread as `threading` does, or else through the C API, which has no such refusal.

    Raises RuntimeError if the system gives no thread, or the last exit handler has run.
    """
    try:
        _thread.start_new_thread(function, arguments)
    except RuntimeError as error:
        if "interpreter shutdown" not in str(error) or sys.is_finalizing():
            raise
        body = _ThreadBody(lambda unused: function(*arguments))
        _bodies.append(body)
        if ctypes.pythonapi.PyThread_start_new_thread(body, None) == _FAILED:
            raise


def allow() -> None:
    """Do nothing on other releases, or if a library such as gevent starts threads its own way."""
    if _IS_AFFECTED and vars(threading)["_start_new_thread"] is _thread.start_new_thread:
        vars(threading)["_start_new_thread"] = _start_thread
