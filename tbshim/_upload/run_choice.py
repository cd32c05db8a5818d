"""Decides which of a folder's runs a stream belongs to. docs/wandb.md has the rules."""

import itertools
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._folder import formats
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.journal_stream import JournalStream
from tbshim._upload.run_record import MAIN_KEY, RunRecord, assigned_streams, new_run_id


class RunChoice(NamedTuple):
    """The run that a stream was given, and why, in words for the debug log."""

    run: RunRecord
    reason: str


class LiveWriter(NamedTuple):
    """How a writer that is to upload its own stream keeps out of other uploaders' way."""

    is_leased: Callable[[str], bool]  # by run id
    reserve: Callable[[str], bool]  # by run id; False if another writer of this process has it


@dataclass
class UnassignedStreams:
    """The streams of a folder that `assign_new_streams` could not give one of its runs."""

    live: list[str] = field(default_factory=list)  # their writers are about to choose themselves
    # Streams of a run that another folder keeps, as a second writer's in the program's run.
    of_other_folders: list[JournalStream] = field(default_factory=list)
    folder_of_run: dict[str, Path] = field(default_factory=dict)  # those folders, by run id


def assign_stream(
    runs: list[RunRecord],
    stream: str,
    settings: Mapping[str, Any],
    writer: LiveWriter | None = None,
) -> RunChoice:
    """Give a stream the run that it names, else the last one with its key, else a new one.

    `runs` is changed to say so. A live `writer` passes over the runs that others are uploading to.
    """
    key = _free_key(runs, settings, writer)
    named_id = _named_id(runs, settings, writer)
    if named_id:
        run_id = _free_id(named_id, writer)
        candidates = [run for run in runs if run.id == run_id]
        reason = f"its settings name the id {named_id}"
    elif settings.get("resume") == "never" or "fork_from" in settings:
        run_id = new_run_id()
        candidates = []
        reason = "its settings ask for a new run"
    else:
        run_id = new_run_id()
        candidates = [run for run in runs if run.key == key]
        reason = f"a stream continues the folder's last run with the key {key!r}"

    project = settings.get("project")
    entity = settings.get("entity")
    if candidates and candidates[-1].address.is_in(project, entity):
        run = candidates[-1]
    else:
        run = RunRecord(run_id)
        reason += ", and the folder has no such run in this project yet"
    run.key = key
    run.address.project = project or run.address.project
    run.address.entity = entity or run.address.entity
    if named_id != run.id and (_is_programs_run(settings) or settings.get("mode") == "shared"):
        run.address.part_of = named_id

    for other in runs:
        other.streams.remove(stream)
    run.streams.add([stream])
    runs[:] = [*(other for other in runs if other.id != run.id), run]
    return RunChoice(run, reason)


def assign_new_streams(
    folder: LogFolder, runs: list[RunRecord], live_modes: Collection[str | None] = ()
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
        if home := _other_folder_with_run(folder.path, runs, stream.spec.settings):
            rest.folder_of_run[stream.spec.settings["run_id"]] = home
    for stream in sorted(streams, key=lambda stream: stream.spec.settings.get("time", 0)):
        spec = stream.spec
        if stream.is_live() and spec.settings.get("mode") not in live_modes:
            rest.live.append(stream.name)
        elif spec.settings.get("run_id") in rest.folder_of_run:
            rest.of_other_folders.append(stream)
        elif (
            stream.index.has_points or spec.arguments or spec.hparams or "has_run" in spec.settings
        ):
            assign_stream(runs, stream.name, spec.settings)
    return rest


def _is_programs_run(settings: Mapping[str, Any]) -> bool:
    """Only the stream of a run that the program started says which folder keeps that run."""
    return "home" in settings


def _other_folder_with_run(
    folder: Path, runs: list[RunRecord], settings: Mapping[str, Any]
) -> Path | None:
    home = Path(os.path.normpath(folder / settings.get("home", ".")))
    is_kept_here = any(run.id == settings.get("run_id") and run.streams.active for run in runs)
    if home == folder or is_kept_here or not formats.streams_in(home):
        return None
    return home


def _free_key(runs: list[RunRecord], settings: Mapping[str, Any], writer: LiveWriter | None) -> str:
    taken = {run.key for run in runs if writer and writer.is_leased(run.id)}
    return next(key for key in _numbered(settings.get("slot", MAIN_KEY)) if key not in taken)


def _named_id(
    runs: list[RunRecord], settings: Mapping[str, Any], writer: LiveWriter | None
) -> str | None:
    """In a copy of a folder, the id of the original's run stands for the copy's own run."""
    named_id: str | None = settings.get("run_id")
    if writer and _is_programs_run(settings):  # the program has that very run open
        return named_id
    return next((run.id for run in reversed(runs) if named_id in run.copied_from), named_id)


def _free_id(named_id: str, writer: LiveWriter | None) -> str:
    if writer is None:
        return named_id
    return next(i for i in _numbered(named_id) if not writer.is_leased(i) and writer.reserve(i))


def _numbered(name: str) -> Iterator[str]:
    """Yield `name`, `name-2`, `name-3` and so on."""
    yield name
    for number in itertools.count(2):
        yield f"{name}-{number}"
