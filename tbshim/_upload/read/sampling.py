"""Finds the series in events or rows that have no journal, from a part of those."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._folder.events.convert import EventConverter
from tbshim._folder.events.framing import first_record_after, read_events
from tbshim._folder.journal.series import SeriesTracker
from tbshim._runs import alert_rules
from tbshim._runs.jobs import RunJobs, StreamFacts
from tbshim._upload.rows.tag_mapping import SPARE_STEP_AXIS, STEP_AXIS, step_of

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


def series_in_file(path: Path, is_counted: Callable[[str], bool]) -> SeriesTracker:
    """A file that cannot be read has none."""
    tracker = SeriesTracker()
    tracker.add(*_numbers_in(path, 0, is_counted))
    return tracker


def end_of_file(path: Path, is_counted: Callable[[str], bool]) -> tuple[int | None, list[str]]:
    """Return a file's last step, and the series that have diverged. Raises OSError."""
    last = _last_numbers_in(path, _LAST_BYTES, is_counted)
    tracker = SeriesTracker()
    if not all(map(math.isfinite, last.values)):
        if path.stat().st_size > _SAMPLED_BYTES:
            tracker = series_in_file(path, is_counted)
        last = _last_numbers_in(path, _SAMPLED_BYTES, is_counted)
    tracker.add(*last)
    not_finite = {tag: run for tag, run in tracker.take_not_finite().items() if run}
    facts = StreamFacts("", "", tracker.starts, tracker.main, not_finite=not_finite)
    found = alert_rules.diverged(RunJobs([facts]))
    return tracker.main_step, [tag for diverged in found for tag in diverged.series]


def series_in_rows(rows: Iterable[Mapping[str, Any]]) -> SeriesTracker:
    tags, steps = [], []
    for row in rows:
        for name, value in row.items():
            is_axis = name in (STEP_AXIS, SPARE_STEP_AXIS) or name.startswith("_")
            if isinstance(value, int | float) and not is_axis:
                tags.append(name)
                steps.append(int(step_of(row)))
    tracker = SeriesTracker()
    tracker.add(tags, [0] * len(tags), steps)
    return tracker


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
