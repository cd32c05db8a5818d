"""Finds out how the program is ending. Python shows its exit status to no exit handler."""

import contextlib
import functools
import inspect
import sys
import threading
from typing import Any, NoReturn

_fatal_exit: SystemExit | None = None
_child_exit_code = 0


class _WatchedExit(SystemExit):
    """Python reads `code` on its way out, with no frame of the program's left."""

    @property
    def code(self) -> Any:
        reader = sys._getframe().f_back
        if reader is None or reader.f_globals.get("__name__") == "multiprocessing.process":
            note_fatal(self)
        return next(iter(self.args), None)

    @code.setter
    def code(self, status: Any) -> None:
        self.args = (status,)

    def __reduce__(self) -> tuple[Any, ...]:
        return SystemExit, self.args


def watch_sys_exit() -> None:
    """Call it at import: `sys.exit(main())` looks the function up before `main` builds a writer."""
    original_exit = sys.exit

    @functools.wraps(original_exit)
    def exit_watched(status: Any = None, /) -> NoReturn:
        if threading.current_thread() is not threading.main_thread():
            original_exit(status)
        with contextlib.suppress(SystemExit):  # it may be someone else's patch
            original_exit(status)
        if status is None:
            raise _WatchedExit
        raise _WatchedExit(status)

    sys.exit = exit_watched


def note_fatal(ending: SystemExit) -> None:
    """Say that nothing will catch this. Its context keeps a failed trial's writer alive."""
    global _fatal_exit
    _fatal_exit = ending


def note_end_of_child() -> None:
    """Call it in an exit handler. multiprocessing catches its target's exception itself."""
    global _child_exit_code
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__") == "multiprocessing.process":
            _child_exit_code = frame.f_locals.get("exitcode") or _child_exit_code


def uncaught() -> BaseException | None:
    """Return the exception with which the program is ending, if that is known."""
    if hasattr(sys, "ps1"):  # at a prompt, an error does not end the program
        return _fatal_exit
    return getattr(sys, "last_value", None) or _fatal_exit


def exit_code() -> int:
    """Return the status with which the process is ending."""
    return exit_code_of(uncaught()) or _child_exit_code


def exit_code_of(error: BaseException | None) -> int:
    """Return the status with which Python exits if this is not caught."""
    if not isinstance(error, SystemExit):
        return int(error is not None)
    if isinstance(error.code, int):
        return error.code
    return int(error.code is not None)


def is_ending_by(error_id: int) -> bool:
    """Return whether the exception with this `id` has led to the end of the process.

    In a child of multiprocessing it is gone by now, so any failure is taken for its own.
    """
    error = uncaught()
    if error is None:
        return bool(_child_exit_code)
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error = error.__context__ or error.__cause__
    return error_id in seen
