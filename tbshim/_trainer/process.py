"""Closes every writer when the program ends, with the status that the program ends with."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  wandb needs it, and it cannot be imported at exit
import contextlib
import functools
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tbshim._trainer.session import Pipeline

# From Python 3.12, an exit handler that logs cannot start a thread, so ours stay from then on.
has_begun = threading.Event()

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()
_requested_exit: SystemExit | None = None


def close_at_exit(pipeline: Pipeline) -> None:
    _pipelines.add(pipeline)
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
    has_begun.set()
    # Other threads may still log. Registered last, this runs first among the exit handlers.
    atexit.register(_last_call)
    _close_all()


def _last_call() -> None:
    _close_all()
    for pipeline in list(_pipelines):
        pipeline.release_stuck_core()
    if isinstance(_uncaught(), KeyboardInterrupt):
        # After Ctrl-C, Python ends by SIGINT unless a later `exec` has succeeded, and wandb's
        # imports run several. One that fails this way restores the status.
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def _uncaught() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _close_all() -> None:
    pipelines = list(_pipelines)
    for pipeline in pipelines:
        pipeline.begin_close(exit_code_of(_uncaught() or _requested_exit))
    for pipeline in pipelines:
        pipeline.wait_closed()


def _disown_in_child() -> None:
    for pipeline in list(_pipelines):
        pipeline.disown()
    _pipelines.clear()


os.register_at_fork(after_in_child=_disown_in_child)
