"""Decides whether a writer uses W&B, binds it to a run, and moves it to another."""

from __future__ import annotations

import functools
import sys
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from tbshim._base import redact
from tbshim._base.import_hooks import when_imported
from tbshim._base.reporter import Reporter, describe_error
from tbshim._base.threads import Flag
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import THIS_MACHINE
from tbshim._folder.record_kinds import Closed, End, LogCall, Settings, StreamSettings
from tbshim._runs.protocols import TrainerStream, UploadStopped, WandbUnusable
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import check_for_wandb
from tbshim._sharing.live_runs import LiveRun, process_runs, session_options
from tbshim._upload.claim import second_run_warning
from tbshim._uploader_process.messages import import_wandb
from tbshim._writer import process
from tbshim._writer.dispatch import dispatcher
from tbshim._writer.recorder import StreamHeader, settings_of_run

if TYPE_CHECKING:
    from tbshim._writer.session import Session


class WrittenStream(NamedTuple):
    """A writer's open stream, and the settings in its journal."""

    stream: TrainerStream
    settings: StreamSettings


class RunBinding:
    """Binds a writer to a run, from its first point for W&B until its stream ends.

    Hold `process.lock` to call `on_call`, `bind`, `suspend` and `unbind`. A signal handler may log
    between any two of their lines.
    """

    def __init__(self, session: Session, config: WandBConfig, header: StreamHeader) -> None:
        self.session = session
        self.folder = session.folder
        self.reporter = session.reporter
        self.queue = session.queue
        self.config = config
        self.header = header
        names = {name: getattr(config, name) for name in ("project", "entity", "run_id")}
        names["slot"] = header.settings.get("slot")
        # The run that the script's code asks for. Environment variables do not count here.
        self.names = {name: value for name, value in names.items() if value}
        self.uses_wandb = config.mode != "disabled"
        self.may_share = config.uploader != "process"  # its run with the script's own wandb calls
        self.is_bound = False
        self.has_been_bound = False
        self.has_script_finished_run = False
        self.wants_run = False  # a call for W&B has come since the writer was last unbound
        self.run: LiveRun | None = None  # the latest, which may have ended
        self.last_run_id: str | None = None  # of the run before, which the writer is to continue
        self.run_ends: list[Flag] = []  # the ends of earlier runs, which `finish` also waits for
        self._setting_tags: set[str] = set()
        self._is_paused = False

    @property
    def is_in_script_run(self) -> bool:
        return self.is_bound and self.run is not None and self.run.is_script_run

    def on_call(self, tag: str, is_setting: bool) -> None:
        """Bind for a call that goes to W&B, unless it is a setting that comes for the first time.

        Scripts log their arguments before they call `wandb.init`, which may choose the run.
        """
        self.wants_run = True
        if self.is_bound:
            return
        remember_wandb_key()
        if is_setting and tag not in self._setting_tags:
            self._setting_tags.add(tag)
        else:
            self.bind()

    def bind(self, may_join_script_run: bool = True) -> None:
        """Find a run for the writer, if it has none."""
        if self.is_bound:
            return
        self.is_bound = self.has_been_bound = True
        dispatcher.add_user(self)
        settings: dict[str, Any] = {"has_run": True}
        if options := session_options():  # the script may call `wandb.setup` until its first point
            before = settings_of_run(self.config, self.folder, {})
            after = settings_of_run(self.config, self.folder, options)
            settings |= {name: value for name, value in after.items() if value != before.get(name)}
        self.last_run_id = None
        if self.run:
            settings.update(self.run.upload.status.run_names)
            self.last_run_id = settings.get("run_id")
        self.queue.put_record(Settings(settings))
        self.run = run = self._find_run(may_join_script_run)
        if run:
            written, counts = self.queue.when_written(), self.session.recorder.counts
            self.queue.put_task(lambda: run.upload.add(self._open_stream().stream, written, counts))
            run.upload.wait_for_uploader_process()
            self.session.replace_closed_writers()

    def suspend(self) -> Flag:
        """Send every row so far, and stay bound. Return a flag that is set once they are sent."""
        self.queue.put_record(LogCall({}, commit=True))  # the script may have begun a row
        sent = self._send_rows(self.run)
        self.queue.put_record(Closed())  # so that the silence is not reported as a stall
        return sent

    def unbind(self, exit_code: int, awaits_exit: bool = False) -> Flag:
        """End the stream, and the run if no other writer has it. Return a flag as `suspend` does.

        With `awaits_exit`, the process's true exit status may still replace `exit_code`.
        """
        self.wants_run = False
        run = self._leave_run()
        self.queue.put_record(End(exit_code, time.time(), awaits_exit))
        if run and not run.writers:
            self.run_ends = [flag for flag in self.run_ends if not flag.is_set]
            self.run_ends.append(run.upload.has_ended)
            written, now = self.queue.when_written(), THIS_MACHINE.uptime()
            self.queue.put_task(lambda: run.upload.end(written, now))
            sent = run.upload.has_delivered
        else:
            sent = self._send_rows(run)
        dispatcher.users.discard(self)
        self.is_bound = False
        self.queue.fast_path.limit = 0
        return sent

    def join_run(self) -> None:
        """Find a run now, and not at the first point. This also undoes `pause`."""
        with process.lock:
            if self._is_paused:
                self._is_paused = self.is_bound = False
                self.run = None
            self.bind()

    def pause(self) -> None:
        """Leave the run, but keep the stream open. Until `join_run`, calls only go to the files."""
        with process.lock:
            self._leave_run()
            self._is_paused = True

    def end_stream_in_old_run(self) -> None:
        """End the stream of a paused writer, and upload it to the run that the writer has left."""
        with process.lock:
            self._is_paused = self.is_bound = False
            self.bind(may_join_script_run=False)
            self.unbind(exit_code=0)
            self._is_paused = self.is_bound = True

    def change_run_id(self, run_id: str) -> None:
        """Use this id from now on and warn, since another folder has the id that was asked for."""
        self.header.settings["run_id"] = run_id  # for later streams
        self.queue.put_record(Settings({"run_id": run_id}))
        # Not on this thread, since a logging handler may be waiting for `process.lock`.
        self.queue.put_task(lambda: self.reporter.warn(second_run_warning(run_id)))

    def written_stream(self) -> WrittenStream | None:
        """Wait until the folder has every call so far. Return None if the disk does not answer."""
        found: list[WrittenStream] = []
        self.queue.put_task(lambda: found.append(self._open_stream()))
        return found[0] if self.queue.flush() and not self.session.appender.is_failing else None

    def wait_at_end(self, flag: Flag) -> None:
        """Make the writer's next `finish`, and the script's exit, wait for a flag."""
        self.run_ends.append(flag)
        process.still_closing.add(self.session)

    def _find_run(self, may_join_script_run: bool) -> LiveRun | None:
        # Even without W&B, the script's disabled run tells a later sync which run to make.
        has_disabled_run = getattr(process_runs.script_run(), "disabled", False)
        if not (self.uses_wandb or (has_disabled_run and self.config.with_tensorboard)):
            return None
        try:
            return process_runs.add_writer(self, may_join_script_run)
        except UploadStopped as error:
            self.reporter.warn_once("wandb", WandbUnusable(error).warning())
            self.uses_wandb = False
            return None

    def _leave_run(self) -> LiveRun | None:
        if not (self.is_bound and self.run) or self._is_paused:
            return None
        self.run.remove_writer(self)
        return self.run

    def _open_stream(self) -> WrittenStream:
        """Return the writer's stream, after starting one if needed. Call it in a queued task."""
        opened, appender = self.session.recorder.open_stream(), self.session.appender
        private = appender.private_folder
        stream = TrainerStream(opened.name, self.folder.path, private, appender.is_private)
        return WrittenStream(stream, opened.spec.settings)

    def _send_rows(self, run: LiveRun | None) -> Flag:
        sent = Flag()
        if run:
            written = self.queue.when_written()
            self.queue.put_task(lambda: run.upload.drain(written, sent))
        else:
            sent.set()
        return sent


def remember_wandb_key() -> None:
    """Redact the key that the script has given to `wandb.login`, which may be nowhere else."""
    redact.remember(session_options().get("api_key"))


def prepare_wandb(config: WandBConfig, folder: LogFolder, reporter: Reporter) -> bool:
    """Return whether a new writer is to log to W&B. Raises ValueError for a wrong setting."""
    if config.mode == "disabled":
        return False
    check_for_wandb(config)
    if config.uploader == "process":
        return True
    if config.uploader == "thread":
        try:  # now, and not in the first logging call
            import_wandb(to_share=True)
        except WandbUnusable as error:
            reporter.warn_once("wandb", error.warning())
            return False
    _patch_wandb_when_imported()
    patches = sys.modules.get("tbshim._sharing.patches")  # only if the script uses wandb
    if patches and patches.is_synced_by_wandb(folder.path):
        reporter.warn(
            f"wandb.init(sync_tensorboard=True) is already uploading {folder}, so this writer only"
            " writes event files. Remove that argument to let tbshim upload"
        )
        return False
    return True


@functools.cache
def _patch_wandb_when_imported() -> None:
    def patch() -> None:
        try:
            import_wandb(to_share=False)
            from tbshim._sharing import patches
        except Exception as error:  # the script's import must not fail
            Reporter().debug(f"the script's wandb calls are not watched: {describe_error(error)}")
            return
        process_runs.update_patches = patches.update
        patches.update()

    when_imported("wandb", patch)
