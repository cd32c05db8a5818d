"""Finds the event files below a folder, and reads the plain ones, which have no journal."""

import contextlib
import fnmatch
import functools
import heapq
import itertools
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.plain_data import plain_config
from tbshim._base.records import Point, scalars_folder
from tbshim._base.reporter import Reporter
from tbshim._folder import formats, journal_file
from tbshim._folder.batches import Batch, Thinner, ThinningState
from tbshim._folder.event_encoding import StoredScalars, read_in_bulk
from tbshim._folder.event_files import (
    MAX_HEADER_EVENTS,
    FirstMetadata,
    StoredEvent,
    first_record_after,
    is_plain_stream,
    plain_stream_name,
    read_events,
    stream_of_file,
    writer_of_file,
)
from tbshim._folder.event_points import EventConverter, SettingsFilter
from tbshim._folder.formats import writer_of_stream
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.record_kinds import (
    Arguments,
    Hparams,
    JournalRecord,
    RunSpec,
    SpecRecord,
    StreamSettings,
    SummaryChange,
)
from tbshim._folder.series import SeriesTracker
from tbshim._rows.source_ranges import SentRanges
from tbshim._rows.tag_mapping import SPARE_STEP_AXIS, STEP_AXIS, step_of
from tbshim._runs import jobs
from tbshim._runs.jobs import RunJobs, StreamFacts
from tbshim._runs.registry import UnreadableRegistry, registry_for

# Plain files: event files that no journal describes, read together as one stream.
#
# They come from a writer whose journal is not in the folder, or from past the end of a torn
# journal. A stamp knows each by its mark, and a position in it is a byte offset.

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


class PlainFiles:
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

    def add(self, file: str, path: Path, fingerprint: str, start: int = 0) -> None:
        self.names[file] = plain_stream_name(fingerprint)
        self.starts[file] = start
        self.paths[file] = path
        if self._hparams_file is None and "/" not in file and not writer_of_file(file):
            self._read_hparams_file(self.folder / _HPARAMS_FILE)

    def cursor(self, sent: SentRanges, every_for: Callable[[str], int]) -> "_PlainCursor":
        return _PlainCursor(self, sent, every_for)

    def without_copies(self, record: JournalRecord) -> JournalRecord:
        """Lightning repeats `hparams.yaml` in an event, flattened and partly as texts."""
        if not (isinstance(record, Hparams) and self._hparams_file):
            return record
        is_new = (name.partition("/")[0] not in self._hparams_file for name in record.values)
        return Hparams(dict(itertools.compress(record.values.items(), is_new)))

    def _read_hparams_file(self, path: Path) -> None:
        if not path.is_file():
            return
        from tbshim._settings.settings_file import read_hparams  # few folders need its parser

        self._hparams_file = {}
        try:
            self._hparams_file = plain_config(read_hparams(path), None)
        except (OSError, ValueError) as error:
            self.on_problem(f"{path} is left out of the config: {error}")
        self.spec.apply(Arguments(self._hparams_file))


class _PlainCursor:
    """See `Cursor`. It merges the files' events by their wall times."""

    def __init__(
        self, files: PlainFiles, sent: SentRanges, every_for: Callable[[str], int]
    ) -> None:
        self._every_for = every_for
        self._files = files
        self._sent = sent
        self._offsets: dict[str, int] = {}  # by file: how far it has been read
        self._filter = self._new_filter()
        # By tbshim writer: how many of these events the run got while their journal was whole. Its
        # other records took positions too, so the figure may be too high, which repeats no point.
        self._sent_by_position: Counter[str | None] = Counter()
        for stream in filterfalse(is_plain_stream, sent.ranges):
            positions = sent.end_of(stream) - files.journal_end
            self._sent_by_position[writer_of_stream(stream)] += max(0, positions)
        self._passed_over: Counter[str | None] = Counter()

    def new_batches(self) -> Iterator[Batch]:
        return self._batches_of(list(self._files.starts), self._filter)

    def new_batches_by_writer(self) -> list[Iterator[Batch]]:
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
        # The events of several files must come one by one, or a step's points would be parted.
        by_file = [self._timed_events(file, in_bulk=len(files) == 1) for file in files]
        batch = None
        subfolder = ""
        writer = None
        merged = heapq.merge(*by_file, key=attrgetter("time"))
        for item in settings.with_look_ahead(
            merged, lambda i: getattr(i.stored, "event", _NO_EVENT)
        ):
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


# Finds the series in events or rows that have no journal, from a part of those.

# Some hundred steps of Megatron's, and a tenth of a second.
_SAMPLED_EVENTS = 20_000
_SAMPLED_BYTES = 32 * _SAMPLED_EVENTS  # no event is smaller
# A step or two of Megatron's, and a millisecond.
_LAST_BYTES = 8192


class Numbers(NamedTuple):
    """Points, as columns."""

    tags: list[str]
    values: list[float]
    steps: list[int]


def series_in_file(path: Path, is_counted: Callable[[str], bool]) -> SeriesTracker:
    """A file that cannot be read has none."""
    tracker = SeriesTracker()
    tracker.add(*_numbers_in(path, 0, is_counted))
    return tracker


def end_of_file(path: Path, is_counted: Callable[[str], bool]) -> tuple[int | None, list[str]]:
    """Return a file's last step, and the series that have diverged. Raises OSError."""
    last = _last_numbers_in(path, _LAST_BYTES, is_counted)
    tracker = SeriesTracker()
    if not all(map(math.isfinite, last.values)):
        if path.stat().st_size > _SAMPLED_BYTES:
            tracker = series_in_file(path, is_counted)
        last = _last_numbers_in(path, _SAMPLED_BYTES, is_counted)
    tracker.add(*last)
    not_finite = {tag: run for tag, run in tracker.take_not_finite().items() if run}
    facts = StreamFacts("", "", tracker.starts, tracker.main, not_finite=not_finite)
    found = jobs.find_divergences(RunJobs([facts]))
    return tracker.main_step, [tag for diverged in found for tag in diverged.series]


def series_in_rows(rows: Iterable[Mapping[str, Any]]) -> SeriesTracker:
    tags, steps = [], []
    for row in rows:
        for name, value in row.items():
            is_axis = name in (STEP_AXIS, SPARE_STEP_AXIS) or name.startswith("_")
            if isinstance(value, int | float) and not is_axis:
                tags.append(name)
                steps.append(int(step_of(row)))
    tracker = SeriesTracker()
    tracker.add(tags, [0] * len(tags), steps)
    return tracker


def _last_numbers_in(path: Path, size: int, is_counted: Callable[[str], bool]) -> Numbers:
    start = first_record_after(path, max(0, path.stat().st_size - size))
    return Numbers([], [], []) if start is None else _numbers_in(path, start, is_counted)


def _numbers_in(path: Path, start: int, is_counted: Callable[[str], bool]) -> Numbers:
    converter = EventConverter(lambda problem: None)
    numbers = Numbers([], [], [])
    with contextlib.suppress(OSError):
        events = read_events(path, start, path.stat().st_size, lambda problem: None)
        for stored in itertools.islice(events, _SAMPLED_EVENTS):
            for tag, value in converter.points(stored.event) if stored.event else ():
                if isinstance(value, int | float) and is_counted(tag):
                    numbers.tags.append(tag)
                    numbers.values.append(value)
                    numbers.steps.append(stored.event.step)
    return numbers


# Finds the run folders below a folder, and the event files that make up each.

_EVENTS_TO_JUDGE_BY = 2000  # more than Megatron has arguments
_HPARAMS_PREFIX = "_hparams_/"
_HPARAMS_EXPERIMENT = "_hparams_/experiment"


def find_run_folders(root: Path, only: Collection[str] | None = None) -> dict[Path, list[str]]:
    """Return each run folder with its event files, as paths relative to it.

    The sub-folders of `add_scalars` and `add_hparams` belong to the run folder above them. So do
    that folder's own event files, if they have been moved to a sub-folder; and Keras's `train`
    and `validation`. `only` names the sub-folders of the root to look in.
    """
    runs: dict[Path, list[str]] = {}
    homes: set[Path] = set()  # the folders that have files of tbshim's own
    known_streams = functools.cache(_known_streams)
    is_grid = functools.cache(lambda run: _only_describes_a_grid(run, runs[run]))
    above_others: set[Path] = set()  # the run folders that have others below them
    seen: set[str] = set()
    for path, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(path)
        real_path = os.path.realpath(path)
        if real_path in seen:  # a second link to it, or a loop
            subfolders.clear()
            continue
        seen.add(real_path)
        if only is not None and folder == root:
            subfolders[:] = [name for name in subfolders if name in only]
        # wandb's own run folders may hold links to event files.
        subfolders[:] = sorted(name for name in subfolders if not _is_wandb_run(folder / name))
        if only is None:  # a folder is to be found under its own name, and not as `latest`
            subfolders[:] = [
                name for name in subfolders if not _is_link_within(folder / name, root)
            ]
        files = [folder / name for name in sorted(names) if "tfevents" in name]
        files = [file for file in files if file.is_file()]
        has_ours = formats.REGISTRY in names or bool(fnmatch.filter(names, formats.JOURNALS))
        if has_ours and folder != root and journal_file.is_archive_folder(folder):
            homes.add(folder.parent)
            has_ours = False
        if has_ours:
            homes.add(folder)
        elif home := next((parent for parent in folder.parents if parent in homes), None):
            moved = [file for file in files if stream_of_file(file.name) in known_streams(home)]
            files = [file for file in files if file not in moved]
            for file in moved:
                runs.setdefault(home, []).append(str(file.relative_to(home)))
        if not files:
            continue
        run = next((parent for parent in folder.parents if parent in runs), None)
        if folder != root and _is_of_keras(folder, files, known_streams):
            run = folder.parent
        elif run is None:
            run = folder
        elif not _is_part_of(run, runs[run], files[0], known_streams, is_grid):
            above_others.add(run)
            run = folder
        runs.setdefault(run, []).extend(str(file.relative_to(run)) for file in files)
    grids = {run for run in above_others if is_grid(run) and not known_streams(run)}
    return {run: files for run, files in runs.items() if run not in grids}


def run_folders_around(folders: Sequence[Path]) -> list[Path]:
    """Return, for each, the run folder that takes in its own event files. Mostly that is itself."""
    has_event_files = functools.cache(_has_event_files)  # thousands may have the same parents

    def around(folder: Path) -> Path:
        for above in folder.parents if has_event_files(folder) else ():
            way_down = folder.relative_to(above)
            if str(way_down) in KERAS_FOLDERS or has_event_files(above):
                files = event_files_of(above, only=way_down.parts[:1])
                if any(Path(file).parent == way_down for file in files):
                    return above
        return folder

    return [around(folder) for folder in folders]


def event_files_of(folder: Path, only: Collection[str] | None = None) -> list[str]:
    """Return the event files of one run folder, as paths relative to it."""
    return find_run_folders(folder, only).get(folder, [])


def first_tags(file: Path, on_corrupt: Callable[[str], None] = lambda _: None) -> list[str]:
    """Return the tags of the first events in a file; none if it cannot be read."""
    tags: list[str] = []
    with contextlib.suppress(OSError):  # reported when the file is read in earnest
        events = read_events(file, 0, file.stat().st_size, on_corrupt)
        for stored in itertools.islice(events, _EVENTS_TO_JUDGE_BY):
            if stored.event:
                tags += [value.tag for value in stored.event.summary.value]
    return tags


def _known_streams(folder: Path) -> set[str]:
    """Return the names by which a folder's own files know streams."""
    names = set(journal_file.journals_in(folder))
    with contextlib.suppress(OSError, UnreadableRegistry, formats.NewerFormat):
        for run in registry_for(LogFolder(folder), read_only=True).read():
            names.update(os.path.basename(name) for name in run.streams.active if ".." not in name)
    return names


def _is_wandb_run(folder: Path) -> bool:
    return folder.parent.name in ("wandb", ".wandb") and any(folder.glob("*.wandb"))


def _is_link_within(path: Path, root: Path) -> bool:
    return path.is_symlink() and path.resolve().is_relative_to(root.resolve())


def _has_event_files(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(folder.glob("*tfevents*"))
    return False


def _is_of_keras(
    folder: Path, files: list[Path], known_streams: Callable[[Path], set[str]]
) -> bool:
    """Return whether a folder is one of the two in which Keras's callback logs one run.

    One that has a run of its own keeps it, and then so does the other.
    """
    if folder.name not in KERAS_FOLDERS or any(writer_of_file(file.name) for file in files):
        return False
    pair = [folder.with_name(name) for name in KERAS_FOLDERS]
    if any(map(known_streams, pair)) or journal_file.journals_in(folder.parent):
        return False
    # There is no `validation` during the first epoch. TensorFlow 2 ends its files' names so.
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
    run: Path,
    run_files: list[str],
    file: Path,
    known_streams: Callable[[Path], set[str]],
    is_grid: Callable[[Path], bool],
) -> bool:
    """Return whether `add_scalars` or `add_hparams` of the run's writer made this file."""
    if writer := writer_of_file(file.name):
        return any(writer_of_file(name) == writer for name in run_files)
    tags = first_tags(file)
    if tags and tags[0].startswith(_HPARAMS_PREFIX):
        # `add_hparams` describes the experiment in each trial, and TensorFlow once, above them.
        is_own_run = tags[0] != _HPARAMS_EXPERIMENT or is_grid(run)
        if is_own_run and file.name not in known_streams(run):
            return False
        return len(tags) == len(set(tags))  # a training run would repeat its tags
    if len(set(tags)) != 1:
        return False
    torch_prefix = scalars_folder(tags[0], "")
    tensorboardx_prefix = f"{tags[0]}/"
    return str(file.parent.relative_to(run)).startswith((torch_prefix, tensorboardx_prefix))
