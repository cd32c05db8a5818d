"""Whether a writer uses W&B, which run it feeds, and how it moves to another."""

import functools
import sys
import time
from typing import Any, Protocol

from tbshim._base import redact
from tbshim._base.import_hooks import when_imported
from tbshim._base.reporter import Reporter, describe_error
from tbshim._base.threads import Flag
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import THIS_MACHINE
from tbshim._folder.record_kinds import Closed, End, JournalRecord, LogCall, Settings
from tbshim._runs.protocols import TrainerStream, UploadStopped, WandbUnusable
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import check_for_wandb
from tbshim._sharing import live_runs
from tbshim._sharing.live_runs import LiveRun, WrittenStream, process_runs, session_options
from tbshim._upload.claim import second_run_warning
from tbshim._uploader_process.messages import import_wandb
from tbshim._writer import process
from tbshim._writer.dispatch import EventFiles, WriterQueue, dispatcher
from tbshim._writer.recorder import Recorder, StreamHeader, settings_of_run

# Begins to watch the script's wandb once the script imports that, if it ever does.


@functools.cache
def watch_for_wandb() -> None:
    when_imported("wandb", _start_watching)


def _start_watching() -> None:
    try:
        import_wandb(to_share=False)
        from tbshim._sharing import patches
    except Exception as error:  # the script's import must not fail for it
        Reporter().debug(f"the program's wandb is not watched: {describe_error(error)}")
        return
    process_runs.on_change = patches.patch_while_needed
    process_runs.before_joining = patches.stop_watching_for_early_row
    process_runs.on_change()


# Finds out, when a writer is built, whether it is to use W&B.


def remember_wandb_keys() -> None:
    """A key that the script has given to `wandb.login` may be in no variable and no file."""
    redact.remember(session_options().get("api_key"))


def prepare_wandb(config: WandBConfig, folder: LogFolder, reporter: Reporter) -> bool:
    """Return whether the writer is to log to W&B. Raises ValueError for a wrong setting."""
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
    watch_for_wandb()
    tensorboard_sync = sys.modules.get("tbshim._sharing.patches")  # if wandb is in use
    if tensorboard_sync and tensorboard_sync.is_reading(folder.path):
        reporter.warn(
            f"wandb.init(sync_tensorboard=True) is already uploading {folder}, so this writer only"
            " writes event files. Remove that argument to let tbshim upload"
        )
        return False
    return True


# The run binding: which run a writer feeds now, and how it moves from one to the next.


class Session(Protocol):
    """What a binding needs of its writer's session."""

    folder: LogFolder
    reporter: Reporter
    recorder: Recorder
    queue: WriterQueue
    files: EventFiles

    def submit_record(self, record: JournalRecord) -> None: ...
    def is_second_writer(self) -> bool: ...

    def run_object(self, waits: bool) -> Any: ...
    def end_stream(self, exit_code: int) -> None: ...

    def replace_closed_writers(self) -> None: ...


class RunBinding:
    """Implements `_sharing.writers.Writer`.

    Hold `process.lock` to call `on_call`, `bind` and `unbind`. A signal handler may log between
    any two of their lines.
    """

    def __init__(self, session: Session, config: WandBConfig, header: StreamHeader) -> None:
        self.folder = session.folder
        self.reporter = session.reporter
        self.config = config
        self.names = _run_names(config, header)
        self.uses_wandb = config.mode != "disabled"
        self.has_script_finished_run = False
        self.last_run_id: str | None = None
        self.is_bound = False
        self.has_been_bound = False
        self.wants_run = False  # a call for W&B has come since the writer was last unbound
        self.run: LiveRun | None = None  # the latest, which may have ended
        self.endings: list[Flag] = []  # of the runs that this writer was the last to leave
        self._session = session
        self._header = header
        self._queue = session.queue
        self._setting_tags: set[str] = set()
        self._is_paused = False
        self._has_told_uploader_process = True

    @property
    def is_in_script_run(self) -> bool:
        return self.is_bound and self.run is not None and self.run.is_script_run

    @property
    def named_id(self) -> str | None:
        return self._header.settings.get("run_id")

    def on_call(self, tag: str, is_setting: bool) -> None:
        """Bind for a call that goes to W&B, unless it is a setting that comes for the first time.

        Scripts log their arguments before they call `wandb.init`, which may choose the run.
        """
        self.wants_run = True
        if is_setting and tag not in self._setting_tags:
            self._setting_tags.add(tag)
        else:
            self.bind()

    def bind(self, may_join: bool = True) -> None:
        """Find a run for the writer, if it has none."""
        if self.is_bound:
            return
        self.is_bound = True
        self.has_been_bound = True
        dispatcher.add_user(self)
        settings: dict[str, Any] = {"has_run": True} | self._settings_from_wandb_setup()
        self.last_run_id = None
        if self.run:
            settings.update(self.run.upload.status.run_names)
            self.last_run_id = settings.get("run_id")
        self.add_run_record(Settings(settings))
        self.run = run = self._find_run(may_join)
        if run:
            self._queue.put_task(lambda: self._add_stream_to(run))
            self._has_told_uploader_process = False
            run.upload.wait_for_uploader_process()
            self._session.replace_closed_writers()

    def unbind(self, exit_code: int, awaits_exit: bool = False) -> Flag:
        """End the stream. Return a flag that is set once the run has all that it is to get.

        If it `awaits_exit`, the process's true exit status may yet take the place of `exit_code`.
        """
        self.wants_run = False
        run = self._leave_run()
        self.add_run_record(End(exit_code, time.time(), awaits_exit))
        done = self._finish_with(run)
        dispatcher.remove_user(self)
        self.is_bound = False
        self._queue.fast_path.close()
        return done

    def drain(self) -> Flag:
        """Send every row so far, and stay bound. Return a flag that is set once that is done."""
        self.add_run_record(LogCall({}, commit=True))  # a row that the script may have begun
        return self._drain(self.run)

    def mark_closed(self) -> None:
        """The writer is closed and its stream goes on, so its silence is no stall."""
        if self.is_bound:
            self.add_run_record(Closed())

    def wait_for_command_sent(self) -> None:
        """Call it after a flush. It waits briefly, and only once for each run."""
        if self.run and not self._has_told_uploader_process:
            self._has_told_uploader_process = True
            self.run.upload.wait_for_command_sent()

    def use_run_id(self, run_id: str) -> None:
        self._header.settings["run_id"] = run_id  # for its later streams
        self.add_run_record(Settings({"run_id": run_id}))
        # Not from here, since a logging handler may wait for `process.lock`.
        self._queue.put_task(lambda: self.reporter.warn(second_run_warning(run_id)))

    def log_for_script(self, record: JournalRecord) -> None:
        self._session.submit_record(record)

    def add_run_record(self, record: JournalRecord) -> None:
        self._queue.put_record(record)

    def run_for_media(self) -> Any:
        waits = not (self.is_bound and self.run and self.run.run_object)
        return self._session.run_object(waits)

    def is_second_writer(self) -> bool:
        return self._session.is_second_writer()

    def join_run(self) -> None:
        with process.lock:
            if self._is_paused:
                self._is_paused = self.is_bound = False
                self.run = None
            self.bind()

    def pause_run(self) -> None:
        with process.lock:
            self._leave_run()
            self._is_paused = True

    def end_stream_in_old_run(self) -> None:
        with process.lock:
            self._is_paused = self.is_bound = False
            self.bind(may_join=False)
            self.unbind(exit_code=0)
            self._is_paused = self.is_bound = True

    def written_stream(self) -> WrittenStream | None:
        found: list[WrittenStream] = []

        def note() -> None:
            stream = self._session.recorder.open_stream()
            found.append(WrittenStream(self._own_stream(stream.name), stream.spec.settings))

        self._queue.put_task(note)
        files = self._session.files
        is_written = files.flush() and not (files.appender and files.appender.is_failing)
        return found[0] if is_written else None

    def end_with_script_run(self, exit_code: int) -> None:
        self.has_script_finished_run = True
        self._session.end_stream(exit_code)

    def wait_at_end(self, flag: Flag) -> None:
        self.endings.append(flag)
        process.wait_at_exit(flag, self.config.close_timeout)

    def _settings_from_wandb_setup(self) -> dict[str, Any]:
        """The script may call `wandb.setup` at any time before its first point."""
        if not (session_settings := live_runs.session_options()):
            return {}
        without = settings_of_run(self.config, self.folder, session_settings={})
        settings = settings_of_run(self.config, self.folder, session_settings)
        return {name: value for name, value in settings.items() if value != without.get(name)}

    def _find_run(self, may_join: bool) -> LiveRun | None:
        # Without W&B, a disabled run of the script's still says what a later sync is to make.
        has_disabled_run = getattr(live_runs.process_runs.script_run(), "disabled", False)
        if not (self.uses_wandb or (has_disabled_run and self._session.files.appender)):
            return None
        try:
            return live_runs.run_for(self, may_join)
        except UploadStopped as error:
            self.reporter.warn_once("wandb", WandbUnusable(error).warning())
            self.uses_wandb = False
            return None

    def _leave_run(self) -> LiveRun | None:
        if not (self.is_bound and self.run) or self._is_paused:
            return None
        self.run.remove_writer(self)
        return self.run

    def _own_stream(self, name: str) -> TrainerStream:
        if appender := self._session.files.appender:
            return TrainerStream(
                name, self.folder.path, appender.private_folder, appender.is_private
            )
        return TrainerStream(name, self.folder.path, self.folder.path)

    def _add_stream_to(self, run: LiveRun) -> None:
        recorder = self._session.recorder
        stream = recorder.open_stream()
        recorder.publish()
        written = self._session.files.written()
        run.upload.add(self._own_stream(stream.name), written, recorder.counts)

    def _finish_with(self, run: LiveRun | None) -> Flag:
        """The last writer to leave a run ends it."""
        if run is None or run.writers:
            return self._drain(run)
        self.endings = [flag for flag in self.endings if not flag.is_set]
        self.endings.append(run.upload.has_ended)
        began = THIS_MACHINE.uptime()
        self._queue.put_task(lambda: run.upload.end(self._session.files.written(), began))
        return run.upload.has_delivered

    def _drain(self, run: LiveRun | None) -> Flag:
        done = Flag()
        if run:
            self._queue.put_task(lambda: run.upload.drain(self._session.files.written(), done))
        else:
            done.set()
        return done


def _run_names(config: WandBConfig, header: StreamHeader) -> dict[str, Any]:
    """Return what the writer's own code, as opposed to a variable, says of which run it wants."""
    names = {
        "project": config.project,
        "entity": config.entity,
        "run_id": config.run_id,
        "slot": header.settings.get("slot"),
    }
    return {name: value for name, value in names.items() if value}
