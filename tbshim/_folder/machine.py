"""Access to the machine: clocks, process ids, file writes, and threads for disk work."""

import contextlib
import functools
import heapq
import itertools
import os
import secrets
import shutil
import socket
import stat
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from tbshim._base.threads import LINGER_SECONDS, Daemon, Flag, OnError, Task, Worker, do_nothing
from tbshim._folder import formats

# Start times are worked out from the clock, and two readings differ by up to a second.
_START_TOLERANCE_SECONDS = 2
_IDLE_THREADS_KEPT = 2
# At exit, a thread that was interrupted may never release the pool's lock.
_WAKE_SECONDS = 0.01
# More than can be left in a block that a file already has.
_MIN_FREE_BYTES = 64 * 1024
# Some file systems give a folder another inode number at each `stat`, so it always seems new.
_MAX_HANDLES_PER_PATH = 8

_Function = Callable[[], object]


class ProcessId(NamedTuple):
    """Identifies a process, even if its pid is used again later."""

    pid: int
    # In seconds since the boot, which do not change when the clock is set. None if it has ended.
    started: float | None

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                return cls(pid, process.create_time() - psutil.boot_time())
        return cls(pid, None)

    def is_running(self) -> bool:
        """Return whether the process still runs. It must be a process of this host."""
        try:
            started = ProcessId.of(self.pid).started
        except psutil.AccessDenied:
            return True
        if started is None or self.started is None:
            return False
        return abs(started - self.started) < _START_TOLERANCE_SECONDS


@functools.cache
def this_host() -> str:
    """Return a name that two processes share only if they can see each other's pids."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):  # containers may share a name and not their pids
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        names += [boot, os.readlink("/proc/self/ns/pid")]
    return " ".join(names)


class _ThreadPool:
    """The threads that all `DiskQueue`s share. Another starts only when all of them are busy.

    There are usually two: one works, and one is ready in case that work hangs.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._scheduled: list[tuple[float, int, _Function]] = []  # a heap, by time and then order
        self._order = itertools.count()
        self._idle_threads = 0

    def submit(self, function: _Function, delay: float) -> None:
        """Run a function, which must not raise, after `delay` seconds."""
        with self._changed:
            heapq.heappush(self._scheduled, (time.monotonic() + delay, next(self._order), function))
            self._keep_a_thread_idle()
            self._changed.notify_all()

    def _keep_a_thread_idle(self) -> None:
        if self._scheduled and not self._idle_threads:
            with contextlib.suppress(RuntimeError):  # then a busy thread runs the function later
                Daemon("disk", self._serve, self._wake).start()
                self._idle_threads += 1

    def _serve(self) -> None:
        while function := self._wait_for_function():
            function()
            del function  # it may hold much memory
            with self._changed:
                self._idle_threads += 1

    def _wait_for_function(self) -> _Function | None:
        """Return the next function once it is due, or None if the thread is no longer needed."""
        leave_at = time.monotonic() + LINGER_SECONDS
        with self._changed:
            while not self._scheduled or self._scheduled[0][0] > time.monotonic():
                is_spare = not self._scheduled or self._idle_threads > _IDLE_THREADS_KEPT
                if is_spare and time.monotonic() >= leave_at:
                    self._idle_threads -= 1
                    return None
                due = self._scheduled[0][0] if self._scheduled else float("inf")
                self._changed.wait(min(LINGER_SECONDS, due - time.monotonic()))
            _, _, function = heapq.heappop(self._scheduled)
            self._idle_threads -= 1
            self._keep_a_thread_idle()
        return function

    def _wake(self) -> None:
        if self._changed.acquire(timeout=_WAKE_SECONDS):
            self._changed.notify_all()
            self._changed.release()


_pool = _ThreadPool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


class DiskQueue:
    """Runs tasks one at a time, in order. A task that hangs blocks its own queue and no other.

    An exception in a task goes to `on_error`. A signal handler must not call these methods.
    """

    def __init__(self, name: str, on_error: OnError) -> None:
        self._submit: Callable[[_Function, float], None] = _pool.submit
        self._name = name
        self._on_error = on_error
        self._tasks: deque[Task] = deque()  # the first is running
        self._lock = threading.Lock()

    def put(self, task: _Function = do_nothing, done: Flag | None = None) -> Flag:
        """Queue a task, without waiting. Return `done`, or a new flag, which is set after it."""
        done = done or Flag()
        with self._lock:
            self._tasks.append((task, done))
            is_first = len(self._tasks) == 1
        if is_first:
            self._submit(self._run_all, 0)
        return done

    def put_later(self, seconds: float, task: _Function) -> None:
        """Queue a task after a delay."""
        self._submit(lambda: self.put(task), seconds)

    def _run_all(self) -> None:
        while True:
            task, done = self._tasks[0]
            try:
                task()
            except Exception as error:
                self._on_error(f"the work on {self._name} failed", error)
            done.set()
            with self._lock:
                self._tasks.popleft()
                if not self._tasks:
                    return


class Machine:
    """The clocks, writes and background work of the real machine. A write may raise OSError.

    Each `LogFolder` has one. Tests pass subclasses with skewed clocks, and writes that crash.
    """

    def host(self) -> str:
        """Return a name that processes share only if their `uptime` is the same."""
        return this_host()

    def time(self) -> float:
        return time.time()

    def uptime(self) -> float:
        """Return seconds on a clock that is never set."""
        return time.monotonic()

    def wait(self, flag: Flag, seconds: float) -> bool:
        """Wait until a flag is set, or the time is up. Return whether the flag is set."""
        return flag.wait(seconds)

    def queue(self, name: str, on_error: OnError) -> DiskQueue:
        """Return a queue for work that may hang."""
        return DiskQueue(name, on_error)

    def worker(self, name: str, on_error: OnError, tick: Callable[[], float | None]) -> Worker:
        """Return a thread for a loop that waits between its rounds."""
        return Worker(name, on_error, tick)

    def append(self, path: Path, offset: int, content: bytes | bytearray) -> None:
        """Append to a file that had `offset` bytes, skipping what an earlier try has written.

        The file is created only if the offset is 0.
        """
        flags = os.O_WRONLY | os.O_APPEND | (0 if offset else os.O_CREAT)
        # A file object would make more system calls, and each takes the GIL from the training loop.
        descriptor = os.open(path, flags, 0o666)
        try:
            rest = content[max(0, os.lseek(descriptor, 0, os.SEEK_END) - offset) :]
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        finally:
            os.close(descriptor)

    def write_in_place(self, path: Path, pieces: list[tuple[int, bytes]], is_durable: bool) -> None:
        """Write bytes at offsets of an existing file. If `is_durable`, wait for the disk."""
        with path.open("r+b") as file:
            for offset, content in pieces:
                file.seek(offset)
                file.write(content)
            file.flush()
            if is_durable:
                os.fsync(file.fileno())


THIS_MACHINE = Machine()


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a new file that replaces `path` when the block ends without an error.

    A reader on any node sees all of the old or all of the new content, also after a crash.
    """
    temporary_file = path.with_name(f".tbshim-draft-{secrets.token_hex(4)}")
    try:
        with temporary_file.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_file.replace(path)
    finally:
        temporary_file.unlink(missing_ok=True)


def create_shared(path: Path, content: bytes = b"") -> None:
    """Create a file if it is missing, writable by everyone who may write in its folder.

    A teammate's file that we may replace, but not write to, is replaced by a copy.
    """
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        if os.access(path, os.W_OK, effective_ids=True):
            return
        with path.open("rb") as theirs, atomic_write(path) as ours:
            shutil.copyfileobj(theirs, ours)
    with contextlib.suppress(OSError):  # not every file system has modes
        folder_mode = path.parent.stat().st_mode
        sharing = 0 if folder_mode & stat.S_ISVTX else folder_mode & (stat.S_IWGRP | stat.S_IWOTH)
        path.chmod(path.stat().st_mode | sharing)


def has_room(folder: Path) -> bool:
    """Return whether a folder can be written, and its disk is not full."""
    with contextlib.suppress(OSError):
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= _MIN_FREE_BYTES
    return False


class _Handle:
    """An open folder, which is closed with this object. `path` leads to it, but only on Linux."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.stat = os.fstat(descriptor)


class OpenFolders:
    """Keeps log folders open, to find their files after someone has renamed a folder."""

    def __init__(self) -> None:
        self._handles: dict[Path, deque[_Handle]] = {}  # the folders that were seen at each path
        # By log folder: the private folders that get its journals while it is gone.
        self.fallback_folders: dict[Path, set[Path]] = defaultdict(set)

    def keep_open(self, path: Path) -> None:
        """Open the folder that is at a path now, if there is one and it is not open yet."""
        handles = self._handles.setdefault(path, deque(maxlen=_MAX_HANDLES_PER_PATH))
        with contextlib.suppress(OSError):
            if not (handles and os.path.samestat(handles[-1].stat, path.stat())):
                handles.append(_Handle(path))

    def locations_of(self, file: Path) -> list[Path]:
        """Return a file's path in each open folder that was once at the path of its folder."""
        locations = []
        for path, handles in self._handles.copy().items():
            if file.is_relative_to(path):
                locations += [handle.path / file.relative_to(path) for handle in handles.copy()]
        for fallback in self.fallback_folders.get(file.parent, ()):
            if formats.writer_of_stream(file.stem.removeprefix("tbshim-")) in fallback.name:
                locations += fallback.glob(f"*/{file.name}")
        return locations

    def close(self) -> None:
        self._handles = {}
