"""The uploader process: uploads for its trainer, detects stalls, and ends runs after a crash."""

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
from collections import deque
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from tbshim._base import redact, reporter
from tbshim._base.threads import Flag, Worker
from tbshim._folder import formats, leases, mirror
from tbshim._folder.log_folder import open_folder
from tbshim._folder.machine import THIS_MACHINE, Machine, ProcessId, has_room
from tbshim._reading import journal_stream
from tbshim._reading.journal_stream import JournalStream
from tbshim._runs import jobs, protocols
from tbshim._runs.protocols import Client, TrainerStream, UploadCommand, UploadPhase, UploadStatus
from tbshim._runs.registry import UnreadableRegistry, registry_for
from tbshim._settings.defaults import server_lag
from tbshim._upload import run_choice
from tbshim._upload.upload_thread import UploadThread
from tbshim._uploader_process import messages
from tbshim._uploader_process.messages import LogMessage, Report, RequestKind, UploadRequest

# How old the trainer's `stats()` may be. It is also how late the trainer's death is noticed, if a
# child of the trainer keeps the pipe open.
_POLL_SECONDS = 0.25
_DEATH_POLL_SECONDS = 0.01
# A large process takes a while to die. After this long it has only closed the pipe, as by `exec`.
_DEATH_SECONDS = 15
# Kept back from the time allowed, for the kernel to end this process and its wandb-core.
_EXIT_SECONDS = 1
# A few thousand messages, which is many restarts. Past this size, the older half is removed.
_MAX_LOG_BYTES = 256 * 1024
_STALL_POLL_SECONDS = 2
# While a pause is long, but not yet a stall, the run's jobs are read at most this often.
_STALL_CHECK_SECONDS = 60


def main() -> None:
    """Run the process, and exit. Its arguments are the pipe's descriptor and the trainer's pid."""
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    service = _UploadService(pipe, ProcessId.of(int(sys.argv[2])))
    leases.set_trainer_process(service.trainer)
    try:
        service.serve()
        service.finish_runs()
    except Exception:
        for upload in service.uploads.values():
            if upload.request.command.streams:
                upload.log_to_file(f"the uploader process has failed:\n{traceback.format_exc()}")
    finally:
        try:
            service.clean_up()
        finally:
            os._exit(0)  # wandb's exit handler has no time limit


class _UploadService:
    """Carries out the trainer's requests, and owns the state that the whole process shares."""

    def __init__(self, pipe: Connection, trainer: ProcessId) -> None:
        self.trainer = trainer
        self.uploads: dict[int, _Upload] = {}
        self._pipe = pipe
        self._withdrawn: list[_Upload] = []  # their threads may still be running
        # A trainer that hangs reads nothing, and must not block the uploads.
        self._sender = Worker("reports", _report_send_error)
        self._temporary_folder: str | None = None
        self._core: str | None = None  # the trainer's wandb-core, if wandb is using that
        self._core_lock = threading.Lock()
        self._next_heartbeat_at = 0.0
        self._unsent: deque[tuple[int, Report]] = deque()
        self._stall_watch = StallWatch(self._open_streams, self._print_in_job_output)

    def serve(self) -> None:
        """Handle requests until the trainer has gone, or has no more work."""
        # A child that C code has forked still holds the pipe, so the pipe may never close.
        while self._pipe.poll(_POLL_SECONDS) or self.trainer.is_running():
            while self._pipe.poll():
                try:
                    requests = self._pipe.recv()
                except (EOFError, OSError):
                    return
                if requests is None:
                    return
                for key, request in requests.items():
                    self._handle(key, request)
            self.send_statuses()

    def finish_runs(self) -> None:
        """Finish what the trainer has left, within `close_timeout` plus the server's lag."""
        uploads = list(self.uploads.values())
        setups = [upload.request.setup for upload in uploads]
        if not any(setup.outlives_trainer for setup in setups):
            return
        os.environ.update(setups[-1].trainer.environment)
        seconds = max(setup.config.close_timeout for setup in setups) + server_lag()
        deadline = THIS_MACHINE.uptime() + seconds - _EXIT_SECONDS
        # The kernel ends this process in time, even if it is stuck. 0 would turn the timer off.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.setitimer(signal.ITIMER_REAL, max(0.001, seconds - _EXIT_SECONDS / 2))
        give_up_at = time.monotonic() + _DEATH_SECONDS
        while self.trainer.is_running() and time.monotonic() < give_up_at:
            time.sleep(_DEATH_POLL_SECONDS)
        unfinished = [upload for upload in uploads if upload.has_work_after_trainer()]
        for upload in unfinished:
            if upload.thread and upload.request.setup.core:  # that wandb-core has died too
                upload.thread.send(UploadCommand(must_stop=True, confirm_by=0)).wait()
        for upload in unfinished:
            upload.end(deadline)
        for upload in unfinished:
            upload.has_ended.wait()
        for upload in uploads:
            upload.clean_up()
        for upload in unfinished:
            upload.log_to_file("the uploader process has finished")

    def clean_up(self) -> None:
        """Kill wandb-core, which may be stuck, and remove this process's temporary files."""
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                child.kill()
        mirror.clean_up_mirrors()
        if self._temporary_folder:
            shutil.rmtree(self._temporary_folder, ignore_errors=True)

    def send(self, key: int, report: Report) -> None:
        self._unsent.append((key, report))
        self.send_statuses()

    def send_statuses(self) -> None:
        """Send the heartbeat, the messages and each changed status, in the background."""
        if not self._sender.has_tasks_waiting():
            self._sender.put(self._send_statuses)

    def imitate(self, trainer: messages.TrainerInfo) -> None:
        """Copy the trainer's variables, folder and command line, since wandb reads them here."""
        self._withdrawn = [upload for upload in self._withdrawn if not upload.has_ended.is_set]
        uploads = [*self.uploads.values(), *self._withdrawn]
        statuses = [upload.thread.status() for upload in uploads if upload.thread]
        if all(status.has_delivered or status.has_ended for status in statuses):
            self._restart_wandb(core=None)  # it has read the earlier variables
            for name in os.environ.keys() - trainer.environment.keys():
                del os.environ[name]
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

    def prepare_wandb(self, core: str | None) -> None:
        """Make wandb use the trainer's wandb-core at that address, or with None its own."""
        with self._core_lock:
            # Importing wandb makes folders that only an exit handler removes, and we run none.
            if self._temporary_folder is None:
                self._temporary_folder = tempfile.tempdir = tempfile.mkdtemp(prefix="tbshim-")
            os.environ["TMPDIR"] = self._temporary_folder  # for wandb-core's socket
            if core != self._core:  # the trainer has made sure that no upload uses the old one
                self._restart_wandb(core)

    def _restart_wandb(self, core: str | None) -> None:
        if sdk := sys.modules.get("tbshim._wandb.sdk"):
            sdk.tear_down()
        if core:
            os.environ["WANDB_SERVICE"] = core
        self._core = core

    def _handle(self, key: int, request: UploadRequest | None) -> None:
        if request:
            if key not in self.uploads:
                self.uploads[key] = _Upload(self, key, request)
            reporter.set_process_reporter(self.uploads[key].reporter)
            self.uploads[key].update(request)
            self._stall_watch.start()
        elif (upload := self.uploads.pop(key)).thread:
            upload.thread.send(dataclasses.replace(upload.request.command, must_stop=True))
            self._withdrawn.append(upload)

    def _send_statuses(self) -> None:
        if time.monotonic() >= self._next_heartbeat_at:
            self._next_heartbeat_at = time.monotonic() + 1
            self._pipe.send(None)
        for key, upload in self.uploads.copy().items():
            if upload.thread and (status := upload.thread.status()) != upload.last_status:
                upload.last_status = status
                # Behind the warnings so far: the trainer takes none after an upload's last status.
                self._unsent.append((key, status))
        while self._unsent:
            self._pipe.send(self._unsent.popleft())

    def _open_streams(self) -> list[TrainerStream]:
        commands = [upload.request.command for upload in self.uploads.copy().values()]
        return [s for command in commands if command.end_by is None for s in command.streams]

    def _print_in_job_output(self, text: str) -> None:
        """Print a warning for the trainer, which cannot do so itself if it is stuck in C code."""
        if not write_to_output_of(self.trainer.pid, f"tbshim: {text}\n"):
            for key in list(self.uploads)[:1]:
                self.send(key, LogMessage(text))


class _Upload:
    """The trainer's latest request for one run, and the thread that carries it out."""

    def __init__(self, service: _UploadService, key: int, request: UploadRequest) -> None:
        self.request = request
        self.reporter = _UploadReporter(request, lambda report: service.send(key, report))
        self.thread: UploadThread | None = None
        self.has_ended = Flag()
        self.last_status: UploadStatus | None = None
        self._service = service

    def update(self, request: UploadRequest) -> None:
        """Pass a request to the thread, which is started once there is a stream to upload."""
        self.request = request
        if self.thread is None and request.kind is RequestKind.UPLOAD and request.command.streams:
            self._service.imitate(request.setup.trainer)
            self.thread = UploadThread(self._open_client, self.reporter, self._on_change)
        if self.thread:
            self.thread.send(request.command)

    def has_work_after_trainer(self) -> bool:
        """Return whether the run is unfinished, or has the wrong exit status."""
        kind, setup, command, _, reported_exits = self.request
        if kind is RequestKind.CHECK_EXIT:
            exits = reported_exits.items()
            return any(formats.true_exit_code(path) not in (None, code) for path, code in exits)
        is_unfinished = setup.core is not None or not self.has_ended.is_set
        return bool(command.streams) and not command.must_stop and is_unfinished

    def end(self, deadline: float) -> None:
        """Begin to upload the rest and to end the run, now that the trainer has gone."""
        if self.has_ended.is_set:  # in the trainer's wandb-core, or with the wrong exit status
            self.thread, self.has_ended = None, Flag()
        self.log_to_file("the trainer has died, or has left the end of its run to this process")
        kind, setup, command, _, _ = self.request
        command = dataclasses.replace(command, end_by=deadline, needs_run=False, must_stop=False)
        if kind is not RequestKind.UPLOAD or setup.core:
            command = dataclasses.replace(command, was_started=True, confirm_by=None)
        setup = setup.with_own_wandb_core()
        self.update(self.request._replace(kind=RequestKind.UPLOAD, setup=setup, command=command))

    def clean_up(self) -> None:
        """Remove the private folders, except those with points that W&B may lack."""
        has_failed = self.thread and self.thread.status().state is not UploadPhase.CLOSED
        for stream in self.request.command.streams:
            if self.thread:
                run_choice.upload_orphaned_files(open_folder(stream.written_in))
            if not (stream.is_private and (has_failed or self.request.command.must_stop)):
                shutil.rmtree(stream.private_folder, ignore_errors=True)

    def log_to_file(self, message: str) -> None:
        """Write this message, and all later ones, to the uploader's log in the log folder."""
        self.reporter.file = self.request.command.streams[0].log_folder / formats.UPLOADER_LOG
        self.reporter.debug(message)

    def _open_client(self) -> Client:
        """Return the upload's client. Raises UploadStopped or one of its subclasses."""
        setup = self.request.setup
        self._service.prepare_wandb(setup.core)
        messages.import_wandb(to_share=setup.core is not None)
        from tbshim._wandb.client import WandbClient
        from tbshim._wandb.options import NO_METADATA, options_for

        try:
            options = options_for(setup.config, self.reporter, setup.session_options)
        except ValueError as error:
            raise protocols.UploadStopped(str(error)) from None
        options |= {"x_stats_pid": self._service.trainer.pid, "silent": True}
        if setup.script_options is not None:  # the script has described the run
            options |= setup.script_options | NO_METADATA
        if setup.core and setup.trainer.has_secret_in_metadata:
            options["x_disable_meta"] = True
        is_for_script = setup.core is not None
        return WandbClient(options, self.reporter, handle=setup.handle, is_for_script=is_for_script)

    def _on_change(self) -> None:
        self._service.send_statuses()
        if self.thread and self.thread.status().has_ended:
            self.has_ended.set()


class _UploadReporter(reporter.Reporter):
    """Sends an upload's messages to the trainer or, once `file` is set, appends them to that."""

    def __init__(self, request: UploadRequest, send: Callable[[Report], None]) -> None:
        super().__init__(hints_use_flags=request.setup.config._from_command_line)
        self.file: Path | None = None
        self._send = send
        self._sends_debug = request.wants_debug

    def defer_error(self, error: Exception) -> None:
        if not self.file:  # a built-in type, since another could make the trainer import wandb
            kind = next((k for k in (ValueError, OSError) if isinstance(error, k)), RuntimeError)
            self._send(kind(redact.scrub(str(error))))

    def warn(self, message: str) -> None:
        if self.file:
            self.debug(f"warning: {message}")
        else:
            self._send(LogMessage(message))

    def debug(self, message: str) -> None:
        if self.file:
            prefix = f"{time.strftime('%F %T')} pid {os.getpid()}"
            _append_to_log(self.file, f"{prefix} {redact.scrub(message)}\n")
        elif self._sends_debug:
            self._send(LogMessage(message, is_debug=True))


class StallWatch:
    """Detects that a trainer has stopped logging, and that it logs again, from its journals.

    It has its own thread, since the upload may be waiting for W&B. An alert is printed with `warn`,
    and written to a file from which the run's leader sends it.
    """

    def __init__(
        self,
        streams: Callable[[], Iterable[TrainerStream]],
        warn: Callable[[str], None],
        machine: Machine = THIS_MACHINE,
    ) -> None:
        self._streams = streams
        self._warn = warn
        self._machine = machine
        self._journals: dict[TrainerStream, JournalStream] = {}
        self._last_point_times: dict[TrainerStream, float | None] = {}
        self._logged_at = machine.uptime()  # by our clock, since the wall clock can be set
        self._polled_at = self._logged_at
        self._next_check_at = 0.0
        self._stalled: JournalStream | None = None  # the journal whose stall has been reported
        self._alerts = 0
        self._worker = Worker("stall watch", reporter.report_background_error, self._tick)

    def start(self) -> None:
        """Poll regularly, for as long as there are streams."""
        self._worker.put()

    def poll(self) -> None:
        """Read the journals, and report a stall or the end of one."""
        now = self._machine.uptime()
        idle = now - self._logged_at
        if self._has_new_points():
            stalled, self._stalled = self._stalled, None
            self._logged_at = self._next_check_at = now
            if stalled:
                self._report(stalled, jobs.recovered_alert, idle)
        elif self._stalled is None and now >= self._next_check_at:
            self._check_for_stall(idle)

    def _tick(self) -> float | None:
        delay = self._machine.uptime() - self._polled_at
        if delay > _STALL_CHECK_SECONDS:  # the whole job was suspended, or its disk hung
            self._logged_at += delay
        self._polled_at = self._machine.uptime()
        self.poll()
        return _STALL_POLL_SECONDS if self._journals else None

    def _has_new_points(self) -> bool:
        self._journals = {
            stream: self._journals.get(stream)
            or JournalStream(open_folder(stream.written_in, self._machine), stream.name)
            for stream in self._streams()
        }
        for journal in self._journals.values():
            journal.refresh()
            journal.has_writer = True
        previous = self._last_point_times
        self._last_point_times = {s: j.index.logged_at for s, j in self._journals.items()}
        return any(at != previous.get(stream) for stream, at in self._last_point_times.items())

    def _check_for_stall(self, idle: float) -> None:
        """Report a stall if the pause is too long for the writer that has logged the most."""
        for stream, journal in sorted(self._journals.items(), key=lambda item: -item[1].end):
            settings = journal.spec.settings
            shortest = settings.max_idle or jobs.MIN_IDLE_SECONDS
            if idle < shortest or journal.spec.end or settings.is_without_alerts:
                continue
            self._next_check_at = self._machine.uptime() + min(shortest, _STALL_CHECK_SECONDS)
            run_jobs = self._jobs_of(stream, journal)
            for facts in jobs.expected_to_log(run_jobs):
                if Path(facts.key).name != stream.name or not jobs.is_past_start(facts):
                    continue
                other_ranks_idle = self._machine.time() - jobs.others_logged_at(run_jobs, facts)
                is_too_long = min(idle, other_ranks_idle) >= jobs.idle_limit(run_jobs, facts)
                # On a full disk the journal is silent too, though the trainer logs.
                if is_too_long and has_room(stream.written_in):
                    self._stalled = journal
                    self._report(journal, jobs.stalled_alert, idle)
                return

    def _jobs_of(self, stream: TrainerStream, journal: JournalStream) -> jobs.RunJobs:
        """Return the jobs of a stream's run; only that stream's, if it has no run yet."""
        with contextlib.suppress(OSError, UnreadableRegistry, formats.NewerFormat):
            folder = open_folder(stream.log_folder, self._machine)
            registry = registry_for(folder)
            for run in reversed(registry.read()):
                if stream.name in (Path(name).name for name in run.streams.active):
                    return run_choice.read_jobs(folder, registry.folder.path, run)
        return jobs.RunJobs([journal_stream.facts_of_journal(stream.name, journal)])

    def _report(self, journal: JournalStream, make: Callable[..., jobs.Alert], idle: float) -> None:
        alert = make(idle, journal.index.last_step, socket.gethostname())
        self._alerts += 1
        self._warn(alert.text)
        with contextlib.suppress(FileNotFoundError):
            jobs.write_stall(journal.path, jobs.StallRecord(self._alerts, *alert), self._machine)


def write_to_output_of(pid: int, text: str) -> bool:
    """Write to another process's standard error, on Linux. Return whether the text will stay.

    The file is opened only now, because a copy that we kept open would keep a pipe from closing.
    """
    flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    try:
        with open(os.open(f"/proc/{pid}/fd/2", flags), "wb", buffering=0) as output:
            is_written = bool(output.write(text.encode()))
            if not output.seekable():
                return is_written
        # After `> log`, the process continues at its own offset, and overwrites this text.
        (descriptor,) = (file for file in psutil.Process(pid).open_files() if file.fd == 2)
        return bool(descriptor.flags & os.O_APPEND)
    except (OSError, ValueError, psutil.Error):
        return False


def _append_to_log(path: Path, text: str) -> None:
    """Append to the uploader's log, but never create it: if it is gone, so is the log folder."""
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDWR | os.O_APPEND), "a+b") as file:
        if file.tell() > _MAX_LOG_BYTES:
            file.seek(-_MAX_LOG_BYTES // 2, os.SEEK_END)
            newer_half = file.read().partition(b"\n")[2]
            file.truncate(0)
            file.write(newer_half)
        file.write(text.encode(errors="replace"))


def _report_send_error(what: str, error: Exception) -> None:
    if not isinstance(error, OSError):  # that only means that the trainer has gone
        reporter.process_reporter().failure(what, error)
