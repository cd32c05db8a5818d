"""Bare files: event files that no journal describes, read together as one stream.

They come from a writer whose journal is not in the folder, or from past the end of a torn journal.
A stamp knows each by its mark, and a position in it is a byte offset.
"""

import functools
import heapq
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.plain import plain_config
from tbshim._base.records import Point
from tbshim._base.reporter import Reporter
from tbshim._folder.events.convert import EventConverter
from tbshim._folder.events.file_identity import MAX_HEADER_EVENTS, is_in_bytes, stream_in_bytes
from tbshim._folder.events.file_names import writer_of_file
from tbshim._folder.events.framing import StoredEvent, read_events
from tbshim._folder.events.plain_scalars import StoredScalars, read_in_bulk
from tbshim._folder.events.plugin_names import FirstMetadata
from tbshim._folder.events.settings_filter import SettingsFilter
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.record_kinds import (
    Arguments,
    Hparams,
    JournalRecord,
    SpecRecord,
    SummaryChange,
)
from tbshim._folder.journal.run_spec import RunSpec
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._folder.journal.thinning import Thinner, ThinningState
from tbshim._folder.storage.formats import writer_of_stream
from tbshim._upload.rows.sent_ranges import SentRanges

# About 2,000 scalars: large enough to hide the cost of a batch, small enough to stop soon.
_BATCH_BYTES = 100_000
KERAS_FOLDERS = ("train", "validation")
_HPARAMS_FILE = "hparams.yaml"
_NO_EVENT = Event()


@dataclass(slots=True)
class _TimedEvent:
    """An event of one of the files, with the time by which it is merged with the others'."""

    time: float
    file: str
    stored: StoredEvent | StoredScalars


class BareFiles:
    """See `Stream`. Its spec is filled in as its events are read.

    If the files go on past a torn journal, that has `journal_end` positions.
    """

    own = None

    def __init__(
        self,
        folder: Path,
        settings: StreamSettings,
        on_problem: Callable[[str], None],
        journal_end: int = 0,
    ) -> None:
        self.journal_end = journal_end
        self.folder = folder
        self.on_problem = on_problem
        self.spec = RunSpec(settings)
        self.starts: dict[str, int] = {}  # by file: the offset from which it has no journal
        self.paths: dict[str, Path] = {}  # by file: where it is now
        self.names: dict[str, str] = {}  # by file: what stamps call it
        # Config from events that were sent before. The run may hold better values for it by now.
        self.config_sent_before: dict[str, Any] = {}
        self._hparams_file: dict[str, Any] | None = None  # None until it has been read

    def add(self, file: str, path: Path, mark: str, start: int = 0) -> None:
        self.names[file] = stream_in_bytes(mark)
        self.starts[file] = start
        self.paths[file] = path
        if self._hparams_file is None and "/" not in file and not writer_of_file(file):
            self._read_hparams_file(self.folder / _HPARAMS_FILE)

    def cursor(self, sent: SentRanges, every_for: Callable[[str], int]) -> "_BareCursor":
        return _BareCursor(self, sent, every_for)

    def without_copies(self, record: JournalRecord) -> JournalRecord:
        """Lightning repeats `hparams.yaml` in an event, flattened and partly as texts."""
        if not (isinstance(record, Hparams) and self._hparams_file):
            return record
        is_new = (name.partition("/")[0] not in self._hparams_file for name in record.values)
        return Hparams(dict(itertools.compress(record.values.items(), is_new)))

    def _read_hparams_file(self, path: Path) -> None:
        if not path.is_file():
            return
        from tbshim._folder.events.hparams_file import read_hparams  # few folders need its parser

        self._hparams_file = {}
        try:
            self._hparams_file = plain_config(read_hparams(path), None)
        except (OSError, ValueError) as error:
            self.on_problem(f"{path} is left out of the config: {error}")
        self.spec.apply(Arguments(self._hparams_file))


class _BareCursor:
    """See `Cursor`. It merges the files' events by their wall times."""

    def __init__(self, files: BareFiles, sent: SentRanges, every_for: Callable[[str], int]) -> None:
        self._every_for = every_for
        self._files = files
        self._sent = sent
        self._offsets: dict[str, int] = {}  # by file: how far it has been read
        self._filter = self._new_filter()
        # By tbshim writer: how many of these events the run got while their journal was whole. Its
        # other records took positions too, so the figure may be too high, which repeats no point.
        self._sent_by_position: Counter[str | None] = Counter()
        for stream in filterfalse(is_in_bytes, sent.ranges):
            positions = sent.end_of(stream) - files.journal_end
            self._sent_by_position[writer_of_stream(stream)] += max(0, positions)
        self._passed_over: Counter[str | None] = Counter()

    def new_batches(self) -> Iterator[Batch]:
        return self._batches_of(list(self._files.starts), self._filter)

    def new_batches_apart(self) -> list[Iterator[Batch]]:
        return [self._batches_of([file], self._new_filter()) for file in self._files.starts]

    def names(self) -> set[str]:
        return set(self._files.names.values())

    def thinner_for(self, name: str) -> Thinner | None:
        state = ThinningState(self._every_for(name), self._sent.current_pass)
        return Thinner(state) if state.every > 1 else None

    def _new_filter(self) -> SettingsFilter:
        files = self._files
        converter = EventConverter(lambda problem: files.on_problem(f"{files.folder}: {problem}"))
        return SettingsFilter(converter, Reporter())

    def _batches_of(self, files: list[str], settings: SettingsFilter) -> Iterator[Batch]:
        # The events of several files must come one by one, or a step's points would be parted.
        by_file = [self._timed_events(file, in_bulk=len(files) == 1) for file in files]
        batch = None
        subfolder = ""
        writer = None
        merged = heapq.merge(*by_file, key=attrgetter("time"))
        for item in settings.foreseeing(merged, lambda i: getattr(i.stored, "event", _NO_EVENT)):
            stored = item.stored
            name = self._files.names[item.file]
            if batch and not _continues(batch, name, stored.start):
                yield from self._with_settings(batch, settings)
                batch = None
            if batch is None:
                subfolder = os.path.dirname(item.file)
                writer = writer_of_file(item.file)
            if isinstance(stored, StoredScalars):
                batch = batch or Batch(name, stored.start, stored.start, item.time)
                _add_scalars(
                    batch, stored, functools.partial(self._points, subfolder, writer, settings)
                )
                continue
            points = self._points(subfolder, writer, settings, stored.event)
            if writer and self._passed_over[writer] < self._sent_by_position[writer]:
                self._passed_over[writer] += bool(points)
                continue
            batch = batch or Batch(name, stored.start, stored.start, item.time)
            batch.add_event(points, stored.event, stored.end)
        if batch:
            yield from self._with_settings(batch, settings)

    def _points(
        self, subfolder: str, writer: str | None, settings: SettingsFilter, event: Any
    ) -> list[Point]:
        """Return the points of an event, under the names that its author meant."""
        if writer or not subfolder:
            return settings.points_for_rows(event, subfolder)
        if subfolder in KERAS_FOLDERS:
            points = settings.points_for_rows(event, "")
            return [Point(f"{subfolder}/{tag}", value) for tag, value in points]
        points = settings.points_for_rows(event, subfolder)
        key = subfolder[: len(subfolder) // 2]
        # tensorboardX's `add_scalars(key, {key: value})`. A series that W&B has keeps its name.
        if subfolder == f"{key}/{key}" and subfolder not in self._sent.axes:
            return [Point(key if tag == subfolder else tag, value) for tag, value in points]
        return points

    def _with_settings(self, batch: Batch, settings: SettingsFilter) -> Iterator[Batch]:
        """Yield a batch, then apply the settings that were among its events."""
        batch.file_bytes = batch.end - batch.start
        yield batch
        was_sent = self._sent.has(batch.stream, batch.start)
        for record in map(self._files.without_copies, settings.take_records()):
            if isinstance(record, SummaryChange) and not was_sent:
                yield Batch(batch.stream, batch.end, batch.end, batch.time, record)
            elif isinstance(record, Arguments | Hparams) and was_sent:
                self._files.config_sent_before.update(record.values)
                self._files.spec.version += 1
            elif isinstance(record, SpecRecord):
                self._files.spec.apply(record)

    def _timed_events(self, file: str, in_bulk: bool) -> Iterator[_TimedEvent]:
        """A file's header is written after its first point was timed, so it takes that time."""
        events = self._new_events(file, in_bulk)
        header = []
        for stored in itertools.islice(events, MAX_HEADER_EVENTS):
            header.append(stored)
            if isinstance(stored, StoredScalars) or stored.event.HasField("summary"):
                break
        for stored in header:
            yield _TimedEvent(_time_of(header[-1]), file, stored)
        for stored in events:
            yield _TimedEvent(_time_of(stored), file, stored)

    def _new_events(self, file: str, in_bulk: bool) -> Iterator[StoredEvent | StoredScalars]:
        path = self._files.paths[file]
        self._offsets.setdefault(file, self._files.starts[file])
        try:
            size = path.stat().st_size
            if self._offsets[file] == 0:
                yield from self._events_up_to_first_scalar(file, size)
            gaps = self._sent.unsent(self._files.names[file], self._offsets[file], size)
            is_thinned = self._every_for(self._files.names[file]) > 1
            passes_over = self._sent_by_position[writer_of_file(file)] > 0
            read = read_in_bulk if in_bulk and not passes_over else read_events
            if is_thinned or passes_over:  # every event counts
                gaps = [range(self._offsets[file], size)]
            is_continued = self._sent.overlaps(self._files.names[file], 0, size)
            first_metadata = FirstMetadata(path) if is_continued else None
            for gap in gaps:
                for stored in read(path, gap.start, gap.stop, self._files.on_problem):
                    self._offsets[file] = stored.end
                    if isinstance(stored, StoredEvent) and stored.event is None:
                        continue
                    if isinstance(stored, StoredEvent) and first_metadata:
                        first_metadata.complete(stored.event)
                    yield stored
        except FileNotFoundError:
            pass  # it has been moved, and the next look at the folder finds it
        except OSError as error:
            self._files.on_problem(str(error))

    def _events_up_to_first_scalar(self, file: str, size: int) -> Iterator[StoredEvent]:
        """These are read even if they were sent: they hold the config, which no row has."""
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


def _continues(batch: Batch, stream: str, start: int) -> bool:
    """Return whether an offset comes right after a batch in the same file, which has room left."""
    is_next = batch.end == start and batch.stream == stream
    return is_next and batch.end - batch.start < _BATCH_BYTES


def _time_of(stored: StoredEvent | StoredScalars) -> float:
    if isinstance(stored, StoredScalars):
        return stored.scalars.walltimes[0]
    return float(stored.event.wall_time)


def _add_scalars(
    batch: Batch, stored: StoredScalars, points_of: Callable[[Any], list[Point]]
) -> None:
    """One event of each tag, its last, shows what the tag is called, or that it is no series."""
    tags, values, steps, walltimes = stored.scalars
    names = {
        tag: point.tag
        for tag, value in dict(zip(tags, values, strict=True)).items()
        for point in points_of(Event(summary={"value": [{"tag": tag, "simple_value": value}]}))
    }
    if names:  # none has one in a folder of `add_hparams`
        batch.tags += map(names.__getitem__, tags)
        batch.values += values
        batch.steps += steps
        batch.walltimes += walltimes
        batch.ends += stored.ends
    batch.end = stored.end
