"""The uploader process: uploads for its trainer, notices stalls, and finishes after a crash."""

import contextlib
import dataclasses
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from tbshim._base import redact
from tbshim._base.reporter import (
    Reporter,
    process_reporter,
    report_background_error,
    set_process_reporter,
)
from tbshim._base.threads import Flag, Worker
from tbshim._folder import formats, leases, mirror
from tbshim._folder.formats import UPLOADER_LOG
from tbshim._folder.log_folder import open_folder
from tbshim._folder.machine import THIS_MACHINE, Machine, ProcessId, has_room
from tbshim._reading import journal_stream
from tbshim._reading.journal_stream import JournalStream
from tbshim._runs import jobs
from tbshim._runs.jobs import (
    MIN_IDLE_SECONDS,
    Alert,
    RunJobs,
    StallRecord,
    expected_to_log,
    idle_limit,
    is_past_start,
    others_logged_at,
    recovered_alert,
    stalled_alert,
)
from tbshim._runs.protocols import TrainerStream, UploadCommand, UploadPhase, UploadStatus
from tbshim._runs.registry import UnreadableRegistry, registry_for
from tbshim._settings.defaults import server_lag
from tbshim._upload import run_choice
from tbshim._upload.run_choice import read_jobs
from tbshim._upload.upload_thread import UploadThread
from tbshim._uploader_process.messages import (
    LogMessage,
    RequestKind,
    TrainerInfo,
    UploadReport,
    UploadRequest,
    open_client,
)

if TYPE_CHECKING:
    from tbshim._runs.protocols import Client

# The lines of the uploader process. They go to its trainer, and after that one's end to a file.

# Some thousand lines, which is many restarts. Then the older half goes.
_MAX_BYTES = 256 * 1024


class UploaderReporter(Reporter):
    """The reporter of one upload."""

    def __init__(
        self, request: UploadRequest, send: Callable[[LogMessage | Exception], None]
    ) -> None:
        super().__init__(hints_use_flags=request.setup.config._from_command_line)
        self._send = send
        self._sends_debug = request.wants_debug
        self._file: Path | None = None

    def write_to_file_in(self, folder: Path) -> None:
        """The writer has made the file. If it is gone, so is the folder."""
        self._file = folder / UPLOADER_LOG

    def defer_error(self, error: Exception) -> None:
        """Only plain types are sent, since another could make the trainer import wandb."""
        if not self._file:
            kind = next((k for k in (ValueError, OSError) if isinstance(error, k)), RuntimeError)
            self._send(kind(redact.scrub(str(error))))

    def warn(self, message: str) -> None:
        if self._file:
            self.debug(f"warning: {message}")
        else:
            self._send(LogMessage(message, is_debug=False))

    def debug(self, message: str) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                _append(
                    self._file,
                    f"{time.strftime('%F %T')} pid {os.getpid()} {redact.scrub(message)}\n",
                )
        elif self._sends_debug:
            self._send(LogMessage(message, is_debug=True))


def _append(path: Path, line: str) -> None:
    with open(os.open(path, os.O_RDWR | os.O_APPEND), "a+b") as file:
        if file.tell() > _MAX_BYTES:
            file.seek(-_MAX_BYTES // 2, os.SEEK_END)
            newer_half = file.read().partition(b"\n")[2]
            file.truncate(0)
            file.write(newer_half)
        file.write(line.encode(errors="replace"))


def write_to_output_of(pid: int, line: str) -> bool:
    """Write to another process's standard error, on Linux. Return whether the line will stay.

    It is opened only now: a copy that we kept would keep a pipe from ever ending.
    """
    flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    try:
        with open(os.open(f"/proc/{pid}/fd/2", flags), "wb", buffering=0) as output:
            is_written = bool(output.write(line.encode()))
            if not output.seekable():
                return is_written
        # After `> log`, the process goes on writing where it was, over this line.
        (descriptor,) = (file for file in psutil.Process(pid).open_files() if file.fd == 2)
        return bool(descriptor.flags & os.O_APPEND)
    except (OSError, ValueError, psutil.Error):
        return False


# Notices that a trainer has stopped logging, and that it logs again. It only reads the folder.
#
# It has a thread of its own, since an uploader may be waiting for W&B, be a follower, or be inside
# a trainer that holds the GIL. The alert goes to the run's leader through a file.

_LOOK_SECONDS = 2
# While a pause is long, but not yet a stall, the run's jobs are read this often at most.
_JUDGE_SECONDS = 60


class _Stall(NamedTuple):
    """One that has been reported."""

    stream: JournalStream
    since: float


class StallWatch:
    """Watches the streams of one process, which `streams` returns. `warn` prints for its job."""

    def __init__(
        self,
        streams: Callable[[], Iterable[TrainerStream]],
        warn: Callable[[str], None],
        machine: Machine = THIS_MACHINE,
    ) -> None:
        self._streams = streams
        self._print = warn
        self._machine = machine
        self._journals: dict[TrainerStream, JournalStream] = {}
        self._points_seen: dict[TrainerStream, float | None] = {}  # as the times of the latest
        self._logged_at = machine.uptime()  # when we saw it, so that no clock can be set meanwhile
        self._looked_at = self._logged_at
        self._next_judgement_at = 0.0
        self._stall: _Stall | None = None
        self._alerts = 0
        self._worker = Worker("stall watch", report_background_error, self._tick)

    def start(self) -> None:
        """Look regularly, for as long as there are streams."""
        self._worker.put()

    def poll(self) -> None:
        now = self._machine.uptime()
        if self._has_logged():
            stall, self._stall = self._stall, None
            self._logged_at = self._next_judgement_at = now
            if stall:
                self._report(stall.stream, recovered_alert, now - stall.since)
        elif self._stall is None and now >= self._next_judgement_at:
            self._judge(now - self._logged_at)

    def _tick(self) -> float | None:
        late = self._machine.uptime() - self._looked_at
        if late > _JUDGE_SECONDS:  # the whole job has been suspended, or its disk has hung
            self._logged_at += late
        self._looked_at = self._machine.uptime()
        self.poll()
        return _LOOK_SECONDS if self._journals else None

    def _has_logged(self) -> bool:
        self._journals = {
            own: self._journals.get(own)
            or JournalStream(open_folder(own.written_in, self._machine), own.name)
            for own in self._streams()
        }
        for journal in self._journals.values():
            journal.refresh()
            journal.has_writer = True
        before = self._points_seen
        self._points_seen = {own: j.index.logged_at for own, j in self._journals.items()}
        return any(time != before.get(own) for own, time in self._points_seen.items())

    def _judge(self, idle: float) -> None:
        """Of several writers, the one that has logged the most has the alert."""
        for own, journal in sorted(self._journals.items(), key=lambda item: -item[1].end):
            settings = journal.spec.settings
            shortest = settings.max_idle or MIN_IDLE_SECONDS
            if idle < shortest or journal.spec.end or settings.is_without_alerts:
                continue
            self._next_judgement_at = self._machine.uptime() + min(shortest, _JUDGE_SECONDS)
            jobs = self._jobs_of(own, journal)
            for stream in expected_to_log(jobs):
                if Path(stream.key).name != own.name or not is_past_start(stream):
                    continue
                of_ranks = self._machine.time() - others_logged_at(jobs, stream)
                is_too_long = min(idle, of_ranks) >= idle_limit(jobs, stream)
                # On a full disk the journal is silent too, though the trainer logs.
                if is_too_long and has_room(own.written_in):
                    self._stall = _Stall(journal, self._logged_at)
                    self._report(journal, stalled_alert, idle)
                return

    def _jobs_of(self, own: TrainerStream, journal: JournalStream) -> RunJobs:
        """A stream that has no run yet is judged by itself."""
        with contextlib.suppress(OSError, UnreadableRegistry, formats.NewerFormat):
            folder = open_folder(own.log_folder, self._machine)
            registry = registry_for(folder)
            for run in reversed(registry.read()):
                if own.name in (Path(name).name for name in run.streams.active):
                    return read_jobs(folder, registry.folder.path, run)
        return RunJobs([journal_stream.facts_of_journal(own.name, journal)])

    def _report(
        self,
        journal: JournalStream,
        words: Callable[[float, int | None, str], Alert],
        idle: float,
    ) -> None:
        alert = words(idle, journal.index.last_step, socket.gethostname())
        self._alerts += 1
        self._print(alert.text)
        with contextlib.suppress(FileNotFoundError):
            jobs.write_stall(journal.path, StallRecord(self._alerts, *alert), self._machine)


# The uploader process. It uploads what its trainer writes, and finishes the runs if that dies.

# How old the trainer's `stats()` may be. It is also how late its death is noticed, if a child of
# it keeps the socket open.
_POLL_SECONDS = 0.25
_DEATH_POLL_SECONDS = 0.01
# A large process takes a while to die. After this long it has only closed its socket, as by `exec`.
_DEATH_SECONDS = 15
# For the kernel to end this process and its core, so that all of it fits in the time allowed.
_EXIT_SECONDS = 1


class _Assignment:
    """One request, and its upload if it has one."""

    def __init__(self, uploader_process: "_UploaderMain", key: int, request: UploadRequest) -> None:
        self.request = request
        self.reporter = UploaderReporter(request, lambda line: uploader_process.send(key, line))
        self.upload: UploadThread | None = None
        self.has_ended = Flag()
        self.last_status: UploadStatus | None = None
        self._uploader_process = uploader_process

    def take(self, request: UploadRequest) -> None:
        self.request = request
        if self.upload is None and request.kind is RequestKind.UPLOAD and request.command.streams:
            self._uploader_process.become(request.setup.trainer)
            self.upload = UploadThread(self._open_client, self.reporter, self._on_change)
        if self.upload:
            self.upload.send(request.command)

    def stop(self) -> None:
        if self.upload:
            self.upload.send(dataclasses.replace(self.request.command, must_stop=True))

    def leave_trainers_core(self) -> None:
        """That has gone with the trainer. Wait until the upload has let go of the run."""
        if self.upload and self.request.setup.core:
            self.upload.send(UploadCommand(must_stop=True, confirm_by=0)).wait()

    def has_work_after_trainer(self) -> bool:
        kind, setup, command, _, reported_exits = self.request
        if kind is RequestKind.CHECK_EXIT:
            exits = reported_exits.items()
            return any(formats.true_exit_code(path) not in (None, code) for path, code in exits)
        is_unfinished = setup.core is not None or not self.has_ended.is_set
        return bool(command.streams) and not command.must_stop and is_unfinished

    def end(self, by: float) -> None:
        if self.has_ended.is_set:  # in the trainer's core, or with a status that was wrong
            self.upload, self.has_ended = None, Flag()
        request = self.request
        self.reporter.write_to_file_in(request.command.streams[0].log_folder)
        self.reporter.debug("the trainer has died, or has left the end of its run to this process")
        command = dataclasses.replace(request.command, end_by=by, needs_run=False, must_stop=False)
        if request.kind is not RequestKind.UPLOAD or request.setup.core:
            command = dataclasses.replace(command, was_started=True, confirm_by=None)
        setup = request.setup.with_own_wandb_core()
        self.take(request._replace(kind=RequestKind.UPLOAD, setup=setup, command=command))

    def clean_up(self) -> None:
        has_failed = self.upload and self.upload.status().state is not UploadPhase.CLOSED
        for stream in self.request.command.streams:
            if self.upload:
                run_choice.upload_orphaned_files(open_folder(stream.written_in))
            if not (stream.is_private and (has_failed or self.request.command.must_stop)):
                shutil.rmtree(stream.private_folder, ignore_errors=True)

    def _open_client(self) -> "Client":
        self._uploader_process.use_own_temporary_folder()
        self._uploader_process.use_core(self.request.setup.core)
        return open_client(self.request.setup, self.reporter, self._uploader_process.trainer.pid)

    def _on_change(self) -> None:
        self._uploader_process.send_statuses()
        if self.upload and self.upload.status().has_ended:
            self.has_ended.set()


class _UploaderMain:
    """The state of the process."""

    def __init__(self, pipe: Connection, trainer: ProcessId) -> None:
        self.trainer = trainer
        self.assignments: dict[int, _Assignment] = {}
        self._pipe = pipe
        self._withdrawn: list[_Assignment] = []  # whose uploads may have yet to end
        # A trainer that hangs reads nothing, and must not hold up the uploads.
        self._sender = Worker("reports", self._on_send_error)
        self._temporary_folder: str | None = None
        self._core: str | None = None  # the trainer's, if wandb is to use that
        self._core_lock = threading.Lock()
        self._next_sign_of_life_at = 0.0
        self._stall_watch = StallWatch(self._open_streams, self._print_in_job_output)

    def serve(self) -> None:
        """Return once the trainer has gone."""
        # A child that C code has forked still holds the pipe, so its end may never come.
        while self._pipe.poll(_POLL_SECONDS) or self.trainer.is_running():
            while self._pipe.poll():
                try:
                    requests = self._pipe.recv()
                except (EOFError, OSError):  # the trainer has closed its end
                    return
                if requests is None:  # it has no more work
                    return
                for key, request in requests.items():
                    self._take(key, request)
            self.send_statuses()

    def finish_runs(self) -> None:
        """Finish what the trainer has left, within `close_timeout` and the server's lag."""
        assignments = list(self.assignments.values())
        if not any(assignment.request.setup.outlives_trainer for assignment in assignments):
            return
        os.environ.update(assignments[-1].request.setup.trainer.environment)
        seconds = (
            max(assignment.request.setup.config.close_timeout for assignment in assignments)
            + server_lag()
        )
        deadline = THIS_MACHINE.uptime() + seconds - _EXIT_SECONDS
        _exit_after(seconds - _EXIT_SECONDS / 2)
        give_up_at = time.monotonic() + _DEATH_SECONDS
        while self.trainer.is_running() and time.monotonic() < give_up_at:
            time.sleep(_DEATH_POLL_SECONDS)
        unfinished = [
            assignment for assignment in assignments if assignment.has_work_after_trainer()
        ]
        for assignment in unfinished:
            assignment.leave_trainers_core()
        for assignment in unfinished:
            assignment.end(deadline)
        for assignment in unfinished:
            assignment.has_ended.wait()
        for assignment in assignments:
            assignment.clean_up()
        for assignment in unfinished:
            assignment.reporter.debug("the side process has finished")

    def send(self, key: int, content: UploadStatus | LogMessage | Exception) -> None:
        self._sender.put(lambda: self._pipe.send(UploadReport(key, content)))

    def send_statuses(self) -> None:
        if not self._sender.has_tasks_waiting():
            self._sender.put(self._send_statuses)

    def become(self, trainer: TrainerInfo) -> None:
        """wandb describes the process that it runs in, and takes its settings from there."""
        self._withdrawn = [
            assignment for assignment in self._withdrawn if not assignment.has_ended.is_set
        ]
        assignments = [*self.assignments.values(), *self._withdrawn]
        statuses = [assignment.upload.status() for assignment in assignments if assignment.upload]
        if all(status.has_delivered or status.has_ended for status in statuses):
            self._forget_last_trainer(trainer)
        os.environ.update(trainer.environment)
        with contextlib.suppress(OSError):
            os.chdir(trainer.folder)
        sys.argv = trainer.argv
        main = sys.modules["__main__"]
        main.__spec__ = ModuleSpec(trainer.main_module, None) if trainer.main_module else None
        if trainer.main_file:
            main.__file__ = trainer.main_file
        for secret in trainer.secrets:
            redact.remember(secret)

    def use_core(self, address: str | None) -> None:
        """Have wandb use the trainer's wandb-core, or with None its own. No upload uses another."""
        with self._core_lock:
            if address != self._core:
                _tear_down_wandb()
                os.environ.update({"WANDB_SERVICE": address} if address else {})
                self._core = address

    def use_own_temporary_folder(self) -> None:
        """Importing wandb makes folders that only an exit handler removes, and we run none."""
        if self._temporary_folder is None:
            self._temporary_folder = tempfile.tempdir = tempfile.mkdtemp(prefix="tbshim-")
        os.environ["TMPDIR"] = self._temporary_folder  # for wandb-core's socket

    def clean_up(self) -> None:
        for child in psutil.Process().children():  # wandb's core, which may be stuck
            with contextlib.suppress(psutil.Error):
                child.kill()
        mirror.clean_up_mirrors()
        if self._temporary_folder:
            shutil.rmtree(self._temporary_folder, ignore_errors=True)

    def _open_streams(self) -> list[TrainerStream]:
        commands = [assignment.request.command for assignment in self.assignments.copy().values()]
        return [
            stream for command in commands if command.end_by is None for stream in command.streams
        ]

    def _on_send_error(self, what: str, error: Exception) -> None:
        if not isinstance(error, OSError):  # which only says that the trainer has gone
            process_reporter().failure(what, error)

    def _print_in_job_output(self, text: str) -> None:
        """A trainer that holds the GIL prints nothing for us, so this writes where it would."""
        if not write_to_output_of(self.trainer.pid, f"tbshim: {text}\n"):
            for key in list(self.assignments)[:1]:
                self.send(key, LogMessage(text, is_debug=False))

    def _forget_last_trainer(self, trainer: TrainerInfo) -> None:
        _tear_down_wandb()  # it has read the variables as they were
        self._core = None
        for name in os.environ.keys() - trainer.environment.keys():
            del os.environ[name]

    def _take(self, key: int, request: UploadRequest | None) -> None:
        if request:
            assignment = self.assignments.get(key) or _Assignment(self, key, request)
            self.assignments[key] = assignment
            set_process_reporter(assignment.reporter)
            assignment.take(request)
            self._stall_watch.start()
        elif (assignment := self.assignments.pop(key)).upload:
            assignment.stop()
            self._withdrawn.append(assignment)

    def _send_statuses(self) -> None:
        if time.monotonic() >= self._next_sign_of_life_at:
            self._next_sign_of_life_at = time.monotonic() + 1
            self._pipe.send(None)
        for key, assignment in self.assignments.copy().items():
            if (
                assignment.upload
                and (status := assignment.upload.status()) != assignment.last_status
            ):
                assignment.last_status = status
                self._pipe.send(UploadReport(key, status))


def main() -> None:
    """The arguments are the socket's descriptor and the trainer's pid. This never returns."""
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    uploader_process = _UploaderMain(pipe, ProcessId.of(int(sys.argv[2])))
    leases.set_trainer_process(uploader_process.trainer)
    try:
        uploader_process.serve()
        uploader_process.finish_runs()
    except Exception:
        for assignment in uploader_process.assignments.values():
            for stream in assignment.request.command.streams[:1]:
                assignment.reporter.write_to_file_in(stream.log_folder)
                assignment.reporter.debug(f"the side process has failed:\n{traceback.format_exc()}")
    finally:
        try:
            uploader_process.clean_up()
        finally:
            os._exit(0)  # wandb's exit handler has no time limit


def _tear_down_wandb() -> None:
    if sdk := sys.modules.get("tbshim._wandb.sdk"):
        sdk.tear_down()


def _exit_after(seconds: float) -> None:
    """Have the kernel end this process by then, whatever it is stuck in."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, max(0.001, seconds))  # 0 would turn the timer off
