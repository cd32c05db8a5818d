"""Finds the event files below a folder, and reads the plain ones, which have no journal.

A plain event file comes from another library, or its journal is missing or too short. Its stream
name is made from its fingerprint, and its positions are byte offsets.
"""

import contextlib
import fnmatch
import functools
import heapq
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, filterfalse, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.plain_data import plain_config
from tbshim._base.records import Point, scalars_folder
from tbshim._base.reporter import Reporter
from tbshim._folder import event_files, formats, journal_file
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import Batch, Thinner, ThinningState
from tbshim._folder.event_encoding import StoredScalars, read_in_bulk
from tbshim._folder.event_files import StoredEvent, read_events, stream_of_file, writer_of_file
from tbshim._folder.event_points import EventConverter, SettingsFilter
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.series import SeriesTracker
from tbshim._rows.source_ranges import SentRanges
from tbshim._rows.tag_mapping import SPARE_STEP_AXIS, STEP_AXIS, step_of
from tbshim._runs.jobs import RunJobs, StreamFacts, find_divergences
from tbshim._runs.registry import UnreadableRegistry, registry_for

# About 2,000 scalars: large enough to hide the cost of a batch, small enough to stop soon.
BATCH_BYTES = 100_000
KERAS_FOLDERS = ("train", "validation")
_HPARAMS_FILE = "hparams.yaml"
_HPARAMS_PREFIX = "_hparams_/"
_HPARAMS_EXPERIMENT = "_hparams_/experiment"
_NO_EVENT = Event()
_MAX_FIRST_TAGS = 2000  # more than Megatron has arguments
_SAMPLED_EVENTS = 20_000  # a few hundred steps of Megatron's
_SAMPLED_BYTES = 32 * _SAMPLED_EVENTS  # no event is smaller
_LAST_BYTES = 8192  # a step or two of Megatron's

# Tags, values and steps.
_Columns = tuple[list[str], list[float], list[int]]
_TagTest = Callable[[str], bool]
_PathTest = Callable[[Path], bool]
_KnownStreams = Callable[[Path], set[str]]  # `_known_streams`, with a cache


@dataclass(eq=False)
class PlainFiles:
    """Plain event files that are read as one stream, whose `spec` grows as they are read."""

    folder: Path
    settings: kinds.StreamSettings
    on_problem: Callable[[str], None]
    journal_end: int = 0  # if they continue a journal that is too short, its last position

    def __post_init__(self) -> None:
        self.spec = kinds.RunSpec(self.settings)
        self.own = None  # this and the next two are as in `JournalStream`
        self.may_grow = self.has_writer = False
        self.starts: dict[str, int] = {}  # by file: the offset from which it has no journal
        self.paths: dict[str, Path] = {}  # by file: where it is now
        self.names: dict[str, str] = {}  # by file: its stream name in source ranges
        # Config from events that were sent before. The run may have newer values by now.
        self.config_sent_before: dict[str, Any] = {}
        self._hparams_file: dict[str, Any] | None = None  # None until it has been read

    def add(self, file: str, path: Path, fingerprint: str, start: int = 0) -> None:
        """Add a file to the stream, or update its path."""
        self.names[file] = event_files.plain_stream_name(fingerprint)
        self.starts[file] = start
        self.paths[file] = path
        if self._hparams_file is None and "/" not in file and not writer_of_file(file):
            self._read_hparams_file(self.folder / _HPARAMS_FILE)

    def apply_settings(self, record: kinds.SpecRecord, was_sent: bool) -> None:
        """Add settings that were found among the events to the spec."""
        if isinstance(record, kinds.Hparams) and (known := self._hparams_file):
            # Lightning repeats `hparams.yaml` in an event, flattened and partly as text.
            new = {k: v for k, v in record.values.items() if k.partition("/")[0] not in known}
            record = kinds.Hparams(new)
        if isinstance(record, kinds.Arguments | kinds.Hparams) and was_sent:
            self.config_sent_before.update(record.values)
            self.spec.version += 1
        else:
            self.spec.apply(record)

    def _read_hparams_file(self, path: Path) -> None:
        if not path.is_file():
            return
        from tbshim._settings.settings_file import read_hparams  # few folders need its parser

        self._hparams_file = {}
        try:
            self._hparams_file = plain_config(read_hparams(path), None)
        except (OSError, ValueError) as error:
            self.on_problem(f"{path} is left out of the config: {error}")
        self.spec.apply(kinds.Arguments(self._hparams_file))


@dataclass(slots=True)
class _TimedEvent:
    """An event or a block of scalars, with the time by which several files are merged."""

    time: float
    file: str
    stored: StoredEvent | StoredScalars


class PlainCursor:
    """Reads `PlainFiles`, merged by wall time. Its methods are those of `JournalCursor`."""

    def __init__(self, files: PlainFiles, sent: SentRanges, every: Callable[[str], int]) -> None:
        self._files = files
        self._sent = sent
        self._every_for = every  # returns the `every=N` of a stream name
        self._offsets: dict[str, int] = {}  # by file: how far it has been read
        self._filter = self._new_filter()
        # By tbshim writer: how many of its events were sent before its journal was damaged.
        # Other records took positions too, so this may be too high; then no point is repeated.
        self._events_to_skip: Counter[str | None] = Counter()
        for stream in filterfalse(event_files.is_plain_stream, sent.ranges):
            positions = sent.end_of(stream) - files.journal_end
            self._events_to_skip[formats.writer_of_stream(stream)] += max(0, positions)
        self._skipped: Counter[str | None] = Counter()

    def new_batches(self) -> Iterator[Batch]:
        return self._batches_of(list(self._files.starts), self._filter)

    def new_batches_by_writer(self) -> list[Iterator[Batch]]:
        """Return the new batches unmerged, as one iterator for each file."""
        return [self._batches_of([file], self._new_filter()) for file in self._files.starts]

    def names(self) -> set[str]:
        return set(self._files.names.values())

    def thinner_for(self, name: str) -> Thinner | None:
        state = ThinningState(self._every_for(name), self._sent.current_backfill)
        return Thinner(state) if state.every > 1 else None

    def _new_filter(self) -> SettingsFilter:
        files = self._files
        converter = EventConverter(lambda problem: files.on_problem(f"{files.folder}: {problem}"))
        return SettingsFilter(converter, Reporter())

    def _batches_of(self, files: list[str], settings: SettingsFilter) -> Iterator[Batch]:
        """Yield the new events of some files in the order of time, grouped into batches."""
        # Several files are merged event by event, or the points of one step would be separated.
        by_file = [self._timed_events(file, in_bulk=len(files) == 1) for file in files]
        merged = heapq.merge(*by_file, key=attrgetter("time"))
        items = settings.with_look_ahead(merged, lambda i: getattr(i.stored, "event", _NO_EVENT))
        batch = None
        for item in items:
            stored = item.stored
            name = self._files.names[item.file]
            is_next = batch is not None and batch.end == stored.start and batch.stream == name
            if batch and not (is_next and batch.end - batch.start < BATCH_BYTES):
                yield from self._end_batch(batch, settings)
                batch = None
            if batch is None:
                writer = writer_of_file(item.file)
                subfolder = os.path.dirname(item.file)
                points_of = functools.partial(self._points, subfolder, writer, settings)
            if isinstance(stored, StoredScalars):
                batch = batch or Batch(name, stored.start, stored.start, item.time)
                _add_scalars(batch, stored, points_of)
                continue
            points = points_of(stored.event)
            if writer and self._skipped[writer] < self._events_to_skip[writer]:
                self._skipped[writer] += bool(points)
                continue
            batch = batch or Batch(name, stored.start, stored.start, item.time)
            batch.add_event(points, stored.event, stored.end)
        if batch:
            yield from self._end_batch(batch, settings)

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

    def _end_batch(self, batch: Batch, settings: SettingsFilter) -> Iterator[Batch]:
        """Yield a batch, then apply the settings and summary values that were among its events."""
        batch.file_bytes = batch.end - batch.start
        yield batch
        was_sent = self._sent.has(batch.stream, batch.start)
        for record in settings.pop_records():
            if isinstance(record, kinds.SpecRecord):
                self._files.apply_settings(record, was_sent)
            elif isinstance(record, kinds.SummaryChange) and not was_sent:
                yield Batch(batch.stream, batch.end, batch.end, batch.time, record)

    def _timed_events(self, file: str, in_bulk: bool) -> Iterator[_TimedEvent]:
        """Yield a file's new events with their times."""
        events = self._new_events(file, in_bulk)
        header = []
        for stored in islice(events, event_files.MAX_HEADER_EVENTS):
            header.append(stored)
            if isinstance(stored, StoredScalars) or stored.event.HasField("summary"):
                break
        # A file's header is written after its first point was timed, so it gets that point's time.
        for stored in header:
            yield _TimedEvent(_time_of(header[-1]), file, stored)
        for stored in events:
            yield _TimedEvent(_time_of(stored), file, stored)

    def _new_events(self, file: str, in_bulk: bool) -> Iterator[StoredEvent | StoredScalars]:
        """Yield the events of a file that have been neither read nor sent."""
        path, name = self._files.paths[file], self._files.names[file]
        self._offsets.setdefault(file, self._files.starts[file])
        try:
            size = path.stat().st_size
            if self._offsets[file] == 0:
                yield from self._config_events(file, size)
            gaps = self._sent.unsent(name, self._offsets[file], size)
            must_skip = self._events_to_skip[writer_of_file(file)] > 0
            if must_skip or self._every_for(name) > 1:  # both have to count every event
                gaps = [range(self._offsets[file], size)]
            read = read_in_bulk if in_bulk and not must_skip else read_events
            is_partly_sent = self._sent.overlaps(name, 0, size)
            first_metadata = event_files.FirstMetadata(path) if is_partly_sent else None
            for gap in gaps:
                for stored in read(path, gap.start, gap.stop, self._files.on_problem):
                    self._offsets[file] = stored.end
                    if isinstance(stored, StoredEvent) and stored.event is None:
                        continue
                    if isinstance(stored, StoredEvent) and first_metadata:
                        first_metadata.complete(stored.event)
                    yield stored
        except FileNotFoundError:
            pass  # it was moved, and the next scan of the folder finds it
        except OSError as error:
            self._files.on_problem(str(error))

    def _config_events(self, file: str, size: int) -> Iterator[StoredEvent]:
        """Yield a file's events up to its first scalar, even if sent: no row holds their config."""
        converter = EventConverter(lambda problem: None)
        is_trial = False  # then its metrics are needed too, for the table of trials
        for stored in read_events(self._files.paths[file], 0, size, lambda problem: None):
            if stored.event is None:
                return
            self._offsets[file] = stored.end
            yield stored
            types = {type(point.value) for point in converter.points(stored.event)}
            is_trial |= dict in types and "/" in file
            if float in types and not is_trial:
                return


def _time_of(stored: StoredEvent | StoredScalars) -> float:
    if isinstance(stored, StoredScalars):
        return stored.scalars.walltimes[0]
    return float(stored.event.wall_time)


def _add_scalars(
    batch: Batch, stored: StoredScalars, points_of: Callable[[Any], list[Point]]
) -> None:
    """Add a block of scalars to a batch. Only each tag's last one is converted, for its name."""
    tags, values, steps, walltimes = stored.scalars
    names = {
        tag: point.tag
        for tag, value in dict(zip(tags, values, strict=True)).items()
        for point in points_of(Event(summary={"value": [{"tag": tag, "simple_value": value}]}))
    }
    if names:  # the scalars in a sub-folder of `add_hparams` are not series
        batch.tags += map(names.__getitem__, tags)
        batch.values += values
        batch.steps += steps
        batch.walltimes += walltimes
        batch.ends += stored.ends
    batch.end = stored.end


def series_in_file(path: Path, is_counted: _TagTest) -> SeriesTracker:
    """Return the series in the first part of an event file; none if it cannot be read."""
    tracker = SeriesTracker()
    for columns in _sample_scalars(path, 0, is_counted):
        tracker.add(*columns)
    return tracker


def end_of_file(path: Path, is_counted: _TagTest) -> tuple[int | None, list[str]]:
    """Return an event file's last step, and the series that have diverged. Raises OSError."""
    size = path.stat().st_size

    def last_scalars(byte_count: int) -> list[_Columns]:
        start = event_files.first_record_after(path, max(0, size - byte_count))
        return [] if start is None else list(_sample_scalars(path, start, is_counted))

    tracker = SeriesTracker()
    last = last_scalars(_LAST_BYTES)
    if not all(math.isfinite(value) for _, values, _ in last for value in values):
        if size > _SAMPLED_BYTES:
            tracker = series_in_file(path, is_counted)
        last = last_scalars(_SAMPLED_BYTES)
    for columns in last:
        tracker.add(*columns)
    not_finite = {tag: streak for tag, streak in tracker.pop_not_finite().items() if streak}
    jobs = RunJobs([StreamFacts("", "", tracker.starts, tracker.main, not_finite=not_finite)])
    return tracker.main_step, [tag for found in find_divergences(jobs) for tag in found.series]


def series_in_rows(rows: Iterable[Mapping[str, Any]]) -> SeriesTracker:
    """Return the series in rows that were read back from W&B."""
    tracker = SeriesTracker()
    for row in rows:
        for name, value in row.items():
            is_axis = name in (STEP_AXIS, SPARE_STEP_AXIS) or name.startswith("_")
            if isinstance(value, int | float) and not is_axis:
                tracker.add([name], [0], [int(step_of(row))])
    return tracker


def _sample_scalars(path: Path, start: int, is_counted: _TagTest) -> Iterator[_Columns]:
    """Yield the counted scalars among about `_SAMPLED_EVENTS` events from an offset on."""
    converter = EventConverter(lambda problem: None)
    is_counted = functools.cache(is_counted)
    events_left = _SAMPLED_EVENTS
    with contextlib.suppress(OSError):
        for stored in read_in_bulk(path, start, path.stat().st_size, lambda problem: None):
            if isinstance(stored, StoredScalars):
                tags, values, steps, _ = stored.scalars
                mask = list(map(is_counted, tags))
                yield [*compress(tags, mask)], [*compress(values, mask)], [*compress(steps, mask)]
                events_left -= len(tags)
            else:
                for tag, value in converter.points(stored.event) if stored.event else ():
                    if isinstance(value, int | float) and is_counted(tag):
                        yield [tag], [value], [stored.event.step]
                events_left -= 1
            if events_left <= 0:
                return


def has_summary(file: Path) -> bool:
    """Return whether anything has been logged to an event file, beyond its header and graphs."""
    events = islice(event_files.events_in(file), _MAX_FIRST_TAGS)
    return any(event.summary.value for event in events)


def first_tags(file: Path, on_corrupt: Callable[[str], None] = lambda _: None) -> list[str]:
    """Return the tags of the first events in a file; none if it cannot be read."""
    tags: list[str] = []
    with contextlib.suppress(OSError):  # reported when the file is uploaded
        events = read_in_bulk(file, 0, file.stat().st_size, on_corrupt)
        for stored in islice(events, _MAX_FIRST_TAGS):
            if isinstance(stored, StoredScalars):
                tags += stored.scalars.tags
            elif stored.event:
                tags += [value.tag for value in stored.event.summary.value]
            if len(tags) >= _MAX_FIRST_TAGS:
                break
    return tags


def find_run_folders(root: Path, only: Collection[str] | None = None) -> dict[Path, list[str]]:
    """Return each run folder with its event files, as paths relative to it.

    A run folder includes its sub-folders of `add_scalars` and `add_hparams`, its own event files
    that were moved to a sub-folder, and Keras's `train` and `validation`. `only` limits the search
    to some sub-folders of the root.
    """
    runs: dict[Path, list[str]] = {}
    tbshim_folders: set[Path] = set()  # those with a journal or a registry
    known_streams = functools.cache(_known_streams)
    is_grid = functools.cache(lambda run: _only_describes_a_grid(run, runs[run]))
    parents_of_runs: set[Path] = set()
    for folder, names in _walk(root, only):
        files = [folder / name for name in sorted(names) if "tfevents" in name]
        files = [file for file in files if file.is_file()]
        has_tbshim_files = formats.REGISTRY in names or fnmatch.filter(names, formats.JOURNALS)
        if has_tbshim_files:
            is_archive = folder != root and journal_file.is_archive_folder(folder)
            tbshim_folders.add(folder.parent if is_archive else folder)
        home = next((parent for parent in folder.parents if parent in tbshim_folders), None)
        if home and folder not in tbshim_folders:
            moved = [file for file in files if stream_of_file(file.name) in known_streams(home)]
            files = [file for file in files if file not in moved]
            for file in moved:
                runs.setdefault(home, []).append(str(file.relative_to(home)))
        if not files:
            continue
        run = next((parent for parent in folder.parents if parent in runs), None)
        if folder != root and _is_keras_folder(folder, files, known_streams):
            run = folder.parent
        elif run is None:
            run = folder
        elif not _is_part_of(run, runs[run], files[0], known_streams, is_grid):
            parents_of_runs.add(run)
            run = folder
        runs.setdefault(run, []).extend(str(file.relative_to(run)) for file in files)
    grids = {run for run in parents_of_runs if is_grid(run) and not known_streams(run)}
    return {run: files for run, files in runs.items() if run not in grids}


def event_files_of(folder: Path, only: Collection[str] | None = None) -> list[str]:
    """Return the event files of one run folder, as paths relative to it."""
    return find_run_folders(folder, only).get(folder, [])


def run_folders_around(folders: Sequence[Path]) -> list[Path]:
    """Return, for each folder, the run folder that its event files belong to: usually itself."""
    has_event_files = functools.cache(_has_event_files)  # thousands may have the same parents

    def run_folder_of(folder: Path) -> Path:
        for parent in folder.parents if has_event_files(folder) else ():
            relative = folder.relative_to(parent)
            if str(relative) in KERAS_FOLDERS or has_event_files(parent):
                files = event_files_of(parent, only=relative.parts[:1])
                if any(Path(file).parent == relative for file in files):
                    return parent
        return folder

    return list(map(run_folder_of, folders))


def _walk(root: Path, only: Collection[str] | None) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder to search, once and before its sub-folders, with the names of its files."""
    seen: set[str] = set()

    def is_searched(folder: Path) -> bool:
        if folder.parent.name in ("wandb", ".wandb") and any(folder.glob("*.wandb")):
            return False  # wandb's own run folders may hold links to event files
        if only is not None:
            return folder.parent != root or folder.name in only
        # A folder is found under its own name, and not under a link such as `latest`.
        return not (folder.is_symlink() and folder.resolve().is_relative_to(root.resolve()))

    for path, subfolders, names in os.walk(root, followlinks=True):
        real_path = os.path.realpath(path)
        if real_path in seen:  # a second link to the folder, or a loop
            subfolders.clear()
            continue
        seen.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if is_searched(Path(path, name)))
        yield Path(path), names


def _known_streams(folder: Path) -> set[str]:
    """Return the names of the streams that a folder's journals and its registry mention."""
    names = set(journal_file.journals_in(folder))
    with contextlib.suppress(OSError, UnreadableRegistry, formats.NewerFormat):
        for run in registry_for(LogFolder(folder), read_only=True).read():
            names.update(os.path.basename(name) for name in run.streams.active if ".." not in name)
    return names


def _has_event_files(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(folder.glob("*tfevents*"))
    return False


def _is_keras_folder(folder: Path, files: list[Path], known_streams: _KnownStreams) -> bool:
    """Return whether a folder is one of the two in which Keras's callback logs one run.

    If either of them already has a run of its own, they stay separate.
    """
    if folder.name not in KERAS_FOLDERS or any(writer_of_file(file.name) for file in files):
        return False
    pair = [folder.with_name(name) for name in KERAS_FOLDERS]
    if any(map(known_streams, pair)) or journal_file.journals_in(folder.parent):
        return False
    # `validation` does not exist during the first epoch. TensorFlow 2's file names end in ".v2".
    return all(map(_has_event_files, pair)) or any(pair[0].glob("*tfevents*.v2"))


def _only_describes_a_grid(folder: Path, files: list[str]) -> bool:
    """Return whether these files have nothing but the list of a grid's hyperparameters."""
    tags: set[str] = set()
    for file in files:
        tags.update(first_tags(folder / file))
        if tags - {_HPARAMS_EXPERIMENT}:
            return False
    return bool(tags)


def _is_part_of(
    run: Path, run_files: list[str], file: Path, known_streams: _KnownStreams, is_grid: _PathTest
) -> bool:
    """Return whether `add_scalars` or `add_hparams` of the run's writer made this file."""
    if writer := writer_of_file(file.name):
        return any(writer_of_file(name) == writer for name in run_files)
    tags = first_tags(file)
    if tags and tags[0].startswith(_HPARAMS_PREFIX):
        # `add_hparams` describes the experiment in each trial; TensorFlow once, in their parent.
        is_separate_run = tags[0] != _HPARAMS_EXPERIMENT or is_grid(run)
        if is_separate_run and file.name not in known_streams(run):
            return False
        return len(tags) == len(set(tags))  # a training run would repeat its tags
    if len(set(tags)) != 1:
        return False
    torch_prefix = scalars_folder(tags[0], "")
    tensorboardx_prefix = f"{tags[0]}/"
    return str(file.parent.relative_to(run)).startswith((torch_prefix, tensorboardx_prefix))
