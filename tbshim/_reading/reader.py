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
from tbshim._folder.journal_file import JournalIndex, JournalReader, lines_of
from tbshim._folder.record_kinds import LiveJournals, Send, WriterEnds
from tbshim._reading.journal_stream import JournalStream, ReadMode, first_files
from tbshim._reading.plain_files import PlainFiles
from tbshim._reading.run_streams import Cursor, RunStreams, Stream
from tbshim._rows.branches import Attempt, Branches, in_step_order
from tbshim._rows.row_builder import PendingRows, RowBuilder
from tbshim._rows.source_ranges import SentRanges, SourceRange
from tbshim._rows.tag_mapping import TagMapping
from tbshim._runs.jobs import RunJobs


@dataclass
class _OpenStream:
    """A stream that is being read."""

    cursor: Cursor
    builder: RowBuilder
    read_at_poll: int | None = None  # see `RunStreams.poll_count`
    is_exhausted: bool = False  # it has been read to its end, and cannot grow
    has_content: bool = False


class RunReader:
    """Reads streams in the order of time, and adds what `sent` does not cover to `pending`."""

    def __init__(self, streams: RunStreams, sent: SentRanges, pending: PendingRows) -> None:
        self.pending = pending
        self._streams = streams
        self._sent = sent
        self._open: dict[Stream, _OpenStream] = {}
        self._merged: Iterator[tuple[Batch, RowBuilder]] | None = None
        self._cut_at = streams.record.streams.cut_at
        for name, position in self._cut_at.items():  # what a rewind has cut off is never sent
            sent.add_range(name, position, sys.maxsize, sent.current_backfill)

    def read(self) -> Iterator[Batch]:
        """Yield each new batch, after building its rows.

        The caller may stop between any two batches. The next call continues from there.
        """
        if self._merged is None:
            streams = self._streams.all()
            self._merged = itertools.chain(self._by_step(streams), self._by_time(streams))
        for batch, builder in self._merged:
            try:
                builder.add(batch)
            except Exception as error:  # a retry would fail too, and block all later batches
                where = f"{self._streams.folder}: entry {batch.start} of log {batch.stream}"
                problem = f"{where} is skipped: {describe_error(error)}"
                self._streams.on_problem(f"{problem}. Please report this as a bug in tbshim")
            yield batch
        self._merged = None

    def tag_mappings(self) -> list[TagMapping]:
        """Return the mappings of the streams from which something has been read."""
        return [stream.builder.mapping for stream in self._with_content()]

    def axes(self) -> set[str]:
        """Return the names under which a row may hold an x value."""
        return {axis for mapping in self.tag_mappings() for axis in mapping.axes.values()}

    def skipped(self) -> Counter[str]:
        """Return how many of the points that were read are left out of W&B, by tag."""
        return sum((stream.builder.skipped for stream in self._with_content()), Counter[str]())

    def thinned_tags(self) -> set[str]:
        return {tag for stream in self._open.values() for tag in stream.builder.thinned_tags}

    def pop_unassigned(self, is_end: bool) -> list[SourceRange]:
        """Remove and return the positions that have been read and belong to no row.

        Until `is_end`, streams that may grow are left out: a later row will cover their positions.
        """
        done = [stream for stream in self._with_content() if is_end or stream.is_exhausted]
        return [part for stream in done for part in stream.builder.pop_unassigned()]

    def _with_content(self) -> list[_OpenStream]:
        return [stream for stream in self._open.values() if stream.has_content]

    def _by_step(self, streams: list[Stream]) -> Iterator[tuple[Batch, RowBuilder]]:
        """Yield the batches that `tbshim rebuild` has yet to send, in the order of steps."""
        record = self._streams.record
        ends = record.streams.rebuilt_to
        if self._open or record.keeps_all_branches or not ends:
            return
        may_lack_last_points = self._sent.thinned and not record.is_rebuild_done
        gaps = (self._sent.unsent(name, 0, end) for name, end in ends.items())
        if not (may_lack_last_points or any(gaps)):
            return
        branches = self._streams.branches or find_branches(self._streams, ends)
        self._streams.branches = branches
        sources = []
        for stream in filter(self._streams.is_rebuilt, streams):
            opened = self._open_stream(stream, ReadMode.FOR_REBUILD)
            opened.has_content = True
            for batches in opened.cursor.new_batches_by_writer():
                kept = _kept_by_rebuild(batches, branches, opened.builder.mapping)
                sources.append((kept, opened.builder))
        yield from in_step_order(sources)

    def _by_time(self, streams: list[Stream]) -> Iterator[tuple[Batch, RowBuilder]]:
        unread = [stream for stream in streams if not self._open_stream(stream).is_exhausted]
        yield from heapq.merge(*map(self._new_batches, unread), key=lambda item: item[0].time)

    def _open_stream(self, stream: Stream, mode: ReadMode = ReadMode.AS_LOGGED) -> _OpenStream:
        """Return a stream's cursor and row builder, which the first call creates."""
        if stream not in self._open:
            cursor = self._streams.cursor(stream, self._sent, mode)
            mapping = functools.partial(self._streams.tag_mapping, stream)
            # An offline job's media files are in wandb's offline folder, with their rows.
            has_media_files = stream.own or stream.spec.settings.mode != "offline"
            run_id = self._streams.record.wandb_id if has_media_files else None
            builder = RowBuilder(mapping, self._sent, self.pending, cursor.thinner_for, run_id)
            self._open[stream] = _OpenStream(cursor, builder)
        return self._open[stream]

    def _new_batches(self, stream: Stream) -> Iterator[tuple[Batch, RowBuilder]]:
        """Yield a stream's new batches. If it has ended, complete its last rows."""
        may_grow, had_writer = stream.may_grow, stream.has_writer  # as they were before reading
        opened = self._open[stream]
        # The streams of other processes are read only once for each scan of the folder.
        if stream.own is None and opened.read_at_poll == self._streams.poll_count:
            return
        opened.read_at_poll = self._streams.poll_count
        for batch in opened.cursor.new_batches():
            opened.has_content |= batch.end > batch.start
            if batch.start < self._cut_at.get(batch.stream, sys.maxsize):
                yield batch, opened.builder
        if not had_writer:
            for name in opened.cursor.names() - self._cut_at.keys():
                opened.has_content |= opened.builder.add_last_points(name)
        if not may_grow:
            opened.is_exhausted = True
            if opened.has_content:
                self.pending.rows.close_all()


class PointCount(NamedTuple):
    """The points that an empty run would get, by name; and those that it would not, by tag."""

    sent: Counter[str]
    skipped: Counter[str]


def count_points(streams: RunStreams) -> PointCount:
    """Count the points of a run by building every row, without sending any."""
    reader = RunReader(streams, SentRanges(streams.current_backfill), PendingRows())
    rows = reader.pending.rows
    sent: Counter[str] = Counter()
    for _ in reader.read():
        sent.update(name for row in rows.pop_complete() for name in row.values)
    rows.close_all()
    sent.update(name for row in rows.pop_complete() for name in row.values)
    for axis in reader.axes():  # x values are not points
        del sent[axis]
    return PointCount(sent, reader.skipped())


class Unsent(NamedTuple):
    """The points that some sent ranges do not cover."""

    points: int
    oldest: float | None  # when the first of them was recorded
    thinned: int  # further points, which `every=N` leaves out


def find_unsent(streams: RunStreams, sent: SentRanges, only_oldest: bool = False) -> Unsent:
    """Count the points that `sent` does not cover. With `only_oldest`, stop at the first."""
    reader = RunReader(streams, sent, PendingRows())
    rows = reader.pending.rows
    found = SentRanges()
    oldest = None

    def count_complete_rows() -> bool:
        complete = rows.pop_complete()
        axes = reader.axes() if complete else set()
        for row in complete:
            row.count_repeats(axes)
            found.add(row.sources)
        return bool(complete)

    for batch in reader.read():
        # A row of `wandb.log(step=...)` is not due before the next step, however long that takes.
        is_due = rows.has_any() and batch.stream not in reader.pending.waiting_streams
        if (count_complete_rows() or is_due) and oldest is None:
            oldest = batch.time
            if only_oldest:
                break
    rows.close_all()
    count_complete_rows()
    return Unsent(found.points, oldest, found.thinned_points)


def has_unread_positions(streams: RunStreams, sent: SentRanges) -> bool:
    """Return whether the streams hold any point or record that `sent` does not cover."""
    reader = RunReader(streams, sent, PendingRows())
    if any(sent.unsent(batch.stream, batch.start, batch.end) for batch in reader.read()):
        return True
    return reader.pending.rows.has_any()  # the last points of a thinned stream


def unthinned_batches(
    streams: RunStreams, chosen: list[Stream]
) -> Iterator[tuple[Batch, TagMapping]]:
    """Yield all batches of the chosen streams, one stream after the other, without thinning."""
    for stream in chosen:
        mapping = streams.tag_mapping(stream, streams.current_backfill)
        cursor = streams.cursor(stream, SentRanges(streams.current_backfill), ReadMode.ALL)
        for batch in heapq.merge(*cursor.new_batches_by_writer(), key=attrgetter("time")):
            yield batch, mapping


def find_branches(
    streams: RunStreams,
    ends: Mapping[str, int] | None = None,
    on_batch: Callable[[Batch], None] = lambda batch: None,
) -> Branches:
    """Read the streams to find where training went back; with `ends`, only up to those."""
    chosen = [stream for stream in streams.all() if ends is None or streams.is_rebuilt(stream)]
    branches = branches_for(streams, ends)
    for batch, mapping in unthinned_batches(streams, chosen):
        on_batch(batch)
        end = batch.end if ends is None else ends.get(batch.stream, 0)
        if batch.end <= end:
            branches.add(batch, mapping)
        elif batch.start < end:  # the stream has grown since the rebuild
            branches.add(batch.with_only([e <= end for e in batch.ends]), mapping)
    return branches


def branches_for(streams: RunStreams, ends: Mapping[str, int] | None = None) -> Branches:
    """Return a `Branches` that knows the run's jobs, and has not seen their points yet."""
    journals = streams.journals()
    by_name = {stream.name: stream for stream in journals.values()}
    names = _source_names(streams)
    facts = [stream for job in streams.jobs().jobs for stream in job.streams if stream.key in names]
    jobs = RunJobs(s for s in facts if ends is None or not ends.keys().isdisjoint(names[s.key]))
    trainers = set(jobs.trainers())
    purge_steps = _purge_steps(streams)
    attempts = []
    for job in jobs.jobs:
        attempt = Attempt(job in trainers)
        for stream in job.streams:
            attempt.streams |= dict.fromkeys(names[stream.key], stream.owner)
        first = job.streams[0].key
        if first in journals:
            attempt.purge_step = purge_steps.get(writer_of_stream(first))
            attempt.live_at_start = _live_at_start(journals[first], by_name)
        else:
            attempt.purge_step = purge_steps.get(writer_of_file(first) or first)
        attempts.append(attempt)
    return Branches(attempts, None if jobs.main_restarts() else jobs.main_series)


def _source_names(streams: RunStreams) -> dict[str, list[str]]:
    """Map the key of each stream's facts to the names that its points have in source ranges."""
    names = {key: [stream.name] for key, stream in streams.journals().items()}
    for plain in (stream for stream in streams.all() if isinstance(stream, PlainFiles)):
        firsts = first_files(plain.names)
        for file, name in plain.names.items():
            writer = writer_of_file(file)
            key = writer if writer and writer in names else firsts[file]
            names.setdefault(key, []).append(name)
    return names


def _purge_steps(streams: RunStreams) -> dict[str, int]:
    """Return each `purge_step` that was given, by tbshim writer or by plain event file."""
    paths: dict[str, Path] = streams.event_paths()
    for key, stream in streams.journals().items():
        if "/" in key:  # it is written in another folder
            paths |= {name: stream.event_path(name) for name in stream.index.described_bytes}
    steps = {}
    for file, path in paths.items():
        if "/" in file and not writer_of_file(file):
            continue
        # torch and tensorboardX write the step as an event before the file's first summary.
        for event in itertools.islice(events_in(path), MAX_HEADER_EVENTS):
            is_purge = event.session_log.status == SessionLog.START
            if is_purge:
                steps[writer_of_file(file) or file] = int(event.step)
            if is_purge or event.HasField("summary"):
                break
    return steps


def _live_at_start(stream: JournalStream, others: Mapping[str, JournalStream]) -> dict[str, int]:
    """Return the positions that other live streams had reached when this stream began."""
    first_records = (line.record for line in itertools.islice(lines_of(stream.path), 2))
    sizes = next((r.values for r in first_records if isinstance(r, LiveJournals)), {})
    return {
        name: _position_at(others[name].path, size)
        for name, size in sizes.items()
        if name in others and size < others[name].index.place.offset
    }


def _position_at(journal: Path, size: int) -> int:
    """Return the position that a journal had reached when it had this size."""
    reader = JournalReader(JournalIndex(), journal, lambda problem: None, None)
    earlier = itertools.takewhile(lambda line: reader.place.offset < size, reader.new_lines())
    return max((line.end for line in earlier), default=0)


def _kept_by_rebuild(
    batches: Iterator[Batch], branches: Branches, mapping: TagMapping
) -> Iterator[Batch]:
    """Yield one writer's batches without its abandoned branches, then a batch for its end."""
    batch = None
    for batch in batches:
        if isinstance(batch.record, Send):  # other writers may have more for the open rows
            yield dataclasses.replace(batch, record=None)
        else:
            yield branches.without_replaced(batch, mapping)
    if batch:
        yield Batch(batch.stream, batch.end, batch.end, batch.time, WriterEnds())
