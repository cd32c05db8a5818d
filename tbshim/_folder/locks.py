"""A short exclusive lock for the processes and people who share a folder.

`filelock` does not do this job. It uses `flock`, which GPFS keeps within one node and which
does not exclude the POSIX locks of earlier releases. It also leaves its file behind, and waits for
ever on a dead node's lock.
"""

import contextlib
import fcntl
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tbshim._folder.files import open_to_append

# The lock is held for milliseconds. One that is held for this long is taken for a dead node's.
_STALE_SECONDS = 5
# About as long as the lock is held.
_RETRY_SECONDS = 0.005

# A POSIX lock belongs to a process, so it does not keep that process's threads apart.
_thread_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


@contextlib.contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Hold a POSIX lock on a file, which exists only meanwhile."""
    with _thread_locks[os.path.realpath(path)], _acquire(path):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def is_flocked(path: Path) -> bool:
    """Return whether a process holds `flock` on a file, as a writer of format 1 on its ledger."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _acquire(path: Path) -> IO[bytes]:
    """Return the file, locked. Closing it releases the lock."""
    deadline = time.monotonic() + _STALE_SECONDS
    while True:
        file = open_to_append(path)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(path.stat(), os.fstat(file.fileno())):
                return file
            # Its holder has removed this file and another has made a new one, so they are alive.
            deadline = time.monotonic() + _STALE_SECONDS
        except (BlockingIOError, PermissionError, FileNotFoundError):
            if time.monotonic() > deadline:
                path.unlink(missing_ok=True)
                deadline += _STALE_SECONDS
        except OSError:  # a file system without locks
            return file
        file.close()
        time.sleep(_RETRY_SECONDS)


os.register_at_fork(after_in_child=_thread_locks.clear)
