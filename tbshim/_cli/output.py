"""Handles the commands' terminal: errors, tables, progress bars, Ctrl-C and SIGTERM."""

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

from tbshim._base.threads import Flag

INTERRUPTED = 130  # the shell's exit code for Ctrl-C
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# wandb's exit handler takes under a second, but may hang if a signal interrupted a call to wandb.
_EXIT_SECONDS = 3
_BAR_SECONDS = 0.1
# Often enough to see that a sync is alive, and few lines for the log of one that takes hours.
_LINE_SECONDS = 10


class CommandFailed(Exception):
    """A command cannot continue. The message is for its user."""


def print_error(problem: str) -> None:
    print(f"tbshim: {problem}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print rows in aligned columns. A column with a number is aligned to the right."""
    columns = []
    for values in zip(*rows, strict=True):
        texts = [printable(value) for value in values]
        width = max(map(len, texts))
        align = str.rjust if int in map(type, values) else str.ljust
        columns.append([align(text, width) for text in texts])
    for cells in zip(*columns, strict=True):
        print("  ".join(cells).rstrip())


def printable(value: object) -> str:
    """Return a value as text, without control characters that a terminal would act on."""
    text = f"{value:,}" if type(value) is int else str(value)
    return text if text.isprintable() else ascii(text)


class Progress:
    """Shows progress on standard error: a bar on a terminal, and plain lines anywhere else.

    The work consists of tasks, each with a size, which give the percentage and the time left.
    Nothing is shown until some `unit` has been counted. Any thread may call the methods.
    """

    def __init__(self, label: str, unit: str) -> None:
        self._label = label
        self._unit = unit
        self._is_terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._size_left: Counter[object] = Counter()  # by task
        self._size_done = 0
        self._units: Counter[object] = Counter()  # by counter
        self._total_units = 0
        self._started_at: float | None = None
        self._shown_at = time.monotonic()

    def expect(self, task: object, size: int) -> None:
        """Set how much of a task is left: 0 if it is done, or turns out to need no work."""
        with self._lock:
            self._size_left[task] = size

    def advance(self, task: object, size: int, is_work: bool = True) -> None:
        """Mark some of a task as done. What was only skipped does not count for the speed."""
        with self._lock:
            self._size_left[task] = max(0, self._size_left[task] - size)
            if is_work:
                self._started_at = self._started_at or time.monotonic()
                self._size_done += size

    def count(self, counter: object, units: int) -> None:
        """Set how many units one counter has reached, and show the progress if that is due."""
        with self._lock:
            self._total_units += units - self._units[counter]
            self._units[counter] = units
            interval = _BAR_SECONDS if self._is_terminal else _LINE_SECONDS
            if self._total_units and time.monotonic() >= self._shown_at + interval:
                self._show(end="" if self._is_terminal else "\n")

    def close(self) -> None:
        """Show the final state, and nothing after it."""
        with self._lock:
            if self._total_units:
                self._show(end="\n")
            self._shown_at = math.inf

    def _show(self, end: str) -> None:
        from tqdm import tqdm

        self._shown_at = now = time.monotonic()
        seconds = max(now - (self._started_at or now), _BAR_SECONDS)
        done, left = self._size_done, self._size_left.total()
        details = f"{self._total_units:,} {self._unit}, {self._total_units / seconds:,.0f} a second"
        if left and done:
            details += ", {remaining} left"
        bar = "|{bar}|" if self._is_terminal else ","
        text = tqdm.format_meter(
            n=done if left else 1,
            total=done + left if left else 1,
            elapsed=seconds,
            ncols=shutil.get_terminal_size().columns - 1 if self._is_terminal else None,
            ascii=True,
            bar_format=f"{self._label}: {{percentage:.0f}}%{bar} {details}",
        )
        print("\r" + text if self._is_terminal else text, end=end, file=sys.stderr, flush=True)


class RateLimitNotice:
    """Waits for W&B's rate limit to end, and prints one notice for all threads that wait."""

    def __init__(self, stop: Flag) -> None:
        self._stop = stop
        self._lock = threading.Lock()
        self._shown_until = 0.0

    def wait(self, seconds: float) -> bool:
        """Sleep, and return True. Return False if the command is stopped first."""
        with self._lock:
            if (now := time.monotonic()) >= self._shown_until:
                self._shown_until = now + seconds
                text = f"waiting {math.ceil(seconds)} s for W&B's rate limit"
                print(f"\n{text}" if sys.stderr.isatty() else text, file=sys.stderr, flush=True)
        return not self._stop.wait(seconds)


def stop_on_signals(stop: Callable[[], None], clean_up: Callable[[], None] = lambda: None) -> None:
    """Make Ctrl-C or SIGTERM call `stop`. A second signal calls `clean_up` and ends the process."""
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
    """Make Ctrl-C and SIGTERM raise SystemExit, and give the exit handlers a few seconds."""

    def on_signal(number: int, frame: object) -> None:
        exit_code = 128 + number  # as in a shell
        signal.signal(signal.SIGALRM, lambda number, frame: os._exit(exit_code))
        atexit.register(signal.alarm, _EXIT_SECONDS)  # the last exit handler runs first
        sys.exit(exit_code)

    for number in _SIGNALS:
        signal.signal(number, on_signal)
