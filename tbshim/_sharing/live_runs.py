"""Decides which of the process's runs a writer feeds. It works without wandb.

Once the program has imported that, `program.py` watches what it does with it. docs/wandb-calls.md has
the rules.
"""

import contextlib
import dataclasses
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tbshim._base.reporter import describe
from tbshim._base.threads.worker import Flag
from tbshim._folder.storage.locations import open_folder
from tbshim._hosting.clients import import_wandb
from tbshim._hosting.hosted_upload import HostedUpload
from tbshim._hosting.messages import Setup, Trainer
from tbshim._settings.config import WandBConfig
from tbshim._sharing.writers import Continued, Writer
from tbshim._upload.choose.run_choice import first_free
from tbshim._upload.orders import Status
from tbshim._upload.protocols import UploadStopped, WandbUnusable

if TYPE_CHECKING:
    import wandb

    from tbshim._sharing.run_object import RunObject

# A program that calls `wandb.init` just after its first point should find no run in the way.
_START_DELAY_SECONDS = 1
# After `wandb.finish()`, the program may well set up its next trial before it calls `wandb.init`.
_START_DELAY_AFTER_FINISH_SECONDS = 30


class LiveRun:
    """One run and the writers that feed it, from their first point until it ends.

    `joined` is the program's run, if that is the one. The constructor then may raise UploadStopped.
    """

    def __init__(self, writer: Writer, joined: "wandb.Run | None" = None) -> None:
        self.folder = writer.folder
        self.names = writer.names
        self.continued_id = writer.last_run_id
        self.named_id = joined.id if joined else _take_named_id(writer)
        self.may_share = may_share(writer)
        self.writers: list[Writer] = []
        self.last_writer = writer
        self.is_programs = joined is not None
        # It only continues a run that the program has had, so a later `wandb.init` means another.
        self.is_continuation = writer.has_program_finished_its_run and not joined
        self.run_object: RunObject | None = None
        setup = _setup_for(writer, joined)
        if joined or writer.config.uploader == "thread":
            self.run_object = self._new_run_object(joined)
            setup = self.run_object.added_to(setup)
        delay = _START_DELAY_AFTER_FINISH_SECONDS if self.is_continuation else _START_DELAY_SECONDS
        self.upload = HostedUpload(
            setup,
            writer.reporter,
            after=process.last_ended.get(str(self.folder)),
            start_delay=delay,
            on_status=self._on_status,
        )
        if joined:
            self.upload.need_run()
            self.upload.hurry()
        process.open.append(self)

    @property
    def is_global(self) -> bool:
        """Whether this is the run that `wandb.run` and `wandb.log` stand for."""
        return self is process.global_run()

    def suits(self, writer: Writer) -> bool:
        """Return False if the writer names another run."""
        theirs = self.run_object.settings() if self.run_object and self.is_programs else {}
        return all(v in (self.names.get(k), theirs.get(k)) for k, v in writer.names.items())

    def add_writer(self, writer: Writer) -> None:
        self.writers.append(writer)
        if self.run_object and self.is_programs:
            self.run_object.describe_to(writer)

    def remove_writer(self, writer: Writer) -> None:
        """Call before the writer's stream is ended. After its last writer, a run takes no more."""
        self.writers.remove(writer)
        self.last_writer = writer
        if self.run_object and self.is_programs:
            self.run_object.describe_names_to(writer)  # it may have been renamed
        if not self.writers:
            process.last_ended[str(self.folder)] = self.upload.has_delivered
            process.open.remove(self)
            if self.run_object:
                self.run_object.withdraw()
            process.on_change()

    def ask_for_run_object(self) -> "RunObject | None":
        """Have the run in this process's wandb-core from now on. Return None if that cannot be."""
        if self.may_share and self.run_object is None and not self.upload.has_ended.is_set:
            try:
                self.run_object = self._new_run_object(None)
            except UploadStopped as error:
                line = f"there is no Run object: {describe(error)}"
                self.last_writer.reporter.once("run object", line)
                return None
            self.upload.move_to(self.run_object.added_to(self.upload.setup))
        if self.run_object:
            self.upload.need_run()
            self.upload.hurry()
        return self.run_object

    def _on_status(self, status: Status) -> None:
        if self.run_object:
            self.run_object.take_status(status)

    def _new_run_object(self, joined: "wandb.Run | None") -> "RunObject":
        import_wandb(to_share=True)
        from tbshim._sharing.run_object import RunObject

        return RunObject(self, process, joined)


@dataclasses.dataclass
class ProcessRuns:
    """This process's runs, and the writers that may share one with the program."""

    open: list[LiveRun] = dataclasses.field(default_factory=list)
    without_run: dict[Writer, None] = dataclasses.field(default_factory=dict)  # an ordered set
    last_ended: dict[str, Flag] = dataclasses.field(default_factory=dict)  # by folder
    # Of a writer that is about to join the run which the program's `wandb.init` has just resumed.
    claims: dict[Writer, Continued] = dataclasses.field(default_factory=dict)
    last_logged_to: Writer | None = None  # by a bare `wandb.log`, which may come after `close()`
    on_change: Callable[[], None] = lambda: None
    before_joining: Callable[[], None] = lambda: None
    not_programs: object = None  # a `wandb.run` that is ours, or the parent's of a forked child
    # Held by whoever may change `wandb.run`.
    init_lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    has_seen_init: bool = False  # or a run that the program has started

    def global_run(self) -> LiveRun | None:
        sharing = [run for run in self.open if run.may_share]
        return min(sharing, key=lambda run: not run.is_programs, default=None)

    def programs_run(self) -> "wandb.Run | None":
        """Return `wandb.run`, if the program has started it in this process."""
        run = getattr(sys.modules.get("wandb"), "run", None)
        return None if run is self.not_programs else run


def may_share(writer: Writer) -> bool:
    return writer.config.uploader != "process"


def session_options() -> dict[str, Any]:
    """Return what the program has given to `wandb.setup` or `wandb.login`, if it uses wandb."""
    if "wandb" in sys.modules:
        with contextlib.suppress(WandbUnusable):
            import_wandb(to_share=False)
            from tbshim._wandb import compat

            return compat.session_options()
    return {}


def watch_program(writer: Writer) -> None:
    """Until a new writer's first point, look out for what the program does with wandb."""
    if may_share(writer):
        process.without_run[writer] = None
        process.on_change()


def forget(writer: Writer) -> None:
    """Undo `watch_program`."""
    if writer in process.without_run:
        del process.without_run[writer]
        process.on_change()


def run_for(writer: Writer, may_join: bool = True) -> LiveRun:
    """Return the run for a writer's first point, with the writer added to it.

    Raises UploadStopped if that is a run of the program's, and cannot be shared.
    """
    process.without_run.pop(writer, None)
    process.before_joining()
    try:
        run = _open_run_for(writer, may_join)
        run.add_writer(writer)
    finally:
        process.on_change()
    return run


def _open_run_for(writer: Writer, may_join: bool) -> LiveRun:
    if may_join and may_share(writer) and (programs := process.programs_run()):
        joined = next(
            (r for r in process.open if r.run_object and r.run_object.run is programs), None
        )
        if joined is None:
            return LiveRun(writer, programs)
        if joined.suits(writer):
            return joined
    for run in process.open:
        is_same_run = writer.last_run_id is not None and writer.last_run_id == run.continued_id
        is_same_folder = run.folder.path == writer.folder.path
        is_alike = not run.is_programs and run.may_share == may_share(writer)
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
    taken = [run.named_id for run in process.open if run.folder.path != writer.folder.path]
    run_id = first_free(asked, taken)
    if run_id != asked:
        writer.take_other_id(run_id)
    return run_id


def _setup_for(writer: Writer, joined: "wandb.Run | None") -> Setup:
    programs_options = None
    if joined:
        import_wandb(to_share=True)
        from tbshim._wandb.options import options_of

        programs_options = options_of(joined)
    return Setup(
        _picklable(writer.config), Trainer.of_this_process(), session_options(), programs_options
    )


def _picklable(config: WandBConfig) -> WandBConfig:
    """Return a copy without any class of the program's, which the side process cannot unpickle."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(WandBConfig)}
    values["config"] = None
    values["local_dir"] = None
    if config.wandb_dir:
        values["wandb_dir"] = os.fspath(open_folder(config.wandb_dir).path)
    return WandBConfig(**values)


def _forget_parent() -> None:
    inherited = getattr(sys.modules.get("wandb"), "run", None)
    fresh = ProcessRuns(on_change=process.on_change, before_joining=process.before_joining)
    vars(process).update(vars(fresh), not_programs=inherited)


process = ProcessRuns()
os.register_at_fork(after_in_child=_forget_parent)
