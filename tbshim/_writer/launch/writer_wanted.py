"""Says so if a Python program under `tbshim run` ends, and none of its processes built a writer.

The program's first process makes an empty file, which the first writer removes.
"""

import atexit
import contextlib
import os
import tempfile

from tbshim._base.reporter import Reporter
from tbshim._settings.config import WandBConfig

_VARIABLE = "_TBSHIM_WRITER_WANTED"


def post() -> None:
    """Make the file, name it to later processes, and look for it at exit. Raises OSError."""
    prefix = f"tbshim-run-{os.getpid()}-"
    if _VARIABLE not in os.environ:
        descriptor, os.environ[_VARIABLE] = tempfile.mkstemp(prefix=prefix)
        os.close(descriptor)
    if prefix in os.environ[_VARIABLE]:  # else it is that of an outer `tbshim run`
        atexit.register(_say_if_no_writer, os.getpid(), os.environ[_VARIABLE])


def take_down(path: str | None = None) -> bool:
    """Remove that file, by default the one in the environment. Return whether it was there."""
    with contextlib.suppress(OSError):
        os.unlink(path or os.environ.get(_VARIABLE, ""))
        return True
    return False


def _say_if_no_writer(pid: int, path: str) -> None:
    """Of several ranks, none can know: Megatron builds its writer on the last alone.

    Nor can a process whose children are still running.
    """
    if pid != os.getpid() or not take_down(path):
        return
    # Not before the program has run: this imports numpy.
    import psutil

    from tbshim._writer.queue.opening import process_rank

    if process_rank(WandBConfig()).world_size == 1 and not psutil.Process().children():
        Reporter().say(
            "the program has ended, and it built no SummaryWriter of torch's or tensorboardX's,"
            " so W&B has nothing. For other writers, use tbshim sync"
        )
