"""The run binding: which run a writer feeds now, and how it moves from one to the next."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, Protocol

from tbshim._base.records import JournalRecord
from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._folder.log_folder import LogFolder
from tbshim._trainer import process
from tbshim._trainer.dispatch import dispatcher
from tbshim._trainer.hosting import Hosting, LiveRun
from tbshim._trainer.recorder import Recorder
from tbshim._trainer.writer_queue import WriterQueue


class Session(Protocol):
    """What a binding needs of its writer's session."""

    folder: LogFolder
    reporter: Reporter
    recorder: Recorder
    queue: WriterQueue

    def submit_record(self, record: JournalRecord) -> None: ...
    def is_second_writer(self) -> bool: ...
    def end_stream(self, exit_code: int) -> None: ...


class RunBinding:
    """A writer is bound from its first point for W&B until its stream ends.

    Hold `process.lock` to call `note_call`, `bind` and `unbind`. A signal handler may log between
    any two of their lines. The other methods are those of `_wandb.thread_run.Writer`.
    """

    def __init__(
        self, session: Session, hosting: Hosting, names: dict[str, Any], close_timeout: float
    ) -> None:
        self.close_timeout = close_timeout
        self.folder = session.folder
        self.reporter = session.reporter
        self.client_options = hosting.client_options
        self.names = names
        self.has_program_finished_its_run = False
        self.last_run_id: str | None = None
        self.is_bound = False
        self.has_been_bound = False
        self.wants_run = False  # a call for W&B has come since the writer was last unbound
        self.run: LiveRun | None = None  # the latest, which may have ended
        self.endings: list[Flag] = []  # of the runs that this writer was the last to leave
        self._session = session
        self._queue = session.queue
        self._hosting = hosting
        self._setting_tags: set[str] = set()

    @property
    def is_in_programs_run(self) -> bool:
        return self.is_bound and self.run is not None and self.run.is_programs

    def note_call(self, tag: str, is_setting: bool) -> None:
        """Bind for a call that goes to W&B, unless it is a setting that comes for the first time.

        Programs log their arguments before they call `wandb.init`, which may choose the run.
        """
        self.wants_run = True
        if is_setting and tag not in self._setting_tags:
            self._setting_tags.add(tag)
        else:
            self.bind()

    def bind(self) -> None:
        """Find a run for the writer, if it has none."""
        if self.is_bound:
            return
        self.is_bound = True
        self.has_been_bound = True
        dispatcher.add_user(self)
        settings: dict[str, Any] = {"has_run": True}
        self.last_run_id = None
        if self.run:
            settings.update(self.run.upload.run_names())
            self.last_run_id = settings.get("run_id")
        self.describe_run(JournalRecord("settings", settings))
        recorder = self._session.recorder
        if run := self._hosting.run_for(self):
            self.run = run
            self._queue.put_task(lambda: run.upload.add(self.folder, recorder.open_stream()))

    def unbind(self, exit_code: int | None) -> Flag:
        """Leave the run. Return a flag that is set once it has all that it is to get.

        The stream ends with `exit_code`. With None it goes on, and takes its points to another run.
        """
        self.wants_run = False
        run = None
        if self.is_bound and self.run:
            run = self.run
            run.remove_writer(self)
        if exit_code is not None:
            self.describe_run(JournalRecord("end", {"exit_code": exit_code, "time": time.time()}))
        elif run:
            recorder = self._session.recorder
            self._queue.put_task(lambda: run.upload.remove(self.folder, recorder.open_stream()))
        done = self._finish_with(run)
        dispatcher.remove_user(self)
        self.is_bound = False
        self._queue.fast_path.close()
        return done

    def drain(self) -> Flag:
        """Send every row so far, and stay bound. Return a flag that is set once that is done."""
        # This commits a row that the program has begun.
        commit: dict[str, Any] = {"values": {}, "step": None, "commit": True}
        self.describe_run(JournalRecord("log", commit))
        return self._drain(self.run)

    def log_for_program(self, record: JournalRecord) -> None:
        self._session.submit_record(record)

    def describe_run(self, record: JournalRecord) -> None:
        self._queue.put_record(record)

    def is_second_writer(self) -> bool:
        return self._session.is_second_writer()

    def end_with_programs_run(self, exit_code: int) -> None:
        self.has_program_finished_its_run = True
        self._session.end_stream(exit_code)

    def wait_at_end(self, flag: Flag) -> None:
        self.endings.append(flag)
        process.wait_at_exit(flag, self.close_timeout)

    @contextlib.contextmanager
    def changing_run(self, keeps_points: bool) -> Iterator[None]:
        with process.lock:
            if keeps_points:
                self.unbind(exit_code=None)
            else:
                self.unbind(exit_code=0)
            self.is_bound = True  # so that the calls that come meanwhile just queue
        try:
            yield
        finally:
            with process.lock:
                self.is_bound = False
                self.run = None
                self.bind()

    def _finish_with(self, run: "LiveRun | None") -> Flag:
        """The last writer to leave a run ends it."""
        if run is None or run.writers:
            return self._drain(run)
        self.endings = [flag for flag in self.endings if not flag.is_set]
        self.endings.append(run.upload.has_ended)
        self._queue.put_task(run.upload.end)
        return run.upload.has_ended

    def _drain(self, run: "LiveRun | None") -> Flag:
        done = Flag()
        if run:
            self._queue.put_task(lambda: run.upload.drain(done))
        else:
            done.set()
        return done
