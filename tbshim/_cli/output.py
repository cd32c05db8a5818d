"""The commands' terminal: tables, progress bars, Ctrl-C and SIGTERM."""

from __future__ import annotations

import atexit
import math
import os
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tbshim._base.threads import Flag

if TYPE_CHECKING:
    pass

# How the commands print.

INTERRUPTED = 130  # the shell's exit code for Ctrl-C


class CommandFailed(Exception):
    """A command cannot go on. The message is for its user."""


def print_error(problem: str) -> None:
    print(f"tbshim: {problem}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print columns. One that holds a number is aligned right."""
    columns = []
    for values in zip(*rows, strict=True):
        texts = [printable(value) for value in values]
        width = max(map(len, texts))
        if any(type(value) is int for value in values):
            columns.append([text.rjust(width) for text in texts])
        else:
            columns.append([text.ljust(width) for text in texts])
    for cells in zip(*columns, strict=True):
        print("  ".join(cells).rstrip())


def printable(value: object) -> str:
    """Return a value as text, without control characters that a terminal would act on."""
    if type(value) is int:
        return f"{value:,}"
    text = str(value)
    if text.isprintable():
        return text
    return ascii(text)


# Shows how far a command has got: a bar on a terminal, and plain lines anywhere else.

_BAR_SECONDS = 0.1
# Often enough to see that a sync lives, and few lines for the log of one that takes hours.
_LINE_SECONDS = 10


class Progress:
    """One kind of work, in parts that each have a size. Any thread may call it.

    It prints to standard error, without escape codes, and only once some `unit` has been counted.
    """

    def __init__(self, label: str, unit: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._label = label
        self._unit = unit
        self._is_terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._left: Counter[object] = Counter()  # by part
        self._done = 0
        self._counts: Counter[object] = Counter()
        self._count = 0  # their sum
        self._started_at: float | None = None
        self._shown_at = self._clock()

    def expect(self, part: object, size: int) -> None:
        """Say how much of a part is left: 0 if it is done, or turns out to need no work."""
        with self._lock:
            self._left[part] = size

    def advance(self, part: object, size: int, is_work: bool = True) -> None:
        """Some of a part is done. What was only passed over does not count for the time left."""
        with self._lock:
            self._left[part] = max(0, self._left[part] - size)
            if is_work:
                self._started_at = self._started_at or self._clock()
                self._done += size

    def count(self, counter: object, units: int) -> None:
        """Say how many units one counter has come to, in all."""
        with self._lock:
            self._count += units - self._counts[counter]
            self._counts[counter] = units
            now = self._clock()
            if not self._count:
                return
            if self._is_terminal and now >= self._shown_at + _BAR_SECONDS:
                self._show(now, end="")
            elif now >= self._shown_at + _LINE_SECONDS:
                self._show(now, end="\n")

    def close(self) -> None:
        """Print the last state."""
        with self._lock:
            if self._count:
                self._show(self._clock(), end="\n")
            self._count = 0

    def _show(self, now: float, end: str) -> None:
        from tqdm import tqdm

        self._shown_at = now
        seconds = max(now - (self._started_at or now), _BAR_SECONDS)
        left = self._left.total()
        details = f"{self._count:,} {self._unit}, {self._count / seconds:,.0f} a second"
        if left and self._done:
            details += ", {remaining} left"
        bar = "|{bar}|" if self._is_terminal else ","
        text = tqdm.format_meter(
            n=self._done if left else 1,
            total=self._done + left if left else 1,
            elapsed=seconds,
            ncols=shutil.get_terminal_size().columns - 1 if self._is_terminal else None,
            ascii=True,
            bar_format=f"{self._label}: {{percentage:.0f}}%{bar} {details}",
        )
        print("\r" + text if self._is_terminal else text, end=end, file=sys.stderr, flush=True)


class RateLimitNotice:
    """Waits out W&B's rate limit for all of a command's threads, and shows each wait once."""

    def __init__(self, stop: Flag) -> None:
        self._stop = stop
        self._lock = threading.Lock()
        self._shown_until = 0.0

    def wait(self, seconds: float) -> bool:
        """Return False if the command is stopped first."""
        with self._lock:
            if (now := time.monotonic()) >= self._shown_until:
                self._shown_until = now + seconds
                line = f"waiting {math.ceil(seconds)} s for W&B's rate limit"
                print(f"\n{line}" if sys.stderr.isatty() else line, file=sys.stderr, flush=True)
        return not self._stop.wait(seconds)


# The two ways in which a command takes Ctrl-C and SIGTERM.

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# wandb's exit handler takes under a second. If a signal cut a call to wandb short, it may hang.
_EXIT_SECONDS = 3


def stop_on_signals(stop: Callable[[], None], clean_up: Callable[[], None] = lambda: None) -> None:
    """The first signal calls `stop`. A second ends the process after `clean_up`, which is safe."""
    received = []

    def on_signal(number: int, frame: object) -> None:
        received.append(number)
        if len(received) > 1:
            signal.signal(number, signal.SIG_DFL)
            clean_up()
            signal.raise_signal(number)
        stop()

    for number in _SIGNALS:
        signal.signal(number, on_signal)


def exit_on_signals() -> None:
    """A signal raises SystemExit with the shell's code for it. Exit handlers get a few seconds."""

    def on_signal(number: int, frame: object) -> None:
        exit_code = 128 + number
        atexit.register(_limit_exit_handlers, exit_code)  # the last one runs first
        sys.exit(exit_code)

    for number in _SIGNALS:
        signal.signal(number, on_signal)


def _limit_exit_handlers(exit_code: int) -> None:
    signal.signal(signal.SIGALRM, lambda number, frame: os._exit(exit_code))
    signal.alarm(_EXIT_SECONDS)
