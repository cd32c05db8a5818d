"""Finds the series in events or rows whose writer has not counted them, from a part of those.

The counts are then too low, if anything. That is still enough to tell training from evaluation.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._folder.events.convert import EventConverter
from tbshim._folder.events.framing import first_record_after, read_events
from tbshim._folder.journal.divergence import DivergenceFinder
from tbshim._folder.journal.series import SeriesCounter, SeriesSteps
from tbshim._upload.rows.tag_mapping import STEP_AXIS

# Some hundred steps of Megatron's, and a tenth of a second.
_SAMPLED_EVENTS = 20_000
_SAMPLED_BYTES = 32 * _SAMPLED_EVENTS  # no event is smaller
# A step or two of Megatron's, and a millisecond.
_LAST_BYTES = 8192


class Numbers(NamedTuple):
    """Points, as columns."""

    tags: list[str]
    values: list[float]
    steps: list[int]


def series_in_file(path: Path, is_counted: Callable[[str], bool]) -> dict[str, SeriesSteps]:
    """A file that cannot be read has none."""
    counter = SeriesCounter()
    numbers = _numbers_in(path, 0, is_counted)
    counter.add(numbers.tags, numbers.steps)
    return counter.all_series()


def end_of_file(path: Path, is_counted: Callable[[str], bool]) -> tuple[int | None, list[str]]:
    """Return a file's last step, and the series that have diverged. Raises OSError."""
    last = _last_numbers_in(path, _LAST_BYTES, is_counted)
    steps = SeriesCounter()
    steps.add(last.tags, last.steps)
    step = steps.leading_step if last.tags else None
    if all(map(math.isfinite, last.values)):
        return step, []
    first = _numbers_in(path, 0, is_counted)
    were_finite = set(itertools.compress(first.tags, map(math.isfinite, first.values)))
    finder = DivergenceFinder()
    finder.add(*_last_numbers_in(path, _SAMPLED_BYTES, is_counted), earlier_tags=were_finite)
    return step, [t for t, bad in finder.take_news().items() if bad and bad.group and bad.is_sure]


def series_in_rows(rows: Iterable[Mapping[str, Any]]) -> dict[str, SeriesSteps]:
    tags, steps = [], []
    for row in rows:
        for name, value in row.items():
            if isinstance(value, int | float) and name != STEP_AXIS and not name.startswith("_"):
                tags.append(name)
                steps.append(int(row[STEP_AXIS]))
    counter = SeriesCounter()
    counter.add(tags, steps)
    return counter.all_series()


def _last_numbers_in(path: Path, size: int, is_counted: Callable[[str], bool]) -> Numbers:
    start = first_record_after(path, max(0, path.stat().st_size - size))
    return Numbers([], [], []) if start is None else _numbers_in(path, start, is_counted)


def _numbers_in(path: Path, start: int, is_counted: Callable[[str], bool]) -> Numbers:
    converter = EventConverter(lambda problem: None)
    numbers = Numbers([], [], [])
    with contextlib.suppress(OSError):
        events = read_events(path, start, path.stat().st_size, lambda problem: None)
        for stored in itertools.islice(events, _SAMPLED_EVENTS):
            for tag, value in converter.points(stored.event) if stored.event else ():
                if isinstance(value, int | float) and is_counted(tag):
                    numbers.tags.append(tag)
                    numbers.values.append(value)
                    numbers.steps.append(stored.event.step)
    return numbers
