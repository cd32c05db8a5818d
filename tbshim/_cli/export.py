"""`tbshim export` and `tbshim.read_scalars`: the scalars of some runs as a table."""

from __future__ import annotations

import csv
import functools
import importlib
import io
import itertools
import os
import struct
import sys
from argparse import Namespace
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from tbshim._base.reporter import Reporter, SilentReporter
from tbshim._cli.output import CommandFailed, print_error
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder, Selection, log_locations, survey_all
from tbshim._folder.batches import Batch
from tbshim._folder.log_folder import open_folder
from tbshim._folder.record_kinds import Log
from tbshim._reading.reader import branches_for, whole_batches
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.tag_mapping import TagMapping, matches
from tbshim._runs.registry import registry_for
from tbshim._runs.run_record import (
    MAIN_KEY,
    OTHER_PROJECT_KEY,
    REPLACED_KEY,
    RunRecord,
    StreamList,
)
from tbshim._settings.config import WandBConfig
from tbshim._upload.experiments import last_experiment
from tbshim._upload.run_choice import first_unused_name

if TYPE_CHECKING:
    import pandas

# Reads the numbers of the runs below some folders, for a table. It changes no folder.

COLUMNS = ("run", "tag", "step", "value", "wall_time")
_NUMBERS = {int, float}


class ScalarReader:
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
            raise FileNotFoundError(selection.no_runs_message(locations))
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
                    name = first_unused_name(os.fsencode(name).decode(errors="replace"), names)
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
                by_key[run.key].append(msgspec.structs.replace(run, key=MAIN_KEY))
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
                listed.fingerprints |= run.streams.fingerprints
            streams = RunStreams(
                folder.folder,
                msgspec.structs.replace(
                    runs[-1], streams=listed, keeps_all_branches=False, is_rebuild_done=False
                ),
                SilentReporter(),
                self._on_problem,
                current_backfill=runs[-1].last_backfill,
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
            branches.add(batch, mapping)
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


def _packed(code: str, numbers: list[Any]) -> array[Any]:
    """Return `array(code, numbers)`, which takes twice as long."""
    return array(code, struct.pack(f"{len(numbers)}{code}", *numbers))


# Puts curves into a pandas DataFrame.


def read_scalars(
    path: str | os.PathLike[str],
    tags: str | Iterable[str] | None = None,
    all_branches: bool = False,
) -> pandas.DataFrame:
    """Return the scalars of a run's folder, a tree of them or a URL, one to a row.

    The columns are `run`, `tag`, `step`, `value` and `wall_time`. `tags` is a glob, or several.
    What training has gone back on is left out, as by `tbshim rebuild`, unless `all_branches`.
    """
    import_from_extra("pandas")
    globs = None if tags is None else [tags] if isinstance(tags, str) else list(tags)
    reporter = Reporter()
    locations = log_locations([os.fspath(path)])
    return as_data_frame(
        ScalarReader(
            locations, Selection(), globs, all_branches, lambda text: reporter.warn_once(text, text)
        )
    )


def as_data_frame(reader: ScalarReader) -> pandas.DataFrame:
    import numpy as np
    import pandas

    # A name is kept as its index among the names, which is far quicker than as a text.
    index_of: dict[str, int] = defaultdict(itertools.count().__next__)
    runs, tags, steps, values, times = (bytearray() for _ in COLUMNS)
    for run, batch in reader.batches(in_memory=True):
        count = len(batch.tags)
        runs += struct.pack("i", index_of[run]) * count
        tags += struct.pack(f"{count}i", *map(index_of.__getitem__, batch.tags))
        steps += array("q", batch.steps)
        values += array("d", batch.values)
        times += array("d", batch.walltimes)
    names = pandas.Index(list(index_of), dtype=str)
    columns = (
        names.take(np.frombuffer(runs, np.int32)),
        names.take(np.frombuffer(tags, np.int32)),
        np.frombuffer(steps, np.int64),
        np.frombuffer(values, np.float64),
        np.frombuffer(times, np.float64),
    )
    return pandas.DataFrame(dict(zip(COLUMNS, columns, strict=True)), copy=False)


def import_from_extra(name: str) -> ModuleType:
    """Raise an ImportError that says how to get a package, if it is missing."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"{name} is missing. It comes with tbshim's table extra: pip install '.[table]'."
            " tbshim export writes CSV without it"
        ) from error


# `tbshim export`: writes the scalars of the runs below some folders as CSV or Parquet.

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    path = None if options.output is None else Path(options.output).expanduser()
    if path and path.suffix.lower() not in (".csv", ".parquet"):
        raise CommandFailed(f"cannot write {path}: its name must end in .csv or .parquet")
    problems: dict[str, None] = {}  # each once, though a file may be read twice
    selection = Selection(options.include, options.exclude_runs, options.since)
    globs = options.only or None
    reader = ScalarReader(
        options.logdirs, selection, globs, options.all_branches, problems.setdefault
    )
    if path is None:
        count = _print_csv(reader)
    elif path.suffix.lower() == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            count = _write_csv(reader, file)
    else:
        count = _write_parquet(reader, path)
    if count == 0:
        problems["no scalar's tag matches --only" if globs else "there are no scalars"] = None
    for problem in problems:
        print_error(problem)
    return int(bool(problems))


def _print_csv(reader: ScalarReader) -> int | None:
    """Return None if the reader has seen enough, as `head` soon has."""
    try:
        return _write_csv(reader, sys.stdout)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        return None


def _write_csv(reader: ScalarReader, file: TextIO) -> int:
    """Return the number of rows."""
    print(*COLUMNS, sep=",", file=file)
    count = 0
    for run, batch in reader.batches(in_memory=False):
        rows = zip(map(_cell, batch.tags), batch.steps, batch.values, batch.walltimes, strict=True)
        run = _cell(run)
        file.write(
            "".join(f"{run},{tag},{step},{value},{time}\n" for tag, step, value, time in rows)
        )
        count += len(batch.tags)
    file.flush()
    return count


@functools.cache
def _cell(name: str) -> str:
    """Return a name as a field of CSV. A spreadsheet would run `=1+1`, but not after a `'`."""
    line = io.StringIO()
    csv.writer(line).writerow([f"'{name}" if name.startswith(_FORMULA_STARTS) else name])
    return line.getvalue().removesuffix("\r\n")


def _write_parquet(reader: ScalarReader, path: Path) -> int:
    """Return the number of rows."""
    try:
        import_from_extra("pandas"), import_from_extra("pyarrow")
    except ImportError as error:
        raise CommandFailed(error) from error
    table = as_data_frame(reader)
    table.to_parquet(path, engine="pyarrow")
    return len(table)
