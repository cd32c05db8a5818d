"""Tells which points of a folder TensorBoard no longer shows, since training has gone back.

A point replaces the earlier points of its series at its step or later, and `purge_step` does so for
every series. One reading of the folder finds these cuts, and the next leaves out what they cover.
Memory grows with the number of cuts, and by a bit for each point if steps are repeated.
"""

import bisect
import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from tbshim._base.records import Batch, JournalRecord
from tbshim._folder.file_identity import is_in_bytes
from tbshim._upload.tag_mapping import TagMapping

# What the program logs itself is apart from the writer's series, which may have the same values.
_WITH_STEP = "wandb.log with a step"
_WITHOUT_STEP = "wandb.log without a step"
# In a bare file a position is a byte, and no event is shorter than this.
_MIN_EVENT_BYTES = 16


class _Cut(NamedTuple):
    """From here back, the points at `step` or later are replaced."""

    step: int
    stream: str
    position: int  # in that stream
    positions: dict[str, int]  # how far the others had got

    def covers(self, stream: str, end: int) -> bool:
        """Return whether the point that ends at this position came before the cut."""
        if stream == self.stream:
            return end <= self.position
        return end <= self.positions.get(stream, 0)


@dataclass(slots=True)
class _Series:
    """A series' latest point in the first reading, and its cuts, whose steps ascend."""

    step: float = -math.inf
    stream: str = ""
    end: int = 0
    shares_position: bool = False  # with points of other series
    points: int = 0  # counted only if its steps are iterations
    cuts: list[_Cut] = field(default_factory=list)

    def add_cut(self, cut: _Cut) -> None:
        while self.cuts and self.cuts[-1].step >= cut.step:  # the new one covers all that it did
            self.cuts.pop()
        self.cuts.append(cut)

    def lowest_replaced_step(self, stream: str, end: int) -> float:
        first = bisect.bisect_left(self.cuts, True, key=lambda cut: cut.covers(stream, end))
        if first == len(self.cuts):
            return math.inf
        return self.cuts[first].step


class _Points(NamedTuple):
    """The points of a batch or of a journal record, as columns."""

    group: str  # series of the same name in different groups are different series
    names: list[str]
    steps: list[int]
    ends: list[int]


@dataclass
class Tally:
    """What the second reading has met so far, in points by name.

    `left_over` and `out_of_order` are what users may not expect. For them, training is taken to
    have gone back wherever the series with the most points did.
    """

    dropped: Counter[str] = field(default_factory=Counter)
    left_over: Counter[str] = field(default_factory=Counter)  # kept, though from an old branch
    out_of_order: Counter[str] = field(default_factory=Counter)  # dropped, though training went on


class Branches:
    """Call `note` and `note_purge` in the order of time; after that, `without_replaced`."""

    def __init__(self) -> None:
        self.ends: dict[str, int] = {}  # how far each stream was read
        self.tally = Tally()
        self._tallied_until: dict[str, int] = {}  # by stream, since a retry reads some again
        self._series: dict[str, dict[str, _Series]] = defaultdict(lambda: defaultdict(_Series))
        self._purges = _Series()
        self._training = _Series()  # the one with the most points
        # The points whose series came again at the very same step. That may be most of them.
        self._repeated: dict[str, bytearray] = defaultdict(bytearray)  # a bit for each position
        self._repeated_among_others: dict[str, set[tuple[int, str]]] = defaultdict(set)
        self._iteration: dict[str, float] = {}  # by stream, in the second reading

    def note(self, batch: Batch, mapping: TagMapping) -> None:
        stream = batch.stream
        points = _points_of(batch, mapping)
        series_by_name = self._series[points.group]
        shares_position = len(set(points.ends)) < len(points.ends)
        positions = None
        for name, step, end in zip(points.names, points.steps, points.ends, strict=True):
            series = series_by_name[name]
            if step == series.step and points.group != _WITHOUT_STEP:
                self._note_repeated(name, series)
            # A process that has logged no step yet says nothing of where training stands.
            elif step < series.step and (step or points.group != _WITHOUT_STEP):
                positions = positions or dict(self.ends)
                series.add_cut(_Cut(step, stream, end - 1, positions))
            series.step = step
            series.stream = stream
            series.end = end
            series.shares_position = shares_position
        for tag, count in Counter(batch.tags).items():
            if mapping.counts_iterations(tag):
                series_by_name[tag].points += count
                self._training = max(self._training, series_by_name[tag], key=lambda s: s.points)
        self.ends[stream] = max(batch.end, self.ends.get(stream, 0))

    def note_purge(self, step: int) -> None:
        self._purges.add_cut(_Cut(step, "", 0, dict(self.ends)))

    def without_replaced(self, batch: Batch, mapping: TagMapping) -> Batch:
        """Return the batch less its replaced points. It keeps its positions."""
        points = _points_of(batch, mapping)
        is_kept = list(self._which_are_kept(batch, points, mapping))
        if batch.end > self._tallied_until.get(batch.stream, 0):
            self._tallied_until[batch.stream] = batch.end
            self._add_to_tally(batch, points, is_kept, mapping)
        if all(is_kept):
            return batch
        if batch.record is None:
            return batch.with_only(is_kept)
        record = None
        if batch.record.topic == "log":
            values = dict(itertools.compress(batch.record.data["values"].items(), is_kept))
            record = JournalRecord("log", batch.record.data | {"values": values})
        return dataclasses.replace(batch, record=record)

    def _which_are_kept(self, batch: Batch, points: _Points, mapping: TagMapping) -> Iterator[bool]:
        stream = batch.stream
        series_by_name = self._series[points.group]
        # No later point of the batch is covered by more cuts than its first.
        lowest = {
            name: series_by_name[name].lowest_replaced_step(stream, batch.start + 1)
            for name in set(points.names)
        }
        purged_from = self._purges.lowest_replaced_step(stream, batch.start + 1)
        has_repeats = stream in self._repeated or stream in self._repeated_among_others
        iteration = self._iteration.get(stream, -math.inf)
        for name, step, end in zip(points.names, points.steps, points.ends, strict=True):
            if purged_from < math.inf and (batch.record or mapping.counts_iterations(name)):
                iteration = step
                self._iteration[stream] = step
            series = series_by_name[name]
            is_cut = step >= lowest[name] and step >= series.lowest_replaced_step(stream, end)
            is_repeated = has_repeats and self._is_repeated(stream, end, name)
            yield not (is_cut or is_repeated or iteration >= purged_from)

    def _add_to_tally(
        self, batch: Batch, points: _Points, is_kept: list[bool], mapping: TagMapping
    ) -> None:
        stream = batch.stream
        gone_back_to = self._training.lowest_replaced_step(stream, batch.start + 1)
        if all(is_kept) and max(points.steps, default=0) < gone_back_to:
            return
        names = {tag: mapping.name_of(tag) for tag in set(points.names)}
        judged = {tag for tag in set(batch.tags) if mapping.counts_iterations(tag) and mapping[tag]}
        purged_from = self._purges.lowest_replaced_step(stream, batch.start + 1)
        columns = zip(points.names, points.steps, points.ends, is_kept, strict=True)
        for tag, step, end, kept in columns:
            if not kept:
                self.tally.dropped[names[tag]] += 1
            if tag not in judged or step >= purged_from:
                continue
            is_of_old_branch = step >= self._training.lowest_replaced_step(stream, end)
            if kept and is_of_old_branch:
                self.tally.left_over[names[tag]] += 1
            if kept or is_of_old_branch:
                continue
            # Not at the very same step, where the later point is a correction.
            if step > self._series[points.group][tag].lowest_replaced_step(stream, end):
                self.tally.out_of_order[names[tag]] += 1

    def _note_repeated(self, name: str, series: _Series) -> None:
        if series.shares_position:
            self._repeated_among_others[series.stream].add((series.end, name))
            return
        bits = self._repeated[series.stream]
        byte, bit = _place_of_bit(series.stream, series.end)
        bits.extend(bytes(max(0, byte + 1 - len(bits))))
        bits[byte] |= 1 << bit

    def _is_repeated(self, stream: str, end: int, name: str) -> bool:
        bits = self._repeated[stream]
        byte, bit = _place_of_bit(stream, end)
        if byte < len(bits) and bits[byte] & 1 << bit:
            return True
        return (end, name) in self._repeated_among_others[stream]


def _points_of(batch: Batch, mapping: TagMapping) -> _Points:
    if batch.record is None:
        return _Points(mapping.prefix, batch.tags, batch.steps, batch.ends)
    topic, data = batch.record
    if topic == "table":
        return _Points(mapping.prefix, [data["tag"]], [data["step"]], [batch.end])
    if topic != "log":
        return _Points("", [], [], [])
    group = _WITH_STEP
    if data["joins"]:
        group = _WITHOUT_STEP
    names = list(data["values"])
    return _Points(group, names, [data["step"]] * len(names), [batch.end] * len(names))


def _place_of_bit(stream: str, end: int) -> tuple[int, int]:
    if is_in_bytes(stream):
        end //= _MIN_EVENT_BYTES
    return divmod(end, 8)
