"""The life of one writer's queues: opening, flushing, closing within a deadline, reopening."""

from __future__ import annotations

import math
import os
import secrets
import shlex
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.records import Finish, Flush, Form, Kind, Patience, SendRows, Start
from tbshim._base.worker import (
    MAX_BATCH_POINTS,
    MAX_QUEUED_BYTES,
    MAX_QUEUED_POINTS,
    Output,
    Worker,
)
from tbshim._events.appender import FileOutput, is_remote
from tbshim._events.encoder import Encoder
from tbshim._replica.routes import Routes
from tbshim._trainer import process
from tbshim._trainer.dispatch import SLOTS, Dispatcher

if TYPE_CHECKING:
    from tbshim._wandb.output import WandbOutput

_DISPATCH_SECONDS = 0.25
_DEVICE_POLL_SECONDS = 0.01
_FLUSH_SECONDS = 10
_RUN_START_SECONDS = 30
_NOT_POINTS = (Form.COMMAND, Form.NEW_FILE)

DISABLED = {"state": "disabled", "delivered": 0, "pending": 0, "dropped": 0}


class Pipeline:
    def __init__(
        self, cfg: WandBConfig, log_dir: str, suffix: str, flush_secs: float, reporter: Reporter
    ) -> None:
        self.inbox: list[Any] = []
        self.room = 0  # how long the fast path may make the inbox; 0 sends calls to `submit`
        self.wandb: WandbOutput | None = None
        self._log_dir = log_dir if is_remote(log_dir) else os.path.abspath(log_dir)
        self._timeout, self._reporter = cfg.close_timeout, reporter
        writer_id = secrets.token_hex(4)
        routes = Routes(cfg.axes, cfg.exclude, cfg.rename, reporter)
        self._dispatcher = Dispatcher(self.inbox, Encoder(writer_id, suffix), routes, reporter)
        self._files = None
        if cfg.with_tensorboard:
            self._files = FileOutput(self._log_dir, flush_secs, reporter)
            self._dispatcher.files = Worker(self._files, reporter)
        if cfg.mode != "disabled":
            # Imported here and now: not on other ranks, and not in a thread, where it would
            # fail at exit and could deadlock a forked child.
            from tbshim._wandb.output import WandbOutput

            self.wandb = WandbOutput(cfg, self._log_dir, writer_id, routes, reporter)
            self._dispatcher.wandb = Worker(self.wandb, reporter), self.wandb
        self._lock = threading.RLock()  # a signal handler may log while its thread holds it
        self._wake = threading.Event()
        self._is_open = self._dispatching = self._disowned = self._timed_out = False
        self._start: Start | None = None
        self._run_is_wanted = True
        self._early_tags: set[str] = set()
        self._media_bytes = self._overflowed = 0
        self._flushed: threading.Event | None = None
        self._closing: tuple[list[threading.Event], Patience, float] | None = None
        process.close_at_exit(self)
        self._open()

    def submit(
        self, kind: Kind, tag: str, value: Any, step: Any, walltime: float, early: bool = False
    ) -> None:
        """Queue a record. An `early` one is a setting, which leaves the choice of run open."""
        if self._disowned:
            self._reporter.once(os.getpid(), "points logged in a forked child are not written")
            return
        if not self.room or kind.size or len(self.inbox) >= self.room:
            with self._lock:
                self._open()
                self._run_is_wanted |= kind.to_wandb
                if early and tag not in self._early_tags:
                    self._early_tags.add(tag)
                elif kind.to_wandb:
                    self._start_run()
                if not self._has_room(kind):
                    return
        self.inbox.extend((kind, tag, value, step, walltime))
        if not self._reporter.guarded:
            self._reporter.raise_worker_error()

    def command(self, command: object, early: bool = False) -> None:
        if self.wandb:
            self.submit(Kind(Form.COMMAND), repr(type(command)), command, 0, time.time(), early)

    def send_rows(self) -> None:
        if self._start:
            self.command(SendRows())
        self._reporter.raise_worker_error()

    def flush(self) -> None:
        earlier = self._flushed
        if self._files and self._is_open and not self._disowned:
            done = threading.Event()
            self._control(Flush(done), to_wandb=False)
            # While the disk hangs, only the first flush waits for it.
            if (earlier is None or earlier.is_set()) and not done.wait(_FLUSH_SECONDS):
                self._flushed = done
                self._reporter.once("flush", f"event files took over {_FLUSH_SECONDS} s to flush")
        self._reporter.raise_worker_error()

    def wait_for_run(self) -> None:
        if self.wandb and self._is_open and not self._disowned:
            with self._lock:
                self._start_run()
                start = self._start
            if start:
                start.done.wait(min(_RUN_START_SECONDS, self._timeout))

    def begin_close(self, exit_code: int, files_too: bool = True) -> None:
        if self._disowned:
            return
        with self._lock:
            if not self._is_open:
                if self._closing or not self._has_stragglers():
                    return
                self._open()
                self._run_is_wanted = True
            if self._run_is_wanted:
                self._start_run()
            start, self._start, self._run_is_wanted, self.room = self._start, None, False, 0
            patience = start.patience if start else Patience()
            patience.closing.set()
            done = []
            if self._files:
                done.append(threading.Event())
                self._control(Finish(0, done[-1]) if files_too else Flush(done[-1]), False)
            if start:
                done.append(threading.Event())
                self._control(Finish(exit_code, done[-1]), to_wandb=True)
            self._is_open = not files_too
            self._dispatcher.tensor_deadline = time.monotonic() + self._timeout / 2
            self._closing = done, patience, time.monotonic() + self._timeout * 0.95

    def wait_closed(self) -> None:
        if not (closing := self._closing) or self._disowned:
            return
        events, patience, deadline = closing
        finished = [event.wait(max(0, deadline - time.monotonic())) for event in events]
        with self._lock:
            if self._closing is closing:
                self._closing, self._timed_out = None, not all(finished)
                self._dispatcher.tensor_deadline = math.inf
                patience.expired.set()
                self._report_losses()

    def stats(self) -> dict[str, dict[str, Any]]:
        with self._dispatcher.counting:
            return {"tensorboard": self._stats_of(self._files), "wandb": self._stats_of(self.wandb)}

    def release_stuck_core(self) -> None:
        if self.wandb and self._timed_out:
            self.wandb.release_stuck_core()

    def disown(self) -> None:
        """In a forked child: the files, the run and every lock here are the parent's."""
        self._disowned, self.room = True, 0
        self._dispatcher.counting = threading.RLock()

    def _open(self) -> None:
        if self._is_open:
            return
        if not self._dispatching:
            threading.Thread(target=self._dispatch, name="tbshim dispatcher", daemon=True).start()
        self._is_open = self._dispatching = True
        self.inbox.extend((Kind(Form.NEW_FILE, to_wandb=False), "", None, 0, 0.0))

    def _has_stragglers(self) -> bool:
        """Whether another thread's call slipped in behind the last close."""
        output = self.wandb
        held = output is not None and output.state == "closed" and output.tally.pending > 0
        return not self._timed_out and (held or any(self._waiting_points()))

    def _waiting_points(self) -> Iterator[bool]:
        return (kind.form not in _NOT_POINTS for kind in self.inbox[::SLOTS])

    def _start_run(self) -> None:
        if self.wandb and not self._start:
            from tbshim._wandb.share import Share

            self._start = Start(Share(self.command, self._end_run), Patience(), threading.Event())
            self._control(self._start, to_wandb=True)
        if self._reporter.guarded:  # unguarded, each call must look for a worker's error
            self.room = MAX_QUEUED_POINTS * SLOTS

    def _end_run(self, exit_code: int) -> None:
        """The program has finished the run. The event files go on."""
        self.begin_close(exit_code, files_too=False)
        self.wait_closed()

    def _control(self, command: object, to_wandb: bool) -> None:
        self.inbox.extend((Kind(Form.COMMAND, to_wandb=to_wandb), "", command, 0, time.time()))
        self._wake.set()

    def _has_room(self, kind: Kind) -> bool:
        media_bytes = self._media_bytes - self._dispatcher.media_bytes_taken
        if len(self.inbox) >= MAX_QUEUED_POINTS * SLOTS or (
            kind.size and media_bytes >= MAX_QUEUED_BYTES
        ):
            self._overflowed += kind.form is not Form.COMMAND
            self._reporter.once("inbox", "calls outpace the writer; points are dropped and counted")
            return False
        self._media_bytes += kind.size
        return True

    def _dispatch(self) -> None:
        while True:
            self._wake.wait(_DISPATCH_SECONDS)
            self._wake.clear()
            try:
                # What arrives meanwhile waits for the next round: small batches cost more.
                batches = range(0, len(self.inbox), MAX_BATCH_POINTS * SLOTS)
                if not all(self._dispatcher.dispatch() for _ in batches):
                    time.sleep(_DEVICE_POLL_SECONDS)
                    self._wake.set()
            except Exception as error:
                self._reporter.failure("cannot hand points to the outputs", error)
            with self._lock:
                if not (self._is_open or self.inbox or process.has_begun.is_set()):
                    self._dispatching = False
                    return

    def _stats_of(self, output: Output | None) -> dict[str, Any]:
        if output is None:
            return dict(DISABLED)
        tally = output.tally
        doubtful = tally.unconfirmed if self._timed_out else 0
        waiting = sum(self._waiting_points())
        return {
            "state": output.state,
            "delivered": tally.delivered - doubtful,
            "pending": tally.pending + doubtful + waiting,
            "dropped": tally.dropped + self._overflowed + self._dispatcher.unreadable,
        }

    def _report_losses(self) -> None:
        files, wandb = (item["pending"] + item["dropped"] for item in self.stats().values())
        parts = [f"close_timeout ({self._timeout:g} s) ran out"] if self._timed_out else []
        if files:
            parts.append(f"{files:,} points are not in the event files: see the lines above")
        if wandb:
            remedy = f"to send them, run: tbshim sync {shlex.quote(self._log_dir)}"
            remedy = remedy if self._files else "with no event files, they cannot be sent later"
            parts.append(f"up to {wandb:,} points were not delivered to W&B; {remedy}")
        if parts:
            self._reporter.once((files, wandb), "; ".join(parts))
