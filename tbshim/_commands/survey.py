"""Finds the runs below a folder, and gives each of them its streams."""

import contextlib
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base.config import MODES, short_name
from tbshim._events.encoder import owner_of
from tbshim._events.folders import find_runs, first_tags
from tbshim._events.journal import NewerFormat, streams_in
from tbshim._replica import registry
from tbshim._replica.claims import Adoption
from tbshim._replica.identity import COPY_SLOT, MAIN_SLOT, Identity, known_streams, new_run_id
from tbshim._replica.registry import UnreadableRegistry
from tbshim._replica.routes import matches


@dataclass
class Selection:
    """Which run folders to take. A glob that matches a folder matches all below it."""

    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    since: float | None = None

    def takes(self, root: Path, path: Path, files: list[str]) -> bool:
        name = path.relative_to(root) if path != root else Path(root.name)
        names = [str(part) for part in (name, *name.parents[:-1])]

        def is_among(globs: list[str]) -> bool:
            return any(matches(n, os.path.normpath(glob)) for n in names for glob in globs)

        if is_among(self.exclude) or (self.include and not is_among(self.include)):
            return False
        return self.since is None or max((path / f).stat().st_mtime for f in files) >= self.since


@dataclass
class Folder:
    path: Path
    name: str
    group: str | None
    files: list[str]  # its event files
    guests: dict[str, dict[str, Any]] = field(default_factory=dict)  # other folders' streams
    live_modes: Collection[str | None] = ("disabled",)  # of the live streams to adopt
    is_guest: bool = False  # it has streams whose run another folder keeps
    awaits_writers: bool = False  # it has live streams, which their writers are about to claim

    def adopt(self, runs: list[Identity]) -> None:
        """Give each stream of tbshim's the run that its writer would have had."""
        self.awaits_writers = bool(Adoption(self.path, runs, self.live_modes).left_to_writers)
        for owner, settings in self.guests.items():
            if not any(owner in (*run.owners, *run.retired) for run in runs):
                registry.enrol(runs, owner, settings)

    def targets(
        self, runs: list[Identity], project: str | None = None, entity: str | None = None
    ) -> list[Identity]:
        """The runs to sync. The folder's main one takes the event files that have no journal."""
        self.adopt(runs)
        known = known_streams(runs)
        accounted = {*streams_in(self.path), *known}
        bare = [file for file in self.files if owner_of(file) not in accounted]
        loose = [owner_of(file) for file in bare if first_tags(self.path / file)]
        matching = [run for run in reversed(runs) if run.belongs_to(project, entity)]
        targets = [run for run in matching if run.seat != COPY_SLOT] or matching[:1]
        if not targets and (runs or loose):
            targets = [Identity(new_run_id(), COPY_SLOT if runs else MAIN_SLOT, project, entity)]
            runs += targets
        targets.sort(key=lambda run: run.seat != MAIN_SLOT)
        for main in targets[:1]:
            more = [*known, *loose] if main.seat == COPY_SLOT else loose
            main.owners = list(dict.fromkeys([*main.owners, *more]))
        return [run for run in targets if run.owners]


def survey(
    root: Path, selection: Selection | None = None, only_looks: bool = False
) -> list[Folder]:
    """The run folders, and those that keep a run in which one of them took part."""
    found = find_runs(root).items()
    taken = ((p, files) for p, files in found if not selection or selection.takes(root, p, files))
    folders = {path: folder_at(path, root, files) for path, files in taken}
    for folder in list(folders.values()):
        folder.live_modes = (None, *MODES) if only_looks else folder.live_modes
        with contextlib.suppress(OSError, UnreadableRegistry, NewerFormat):  # said later
            adoption = Adoption(folder.path, registry.read_runs(folder.path), folder.live_modes)
            for guest in adoption.guests:
                home, folder.is_guest = adoption.homes[guest.setup.settings["run_id"]], True
                if home not in folders:
                    folders[home] = folder_at(home, root, find_runs(home).get(home, []))
                owner = os.path.relpath(folder.path / guest.stream, home)
                folders[home].guests[owner] = guest.setup.settings
    return list(folders.values())


def folder_at(path: Path, root: Path, files: list[str]) -> Folder:
    """It is named as TensorBoard names it, and grouped by the folder above."""
    below = short_name(path.relative_to(root)) if root in path.parents else ""
    name = below or os.path.basename(short_name(path))
    return Folder(path, name or "run", os.path.dirname(below) or None, files)
