"""Works out each run's status for `tbshim status`: its points, its trainer, and what W&B omits."""

import contextlib
import math
import signal
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from tbshim._base.records import Confirmation
from tbshim._base.reporter import OnProblem
from tbshim._base.threads import Flag
from tbshim._cli.offline_parts import OfflineParts
from tbshim._cli.survey import RunFolder
from tbshim._folder import formats, leases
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
from tbshim._rows.tag_mapping import matches
from tbshim._runs import run_lease
from tbshim._runs.jobs import expected_to_log, find_divergences, idle_limit, is_past_start
from tbshim._runs.protocols import RunUnreadable, Server, fit_to_limits
from tbshim._runs.registry import Registry
from tbshim._runs.upload_state import ServerState, UploadState
from tbshim._upload import connect
from tbshim._upload.readback import Deadline, is_complete, read_back

# A point takes up to two minutes to be grouped into a row, uploaded, shown and confirmed.
MAX_LAG = 300.0  # the default of `--max-lag`
# A journal is written just before its events, so a kill can come between the two. The events of a
# writer's last moments may therefore be missing from a file that is not damaged.
_LAST_WRITE_SECONDS = 2
_HEARTBEATS_TO_DECIDE = 60  # more than a dead host's lease takes to expire, also on a FUSE mount

_EXCLUDED = "as excluded"
_ONCE_EXCLUDED = "at least in part, by an earlier sync's --exclude"
_WITHOUT_AXIS = "for lack of an x-axis (see tbshim sync --axes)"
_THINNED = "in part, as thinned (tbshim rebuild --every 1 sends them all)"
_PAST_LIMITS = "at least in part, as past W&B's limits"
_WHILE_DISABLED = "and in no file, since the script logged them to a disabled wandb"
_REPLACED = "at least in part, since a rebuild has dropped the points that later ones replaced"
_RETIRED = "all that a rewind has cut off, or that went to a run which has been deleted"


class TrainerStatus:
    """How the trainer of a run is doing. The times are by the trainer's clock."""

    def __init__(self, streams: RunStreams) -> None:
        self.step: int | None = None
        self.logged_at: float | None = None
        self.diverged: list[str] = []  # the series that are no longer finite
        # For each process that is expected to log: when it last logged to this run, or started.
        self.active_at: dict[str | None, float] = {}
        self._idle_limit = math.inf
        if streams.journals():
            self._read_journals(streams)
        for stream in streams.trainer_streams() if self.logged_at is None else ():
            if isinstance(stream, PlainFiles):
                self._read_plain_files(stream, streams)
        has_failed = streams.exit_code() != 0 and not self.active_at  # and has not restarted
        self.failure = _describe_failure(streams) if has_failed else None

    def idle_seconds(self) -> float | None:
        return None if self.logged_at is None else round(max(0, time.time() - self.logged_at), 1)

    def health(self, active_at: Mapping[str | None, float], max_idle: float | None) -> str:
        """Return ok, stalled or diverged. `active_at` is when each process logged to any run."""
        latest = max((active_at[process] for process in self.active_at), default=math.inf)
        if time.time() - latest >= (self._idle_limit if max_idle is None else max_idle):
            return "stalled"
        return "diverged" if self.diverged else "ok"

    def _read_journals(self, streams: RunStreams) -> None:
        jobs = streams.jobs()
        self.diverged = [name for found in find_divergences(jobs) for name in found.series]
        for job in jobs.trainers():
            activities = [stream.activity for stream in job.streams]
            steps = [a.last_step for a in activities if a.last_step is not None]
            times = [a.logged_at for a in activities if a.logged_at is not None]
            self.step = max(steps, default=self.step)
            self.logged_at = max(times, default=self.logged_at)
        for stream in expected_to_log(jobs):
            active_at = stream.activity.logged_at or stream.started
            self.active_at[stream.process] = max(active_at, self.active_at.get(stream.process, 0))
            if is_past_start(stream):
                self._idle_limit = min(self._idle_limit, idle_limit(jobs, stream))

    def _read_plain_files(self, files: PlainFiles, streams: RunStreams) -> None:
        """Read the end of the newest file. Its writer may be dead, so it is never "stalled"."""
        mapping = streams.tag_mapping(files, backfill=0)
        with contextlib.suppress(OSError):
            for path in sorted(files.paths.values(), key=lambda path: -path.stat().st_mtime):
                self.logged_at = self.logged_at or path.stat().st_mtime
                self.step, self.diverged = end_of_file(path, mapping.counts_iterations)
                if self.step is not None:
                    return


class RunStatus:
    """The status of one run. docs/monitoring.md describes the fields that `--json` prints.

    The counts come from the upload state, until `verify` asks the server.
    """

    def __init__(self, streams: RunStreams, registry: Registry, state: UploadState) -> None:
        record, seen = streams.record, state.server_state or ServerState()
        self.folder = str(streams.folder)
        self.id: str | None = record.wandb_id  # None until a writer or a sync has made the run
        self.url = record.url
        name = run_description.merged_labels(streams).get("name") or record.name
        self.name: str = name or run_description.latest_settings(streams).default_name or ""
        self.state = self.health = ""
        self.trainer = TrainerStatus(streams)
        self.written_at = _written_at(streams)
        last_step = state.confirmed.last_step
        self.confirmation = Confirmation(last_step, seen.confirmed_at, seen.last_error)
        parts = OfflineParts(streams, registry)
        self.unsent_parts = [str(part.path) for part in parts.unsent()]
        self.part_problems = parts.problems()

        confirmed = streams.sent_ranges_for(state.confirmed, state)
        self._count(streams, streams.sent_ranges_for(state.latest_progress, state))
        self.missing = max(0, self.points - streams.points_in(confirmed))
        self.in_flight = 0  # not confirmed yet, and not overdue
        self.refused = sum(sources.points for sources in record.streams.refused)
        oldest = self.missing and find_unsent(streams, confirmed, only_oldest=True).oldest
        self.lag = max(0, time.time() - oldest) if oldest else 0.0  # of the unconfirmed points
        self.needs_verify = False  # the server lacks points that it had confirmed
        self.not_for_wandb: dict[str, list[str]] = {}  # the names of series, by the reason

    def verify(
        self, streams: RunStreams, registry: Registry, state: UploadState, server: Server
    ) -> bool:
        """Read all rows back, and correct the counts. Return whether the server has the run."""
        record, machine = streams.record, streams.folder.machine
        if record.is_shared:
            raise RunUnreadable("a run in shared mode cannot be read back; leave out --verify")
        deadline = Deadline.until(Flag(), machine)
        if run_lease.is_leased(registry, record.id):  # its row count will keep growing
            deadline = Deadline(machine, lambda seconds: False)
        history = registry.history_of(record, server)
        result = read_back(history, state, deadline, verify=True)
        if result.problem:
            raise result.problem
        unconfirmed = self.missing
        sent = streams.sent_ranges_for(result.progress, state)
        self._count(streams, sent)
        self.not_for_wandb = _find_left_out(streams, sent)
        if result.exists:
            media = record.unconfirmed_media(registry.folder.path)
            self.missing += len(server.missing_files(record.path, list(media)))
            if connect.is_media_folder_missing(record, registry.folder.path):
                self.missing += len(connect.find_lost_media(history, result.progress))
        else:
            self.url = None
        self.needs_verify = self.missing > unconfirmed
        return result.exists

    def _count(self, streams: RunStreams, sent: SentRanges) -> None:
        """Set the counts for a run that has these source ranges."""
        unsent = find_unsent(streams, sent)
        self.missing = unsent.points
        self.points: int = streams.points_in(sent) + unsent.points
        self.thinned = sent.thinned_points + unsent.thinned  # points that `every` leaves out
        self.left_out = sent.left_out  # values that are too large, or that wandb cannot encode


def statuses_in(
    folder: RunFolder, server: Server | None, on_problem: OnProblem, max_lag: float = MAX_LAG
) -> Iterator[RunStatus]:
    """Yield the status of each run in a folder. With a server, each run is read back.

    A point that is being uploaded counts as missing once it has waited for `max_lag` seconds.
    """
    logs = folder.logs
    give_up_at = logs.machine.uptime() + _HEARTBEATS_TO_DECIDE * logs.heartbeat_seconds
    while LeaseState.UNDECIDED in leases.states_in(logs).values():
        if logs.machine.uptime() > give_up_at:
            raise OSError("cannot tell whether its job is live; check that its files are readable")
        time.sleep(logs.poll_seconds)
        logs.download()
    registry = folder.open_registry(read_only=True)
    runs = registry.read()
    stored_ids = {run.id for run in runs}
    for record in folder.assign_runs(runs):
        streams = folder.read_streams(record, on_problem)
        for stream in streams.journals().values():
            _report_truncated_files(stream)
        state = registry.upload_state_of(record)
        status = RunStatus(streams, registry, state)
        status.id = status.id if record.id in stored_ids else None
        status.name = status.name or folder.name
        is_on_server = status.verify(streams, registry, state, server) if server else record.url
        if streams.is_live() or run_lease.run_lease_state(registry, record.id) is LeaseState.LIVE:
            status.state = "live"
        elif is_on_server:
            status.state = {0: "finished", None: "killed"}.get(streams.exit_code(), "failed")
        else:
            status.state = "never sent"
        is_uploading = status.state == "live" or run_lease.is_leased(registry, record.id)
        is_on_time = is_uploading and status.lag <= max_lag and not status.needs_verify
        if is_on_time or (not server and _has_just_ended(streams, state, max_lag)):
            status.missing, status.in_flight = 0, status.missing
        yield status


def _has_just_ended(streams: RunStreams, state: UploadState, max_lag: float) -> bool:
    """Return whether an uploader has recently submitted all rows, so that W&B may yet show them."""
    in_flight = state.in_flight
    if state.offline or not (in_flight and in_flight.alive_at):
        return False
    is_recent = streams.folder.machine.time() - in_flight.alive_at.time <= max_lag
    return is_recent and is_complete(streams, state, in_flight.progress)


def _find_left_out(streams: RunStreams, sent: SentRanges) -> dict[str, list[str]]:
    """Return the series that the folder has and W&B is not meant to get, by the reason.

    It reads all streams, because users delete a folder when told that W&B has every point.
    """
    nothing_sent = SentRanges(streams.current_backfill)
    nothing_sent.thinned = {name: Thinned(sent.every_for(name, 1)) for name in sent.calls}
    reader = RunReader(streams, nothing_sent, PendingRows())
    found: dict[str, set[str]] = defaultdict(set)

    def find_oversized_values() -> None:
        for row in reader.pending.rows.pop_complete():
            found[_PAST_LIMITS].update(value.name for value in fit_to_limits(row, ()).left_out)

    settings = {stream.name: stream.spec.settings for stream in streams.journals().values()}
    disabled = {name for name in settings if settings[name].mode == "disabled"}
    found[_WHILE_DISABLED].update(*(settings[name].logged_before for name in disabled))
    for batch in reader.read():
        if batch.stream in disabled and isinstance(batch.record, Log | SummaryChange):
            found[_WHILE_DISABLED].update(batch.record.unencoded)  # such as images
        find_oversized_values()
    reader.pending.rows.close_all()
    find_oversized_values()

    mappings = reader.tag_mappings()
    for tag in reader.skipped():
        if any(mapping.excludes(tag) for mapping in mappings):
            found[_EXCLUDED].add(tag)
        elif any(tag in mapping for mapping in mappings):
            found[_WITHOUT_AXIS].add(tag)
        else:  # a mapping that is full takes no more tags
            found[_PAST_LIMITS].add(tag)
    found[_THINNED].update(reader.thinned_tags())
    if streams.branches:
        found[_REPLACED].update(+streams.branches.dropped)
    for glob in streams.record.overrides.once_excluded or ():
        tags = (tag for mapping in mappings for tag, series in mapping.items() if series)
        found[_ONCE_EXCLUDED].update(tag for tag in tags if matches(tag, glob))
    left_out = {reason: sorted(series) for reason, series in found.items() if series}
    return left_out | {_RETIRED: []} if streams.record.streams.retired else left_out


def _describe_failure(streams: RunStreams) -> str:
    """Return the last line of the trainer's exception, or else how its process ended."""
    exit_code = streams.exit_code()
    if exit_code is None:
        return "killed by a signal, or its machine was lost"
    journals = streams.journals()
    for job in streams.jobs().trainers()[-1:]:
        for stream in job.streams:
            if stream.key in journals and (error := journals[stream.key].spec.settings.error):
                return error
    with contextlib.suppress(ValueError):  # by convention, 128 plus the number of a signal
        return f"exit code {exit_code} ({signal.Signals(exit_code - 128).name})"
    return f"exit code {exit_code}"


def _written_at(streams: RunStreams) -> float:
    """Return when any of a run's event files was last modified."""
    paths: list[Path] = []
    for stream in streams.all():
        if isinstance(stream, PlainFiles):
            paths += stream.paths.values()
        elif isinstance(stream, JournalStream):
            paths += map(stream.event_path, stream.index.described_bytes)
    return max((path.stat().st_mtime for path in paths if path.exists()), default=math.inf)


def _report_truncated_files(stream: JournalStream) -> None:
    """Report each event file of an ended stream that is shorter than its journal says."""
    for name, written in () if stream.is_live else stream.index.described_bytes.items():
        size = formats.file_size(path := stream.event_path(name))
        if size < written and (stream.spec.end or _lacks_earlier_events(stream, name, size)):
            sizes = f"{written:,} bytes were written to it, and it has only {size:,}"
            stream.on_problem(f"{path} is damaged: {sizes}. If you have an intact copy, restore it")


def _lacks_earlier_events(stream: JournalStream, name: str, size: int) -> bool:
    """Return whether a killed writer's file lacks more than the events of its last moments."""
    first_lost_at, last_written_at = math.inf, 0.0
    for line in lines_of(stream.path):
        last_written_at = line.time
        if isinstance(line.record, Events) and line.event_file == name and line.record.end > size:
            first_lost_at = min(first_lost_at, line.time)
    return last_written_at - first_lost_at > _LAST_WRITE_SECONDS
