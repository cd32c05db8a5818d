"""The life of one writer on a rank that logs: open, closed, and open again."""

import contextlib
import dataclasses
import enum
import os
import secrets
import shlex
import sys
import threading
import time
import weakref
from pathlib import Path
from traceback import TracebackException
from typing import Any, cast

from tbshim._base import exit_status, records, redact
from tbshim._base.records import DISABLED_STATS, CallKind, describe_losses
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag, on_tbshim_thread
from tbshim._folder import formats
from tbshim._folder.log_folder import open_folder
from tbshim._folder.record_kinds import JournalRecord, Output, Settings, Traceback
from tbshim._runs.jobs import READ_RUN
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import report_unknown_variables, wandb_setting
from tbshim._sharing.live_runs import process_runs, session_options
from tbshim._writer import forks, process
from tbshim._writer.appender import Appender
from tbshim._writer.closing import Shutdown
from tbshim._writer.console import Console
from tbshim._writer.dispatch import FLUSH_SECONDS, SLOTS, CallInfo, WriterQueue, dispatcher
from tbshim._writer.recorder import Recorder, StreamHeader, stream_header_for
from tbshim._writer.run_binding import RunBinding, prepare_wandb, remember_wandb_key
from tbshim._writer.trackers import OtherTracker

# The longest wait of `writer.run`: as long as one attempt to start a run may take.
_RUN_START_SECONDS = 30
_RUN_POLL_SECONDS = 0.1
# After a second Ctrl-C: enough to write the last points, and to tell the uploader.
_INTERRUPTED_SECONDS = 0.5
_MAX_ERROR_CHARACTERS = 300
_MAX_TRACEBACK_CHARACTERS = 16_000
_MAX_SECRET_CHARACTERS = 10_000


class State(enum.Enum):
    """Whether a session accepts calls."""

    OPEN = enum.auto()
    CLOSED = enum.auto()  # the next call reopens it. Its stream and its run may still be open.
    DISOWNED = enum.auto()  # in a forked child: the files and the run are the parent's


class Session:
    """Holds all of one writer's state: its queue, its event files and its binding to a run.

    `process.lock` guards the state. Only the script's threads take it, and none waits under it.
    A session does not keep its `writer`, so that it can tell when the script has dropped that.
    """

    def __init__(self, writer: Any, config: WandBConfig, suffix: str, flush_secs: float) -> None:
        redact.learn_from_process()
        remember_wandb_key()
        report_unknown_variables()
        self._writer_id = writer_id = secrets.token_hex(4)
        self.folder = folder = open_folder(str(writer.log_dir))
        self.reporter = reporter = cast(Reporter, writer._tbshim_reporter)
        open_here = [s for s in process.sessions_on(folder.path) if s.state is State.OPEN]
        self._job: str = open_here[0]._job if open_here else writer_id
        if not prepare_wandb(config, folder, reporter):
            config = dataclasses.replace(config, mode="disabled")
        header = stream_header_for(config, folder, self._job, reporter)
        # Without TensorBoard, the uploader reads a private folder.
        is_private, uploads = not config.with_tensorboard, config.mode != "disabled"
        appender = Appender(folder, writer_id, suffix, flush_secs, reporter, is_private, uploads)
        self.appender = appender
        self._tracker = OtherTracker(writer._tbshim_library_file_writer, str(folder.path), reporter)
        output = appender if uploads or config.with_tensorboard else None
        self.recorder = Recorder(writer_id, header, output, self._tracker.offer, reporter)
        self.queue = WriterQueue(self.recorder, appender, reporter)
        self.binding = RunBinding(self, config, header)
        self.shutdown = Shutdown(self, config.close_timeout)
        self.state: State = State.CLOSED
        # What the last stream ended with, if the process's true exit status may still replace it.
        self.provisional_exit_code: int | None = None
        self._handle = weakref.ref(writer._tbshim_handle)
        # True once the script has closed a writer here: it seems to use `close()` as a flush.
        self._keeps_run_open = False
        self._overdue_upload: Flag | None = None  # what a `close()` has given up waiting for
        self._settings = _comparable_settings(config, header)
        self._has_asked_for_run = False
        # Unlike in wandb, capture is off by default, since Megatron prints its API key.
        self._console_mode = wandb_setting("console", session_options()).lower()
        self._console: Console | None = None
        process.register(self)
        self._open()
        self.queue.put_task(self.recorder.open_stream)  # so that no file is created later
        self._follow_closed_writer()
        if uploads:
            process_runs.watch_for(self.binding)

    def is_referenced(self) -> bool:
        """Return whether the script can still call the writer."""
        return self._handle() is not None

    def may_defer_encoding(self) -> bool:
        """Return False if a parent process or another tracker needs each call's event at once."""
        return self.state is not State.DISOWNED and not self._tracker.runs_in_caller()

    def submit(self, info: CallInfo, tag: str, value: Any, step: Any, walltime: float) -> None:
        """Queue a call. If needed, first reopen the writer and find its run."""
        if self.state is State.DISOWNED:
            if not forks.send_to_parent(self, info, tag, value, step, walltime):
                message = "points logged in a forked child are not written; build a writer there"
                self.reporter.warn_once(os.getpid(), message)
            return
        is_too_late = self.state is State.CLOSED and process.exiting.is_set
        if is_too_late and threading.current_thread().daemon and not on_tbshim_thread():
            return  # the script's exit does not wait for this thread
        if self.queue.fast_path.limit:
            self.queue.put(info, tag, value, step, walltime)
            return
        with process.lock:
            if info.kind is not CallKind.RECORD:
                self._open()
            if info.to_wandb:
                self.binding.on_call(tag, info.is_setting)
            # Without the guard, each call must come here, to raise a background thread's error.
            needs_each_call = not self.reporter.guarded or self._tracker.may_run_in_caller()
            if self.state is State.OPEN and self.binding.is_bound and not needs_each_call:
                self.queue.fast_path.limit = records.MAX_QUEUED_POINTS * SLOTS
        self.queue.put(info, tag, value, step, walltime)
        self._tracker.offer_in_caller(info, tag, value, step, walltime)
        if not (self.reporter.guarded or on_tbshim_thread()):
            self.reporter.raise_background_error()

    def submit_record(
        self, record: JournalRecord, is_setting: bool = False, media_bytes: int = 0
    ) -> None:
        """Queue a call that is only for W&B."""
        info = CallInfo(self.recorder, CallKind.RECORD, "", True, media_bytes, is_setting)
        self.submit(info, type(record).__name__, record, 0, time.time())

    def flush(self) -> None:
        """Wait until the files hold every call so far, and the uploader knows of them."""
        forks.wait_for_calls(self)
        if self.state is State.OPEN:
            self.queue.flush()
            if run := self.binding.run:
                run.upload.wait_until_streams_sent()
        self.reporter.raise_background_error()

    def close(self) -> None:
        """Wait until the files are written, and W&B has been sent all or cannot be reached."""
        awaits_exit = process.record_close(self)
        sent = self._close_outputs(0, keeps_run_open=self._keeps_run_open, awaits_exit=awaits_exit)
        if sent is None:
            return
        if run := self.binding.run:
            marker_file = formats.writer_file(self.folder.path, self._writer_id)
            process.last_closed[self.folder.path] = marker_file, self._settings
            process.still_closing.add(self)
        self._keeps_run_open = True
        with process.interruptible_wait():
            self.shutdown.rescue_if_disk_is_stuck()
            was_overdue = self._overdue_upload is not None and not self._overdue_upload.is_set
            if run and not was_overdue and not self.shutdown.wait_unless_stalled(sent, run.upload):
                self._overdue_upload = sent
            if self.shutdown.wait() and sent.is_set:
                self._clean_up()
            elif not (sent.is_set or was_overdue):
                self.reporter.warn_once(
                    "overdue",
                    "close() has not waited for W&B, which is slow or cannot be reached. The upload"
                    " continues until the script has ended; keep"
                    f" {shlex.quote(str(self.folder))} until then",
                )

    def finish(self, exit_code: int, by_script: bool = False) -> None:
        """End the stream, and wait until W&B shows its rows.

        If the script is finishing the run with wandb (`by_script`), the event files stay open.
        """
        if by_script:
            self.binding.has_script_finished_run = True
        else:
            self._keeps_run_open = True
        handled = sys.exc_info()[1]  # as at the end of a `with` block
        if exit_code and handled and (error := exit_status.ending_by(handled).error):
            self.record_fatal_error(error)
        self.begin_finish(exit_code, leaves_script_run=by_script, keeps_files_open=by_script)
        self.wait_finished()

    def begin_finish(self, exit_code: int, **options: bool) -> None:
        """Start what `wait_finished` waits for. The options are those of `_close_outputs`."""
        sent = self._close_outputs(exit_code, **options)
        pending = [flag for flag in (sent, *self.binding.run_ends) if flag and not flag.is_set]
        if close := self.shutdown.current:
            close.flags += pending
        elif pending and not self.shutdown.has_timed_out:
            self.shutdown.begin(pending)

    def is_closing(self) -> bool:
        """Return whether `wait_finished` would have to wait."""
        close = self.shutdown.current
        flags = self.binding.run_ends + (close.flags if close else [])
        return not all(flag.is_set for flag in flags)

    def wait_finished(self) -> None:
        """Wait for the close that is in progress, clean up, and warn of any losses."""
        if self.state is State.DISOWNED:
            return
        with process.interruptible_wait():
            if not process.is_wait_interrupted:
                self.shutdown.rescue_if_disk_is_stuck()
                if self.shutdown.wait():
                    if (run := self.binding.run) and not run.writers:
                        run.upload.stop()
                    self._clean_up()
                return
        if close := self.shutdown.current:  # the uploader may continue without this process
            close.deadline = min(close.deadline, time.monotonic() + _INTERRUPTED_SECONDS)
        with contextlib.suppress(KeyboardInterrupt):
            if self.shutdown.wait():
                self._warn_of_losses()

    def replace_closed_writers(self) -> None:
        """End the streams of the folder's closed writers, whose run this writer has just joined."""
        for other in process.sessions_on(self.folder.path):
            is_in_same_run = other.binding.is_bound and other.binding.run is self.binding.run
            if other is not self and other.state is State.CLOSED and is_in_same_run:
                self._overdue_upload = other._overdue_upload
                other.begin_finish(0, leaves_script_run=True)

    def reopen_to_fail(self) -> None:
        """Reopen the last stream: the exception that closed the writer has turned out fatal."""
        if self.state is State.CLOSED and self.binding.has_been_bound:
            with process.lock:
                self.queue.put_task(self.recorder.reopen_last_stream)
                self.binding.bind()

    def record_fatal_error(self, error: TracebackException) -> None:
        """Put the exception that ends the run in the journal, if the stream is open."""
        if not (self.binding.is_bound or self.binding.wants_run):
            return
        last_line = _shortened("".join(error.format_exception_only()), _MAX_ERROR_CHARACTERS)
        self.queue.put_record(Settings({"error": " ".join(last_line.split())}))
        if not (process.exiting.is_set and self._is_output_captured()):  # else it is in the output
            text = _shortened("".join(error.format()), _MAX_TRACEBACK_CHARACTERS)
            self.queue.put_record(Traceback(text))

    def record_exit_status(self) -> None:
        """Arrange that the process's true exit status is appended to the last stream's journal."""
        exit_code, self.provisional_exit_code = self.provisional_exit_code, None
        if exit_code is None or self.appender.seconds_stuck():
            return
        journals: list[Path] = []

        def open_journal() -> None:
            if journal := self.appender.journal_path():
                exit_status.append_at_exit(journal, formats.EXIT_PREFIX)
                journals.append(journal)

        self.queue.put_disk_task(open_journal).wait(min(FLUSH_SECONDS, self.shutdown.timeout))
        run = self.binding.run
        if not (run and journals and run.upload.check_exit(journals[0], exit_code)):
            self.shutdown.clean_up_private_folder()

    def run_object(self, waits: bool = True) -> Any:
        """Return the `wandb.Run` or None. An open writer first starts the run."""
        if not self.binding.may_share:
            return None
        is_open = self.state is State.OPEN
        if is_open and not self._has_asked_for_run:
            self._has_asked_for_run = True
            self.queue.put_record(Settings({"asked_before_any_step": READ_RUN}))
            self.queue.flush()  # the steps so far decide which run it is
        if not self.binding.uses_wandb:
            return None
        if is_open:
            self.binding.join_run()
        run = self.binding.run
        if run and is_open and run.request_run_object():
            deadline = time.monotonic() + min(_RUN_START_SECONDS, self.shutdown.timeout)
            while waits and not run.is_run_object_ready.wait(_RUN_POLL_SECONDS):
                if run.upload.has_ended.is_set or time.monotonic() > deadline:
                    break
        return run.run_object if run else None

    def url(self) -> str | None:
        """Return the address of the run's page or None. An open writer first starts the run."""
        is_open = self.binding.uses_wandb and self.state is State.OPEN
        if is_open:
            self.binding.join_run()
        run = self.binding.run
        if run is None:
            return None
        if is_open and not (run.upload.status.has_started or run.upload.status.has_ended):
            written, answered = self.queue.when_written(), Flag()
            self.queue.put_task(lambda: run.upload.request_url(written, answered))
            answered.wait(min(_RUN_START_SECONDS, self.shutdown.timeout))
        return run.upload.status.url or run.upload.status.likely_url

    def stats(self) -> dict[str, dict[str, Any]]:
        counts = self.recorder.counts
        queued = self.queue.queued_points()
        lost = self.queue.dropped_points + self.recorder.failed_calls
        tensorboard, wandb = dict(DISABLED_STATS), dict(DISABLED_STATS)
        if not self.appender.is_private:
            state = "running" if self.state is State.OPEN else "closed"
            state = "retrying" if self.appender.is_failing else state
            tensorboard = self.appender.counts.stats(state, queued, lost)
        state = self._wandb_state()
        if state != "disabled":
            only_confirmed = self.shutdown.has_timed_out or state == "failed"
            wandb = counts.stats(state, queued, lost, only_confirmed)
        return {"tensorboard": tensorboard, "wandb": wandb | counts.confirmation().fields()}

    def is_second_writer(self) -> bool:
        """Return whether a writer on another folder was built first, and has not logged yet."""
        for other in list(process.sessions):
            if other is self:
                break
            is_unused = other.state is State.OPEN and other.binding.run is None
            if is_unused and other.is_referenced() and other.folder.path != self.folder.path:
                return True
        return False

    def disown(self) -> None:
        self.state = State.DISOWNED
        self.queue.fast_path.limit = 0

    def _open(self) -> None:
        if self.state is not State.CLOSED:
            return
        self.state = State.OPEN
        self.shutdown.rescue_folder = self.shutdown.rescue_upload = None
        self.queue.put_new_file()
        dispatcher.add_user(self)
        if self._console_mode not in ("", "off") and not self._is_output_captured():
            self._console = Console(self._console_mode, self._on_output)

    def _close_outputs(
        self,
        exit_code: int,
        *,
        keeps_run_open: bool = False,
        leaves_script_run: bool = False,
        keeps_files_open: bool = False,
        awaits_exit: bool = False,
    ) -> Flag | None:
        """Start to close. Return a flag for when W&B has been sent all; None if already closed.

        The stream ends, unless `keeps_run_open`. In a run that the script has started, it ends only
        with `leaves_script_run`. With `awaits_exit`, the `exit_code` is provisional.
        """
        if self.state is State.DISOWNED:
            return None
        forks.wait_for_calls(self)
        binding = self.binding
        if not keeps_files_open and (console := self._console):
            self._console = None
            console.stop()
        with process.lock:
            process_runs.stop_watching_for(binding)
            if binding.wants_run or self._has_late_calls():
                binding.bind()
            if self.state is State.CLOSED and not binding.is_bound:
                return None
            if not (keeps_files_open and self.state is State.OPEN):
                dispatcher.users.discard(self)
                self.state = State.CLOSED
            self.queue.fast_path.limit = 0
            stays_in_script_run = binding.is_in_script_run and not leaves_script_run
            if binding.is_bound and (keeps_run_open or stays_in_script_run):
                sent = binding.suspend()
            else:
                awaits_exit = awaits_exit and binding.is_bound
                self.provisional_exit_code = exit_code if awaits_exit else None
                sent = binding.unbind(exit_code, awaits_exit)
            tracker_is_fed = Flag()
            self.queue.put_task(lambda: self._tracker.flush(tracker_is_fed))
            self.shutdown.begin([self.queue.begin_flush(), tracker_is_fed])
        return sent

    def _has_late_calls(self) -> bool:
        """Return whether another thread's call has entered the queue after the last close."""
        if self.state is not State.CLOSED or self.binding.is_bound:
            return False
        if self.shutdown.current or self.shutdown.has_timed_out:
            return False
        return self.recorder.stream is not None or self.queue.queued_points() > 0

    def _follow_closed_writer(self) -> None:
        """Keep the run open if this writer seems to be the next in a loop, as one per epoch is.

        If its settings differ from the last writer's, or the folder has been removed since, end
        the run that the last writer has kept open.
        """
        if not (last := process.last_closed.pop(self.folder.path, None)):
            return
        marker_file, settings = last

        def compare() -> None:
            self._keeps_run_open = settings == self._settings and marker_file.exists()

        self.queue.put_disk_task(compare).wait(FLUSH_SECONDS)
        for other in process.sessions_on(self.folder.path):
            if other.state is State.CLOSED and not self._keeps_run_open:
                other._close_outputs(0)

    def _is_output_captured(self) -> bool:
        """Return whether a writer on this folder captures the output. They share a run."""
        return any(other._console for other in process.sessions_on(self.folder.path))

    def _on_output(self, text: str) -> None:
        """Queue captured output, unless wandb captures it too or points need the room."""
        is_captured_by_wandb = self.binding.may_share and process_runs.script_run()
        if not is_captured_by_wandb and self.queue.is_half_empty():
            self.queue.put_record(Output(text))

    def _wandb_state(self) -> str:
        binding = self.binding
        if not binding.uses_wandb:
            return "disabled"
        state = "waiting"
        if binding.run:
            state = (self.shutdown.rescue_upload or binding.run.upload).status.state.value
        # The run may continue, for the script or another writer, after this writer has closed.
        is_in_own_run = binding.is_bound and not binding.is_in_script_run
        is_active = self.state is State.OPEN or is_in_own_run or self.shutdown.has_timed_out
        if not is_active and state in ("waiting", "running"):
            return "closed"
        return state

    def _clean_up(self) -> None:
        has_ended = self.state is State.CLOSED and not self.binding.is_bound
        needs_journal = self.provisional_exit_code is not None and process.exiting.is_set
        if has_ended and not needs_journal:
            self.shutdown.clean_up_private_folder()
        self._warn_of_losses()

    def _warn_of_losses(self) -> None:
        shutdown = self.shutdown
        problems = []
        if shutdown.has_timed_out:
            problems.append(f"close_timeout ({shutdown.timeout:g} s) ran out")
        has_reopened = self.state is State.OPEN and self.binding.is_bound
        is_pending_lost = shutdown.has_timed_out or not has_reopened
        folder = str(shutdown.rescue_folder or self.appender.folder)
        refused = self.recorder.counts.refused()
        problems += describe_losses(self.stats(), refused, is_pending_lost, folder)
        self.reporter.wait_for_messages()
        if message := "; ".join(problems):
            self.reporter.warn_once(message, message)


def _comparable_settings(config: WandBConfig, header: StreamHeader) -> object:
    """Return all of a writer's settings, to compare them with another writer's."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("WANDB_")}
    variables.pop("WANDB_SERVICE", None)
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return settings | {"config": header.config}, variables


def _shortened(text: str, limit: int) -> str:
    """Return a text redacted, and without its middle if it is longer than `limit`."""
    if len(text) <= limit:
        return redact.scrub(text)
    # Redact before the cut, since half of a secret is not recognised.
    half = limit // 2
    start = redact.scrub(text[: half + _MAX_SECRET_CHARACTERS])
    end = redact.scrub(text[-half - _MAX_SECRET_CHARACTERS :])
    return f"{start[:half]} [...] {end[-half:]}"
