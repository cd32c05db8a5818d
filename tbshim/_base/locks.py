"""File locks that say a process is alive: they end with it, and no forked child keeps them."""

import contextlib
import fcntl
import os
import weakref
from pathlib import Path
from typing import IO

_open: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def hold(path: Path, wait: bool = False) -> IO[bytes]:
    """Open a file for appending, locked until it is closed, if its file system has locks."""
    _open.add(file := path.open("a+b", buffering=0))
    with contextlib.suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:  # any other: there is no such file, or there are no locks
        return isinstance(error, BlockingIOError)
    return False


def _close_inherited() -> None:
    for file in list(_open):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)
