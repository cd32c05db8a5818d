"""The one place that decides which run a stream belongs to. A folder is a run.

A stream goes to the run that its settings name, and else to the folder's last run, whether or not
another process is writing to that. docs/wandb.md has the same in the user's words.
"""

import contextlib
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._folder import formats
from tbshim._folder.log_folder import LogFolder
from tbshim._upload import journal_stream, live_runs, run_lease
from tbshim._upload.journal_stream import JournalStream
from tbshim._upload.registry import Registry, has_stream
from tbshim._upload.run_ids import derived_id, id_for_journal
from tbshim._upload.run_record import MAIN_KEY, OTHER_PROJECT_KEY, RunRecord, assigned_streams


class RunChoice(NamedTuple):
    """The run that a stream was given, and why, in words for the debug log."""

    run: RunRecord
    reason: str


class LiveWriter(NamedTuple):
    """What only a writer that chooses its own run has to say."""

    keeps_apart: bool  # it cannot share a run that another process is using
    reserve: Callable[[str], bool]  # by run id; False if a writer on another folder has it here


@dataclass
class UnassignedStreams:
    """The streams of a folder that `assign_new_streams` could not give one of its runs."""

    live: list[str] = field(default_factory=list)  # their writers are about to choose themselves
    # Streams of a run that another folder keeps, as a second writer's in the program's run.
    of_other_folders: list[JournalStream] = field(default_factory=list)
    folder_of_run: dict[str, Path] = field(default_factory=dict)  # those folders, by run id


def assign_stream(
    folder: LogFolder,
    registry: Registry,
    runs: list[RunRecord],
    stream: str,
    settings: Mapping[str, Any],
    writer: LiveWriter | None = None,
) -> RunChoice:
    """Give a stream its run, which may be a new one, and change `runs` to say so."""
    busy = [run for run in runs if run_lease.is_busy(registry, run.id)]
    avoided = []
    if writer and writer.keeps_apart:
        avoided = busy
    named_id = _named_id(runs, settings, writer)
    run, reason = _choose(
        runs, id_for_journal(stream, settings), settings, named_id, avoided, writer
    )
    written_in = settings.get("folder", folder.location())
    if not (writer and _is_programs_run(settings)):  # else the program has that very run open
        run = fork_if_copy(registry, runs, run, stream, written_in)
    if "/" not in stream and not registry.original_of(run):
        run.written_in = written_in
    if run not in busy:  # a restart is still to find the run that is live now, and not this one
        run.key = _free_key(settings, busy)
    run.address.project = run.address.project or settings.get("project")
    run.address.entity = run.address.entity or settings.get("entity")
    if _is_programs_run(settings):
        run.address.name = run.address.name or settings.get("name")
    if named_id != run.id and (_is_programs_run(settings) or settings.get("mode") == "shared"):
        run.address.part_of = named_id
    for other in runs:
        other.streams.remove(stream)
    if writer:
        _note_live_streams(folder, run, settings["time"])
    run.streams.add([stream])
    runs[:] = [*(other for other in runs if other.id != run.id), run]
    return RunChoice(run, reason)


def fork_if_copy(
    registry: Registry, runs: list[RunRecord], run: RunRecord, stream: str, written_in: str
) -> RunRecord:
    """Return the run that is to get a stream: this one, unless the folder has gone its own way.

    A copy of a folder shares the original's run, until it has a stream that the original lacks.
    Then a new run, with all the streams so far, takes that run's place in `runs`.
    """
    original = registry.original_of(run)
    if original is None or run.written_in == written_in or has_stream(original, stream):
        return run
    fork = run.forked(derived_id(run.id, stream), written_in)
    runs[:] = [fork if other is run else other for other in runs]
    return fork


def run_to_continue(
    runs: list[RunRecord], project: str | None, entity: str | None, name: str | None
) -> RunRecord | None:
    """Return the run for a `wandb.init` without an id: the last that it does not contradict."""
    fitting = [
        run
        for run in runs
        if run.key.startswith(MAIN_KEY)
        and _has_name(run, name)
        and run.address.is_in(project, entity)
    ]
    return max(reversed(fitting), key=lambda run: run.is_main, default=None)


def assign_new_streams(
    folder: LogFolder,
    registry: Registry,
    runs: list[RunRecord],
    live_modes: Collection[str | None] = ("disabled",),
) -> UnassignedStreams:
    """Give each stream that has no run the one that its writer would have had. Return the rest.

    A live stream is left to its writer, unless that writer's mode is among `live_modes`.
    """
    assigned = set(assigned_streams(runs))
    names = [name for name in formats.streams_in(folder.path) if name not in assigned]
    streams = [JournalStream(folder, name) for name in names]
    rest = UnassignedStreams()
    for stream in streams:
        stream.refresh()
        if home := _other_folder_with_run(folder, runs, stream):
            rest.folder_of_run[stream.spec.settings["run_id"]] = home
    for stream in sorted(streams, key=lambda stream: stream.order):
        spec = stream.spec
        if stream.is_live() and spec.settings.get("mode") not in live_modes:
            rest.live.append(stream.name)
        elif spec.settings.get("run_id") in rest.folder_of_run:
            rest.of_other_folders.append(stream)
        elif (
            stream.index.has_points or spec.arguments or spec.hparams or "has_run" in spec.settings
        ):
            assign_stream(folder, registry, runs, stream.name, spec.settings)
    return rest


def note_home(folder: Path, stream: str, home: Path) -> None:
    """Record that a stream belongs to a run which another folder keeps. Raises OSError."""
    formats.home_path(folder, stream).write_bytes(os.fsencode(os.path.relpath(home, folder)))


def _choose(
    runs: list[RunRecord],
    own_id: str,
    settings: Mapping[str, Any],
    named_id: str | None,
    avoided: list[RunRecord],
    writer: LiveWriter | None,
) -> RunChoice:
    """`own_id` is for a run that starts with this stream."""
    for run in reversed(runs):
        is_free = not (named_id or run.streams.active or run in avoided)
        if is_free and run.key != OTHER_PROJECT_KEY and own_id in (run.id, *run.copied_from):
            return RunChoice(run, "that run, whose list of streams is lost, started with it")
    run_id = own_id
    while any(run_id == run.id for run in runs):  # the stream is leaving the run that it began
        run_id = derived_id(run_id, "again")
    if named_id:
        run_id = _free_id(named_id, avoided, writer)
        candidates = [run for run in runs if run.id == run_id]
        reason = f"its settings name the id {named_id}"
    elif settings.get("resume") == "never" or "fork_from" in settings:
        candidates = []
        reason = "its settings ask for a new run"
    else:
        key = _free_key(settings, avoided)
        candidates = [run for run in runs if run.key == key]
        if candidates and not _has_name(candidates[-1], settings.get("only_with_name")):
            candidates = []
        reason = f"a stream continues the folder's last run with the key {key!r}"
    project = settings.get("project")
    if candidates and candidates[-1].address.is_in(project, settings.get("entity")):
        return RunChoice(candidates[-1], reason)
    return RunChoice(RunRecord(run_id), f"{reason}, and the folder has no such run yet")


def _has_name(run: RunRecord, name: str | None) -> bool:
    return name in (None, run.address.name, run.last_start.labels.get("name"))


def _note_live_streams(folder: LogFolder, run: RunRecord, start: float) -> None:
    """A writer that is killed leaves no word of how long it lived."""
    elsewhere = [stream for stream in run.streams.active if "/" in stream]
    for stream in (*formats.streams_with_leases(folder.path), *elsewhere):
        journal = formats.journal_path(folder.path, stream)
        if stream in run.streams.active and journal_stream.is_leased(journal):
            run.streams.seen_live[stream] = max(start, run.streams.seen_live.get(stream, 0))


def _is_programs_run(settings: Mapping[str, Any]) -> bool:
    """Only the stream of a run that the program started says which folder keeps that run."""
    return "home" in settings


def _other_folder_with_run(
    folder: LogFolder, runs: list[RunRecord], stream: JournalStream
) -> Path | None:
    settings = stream.spec.settings
    if "run_id" not in settings:
        return None
    is_kept_here = any(run.id == settings["run_id"] and run.streams.active for run in runs)
    path_to_home = "."
    if not is_kept_here:
        path_to_home = settings.get("home", ".")
    with contextlib.suppress(OSError):
        path_to_home = os.fsdecode(formats.home_path(folder.path, stream.name).read_bytes())
    home = Path(os.path.normpath(folder.path / path_to_home))
    if home != folder.path and formats.streams_in(home):
        return home
    is_own_copy = any(settings["run_id"] in run.copied_from for run in runs)
    if is_own_copy or stream.is_live():
        return None
    return home_of_live_run(folder, settings)


def home_of_live_run(folder: LogFolder, settings: Mapping[str, Any]) -> Path | None:
    """Return another folder from which the run that the settings name is being uploaded now."""
    home = live_runs.other_folder_with(settings.get("run_id", ""), folder)
    if home is None or settings.get("mode") == "shared":
        return None
    with contextlib.suppress(Exception):  # another folder's trouble is not this one's
        for run in Registry(LogFolder(home, folder.machine)).read():
            is_in_project = run.address.is_in(settings.get("project"), settings.get("entity"))
            if run.id == settings["run_id"] and is_in_project:
                return home
    return None


def _free_key(settings: Mapping[str, Any], taken: list[RunRecord]) -> str:
    keys = {run.key for run in taken} | {OTHER_PROJECT_KEY}
    return next(key for key in _numbered(settings.get("slot", MAIN_KEY)) if key not in keys)


def _named_id(
    runs: list[RunRecord], settings: Mapping[str, Any], writer: LiveWriter | None
) -> str | None:
    named_id: str | None = settings.get("run_id")
    is_disabled = settings.get("mode") == "disabled"
    if writer and _is_programs_run(settings):  # the program has that very run open
        return named_id
    # With W&B disabled, tbshim is not there to continue the run when the program calls `init`.
    if is_disabled and settings.get("may_continue") and named_id not in [run.id for run in runs]:
        names = [settings.get(name) for name in ("project", "entity", "name")]
        if earlier := run_to_continue(runs, *names):
            return earlier.id
    # In a copy of a folder, the id of the original's run stands for the copy's own run.
    return next((run.id for run in reversed(runs) if named_id in run.copied_from), named_id)


def _free_id(named_id: str, avoided: list[RunRecord], writer: LiveWriter | None) -> str:
    if writer is None:
        return named_id
    taken = {run.id for run in avoided}
    return next(i for i in _numbered(named_id) if i not in taken and writer.reserve(i))


def _numbered(name: str) -> Iterator[str]:
    """Yield `name`, `name-2`, `name-3` and so on."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-{number}"
