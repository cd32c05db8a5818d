"""Reads the batches of a stream: its journal's records, and the events that those name."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tbshim._base.records import Point
from tbshim._folder import journal_file
from tbshim._folder.batches import Batch, Thinner, ThinningState
from tbshim._folder.event_encoding import read_simple_scalars
from tbshim._folder.event_files import (
    fingerprint_of,
    is_plain_stream,
    plain_stream_name,
    read_events,
)
from tbshim._folder.event_points import EventConverter
from tbshim._folder.journal_file import JournalIndex, JournalLine, lines_of
from tbshim._folder.record_kinds import Events
from tbshim._reading.journal_stream import EVENTS_DELAY_SECONDS, JournalStream, ReadMode
from tbshim._rows.source_ranges import SentRanges


class JournalCursor:
    """See `Cursor`. It starts where the stored index ends, if all before that has been sent.

    A thinner must see every point after that, so with `every` above 1 none is left out.
    Nothing is read while the stream `is_held`.
    """

    def __init__(
        self,
        stream: JournalStream,
        sent: SentRanges,
        every: int,
        read_mode: ReadMode,
        is_held: Callable[[], bool],
    ) -> None:
        self._stream = stream
        self._sent = sent
        self._every = every
        self._is_held = is_held
        self._is_as_logged = read_mode is ReadMode.AS_LOGGED
        start = self._start()
        self._thinning = start.thinning or ThinningState(every, sent.current_backfill)
        self._position = start.end
        self._journal = start.reader(stream.path, stream.on_problem, stream.folders)
        self._earlier_summary = start.summary_lines()
        self._bytes_passed_over = sum(start.described_bytes.values())
        self._converter = EventConverter(self._report_bad_value)
        self._names_in_bytes: dict[Path, str] = {}
        self._corrupt_lines = 0  # that have been made up for
        self._missing_since: dict[str, float] = {}  # by event file

    def new_batches(self) -> Iterator[Batch]:
        if self._bytes_passed_over:  # for the progress bar
            yield Batch(self._stream.name, 0, 0, time=0, file_bytes=self._bytes_passed_over)
            self._bytes_passed_over = 0
        while self._earlier_summary:  # the summary is written again at each connection
            line = self._earlier_summary.pop(0)
            yield Batch(self._stream.name, line.position, line.end, line.time, line.record)
        for line in self._journal.new_lines():
            if line.position > self._position and self._journal.corrupt_lines > self._corrupt_lines:
                yield self._batch_of_hole(line)
                self._position = line.position
                self._corrupt_lines = self._journal.corrupt_lines
            if line.position < self._position or line.end == line.position:
                continue
            if line.end > self._stream.end:  # else its spec would lack what came before this line
                self._stream.refresh()
            if self._is_held():
                return
            if isinstance(line.record, Events):
                batch = self._batch_of_events(line, line.record)
            else:
                batch = Batch(self._stream.name, line.position, line.end, line.time, line.record)
            if batch is None:
                return
            self._position = line.end
            yield batch

    def new_batches_by_writer(self) -> list[Iterator[Batch]]:
        return [self.new_batches()]

    def names(self) -> set[str]:
        return {self._stream.name}

    def thinner_for(self, name: str) -> Thinner | None:
        if self._every == 1:
            return None
        if not self._is_as_logged:
            return Thinner(self._thinning)
        return Thinner(self._thinning, self._stream.thinning_snapshots.append, self._value_at)

    def _value_at(self, tag: str, position: int) -> Any:
        """This reads the journal from its start. It is needed once in a stream, if at all."""
        for line in lines_of(self._stream.path, self._stream.folders):
            if isinstance(line.record, Events) and line.position <= position < line.end:
                batch = self._batch_of_events(line, line.record)
                return batch and dict(zip(batch.tags, batch.values, strict=True)).get(tag)
        return None

    def _start(self) -> JournalIndex:
        stream, sent = self._stream, self._sent
        if (
            self._every == 1
            and stream.index.is_over
            and not sent.unsent(stream.name, 0, stream.end)
        ):
            return stream.index
        stored = stream.stored_index()
        thinning = stored.thinning and (stored.thinning.every, stored.thinning.backfill)
        fits = self._is_as_logged and thinning == (self._every, sent.current_backfill)
        if (self._every == 1 or fits) and not sent.unsent(stream.name, 0, stored.end):
            return stored
        return JournalIndex()

    def _batch_of_hole(self, next_line: JournalLine) -> Batch:
        """Return the points of the positions that corrupt lines had, from the event files alone.

        Those lines may have had other records too, so each event takes the next of their positions.
        """
        batch = Batch(self._stream.name, self._position, self._position, next_line.time)
        events = self._stream.events_between(self._position, next_line.position)
        for subfolder, event in sorted(events, key=lambda item: item[1].wall_time):
            if points := self._converter.points(event, subfolder):
                points = [point for point in points if not isinstance(point.value, dict)]
                batch.add_event(points, event, min(batch.end + 1, next_line.position))
        batch.end = next_line.position
        return batch

    def _batch_of_events(self, line: JournalLine, place: Events) -> Batch | None:
        """Return None if the events that the line names have yet to be written."""
        batch = Batch(self._stream.name, line.position, line.position, line.time)
        batch.file_bytes = place.end - place.start
        if self._every == 1 and not self._sent.unsent(batch.stream, line.position, line.end):
            return batch
        may_come = self._stream.may_grow and line.event_file not in self._stream.index.given_up
        try:
            self._find_and_read_events(line, place, batch)
        except FileNotFoundError:  # it is deleted, or its writer has not got to it
            since = self._missing_since.setdefault(line.event_file, time.monotonic())
            may_come &= time.monotonic() < since + EVENTS_DELAY_SECONDS
        except OSError as error:
            self._stream.on_problem(str(error))
            may_come = False
        return None if batch.end < line.end and may_come else batch

    def _find_and_read_events(self, line: JournalLine, place: Events, batch: Batch) -> None:
        path = self._stream.event_path(line.event_file)
        try:
            self._read_events(path, line, place, batch)
        except FileNotFoundError:
            moved = next(filter(Path.exists, self._stream.folders.locations_of(path)), None)
            if moved is None:
                raise
            self._read_events(moved, line, place, batch)

    def _read_events(self, path: Path, line: JournalLine, place: Events, batch: Batch) -> None:
        subfolder = place.subfolder or os.path.dirname(line.event_file)
        # The journal has redacted texts. None means that a point is left out.
        replacements = {(index, tag): value for index, tag, value in place.replacements}
        # A copy of the folder may have been synced before its journal had arrived.
        in_bytes = self._name_in_bytes(path)
        is_partly_sent = self._sent.overlaps(in_bytes, place.start, place.end)
        scalars = None
        if not (replacements or subfolder or is_partly_sent):
            scalars = read_simple_scalars(path, place.start, place.end, place.count)
        if scalars:
            batch.tags = scalars.tags
            batch.values = self._exact_values(place, scalars.values)
            batch.steps = scalars.steps
            batch.walltimes = scalars.walltimes
            batch.ends = list(range(line.position + 1, line.end + 1))
            batch.end = line.end
            return
        events = list(read_events(path, place.start, place.end, self._stream.on_problem))
        by_event = [self._converter.points(e.event, subfolder) if e.event else [] for e in events]
        exact = []
        if place.remainders or place.integers or place.exact:
            rounded = [points[0].value if points else 0.0 for points in by_event]
            exact = self._exact_values(place, rounded + [0.0] * (place.count - len(rounded)))
        for index, (stored, points) in enumerate(zip(events, by_event, strict=True)):
            if exact:
                points = [Point(point.tag, exact[index]) for point in points]
            if replacements:
                points = [
                    Point(tag, replacements.get((index, tag), value)) for tag, value in points
                ]
                points = [point for point in points if point.value is not None]
            if is_partly_sent and self._sent.has(in_bytes, stored.start):
                points = self._not_sent_plain(points, in_bytes)
            batch.add_event(points, stored.event, batch.end + 1)

    def _exact_values(self, place: Events, rounded: list[float]) -> list[int | float]:
        """If the line's part of them is damaged, the event file's values count."""
        packed = journal_file.ExactValues(place.remainders, place.integers, place.exact)
        try:
            return journal_file.unpack_exact_values(packed, rounded)
        except (ValueError, OverflowError) as error:
            self._stream.on_problem(f"{self._stream.path}: values are rounded to float32: {error}")
            return list(rounded)

    def _name_in_bytes(self, path: Path) -> str:
        """Return what stamps call an event file that was sent without its journal, if any was."""
        if path not in self._names_in_bytes:
            is_worth_a_look = any(map(is_plain_stream, self._sent.ranges))
            fingerprint = fingerprint_of(path) if is_worth_a_look else ""
            if fingerprint is None:  # it has yet to be written
                return ""
            self._names_in_bytes[path] = plain_stream_name(fingerprint)
        return self._names_in_bytes[path]

    def _not_sent_plain(self, points: list[Point], in_bytes: str) -> list[Point]:
        if not self._sent.has(in_bytes, 0):  # past a short journal, whose settings were known
            return []
        return [point for point in points if not self._stream.was_sent_plain(point.tag)]

    def _report_bad_value(self, problem: str) -> None:
        self._stream.on_problem(f"{self._stream.path.parent}: {problem}")
