"""One W&B run as a copy of a log folder. It reconnects after a fault and resends what was lost."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from tbshim._base.guard import Reporter
from tbshim._base.records import Media, Patience, Tally
from tbshim._replica.registry import Claim, new_run_id
from tbshim._replica.routes import STEP_AXIS, Routes
from tbshim._replica.rows import Row, number_rows
from tbshim._wandb import offline, sdk
from tbshim._wandb.limits import fit

_RESEND_BYTES = 8_000_000  # wandb uploads every 15 s, so a dead core takes recent rows with it
_MAX_RETRY_SECONDS = 10


class Replica:
    """Any method raises GaveUp once `patience` has run out, or W&B has refused the run."""

    def __init__(
        self,
        settings: dict[str, Any],
        claim: Claim,
        routes: Routes,
        tally: Tally,
        reporter: Reporter,
        patience: Patience,
    ) -> None:
        self.claim = claim
        self.run: wandb.Run | None = None
        self.joined = False
        self.as_global = False
        self.before_start: Callable[[str], None] = lambda run_id: None
        self.heirs: list[str] | None = None  # who owns the new run if the stored id is refused
        self._settings, self._routes, self._patience = dict(settings), routes, patience
        self._tally, self._reporter = tally, reporter
        self._config: dict[str, Any] = {}
        self._unsent: list[Row] = []
        self._recent: deque[Row] = deque()
        self._recent_bytes = 0
        self._next_step = -1

    def open(self, config: dict[str, Any], program_run: wandb.Run | None = None) -> None:
        self._config.update(config)
        self.run, self.joined = program_run, program_run is not None
        self._with_run(lambda run: None)
        if self.joined:
            self.configure(config, overwrite=False)

    def send(self, rows: list[Row]) -> None:
        axes = self._routes.axes.values()
        for row in rows:
            self._unsent += fit(row, axes, self._tally, self._reporter)
        self._with_run(lambda run: None)

    def configure(self, values: dict[str, Any], overwrite: bool = True) -> None:
        def update(run: wandb.Run) -> None:
            held = dict(run.config)
            changed = {
                name: value
                for name, value in values.items()
                if name not in held or (overwrite and held[name] != value)
            }
            if changed:
                self._config.update(changed)
                run.config.update(changed, allow_val_change=True)

        self._with_run(update)

    def summarize(self, values: dict[str, Any]) -> None:
        self._with_run(lambda run: run.summary.update(values))

    def alert(self, title: str, text: str, level: str) -> None:
        self._with_run(lambda run: run.alert(title, text, level))

    def check(self) -> None:
        """Notice, and mend, a fault that has raised nothing yet."""
        self._with_run(self._check)

    def settle(self, spans: list[list[Any]]) -> None:
        """Note, with the last row, spans of event files that are dealt with but made no row."""
        if spans:
            self._record([Row(0, 0, spans=spans, number=self._next_step - 1)])

    def finish(self, exit_code: int) -> None:
        """End the run, unless it is the program's."""
        self._with_run(lambda run: self._finish(run, exit_code))
        self._tally.unconfirmed = 0
        safe_step = self.claim.identity.safe_step if self.joined else self._next_step
        self.claim.update(safe_step=safe_step)

    def abandon(self) -> None:
        """Count as lost whatever W&B has not confirmed."""
        tally = self._tally
        tally.lost += tally.unconfirmed + sum(row.points for row in self._unsent)
        tally.delivered -= tally.unconfirmed
        tally.unconfirmed, self._unsent = 0, []
        self._disconnect()

    def _with_run(self, action: Callable[[wandb.Run], object]) -> None:
        delay = 0.25
        while True:
            try:
                run = self._connected()
                self._log_unsent(run)
                action(run)
                return
            except sdk.GaveUp:
                raise
            except Exception as error:
                unreachable = isinstance(error, sdk.Unreachable)
                if self.run and not unreachable and sdk.is_alive(self.run):
                    raise
                self._disconnect()
                # At the end, only an outage is worth waiting out.
                hopeless = self._patience.closing.is_set() and not unreachable and delay > 1
                if not hopeless and not self._patience.expired.is_set():
                    self._reporter.failure("W&B is interrupted; retrying in the background", error)
                    (self._patience.expired if unreachable else self._patience.closing).wait(delay)
                if hopeless or self._patience.expired.is_set():
                    raise sdk.GaveUp(str(error)) from error
                delay = min(2 * delay, _MAX_RETRY_SECONDS)

    def _connected(self) -> wandb.Run:
        if self.run is None:
            self.run, self.joined, self._next_step = self._start(), False, -1
        if self._next_step < 0:
            self._resume(self.run)
        return self.run

    def _start(self) -> wandb.Run:
        settings, identity = self._settings, self.claim.identity
        settings.update(project=identity.project, entity=identity.entity)
        keyless = settings.get("mode") != "offline" and sdk.lacks_key(settings)
        if keyless:
            settings["mode"] = "offline"
        elif settings.get("mode") != "offline":
            sdk.probe(settings)
        try:
            run = self._init(identity.id)
        except sdk.Refused as refusal:
            if self.heirs is None or isinstance(refusal, sdk.KeyRefused):
                raise
            run = self._init(new_run_id())
            self._reporter.say(f"{refusal}; {run.id} takes the place of {identity.id}")
            self.claim.move_to(run.id, self.heirs)
        settings["resume"] = "allow"
        if keyless:
            parts = sorted(map(str, Path(run.sync_dir).parent.glob(f"offline-run-*-{run.id}*")))
            upload = f"wandb login && wandb sync {shlex.join(parts)}"
            self._reporter.once("key", f"no W&B API key, so the run is offline. Upload: {upload}")
        return run

    def _init(self, run_id: str) -> wandb.Run:
        self.before_start(run_id)
        settings = {name: value for name, value in self._settings.items() if value is not None}
        return sdk.start({**settings, "run_id": run_id}, self._config, self.as_global)

    def _resume(self, run: wandb.Run) -> None:
        """Find where the run stands, and queue again the rows that it lacks."""
        next_step = sdk.next_step(run)
        if run.offline:
            next_step = max(next_step, self._next_offline_step())
        forgotten = self.claim.ledger.rewind(next_step)
        again = [row for row in self._recent if row.number >= next_step]
        tally, resent = self._tally, sum(row.points for row in again)
        missing = min(tally.unconfirmed, max(forgotten, resent))
        tally.delivered -= missing
        tally.lost += missing - resent
        tally.unconfirmed = 0
        if missing > resent:
            self._reporter.say(f"{missing - resent:,} points were lost with wandb's core process")
        self._unsent[:0] = again
        self._recent.clear()
        self._recent_bytes = 0
        self._defined = {STEP_AXIS}
        run.define_metric(STEP_AXIS)
        self._uploads = sdk.UploadWatch(run)
        offline_file = os.path.relpath(run.settings.sync_file, self.claim.folder)
        self.claim.update(
            project=run.project,
            entity=run.entity or None,
            name=run.name,
            url=self.claim.identity.url if run.offline else run.url,
            safe_step=next_step,
            offline_file=offline_file if run.offline else None,
        )
        self._next_step = next_step

    def _next_offline_step(self) -> int:
        identity = self.claim.identity
        if identity.offline_file is None:  # last fed online: only the server knows better
            return self.claim.ledger.next_step()
        path = Path(os.path.normpath(self.claim.folder / identity.offline_file))
        return max(identity.safe_step, offline.next_step(path))

    def _log_unsent(self, run: wandb.Run) -> None:
        if not self._unsent:
            return
        if self.joined:  # a reference to `run.log` taken before we joined goes around us
            self._next_step = max(self._next_step, run.step)
        rows, self._unsent = self._unsent, []
        self._next_step = number_rows(rows, self._next_step)
        self._record(rows)
        self._recent += rows
        self._recent_bytes += sum(row.size for row in rows)
        points = sum(row.points for row in rows)
        self._tally.unconfirmed += points
        self._tally.delivered += points
        for row in rows:
            self._log(run, row)
        while self._recent_bytes > _RESEND_BYTES:
            self._recent_bytes -= self._recent.popleft().size

    def _record(self, rows: list[Row]) -> None:
        try:
            self.claim.ledger.append(rows)
        except OSError as error:
            self._reporter.failure("cannot write the ledger, so a sync may repeat rows", error)

    def _log(self, run: wandb.Run, row: Row) -> None:
        for name in row.values.keys() - self._defined:
            self._define(run, name)
        position = {STEP_AXIS: row.step, "_timestamp": row.walltime}
        try:
            values = {name: _built(value) for name, value in row.values.items()}
            run.log({**values, **position}, step=row.number, commit=True)
        except Exception:
            # One bad value fails a whole row. If the run is at fault, the last line raises.
            failures = {}
            for name, value in row.values.items():
                try:
                    run.log({name: _built(value)}, step=row.number, commit=False)
                except Exception as error:
                    failures[name] = error
            run.log(position, step=row.number, commit=True)
            for name, failure in failures.items():
                self._reporter.failure(f"{name!r} is left out of W&B", failure)
            row.points -= len(failures)
            self._tally.delivered -= len(failures)
            self._tally.unconfirmed -= len(failures)
            self._tally.lost += len(failures)

    def _define(self, run: wandb.Run, name: str) -> None:
        axis = self._routes.axis_of.get(name)
        if axis is None:  # the program's own key
            return
        # Only a glob can match a name with a star, and one would reach the program's keys too.
        if "*" not in name or not self.joined:
            run.define_metric("*" if "*" in name else name, step_metric=axis, step_sync=False)
        self._defined.add(name)

    def _check(self, run: wandb.Run) -> None:
        if not sdk.is_alive(run):
            raise ConnectionError("wandb's core process is gone")
        if not self.joined and (failure := self._uploads.failure()):
            raise sdk.Unreachable(failure)

    def _finish(self, run: wandb.Run, exit_code: int) -> None:
        self._check(run)
        if not self.joined:
            self.run = None
            sdk.finish(run, exit_code)
        if failure := self._uploads.failure():
            # Restarting the program's run would break the program's calls on it.
            raise sdk.GaveUp(failure) if self.joined else sdk.Unreachable(failure)

    def _disconnect(self) -> None:
        run, self.run = self.run, None
        if run is None or (self.joined and sdk.is_alive(run)):
            return
        with contextlib.suppress(Exception):
            run.finish(1) if self.joined else sdk.finish(run, 1)
        sdk.reset_core()


def _built(value: Any) -> Any:
    return value.build() if type(value) is Media else value
