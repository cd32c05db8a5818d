"""Decides which run each stream of a folder belongs to."""

import contextlib
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tbshim._base import stores
from tbshim._base.guard import Reporter
from tbshim._base.worker import Flag, Worker
from tbshim._events.journal import REGISTRY, streams_in
from tbshim._replica import registry, turns
from tbshim._replica.identity import MAIN_SLOT, Identity, known_streams
from tbshim._replica.registry import Claim, UnreadableRegistry
from tbshim._replica.source import Source

_DISK_SECONDS = 10


class Adoption:
    """Gives each stream that has no run the one that its writer would have had."""

    def __init__(
        self, folder: Path, runs: list[Identity], live: Collection[str | None] = ()
    ) -> None:
        """A live stream is left to its writer, unless its mode is among `live`."""
        self.left_to_writers: list[str] = []
        self.homes: dict[str, Path] = {}  # by id: the runs that another folder keeps
        self.guests: list[Source] = []  # the streams of those runs
        known = set(known_streams(runs))
        sources = [Source(folder, s, lambda _: None) for s in streams_in(folder) if s not in known]
        for source in sources:
            source.refresh()
            settings = source.setup.settings
            home = Path(os.path.normpath(folder / settings.get("home", ".")))
            is_kept_here = any(run.id == settings.get("run_id") and run.owners for run in runs)
            if home != folder and streams_in(home) and not is_kept_here:
                self.homes[settings["run_id"]] = home
        for source in sorted(sources, key=lambda source: source.setup.settings.get("time", 0)):
            setup = source.setup
            if source.is_live and setup.settings.get("mode") not in live:
                self.left_to_writers.append(source.stream)
            elif setup.settings.get("run_id") in self.homes:
                self.guests.append(source)
            elif (
                source.has_points or setup.arguments or setup.hparams or "has_run" in setup.settings
            ):
                registry.enrol(runs, source.stream, setup.settings)


def claim_for_writer(
    log_dir: str, stream: str, settings: Mapping[str, Any], stop: Flag, reporter: Reporter
) -> Claim:
    """A standby or a sync that is finishing the folder's run is waited for."""
    attempts, is_current = turns.attempts(Path(log_dir), stop, reporter), False
    while True:
        next(attempts)
        try:
            if not is_current:
                with contextlib.suppress(stores.NoAccess):  # the event files' thread says so
                    stores.pull(Path(log_dir))
                    turns.store_leftovers(Path(log_dir))
            is_current = True
            return _claim_in_time(log_dir, stream, settings, reporter)
        except stores.StoreError as error:
            reporter.failure("W&B waits until the object store says which run this is", error)
        except turns.Busy:
            continue


def _claim_in_time(
    log_dir: str, stream: str, settings: Mapping[str, Any], reporter: Reporter
) -> Claim:
    """If the disk fails or hangs, the claim is made in a scratch folder."""
    outcome: list[Claim | Exception] = []

    def attempt() -> None:
        outcome.append(_claim(log_dir, stream, settings, reporter))
        if len(outcome) > 1 and isinstance(outcome[-1], Claim):  # too late
            outcome[-1].release()

    Worker("the claim", lambda _, error: outcome.append(error)).put(attempt).wait(_DISK_SECONDS)
    outcome.append(TimeoutError(f"the disk did not answer within {_DISK_SECONDS} s"))
    if isinstance(outcome[0], Claim):
        return outcome[0]
    if not isinstance(outcome[0], OSError):
        raise outcome[0]
    reporter.failure("a restart will not find this W&B run", outcome[0])
    return _claim(tempfile.mkdtemp(prefix="tbshim-"), stream, settings, reporter)


def _claim(log_dir: str, stream: str, settings: Mapping[str, Any], reporter: Reporter) -> Claim:
    state = registry.state_folder(log_dir)
    try:
        registry.read_runs(state)
    except UnreadableRegistry as error:
        aside = (state / REGISTRY).replace(state / f"{REGISTRY}.unreadable")
        reporter.say(f"{error}; it is now {aside.name}, and a new W&B run starts")
    with turns.editing(Path(log_dir), state) as runs:
        home = Adoption(Path(log_dir), runs).homes.get(settings.get("run_id", ""))
        if home is None or os.path.dirname(stream):
            run = registry.enrol(runs, stream, settings, live_in=state)
            is_moved = settings.get("run_id") not in (None, run.wandb_id, *run.copied_from)
            if run.copied_from and not run.name:
                reporter.say(f"this folder is a copy, so it has its own W&B run, {run.id}")
            elif is_moved or settings.get("slot", MAIN_SLOT) != run.seat:
                reporter.say(f"another writer is live, so this one has its own W&B run, {run.id}")
            return Claim(log_dir, state, run, reporter)
    return _claim(str(home), os.path.relpath(Path(log_dir, stream), home), settings, reporter)
