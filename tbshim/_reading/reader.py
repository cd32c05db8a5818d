"""Reads a run's streams into rows, to upload, verify, count or rebuild them."""

import dataclasses
import functools
import heapq
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import SessionLog

from tbshim._base.reporter import describe_error
from tbshim._folder.batches import Batch
from tbshim._folder.event_files import MAX_HEADER_EVENTS, events_in, writer_of_file
from tbshim._folder.formats import writer_of_stream
from tbshim._folder.journal_file import JournalIndex, lines_of
from tbshim._folder.record_kinds import LiveJournals, Send, WriterEnds
from tbshim._reading.journal_stream import Cursor, JournalStream, ReadMode, Stream, first_files
from tbshim._reading.plain_files import PlainFiles
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.branches import Attempt, Branches, StepSource, in_step_order
from tbshim._rows.grouping import Row
from tbshim._rows.row_builder import PendingRows, RowBuilder
from tbshim._rows.source_ranges import SentRanges, SourceRange
from tbshim._rows.tag_mapping import TagMapping
from tbshim._runs.jobs import RunJobs

# Reads a run's streams once, to find where training has gone back.


def find_branches(
    streams: RunStreams,
    ends: Mapping[str, int] | None = None,
    on_batch: Callable[[Batch], None] = lambda batch: None,
) -> Branches:
    """Return the cuts of all streams; with `ends`, of what they held at an earlier rebuild."""
    chosen = [stream for stream in streams.all() if ends is None or streams.is_rebuilt(stream)]
    branches = branches_for(streams, ends)
    for batch, mapping in whole_batches(streams, chosen):
        on_batch(batch)
        end = batch.end if ends is None else ends.get(batch.stream, 0)
        if batch.end <= end:
            branches.add(batch, mapping)
        elif batch.start < end:  # a plain file has grown since
            branches.add(batch.with_only([e <= end for e in batch.ends]), mapping)
    return branches


def whole_batches(streams: RunStreams, chosen: list[Stream]) -> Iterator[tuple[Batch, TagMapping]]:
    """Yield all that some of a run's streams hold, one after the other, and not thinned."""
    for stream in chosen:
        mapping = streams.tag_mapping(stream, streams.current_backfill)
        cursor = streams.cursor(stream, SentRanges(streams.current_backfill), ReadMode.WHOLE)
        for batch in heapq.merge(*cursor.new_batches_by_writer(), key=attrgetter("time")):
            yield batch, mapping


def branches_for(streams: RunStreams, ends: Mapping[str, int] | None = None) -> Branches:
    """Return a `Branches` that knows the run's attempts, and has yet to see their points."""
    journals = streams.journals()
    names = _source_names(streams)
    facts = [stream for job in streams.jobs().jobs for stream in job.streams if stream.key in names]
    jobs = RunJobs(s for s in facts if ends is None or not ends.keys().isdisjoint(names[s.key]))
    trainers = set(jobs.trainers())
    purges = {
        file: _purge_in(path)
        for file, path in (streams.event_paths() | _files_of_other_folders(journals)).items()
        if "/" not in file or writer_of_file(file)
    }
    by_writer = {writer_of_file(f) or f: step for f, step in purges.items() if step is not None}
    by_name = {stream.name: stream for stream in journals.values()}
    attempts = []
    for job in jobs.jobs:
        attempt = Attempt(job in trainers)
        for stream in job.streams:
            attempt.streams |= dict.fromkeys(names[stream.key], stream.owner)
        first = job.streams[0].key
        writer = writer_of_stream(first) if first in journals else writer_of_file(first) or first
        attempt.purge_step = by_writer.get(writer)
        if first in journals:
            attempt.live_at_start = _live_at_start(journals[first], by_name)
        attempts.append(attempt)
    return Branches(attempts, None if jobs.main_restarts() else jobs.main_series)


def _files_of_other_folders(journals: Mapping[str, JournalStream]) -> dict[str, Path]:
    streams = (stream for key, stream in journals.items() if "/" in key)
    return {name: s.event_path(name) for s in streams for name in s.index.described_bytes}


def _source_names(streams: RunStreams) -> dict[str, list[str]]:
    """Return, by the key of a stream's facts, all the streams that count as it."""
    names = {key: [stream.name] for key, stream in streams.journals().items()}
    for plain in (stream for stream in streams.all() if isinstance(stream, PlainFiles)):
        firsts = first_files(plain.names)
        for file, name in plain.names.items():
            writer = writer_of_file(file)
            key = writer if writer and writer in names else firsts[file]
            names.setdefault(key, []).append(name)
    return names


def _live_at_start(stream: JournalStream, others: Mapping[str, JournalStream]) -> dict[str, int]:
    """Return how far the streams had got that were being written when this one began."""
    first_records = (line.record for line in itertools.islice(lines_of(stream.path), 2))
    sizes = next((r.values for r in first_records if isinstance(r, LiveJournals)), {})
    positions = {}
    for name, size in sizes.items():
        if (other := others.get(name)) and size < other.index.place.offset:
            positions[name] = _position_at(other.path, size)
    return positions


def _position_at(journal: Path, size: int) -> int:
    reader = JournalIndex().reader(journal, lambda problem: None)
    earlier = itertools.takewhile(lambda line: reader.place.offset < size, reader.new_lines())
    return max((line.end for line in earlier), default=0)


def _purge_in(path: Path) -> int | None:
    """The writers of torch and tensorboardX put `purge_step` at the start of their file."""
    for event in itertools.islice(events_in(path), MAX_HEADER_EVENTS):
        if event.session_log.status == SessionLog.START:
            return int(event.step)
        if event.HasField("summary"):
            break
    return None


# The one reader of a run's streams. Uploading, verifying and counting all go through it.


@dataclass
class _OpenStream:
    """A stream that is being read."""

    cursor: Cursor
    builder: RowBuilder
    read_at_poll: int | None = None  # see `RunStreams.poll_count`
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
            sent.add_range(name, position, sys.maxsize, sent.current_backfill)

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
                self._streams.on_problem(f"{place} is skipped: {describe_error(error)}")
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

    def take_unassigned(self, is_end: bool) -> list[SourceRange]:
        """Remove and return the positions that have been read and that no row answers for.

        Before the end, only those of the streams that nothing more will come from.
        """
        done = [opened for opened in self._open.values() if is_end or opened.is_read_whole]
        return [
            source_range
            for s in done
            if s.has_content
            for source_range in s.builder.take_unassigned()
        ]

    def _rebuilt_part(self, streams: list[Stream]) -> Iterator[_NextBatch]:
        """Yield what `tbshim rebuild` has yet to send, in the order of steps."""
        ends = self._streams.record.streams.rebuilt_to
        if self._open or self._streams.record.keeps_all_branches:
            return
        may_lack_last_points = self._sent.thinned and not self._streams.record.is_rebuild_done
        is_unsent = (self._sent.unsent(name, 0, end) for name, end in ends.items())
        if not (ends and (may_lack_last_points or any(is_unsent))):
            return
        branches = self._streams.branches or find_branches(self._streams, ends)
        self._streams.branches = branches
        sources: list[StepSource[RowBuilder]] = []
        for stream in filter(self._streams.is_rebuilt, streams):
            opened = self._opened(stream, ReadMode.FOR_REBUILD)
            opened.has_content = True
            mapping = opened.builder.mapping
            for batches in opened.cursor.new_batches_by_writer():
                kept = _kept_by_rebuild(batches, branches, mapping)
                sources.append(StepSource(len(sources), kept, mapping, opened.builder))
        yield from itertools.starmap(_NextBatch, in_step_order(sources))

    def _by_time(self, streams: list[Stream]) -> Iterator[_NextBatch]:
        unread = [stream for stream in streams if not self._opened(stream).is_read_whole]
        by_stream = [self._new_batches(stream) for stream in unread]
        yield from heapq.merge(*by_stream, key=lambda item: item.batch.time)

    def _opened(self, stream: Stream, read_mode: ReadMode = ReadMode.AS_LOGGED) -> _OpenStream:
        if stream not in self._open:
            cursor = self._streams.cursor(stream, self._sent, read_mode)
            mapping_for_backfill = functools.partial(self._streams.tag_mapping, stream)
            # The files of an offline job's media are in its offline part, which has their rows too.
            has_files = stream.own or stream.spec.settings.mode != "offline"
            run_id = self._streams.record.wandb_id if has_files else None
            builder = RowBuilder(
                mapping_for_backfill, self._sent, self.pending, cursor.thinner_for, run_id
            )
            self._open[stream] = _OpenStream(cursor, builder)
        return self._open[stream]

    def _new_batches(self, stream: Stream) -> Iterator[_NextBatch]:
        may_grow = self._streams.may_grow(stream)
        has_lost_writer = not self._streams.may_have_writer(stream)
        opened = self._opened(stream)
        # The streams of others are read only as often as the host looks at the folder.
        is_due = stream.own is not None or opened.read_at_poll != self._streams.poll_count
        if not is_due:
            return
        opened.read_at_poll = self._streams.poll_count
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
    reader = RunReader(streams, SentRanges(streams.current_backfill), PendingRows())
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
        _add_sources(complete, reader, found)
    rows.close_all()
    _add_sources(rows.take_complete(), reader, found)
    return Unsent(found.points, oldest, found.thinned_points)


def has_unread_positions(streams: RunStreams, sent: SentRanges) -> bool:
    """Return whether the streams hold anything that `sent` does not cover, be it no point."""
    reader = RunReader(streams, sent, PendingRows())
    if any(sent.unsent(batch.stream, batch.start, batch.end) for batch in reader.read()):
        return True
    return reader.pending.rows.has_any()  # the last points of a thinned stream


def _add_sources(rows: list[Row], reader: RunReader, total: SentRanges) -> None:
    axes = reader.axes() if rows else set()
    for row in rows:
        row.count_repeats(axes)
        total.add(row.sources)
