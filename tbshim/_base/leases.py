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
_trainer: list[Any] = []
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

    def _write(self) -> None:
        draft = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        file = draft.open("wb", buffering=0)
        with contextlib.suppress(OSError):  # a file system without locks
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        record: dict[str, Any]
        record = {"host": _host(), "process": _name(os.getpid()), "trainer": _trainer}
        record |= {"holder": self.holder.name, "beat": self._interval}
        file.write(json.dumps(record | {"inode": os.fstat(file.fileno()).st_ino}).encode())
        os.fsync(file.fileno())  # or another node could read an empty file
        draft.replace(self._path)
        self._file = file

    def _beat(self) -> float | None:
        if self._file.closed or self.is_lost():
            return None
        self._last_beat = time.monotonic()
        with contextlib.suppress(OSError):
            is_bereft = self.holder is Holder.LIVE and _trainer and not _is_running(*_trainer)
            self.holder = Holder.FINISHING if is_bereft else self.holder
            if is_bereft or not self._path.exists():  # someone may have emptied the folder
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
    if record["host"] != _host():
        return _by_heartbeat(path, record, status.st_mtime, is_locked)
    # With our own pid, it is the program that `exec` replaced by this one.
    if record["process"][0] == os.getpid() or not _is_running(*record["process"]):
        return Holder.NOBODY
    is_bereft = record["trainer"] and not _is_running(*record["trainer"])
    return Holder.FINISHING if is_bereft else Holder[record["holder"]]


def holders_in(folder: Path) -> set[Holder]:
    return {holder_of(path) for path in folder.glob("tbshim-*.lease")}


def remove_abandoned(folder: Path) -> None:
    for path in folder.glob("tbshim-*.lease"):
        if holder_of(path) is Holder.NOBODY:
            with contextlib.suppress(OSError):
                stores.delete(path)


def hold_for(trainer: int) -> None:
    """This process's leases are live only as long as that one is."""
    _trainer[:] = _name(trainer)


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


def _name(pid: int) -> list[Any]:
    """A pid, and when it started: since the boot, which does not move when the clock is set."""
    try:
        process = psutil.Process(pid)
        is_over = process.status() == psutil.STATUS_ZOMBIE
        return [pid, None if is_over else process.create_time() - psutil.boot_time()]
    except psutil.NoSuchProcess:
        return [pid, None]


def _is_running(pid: int, started: float | None) -> bool:
    try:
        _, now = _name(pid)
    except psutil.AccessDenied:
        return True
    return started is not None and now is not None and abs(now - started) < 2


@functools.cache
def _host() -> str:
    """Containers may share a name and not their pids."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        names += [boot, os.readlink("/proc/self/ns/pid")]
    return " ".join(names)


os.register_at_fork(after_in_child=_ours.clear)
