"""The lines of the side process. They go to its trainer, and after that one's end to a file."""

import contextlib
import logging
import logging.handlers
import os
from collections.abc import Callable
from pathlib import Path

import psutil

from tbshim._base import redact
from tbshim._base.reporter import Reporter
from tbshim._folder.storage.formats import STANDBY_LOG
from tbshim._hosting.messages import Line, Request

# Some thousand lines, which is many restarts. One older file is kept besides.
_MAX_BYTES = 256 * 1024


class SideReporter(Reporter):
    """The reporter of one upload."""

    def __init__(self, request: Request, send: Callable[[Line | Exception], None]) -> None:
        super().__init__(names_flags=request.setup.config._from_command_line)
        self._send = send
        self._sends_debug = request.wants_debug
        self._file: logging.Handler | None = None

    def write_to_file_in(self, folder: Path) -> None:
        """The file is opened at its first line."""
        self._file = logging.handlers.RotatingFileHandler(
            folder / STANDBY_LOG, maxBytes=_MAX_BYTES, backupCount=1, delay=True, errors="replace"
        )
        self._file.setFormatter(logging.Formatter("%(asctime)s pid %(process)d %(message)s"))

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
                self._file.handle(logging.makeLogRecord({"msg": redact.scrub(message)}))
        elif self._sends_debug:
            self._send(Line(message, is_debug=True))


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
