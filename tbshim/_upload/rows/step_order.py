"""Merges streams by step, so that a rebuilt run has one row for each, whenever it was logged."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.record_kinds import Log, Table
from tbshim._upload.rows.tag_mapping import TagMapping

_Owner = TypeVar("_Owner")


@dataclass(order=True)
class Source(Generic[_Owner]):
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


def in_step_order(sources: list[Source[_Owner]]) -> Iterator[tuple[Batch, _Owner]]:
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
