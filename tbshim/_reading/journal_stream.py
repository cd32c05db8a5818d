"""Describes a writer's stream from its journal, without reading its points.

A journal is summed up in a `JournalIndex`. Indexes are cached in three places, so that no cost
grows with a run's age or with its number of restarts:

- A stream's `.index` file covers its journal as far as that has been sent.
- A run's `.finished` file has the indexes of all its streams whose writers are gone.
- A process keeps the indexes of long journals, since one command opens a journal several times.
"""

import bisect
import contextlib
import copy
import dataclasses
import enum
import functools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base.records import Delivery
from tbshim._base.reporter import SilentReporter
from tbshim._folder import formats, leases, state_file
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import ThinningState
from tbshim._folder.event_files import read_events
from tbshim._folder.journal_file import JournalIndex, JournalLine, journal_of, lines_of
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import Machine, OpenFolders
from tbshim._folder.record_kinds import Events, RunSpec, StreamSettings
from tbshim._folder.series import is_loss
from tbshim._rows.source_ranges import SentRanges
from tbshim._rows.tag_mapping import TagMapping
from tbshim._runs import migration
from tbshim._runs.jobs import Activity, RunJobs, StreamFacts
from tbshim._runs.protocols import TrainerStream
from tbshim._runs.run_record import RunRecord, StreamList

# A journal line is written just before its events. NFS may show the two up to a minute apart.
EVENTS_DELAY_SECONDS = 60
# A shorter journal is read in milliseconds, so its index is not worth caching.
_MIN_BYTES_TO_INDEX = 32 * 1024
# Enough to cover the time that W&B takes to confirm a fast job's rows.
_MAX_SNAPSHOTS = 64


class ReadMode(enum.Enum):
    """How the points that a cursor reads are thinned with `every=N`."""

    ALL = enum.auto()  # no point is left out
    AS_LOGGED = enum.auto()
    FOR_REBUILD = enum.auto()  # after the points of abandoned branches are removed


@dataclass
class LiveStream:
    """A stream of the process that this uploader works for."""

    stream: TrainerStream
    delivery: Delivery = field(default_factory=Delivery)
    has_writer: bool = True  # reported by the trainer itself, so a lost lease cannot change it


class JournalStream:
    """A stream that has a journal. `index` describes the journal as far as it has been read.

    `path_in_folder` is the stream's name or, if it is written in another folder, the path to it.
    Without an `index`, one is loaded from `state_folder`. `folders` finds files after a rename.
    """

    def __init__(
        self,
        folder: LogFolder,
        path_in_folder: str,
        on_problem: Callable[[str], None] = lambda problem: None,
        state_folder: Path | None = None,
        index: JournalIndex | None = None,
        folders: OpenFolders | None = None,
    ) -> None:
        self.name = os.path.basename(path_in_folder)
        self.path = journal_of(folder.path, path_in_folder)
        self.folders = folders or OpenFolders()
        self.on_problem = on_problem
        self.own: LiveStream | None = None  # set if this uploader works for the stream's writer
        self.may_grow = False  # it is being written, or was a moment ago
        self.has_writer = False  # at the last `poll`
        self.event_paths: dict[str, Path] = {}  # by name: where moved event files are now
        self.thinning_snapshots: deque[ThinningState] = deque(maxlen=_MAX_SNAPSHOTS)
        self.is_removed = False  # the journal was deleted
        self._index_path = formats.index_path(state_folder or folder.path, self.name)
        self._indexed_bytes = 0
        self._is_unread = index is None
        self.index = index or self.stored_index()

    @property
    def spec(self) -> RunSpec:
        return self.index.spec

    @property
    def end(self) -> int:
        return self.index.end

    @property
    def started(self) -> float:
        return self.spec.settings.time

    @property
    def order(self) -> tuple[int, float]:
        """The key that sorts a folder's streams by age, even if their hosts' clocks differ."""
        return self.spec.settings.earlier, self.started

    @property
    def is_live(self) -> bool:
        """Whether, at the last `poll`, the writer was alive and had not ended the stream."""
        return self.has_writer and not self.spec.end

    def poll(self) -> None:
        """Find out whether the stream's writer is alive, and `refresh`."""
        if self.index.is_over and not self.own:  # skip the lease: a run may have thousands
            offset = self.index.place
            self.refresh()
            self.index.is_over = self.index.place == offset
            if self.index.is_over:
                return
        self.has_writer = self.own.has_writer if self.own else is_leased(self.path)
        self.refresh()  # after the lease, or a stream that ends in between would look killed
        self.is_removed = not (self.own or self.has_writer or self.path.exists())

    def refresh(self) -> None:
        """Read what has been added to the journal."""
        if self._is_unread and not (self.own or any(self.folders.locations_of(self.path))):
            with contextlib.suppress(OSError):
                self._use_cached_index()
        self._is_unread = False
        self.index.read_more(self.path, self.on_problem, folders=self.folders)

    def has_just_changed(self) -> bool:
        """Return whether the journal is so recent that its last events may not be visible yet."""
        return time.time() < formats.modified_ns(self.path) / 1e9 + EVENTS_DELAY_SECONDS

    def stored_index(self) -> JournalIndex:
        return JournalIndex.load(self._index_path, self.path)

    def store_index(self, sent: SentRanges, machine: Machine) -> None:
        """Store an index of the journal up to its first unsent position. Raises OSError.

        The index of a thinned stream ends at a snapshot of the thinning state, and includes it.
        """
        size = self.path.stat().st_size
        if size < _MIN_BYTES_TO_INDEX or size == self._indexed_bytes:
            return
        index = self.stored_index()
        offset_before = index.place
        gaps = sent.unsent(self.name, 0, sys.maxsize)
        end = gaps[0].start if gaps else sys.maxsize
        if index.thinning or self.thinning_snapshots:
            usable = [s for s in self.thinning_snapshots.copy() if index.end < s.end <= end]
            if not usable:
                return
            index.thinning = usable[-1]
            end = index.thinning.end
        index.read_more(self.path, lambda problem: None, should_read=lambda line: line.end <= end)
        self._indexed_bytes = index.place.offset
        if index.place != offset_before:
            index.save(self._index_path, machine)

    def event_path(self, name: str) -> Path:
        """Return the current path of an event file that the journal names."""
        if name:
            return self.event_paths.get(name) or self.path.parent / name
        # The line with the name is corrupt. Use the writer's first file that no line names.
        files = self.path.parent.glob(f"*tfevents*.tbshim-{formats.writer_of_stream(self.name)}*")
        named = self.index.event_files.values()
        return min((file for file in files if file.name not in named), default=self.path)

    def events_between(self, start: int, end: int) -> Iterator[tuple[str, Any]]:
        """Yield the sub-folder and the event for positions whose journal lines are corrupt.

        This reads the whole journal, to find the lines before and after those positions.
        """
        starts: dict[str, int] = {}  # by event file
        stops: dict[str, int] = {}
        for line in lines_of(self.path, self.folders):
            if isinstance(line.record, Events) and line.position >= end:
                stops.setdefault(line.event_file, line.record.start)
            elif isinstance(line.record, Events) and line.end <= start:
                starts[line.event_file] = line.record.end
        for name in {*self.index.event_files.values(), *stops} or {""}:
            with contextlib.suppress(OSError):
                path = self.event_path(name)
                stop = stops.get(name) or self._start_of_next_stream(name) or path.stat().st_size
                for stored in read_events(path, starts.get(name, 0), stop, self.on_problem):
                    if stored.event:
                        yield os.path.dirname(name), stored.event

    def _start_of_next_stream(self, event_file: str) -> int | None:
        """Return the offset at which the writer's next stream continues a file, if it does."""
        writer, _, number = self.name.partition("-")
        next_journal = formats.journal_path(self.path.parent, f"{writer}-{int(number or 1) + 1}")
        for line in lines_of(next_journal):
            if isinstance(line.record, Events) and line.event_file == event_file:
                return line.record.start
        return None

    def _use_cached_index(self) -> None:
        stat = self.path.stat()
        if stat.st_size > self.index.place.offset + _MIN_BYTES_TO_INDEX:
            version = stat.st_size, stat.st_ctime_ns
            index, problems = _read_index(self.path, self._index_path, version)
            self.index = copy.deepcopy(index)
            for problem in problems:
                self.on_problem(problem)


@functools.lru_cache(maxsize=128)
def _read_index(journal: Path, index_path: Path, version: object) -> tuple[JournalIndex, list[str]]:
    """Return the index of a complete journal, and any damage. `version` is only a cache key."""
    problems: list[str] = []
    index = JournalIndex.load(index_path, journal)
    index.read_more(journal, problems.append)
    return index, problems


def is_leased(journal: Path) -> bool:
    """Return whether some process holds the lease on a journal's stream."""
    return leases.state_of(formats.stream_lease_path(journal)) is not leases.LeaseState.FREE


def finished_indexes_path(folder: Path, run_id: str) -> Path:
    return formats.run_file(folder, run_id, "finished")


def load_finished_indexes(folder: Path, logs: Path, run: RunRecord) -> dict[str, JournalIndex]:
    """Return the indexes in the `.finished` file in `folder`, by the names in the run's record.

    Return none if a stream has left the run or lost lines, since the other indexes may lack
    values that this stream had replaced.
    """
    with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
        content = state_file.read(finished_indexes_path(folder, run.id))
        indexes = formats.decode(content or b"", dict[str, JournalIndex])
        if indexes.keys() <= set(run.streams.active) and all(
            journal_of(logs, name).stat().st_size >= index.place.offset
            for name, index in indexes.items()
        ):
            return indexes
    return {}


def encode_finished_indexes(
    streams: Mapping[str, JournalStream], trainer_mappings: Mapping[str, TagMapping]
) -> bytes:
    """Return the content of a `.finished` file for these streams, which come oldest first.

    Each restart repeats most of the config, so values that a later stream replaces are left out.
    Only the trainer's streams, which are those in `trainer_mappings`, replace config values.
    """
    summary_times: dict[tuple[str, str], float] = {}  # by prefix and name: the last write
    for stream in streams.values():
        for key, line in stream.index.summary.items():
            series = stream.spec.settings.prefix, key
            summary_times[series] = max(line.time, summary_times.get(series, 0))
    indexes = {}
    later_config: set[str] = set()
    later_definitions: set[str] = set()
    has_later_command = False
    for name, stream in reversed(list(streams.items())):
        spec = stream.spec.copy()
        if has_later_command:
            spec.settings = spec.settings.updated({"command": []})
        spec.arguments = _without(spec.arguments, later_config)
        spec.config = _without(spec.config, later_config)
        spec.hparams = _without(spec.hparams, later_config)
        spec.programs_config = {}  # only the uploader of the stream's own job needs it
        spec.define = _without(spec.define, later_definitions)
        later_definitions.update(spec.define)
        if name in trainer_mappings:
            has_later_command = True
            later_config.update(spec.config, spec.hparams)
            later_config.update(k for k in spec.arguments if not trainer_mappings[name].excludes(k))
        summary = {
            key: line
            for key, line in stream.index.summary.items()
            if line.time >= summary_times[spec.settings.prefix, key]
        }
        indexes[name] = dataclasses.replace(stream.index, spec=spec, summary=summary, is_over=True)
    return formats.encode(indexes)


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def jobs_of(
    listed: StreamList, journals: Mapping[str, JournalStream], files: Iterable[StreamFacts]
) -> RunJobs:
    """Return a run's jobs. A plain event file comes before the first stream that began after it."""
    jobs = RunJobs()
    if elsewhere := listed.elsewhere:  # what other folders have sent counts as one earlier job
        main = migration.main_series_of(elsewhere)
        jobs.add(StreamFacts("", "", elsewhere.series, main, exit_code=elsewhere.exit_code))
    remaining = sorted(files, key=lambda file: file.key)
    for key, stream in journals.items():
        is_after_all = stream.spec.settings.last_other_file is None  # as in earlier formats
        while remaining and (is_after_all or existed_at_start(stream, remaining[0].key)):
            jobs.add(remaining.pop(0))
        facts = facts_of_journal(key, stream)
        if key in listed.undecided:  # it may yet leave, so it must not affect any job
            facts = dataclasses.replace(facts, owner=key)
            facts = facts.with_settings(role="evaluator", launch=None)
        jobs.add(facts)
    for file in remaining:
        jobs.add(file)
    return jobs


def facts_of_journal(key: str, stream: JournalStream) -> StreamFacts:
    """Return the facts of a stream, as of its last `poll`."""
    index, spec = stream.index, stream.spec
    if path := migration.file_with_uncounted_steps(index, stream.path.parent):
        sample = facts_of_file(key, path, spec.settings)
        spec.series = dict(sample.series)
        spec.settings = spec.settings.updated({"main_series": sample.main_series})
    settings = migration.with_main_series(spec.settings, spec.series)
    prefix = settings.prefix
    # Without its journal, nothing shows that a writer was killed.
    exit_code = 0 if stream.has_writer or stream.is_removed else None
    is_open = stream.is_live and not index.is_closed
    return StreamFacts(
        key=key,
        owner=settings.job or settings.process or key,
        series={prefix + tag: start for tag, start in spec.series.copy().items()},
        main_series=settings.main_series and prefix + settings.main_series,
        settings=settings,
        read_config=functools.cache(lambda: _config_at_start(stream)),
        is_old_format=migration.is_before_format_5(settings),
        exit_code=spec.end.exit_code if spec.end else exit_code,
        started=stream.started,
        ended=spec.end.time if spec.end else 0,
        activity=Activity(is_open, index.logged_at, index.last_step, index.longest_pause),
        not_finite={prefix + tag: streak for tag, streak in spec.not_finite.items() if streak},
    )


def facts_of_file(key: str, path: Path, settings: StreamSettings) -> StreamFacts:
    """Return the facts of a plain event file, whose tags are mapped according to `settings`."""
    # Imported late, since it loads tensorboard, which a follower seldom needs.
    from tbshim._reading.plain_files import series_in_file

    mapping = TagMapping(settings, SilentReporter())
    sample = series_in_file(path, lambda tag: bool(mapping[tag]) and mapping.counts_iterations(tag))
    settings = StreamSettings(main_went_back_to=sample.main_went_back_to)
    return StreamFacts(key, key, sample.starts, sample.main, settings)


def existed_at_start(stream: JournalStream, file: str) -> bool:
    """Return whether another library's event file was in the folder when a stream began."""
    return os.path.basename(file) <= (stream.spec.settings.last_other_file or "")


def first_files(files: Collection[str]) -> dict[str, str]:
    """Map each event file to the file that the same writer made in the log folder itself."""
    top = sorted(file for file in files if "/" not in file)  # names start with a time
    if not top:
        return {file: file for file in files}
    return {file: top[max(0, bisect.bisect(top, os.path.basename(file)) - 1)] for file in files}


def _config_at_start(stream: JournalStream) -> dict[str, Any]:
    """Return a stream's config as it was at its first loss, or when a series got a second step."""
    index = JournalIndex()

    def is_before_training(line: JournalLine) -> bool:
        match line.record:
            case kinds.SeriesStarts(values=starts):
                return not any(is_loss(tag) or s.second is not None for tag, s in starts.items())
            case Events(step=step) if migration.is_before_format_5(index.spec.settings):
                return step is None
            case kinds.Log(is_stepless=is_stepless):
                return not is_stepless
        return True

    index.read_more(stream.path, lambda problem: None, is_before_training)
    arguments = _without(index.spec.arguments, set(stream.spec.settings.repeated_texts))
    return arguments | index.spec.config | index.spec.hparams
