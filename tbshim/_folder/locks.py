"""A short exclusive lock for the processes and people who share a folder.

`filelock` does not do this job. It uses `flock`, which GPFS keeps within one node. It also leaves
its file behind, and waits for ever on a dead node's lock.
"""

import contextlib
import fcntl
import os
import threading
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tbshim._base.reporter import report_background_error
from tbshim._base.threads.worker import Flag
from tbshim._folder.storage.disk import DiskQueue
from tbshim._folder.storage.files import open_to_append
from tbshim._folder.storage.machine import THIS_MACHINE, Machine
from tbshim._folder.storage.processes import this_host

# A holder touches the file every second. One on another host that misses this many has died.
_BEAT_SECONDS = 1
_STALE_SECONDS = 5
# From about as long as the lock is held, up to a pause that leaves the CPU to hundreds of ranks.
_FIRST_RETRY_SECONDS = 0.005
_MAX_RETRY_SECONDS = 0.25
# Written to a file once it has been removed, for those who had opened it before.
_REMOVED = b"removed"

# A POSIX lock belongs to a process, so it does not keep that process's threads apart.
_thread_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


@contextlib.contextmanager
def exclusively(path: Path, machine: Machine = THIS_MACHINE) -> Iterator[None]:
    """Hold a POSIX lock on a file, which exists only meanwhile."""
    with _thread_locks[os.path.realpath(path)], _acquire(path, machine) as file:
        _touch_while_open(file, DiskQueue("a lock", report_background_error))
        try:
            yield
        finally:
            _remove(path, file)


def _acquire(path: Path, machine: Machine) -> IO[bytes]:
    """Return the file, locked. Closing it releases the lock."""
    last_beat = None
    deadline = 0.0
    pause = _FIRST_RETRY_SECONDS
    while True:
        file = open_to_append(path)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            beat = os.fstat(file.fileno()).st_mtime_ns
            if beat != last_beat or _content(file) == this_host().encode():
                last_beat = beat
                deadline = machine.uptime() + _STALE_SECONDS
            elif machine.uptime() > deadline:
                _remove(path, file)
        except OSError:  # a file system without locks
            return file
        else:
            # On a full disk, a holder removes the file without saying so in it.
            if _content(file) != _REMOVED and os.fstat(file.fileno()).st_nlink:
                _replace_content(file, this_host().encode())
                return file
        file.close()
        machine.wait(Flag(), pause)
        pause = min(2 * pause, _MAX_RETRY_SECONDS)


def _touch_while_open(file: IO[bytes], queue: DiskQueue) -> None:
    def touch() -> None:
        with contextlib.suppress(ValueError):  # the file is closed, which ends the series
            os.utime(file.fileno())
            _touch_while_open(file, queue)

    queue.put_later(_BEAT_SECONDS, touch)


def _remove(path: Path, file: IO[bytes]) -> None:
    if _content(file) != _REMOVED:  # else the file at that path is another holder's
        path.unlink(missing_ok=True)
        _replace_content(file, _REMOVED)


def _content(file: IO[bytes]) -> bytes:
    try:
        return os.pread(file.fileno(), 4096, 0)
    except OSError:  # as on NFS, for a file that another host has removed
        return _REMOVED


def _replace_content(file: IO[bytes], content: bytes) -> None:
    with contextlib.suppress(OSError):  # a full disk must not keep a lock from being taken
        file.truncate(0)
        file.write(content)


os.register_at_fork(after_in_child=_thread_locks.clear)
