"""A writer's stream as its journal describes it, and the cached indexes of finished streams."""

import bisect
import contextlib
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
from typing import Any, Protocol

from tbshim._base.records import Delivery
from tbshim._base.reporter import SilentReporter
from tbshim._folder import formats, journal_file, leases, state_file
from tbshim._folder.batches import Batch, Thinner, ThinningState
from tbshim._folder.event_files import read_events
from tbshim._folder.journal_file import JournalIndex, journal_of, lines_of
from tbshim._folder.leases import LeaseState
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import Machine, OpenFolders
from tbshim._folder.record_kinds import (
    Events,
    JournalRecord,
    Log,
    RunSpec,
    SeriesStarts,
    StreamSettings,
)
from tbshim._folder.series import SeriesTracker, is_loss
from tbshim._rows.source_ranges import SentRanges
from tbshim._rows.tag_mapping import TagMapping
from tbshim._runs import migration
from tbshim._runs.jobs import Activity, RunJobs, StreamFacts
from tbshim._runs.protocols import TrainerStream
from tbshim._runs.run_record import StreamList

# What the uploader needs of a stream, whether it has a journal or is only event files.


class ReadMode(enum.Enum):
    """What a cursor's batches are for, which says how they are to be thinned."""

    WHOLE = enum.auto()  # not at all
    AS_LOGGED = enum.auto()
    FOR_REBUILD = enum.auto()  # after the points that were replaced have been taken out


class Cursor(Protocol):
    """A place in a stream, which moves on as batches are read."""

    def new_batches(self) -> Iterator[Batch]:
        """Yield the batches that have been written since the last call.

        Points that were sent already may be left out of them, to save reading event files.
        """

    def new_batches_by_writer(self) -> list[Iterator[Batch]]:
        """The same, with an iterator for each writer whose calls the stream holds."""

    def names(self) -> set[str]:
        """Return the names that its batches have."""

    def thinner_for(self, name: str) -> Thinner | None:
        """Return a new thinner for the batches of that name, if they are to be thinned."""


@dataclass
class LiveStream:
    """A stream of the trainer that this uploader works for."""

    stream: TrainerStream
    delivery: Delivery = field(default_factory=Delivery)
    has_writer: bool = True  # the trainer says so itself, which no lost lease can change


class Stream(Protocol):
    """A `JournalStream`, or `PlainFiles`."""

    spec: RunSpec

    @property
    def own(self) -> LiveStream | None:
        """None unless it is a stream of the trainer that this uploader works for."""


# The stream of a tbshim writer, as its journal describes it.

# A journal line is written just before its events. NFS may show the two up to a minute apart.
EVENTS_DELAY_SECONDS = 60
# A shorter journal is read in milliseconds, and not worth another file.
_MIN_BYTES_TO_INDEX = 32 * 1024
# Those of the time that W&B takes to confirm a fast job's rows.
_MAX_SNAPSHOTS = 64


class JournalStream:
    """One stream. `index` describes its journal as far as `refresh` has read it.

    `path_in_folder` is the stream's name or, if it is written in another folder, the path to it.
    `state_folder` may hold a stored index; a stream that has finished is given its `index`.
    In `folders`, its files are still found after a rename.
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
        self.path = journal_file.journal_of(folder.path, path_in_folder)
        self.folders = folders or OpenFolders()
        self.own: LiveStream | None = None
        self.may_grow = False  # it is being written, or just was
        self.has_writer = False  # at the last `poll`
        self.is_removed = False  # then nothing says that its writer was killed
        self.event_paths: dict[str, Path] = {}  # of the event files that have been moved
        # For a file that was uploaded before its journal came: whether a tag of it was sent.
        self.was_sent_plain: Callable[[str], bool] = lambda tag: True
        self.on_problem = on_problem
        self.thinning_snapshots: deque[ThinningState] = deque(maxlen=_MAX_SNAPSHOTS)
        self._index_path = formats.index_path(state_folder or folder.path, self.name)
        self._indexed_bytes = 0
        self.index = index or self.stored_index()
        self.spec = self.index.spec

    @property
    def end(self) -> int:
        """The position after the last."""
        return self.index.end

    @property
    def started(self) -> float:
        return self.spec.settings.time

    @property
    def order(self) -> tuple[int, float]:
        """The key by which a folder's streams are sorted: how many it had at this one's start."""
        return self.spec.settings.earlier, self.started

    def event_path(self, name: str) -> Path:
        """Return where an event file that the journal names is now.

        It has no name if the line with that is corrupt. Then it is the writer's first other file.
        """
        if not name:
            files = self.path.parent.glob(
                f"*tfevents*.tbshim-{formats.writer_of_stream(self.name)}*"
            )
            named = self.index.event_files.values()
            return min((file for file in files if file.name not in named), default=self.path)
        return self.event_paths.get(name) or self.path.parent / name

    def events_between(self, start: int, end: int) -> Iterator[tuple[str, Any]]:
        """Yield the events that lie between the lines before and after some positions.

        Each comes with its sub-folder. This reads the whole journal, and is for one with a hole.
        """
        before: dict[str, int] = {}  # by file
        after: dict[str, int] = {}
        for line in lines_of(self.path, self.folders):
            if isinstance(line.record, Events) and line.position >= end:
                after.setdefault(line.event_file, line.record.start)
            elif isinstance(line.record, Events) and line.end <= start:
                before[line.event_file] = line.record.end
        for name in {*self.index.event_files.values(), *after} or {""}:
            with contextlib.suppress(OSError):
                path = self.event_path(name)
                stop = after.get(name) or self._end_of_own_events(name, path)
                for stored in read_events(path, before.get(name, 0), stop, self.on_problem):
                    if stored.event:
                        yield os.path.dirname(name), stored.event

    def _end_of_own_events(self, name: str, path: Path) -> int:
        """The writer's next stream may go on in the same file."""
        writer, _, number = self.name.partition("-")
        following = formats.journal_path(self.path.parent, f"{writer}-{int(number or 1) + 1}")
        for line in lines_of(following):
            if isinstance(line.record, Events) and line.event_file == name:
                return line.record.start
        return path.stat().st_size

    def has_just_changed(self) -> bool:
        """Return whether events that the journal names may have yet to be seen here."""
        try:
            return time.time() < self.path.stat().st_mtime + EVENTS_DELAY_SECONDS
        except OSError:
            return False

    def stored_index(self) -> JournalIndex:
        return JournalIndex.load(self._index_path, self.path)

    def store_index(self, sent: SentRanges, machine: Machine) -> None:
        """Index the journal as far as all of it has been sent. Raises OSError.

        That of a thinned stream is indexed as far as a snapshot, which the index then holds.
        """
        size = self.path.stat().st_size
        if size < _MIN_BYTES_TO_INDEX or size == self._indexed_bytes:
            return
        index = self.stored_index()
        place_before = index.place
        gaps = sent.unsent(self.name, 0, sys.maxsize)
        end = gaps[0].start if gaps else sys.maxsize
        if snapshots := [*filter(None, [index.thinning]), *self.thinning_snapshots.copy()]:
            usable = [snapshot for snapshot in snapshots if index.end < snapshot.end <= end]
            if not usable:
                return
            index.thinning = usable[-1]
            end = index.thinning.end
        index.read_more(self.path, lambda problem: None, may_take=lambda line: line.end <= end)
        self._indexed_bytes = index.place.offset
        if index.place != place_before:
            index.save(self._index_path, machine)

    def refresh(self) -> None:
        """Read what has been added to the journal."""
        self.index.read_more(self.path, self.on_problem, folders=self.folders)

    def poll(self) -> None:
        """Find out whether the stream's writer is alive, and `refresh`."""
        if self.index.is_over and not self.own:  # a run may have thousands of those
            place = self.index.place
            self.refresh()
            self.index.is_over = self.index.place == place
            if self.index.is_over:
                return
        self.has_writer = self.own.has_writer if self.own else is_leased(self.path)
        self.refresh()  # after the lease, or a stream that ends in between would look killed
        self.is_removed = not (self.own or self.has_writer or self.path.exists())

    @property
    def is_live(self) -> bool:
        """Whether, at the last `poll`, its writer was alive and had not ended it."""
        return self.has_writer and not self.spec.end


def is_leased(journal: Path) -> bool:
    """Return whether some process holds the lease on a journal's stream."""
    return leases.state_of(formats.stream_lease_path(journal)) is not LeaseState.FREE


# The indexes of a run's finished streams, in one file, so that nobody opens their journals again.
#
# Every attempt of a job repeats most of its config, so a value that a later stream replaces is left
# out. The file is only a cache.


@dataclasses.dataclass(frozen=True)
class FinishedStream:
    """A stream whose writer has gone."""

    index: JournalIndex
    for_trainer: bool  # else it only adds names to the config
    excludes: Callable[[str], bool]  # whether it leaves an argument out of W&B


def finished_indexes_path(folder: Path, run_id: str) -> Path:
    return formats.run_file(folder, run_id, "finished")


def load_finished_indexes(
    path: Path, logs: Path, listed: Collection[str]
) -> dict[str, JournalIndex]:
    """Return the indexes, by the names in the run's record.

    There are none if any stream has left the run or lost lines, since the others may lack values
    that it had replaced.
    """
    with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
        indexes = formats.decode(state_file.read(path) or b"", dict[str, JournalIndex])
        if indexes.keys() <= set(listed) and all(
            journal_of(logs, name).stat().st_size >= index.place.offset
            for name, index in indexes.items()
        ):
            return indexes
    return {}


def encode_finished_indexes(streams: Mapping[str, FinishedStream]) -> bytes:
    """Return the file's content for these streams, which come oldest first."""
    indexes = {
        name: dataclasses.replace(stream.index, spec=stream.index.spec.copy(), is_over=True)
        for name, stream in streams.items()
    }
    config: set[str] = set()
    definitions: set[str] = set()
    has_later_command = False
    for name, stream in reversed(list(streams.items())):
        spec = indexes[name].spec
        if has_later_command:
            spec.settings = spec.settings.updated({"command": []})
        has_later_command |= stream.for_trainer
        spec.arguments = _without(spec.arguments, config)
        spec.config = _without(spec.config, config)
        spec.programs_config = {}  # only its own job's uploader needs that
        spec.hparams = _without(spec.hparams, config)
        spec.define = _without(spec.define, definitions)
        definitions.update(spec.define)
        if stream.for_trainer:
            config.update(spec.config, spec.hparams)
            config.update(argument for argument in spec.arguments if not stream.excludes(argument))
    _keep_last_summary_values(indexes)
    return formats.encode(indexes)


def _keep_last_summary_values(indexes: Mapping[str, JournalIndex]) -> None:
    def series(name: str, index: JournalIndex) -> tuple[str, str]:
        return index.spec.settings.prefix, name

    last: dict[tuple[str, str], float] = {}
    for index in indexes.values():
        for name, line in index.summary.items():
            last[series(name, index)] = max(line.time, last.get(series(name, index), 0))
    for index in indexes.values():
        lines = index.summary.items()
        index.summary = {
            name: line for name, line in lines if line.time >= last[series(name, index)]
        }


def _without(values: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


# Reads what the rule in `_runs` needs out of journals and event files.


def facts_of_journal(key: str, stream: JournalStream) -> StreamFacts:
    """Return the facts as of the stream's last `poll`."""
    spec = stream.spec
    settings = spec.settings
    if path := migration.file_with_uncounted_steps(stream.index, stream.path.parent):
        sample = _sample(path, settings)
        spec.series = sample.starts
        settings = spec.settings = settings.updated({"main_series": sample.main})
    settings = migration.with_main_series(settings, spec.series)
    prefix = settings.prefix
    exit_code = 0 if stream.has_writer or stream.is_removed else None
    index = stream.index
    is_open = stream.has_writer and not (spec.end or index.is_closed)
    return StreamFacts(
        key=key,
        owner=settings.job or settings.process or key,
        series={prefix + tag: series for tag, series in spec.series.copy().items()},
        main_series=settings.main_series and prefix + settings.main_series,
        main_went_back_to=settings.main_went_back_to,
        first_curve_at=settings.first_curve_at,
        has_company=settings.has_company,
        read_settings=functools.cache(lambda: _settings_at_start(stream)),
        name=settings.name,
        default_name=settings.default_name,
        role=settings.role,
        launch=settings.launch,
        rank=settings.rank,
        scheduler_job=settings.scheduler_job,
        is_restart=settings.is_restart,
        asked_before_any_step=settings.asked_before_any_step,
        is_old_format=migration.is_before_format_5(settings),
        earlier=settings.earlier,
        exit_code=spec.end.exit_code if spec.end else exit_code,
        started=stream.started,
        ended=spec.end.time if spec.end else 0,
        activity=Activity(is_open, index.logged_at, index.last_step, index.longest_pause),
        not_finite={prefix + t: bad for t, bad in spec.not_finite.items() if bad},
        process=settings.process,
        is_interactive=settings.is_interactive,
        max_idle=settings.max_idle,
    )


def facts_of_file(key: str, path: Path, settings: StreamSettings) -> StreamFacts:
    """For an event file that has no journal. `settings` are those of its tag mapping."""
    sample = _sample(path, settings)
    return StreamFacts(key, key, sample.starts, sample.main, sample.main_went_back_to)


def jobs_of(
    listed: StreamList, journals: Mapping[str, JournalStream], files: Iterable[StreamFacts]
) -> RunJobs:
    """Return a run's jobs. A file comes before the first journal that has found it there."""
    jobs = RunJobs()
    if elsewhere := listed.elsewhere:  # what other folders have sent counts as one earlier job
        main = migration.main_series_of(elsewhere)
        jobs.add(StreamFacts("", "", elsewhere.series, main, exit_code=elsewhere.exit_code))
    waiting = sorted(files, key=lambda file: file.key)
    for key, stream in journals.items():
        is_after_all = migration.is_after_all_other_files(stream.spec.settings)
        while waiting and (is_after_all or existed_at_start(stream, waiting[0].key)):
            jobs.add(waiting.pop(0))
        facts = facts_of_journal(key, stream)
        if key in listed.undecided:  # it speaks for no job, not even its own
            facts = dataclasses.replace(facts, role="evaluator", owner=key, launch=None)
        jobs.add(facts)
    for file in waiting:
        jobs.add(file)
    return jobs


def existed_at_start(stream: JournalStream, file: str) -> bool:
    """Return whether another writer's file was in the folder when a stream began."""
    return os.path.basename(file) <= (stream.spec.settings.last_other_file or "")


def first_files(files: Collection[str]) -> dict[str, str]:
    """Return, for each, the file in the folder itself whose writer has made it."""
    top = sorted(file for file in files if "/" not in file)  # which is by time

    def first_for(file: str) -> str:
        return top[max(0, bisect.bisect(top, os.path.basename(file)) - 1)] if top else file

    return {file: first_for(file) for file in files}


def _settings_at_start(stream: JournalStream) -> dict[str, Any]:
    """Return a stream's config as it was at its first loss, or its first curve."""
    index = JournalIndex()
    index.read_more(
        stream.path, lambda _: None, lambda line: not _is_past_start(line.record, index)
    )
    samples = stream.spec.settings.repeated_texts
    arguments = {name: value for name, value in index.spec.arguments.items() if name not in samples}
    return arguments | index.spec.config | index.spec.hparams


def _is_past_start(record: JournalRecord, before: JournalIndex) -> bool:
    if isinstance(record, SeriesStarts):
        return any(is_loss(tag) or s.second is not None for tag, s in record.values.items())
    if isinstance(record, Events) and migration.is_before_format_5(before.spec.settings):
        return record.step is not None
    return isinstance(record, Log) and record.is_stepless


def _sample(path: Path, settings: StreamSettings) -> SeriesTracker:
    # A follower seldom needs it, and it is large.
    from tbshim._reading.plain_files import series_in_file

    mapping = TagMapping(settings, SilentReporter())
    return series_in_file(path, lambda tag: bool(mapping[tag]) and mapping.counts_iterations(tag))
