"""The lines of the side process. They go to its trainer, and after that one's end to a file."""

import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from tbshim._base import redact
from tbshim._base.reporter import Reporter
from tbshim._folder.storage.formats import STANDBY_LOG
from tbshim._hosting.messages import Line, Request

# Some thousand lines, which is many restarts. Then the older half goes.
_MAX_BYTES = 256 * 1024


class SideReporter(Reporter):
    """The reporter of one upload."""

    def __init__(self, request: Request, send: Callable[[Line | Exception], None]) -> None:
        super().__init__(names_flags=request.setup.config._from_command_line)
        self._send = send
        self._sends_debug = request.wants_debug
        self._file: Path | None = None

    def write_to_file_in(self, folder: Path) -> None:
        """The writer has made the file. If it is gone, so is the folder."""
        self._file = folder / STANDBY_LOG

    def keep_for_caller(self, error: Exception) -> None:
        """Only plain types are sent, since another could make the trainer import wandb."""
        if not self._file:
            kind = next((k for k in (ValueError, OSError) if isinstance(error, k)), RuntimeError)
            self._send(kind(redact.scrub(str(error))))

    def say(self, message: str) -> None:
        if self._file:
            self.debug(f"warning: {message}")
        else:
            self._send(Line(message, is_debug=False))

    def debug(self, message: str) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                _append(
                    self._file,
                    f"{time.strftime('%F %T')} pid {os.getpid()} {redact.scrub(message)}\n",
                )
        elif self._sends_debug:
            self._send(Line(message, is_debug=True))


def _append(path: Path, line: str) -> None:
    with open(os.open(path, os.O_RDWR | os.O_APPEND), "a+b") as file:
        if file.tell() > _MAX_BYTES:
            file.seek(-_MAX_BYTES // 2, os.SEEK_END)
            newer_half = file.read().partition(b"\n")[2]
            file.truncate(0)
            file.write(newer_half)
        file.write(line.encode(errors="replace"))


def write_to_output_of(pid: int, line: str) -> bool:
    """Write to another process's standard error, on Linux. Return whether the line will stay.

    It is opened only now: a copy that we kept would keep a pipe from ever ending.
    """
    flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    try:
        with open(os.open(f"/proc/{pid}/fd/2", flags), "wb", buffering=0) as output:
            is_written = bool(output.write(line.encode()))
            if not output.seekable():
                return is_written
        # After `> log`, the process goes on writing where it was, over this line.
        (descriptor,) = (file for file in psutil.Process(pid).open_files() if file.fd == 2)
        return bool(descriptor.flags & os.O_APPEND)
    except (OSError, ValueError, psutil.Error):
        return False
