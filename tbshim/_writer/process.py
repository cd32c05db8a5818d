"""Ends every writer's run when the script ends, with the status that is that run's own."""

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
from collections.abc import Iterator
from pathlib import Path
from traceback import TracebackException
from typing import Any, NamedTuple, Protocol

import tensorboard.util.tensor_util  # noqa: F401  now, since on a thread it could deadlock a fork

from tbshim._base import exit_status, threads
from tbshim._base.threads import Flag, on_tbshim_thread
from tbshim._folder.log_folder import LogFolder


class Session(Protocol):
    """What the end of the script needs of a writer's session."""

    folder: LogFolder

    def is_held(self) -> bool: ...
    def begin_close(
        self, exit_code: int, *, leaves_script_run: bool = False, awaits_exit: bool = False
    ) -> None: ...
    def reopen_to_fail(self) -> None: ...

    def record_fatal_error(self, error: TracebackException) -> None: ...
    def is_closing(self) -> bool: ...
    def wait_closed(self) -> None: ...
    def record_exit_status(self) -> None: ...
    def ignore_exit_status(self) -> None: ...
    def kill_core_if_stuck(self) -> None: ...
    def disown(self) -> None: ...


class _ClosedInHandler(NamedTuple):
    """A writer that was closed while an exception was handled. That may yet be fatal."""

    session: Session
    error_id: int
    writers_built: int  # by then


class ClosedWriter(NamedTuple):
    """The last writer that was closed on a folder."""

    file: Path  # if this is gone, so is the folder that it wrote in
    signature: object  # of its settings


lock = threading.RLock()  # a signal handler may log while its thread holds it
sessions: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()  # oldest first
exiting = Flag()  # the main thread has ended
is_wait_interrupted = False  # waiting, at a second Ctrl-C
last_closed: dict[Path, ClosedWriter] = {}
_closing_unasked: set[Session] = set()  # this keeps them alive until they have closed
_closed_in_handler: deque[_ClosedInHandler] = deque(maxlen=16)
_held_at_exit: list[Session] = []  # when `sys.exit` turned out to be fatal
_writers_built = 0
_awaited_at_exit: dict[Flag, float] = {}  # with the most seconds for each


def register(session: Session) -> None:
    """Close a session at exit.

    Any writer on another folder that the script has dropped by now was a trial that is over, and
    begins to close at once.
    """
    global _writers_built, is_wait_interrupted
    _writers_built += 1
    is_wait_interrupted = False
    _install_hooks()
    for other in list(sessions):
        is_elsewhere = other.folder.path != session.folder.path
        if is_elsewhere and not other.is_held():
            _closing_unasked.add(other)
            other.begin_close(0)
    for other in list(_closing_unasked):
        if not other.is_closing():
            other.wait_closed()
            _closing_unasked.discard(other)
    sessions[session] = None


def keep_until_exit(session: Session) -> None:
    """Wait at exit for an upload that `close()` has left to go on."""
    _closing_unasked.add(session)


def is_daemon_thread_at_exit() -> bool:
    """Return whether the script is exiting, and will not wait for the thread that calls."""
    return exiting.is_set and threading.current_thread().daemon and not on_tbshim_thread()


@contextlib.contextmanager
def interruptible_wait() -> Iterator[None]:
    """A Ctrl-C while the script is ending already ends this wait and all later ones, quietly."""
    global is_wait_interrupted
    is_ending = exiting.is_set or isinstance(sys.exc_info()[1], KeyboardInterrupt)
    try:
        yield
    except KeyboardInterrupt:
        if not is_ending:
            raise
        is_wait_interrupted = True


def wait_at_exit(flag: Flag, seconds: float) -> None:
    """Keep the process, and with it wandb's core, for work that no writer's close waits for."""
    for done in [other for other in _awaited_at_exit if other.is_set]:
        del _awaited_at_exit[done]
    _awaited_at_exit[flag] = seconds


def mark_closed(session: Session) -> None:
    """A script that closes its writer in `finally` may be about to die, or may carry on."""
    if error := sys.exc_info()[1]:
        _closed_in_handler.append(_ClosedInHandler(session, id(error), _writers_built))


@functools.cache
def _install_hooks() -> None:
    threads.allow_threads_at_exit()
    exit_status.on_fatal_exit.append(lambda: _held_at_exit.extend(_held_sessions()))
    atexit.register(_last_call)
    # This hook runs before wandb's exit handler ends the core process, and, unlike atexit, it
    # also runs in the children of multiprocessing. It refuses once shutdown has begun.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_when_main_thread_ends)  # type: ignore[attr-defined]


def _when_main_thread_ends() -> None:
    exiting.set()
    exit_status.record_child_exit()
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


def _held_sessions() -> list[Session]:
    if len(sessions) > 1:
        gc.collect()
    return [session for session in list(sessions) if session.is_held()]


@interruptible_wait()
def _close_all() -> None:
    """The process's status is that of the writers that the script, or its exception, still holds.

    If it holds none, it is that of those which are still open.
    """
    ending = exit_status.exit_info()
    awaits_exit = exiting.is_set and not ending.is_certain
    closed_before = [c.session for c in _closed_in_handler if _is_ended_by(c, ending)]
    for closed in _closed_in_handler:
        if closed.session not in closed_before:
            closed.session.ignore_exit_status()
    _closed_in_handler.clear()
    if ending.exit_code:
        for session in closed_before:
            session.reopen_to_fail()
    closing = list(sessions)
    sharing_the_end = [*(_held_at_exit or _held_sessions() or closing), *closed_before]
    for session in reversed(closing):
        is_its_end = session in sharing_the_end
        if is_its_end and ending.error:
            session.record_fatal_error(ending.error)
        session.begin_close(
            ending.exit_code if is_its_end else 0,
            leaves_script_run=True,
            awaits_exit=awaits_exit and is_its_end,
        )
    # Whoever ends a run goes first. The others then know what has become of their points.
    for session in sorted(closing, key=lambda session: not session.is_closing()):
        session.wait_closed()
    while _awaited_at_exit:
        flag, seconds = _awaited_at_exit.popitem()
        flag.wait(0 if is_wait_interrupted else seconds)
    if awaits_exit:
        for session in sharing_the_end:
            session.record_exit_status()


def _is_ended_by(closed: _ClosedInHandler, ending: exit_status.ExitInfo) -> bool:
    """Return whether the exception in whose handler a writer was closed is ending the process.

    If that cannot be known, it is taken to be so unless the script has gone on to another writer.
    """
    if ending.error_ids is None:
        return closed.writers_built == _writers_built
    return closed.error_id in ending.error_ids


def _disown_in_child() -> None:
    global lock
    lock = threading.RLock()
    for session in list(sessions):
        session.disown()
    sessions.clear()
    _closing_unasked.clear()
    last_closed.clear()
    _closed_in_handler.clear()
    _held_at_exit.clear()
    _awaited_at_exit.clear()


os.register_at_fork(after_in_child=_disown_in_child)
