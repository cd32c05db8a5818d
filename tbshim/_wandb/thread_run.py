"""A run that is uploaded from a thread of the trainer, and shared with the program."""

import contextlib
import enum
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import wandb

from tbshim._base.plain import plain_config
from tbshim._base.records import JournalRecord
from tbshim._base.reporter import Reporter
from tbshim._base.settings import server_lag
from tbshim._base.worker import Flag
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.upload_thread import UploadState, UploadThread
from tbshim._wandb import compat, sdk
from tbshim._wandb.client import WandbClient
from tbshim._wandb.hooks import RunHooks, settings_of
from tbshim._wandb.late_init import InitCall
from tbshim._wandb.options import ClientOptions, options_of

# A program that calls `wandb.init` just after its first point should find no run in the way.
_START_DELAY_SECONDS = 1
# After `wandb.finish()`, the program may well set up its next trial before it calls `wandb.init`.
_START_DELAY_AFTER_FINISH_SECONDS = 30
# The most that the program's `wandb.init` waits for us, besides the wait for the server's count:
# long enough to learn of an outage.
RUN_START_SECONDS = 15


class Owner(enum.Enum):
    """Who may end a run. docs/sharing.md has the rules."""

    NOBODY = enum.auto()  # it has ended
    TBSHIM = enum.auto()
    PROGRAM = enum.auto()


class Writer(Protocol):
    """What a run needs of a writer. `_trainer/run_binding.py` implements it."""

    folder: LogFolder
    client_options: ClientOptions
    names: dict[str, Any]  # the project, entity, run id and run key that its code asks for
    reporter: Reporter
    close_timeout: float
    has_program_finished_its_run: bool
    last_run_id: str | None  # of the run that it has fed before, and is to continue

    def log_for_program(self, record: JournalRecord) -> None:
        """Queue a record of something that the program did, like a call of the writer."""

    def describe_run(self, record: JournalRecord) -> None:
        """Queue a record that describes the run."""

    def is_second_writer(self) -> bool:
        """Return whether a writer on another folder was built first, and has yet to log."""

    def end_with_programs_run(self, exit_code: int) -> None:
        """End the stream, since the program is finishing the run, and wait for its upload."""

    def wait_at_end(self, flag: Flag) -> None:
        """Have the writer's next close, and the program's exit, wait for a flag."""

    def changing_run(self, keeps_points: bool) -> contextlib.AbstractContextManager[None]:
        """Leave the run for the length of the block, and then find one anew."""


@dataclass
class ProcessRuns:
    """The runs of this process's writers. `on_change` is called when one of them changes owner."""

    on_change: Callable[[], None]
    open: list["ThreadRun"] = field(default_factory=list)
    last_ended: dict[str, Flag] = field(default_factory=dict)  # by folder; set once it is free
    started_by_us: weakref.WeakSet[wandb.Run] = field(default_factory=weakref.WeakSet)
    wandbs_own_log: Any = None  # to put back when no run is ours
    inherited: object = None  # in a forked child, the parent's `wandb.run`
    has_seen_init: bool = False  # or a run that the program has started

    def programs_run(self) -> wandb.Run | None:
        """Return `wandb.run`, if the program has started it in this process."""
        if wandb.run is self.inherited or wandb.run in self.started_by_us:
            return None
        return wandb.run


class ThreadRun:
    """One run and the writers that feed it, from their first point until it ends.

    `joined` is the program's run, if that is the one. Otherwise a run is started.
    """

    def __init__(self, process: ProcessRuns, writer: Writer, joined: wandb.Run | None) -> None:
        self.folder = writer.folder
        self.names = writer.names
        self.continued_id = writer.last_run_id
        self.writers: list[Writer] = []
        self.environment = dict(os.environ)  # as it was when the run was chosen
        # Whether this is the run that `wandb.run` and `wandb.log` stand for.
        self.is_global: bool = bool(joined) or not any(run.is_global for run in process.open)
        # It only continues a run that the program has had, so a later `wandb.init` means another.
        self.is_continuation = writer.has_program_finished_its_run and not joined
        self.owner = Owner.TBSHIM
        self.programs_options: ClientOptions = {}
        self._process = process
        # The program's call would have continued the folder's run, had tbshim been there to see it.
        self._may_continue = False
        self._last_writer = writer
        self._prefixes: dict[str, str] = {}  # of the tags, by folder
        self._run_objects: list[wandb.Run] = []  # there is a new one after each fault
        self._hooks = RunHooks(self._queue_programs_call)
        if joined:
            self.owner = Owner.PROGRAM
            self.programs_options = options_of(joined)
            is_first = not process.has_seen_init or (joined.disabled and not process.last_ended)
            self._may_continue = is_first and _has_made_up_id(joined)
            process.has_seen_init = True
        options = writer.client_options | self.programs_options
        self.client = WandbClient(options, writer.reporter, joined=joined, on_start=self._on_start)
        self.upload = UploadThread(
            self.client,
            writer.reporter,
            after=process.last_ended.get(str(self.folder)),
            start_delay=self._start_delay(),
            shares_gil=True,
            close_timeout=writer.close_timeout,
        )
        process.open.append(self)
        if joined:
            self._run_objects.append(joined)
            self._hooks.attach(joined, self._on_programs_finish)
            self.upload.hurry()
        elif self.is_global:
            if not isinstance(getattr(wandb.log, "__self__", None), RunHooks):
                process.wandbs_own_log = wandb.log
            wandb.log = self._hooks.log  # it would raise until the run has started
        process.on_change()

    @property
    def is_programs(self) -> bool:
        return self.owner is Owner.PROGRAM

    @property
    def run(self) -> wandb.Run | None:
        return self.client.run

    @property
    def url(self) -> str | None:
        return self.client.url or self.upload.stored_url

    @property
    def awaits_confirmation(self) -> bool:
        """Whether we are done with a run of the program's, and W&B has yet to show our rows."""
        is_online = self.client.is_joined and self.client.mode() == "online"
        return (
            is_online and self.upload.state is UploadState.CLOSED and not self.upload.is_confirmed
        )

    @property
    def needs_standby(self) -> bool:
        """Not so a run that another process of the program has started, and goes on with."""
        run = self.run
        if run is None or not self.is_programs:
            return True
        return run.settings.x_primary and not (run.disabled or compat.is_attached(run))

    def target(self) -> dict[str, Any]:
        """Return the settings that say which run this is, as far as that is known yet."""
        server = {"base_url": wandb.setup().settings.base_url}
        state = {"is_continued": self.upload.has_earlier_streams()}
        return server | self.client.options | self.upload.run_names() | state

    def suits(self, writer: Writer) -> bool:
        """Return False if the writer names another run."""
        of_program = {}
        if self.is_programs:
            of_program = settings_of(self._run_objects[-1])
        return all(v in (self.names.get(k), of_program.get(k)) for k, v in writer.names.items())

    def add_writer(self, writer: Writer) -> None:
        self.writers.append(writer)
        if self.is_programs:
            self._describe_to(writer)

    def remove_writer(self, writer: Writer) -> None:
        """Call before the writer's stream is ended. After its last writer, a run takes no more."""
        self.writers.remove(writer)
        self._last_writer = writer
        if self.is_programs:  # it may have been renamed
            writer.describe_run(JournalRecord("settings", settings_of(self._run_objects[-1])))
        if self.writers:
            return
        if self.is_programs:
            self._run_objects = []
            self.is_global = False
        self.owner = Owner.NOBODY
        self._process.last_ended[str(self.folder)] = self.upload.has_ended
        self._process.open.remove(self)
        self.undo_patches()

    def undo_patches(self) -> None:
        """Leave wandb as it was. Call it again after the upload, which may have started the run."""
        self._hooks.detach()
        if wandb.run in self._run_objects:
            compat.unset_global_run()
        has_successor = wandb.run is not None or any(run.is_global for run in self._process.open)
        if self.is_global and not has_successor:
            wandb.log = self._process.wandbs_own_log
            if self._hooks.has_logged:  # like any call after close(), the next reopens the writer
                wandb.log = self._hooks.log
        self._process.on_change()

    def kill_core(self) -> None:
        sdk.kill_core()

    def hand_over(self, call: InitCall) -> wandb.Run | None:
        """Make our run the program's, as the result of its call. None if it cannot be started."""
        self.upload.hurry()
        self.upload.need_run()
        run = self.client.hand_over(
            RUN_START_SECONDS + server_lag(),
            lambda: self.upload.is_active,
            self.upload.has_run_object,
        )
        if run is None:
            return None
        self.owner = Owner.PROGRAM
        self._process.started_by_us.difference_update(self._run_objects)
        compat.show_to_program(run)
        if not call.wants_separate_run:
            compat.set_global_run(run)
        if self.upload.has_joined_live_run:
            call.add_config_to(run)
        else:
            call.apply_to(run)
        if self.upload.has_earlier_streams():
            compat.allow_config_changes(run)
        for writer in self.writers:
            self._describe_to(writer)
        self._process.on_change()
        return run

    def _start_delay(self) -> float:
        if self.is_continuation:
            return _START_DELAY_AFTER_FINISH_SECONDS
        return _START_DELAY_SECONDS

    def _queue_programs_call(self, record: JournalRecord) -> None:
        self.upload.need_run()  # what the program logs may be more than a journal can hold
        next(iter(self.writers), self._last_writer).log_for_program(record)

    def _on_start(self, run: wandb.Run) -> None:
        """On the uploader's thread: it has started the run, or started it again after a fault."""
        earlier = self._run_objects
        self._run_objects = [*earlier, run]
        self._process.started_by_us.update(self._run_objects)
        if self.is_programs:  # the program's core process has died, so the run is ours now
            self.owner = Owner.TBSHIM
            self.is_continuation = True
            self._process.on_change()
        if self.owner is Owner.TBSHIM:
            self._hooks.attach(run, self._on_programs_finish)
            for stale in earlier:
                compat.redirect(stale, run)
            if self.is_global and self._process.programs_run() is None:
                compat.set_global_run(run)

    def _describe_to(self, writer: Writer) -> None:
        """Put the program's run in a writer's journal, for a later sync."""
        run = self._run_objects[-1]
        settings = settings_of(run)
        settings["prefix"] = self._prefix_for(writer)
        settings["home"] = os.path.relpath(self.folder.path, writer.folder.path)
        if self._may_continue:
            settings["may_continue"] = True
        writer.describe_run(JournalRecord("settings", settings))
        writer.describe_run(JournalRecord("config", plain_config(dict(run.config), None)))

    def _prefix_for(self, writer: Writer) -> str:
        """The first folder's tags have no prefix. Another's get its name, or else its path."""
        taken = self._prefixes.values()
        prefix = f"{writer.folder.path.name}/"
        if prefix in taken:
            prefix = f"{os.path.relpath(writer.folder.path)}/"
        if "" not in taken and not writer.is_second_writer():
            prefix = ""
        return self._prefixes.setdefault(str(writer.folder), prefix)

    def _failure_of_others(self) -> int:
        """An evaluator that ends last must not mark the run of a failed trainer as finished."""
        if self.upload.has_ended.is_set:
            return self.upload.exit_code()
        return 0

    def _on_programs_finish(
        self, finish: Callable[..., None], exit_code: int | None = None
    ) -> None:
        """Upload what is queued first. If the run is ours, that also ends it."""
        is_programs = self.is_programs
        self._hooks.has_logged = False
        self._hooks.record_disabled_summary()
        for writer in self.writers[::-1]:
            writer.end_with_programs_run(exit_code or 0)
        if is_programs:
            finish(exit_code or self._failure_of_others() or exit_code)
            if self.upload.has_ended.is_set:
                self._last_writer.wait_at_end(self.upload.note_finished_by_program())


def _has_made_up_id(run: wandb.Run) -> bool:
    """Return whether the program seems to have left the run's id to wandb."""
    is_asked_for = os.environ.get("WANDB_RUN_ID") or run.settings.resume or run.settings.sweep_id
    return not is_asked_for and len(run.id) == 8 and run.id.isalnum() and run.id == run.id.lower()
