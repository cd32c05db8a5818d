"""Finds out what the W&B run of a record has, and starts or resumes it."""

import contextlib
import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._upload.protocols import (
    Client,
    Connection,
    RunDeleted,
    RunInfo,
    RunRequest,
    RunUnreadable,
    ServerUnreachable,
    StartRefused,
)
from tbshim._upload.read import run_description
from tbshim._upload.read.run_description import StartPoint
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.send import lost_media
from tbshim._upload.send.handover import Handover
from tbshim._upload.send.other_folders import look_at_other_folders
from tbshim._upload.send.resume import Finding, Patience, assume, catch_up
from tbshim._upload.send.run_request import is_named_by_user, request_for
from tbshim._upload.state import part_start
from tbshim._upload.state.history import History
from tbshim._upload.state.notes import Checkpoint, Notes
from tbshim._upload.state.run_ids import derived_id
from tbshim._upload.state.run_lease import RunLease

# Writers that start together may reach the registry in any order. More are rare, and each id costs
# a request.
_MAX_IDS_TRIED = 8
# For a run that turns out to be deleted, or to be changing, when it is started.
_MAX_STARTS = 8


@dataclass(frozen=True)
class Route:
    """An uploader's way to its run."""

    client: Client
    lease: RunLease
    streams: RunStreams
    patience: Patience
    default_labels: dict[str, Any]  # for a new run whose streams do not name it
    reporter: Reporter


class Started(NamedTuple):
    """A run that can be logged to."""

    connection: Connection
    handover: Handover
    history: History | None  # None if the run is offline or shared
    lost_rows: int  # that had been handed over, and have not arrived
    is_among_others: bool  # the count may not be that of our rows and the confirmed ones


class _Opened(NamedTuple):
    """What starting the run has given."""

    connection: Connection
    start_point: StartPoint | None  # that has been made by it


def connect(route: Route, notes: Notes, is_first: bool) -> Started:
    """Connect to the run. Raises what the client and `route.patience` raise.

    `is_first` says that no uploader of this job has started it yet.
    """
    record = route.lease.record
    is_unknown_here = record.address.url is None and not record.last_start.is_offline
    lacks_media_folder = lost_media.is_folder_missing(record, route.lease.registry.folder.path)
    continued = None
    if route.client.is_open:  # in the trainer's wandb-core, which has taken its offset already
        opened = _start(route, is_first, exists=True)
        continued = _notes_if_continued(notes, opened.connection.info)
        notes = continued or notes
        finding = None if continued else _find_in_open_run(route, notes, opened.connection.info)
    else:
        opened, notes, finding = _find_and_start(route, notes, is_first)
    if opened.start_point and opened.start_point.last_step is not None:
        notes, finding = Notes(), _find_after_rewind(route, opened.start_point.last_step)

    is_confirmed = finding is not None and finding.problem is None
    start = finding.checkpoint if finding and is_confirmed else assume(notes, finding)
    if finding and finding.problem:
        line = "cannot tell which rows W&B has, so what was sent counts; run tbshim sync later"
        route.reporter.failure(line, finding.problem)
    if opened.start_point and opened.start_point.last_step is not None:
        start.next_step = max(start.next_step, opened.start_point.last_step + 1)
    if is_unknown_here:  # whoever sent its rows has sent the alerts among them
        ends = {stream: start.sent.end_of(stream) for stream in start.sent.ranges}
        record.streams.alerted = ends | record.streams.alerted
    if lacks_media_folder and (history := _history(route)):
        with contextlib.suppress(RunUnreadable):
            for name, content in lost_media.make_again(route.streams, history, start):
                opened.connection.upload_file(name, content)
    route.lease.save()
    info = opened.connection.info
    lost_rows = max(0, notes.furthest.own_rows - start.own_rows)
    handover = Handover(route.lease, notes, start, is_confirmed, info)
    if info.programs_part and not continued:
        sent = handover.sum_with(None, record.streams.refused, 0)
        part_start.note_start(route.lease, info.programs_part, list(route.streams.own()), sent)
    is_among_others = route.client.is_joined or opened.start_point is not None
    return Started(opened.connection, handover, _history(route), lost_rows, is_among_others)


def _history(route: Route) -> History | None:
    """Return None for a run that cannot be read back."""
    if route.client.mode() != "online" or route.lease.record.address.is_shared:
        return None
    return route.lease.registry.history_of(route.lease.record, route.client.server())


def _find_and_start(
    route: Route, notes: Notes, is_first: bool
) -> tuple[_Opened, Notes, Finding | None]:
    """The count must have settled first, since wandb uploads its rows at that offset.

    The notes that are returned are those of the run that was started, which may be another.
    """
    record = route.lease.record
    if _look_under_other_ids(route):
        notes = Notes()
    was_resumed = False
    for starts in itertools.count(1):
        history = _history(route)
        if history and starts == 1:
            look_at_other_folders(route.streams, history, notes)
        finding = catch_up(history, notes, route.patience) if history else None
        if finding and was_resumed and not (finding.exists or finding.problem):
            finding.problem = RunUnreadable("W&B resumes the run, and yet says that it has none")
        try:
            opened = _start(route, is_first, exists=bool(finding and finding.exists))
        except RunDeleted as error:
            if is_named_by_user(route.streams) or starts >= _MAX_STARTS:
                raise
            _replace_deleted_run(route, error)
            notes = Notes()
            continue
        # Only wandb knows the project of a run that names none, so we may have asked elsewhere.
        is_surprise = opened.connection.info.is_resumed and not (was_resumed or opened.start_point)
        is_surprise &= finding is not None and not (finding.exists or finding.problem)
        was_resumed = opened.connection.info.is_resumed
        is_too_soon = (
            history and finding and not opened.start_point and _has_grown(history, finding)
        )
        if starts >= _MAX_STARTS or not (is_surprise or is_too_soon):
            break
        route.reporter.debug(f"run {record.id} has rows that were not counted before its start")
        route.client.disconnect(route.streams.exit_code() or 0)
        is_first = False
    return opened, notes, finding


def _has_grown(history: History, finding: Finding) -> bool:
    """Return whether rows are still turning up, as on a server that lags by more than it should."""
    if finding.problem or not finding.has_waited:
        return False
    with contextlib.suppress(RunUnreadable):
        return (history.count() or 0) != finding.checkpoint.rows
    return False


def _find_in_open_run(route: Route, notes: Notes, info: RunInfo) -> Finding | None:
    """An outage is not waited out, since the program's own rows would wait with ours."""
    history = _history(route)
    if history is None:
        return None
    if not (info.is_resumed or notes.state):
        return Finding(notes.confirmed)
    try:
        return catch_up(history, notes, route.patience)
    except ServerUnreachable as error:
        return Finding(notes.confirmed, problem=error)


def _notes_if_continued(notes: Notes, info: RunInfo) -> Notes | None:
    """Return the notes as wandb-core bears them out, if it was handed their last rows."""
    if info.start_id and notes.exported and notes.exported.start_id == info.start_id:
        return dataclasses.replace(notes, exported=notes.exported.up_to(info.next_step))
    if info.start_id and notes.handed and notes.handed.start_id == info.start_id:
        return dataclasses.replace(notes, handed=notes.handed.up_to(info.next_step))
    return None


def _find_after_rewind(route: Route, last_step: int) -> Finding | None:
    """Also note how much of each retired stream is left: a copy of the run is to get just that."""
    history = _history(route)
    if history is None:
        return None
    try:
        left = history.read_up_to(last_step)
    except RunUnreadable as error:
        return Finding(Checkpoint(), problem=error)
    streams = route.lease.record.streams
    names = streams.names_in_stamps(streams.retired)
    streams.cut_at = {name: end for name in names if (end := left.sent.end_of(name))}
    return Finding(left)


def _look_under_other_ids(route: Route) -> bool:
    """A folder that has lost its registry cannot be sure which of its first streams began the run.

    Return whether the record has been given another id, since the server has a run of that.
    """
    record = route.lease.record
    if record.address.url is not None or len(record.streams.active) < 2:
        return False
    ids = list(itertools.islice(route.streams.first_ids(), _MAX_IDS_TRIED))
    history = _history(route) if record.id in ids else None
    if history is None:
        return False
    for run_id in dict.fromkeys([record.id, *ids]):
        try:
            count = history.server.count_rows(record.path._replace(run_id=run_id))
        except ServerUnreachable:
            raise
        except RunUnreadable:
            return False
        if count is not None and run_id == record.id:
            return False
        if count is not None and all(run.id != run_id for run in route.lease.registry.read()):
            route.lease.change_id(run_id)
            return True
    return False


def _start(route: Route, is_first: bool, exists: bool) -> _Opened:
    """Start the run, and note that in its record."""
    streams = route.lease.record.streams
    start_point = run_description.new_start_point(route.streams)
    default_labels = None if exists else route.default_labels
    request = request_for(route.lease, route.streams, default_labels, is_first)
    if start_point is None:
        connection = route.client.connect(request)
    else:
        try:
            connection = _connect_with(start_point, request, route.client)
        except StartRefused as error:
            connection = route.client.connect(request)  # if this fails too, that is not why
            asked = " ".join(f"{name}={value}" for name, value in start_point.settings.items())
            route.reporter.say(f"the run goes on without {asked}, which W&B refuses: {error}")
            streams.start_points_used.append(start_point.name)
            start_point = None
    if start_point:  # W&B has cut the run there, and what the earlier writers logged is to stay cut
        route.reporter.debug(
            f"run {route.lease.record.id} was rewound or forked: {start_point.settings}"
        )
        streams.retire_all_but(start_point.kept_streams)
        streams.start_points_used.append(start_point.name)
    _note_started(route, connection.info)
    return _Opened(connection, start_point)


def _connect_with(start_point: StartPoint, request: RunRequest, client: Client) -> Connection:
    """It is tried twice, in case the first error is a passing one."""
    request = dataclasses.replace(request, start_point=start_point.settings)
    with contextlib.suppress(StartRefused):
        return client.connect(request)
    return client.connect(request)


def _replace_deleted_run(route: Route, error: RunDeleted) -> None:
    """A live writer starts afresh. A sync, whose job it is to send the folder, sends it all."""
    record = route.lease.record
    new_id = derived_id(record.id, "deleted")
    route.reporter.say(f"{error}; {new_id} takes the place of {record.id}")
    if live := [name for name, stream in route.streams.journals().items() if stream.own]:
        record.streams.retire_all_but(live)
    record.address.part_of = None
    record.last_start.media_folder = None
    record.streams.alerted = {}
    record.streams.refused = []
    route.lease.change_id(new_id)


def _note_started(route: Route, info: RunInfo) -> None:
    address = route.lease.record.address
    last_start = route.lease.record.last_start
    address.project = info.project
    address.entity = info.entity
    address.name = info.name
    address.is_shared = info.is_shared
    last_start.is_offline = info.is_offline
    if not info.is_offline:
        address.url = info.url
        if not (route.client.is_joined and last_start.labels):  # else they may be held back
            last_start.labels = run_description.labels(route.streams)
    if info.media_folder:
        last_start.media_folder = str(info.media_folder)
