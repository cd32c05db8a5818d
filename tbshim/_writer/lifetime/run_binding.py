"""The run binding: which run a writer feeds now, and how it moves from one to the next."""

import time
from typing import Any, Protocol

from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._folder.journal.record_kinds import Closed, End, JournalRecord, LogCall, Settings
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.machine import THIS_MACHINE
from tbshim._settings.config import WandBConfig
from tbshim._sharing import live_runs
from tbshim._sharing.live_runs import LiveRun
from tbshim._sharing.writers import WrittenStream
from tbshim._upload.choose.claim import line_about_second_run
from tbshim._upload.orders import OwnStream
from tbshim._upload.protocols import UploadStopped, WandbUnusable
from tbshim._writer.lifetime import process
from tbshim._writer.queue.dispatch import dispatcher
from tbshim._writer.queue.event_files import EventFiles
from tbshim._writer.queue.opening import settings_of_run
from tbshim._writer.queue.recorder import Opening, Recorder
from tbshim._writer.queue.writer_queue import WriterQueue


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

    Hold `process.lock` to call `note_call`, `bind` and `unbind`. A signal handler may log between
    any two of their lines.
    """

    def __init__(self, session: Session, config: WandBConfig, opening: Opening) -> None:
        self.folder = session.folder
        self.reporter = session.reporter
        self.config = config
        self.names = _run_names(config, opening)
        self.uses_wandb = config.mode != "disabled"
        self.has_program_finished_its_run = False
        self.last_run_id: str | None = None
        self.is_bound = False
        self.has_been_bound = False
        self.wants_run = False  # a call for W&B has come since the writer was last unbound
        self.run: LiveRun | None = None  # the latest, which may have ended
        self.endings: list[Flag] = []  # of the runs that this writer was the last to leave
        self._session = session
        self._opening = opening
        self._queue = session.queue
        self._setting_tags: set[str] = set()
        self._is_aside = False
        self._has_told_side_process = True

    @property
    def is_in_programs_run(self) -> bool:
        return self.is_bound and self.run is not None and self.run.is_programs

    @property
    def named_id(self) -> str | None:
        return self._opening.settings.get("run_id")

    def note_call(self, tag: str, is_setting: bool) -> None:
        """Bind for a call that goes to W&B, unless it is a setting that comes for the first time.

        Programs log their arguments before they call `wandb.init`, which may choose the run.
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
        self.describe_run(Settings(settings))
        self.run = run = self._find_run(may_join)
        if run:
            self._queue.put_task(lambda: self._add_stream_to(run))
            self._has_told_side_process = False
            run.upload.wait_for_start_of_side_process()
            self._session.replace_closed_writers()

    def unbind(self, exit_code: int, awaits_exit: bool = False) -> Flag:
        """End the stream. Return a flag that is set once the run has all that it is to get.

        If it `awaits_exit`, the process's true exit status may yet take the place of `exit_code`.
        """
        self.wants_run = False
        run = self._leave_run()
        self.describe_run(End(exit_code, time.time(), awaits_exit))
        done = self._finish_with(run)
        dispatcher.remove_user(self)
        self.is_bound = False
        self._queue.fast_path.close()
        return done

    def drain(self) -> Flag:
        """Send every row so far, and stay bound. Return a flag that is set once that is done."""
        self.describe_run(LogCall({}, commit=True))  # a row that the program may have begun
        return self._drain(self.run)

    def note_closed(self) -> None:
        """The writer is closed and its stream goes on, so its silence is no stall."""
        if self.is_bound:
            self.describe_run(Closed())

    def wait_until_side_process_knows(self) -> None:
        """Call it after a flush. It waits briefly, and only once for each run."""
        if self.run and not self._has_told_side_process:
            self._has_told_side_process = True
            self.run.upload.wait_until_side_process_knows()

    def take_other_id(self, run_id: str) -> None:
        self._opening.settings["run_id"] = run_id  # for its later streams
        self.describe_run(Settings({"run_id": run_id}))
        # Not from here, since a logging handler may wait for `process.lock`.
        self._queue.put_task(lambda: self.reporter.say(line_about_second_run(run_id)))

    def log_for_program(self, record: JournalRecord) -> None:
        self._session.submit_record(record)

    def describe_run(self, record: JournalRecord) -> None:
        self._queue.put_record(record)

    def run_for_media(self) -> Any:
        waits = not (self.is_bound and self.run and self.run.run_object)
        return self._session.run_object(waits)

    def is_second_writer(self) -> bool:
        return self._session.is_second_writer()

    def join_run(self) -> None:
        with process.lock:
            if self._is_aside:
                self._is_aside = self.is_bound = False
                self.run = None
            self.bind()

    def step_aside(self) -> None:
        with process.lock:
            self._leave_run()
            self._is_aside = True

    def end_stream_in_its_run(self) -> None:
        with process.lock:
            self._is_aside = self.is_bound = False
            self.bind(may_join=False)
            self.unbind(exit_code=0)
            self._is_aside = self.is_bound = True

    def written_stream(self) -> WrittenStream | None:
        found: list[WrittenStream] = []

        def note() -> None:
            stream = self._session.recorder.open_stream()
            found.append(WrittenStream(self._own_stream(stream.name), stream.spec.settings))

        self._queue.put_task(note)
        files = self._session.files
        is_written = files.flush() and not (files.appender and files.appender.is_failing)
        return found[0] if is_written else None

    def end_with_programs_run(self, exit_code: int) -> None:
        self.has_program_finished_its_run = True
        self._session.end_stream(exit_code)

    def wait_at_end(self, flag: Flag) -> None:
        self.endings.append(flag)
        process.wait_at_exit(flag, self.config.close_timeout)

    def _settings_from_wandb_setup(self) -> dict[str, Any]:
        """The program may call `wandb.setup` at any time before its first point."""
        if not (of_session := live_runs.session_options()):
            return {}
        without = settings_of_run(self.config, self.folder, of_session={})
        settings = settings_of_run(self.config, self.folder, of_session)
        return {name: value for name, value in settings.items() if value != without.get(name)}

    def _find_run(self, may_join: bool) -> LiveRun | None:
        # Without W&B, a disabled run of the program's still says what a later sync is to make.
        has_disabled_run = getattr(live_runs.process.programs_run(), "disabled", False)
        if not (self.uses_wandb or (has_disabled_run and self._session.files.appender)):
            return None
        try:
            return live_runs.run_for(self, may_join)
        except UploadStopped as error:
            self.reporter.once("wandb", WandbUnusable(error).line())
            self.uses_wandb = False
            return None

    def _leave_run(self) -> LiveRun | None:
        if not (self.is_bound and self.run) or self._is_aside:
            return None
        self.run.remove_writer(self)
        return self.run

    def _own_stream(self, name: str) -> OwnStream:
        if appender := self._session.files.appender:
            return OwnStream(name, self.folder.path, appender.private_folder, appender.is_private)
        return OwnStream(name, self.folder.path, self.folder.path)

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


def _run_names(config: WandBConfig, opening: Opening) -> dict[str, Any]:
    """Return what the writer's own code, as opposed to a variable, says of which run it wants."""
    names = {
        "project": config.project,
        "entity": config.entity,
        "run_id": config.run_id,
        "slot": opening.settings.get("slot"),
    }
    return {name: value for name, value in names.items() if value}
