"""`tbshim export`: writes the scalars of the runs below some folders as CSV or Parquet."""

import csv
import functools
import io
import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TextIO

from tbshim._cli.export.curves import COLUMNS, Curves
from tbshim._cli.output import CommandFailed, complain
from tbshim._cli.selection import Selection
from tbshim._settings.config import WandBConfig

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    path = None if options.output is None else Path(options.output).expanduser()
    if path and path.suffix.lower() not in (".csv", ".parquet"):
        raise CommandFailed(f"cannot write {path}: its name must end in .csv or .parquet")
    problems: dict[str, None] = {}  # each once, though a file may be read twice
    selection = Selection(options.include, options.exclude_runs, options.since)
    globs = options.only or None
    curves = Curves(options.logdirs, selection, globs, options.all_branches, problems.setdefault)
    if path is None:
        count = _print_csv(curves)
    elif path.suffix.lower() == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            count = _write_csv(curves, file)
    else:
        count = _write_parquet(curves, path)
    if count == 0:
        problems["no scalar's tag matches --only" if globs else "there are no scalars"] = None
    for problem in problems:
        complain(problem)
    return int(bool(problems))


def _print_csv(curves: Curves) -> int | None:
    """Return None if the reader has seen enough, as `head` soon has."""
    try:
        return _write_csv(curves, sys.stdout)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it at exit
        return None


def _write_csv(curves: Curves, file: TextIO) -> int:
    """Return the number of rows."""
    print(*COLUMNS, sep=",", file=file)
    count = 0
    for run, batch in curves.batches(in_memory=False):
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


def _write_parquet(curves: Curves, path: Path) -> int:
    """Return the number of rows."""
    from tbshim._cli.export.data_frame import as_data_frame, import_from_extra

    try:
        import_from_extra("pandas"), import_from_extra("pyarrow")
    except ImportError as error:
        raise CommandFailed(error) from error
    table = as_data_frame(curves)
    table.to_parquet(path, engine="pyarrow")
    return len(table)
