"""Reads a stream in batches: the records of its journal, and the events that they point to."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbshim._base.records import Point
from tbshim._folder import event_files, journal_file
from tbshim._folder.batches import Batch, Thinner, ThinningState
from tbshim._folder.event_encoding import read_simple_scalars
from tbshim._folder.event_points import EventConverter
from tbshim._folder.journal_file import JournalIndex, JournalLine
from tbshim._folder.record_kinds import Events
from tbshim._reading.journal_stream import EVENTS_DELAY_SECONDS, JournalStream, ReadMode
from tbshim._reading.plain_files import BATCH_BYTES
from tbshim._rows.source_ranges import SentRanges
from tbshim._rows.tag_mapping import TagMapping


@dataclass(eq=False)
class JournalCursor:
    """A position in a `JournalStream`, which advances as batches are read.

    It starts at the end of the stored index, if everything before that has been sent. Points that
    `sent` covers may be left out, unless the stream is thinned: a thinner must see them all.
    """

    stream: JournalStream
    sent: SentRanges
    every: int
    read_mode: ReadMode
    is_paused: Callable[[], bool]  # nothing is read while this returns True
    plain_mapping: TagMapping  # applied to any events that were synced without the journal

    def __post_init__(self) -> None:
        stream, skipped = self.stream, self._index_to_skip()
        self._thinning = skipped.thinning or ThinningState(self.every, self.sent.current_backfill)
        self._position = skipped.end
        self._journal = journal_file.JournalReader(
            skipped, stream.path, stream.on_problem, stream.folders
        )
        # The skipped part still counts for the progress bar, and each connection needs its summary.
        self._skipped_batches = list(map(self._batch_of_record, skipped.summary_lines()))
        if size := sum(skipped.described_bytes.values()):
            self._skipped_batches.insert(0, Batch(stream.name, 0, 0, time=0, file_bytes=size))
        folder = stream.path.parent
        self._converter = EventConverter(lambda problem: stream.on_problem(f"{folder}: {problem}"))
        self._plain_names: dict[Path, str] = {}
        self._missing_since: dict[str, float] = {}  # by event file

    def new_batches(self) -> Iterator[Batch]:
        """Yield the batches that have been written since the last call."""
        while self._skipped_batches:
            yield self._skipped_batches.pop(0)
        lines = self._journal.new_lines()
        if self.read_mode is ReadMode.ALL and not (self.stream.may_grow or self.sent.ranges):
            yield from self._long_batches(lines)
        else:
            yield from self._batch_per_line(lines)

    def new_batches_by_writer(self) -> list[Iterator[Batch]]:
        return [self.new_batches()]

    def names(self) -> set[str]:
        """Return the stream names that the batches have."""
        return {self.stream.name}

    def thinner_for(self, name: str) -> Thinner | None:
        """Return a new thinner for the batches of a stream name, if they are to be thinned."""
        if self.every == 1:
            return None
        if self.read_mode is not ReadMode.AS_LOGGED:
            return Thinner(self._thinning)
        return Thinner(self._thinning, self.stream.thinning_snapshots.append, self._value_at)

    def _index_to_skip(self) -> JournalIndex:
        """Return the index of the part of the journal that need not be read."""
        stream, sent = self.stream, self.sent
        is_finished = self.every == 1 and stream.index.is_over
        if is_finished and not sent.unsent(stream.name, 0, stream.end):
            return stream.index
        stored = stream.stored_index()
        thinning = stored.thinning and (stored.thinning.every, stored.thinning.backfill)
        is_as_logged = self.read_mode is ReadMode.AS_LOGGED
        can_resume = is_as_logged and thinning == (self.every, sent.current_backfill)
        if (self.every == 1 or can_resume) and not sent.unsent(stream.name, 0, stored.end):
            return stored
        return JournalIndex()

    def _long_batches(self, lines: Iterable[JournalLine]) -> Iterator[Batch]:
        """Yield neighbouring lines of scalars as one batch, which is several times as fast.

        This reads ahead, so it cannot wait for events that are still to be written.
        """
        for block, group in itertools.groupby(lines, _block_of):
            if block is None:
                yield from self._batch_per_line(group)
                continue
            neighbours = list(group)
            is_next = self._position == neighbours[0].position
            batch = None
            if is_next and neighbours[-1].end <= self.stream.end and not self.is_paused():
                with contextlib.suppress(OSError):  # reported when each line is read alone
                    batch = self._read_scalars(self.stream.event_path(block[0]), neighbours)
            if batch:
                self._position = batch.end
                yield batch
            else:
                yield from self._batch_per_line(neighbours)

    def _batch_per_line(self, lines: Iterable[JournalLine]) -> Iterator[Batch]:
        """Yield a batch for each line, and stop at the first line that has to wait."""
        for line in lines:
            if line.position > self._position and self._journal.corrupt_lines:
                yield self._batch_of_corrupt_lines(line)
                self._position = line.position
            if line.position < self._position or line.end == line.position:
                continue
            if line.end > self.stream.end:  # the spec must include all that precedes this line
                self.stream.refresh()
            if self.is_paused():
                return
            if isinstance(line.record, Events):
                batch = self._batch_of_events(line, line.record)
            else:
                batch = self._batch_of_record(line)
            if batch is None:
                return
            self._position = line.end
            yield batch

    def _batch_of_record(self, line: JournalLine) -> Batch:
        return Batch(self.stream.name, line.position, line.end, line.time, line.record)

    def _batch_of_corrupt_lines(self, next_line: JournalLine) -> Batch:
        """Return the points of the corrupt lines before a line, from the event files alone.

        The events' true positions are unknown, so each takes the next free one.
        """
        batch = Batch(self.stream.name, self._position, self._position, next_line.time)
        events = self.stream.events_between(self._position, next_line.position)
        for subfolder, event in sorted(events, key=lambda item: item[1].wall_time):
            if points := self._converter.points(event, subfolder):
                points = [point for point in points if not isinstance(point.value, dict)]
                batch.add_event(points, event, min(batch.end + 1, next_line.position))
        batch.end = next_line.position
        return batch

    def _batch_of_events(self, line: JournalLine, record: Events) -> Batch | None:
        """Return the points of a line's events, or None if those are still to be written."""
        batch = Batch(self.stream.name, line.position, line.position, line.time)
        batch.file_bytes = record.end - record.start
        if self.every == 1 and not self.sent.unsent(batch.stream, line.position, line.end):
            return batch
        may_come = self.stream.may_grow and line.event_file not in self.stream.index.given_up
        path = self.stream.event_path(line.event_file)
        try:
            try:
                batch = self._read_events(path, line, record, batch)
            except FileNotFoundError:  # its folder may have been renamed
                path = next(filter(Path.exists, self.stream.folders.locations_of(path)), path)
                batch = self._read_events(path, line, record, batch)
        except FileNotFoundError:  # it was deleted, or its writer has not created it yet
            since = self._missing_since.setdefault(line.event_file, time.monotonic())
            may_come &= time.monotonic() < since + EVENTS_DELAY_SECONDS
        except OSError as error:
            self.stream.on_problem(str(error))
            may_come = False
        return None if batch.end < line.end and may_come else batch

    def _read_events(self, path: Path, line: JournalLine, record: Events, batch: Batch) -> Batch:
        """Return the points of a line's events: in the empty `batch`, or in one like it."""
        # A copy of the folder may have been synced before the journal had arrived in it.
        plain_name = self._plain_name(path)
        is_partly_sent = self.sent.overlaps(plain_name, record.start, record.end)
        if _block_of(line) and not is_partly_sent and (scalars := self._read_scalars(path, [line])):
            return scalars
        subfolder = record.subfolder or os.path.dirname(line.event_file)
        # These are redacted texts, or None for a point that is left out.
        replacements = {(index, tag): value for index, tag, value in record.replacements}
        on_problem = self.stream.on_problem
        events = list(event_files.read_events(path, record.start, record.end, on_problem))
        by_event = [self._converter.points(e.event, subfolder) if e.event else [] for e in events]
        rounded = [points[0].value if points else 0.0 for points in by_event]
        exact = self._exact_values(record, rounded + [0.0] * (record.count - len(rounded)))
        for index, (stored, points) in enumerate(zip(events, by_event, strict=True)):
            if exact:
                points = [Point(point.tag, exact[index]) for point in points]
            if replacements:
                points = [Point(tag, replacements.get((index, tag), v)) for tag, v in points]
                points = [point for point in points if point.value is not None]
            if is_partly_sent and self.sent.has(plain_name, stored.start):
                # If only the file's end was sent so, the journal's settings applied to it.
                had_settings = not self.sent.has(plain_name, 0)
                points = [p for p in points if not (had_settings or self.plain_mapping[p.tag])]
            batch.add_event(points, stored.event, batch.end + 1)
        return batch

    def _read_scalars(self, path: Path, lines: list[JournalLine]) -> Batch | None:
        """Decode the events of neighbouring lines at once. Return None unless all are scalars."""
        records = [line.record for line in lines if isinstance(line.record, Events)]
        start, end = lines[0].position, lines[-1].end
        scalars = read_simple_scalars(path, records[0].start, records[-1].end, end - start)
        if scalars is None:
            return None
        batch = Batch(self.stream.name, start, end, lines[0].time)
        batch.tags, batch.values, batch.steps, batch.walltimes = scalars
        batch.ends = list(range(start + 1, end + 1))
        batch.file_bytes = records[-1].end - records[0].start
        for line, record in zip(lines, records, strict=True):
            part = slice(line.position - start, line.position - start + record.count)
            if exact := self._exact_values(record, batch.values[part]):
                batch.values[part] = exact
        return batch

    def _exact_values(self, record: Events, rounded: list[float]) -> list[int | float] | None:
        """Return a line's values as they were logged, or None if it has only float32 ones."""
        if not (record.remainders or record.integers or record.exact):
            return None
        try:
            return journal_file.unpack_exact_values(record, rounded)
        except (ValueError, OverflowError) as error:
            self.stream.on_problem(f"{self.stream.path}: values are rounded to float32: {error}")
            return None

    def _plain_name(self, path: Path) -> str:
        """Return the stream name that an event file has if it was sent without its journal."""
        if path not in self._plain_names:
            has_plain_streams = any(map(event_files.is_plain_stream, self.sent.ranges))
            fingerprint = event_files.fingerprint_of(path) if has_plain_streams else ""
            if fingerprint is None:  # the file is still empty
                return ""
            self._plain_names[path] = event_files.plain_stream_name(fingerprint)
        return self._plain_names[path]

    def _value_at(self, tag: str, position: int) -> Any:
        """Return a tag's value at a position. This is slow, but needed once a stream at most."""
        for line in journal_file.lines_of(self.stream.path, self.stream.folders):
            if isinstance(line.record, Events) and line.position <= position < line.end:
                batch = self._batch_of_events(line, line.record)
                return batch and dict(zip(batch.tags, batch.values, strict=True)).get(tag)
        return None


def _block_of(line: JournalLine) -> tuple[str, int] | None:
    """Return a line's event file and its block of that file, if bulk decoding suits the line."""
    record = line.record
    if not isinstance(record, Events) or record.replacements or record.subfolder:
        return None
    return None if "/" in line.event_file else (line.event_file, record.start // BATCH_BYTES)
