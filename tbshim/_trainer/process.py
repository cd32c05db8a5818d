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
from collections import deque
from typing import Any, Protocol

from tbshim._base import exit_status, threads_at_exit
from tbshim._base.worker import Flag
from tbshim._folder.log_folder import LogFolder


class Session(Protocol):
    """What the end of the program needs of a writer's session."""

    folder: LogFolder

    def is_held(self) -> bool: ...
    def begin_close(self, exit_code: int, leaves_programs_run: bool = False) -> None: ...
    def reopen_to_fail(self) -> None: ...
    def is_closing(self) -> bool: ...
    def wait_closed(self) -> None: ...
    def dismiss_standby_if_done(self) -> None: ...

    def kill_core_if_stuck(self) -> None: ...
    def disown(self) -> None: ...


lock = threading.RLock()  # a signal handler may log while its thread holds it
sessions: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # oldest first
has_built_a_writer = Flag()
exiting = Flag()  # the main thread has ended
_closing_unasked: set[Session] = set()  # this keeps them alive until they have closed
# Writers that were closed while an exception was handled, with its id. It may yet be fatal.
_closed_in_handler: deque[tuple[Session, int]] = deque(maxlen=16)
_awaited_at_exit: dict[Flag, float] = {}  # with the most seconds for each


def register(session: Session) -> None:
    """Close a session at exit.

    Any writer on another folder that the program has dropped by now was a trial that is over, and
    begins to close at once.
    """
    _install_hooks()
    for other in list(sessions):
        is_elsewhere = other.folder.path != session.folder.path
        if is_elsewhere and not other.is_held() and other not in _closing_unasked:
            _closing_unasked.add(other)
            other.begin_close(0)
    for other in list(_closing_unasked):
        if not other.is_closing():
            other.wait_closed()
            _closing_unasked.discard(other)
    sessions[session] = None


def wait_at_exit(flag: Flag, seconds: float) -> None:
    """Keep the process, and with it wandb's core, for work that no writer's close waits for."""
    for done in [other for other in _awaited_at_exit if other.is_set]:
        del _awaited_at_exit[done]
    _awaited_at_exit[flag] = seconds


def note_closed(session: Session) -> None:
    """A program that closes its writer in `finally` may be about to die, or may carry on."""
    if error := sys.exc_info()[1]:
        _closed_in_handler.append((session, id(error)))


@functools.cache
def _install_hooks() -> None:
    threads_at_exit.allow()
    atexit.register(_last_call)
    # This hook runs before wandb's exit handler ends the core process, and, unlike atexit, it
    # also runs in the children of multiprocessing. It refuses once shutdown has begun.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_when_main_thread_ends)  # type: ignore[attr-defined]


def _when_main_thread_ends() -> None:
    exiting.set()
    exit_status.note_end_of_child()
    # Other threads may still log. Registered last, this runs first among the exit handlers.
    atexit.register(_last_call)
    _close_all()


def _last_call() -> None:
    _close_all()
    for session in list(sessions):
        session.kill_core_if_stuck()
    if isinstance(exit_status.uncaught(), KeyboardInterrupt):
        # After Ctrl-C, Python ends by SIGINT unless a later `exec` has succeeded, and wandb's
        # imports run several. One that fails this way restores the status.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _close_all() -> None:
    """A failure is that of the writers that the program, or its exception, still holds.

    If it holds none, it is that of those which are still open.
    """
    exit_code = exit_status.exit_code()
    crashed = []
    while _closed_in_handler:
        session, error_id = _closed_in_handler.pop()
        if exit_code and exit_status.is_ending_by(error_id):
            session.reopen_to_fail()
            crashed.append(session)
    if exit_code and len(sessions) > 1:
        gc.collect()
    closing = list(sessions)
    failed = [session for session in closing if session.is_held()]
    if not failed:
        failed = closing
    exit_codes = dict.fromkeys(failed + crashed, exit_code)
    for session in reversed(closing):
        session.begin_close(exit_codes.get(session, 0), leaves_programs_run=True)
    for session in closing:
        session.wait_closed()
    while _awaited_at_exit:
        flag, seconds = _awaited_at_exit.popitem()
        flag.wait(seconds)
    for session in closing:
        session.dismiss_standby_if_done()


def _disown_in_child() -> None:
    global lock
    lock = threading.RLock()
    for session in list(sessions):
        session.disown()
    sessions.clear()
    _closing_unasked.clear()
    _closed_in_handler.clear()
    _awaited_at_exit.clear()


os.register_at_fork(after_in_child=_disown_in_child)
