"""Keeps one standby process while any writer logs to W&B, and tells it what to watch."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from typing import Protocol

from tbshim._base.guard import Reporter
from tbshim._base.orders import Order, Report, Wish
from tbshim._base.worker import Flag, Worker

# The trainer's own search path, and not the working folder that `-m` would put first.
_MAIN = "import sys; sys.path = sys.argv[3:]; import tbshim._commands.standby as s; s.main()"
_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_RELAY_SECONDS = 0.25
_RESTART_SECONDS = 1
_EXIT_SECONDS = 0.5
_STEADY_SECONDS, _MAX_EARLY_DEATHS = 10, 5


class Upload(Protocol):
    """A run that the standby feeds from the start."""

    def wish(self, from_the_start: bool) -> Wish | None: ...
    def hear(self, report: Report) -> None: ...
    def fail(self) -> None: ...


def own_environment() -> dict[str, str]:
    """The trainer's, less the address of a core process that dies with it."""
    return {name: value for name, value in os.environ.copy().items() if name != "WANDB_SERVICE"}


class Standby:
    """Any thread may call it, and only `forget` waits, briefly. Its own worker does the rest."""

    def __init__(self) -> None:
        self.uploads: dict[int, Upload] = {}
        self._orders: dict[str, Order] = {}  # by writer
        self._told: dict[str, Order] = {}
        self._served: set[int] = set()
        self._reporter = Reporter()
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection | None = None
        self._started_at, self._next_start, self._early_deaths = 0.0, 0.0, 0
        self._worker = Worker("the standby", Reporter().failure, self._tell)

    def watch(self, writer_id: str, order: Order, reporter: Reporter) -> Flag:
        self._orders[writer_id], self._reporter = order, reporter
        return self.tell()

    def forget(self, writer_id: str) -> None:
        """If that was the last writer, the process is gone on return."""
        is_stuck = self._orders.pop(writer_id, None) and not self.tell().wait(2 * _EXIT_SECONDS)
        if is_stuck and (process := self._process) and not self._orders:
            process.kill()

    def tell(self, done: Flag | None = None) -> Flag:
        return self._worker.put(self._tell, done)

    def _tell(self) -> float | None:
        # The standby is born with this thread's mask. And its death must not be the trainer's.
        signal.pthread_sigmask(signal.SIG_BLOCK, (*_ENDINGS, signal.SIGPIPE))
        if self._process is None and self._orders:
            if time.monotonic() < self._next_start:
                return _RELAY_SECONDS
            try:
                self._start()
            except (OSError, RuntimeError, TypeError) as error:  # the last: no `sys.executable`
                self._give_up(str(error))
        if self._pipe:
            orders, uploads = self._orders.copy(), self.uploads.copy()
            wishes = {key: u.wish(key not in self._served) for key, u in uploads.items()}
            wishes, self._served = {k: wish for k, wish in wishes.items() if wish}, set(uploads)
            is_changed, self._told = orders != self._told, orders
            with contextlib.suppress(OSError):  # `_listen` is about to see to it
                if wishes or is_changed:
                    self._pipe.send((orders if is_changed else None, wishes))
            if not orders:
                self._stop()
        return _RELAY_SECONDS if self._pipe and self.uploads else None

    def _start(self) -> None:
        if self._early_deaths >= _MAX_EARLY_DEATHS:
            raise RuntimeError("it keeps dying")
        ours, theirs = Pipe()
        self._pipe, self._told, self._served = ours, {}, set()
        command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = process = subprocess.Popen(
                [*command, *(os.path.abspath(entry) for entry in sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=own_environment(),
            )
        self._started_at, name = time.monotonic(), "tbshim the standby's reports"
        threading.Thread(target=self._listen, args=(ours, process), name=name, daemon=True).start()

    def _listen(self, pipe: Connection, process: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                key, report = pipe.recv()
                if upload := self.uploads.get(key):
                    upload.hear(report)
        process.wait()
        self._worker.put(lambda: self._bury(pipe))

    def _bury(self, pipe: Connection) -> None:
        pipe.close()
        if pipe is self._pipe:  # we did not end it
            is_early = time.monotonic() - self._started_at < _STEADY_SECONDS
            self._early_deaths = (self._early_deaths + 1) * is_early
            self._process, self._pipe = None, None
            self._next_start = time.monotonic() + _RESTART_SECONDS

    def _stop(self) -> None:
        """With nothing left to watch, it ends by itself."""
        process, self._process, self._pipe, self._early_deaths = self._process, None, None, 0
        if process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
            process.kill()

    def _give_up(self, reason: str) -> None:
        self._pipe = None
        self._reporter.once("standby", f"there is no standby process ({reason}); training goes on")
        for upload in self.uploads.copy().values():
            upload.fail()

    def _forget_parent(self) -> None:
        """A forked child that kept the pipe open would hide the trainer's death."""
        if self._pipe:
            self._pipe.close()
        Standby.__init__(self)


standby = Standby()
os.register_at_fork(after_in_child=standby._forget_parent)
