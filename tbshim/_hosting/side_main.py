"""The side process. It uploads what its trainer writes, and finishes the runs if that dies."""

import contextlib
import dataclasses
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import psutil

from tbshim._base import redact
from tbshim._base.reporter import process_reporter, set_process_reporter
from tbshim._base.threads.worker import Flag, Worker
from tbshim._folder import leases
from tbshim._folder.storage import formats, mirror
from tbshim._folder.storage.locations import open_folder
from tbshim._folder.storage.machine import THIS_MACHINE
from tbshim._folder.storage.processes import ProcessId
from tbshim._hosting.clients import open_client
from tbshim._hosting.messages import Line, Report, Request, Role, Trainer
from tbshim._hosting.side_log import SideReporter, write_to_output_of
from tbshim._hosting.stall_watch import StallWatch
from tbshim._settings.defaults import server_lag
from tbshim._upload.choose import acquire
from tbshim._upload.live.upload_thread import UploadThread
from tbshim._upload.orders import Order, OwnStream, Status, UploadState

if TYPE_CHECKING:
    from tbshim._upload.protocols import Client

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

    def __init__(self, side: "_Side", key: int, request: Request) -> None:
        self.request = request
        self.reporter = SideReporter(request, lambda line: side.send(key, line))
        self.upload: UploadThread | None = None
        self.has_ended = Flag()
        self.last_status: Status | None = None
        self._side = side

    def take(self, request: Request) -> None:
        self.request = request
        if self.upload is None and request.role is Role.UPLOAD and request.order.streams:
            self._side.become(request.setup.trainer)
            self.upload = UploadThread(self._open_client, self.reporter, self._on_change)
        if self.upload:
            self.upload.give(request.order)

    def stop(self) -> None:
        if self.upload:
            self.upload.give(dataclasses.replace(self.request.order, must_stop=True))

    def leave_trainers_core(self) -> None:
        """That has gone with the trainer. Wait until the upload has let go of the run."""
        if self.upload and self.request.setup.core:
            self.upload.give(Order(must_stop=True, confirm_by=0)).wait()

    def has_work_after_trainer(self) -> bool:
        role, setup, order, _, reported_exits = self.request
        if role is Role.CHECK_EXIT:
            exits = reported_exits.items()
            return any(formats.true_exit_code(path) not in (None, code) for path, code in exits)
        is_unfinished = setup.core is not None or not self.has_ended.is_set
        return bool(order.streams) and not order.must_stop and is_unfinished

    def end(self, by: float) -> None:
        if self.has_ended.is_set:  # in the trainer's core, or with a status that was wrong
            self.upload, self.has_ended = None, Flag()
        request = self.request
        self.reporter.write_to_file_in(request.order.streams[0].log_folder)
        self.reporter.debug("the trainer has died, or has left the end of its run to this process")
        order = dataclasses.replace(request.order, end_by=by, needs_run=False, must_stop=False)
        if request.role is not Role.UPLOAD or request.setup.core:
            order = dataclasses.replace(order, was_started=True, confirm_by=None)
        setup = request.setup.with_own_core()
        self.take(request._replace(role=Role.UPLOAD, setup=setup, order=order))

    def clear_up(self) -> None:
        has_failed = self.upload and self.upload.status().state is not UploadState.CLOSED
        for stream in self.request.order.streams:
            if self.upload:
                acquire.upload_leftovers(open_folder(stream.written_in))
            if not (stream.is_private and (has_failed or self.request.order.must_stop)):
                shutil.rmtree(stream.private_folder, ignore_errors=True)

    def _open_client(self) -> "Client":
        self._side.use_own_temporary_folder()
        self._side.use_core(self.request.setup.core)
        return open_client(self.request.setup, self.reporter, self._side.trainer.pid)

    def _on_change(self) -> None:
        self._side.send_statuses()
        if self.upload and self.upload.status().has_ended:
            self.has_ended.set()


class _Side:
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
        self._stall_watch = StallWatch(self._open_streams, self._say_in_jobs_output)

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
            assignment.clear_up()
        for assignment in unfinished:
            assignment.reporter.debug("the side process has finished")

    def send(self, key: int, content: Status | Line | Exception) -> None:
        self._sender.put(lambda: self._pipe.send(Report(key, content)))

    def send_statuses(self) -> None:
        if not self._sender.has_tasks_waiting():
            self._sender.put(self._send_statuses)

    def become(self, trainer: Trainer) -> None:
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

    def clear_up(self) -> None:
        for child in psutil.Process().children():  # wandb's core, which may be stuck
            with contextlib.suppress(psutil.Error):
                child.kill()
        mirror.clear_away()
        if self._temporary_folder:
            shutil.rmtree(self._temporary_folder, ignore_errors=True)

    def _open_streams(self) -> list[OwnStream]:
        orders = [assignment.request.order for assignment in self.assignments.copy().values()]
        return [stream for order in orders if order.end_by is None for stream in order.streams]

    def _on_send_error(self, what: str, error: Exception) -> None:
        if not isinstance(error, OSError):  # which only says that the trainer has gone
            process_reporter().failure(what, error)

    def _say_in_jobs_output(self, text: str) -> None:
        """A trainer that holds the GIL prints nothing for us, so this writes where it would."""
        if not write_to_output_of(self.trainer.pid, f"tbshim: {text}\n"):
            for key in list(self.assignments)[:1]:
                self.send(key, Line(text, is_debug=False))

    def _forget_last_trainer(self, trainer: Trainer) -> None:
        _tear_down_wandb()  # it has read the variables as they were
        self._core = None
        for name in os.environ.keys() - trainer.environment.keys():
            del os.environ[name]

    def _take(self, key: int, request: Request | None) -> None:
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
                self._pipe.send(Report(key, status))


def main() -> None:
    """The arguments are the socket's descriptor and the trainer's pid. This never returns."""
    pipe = Connection(int(sys.argv[1]))
    os.set_inheritable(pipe.fileno(), False)
    side = _Side(pipe, ProcessId.of(int(sys.argv[2])))
    leases.hold_on_behalf_of(side.trainer)
    try:
        side.serve()
        side.finish_runs()
    except Exception:
        for assignment in side.assignments.values():
            for stream in assignment.request.order.streams[:1]:
                assignment.reporter.write_to_file_in(stream.log_folder)
                assignment.reporter.debug(f"the side process has failed:\n{traceback.format_exc()}")
    finally:
        try:
            side.clear_up()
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
