"""A short exclusive lock for the processes that share a folder, on any hosts.

It cannot rest on `flock`: Lustre may refuse that, and GPFS keeps it within a node. Nor may it
create and remove a file, in a folder that its user may be deleting. So it is Alur and Taubenfeld's
fast mutual exclusion, with three slots of one file as its shared variables. Where `flock` works,
that lets only one process at a time get so far.
"""

import contextlib
import fcntl
import json
import os
import random
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tbshim._base.reporter import report_background_error
from tbshim._folder.storage.disk import DiskQueue
from tbshim._folder.storage.processes import ProcessId, this_host

# Each slot has a page of its own, since an NFS client writes whole pages.
_LAST_TO_COME, _HOLDER, _FAST_HOLDER = 0, 4096, 8192
_SLOT_BYTES = 256
# A holder touches the file every second. One on another host that misses this many has died.
_BEAT_SECONDS = 1
_STALE_SECONDS = 5
# Longer than any process takes from seeing the lock free to writing its name there.
_COLLISION_SECONDS = 0.5
# From about as long as the lock is held, up to a pause that leaves the CPU to hundreds of ranks.
_FIRST_RETRY_SECONDS = 0.005
_MAX_RETRY_SECONDS = 0.25

_thread_locks: dict[str, threading.RLock] = defaultdict(threading.RLock)
_held: set[str] = set()
_random = random.Random()  # the global one is the training script's


@contextlib.contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Hold the lock in a file, which must exist. A thread may take it again. Raises OSError."""
    key = os.path.realpath(path)
    with _thread_locks[key]:
        if key in _held:
            yield
            return
        with _Lock(path):
            _held.add(key)
            try:
                yield
            finally:
                _held.discard(key)


class _Lock:
    """One use of the lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        owner = [this_host(), *ProcessId.of(os.getpid()), secrets.token_hex(8)]
        self._name = json.dumps(owner).encode()
        self._is_held = False
        self._pause = _FIRST_RETRY_SECONDS
        self._last_seen: tuple[bytes, float] | None = None  # the file's content, and since when

    def __enter__(self) -> None:
        self._file = self._path.open("r+b", buffering=0)
        try:
            self._wait_for_flock()
            while not self._try_to_take():
                self._sleep()
        except BaseException:
            self._file.close()
            raise
        self._is_held = True
        self._beats = DiskQueue("a lock", report_background_error)
        self._beats.put_later(_BEAT_SECONDS, self._beat)

    def __exit__(self, *error: object) -> None:
        self._is_held = False
        with self._file, contextlib.suppress(OSError):
            for slot in (_FAST_HOLDER, _HOLDER):
                if self._read(slot) == self._name:
                    self._write(slot, b"")
            fcntl.flock(self._file, fcntl.LOCK_UN)  # a forked child may have the descriptor too

    def _wait_for_flock(self) -> None:
        """Lustre releases the lock of a dead node late, so that is not waited for."""
        while True:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if self._has_stood_still() and self._is_free(_HOLDER):
                    return
            except OSError:
                return
            self._sleep()

    def _try_to_take(self) -> bool:
        if not self._is_free(_HOLDER):
            return False
        self._write(_LAST_TO_COME, self._name)
        if not self._is_free(_HOLDER):
            return False
        self._write(_HOLDER, self._name)
        if self._read(_LAST_TO_COME) == self._name:
            self._write(_FAST_HOLDER, self._name)
            return True
        time.sleep(_COLLISION_SECONDS)
        while self._read(_HOLDER) == self._name:
            if self._is_free(_FAST_HOLDER):
                return True
            self._sleep()
        return False

    def _is_free(self, slot: int) -> bool:
        """Return whether a slot is empty, or names a process that has died."""
        try:
            host, pid, started, _ = json.loads(self._read(slot))
        except (ValueError, TypeError):
            return True
        if host == this_host():
            return pid == os.getpid() or not ProcessId(pid, started).is_running()
        return self._has_stood_still()

    def _has_stood_still(self) -> bool:
        """The same name stays in the holder's slot, and the count beside it does not grow."""
        content = self._read(_HOLDER) + self._read(_HOLDER + _SLOT_BYTES)
        if self._last_seen is None or self._last_seen[0] != content:
            self._last_seen = content, time.monotonic()
        return time.monotonic() > self._last_seen[1] + _STALE_SECONDS

    def _beat(self) -> None:
        if self._is_held:
            self._write(_HOLDER + _SLOT_BYTES, secrets.token_hex(8).encode())
            self._beats.put_later(_BEAT_SECONDS, self._beat)

    def _sleep(self) -> None:
        time.sleep(_random.uniform(0.5, 1) * self._pause)
        self._pause = min(2 * self._pause, _MAX_RETRY_SECONDS)

    def _read(self, slot: int) -> bytes:
        """The file is opened each time, since that is when NFS looks for changes."""
        with self._path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), _SLOT_BYTES, slot).rstrip(b"\0")

    def _write(self, slot: int, content: bytes) -> None:
        with self._path.open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), content.ljust(_SLOT_BYTES, b"\0"), slot)


def _forget_parent() -> None:
    _thread_locks.clear()
    _held.clear()


os.register_at_fork(after_in_child=_forget_parent)
