"""The life of one writer on a rank that logs: open, closed, and open again."""

import contextlib
import dataclasses
import enum
import os
import secrets
import shlex
import sys
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from traceback import TracebackException
from typing import Any, NamedTuple

from tbshim._base import exit_status, redact
from tbshim._base.records import DISABLED_STATS, CallKind, describe_losses
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag, on_tbshim_thread
from tbshim._folder import formats
from tbshim._folder.log_folder import open_folder
from tbshim._folder.record_kinds import JournalRecord, Output, Send, Settings, Traceback
from tbshim._runs.jobs import READ_RUN
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import report_unknown_variables, wandb_setting
from tbshim._sharing import live_runs
from tbshim._writer import dispatch, process, trackers
from tbshim._writer.closing import Shutdown, UnwrittenPoints
from tbshim._writer.console import Console
from tbshim._writer.dispatch import (
    FLUSH_SECONDS,
    CallInfo,
    EventFiles,
    ForwardedCall,
    WriterQueue,
    appender_for,
    dispatcher,
)
from tbshim._writer.recorder import Recorder, StreamHeader, stream_header_for
from tbshim._writer.run_binding import RunBinding, prepare_wandb, remember_wandb_keys

# The most that `writer.run` waits: as long as one attempt to start a run may take.
_RUN_START_SECONDS = 30
_RUN_POLL_SECONDS = 0.1
# After a second Ctrl-C: enough for the last points to be written, and the uploader process to be
# told.
_INTERRUPTED_SECONDS = 0.5


_MAX_ERROR_CHARACTERS = 300
_MAX_TRACEBACK_CHARACTERS = 16_000
# Longer than any secret.
_REDACTION_MARGIN = 10_000
_STILL_UPLOADING = (
    "close() has not waited for W&B, which is slow or cannot be reached. The upload goes on until"
    " the program has ended; keep {} until then"
)


class State(enum.Enum):
    """What a call and `close()` do."""

    OPEN = enum.auto()
    CLOSED = enum.auto()  # the next call opens it again. Its stream and its run may go on.
    DISOWNED = enum.auto()  # in a forked child: the files and the run are the parent's


class LibraryTraits(NamedTuple):
    """What a session must know of the library whose writer it replaces."""

    file_writer: type | None = None  # the class that other trackers patch
    serves_forks: bool = False  # a forked child may log to its parent's writer


class Session:
    """Joins a writer's queue, its event files, its run binding and its shutdown.

    `process.lock` guards its state. Only callers take that lock, and nothing waits while it is
    held. `handle` is an object that lives as long as the script can call the writer.
    """

    def __init__(
        self,
        config: WandBConfig,
        log_dir: str,
        suffix: str,
        flush_secs: float,
        reporter: Reporter,
        handle: object,
        library: LibraryTraits,
    ) -> None:
        redact.learn_from_process()
        remember_wandb_keys()
        report_unknown_variables()
        writer_id = secrets.token_hex(4)
        self._writer_id = writer_id
        self.folder = open_folder(log_dir)
        self.reporter = reporter
        self._job: str = next(_jobs_open_on(self.folder.path), writer_id)
        if not prepare_wandb(config, self.folder, reporter):
            config = dataclasses.replace(config, mode="disabled")
        header = stream_header_for(config, self.folder, self._job, reporter)
        appender = appender_for(config, self.folder, writer_id, suffix, flush_secs, reporter)
        self._tracker = trackers.OtherTracker(library.file_writer, str(self.folder.path), reporter)
        self.recorder = Recorder(writer_id, header, appender, self._tracker.offer, reporter)
        self.queue = WriterQueue(self.recorder, reporter)
        self._tracker.on_mlflow_import(self.queue.fast_path.disable)
        self.files = EventFiles(appender, self.queue, reporter)
        self._binding = RunBinding(self, config, header)
        self._shutdown = Shutdown(config.close_timeout, self.queue)
        self._unwritten = UnwrittenPoints(self._binding, self.recorder, self._shutdown, self.files)
        self._handle = weakref.ref(handle)
        self._state = State.CLOSED
        # A script that has closed a writer here before is taken to call `close()` as a flush.
        self._keeps_run_open = False
        self._left_behind: Flag | None = None  # what a `close()` has given up waiting for
        self._signature = _signature_of(config, header)
        self._has_asked_for_run = False
        self._reported_exit: int | None = None  # if the last stream awaits the true one
        # Unlike in wandb, it is off by default, since Megatron prints its key.
        self._console_mode = wandb_setting("console", live_runs.session_options()).lower()
        self._console: Console | None = None
        self._serves_forks = library.serves_forks
        if library.serves_forks:
            dispatch.fork_receivers[id(self)] = self
        process.register(self)
        self._open()
        if appender:
            self.queue.put_task(self.recorder.open_stream)  # so that no file is created later
        self._follow_closed_writer()
        if self.uses_wandb:
            live_runs.watch_script(self._binding)

    @property
    def uses_wandb(self) -> bool:
        return self._binding.uses_wandb

    @property
    def needs_encoded_media(self) -> bool:
        """Whether each call is passed on at once: to a parent process, or another tracker."""
        return self._state is State.DISOWNED or self._tracker.runs_in_caller()

    def submit(
        self,
        info: CallInfo,
        tag: str,
        value: Any,
        step: Any,
        walltime: float,
        is_setting: bool = False,
    ) -> None:
        """Queue a call, after opening the writer and finding its run if need be."""
        if self._state is State.DISOWNED:
            shared = info.kind, info.subfolder, info.to_wandb, info.media_bytes
            self._forward(ForwardedCall(*shared, tag, value, step, walltime, is_setting))
            return
        if self._state is State.CLOSED and process.is_daemon_thread_at_exit():
            return
        if not self.queue.fast_path.limit:
            with process.lock:
                if info.kind is not CallKind.RECORD:
                    self._open()
                if info.to_wandb and not self._binding.is_bound:
                    remember_wandb_keys()
                if info.to_wandb:
                    self._binding.on_call(tag, is_setting)
                # Unguarded, every call is to come here, and raise what a thread has failed with.
                if self._state is State.OPEN and self._binding.is_bound and self.reporter.guarded:
                    self.queue.fast_path.open()
        self.queue.put(info, tag, value, step, walltime)
        if self.queue.fast_path.is_disabled:
            self._tracker.offer_in_caller(info, tag, value, step, walltime)
        if not (self.reporter.guarded or on_tbshim_thread()):
            self.reporter.raise_background_error()

    def submit_forwarded(self, call: ForwardedCall) -> None:
        """Queue a call that a forked child has made."""
        info = CallInfo(self.recorder, call.kind, call.subfolder, call.to_wandb, call.media_bytes)
        self.submit(info, call.tag, call.value, call.step, call.walltime, call.is_setting)

    def submit_record(
        self, record: JournalRecord, is_setting: bool = False, media_bytes: int = 0
    ) -> None:
        """Queue a call that is for W&B alone."""
        info = CallInfo(self.recorder, CallKind.RECORD, media_bytes=media_bytes)
        self.submit(info, type(record).__name__, record, 0, time.time(), is_setting)

    def send_open_rows(self) -> None:
        if self._binding.is_bound:
            self.submit_record(Send())
        self.reporter.raise_background_error()

    def flush(self) -> None:
        self._catch_up_with_forks()
        if self.files.appender and self._state is State.OPEN:
            self._flush_files()
        self.reporter.raise_background_error()

    def close(self) -> None:
        """Wait until the files are written, and W&B has been sent all or cannot be reached."""
        process.mark_closed(self)
        # In a `finally` block, the script may be about to die, or may carry on.
        awaits_exit = sys.exc_info()[1] is not None
        uploaded = self._begin_close(
            0, keeps_run_open=self._keeps_run_open, awaits_exit=awaits_exit
        )
        run = self._binding.run
        if uploaded is None:
            return
        if run:
            process.last_closed[self.folder.path] = self._as_closed_writer()
            process.keep_until_exit(self)
        self._keeps_run_open = True
        with process.interruptible_wait():
            self._unwritten.save_if_disk_is_stuck()
            is_behind = self._left_behind is not None and not self._left_behind.is_set
            if run and (
                is_behind or not self._shutdown.wait_while_upload_progresses(uploaded, run.upload)
            ):
                self._left_behind = self._left_behind if is_behind else uploaded
            if self._shutdown.wait() and uploaded.is_set:
                self._clean_up()
            elif not (uploaded.is_set or is_behind):
                self.reporter.warn_once(
                    "behind", _STILL_UPLOADING.format(shlex.quote(str(self.folder)))
                )

    def finish(self, exit_code: int) -> None:
        self._keeps_run_open = True
        self._record_error_being_handled(exit_code)
        self.begin_close(exit_code)
        self.wait_closed()

    def end_stream(self, exit_code: int) -> None:
        """The script has finished the run. The event files go on."""
        self._record_error_being_handled(exit_code)
        self.begin_close(exit_code, leaves_script_run=True, keeps_files_open=True)
        self.wait_closed()

    def begin_close(
        self,
        exit_code: int,
        leaves_script_run: bool = False,
        keeps_files_open: bool = False,
        awaits_exit: bool = False,
    ) -> None:
        """Start to close, without waiting.

        `wait_closed` then waits for W&B to show all the rows.
        """
        uploaded = self._begin_close(
            exit_code, False, leaves_script_run, keeps_files_open, awaits_exit
        )
        pending = [flag for flag in (uploaded, *self._binding.endings) if flag and not flag.is_set]
        if pending and not self._shutdown.is_under_way and not self._shutdown.has_timed_out:
            self._shutdown.begin([])
        for flag in pending:
            self._shutdown.also_wait_for(flag)

    def _begin_close(
        self,
        exit_code: int,
        keeps_run_open: bool,
        leaves_script_run: bool = False,
        keeps_files_open: bool = False,
        awaits_exit: bool = False,
    ) -> Flag | None:
        """Return a flag that is set once W&B has been sent all; None if the writer was closed."""
        if self._state is State.DISOWNED:
            return None
        self._catch_up_with_forks()
        binding = self._binding
        if not keeps_files_open and (console := self._console):
            self._console = None
            console.stop()
        with process.lock:
            live_runs.unwatch_script(binding)
            if binding.wants_run or self._has_late_calls():
                binding.bind()
            if self._state is State.CLOSED and not binding.is_bound:
                return None
            if not (keeps_files_open and self._state is State.OPEN):
                dispatcher.remove_user(self)
                self._state = State.CLOSED
            self.queue.fast_path.close()
            if binding.is_bound and (
                keeps_run_open or (binding.is_in_script_run and not leaves_script_run)
            ):
                uploaded = binding.drain()
                binding.mark_closed()
            else:
                self._reported_exit = exit_code if awaits_exit and binding.is_bound else None
                uploaded = binding.unbind(exit_code, self._reported_exit is not None)
            fed_tracker = Flag()
            self.queue.put_task(lambda: self._tracker.flush(fed_tracker))
            self._shutdown.begin([self.files.begin_flush(), fed_tracker])
        return uploaded

    def reopen_to_fail(self) -> None:
        """The exception in whose handler the writer was closed has turned out to be fatal."""
        if self._state is State.CLOSED and self._binding.has_been_bound:
            with process.lock:
                self.queue.put_task(self.recorder.reopen_last_stream)
                self._binding.bind()

    def record_fatal_error(self, error: TracebackException) -> None:
        """Put the exception that the process dies of in the journal, if the stream is open."""
        if not (self._binding.is_bound or self._binding.wants_run):
            return
        last_line = _shortened("".join(error.format_exception_only()), _MAX_ERROR_CHARACTERS)
        self.queue.put_record(Settings({"error": " ".join(last_line.split())}))
        is_printed = process.exiting.is_set
        if not (is_printed and any(other._console for other in self._sessions_on_folder())):
            text = _shortened("".join(error.format()), _MAX_TRACEBACK_CHARACTERS)
            self.queue.put_record(Traceback(text))

    def _record_error_being_handled(self, exit_code: int) -> None:
        """Record the exception for which the script fails its run, as a `with` block does."""
        handled = sys.exc_info()[1]
        if exit_code and handled and (error := exit_status.ending_by(handled).error):
            self.record_fatal_error(error)

    def is_closing(self) -> bool:
        """Return whether `wait_closed` would have to wait."""
        is_ending = not all(flag.is_set for flag in self._binding.endings)
        return is_ending or self._shutdown.has_work_left()

    def wait_closed(self) -> None:
        """Wait for the close that has begun, clear up, and say what was lost."""
        if self._state is State.DISOWNED:
            return
        with process.interruptible_wait():
            if not process.is_wait_interrupted:
                self._unwritten.save_if_disk_is_stuck()
                if self._shutdown.wait():
                    self._stop_upload()
                    self._clean_up()
                return
        self._shutdown.cut_short(_INTERRUPTED_SECONDS)  # the uploader process may go on without us
        with contextlib.suppress(KeyboardInterrupt):
            if self._shutdown.wait():
                self._report_losses()

    def replace_closed_writers(self) -> None:
        """End the streams of the folder's closed writers, whose run this one has just joined."""
        for other in list(process.sessions):
            is_closed = other._state is State.CLOSED and other._binding.is_bound
            if (
                is_closed
                and other is not self
                and other._binding.run is self._binding.run
                and other.folder.path == self.folder.path
            ):
                self._left_behind = other._left_behind
                other._begin_close(0, keeps_run_open=False, leaves_script_run=True)

    def _stop_upload(self) -> None:
        run = self._binding.run
        if run and not run.writers:
            run.upload.stop()

    def _clean_up(self) -> None:
        is_over = self._state is State.CLOSED and not self._binding.is_bound
        is_needed_at_exit = self._reported_exit is not None and process.exiting.is_set
        if is_over and not is_needed_at_exit:
            self._unwritten.clean_up_private_folder(self.stats()["wandb"])
        self._report_losses()

    def _as_closed_writer(self) -> process.ClosedWriter:
        file = formats.writer_file(self.folder.path, self._writer_id)
        return process.ClosedWriter(file, self._signature)

    def _follow_closed_writer(self) -> None:
        """A writer like the folder's last is taken for the next in a loop, and shares its run.

        If it differs, or the folder has been removed since, a run that was kept open is ended.
        """
        last = process.last_closed.pop(self.folder.path, None)
        if last is None:
            return

        def look() -> None:
            self._keeps_run_open = last.signature == self._signature and last.file.exists()

        self.files.after_writes(look).wait(FLUSH_SECONDS if self.files.appender else 0)
        for other in [] if self._keeps_run_open else list(process.sessions):
            if other._state is State.CLOSED and other.folder.path == self.folder.path:
                other._begin_close(0, keeps_run_open=False)

    def ignore_exit_status(self) -> None:
        """The process's exit has nothing to do with the last stream."""
        self._reported_exit = None

    def record_exit_status(self) -> None:
        """At exit: have the process's true status appended to the last stream's journal."""
        reported, self._reported_exit = self._reported_exit, None
        appender = self.files.appender
        if reported is None or appender is None or appender.seconds_stuck():
            return
        journals: list[Path] = []

        def open_journal() -> None:
            if journal := appender.journal_path():
                exit_status.append_at_exit(journal, formats.EXIT_PREFIX)
                journals.append(journal)

        self.files.after_writes(open_journal).wait(FLUSH_SECONDS)
        run = self._binding.run
        if not (run and journals and run.upload.check_exit(journals[0], reported)):
            self._unwritten.clean_up_private_folder(self.stats()["wandb"])

    def run_object(self, waits: bool = True) -> Any:
        """Return the run's Run object or None, after asking for it and waiting if this is open."""
        if not live_runs.may_share(self._binding):
            return None
        is_open = self._state is State.OPEN
        if is_open and not self._has_asked_for_run:
            self._has_asked_for_run = True
            self.queue.put_record(Settings({"asked_before_any_step": READ_RUN}))
            self.files.flush()  # the steps so far decide which run it is
        if not self.uses_wandb:
            return None
        if is_open:
            self._binding.join_run()
        run = self._binding.run
        if run and is_open and (asked := run.ask_for_run_object()):
            deadline = time.monotonic() + min(_RUN_START_SECONDS, self._shutdown.timeout)
            while waits and not asked.is_ready.wait(_RUN_POLL_SECONDS):
                if run.upload.has_ended.is_set or time.monotonic() > deadline:
                    break
        return run.run_object.run if run and run.run_object else None

    def url(self) -> str | None:
        """Return the run's page, after starting the run and waiting for that if this is open."""
        is_open = self.uses_wandb and self._state is State.OPEN
        if is_open:
            self._binding.join_run()
        run = self._binding.run
        if run is None:
            return None
        if is_open and not run.upload.has_started.is_set:
            answered = Flag()
            self.queue.put_task(lambda: run.upload.request_url(self.files.written(), answered))
            answered.wait(min(_RUN_START_SECONDS, self._shutdown.timeout))
        return run.upload.status.url or run.upload.status.likely_url

    def stats(self) -> dict[str, dict[str, Any]]:
        queued = self.queue.queued_points()
        lost = self.queue.lost_points()
        tensorboard = self.files.stats(self._state is State.OPEN, queued, lost)
        wandb = dict(DISABLED_STATS)
        state = self._wandb_state()
        if state != "disabled":
            only_confirmed = self._shutdown.has_timed_out or state == "failed"
            wandb = self.recorder.counts.stats(state, queued, lost, only_confirmed)
        return {
            "tensorboard": tensorboard,
            "wandb": wandb | self.recorder.counts.confirmation().fields(),
        }

    def is_held(self) -> bool:
        """Return whether the script can still call the writer."""
        return self._handle() is not None

    def is_second_writer(self) -> bool:
        """Return whether a writer on another folder was built first, and has yet to log."""
        for other in list(process.sessions):
            if other is self:
                break
            is_unused = other._state is State.OPEN and other._binding.run is None
            if is_unused and other.is_held() and other.folder.path != self.folder.path:
                return True
        return False

    def kill_core_if_stuck(self) -> None:
        run = self._binding.run
        sdk = sys.modules.get("tbshim._wandb.sdk")
        if sdk and run and run.run_object and self._shutdown.has_timed_out:
            sdk.kill_core()

    def disown(self) -> None:
        self._state = State.DISOWNED
        self.queue.fast_path.close()

    def _open(self) -> None:
        if self._state is State.CLOSED:
            self._state = State.OPEN
            self._unwritten.forget()
            self.queue.put_new_file()
            dispatcher.add_user(self)
            self._capture_console()

    def _capture_console(self) -> None:
        """Of the writers on one folder, which share a run, the first does it."""
        is_captured = any(other._console for other in self._sessions_on_folder())
        if self._console_mode not in ("", "off") and not is_captured:
            self._console = Console(self._console_mode, self._on_output)

    def _sessions_on_folder(self) -> list["Session"]:
        return [other for other in list(process.sessions) if other.folder.path == self.folder.path]

    def _on_output(self, text: str) -> None:
        """wandb captures the output itself for a run of the script's."""
        if not (live_runs.may_share(self._binding) and live_runs.process_runs.script_run()):
            self.queue.put_record_if_room(Output(text))

    def _forward(self, call: ForwardedCall) -> None:
        if not (self._serves_forks and dispatch.send_to_parent(id(self), call)):
            self.reporter.warn_once(os.getpid(), "points logged in a forked child are not written")

    def _catch_up_with_forks(self) -> None:
        if self._serves_forks:
            dispatch.wait_for_forked_calls(FLUSH_SECONDS)

    def _flush_files(self) -> None:
        self.files.flush()
        self._binding.wait_for_command_sent()

    def _has_late_calls(self) -> bool:
        """Return whether another thread's call slipped into the queue behind the last close."""
        if self._state is not State.CLOSED or self._binding.is_bound:
            return False
        if self._shutdown.is_under_way or self._shutdown.has_timed_out:
            return False
        return self.recorder.has_open_stream or self.queue.queued_points() > 0

    def _wandb_state(self) -> str:
        if not self.uses_wandb:
            return "disabled"
        binding = self._binding
        state = "waiting"
        if binding.run:
            state = (self._unwritten.upload or binding.run.upload).status.state.value
        # The run may well go on, for the script or another writer, after this one has closed.
        is_feeding = binding.is_bound and not binding.is_in_script_run
        has_closed = not (self._state is State.OPEN or is_feeding or self._shutdown.has_timed_out)
        if has_closed and state in ("waiting", "running"):
            return "closed"
        return state

    def _report_losses(self) -> None:
        phrases = []
        if self._shutdown.has_timed_out:
            phrases.append(f"close_timeout ({self._shutdown.timeout:g} s) ran out")
        has_reopened = self._state is State.OPEN and self._binding.is_bound
        is_pending_lost = self._shutdown.has_timed_out or not has_reopened
        folder = self._unwritten.folder_to_sync()
        phrases += describe_losses(
            self.stats(), self.recorder.counts.refused(), is_pending_lost, folder
        )
        self.reporter.wait_for_messages()
        if line := "; ".join(phrases):
            self.reporter.warn_once(line, line)


def _jobs_open_on(folder: Path) -> Iterator[str]:
    for other in list(process.sessions):
        if other.folder.path == folder and other._state is not State.CLOSED:
            yield other._job


def _signature_of(config: WandBConfig, header: StreamHeader) -> object:
    """Return all that a writer was asked for, to compare it with another's."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("WANDB_")}
    variables.pop("WANDB_SERVICE", None)
    settings = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    return settings | {"config": header.config}, variables


def _shortened(text: str, limit: int) -> str:
    """Return a text redacted, and without its middle if it is longer than `limit`."""
    if len(text) <= limit:
        return redact.scrub(text)
    # Redacting comes first, since half of a secret is not recognised.
    half = limit // 2
    start = redact.scrub(text[: half + _REDACTION_MARGIN])
    end = redact.scrub(text[-half - _REDACTION_MARGIN :])
    return f"{start[:half]} [...] {end[-half:]}"
