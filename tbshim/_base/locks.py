"""Short turns at a folder's files, for processes and people who share it."""

import contextlib
import fcntl
import os
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_TURN_SECONDS = 5  # a lock that is held for longer is a dead node's

_turns: dict[str, threading.Lock] = defaultdict(threading.Lock)  # POSIX locks are by process


@contextlib.contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Hold a POSIX lock on a file that exists only meanwhile."""
    with _turns[os.path.realpath(path)], _locked(path):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def open_to_append(path: Path) -> IO[bytes]:
    """In a folder that a group shares, a teammate's file can be replaced though not written."""
    try:
        return path.open("a+b", buffering=0)
    except PermissionError:
        draft = path.with_name(f".{path.name}.{os.getpid()}")
        Path(shutil.copyfile(path, draft)).replace(path)
        return path.open("a+b", buffering=0)


def is_flocked(path: Path) -> bool:
    """How a live writer of format 1 holds its ledger."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _locked(path: Path) -> IO[bytes]:
    deadline = time.monotonic() + _TURN_SECONDS
    while True:
        file = open_to_append(path)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(path.stat(), os.fstat(file.fileno())):
                return file
            deadline = time.monotonic() + _TURN_SECONDS  # others are taking turns
        except (BlockingIOError, PermissionError, FileNotFoundError):
            if time.monotonic() > deadline:
                path.unlink(missing_ok=True)
                deadline += _TURN_SECONDS
        except OSError:  # a file system without locks
            return file
        file.close()
        time.sleep(0.005)


os.register_at_fork(after_in_child=_turns.clear)
