"""Finds the series in events or rows whose writer has not counted them, from the first of those.

The counts are then too low, if anything. That is still enough to tell training from evaluation.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tbshim._folder.convert import EventConverter
from tbshim._folder.framing import read_events
from tbshim._folder.series import Series, SeriesCounter
from tbshim._upload.tag_mapping import STEP_AXIS

# Some hundred steps of Megatron's, and a tenth of a second.
_SAMPLED_EVENTS = 20_000


def series_in_files(paths: Iterable[Path], is_counted: Callable[[str], bool]) -> dict[str, Series]:
    """A file that cannot be read has none."""
    converter = EventConverter(lambda problem: None)
    tags, steps = [], []
    for path in paths:
        with contextlib.suppress(OSError):
            events = read_events(path, 0, path.stat().st_size, lambda problem: None)
            for stored in itertools.islice(events, _SAMPLED_EVENTS):
                for tag, value in converter.points(stored.event) if stored.event else ():
                    if isinstance(value, int | float) and is_counted(tag):
                        tags.append(tag)
                        steps.append(stored.event.step)
    return _counted(tags, steps)


def series_in_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, Series]:
    tags, steps = [], []
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and name != STEP_AXIS and not name.startswith("_"):
                tags.append(name)
                steps.append(int(row[STEP_AXIS]))
    return _counted(tags, steps)


def _counted(tags: list[str], steps: list[int]) -> dict[str, Series]:
    counter = SeriesCounter()
    counter.add(tags, steps)
    return counter.series
