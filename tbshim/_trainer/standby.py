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

from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag, Worker
from tbshim._upload.standby_messages import TrainerMessage, UploadCommand, UploadStatus, WriterInfo

# It gets the trainer's own search path, and not the working folder that `-m` would put first.
_MAIN = "import sys; sys.path = sys.argv[3:]; import tbshim._commands.standby as s; s.main()"
# Schedulers send these to every process of a job, and the standby is to outlive them.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# As often as the dispatcher hands over new batches.
_RELAY_SECONDS = 0.25
# If the whole job is being killed, the trainer is gone before a new standby would start.
_RESTART_SECONDS = 1
# An idle standby exits within milliseconds. After this long it is killed.
_EXIT_SECONDS = 0.5
# One that dies this many times in a row, each time before it has run this long, will not work.
_MAX_EARLY_DEATHS = 5
_EARLY_SECONDS = 10


class Upload(Protocol):
    """A run that the standby uploads from the start. See `StandbyUpload`."""

    def next_command(self, is_new_process: bool) -> UploadCommand | None: ...
    def take_status(self, status: UploadStatus) -> None: ...
    def fail(self) -> None: ...


def environment_for_standby() -> dict[str, str]:
    """Return the trainer's environment, less the address of a core process that dies with it."""
    return {name: value for name, value in os.environ.copy().items() if name != "WANDB_SERVICE"}


class Standby:
    """Any thread may call it, and only `forget` waits, briefly. Its own worker does the rest."""

    def __init__(self) -> None:
        self.uploads: dict[int, Upload] = {}
        self._writers: dict[str, WriterInfo] = {}  # by id
        self._writers_sent: dict[str, WriterInfo] = {}
        self._uploads_sent: set[int] = set()
        self._reporter = Reporter()
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection | None = None
        self._started_at = 0.0
        self._next_start_at = 0.0
        self._early_deaths = 0
        self._worker = Worker("standby", Reporter().failure, self._update)

    def watch(self, writer_id: str, info: WriterInfo, reporter: Reporter) -> Flag:
        """Have the standby finish a writer's run if we die. The flag is set once it knows."""
        self._writers[writer_id] = info
        self._reporter = reporter
        return self.update_soon()

    def forget(self, writer_id: str) -> None:
        """Undo `watch`. If that was the last writer, the process is gone on return."""
        if self._writers.pop(writer_id, None) is None:
            return
        is_stuck = not self.update_soon().wait(2 * _EXIT_SECONDS)
        if is_stuck and not self._writers and (process := self._process):
            process.kill()

    def update_soon(self, done: Flag | None = None) -> Flag:
        """Send the standby whatever is new. The flag is set afterwards."""
        return self._worker.put(self._update, done)

    def _update(self) -> float | None:
        # The standby is born with this thread's mask. And its death must not be the trainer's.
        signal.pthread_sigmask(signal.SIG_BLOCK, (*_ENDING_SIGNALS, signal.SIGPIPE))
        if self._process is None and self._writers:
            if time.monotonic() < self._next_start_at:
                return _RELAY_SECONDS
            try:
                self._start()
            except (OSError, RuntimeError, TypeError) as error:  # the last: no `sys.executable`
                self._give_up(str(error))
        if self._pipe:
            self._send_changes(self._pipe)
        if self._pipe and self.uploads:
            return _RELAY_SECONDS
        return None

    def _send_changes(self, pipe: Connection) -> None:
        writers = self._writers.copy()
        uploads = self.uploads.copy()
        commands = {}
        for key, upload in uploads.items():
            if command := upload.next_command(is_new_process=key not in self._uploads_sent):
                commands[key] = command
        self._uploads_sent = set(uploads)
        with contextlib.suppress(OSError):  # it has died, and `_listen` is about to notice
            if writers != self._writers_sent:
                self._writers_sent = writers
                pipe.send(TrainerMessage(writers, commands))
            elif commands:
                pipe.send(TrainerMessage(None, commands))
        if not writers:
            self._wait_for_exit()

    def _start(self) -> None:
        if self._early_deaths >= _MAX_EARLY_DEATHS:
            raise RuntimeError("it keeps dying")
        ours, theirs = Pipe()
        self._pipe = ours
        self._writers_sent = {}
        self._uploads_sent = set()
        command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), str(os.getpid())]
        with theirs:
            self._process = subprocess.Popen(
                [*command, *(os.path.abspath(entry) for entry in sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=environment_for_standby(),
            )
        self._started_at = time.monotonic()
        arguments = (ours, self._process)
        name = "tbshim standby listener"
        threading.Thread(target=self._listen, args=arguments, name=name, daemon=True).start()

    def _listen(self, pipe: Connection, process: "subprocess.Popen[bytes]") -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = pipe.recv()
                if upload := self.uploads.get(message.upload):
                    upload.take_status(message.status)
        process.wait()
        self._worker.put(lambda: self._on_exit(pipe))

    def _on_exit(self, pipe: Connection) -> None:
        pipe.close()
        if pipe is not self._pipe:  # we have ended it
            return
        if time.monotonic() - self._started_at < _EARLY_SECONDS:
            self._early_deaths += 1
        else:
            self._early_deaths = 0
        self._process = None
        self._pipe = None
        self._next_start_at = time.monotonic() + _RESTART_SECONDS

    def _wait_for_exit(self) -> None:
        """With nothing left to watch, the standby ends by itself."""
        process = self._process
        self._process = None
        self._pipe = None
        self._early_deaths = 0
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
