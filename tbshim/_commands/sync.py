"""`tbshim sync`: follows the runs below a folder, several at once."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tbshim._base import stores
from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter
from tbshim._base.worker import Flag
from tbshim._commands.job import LIVE_WRITER, Job, Terms, terms_for
from tbshim._commands.survey import Folder, Selection, survey
from tbshim._events.encoder import owner_of
from tbshim._events.folders import first_tags
from tbshim._events.journal import streams_in
from tbshim._replica import registry, turns
from tbshim._replica.identity import Identity
from tbshim._replica.registry import UnreadableRegistry
from tbshim._replica.streams import Streams

_POLL_SECONDS = 2
_AT_ONCE = 8


class Sync:
    def __init__(self, root: Path, selection: Selection, cfg: WandBConfig) -> None:
        self.stop, self.reporter = Flag(), Reporter(speaks_flags=True)
        self._root, self._selection, self._cfg = root, selection, cfg
        self._jobs: dict[tuple[Path, str], Job] = {}  # by folder and run id
        settings = {name: getattr(cfg, name) for name in ("group", "tags", "exclude", "rename")}
        self._given = {name: value for name, value in settings.items() if value}

    @property
    def jobs(self) -> list[Job]:
        return [self._jobs[key] for key in sorted(self._jobs)]

    def folders(self) -> list[Folder]:
        stores.pull(self._root)
        return survey(self._root, self._selection)

    def dry_run(self) -> Iterator[tuple[str, Counter[str], Counter[str]]]:
        """Each folder's points by name, and those that would be skipped."""
        for folder in self.folders():
            job, runs = self._job(folder, ""), []
            with job.failing_alone():
                with contextlib.suppress(OSError, UnreadableRegistry):  # it only supplies the axes
                    runs = registry.read_runs(folder.path)
                run = runs[-1] if runs else Identity("")
                run.owners = list({*streams_in(folder.path), *map(owner_of, folder.files)})
                run.added_axes = [{**(run.added_axes or [{}])[-1], **(self._cfg.axes or {})}]
                run.given |= self._given
                streams = Streams(folder.path, run, self.reporter, job.fail)
                streams.current_pass = 1
                streams.find(folder.files)
                yield folder.name, *streams.count()

    def run(
        self, folders: list[Folder], follows: bool, verifies: bool, progress: Callable[[int], None]
    ) -> None:
        terms = dataclasses.replace(
            terms_for(self._cfg, self.reporter, {}),
            stop=self.stop,
            follows=follows,
            verifies=verifies,
            waits_out_outages=follows,  # one pass fails at once, and can be run again
            axes=dict(self._cfg.axes or {}),
            given=self._given,
            on_progress=progress,
        )
        while True:
            _at_once(lambda folder: self._sync_folder(folder, terms), folders)
            all_ended = self._jobs and not any(job.is_open for job in self.jobs)
            if not follows or all_ended or self.stop.wait(_POLL_SECONDS):
                break
            with contextlib.suppress(stores.StoreError):
                folders = self.folders()
        _at_once(Job.send_and_finish, self.jobs)

    def _sync_folder(self, folder: Folder, terms: Terms) -> None:
        if self.stop.is_set:
            return
        targets, own = [], self._job(folder, "")
        with own.failing_alone():
            state = registry.state_folder(str(folder.path))
            for _ in turns.attempts(folder.path, self.stop, self.reporter):
                with contextlib.suppress(turns.Busy), turns.editing(folder.path, state) as runs:
                    targets = folder.targets(runs, self._cfg.project, self._cfg.entity)
                    break
            turns.store_leftovers(folder.path)
            for file in () if runs else folder.files:  # to report any corruption
                first_tags(folder.path / file, own.fail)
            if folder.awaits_writers and not targets and not terms.follows:
                own.fail(f"{stores.shown(folder.path)}: {LIVE_WRITER}")
        if not own.failed and (targets or terms.follows or folder.is_guest):
            del self._jobs[folder.path, ""]
        for target in targets:
            is_new, job = (folder.path, target.id) not in self._jobs, self._job(folder, target.id)
            job.folder = folder
            with job.failing_alone():
                if is_new and not self.stop.is_set:
                    job.prepare(state, target, terms)
                    if not job.has_nothing_to_do(state, target):
                        self._open(job, state, target.id)
                elif job.follower:
                    job.follower.claim.identity.owners = target.owners
                job.send()
                if not terms.follows:
                    job.finish(is_whole=not self.stop.is_set)

    def _open(self, job: Job, state: Path, run_id: str) -> None:
        for _ in turns.attempts(job.folder.path, self.stop, self.reporter):
            with contextlib.suppress(turns.Busy), turns.editing(job.folder.path, state) as runs:
                job.open(state, next(run for run in runs if run.id == run_id))
                return

    def _job(self, folder: Folder, run_id: str) -> Job:
        return self._jobs.setdefault((folder.path, run_id), Job(folder, self.reporter))


def _at_once(function: Callable[[Any], None], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(function, items))
