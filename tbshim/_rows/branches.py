"""For a rebuild: finds the points that training went back on, and merges streams by step."""

import bisect
import dataclasses
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import msgspec

from tbshim._folder.batches import Batch
from tbshim._folder.record_kinds import Log, Table
from tbshim._rows.tag_mapping import TagMapping

# Tells which points of a run are of a branch that training has left.
#
# Where a restart of the trainer goes back to a step, or `purge_step` says so, all that was logged
# before it is cut there. Within one attempt, a series that goes back replaces its own points,
# unless it goes back to its first step, as a batch number does. One reading of the folder finds
# these cuts, and the next leaves out what they cover.

# What the script logs itself is apart from the writer's series, which may have the same values.
_WITH_STEP = "wandb.log with a step"
_WITHOUT_STEP = "wandb.log without a step"


@dataclass(eq=False)
class Attempt:
    """One job of the run."""

    is_trainer: bool
    streams: dict[str, str] = field(default_factory=dict)  # their processes, by names in stamps
    purge_step: int | None = None
    live_at_start: dict[str, int] = field(default_factory=dict)  # how far those streams had got
    first_step: int | None = None  # of the main series
    highest_step: float = -math.inf


class _Cut(NamedTuple):
    """Up to a position of a stream, the points at `step` or later are replaced."""

    position: float
    step: int


class _OwnCut(NamedTuple):
    """A series has gone back within an attempt, which may have several streams."""

    step: int
    positions: dict[str, int]  # how far each had got


@dataclass(slots=True)
class _Series:
    """A series' latest step in the first reading, and its cuts, whose steps ascend."""

    first_step: int  # in the whole run
    step: float = -math.inf
    restarts: bool = False
    cuts: list[_OwnCut] = field(default_factory=list)

    def add_cut(self, cut: _OwnCut) -> None:
        self.restarts |= cut.step <= self.first_step
        while self.cuts and (self.restarts or self.cuts[-1].step >= cut.step):
            self.cuts.pop()  # the new one covers all that it did
        if not self.restarts:
            self.cuts.append(cut)

    def is_replaced(self, stream: str, end: int, step: int) -> bool:
        first = bisect.bisect_left(self.cuts, True, key=lambda c: end <= c.positions.get(stream, 0))
        return first < len(self.cuts) and step >= self.cuts[first].step


class _Points(NamedTuple):
    """The points of a batch or of a journal record, as columns."""

    group: str  # series of the same name in different groups are different series
    names: list[str]
    steps: list[int]
    ends: list[int]


class Branches:
    """Call `add` with each stream's batches in their order; after that, `without_replaced`.

    `attempts` come oldest first, and `main` is the run's main series, unless that restarts within a
    job.
    """

    def __init__(self, attempts: list[Attempt], main: str | None) -> None:
        self.ends: dict[str, int] = {}  # how far each stream was read
        self.dropped: Counter[str] = Counter()  # what the second reading has met so far, by name
        self._attempts = attempts
        self._main = main
        self._attempt_of = {stream: attempt for attempt in attempts for stream in attempt.streams}
        self._series: dict[tuple[str, str], dict[str, _Series]] = defaultdict(dict)
        self._ends_by_process: dict[str, dict[str, int]] = defaultdict(dict)
        self._first_steps: dict[tuple[str, str], int] = {}  # by group and name, in any attempt
        self._restarts: list[int | None] | None = None  # by attempt: the step that it goes back to
        self._cuts: dict[str, list[_Cut]] = {}  # by stream
        self._counted_until: dict[str, int] = {}  # by stream, since a retry reads some again
        self._iteration: dict[str, float] = {}  # by stream, in the second reading

    def add(self, batch: Batch, mapping: TagMapping) -> None:
        stream = batch.stream
        self.ends[stream] = max(batch.end, self.ends.get(stream, 0))
        attempt = self._attempt_of.get(stream)
        if attempt is None or not attempt.is_trainer:
            return
        points = _points_of(batch, mapping)
        process = attempt.streams[stream]
        ends = self._ends_by_process[process]
        by_name = self._series[process, points.group]
        for name, step, end in _points_that_tell(points, by_name):
            if (series := by_name.get(name)) is None:
                first_step = self._first_steps.setdefault((points.group, name), step)
                series = by_name[name] = _Series(first_step)
            # A process that has logged no step yet says nothing of where training stands.
            if step < series.step and (step or points.group != _WITHOUT_STEP):
                series.add_cut(_OwnCut(step, ends | {stream: end - 1}))
            series.step = step
        ends[stream] = self.ends[stream]
        self._note_main_steps(attempt, points, mapping)

    def without_replaced(self, batch: Batch, mapping: TagMapping) -> Batch:
        """Return the batch less its replaced points. It keeps its positions."""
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

    def _note_main_steps(self, attempt: Attempt, points: _Points, mapping: TagMapping) -> None:
        if self._main is None or not self._main.startswith(mapping.prefix):
            return
        main = self._main.removeprefix(mapping.prefix)
        steps = [s for name, s in zip(points.names, points.steps, strict=True) if name == main]
        if steps and points.group != _WITHOUT_STEP:
            attempt.first_step = steps[0] if attempt.first_step is None else attempt.first_step
            attempt.highest_step = max(attempt.highest_step, *steps)

    def _which_are_kept(self, batch: Batch, points: _Points, mapping: TagMapping) -> Iterator[bool]:
        """Yield whether each point is kept; or nothing, if no cut touches the batch."""
        stream = batch.stream
        attempt = self._attempt_of.get(stream)
        by_name = self._series[attempt.streams[stream], points.group] if attempt else {}
        own_cuts = {name: s for name in set(points.names) if (s := by_name.get(name)) and s.cuts}
        cuts = [cut for cut in self._cuts_of(stream) if cut.position > batch.start]
        if not (own_cuts or cuts):
            return
        lowest = min((cut.step for cut in cuts), default=math.inf)
        for name, step, end in zip(points.names, points.steps, points.ends, strict=True):
            # A point on another x-axis belongs to the iteration that was logged before it.
            iteration = self._iteration.get(stream, -math.inf)
            if batch.record or mapping.counts_iterations(name):
                iteration = step
                if self._main in (None, mapping.prefix + name) or not (
                    attempt and attempt.is_trainer
                ):
                    self._iteration[stream] = step
            is_cut = iteration >= lowest and any(
                end <= cut.position and iteration >= cut.step for cut in cuts
            )
            yield not (
                is_cut or (name in own_cuts and own_cuts[name].is_replaced(stream, end, step))
            )

    def _cuts_of(self, stream: str) -> list[_Cut]:
        if stream not in self._cuts:
            self._restarts = self._restarts or list(_restart_steps(self._attempts))
            lowest: dict[float, int] = {}  # by position
            is_later = False
            for attempt, step in zip(self._attempts, self._restarts, strict=True):
                position = attempt.live_at_start.get(stream, math.inf if is_later else 0)
                if stream in attempt.streams:
                    is_later = True
                elif step is not None and position:
                    lowest[position] = min(step, lowest.get(position, step))
            self._cuts[stream] = list(itertools.starmap(_Cut, lowest.items()))
        return self._cuts[stream]


def _restart_steps(attempts: list[Attempt]) -> Iterator[int | None]:
    """Yield the step to which each attempt goes back, if it does."""
    reached = -math.inf
    for attempt in attempts:
        steps = [] if attempt.purge_step is None else [attempt.purge_step]
        if attempt.first_step is not None and attempt.first_step <= reached:
            steps.append(attempt.first_step)
        yield min(steps, default=None)
        reached = max(reached, attempt.highest_step)


def _points_that_tell(
    points: _Points, by_name: dict[str, _Series]
) -> Iterator[tuple[str, int, int]]:
    """Yield names, steps and ends. If no series begins or goes back, the last of each will do."""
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


# Merges streams by step, so that a rebuilt run has one row for each, whenever it was logged.

_Owner = TypeVar("_Owner")


@dataclass(order=True)
class StepSource(Generic[_Owner]):
    """Batches in their own order. Sources are compared by the step of the next one."""

    step: float = field(default=-math.inf, init=False)
    rank: int  # at the same step, the lower goes first
    batches: Iterator[Batch] = field(compare=False)
    mapping: TagMapping = field(compare=False)
    owner: _Owner = field(compare=False)
    next_batch: Batch | None = field(default=None, init=False, compare=False)

    def move_to(self, batch: Batch | None) -> None:
        """A batch that has no point on the step axis belongs to the step before it."""
        self.next_batch = batch
        if batch and isinstance(batch.record, Log | Table):
            self.step = batch.record.step
        elif batch and (index := self.first_point_after(batch, -math.inf)) is not None:
            self.step = batch.steps[index]

    def first_point_after(self, batch: Batch, step: float) -> int | None:
        for index, own_step in enumerate(batch.steps):
            if own_step > step and self.mapping.counts_iterations(batch.tags[index]):
                return index
        return None


def in_step_order(sources: list[StepSource[_Owner]]) -> Iterator[tuple[Batch, _Owner]]:
    """Yield all batches, cut where another source has an earlier step, each with its owner."""
    for source in sources:
        source.move_to(next(source.batches, None))
    waiting = sorted(source for source in sources if source.next_batch)
    while waiting:
        source = heapq.heappop(waiting)
        batch = source.next_batch
        if batch is None:
            continue
        if waiting and (index := source.first_point_after(batch, waiting[0].step)):
            batch, rest = batch.split_before(index)
            source.move_to(rest or next(source.batches, None))
        else:
            source.move_to(next(source.batches, None))
        heapq.heappush(waiting, source)
        yield batch, source.owner
