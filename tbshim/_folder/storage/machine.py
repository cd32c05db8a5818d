"""What a process takes from the machine that it runs on: clocks, writes, and background work.

Each `LogFolder` has one. The tests pass their own, whose clocks are skewed or quick, and whose
writes crash.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

from tbshim._base.threads.worker import Flag, Worker
from tbshim._folder.storage.disk import DiskQueue
from tbshim._folder.storage.processes import this_host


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
