"""Finds and filters the run folders that a command works on."""

import contextlib
import glob
import math
import os
from argparse import Namespace
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from tbshim._cli.output import CommandFailed
from tbshim._folder import formats
from tbshim._folder.event_files import events_in
from tbshim._folder.leases import streams_with_leases
from tbshim._folder.log_folder import LogFolder, open_folder
from tbshim._folder.machine import Machine
from tbshim._reading.journal_stream import JournalStream
from tbshim._reading.plain_files import event_files_of, find_run_folders, run_folders_around
from tbshim._rows.tag_mapping import matches
from tbshim._runs import run_lease
from tbshim._runs.jobs import Urgency, last_trained
from tbshim._runs.protocols import UploadStopped
from tbshim._runs.registry import Registry, UnreadableRegistry
from tbshim._runs.run_record import (
    OTHER_PROJECT_KEY,
    REPLACED_KEY,
    RunRecord,
    StreamList,
    derived_id,
)
from tbshim._settings.config import MODES
from tbshim._settings.defaults import default_run_name, short_name
from tbshim._upload.experiments import assign_earlier_files, id_for_plain_streams, new_plain_streams
from tbshim._upload.run_choice import RunChooser, assign_new_streams, fork_if_copy, read_jobs

# Which run folders a command takes: its paths and its filters, as people give them.


class FoundFolder(NamedTuple):
    """A run folder, as a filter sees it."""

    path: Path
    event_files: list[str]  # relative to it
    run_name: str  # "" if its path below the command's folders says nothing
    names: list[Path]  # its paths from those folders


class _Filter:
    """A glob for the names of run folders. Unless it starts with a wildcard, it is a path too."""

    def __init__(self, text: str, roots: Sequence[Path]) -> None:
        self._glob = os.path.normpath(text)
        self._places: set[Path] = set()
        if not glob.has_magic(text.partition("/")[0]) or "://" in text:
            location = os.path.expanduser(text)
            patterns = [str(open_folder(location).path), *(str(root / text) for root in roots)]
            found = [path for pattern in patterns for path in expand(pattern)]
            self._places = {form for path in found for form in _forms_of(Path(path))}
        # Such a folder counts as a match even while it has no event files.
        self.is_below_roots = not set(roots).isdisjoint(
            above for place in self._places for above in (place, *place.parents)
        )

    def takes(self, folder: FoundFolder) -> bool:
        """Return whether it names the folder, one above it, or a place with some of its files."""
        names = [str(above) for name in folder.names for above in (name, *name.parents[:-1])]
        if any(matches(name, self._glob) for name in names):
            return True
        files = (folder.path / file for file in folder.event_files if self._places)
        paths = (form for file in files for form in _forms_of(file))
        return any(not self._places.isdisjoint((path, *path.parents)) for path in paths)


@dataclass
class Selection:
    """The flags that say which run folders to take, and whether to join them."""

    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    since: float | None = None
    run_id: str | None = None
    keeps_live: bool = False  # whatever `since` says, since a job may have hung long ago

    @classmethod
    def from_options(cls, options: Namespace) -> "Selection":
        return cls(options.include, options.exclude_runs, options.since, options.id)

    def as_flags(self) -> list[str]:
        """Return them for a command to advise, which is not to take what this one left out."""
        flags = [f"--include={text}" for text in self.include]
        flags += [f"--exclude-runs={text}" for text in self.exclude]
        if self.since is not None:
            flags.append(f"--since={datetime.fromtimestamp(self.since).isoformat('T', 'seconds')}")
        return [*flags, f"--id={self.run_id}"] if self.run_id else flags

    def check(self, folders: Sequence[FoundFolder], roots: Sequence[Path]) -> None:
        """Raise CommandFailed for a filter that matches no folder. A typo could leak a run."""
        for flag, texts in (("--include", self.include), ("--exclude-runs", self.exclude)):
            for text in texts:
                wanted = _Filter(text, roots)
                if not (wanted.is_below_roots or any(map(wanted.takes, folders))):
                    example = f", such as {str(folders[0].names[0])!r}" if folders else ""
                    raise CommandFailed(
                        f"{flag} {text!r} matches no folder, so nothing was done."
                        f" Give a folder's path, or a glob for its name{example}"
                    )

    def taken(self, folders: Sequence[FoundFolder], roots: Sequence[Path]) -> list[FoundFolder]:
        included = [_Filter(text, roots) for text in self.include]
        return [
            folder
            for folder in self.not_excluded(folders, roots)
            if (not included or any(wanted.takes(folder) for wanted in included))
            and self._is_recent(folder)
        ]

    def not_excluded(
        self, folders: Sequence[FoundFolder], roots: Sequence[Path]
    ) -> list[FoundFolder]:
        excluded = [_Filter(text, roots) for text in self.exclude]
        return [folder for folder in folders if not any(one.takes(folder) for one in excluded)]

    def no_runs_message(self, logdirs: Sequence[str]) -> str:
        """Return the message for a command that has found no folder."""
        message = f"there are no event files under {', '.join(logdirs)}"
        if self.include or self.exclude or self.since is not None:
            message += " that --include, --exclude-runs and --since let pass"
        return message

    def _is_recent(self, folder: FoundFolder) -> bool:
        if self.keeps_live and streams_with_leases(folder.path):
            return True
        times = ((folder.path / file).stat().st_mtime for file in folder.event_files)
        return self.since is None or max(times) >= self.since


def log_locations(texts: Sequence[str]) -> list[str]:
    """Return the folders, event files and URLs that a command's arguments name.

    Other files are passed over, since `runs/*` may bring some. Raises ValueError.
    """
    locations = []
    for text in texts:
        found = [text] if "://" in text else expand(os.path.expanduser(text))
        if not found:
            raise ValueError(f"{text} is not a folder")
        locations += [path for path in found if not os.path.isfile(path) or is_event_file(path)]
    if not locations:
        raise ValueError(f"{texts[0]} is not a folder, nor an event file")
    return locations


def is_event_file(path: str | Path) -> bool:
    return "tfevents" in os.path.basename(path) and os.path.isfile(path)


def expand(pattern: str) -> list[str]:
    """Return a path that exists, or else the paths that it matches as a glob."""
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))


def _forms_of(path: Path) -> tuple[Path, Path]:
    return Path(os.path.abspath(path)), Path(os.path.realpath(path))


# Finds the run folders that a command is to work on, and gives each of their streams a run.

# What can go wrong with one folder, without harm to the others.
FOLDER_ERRORS = (UploadStopped, OSError, ValueError, UnreadableRegistry, formats.NewerFormat)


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
    homes_to_save: dict[str, Path] = field(default_factory=dict)  # of those, by stream
    has_live_writer_without_run: bool = False
    joined_id: str | None = None  # of the run that `--id` names

    def assign_streams(self, registry: Registry, runs: list[RunRecord]) -> None:
        """Give each stream that has a journal and no run the one that its writer would have had."""
        rest = assign_new_streams(self.folder, registry, runs, self.live_modes)
        self.has_live_writer_without_run = bool(rest.live)
        chooser = RunChooser(self.folder, registry, runs)
        for name, stream in self.streams_elsewhere.items():
            if not any(name in run.streams for run in runs):
                chooser.assign(name, stream, Urgency.HAS_ENDED)

    def runs_to_sync(
        self,
        registry: Registry,
        runs: list[RunRecord],
        project: str | None = None,
        entity: str | None = None,
    ) -> list[RunRecord]:
        """Return the runs that the folder has in a project, after adding what `runs` lacks.

        The first takes the event files that have no journal. If the folder has runs only in other
        projects, it gets one that is a copy of them all. So it does for `--id`, unless its runs
        have never been sent.
        """
        self.assign_streams(registry, runs)
        new = new_plain_streams(self.folder.path, runs, self.event_files)
        is_status = None in self.live_modes
        without_journal = assign_earlier_files(self.folder, runs, new, self.event_files, is_status)
        if without_journal and not runs:
            first_id = id_for_plain_streams(self.folder.path, without_journal, self.event_files)
            runs.append(RunRecord(first_id, project=project, entity=entity))
        chosen = self._runs_in_project(registry, runs, project, entity)
        if without_journal:
            self._put_latest_first(registry, chosen)
        if chosen:
            if chosen[0].key == OTHER_PROJECT_KEY:
                _copy_streams(runs, chosen[0].streams)
                for main in [run for run in runs if run.is_main][-1:]:
                    chosen[0].rebuilt_at = main.rebuilt_at
                    chosen[0].keeps_all_branches = main.keeps_all_branches
                    chosen[0].is_rebuild_done = main.is_rebuild_done
                    chosen[0].streams.rebuilt_to = main.streams.rebuilt_to
            for stream in without_journal:
                chosen[0] = fork_if_copy(registry, runs, chosen[0], stream, self.folder.location())
            chosen[0].streams.add(without_journal)
        return [run for run in chosen if run.streams.active]

    def _put_latest_first(self, registry: Registry, chosen: list[RunRecord]) -> None:
        """Of several experiments, that is the one which was trained last."""
        main_runs = [run for run in reversed(chosen) if run.is_main]
        if len(main_runs) > 1:
            jobs = [read_jobs(self.folder, registry.folder.path, run) for run in main_runs]
            first = main_runs[last_trained(jobs)]
            chosen.sort(key=lambda run: run is not first)

    def _runs_in_project(
        self, registry: Registry, runs: list[RunRecord], project: str | None, entity: str | None
    ) -> list[RunRecord]:
        """Return the main run first. A copy is added to `runs` if none of them will do."""
        matching = [run for run in reversed(runs) if run.is_in(project, entity)]
        own = [run for run in matching if run.key not in (OTHER_PROJECT_KEY, REPLACED_KEY)]
        copies = [run for run in matching if run.key == OTHER_PROJECT_KEY]
        reason = f"{entity}/{project}".lower()
        if self.joined_id:
            reason += f"/{self.joined_id}"
            copies = [run for run in copies if run.wandb_id == self.joined_id]
            others = [run for run in own if run.wandb_id != self.joined_id]
            if any(run.url or run_lease.is_busy(registry, run.id) for run in others):
                project = project or own[0].project
                entity = entity or own[0].entity
                own = others = []
            for run in others:
                run.part_of = self.joined_id
        if runs and not (own or copies):
            copies = [
                RunRecord(
                    derived_id(runs[0].id, reason),
                    OTHER_PROJECT_KEY,
                    project=project,
                    entity=entity,
                    part_of=self.joined_id,
                )
            ]
            runs += copies
        return sorted(own, key=lambda run: not run.is_main) or copies[:1]


def _copy_streams(runs: list[RunRecord], copy: StreamList) -> None:
    for run in runs:
        if run.key != OTHER_PROJECT_KEY:
            # What a deleted run had is not lost for that, unlike what a rewind has cut off.
            if not run.streams.start_points_used:
                copy.add(run.streams.retired)
            copy.add(run.streams.streams_for_copy())
            copy.cut_at |= run.streams.cut_at
            copy.fingerprints |= run.streams.fingerprints
            copy.start_points_used = sorted(
                {*copy.start_points_used, *run.streams.start_points_used}
            )


def open_root(logdir: str) -> LogFolder:
    """Return the run folder, or the folder of runs, that a command's argument stands for."""
    (root,) = _roots_for([open_folder(logdir)])
    return open_folder(root)


def survey_folder(root: LogFolder) -> list[RunFolder]:
    """As `survey_all`, for one folder."""
    return survey_all([root], Selection())


def start_time(folder: LogFolder, record: RunRecord) -> float:
    """Return when a folder's first stream of a run began, by its writer's clock."""
    first = record.streams.active[0]
    if "tfevents" not in first:
        stream = JournalStream(folder, first)
        stream.refresh()
        return stream.started
    summaries = (event for event in events_in(folder.path / first) if event.HasField("summary"))
    return next((float(event.wall_time) for event in summaries), math.inf)


def survey_all(
    given: Sequence[LogFolder],
    selection: Selection,
    with_live_streams: bool = False,
    checks_filters: bool = True,
) -> list[RunFolder]:
    """Return the run folders below these, and any other that keeps a run which they feed.

    If it `checks_filters`, it raises CommandFailed for one that matches no folder.
    """
    roots = _roots_for(given)
    candidates = _run_folders_below(given, roots)
    if checks_filters:
        selection.check(list(candidates.values()), roots)
    machine = given[0].machine
    taken = selection.taken(list(candidates.values()), roots)
    folders = {found.path.resolve(): _run_folder(found, machine) for found in taken}
    for source in list(folders.values()):
        if with_live_streams:
            source.live_modes = (None, *MODES)
        with contextlib.suppress(*FOLDER_ERRORS):  # reported when the folder is worked on
            for home, stream in _streams_for_other_folders(source):
                key = home.resolve()
                found = candidates.get(key) or FoundFolder(home, event_files_of(home), "", [])
                if selection.not_excluded([found], roots):
                    path_from_home = os.path.relpath(source.folder.path / stream.name, home)
                    folders.setdefault(key, _run_folder(found, machine))
                    folders[key].streams_elsewhere[path_from_home] = stream
    for folder in folders.values():
        folder.joined_id = selection.run_id
    return list(folders.values())


def _roots_for(given: Sequence[LogFolder]) -> list[Path]:
    """A run has one folder, whether it is reached through a link or by one of its files."""
    paths = []
    for folder in given:
        path = folder.path.parent if is_event_file(folder.path) else folder.path
        paths.append(path.resolve() if folder.url.startswith("file://") else path)
    return run_folders_around(paths)


def _run_folders_below(
    given: Sequence[LogFolder], roots: Sequence[Path]
) -> dict[Path, FoundFolder]:
    """Return them by their real paths. Names start at the folder that holds all that were given.

    So `runs/*` gives the same names as `runs`.
    """
    # A link lends its name to the folder, unless it is given alone, as `latest` may be.
    shown = [
        folder.path if len(given) > 1 and folder.path.resolve() == root else root
        for folder, root in zip(given, roots, strict=True)
    ]
    top = Path(os.path.commonpath(shown))
    found: dict[Path, FoundFolder] = {}
    real_roots = {folder.path for folder in given}
    for folder, root, shown_root in zip(given, roots, shown, strict=True):
        if folder.path.is_symlink() and root in real_roots:  # as `latest` is among `runs/*`
            continue
        is_one_run = folder.path.resolve() != root.resolve()  # it was given by a part of it
        for path, event_files in find_run_folders(root).items():
            if path == root or not is_one_run:
                below_root = path.relative_to(root)
                below_top = (shown_root / below_root).relative_to(top)
                names = [below_root if path != root else Path(shown_root.name), below_top]
                found.setdefault(
                    path.resolve(), FoundFolder(path, event_files, short_name(below_top), names)
                )
    return found


def _run_folder(found: FoundFolder, machine: Machine) -> RunFolder:
    """The run is named as TensorBoard names it, and grouped by the folder above."""
    name = found.run_name or default_run_name(found.path)
    group = os.path.dirname(found.run_name) or None
    return RunFolder(open_folder(found.path, machine), name, group, found.event_files)


def _streams_for_other_folders(source: RunFolder) -> Iterator[tuple[Path, JournalStream]]:
    """Yield each stream whose run another folder keeps, after that folder; and note it."""
    registry = Registry(source.folder)
    rest = assign_new_streams(source.folder, registry, registry.read(), source.live_modes)
    for stream in rest.of_other_folders:
        home = rest.folder_of_run[stream.spec.settings.run_id or ""]
        if not stream.spec.settings.is_in_script_run:
            source.homes_to_save[stream.name] = home
        source.feeds_another_folder = True
        yield home, stream
