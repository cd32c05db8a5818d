"""Works out how each run of a folder stands, for `tbshim status`."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tbshim._base.counts import Confirmation
from tbshim._base.reporter import SilentReporter
from tbshim._base.threads.worker import Flag
from tbshim._cli.status.trainer_status import TrainerStatus, trainer_status
from tbshim._cli.survey import RunFolder
from tbshim._cli.sync.left_out import LeftOutSeries, find_left_out
from tbshim._cli.sync.offline_parts import OfflineParts
from tbshim._folder import leases
from tbshim._folder.journal.journal_file import lines_of
from tbshim._folder.journal.record_kinds import Events
from tbshim._folder.leases import LeaseState
from tbshim._upload.protocols import RunUnreadable, Server
from tbshim._upload.read import run_description
from tbshim._upload.read.bare_files import BareFiles
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.read.reader import find_unsent
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.send import lost_media
from tbshim._upload.send.resume import Patience, catch_up
from tbshim._upload.send.standing import is_ended_with_all
from tbshim._upload.state import run_lease
from tbshim._upload.state.notes import Notes, RunState
from tbshim._upload.state.registry import Registry, registry_for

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
            current_pass=record.sync_flags.last_pass,
            state_folder=registry.folder.path,
        )
        streams.find(run_folder.event_files)
        for stream in streams.journals().values():
            _report_short_event_files(stream, on_problem)
        notes = registry.notes_of(record)
        status = _status_by_notes(streams, notes)
        parts = OfflineParts(streams, registry)
        status.unsent_parts = [str(part.path) for part in parts.unsent()]
        status.part_problems = parts.problems()
        if server:
            _correct_by_server(status, streams, registry, notes, server)
        status.state = _state(streams, registry, status.is_on_server)
        is_uploading = status.state == "live" or run_lease.is_leased(registry, record.id)
        if (is_uploading and status.lag <= max_lag and not status.needs_verify) or (
            not server and _has_just_ended(streams, notes, max_lag)
        ):
            status.missing, status.in_flight = 0, status.missing
        status.name = status.name or run_folder.name
        if record.id not in stored_ids:
            status.id = None
        yield status


def _status_by_notes(streams: RunStreams, notes: Notes) -> RunStatus:
    record = streams.record
    state = notes.state or RunState()
    confirmed = streams.covered_by(notes.confirmed, notes)
    handed = streams.covered_by(notes.furthest, notes)
    unsent = find_unsent(streams, handed)
    points = streams.points_in(handed) + unsent.points
    missing = max(0, points - streams.points_in(confirmed))
    lag = 0.0
    if missing and (oldest := find_unsent(streams, confirmed, only_oldest=True).oldest):
        lag = max(0, time.time() - oldest)
    return RunStatus(
        folder=str(streams.folder),
        id=record.wandb_id,
        url=record.address.url,
        points=points,
        missing=missing,
        in_flight=0,
        refused=sum(stamp.points for stamp in record.streams.refused),
        left_out=handed.left_out,
        lag=lag,
        thinned=handed.thinned_points + unsent.thinned,
        name=_name_of(streams),
        trainer=trainer_status(streams),
        written_at=_written_at(streams),
        confirmation=Confirmation(notes.confirmed.last_step, state.confirmed_at, state.last_error),
        is_on_server=record.address.url is not None,
    )


def _has_just_ended(streams: RunStreams, notes: Notes, max_lag: float) -> bool:
    """Return whether an uploader has lately handed over all, and the server may yet show it."""
    handed = notes.handed
    if notes.exported or not (handed and handed.alive_at):
        return False
    is_recent = streams.folder.machine.time() - handed.alive_at.time <= max_lag
    return is_recent and is_ended_with_all(streams, notes, handed.checkpoint)


def _correct_by_server(
    status: RunStatus, streams: RunStreams, registry: Registry, notes: Notes, server: Server
) -> None:
    """Read the whole run back, and add up its stamps."""
    record = streams.record
    if record.address.is_shared:
        raise RunUnreadable("a run in shared mode cannot be read back")
    patience = Patience.until(Flag(), streams.folder.machine)
    if run_lease.is_leased(registry, record.id):  # its count will not settle
        patience = Patience(streams.folder.machine, lambda seconds: False)
    finding = catch_up(registry.history_of(record, server), notes, patience, verify=True)
    if finding.problem:
        raise finding.problem
    status.is_on_server = finding.exists
    if not finding.exists:
        status.url = None
    held = streams.covered_by(finding.checkpoint, notes)
    missing, _, thinned = find_unsent(streams, held)
    status.thinned = held.thinned_points + thinned
    status.not_for_wandb = find_left_out(streams, held)
    status.left_out = held.left_out
    status.points = streams.points_in(held) + missing
    if finding.exists:
        media = record.unconfirmed_media(registry.folder.path)
        missing += len(server.lacking_files(record.path, list(media)))
        if lost_media.is_folder_missing(record, registry.folder.path):
            history = registry.history_of(record, server)
            missing += len(lost_media.find(history, finding.checkpoint))
    status.needs_verify = missing > status.missing
    status.missing = missing


def _name_of(streams: RunStreams) -> str | None:
    """Return the name that the run has, or is to get."""
    given = run_description.labels(streams).get("name") or streams.record.address.name
    return given or run_description.latest_settings(streams).default_name


def _written_at(streams: RunStreams) -> float:
    paths: list[Path] = []
    for stream in streams.all():
        if isinstance(stream, BareFiles):
            paths += stream.paths.values()
        elif isinstance(stream, JournalStream):
            paths += map(stream.event_path, stream.index.described_bytes)
    return max((path.stat().st_mtime for path in paths if path.exists()), default=math.inf)


def _state(streams: RunStreams, registry: Registry, is_on_server: bool) -> str:
    if streams.is_live() or run_lease.state_of_run(registry, streams.record.id) is LeaseState.LIVE:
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
