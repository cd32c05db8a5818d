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

from tbshim._base.threads import LINGER_SECONDS, Daemon, Flag, Task, Worker, do_nothing
from tbshim._folder import formats

# Names a process in a way that stays true when its pid is used again.

# Start times are worked out from the clock, and two readings differ by up to a second.
_START_TOLERANCE_SECONDS = 2


class ProcessId(NamedTuple):
    """A pid, and when its process started."""

    pid: int
    # In seconds since the boot, which do not move when the clock is set. None if it has ended.
    started: float | None

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            if process.status() != psutil.STATUS_ZOMBIE:
                return cls(pid, process.create_time() - psutil.boot_time())
        return cls(pid, None)

    def is_running(self) -> bool:
        """Return whether this very process still runs. It must be one of this host."""
        try:
            started = ProcessId.of(self.pid).started
        except psutil.AccessDenied:
            return True
        if started is None or self.started is None:
            return False
        return abs(started - self.started) < _START_TOLERANCE_SECONDS


@functools.cache
def this_host() -> str:
    """Return a name that two processes have in common only if they can see each other's pids."""
    names = [socket.gethostname()]
    with contextlib.suppress(OSError):  # containers may share a name and not their pids
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        names += [boot, os.readlink("/proc/self/ns/pid")]
    return " ".join(names)


# The one executor for work on a disk or an object store, where any call may hang.
#
# Each file has a `DiskQueue` that keeps its tasks in order. All queues share the executor's
# threads. There are usually two: one works, and one stands by in case that work hangs.

_IDLE_THREADS_KEPT = 2
# At exit, a thread that was interrupted may never let go of the lock.
_WAKE_SECONDS = 0.01


class _Scheduled(NamedTuple):
    """A function to run. Those due at the same time keep their order."""

    due: float
    order: int
    run: Callable[[], object]


class _Executor:
    """A pool that starts another thread only when all that it has are busy."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._scheduled: list[_Scheduled] = []  # a heap
        self._order = itertools.count()
        self._idle_threads = 0

    def submit(self, run: Callable[[], object], delay: float = 0) -> None:
        """Run a function, which must not raise, after `delay` seconds."""
        with self._changed:
            task = _Scheduled(time.monotonic() + delay, next(self._order), run)
            heapq.heappush(self._scheduled, task)
            self._keep_a_thread_idle()
            self._changed.notify_all()

    def _keep_a_thread_idle(self) -> None:
        if self._scheduled and not self._idle_threads:
            # If no thread is to be had, a busy one takes it later.
            with contextlib.suppress(RuntimeError):
                Daemon("disk", self._serve, self._wake).start()
                self._idle_threads += 1

    def _serve(self) -> None:
        while self._run_next():
            with self._changed:
                self._idle_threads += 1

    def _run_next(self) -> bool:
        """Wait for a task and run it. Return False if the thread is no longer needed."""
        leave_at = time.monotonic() + LINGER_SECONDS
        with self._changed:
            while (wait := self._seconds_to_next_task()) > 0:
                if time.monotonic() >= leave_at and self._has_a_thread_to_spare():
                    self._idle_threads -= 1
                    return False
                self._changed.wait(wait)
            task = heapq.heappop(self._scheduled)
            self._idle_threads -= 1
            self._keep_a_thread_idle()
        task.run()
        return True

    def _seconds_to_next_task(self) -> float:
        if not self._scheduled:
            return LINGER_SECONDS
        return min(LINGER_SECONDS, self._scheduled[0].due - time.monotonic())

    def _has_a_thread_to_spare(self) -> bool:
        if self._scheduled:
            return self._idle_threads > _IDLE_THREADS_KEPT
        return True

    def _wake(self) -> None:
        if self._changed.acquire(timeout=_WAKE_SECONDS):
            self._changed.notify_all()
            self._changed.release()


class DiskQueue:
    """Runs tasks one at a time, in order. A task that hangs holds up its own queue and no other.

    An exception in a task goes to `on_error`. A signal handler must not call these methods.
    `submit` runs a function after a delay; by default, on the executor.
    """

    def __init__(
        self,
        name: str,
        on_error: Callable[[str, Exception], None],
        submit: Callable[[Callable[[], object], float], None] | None = None,
    ) -> None:
        self._submit = submit or _executor.submit
        self._name = name
        self._on_error = on_error
        self._tasks: deque[Task] = deque()  # the first is the one that is running
        self._lock = threading.Lock()

    def put(self, task: Callable[[], object] = do_nothing, done: Flag | None = None) -> Flag:
        """Queue a task, without waiting. Return `done`, or a new flag, which is set after it."""
        done = done or Flag()
        with self._lock:
            self._tasks.append(Task(task, done))
            is_first = len(self._tasks) == 1
        if is_first:
            self._submit(self._run_all, 0)
        return done

    def put_later(self, seconds: float, task: Callable[[], object]) -> None:
        """Queue a task once that many seconds have passed."""
        self._submit(lambda: self.put(task), seconds)

    def _run_all(self) -> None:
        while True:
            task = self._tasks[0]
            try:
                task.run()
            except Exception as error:
                self._on_error(f"the work on {self._name} failed", error)
            task.done.set()
            with self._lock:
                self._tasks.popleft()
                if not self._tasks:
                    return


_executor = _Executor()
os.register_at_fork(after_in_child=_executor.__init__)  # type: ignore[misc]


# What a process takes from the machine that it runs on: clocks, writes, and background work.
#
# Each `LogFolder` has one. The tests pass their own, whose clocks are skewed or quick, and whose
# writes crash.


class Machine:
    """The real one. A method that writes may raise OSError."""

    def host(self) -> str:
        """Return a name that only processes with the same `uptime` have in common."""
        return this_host()

    def time(self) -> float:
        return time.time()

    def uptime(self) -> float:
        """Return seconds on a clock that is never set."""
        return time.monotonic()

    def wait(self, flag: Flag, seconds: float) -> bool:
        """Wait until a flag is set, or the time is up. Return whether it is set."""
        return flag.wait(seconds)

    def queue(self, name: str, on_error: Callable[[str, Exception], None]) -> DiskQueue:
        """Return a queue for work that may hang."""
        return DiskQueue(name, on_error)

    def worker(
        self,
        name: str,
        on_error: Callable[[str, Exception], None],
        tick: Callable[[], float | None],
    ) -> Worker:
        """Return a thread for a loop that waits between its rounds."""
        return Worker(name, on_error, tick)

    def append(self, path: Path, offset: int, content: bytes | bytearray) -> None:
        """Add to a file that had `offset` bytes. If an earlier try has left a part, go on there.

        Only the first bytes create the file.
        """
        flags = os.O_WRONLY | os.O_APPEND | (0 if offset else os.O_CREAT)
        with open(os.open(path, flags, 0o666), "ab") as file:
            file.write(content[max(0, file.tell() - offset) :])

    def write_in_place(self, path: Path, pieces: list[tuple[int, bytes]], is_durable: bool) -> None:
        """Write bytes at offsets of a file, which must exist.

        If `is_durable`, wait for the disk.
        """
        with path.open("r+b") as file:
            for offset, content in pieces:
                file.seek(offset)
                file.write(content)
            file.flush()
            if is_durable:
                os.fsync(file.fileno())


THIS_MACHINE = Machine()


# Creates the files that several processes write to, and replaces a file atomically.

# More than is left in a block that a file has already.
_MIN_FREE_BYTES = 64 * 1024


@contextlib.contextmanager
def atomic_write(path: Path, is_durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` when the block ends without an error.

    A reader on any node sees the old content or the new one whole; if it `is_durable`, also after
    a crash of the machine.
    """
    temporary_file = path.with_name(f".tbshim-draft-{secrets.token_hex(4)}")
    try:
        with temporary_file.open("wb") as file:
            yield file
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        temporary_file.replace(path)
    finally:
        temporary_file.unlink(missing_ok=True)


def create_shared(path: Path, content: bytes = b"") -> None:
    """Create a file if it is missing, so that whoever may write in its folder may write to it.

    A teammate's file that may be replaced, but not written, is replaced by a copy of our own.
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
    try:
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= _MIN_FREE_BYTES
    except OSError:
        return False


# Finds a folder's files after someone has renamed or deleted it.

# Some file systems give a folder another inode number at each look, so each seems a new one.
_MAX_HANDLES_FOR_A_PATH = 8


class _Handle:
    """An open folder, which is closed with this object. Only on Linux does `path` lead to it."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.stat = os.fstat(descriptor)


class OpenFolders:
    """For each of some paths, the folders that have been seen there."""

    def __init__(self) -> None:
        self._handles: dict[Path, deque[_Handle]] = {}
        # By folder: those whose sub-folders have what a writer could not put in it any more.
        self.fallback_folders: dict[Path, set[Path]] = defaultdict(set)

    def keep_open(self, path: Path) -> None:
        """Open the folder that is at a path now, if there is one, and it is not open yet."""
        handles = self._handles.setdefault(path, deque(maxlen=_MAX_HANDLES_FOR_A_PATH))
        with contextlib.suppress(OSError):
            if not (handles and os.path.samestat(handles[-1].stat, path.stat())):
                handles.append(_Handle(path))

    def locations_of(self, file: Path) -> list[Path]:
        """Return a file's path in each folder that has been in its folder's place."""
        places = []
        for path, handles in self._handles.copy().items():
            if file.is_relative_to(path):
                places += [handle.path / file.relative_to(path) for handle in handles.copy()]
        for stand_in in self.fallback_folders.get(file.parent, ()):
            if formats.writer_of_stream(file.stem.removeprefix("tbshim-")) in stand_in.name:
                places += stand_in.glob(f"*/{file.name}")
        return places

    def close(self) -> None:
        self._handles = {}
