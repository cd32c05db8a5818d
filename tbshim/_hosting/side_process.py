"""The trainer's end of its side process: starts it, replaces it, and keeps it up to date."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe
from typing import Protocol

from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag, Worker
from tbshim._hosting.messages import Line, Report, Request, Setup, environment_for_side_process
from tbshim._upload.orders import Status

# It gets the trainer's own search path, and not the working folder that `-m` would put first.
_MAIN = "import sys; sys.path = sys.argv[3:]; import tbshim._hosting.side_main as side; side.main()"
_DETACH = "import os; os.fork() and os._exit(0); "  # makes it no child of the trainer's
# Schedulers send these to every process of a job, and the side process is to outlive them.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# If the whole job is being killed, the trainer is gone before a new side process would start.
_RESTART_SECONDS = 1
# One that dies this many times in a row, each time before it has run this long, will not work.
_MAX_EARLY_DEATHS = 5
_EARLY_SECONDS = 10
# An idle one is kept for this long, so that a series of short runs imports wandb only once.
_IDLE_SECONDS = 60
# It sends a sign of life each second. One that misses so many hangs, and is replaced.
_MAX_SILENT_SECONDS = 10

new_key = itertools.count().__next__


class Upload(Protocol):
    """What the side process works on."""

    setup: Setup

    @property
    def is_at_work(self) -> bool: ...

    def request(self) -> Request: ...

    def note_death_of_side_process(self) -> None: ...
    def take_report(self, key: int, content: Status | Line | Exception) -> None: ...
    def do_without_side_process(self, reason: str) -> None: ...


class SideProcess:
    """Any thread may call it, and none waits. Its own worker does the rest.

    Unless it `is_detached`, it is an ordinary child, which ends with the trainer.
    """

    def __init__(self, is_detached: bool) -> None:
        self.is_detached = is_detached
        self._uploads: dict[int, Upload] = {}
        self._sent: dict[int, Request] = {}
        self._child: subprocess.Popen[bytes] | None = None  # it, or what has forked it
        self._pipe: Connection | None = None
        self._started_at = 0.0
        self._next_start_at = 0.0
        self._busy_at = 0.0
        self._early_deaths = 0
        self._worker = Worker("side process", Reporter().failure, self._update)

    @property
    def is_running(self) -> bool:
        return self._pipe is not None

    def can_use(self, core: str | None) -> bool:
        """Return whether it is free to use a wandb-core. wandb has one to a process."""
        uploads = self._uploads.copy().values()
        return all(upload.setup.core == core for upload in uploads if upload.is_at_work)

    def add(self, key: int, upload: Upload) -> None:
        self._uploads[key] = upload

    def remove(self, key: int) -> None:
        if self._uploads.pop(key, None):
            self.update_soon()

    def update_soon(self, done: Flag | None = None) -> Flag:
        """Start the process if need be, and send it whatever is new. The flag is set afterwards."""
        return self._worker.put(self._update, done)

    def kill_upload(self, key: int) -> None:
        """End an upload that is stuck, with its process. Another goes on with any other uploads."""
        self.remove(key)
        self._kill()

    def _kill(self, child: "subprocess.Popen[bytes] | None" = None) -> None:
        if child := child or self._child:
            with contextlib.suppress(OSError):
                if self.is_detached:
                    os.killpg(child.pid, signal.SIGKILL)
                else:
                    child.kill()

    def _update(self) -> float | None:
        # The process is born with this thread's mask. And its death must not be the trainer's.
        signal.pthread_sigmask(signal.SIG_BLOCK, (*_ENDING_SIGNALS, signal.SIGPIPE))
        if self._pipe is None and self._uploads:
            if (pause := self._next_start_at - time.monotonic()) > 0:
                return pause
            try:
                self._start()
            except (OSError, RuntimeError, TypeError) as error:  # the last: no `sys.executable`
                self._give_up(str(error))
        if self._pipe is None:
            return None
        if self._uploads or self._sent:
            self._busy_at = time.monotonic()
            self._send_changes(self._pipe)
        if self._uploads:
            return None
        if (pause := self._busy_at + _IDLE_SECONDS - time.monotonic()) > 0:
            return pause
        with contextlib.suppress(OSError):
            self._pipe.send(None)  # it clears up, and ends
        self._pipe = self._child = None
        return None

    def _send_changes(self, pipe: Connection) -> None:
        requests = {key: upload.request() for key, upload in self._uploads.copy().items()}
        changes: dict[int, Request | None] = dict.fromkeys(self._sent.keys() - requests.keys())
        changes |= {key: new for key, new in requests.items() if new != self._sent.get(key)}
        self._sent = requests
        if changes:
            with contextlib.suppress(OSError):  # it has died, and `_listen` is about to notice
                pipe.send(changes)

    def _start(self) -> None:
        if getattr(sys, "frozen", False):  # `sys.executable` is then the program itself
            raise RuntimeError("this program is frozen")
        if self._early_deaths >= _MAX_EARLY_DEATHS:
            raise RuntimeError("it keeps dying")
        ours, theirs = Pipe()
        source = _DETACH + _MAIN if self.is_detached else _MAIN
        command = [sys.executable, "-c", source, str(theirs.fileno()), str(os.getpid())]
        with theirs:
            child = subprocess.Popen(
                [*command, *(os.path.abspath(entry) for entry in sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=self.is_detached,
                env=environment_for_side_process(),
            )
        self._pipe = ours
        self._child = child
        self._sent = {}
        self._started_at = time.monotonic()
        if self.is_detached:
            child.wait()
        name = "tbshim side process listener"
        threading.Thread(target=self._listen, args=[ours, child], name=name, daemon=True).start()

    def _listen(self, pipe: Connection, child: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:  # its imports may take any time, so the first report has no limit
                self._take(pipe.recv())
                # Second by second, or a job that has been suspended as a whole would look silent.
                if not any(pipe.poll(1) for _ in range(_MAX_SILENT_SECONDS)):
                    self._kill(child)
        child.wait()
        self._worker.put(lambda: self._on_exit(pipe))

    def _take(self, report: Report | None) -> None:
        if report and (upload := self._uploads.get(report.key)):
            upload.take_report(*report)

    def _on_exit(self, pipe: Connection) -> None:
        pipe.close()
        if pipe is not self._pipe:  # we have ended it
            return
        for upload in self._uploads.copy().values():
            upload.note_death_of_side_process()
        is_early = time.monotonic() - self._started_at < _EARLY_SECONDS
        self._early_deaths = self._early_deaths + 1 if is_early and self._uploads else 0
        self._pipe = self._child = None
        self._next_start_at = time.monotonic() + _RESTART_SECONDS if self._uploads else 0

    def _give_up(self, reason: str) -> None:
        self._early_deaths = 0
        while self._uploads:
            _, upload = self._uploads.popitem()
            upload.do_without_side_process(reason)

    def close_pipe_after_fork(self) -> None:
        """A forked child that kept the pipe open would hide the trainer's death."""
        if self._pipe:
            self._pipe.close()
        SideProcess.__init__(self, self.is_detached)


_processes: list[SideProcess] = []


def side_process_for(setup: Setup) -> SideProcess:
    """Return the side process for an upload. It starts with its first request.

    There is a second only while uploads need different wandb-cores, or differ in `standby`.
    """
    is_detached = setup.outlives_trainer
    for process in _processes:
        if process.is_detached == is_detached and process.can_use(setup.core):
            return process
    _processes.append(SideProcess(is_detached))
    return _processes[-1]


def _forget_parent() -> None:
    for process in _processes:
        process.close_pipe_after_fork()


os.register_at_fork(after_in_child=_forget_parent)
