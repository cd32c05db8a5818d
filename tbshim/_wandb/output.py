"""The live writer's W&B output: it starts the run, heals it, and feeds it."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from tbshim._base.config import WandBConfig, process_rank
from tbshim._base.guard import Reporter
from tbshim._base.plain import plain_config
from tbshim._base.records import (
    SCALAR_FORMS,
    Alert,
    Batch,
    Configure,
    Finish,
    Form,
    Patience,
    ProgramLog,
    SendRows,
    Start,
    Summarize,
    Tally,
)
from tbshim._events.appender import is_remote
from tbshim._events.encoder import owner_of
from tbshim._events.folders import find_runs
from tbshim._replica import registry
from tbshim._replica.feed import Feed
from tbshim._replica.routes import Routes
from tbshim._replica.source import Replay, deliver
from tbshim._wandb import sdk
from tbshim._wandb.replica import Replica
from tbshim._wandb.share import Share

_CHECK_SECONDS = 5


class WandbOutput:
    name = "W&B"

    def __init__(
        self, cfg: WandBConfig, log_dir: str, writer_id: str, routes: Routes, reporter: Reporter
    ) -> None:
        self.state = "waiting"
        self.tally = Tally()
        self._log_dir, self._writer_id = log_dir, writer_id
        self._routes, self._reporter = routes, reporter
        self._folder = registry.state_folder(log_dir)
        self._settings = sdk.settings_for(cfg, self._folder, reporter)
        self._config = plain_config(cfg.config, reporter)
        self._seat = registry.FIRST_SEAT
        if cfg.rank == "all":
            self._name_after_rank(process_rank(cfg)[0])
        self._feed = Feed(routes, self.tally, reporter)
        self._feed.expect_arguments()
        self._summary: dict[str, Any] = {}
        self._share: Share | None = None
        self._patience = Patience()
        self._replica: Replica | None = None
        self._last_run: wandb.Run | None = None
        self._last_claim: registry.Claim | None = None
        self._next_check = 0.0

    @property
    def run(self) -> wandb.Run | None:
        replica = self._replica
        return (replica.run if replica else None) or self._last_run

    def points_in(self, batch: Batch) -> int:
        """How many points of a batch are meant for W&B. Any thread may ask."""
        if not batch.kind.to_wandb:
            return 0
        if batch.kind.form in SCALAR_FORMS:
            return sum(map(bool, map(self._routes.__getitem__, batch.names())))
        return int(batch.kind.form is not Form.COMMAND or isinstance(batch.values[0], ProgramLog))

    def backlog(self) -> tuple[int, int]:
        return 0, 0

    def is_busy(self) -> bool:
        return self.state == "waiting" or self._share is not None

    def release_stuck_core(self) -> None:
        """At exit: kill the core process if we are stuck in it, and no one else needs it."""
        share = self._share
        if share and (wandb.run is None or share.is_global):
            sdk.kill_core()

    def write(self, batches: list[Batch]) -> None:
        for batch in batches:
            if batch.kind.form not in SCALAR_FORMS:
                self.tally.adjusted -= self.points_in(batch)  # the feed counts what it holds
            if batch.kind.form is Form.COMMAND:
                self._guarded(self._obey, batch.values[0], batch.walltimes[0])
            else:
                self._guarded(self._feed.take, batch)
        self._feed.send_idle_rows()
        self._routes.report_held_back()
        self._guarded(self._deliver)
        if self._replica and time.monotonic() >= self._next_check:
            self._guarded(self._replica.check)
            self._next_check = time.monotonic() + _CHECK_SECONDS

    def _guarded(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except sdk.GaveUp as error:
            self._give_up(error)
        except Exception as error:
            self._reporter.failure("a call is left out of W&B", error)

    def _obey(self, command: object, walltime: float) -> None:
        match command:
            case Start():
                self._start(command)
            case SendRows():
                self._feed.rows.send_all()
            case ProgramLog():
                self._feed.take_program_log(command, walltime)
            case Configure(values):
                self._feed.hparams.update(values)
            case Summarize(values):
                entries = self._feed.summary_entries(values)
                self._feed.summary.update(entries)
                self._summary.update(entries)
            case Alert() if self._replica:
                self._replica.alert(*command)
            case Finish(exit_code, done):
                self._guarded(self._finish, exit_code)
                self._release("failed" if self.state == "failed" else "closed")
                done.set()

    def _deliver(self) -> None:
        if self._replica:
            self._feed.discard_arguments(self._config)
            deliver(self._feed, self._replica, overwrite=not self._replica.joined)
        elif self._share:
            unsent = sum(row.points for row in self._feed.rows.take_ready())
            if self.state == "disabled":
                self.tally.adjusted -= unsent
            else:
                self.tally.lost += unsent

    def _start(self, start: Start) -> None:
        self.state, self._share, self._patience = "connecting", start.share, start.patience
        start.share.worker = threading.current_thread()
        try:
            self._open(start.share)
        except Exception as error:
            self._give_up(error)
        finally:
            start.done.set()
        if self._replica:
            self._heal(self._replica)

    def _open(self, share: Share) -> None:
        program_run, settings = share.program_run, self._settings
        if program_run is None and "mode" not in settings:
            settings["mode"] = sdk.default_mode()
        if program_run.disabled if program_run else settings["mode"] == "disabled":
            self.state = "disabled"
            return
        # Opening again continues the run, whatever `resume` said about the first time.
        resume = "allow" if self._last_claim else settings.get("resume")
        strict = resume == "must" or (resume == "never" and settings.get("run_id"))
        claim = self._claim(program_run, fresh=resume == "never")
        run_settings = {**settings, "resume": resume if strict else "allow"}
        replica = self._replica = Replica(
            run_settings, claim, self._routes, self.tally, self._reporter, self._patience
        )
        replica.as_global, replica.before_start = share.is_global, share.route
        if not (strict or program_run or settings.get("run_id")):
            replica.heirs = [self._writer_id]
        replica.open({**self._feed.take_arguments(), **self._config}, program_run)
        self.state, self._last_run, self._last_claim = "running", replica.run, claim

    def _claim(self, program_run: wandb.Run | None, fresh: bool) -> registry.Claim:
        settings, routes = self._settings, self._routes
        names: tuple[str, str | None, str | None]
        if program_run:
            names = program_run.id, program_run.project, program_run.entity or None
        elif self._last_claim:
            last = self._last_claim.identity
            names = last.id, last.project, last.entity
        else:
            names = settings.get("run_id") or "", settings.get("project"), settings.get("entity")
        wish = registry.Identity(
            names[0],
            self._seat,
            *names[1:],
            name=settings.get("run_name"),
            owners=[self._writer_id],
            axes=routes.axes,
            exclude=routes.exclude,
            rename=routes.rename,
            exit_code=None,
        )
        try:
            return registry.claim_for_writer(self._folder, wish, fresh, self._reporter)
        except OSError as error:
            self._reporter.failure("a restart will not find this W&B run", error)
            scratch = Path(tempfile.mkdtemp(prefix="tbshim-"))
            return registry.claim_for_writer(scratch, wish, fresh, self._reporter)

    def _heal(self, replica: Replica) -> None:
        """Send what earlier writers of this run left in the event files and W&B never got."""
        earlier = set(replica.claim.identity.owners) - {self._writer_id}
        if not earlier or is_remote(self._log_dir):
            return
        folder = Path(self._log_dir)
        files = [file for file in find_runs(folder).get(folder, []) if owner_of(file) in earlier]
        feed, before = Feed(self._routes, self.tally, self._reporter), self.tally.delivered
        for batch in Replay(folder, replica.claim.ledger.covered, self._reporter.say).batches(
            files
        ):
            if batch.kind.form in SCALAR_FORMS:  # the dispatcher has not counted these
                self.tally.adjusted += self.points_in(batch)
            feed.take(batch)
            deliver(feed, replica, overwrite=False)
        feed.rows.send_all()
        deliver(feed, replica, overwrite=False)
        replica.settle(feed.rowless_spans())
        if healed := self.tally.delivered - before:
            self._reporter.say(f"sent {healed:,} earlier points that the W&B run lacked")

    def _finish(self, exit_code: int) -> None:
        self._feed.take_program_log(ProgramLog({}, None, True), time.time())
        self._feed.rows.send_all()
        self._feed.summary.update(self._summary)  # the last rows must not overwrite it
        self._routes.report_held_back()
        self._deliver()
        if replica := self._replica:
            replica.claim.update(exit_code=exit_code)
            replica.settle(self._feed.rowless_spans())
            replica.finish(exit_code)

    def _give_up(self, error: Exception) -> None:
        if not self._patience.expired.is_set():  # else closing has had the last word
            self._reporter.failure("W&B logging has stopped", error)
        replica, self._replica, self.state = self._replica, None, "failed"
        if replica:
            replica.abandon()
            replica.claim.release()
        self._deliver()

    def _release(self, state: str) -> None:
        replica, share = self._replica, self._share
        self._replica, self._share, self.state = None, None, state
        if replica:
            replica.claim.release()
        if share:
            share.release()

    def _name_after_rank(self, rank: int) -> None:
        self._seat = f"rank{rank}"
        self._settings.setdefault("run_group", os.path.basename(os.path.abspath(self._log_dir)))
        for setting in ("run_id", "run_name"):
            if self._settings.get(setting):
                self._settings[setting] += f"-{self._seat}"
