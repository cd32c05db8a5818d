"""The sync of one W&B run from event files."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections import Counter
from pathlib import Path

import click

from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.records import Patience, Tally
from tbshim._events.encoder import owner_of
from tbshim._replica import registry
from tbshim._replica.feed import Feed
from tbshim._replica.registry import Claim, Identity
from tbshim._replica.routes import Routes
from tbshim._replica.source import Replay, deliver
from tbshim._wandb import sdk
from tbshim._wandb.replica import Replica

_FOLLOW_IDLE_SECONDS = 5


class Job:
    def __init__(self, name: str, folder: Path, identity: Identity, cfg: WandBConfig) -> None:
        self.name, self.folder, self.identity = name, folder, identity
        self.tally, self.reporter = Tally(), Reporter()
        self.failed = False
        self._cfg = cfg
        axes = {**identity.axes, **(cfg.axes or {})}
        self._routes = Routes(axes, identity.exclude, identity.rename, self.reporter)
        self.feed = Feed(self._routes, self.tally, self.reporter)
        self._replay = Replay(folder, {}, self.fail)
        self._replica: Replica | None = None

    @property
    def is_open(self) -> bool:
        return self._replica is not None

    def fail(self, problem: str) -> None:
        self.failed = True
        self.reporter.once(problem, problem)

    def outcome(self) -> tuple[str, str, str]:
        """The points sent, the points skipped, and where the run is."""
        identity, skipped = self.identity, self.feed.skipped.total() + self.tally.lost
        place = f"offline run {identity.id}" if identity.offline_file else identity.url
        result = "FAILED" if self.failed else place or "no summaries"
        return f"{self.tally.delivered:,}", f"{skipped:,}", result

    def count(self, files: list[str]) -> Counter[str]:
        """How many points each name would get; nothing is sent or written."""
        counts: Counter[str] = Counter()
        for batch in self._replay.batches(files):
            self.feed.take(batch)
            counts.update(name for row in self.feed.rows.take_ready() for name in row.values)
        self.feed.rows.send_all()
        counts.update(name for row in self.feed.rows.take_ready() for name in row.values)
        return counts

    def open(self, state: Path, patience: Patience, may_replace: bool) -> None:
        settings = sdk.settings_for(self._cfg, state, self.reporter)
        if settings.setdefault("mode", sdk.default_mode()) == "disabled":
            raise sdk.GaveUp("W&B is disabled in wandb's settings; pass --mode online")
        identity = dataclasses.replace(
            self.identity,
            project=self.identity.project or settings.get("project"),
            entity=self.identity.entity or settings.get("entity"),
            axes=self._routes.axes,
        )
        with registry.locked(state):
            if registry.is_live(state, identity.id) or registry.is_live(self.folder, identity.id):
                raise sdk.GaveUp(
                    f"a live writer is feeding run {identity.id}; wait for it to end, or start"
                    ' the job with mode="disabled" to let --follow feed W&B'
                )
            claim = Claim(state, identity, self.reporter)
            claim.store(registry.read_identities(state))
        settings.update(resume="allow", silent=True)
        # A run that the server has seen keeps its name: someone may have changed it.
        settings["run_name"] = None if identity.url else identity.name or self.name
        self._replica = Replica(settings, claim, self._routes, self.tally, self.reporter, patience)
        self._replica.heirs = identity.owners if may_replace else None
        self._replica.open({})
        self._replay = Replay(self.folder, claim.ledger.covered, self.fail)

    def send(self, files: list[str], stop: threading.Event, show_progress: bool) -> None:
        if self._replica is None:
            return
        claim = self._replica.claim
        if new := set(map(owner_of, files)) - set(claim.identity.owners):
            claim.update(owners=[*claim.identity.owners, *sorted(new)])
        self.identity, length = claim.identity, self._replay.unread_bytes(files)
        hidden = not (show_progress and length and sys.stderr.isatty())
        with click.progressbar(
            length=length, label=self.name, file=sys.stderr, hidden=hidden
        ) as bar:
            for batch in self._replay.batches(files):
                self.feed.take(batch)
                deliver(self.feed, self._replica, overwrite=True)
                bar.update(batch.ends[-1] - batch.start)
                if stop.is_set():
                    break
        self.feed.rows.send_if_idle(_FOLLOW_IDLE_SECONDS)
        deliver(self.feed, self._replica, overwrite=True)
        self._routes.report_held_back()
        self._replica.check()

    def finish(self, is_whole: bool) -> None:
        """End the run. Cut short, the open rows are left for the next sync to send whole."""
        if self._replica is None:
            return
        if is_whole:
            self.feed.rows.send_all()
            deliver(self.feed, self._replica, overwrite=True)
            self._replica.settle(self.feed.rowless_spans())
        exit_code = self._replica.claim.identity.exit_code
        self._replica.finish(1 if exit_code is None else exit_code)  # None: its writer was killed
        self.failed |= bool(self.tally.lost) or not is_whole
        self.release()

    def release(self, abandon: bool = False) -> None:
        if replica := self._replica:
            if abandon:
                replica.abandon()
            self.identity, self._replica = replica.claim.identity, None
            replica.claim.release()
