"""The one reader of a run's streams. Uploading, verifying and counting all go through it."""

import dataclasses
import functools
import heapq
import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tbshim._base.reporter import describe
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.record_kinds import Send, WriterEnds
from tbshim._upload.read.branch_search import find_branches
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.read.stream import Cursor, Reading, Stream
from tbshim._upload.rows.branches import Branches
from tbshim._upload.rows.grouping import Row
from tbshim._upload.rows.row_builder import PendingRows, RowBuilder
from tbshim._upload.rows.sent_ranges import SentRanges
from tbshim._upload.rows.stamps import Span
from tbshim._upload.rows.step_order import Source, in_step_order
from tbshim._upload.rows.tag_mapping import TagMapping


@dataclass
class _OpenStream:
    """A stream that is being read."""

    cursor: Cursor
    builder: RowBuilder
    read_at_look: int | None = None  # see `RunStreams.looks`
    is_read_whole: bool = False
    has_content: bool = False


class _NextBatch(NamedTuple):
    """A batch, and the builder of its stream."""

    batch: Batch
    builder: RowBuilder


class RunReader:
    """Reads streams in the order of time, and adds what `sent` does not cover to `pending`."""

    def __init__(self, streams: RunStreams, sent: SentRanges, pending: PendingRows) -> None:
        self.pending = pending
        self._streams = streams
        self._sent = sent
        self._open: dict[Stream, _OpenStream] = {}
        self._merged: Iterator[_NextBatch] | None = None
        self._cut_at = streams.record.streams.cut_at
        for name, position in self._cut_at.items():  # what a rewind has cut off stays out
            sent.add_range(name, position, sys.maxsize, sent.current_pass)

    def read(self) -> Iterator[Batch]:
        """Yield each new batch, after building its rows.

        The caller may stop between any two batches. The next call goes on from there.
        """
        if self._merged is None:
            streams = self._streams.all()
            self._merged = itertools.chain(self._rebuilt_part(streams), self._by_time(streams))
        for batch, builder in self._merged:
            try:
                builder.add(batch)
            except Exception as error:  # it would fail again each time, and hold up all the rest
                place = f"{self._streams.folder}: position {batch.start} of stream {batch.stream}"
                self._streams.on_problem(f"{place} is skipped: {describe(error)}")
            yield batch
        self._merged = None

    def tag_mappings(self) -> list[TagMapping]:
        """Return the mappings of the streams of which a point has been read."""
        return [opened.builder.mapping for opened in self._open.values() if opened.has_content]

    def axes(self) -> set[str]:
        """Return the names under which a row may hold an x value."""
        return {axis for mapping in self.tag_mappings() for axis in mapping.axes.values()}

    def skipped(self) -> Counter[str]:
        """Return how many of the points that were read are left out of W&B, by tag."""
        return sum(
            (stream.builder.skipped for stream in self._open.values() if stream.has_content),
            Counter[str](),
        )

    def thinned_tags(self) -> set[str]:
        return {tag for stream in self._open.values() for tag in stream.builder.thinned_tags}

    def take_unassigned(self, is_end: bool) -> list[Span]:
        """Remove and return the positions that have been read and that no row answers for.

        Before the end, only those of the streams that nothing more will come from.
        """
        done = [opened for opened in self._open.values() if is_end or opened.is_read_whole]
        return [span for s in done if s.has_content for span in s.builder.take_unassigned()]

    def _rebuilt_part(self, streams: list[Stream]) -> Iterator[_NextBatch]:
        """Yield what `tbshim rebuild` has yet to send, in the order of steps."""
        ends = self._streams.record.streams.rebuilt_to
        if self._open or self._streams.record.rebuild.keeps_all_branches:
            return
        may_lack_last_points = self._sent.thinned and not self._streams.record.rebuild.is_done
        is_unsent = (self._sent.unsent(name, 0, end) for name, end in ends.items())
        if not (ends and (may_lack_last_points or any(is_unsent))):
            return
        branches = self._streams.branches or find_branches(self._streams, ends)
        self._streams.branches = branches
        sources: list[Source[RowBuilder]] = []
        for stream in filter(self._streams.is_rebuilt, streams):
            opened = self._opened(stream, Reading.FOR_REBUILD)
            opened.has_content = True
            mapping = opened.builder.mapping
            for batches in opened.cursor.new_batches_apart():
                kept = _kept_by_rebuild(batches, branches, mapping)
                sources.append(Source(len(sources), kept, mapping, opened.builder))
        yield from itertools.starmap(_NextBatch, in_step_order(sources))

    def _by_time(self, streams: list[Stream]) -> Iterator[_NextBatch]:
        unread = [stream for stream in streams if not self._opened(stream).is_read_whole]
        by_stream = [self._new_batches(stream) for stream in unread]
        yield from heapq.merge(*by_stream, key=lambda item: item.batch.time)

    def _opened(self, stream: Stream, reading: Reading = Reading.AS_LOGGED) -> _OpenStream:
        if stream not in self._open:
            cursor = self._streams.cursor(stream, self._sent, reading)
            mapping_in_pass = functools.partial(self._streams.tag_mapping, stream)
            # The files of an offline job's media are in its offline part, which has their rows too.
            has_files = stream.own or stream.spec.settings.mode != "offline"
            run_id = self._streams.record.wandb_id if has_files else None
            builder = RowBuilder(
                mapping_in_pass, self._sent, self.pending, cursor.thinner_for, run_id
            )
            self._open[stream] = _OpenStream(cursor, builder)
        return self._open[stream]

    def _new_batches(self, stream: Stream) -> Iterator[_NextBatch]:
        may_grow = self._streams.may_grow(stream)
        has_lost_writer = not self._streams.may_have_writer(stream)
        opened = self._opened(stream)
        # The streams of others are read only as often as the host looks at the folder.
        is_due = stream.own is not None or opened.read_at_look != self._streams.looks
        if not is_due:
            return
        opened.read_at_look = self._streams.looks
        for batch in opened.cursor.new_batches():
            opened.has_content |= batch.end > batch.start
            if batch.start < self._cut_at.get(batch.stream, sys.maxsize):
                yield _NextBatch(batch, opened.builder)
        if has_lost_writer:
            for name in opened.cursor.names() - self._cut_at.keys():
                opened.has_content |= opened.builder.add_last_points(name)
        if not may_grow:  # nothing more will come for its last rows
            opened.is_read_whole = True
            if opened.has_content:
                self.pending.rows.close_all()


def _kept_by_rebuild(
    batches: Iterator[Batch], branches: Branches, mapping: TagMapping
) -> Iterator[Batch]:
    batch = None
    for batch in batches:
        if isinstance(batch.record, Send):  # others may have more for that row
            yield dataclasses.replace(batch, record=None)
        else:
            yield branches.without_replaced(batch, mapping)
    if batch:
        yield Batch(batch.stream, batch.end, batch.end, batch.time, WriterEnds())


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
    for axis in reader.axes():  # its values are where points are, and no points
        del sent[axis]
    return PointCount(sent, reader.skipped())


class Unsent(NamedTuple):
    """The points that some sent ranges do not cover."""

    points: int
    oldest: float | None  # when the first of them was recorded
    thinned: int  # further points, which are left out


def find_unsent(streams: RunStreams, sent: SentRanges, only_oldest: bool = False) -> Unsent:
    """Count the points that `sent` does not cover. With `only_oldest`, stop at the first."""
    reader = RunReader(streams, sent, PendingRows())
    rows = reader.pending.rows
    found = SentRanges()
    oldest = None
    for batch in reader.read():
        complete = rows.take_complete()
        # A row of `wandb.log(step=...)` is not due before the next step, however long that takes.
        is_due = rows.has_any() and batch.stream not in reader.pending.waiting_streams
        if oldest is None and (complete or is_due):
            oldest = batch.time
            if only_oldest:
                break
        _add_stamps(complete, reader, found)
    rows.close_all()
    _add_stamps(rows.take_complete(), reader, found)
    return Unsent(found.points, oldest, found.thinned_points)


def has_unread_positions(streams: RunStreams, sent: SentRanges) -> bool:
    """Return whether the streams hold anything that `sent` does not cover, be it no point."""
    reader = RunReader(streams, sent, PendingRows())
    if any(sent.unsent(batch.stream, batch.start, batch.end) for batch in reader.read()):
        return True
    return reader.pending.rows.has_any()  # the last points of a thinned stream


def _add_stamps(rows: list[Row], reader: RunReader, total: SentRanges) -> None:
    axes = reader.axes() if rows else set()
    for row in rows:
        row.count_repeats(axes)
        total.add(row.stamp)
