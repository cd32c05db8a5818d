"""The standby process. It waits for its trainer to die, and then makes its runs whole.

Until then it imports next to nothing, unless it is asked to feed a run from the start.
"""

import contextlib
import os
import signal
import sys
import time
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from tbshim._base.orders import Order

if TYPE_CHECKING:
    from tbshim._commands.uploader import Uploader

_PARENT_POLL_SECONDS, _REPORT_SECONDS = 0.5, 0.05


def main() -> None:
    pipe, trainer = Connection(int(sys.argv[1])), int(sys.argv[2])
    os.set_inheritable(pipe.fileno(), False)
    orders: dict[str, Order] = {}
    uploader: Uploader | None = None
    # A child that C code has forked still holds the pipe, hence the second test.
    with contextlib.suppress(EOFError, OSError):
        while os.getppid() == trainer or pipe.poll():
            if pipe.poll(_REPORT_SECONDS if uploader else _PARENT_POLL_SECONDS):
                changed, wishes = pipe.recv()
                if not (orders := orders if changed is None else changed):
                    break
                if wishes:
                    uploader = uploader or _uploader(trainer)
                    uploader.take(wishes)
            for report in uploader.reports() if uploader else ():
                pipe.send(report)
    if orders := {writer: order for writer, order in orders.items() if order.cfg.standby}:
        _outlive_by(max(order.cfg.close_timeout for order in orders.values()))
        if uploader:
            uploader.end_as_failed()
        from tbshim._commands.rescue import rescue

        while os.getppid() == trainer:  # a large process takes a while to die
            time.sleep(_REPORT_SECONDS)
        rescue(orders)
    os._exit(0)  # wandb's exit handler has no time limit, and its core follows us anyway


def _uploader(trainer: int) -> "Uploader":
    from tbshim._commands.uploader import Uploader

    return Uploader(trainer)


def _outlive_by(seconds: float) -> None:
    """The kernel ends this process then, whatever it is stuck in."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, max(0.001, seconds - _PARENT_POLL_SECONDS - 0.25))
