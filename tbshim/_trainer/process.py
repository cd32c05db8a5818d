"""Closes every writer when the program ends, with the status that the program ends with."""

import atexit
import concurrent.futures.thread  # noqa: F401  wandb needs it, and it cannot be imported at exit
import contextlib
import functools
import os
import sys
import threading
import weakref
from typing import Any, NoReturn, Protocol

from tbshim._base.worker import exiting


class Session(Protocol):
    def begin_close(self, exit_code: int, *, is_last: bool) -> None: ...
    def wait_closed(self) -> None: ...
    def release_stuck_core(self) -> None: ...
    def disown(self) -> None: ...


lock = threading.RLock()  # a signal handler may log while its thread holds it

_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_requested_exit: SystemExit | None = None


def close_at_exit(session: Session) -> None:
    _sessions.add(session)
    _install_hooks()


def exit_code_of(error: BaseException | None) -> int:
    if isinstance(error, SystemExit):
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    return int(error is not None)


@functools.cache
def _install_hooks() -> None:
    original_exit = sys.exit

    # Python shows its exit status to no exit handler. wandb wraps sys.exit for the same reason.
    @functools.wraps(original_exit)
    def exit_and_remember(status: Any = None, /) -> NoReturn:
        global _requested_exit
        if threading.current_thread() is threading.main_thread():
            _requested_exit = SystemExit(status)
        original_exit(status)

    sys.exit = exit_and_remember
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
    for session in list(_sessions):
        session.release_stuck_core()
    if isinstance(_uncaught(), KeyboardInterrupt):
        # After Ctrl-C, Python ends by SIGINT unless a later `exec` has succeeded, and wandb's
        # imports run several. One that fails this way restores the status.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _uncaught() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _close_all() -> None:
    sessions = list(_sessions)
    for session in sessions:
        session.begin_close(exit_code_of(_uncaught() or _requested_exit), is_last=True)
    for session in sessions:
        session.wait_closed()


def _disown_in_child() -> None:
    global lock
    lock = threading.RLock()
    for session in list(_sessions):
        session.disown()
    _sessions.clear()


os.register_at_fork(after_in_child=_disown_in_child)
