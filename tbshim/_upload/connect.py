"""Starts or resumes a W&B run, after finding out what it has."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base.records import Media
from tbshim._base.reporter import Reporter
from tbshim._folder.event_files import is_plain_stream
from tbshim._reading import run_description
from tbshim._reading.journal_stream import ReadMode
from tbshim._reading.plain_files import series_in_rows
from tbshim._reading.run_description import StartPoint
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.source_ranges import SOURCES_KEY, RowSources, SentRanges
from tbshim._runs import run_lease
from tbshim._runs.protocols import (
    PAGE_ROWS,
    Client,
    Connection,
    RunDeleted,
    RunInfo,
    RunLiveElsewhere,
    RunRequest,
    RunUnreadable,
    ServerUnreachable,
    StartRefused,
    TrainerProcess,
)
from tbshim._runs.run_lease import RunLease
from tbshim._runs.run_record import OtherFolderPoints, RunRecord, derived_id
from tbshim._runs.upload_state import STEP_LIMIT, RunHistory, UploadProgress, UploadState, read_rows
from tbshim._settings.defaults import withheld
from tbshim._upload.monitor import InFlightTracker
from tbshim._upload.readback import Deadline, ReadbackResult, assume_all_arrived, read_back

# Says how the W&B run of a record is to be started.

_MAX_LABEL_CHARACTERS = {"name": 128, "group": 128, "job_type": 64}  # W&B's limits


def run_request_for(
    lease: RunLease, streams: RunStreams, default_labels: dict[str, Any] | None, is_first: bool
) -> RunRequest:
    """Return the request. `default_labels` are for a new run; None if the server has this one."""
    labels = run_description.merged_labels(streams)
    labels_to_send = shorten_labels(_labels_to_send(streams, labels, default_labels))
    config = run_description.merged_config(streams)
    name_if_new = None
    if "name" not in labels and run_description.latest_settings(streams).run_id:
        name_if_new = labels_to_send.pop("name", None)  # another folder may have begun the run
    return RunRequest(
        run_id=lease.record.wandb_id,
        project=lease.record.project,
        entity=lease.record.entity,
        labels=labels_to_send,
        name_if_new=name_if_new,
        config={name: config.values[name] for name in config.values if name in config.overwriting},
        resume=_resume_policy(streams, is_first),
        start_point={},
        is_shared=lease.record.is_shared,
        offline_folder=lease.registry.folder.path,
        last_media_folder=lease.record.media_path(lease.registry.folder.path),
        unconfirmed_media=lease.record.unconfirmed_media(lease.registry.folder.path),
        has_unknown_definitions=lease.record.url is not None
        and any(stream.spec.settings.is_in_script_run for stream in streams.all()),
        log_folder=_folder_to_sync(streams),
        trainer=_trainer_to_describe(streams, is_new_run=default_labels is not None),
    )


def _labels_to_send(
    streams: RunStreams, labels: dict[str, Any], default_labels: dict[str, Any] | None
) -> dict[str, Any]:
    record = streams.record
    if record.url is None and default_labels is not None:
        if writers_default := run_description.latest_settings(streams).default_name:
            default_labels = {"name": writers_default}
        if record.name:
            default_labels = default_labels | {"name": record.name}
        return default_labels | labels
    changed = run_description.changed_labels(streams, record.labels)
    # A sync or an evaluator leaves alone what someone may have changed in W&B since.
    return labels | changed if run_description.has_trainer_stream(streams) else changed


def shorten_labels(labels: dict[str, Any]) -> dict[str, Any]:
    """Of a path that is too long, the end says most. A hash keeps it apart from others."""
    shortened = dict(labels)
    for name, limit in _MAX_LABEL_CHARACTERS.items():
        text = labels.get(name) or ""
        if len(text) > limit:
            start = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8] + "..."
            shortened[name] = start + text[len(start) - limit :]
    return shortened


def is_named_by_user(streams: RunStreams) -> bool:
    """Return whether a live writer has asked for this very run."""
    settings = run_description.latest_settings(streams)
    names_run = settings.run_id is not None or settings.resume == "must"
    return names_run and bool(streams.own()) and not streams.record.copied_from


def _resume_policy(streams: RunStreams, is_first_connection: bool) -> str:
    """The user's `must` or `never` holds for the first start, not for one after a fault."""
    policy = run_description.latest_settings(streams).resume
    if policy in ("must", "never") and is_first_connection and is_named_by_user(streams):
        return str(policy)
    return "allow"


def _folder_to_sync(streams: RunStreams) -> str | None:
    if not any(live.stream.is_private for live in streams.own().values()):
        return str(streams.folder)
    return None


def _trainer_to_describe(streams: RunStreams, is_new_run: bool) -> TrainerProcess | None:
    """Return what the journal says of the trainer's last attempt, unless W&B has that."""
    of_trainer = streams.trainer_streams()
    attempts = [s.spec.settings for s in streams.journals().values() if s in of_trainer]
    if streams.own() or not attempts:
        return None
    last = attempts[-1]
    was_never_online = last.mode in ("disabled", "offline") and not last.is_in_script_run
    if not (is_new_run or was_never_online):
        return None
    hidden = {*last.withheld, *withheld({})}
    trainer = TrainerProcess(
        command=[] if "command" in hidden else last.command,
        host=None if "host" in hidden else last.host,
        git_commit=None if "git_commit" in hidden else last.git_commit,
    )
    return trainer if any(trainer) else None


# Learns from the server what other folders have sent to a run that several name by its id.

_FAILED_STATES = ("failed", "crashed", "killed")


def read_other_folders_points(
    streams: RunStreams, history: RunHistory, upload_state: UploadState
) -> None:
    """Note their series in the record, so that an evaluator here does not pass for the trainer.

    Raises ServerUnreachable, and RunLiveElsewhere if that trainer is uploading now.
    """
    listed = streams.record.streams
    if not any(stream.spec.settings.run_id for stream in streams.all()):
        return
    try:
        count = history.count()
        if not count or (count == upload_state.latest_progress.rows and listed.elsewhere is None):
            return
        own = listed.source_names([*listed.active, *listed.retired])
        first_rows = read_rows(history.server, history.run, range(0), count, STEP_LIMIT)
        rows = [
            r
            for r in itertools.islice(first_rows, min(count, PAGE_ROWS))
            if _is_foreign(r.get(SOURCES_KEY), own)
        ]
        if not rows:
            return
        state = history.server.read_state(history.run)
    except ServerUnreachable:
        raise
    except RunUnreadable:
        return  # resuming says so
    # If this folder has left the run open, it is this folder's doing that it is running.
    is_left_open = (
        upload_state.server_state is not None and upload_state.server_state.ending is None
    )
    exit_code = int(state in _FAILED_STATES)
    if is_left_open and listed.elsewhere and count == upload_state.latest_progress.rows:
        exit_code = listed.elsewhere.exit_code
    series = series_in_rows(rows)
    listed.elsewhere = OtherFolderPoints(series.starts, exit_code, series.main)
    is_running_elsewhere = state == "running" and not (
        is_left_open and count <= upload_state.latest_progress.rows
    )
    if is_running_elsewhere and not streams.trainer_streams():
        raise RunLiveElsewhere("its run is live in a folder that cannot be reached from here")


def _is_foreign(text: object, own: set[str]) -> bool:
    sources = RowSources.from_text(text)
    names = {source_range.stream for source_range in sources.ranges} if sources else set()
    return bool(names) and names.isdisjoint(own) and not any(map(is_plain_stream, names))


# Makes a killed job's images and audio again from its event files, if wandb's copies are gone.
#
# A row can reach W&B before its files do. Their copies are in a cache that may be on the lost node.

# wandb ends a file's name with the start of its SHA-256.
_FILE_IN_JSON = re.compile(r'"media/(?:[^"\\]|\\.)*_[0-9a-f]{20}\.(?:png|jpg|gif|wav)"')
_HASH_CHARACTERS = 20


def is_media_folder_missing(record: RunRecord, folder: Path) -> bool:
    """Return whether the last start of a run has not ended cleanly, and its files are not here."""
    path = record.media_path(folder)
    return path is not None and not path.exists()


def find_lost_media(history: RunHistory, rows: UploadProgress) -> dict[str, RowSources]:
    """Return the files that W&B lacks for about the last thousand rows, with each one's stamp."""
    width = rows.next_step * PAGE_ROWS // max(1, rows.rows)
    steps = range(max(0, rows.next_step - width), rows.next_step)
    sources_by_file: dict[str, RowSources] = {}
    for row in read_rows(history.server, history.run, steps, PAGE_ROWS):
        if sources := RowSources.from_text(row.get(SOURCES_KEY)):
            sources_by_file |= {
                json.loads(name): sources for name in _FILE_IN_JSON.findall(json.dumps(row))
            }
    lacking = history.server.missing_files(history.run, list(reversed(sources_by_file)))
    return {name: sources_by_file[name] for name in lacking}


def recreate_lost_media(
    streams: RunStreams, history: RunHistory, rows: UploadProgress
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each of those files. Raises RunUnreadable."""
    lacking = find_lost_media(history, rows)
    ranges = [source_range for sources in lacking.values() for source_range in sources.ranges]
    names = {source_range.stream for source_range in ranges}
    skipped = SentRanges()
    for name in names:
        skipped.add_range(
            name,
            0,
            min(source_range.start for source_range in ranges if source_range.stream == name),
            0,
        )
    for stream in streams.all() if lacking else ():
        cursor = streams.cursor(stream, skipped, ReadMode.WHOLE)
        for batch in cursor.new_batches() if cursor.names() & names else ():
            media = (value for value in batch.values if type(value) is Media)
            for content in (part for value in media for part in value.parts if type(part) is bytes):
                ending = hashlib.sha256(content).hexdigest()[:_HASH_CHARACTERS]
                yield from ((name, content) for name in lacking if f"_{ending}." in name)


# Finds out what the W&B run of a record has, and starts or resumes it.

# Writers that start together may reach the registry in any order. More are rare, and each id costs
# a request.
_MAX_IDS_TRIED = 8
# For a run that turns out to be deleted, or to be changing, when it is started.
_MAX_STARTS = 8


@dataclass(frozen=True)
class UploadContext:
    """An uploader's way to its run."""

    client: Client
    lease: RunLease
    streams: RunStreams
    deadline: Deadline
    default_labels: dict[str, Any]  # for a new run whose streams do not name it
    reporter: Reporter


class StartedRun(NamedTuple):
    """A run that can be logged to."""

    connection: Connection
    tracker: InFlightTracker
    history: RunHistory | None  # None if the run is offline or shared
    lost_rows: int  # that had been handed over, and have not arrived
    has_other_writers: bool  # the count may not be that of our rows and the confirmed ones


class _Opened(NamedTuple):
    """What starting the run has given."""

    connection: Connection
    start_point: StartPoint | None  # that has been made by it


def connect(context: UploadContext, upload_state: UploadState, is_first: bool) -> StartedRun:
    """Connect to the run. Raises what the client and `context.deadline` raise.

    `is_first` says that no uploader of this job has started it yet.
    """
    record = context.lease.record
    is_unknown_here = record.url is None and not record.is_offline
    lacks_media_folder = is_media_folder_missing(record, context.lease.registry.folder.path)
    continued = None
    if context.client.is_open:  # in the trainer's wandb-core, which has taken its offset already
        opened = _start(context, is_first, exists=True)
        continued = _upload_state_if_continued(upload_state, opened.connection.info)
        upload_state = continued or upload_state
        result = (
            None if continued else _find_in_open_run(context, upload_state, opened.connection.info)
        )
    else:
        opened, upload_state, result = _find_and_start(context, upload_state, is_first)
    if opened.start_point and opened.start_point.last_step is not None:
        upload_state, result = (
            UploadState(),
            _find_after_rewind(context, opened.start_point.last_step),
        )

    is_confirmed = result is not None and result.problem is None
    start = result.progress if result and is_confirmed else assume_all_arrived(upload_state, result)
    if result and result.problem:
        line = "cannot tell which rows W&B has, so what was sent counts; run tbshim sync later"
        context.reporter.failure(line, result.problem)
    if opened.start_point and opened.start_point.last_step is not None:
        start.next_step = max(start.next_step, opened.start_point.last_step + 1)
    if is_unknown_here:  # whoever sent its rows has sent the alerts among them
        ends = {stream: start.sent.end_of(stream) for stream in start.sent.ranges}
        record.streams.alerted = ends | record.streams.alerted
    if lacks_media_folder and (history := _history(context)):
        with contextlib.suppress(RunUnreadable):
            for name, content in recreate_lost_media(context.streams, history, start):
                opened.connection.upload_file(name, content)
    context.lease.save()
    info = opened.connection.info
    lost_rows = max(0, upload_state.latest_progress.own_rows - start.own_rows)
    tracker = InFlightTracker(context.lease, upload_state, start, is_confirmed, info)
    if info.script_part and not continued:
        sent = tracker.sent_ranges_with(None, record.streams.refused, 0)
        run_lease.save_offline_part(
            context.lease, info.script_part, list(context.streams.own()), sent
        )
    has_other_writers = context.client.is_joined or opened.start_point is not None
    return StartedRun(opened.connection, tracker, _history(context), lost_rows, has_other_writers)


def _history(context: UploadContext) -> RunHistory | None:
    """Return None for a run that cannot be read back."""
    if context.client.mode() != "online" or context.lease.record.is_shared:
        return None
    return context.lease.registry.history_of(context.lease.record, context.client.server())


def _find_and_start(
    context: UploadContext, upload_state: UploadState, is_first: bool
) -> tuple[_Opened, UploadState, ReadbackResult | None]:
    """The count must have settled first, since wandb uploads its rows at that offset.

    The notes that are returned are those of the run that was started, which may be another.
    """
    record = context.lease.record
    if _look_under_other_ids(context):
        upload_state = UploadState()
    was_resumed = False
    for starts in itertools.count(1):
        history = _history(context)
        if history and starts == 1:
            read_other_folders_points(context.streams, history, upload_state)
        result = read_back(history, upload_state, context.deadline) if history else None
        if result and was_resumed and not (result.exists or result.problem):
            result.problem = RunUnreadable("W&B resumes the run, and yet says that it has none")
        try:
            opened = _start(context, is_first, exists=bool(result and result.exists))
        except RunDeleted as error:
            if is_named_by_user(context.streams) or starts >= _MAX_STARTS:
                raise
            _replace_deleted_run(context, error)
            upload_state = UploadState()
            continue
        # Only wandb knows the project of a run that names none, so we may have asked elsewhere.
        is_surprise = opened.connection.info.is_resumed and not (was_resumed or opened.start_point)
        is_surprise &= result is not None and not (result.exists or result.problem)
        was_resumed = opened.connection.info.is_resumed
        is_too_soon = history and result and not opened.start_point and _has_grown(history, result)
        if starts >= _MAX_STARTS or not (is_surprise or is_too_soon):
            break
        context.reporter.debug(f"run {record.id} has rows that were not counted before its start")
        context.client.disconnect(context.streams.exit_code() or 0)
        is_first = False
    return opened, upload_state, result


def _has_grown(history: RunHistory, result: ReadbackResult) -> bool:
    """Return whether rows are still turning up, as on a server that lags by more than it should."""
    if result.problem or not result.has_waited:
        return False
    with contextlib.suppress(RunUnreadable):
        return (history.count() or 0) != result.progress.rows
    return False


def _find_in_open_run(
    context: UploadContext, upload_state: UploadState, info: RunInfo
) -> ReadbackResult | None:
    """An outage is not waited out, since the script's own rows would wait with ours."""
    history = _history(context)
    if history is None:
        return None
    if not (info.is_resumed or upload_state.server_state):
        return ReadbackResult(upload_state.confirmed)
    try:
        return read_back(history, upload_state, context.deadline)
    except ServerUnreachable as error:
        return ReadbackResult(upload_state.confirmed, problem=error)


def _upload_state_if_continued(upload_state: UploadState, info: RunInfo) -> UploadState | None:
    """Return the notes as wandb-core bears them out, if it was handed their last rows."""
    if info.start_id and upload_state.offline and upload_state.offline.start_id == info.start_id:
        return dataclasses.replace(upload_state, offline=upload_state.offline.up_to(info.next_step))
    if (
        info.start_id
        and upload_state.in_flight
        and upload_state.in_flight.start_id == info.start_id
    ):
        return dataclasses.replace(
            upload_state, in_flight=upload_state.in_flight.up_to(info.next_step)
        )
    return None


def _find_after_rewind(context: UploadContext, last_step: int) -> ReadbackResult | None:
    """Also note how much of each retired stream is left: a copy of the run is to get just that."""
    history = _history(context)
    if history is None:
        return None
    try:
        left = history.read_up_to(last_step)
    except RunUnreadable as error:
        return ReadbackResult(UploadProgress(), problem=error)
    streams = context.lease.record.streams
    names = streams.source_names(streams.retired)
    streams.cut_at = {name: end for name in names if (end := left.sent.end_of(name))}
    return ReadbackResult(left)


def _look_under_other_ids(context: UploadContext) -> bool:
    """A folder that has lost its registry cannot be sure which of its first streams began the run.

    Return whether the record has been given another id, since the server has a run of that.
    """
    record = context.lease.record
    if record.url is not None or len(record.streams.active) < 2:
        return False
    ids = list(itertools.islice(context.streams.first_ids(), _MAX_IDS_TRIED))
    history = _history(context) if record.id in ids else None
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
        if count is not None and all(run.id != run_id for run in context.lease.registry.read()):
            context.lease.change_id(run_id)
            return True
    return False


def _start(context: UploadContext, is_first: bool, exists: bool) -> _Opened:
    """Start the run, and note that in its record."""
    streams = context.lease.record.streams
    start_point = run_description.new_start_point(context.streams)
    default_labels = None if exists else context.default_labels
    request = run_request_for(context.lease, context.streams, default_labels, is_first)
    if start_point is None:
        connection = context.client.connect(request)
    else:
        try:
            connection = _connect_with(start_point, request, context.client)
        except StartRefused as error:
            connection = context.client.connect(request)  # if this fails too, that is not why
            asked = " ".join(f"{name}={value}" for name, value in start_point.settings.items())
            context.reporter.warn(f"the run goes on without {asked}, which W&B refuses: {error}")
            streams.start_points_used.append(start_point.name)
            start_point = None
    if start_point:  # W&B has cut the run there, and what the earlier writers logged is to stay cut
        context.reporter.debug(
            f"run {context.lease.record.id} was rewound or forked: {start_point.settings}"
        )
        streams.retire_all_but(start_point.kept_streams)
        streams.start_points_used.append(start_point.name)
    _note_started(context, connection.info)
    return _Opened(connection, start_point)


def _connect_with(start_point: StartPoint, request: RunRequest, client: Client) -> Connection:
    """It is tried twice, in case the first error is a passing one."""
    request = dataclasses.replace(request, start_point=start_point.settings)
    with contextlib.suppress(StartRefused):
        return client.connect(request)
    return client.connect(request)


def _replace_deleted_run(context: UploadContext, error: RunDeleted) -> None:
    """A live writer starts afresh. A sync, whose job it is to send the folder, sends it all."""
    record = context.lease.record
    new_id = derived_id(record.id, "deleted")
    context.reporter.warn(f"{error}; {new_id} takes the place of {record.id}")
    if live := [name for name, stream in context.streams.journals().items() if stream.own]:
        record.streams.retire_all_but(live)
    record.part_of = None
    record.media_folder = None
    record.streams.alerted = {}
    record.streams.refused = []
    context.lease.change_id(new_id)


def _note_started(context: UploadContext, info: RunInfo) -> None:
    record = context.lease.record
    record.project = info.project
    record.entity = info.entity
    record.name = info.name
    record.is_shared = info.is_shared
    record.is_offline = info.is_offline
    if not info.is_offline:
        record.url = info.url
        if not (context.client.is_joined and record.labels):  # else they may be held back
            record.labels = run_description.merged_labels(context.streams)
    if info.media_folder:
        record.media_folder = str(info.media_folder)
