"""Ends every writer's run when the program ends, with the status that is that run's own."""

import atexit
import concurrent.futures.thread  # noqa: F401  wandb needs it, and it cannot be imported at exit
import contextlib
import functools
import gc
import os
import sys
import threading
import weakref
from typing import Any, NoReturn, Protocol

from tbshim._base.worker import Flag, exiting
from tbshim._folder.log_folder import LogFolder


class Session(Protocol):
    """What the end of the program needs of a writer's session."""

    folder: LogFolder

    def is_held(self) -> bool: ...
    def begin_close(self, exit_code: int, leaves_programs_run: bool = False) -> None: ...
    def is_closing(self) -> bool: ...
    def wait_closed(self) -> None: ...
    def kill_core_if_stuck(self) -> None: ...
    def disown(self) -> None: ...


lock = threading.RLock()  # a signal handler may log while its thread holds it
sessions: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # oldest first
has_built_a_writer = Flag()
_closing_unasked: set[Session] = set()  # this keeps them alive until they have closed
_has_had_trials = False  # some writer was dropped before another was built
_fatal_exit: SystemExit | None = None


class _WatchedExit(SystemExit):
    """Python shows its exit status to no exit handler, but it does read `code` on its way out."""

    @property
    def code(self) -> Any:
        global _fatal_exit
        reader = sys._getframe().f_back
        if reader is None or reader.f_globals.get("__name__") == "multiprocessing.process":
            _fatal_exit = self  # its context keeps a failed trial's writer alive
        return next(iter(self.args), None)

    @code.setter
    def code(self, status: Any) -> None:
        self.args = (status,)

    def __reduce__(self) -> tuple[Any, ...]:
        return SystemExit, self.args


def register(session: Session) -> None:
    """Close a session at exit.

    Any writer on another folder that the program has dropped by now was a trial that is over, and
    begins to close at once.
    """
    global _has_had_trials
    _install_hooks()
    for other in list(sessions):
        is_elsewhere = other.folder.path != session.folder.path
        if is_elsewhere and not other.is_held() and other not in _closing_unasked:
            _has_had_trials = True
            _closing_unasked.add(other)
            other.begin_close(0)
    for other in list(_closing_unasked):
        if not other.is_closing():
            other.wait_closed()
            _closing_unasked.discard(other)
    sessions[session] = None


def exit_code_of(error: BaseException | None) -> int:
    """Return the status with which Python exits if this is not caught."""
    if not isinstance(error, SystemExit):
        return int(error is not None)
    if isinstance(error.code, int):
        return error.code
    return int(error.code is not None)


@functools.cache
def _install_hooks() -> None:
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
    atexit.register(_last_call)
    # This hook runs before wandb's exit handler ends the core process, and, unlike atexit, it
    # also runs in the children of multiprocessing. It refuses once shutdown has begun.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_when_main_thread_ends)  # type: ignore[attr-defined]


def _when_main_thread_ends() -> None:
    exiting.set()
    # Other threads may still log. Registered last, this runs first among the exit handlers.
    atexit.register(_last_call)
    _close_all()


def _last_call() -> None:
    _close_all()
    for session in list(sessions):
        session.kill_core_if_stuck()
    if isinstance(_uncaught(), KeyboardInterrupt):
        # After Ctrl-C, Python ends by SIGINT unless a later `exec` has succeeded, and wandb's
        # imports run several. One that fails this way restores the status.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _uncaught() -> BaseException | None:
    if hasattr(sys, "ps1"):  # at a prompt, an error does not end the program
        return None
    return getattr(sys, "last_value", None)


def _close_all() -> None:
    """A failure is that of the writers that the program, or its exception, still holds."""
    exit_code = exit_code_of(_uncaught() or _fatal_exit)
    if exit_code and len(sessions) > 1:
        gc.collect()
    closing = list(sessions)
    failed = [session for session in closing if session.is_held()]
    if not failed and not _has_had_trials:
        failed = closing
    exit_codes = dict.fromkeys(failed, exit_code)
    for session in reversed(closing):
        session.begin_close(exit_codes.get(session, 0), leaves_programs_run=True)
    for session in closing:
        session.wait_closed()


def _disown_in_child() -> None:
    global lock, _has_had_trials
    lock = threading.RLock()
    for session in list(sessions):
        session.disown()
    sessions.clear()
    _closing_unasked.clear()
    _has_had_trials = False


os.register_at_fork(after_in_child=_disown_in_child)
