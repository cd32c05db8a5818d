"""The standby process. It waits for its trainer to die, and then makes its runs whole.

Until then it imports next to nothing, unless it is asked to upload a run from the start.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from tbshim._base.settings import server_lag
from tbshim._upload.standby_messages import TrainerMessage, WriterInfo

if TYPE_CHECKING:
    from tbshim._commands.standby_uploads import StandbyUploads

# How late the trainer's death is noticed, if a child of it keeps the socket open.
_IDLE_POLL_SECONDS = 0.5
# While there are uploads, the trainer may be waiting for their status.
_STATUS_SECONDS = 0.05
# For the kernel to end this process and its core, so that all of it fits in `close_timeout`.
_EXIT_SECONDS = 0.25


class _Standby:
    """The state of the process: which writers are open, and any uploads that it runs."""

    def __init__(self, pipe: Connection, trainer_pid: int) -> None:
        self.writers: dict[str, WriterInfo] = {}
        self._pipe = pipe
        self._trainer_pid = trainer_pid
        self._uploads: StandbyUploads | None = None
        self._temporary_folder: str | None = None

    def serve(self) -> None:
        """Return once the trainer has died, or has closed its last writer."""
        with contextlib.suppress(EOFError, OSError):
            # A child that C code has forked still holds the pipe, so its end may never come.
            while self._is_trainer_alive() or self._pipe.poll():
                if self._pipe.poll(self._poll_seconds()):
                    self._take(self._pipe.recv())
                    if not self.writers:
                        return
                if self._uploads:
                    for message in self._uploads.changed_statuses():
                        self._pipe.send(message)

    def finish_runs(self) -> None:
        """Finish the runs of the writers that are still open, within their `close_timeout`.

        The wait for the server's count comes on top.
        """
        writers = {key: info for key, info in self.writers.items() if info.config.standby}
        if not writers:
            return
        _exit_after(max(info.config.close_timeout for info in writers.values()) + server_lag())
        if self._uploads:
            self._uploads.end_as_failed()
        self._use_own_temporary_folder()
        from tbshim._commands.rescue import rescue

        while self._is_trainer_alive():  # a large process takes a while to die
            time.sleep(_STATUS_SECONDS)
        rescue(writers)

    def remove_temporary_folder(self) -> None:
        if self._temporary_folder:
            shutil.rmtree(self._temporary_folder, ignore_errors=True)

    def _use_own_temporary_folder(self) -> None:
        """Importing wandb makes folders that only an exit handler removes, and we run none."""
        if self._temporary_folder is None:
            self._temporary_folder = tempfile.mkdtemp(prefix="tbshim-")
            tempfile.tempdir = self._temporary_folder

    def _take(self, message: TrainerMessage) -> None:
        if message.writers is not None:
            self.writers = message.writers
        if message.commands and self.writers:
            self._use_own_temporary_folder()
            from tbshim._commands.standby_uploads import StandbyUploads

            self._uploads = self._uploads or StandbyUploads(self._trainer_pid)
            self._uploads.take(message.commands)

    def _poll_seconds(self) -> float:
        if self._uploads:
            return _STATUS_SECONDS
        return _IDLE_POLL_SECONDS

    def _is_trainer_alive(self) -> bool:
        return os.getppid() == self._trainer_pid


def main() -> None:
    """The arguments are the socket's descriptor and the trainer's pid. This never returns."""
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    standby = _Standby(pipe, trainer_pid=int(sys.argv[2]))
    last_line = "the standby has finished"
    try:
        standby.serve()
        standby.finish_runs()
    except Exception:
        last_line = f"the standby has failed:\n{traceback.format_exc()}"
    finally:
        _log_last_line(standby.writers, last_line)
        standby.remove_temporary_folder()
        os._exit(0)  # wandb's exit handler has no time limit, and its core follows us anyway


def _log_last_line(writers: dict[str, WriterInfo], line: str) -> None:
    """After a clean end there are no writers, and so there is no file."""
    with contextlib.suppress(Exception):
        for info in {info.folder: info for info in writers.values()}.values():
            from tbshim._commands.standby_log import StandbyReporter

            StandbyReporter(info).debug(line)


def _exit_after(seconds: float) -> None:
    """Have the kernel end this process by then, whatever it is stuck in."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    seconds_left = seconds - _IDLE_POLL_SECONDS - _EXIT_SECONDS
    signal.setitimer(signal.ITIMER_REAL, max(0.001, seconds_left))  # 0 would turn the timer off
