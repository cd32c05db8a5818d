"""The runs of this process: which writers feed each, and the `Run` object of the script."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tbshim._base.plain_data import plain_config
from tbshim._base.reporter import Reporter, describe_error
from tbshim._base.threads import Flag, Worker
from tbshim._folder.log_folder import LogFolder, open_folder
from tbshim._folder.record_kinds import JournalRecord, ScriptConfig, Settings, StreamSettings
from tbshim._runs.jobs import CALLED_INIT
from tbshim._runs.protocols import (
    RunHandle,
    TrainerStream,
    UploadPhase,
    UploadStatus,
    UploadStopped,
    WandbUnusable,
)
from tbshim._settings.config import LABELS, WandBConfig
from tbshim._upload.claim import WriterClaim
from tbshim._upload.run_choice import first_unused_name
from tbshim._uploader_process.messages import TrainerInfo, UploadSetup, import_wandb
from tbshim._uploader_process.proxy import UploadProxy

if TYPE_CHECKING:
    import wandb


# What a run needs of a writer. `_writer/run_binding.py` implements it.


class WrittenStream(NamedTuple):
    """A writer's open stream, and the settings in its journal."""

    stream: TrainerStream
    settings: StreamSettings


class ResumedRun(NamedTuple):
    """The run that the script's `wandb.init` has just started for a writer."""

    claim: WriterClaim
    config: dict[str, Any]  # the call's, plain
    # Its name and so on, if they and its config wait until it turns out to be the trainer.
    held_back: dict[str, Any] | None


class Writer(Protocol):
    """A writer is bound to a run from its first point for W&B until its stream ends."""

    folder: LogFolder
    config: WandBConfig
    names: dict[str, Any]  # the project, entity, run id and run key that its code asks for
    reporter: Reporter
    has_script_finished_run: bool
    last_run_id: str | None  # of the run that it has fed before, and is to continue

    @property
    def named_id(self) -> str | None:
        """The run id in its settings, be it from its code or from a variable."""

    def use_run_id(self, run_id: str) -> None:
        """Name this id from now on, since another folder has the one that it named, and say so."""

    def log_for_script(self, record: JournalRecord) -> None:
        """Queue a record of something that the script did, like a call of the writer."""

    def add_run_record(self, record: JournalRecord) -> None:
        """Queue a record that describes the run."""

    def run_for_media(self) -> Any:
        """Return what `writer.run` does. Only the first call waits for it."""

    def is_second_writer(self) -> bool:
        """Return whether a writer on another folder was built first, and has yet to log."""

    def join_run(self) -> None:
        """Find a run now, and not at the first point. This also undoes `pause_run`."""

    def pause_run(self) -> None:
        """Leave the run, but not the stream. Until `join_run`, calls only go to the files."""

    def end_stream_in_old_run(self) -> None:
        """After `pause_run`: give the stream so far to the run that was left."""

    def written_stream(self) -> WrittenStream | None:
        """Wait until the folder has every call so far. Return None if the disk does not answer."""

    def end_with_script_run(self, exit_code: int) -> None:
        """End the stream, since the script is finishing the run, and wait for its upload."""

    def wait_at_end(self, flag: Flag) -> None:
        """Have the writer's next close, and the script's exit, wait for a flag."""


# The `Run` object that the script holds: its own, or that of a run which we start for it.
#
# Either way the run is open in the trainer's wandb-core, and the uploader process writes its rows.

# To find out whether a wandb-core is dead. One that hangs is for wandb's own `finish` to wait for.
_FORGET_SECONDS = 5


class RunObject:
    """Turns what the script does to a Run into records of its writers' journals.

    That goes on if the Run breaks, and another uploader takes over. `joined` is the script's run;
    without it, the upload starts one. The constructor raises UploadStopped.
    """

    def __init__(self, live: LiveRun, process: ProcessRuns, joined: wandb.Run | None) -> None:
        from tbshim._sharing.hooks import RunHooks
        from tbshim._wandb import compat, sdk

        self.run = joined
        self.is_ready = Flag()
        self.is_superseded = False  # by the script's `wandb.init`
        self._live = live
        self._process = process
        self._hooks = RunHooks(
            self._queue_script_call, self._is_uploading, live.last_writer.reporter
        )
        self._worker = Worker("the Run object", live.last_writer.reporter.failure)
        self._last_status = UploadStatus()
        self._prefixes: dict[str, str] = {}  # of the tags, by folder
        self._is_id_made_up = False  # by the process's first `wandb.init`
        self._described: dict[str, Any] = {}  # the run's settings, as the journals have them
        self._continued = process.claims.pop(live.last_writer, None)
        self.core = None if joined and joined.disabled else sdk.core_address()
        if joined:
            compat.check_run(joined, to_share=True)
            is_first = not process.has_seen_init or (joined.disabled and not process.last_ended)
            self._is_id_made_up = is_first and _has_made_up_id(joined)
            process.has_seen_init = True
            self._hooks.attach(joined, self._on_script_finish)
            self.is_ready.set()

    def apply_to_setup(self, setup: UploadSetup) -> UploadSetup:
        """Return the setup with which an upload reaches the run."""
        from tbshim._wandb import compat, sdk

        run = self.run
        if run is None or run.disabled:
            return dataclasses.replace(setup, core=self.core)
        config = setup.config
        if compat.is_attached(run) or not run.settings.x_primary:  # another process goes on with it
            config = dataclasses.replace(config, standby=False)
        handle = sdk.handle_of(run, is_script_run=True)
        return dataclasses.replace(setup, config=config, core=self.core, handle=handle)

    def handle_status(self, status: UploadStatus) -> None:
        """Act on what the upload reports. It does not wait."""
        before, self._last_status = self._last_status, status
        if (handle := status.run_handle) and not before.run_handle:
            self._worker.put(lambda: self._attach(handle))
        if status.is_run_broken and not before.is_run_broken:
            self._worker.put(self._forget_broken_run)
        if self._continued and status.has_started and not before.has_started:
            self._worker.put(self._continued.claim.release)  # the uploader process has its pin

    def settings(self) -> dict[str, Any]:
        from tbshim._sharing.hooks import settings_of

        return settings_of(self.run) if self.run else {}

    def record_names_in(self, writer: Writer) -> None:
        changed = {k: v for k, v in self.settings().items() if self._described.get(k) != v}
        writer.add_run_record(Settings(changed))

    def record_run_in(self, writer: Writer) -> None:
        """Put the script's run in a writer's journal, for a later sync."""
        self._described = self.settings()
        settings = dict(self._described)
        continued = self._continued
        if continued and continued.held_back is not None:
            settings = {name: settings[name] for name in settings if name not in LABELS}
            settings |= continued.held_back | {"is_held_back": True}
        settings["prefix"] = self._prefix_for(writer)
        settings["home"] = os.path.relpath(self._live.folder.path, writer.folder.path)
        if self._is_id_made_up:
            settings["is_id_made_up"] = True
        if self.run and self.run.disabled:  # only their names are left, for `status --verify`
            settings["logged_before"] = sorted(map(str, self.run.summary.keys()))
        writer.add_run_record(Settings(settings))
        if self._is_id_made_up and not (self.run and self.run.settings.resume):
            writer.add_run_record(Settings({"asked_before_any_step": CALLED_INIT}))
        # A run that was resumed has the config of earlier jobs too.
        is_own = self.run is not None and not (continued and self.run.resumed)
        config = plain_config(dict(self.run.config), None) if self.run and is_own else {}
        writer.add_run_record(ScriptConfig(config | (continued.config if continued else {})))

    def withdraw(self) -> None:
        """Leave wandb as it was. A Run that is superseded still passes the script's calls on."""
        import wandb

        from tbshim._wandb import compat

        if not self.is_superseded:
            self._hooks.detach()
        if self._continued:
            self._worker.put(self._continued.claim.release)
        if self.run and not self._live.is_script_run:
            compat.detach(self.run)
            if wandb.run is self.run:
                compat.unset_global_run()

    def _attach(self, handle: RunHandle) -> None:
        """Make a Run for the run that the uploader process has started."""
        import wandb

        from tbshim._wandb import compat, sdk

        try:
            with self._process.init_lock:
                if self.is_superseded or not self._live.writers:
                    return
                run = sdk.attach(handle)
                compat.check_run(run, to_share=True)
                self._hooks.let_script_override_config(run)
                self._hooks.attach(run, self._on_script_finish)
                self.run = run
                if self._live.is_global and wandb.run is None:
                    self._process.non_script_run = run
                    compat.set_global_run(run)
                if not self._live.writers:  # the last has closed meanwhile
                    self.withdraw()
        except UploadStopped as error:
            line = f"there is no Run object: {describe_error(error)}"
            self._live.last_writer.reporter.warn_once("run object", line)
        finally:
            self.is_ready.set()

    def _forget_broken_run(self) -> None:
        from tbshim._wandb import compat, sdk

        with self._process.init_lock:
            if self.run and self._live.is_script_run:
                sdk.forget_if_core_is_dead(self.run)
            elif self.run and not self.is_superseded:
                compat.detach(self.run)
                sdk.release_id(self.run.id, compat.session_of(self.run))
        self.is_ready.set()

    def _is_uploading(self) -> bool:
        """Return whether the script's rows reach its run by way of the journal."""
        return self._live.upload.status.state not in (UploadPhase.FAILED, UploadPhase.DISABLED)

    def _queue_script_call(self, record: JournalRecord) -> None:
        live = self._live
        next(iter(live.writers), live.last_writer).log_for_script(record)

    def _prefix_for(self, writer: Writer) -> str:
        """The first folder's tags have no prefix. Another's get its name, or else its path."""
        taken = self._prefixes.values()
        prefix = f"{writer.folder.path.name}/"
        if prefix in taken:
            prefix = f"{os.path.relpath(writer.folder.path)}/"
        if "" not in taken and not writer.is_second_writer():
            prefix = ""
        return self._prefixes.setdefault(str(writer.folder), prefix)

    def _on_script_finish(self, finish: Callable[..., None], exit_code: int | None = None) -> None:
        """Upload what is queued first. If the run is ours, that also ends it."""
        from tbshim._wandb import compat

        live = self._live
        self._hooks.record_disabled_summary()
        for writer in live.writers[::-1]:
            writer.end_with_script_run(exit_code or 0)
        self._process.last_logged_to = None
        self._process.on_change()
        if not (live.is_script_run and self.run):
            return
        self._worker.put().wait(_FORGET_SECONDS)
        if not self.run.disabled and compat.is_detached(self.run):  # its core process has died
            compat.unset_global_run()
            return
        status = live.upload.status
        is_known = status.state is UploadPhase.CLOSED and status.exit_code != (exit_code or 0)
        finish(status.exit_code if is_known else exit_code)  # the run's status is its trainer's
        if live.upload.status.awaits_confirmation:
            asked = live.upload.confirm_script_run(compat.has_finished_in_time(self.run))
            live.last_writer.wait_at_end(asked)


def _has_made_up_id(run: wandb.Run) -> bool:
    """Return whether the script seems to have left the run's id to wandb."""
    is_asked_for = os.environ.get("WANDB_RUN_ID") or run.settings.sweep_id
    return not is_asked_for and len(run.id) == 8 and run.id.isalnum() and run.id == run.id.lower()


# Decides which of the process's runs a writer feeds. It works without wandb.
#
# Once the script has imported that, `patches.py` watches what it does with it. docs/wandb-calls.md
# has the rules.

# A script that calls `wandb.init` just after its first point should find no run in the way.
_START_DELAY_SECONDS = 1
# After `wandb.finish()`, the script may well set up its next trial before it calls `wandb.init`.
_START_DELAY_AFTER_FINISH_SECONDS = 30


class LiveRun:
    """One run and the writers that feed it, from their first point until it ends.

    `joined` is the script's run, if that is the one. The constructor then may raise UploadStopped.
    """

    def __init__(self, writer: Writer, joined: wandb.Run | None = None) -> None:
        self.folder = writer.folder
        self.names = writer.names
        self.continued_id = writer.last_run_id
        self.named_id = joined.id if joined else _take_named_id(writer)
        self.may_share = may_share(writer)
        self.writers: list[Writer] = []
        self.last_writer = writer
        self.is_script_run = joined is not None
        # It only continues a run that the script has had, so a later `wandb.init` means another.
        self.is_continuation = writer.has_script_finished_run and not joined
        self.run_object: RunObject | None = None
        setup = _setup_for(writer, joined)
        if joined or writer.config.uploader == "thread":
            self.run_object = self._new_run_object(joined)
            setup = self.run_object.apply_to_setup(setup)
        delay = _START_DELAY_AFTER_FINISH_SECONDS if self.is_continuation else _START_DELAY_SECONDS
        self.upload = UploadProxy(
            setup,
            writer.reporter,
            after=process_runs.last_ended.get(str(self.folder)),
            start_delay=delay,
            on_status=self._on_status,
        )
        if joined:
            self.upload.request_leadership()
            self.upload.start_now()
        process_runs.open.append(self)

    @property
    def is_global(self) -> bool:
        """Whether this is the run that `wandb.run` and `wandb.log` stand for."""
        return self is process_runs.global_run()

    def suits(self, writer: Writer) -> bool:
        """Return False if the writer names another run."""
        theirs = self.run_object.settings() if self.run_object and self.is_script_run else {}
        return all(v in (self.names.get(k), theirs.get(k)) for k, v in writer.names.items())

    def add_writer(self, writer: Writer) -> None:
        self.writers.append(writer)
        if self.run_object and self.is_script_run:
            self.run_object.record_run_in(writer)

    def remove_writer(self, writer: Writer) -> None:
        """Call before the writer's stream is ended. After its last writer, a run takes no more."""
        self.writers.remove(writer)
        self.last_writer = writer
        if self.run_object and self.is_script_run:
            self.run_object.record_names_in(writer)  # it may have been renamed
        if not self.writers:
            process_runs.last_ended[str(self.folder)] = self.upload.has_delivered
            process_runs.open.remove(self)
            if self.run_object:
                self.run_object.withdraw()
            process_runs.on_change()

    def ask_for_run_object(self) -> RunObject | None:
        """Have the run in this process's wandb-core from now on. Return None if that cannot be."""
        if self.may_share and self.run_object is None and not self.upload.has_ended.is_set:
            try:
                self.run_object = self._new_run_object(None)
            except UploadStopped as error:
                line = f"there is no Run object: {describe_error(error)}"
                self.last_writer.reporter.warn_once("run object", line)
                return None
            self.upload.move_to(self.run_object.apply_to_setup(self.upload.setup))
        if self.run_object:
            self.upload.request_leadership()
            self.upload.start_now()
        return self.run_object

    def _on_status(self, status: UploadStatus) -> None:
        if self.run_object:
            self.run_object.handle_status(status)

    def _new_run_object(self, joined: wandb.Run | None) -> RunObject:
        import_wandb(to_share=True)
        return RunObject(self, process_runs, joined)


@dataclasses.dataclass
class ProcessRuns:
    """This process's runs, and the writers that may share one with the script."""

    open: list[LiveRun] = dataclasses.field(default_factory=list)
    without_run: dict[Writer, None] = dataclasses.field(default_factory=dict)  # an ordered set
    last_ended: dict[str, Flag] = dataclasses.field(default_factory=dict)  # by folder
    # Of a writer that is about to join the run which the script's `wandb.init` has just resumed.
    claims: dict[Writer, ResumedRun] = dataclasses.field(default_factory=dict)
    last_logged_to: Writer | None = None  # by a bare `wandb.log`, which may come after `close()`
    on_change: Callable[[], None] = lambda: None
    before_joining: Callable[[], None] = lambda: None
    non_script_run: object = None  # a `wandb.run` that is ours, or the parent's of a forked child
    # Held by whoever may change `wandb.run`.
    init_lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    has_seen_init: bool = False  # or a run that the script has started

    def global_run(self) -> LiveRun | None:
        sharing = [run for run in self.open if run.may_share]
        return min(sharing, key=lambda run: not run.is_script_run, default=None)

    def script_run(self) -> wandb.Run | None:
        """Return `wandb.run`, if the script has started it in this process."""
        run = getattr(sys.modules.get("wandb"), "run", None)
        return None if run is self.non_script_run else run


def may_share(writer: Writer) -> bool:
    return writer.config.uploader != "process"


def session_options() -> dict[str, Any]:
    """Return what the script has given to `wandb.setup` or `wandb.login`, if it uses wandb."""
    if "wandb" in sys.modules:
        with contextlib.suppress(WandbUnusable):
            import_wandb(to_share=False)
            from tbshim._wandb import compat

            return compat.session_options()
    return {}


def watch_script(writer: Writer) -> None:
    """Until a new writer's first point, look out for what the script does with wandb."""
    if may_share(writer):
        process_runs.without_run[writer] = None
        process_runs.on_change()


def unwatch_script(writer: Writer) -> None:
    """Undo `watch_script`."""
    if writer in process_runs.without_run:
        del process_runs.without_run[writer]
        process_runs.on_change()


def run_for(writer: Writer, may_join: bool = True) -> LiveRun:
    """Return the run for a writer's first point, with the writer added to it.

    Raises UploadStopped if that is a run of the script's, and cannot be shared.
    """
    process_runs.without_run.pop(writer, None)
    process_runs.before_joining()
    try:
        run = _open_run_for(writer, may_join)
        run.add_writer(writer)
    finally:
        process_runs.on_change()
    return run


def _open_run_for(writer: Writer, may_join: bool) -> LiveRun:
    if may_join and may_share(writer) and (script_run := process_runs.script_run()):
        joined = next(
            (r for r in process_runs.open if r.run_object and r.run_object.run is script_run), None
        )
        if joined is None:
            return LiveRun(writer, script_run)
        if joined.suits(writer):
            return joined
    for run in process_runs.open:
        is_same_run = writer.last_run_id is not None and writer.last_run_id == run.continued_id
        is_same_folder = run.folder.path == writer.folder.path
        is_alike = not run.is_script_run and run.may_share == may_share(writer)
        if is_alike and (is_same_run or is_same_folder) and run.suits(writer):
            return run
    return LiveRun(writer)


def _take_named_id(writer: Writer) -> str | None:
    """Return the id that a writer asks for. If another folder has it here, give it the next.


    A wandb-core takes an id only once.
    """
    asked = writer.last_run_id or writer.named_id
    if asked is None:
        return None
    taken = [run.named_id for run in process_runs.open if run.folder.path != writer.folder.path]
    run_id = first_unused_name(asked, taken)
    if run_id != asked:
        writer.use_run_id(run_id)
    return run_id


def _setup_for(writer: Writer, joined: wandb.Run | None) -> UploadSetup:
    script_options = None
    if joined:
        import_wandb(to_share=True)
        from tbshim._wandb.options import options_of

        script_options = options_of(joined)
    return UploadSetup(
        _picklable(writer.config), TrainerInfo.of_this_process(), session_options(), script_options
    )


def _picklable(config: WandBConfig) -> WandBConfig:
    """Return a copy without any class of the script's, which the uploader process cannot
    unpickle."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(WandBConfig)}
    values["config"] = None
    values["local_dir"] = None
    if config.wandb_dir:
        values["wandb_dir"] = os.fspath(open_folder(config.wandb_dir).path)
    return WandBConfig(**values)


def _forget_parent() -> None:
    inherited = getattr(sys.modules.get("wandb"), "run", None)
    fresh = ProcessRuns(
        on_change=process_runs.on_change, before_joining=process_runs.before_joining
    )
    vars(process_runs).update(vars(fresh), non_script_run=inherited)


process_runs = ProcessRuns()
os.register_at_fork(after_in_child=_forget_parent)
