"""`tbshim sync`: decides which W&B runs a folder's streams belong to, and follows each."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.worker import Flag
from tbshim._commands.job import LIVE_WRITER, Job
from tbshim._events.encoder import owner_of
from tbshim._events.folders import find_runs, first_tags
from tbshim._events.journal import NewerFormat, streams_in
from tbshim._replica import registry
from tbshim._replica.claims import Adoption
from tbshim._replica.registry import COPY_SLOT, MAIN_SLOT, Identity, UnreadableRegistry
from tbshim._replica.streams import Streams

_POLL_SECONDS = 2


class Sync:
    def __init__(self, root: Path, cfg: WandBConfig, follow: bool) -> None:
        self.stop = Flag()
        self._root, self._cfg, self._follow = root.resolve(), cfg, follow
        self._jobs: dict[tuple[Path, str], Job] = {}  # by folder and run id

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def dry_run(self) -> Iterator[tuple[str, Counter[str], Counter[str]]]:
        """Each folder's points by name, and those that would be skipped."""
        for folder, files in find_runs(self._root).items():
            job, runs = self._job(folder, ""), []
            with job.failing_alone():
                with contextlib.suppress(OSError, UnreadableRegistry):  # it only supplies the axes
                    runs = registry.read_runs(folder)
                run = runs[-1] if runs else Identity("")
                run.owners = list({*streams_in(folder), *map(owner_of, files)})
                run.added_axes = [{**(run.added_axes or [{}])[-1], **(self._cfg.axes or {})}]
                streams = Streams(folder, run, Reporter(), job.fail)
                streams.current_pass = 1
                streams.find(files)
                yield job.name, *streams.count()

    def run(self) -> None:
        while True:
            for folder, files in self._folders().items():
                if not self.stop.is_set:
                    self._sync_folder(folder, files)
            all_ended = self._jobs and not any(job.is_open for job in self.jobs)
            if not self._follow or all_ended or self.stop.wait(_POLL_SECONDS):
                break
        for job in self.jobs:
            with job.failing_alone():
                job.finish(is_whole=True)

    def _folders(self) -> dict[Path, list[str]]:
        """The run folders; and those that keep a run in which one of them took part."""
        folders = find_runs(self._root)
        for folder in list(folders):
            with contextlib.suppress(OSError, UnreadableRegistry, NewerFormat):  # said later
                adoption = Adoption(folder, registry.read_runs(folder), live_too=True)
                for guest in adoption.guests:
                    home = adoption.homes[guest.setup.settings["run_id"]]
                    folders.setdefault(home, find_runs(home).get(home, []))
                    owner = os.path.relpath(folder / guest.stream, home)
                    with registry.editing(registry.state_folder(str(home))) as runs:
                        Adoption(home, runs, live_too=True)
                        if not any(owner in (*run.owners, *run.retired) for run in runs):
                            registry.enrol(runs, owner, guest.setup.settings)
        return folders

    def _sync_folder(self, folder: Path, files: list[str]) -> None:
        targets, own = [], self._job(folder, "")
        with own.failing_alone():
            state = registry.state_folder(str(folder))
            with registry.editing(state) as runs:
                adoption = Adoption(folder, runs, live_too=True)
                targets = [run for run in self._targets(runs, folder, files) if run.owners]
            if adoption.left_to_writers and not targets and not self._follow:
                own.fail(f"{folder}: {LIVE_WRITER}")
        if not own.failed and (targets or self._follow or adoption.guests):
            del self._jobs[folder, ""]
        for target in targets:
            is_new, job = (folder, target.id) not in self._jobs, self._job(folder, target.id)
            with job.failing_alone():
                if is_new and not self.stop.is_set:
                    with registry.editing(state) as runs:
                        run = next(run for run in runs if run.id == target.id)
                        job.open(state, run, self._cfg, self._follow)
                elif job.follower:
                    job.follower.claim.identity.owners = target.owners
                job.send(files, show_progress=is_new)
                if not self._follow:
                    job.finish(is_whole=not self.stop.is_set)

    def _targets(self, runs: list[Identity], folder: Path, files: list[str]) -> list[Identity]:
        """The runs to sync. The folder's main one takes the event files that have no journal."""
        project, entity, journals = self._cfg.project, self._cfg.entity, streams_in(folder)
        known = [s for run in runs if run.seat != COPY_SLOT for s in (*run.owners, *run.retired)]
        bare = [file for file in files if owner_of(file) not in (*journals, *known)]
        loose = [owner_of(file) for file in bare if first_tags(folder / file)]
        for file in () if loose or runs else bare:  # to report any corruption
            first_tags(folder / file, self._job(folder, "").fail)
        matching = [run for run in reversed(runs) if run.belongs_to(project, entity)]
        targets = [run for run in matching if run.seat != COPY_SLOT] or matching[:1]
        if not targets and (runs or loose):
            targets = [
                Identity(registry.new_run_id(), COPY_SLOT if runs else MAIN_SLOT, project, entity)
            ]
            runs += targets
        targets.sort(key=lambda run: run.seat != MAIN_SLOT)
        for main in targets[:1]:
            more = [*known, *loose] if main.seat == COPY_SLOT else loose
            main.owners = list(dict.fromkeys([*main.owners, *more]))
        return targets

    def _job(self, folder: Path, run_id: str) -> Job:
        name = str(folder.relative_to(self._root)) if self._root in folder.parents else folder.name
        return self._jobs.setdefault((folder, run_id), Job(name, folder, self.stop))
