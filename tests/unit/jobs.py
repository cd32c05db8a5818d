"""Writers, uploaders and commands, built from tbshim's own parts without torch or wandb."""

import contextlib
import dataclasses
import fnmatch
import itertools
import math
import os
import secrets
import shutil
import signal
import time
import types
from typing import NamedTuple
from unittest import mock

import pytest
from simulated import SimulatedMachine
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb

from tbshim.__main__ import main
from tbshim._base.records import CallKind, Calls
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._cli.output import Progress
from tbshim._cli.rebuild import Rebuilder, RebuildRequest
from tbshim._cli.run_status import statuses_in
from tbshim._cli.run_upload import UploadPlan
from tbshim._cli.survey import Selection, survey_all
from tbshim._cli.sync import Sync
from tbshim._folder import record_kinds as kinds
from tbshim._folder.event_encoding import file_header
from tbshim._folder.event_files import frame, this_origin
from tbshim._folder.log_folder import open_folder
from tbshim._folder.machine import THIS_MACHINE
from tbshim._folder.state_file import RecordFile
from tbshim._reading.journal_stream import LiveStream
from tbshim._runs.protocols import (
    StopSignals,
    TrainerStream,
    UploadCommand,
    UploadPhase,
    UploadPolicy,
    UploadStopped,
)
from tbshim._runs.registry import registry_for
from tbshim._runs.run_lease import RunLease
from tbshim._settings.config import WandBConfig
from tbshim._upload import readback
from tbshim._upload.claim import WriterClaim
from tbshim._upload.leader import Leader
from tbshim._upload.readback import Deadline
from tbshim._upload.upload_thread import UploadThread
from tbshim._writer.appender import Appender
from tbshim._writer.recorder import Recorder, StreamHeader


class RecordingReporter(Reporter):
    """Keeps the warnings."""

    def __init__(self):
        super().__init__()
        self.lines = []

    def warn(self, message):
        self.lines.append(message)

    def warned(self, text=""):
        return [line for line in self.lines if text in line]


class Job:
    """A training process with one writer. Given `wandb`, it also has a live uploader."""

    def __init__(
        self, logs, wandb=None, policy=None, config=None, machine=None, client=None, **settings
    ):
        self.machine = machine or (wandb.machine() if wandb else THIS_MACHINE)
        self.folder, self.reporter = open_folder(logs, self.machine), RecordingReporter()
        self._wandb, self.client = wandb, client
        writer_id = secrets.token_hex(4)
        mode = "online" if wandb else "disabled"
        settings = {"mode": mode, "process": writer_id, "default_name": logs.name} | settings
        settings |= {"job": writer_id, "folder": str(logs), "origin": this_origin()}
        self._appender = Appender(self.folder, writer_id, "", 120, self.reporter)
        header = StreamHeader(settings, config or {})
        self._recorder = Recorder(
            writer_id, header, self._appender, lambda _: None, self.reporter, self.machine.time
        )
        self._record(CallKind.NEW_FILE, "", None, 0)
        self.flush()  # as the constructor does
        self.stream, self.counts = self._recorder.open_stream(), self._recorder.counts
        self.own = TrainerStream(self.stream.name, self.folder.path, self._appender.private_folder)
        self._live = LiveStream(self.own)
        self.counts.deliveries[self.own.name] = self.delivery = self._live.delivery
        self.signals, self.uploader = StopSignals(), None
        if wandb:
            self.journal(kinds.Settings({"has_run": True})), self.flush()
            self._policy = policy or UploadPolicy(idle_seconds=3600)
            self._claim = WriterClaim(self.folder, self.own, Flag(), self.reporter)
            self.try_to_lead()

    def try_to_lead(self, takes_over=False):
        """Give the job an uploader, unless another process leads the run."""
        if lease := self._claim.try_to_lead():
            self.client = self.client or self._wandb.client(machine=self.machine)
            streams = [self._live]
            policy = dataclasses.replace(self._policy, takes_over=takes_over)
            self._leader = Leader(lease, self._claim, streams, self.client, policy, self.signals)
            self._leader.begin()
            self.uploader = self._leader.uploader

    def _lead_if_undecided(self):
        if self._wandb and self._claim.home is None:
            self.try_to_lead()
        return self

    def _release(self):
        self._leader.release(), self._claim.release()

    @property
    def run_id(self):
        return self.uploader.record.id

    def scalar(self, tag, value, step, subfolder=""):
        self._record(CallKind.SCALAR, tag, value, step, subfolder)

    def train(self, steps):
        for step in steps:
            self.scalar("loss", step / 4, step)
        return self

    def text(self, tag, text, step):
        event = Event(summary=text_pb(tag, text), wall_time=time.time())
        self._record(CallKind.EVENT, tag, event, step)

    def purge(self, step):
        """Write the event that the constructor writes for `purge_step`."""
        event = Event(session_log=SessionLog(status=SessionLog.START), wall_time=time.time())
        self._record(CallKind.EVENT, "", event, step)
        return self

    def journal(self, record):
        self._record(CallKind.RECORD, "", record, 0)

    def wandb_log(self, values, step=None, commit=None):
        self.journal(kinds.LogCall(values, step, commit))

    def flush(self):
        self._recorder.publish()
        self._appender.flush(done := Flag())
        assert done.wait(30)
        return self

    def sync_once(self):
        if self.flush()._lead_if_undecided().uploader:
            self.uploader.sync_once()
        return self

    def drain(self):
        if self.flush()._lead_if_undecided().uploader:
            self.uploader.drain()
        return self

    def confirm(self):
        """Let time pass until the monitor has asked the server."""
        self._wandb.clock.advance(35)
        return self

    def deliver(self):
        """Send every row, let all arrive, and have that confirmed."""
        self.drain().client.upload()
        return self.confirm()

    def close(self, exit_code=0):
        self.journal(kinds.End(exit_code=exit_code, time=self.machine.time()))
        self.flush()._lead_if_undecided()
        if self.uploader:
            self.signals.shutdown.set()
            self._live.has_writer = False
            try:
                self._leader.finish()
            except UploadStopped:
                self.uploader.abandon()
                raise
            finally:
                self._release()
            self.uploader.confirm()
        return self

    def kill(self):
        """End the job abruptly. Its leases are released, as if they had expired."""
        self.flush()
        if isinstance(self.machine, SimulatedMachine):
            self.machine.kill()
            return self
        self._appender._journal.lease.release()
        if self.uploader:
            self._release()
        return self

    def scalars(self, points):
        """Record (tag, value, step) triples as one batch."""
        tags, values, steps = map(list, zip(*points, strict=True))
        calls = Calls(CallKind.SCALAR, "", tags, values, steps, [time.time()] * len(tags))
        self._recorder.record(calls, to_wandb=True, media_bytes=0)

    def _record(self, kind, tag, value, step, subfolder=""):
        calls = Calls(kind, subfolder, [tag], [value], [step], [time.time()])
        self._recorder.record(calls, to_wandb=True, media_bytes=0)


class ScriptJob(Job):
    """A job whose script calls `wandb.init` as soon as it can have the run to itself.

    Its uploader is a process of its own, on `uploader_process`, and is replaced if it dies.
    """

    core = uploader_process = None

    def try_to_lead(self, takes_over=False):
        if self.core is None and not self._init():
            return
        self.uploader_process = self._wandb.machine(host=self.machine.host())
        self.machine.children.append(self.uploader_process)
        folder = open_folder(self.folder.path, self.uploader_process)
        with (registry := registry_for(folder)).editing() as runs:
            (record,) = (run for run in runs if run.id == self._claim.home.record.id)
            lease = RunLease(
                folder, registry, record, self.reporter, writer_file=self._claim.home.writer_file
            )
        self.client = self.core.attach(self.uploader_process)
        policy = dataclasses.replace(self._policy, takes_over=True)
        self._leader = Leader(lease, self._claim, [self._live], self.client, policy, self.signals)
        self._leader.begin()
        self.uploader = self._leader.uploader

    def close(self, exit_code=0):
        super().close(exit_code)
        if self.core:
            self.core.script_finish()
        return self

    def _init(self):
        if self._wandb.is_down or not (lease := self._claim.try_to_lead()):
            return False
        home = self._claim.home
        if self.own.name in home.record.streams.undecided or not self._claim.request_leadership():
            return lease.release()
        lease.release()
        upload_state = home.registry.upload_state_of(home.record)
        deadline = Deadline.until(Flag(), self.machine)
        readback.confirm_rows(home.registry, home.record, upload_state, self._wandb, deadline)
        self.core = self._wandb.init(home.record.id, self.machine)
        return True


class LiveJob(Job):
    """As `Job`, but with an upload thread, which may also be a follower of another's."""

    def __init__(self, logs, wandb, **settings):
        super().__init__(logs, mode="online", **settings)
        self._server = wandb
        self.client = wandb.client()
        self.upload = UploadThread(lambda: self.client, self.reporter, bool, wandb.machine())
        self._command = UploadCommand()
        self.journal(kinds.Settings({"has_run": True, "has_second_step": True}))
        self.flush().command(streams=(self.own,))
        wait_until(
            lambda: self.upload.status().state is not UploadPhase.CONNECTING or self._is_waiting()
        )

    def _is_waiting(self):
        """Return whether the run is undecided, or is live in another folder."""
        asked = self.upload._worker.put()
        claim = self.upload._claim
        return asked.wait(30) and claim and (claim.home is None or self.reporter.warned("wait"))

    @property
    def run_id(self):
        return self.upload.status().run_names["run_id"]

    @property
    def is_leader(self):
        status = self.upload.status()
        return status.state is UploadPhase.RUNNING and not status.is_follower

    def command(self, **changes):
        self._command = dataclasses.replace(self._command, **changes)
        self.upload.send(self._command)

    def log(self, tag, steps, is_decided=True):
        for step in steps:
            self.scalar(tag, step / 4, step)
        self.journal(kinds.Send())
        self.flush()
        if is_decided:
            self._server.let_time_fly_until(lambda: self.upload._claim.home)
        return self

    def request_leadership(self):
        self.command(needs_run=True)
        wait_until(lambda: self.is_leader and self.upload._claim.has_requested_lead)
        return self

    def close(self, exit_code=0):
        super().close(exit_code).command(end_by=math.inf)
        self._server.let_time_fly_until(lambda: self.upload.status().has_ended)
        return self

    def kill(self):
        super().kill()
        assert self.upload._worker.put(lambda: self.upload._stop(UploadPhase.FAILED)).wait(30)
        return self


def losses(steps, tag="loss"):
    """Return the points that `Job.train` logs."""
    return [(tag, step, step / 4) for step in steps]


def scalar_event(tag, value, step, walltime=None):
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
    return Event(summary=summary, step=step, wall_time=walltime or time.time())


def write_plain_file(folder, events, name="a"):
    """Write an event file without a journal. `events` may be steps, for a loss at each."""
    folder.mkdir(parents=True, exist_ok=True)
    events = [e if isinstance(e, Event) else scalar_event("loss", e / 4, e) for e in events]
    path = folder / f"events.out.tfevents.{name}"
    with path.open("ab") as file:
        file.write(b"" if file.tell() else file_header())
        file.writelines(frame(event.SerializeToString()) for event in events)
    return path


def copy_folder(source, target):
    """Copy a folder. Like rsync, skip a temporary file that is gone since the listing."""

    def copy_file(*paths):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy2(*paths)

    return shutil.copytree(source, target, copy_function=copy_file)


class Record(NamedTuple):
    """A record of a folder's shared state, or of an uploader's own file."""

    file: RecordFile
    name: str

    def read_bytes(self):
        return self.file.read(self.name)

    def write_bytes(self, content):
        self.file.write({self.name: content})

    def unlink(self):
        self.write_bytes(None)


def records(folder, pattern):
    files = map(RecordFile, (*folder.glob("tbshim-*.lease"), *folder.glob("tbshim.state")))
    return [Record(file, name) for file in files for name in fnmatch.filter(file.names(), pattern)]


def remove_records(folder, pattern):
    for record in records(folder, pattern):
        record.unlink()


class SyncCommand(Sync):
    """`tbshim sync` without its output. `settings` are its flags."""

    def __init__(self, logs, wandb, follows=False, verifies=False, machine=None, **settings):
        self.reporter = RecordingReporter()
        self.machine = machine or wandb.machine()
        self.root, self.selection = open_folder(logs, self.machine), Selection()
        access = types.SimpleNamespace(project=None, entity=None, server=wandb)
        access.is_offline = wandb.is_offline
        access.client = lambda *_: wandb.client(machine=self.machine)
        plan = UploadPlan(self.reporter, WandBConfig(**settings), follows, verifies)
        super().__init__(plan, access)

    def search(self):
        return survey_all([self.root], self.selection)

    def __call__(self, on_progress=lambda file_bytes: None):
        self._plan.progress.advance = lambda folder, size, is_work: on_progress(size)
        self.outcomes = self.run(self.search(), self.search)
        self.has_failed = any(outcome.has_failed for outcome in self.outcomes)
        return self


def sync(logs, wandb, fails=False, **settings):
    command = SyncCommand(logs, wandb, **settings)()
    assert command.has_failed == fails, command.reporter.lines
    return command


def statuses(logs, server=None):
    """Return each run's status. With a server, this is `tbshim status --verify`."""
    problems = []
    root = open_folder(logs, server.machine() if server else THIS_MACHINE)
    folders = survey_all([root], Selection(), with_live_streams=True)
    found = [run for folder in folders for run in statuses_in(folder, server, problems.append)]
    assert not problems, problems
    return found


def status(logs, server=None):
    """Return each run's state, points, and points that are missing or in flight."""
    return [(run.state, run.points, run.missing + run.in_flight) for run in statuses(logs, server)]


def command(capsys, *arguments):
    """Run `tbshim ARGUMENTS`, and return its exit code and all that it printed."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with pytest.raises(SystemExit) as ending, mock.patch.dict(os.environ):
        main(list(map(str, arguments)))
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return ending.value.code, "".join(capsys.readouterr())


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)


def rebuild(logs, wandb, stop_after=None, **request):
    """`tbshim rebuild`. Return its new run in W&B; `stop_after` so many batches interrupts it."""
    root = open_folder(logs, wandb.machine())
    rebuilder = Rebuilder(root, RebuildRequest(**request), RecordingReporter())
    batches = itertools.count(1)

    def advance(progress, *arguments, **options):
        if progress._label == "uploading" and next(batches) == stop_after:
            rebuilder.stop()

    with mock.patch.object(Progress, "advance", advance), contextlib.redirect_stdout(None):
        new = rebuilder.run(wandb)
    assert rebuilder.outcome.has_failed == rebuilder.outcome.was_interrupted
    return wandb.runs[new.id]
