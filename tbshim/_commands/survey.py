"""Finds the run folders that a command is to work on, and gives each of their streams a run."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from tbshim._base.config import MODES
from tbshim._base.settings import default_run_name, short_name
from tbshim._folder import formats
from tbshim._folder.locations import open_folder
from tbshim._folder.log_folder import LogFolder
from tbshim._runs.verdict import Moment
from tbshim._upload.bare_streams import give_to_earlier_jobs, id_for_bare_streams, new_bare_streams
from tbshim._upload.client import UploadStopped
from tbshim._upload.discovery import event_files_of, find_run_folders
from tbshim._upload.journal_stream import JournalStream
from tbshim._upload.registry import Registry, UnreadableRegistry
from tbshim._upload.run_choice import RunChooser, assign_new_streams, fork_if_copy
from tbshim._upload.run_ids import derived_id
from tbshim._upload.run_record import (
    OTHER_PROJECT_KEY,
    REPLACED_KEY,
    RunAddress,
    RunRecord,
    StreamList,
)
from tbshim._upload.tag_mapping import matches

# What can go wrong with one folder, without harm to the others.
FOLDER_ERRORS = (UploadStopped, OSError, ValueError, UnreadableRegistry, formats.NewerFormat)


@dataclass
class Selection:
    """Which run folders to take. A glob that matches a folder matches all below it."""

    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    since: float | None = None

    @classmethod
    def from_options(cls, options: Namespace) -> "Selection":
        return cls(options.include, options.exclude_runs, options.since)

    def takes(self, root: Path, path: Path, event_files: list[str]) -> bool:
        relative = path.relative_to(root)
        if path == root:
            relative = Path(root.name)
        names = [str(name) for name in (relative, *relative.parents[:-1])]

        def is_among(globs: list[str]) -> bool:
            return any(matches(name, os.path.normpath(glob)) for name in names for glob in globs)

        if is_among(self.exclude) or (self.include and not is_among(self.include)):
            return False
        if self.since is None:
            return True
        return any((path / file).stat().st_mtime >= self.since for file in event_files)

    def describe_nothing_in(self, logdir: str) -> str:
        """Return the message for a command that has found no folder."""
        message = f"there are no event files under {logdir}"
        if self != Selection():
            message += " that --include, --exclude-runs and --since let pass"
        return message


@dataclass
class RunFolder:
    """A log folder that a survey has found."""

    folder: LogFolder
    name: str  # for a run that has none yet
    group: str | None  # likewise
    event_files: list[str]
    # A live stream is left to its writer, unless its mode is among these.
    live_modes: Collection[str | None] = ("disabled",)
    # The streams that are written elsewhere and belong to a run of this folder, by their paths.
    streams_elsewhere: dict[str, JournalStream] = field(default_factory=dict)
    feeds_another_folder: bool = False  # the reverse: it has streams whose run is kept elsewhere
    homes_to_note: dict[str, Path] = field(default_factory=dict)  # of those, by stream
    has_live_writer_without_run: bool = False

    def assign_streams(self, registry: Registry, runs: list[RunRecord]) -> None:
        """Give each stream that has a journal and no run the one that its writer would have had."""
        rest = assign_new_streams(self.folder, registry, runs, self.live_modes)
        self.has_live_writer_without_run = bool(rest.live)
        chooser = RunChooser(self.folder, registry, runs)
        for name, stream in self.streams_elsewhere.items():
            if not any(name in run.streams for run in runs):
                chooser.assign(name, stream, Moment.LATE)

    def runs_to_sync(
        self,
        registry: Registry,
        runs: list[RunRecord],
        project: str | None = None,
        entity: str | None = None,
    ) -> list[RunRecord]:
        """Return the runs that the folder has in a project, after adding what `runs` lacks.

        The first takes the event files that have no journal. If the folder has runs only in other
        projects, it gets one that is a copy of them all.
        """
        self.assign_streams(registry, runs)
        new = new_bare_streams(self.folder.path, runs, self.event_files)
        is_status = None in self.live_modes
        without_journal = give_to_earlier_jobs(self.folder, runs, new, self.event_files, is_status)
        matching = [run for run in reversed(runs) if run.address.is_in(project, entity)]
        matching = [run for run in matching if run.key != REPLACED_KEY]
        chosen = [run for run in matching if run.key != OTHER_PROJECT_KEY] or matching[:1]
        if not chosen and (runs or without_journal):
            if runs:
                run = RunRecord(
                    derived_id(runs[0].id, f"{entity}/{project}".lower()), OTHER_PROJECT_KEY
                )
            else:
                run = RunRecord(
                    id_for_bare_streams(self.folder.path, without_journal, self.event_files)
                )
            run.address = RunAddress(project, entity)
            runs.append(run)
            chosen = [run]
        chosen.sort(key=lambda run: not run.is_main)
        if chosen:
            if chosen[0].key == OTHER_PROJECT_KEY:
                _copy_streams(runs, chosen[0].streams)
                for main in [run for run in runs if run.is_main][-1:]:
                    chosen[0].rebuild = main.rebuild
                    chosen[0].streams.rebuilt_to = main.streams.rebuilt_to
            for stream in without_journal:
                chosen[0] = fork_if_copy(registry, runs, chosen[0], stream, self.folder.location())
            chosen[0].streams.add(without_journal)
        return [run for run in chosen if run.streams.active]


def _copy_streams(runs: list[RunRecord], copy: StreamList) -> None:
    for run in runs:
        if run.key != OTHER_PROJECT_KEY:
            # What a deleted run had is not lost for that, unlike what a rewind has cut off.
            if not run.streams.branches_made:
                copy.add(run.streams.retired)
            copy.add(run.streams.as_a_copy_needs_them())
            copy.cut_at |= run.streams.cut_at
            copy.marks |= run.streams.marks
            copy.branches_made = sorted({*copy.branches_made, *run.streams.branches_made})


def open_root(logdir: str) -> LogFolder:
    """Return the folder that a command was given."""
    return open_folder(open_folder(logdir).path.resolve())


def survey(
    root: LogFolder, selection: Selection | None = None, with_live_streams: bool = False
) -> list[RunFolder]:
    """Return the run folders below a root, and any other that keeps a run which they feed."""
    selection = selection or Selection()
    found: dict[Path, RunFolder] = {}
    for path, event_files in find_run_folders(root.path).items():
        if selection.takes(root.path, path, event_files):
            found[path] = run_folder_at(path, root, event_files)
    for run_folder in list(found.values()):
        if with_live_streams:
            run_folder.live_modes = (None, *MODES)
        with contextlib.suppress(*FOLDER_ERRORS):  # reported when the folder is worked on
            _link_to_other_folders(run_folder, root, found)
    return list(found.values())


def run_folder_at(path: Path, root: LogFolder, event_files: list[str]) -> RunFolder:
    """The run is named as TensorBoard names it, and grouped by the folder above."""
    below_root = ""
    if root.path in path.parents:
        below_root = short_name(path.relative_to(root.path))
    name = below_root or default_run_name(path)
    return RunFolder(
        open_folder(path, root.machine), name, os.path.dirname(below_root) or None, event_files
    )


def _link_to_other_folders(
    source: RunFolder, root: LogFolder, found: dict[Path, RunFolder]
) -> None:
    registry = Registry(source.folder)
    rest = assign_new_streams(source.folder, registry, registry.read(), source.live_modes)
    for stream in rest.of_other_folders:
        home = rest.folder_of_run[stream.spec.settings["run_id"]]
        if "home" not in stream.spec.settings:
            source.homes_to_note[stream.name] = home
        source.feeds_another_folder = True
        if home not in found:
            found[home] = run_folder_at(home, root, event_files_of(home))
        path_from_home = os.path.relpath(source.folder.path / stream.name, home)
        found[home].streams_elsewhere[path_from_home] = stream
