"""Reads the numbers of the runs below some folders, for a table. It changes no folder."""

import dataclasses
import functools
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tbshim._base.reporter import SilentReporter
from tbshim._cli.selection import Selection
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder, survey_all
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.record_kinds import Log
from tbshim._folder.storage.locations import open_folder
from tbshim._upload.choose.experiments import last_experiment
from tbshim._upload.choose.run_choice import first_free
from tbshim._upload.read.branch_search import branches_for, whole_batches
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.rows.tag_mapping import TagMapping, matches
from tbshim._upload.state.registry import registry_for
from tbshim._upload.state.run_record import (
    MAIN_KEY,
    OTHER_PROJECT_KEY,
    REPLACED_KEY,
    Rebuild,
    RunRecord,
    StreamList,
)

COLUMNS = ("run", "tag", "step", "value", "wall_time")
_NUMBERS = {int, float}


class Curves:
    """The points whose tags match one of `globs`; all, if that is None.

    Damage, and a folder that cannot be read, are named to `on_problem` and passed over.
    Raises FileNotFoundError if there is no run at all.
    """

    def __init__(
        self,
        locations: Sequence[str],
        selection: Selection,
        globs: Sequence[str] | None,
        all_branches: bool,
        on_problem: Callable[[str], None],
    ) -> None:
        roots = [open_folder(location) for location in locations]
        for root in roots:
            root.download()
        self._folders = survey_all(roots, selection, with_live_streams=True)
        if not self._folders:
            raise FileNotFoundError(selection.describe_nothing_in(locations))
        self._globs = globs
        self._all_branches = all_branches
        self._on_problem = on_problem
        self._is_wanted = functools.cache(lambda tag: any(matches(tag, g) for g in globs or ()))

    def batches(self, in_memory: bool) -> Iterator[tuple[str, Batch]]:
        """Yield batches of numbers, each after its run's name.

        To leave out branches, a run is either kept `in_memory` or read twice.
        """
        names: set[str] = set()
        for folder in self._folders:
            try:
                for name, streams in self._runs_in(folder):
                    name = first_free(os.fsencode(name).decode(errors="replace"), names)
                    names.add(name)
                    for batch, mapping in self._kept(streams, in_memory):
                        if (batch := self._wanted_of(batch, mapping.prefix)).tags:
                            yield name, batch
            except FOLDER_ERRORS as error:
                self._on_problem(f"{folder.folder}: {error}")

    def _runs_in(self, folder: RunFolder) -> Iterator[tuple[str, RunStreams]]:
        """Yield the run that `tbshim rebuild` would make, and any that a rank has to itself."""
        registry = registry_for(folder.folder, read_only=True)
        records = registry.read()
        folder.runs_to_sync(registry, records)
        by_key: dict[str, list[RunRecord]] = defaultdict(list)
        for run in records:
            if run.key.startswith(MAIN_KEY):
                by_key[MAIN_KEY].append(run)
            elif run.key not in (OTHER_PROJECT_KEY, REPLACED_KEY):
                by_key[run.key].append(dataclasses.replace(run, key=MAIN_KEY))
        for key, runs in sorted(by_key.items()):
            listed = StreamList()
            if self._all_branches:
                listed.add([s for run in runs for s in (*run.streams.retired, *run.streams.active)])
            else:
                names, runs = last_experiment(folder.folder, registry, runs)
                listed.add(names)
            if not runs:
                continue
            for run in runs:
                listed.marks |= run.streams.marks
            streams = RunStreams(
                folder.folder,
                dataclasses.replace(runs[-1], streams=listed, rebuild=Rebuild()),
                SilentReporter(),
                self._on_problem,
                current_pass=runs[-1].sync_flags.last_pass,
                state_folder=registry.folder.path,
            )
            streams.find(folder.event_files)
            yield folder.name if key == MAIN_KEY else f"{folder.name} ({key})", streams

    def _kept(self, streams: RunStreams, in_memory: bool) -> Iterator[tuple[Batch, TagMapping]]:
        if self._all_branches:
            yield from whole_batches(streams, streams.all())
            return
        branches = branches_for(streams)
        held = []
        for batch, mapping in whole_batches(streams, streams.all()):
            branches.note(batch, mapping)
            if in_memory:
                held.append((_compacted(batch), mapping))
        for batch, mapping in held if in_memory else whole_batches(streams, streams.all()):
            yield branches.without_replaced(batch, mapping), mapping

    def _wanted_of(self, batch: Batch, prefix: str) -> Batch:
        if isinstance(log := batch.record, Log):
            batch.tags, batch.values = list(log.values), list(log.values.values())
            batch.steps = [log.step] * len(log.values)
            batch.walltimes = [log.walltime] * len(log.values)
        elif prefix:
            batch.tags = [prefix + tag for tag in batch.tags]
        if self._globs is not None:
            batch = batch.with_only(list(map(self._is_wanted, batch.tags)))
        if not (isinstance(batch.values, array) or set(map(type, batch.values)) <= _NUMBERS):
            batch = batch.with_only([type(value) in _NUMBERS for value in batch.values])
        return batch


def _compacted(batch: Batch) -> Batch:
    """Let go of a batch's media. Its numbers become floats in arrays, in a fourth of the memory."""
    columns: Any = batch  # its readers take any sequence
    columns.ends, columns.steps = _packed("q", batch.ends), _packed("q", batch.steps)
    columns.walltimes = _packed("d", batch.walltimes)
    try:
        columns.values = _packed("d", batch.values)
    except struct.error:
        columns.values = [value if type(value) in _NUMBERS else None for value in batch.values]
    return batch


def _packed(code: str, numbers: list[Any]) -> "array[Any]":
    """Return `array(code, numbers)`, which takes twice as long."""
    return array(code, struct.pack(f"{len(numbers)}{code}", *numbers))
