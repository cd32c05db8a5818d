"""Works out the status of each run in a folder, and which of its series W&B does not get."""

import contextlib
import math
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tbshim._base.records import Confirmation
from tbshim._base.reporter import SilentReporter, join_limited
from tbshim._base.threads import Flag
from tbshim._cli.offline_parts import OfflineParts
from tbshim._cli.survey import RunFolder
from tbshim._folder import leases
from tbshim._folder.batches import Batch
from tbshim._folder.journal_file import lines_of
from tbshim._folder.leases import LeaseState
from tbshim._folder.record_kinds import Events, Log, SummaryChange
from tbshim._reading import run_description
from tbshim._reading.journal_stream import JournalStream
from tbshim._reading.plain_files import PlainFiles, end_of_file
from tbshim._reading.reader import RunReader, find_unsent
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.row_builder import PendingRows
from tbshim._rows.source_ranges import SentRanges, Thinned
from tbshim._rows.tag_mapping import TagMapping, matches
from tbshim._runs import protocols, run_lease
from tbshim._runs.jobs import RunJobs, expected_to_log, find_divergences, idle_limit, is_past_start
from tbshim._runs.protocols import RunUnreadable, Server
from tbshim._runs.registry import Registry, registry_for
from tbshim._runs.run_record import RunRecord, SyncOverrides
from tbshim._runs.upload_state import ServerState, UploadState
from tbshim._upload import connect
from tbshim._upload.readback import Deadline, is_complete, read_back

# Names what a folder has and its run is not meant to get. People delete folders on our word.

_MAX_SERIES_NAMED = 20  # `--json` has them all
_EXCLUDED = "as excluded"
_ONCE_EXCLUDED = "at least in part, by an earlier sync's --exclude"
_WITHOUT_AXIS = "for want of an x-axis (see tbshim sync --axes)"
_THINNED = "in part, as thinned (tbshim rebuild --every 1 sends them all)"
_PAST_LIMITS = "at least in part, as past W&B's limits"
_WHILE_DISABLED = "and in no file, since the program logged them to a disabled wandb"
_REPLACED = "at least in part, since a rebuild has dropped the points that later ones replaced"
_RETIRED = "all that a rewind has cut off, or that went to a run which has been deleted"


class LeftOutSeries(NamedTuple):
    """The series that are left out for one reason."""

    reason: str
    series: list[str]

    def describe(self) -> str:
        listed = join_limited(list(map(repr, self.series)), _MAX_SERIES_NAMED)
        if len(self.series) > _MAX_SERIES_NAMED:
            listed += " (see --json)"
        return f"{self.reason}: {listed}" if listed else self.reason


def with_former_excludes(record: RunRecord, given: SyncOverrides) -> SyncOverrides:
    """Return a sync's flags, with the globs that its `--exclude` replaces. Their holes stay."""
    stored = record.overrides
    former = set(stored.exclude or ())
    if given.exclude is None or former <= set(given.exclude):
        return given
    return given.updated(
        SyncOverrides(once_excluded=sorted(former.union(stored.once_excluded or ())))
    )


def find_left_out(streams: RunStreams, sent: SentRanges) -> list[LeftOutSeries]:
    """Read the whole folder, as if for an empty run that is thinned as the one with `sent` is."""
    empty = SentRanges(streams.current_backfill)
    empty.thinned = {name: Thinned(sent.every_for(name, 1)) for name in sent.calls}
    reader = RunReader(streams, empty, PendingRows())
    found: dict[str, set[str]] = defaultdict(set)
    disabled = set()
    for stream in streams.journals().values():
        if stream.spec.settings.mode == "disabled":
            disabled.add(stream.name)
            found[_WHILE_DISABLED].update(stream.spec.settings.logged_before)
    for batch in reader.read():
        if batch.stream in disabled:
            found[_WHILE_DISABLED].update(_without_values(batch))
        found[_PAST_LIMITS].update(_too_large(reader))
    reader.pending.rows.close_all()
    found[_PAST_LIMITS].update(_too_large(reader))

    mappings = reader.tag_mappings()
    for tag in reader.skipped():
        found[_why_skipped(tag, mappings)].add(tag)
    found[_THINNED].update(reader.thinned_tags())
    if streams.branches:
        found[_REPLACED].update(+streams.branches.dropped)
    record = streams.record
    for glob in record.overrides.once_excluded or ():
        tags = (tag for mapping in mappings for tag, series in mapping.items() if series)
        found[_ONCE_EXCLUDED].update(tag for tag in tags if matches(tag, glob))

    left_out = [LeftOutSeries(reason, sorted(series)) for reason, series in found.items() if series]
    if record.streams.retired:
        left_out.append(LeftOutSeries(_RETIRED, []))
    return left_out


def _why_skipped(tag: str, mappings: list[TagMapping]) -> str:
    if any(mapping.excludes(tag) for mapping in mappings):
        return _EXCLUDED
    # A mapping that is full takes in no more tags.
    return _WITHOUT_AXIS if any(tag in mapping for mapping in mappings) else _PAST_LIMITS


def _without_values(batch: Batch) -> list[str]:
    """Return the names of what a journal could not hold of a call, such as an image."""
    return batch.record.unencoded if isinstance(batch.record, Log | SummaryChange) else []


def _too_large(reader: RunReader) -> list[str]:
    rows = reader.pending.rows.take_complete()
    return [value.name for row in rows for value in protocols.fit_to_limits(row, ()).left_out]


# Works out how a run's trainer is doing, for `tbshim status`.


@dataclass
class TrainerStatus:
    """Its times are by the trainer's clock."""

    step: int | None = None
    logged_at: float | None = None
    diverged: list[str] = field(default_factory=list)  # the series
    has_failed: bool = False  # or was killed, and no restart has begun
    reason: str | None = None  # why it has failed
    # By process: when it last logged to this run, or began to. Only those that are expected to.
    heard_at: dict[str | None, float] = field(default_factory=dict)
    idle_limit: float = math.inf

    def health(
        self, now: float, elsewhere: Mapping[str | None, float], max_idle: float | None
    ) -> str:
        """`elsewhere` says when each process last logged to any run."""
        heard = [max(time, elsewhere.get(process, 0)) for process, time in self.heard_at.items()]
        if heard and now - max(heard) >= (self.idle_limit if max_idle is None else max_idle):
            return "stalled"
        return "diverged" if self.diverged else "ok"


def trainer_status(streams: RunStreams) -> TrainerStatus:
    status = _by_journals(streams.jobs()) if streams.journals() else TrainerStatus()
    status.has_failed = streams.exit_code() != 0 and not status.heard_at
    if status.has_failed:
        status.reason = _reason_for_failure(streams)
    if status.logged_at is None:
        for stream in streams.trainer_streams():
            if isinstance(stream, PlainFiles):
                _add_plain_files(status, stream, streams)
    return status


def _reason_for_failure(streams: RunStreams) -> str:
    """Return the last line of the trainer's exception, or else how its process has ended."""
    exit_code = streams.exit_code()
    if exit_code is None:
        return "killed by a signal, or its machine was lost"
    journals = streams.journals()
    for attempt in streams.jobs().trainers()[-1:]:
        for stream in attempt.streams:
            if stream.key in journals and (error := journals[stream.key].spec.settings.error):
                return error
    with contextlib.suppress(ValueError):  # by convention, 128 plus the number of a signal
        return f"exit code {exit_code} ({signal.Signals(exit_code - 128).name})"
    return f"exit code {exit_code}"


def _by_journals(jobs: RunJobs) -> TrainerStatus:
    status = TrainerStatus(diverged=[name for bad in find_divergences(jobs) for name in bad.series])
    for job in jobs.trainers():
        activities = [stream.activity for stream in job.streams]
        steps = [activity.last_step for activity in activities if activity.last_step is not None]
        times = [activity.logged_at for activity in activities if activity.logged_at is not None]
        status.step = max(steps, default=status.step)
        status.logged_at = max(times, default=status.logged_at)
    for stream in expected_to_log(jobs):
        heard_at = stream.activity.logged_at or stream.started
        status.heard_at[stream.process] = max(heard_at, status.heard_at.get(stream.process, 0))
        if is_past_start(stream):
            status.idle_limit = min(status.idle_limit, idle_limit(jobs, stream))
    return status


def _add_plain_files(status: TrainerStatus, files: PlainFiles, streams: RunStreams) -> None:
    """Nothing says whether their writer is alive, so it is never taken for stalled."""
    mapping = streams.tag_mapping(files, backfill=0)
    with contextlib.suppress(OSError):
        for path in sorted(files.paths.values(), key=lambda path: -path.stat().st_mtime):
            status.logged_at = status.logged_at or path.stat().st_mtime
            status.step, status.diverged = end_of_file(path, mapping.counts_iterations)
            if status.step is not None:
                return


# Works out how each run of a folder stands, for `tbshim status`.

# A journal is written just before its events, so a kill can come between the two. What a writer
# recorded in its last moments may thus be absent from an event file that nobody has damaged.
_LAST_WRITE_SECONDS = 2
_BEATS_TO_DECIDE = 60  # more than the lease of a dead host can take, also on a FUSE mount
# A point takes up to two minutes to be grouped, uploaded, shown and confirmed.
DEFAULT_MAX_LAG = 300.0


@dataclass
class RunStatus:
    """One line of the output. docs/monitoring.md describes the fields."""

    folder: str
    id: str | None  # None until a writer or a sync has made the run
    url: str | None
    points: int
    missing: int
    in_flight: int  # not confirmed yet, and not overdue
    refused: int
    left_out: int  # values that were too large for W&B, or that wandb could not encode
    lag: float  # the age in seconds of the oldest point that is missing or in flight
    confirmation: Confirmation
    is_on_server: bool
    thinned: int  # points that `every` leaves out
    name: str | None
    trainer: TrainerStatus
    written_at: float  # when one of its event files was last modified
    health: str = ""
    state: str = ""
    needs_verify: bool = False  # the checkpoint has points that the server lacks
    unsent_parts: list[str] = field(default_factory=list)  # wandb's offline parts, by path
    part_problems: list[str] = field(default_factory=list)  # of those that a sync could not send
    not_for_wandb: list[LeftOutSeries] = field(default_factory=list)  # only with a server


def statuses_in(
    run_folder: RunFolder,
    server: Server | None,
    on_problem: Callable[[str], None],
    max_lag: float = DEFAULT_MAX_LAG,
) -> Iterator[RunStatus]:
    """Yield the status of each run in a folder. With a server, each is checked against it.

    A point that is being uploaded counts as missing once it has waited for `max_lag` seconds.
    """
    folder = run_folder.folder
    give_up_at = folder.machine.uptime() + _BEATS_TO_DECIDE * folder.heartbeat_seconds
    while LeaseState.UNDECIDED in leases.states_in(folder).values():
        if folder.machine.uptime() > give_up_at:
            raise OSError("cannot tell whether its job is live, since a *.lease file is unreadable")
        time.sleep(folder.poll_seconds)
        folder.download()
    registry = registry_for(folder, read_only=True)
    runs = registry.read()
    stored_ids = {run.id for run in runs}
    for record in run_folder.runs_to_sync(registry, runs):
        streams = RunStreams(
            folder,
            record,
            SilentReporter(),
            on_problem,
            current_backfill=record.last_backfill,
            state_folder=registry.folder.path,
        )
        streams.find(run_folder.event_files)
        for stream in streams.journals().values():
            _report_short_event_files(stream, on_problem)
        upload_state = registry.upload_state_of(record)
        status = _status_from_upload_state(streams, upload_state)
        parts = OfflineParts(streams, registry)
        status.unsent_parts = [str(part.path) for part in parts.unsent()]
        status.part_problems = parts.problems()
        if server:
            _correct_by_server(status, streams, registry, upload_state, server)
        status.state = _state(streams, registry, status.is_on_server)
        is_uploading = status.state == "live" or run_lease.is_leased(registry, record.id)
        if (is_uploading and status.lag <= max_lag and not status.needs_verify) or (
            not server and _has_just_ended(streams, upload_state, max_lag)
        ):
            status.missing, status.in_flight = 0, status.missing
        status.name = status.name or run_folder.name
        if record.id not in stored_ids:
            status.id = None
        yield status


def _status_from_upload_state(streams: RunStreams, upload_state: UploadState) -> RunStatus:
    record = streams.record
    state = upload_state.server_state or ServerState()
    confirmed = streams.sent_ranges_for(upload_state.confirmed, upload_state)
    in_flight = streams.sent_ranges_for(upload_state.latest_progress, upload_state)
    unsent = find_unsent(streams, in_flight)
    points = streams.points_in(in_flight) + unsent.points
    missing = max(0, points - streams.points_in(confirmed))
    lag = 0.0
    if missing and (oldest := find_unsent(streams, confirmed, only_oldest=True).oldest):
        lag = max(0, time.time() - oldest)
    return RunStatus(
        folder=str(streams.folder),
        id=record.wandb_id,
        url=record.url,
        points=points,
        missing=missing,
        in_flight=0,
        refused=sum(sources.points for sources in record.streams.refused),
        left_out=in_flight.left_out,
        lag=lag,
        thinned=in_flight.thinned_points + unsent.thinned,
        name=_name_of(streams),
        trainer=trainer_status(streams),
        written_at=_written_at(streams),
        confirmation=Confirmation(
            upload_state.confirmed.last_step, state.confirmed_at, state.last_error
        ),
        is_on_server=record.url is not None,
    )


def _has_just_ended(streams: RunStreams, upload_state: UploadState, max_lag: float) -> bool:
    """Return whether an uploader has lately handed over all, and the server may yet show it."""
    in_flight = upload_state.in_flight
    if upload_state.offline or not (in_flight and in_flight.alive_at):
        return False
    is_recent = streams.folder.machine.time() - in_flight.alive_at.time <= max_lag
    return is_recent and is_complete(streams, upload_state, in_flight.progress)


def _correct_by_server(
    status: RunStatus,
    streams: RunStreams,
    registry: Registry,
    upload_state: UploadState,
    server: Server,
) -> None:
    """Read the whole run back, and add up its stamps."""
    record = streams.record
    if record.is_shared:
        raise RunUnreadable("a run in shared mode cannot be read back")
    deadline = Deadline.until(Flag(), streams.folder.machine)
    if run_lease.is_leased(registry, record.id):  # its count will not settle
        deadline = Deadline(streams.folder.machine, lambda seconds: False)
    result = read_back(registry.history_of(record, server), upload_state, deadline, verify=True)
    if result.problem:
        raise result.problem
    status.is_on_server = result.exists
    if not result.exists:
        status.url = None
    held = streams.sent_ranges_for(result.progress, upload_state)
    missing, _, thinned = find_unsent(streams, held)
    status.thinned = held.thinned_points + thinned
    status.not_for_wandb = find_left_out(streams, held)
    status.left_out = held.left_out
    status.points = streams.points_in(held) + missing
    if result.exists:
        media = record.unconfirmed_media(registry.folder.path)
        missing += len(server.missing_files(record.path, list(media)))
        if connect.is_media_folder_missing(record, registry.folder.path):
            history = registry.history_of(record, server)
            missing += len(connect.find_lost_media(history, result.progress))
    status.needs_verify = missing > status.missing
    status.missing = missing


def _name_of(streams: RunStreams) -> str | None:
    """Return the name that the run has, or is to get."""
    given = run_description.merged_labels(streams).get("name") or streams.record.name
    return given or run_description.latest_settings(streams).default_name


def _written_at(streams: RunStreams) -> float:
    paths: list[Path] = []
    for stream in streams.all():
        if isinstance(stream, PlainFiles):
            paths += stream.paths.values()
        elif isinstance(stream, JournalStream):
            paths += map(stream.event_path, stream.index.described_bytes)
    return max((path.stat().st_mtime for path in paths if path.exists()), default=math.inf)


def _state(streams: RunStreams, registry: Registry, is_on_server: bool) -> str:
    if (
        streams.is_live()
        or run_lease.run_lease_state(registry, streams.record.id) is LeaseState.LIVE
    ):
        return "live"
    if not is_on_server:
        return "never sent"
    exit_code = streams.exit_code()
    if exit_code is None:
        return "killed"
    if exit_code:
        return "failed"
    return "finished"


def _report_short_event_files(stream: JournalStream, on_problem: Callable[[str], None]) -> None:
    """Name each event file that is shorter than its journal says."""
    if stream.is_live:
        return
    for name, described in stream.index.described_bytes.items():
        path = stream.event_path(name)
        size = path.stat().st_size if path.exists() else 0
        if size < described and (stream.spec.end or _lacks_earlier_events(stream, name, size)):
            on_problem(
                f"{path} is damaged: {described:,} bytes were written to it,"
                f" and it has only {size:,}"
            )


def _lacks_earlier_events(stream: JournalStream, name: str, size: int) -> bool:
    """Return whether a killed writer's file lacks more than what it was about to write."""
    first_lost = math.inf
    last_line = 0.0
    for line in lines_of(stream.path):
        last_line = line.time
        if isinstance(line.record, Events) and line.event_file == name and line.record.end > size:
            first_lost = min(first_lost, line.time)
    return last_line - first_lost > _LAST_WRITE_SECONDS
