"""The two ways in which a command takes Ctrl-C and SIGTERM."""

import atexit
import os
import signal
import sys
from collections.abc import Callable

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# wandb's exit handler takes under a second. If a signal cut a call to wandb short, it may hang.
_EXIT_SECONDS = 3


def stop_on_signals(stop: Callable[[], None], clear_up: Callable[[], None] = lambda: None) -> None:
    """The first signal calls `stop`. A second ends the process after `clear_up`, which is safe."""
    received = []

    def on_signal(number: int, frame: object) -> None:
        received.append(number)
        if len(received) > 1:
            signal.signal(number, signal.SIG_DFL)
            clear_up()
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
