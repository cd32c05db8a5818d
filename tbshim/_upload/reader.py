"""The one reader of a run's streams. Uploading, verifying and counting all go through it."""

import dataclasses
import functools
import heapq
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tbshim._base.records import Batch
from tbshim._upload.branch_search import find_branches
from tbshim._upload.branches import Branches
from tbshim._upload.row_builder import PendingRows, RowBuilder
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges, Span
from tbshim._upload.step_order import Source, in_step_order
from tbshim._upload.stream import Cursor, Stream
from tbshim._upload.tag_mapping import TagMapping


@dataclass
class _OpenStream:
    """A stream that is being read."""

    cursor: Cursor
    builder: RowBuilder
    read_at_look: int | None = None  # see `RunStreams.looks`
    is_read_whole: bool = False


class _NextBatch(NamedTuple):
    """A batch, and the builder of its stream."""

    batch: Batch
    builder: RowBuilder


class RunReader:
    """Reads streams in the order of time, and adds what `sent` does not cover to `pending`.

    `wanted` chooses among the run's streams.
    """

    def __init__(
        self,
        streams: RunStreams,
        sent: SentRanges,
        pending: PendingRows,
        wanted: Callable[[Stream], bool] = lambda stream: True,
    ) -> None:
        self.pending = pending
        self._streams = streams
        self._sent = sent
        self._wanted = wanted
        self._open: dict[Stream, _OpenStream] = {}
        self._merged: Iterator[_NextBatch] | None = None
        self._cut_at = streams.record.streams.cut_at
        for name, position in self._cut_at.items():  # what a rewind has cut off stays out
            sent.add_span(Span(name, position, sys.maxsize), sent.current_pass)

    def read(self) -> Iterator[Batch]:
        """Yield each new batch, after building its rows.

        The caller may stop between any two batches. The next call goes on from there.
        """
        if self._merged is None:
            streams = list(filter(self._wanted, self._streams.all()))
            self._merged = itertools.chain(self._rebuilt_part(streams), self._by_time(streams))
        for batch, builder in self._merged:
            builder.add(batch)
            yield batch
        self._merged = None

    def tag_mappings(self) -> list[TagMapping]:
        return [stream.builder.mapping for stream in self._open.values()]

    def skipped(self) -> Counter[str]:
        """Return how many of the points that were read are left out of W&B, by tag."""
        return sum((stream.builder.skipped for stream in self._open.values()), Counter[str]())

    def take_unassigned(self) -> list[Span]:
        """Remove and return the positions that have been read and that no row answers for."""
        return [span for stream in self._open.values() for span in stream.builder.take_unassigned()]

    def _rebuilt_part(self, streams: list[Stream]) -> Iterator[_NextBatch]:
        """Yield what `tbshim rebuild` has yet to send, in the order of steps."""
        rebuild = self._streams.record.rebuild
        is_unsent = any(self._sent.unsent(name, 0, end) for name, end in rebuild.ends.items())
        if self._open or rebuild.keeps_all_branches or not is_unsent:
            return
        branches = self._streams.branches or find_branches(self._streams, rebuild.ends)
        self._streams.branches = branches
        sources: list[Source[RowBuilder]] = []
        for stream in filter(self._streams.is_rebuilt, streams):
            opened = self._opened(stream)
            mapping = opened.builder.mapping
            for batches in opened.cursor.new_batches_apart():
                kept = _kept_by_rebuild(batches, branches, mapping)
                sources.append(Source(len(sources), kept, mapping, opened.builder))
        yield from itertools.starmap(_NextBatch, in_step_order(sources))

    def _by_time(self, streams: list[Stream]) -> Iterator[_NextBatch]:
        by_stream = [self._new_batches(stream) for stream in streams]
        yield from heapq.merge(*by_stream, key=lambda item: item.batch.time)

    def _opened(self, stream: Stream) -> _OpenStream:
        if stream not in self._open:
            mapping_in_pass = functools.partial(self._streams.tag_mapping, stream)
            builder = RowBuilder(mapping_in_pass, self._sent, self.pending)
            self._open[stream] = _OpenStream(stream.cursor(self._sent), builder)
        return self._open[stream]

    def _new_batches(self, stream: Stream) -> Iterator[_NextBatch]:
        may_grow = self._streams.may_grow(stream)
        opened = self._opened(stream)
        # The disk is read only as often as the host looks at the folder.
        is_due = stream.cache is not None or opened.read_at_look != self._streams.looks
        if opened.is_read_whole or not is_due:
            return
        opened.read_at_look = self._streams.looks
        for batch in opened.cursor.new_batches():
            if batch.start < self._cut_at.get(batch.stream, sys.maxsize):
                yield _NextBatch(batch, opened.builder)
        if not may_grow:  # nothing more will come for its last rows
            opened.is_read_whole = True
            self.pending.rows.close_all()


def _kept_by_rebuild(
    batches: Iterator[Batch], branches: Branches, mapping: TagMapping
) -> Iterator[Batch]:
    for batch in batches:
        if batch.record and batch.record.topic == "send":  # others may have more for that row
            yield dataclasses.replace(batch, record=None)
        else:
            yield branches.without_replaced(batch, mapping)


class PointCount(NamedTuple):
    """The points that an empty run would get, by name; and those that it would not, by tag."""

    sent: Counter[str]
    skipped: Counter[str]


def count_points(streams: RunStreams) -> PointCount:
    """Build every row, without sending any."""
    reader = RunReader(streams, SentRanges(streams.current_pass), PendingRows())
    rows = reader.pending.rows
    sent: Counter[str] = Counter()
    for _ in reader.read():
        sent.update(name for row in rows.take_complete() for name in row.values)
    rows.close_all()
    sent.update(name for row in rows.take_complete() for name in row.values)
    for mapping in reader.tag_mappings():
        for axis in mapping.axes.values():  # its values are where points are, and no points
            del sent[axis]
    return PointCount(sent, reader.skipped())
