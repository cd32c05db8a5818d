"""The life of one writer: opening, finding its run, flushing, closing within a deadline."""

import enum
import math
import os
import secrets
import shlex
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tbshim._base import records
from tbshim._base.config import WandBConfig
from tbshim._base.counts import Counts
from tbshim._base.guard import Reporter
from tbshim._base.records import Form, Note
from tbshim._base.worker import Flag
from tbshim._events.appender import Appender, is_remote
from tbshim._trainer import process
from tbshim._trainer.dispatch import SLOTS, Kind, dispatcher, inbox
from tbshim._trainer.opening import opening_notes
from tbshim._trainer.recorder import Recorder

if TYPE_CHECKING:
    from tbshim._wandb.ownership import Share

_FLUSH_SECONDS = 10
_RUN_START_SECONDS = 30
_POINT_FORMS = (*records.SCALAR_FORMS, Form.EVENT)

DISABLED = Counts().stats("disabled")


class State(enum.Enum):
    OPEN = enum.auto()
    CLOSED = enum.auto()  # the next call opens it again
    DISOWNED = enum.auto()  # in a forked child: the files and the run are the parent's


class Session:
    """No worker takes `process.lock`, and nothing waits or logs while it is held."""

    def __init__(
        self, cfg: WandBConfig, log_dir: str, suffix: str, flush_secs: float, reporter: Reporter
    ) -> None:
        self.log_dir = log_dir if is_remote(log_dir) else os.path.abspath(log_dir)
        self.room = 0  # how long the fast path may make the inbox; 0 sends calls to `submit`
        self.reporter, self.state, self._timeout = reporter, State.CLOSED, cfg.close_timeout
        self.options: dict[str, Any] = {}
        if cfg.mode != "disabled":
            # Imported here and now: not on other ranks, and not in a thread, where it would
            # fail at exit and could deadlock a forked child.
            from tbshim._wandb import ownership, sdk  # noqa: F401

            self.options = sdk.options_for(cfg, reporter)
        writer_id, opening = secrets.token_hex(4), opening_notes(cfg, self.log_dir, reporter)
        self._files = None
        if cfg.with_tensorboard:
            self._files = Appender(self.log_dir, writer_id, suffix, flush_secs, reporter)
        self.recorder = Recorder(writer_id, opening, self._files, reporter)
        self.share: Share | None = None  # the latest one
        self._has_run = self._wants_run = self._timed_out = False
        self._early_tags: set[str] = set()
        self._media_bytes = self._overflowed = 0
        self._slow_flush: Flag | None = None
        self._closing: tuple[list[Flag], float] | None = None
        process.close_at_exit(self)
        self._open()

    def submit(
        self, kind: Kind, tag: str, value: Any, step: Any, walltime: float, early: bool = False
    ) -> None:
        """Queue a call. An `early` one is a setting, which leaves the choice of run open."""
        if self.state is State.DISOWNED:
            self.reporter.once(os.getpid(), "points logged in a forked child are not written")
            return
        if not self.room or kind.size or len(inbox) >= self.room:
            with process.lock:
                if kind.form is not Form.NOTE:
                    self._open()
                self._wants_run |= kind.to_wandb
                if early and tag not in self._early_tags:
                    self._early_tags.add(tag)
                elif kind.to_wandb:
                    self._find_run()
            if not self._has_room(kind):
                return
        inbox.extend((kind, tag, value, step, walltime))
        if not self.reporter.guarded:
            self.reporter.raise_worker_error()

    def note(self, note: Note, early: bool = False, size: int = 0) -> None:
        self.submit(
            Kind(self.recorder, Form.NOTE, size=size), note.topic, note, 0, time.time(), early
        )

    def describe(self, note: Note) -> None:
        """Queue a note of our own, which starts nothing and always fits."""
        inbox.extend((Kind(self.recorder, Form.NOTE), note.topic, note, 0, time.time()))

    def send_rows(self) -> None:
        if self._has_run:
            self.note(Note("send", {}))
        self.reporter.raise_worker_error()

    def flush(self) -> None:
        if self._files and self.state is State.OPEN:
            done, earlier = self._flush_files(), self._slow_flush
            # While the disk hangs, only the first flush waits for it.
            if (earlier is None or earlier.is_set) and not done.wait(_FLUSH_SECONDS):
                self._slow_flush = done
                self.reporter.once("flush", f"event files took over {_FLUSH_SECONDS} s to flush")
        self.reporter.raise_worker_error()

    def wait_for_run(self) -> Any:
        if self.options and self.state is State.OPEN:
            with process.lock:
                self._find_run()
            if self.share:
                self.share.follower.started.wait(min(_RUN_START_SECONDS, self._timeout))
        return self.share.link.last_run if self.share else None

    def end_stream(self, exit_code: int) -> None:
        """The program has finished the run. The event files go on."""
        self.begin_close(exit_code, files_too=False)
        self.wait_closed()

    def begin_close(self, exit_code: int, files_too: bool = True, is_last: bool = False) -> None:
        """A run of the program's is fed until the program ends it, or itself ends."""
        if self.state is State.DISOWNED:
            return
        with process.lock:
            # Another thread's call may have slipped in behind the last close.
            slipped = self.state is State.CLOSED and not (self._closing or self._timed_out)
            if self._wants_run or (slipped and (self.recorder.tail or self._waiting_points())):
                self._find_run()
            if self.state is State.CLOSED and not self._has_run:
                return
            share, done = self.share if self._has_run else None, [Flag()]
            self.room, self.state = 0, State.CLOSED if files_too else self.state
            if share and share.is_programs and files_too and not is_last:
                self._task(lambda: share.follower.drain(done[0]))
            else:
                # A signal handler may log between any two of these lines.
                self._wants_run, done = False, [share.follower.ended] if share else []
                self.describe(Note("end", {"exit_code": exit_code, "time": time.time()}))
                if share:
                    share.end()
                    share.follower.closing.set()
                    self._task(share.follower.end)
                dispatcher.users.discard(self)
                self._has_run, self.room = False, 0
                if self.state is State.OPEN:
                    dispatcher.serve(self)
            dispatcher.tensor_deadline = time.monotonic() + self._timeout / 2
            self._closing = [self._flush_files(), *done], time.monotonic() + self._timeout * 0.95

    def wait_closed(self) -> None:
        if not (closing := self._closing) or self.state is State.DISOWNED:
            return
        flags, deadline = closing
        finished = [flag.wait(max(0, deadline - time.monotonic())) for flag in flags]
        if self._closing is closing:
            self._closing, self._timed_out = None, not all(finished)
            dispatcher.tensor_deadline = math.inf
            if self.share and not self._has_run:
                self.share.follower.expired.set()
                self.share.let_go()
            self._report_losses()

    def stats(self) -> dict[str, dict[str, Any]]:
        waiting, lost = self._waiting_points(), self._overflowed + self.recorder.unrecorded
        stats = {"tensorboard": dict(DISABLED), "wandb": dict(DISABLED)}
        if files := self._files:
            state = "running" if self.state is State.OPEN else "closed"
            state = "retrying" if files.is_failing else state
            stats["tensorboard"] = files.counts.stats(state, waiting, lost)
        state = self.share.follower.state.value if self.share else "waiting"
        if self.state is not State.OPEN and not self._timed_out and state in ("waiting", "running"):
            state = "closed"
        if self.options and state != "disabled":
            in_doubt = self._timed_out or state == "failed"
            stats["wandb"] = self.recorder.counts.stats(state, waiting, lost, in_doubt)
        return stats

    def release_stuck_core(self) -> None:
        if self.share and self._timed_out and not self.share.follower.ended.is_set:
            self.share.kill_core()

    def disown(self) -> None:
        self.state, self.room = State.DISOWNED, 0

    def _open(self) -> None:
        if self.state is State.CLOSED:
            self.state = State.OPEN
            inbox.extend((Kind(self.recorder, Form.NEW_FILE, to_wandb=False), "", None, 0, 0.0))
            dispatcher.serve(self)

    def _find_run(self) -> None:
        if not self._has_run:
            self._has_run, earlier = True, self.share and self.share.follower.identity
            dispatcher.serve(self)
            self.describe(Note("settings", {"has_run": True}))
            if earlier:
                names = {"run_id": earlier.id, "project": earlier.project, "entity": earlier.entity}
                self.describe(Note("settings", names))
            if self.options:
                from tbshim._wandb.ownership import Share

                share = self.share = Share(self)
                self._task(lambda: share.follower.add(self.recorder.open_stream()))
        if self.state is State.OPEN and self.reporter.guarded:  # else calls look for errors
            self.room = records.MAX_QUEUED_POINTS * SLOTS

    def _flush_files(self) -> Flag:
        done, files = Flag(), self._files
        self._task(lambda: files.flush(done) if files else done.set())
        return done

    def _task(self, task: Callable[[], None]) -> None:
        inbox.extend((Kind(self.recorder, Form.TASK), "", task, 0, 0.0))
        dispatcher.wake()

    def _waiting_points(self) -> int:
        return sum(k.recorder is self.recorder and k.form in _POINT_FORMS for k in inbox[::SLOTS])

    def _has_room(self, kind: Kind) -> bool:
        has_bytes = self._media_bytes - self.recorder.bytes_taken < records.MAX_QUEUED_BYTES
        if len(inbox) < records.MAX_QUEUED_POINTS * SLOTS and (has_bytes or not kind.size):
            self._media_bytes += kind.size
            return True
        self._overflowed += kind.form in _POINT_FORMS
        self.reporter.once("inbox", "calls outpace the writer; points are dropped and counted")
        return False

    def _report_losses(self) -> None:
        stats = self.stats().values()
        is_over = self._timed_out or not (self.state is State.OPEN and self._has_run)  # reopened?
        files, wandb = (item["pending"] * is_over + item["dropped"] for item in stats)
        parts = [f"close_timeout ({self._timeout:g} s) ran out"] if self._timed_out else []
        if files:
            parts.append(f"{files:,} points are not in the event files: see the lines above")
        if wandb:
            remedy = f"to send them, run: tbshim sync {shlex.quote(self.log_dir)}"
            remedy = remedy if self._files else "with no event files, they cannot be sent later"
            parts.append(f"up to {wandb:,} points were not delivered to W&B; {remedy}")
        self.reporter.wait_for_lines()
        if parts:
            self.reporter.once((files, wandb), "; ".join(parts))
