"""The trainer's side of the uploader process: starts it, commands it and replaces it."""

import contextlib
import dataclasses
import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Protocol

from tbshim._base import environment
from tbshim._base.records import WandbCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag, Worker
from tbshim._folder.machine import THIS_MACHINE
from tbshim._runs.protocols import TrainerStream, UploadCommand, UploadPhase, UploadStatus
from tbshim._uploader_process.messages import (
    LogMessage,
    RequestKind,
    UploadReport,
    UploadRequest,
    UploadSetup,
    environment_for_uploader_process,
)

# The trainer's end of its uploader process: starts it, replaces it, and keeps it up to date.

# It gets the trainer's own search path, and not the working folder that `-m` would put first.
_MAIN = (
    "import sys; sys.path = sys.argv[3:]; from tbshim._uploader_process.main import main; main()"
)
_DETACH = "import os; os.fork() and os._exit(0); "  # makes it no child of the trainer's
# Schedulers send these to every process of a job, and the uploader process is to outlive them.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# If the whole job is being killed, the trainer is gone before a new uploader process would start.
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
    """What the uploader process works on."""

    setup: UploadSetup

    @property
    def is_active(self) -> bool: ...

    def request(self) -> UploadRequest: ...

    def on_uploader_process_exit(self) -> None: ...
    def handle_report(self, key: int, content: UploadStatus | LogMessage | Exception) -> None: ...
    def on_uploader_process_failure(self, reason: str) -> None: ...


class UploaderProcess:
    """Any thread may call it, and none waits. Its own worker does the rest.

    Unless it `is_detached`, it is an ordinary child, which ends with the trainer.
    """

    def __init__(self, is_detached: bool) -> None:
        self.is_detached = is_detached
        self._uploads: dict[int, Upload] = {}
        self._sent: dict[int, UploadRequest] = {}
        self._child: subprocess.Popen[bytes] | None = None  # it, or what has forked it
        self._pipe: Connection | None = None
        self._started_at = 0.0
        self._next_start_at = 0.0
        self._busy_at = 0.0
        self._early_deaths = 0
        self._worker = Worker("uploader process", Reporter().failure, self._update)

    @property
    def is_running(self) -> bool:
        return self._pipe is not None

    def can_use(self, core: str | None) -> bool:
        """Return whether it is free to use a wandb-core. wandb has one to a process."""
        uploads = self._uploads.copy().values()
        return all(upload.setup.core == core for upload in uploads if upload.is_active)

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
        changes: dict[int, UploadRequest | None] = dict.fromkeys(
            self._sent.keys() - requests.keys()
        )
        changes |= {key: new for key, new in requests.items() if new != self._sent.get(key)}
        self._sent = requests
        if changes:
            with contextlib.suppress(OSError):  # it has died, and `_listen` is about to notice
                pipe.send(changes)

    def _start(self) -> None:
        if getattr(sys, "frozen", False):  # `sys.executable` is then the script itself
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
                env=environment_for_uploader_process(),
            )
        self._pipe = ours
        self._child = child
        self._sent = {}
        self._started_at = time.monotonic()
        if self.is_detached:
            child.wait()
        name = "tbshim uploader process listener"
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

    def _take(self, report: UploadReport | None) -> None:
        if report and (upload := self._uploads.get(report.key)):
            upload.handle_report(*report)

    def _on_exit(self, pipe: Connection) -> None:
        pipe.close()
        if pipe is not self._pipe:  # we have ended it
            return
        for upload in self._uploads.copy().values():
            upload.on_uploader_process_exit()
        is_early = time.monotonic() - self._started_at < _EARLY_SECONDS
        self._early_deaths = self._early_deaths + 1 if is_early and self._uploads else 0
        self._pipe = self._child = None
        self._next_start_at = time.monotonic() + _RESTART_SECONDS if self._uploads else 0

    def _give_up(self, reason: str) -> None:
        self._early_deaths = 0
        while self._uploads:
            _, upload = self._uploads.popitem()
            upload.on_uploader_process_failure(reason)

    def close_pipe_after_fork(self) -> None:
        """A forked child that kept the pipe open would hide the trainer's death."""
        if self._pipe:
            self._pipe.close()
        UploaderProcess.__init__(self, self.is_detached)


_processes: list[UploaderProcess] = []


def uploader_process_for(setup: UploadSetup) -> UploaderProcess:
    """Return the uploader process for an upload. It starts with its first request.

    There is a second only while uploads need different wandb-cores, or differ in `standby`.
    """
    is_detached = setup.outlives_trainer
    for process in _processes:
        if process.is_detached == is_detached and process.can_use(setup.core):
            return process
    _processes.append(UploaderProcess(is_detached))
    return _processes[-1]


def _forget_parent() -> None:
    for process in _processes:
        process.close_pipe_after_fork()


os.register_at_fork(after_in_child=_forget_parent)


# One upload, as the trainer sees it. The work is done in an uploader process.

# An upload that is told to stop only has to end its run. This is long enough to learn of an outage.
STOP_SECONDS = 15
# Starting the uploader process takes some ten milliseconds. Nobody waits longer for a stuck one.
_UPLOADER_PROCESS_SECONDS = 1
# Of `close_timeout`. The wait for a confirmation must be over before the script gives up on us.
_SHARE_FOR_CONFIRMING = 0.8
# How late a wait for the disk notices that the upload is to stop.
_STOP_POLL_SECONDS = 0.1


class UploadProxy:
    """Any thread may call it. Only the methods that say so wait.

    What it is told takes effect in order, each thing once the files that it concerns are written,
    and none before the flag `after` is set. `on_status` is shown each status that comes.
    """

    def __init__(
        self,
        setup: UploadSetup,
        reporter: Reporter,
        *,
        after: Flag | None = None,
        start_delay: float = 0,
        on_status: Callable[[UploadStatus], None] = lambda status: None,
    ) -> None:
        self.setup = setup
        self.status = UploadStatus()
        self.has_started = Flag()  # it is also set if the upload ends before it gets that far
        self.has_delivered = Flag()  # likewise
        self.has_ended = Flag()
        self._after = after
        self._progress_at = -math.inf
        self._reporter = reporter
        self._on_status = on_status
        self._command = UploadCommand(start_at=THIS_MACHINE.uptime() + start_delay)
        # Any thread sets these, so they are kept apart from the order, which one thread changes.
        self._must_start_now = False
        self._needs_run = False
        self._must_stop = False
        self._is_moving = False
        self._counts: dict[str, WandbCounts] = {}  # by stream
        self._drains: list[Flag] = []
        self._url_requests: list[Flag] = []
        self._has_asked_server = Flag()
        self._reported_exits: dict[Path, int] = {}
        self._has_printed_address = setup.script_options is not None
        self._key = new_key()
        self._process = uploader_process_for(setup)
        self._thread_has_ended = Flag()
        self._worker = Worker("commands", reporter.failure)
        if after:
            self._worker.put(lambda: self._wait_for(after))
        if (setup.script_options or {}).get("mode") == "disabled":
            self._finish(UploadStatus(UploadPhase.DISABLED, has_ended=True))
        else:
            self._process.add(self._key, self)
            self._send_command()

    @property
    def is_active(self) -> bool:
        """Whether it may be using a wandb-core."""
        return not (self.has_delivered.is_set or self._thread_has_ended.is_set)

    def seconds_without_progress(self) -> float:
        """Return for how long it has been waiting for W&B, or for an upload that may be."""
        if self.status.is_starting and (self._after is None or self._after.is_set):
            self._progress_at = time.monotonic()
        return time.monotonic() - self._progress_at

    def wait_for_uploader_process(self) -> None:
        """Wait briefly, so that the script never sees the child that forks it."""
        if not self._process.is_running:
            self._process.update_soon().wait(_UPLOADER_PROCESS_SECONDS)

    def wait_for_command_sent(self) -> None:
        """Wait briefly. Afterwards what is written reaches W&B, whatever happens to the trainer."""
        knows = Flag()
        self._worker.put(lambda: self._process.update_soon(knows))
        knows.wait(_UPLOADER_PROCESS_SECONDS)

    def add(self, stream: TrainerStream, written: Flag, counts: WandbCounts) -> None:
        """Upload a stream. The first one decides which run this is."""
        self._counts[stream.name] = counts
        self._change(written, lambda command: {"streams": (*command.streams, stream)})

    def drain(self, written: Flag, done: Flag) -> None:
        """Send every row so far, and then set `done`."""
        self._drains.append(done)
        self._change(written, lambda command: {"drains": command.drains + 1})
        if self.has_ended.is_set:
            done.set()

    def end(self, written: Flag, began: float) -> None:
        """Send everything and end the run, or leave that to its leader. Then set `has_ended`."""
        end_by = began + _SHARE_FOR_CONFIRMING * self.setup.config.close_timeout
        self._change(written, lambda command: {"end_by": end_by})

    def start_now(self) -> None:
        """Start the run now, since the script is waiting for it."""
        self._must_start_now = True
        self._send_command()

    def request_url(self, written: Flag, done: Flag) -> None:
        """Start the run now. Set `done` once it has started, or has turned out to be undecided."""
        self._url_requests.append(done)
        self._must_start_now = True
        self._change(written, lambda command: {"url_requests": command.url_requests + 1})
        if self.has_started.is_set:
            done.set()

    def request_leadership(self) -> None:
        """Let no other process take the run over."""
        if not self._needs_run:
            self._needs_run = True
            self._send_command()

    def move_to(self, setup: UploadSetup) -> None:
        """Let go of the run, and resume it in another wandb-core."""
        self._is_moving = True
        self._send_command()
        self._worker.put(lambda: self._move(setup))

    def stop(self) -> None:
        """Let go of the run, with whatever it has by now. Then set `has_ended`."""
        if not (self.has_ended.is_set or self._must_stop):
            self._must_stop = True
            self._send_command()
            self._worker.put(self._see_to_stop)

    def kill(self) -> None:
        """Give up on an upload that does not stop."""
        if not self.has_ended.is_set:
            self._process.kill_upload(self._key)
            self._finish(dataclasses.replace(self.status, state=UploadPhase.FAILED, has_ended=True))

    def confirm_script_run(self, has_uploaded_all: bool) -> Flag:
        """The script has ended its run. Return a flag that is set once W&B has been asked."""
        seconds = _SHARE_FOR_CONFIRMING * self.setup.config.close_timeout
        self._command = dataclasses.replace(
            self._command,
            confirm_by=THIS_MACHINE.uptime() + seconds,
            has_script_uploaded_all=has_uploaded_all,
        )
        self._process.update_soon()
        return self._has_asked_server

    def check_exit(self, journal: Path, reported: int) -> bool:
        """Have the uploader process, if that outlives us, correct the run's status after the
        exit."""
        if not (self._process.is_detached and self.status.state is UploadPhase.CLOSED):
            return False
        self._reported_exits = self._reported_exits | {journal: reported}
        self._process.add(self._key, self)
        self._process.update_soon().wait(_UPLOADER_PROCESS_SECONDS)
        return True

    def request(self) -> UploadRequest:
        kind = RequestKind.UPLOAD
        if self.has_ended.is_set:
            kind = RequestKind.WATCH if self.status.awaits_confirmation else RequestKind.CHECK_EXIT
        command = dataclasses.replace(self._current_command(), was_started=self.status.has_started)
        return UploadRequest(
            kind, self.setup, command, self._reporter.wants_debug, self._reported_exits
        )

    def handle_report(self, key: int, content: UploadStatus | LogMessage | Exception) -> None:
        if isinstance(content, UploadStatus):
            if key == self._key:
                self._take_status(content)
        elif isinstance(content, Exception):
            self._reporter.defer_error(content)
        elif content.is_debug:
            self._reporter.debug(content.text)
        else:
            self._reporter.warn(content.text)

    def on_uploader_process_exit(self) -> None:
        """Another takes its place, and goes on with all but a confirmation."""
        if self.has_ended.is_set:
            self._has_asked_server.set()

    def on_uploader_process_failure(self, reason: str) -> None:
        if self.has_ended.is_set:
            return
        state = UploadPhase.FAILED  # so a private folder is kept, and `close()` names it
        if self.setup.config.with_tensorboard:
            state = UploadPhase.DISABLED
            self._reporter.warn_once(
                "side",
                f"no process can be started to upload to W&B ({reason}). The log folder is"
                " complete: run tbshim sync on it",
            )
        self._finish(dataclasses.replace(self.status, state=state, has_ended=True))

    def _current_command(self) -> UploadCommand:
        must_stop = self._must_stop or self._is_moving
        return dataclasses.replace(
            self._command,
            must_start_now=self._must_start_now,
            needs_run=self._needs_run,
            must_stop=must_stop,
        )

    def _change(self, written: Flag, changes: Callable[[UploadCommand], dict[str, object]]) -> None:
        def change() -> None:
            if self._wait_for(written):
                self._command = dataclasses.replace(self._command, **changes(self._command))  # type: ignore[arg-type]
                self._send_command()

        self._worker.put(change)

    def _wait_for(self, flag: Flag) -> bool:
        while not flag.wait(_STOP_POLL_SECONDS):
            if self._must_stop:
                return False
        return True

    def _send_command(self) -> None:
        if not self.has_ended.is_set:
            self._process.update_soon()

    def _start_anew(self, setup: UploadSetup) -> None:
        """The upload so far has ended. Start another, with another wandb-core."""
        last_process, last_key = self._process, self._key
        self._process = uploader_process_for(setup)
        self._key = new_key()
        last_process.remove(last_key)
        self.setup = setup
        self._thread_has_ended = Flag()
        self._is_moving = False
        self._process.add(self._key, self)
        self._send_command()

    def _move(self, setup: UploadSetup) -> None:
        if not self._wait_for_thread_end(STOP_SECONDS):
            self._process.kill_upload(self._key)
        self._thread_has_ended.set()
        if not (self._must_stop or self.has_ended.is_set):
            self._start_anew(setup)

    def _see_to_stop(self) -> None:
        if not self._wait_for_thread_end(STOP_SECONDS):
            self.kill()
        elif not self.has_ended.is_set:
            self._finish(dataclasses.replace(self.status, state=UploadPhase.CLOSED, has_ended=True))

    def _wait_for_thread_end(self, seconds: float) -> bool:
        return not self._command.streams or self._thread_has_ended.wait(seconds)

    def _take_status(self, status: UploadStatus) -> None:
        for stream, delivery in status.deliveries.items():
            self._counts[stream].deliveries[stream] = delivery
        if status.run_handle:  # for the uploader process that takes this one's place
            self.setup = dataclasses.replace(self.setup, handle=status.run_handle)
        self._on_status(status)
        is_last = status.has_ended and (
            self._must_stop or not (self._is_moving or status.is_run_broken)
        )
        before = self.status
        if status.progress != before.progress:
            self._progress_at = time.monotonic()
        if not status.has_started:  # a new host does not know yet
            status = dataclasses.replace(
                status, has_started=before.has_started, url=before.url, run_names=before.run_names
            )
        if is_last:
            self._finish(status)
        elif status.has_ended:
            self.status = dataclasses.replace(status, state=UploadPhase.CONNECTING, has_ended=False)
        else:
            self.status = status
        if status.has_started:
            self._print_address()
            self.has_started.set()
        if status.has_delivered and not (self._is_moving or status.has_ended):
            self.has_delivered.set()
        answered = self._url_requests[: None if status.has_started else status.url_requests]
        for done in (*self._drains[: status.drains], *answered):
            done.set()
        if status.has_ended:
            self._thread_has_ended.set()
        if status.has_asked_server:
            self._reporter.wait_for_messages()
            self._has_asked_server.set()
        if status.is_run_broken and not (is_last or self._is_moving):
            self._reporter.debug("the trainer's Run no longer works, and another uploader goes on")
            self._needs_run = False
            self._start_anew(self.setup.with_own_wandb_core())

    def _finish(self, status: UploadStatus) -> None:
        self.status = status
        if status.has_started:
            self._print_address()
        self._reporter.wait_for_messages()
        if not (status.awaits_confirmation or self._reported_exits):
            self._process.remove(self._key)
        for flag in (
            self.has_started,
            self.has_delivered,
            self.has_ended,
            *self._drains,
            *self._url_requests,
        ):
            flag.set()

    def _print_address(self) -> None:
        if not (self._has_printed_address or environment.is_enabled("WANDB_SILENT")):
            self._has_printed_address = True
            address = self.status.url or f"the offline run {self.status.run_names['run_id']}"
            self._reporter.print(f"tbshim logs to {address}")
