"""This process's W&B runs: which writers log to each, and the `wandb.Run` that the script holds.

It imports wandb only inside functions, since a script that does not use wandb never loads it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from tbshim._base.plain_data import plain_config
from tbshim._base.reporter import describe_error
from tbshim._base.threads import Flag, Worker, do_nothing
from tbshim._folder.log_folder import open_folder
from tbshim._folder.record_kinds import JournalRecord, ScriptConfig, Settings
from tbshim._runs import protocols
from tbshim._runs.jobs import CALLED_INIT
from tbshim._runs.protocols import UploadPhase, UploadStatus, UploadStopped
from tbshim._settings.config import LABELS, WandBConfig
from tbshim._upload.claim import WriterClaim
from tbshim._upload.run_choice import first_unused_name
from tbshim._uploader_process.messages import TrainerInfo, UploadSetup, import_wandb
from tbshim._uploader_process.proxy import UploadProxy

if TYPE_CHECKING:
    import wandb

    from tbshim._sharing.hooks import RunHooks
    from tbshim._writer.run_binding import RunBinding

# A script that calls `wandb.init` just after its first point should find no run in the way.
_START_DELAY_SECONDS = 1
# After `wandb.finish()`, the script may set up its next trial before it calls `wandb.init`.
_START_DELAY_AFTER_FINISH_SECONDS = 30
# The time to find out that wandb-core is dead. If it hangs, wandb's own `finish` waits for it.
_DEAD_CORE_SECONDS = 5


class ResumedRun(NamedTuple):
    """A folder's run, which the script's `wandb.init` has just started or resumed for a writer."""

    claim: WriterClaim
    config: dict[str, Any]  # the call's
    # The call's name, tags and so on, if they only apply once this job turns out to be the trainer.
    withheld_labels: dict[str, Any] | None


class LiveRun:
    """One W&B run and its writers, from their first point until the last of them leaves.

    The uploader process always writes the rows. The script may also hold a `run_object`: the
    `script_run` that it has started itself, or one made for `writer.run`. Its calls on that object
    go to a writer's journal. The constructor raises UploadStopped if wandb cannot be used.
    """

    def __init__(self, writer: RunBinding, script_run: wandb.Run | None = None) -> None:
        self.folder = writer.folder
        self.names = writer.names
        self.continued_id = writer.last_run_id
        self.requested_id = script_run.id if script_run else _reserve_run_id(writer)
        self.may_share = writer.may_share
        self.writers: list[RunBinding] = []
        self.last_writer = writer
        self.is_script_run = script_run is not None
        # It continues a run that the script has finished, so a later `wandb.init` means another.
        self.is_continuation = writer.has_script_finished_run and not script_run
        self.run_object = script_run
        self.is_run_object_ready = Flag()
        self.is_superseded = False  # by the script's `wandb.init`
        self._hooks: RunHooks | None = None
        self._resumed: ResumedRun | None = None
        self._worker = Worker("the Run object", writer.reporter.failure)
        self._prefixes: dict[str, str] = {}  # of the tags, by folder
        self._has_generated_id = False  # from the process's first `wandb.init`
        self._recorded_settings: dict[str, Any] = {}
        trainer = TrainerInfo.of_this_process()
        setup = UploadSetup(_picklable(writer.config), trainer, session_options())
        if script_run or writer.config.uploader == "thread":
            setup = self._use_trainer_core(setup)
        delay = _START_DELAY_AFTER_FINISH_SECONDS if self.is_continuation else _START_DELAY_SECONDS
        after = process_runs.last_delivered.get(str(self.folder))
        self.upload = UploadProxy(setup, writer.reporter, after, delay)
        self.upload.on_status = self._on_status
        if script_run:
            self.request_run_object()
        process_runs.open.append(self)

    @property
    def uses_trainer_core(self) -> bool:
        """Whether the run is open in this process's wandb-core, as a `run_object` needs."""
        return self._hooks is not None

    def accepts(self, writer: RunBinding) -> bool:
        """Return False if the writer asks for another run."""
        settings = self._script_run_settings()
        return all(v in (self.names.get(k), settings.get(k)) for k, v in writer.names.items())

    def add_writer(self, writer: RunBinding) -> None:
        self.writers.append(writer)
        if self.is_script_run and self.run_object:
            self._record_script_run(self.run_object, writer)

    def remove_writer(self, writer: RunBinding) -> None:
        """Remove a writer, before its stream ends. After its last writer, a run accepts no more."""
        self.writers.remove(writer)
        self.last_writer = writer
        if self.is_script_run:  # the script may have renamed it
            settings = self._script_run_settings().items()
            changed = {k: v for k, v in settings if self._recorded_settings.get(k) != v}
            writer.queue.put_record(Settings(changed))
        if not self.writers:
            process_runs.last_delivered[str(self.folder)] = self.upload.has_delivered
            process_runs.open.remove(self)
            self._release_run_object()
            process_runs.update_patches()

    def request_run_object(self) -> bool:
        """Start the run now, in this process's wandb-core. Return False if that is not possible."""
        if self.may_share and not (self._hooks or self.upload.has_ended.is_set):
            try:
                self.upload.move_to(self._use_trainer_core(self.upload.setup))
            except UploadStopped as error:
                self._warn_of_no_run_object(error)
        if self._hooks:
            self.upload.start_as_leader()
        return self.uses_trainer_core

    def _use_trainer_core(self, setup: UploadSetup) -> UploadSetup:
        """Prepare the hooks, and return a setup that uploads through this process's wandb-core."""
        import_wandb(to_share=True)
        from tbshim._sharing.hooks import RunHooks
        from tbshim._wandb import compat, options, sdk

        hooks = RunHooks(self)
        self._resumed = process_runs.resumed.pop(self.last_writer, None)
        run = self.run_object
        if not (run and run.disabled):
            setup = dataclasses.replace(setup, core=sdk.core_address())
        if run:
            setup = dataclasses.replace(setup, script_options=options.options_of(run))
            compat.check_parts(to_share=True, run=run)
            is_first = not process_runs.has_seen_init
            is_first |= run.disabled and not process_runs.last_delivered
            self._has_generated_id = is_first and _has_generated_id(run)
            process_runs.has_seen_init = True
            hooks.attach(run)
            self.is_run_object_ready.set()
        if run and not run.disabled:
            config = setup.config
            is_attached = compat.find_or(False, compat.Internal.IS_ATTACHED, run)
            if is_attached or not run.settings.x_primary:  # another process owns it
                config = dataclasses.replace(config, standby=False)
            handle = sdk.handle_of(run, is_script_run=True)
            setup = dataclasses.replace(setup, config=config, handle=handle)
        self._hooks = hooks
        return setup

    def _on_status(self, status: UploadStatus) -> None:
        """Act on a report from the uploader, without waiting."""
        if not (hooks := self._hooks):
            return
        before = self.upload.status
        if (handle := status.run_handle) and not before.run_handle:
            self._worker.put(lambda: self._make_run_object(handle, hooks), self.is_run_object_ready)
        if status.is_run_broken and not before.is_run_broken:
            self._worker.put(self._detach_broken_run, self.is_run_object_ready)
        if self._resumed and status.has_started and not before.has_started:
            self._worker.put(self._resumed.claim.release)  # the uploader now has its own claim

    def _make_run_object(self, handle: protocols.RunHandle, hooks: RunHooks) -> None:
        """Make a `wandb.Run` for the run that the uploader has started."""
        from tbshim._wandb import compat, sdk

        try:
            with process_runs.init_lock:
                if self.is_superseded or not self.writers:
                    return
                run = sdk.attach(handle)
                compat.check_parts(to_share=True, run=run)
                hooks.let_script_override_config(run)
                hooks.attach(run)
                self.run_object = run
                if self is process_runs.global_run() and _wandb_run() is None:
                    process_runs.non_script_run = run
                    compat.set_global_run(run)
                if not self.writers:  # the last has closed meanwhile
                    self._release_run_object()
        except UploadStopped as error:
            self._warn_of_no_run_object(error)

    def _release_run_object(self) -> None:
        """Undo our changes to wandb. A superseded Run still passes the script's calls on."""
        if not self._hooks:
            return
        from tbshim._wandb import compat

        if not self.is_superseded:
            self._hooks.detach()
        if self._resumed:
            self._worker.put(self._resumed.claim.release)
        if self.run_object and not self.is_script_run:
            compat.detach(self.run_object)
            if _wandb_run() is self.run_object:
                compat.set_global_run(None)

    def _detach_broken_run(self) -> None:
        """Detach a broken Run from wandb-core. The script's calls on it still reach the journal."""
        from tbshim._wandb import compat, sdk

        with process_runs.init_lock:
            run = self.run_object
            if run and self.is_script_run:
                sdk.forget_if_core_is_dead(run)
            elif run and not self.is_superseded:
                compat.detach(run)
                sdk.release_id(run.id, compat.session_of(run))

    def _warn_of_no_run_object(self, error: Exception) -> None:
        message = f"writer.run is None, so log through the writer: {describe_error(error)}"
        self.last_writer.reporter.warn_once("run object", message)

    def submit(self, record: JournalRecord) -> None:
        """Queue one of the script's calls on the run, through one of the run's writers."""
        next(iter(self.writers), self.last_writer).session.submit_record(record)

    def _script_run_settings(self) -> dict[str, Any]:
        return self._hooks.run_settings() if self._hooks and self.is_script_run else {}

    def _record_script_run(self, run: wandb.Run, writer: RunBinding) -> None:
        """Describe the script's run in a writer's journal, for a later sync."""
        self._recorded_settings = self._script_run_settings()
        settings = dict(self._recorded_settings)
        resumed = self._resumed
        if resumed and resumed.withheld_labels is not None:
            settings = {name: settings[name] for name in settings if name not in LABELS}
            settings |= resumed.withheld_labels | {"is_held_back": True}
        settings["prefix"] = self._prefix_for(writer)
        settings["home"] = os.path.relpath(self.folder.path, writer.folder.path)
        if self._has_generated_id:
            settings["is_id_made_up"] = True
        if run.disabled:  # only the names of its earlier values are left, for `status --verify`
            settings["logged_before"] = sorted(map(str, run.summary.keys()))
        writer.queue.put_record(Settings(settings))
        if self._has_generated_id and not run.settings.resume:
            writer.queue.put_record(Settings({"asked_before_any_step": CALLED_INIT}))
        # A resumed run also has the config of earlier jobs, which is not this script's.
        config = {} if resumed and run.resumed else plain_config(dict(run.config), None)
        writer.queue.put_record(ScriptConfig(config | (resumed.config if resumed else {})))

    def _prefix_for(self, writer: RunBinding) -> str:
        """Return the prefix of a folder's tags: none for the first, else its name or its path."""
        taken = self._prefixes.values()
        prefix = f"{writer.folder.path.name}/"
        if prefix in taken:
            prefix = f"{os.path.relpath(writer.folder.path)}/"
        if "" not in taken and not writer.session.is_second_writer():
            prefix = ""
        return self._prefixes.setdefault(str(writer.folder), prefix)

    def on_script_finish(self, finish: Callable[..., None], exit_code: int | None = None) -> None:
        """Replace `run.finish`: upload what is queued first. That ends a run that we started."""
        from tbshim._wandb import compat

        for writer in self.writers[::-1]:
            writer.session.finish(exit_code or 0, by_script=True)
        process_runs.last_logged_to = None
        process_runs.update_patches()
        if not (self.is_script_run and (run := self.run_object)):
            return
        self._worker.put().wait(_DEAD_CORE_SECONDS)
        if not run.disabled and compat.is_detached(run):  # its wandb-core has died
            compat.set_global_run(None)
            return
        status = self.upload.status
        if status.state is UploadPhase.CLOSED and status.exit_code != (exit_code or 0):
            exit_code = status.exit_code  # the trainer decides the run's status, not an evaluator
        finish(exit_code)
        if self.upload.status.awaits_confirmation:
            confirmed = self.upload.confirm_script_run(compat.has_finished_in_time(run))
            self.last_writer.wait_at_end(confirmed)


class ProcessRuns:
    """Decides which run each writer logs to. docs/wandb-calls.md has the rules."""

    def __init__(self, update_patches: Callable[[], None] = do_nothing) -> None:
        self.update_patches = update_patches  # call it whenever a writer or a run comes or goes
        self.open: list[LiveRun] = []
        self.writers_without_run: dict[RunBinding, None] = {}  # an ordered set
        self.last_delivered: dict[str, Flag] = {}  # by folder: its last run has been sent all
        self.resumed: dict[RunBinding, ResumedRun] = {}  # by the writer that is about to join
        self.last_logged_to: RunBinding | None = None  # by `wandb.log`, which may follow `close()`
        self.init_lock = threading.RLock()  # for any change of `wandb.run`
        self.has_seen_init = False
        # A `wandb.run` that tbshim has set, or that a forked child has inherited.
        self.non_script_run: object = None

    def global_run(self) -> LiveRun | None:
        """Return the run that `wandb.run` and `wandb.log` refer to."""
        shared = [run for run in self.open if run.may_share]
        return min(shared, key=lambda run: not run.is_script_run, default=None)

    def script_run(self) -> wandb.Run | None:
        """Return `wandb.run`, if the script has started it in this process."""
        return None if (run := _wandb_run()) is self.non_script_run else run

    def watch_for(self, writer: RunBinding) -> None:
        """Watch the script's wandb calls for a new writer, until that writer has a run."""
        if writer.may_share:
            self.writers_without_run[writer] = None
            self.update_patches()

    def stop_watching_for(self, writer: RunBinding) -> None:
        if writer in self.writers_without_run:
            del self.writers_without_run[writer]
            self.update_patches()

    def add_writer(self, writer: RunBinding, may_join_script_run: bool) -> LiveRun:
        """Add a writer to its run, and return the run. Raises UploadStopped as `LiveRun` does."""
        self.writers_without_run.pop(writer, None)
        try:
            run = self._run_for(writer, may_join_script_run)
            run.add_writer(writer)
        finally:
            self.update_patches()
        return run

    def reset_in_child(self) -> None:
        ProcessRuns.__init__(self, self.update_patches)
        self.non_script_run = _wandb_run()

    def _run_for(self, writer: RunBinding, may_join_script_run: bool) -> LiveRun:
        if may_join_script_run and writer.may_share and (script_run := self.script_run()):
            joined = next((run for run in self.open if run.run_object is script_run), None)
            if joined is None:
                return LiveRun(writer, script_run)
            if joined.accepts(writer):
                return joined
        for run in self.open:
            is_same_run = writer.last_run_id is not None and writer.last_run_id == run.continued_id
            is_same_folder = run.folder.path == writer.folder.path
            is_same_kind = not run.is_script_run and run.may_share == writer.may_share
            if is_same_kind and (is_same_run or is_same_folder) and run.accepts(writer):
                return run
        return LiveRun(writer)


def session_options() -> dict[str, Any]:
    """Return what the script has given to `wandb.setup` or `wandb.login`, if it uses wandb."""
    if "wandb" in sys.modules:
        with contextlib.suppress(protocols.WandbUnusable):
            import_wandb(to_share=False)
            from tbshim._wandb import compat

            return compat.session_options()
    return {}


def _wandb_run() -> wandb.Run | None:
    """Return `wandb.run`, without importing wandb."""
    return getattr(sys.modules.get("wandb"), "run", None)


def _has_generated_id(run: wandb.Run) -> bool:
    """Return whether the script seems to have left the run's id to wandb."""
    is_requested = os.environ.get("WANDB_RUN_ID") or run.settings.sweep_id
    return not is_requested and len(run.id) == 8 and run.id.isalnum() and run.id == run.id.lower()


def _reserve_run_id(writer: RunBinding) -> str | None:
    """Return the id that a writer asks for, or a variant if another folder's run has that id.

    One wandb-core cannot open an id twice.
    """
    requested = writer.last_run_id or writer.header.settings.get("run_id")
    if requested is None:
        return None
    taken = [run.requested_id for run in process_runs.open if run.folder.path != writer.folder.path]
    run_id = first_unused_name(requested, taken)
    if run_id != requested:
        writer.change_run_id(run_id)
    return run_id


def _picklable(config: WandBConfig) -> WandBConfig:
    """Return a copy without the script's own classes, which the uploader cannot unpickle."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(WandBConfig)}
    values |= {"config": None, "local_dir": None}
    if config.wandb_dir:
        values["wandb_dir"] = os.fspath(open_folder(config.wandb_dir).path)
    return WandBConfig(**values)


process_runs = ProcessRuns()
os.register_at_fork(after_in_child=process_runs.reset_in_child)
