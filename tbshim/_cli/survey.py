"""Finds the run folders that a command works on, and assigns each of their streams to a run."""

import contextlib
import glob
import math
import os
from argparse import Namespace
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from tbshim._base.reporter import OnProblem, Reporter, SilentReporter
from tbshim._cli.output import CommandFailed
from tbshim._folder.event_files import events_in
from tbshim._folder.formats import NewerFormat, file_size, modified_ns
from tbshim._folder.leases import streams_with_leases
from tbshim._folder.log_folder import LogFolder, open_folder
from tbshim._reading.journal_stream import JournalStream
from tbshim._reading.plain_files import event_files_of, find_run_folders, run_folders_around
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.tag_mapping import matches
from tbshim._runs import run_lease
from tbshim._runs.jobs import Urgency, last_trained
from tbshim._runs.protocols import RunUnreadable, UploadStopped
from tbshim._runs.registry import Registry, UnreadableRegistry, registry_for, registry_for_command
from tbshim._runs.run_record import OTHER_PROJECT_KEY, REPLACED_KEY, RunRecord, derived_id
from tbshim._settings.config import MODES
from tbshim._settings.defaults import default_run_name, short_name
from tbshim._upload.experiments import assign_earlier_files, id_for_plain_streams, new_plain_streams
from tbshim._upload.run_choice import RunChooser, assign_new_streams, fork_if_copy, read_jobs

# The errors that concern one folder, and do not keep a command from working on the others.
FOLDER_ERRORS = (OSError, ValueError, UploadStopped, RunUnreadable, UnreadableRegistry, NewerFormat)


@dataclass
class Selection:
    """The flags that choose the run folders, and `--id`, which joins them into one run."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    since: float | None = None
    run_id: str | None = None
    keeps_live: bool = False  # in spite of `since`, because a job may have hung long ago
    checks_filters: bool = True  # each must match a folder, because a typo could leak a run

    @classmethod
    def from_options(cls, options: Namespace) -> "Selection":
        return cls(options.include or (), options.exclude_runs or (), options.since, options.id)

    def as_flags(self) -> list[str]:
        """Return the flags that make another command choose the same folders."""
        flags = [f"--include={text}" for text in self.include]
        flags += [f"--exclude-runs={text}" for text in self.exclude]
        if self.since is not None:
            flags.append(f"--since={datetime.fromtimestamp(self.since).isoformat('T', 'seconds')}")
        return [*flags, f"--id={self.run_id}"] if self.run_id else flags

    def no_runs_message(self, logdirs: Sequence[str]) -> str:
        message = f"there are no event files under {', '.join(logdirs)}"
        if self.include or self.exclude or self.since is not None:
            message += " that pass --include, --exclude-runs and --since"
        return message

    def is_recent(self, folder: "RunFolder") -> bool:
        """Return whether a folder passes `--since`."""
        if self.since is None or (self.keeps_live and streams_with_leases(folder.logs.path)):
            return True
        return any(modified_ns(path) / 1e9 >= self.since for path in folder.event_paths())


@dataclass
class RunFolder:
    """A log folder with the event files of a run, or of several experiments."""

    logs: LogFolder
    event_files: list[str]  # relative to `logs`
    # Its path from the command's folder that it is in, and from the common parent of all of those.
    relative_paths: Sequence[Path] = ()
    # A stream that is being written is left to its writer, unless wandb's mode is among these.
    live_modes: Collection[str | None] = ("disabled",)
    # The streams that are written in other folders and belong to a run of this one, by their paths.
    streams_elsewhere: dict[str, JournalStream] = field(default_factory=dict)
    feeds_another_folder: bool = False  # the reverse: another folder keeps the run of some streams
    homes_to_save: dict[str, Path] = field(default_factory=dict)  # that other folder, by stream
    has_live_writer_without_run: bool = False
    joined_id: str | None = None  # the value of `--id`

    def __post_init__(self) -> None:
        # A run without a name is named as in TensorBoard, and grouped by the folder above it.
        name = short_name(self.relative_paths[-1]) if self.relative_paths else ""
        self.name = name or default_run_name(self.logs.path)
        self.group = os.path.dirname(name) or None
        self.registry = Registry(self.logs)

    def open_registry(self, read_only: bool = False) -> Registry:
        """Set `registry` to the one in use, which may be outside the folder, and return it."""
        logs = self.logs
        self.registry = registry_for(logs, read_only) if read_only else registry_for_command(logs)
        return self.registry

    def event_paths(self) -> list[Path]:
        return [self.logs.path / file for file in self.event_files]

    def event_bytes(self) -> int:
        return sum(map(file_size, self.event_paths()))

    def start_time(self, record: RunRecord) -> float:
        """Return when the folder's first stream of a run began, by its writer's clock."""
        first = record.streams.active[0]
        if "tfevents" not in first:
            stream = JournalStream(self.logs, first)
            stream.refresh()
            return stream.started
        events = events_in(self.logs.path / first)
        return next((event.wall_time for event in events if event.HasField("summary")), math.inf)

    def streams_of(
        self, record: RunRecord, on_problem: OnProblem, reporter: Reporter, follows: bool = False
    ) -> RunStreams:
        """Return the streams of a run, without reading them. Damage is reported to `on_problem`."""
        backfill, state_folder = record.last_backfill, self.registry.folder.path
        return RunStreams(self.logs, record, reporter, on_problem, backfill, follows, state_folder)

    def read_streams(
        self, record: RunRecord, on_problem: OnProblem, reporter: Reporter | None = None
    ) -> RunStreams:
        """Return the streams of a run as they are now."""
        streams = self.streams_of(record, on_problem, reporter or SilentReporter())
        streams.find(self.event_files)
        return streams

    def assign_runs(
        self, runs: list[RunRecord], project: str | None = None, entity: str | None = None
    ) -> list[RunRecord]:
        """Assign every stream to a run in `runs`, and return the folder's runs in a project.

        A stream with a journal gets the run that its writer would have chosen. Plain event files go
        to the first of the returned runs.
        """
        registry = self.registry
        unassigned = assign_new_streams(self.logs, registry, runs, self.live_modes)
        self.has_live_writer_without_run = bool(unassigned.live)
        chooser = RunChooser(self.logs, registry, runs)
        for name, stream in self.streams_elsewhere.items():
            if not any(name in run.streams for run in runs):
                chooser.assign(name, stream, Urgency.HAS_ENDED)

        plain = new_plain_streams(self.logs.path, runs, self.event_files)
        decides_now = None in self.live_modes  # a command that only reads does not wait for a job
        plain = assign_earlier_files(self.logs, runs, plain, self.event_files, decides_now)
        if plain and not runs:
            first_id = id_for_plain_streams(self.logs.path, plain, self.event_files)
            runs.append(RunRecord(first_id, project=project, entity=entity))
        if not runs:
            return []
        chosen = self._runs_in_project(runs, project, entity)
        main_runs = [run for run in reversed(chosen) if run.is_main]
        if plain and len(main_runs) > 1:  # the experiment that was trained last comes first
            jobs = [read_jobs(self.logs, registry.folder.path, run) for run in main_runs]
            latest = main_runs[last_trained(jobs)]
            chosen.sort(key=lambda run: run is not latest)
        for name in plain:
            chosen[0] = fork_if_copy(registry, runs, chosen[0], name, self.logs.location())
        chosen[0].streams.add(plain)
        return [run for run in chosen if run.streams.active]

    def _runs_in_project(
        self, runs: list[RunRecord], project: str | None, entity: str | None
    ) -> list[RunRecord]:
        """Return the runs in a project, main runs first, or else one run that is a copy of all.

        `--id` also makes a copy, unless the folder's runs have never been uploaded.
        """
        matching = [run for run in reversed(runs) if run.is_in(project, entity)]
        originals = [run for run in matching if run.key not in (OTHER_PROJECT_KEY, REPLACED_KEY)]
        copies = [run for run in matching if run.key == OTHER_PROJECT_KEY]
        destination = f"{entity}/{project}".lower()
        if self.joined_id:
            destination += f"/{self.joined_id}"
            copies = [run for run in copies if run.wandb_id == self.joined_id]
            to_join = [run for run in originals if run.wandb_id != self.joined_id]
            if any(run.url or run_lease.is_busy(self.registry, run.id) for run in to_join):
                project, entity = project or originals[0].project, entity or originals[0].entity
                originals = to_join = []
            for run in to_join:
                run.part_of = self.joined_id
        if originals:
            return sorted(originals, key=lambda run: not run.is_main)
        if copies:
            copy = copies[0]
        else:
            copy = RunRecord(derived_id(runs[0].id, destination), OTHER_PROJECT_KEY)
            copy.project, copy.entity, copy.part_of = project, entity, self.joined_id
            runs.append(copy)
        _update_copy(copy, runs)
        return [copy]


def _update_copy(copy: RunRecord, runs: list[RunRecord]) -> None:
    """Give a run that is a copy the streams of all other runs, and the main run's rebuild."""
    streams = copy.streams
    for run in (run for run in runs if run.key != OTHER_PROJECT_KEY):
        # The streams of a deleted run are copied, but not those that a rewind has cut off.
        if not run.streams.start_points_used:
            streams.add(run.streams.retired)
        streams.add(run.streams.streams_for_copy())
        streams.cut_at |= run.streams.cut_at
        streams.fingerprints |= run.streams.fingerprints
        start_points = {*streams.start_points_used, *run.streams.start_points_used}
        streams.start_points_used = sorted(start_points)
        if run.is_main:
            copy.rebuilt_at = run.rebuilt_at
            copy.keeps_all_branches = run.keeps_all_branches
            copy.is_rebuild_done = run.is_rebuild_done
            streams.rebuilt_to = run.streams.rebuilt_to


def survey_all(
    locations: Sequence[LogFolder], selection: Selection, with_live_streams: bool = False
) -> list[RunFolder]:
    """Return the selected run folders below `locations`, and any folder that keeps their runs.

    A folder in an object store is downloaded first. Raises StoreError, and CommandFailed.
    """
    for location in locations:
        location.download()
    roots = roots_of(locations)
    found = _run_folders_below(locations, roots)
    included = [_Filter("--include", text, roots) for text in selection.include]
    excluded = [_Filter("--exclude-runs", text, roots) for text in selection.exclude]
    for one_filter in [*included, *excluded] if selection.checks_filters else []:
        one_filter.require_match(list(found.values()))
    chosen = {
        path: folder
        for path, folder in found.items()
        if (not included or any(one_filter.matches(folder) for one_filter in included))
        and not any(one_filter.matches(folder) for one_filter in excluded)
        and selection.is_recent(folder)
    }
    for folder in list(chosen.values()):
        if with_live_streams:
            folder.live_modes = (None, *MODES)
        with contextlib.suppress(*FOLDER_ERRORS):  # reported when the command works on the folder
            registry = folder.registry
            rest = assign_new_streams(folder.logs, registry, registry.read(), folder.live_modes)
            for stream in rest.of_other_folders:
                path = rest.folder_of_run[stream.spec.settings.run_id or ""]
                folder.feeds_another_folder = True
                if not stream.spec.settings.is_in_script_run:
                    folder.homes_to_save[stream.name] = path
                logs = open_folder(path, folder.logs.machine)
                home = found.get(path.resolve()) or RunFolder(logs, event_files_of(path))
                if not any(one_filter.matches(home) for one_filter in excluded):
                    name = os.path.relpath(folder.logs.path / stream.name, path)
                    chosen.setdefault(path.resolve(), home).streams_elsewhere[name] = stream
    for folder in chosen.values():
        folder.joined_id = selection.run_id
    return list(chosen.values())


def log_locations(arguments: Sequence[str]) -> list[str]:
    """Return the folders, event files and URLs that paths or globs name. Raises ValueError.

    Other files are skipped, because `runs/*` may match some.
    """
    locations = []
    for text in arguments:
        found = [text] if "://" in text else _expand(os.path.expanduser(text))
        if not found:
            raise ValueError(f"{text} is not a folder")
        locations += [path for path in found if not os.path.isfile(path) or _is_event_file(path)]
    if not locations:
        raise ValueError(f"{arguments[0]} is not a folder, nor an event file")
    return locations


def roots_of(locations: Sequence[LogFolder]) -> list[Path]:
    """Return the folder to search for each location: a link's target, or a file's run folder."""
    paths = []
    for location in locations:
        path = location.path.parent if _is_event_file(location.path) else location.path
        paths.append(path.resolve() if location.url.startswith("file://") else path)
    return run_folders_around(paths)


def _run_folders_below(locations: Sequence[LogFolder], roots: list[Path]) -> dict[Path, RunFolder]:
    """Return the run folders by their real paths.

    Their names start at the common parent of all locations, so `runs/*` gives the same as `runs`.
    """
    # A link gives its name to the folder, unless it is the only location, as `latest` may be.
    named_roots = [
        location.path if len(locations) > 1 and location.path.resolve() == root else root
        for location, root in zip(locations, roots, strict=True)
    ]
    top = Path(os.path.commonpath(named_roots))
    location_paths = {location.path for location in locations}
    found: dict[Path, RunFolder] = {}
    for location, root, named_root in zip(locations, roots, named_roots, strict=True):
        if location.path.is_symlink() and root in location_paths:  # such as `latest` in `runs/*`
            continue
        is_inside_run = location.path.resolve() != root.resolve()  # a file or sub-folder of one run
        for path, event_files in find_run_folders(root).items():
            if path == root or not is_inside_run:
                from_root = path.relative_to(root)
                from_top = (named_root / from_root).relative_to(top)
                names = [Path(named_root.name) if path == root else from_root, from_top]
                folder = RunFolder(open_folder(path, location.machine), event_files, names)
                found.setdefault(path.resolve(), folder)
    return found


class _Filter:
    """One value of `--include` or `--exclude-runs`: a glob for names of run folders, or a path."""

    def __init__(self, flag: str, text: str, roots: Sequence[Path]) -> None:
        self._flag = flag
        self._text = text
        self._roots = set(roots)
        self._paths: set[Path] = set()
        if not glob.has_magic(text.partition("/")[0]) or "://" in text:
            patterns = [open_folder(os.path.expanduser(text)).path]
            patterns += [root / text for root in roots]
            found = [path for pattern in patterns for path in _expand(str(pattern))]
            self._paths = {form for path in found for form in _absolute_and_real(path)}

    def matches(self, folder: RunFolder) -> bool:
        """Return whether it names the folder, a folder above it, or some of its event files."""
        names = [above for path in folder.relative_paths for above in (path, *path.parents[:-1])]
        if any(matches(str(name), os.path.normpath(self._text)) for name in names):
            return True
        files = folder.event_paths() if self._paths else []
        return any(_is_in(form, self._paths) for file in files for form in _absolute_and_real(file))

    def require_match(self, folders: Sequence[RunFolder]) -> None:
        """Raise CommandFailed if it matches no folder. A folder without event files counts, too."""
        is_below_root = any(_is_in(path, self._roots) for path in self._paths)
        if is_below_root or any(map(self.matches, folders)):
            return
        example = f", such as {str(folders[0].relative_paths[0])!r}" if folders else ""
        raise CommandFailed(
            f"{self._flag} {self._text!r} matches no folder, so nothing was done."
            f" Give a folder's path, or a glob for its name{example}"
        )


def _is_in(path: Path, folders: set[Path]) -> bool:
    return not folders.isdisjoint((path, *path.parents))


def _is_event_file(path: str | Path) -> bool:
    return "tfevents" in os.path.basename(path) and os.path.isfile(path)


def _expand(pattern: str) -> list[str]:
    """Return a path that exists, or else the paths that it matches as a glob."""
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))


def _absolute_and_real(path: str | Path) -> tuple[Path, Path]:
    return Path(os.path.abspath(path)), Path(os.path.realpath(path))
