"""Finds the points that training went back on, and merges streams by step, for a rebuild.

If a restart of the trainer, or `purge_step`, goes back to a step, all earlier points from that step
on are replaced. Within one job, a series that goes back replaces only its own points; and none if
it goes back to its first step, as a batch number does. A first reading of the folder finds these
cuts, and a second reading leaves out the points that they cover.
"""

import bisect
import dataclasses
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from tbshim._folder.batches import Batch
from tbshim._folder.record_kinds import Log, Table
from tbshim._rows.row_builder import RowBuilder
from tbshim._rows.tag_mapping import TagMapping

# The script's own series are kept apart from the writer's, which may have the same names.
_WITH_STEP = "wandb.log with a step"
_WITHOUT_STEP = "wandb.log without a step"


@dataclass(eq=False)
class Attempt:
    """One job of the run."""

    is_trainer: bool
    streams: dict[str, str] = field(default_factory=dict)  # by stream name: its process
    purge_step: int | None = None
    live_at_start: dict[str, int] = field(default_factory=dict)  # the positions of other streams
    first_step: int | None = None  # of the main series
    highest_step: float = -math.inf


class _SeriesCut(NamedTuple):
    """A series went back to `step` when the streams of its process were at these positions."""

    step: int
    positions: dict[str, int]


@dataclass(slots=True)
class _Series:
    """A series of one process: its latest step so far, and its cuts, whose steps ascend."""

    first_step: int  # in the whole run
    step: float = -math.inf
    restarts: bool = False  # it has gone back to its first step
    cuts: list[_SeriesCut] = field(default_factory=list)

    def add_cut(self, cut: _SeriesCut) -> None:
        self.restarts |= cut.step <= self.first_step
        while self.cuts and (self.restarts or self.cuts[-1].step >= cut.step):
            self.cuts.pop()  # the new cut covers all that this one did
        if not self.restarts:
            self.cuts.append(cut)

    def is_replaced(self, stream: str, end: int, step: int) -> bool:
        """Return whether a later cut covers the point that ends at a position of a stream."""
        first = bisect.bisect_left(self.cuts, True, key=lambda c: end <= c.positions.get(stream, 0))
        return first < len(self.cuts) and step >= self.cuts[first].step


class _Points(NamedTuple):
    """The points of a batch or of a journal record, as columns."""

    group: str  # series of the same name in different groups are different series
    names: list[str]
    steps: list[int]
    ends: list[int]


class Branches:
    """The cuts of a run. Call `add` with each stream's batches in order, then `without_replaced`.

    `attempts` come oldest first. `main` is the main series, or None if it restarts within a job.
    """

    def __init__(self, attempts: list[Attempt], main: str | None) -> None:
        self.ends: dict[str, int] = {}  # how far each stream was read
        self.dropped: Counter[str] = Counter()  # the points left out so far, by name
        self._attempts = attempts
        self._main = main
        self._attempt_of = {stream: attempt for attempt in attempts for stream in attempt.streams}
        # By process and group, then by name.
        self._series: dict[tuple[str, str], dict[str, _Series]] = defaultdict(dict)
        self._ends_by_process: dict[str, dict[str, int]] = defaultdict(dict)
        self._first_steps: dict[tuple[str, str], int] = {}  # by group and name, in any attempt
        self._restart_cuts: dict[str, dict[float, int]] = {}  # a cache, by stream
        self._counted_until: dict[str, int] = {}  # by stream, since a retry reads batches again
        self._iteration: dict[str, float] = {}  # by stream: the latest in the second reading

    def add(self, batch: Batch, mapping: TagMapping) -> None:
        """Record where the series in a batch go back."""
        stream = batch.stream
        self.ends[stream] = max(batch.end, self.ends.get(stream, 0))
        attempt = self._attempt_of.get(stream)
        if attempt is None or not attempt.is_trainer:
            return
        points = _points_of(batch, mapping)
        process = attempt.streams[stream]
        ends = self._ends_by_process[process]
        by_name = self._series[process, points.group]
        for name, step, end in _points_to_check(points, by_name):
            if (series := by_name.get(name)) is None:
                first_step = self._first_steps.setdefault((points.group, name), step)
                series = by_name[name] = _Series(first_step)
            # A value without a step has step 0 until its process logs one, which is not a cut.
            if step < series.step and (step or points.group != _WITHOUT_STEP):
                series.add_cut(_SeriesCut(step, ends | {stream: end - 1}))
            series.step = step
        ends[stream] = self.ends[stream]
        if self._main and self._main.startswith(mapping.prefix) and points.group != _WITHOUT_STEP:
            main = self._main.removeprefix(mapping.prefix)
            if steps := list(itertools.compress(points.steps, map(main.__eq__, points.names))):
                attempt.first_step = steps[0] if attempt.first_step is None else attempt.first_step
                attempt.highest_step = max(attempt.highest_step, *steps)

    def without_replaced(self, batch: Batch, mapping: TagMapping) -> Batch:
        """Return a batch with the same positions, but without its replaced points."""
        points = _points_of(batch, mapping)
        is_kept = list(self._which_are_kept(batch, points, mapping))
        if all(is_kept):
            return batch
        if batch.end > self._counted_until.get(batch.stream, 0):
            self._counted_until[batch.stream] = batch.end
            dropped = (name for name, kept in zip(points.names, is_kept, strict=True) if not kept)
            self.dropped.update(map(mapping.name_of, dropped))
        if batch.record is None:
            return batch.with_only(is_kept)
        record = None
        if isinstance(batch.record, Log):
            values = dict(itertools.compress(batch.record.values.items(), is_kept))
            record = msgspec.structs.replace(batch.record, values=values)
        return dataclasses.replace(batch, record=record)

    def _which_are_kept(self, batch: Batch, points: _Points, mapping: TagMapping) -> Iterator[bool]:
        """Yield whether each point is kept; or nothing, if no cut affects the batch."""
        stream = batch.stream
        attempt = self._attempt_of.get(stream)
        is_trainer = attempt is not None and attempt.is_trainer
        by_name = self._series[attempt.streams[stream], points.group] if attempt else {}
        with_cuts = {name: s for name in set(points.names) if (s := by_name.get(name)) and s.cuts}
        cuts = {end: step for end, step in self._cuts_of(stream).items() if end > batch.start}
        if not (with_cuts or cuts):
            return
        lowest = min(cuts.values(), default=math.inf)
        for name, step, end in zip(points.names, points.steps, points.ends, strict=True):
            # A point on another x-axis belongs to the iteration that was logged before it.
            iteration = self._iteration.get(stream, -math.inf)
            if batch.record or mapping.counts_iterations(name):
                iteration = step
                if self._main in (None, mapping.prefix + name) or not is_trainer:
                    self._iteration[stream] = step
            is_cut = iteration >= lowest and any(
                end <= cut_end and iteration >= cut_step for cut_end, cut_step in cuts.items()
            )
            is_replaced = name in with_cuts and with_cuts[name].is_replaced(stream, end, step)
            yield not (is_cut or is_replaced)

    def _cuts_of(self, stream: str) -> dict[float, int]:
        """Return how restarts cut a stream: up to each position, from which step on."""
        if stream in self._restart_cuts:
            return self._restart_cuts[stream]
        cuts = self._restart_cuts[stream] = {}
        highest_step = -math.inf
        is_after_stream = False
        for attempt in self._attempts:
            steps = [] if attempt.purge_step is None else [attempt.purge_step]
            if attempt.first_step is not None and attempt.first_step <= highest_step:
                steps.append(attempt.first_step)
            highest_step = max(highest_step, attempt.highest_step)
            position = attempt.live_at_start.get(stream, math.inf if is_after_stream else 0)
            if stream in attempt.streams:
                is_after_stream = True
            elif steps and position:
                cuts[position] = min(*steps, cuts.get(position, steps[0]))
        return cuts


def _points_to_check(
    points: _Points, by_name: dict[str, _Series]
) -> Iterator[tuple[str, int, int]]:
    """Yield names, steps and ends. If no series begins or goes back, yield each one's last only."""
    if points.steps == sorted(points.steps):
        last_steps = dict(zip(points.names, points.steps, strict=True))
        if all(name in by_name and by_name[name].step <= points.steps[0] for name in last_steps):
            return ((name, step, points.ends[-1]) for name, step in last_steps.items())
    return zip(points.names, points.steps, points.ends, strict=True)


def _points_of(batch: Batch, mapping: TagMapping) -> _Points:
    match batch.record:
        case None:
            return _Points(mapping.prefix, batch.tags, batch.steps, batch.ends)
        case Table() as table:
            return _Points(mapping.prefix, [table.tag], [table.step], [batch.end])
        case Log() as log:
            names = list(log.values)
            group = _WITHOUT_STEP if log.is_stepless else _WITH_STEP
            return _Points(group, names, [log.step] * len(names), [batch.end] * len(names))
    return _Points("", [], [], [])


def in_step_order(
    sources: Sequence[tuple[Iterator[Batch], RowBuilder]],
) -> Iterator[tuple[Batch, RowBuilder]]:
    """Merge the batches of several writers by step, so that a rebuilt run has one row per step.

    A batch is split where another source has an earlier step. In a tie, the first source wins.
    """
    heap: list[tuple[float, int, Batch]] = []  # each source's next step, number and next batch

    def push(number: int, step: float, rest: Batch | None = None) -> None:
        batches, builder = sources[number]
        if (batch := rest or next(batches, None)) is None:
            return
        # A batch that has no point on the step axis keeps the step of the batch before it.
        if isinstance(batch.record, Log | Table):
            step = batch.record.step
        elif (index := _first_point_after(batch, -math.inf, builder.mapping)) is not None:
            step = batch.steps[index]
        heapq.heappush(heap, (step, number, batch))

    for number in range(len(sources)):
        push(number, -math.inf)
    while heap:
        step, number, batch = heapq.heappop(heap)
        builder = sources[number][1]
        rest = None
        if heap and (index := _first_point_after(batch, heap[0][0], builder.mapping)):
            batch, rest = batch.split_before(index)
        push(number, step, rest)
        yield batch, builder


def _first_point_after(batch: Batch, step: float, mapping: TagMapping) -> int | None:
    """Return the index of the batch's first point on the step axis that has a higher step."""
    for index, point_step in enumerate(batch.steps):
        if point_step > step and mapping.counts_iterations(batch.tags[index]):
            return index
    return None
