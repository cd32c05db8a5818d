"""Tracks this process's sessions, and closes each at exit with the right exit status."""

from __future__ import annotations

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
from typing import TYPE_CHECKING, NamedTuple

import tensorboard.util.tensor_util  # noqa: F401  now, since on a thread it could deadlock a fork

from tbshim._base import exit_status, threads
from tbshim._base.import_hooks import when_imported
from tbshim._base.threads import Flag
from tbshim._writer.trackers import MLFLOW_MODULE

if TYPE_CHECKING:
    from tbshim._writer.session import Session


class _ClosedInHandler(NamedTuple):
    """A session that was closed while an exception was handled, which may still be fatal."""

    session: Session
    error_id: int
    writers_built: int  # at that time


lock = threading.RLock()  # reentrant: a signal handler may log while its thread holds the lock
sessions: weakref.WeakKeyDictionary[Session, None] = weakref.WeakKeyDictionary()  # oldest first
still_closing: set[Session] = set()  # kept alive, so that the exit waits for their uploads
# By folder: the marker file and the settings of the last writer that was closed there.
last_closed: dict[Path, tuple[Path, object]] = {}
exiting = Flag()  # the main thread has ended
is_wait_interrupted = False  # by a second Ctrl-C
_closed_in_handler: deque[_ClosedInHandler] = deque(maxlen=16)
_referenced_at_exit: list[Session] = []  # at the time of a fatal `sys.exit`
_writers_built = 0


def register(session: Session) -> None:
    """Close a session at exit. Also start to close the writers of trials that are over.

    A trial is over if the script has dropped its writer, and now builds one on another folder.
    """
    global _writers_built, is_wait_interrupted
    _writers_built += 1
    is_wait_interrupted = False
    _install_hooks()
    for other in list(sessions):
        if other.folder.path != session.folder.path and not other.is_referenced():
            still_closing.add(other)
            other.begin_finish(0)
    for other in list(still_closing):
        if not other.is_closing():
            other.wait_finished()
            still_closing.discard(other)
    sessions[session] = None


def sessions_on(folder: Path) -> list[Session]:
    return [session for session in list(sessions) if session.folder.path == folder]


def record_close(session: Session) -> bool:
    """Remember a `close()` that an exception has led to, and return whether this is one.

    A script that closes its writer in `finally` may be about to die, or may continue.
    """
    if error := sys.exc_info()[1]:
        _closed_in_handler.append(_ClosedInHandler(session, id(error), _writers_built))
    return error is not None


@contextlib.contextmanager
def interruptible_wait() -> Iterator[None]:
    """Let Ctrl-C end this wait and all later ones quietly, if the script is already ending."""
    global is_wait_interrupted
    is_ending = exiting.is_set or isinstance(sys.exc_info()[1], KeyboardInterrupt)
    try:
        yield
    except KeyboardInterrupt:
        if not is_ending:
            raise
        is_wait_interrupted = True


@functools.cache
def _install_hooks() -> None:
    threads.allow_threads_at_exit()
    when_imported(MLFLOW_MODULE, _close_fast_paths)  # MLflow must see each call in the caller
    exit_status.on_fatal_exit.append(lambda: _referenced_at_exit.extend(_referenced_sessions()))
    atexit.register(_at_exit)
    # This hook runs before wandb's exit handler ends wandb-core. Unlike atexit, it also runs in
    # the children of multiprocessing. It raises once shutdown has begun.
    with contextlib.suppress(RuntimeError):
        threading._register_atexit(_when_main_thread_ends)  # type: ignore[attr-defined]


def _close_fast_paths() -> None:
    for session in list(sessions):
        session.queue.fast_path.limit = 0


def _when_main_thread_ends() -> None:
    exiting.set()
    exit_status.record_child_exit()
    # Other threads may still log. Registered last, this runs first among the exit handlers.
    atexit.register(_at_exit)
    _close_all()


def _at_exit() -> None:
    _close_all()
    sdk = sys.modules.get("tbshim._wandb.sdk")
    for session in list(sessions):
        run = session.binding.run
        if sdk and run and run.uses_trainer_core and session.shutdown.has_timed_out:
            sdk.kill_core()  # or wandb's own exit handler would wait for it
    if isinstance(exit_status.uncaught(), KeyboardInterrupt):
        # After Ctrl-C, Python ends by SIGINT unless a later `exec` has succeeded, and wandb's
        # imports run several. An `exec` that fails in this way restores the status.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _referenced_sessions() -> list[Session]:
    if len(sessions) > 1:
        gc.collect()
    return [session for session in list(sessions) if session.is_referenced()]


@interruptible_wait()
def _close_all() -> None:
    """Finish all sessions.

    The process's exit status goes to the writers that the script or its exception still refers to.
    If there are none, it goes to those that are still open.
    """
    exit_info = exit_status.exit_info()
    awaits_exit = exiting.is_set and not exit_info.is_certain
    if exit_info.error_ids is None:  # assume an error was fatal if no writer came after it
        fatal = [c for c in _closed_in_handler if c.writers_built == _writers_built]
    else:
        fatal = [c for c in _closed_in_handler if c.error_id in exit_info.error_ids]
    closed_by_error = [closed.session for closed in fatal]
    for closed in _closed_in_handler:
        if closed.session not in closed_by_error:
            closed.session.provisional_exit_code = None
    _closed_in_handler.clear()
    if exit_info.exit_code:
        for session in closed_by_error:
            session.reopen_to_fail()
    closing = list(sessions)
    affected = [*(_referenced_at_exit or _referenced_sessions() or closing), *closed_by_error]
    for session in reversed(closing):
        if session not in affected:
            session.begin_finish(0, leaves_script_run=True)
            continue
        if exit_info.error:
            session.record_fatal_error(exit_info.error)
        session.begin_finish(exit_info.exit_code, leaves_script_run=True, awaits_exit=awaits_exit)
    # A session that ends a run goes first. The others then know what has become of their points.
    for session in sorted(closing, key=lambda s: all(flag.is_set for flag in s.binding.run_ends)):
        session.wait_finished()
    if awaits_exit:
        for session in affected:
            session.record_exit_status()


def _reset_in_child() -> None:
    global lock
    lock = threading.RLock()
    for session in list(sessions):
        session.disown()
    for state in (sessions, still_closing, last_closed, _closed_in_handler, _referenced_at_exit):
        state.clear()


os.register_at_fork(after_in_child=_reset_in_child)
