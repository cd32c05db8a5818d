"""Finds out the exit status of the script, which Python shows to no exit handler.

An uncaught exception and `sys.exit` can be known before the process ends. Any other `SystemExit`
can only be known afterwards, from what `append_at_exit` writes.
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
    """What is known of the end of the process."""

    exit_code: int = 0
    error_ids: frozenset[int] | None = None  # of the exceptions that led to it, if they are known
    is_certain: bool = False
    error: TracebackException | None = None  # the exception that the process dies of


class _ExitCall:
    """One call of `sys.exit`. Its exception's traceback keeps it alive.

    If nothing catches that exception, Python drops it with no frame of the script's left.
    """

    _numbers = itertools.count()

    def __init__(self, error: SystemExit) -> None:
        self.number = next(self._numbers)
        self.ending = ending_by(error)

    def __del__(
        self, getframe: Any = sys._getframe, is_finalizing: Any = sys.is_finalizing
    ) -> None:
        if getframe().f_back is None and not is_finalizing():
            _note_fatal(self.number, self.ending)


class _WatchedExit:
    """Takes the place of `sys.exit`. It is no function, since one could become a method."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self.__name__ = self.__qualname__ = "exit"
        self.__module__ = "sys"
        self.__doc__ = original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.__wrapped__(*args, **kwargs)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                _call = _ExitCall(error)  # this frame holds it
                _last_call[:] = [_call.ending]
            raise

    def __reduce__(self) -> str:
        return "exit"


_fatal: tuple[int, ExitInfo] | None = None  # with the number of its call
_child_ending: ExitInfo | None = None
_last_call = [ExitInfo()]  # of `sys.exit`, whether or not it was fatal
# Called when an exit turns out to be fatal, while the script's frames still hold their variables.
on_fatal_exit: list[Callable[[], None]] = []


def watch_sys_exit() -> None:
    """Call it at import: `sys.exit(main())` looks the function up before `main` builds a writer."""
    sys.exit = _WatchedExit(sys.exit)


def record_child_exit() -> None:
    """Call it in an exit handler. multiprocessing catches its target's exception itself."""
    global _child_ending
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            exit_code = (frame.f_locals.get("exitcode") or 0) & 0xFF
            error = _last_call[0].error if _last_call[0].exit_code == exit_code else None
            _child_ending = ExitInfo(exit_code, is_certain=True, error=error)
            return  # after a fork, the frames further out are the parent's


def uncaught() -> BaseException | None:
    """Return the exception, other than SystemExit, with which the script is ending."""
    if hasattr(sys, "ps1"):  # at a prompt, an error does not end the script
        return None
    return getattr(sys, "last_value", None)


def exit_info() -> ExitInfo:
    if _child_ending:
        return _child_ending
    if _fatal:
        return _fatal[1]
    if error := uncaught():
        # A debugger or a test runner may have set that name, and have gone on.
        return ending_by(error)._replace(is_certain=isinstance(error, KeyboardInterrupt))
    return ExitInfo()


def exit_code_of(error: BaseException) -> int:
    """Return the status with which Python exits if this is not caught."""
    if not isinstance(error, SystemExit):
        return 1
    if isinstance(error.code, int):
        return error.code & 0xFF
    return int(error.code is not None)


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
        libc.fputs(prefix, file)  # it stays in the buffer until then
        libc.on_exit(libc.fputc, file)  # it is called with the status and the file


def _note_fatal(number: int, ending: ExitInfo) -> None:
    """A call that was made while another's exception was handled has the last word."""
    global _fatal
    is_first = _fatal is None
    if _fatal is None or number > _fatal[0]:
        _fatal = number, ending
    if is_first:
        for callback in on_fatal_exit:
            callback()


def ending_by(error: BaseException) -> ExitInfo:
    """Return how the process ends if nothing catches this exception."""
    exit_code = exit_code_of(error)
    # Hydra and `torch.multiprocessing` catch an exception, and call `sys.exit` in its handler.
    cause = error.__context__ if isinstance(error, SystemExit) else error
    summary = None
    if exit_code and cause:
        summary = TracebackException.from_exception(cause, lookup_lines=False)
    return ExitInfo(exit_code, _ids_of(error), error=summary)


def _ids_of(error: BaseException | None) -> frozenset[int]:
    ids: set[int] = set()
    while error is not None and id(error) not in ids:
        ids.add(id(error))
        error = error.__context__ or error.__cause__
    return frozenset(ids)
