"""`tbshim export` and `tbshim.read_scalars`: the scalars of some runs as a table."""

from __future__ import annotations

import csv
import functools
import importlib.util
import io
import itertools
import os
import struct
import sys
from argparse import Namespace
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import msgspec

from tbshim._base.reporter import Reporter
from tbshim._cli.output import CommandFailed, print_error
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder, Selection, log_locations, survey_all
from tbshim._folder.batches import Batch
from tbshim._folder.log_folder import open_folder
from tbshim._folder.record_kinds import Log
from tbshim._reading.reader import branches_for, unthinned_batches
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.tag_mapping import TagMapping, matches
from tbshim._runs.run_record import MAIN_KEY, OTHER_PROJECT_KEY, REPLACED_KEY, RunRecord, StreamList
from tbshim._settings.config import WandBConfig
from tbshim._upload.experiments import last_experiment
from tbshim._upload.run_choice import first_unused_name

if TYPE_CHECKING:
    import pandas

_COLUMNS = ("run", "tag", "step", "value", "wall_time")
_NUMBERS = {int, float}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_scalars(
    path: str | os.PathLike[str],
    tags: str | Iterable[str] | None = None,
    all_branches: bool = False,
) -> pandas.DataFrame:
    """Return logged scalars as a pandas DataFrame, with one row for each point.

    The columns are `run`, `tag`, `step`, `value` and `wall_time`. It reads the event files of any
    writer, also while a job writes them, and changes no file. Damage gives a warning.

    Args:
        path: A run's log folder, a folder of runs, a glob, or a URL such as `s3://bucket/runs`.
        tags: A glob such as `"train/*"`, or several. By default, all tags are read.
        all_branches: Also return a folder's earlier experiments, and the points that were replaced
            by a restart from an earlier checkpoint.

    Raises:
        ImportError: pandas is not installed.
        ValueError: `path` does not exist.
        FileNotFoundError: There are no event files under `path`.
    """
    _require_package("pandas")
    globs = None if tags is None else [tags] if isinstance(tags, str) else list(tags)
    reader = ScalarReader(log_locations([os.fspath(path)]), Selection(), globs, all_branches)
    table, reporter = reader.as_data_frame(), Reporter()
    for problem in reader.problems:
        reporter.warn_once(problem, problem)
    return table


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    path = None if options.output is None else Path(options.output).expanduser()
    if path and path.suffix.lower() not in (".csv", ".parquet"):
        raise CommandFailed(f"cannot write {path}: its name must end in .csv or .parquet")
    selection, globs = Selection.from_options(options), options.only or None
    selection.run_id = None  # each folder keeps its name in the table
    reader = ScalarReader(options.logdirs, selection, globs, options.all_branches)
    problems, rows = reader.problems, None
    try:
        if path is None:
            rows = reader.write_csv(sys.stdout)
        elif path.suffix.lower() == ".csv":
            with path.open("w", encoding="utf-8", newline="") as file:
                rows = reader.write_csv(file)
        else:
            _require_package("pandas")
            _require_package("pyarrow")
            table = reader.as_data_frame()
            table.to_parquet(path, engine="pyarrow")
            rows = len(table)
    except BrokenPipeError:  # a command such as `head` has read enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
    if rows == 0:
        problems.append("no scalar's tag matches --only" if globs else "there are no scalars")
    for problem in dict.fromkeys(problems):  # a file may have been read twice
        print_error(problem)
    return int(bool(problems))


class ScalarReader:
    """Reads the numbers whose tags match one of `globs`, or all numbers if that is None.

    Damage, and a folder that cannot be read, are added to `problems` and skipped.
    Raises FileNotFoundError if there is no run at all.
    """

    def __init__(
        self, logdirs: list[str], selection: Selection, globs: list[str] | None, all_branches: bool
    ) -> None:
        roots = [open_folder(logdir) for logdir in logdirs]
        self._folders = survey_all(roots, selection, with_live_streams=True)
        if not self._folders:
            raise FileNotFoundError(selection.no_runs_message(logdirs))
        self._globs = globs
        self._all_branches = all_branches
        self.problems: list[str] = []
        self._is_wanted = functools.cache(lambda tag: any(matches(tag, g) for g in globs or ()))

    def write_csv(self, file: TextIO) -> int:
        """Write the table as CSV, and return the number of rows."""
        print(*_COLUMNS, sep=",", file=file)
        count = 0
        for name, batch in self._batches(in_memory=False):
            run, tags = _csv_field(name), map(_csv_field, batch.tags)
            rows = zip(tags, batch.steps, batch.values, batch.walltimes, strict=True)
            lines = (f"{run},{tag},{step},{value},{time}\n" for tag, step, value, time in rows)
            file.write("".join(lines))
            count += len(batch.tags)
        file.flush()
        return count

    def as_data_frame(self) -> pandas.DataFrame:
        import numpy as np
        import pandas

        # Each name is kept as its index in the list of names, which is far quicker than a string.
        index_of: dict[str, int] = defaultdict(itertools.count().__next__)
        runs, tags, steps, values, times = (bytearray() for _ in _COLUMNS)
        for run, batch in self._batches(in_memory=True):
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
        return pandas.DataFrame(dict(zip(_COLUMNS, columns, strict=True)), copy=False)

    def _batches(self, in_memory: bool) -> Iterator[tuple[str, Batch]]:
        """Yield each batch of wanted numbers, with the unique name of its run."""
        names: set[str] = set()
        for folder in self._folders:
            try:
                for name, streams in self._runs_in(folder):
                    name = first_unused_name(os.fsencode(name).decode(errors="replace"), names)
                    names.add(name)
                    for batch, mapping in self._read(streams, in_memory):
                        if (batch := self._wanted_numbers(batch, mapping.prefix)).tags:
                            yield name, batch
            except FOLDER_ERRORS as error:
                self.problems.append(f"{folder.logs}: {error}")

    def _runs_in(self, folder: RunFolder) -> Iterator[tuple[str, RunStreams]]:
        """Yield the run that `tbshim rebuild` would make, and the run of each rank that has one."""
        records = folder.open_registry(read_only=True).read()
        folder.assign_runs(records)
        by_key: dict[str, list[RunRecord]] = defaultdict(list)
        for run in records:
            if run.key.startswith(MAIN_KEY):
                by_key[MAIN_KEY].append(run)
            elif run.key not in (OTHER_PROJECT_KEY, REPLACED_KEY):
                by_key[run.key].append(msgspec.structs.replace(run, key=MAIN_KEY))
        for key, runs in sorted(by_key.items()):
            if self._all_branches:
                names = [s for run in runs for s in (*run.streams.retired, *run.streams.active)]
            else:
                names, runs = last_experiment(folder.logs, folder.registry, runs)
            if not runs:
                continue
            listed = StreamList()
            listed.add(names)
            for run in runs:
                listed.fingerprints |= run.streams.fingerprints
            record = msgspec.structs.replace(runs[-1], streams=listed)
            record.keeps_all_branches = record.is_rebuild_done = False
            name = folder.name if key == MAIN_KEY else f"{folder.name} ({key})"
            yield name, folder.read_streams(record, self.problems.append)

    def _read(self, streams: RunStreams, in_memory: bool) -> Iterator[tuple[Batch, TagMapping]]:
        """Yield a run's batches. To drop branches, the run is kept `in_memory`, or read twice."""
        if self._all_branches:
            yield from unthinned_batches(streams, streams.all())
            return
        branches = branches_for(streams)
        kept = []
        for batch, mapping in unthinned_batches(streams, streams.all()):
            branches.add(batch, mapping)
            if in_memory:
                kept.append((_compacted(batch), mapping))
        for batch, mapping in kept if in_memory else unthinned_batches(streams, streams.all()):
            yield branches.without_replaced(batch, mapping), mapping

    def _wanted_numbers(self, batch: Batch, prefix: str) -> Batch:
        """Return a batch with full tags, and only the numbers whose tags are wanted."""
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
    """Drop a batch's media, and put its numbers into arrays, which need a fourth of the memory."""

    def packed(code: str, numbers: list[Any]) -> Any:
        # Twice as fast as `array(code, numbers)`.
        return array(code, struct.pack(f"{len(numbers)}{code}", *numbers))

    batch.ends, batch.steps = packed("q", batch.ends), packed("q", batch.steps)
    batch.walltimes = packed("d", batch.walltimes)
    try:
        batch.values = packed("d", batch.values)
    except struct.error:
        batch.values = [value if type(value) in _NUMBERS else None for value in batch.values]
    return batch


@functools.cache
def _csv_field(name: str) -> str:
    """Quote a name for CSV. A spreadsheet would evaluate `=1+1`, but not after a `'`."""
    line = io.StringIO()
    csv.writer(line).writerow([f"'{name}" if name.startswith(_FORMULA_STARTS) else name])
    return line.getvalue().removesuffix("\r\n")


def _require_package(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise ImportError(
            f"{name} is missing. It comes with tbshim's table extra: pip install '.[table]'."
            " tbshim export writes CSV without it"
        )
