"""Keeps a program that waits for all its children from waiting for ours, which outlive that."""

import contextlib
import errno
import functools
import os

import psutil

_HELPERS = ("wandb-core", "tbshim._commands.standby")
_ANY_CHILD = -1

_helper_pids: set[int] = set()  # a helper that has died can no longer be told by its command


@functools.cache
def hide_helpers_from_wait() -> None:
    """Make `os.wait` and `os.waitpid(-1)` act as if the standby and wandb's core were not there."""
    original = os.waitpid

    @functools.wraps(original)
    def waitpid(pid: int, options: int, /) -> tuple[int, int]:
        if pid != _ANY_CHILD:
            return original(pid, options)
        while _has_children_of_its_own():
            ended, status = original(pid, options)
            if ended not in _helper_pids:
                return ended, status
            _helper_pids.discard(ended)
        raise ChildProcessError(errno.ECHILD, os.strerror(errno.ECHILD))

    @functools.wraps(os.wait)
    def wait() -> tuple[int, int]:
        return waitpid(_ANY_CHILD, 0)

    os.waitpid = waitpid
    os.wait = wait


def _has_children_of_its_own() -> bool:
    children = psutil.Process().children()
    _helper_pids.intersection_update(child.pid for child in children)
    for child in children:
        with contextlib.suppress(psutil.Error):
            command = " ".join(child.cmdline()[:3])
            if any(helper in command for helper in _HELPERS):
                _helper_pids.add(child.pid)
    return any(child.pid not in _helper_pids for child in children)
