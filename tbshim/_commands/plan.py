"""`tbshim sync`: decides which W&B runs a folder's event files belong to, and syncs each."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tbshim._base.config import WandBConfig
from tbshim._base.records import Patience
from tbshim._commands.job import Job
from tbshim._events.encoder import owner_of
from tbshim._events.folders import find_runs, first_tags
from tbshim._replica import registry
from tbshim._replica.registry import FIRST_SEAT, Identity, UnreadableIdentity
from tbshim._wandb import sdk

_POLL_SECONDS = 2
_COPY_SEAT = "copy"  # a run in another project, which takes every file of the folder


class Sync:
    def __init__(self, root: Path, cfg: WandBConfig, follow: bool) -> None:
        self.stop = threading.Event()
        self._root, self._cfg, self._follow = root.resolve(), cfg, follow
        self._jobs: dict[Path, list[Job]] = {}
        # Following waits out an outage. One pass fails at once, and can be run again.
        self._patience = Patience(expired=self.stop if follow else threading.Event())
        if not follow:
            self._patience.expired.set()

    @property
    def jobs(self) -> list[Job]:
        return [job for jobs in self._jobs.values() for job in jobs]

    def dry_run(self) -> Iterator[tuple[Job, Counter[str]]]:
        for folder, files in find_runs(self._root).items():
            known = []
            with contextlib.suppress(OSError, UnreadableIdentity):  # it only supplies the axes
                known = registry.read_identities(folder)
            (job,) = self._plan(folder, self._targets(known)[:1])
            yield job, job.count(files)

    def run(self) -> None:
        while True:
            for folder, files in find_runs(self._root).items():
                if not self.stop.is_set():
                    self._sync_folder(folder, files)
            all_ended = self._jobs and not any(job.is_open for job in self.jobs)
            if not self._follow or all_ended or self.stop.wait(_POLL_SECONDS):
                break
        for job in self.jobs:
            with _failing(job):
                job.finish(is_whole=True)

    def _sync_folder(self, folder: Path, files: list[str]) -> None:
        state, is_new = registry.state_folder(str(folder)), folder not in self._jobs
        try:
            if is_new and state != folder:
                registry.copy_newer_state(folder, state)
            known = registry.read_identities(state)
        except (OSError, UnreadableIdentity) as error:
            if is_new:
                self._plan(folder, [Identity("")])[0].fail(str(error))
            return
        if is_new and not known and not self._holds_points(folder, files):
            if not self._follow:
                self._plan(folder, [Identity("")])[0].count(files)  # to report any corruption
            return
        jobs = self._plan(folder, self._targets(known)) if is_new else self._jobs[folder]
        claimed = {owner for run in known if run.seat != _COPY_SEAT for owner in run.owners}
        for job in jobs:
            owners, is_main = set(job.identity.owners), job is jobs[0]
            if is_main:  # it also takes the files that no run has
                owners |= set(map(owner_of, files)) - (set() if _is_copy(job) else claimed)
            own_files = [file for file in files if owner_of(file) in owners]
            with _failing(job):
                if is_new and not self.stop.is_set():
                    job.open(state, self._patience, may_replace=is_main)
                job.send(own_files, self.stop, show_progress=is_new)
                if not self._follow:
                    job.finish(is_whole=not self.stop.is_set())

    def _targets(self, known: list[Identity]) -> list[Identity]:
        """The runs to sync, the folder's main one first."""
        project, entity = self._cfg.project, self._cfg.entity
        matching = [run for run in reversed(known) if run.belongs_to(project, entity)]
        originals = [run for run in matching if run.seat != _COPY_SEAT]
        if not matching:
            seat = _COPY_SEAT if known else FIRST_SEAT
            return [Identity(registry.new_run_id(), seat, project, entity)]
        return sorted(originals or matching[:1], key=lambda run: run.seat != FIRST_SEAT)

    def _plan(self, folder: Path, targets: list[Identity]) -> list[Job]:
        name = self._root.name if folder == self._root else str(folder.relative_to(self._root))
        self._jobs[folder] = [Job(name, folder, identity, self._cfg) for identity in targets]
        return self._jobs[folder]

    def _holds_points(self, folder: Path, files: list[str]) -> bool:
        if not self._follow:
            return any(first_tags(folder / file) for file in files)
        # A writer that has logged only its arguments may be about to start a run of its own.
        tags = (tag for file in files for tag in first_tags(folder / file))
        return any(not tag.endswith("/text_summary") for tag in tags)


def _is_copy(job: Job) -> bool:
    return job.identity.seat == _COPY_SEAT


@contextlib.contextmanager
def _failing(job: Job) -> Iterator[None]:
    """One run's failure costs only that run."""
    try:
        yield
    except (sdk.GaveUp, OSError, ValueError, UnreadableIdentity) as error:
        job.fail(f"{job.folder}: {error}")
        job.release(abandon=True)
