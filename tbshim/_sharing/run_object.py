"""The `Run` object that the program holds: its own, or that of a run which we start for it.

Either way the run is open in the trainer's wandb-core, and the side process writes its rows.
"""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wandb

from tbshim._base.plain import plain_config
from tbshim._base.reporter import describe
from tbshim._base.threads.worker import Flag, Worker
from tbshim._folder.journal.record_kinds import JournalRecord, ProgramsConfig, Settings
from tbshim._hosting.messages import Setup
from tbshim._runs.verdict import CALLED_INIT
from tbshim._settings.config import LABELS
from tbshim._sharing.hooks import RunHooks, settings_of
from tbshim._sharing.writers import Writer
from tbshim._upload.orders import RunHandle, Status, UploadState
from tbshim._upload.protocols import UploadStopped
from tbshim._wandb import compat, sdk

if TYPE_CHECKING:
    from tbshim._sharing.live_runs import LiveRun, ProcessRuns


# To find out whether a wandb-core is dead. One that hangs is for wandb's own `finish` to wait for.
_FORGET_SECONDS = 5


class RunObject:
    """Turns what the program does to a Run into records of its writers' journals.

    That goes on if the Run breaks, and another uploader takes over. `joined` is the program's run;
    without it, the upload starts one. The constructor raises UploadStopped.
    """

    def __init__(self, live: "LiveRun", process: "ProcessRuns", joined: wandb.Run | None) -> None:
        self.run = joined
        self.is_ready = Flag()
        self.is_superseded = False  # by the program's `wandb.init`
        self._live = live
        self._process = process
        self._hooks = RunHooks(
            self._queue_programs_call, self._is_uploading, live.last_writer.reporter
        )
        self._worker = Worker("the Run object", live.last_writer.reporter.failure)
        self._last_status = Status()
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
            self._hooks.attach(joined, self._on_programs_finish)
            self.is_ready.set()

    def added_to(self, setup: Setup) -> Setup:
        """Return the setup with which an upload reaches the run."""
        run = self.run
        if run is None or run.disabled:
            return dataclasses.replace(setup, core=self.core)
        config = setup.config
        if compat.is_attached(run) or not run.settings.x_primary:  # another process goes on with it
            config = dataclasses.replace(config, standby=False)
        handle = sdk.handle_of(run, is_programs=True)
        return dataclasses.replace(setup, config=config, core=self.core, handle=handle)

    def take_status(self, status: Status) -> None:
        """Act on what the upload reports. It does not wait."""
        before, self._last_status = self._last_status, status
        if (handle := status.run_handle) and not before.run_handle:
            self._worker.put(lambda: self._attach(handle))
        if status.is_run_broken and not before.is_run_broken:
            self._worker.put(self._forget_broken_run)
        if self._continued and status.has_started and not before.has_started:
            self._worker.put(self._continued.claim.release)  # the side process has its pin

    def settings(self) -> dict[str, Any]:
        return settings_of(self.run) if self.run else {}

    def describe_names_to(self, writer: Writer) -> None:
        changed = {k: v for k, v in self.settings().items() if self._described.get(k) != v}
        writer.describe_run(Settings(changed))

    def describe_to(self, writer: Writer) -> None:
        """Put the program's run in a writer's journal, for a later sync."""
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
        writer.describe_run(Settings(settings))
        if self._is_id_made_up and not (self.run and self.run.settings.resume):
            writer.describe_run(Settings({"asked_before_any_step": CALLED_INIT}))
        # A run that was resumed has the config of earlier jobs too.
        is_own = self.run is not None and not (continued and self.run.resumed)
        config = plain_config(dict(self.run.config), None) if self.run and is_own else {}
        writer.describe_run(ProgramsConfig(config | (continued.config if continued else {})))

    def withdraw(self) -> None:
        """Leave wandb as it was. A Run that is superseded still passes the program's calls on."""
        if not self.is_superseded:
            self._hooks.detach()
        if self._continued:
            self._worker.put(self._continued.claim.release)
        if self.run and not self._live.is_programs:
            compat.detach(self.run)
            if wandb.run is self.run:
                compat.unset_global_run()

    def _attach(self, handle: RunHandle) -> None:
        """Make a Run for the run that the side process has started."""
        try:
            with self._process.init_lock:
                if self.is_superseded or not self._live.writers:
                    return
                run = sdk.attach(handle)
                compat.check_run(run, to_share=True)
                self._hooks.let_program_override_config(run)
                self._hooks.attach(run, self._on_programs_finish)
                self.run = run
                if self._live.is_global and wandb.run is None:
                    self._process.not_programs = run
                    compat.set_global_run(run)
                if not self._live.writers:  # the last has closed meanwhile
                    self.withdraw()
        except UploadStopped as error:
            line = f"there is no Run object: {describe(error)}"
            self._live.last_writer.reporter.once("run object", line)
        finally:
            self.is_ready.set()

    def _forget_broken_run(self) -> None:
        with self._process.init_lock:
            if self.run and self._live.is_programs:
                sdk.forget_if_core_is_dead(self.run)
            elif self.run and not self.is_superseded:
                compat.detach(self.run)
                sdk.release_id(self.run.id, compat.session_of(self.run))
        self.is_ready.set()

    def _is_uploading(self) -> bool:
        """Return whether the program's rows reach its run by way of the journal."""
        return self._live.upload.status.state not in (UploadState.FAILED, UploadState.DISABLED)

    def _queue_programs_call(self, record: JournalRecord) -> None:
        live = self._live
        next(iter(live.writers), live.last_writer).log_for_program(record)

    def _prefix_for(self, writer: Writer) -> str:
        """The first folder's tags have no prefix. Another's get its name, or else its path."""
        taken = self._prefixes.values()
        prefix = f"{writer.folder.path.name}/"
        if prefix in taken:
            prefix = f"{os.path.relpath(writer.folder.path)}/"
        if "" not in taken and not writer.is_second_writer():
            prefix = ""
        return self._prefixes.setdefault(str(writer.folder), prefix)

    def _on_programs_finish(
        self, finish: Callable[..., None], exit_code: int | None = None
    ) -> None:
        """Upload what is queued first. If the run is ours, that also ends it."""
        live = self._live
        self._hooks.record_disabled_summary()
        for writer in live.writers[::-1]:
            writer.end_with_programs_run(exit_code or 0)
        self._process.last_logged_to = None
        self._process.on_change()
        if not (live.is_programs and self.run):
            return
        self._worker.put().wait(_FORGET_SECONDS)
        if not self.run.disabled and compat.is_detached(self.run):  # its core process has died
            compat.unset_global_run()
            return
        status = live.upload.status
        is_known = status.state is UploadState.CLOSED and status.exit_code != (exit_code or 0)
        finish(status.exit_code if is_known else exit_code)  # the run's status is its trainer's
        if live.upload.status.awaits_confirmation:
            asked = live.upload.confirm_programs_run(compat.has_finished_in_time(self.run))
            live.last_writer.wait_at_end(asked)


def _has_made_up_id(run: wandb.Run) -> bool:
    """Return whether the program seems to have left the run's id to wandb."""
    is_asked_for = os.environ.get("WANDB_RUN_ID") or run.settings.sweep_id
    return not is_asked_for and len(run.id) == 8 and run.id.isalnum() and run.id == run.id.lower()
