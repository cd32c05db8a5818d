"""Captures the script's output for the Logs tab, if wandb's setting `console` asks for that."""

import codecs
import contextlib
import fcntl
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

# A longer line is not meant for people, and is cut.
_MAX_LINE_CHARACTERS = 10_000
# The most that Linux allows. C code that holds the GIL can write this much without waiting.
_PIPE_BYTES = 2**20
# The time to forward what is left in a pipe. A child process may keep the pipe open for longer.
_DRAIN_SECONDS = 0.25


class _Lines:
    """Collects one stream's text into lines."""

    def __init__(self, on_lines: Callable[[str], None]) -> None:
        self._on_lines = on_lines
        self._rest = ""

    def add(self, text: str) -> None:
        *lines, rest = (self._rest + text).split("\n")
        self._rest = rest[rest.rfind("\r", 0, -1) + 1 :][:_MAX_LINE_CHARACTERS]
        if lines:  # of a progress bar, only the last state is kept
            shown = (line.rstrip("\r").rpartition("\r")[2] for line in lines)
            self._on_lines("".join(f"{line[:_MAX_LINE_CHARACTERS]}\n" for line in shown))

    def flush(self) -> None:
        if self._rest:
            self.add("\n")


class Console:
    """Passes whole lines of standard output and standard error to `on_lines`, until `stop`.

    `redirect` takes all that the two descriptors get, also from C code and from child processes.
    Any other mode takes what Python writes. `on_lines` must not wait.
    """

    def __init__(self, mode: str, on_lines: Callable[[str], None]) -> None:
        self._on_lines = on_lines
        self._pid = os.getpid()
        self._is_running = True
        self._undo = contextlib.ExitStack()
        for stream, descriptor in ((sys.stdout, 1), (sys.stderr, 2)):
            lines = _Lines(self._emit)
            self._undo.callback(lines.flush)
            with contextlib.suppress(OSError, AttributeError):  # it is closed, or None
                if mode == "redirect":
                    self._redirect(stream, descriptor, lines)
                else:
                    self._wrap(stream, lines)

    def stop(self) -> None:
        """Put the streams back as they were."""
        self._undo.close()
        self._is_running = False

    def _emit(self, text: str) -> None:
        if self._is_running and os.getpid() == self._pid:
            self._on_lines(text)

    def _wrap(self, stream: Any, lines: _Lines) -> None:
        """Replace the stream's `write`, and not the stream, which a logging handler may hold."""
        original = stream.write

        def write(text: Any) -> Any:
            written = original(text)
            if isinstance(text, str):
                lines.add(text)
            return written

        def restore() -> None:
            if stream.write is write:  # else someone has wrapped it since, and calls ours
                stream.write = original

        stream.write = write
        self._undo.callback(restore)

    def _redirect(self, stream: Any, descriptor: int, lines: _Lines) -> None:
        """Point a file descriptor at a pipe, which a thread reads."""
        stream.flush()
        original = os.dup(descriptor)
        read_end, write_end = os.pipe()
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        arguments = read_end, os.dup(original), lines
        reader = threading.Thread(target=_copy, args=arguments, name="tbshim console", daemon=True)
        reader.start()
        os.dup2(write_end, descriptor)
        pipe = os.fstat(write_end)
        os.close(write_end)

        def restore() -> None:
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
            if os.path.samestat(os.fstat(descriptor), pipe):  # else it has been redirected since
                os.dup2(original, descriptor)
            os.close(original)
            reader.join(_DRAIN_SECONDS)

        self._undo.callback(restore)


def _copy(pipe: int, output: int, lines: _Lines) -> None:
    """Copy all that comes through a pipe to the original output, and to `lines`."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    with open(pipe, "rb", buffering=0) as source, open(output, "wb") as target:
        while chunk := source.read(_PIPE_BYTES):
            with contextlib.suppress(OSError):
                target.write(chunk)
                target.flush()
            lines.add(decode(chunk))
