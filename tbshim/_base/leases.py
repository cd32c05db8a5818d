"""Says whether a process is still using a run or a stream, where file locks cannot be trusted.

GPFS keeps `flock` within a node, and Lustre releases a dead node's locks late. So a lease names
its process, which decides on the same host; from another host, its heartbeat does.
"""

import contextlib
import enum
import fcntl
import functools
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from tbshim._base import stores
from tbshim._base.worker import Worker

_BEAT_SECONDS, _BEAT_SECONDS_IN_A_STORE = 2, 5
_BEATS_TO_MISS, _BEATS_TO_MISS_IF_LOCKED = 5, 15
_CLOSE_SECONDS = 2


class Holder(enum.Enum):
    NOBODY = enum.auto()
    UNDECIDED = enum.auto()  # on another host, and neither heard from nor silent for long yet
    FINISHING = enum.auto()  # a standby or a sync, which is worth waiting for
    LIVE = enum.auto()


# Closing any descriptor of a file drops a process's POSIX lock, so these are never opened again.
_ours: dict[str, "Lease"] = {}
_heard: dict[Path, tuple[float, float, bool]] = {}  # a beat, when we saw it, and if it was new


class Lease:
    def __init__(self, path: Path, holder: Holder = Holder.LIVE) -> None:
        self.holder, self._path, self._key = holder, path, os.path.realpath(path)
        self._interval = _BEAT_SECONDS_IN_A_STORE if stores.url_of(path) else _BEAT_SECONDS
        self._write()
        self._last_beat, self._is_lost = time.monotonic(), False
        _ours[self._key] = self
        self._heart = Worker("a heartbeat", lambda what, error: None, self._beat)
        self._heart.put()

    def is_lost(self) -> bool:
        """Whether this process stood still for so long that another took it for dead."""
        if time.monotonic() - self._last_beat > self._interval * _BEATS_TO_MISS:
            self._is_lost |= not self._is_in_place()
        return self._is_lost

    def release(self) -> None:
        self._heart.put(self._remove).wait(_CLOSE_SECONDS)
        _ours.pop(self._key, None)

    def change_to(self, holder: Holder) -> None:
        self.holder = holder
        self._heart.put(self._write)

    def _write(self) -> None:
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        file = draft.open("wb", buffering=0)
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record = {"host": _host(), "pid": os.getpid(), "started": _started(os.getpid())}
        record |= {"holder": self.holder.name, "beat": self._interval}
        file.write(json.dumps(record | {"inode": os.fstat(file.fileno()).st_ino}).encode())
        os.fsync(file.fileno())
        draft.replace(self._path)
        self._file = file

    def _beat(self) -> float | None:
        if self._file.closed or self.is_lost():
            return None
        self._last_beat = time.monotonic()
        with contextlib.suppress(OSError):
            if not self._path.exists():  # someone has emptied the folder
                self._write()
            os.utime(self._path)
            stores.put_stamped(self._path)
        return self._interval

    def _remove(self) -> None:
        with self._file:
            if self._is_in_place():
                stores.delete(self._path)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        except OSError:
            return False


def holder_of(path: Path) -> Holder:
    """This never waits: ask again while it is undecided."""
    if os.path.realpath(path) in _ours:
        return Holder.LIVE
    try:
        with path.open("rb") as file:
            record, status = json.load(file), os.fstat(file.fileno())
            is_locked = _is_locked(file.fileno())
    except (OSError, ValueError):
        return Holder.NOBODY
    if record["inode"] != status.st_ino and not stores.url_of(path):  # it came with a copy
        return Holder.NOBODY
    if record["host"] == _host():
        return Holder[record["holder"]] if _is_running(record) else Holder.NOBODY
    return _by_heartbeat(path, record, status.st_mtime, is_locked)


def holders_in(folder: Path) -> set[Holder]:
    return {holder_of(path) for path in folder.glob("tbshim-*.lease")}


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob("tbshim-*.lease"):
        if holder_of(path) is Holder.NOBODY:
            with contextlib.suppress(OSError):
                stores.delete(path)


def ours() -> list[Lease]:
    return list(_ours.values())


def _by_heartbeat(path: Path, record: dict[str, Any], beat: float, is_locked: bool) -> Holder:
    if path not in _heard or _heard[path][0] != beat:
        _heard[path] = beat, time.monotonic(), path in _heard
    _, since, is_new = _heard[path]
    watched, age = ((time.monotonic() - since), time.time() - beat)
    watched, age = watched / record["beat"], age / record["beat"]
    if is_new and watched < 2:
        return Holder[record["holder"]]
    if is_locked:  # its clock may be behind ours, so age alone is no proof
        is_gone = watched > 2 and max(watched, age) > _BEATS_TO_MISS_IF_LOCKED
    else:
        is_gone = max(watched, age) > _BEATS_TO_MISS
    return Holder.NOBODY if is_gone else Holder.UNDECIDED


def _is_locked(descriptor: int) -> bool:
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return False


def _is_running(record: dict[str, Any]) -> bool:
    """With our own pid, it is the program that `exec` replaced by this one."""
    try:
        is_same = abs(_started(record["pid"]) - record["started"]) < 2
        is_zombie = psutil.Process(record["pid"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True
    return is_same and not is_zombie and record["pid"] != os.getpid()


def _started(pid: int) -> float:
    """Since the boot, which does not move when the clock is set."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


@functools.cache
def _host() -> str:
    """Containers may share a name and not their pids."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        names += [boot, os.readlink("/proc/self/ns/pid")]
    return " ".join(names)


os.register_at_fork(after_in_child=_ours.clear)
