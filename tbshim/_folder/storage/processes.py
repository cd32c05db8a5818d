"""Names a process in a way that stays true when its pid is used again."""

import contextlib
import functools
import os
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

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
