"""Bare files: event files that no journal describes, read together as one stream.

They come from another library's writer, from format 1, or from past the end of a torn journal.
The ledger knows each by the path at which it was first seen, and a position in it is a byte offset.
"""

import heapq
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

from tbshim._base.records import Batch
from tbshim._base.reporter import Reporter
from tbshim._folder.convert import EventConverter
from tbshim._folder.file_identity import MAX_HEADER_EVENTS
from tbshim._folder.framing import StoredEvent, read_events
from tbshim._folder.run_spec import RunSpec
from tbshim._folder.settings_filter import SettingsFilter
from tbshim._upload.sent_ranges import SentRanges

# About 2,000 scalars: large enough to hide the cost of a batch, small enough to stop soon.
_BATCH_BYTES = 100_000


@dataclass(slots=True)
class _TimedEvent:
    """An event of one of the files, with the time by which it is merged with the others'."""

    time: float
    file: str
    stored: StoredEvent


class BareFiles:
    """See `Stream`. Its spec is filled in as its events are read."""

    cache = None

    def __init__(
        self, folder: Path, settings: dict[str, Any], on_problem: Callable[[str], None]
    ) -> None:
        self.folder = folder
        self.on_problem = on_problem
        self.spec = RunSpec(settings)
        self.starts: dict[str, int] = {}  # by file: the offset from which it has no journal
        self.paths: dict[str, Path] = {}  # by file: where it is now
        # Config from events that were sent before. The run may hold better values for it by now.
        self.config_sent_before: dict[str, Any] = {}

    def add(self, file: str, path: Path, start: int = 0) -> None:
        self.starts[file] = start
        self.paths[file] = path

    def cursor(self, sent: SentRanges) -> "_BareCursor":
        return _BareCursor(self, sent)


class _BareCursor:
    """See `Cursor`. It merges the files' events by their wall times."""

    def __init__(self, files: BareFiles, sent: SentRanges) -> None:
        self._files = files
        self._sent = sent
        self._offsets: dict[str, int] = {}  # by file: how far it has been read
        self._filter = self._new_filter()

    def new_batches(self) -> Iterator[Batch]:
        return self._batches_of(list(self._files.starts), self._filter)

    def new_batches_apart(self) -> list[Iterator[Batch]]:
        return [self._batches_of([file], self._new_filter()) for file in self._files.starts]

    def _new_filter(self) -> SettingsFilter:
        files = self._files
        converter = EventConverter(lambda problem: files.on_problem(f"{files.folder}: {problem}"))
        return SettingsFilter(converter, Reporter())

    def _batches_of(self, files: list[str], settings: SettingsFilter) -> Iterator[Batch]:
        by_file = [self._timed_events(file) for file in files]
        batch = None
        subfolder = ""
        for item in heapq.merge(*by_file, key=attrgetter("time")):
            stored = item.stored
            if batch and not _continues(batch, item):
                yield from self._with_settings(batch, settings)
                batch = None
            if batch is None:
                batch = Batch(item.file, stored.start, stored.start, item.time)
                subfolder = os.path.dirname(item.file)
            points = settings.points_for_rows(stored.event, subfolder)
            batch.add_event(points, stored.event, stored.end)
        if batch:
            yield from self._with_settings(batch, settings)

    def _with_settings(self, batch: Batch, settings: SettingsFilter) -> Iterator[Batch]:
        """Yield a batch, then apply the settings that were among its events."""
        batch.file_bytes = batch.end - batch.start
        yield batch
        was_sent = self._sent.has(batch.stream, batch.start)
        for record in settings.take_records():
            if record.topic == "summary":
                if not was_sent:
                    yield Batch(batch.stream, batch.end, batch.end, batch.time, record)
            elif was_sent and record.topic != "trials":
                self._files.config_sent_before.update(record.data)
                self._files.spec.version += 1
            else:
                self._files.spec.apply(record)

    def _timed_events(self, file: str) -> Iterator[_TimedEvent]:
        """A file's header is written after its first point was timed, so it takes that time."""
        events = self._new_events(file)
        header = []
        for stored in itertools.islice(events, MAX_HEADER_EVENTS):
            header.append(stored)
            if stored.event.HasField("summary"):
                break
        for stored in header:
            yield _TimedEvent(header[-1].event.wall_time, file, stored)
        for stored in events:
            yield _TimedEvent(stored.event.wall_time, file, stored)

    def _new_events(self, file: str) -> Iterator[StoredEvent]:
        path = self._files.paths[file]
        self._offsets.setdefault(file, self._files.starts[file])
        try:
            size = path.stat().st_size
            if self._offsets[file] == 0:
                yield from self._events_up_to_first_scalar(file, size)
            for gap in self._sent.unsent(file, self._offsets[file], size):
                for stored in read_events(path, gap.start, gap.stop, self._files.on_problem):
                    self._offsets[file] = stored.end
                    if stored.event is not None:
                        yield stored
        except FileNotFoundError:
            pass  # it has been moved, and the next look at the folder finds it
        except OSError as error:
            self._files.on_problem(str(error))

    def _events_up_to_first_scalar(self, file: str, size: int) -> Iterator[StoredEvent]:
        """These are read even if they were sent: they hold the config, which no ledger records."""
        converter = EventConverter(lambda problem: None)
        is_trial = False  # then its metrics are needed too, for the table of trials
        for stored in read_events(self._files.paths[file], 0, size, lambda problem: None):
            if stored.event is None:
                return
            self._offsets[file] = stored.end
            yield stored
            kinds = {type(point.value) for point in converter.points(stored.event)}
            is_trial |= dict in kinds and "/" in file
            if float in kinds and not is_trial:
                return


def _continues(batch: Batch, item: _TimedEvent) -> bool:
    """Return whether an event comes right after a batch in the same file, and still fits in it."""
    is_next = batch.end == item.stored.start and batch.stream == item.file
    return is_next and batch.end - batch.start < _BATCH_BYTES
