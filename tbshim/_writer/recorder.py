"""Gives a writer's calls their positions in its stream, after the stream's opening records."""

import functools
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, cast

import msgspec

from tbshim._base import environment, redact
from tbshim._base.environment import git
from tbshim._base.plain_data import plain_config
from tbshim._base.records import (
    INT64_LIMIT,
    SCALAR_KINDS,
    CallKind,
    Calls,
    WandbCounts,
    series_name,
)
from tbshim._base.reporter import Reporter, report_background_error
from tbshim._base.threads import Worker
from tbshim._folder import journal_file
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import Batch
from tbshim._folder.event_files import this_origin
from tbshim._folder.event_points import EventConverter, SettingsFilter
from tbshim._folder.formats import FORMAT
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.record_kinds import JournalRecord, RunSpec, StreamSettings
from tbshim._folder.series import SeriesTracker
from tbshim._rows.tag_mapping import STEP_AXIS, TagMapping
from tbshim._settings.config import LABELS, WandBConfig
from tbshim._settings.defaults import default_run_name, run_settings, wandb_setting, withheld
from tbshim._writer.appender import Appender, Write

# Gives a writer's calls their positions in its stream, and hands them to the appender.

_FREE_SETTINGS = (*LABELS, "default_name")
_FIRST_STREAM_ONLY = ("resume", "resume_from", "fork_from")


@dataclass
class OpenStream:
    """The stream that a writer is writing."""

    name: str
    spec: RunSpec = field(default_factory=RunSpec)


class StreamHeader(NamedTuple):
    """The first records of each of a writer's streams."""

    settings: dict[str, Any]
    config: dict[str, Any]


class Recorder:
    """Turns calls into batches, and hands each to the appender.

    Only the dispatcher's thread calls it. `on_calls` is shown all that goes to an event file.
    """

    def __init__(
        self,
        writer_id: str,
        header: StreamHeader,
        appender: Appender | None,
        on_calls: Callable[[Calls], None],
        reporter: Reporter,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._clock = clock
        self.counts = WandbCounts()
        self.streams: dict[str, OpenStream] = {}  # the open one, and those that may be unwritten
        self.media_bytes_taken = 0  # from the queue
        self.failed_calls = 0
        self._writer_id = writer_id
        self._header = header
        self._appender = appender
        self._on_calls = on_calls
        self._reporter = reporter
        self._mapping = TagMapping(StreamSettings().updated(header.settings), reporter)
        self._converter = EventConverter(lambda problem: reporter.warn_once(problem, problem))
        self._filter = SettingsFilter(self._converter, reporter)
        self._filter.begin_arguments()
        self._stream: OpenStream | None = None
        self._last_ended: OpenStream | None = None
        self._streams_opened = 0
        self._position = 0
        self._unpublished: list[Write] = []
        self._series = SeriesTracker()
        self._on_step_axis: set[str] = set()  # the tags so far
        self._first_step: int | None = None
        self._latest_step: int | None = None
        self._stepless_tags: set[str] = set()  # that `log` has put at the latest step
        self._uncommitted: kinds.LogCall | None = None  # the script's, without a step
        self._own_summary: dict[str, Any] = {}  # of `update_summary`

    @property
    def has_open_stream(self) -> bool:
        return self._stream is not None

    @property
    def settings_filter(self) -> SettingsFilter:
        """For the dispatcher, which shows it the texts that are still queued."""
        return self._filter

    def record(self, calls: Calls, to_wandb: bool, media_bytes: int) -> None:
        """Record calls. Only scalars come more than one at a time."""
        if calls.kind is CallKind.RECORD:
            self._take_record(calls.values[0], calls.walltimes[0], media_bytes)
            return
        if calls.kind is CallKind.NEW_FILE:
            self._write_without_position(calls)
            return
        self._fill_in_steps(calls, to_wandb)
        self._on_calls(calls)
        if calls.kind in SCALAR_KINDS:
            self._add_scalars(calls, to_wandb)
        elif calls.values[0].summary.value:
            self._add_event(calls, to_wandb)
        else:
            self._write_without_position(calls, media_bytes=calls.values[0].ByteSize())

    def count_failure(self, what: str, error: Exception, calls: int = 1) -> None:
        self._reporter.failure(what, error)
        self.failed_calls += calls

    def open_stream(self) -> OpenStream:
        """Return the writer's stream. If the last one has ended, start another."""
        if self._stream:
            return self._stream
        self._streams_opened += 1
        self._position = 0
        name = self._writer_id
        settings = self._header.settings
        if self._streams_opened > 1:
            name += f"-{self._streams_opened}"
            settings = {k: v for k, v in settings.items() if k not in _FIRST_STREAM_ONLY}
        if not (self._appender and self._appender.seconds_stuck()):
            self.streams = {}
        self._stream = self.streams[name] = OpenStream(name)
        self._series = SeriesTracker()
        self._first_step = None
        self._add_record(kinds.Settings(settings))
        self._add_record(kinds.Config(self._header.config))
        self._add_record(kinds.Settings({"time": self._clock(), "format": FORMAT}))
        return self._stream

    def reopen_last_stream(self) -> None:
        """Go on with the stream that has ended, to give it another end. That needs no new file."""
        self._stream = self._stream or self._last_ended

    def publish(self) -> None:
        """Let the disk have what has been recorded."""
        self._add_settings_in_events()
        if self._appender and self._unpublished:
            dropped = self._appender.put(self._unpublished)
            self.counts.overflowed += sum(write.wandb_points for write in dropped)
        self._unpublished = []

    def _add_settings_in_events(self) -> None:
        for record in self._filter.take_records():
            self._add_record(record)

    def _track_series(self, tags: list[str], values: list[Any], steps: list[int]) -> bool:
        """Return whether alerts go by one of these scalars. Call it before they are added.

        What follows from them must be in the journal first, since it may decide their run.
        """
        settings = self.open_stream().spec.settings
        series = self._series
        if series.main is None:
            self._add_settings_in_events()
        on_axis = self._on_step_axis
        on_axis.update(filter(self._is_on_step_axis, set(tags) - on_axis))
        if not on_axis.issuperset(tags):
            is_kept = list(map(on_axis.__contains__, tags))
            tags, values = [*compress(tags, is_kept)], [*compress(values, is_kept)]
            steps = [*compress(steps, is_kept)]
        is_watched = series.add(tags, values, steps)
        if (series.main, series.main_went_back_to) != (
            settings.main_series,
            settings.main_went_back_to,
        ):
            first_curve_at = settings.first_curve_at or self._clock()
            main = {"main_series": series.main, "main_went_back_to": series.main_went_back_to}
            self._add_record(kinds.Settings(main | {"first_curve_at": first_curve_at}))
        if starts := series.take_new_starts():
            self._add_record(kinds.SeriesStarts(starts))
        if not_finite := series.take_not_finite():
            self._add_record(kinds.NotFinite(not_finite))
        return is_watched

    def _track_numbers(self, values: dict[str, Any], step: int) -> bool:
        if set(map(type, values.values())) != {float}:
            values = {tag: value for tag, value in values.items() if _is_number(value)}
        steps = [step] * len(values)
        return bool(values) and self._track_series(list(values), list(values.values()), steps)

    def _is_on_step_axis(self, tag: str) -> bool:
        series = self._mapping[tag]
        return series is not None and series.axis == STEP_AXIS

    def _has_steps(self) -> bool:
        return bool(self.open_stream().spec.series)

    def _write_without_position(self, calls: Calls, media_bytes: int = 0) -> None:
        """For what concerns only the event file, such as a graph, and needs no journal line."""
        batch = Batch(stream="", start=0, end=0, time=0, media_bytes=media_bytes)
        self._unpublished.append(Write(batch, calls, record=None))

    def _add_scalars(self, calls: Calls, to_wandb: bool) -> None:
        if not to_wandb:
            self._add_events(self._new_batch(positions=0), calls, [], is_watched=False)
            return
        self._filter.end_arguments()
        tags = calls.tags
        if calls.subfolder:
            tags = [series_name(calls.subfolder, tag) for tag in calls.tags]
        is_watched = self._track_series(tags, calls.values, calls.steps)
        batch = self._new_batch(positions=len(tags))
        batch.tags = tags
        batch.values = calls.values
        batch.steps = calls.steps
        batch.walltimes = calls.walltimes
        batch.ends = list(range(batch.start + 1, batch.end + 1))
        self._add_events(batch, calls, [], is_watched)

    def _add_event(self, calls: Calls, to_wandb: bool) -> None:
        (event,) = calls.values
        points = self._filter.points_for_rows(event, calls.subfolder) if to_wandb else []
        is_watched = self._track_numbers(dict(points), event.step)
        batch = self._new_batch(positions=min(1, len(points)))
        batch.add_event(points, event, batch.end)
        batch.media_bytes = event.ByteSize()
        replacements = []
        if points:  # a text may have been redacted, or have gone to the config
            for_wandb = dict(points)
            for tag, value in self._converter.points(event, calls.subfolder):
                if isinstance(value, str | dict) and for_wandb.get(tag) != value:
                    replacements.append((0, tag, for_wandb.get(tag)))
        self._add_events(batch, calls, replacements, is_watched)

    def _add_events(
        self, batch: Batch, calls: Calls, replacements: list[tuple[int, str, Any]], is_watched: bool
    ) -> None:
        has_scalars = batch.tags and calls.kind in SCALAR_KINDS
        events = kinds.Events(
            file=0,  # the appender knows this, and the two offsets
            start=0,
            end=0,
            count=batch.end - batch.start,
            step=self._series.main_step if is_watched else None,
            replacements=replacements,
            **(journal_file.pack_exact_values(batch.values)._asdict() if has_scalars else {}),
        )
        points = sum(map(bool, map(self._mapping.__getitem__, batch.tags)))
        self._add_write(Write(batch, calls, events, points))
        if not self.open_stream().spec.settings.has_second_step:
            iterations = map(self._mapping.counts_iterations, batch.tags)
            self._note_steps(set(compress(batch.steps, iterations)))

    def _note_steps(self, steps: set[int]) -> None:
        """Say once that the job is past its start, where it may yet call `wandb.init`."""
        if self._first_step is None:
            self._first_step = min(steps, default=None)
        if steps - {self._first_step} and not self.open_stream().spec.settings.has_second_step:
            self._add_record(kinds.Settings({"has_second_step": True}))

    def _take_record(self, record: JournalRecord, walltime: float, media_bytes: int) -> None:
        match record:
            case kinds.LogCall():
                self._take_script_log(record, walltime)
            case kinds.Table():
                self._add_record(record, int(self._mapping[record.tag] is not None), media_bytes)
            case kinds.SummaryChange():
                self._take_summary(record)
            case kinds.Settings({"asked_before_any_step": _}) if self._has_steps():
                pass
            case kinds.Traceback() if "output" in self.open_stream().spec.settings.withheld:
                pass
            case kinds.End():
                self._end_stream(record, walltime)
            case _:
                self._add_record(record)

    def _take_summary(self, record: kinds.SummaryChange) -> None:
        if record.by_script:
            for name in record.values:
                self._own_summary.pop(name, None)
        elif not record.of_trial:  # a later point of a trial's metric is to win
            self._own_summary.update(record.values)
        self._add_record(record)

    def _end_stream(self, end: kinds.End, walltime: float) -> None:
        if self._stream is None:
            return
        self._commit_script_row(walltime)
        self._add_record(kinds.Send(is_last=True))
        if self._own_summary:  # again, so that the last rows do not go over these values
            self._add_record(kinds.SummaryChange(self._own_summary))
        self.publish()  # first: an uploader that sees the end must see all that came before it
        self._add_record(end)
        self.publish()
        self._last_ended, self._stream = self._stream, None
        self._own_summary = {}

    def _commit_script_row(self, walltime: float) -> None:
        self._take_script_log(kinds.LogCall({}, commit=True), walltime)

    def _take_script_log(self, call: kinds.LogCall, walltime: float) -> None:
        """Record a `wandb.log` call.

        One that has no step and does not commit waits for the next.
        """
        values, step, unencoded, media = call.values, call.step, call.unencoded, call.media
        if earlier := self._uncommitted:
            values, unencoded, media = (
                earlier.values | values,
                earlier.unencoded + unencoded,
                earlier.media | media,
            )
        self._uncommitted = None
        if step is None and call.commit is False:
            self._uncommitted = kinds.LogCall(values, unencoded=unencoded, media=media)
            return
        if not (values or unencoded):
            return
        if step is None and type(values.get(STEP_AXIS)) is int:
            step = values[STEP_AXIS]
        if step is None:
            is_watched = any(map(self._series.is_watched, values))
        else:
            self._latest_step = step
            series = values.copy()
            series.pop(STEP_AXIS, None)
            is_watched = self._track_numbers(series, step)
        log = kinds.Log(
            step=self._latest_step or 0,
            is_stepless=step is None,
            is_uncommitted=call.step is not None and not call.commit,
            values=values,
            walltime=walltime,
            unencoded=unencoded,
            media=media,
            replaces=call.replaces,
            is_watched=is_watched,
            main_step=None if self._series.main_step == step else self._series.main_step,
        )
        self._add_record(log, self._mapping.count_kept(values))
        self._note_steps({self._position if step is None else step})  # wandb counts each call

    def _add_record(self, record: JournalRecord, points: int = 0, media_bytes: int = 0) -> None:
        """Every record passes here, on its way to the journal and to W&B."""
        record = _without_secrets(record)
        batch = self._new_batch(record.positions)
        if isinstance(record, kinds.SpecRecord):
            self.open_stream().spec.apply(record)
        batch.record = record
        # It has no points, and five empty lists for each call would set off full collections.
        batch.values = batch.steps = batch.walltimes = batch.ends = cast(list[Any], batch.tags)
        batch.media_bytes = media_bytes
        self._add_write(Write(batch, None, record, points))

    def _new_batch(self, positions: int) -> Batch:
        stream = self.open_stream().name
        start = self._position
        self._position += positions
        return Batch(stream, start, self._position, self._clock())

    def _add_write(self, write: Write) -> None:
        self._unpublished.append(write)
        offered = self.counts.offered
        offered[write.batch.stream] = offered.get(write.batch.stream, 0) + write.wandb_points

    def _fill_in_steps(self, calls: Calls, to_wandb: bool) -> None:
        """`log` without a step takes the latest one, and moves on when a tag comes again."""
        if calls.steps[0] is None:
            step = self._latest_step or 0
            if not self._stepless_tags.isdisjoint(calls.tags):
                step += 1
            self._move_to(step)
            self._stepless_tags.update(calls.tags)
            calls.steps[:] = [step] * len(calls.tags)
        elif calls.kind in SCALAR_KINDS and to_wandb:
            for tag, step in zip(reversed(calls.tags), reversed(calls.steps), strict=True):
                if self._mapping.counts_iterations(tag):
                    self._move_to(step)
                    break
        if calls.kind is CallKind.EVENT:
            calls.values[0].step = calls.steps[0]

    def _move_to(self, step: int) -> None:
        if step != self._latest_step:
            self._commit_script_row(self._clock())  # as in wandb, a new step commits
            self._latest_step = step
            self._stepless_tags = set()


def _is_number(value: Any) -> bool:
    """The script may give wandb an integer that no float can hold."""
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < INT64_LIMIT)


def _without_secrets(record: JournalRecord) -> JournalRecord:
    if isinstance(record, kinds.Log) and not (record.unencoded or record.media):
        return msgspec.structs.replace(record, values=redact.scrubbed(record.values))
    if not isinstance(record, kinds.Settings):
        return msgspec.structs.replace(record, **redact.scrubbed(msgspec.structs.asdict(record)))
    # The others say which run this is, and a password may happen to be the project's name.
    free_texts = {name: record.values[name] for name in record.values.keys() & _FREE_SETTINGS}
    return kinds.Settings(record.values | redact.scrubbed(free_texts))


# Whether this rank logs, and what each of its streams opens with.

# Together, these tell one launch from the next wherever its launcher allows that.
_LAUNCH_VARIABLES = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
# git takes milliseconds. On a file system that hangs, the job goes on without its commit.
_GIT_SECONDS = 2
# With the pid, this tells one process from every other that has written in a folder.
_INTERPRETER = secrets.token_hex(4)


class Rank(NamedTuple):
    """Where a process stands in its job."""

    rank: int
    world_size: int


def stream_header_for(
    config: WandBConfig, log_folder: LogFolder, job: str, reporter: Reporter
) -> StreamHeader:
    """Return a writer's settings and config, redacted.

    Writers that a process has open on one folder at the same time have the same `job`.
    """
    run_config = plain_config(config.config, reporter)
    settings = settings_of_run(config, log_folder, session_settings={})
    settings["folder"] = str(log_folder)
    settings["origin"] = this_origin()
    settings["mode"] = config.mode
    settings["process"] = f"{_INTERPRETER}.{os.getpid()}"
    settings["job"] = job
    if hasattr(sys, "ps1"):  # IPython sets it too
        settings["is_interactive"] = True
    rank, world_size = process_rank(config)
    if world_size > 1:
        launch = [str(world_size), *(os.environ.get(name, "") for name in _LAUNCH_VARIABLES)]
        settings |= {"launch": ",".join(launch), "rank": rank}
    if any(os.environ.get(name, "").strip().strip("0") for name in _RESTART_COUNTS):
        settings["is_restart"] = True
    if job_id := os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID"):
        settings["scheduler_job"] = job_id.strip()
    if start := environment.slurm_attempt():
        settings["slurm"] = start
    settings |= _describe_process(settings.get("withheld", []))
    return StreamHeader(settings, run_config)


def settings_of_run(
    config: WandBConfig, log_folder: LogFolder, session_settings: dict[str, Any]
) -> dict[str, Any]:
    """As `run_settings`, for this folder and this rank."""
    settings = run_settings(config, session_settings)
    if kept_back := withheld(session_settings):
        settings["withheld"] = kept_back
    settings["default_name"] = default_run_name(log_folder.path)
    if config.rank == "all":
        run_key = f"rank{process_rank(config).rank}"
        settings["slot"] = run_key
        settings.setdefault("group", log_folder.path.name)
        for name in settings.keys() & {"run_id", "name", "default_name"}:
            settings[name] += f"-{run_key}"
    return settings


def process_rank(config: WandBConfig) -> Rank:
    """Return the rank from the fork's arguments, else torch.distributed, else the launcher."""
    if config._rank_and_world_size:
        return Rank(*config._rank_and_world_size)
    distributed = sys.modules.get("torch.distributed")  # the script may have no torch
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank in os.environ and size in os.environ:
            return Rank(int(os.environ[rank]), int(os.environ[size]))
    return Rank(0, 1)


def logs_on_this_rank(config: WandBConfig) -> bool:
    """Raises ValueError if the config names a rank that the job does not have."""
    if config.rank in (None, "all"):
        return True
    rank, world_size = process_rank(config)
    if config.rank == "first":
        return rank == 0
    if config.rank == "last":
        return rank == world_size - 1
    if isinstance(config.rank, int) and config.rank >= world_size:
        name = "rank"
        if os.environ.get("TBSHIM_RANK", "").strip() == str(config.rank):
            name = "TBSHIM_RANK"
        raise ValueError(f"{name} is {config.rank}; use first, last, all or 0 to {world_size - 1}")
    return rank == config.rank


def _describe_process(kept_back: list[str]) -> dict[str, Any]:
    """Return the command line, host and git commit, for a run that is synced later or rebuilt."""
    described: dict[str, Any] = {}
    if "command" not in kept_back:
        described["command"] = redact.command_line(list(map(str, sys.argv)))
    if "host" not in kept_back:
        described["host"] = redact.scrub(wandb_setting("host", {}) or socket.gethostname())
    if "git_commit" not in kept_back:
        described["git_commit"] = wandb_setting("git_commit", {}) or _git_commit()
    return described


@functools.cache
def _git_commit() -> str | None:
    """Return the commit of the working folder. It is looked up once, like the process's code."""
    found: list[str] = []

    def look_up() -> None:
        root = wandb_setting("git_root", {}) or "."
        found.append(git(root, "rev-parse", "--quiet", "--verify", "HEAD").strip())

    Worker("git", report_background_error).put(look_up).wait(_GIT_SECONDS)
    return next(filter(None, found), None)
