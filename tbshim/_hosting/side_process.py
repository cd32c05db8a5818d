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
from tbshim._hosting.messages import Line, Request, environment_for_side_process
from tbshim._upload.orders import Status

# The fork makes it no child of the trainer's. It gets the trainer's own search path, and not the
# working folder that `-m` would put first.
_MAIN = (
    "import os, sys; os.fork() and os._exit(0); sys.path = sys.argv[3:];"
    " import tbshim._hosting.side_main as side; side.main()"
)
# Schedulers send these to every process of a job, and the side process is to outlive them.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# If the whole job is being killed, the trainer is gone before a new side process would start.
_RESTART_SECONDS = 1
# One that dies this many times in a row, each time before it has run this long, will not work.
_MAX_EARLY_DEATHS = 5
_EARLY_SECONDS = 10
# An idle one is kept for this long, so that a series of short runs imports wandb only once.
_IDLE_SECONDS = 60


class Upload(Protocol):
    """What the side process works on."""

    def request(self) -> Request: ...
    def take_report(self, key: int, content: Status | Line | Exception) -> None: ...
    def do_without_side_process(self, reason: str) -> None: ...


class SideProcess:
    """Any thread may call it, and none waits. Its own worker does the rest."""

    def __init__(self) -> None:
        self._keys = itertools.count()
        self._uploads: dict[int, Upload] = {}
        self._sent: dict[int, Request] = {}
        self._group: int | None = None  # its process group
        self._pipe: Connection | None = None
        self._started_at = 0.0
        self._next_start_at = 0.0
        self._busy_at = 0.0
        self._early_deaths = 0
        self._worker = Worker("side process", Reporter().failure, self._update)

    @property
    def is_running(self) -> bool:
        return self._pipe is not None

    def new_key(self) -> int:
        return next(self._keys)

    def add(self, key: int, upload: Upload) -> None:
        self._uploads[key] = upload

    def remove(self, key: int) -> None:
        if self._uploads.pop(key, None):
            self.update_soon()

    def update_soon(self, done: Flag | None = None) -> Flag:
        """Start the process if need be, and send it whatever is new. The flag is set afterwards."""
        return self._worker.put(self._update, done)

    def kill(self) -> None:
        """End a side process that is stuck. Another takes its place, if there is work."""
        if group := self._group:
            with contextlib.suppress(OSError):
                os.killpg(group, signal.SIGKILL)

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
        self.kill()
        self._pipe = self._group = None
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
        if self._early_deaths >= _MAX_EARLY_DEATHS:
            raise RuntimeError("it keeps dying")
        ours, theirs = Pipe()
        command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), str(os.getpid())]
        with theirs:
            parent = subprocess.Popen(
                [*command, *(os.path.abspath(entry) for entry in sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=environment_for_side_process(),
            )
        self._pipe = ours
        self._group = parent.pid
        self._sent = {}
        self._started_at = time.monotonic()
        name = "tbshim side process listener"
        threading.Thread(target=self._listen, args=[ours], name=name, daemon=True).start()
        parent.wait()

    def _listen(self, pipe: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                key, content = pipe.recv()
                if upload := self._uploads.get(key):
                    upload.take_report(key, content)
                    del upload  # or a closed writer would stay in memory until the next report
        self._worker.put(lambda: self._on_exit(pipe))

    def _on_exit(self, pipe: Connection) -> None:
        pipe.close()
        if pipe is not self._pipe:  # we have ended it
            return
        is_early = time.monotonic() - self._started_at < _EARLY_SECONDS
        self._early_deaths = self._early_deaths + 1 if is_early and self._uploads else 0
        self._pipe = self._group = None
        self._next_start_at = time.monotonic() + _RESTART_SECONDS if self._uploads else 0

    def _give_up(self, reason: str) -> None:
        self._early_deaths = 0
        while self._uploads:
            _, upload = self._uploads.popitem()
            upload.do_without_side_process(reason)

    def _forget_parent(self) -> None:
        """A forked child that kept the pipe open would hide the trainer's death."""
        if self._pipe:
            self._pipe.close()
        SideProcess.__init__(self)


side_process = SideProcess()
os.register_at_fork(after_in_child=side_process._forget_parent)
