"""Gives a writer's calls their positions in its stream, and builds a stream's first records."""

import functools
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple, cast

import msgspec

from tbshim._base import environment, records, redact
from tbshim._base.plain_data import plain_config
from tbshim._base.records import SCALAR_KINDS, CallKind, Calls
from tbshim._base.reporter import Reporter, report_background_error
from tbshim._base.threads import Worker
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import Batch
from tbshim._folder.event_files import this_origin
from tbshim._folder.event_points import EventConverter, SettingsFilter
from tbshim._folder.formats import FORMAT
from tbshim._folder.journal_file import pack_exact_values
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.record_kinds import JournalRecord
from tbshim._folder.series import SeriesTracker
from tbshim._rows.tag_mapping import STEP_AXIS, TagMapping
from tbshim._settings.config import LABELS, WandBConfig
from tbshim._settings.defaults import default_run_name, run_settings, wandb_setting, withheld
from tbshim._writer.appender import Appender, Write

# Only these settings are redacted. The others identify the run, and a password may happen to be
# the project's name.
_FREE_TEXT_SETTINGS = (*LABELS, "default_name")
_FIRST_STREAM_ONLY = ("resume", "resume_from", "fork_from")
# Together, these tell one launch from the next wherever its launcher allows that.
_LAUNCH_VARIABLES = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
# git takes milliseconds. On a file system that hangs, the job continues without its commit.
_GIT_SECONDS = 2
# With the pid, this tells one process from every other that has written in a folder.
_INTERPRETER_ID = secrets.token_hex(4)


@dataclass
class OpenStream:
    """The stream that a writer is writing."""

    name: str
    spec: kinds.RunSpec = field(default_factory=kinds.RunSpec)


class StreamHeader(NamedTuple):
    """The first records of each of a writer's streams."""

    settings: dict[str, Any]
    config: dict[str, Any]


class Recorder:
    """Turns calls into writes with positions, and passes those to the appender.

    Only the dispatcher's thread calls it. `on_calls` gets all the calls that go to an event file.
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
        self.counts = records.WandbCounts()
        self.streams: dict[str, OpenStream] = {}  # the open one, and those that may be unwritten
        self.media_bytes_taken = 0  # from the queue of calls
        self.failed_calls = 0
        self._writer_id = writer_id
        self._header = header
        self._appender = appender
        self._on_calls = on_calls
        self._reporter = reporter
        self._clock = clock
        self._mapping = TagMapping(kinds.StreamSettings().updated(header.settings), reporter)
        self._converter = EventConverter(lambda problem: reporter.warn_once(problem, problem))
        self.settings_filter = SettingsFilter(self._converter, reporter)
        self.settings_filter.begin_arguments()
        self.stream: OpenStream | None = None
        self._last_ended: OpenStream | None = None
        self._streams_opened = 0
        self._position = 0
        self._unpublished: list[Write] = []
        self._series = SeriesTracker()
        self._step_axis_tags: set[str] = set()
        self._first_step: int | None = None
        self._latest_step: int | None = None
        self._stepless_tags: set[str] = set()  # that `log` has put at the latest step
        self._uncommitted = kinds.LogCall({})  # the script's `wandb.log` calls without a step
        self._summary: dict[str, Any] = {}  # the values of `update_summary`

    def record(self, calls: Calls, to_wandb: bool, media_bytes: int) -> None:
        """Record calls. Only scalars come more than one at a time."""
        if calls.kind is CallKind.RECORD:
            self._handle_record(calls.values[0], calls.walltimes[0], media_bytes)
            return
        if calls.kind is CallKind.NEW_FILE:
            self._add_without_position(calls)
            return
        self._fill_in_steps(calls, to_wandb)
        self._on_calls(calls)
        if calls.kind is CallKind.EVENT and not calls.values[0].summary.value:
            self._add_without_position(calls, media_bytes=calls.values[0].ByteSize())
        elif calls.kind is CallKind.EVENT:
            self._add_event(calls, to_wandb)
        elif to_wandb:
            self._add_scalars(calls)
        else:
            self._add_write(kinds.Events(0, 0, 0, count=0), calls)

    def count_failure(self, what: str, error: Exception, calls: int = 1) -> None:
        """Report an error that has cost a number of calls."""
        self._reporter.failure(what, error)
        self.failed_calls += calls

    def open_stream(self) -> OpenStream:
        """Return the writer's stream. If the last one has ended, start another."""
        if self.stream:
            return self.stream
        self._streams_opened += 1
        self._position = 0
        name = self._writer_id
        settings = self._header.settings
        if self._streams_opened > 1:
            name += f"-{self._streams_opened}"
            settings = {k: v for k, v in settings.items() if k not in _FIRST_STREAM_ONLY}
        if not (self._appender and self._appender.seconds_stuck()):
            self.streams = {}
        self.stream = self.streams[name] = OpenStream(name)
        self._series = SeriesTracker()
        self._first_step = None
        self._add_record(kinds.Settings(settings))
        self._add_record(kinds.Config(self._header.config))
        self._add_record(kinds.Settings({"time": self._clock(), "format": FORMAT}))
        return self.stream

    def reopen_last_stream(self) -> None:
        """Continue the stream that has ended, to give it another end. That needs no new file."""
        self.stream = self.stream or self._last_ended

    def publish(self) -> None:
        """Pass all that has been recorded to the appender."""
        self._add_settings_from_events()
        if self._appender and self._unpublished:
            dropped = self._appender.put(self._unpublished)
            self.counts.overflowed += sum(write.wandb_points for write in dropped)
        self._unpublished = []

    def _fill_in_steps(self, calls: Calls, to_wandb: bool) -> None:
        """Follow the writer's latest step, and give that step to calls that have none."""
        if calls.steps[0] is None:
            is_repeated = not self._stepless_tags.isdisjoint(calls.tags)  # this starts a new step
            step = (self._latest_step or 0) + is_repeated
            self._move_to_step(step)
            self._stepless_tags.update(calls.tags)
            calls.steps[:] = [step] * len(calls.tags)
        elif calls.kind in SCALAR_KINDS and to_wandb:
            for tag, step in zip(reversed(calls.tags), reversed(calls.steps), strict=True):
                if self._mapping.counts_iterations(tag):
                    self._move_to_step(step)
                    break
        if calls.kind is CallKind.EVENT:
            calls.values[0].step = calls.steps[0]

    def _move_to_step(self, step: int) -> None:
        if step != self._latest_step:
            self._add_log_call(kinds.LogCall({}), self._clock())  # as in wandb, a new step commits
            self._latest_step = step
            self._stepless_tags = set()

    def _add_without_position(self, calls: Calls, media_bytes: int = 0) -> None:
        """Add calls that concern only the event file, such as a graph, and need no journal line."""
        batch = Batch(stream="", start=0, end=0, time=0, media_bytes=media_bytes)
        self._unpublished.append(Write(batch, calls, record=None))

    def _add_scalars(self, calls: Calls) -> None:
        """Add scalars that W&B is to get. Each takes a position."""
        self.settings_filter.expects_arguments = False
        tags = calls.tags
        if calls.subfolder:
            tags = [records.series_name(calls.subfolder, tag) for tag in tags]
        is_watched = self._track_series(tags, calls.values, calls.steps)
        step = self._series.main_step if is_watched else None
        exact = pack_exact_values(calls.values)
        # The appender fills in the file and the two offsets.
        events = kinds.Events(0, 0, 0, count=len(tags), step=step, **exact)
        self._add_write(events, calls, self._count_for_wandb(tags))
        self._track_second_step(compress(calls.steps, map(self._mapping.counts_iterations, tags)))

    def _add_event(self, calls: Calls, to_wandb: bool) -> None:
        """Add one event with a summary. It takes a position if it has points for W&B."""
        (event,) = calls.values
        points = self.settings_filter.points_for_rows(event, calls.subfolder) if to_wandb else []
        for_wandb = dict(points)
        is_watched = self._track_numbers(for_wandb, event.step)
        step = self._series.main_step if is_watched else None
        replacements = []
        if points:  # a text may have been redacted, or have gone to the config
            for tag, value in self._converter.points(event, calls.subfolder):
                if isinstance(value, str | dict) and for_wandb.get(tag) != value:
                    replacements.append((0, tag, for_wandb.get(tag)))
        tags = [point.tag for point in points]
        events = kinds.Events(0, 0, 0, min(1, len(tags)), step, replacements=replacements)
        self._add_write(events, calls, self._count_for_wandb(tags), event.ByteSize())
        self._track_second_step(event.step for tag in tags if self._mapping.counts_iterations(tag))

    def _count_for_wandb(self, tags: list[str]) -> int:
        return sum(map(bool, map(self._mapping.__getitem__, tags)))

    def _track_series(self, tags: list[str], values: list[Any], steps: list[int]) -> bool:
        """Journal what scalars show about their series, and return whether alerts watch any.

        Call it before the scalars are added, since these records may decide the scalars' run.
        """
        settings = self.open_stream().spec.settings
        series = self._series
        if series.main is None:
            self._add_settings_from_events()
        for tag in set(tags) - self._step_axis_tags:
            if (target := self._mapping[tag]) and target.axis == STEP_AXIS:
                self._step_axis_tags.add(tag)
        if not self._step_axis_tags.issuperset(tags):
            is_kept = list(map(self._step_axis_tags.__contains__, tags))
            tags, values = [*compress(tags, is_kept)], [*compress(values, is_kept)]
            steps = [*compress(steps, is_kept)]
        is_watched = series.add(tags, values, steps)
        main = {"main_series": series.main, "main_went_back_to": series.main_went_back_to}
        if any(getattr(settings, name) != value for name, value in main.items()):
            first_curve_at = settings.first_curve_at or self._clock()
            self._add_record(kinds.Settings(main | {"first_curve_at": first_curve_at}))
        if starts := series.pop_new_starts():
            self._add_record(kinds.SeriesStarts(starts))
        if not_finite := series.pop_not_finite():
            self._add_record(kinds.NotFinite(not_finite))
        return is_watched

    def _track_numbers(self, values: dict[str, Any], step: int) -> bool:
        """Call `_track_series` for the numbers among some values of one step."""
        if set(map(type, values.values())) != {float}:
            values = {tag: value for tag, value in values.items() if _is_number(value)}
        steps = [step] * len(values)
        return bool(values) and self._track_series(list(values), list(values.values()), steps)

    def _track_second_step(self, steps: Iterable[int]) -> None:
        """Journal once that the job is past its first step, where it may yet call `wandb.init`."""
        if self.open_stream().spec.settings.has_second_step:
            return
        iterations = set(steps)
        if self._first_step is None:
            self._first_step = min(iterations, default=None)
        if iterations - {self._first_step}:
            self._add_record(kinds.Settings({"has_second_step": True}))

    def _handle_record(self, record: JournalRecord, walltime: float, media_bytes: int) -> None:
        """Add a call that is only for W&B."""
        match record:
            case kinds.LogCall():
                self._add_log_call(record, walltime)
            case kinds.Table():
                self._add_record(record, self._count_for_wandb([record.tag]), media_bytes)
            case kinds.SummaryChange():
                self._add_summary_change(record)
            case kinds.Settings({"asked_before_any_step": _}) if self.open_stream().spec.series:
                pass
            case kinds.Traceback() if "output" in self.open_stream().spec.settings.withheld:
                pass
            case kinds.End():
                self._end_stream(record, walltime)
            case _:
                self._add_record(record)

    def _add_summary_change(self, change: kinds.SummaryChange) -> None:
        if change.by_script:
            for name in change.values:
                self._summary.pop(name, None)
        elif not change.of_trial:  # a later point of a trial's metric is to win
            self._summary.update(change.values)
        self._add_record(change)

    def _end_stream(self, end: kinds.End, walltime: float) -> None:
        if self.stream is None:
            return
        self._add_log_call(kinds.LogCall({}), walltime)  # commits the script's open row
        self._add_record(kinds.Send(is_last=True))
        if self._summary:  # again, so that the last rows do not overwrite these values
            self._add_record(kinds.SummaryChange(self._summary))
        self.publish()  # first: an uploader that sees the end must see all that came before it
        self._add_record(end)
        self.publish()
        self._last_ended, self.stream = self.stream, None
        self._summary = {}

    def _add_log_call(self, call: kinds.LogCall, walltime: float) -> None:
        """Add a `wandb.log` call. A call without a step or a commit is merged into the next."""
        values = self._uncommitted.values | call.values
        unencoded = self._uncommitted.unencoded + call.unencoded
        media = self._uncommitted.media | call.media
        step = call.step
        if step is None and call.commit is False:
            self._uncommitted = kinds.LogCall(values, unencoded=unencoded, media=media)
            return
        self._uncommitted = kinds.LogCall({})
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
        self._track_second_step({self._position if step is None else step})  # wandb counts calls

    def _add_settings_from_events(self) -> None:
        for record in self.settings_filter.pop_records():
            self._add_record(record)

    def _add_record(self, record: JournalRecord, points: int = 0, media_bytes: int = 0) -> None:
        """Add a journal record, with secrets removed."""
        record = _without_secrets(record)
        if isinstance(record, kinds.SpecRecord):
            self.open_stream().spec.apply(record)
        self._add_write(record, None, points, media_bytes)

    def _add_write(
        self, record: JournalRecord, calls: Calls | None, points: int = 0, media_bytes: int = 0
    ) -> None:
        """Give a record the next positions. `points` is the number that W&B is to get."""
        stream = self.open_stream().name
        end = self._position + record.positions
        batch = Batch(stream, self._position, end, self._clock(), media_bytes=media_bytes)
        # Five empty lists for each call would trigger full garbage collections.
        batch.values = batch.steps = batch.walltimes = batch.ends = cast(list[Any], batch.tags)
        self._position = end
        self._unpublished.append(Write(batch, calls, record, points))
        self.counts.offered[stream] = self.counts.offered.get(stream, 0) + points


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
    settings["process"] = f"{_INTERPRETER_ID}.{os.getpid()}"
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
    if attempt := environment.slurm_attempt():
        settings["slurm"] = attempt
    # A run that is synced later, or rebuilt, cannot get these three from wandb.
    withheld_names = settings.get("withheld", [])
    if "command" not in withheld_names:
        settings["command"] = redact.command_line(list(map(str, sys.argv)))
    if "host" not in withheld_names:
        settings["host"] = redact.scrub(wandb_setting("host", {}) or socket.gethostname())
    if "git_commit" not in withheld_names:
        settings["git_commit"] = wandb_setting("git_commit", {}) or _git_commit()
    return StreamHeader(settings, run_config)


def settings_of_run(
    config: WandBConfig, log_folder: LogFolder, session_settings: dict[str, Any]
) -> dict[str, Any]:
    """Return `run_settings`, completed for a log folder and for this process's rank."""
    settings = run_settings(config, session_settings)
    if withheld_names := withheld(session_settings):
        settings["withheld"] = withheld_names
    settings["default_name"] = default_run_name(log_folder.path)
    if config.rank == "all":
        rank, _ = process_rank(config)
        settings["slot"] = run_key = f"rank{rank}"
        settings.setdefault("group", log_folder.path.name)
        for name in settings.keys() & {"run_id", "name", "default_name"}:
            settings[name] += f"-{run_key}"
    return settings


def process_rank(config: WandBConfig) -> tuple[int, int]:
    """Return the rank and world size from the config, torch.distributed or else the launcher."""
    if config._rank_and_world_size:
        return config._rank_and_world_size
    distributed = sys.modules.get("torch.distributed")  # the script may have no torch
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def logs_on_this_rank(config: WandBConfig) -> bool:
    """Return whether this process logs. Raises ValueError if the job lacks the config's rank."""
    if config.rank in (None, "all"):
        return True
    rank, world_size = process_rank(config)
    if isinstance(config.rank, int) and config.rank >= world_size:
        is_from_variable = os.environ.get("TBSHIM_RANK", "").strip() == str(config.rank)
        name = "TBSHIM_RANK" if is_from_variable else "rank"
        raise ValueError(f"{name} is {config.rank}; use first, last, all or 0 to {world_size - 1}")
    return rank == {"first": 0, "last": world_size - 1}.get(str(config.rank), config.rank)


@functools.cache
def _git_commit() -> str | None:
    """Return the commit of the working folder. It is read once, as the process's code is."""
    found: list[str] = []

    def look_up() -> None:
        root = wandb_setting("git_root", {}) or "."
        found.append(environment.git(root, "rev-parse", "--quiet", "--verify", "HEAD").strip())

    Worker("git", report_background_error).put(look_up).wait(_GIT_SECONDS)
    return next(filter(None, found), None)


def _is_number(value: Any) -> bool:
    """Return whether a value is a float or an int64. wandb also accepts far larger integers."""
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < records.INT64_LIMIT)


def _without_secrets(record: JournalRecord) -> JournalRecord:
    if isinstance(record, kinds.Settings):
        texts = {name: record.values[name] for name in record.values.keys() & _FREE_TEXT_SETTINGS}
        return kinds.Settings(record.values | redact.scrubbed(texts))
    if isinstance(record, kinds.Log) and not (record.unencoded or record.media):  # the fast path
        return msgspec.structs.replace(record, values=redact.scrubbed(record.values))
    return msgspec.structs.replace(record, **redact.scrubbed(msgspec.structs.asdict(record)))
