"""Puts curves into a pandas DataFrame."""

import importlib
import itertools
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tbshim._base.reporter import Reporter
from tbshim._cli.export.curves import COLUMNS, Curves
from tbshim._cli.selection import Selection, log_locations

if TYPE_CHECKING:
    import pandas


def read_scalars(
    path: str | os.PathLike[str],
    tags: str | Iterable[str] | None = None,
    all_branches: bool = False,
) -> "pandas.DataFrame":
    """Return the scalars of a run's folder, a tree of them or a URL, one to a row.

    The columns are `run`, `tag`, `step`, `value` and `wall_time`. `tags` is a glob, or several.
    What training has gone back on is left out, as by `tbshim rebuild`, unless `all_branches`.
    """
    import_from_extra("pandas")
    globs = None if tags is None else [tags] if isinstance(tags, str) else list(tags)
    reporter = Reporter()
    locations = log_locations([os.fspath(path)])
    return as_data_frame(
        Curves(locations, Selection(), globs, all_branches, lambda text: reporter.once(text, text))
    )


def as_data_frame(curves: Curves) -> "pandas.DataFrame":
    import pandas

    # A name is kept as its index among the names, which is far quicker than as a text.
    index_of: dict[str, int] = defaultdict(itertools.count().__next__)
    runs, tags, steps, values, times = (bytearray() for _ in COLUMNS)
    for run, batch in curves.batches(in_memory=True):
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
