"""The trainer's side of the uploader process: starts it, sends it commands and replaces it."""

import contextlib
import copy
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
from typing import Any

from tbshim._base import environment
from tbshim._base.records import WandbCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag, Worker
from tbshim._folder.machine import THIS_MACHINE
from tbshim._runs.protocols import TrainerStream, UploadCommand, UploadPhase, UploadStatus
from tbshim._uploader_process import messages
from tbshim._uploader_process.messages import RequestKind, UploadRequest, UploadSetup

# The process gets the trainer's search path, and not the working folder that `-m` would put first.
_MAIN = (
    "import sys; sys.path = sys.argv[3:]; from tbshim._uploader_process.main import main; main()"
)
_DETACH = "import os; os.fork() and os._exit(0); "  # so that it is not the trainer's child
# Schedulers send these to every process of a job, and the uploader process must survive them.
_JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# If the whole job is being killed, the trainer is gone before a new uploader process would start.
_RESTART_SECONDS = 1
# A process that dies this many times in a row, each time this soon, is not started again.
_MAX_EARLY_DEATHS = 5
_EARLY_SECONDS = 10
# An idle process is kept for this long, so that a series of short runs imports wandb only once.
_IDLE_SECONDS = 60
# The process sends a heartbeat each second. After this long without one, it is replaced.
_MAX_SILENT_SECONDS = 10
# Starting the process takes tens of milliseconds. No caller waits longer than this for it.
_START_SECONDS = 1
# An upload that is told to stop only has to end its run. This is long enough to detect an outage.
STOP_SECONDS = 15
# The wait for a confirmation gets this share of `close_timeout`, to end before the script gives up.
_SHARE_FOR_CONFIRMING = 0.8
# How often a wait for the disk checks whether the upload has been stopped.
_STOP_POLL_SECONDS = 0.1

_keys = itertools.count()
_processes: list["UploaderProcess"] = []


class UploadProxy:
    """Controls one upload, which runs in an uploader process, and holds its latest status.

    Any thread may call it, and only the methods that say so wait. Commands take effect in order,
    each after its flag `written` is set, and none before the flag `after` is set. The run starts
    after `delay` seconds. `on_status` is called with each status, before that replaces `status`.
    """

    def __init__(
        self, setup: UploadSetup, reporter: Reporter, after: Flag | None = None, delay: float = 0
    ) -> None:
        self.setup = setup
        self.status = UploadStatus()
        self.on_status: Callable[[UploadStatus], None] = lambda status: None
        # Both are set when the upload ends, however far it has got.
        self.has_delivered = Flag()
        self.has_ended = Flag()
        self._after = after
        self._reporter = reporter
        self._command = UploadCommand(start_at=THIS_MACHINE.uptime() + delay)
        self._is_moving = False
        self._has_new_stream = False
        self._progress_at = -math.inf
        self._counts: dict[str, WandbCounts] = {}  # by stream
        self._drains: list[Flag] = []
        self._url_requests: list[Flag] = []
        self._has_asked_server = Flag()
        self._reported_exits: dict[Path, int] = {}
        # These three are replaced when the upload moves to another wandb-core.
        self._process = _process_for(setup)
        self._key = next(_keys)
        self._thread_has_ended = Flag()
        self._worker = Worker("commands", reporter.failure)
        if after:
            self._worker.put(lambda: self._wait_unless_stopped(after))
        if (setup.script_options or {}).get("mode") == "disabled":
            self._finish(UploadPhase.DISABLED)
        else:
            self._process.add(self._key, self)

    @property
    def is_active(self) -> bool:
        """Whether the upload may be using a wandb-core."""
        return not (self.has_delivered.is_set or self._thread_has_ended.is_set)

    def seconds_without_progress(self) -> float:
        """Return how long the upload has been waiting for W&B, or for the upload before it."""
        if self.status.is_starting and (self._after is None or self._after.is_set):
            self._progress_at = time.monotonic()
        return time.monotonic() - self._progress_at

    def wait_for_uploader_process(self) -> None:
        """Wait briefly for the process to start, so that the script never sees a child process."""
        if not self._process.is_running:
            self._process.update_soon().wait(_START_SECONDS)

    def wait_until_streams_sent(self) -> None:
        """Wait briefly, once per stream, until the process could finish it without the trainer."""
        if self._has_new_stream:
            self._has_new_stream, sent = False, Flag()
            self._worker.put(lambda: self._process.update_soon(sent))
            sent.wait(_START_SECONDS)

    def add(self, stream: TrainerStream, written: Flag, counts: WandbCounts) -> None:
        """Upload a stream, and keep its `counts` up to date. The first stream decides the run."""
        self._counts[stream.name] = counts
        self._command.expected_streams += 1
        self._send_command()
        self._set_after(written, "streams", lambda: (*self._command.streams, stream))
        self._has_new_stream = True

    def drain(self, written: Flag, done: Flag) -> None:
        """Send every row so far, and then set `done`."""
        self._drains.append(done)
        self._set_after(written, "drains", lambda: self._command.drains + 1)
        if self.has_ended.is_set:
            done.set()

    def end(self, written: Flag, began: float) -> None:
        """Send everything and end the run, or leave that to its leader. Then set `has_ended`."""
        self._set_after(written, "end_by", lambda: self._confirmation_deadline(began))

    def start_as_leader(self) -> None:
        """Start the run now, for a script that needs it, and let no other process lead it."""
        self._command.must_start_now = self._command.needs_run = True
        self._send_command()

    def request_url(self, written: Flag, done: Flag) -> None:
        """Start the run now. Set `done` once it has started, or has turned out to be undecided."""
        self._url_requests.append(done)
        self._command.must_start_now = True
        self._set_after(written, "url_requests", lambda: self._command.url_requests + 1)
        if self.status.has_started or self.status.has_ended:
            done.set()

    def move_to(self, setup: UploadSetup) -> None:
        """End the run, and resume it in another wandb-core."""
        self._is_moving = True
        self._send_command()
        self._worker.put(lambda: self._complete_move(setup))

    def stop(self) -> None:
        """End the run with the rows that it has by now. Then set `has_ended`."""
        if not (self.has_ended.is_set or self._command.must_stop):
            self._command.must_stop = True
            self._send_command()
            self._worker.put(self._complete_stop)

    def kill(self) -> None:
        """End an upload that does not stop, by killing its process."""
        if not self.has_ended.is_set:
            self._process.kill_upload(self._key)
            self._finish(UploadPhase.FAILED)

    def confirm_script_run(self, has_uploaded_all: bool) -> Flag:
        """Check the run that the script has ended. Return a flag that is set after the check."""
        self._command.has_script_uploaded_all = has_uploaded_all
        self._command.confirm_by = self._confirmation_deadline(THIS_MACHINE.uptime())
        self._process.update_soon()
        return self._has_asked_server

    def check_exit(self, journal: Path, reported: int) -> bool:
        """Have the run's status corrected after the trainer's exit. Return whether it will be."""
        if not (self._process.is_detached and self.status.state is UploadPhase.CLOSED):
            return False
        self._reported_exits = self._reported_exits | {journal: reported}
        self._process.add(self._key, self).wait(_START_SECONDS)
        return True

    def request(self) -> UploadRequest:
        """Return the current state of the upload, for the uploader process."""
        kind = RequestKind.UPLOAD
        if self.has_ended.is_set:
            is_unconfirmed = self.status.awaits_confirmation
            kind = RequestKind.CONFIRM if is_unconfirmed else RequestKind.CHECK_EXIT
        command = copy.copy(self._command)  # in one step, since other threads change its fields
        command.must_stop |= self._is_moving
        command.was_started = self.status.has_started
        wants_debug = self._reporter.wants_debug
        return UploadRequest(kind, self.setup, command, wants_debug, self._reported_exits)

    def handle_report(self, report: messages.Report) -> None:
        """Act on a message from the uploader process."""
        if isinstance(report, UploadStatus):
            self._update_status(report)
        elif isinstance(report, Exception):
            self._reporter.defer_error(report)
        elif report.is_debug:
            self._reporter.debug(report.text)
        else:
            self._reporter.warn(report.text)

    def on_process_exit(self) -> None:
        """End any wait for a confirmation. The next process continues everything else."""
        if self.has_ended.is_set:
            self._has_asked_server.set()

    def on_process_failure(self, reason: str) -> None:
        """End the upload, because no uploader process can be started."""
        if self.has_ended.is_set:
            return
        if self.setup.config.with_tensorboard:
            advice = "The log folder is complete: run tbshim sync on it"
            message = f"no process can be started to upload to W&B ({reason}). {advice}"
            self._reporter.warn_once("uploader process", message)
            self._finish(UploadPhase.DISABLED)
        else:
            self._finish(UploadPhase.FAILED)  # the private folder is kept, and `close()` names it

    def _confirmation_deadline(self, start: float) -> float:
        return start + _SHARE_FOR_CONFIRMING * self.setup.config.close_timeout

    def _set_after(self, written: Flag, field: str, value: Callable[[], Any]) -> None:
        """Set a field of the command and send it, once `written` is set and earlier ones are."""

        def set_and_send() -> None:
            if self._wait_unless_stopped(written):
                setattr(self._command, field, value())
                self._send_command()

        self._worker.put(set_and_send)

    def _wait_unless_stopped(self, flag: Flag) -> bool:
        while not flag.wait(_STOP_POLL_SECONDS):
            if self._command.must_stop:
                return False
        return True

    def _send_command(self) -> None:
        if not self.has_ended.is_set:
            self._process.update_soon()

    def _complete_move(self, setup: UploadSetup) -> None:
        if not self._wait_for_thread_end():
            self._process.kill_upload(self._key)
        self._thread_has_ended.set()
        if not (self._command.must_stop or self.has_ended.is_set):
            self._restart(setup)

    def _complete_stop(self) -> None:
        if not self._wait_for_thread_end():
            self.kill()
        elif not self.has_ended.is_set:
            self._finish(UploadPhase.CLOSED)

    def _wait_for_thread_end(self) -> bool:
        """Return whether the upload's thread has ended in time. With no stream, there is none."""
        return not self._command.streams or self._thread_has_ended.wait(STOP_SECONDS)

    def _restart(self, setup: UploadSetup) -> None:
        """Continue the upload, whose thread has ended, with another wandb-core."""
        self._process.remove(self._key)
        self._process = _process_for(setup)
        self._key = next(_keys)
        self.setup = setup
        self._thread_has_ended = Flag()
        self._is_moving = False
        self._process.add(self._key, self)

    def _update_status(self, status: UploadStatus) -> None:
        """Store a status of the upload's thread, and wake whoever waits for it."""
        previous, is_moving = self.status, self._is_moving
        for stream, delivery in status.deliveries.items():
            self._counts[stream].deliveries[stream] = delivery
        if status.run_handle:  # for a process that replaces this one
            self.setup = dataclasses.replace(self.setup, handle=status.run_handle)
        self.on_status(status)
        if status.progress != previous.progress:
            self._progress_at = time.monotonic()
        if previous.has_started and not status.has_started:  # a new thread does not know yet
            url, names = previous.url, previous.run_names
            status = dataclasses.replace(status, has_started=True, url=url, run_names=names)
        elif status.has_started and not previous.has_started:
            self._print_address(status)
        will_restart = (is_moving or status.is_run_broken) and not self._command.must_stop
        if status.has_ended and will_restart:
            self.status = dataclasses.replace(status, state=UploadPhase.CONNECTING, has_ended=False)
        else:
            self.status = status
        if status.has_ended and not will_restart:
            self._finish(status.state)
        self._set_flags(status)
        if status.is_run_broken and will_restart and not is_moving:
            self._reporter.debug("the trainer's Run no longer works, so the upload restarts")
            self._command.needs_run = False
            self._restart(self.setup.with_own_wandb_core())

    def _set_flags(self, status: UploadStatus) -> None:
        """Set the flag of each thing that a status reports as done."""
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

    def _finish(self, state: UploadPhase) -> None:
        """Mark the upload as ended for good, and wake every waiter."""
        self.status = dataclasses.replace(self.status, state=state, has_ended=True)
        self._reporter.wait_for_messages()
        if not (self.status.awaits_confirmation or self._reported_exits):
            self._process.remove(self._key)
        self.has_delivered.set()
        self.has_ended.set()
        for done in (*self._drains, *self._url_requests):
            done.set()

    def _print_address(self, status: UploadStatus) -> None:
        """Print where the run is, unless wandb has done so for the script's own run."""
        if self.setup.script_options is None and not environment.is_enabled("WANDB_SILENT"):
            address = status.url or f"the offline run {status.run_names['run_id']}"
            self._reporter.print(f"tbshim logs to {address}")


class UploaderProcess:
    """Keeps one uploader process running while it has uploads, and exchanges messages with it.

    Any thread may call it, and no call waits. Unless the process `is_detached`, it is an ordinary
    child, which ends with the trainer.
    """

    def __init__(self, is_detached: bool) -> None:
        self.is_detached = is_detached
        self._uploads: dict[int, UploadProxy] = {}
        self._sent: dict[int, UploadRequest] = {}
        self._child: subprocess.Popen[bytes] | None = None  # the process, or the one that forked it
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
        """Return whether the process is free to use a wandb-core. wandb allows one at a time."""
        uploads = self._uploads.copy().values()
        return all(upload.setup.core == core for upload in uploads if upload.is_active)

    def add(self, key: int, upload: UploadProxy) -> Flag:
        """Add an upload. Return a flag that is set once the process has been told."""
        self._uploads[key] = upload
        return self.update_soon()

    def remove(self, key: int) -> None:
        if self._uploads.pop(key, None):
            self.update_soon()

    def update_soon(self, done: Flag | None = None) -> Flag:
        """Start the process if necessary, send it whatever has changed, and then set the flag."""
        return self._worker.put(self._update, done)

    def kill_upload(self, key: int) -> None:
        """Remove a stuck upload, and kill the process. A new one continues any other uploads."""
        self.remove(key)
        self._kill()

    def reset_after_fork(self) -> None:
        """Forget the parent's process. A child with the pipe open would hide the parent's death."""
        if self._pipe:
            self._pipe.close()
        UploaderProcess.__init__(self, self.is_detached)

    def _kill(self, child: "subprocess.Popen[bytes] | None" = None) -> None:
        if child := child or self._child:
            with contextlib.suppress(OSError):
                if self.is_detached:
                    os.killpg(child.pid, signal.SIGKILL)
                else:
                    child.kill()

    def _update(self) -> float | None:
        """Start, update or end the process. Return the seconds until this is due again."""
        # The process inherits this thread's mask. SIGPIPE at its death must not kill the trainer.
        signal.pthread_sigmask(signal.SIG_BLOCK, (*_JOB_SIGNALS, signal.SIGPIPE))
        if self._pipe is None and self._uploads:
            if (pause := self._next_start_at - time.monotonic()) > 0:
                return pause
            try:
                self._start()
            except (OSError, RuntimeError, TypeError) as error:  # TypeError: no `sys.executable`
                self._early_deaths = 0
                while self._uploads:
                    self._uploads.popitem()[1].on_process_failure(str(error))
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
            self._pipe.send(None)  # the process cleans up and exits
        self._pipe = self._child = None
        return None

    def _send_changes(self, pipe: Connection) -> None:
        requests = {key: upload.request() for key, upload in self._uploads.copy().items()}
        withdrawn = dict.fromkeys(self._sent.keys() - requests.keys())
        changed = {key: new for key, new in requests.items() if new != self._sent.get(key)}
        self._sent = requests
        if withdrawn or changed:
            with contextlib.suppress(OSError):  # the process has died, and `_listen` will notice
                pipe.send(withdrawn | changed)

    def _start(self) -> None:
        if getattr(sys, "frozen", False):  # `sys.executable` is then the script itself
            raise RuntimeError("the script is a frozen executable")
        if self._early_deaths >= _MAX_EARLY_DEATHS:
            raise RuntimeError("it keeps dying")
        pipe, child_pipe = Pipe()
        source = _DETACH + _MAIN if self.is_detached else _MAIN
        command = [sys.executable, "-c", source, str(child_pipe.fileno()), str(os.getpid())]
        with child_pipe:
            child = subprocess.Popen(
                [*command, *(os.path.abspath(entry) for entry in sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[child_pipe.fileno()],
                start_new_session=self.is_detached,
                env=messages.TrainerInfo.of_this_process().environment,
            )
        self._pipe = pipe
        self._child = child
        self._sent = {}
        self._started_at = time.monotonic()
        if self.is_detached:
            child.wait()
        name = "tbshim uploader process listener"
        threading.Thread(target=self._listen, args=[pipe, child], name=name, daemon=True).start()

    def _listen(self, pipe: Connection, child: "subprocess.Popen[bytes]") -> None:
        """Pass reports to their uploads until the process exits. Kill it if it goes silent."""
        with contextlib.suppress(EOFError, OSError):
            while True:  # its imports may take any time, so the first report has no time limit
                if message := pipe.recv():
                    key, report = message
                    if upload := self._uploads.get(key):
                        upload.handle_report(report)
                # One second at a time, or a job that was suspended as a whole would look silent.
                if not any(pipe.poll(1) for _ in range(_MAX_SILENT_SECONDS)):
                    self._kill(child)
        child.wait()
        self._worker.put(lambda: self._on_exit(pipe))

    def _on_exit(self, pipe: Connection) -> None:
        pipe.close()
        if pipe is not self._pipe:  # it was idle, and was told to exit
            return
        for upload in self._uploads.copy().values():
            upload.on_process_exit()
        is_early = time.monotonic() - self._started_at < _EARLY_SECONDS
        self._early_deaths = self._early_deaths + 1 if is_early and self._uploads else 0
        self._pipe = self._child = None
        self._next_start_at = time.monotonic() + _RESTART_SECONDS if self._uploads else 0


def _process_for(setup: UploadSetup) -> UploaderProcess:
    """Return the uploader process for an upload.

    There is a second one only while uploads need different wandb-cores, or differ in `standby`.
    """
    for process in _processes:
        if process.is_detached == setup.outlives_trainer and process.can_use(setup.core):
            return process
    _processes.append(process := UploaderProcess(setup.outlives_trainer))
    os.register_at_fork(after_in_child=process.reset_after_fork)
    return process
