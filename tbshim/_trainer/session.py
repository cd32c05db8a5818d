"""The life of one writer: opening, finding its run, flushing, closing within a deadline."""

import contextlib
import enum
import math
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tbshim._base import records, stores
from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.records import Form, Note
from tbshim._base.worker import Flag
from tbshim._events.appender import Appender
from tbshim._trainer import process
from tbshim._trainer.destination import AnyShare, Destination
from tbshim._trainer.dispatch import SLOTS, Kind, dispatcher, inbox
from tbshim._trainer.opening import opening_notes
from tbshim._trainer.recorder import Recorder
from tbshim._trainer.stats import DISABLED, losses
from tbshim._trainer.trackers import OtherTracker
from tbshim._trainer.uploader import RemoteShare

_FLUSH_SECONDS = 10
_RUN_START_SECONDS = 30
_POINT_FORMS = (*records.SCALAR_FORMS, Form.EVENT)


class State(enum.Enum):
    OPEN = enum.auto()
    CLOSED = enum.auto()  # the next call opens it again
    DISOWNED = enum.auto()  # in a forked child: the files and the run are the parent's


class Session:
    """No worker takes `process.lock`, and nothing waits or logs while it is held."""

    def __init__(
        self,
        cfg: WandBConfig,
        log_dir: str,
        suffix: str,
        flush_secs: float,
        reporter: Reporter,
        holder: object,
    ) -> None:
        self.log_dir = stores.local_folder(log_dir)
        self.room = 0  # how long the fast path may make the inbox; 0 sends calls to `submit`
        self.reporter, self.state, self._timeout = reporter, State.CLOSED, cfg.close_timeout
        writer_id = secrets.token_hex(4)
        self._destination = Destination(cfg, writer_id, reporter)
        self.uses_wandb, self.options = self._destination.is_wandb, self._destination.options
        opening = opening_notes(cfg, self.log_dir, reporter)
        names = {"project": cfg.project, "entity": cfg.entity, "run_id": cfg.run_id}
        self.names = {k: v for k, v in (names | {"slot": opening[0].data.get("slot")}).items() if v}
        self._files = None
        if cfg.with_tensorboard:
            self._files = Appender(self.log_dir, writer_id, suffix, flush_secs, reporter)
        self._tracker = OtherTracker(self.log_dir, reporter)
        self.recorder = Recorder(writer_id, opening, self._files, self._tracker.offer, reporter)
        self.share: AnyShare | None = None  # the latest one
        self.follows_programs_finish = False
        self._has_run = self._wants_run = self._timed_out = False
        self._holder, self._openings = weakref.ref(holder), 0
        self._early_tags: set[str] = set()
        self._media_bytes = self._overflowed = 0
        self._slow_flush: Flag | None = None
        self._endings: list[Flag] = []  # of the runs that this writer was the last to leave
        self._closing: tuple[list[Flag], float] | None = None
        process.register(self)
        self._open()
        self._destination.expect(self)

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

    def has_room_for_copy(self, size: int) -> bool:
        """Half the room is kept for media that the caller then encodes, so that none is lost."""
        return self._media_bytes - self.recorder.bytes_taken + size <= records.MAX_QUEUED_BYTES / 2

    def note(self, note: Note, early: bool = False, size: int = 0) -> None:
        kind = Kind(self.recorder, Form.NOTE, size=size)
        self.submit(kind, note.topic, note, 0, time.time(), early)

    def describe(self, note: Note) -> None:
        """Queue a note of our own, which starts nothing and always fits."""
        inbox.extend((Kind(self.recorder, Form.NOTE), note.topic, note, 0, time.time()))

    def send_rows(self) -> None:
        if self._has_run:
            self.note(Note("send", {}))
        self.reporter.raise_worker_error()

    def flush(self) -> None:
        if self._files and self.state is State.OPEN:
            self._wait_for_files()
        self.reporter.raise_worker_error()

    def close(self) -> None:
        """A writer that has reopened is taken to call this as a flush, so its run stays open."""
        if self._openings < 2:
            self.finish(0)
        elif self.state is State.OPEN:
            self.state, self.room = State.CLOSED, 0
            self._wait_for_files()

    def finish(self, exit_code: int) -> None:
        self.begin_close(exit_code)
        self.wait_closed()

    def end_stream(self, exit_code: int) -> None:
        """The program has finished the run. The event files go on."""
        self.begin_close(exit_code, is_last=True, files_too=False)
        self.follows_programs_finish = True
        self.wait_closed()

    def begin_close(self, exit_code: int, is_last: bool = False, files_too: bool = True) -> None:
        """A run of the program's is fed until the program ends it, or itself ends."""
        if self.state is State.DISOWNED:
            return
        with process.lock:
            self._destination.stop_expecting(self)
            if self._wants_run or self._has_stragglers():
                self._find_run()
            if self.state is State.CLOSED and not (self._has_run or self in dispatcher.users):
                return
            self.room, self.state = 0, State.CLOSED if files_too else self.state
            if self._has_run and self.share and self.share.is_programs and not is_last:
                done = self._drain(self.share)
            else:
                done = self._leave_run(Note("end", {"exit_code": exit_code, "time": time.time()}))
            fed = Flag()
            self._task(lambda: self._tracker.flush(fed))
            dispatcher.tensor_deadline = time.monotonic() + self._timeout / 2
            flags = [self._flush_files(), done, fed, *self._endings]
            self._closing = flags, time.monotonic() + self._timeout * 0.95

    def wait_closed(self) -> None:
        if not (closing := self._closing) or self.state is State.DISOWNED:
            return
        flags, deadline = closing
        finished = [flag.wait(max(0, deadline - time.monotonic())) for flag in flags]
        if self._closing is closing:
            self._closing, self._timed_out = None, not all(finished)
            dispatcher.tensor_deadline = math.inf
            if self.share and not self.share.writers:
                self.share.follower.expired.set()
                self.share.let_go()
            if not self._has_run:
                self._destination.dismiss_standby()
            self._report_losses()

    @contextlib.contextmanager
    def changing_run(self, keeps_points: bool) -> Iterator[None]:
        """Leave the run, and afterwards find one anew. Calls that come meanwhile just queue."""
        with process.lock:
            end = Note("end", {"exit_code": 0, "time": time.time()})
            self._leave_run(None if keeps_points else end)
            self._has_run = True
        try:
            yield
        finally:
            with process.lock:
                self._has_run, self.share = False, None
                self._find_run()

    def started_share(self, needs_run_object: bool) -> "AnyShare | None":
        if not self.uses_wandb or (needs_run_object and self._destination.is_remote):
            return None
        if self.state is State.OPEN:
            with process.lock:
                self._find_run()
            if share := self.share:
                share.follower.wanted.set()
                share.follower.started.wait(min(_RUN_START_SECONDS, self._timeout))
        return self.share

    def stats(self) -> dict[str, dict[str, Any]]:
        waiting, lost = self._waiting_points(), self._overflowed + self.recorder.unrecorded
        stats = {"tensorboard": dict(DISABLED), "wandb": dict(DISABLED)}
        if files := self._files:
            state = "running" if self.state is State.OPEN else "closed"
            state = "retrying" if files.is_failing else state
            stats["tensorboard"] = files.counts.stats(state, waiting, lost)
        state = self.share.follower.state.value if self.share else "waiting"
        is_fed = self._has_run and not (self.share and self.share.is_programs)
        if state in ("waiting", "running") and not (self.state is State.OPEN or is_fed):
            state = state if self._timed_out else "closed"
        if self.uses_wandb and state != "disabled":
            in_doubt = self._timed_out or state == "failed"
            stats["wandb"] = self.recorder.counts.stats(state, waiting, lost, in_doubt)
        return stats

    def is_held(self) -> bool:
        """Whether the program can still call the writer."""
        return self._holder() is not None

    def is_second(self) -> bool:
        """Whether a writer on another folder was built first, and has yet to log."""
        earlier = (sessions := list(process.sessions))[: sessions.index(self)]
        idle = (s for s in earlier if s.state is State.OPEN and s.is_held() and not s.share)
        return any(session.log_dir != self.log_dir for session in idle)

    def release_stuck_core(self) -> None:
        if self.share and self._timed_out and not self.share.follower.ended.is_set:
            self.share.kill_core()

    def disown(self) -> None:
        self.state, self.room = State.DISOWNED, 0

    def _open(self) -> None:
        if self.state is State.CLOSED:
            self.state, self._openings = State.OPEN, self._openings + 1
            inbox.extend((Kind(self.recorder, Form.NEW_FILE, to_wandb=False), "", None, 0, 0.0))
            dispatcher.serve(self)

    def _find_run(self) -> None:
        if not self._has_run:
            self._has_run, earlier = True, self.share and self.share.follower.names()
            dispatcher.serve(self)
            self.describe(Note("settings", {"has_run": True, **(earlier or {})}))
            if share := self._destination.join(self):
                self.share = share
                self._task(lambda: share.follower.add(self.log_dir, self.recorder.open_stream()))
        if self.state is State.OPEN and self.reporter.guarded:  # else calls look for errors
            self.room = records.MAX_QUEUED_POINTS * SLOTS

    def _leave_run(self, end: Note | None) -> Flag:
        """Without an `end`, the stream goes on, and the run is no longer to have it."""
        # A signal handler may log between any two of these lines.
        self._wants_run, share, done = False, self.share if self._has_run else None, Flag()
        if share:
            share.dismiss(self)
        if end:
            self.describe(end)
        elif share and not isinstance(share, RemoteShare):
            self._task(lambda: share.follower.remove(self.recorder.open_stream()))
        if share and share.writers:
            done = self._drain(share)
        elif share:
            done = share.follower.ended
            self._endings = [flag for flag in self._endings if not flag.is_set] + [done]
            self._task(share.follower.end)
        else:
            done.set()
        dispatcher.users.discard(self)
        self._has_run, self.room = False, 0
        if self.state is State.OPEN:
            dispatcher.serve(self)
        return done

    def _drain(self, share: AnyShare) -> Flag:
        done = Flag()
        if self in share.writers:  # a row that the program has begun goes too
            self.describe(Note("log", {"values": {}, "step": None, "commit": True}))
        self._task(lambda: share.follower.drain(done))
        return done

    def _wait_for_files(self) -> None:
        done, earlier = self._flush_files(), self._slow_flush
        # While the disk hangs, only the first flush waits for it.
        if (earlier is None or earlier.is_set) and not done.wait(_FLUSH_SECONDS):
            self._slow_flush = done
            self.reporter.once("flush", f"event files took over {_FLUSH_SECONDS} s to flush")
        self._destination.wait_for_standby()

    def _flush_files(self) -> Flag:
        done, files = Flag(), self._files
        self._task(lambda: files.flush(done) if files else done.set())
        return done

    def _task(self, task: Callable[[], None]) -> None:
        inbox.extend((Kind(self.recorder, Form.TASK), "", task, 0, 0.0))
        dispatcher.wake()

    def _has_stragglers(self) -> bool:
        """Whether another thread's call slipped in behind the last close."""
        if self in dispatcher.users or self._closing or self._timed_out:
            return False
        return bool(self.recorder.tail or self._waiting_points())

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
        is_over = self._timed_out or not (self.state is State.OPEN and self._has_run)  # reopened?
        parts = [f"close_timeout ({self._timeout:g} s) ran out"] if self._timed_out else []
        parts += losses(self.stats(), is_over, self.log_dir if self._files else None)
        self.reporter.wait_for_lines()
        if line := "; ".join(parts):
            self.reporter.once(line, line)
