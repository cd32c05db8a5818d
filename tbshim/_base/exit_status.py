"""Finds out the exit status of the script, which Python shows to no exit handler.

An uncaught exception and `sys.exit` can be detected before the process ends. Any other `SystemExit`
can only be detected afterwards, from what `append_at_exit` writes.
"""

import contextlib
import ctypes
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from traceback import TracebackException
from typing import Any, NamedTuple


class ExitInfo(NamedTuple):
    """What is known about how the process ends."""

    exit_code: int = 0
    error_ids: frozenset[int] | None = None  # `id` of each exception that led to it, if known
    is_certain: bool = False
    error: TracebackException | None = None  # the exception that ends the process


# Called when a `sys.exit` turns out to be uncaught, while the script's variables still exist.
on_fatal_exit: list[Callable[[], None]] = []
_call_numbers = itertools.count()
_uncaught_exits: dict[int, ExitInfo] = {}  # by the number of the `sys.exit` call
_last_exit = ExitInfo()  # of the last `sys.exit` call, caught or not
_child_exit: ExitInfo | None = None  # in a child of multiprocessing


class _ExitCall:
    """Detects that one call of `sys.exit` was not caught.

    The exception's traceback keeps this object alive. If nothing catches the exception, Python
    drops it when no frame of the script is left.
    """

    def __init__(self, info: ExitInfo) -> None:
        self._number = next(_call_numbers)
        self._info = info

    def __del__(
        self, getframe: Any = sys._getframe, is_finalizing: Any = sys.is_finalizing
    ) -> None:
        if getframe().f_back is None and not is_finalizing():
            _uncaught_exits[self._number] = self._info
            if len(_uncaught_exits) == 1:
                for callback in on_fatal_exit:
                    callback()


class _WatchedExit:
    """Replaces `sys.exit`. Unlike a function, it does not become a method when put in a class."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self.__name__ = self.__qualname__ = "exit"
        self.__module__ = "sys"
        self.__doc__ = original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        global _last_exit
        try:
            return self.__wrapped__(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                _last_exit = ending_by(error)
                _call = _ExitCall(_last_exit)  # this frame holds it
            raise

    def __reduce__(self) -> str:
        return "exit"


def watch_sys_exit() -> None:
    """Replace `sys.exit`. Call it at import: `sys.exit(main())` looks it up before `main` runs."""
    sys.exit = _WatchedExit(sys.exit)


def record_child_exit() -> None:
    """In an exit handler, read the exit code of a multiprocessing child from the call stack."""
    global _child_exit
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            exit_code = (frame.f_locals.get("exitcode") or 0) & 0xFF
            error = _last_exit.error if _last_exit.exit_code == exit_code else None
            _child_exit = ExitInfo(exit_code, is_certain=True, error=error)
            return  # after a fork, the frames further out are the parent's


def uncaught() -> BaseException | None:
    """Return the exception, other than SystemExit, with which the script is ending."""
    if hasattr(sys, "ps1"):  # at a prompt, an error does not end the script
        return None
    return getattr(sys, "last_value", None)


def exit_info() -> ExitInfo:
    """Return how the process is ending, as far as that is known now."""
    if _child_exit:
        return _child_exit
    if _uncaught_exits:  # a call in the handler of an earlier call's exception overrides it
        return _uncaught_exits[max(_uncaught_exits)]
    if error := uncaught():
        # A debugger or a test runner may have set `sys.last_value` and then continued.
        return ending_by(error)._replace(is_certain=isinstance(error, KeyboardInterrupt))
    return ExitInfo()


def exit_code_of(error: BaseException) -> int:
    """Return the status with which Python exits if nothing catches this exception."""
    if not isinstance(error, SystemExit):
        return 1
    if isinstance(error.code, int):
        return error.code & 0xFF
    return int(error.code is not None)


def ending_by(error: BaseException) -> ExitInfo:
    """Return how the process ends if nothing catches this exception."""
    exit_code = exit_code_of(error)
    # Hydra and `torch.multiprocessing` catch an exception, and call `sys.exit` in its handler.
    cause = error.__context__ if isinstance(error, SystemExit) else error
    summary = None
    if exit_code and cause:
        summary = TracebackException.from_exception(cause, lookup_lines=False)
    ids: set[int] = set()
    chained: BaseException | None = error
    while chained is not None and id(chained) not in ids:
        ids.add(id(chained))
        chained = chained.__context__ or chained.__cause__
    return ExitInfo(exit_code, frozenset(ids), error=summary)


def append_at_exit(path: Path, prefix: bytes) -> None:
    """Have the C library append this process's exit status to a file, as one byte after `prefix`.

    It does nothing without glibc, or if the file is gone.
    """
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "on_exit"):
        return
    libc.fdopen.restype = ctypes.c_void_p
    with contextlib.suppress(OSError):
        file = ctypes.c_void_p(libc.fdopen(os.open(path, os.O_WRONLY | os.O_APPEND), b"a"))
        libc.fputs(prefix, file)  # it stays in the buffer until the exit
        libc.on_exit(libc.fputc, file)  # `fputc` is called with the status and the file
