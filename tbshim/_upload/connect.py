"""Starts or resumes a W&B run, after finding out which rows it has."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbshim._base.records import Media
from tbshim._folder.event_files import is_plain_stream
from tbshim._reading import run_description
from tbshim._reading.journal_stream import ReadMode
from tbshim._reading.plain_files import series_in_rows
from tbshim._reading.run_description import StartPoint
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.source_ranges import SOURCES_KEY, RowSources, SentRanges
from tbshim._runs import protocols, run_lease
from tbshim._runs.protocols import PAGE_ROWS, Connection, RunInfo, RunRequest, RunUnreadable
from tbshim._runs.run_record import OtherFolderPoints, RunRecord, derived_id
from tbshim._runs.upload_state import STEP_LIMIT, RunHistory, UploadProgress, UploadState, read_rows
from tbshim._settings.defaults import withheld
from tbshim._upload.monitor import InFlightTracker, StartedRun
from tbshim._upload.readback import Deadline, ReadbackResult, read_back

_MAX_LABEL_CHARACTERS = {"name": 128, "group": 128, "job_type": 64}  # W&B's limits
_FAILED_STATES = ("failed", "crashed", "killed")
_MAX_IDS_TRIED = 8  # each costs a request, and more writers rarely start at the same time
_MAX_STARTS = 8  # of a run that turns out to be deleted, or to be still growing
# wandb ends the name of a media file with the first characters of its SHA-256.
_HASH_CHARACTERS = 20
_MEDIA_FILE_IN_JSON = re.compile(r'"media/(?:[^"\\]|\\.)*_[0-9a-f]{20}\.(?:png|jpg|gif|wav)"')


@dataclass(eq=False)
class RunStarter:
    """Starts or resumes a leased run."""

    lease: run_lease.RunLease
    streams: RunStreams
    client: protocols.Client
    deadline: Deadline
    default_labels: dict[str, Any]  # for a new run that no stream names

    def start(self, is_first: bool = False) -> StartedRun:
        """Connect to the run. Raises what the client and the deadline raise.

        `is_first` says that no uploader of this job has started the run yet.
        """
        self.lease.raise_if_lost()
        record = self.lease.record
        is_unknown_here = record.url is None and not record.is_offline
        lacks_media_folder = is_media_folder_missing(record, self.lease.registry.folder.path)
        continued = None
        if self.client.is_open:  # in the trainer's wandb-core, which has its upload offset already
            connection, start_point = self._connect(is_first, exists=True)
            continued = _state_if_same_core(self.lease.upload_state, connection.info)
            result = None if continued else self._read_back_open_run(connection.info)
        else:
            connection, start_point, result = self._read_back_and_connect(is_first)
        state = continued or self.lease.upload_state
        rewound_to = start_point.last_step if start_point else None
        if rewound_to is not None:
            state, result = UploadState(), self._read_back_after_rewind(rewound_to)

        is_confirmed = result is not None and result.problem is None
        rows = result.progress if result and is_confirmed else _assume_all_arrived(state, result)
        if result and result.problem:
            message = "cannot tell which rows W&B has, so none is sent again; run tbshim sync later"
            self.streams.reporter.failure(message, result.problem)
        if rewound_to is not None:
            rows.next_step = max(rows.next_step, rewound_to + 1)
        if is_unknown_here:  # whoever sent the run's rows has also sent the alerts among them
            ends = {stream: rows.sent.end_of(stream) for stream in rows.sent.ranges}
            record.streams.alerted = ends | record.streams.alerted
        history = self._history()
        if lacks_media_folder and history:
            with contextlib.suppress(RunUnreadable):
                for name, content in _recreate_lost_media(self.streams, history, rows):
                    connection.upload_file(name, content)
        self.lease.save()

        lost_rows = max(0, state.latest_progress.own_rows - rows.own_rows)
        tracker = InFlightTracker(self.lease, state, rows, is_confirmed, connection.info)
        if (part := connection.info.script_part) and not continued:
            streams = list(self.streams.own())
            run_lease.save_offline_part(self.lease, part, streams, tracker.sent_ranges())
        self.streams.reporter.debug(
            f"run {record.id} resumes at _step {rows.next_step}, with {rows.sent.points}"
            f" points in {rows.own_rows} rows; {lost_rows} rows had not arrived"
        )
        has_other_writers = self.client.is_joined or start_point is not None
        return StartedRun(connection, tracker, history, lost_rows, has_other_writers)

    def _history(self) -> RunHistory | None:
        """Return the reader of the run's rows, or None if the run cannot be read back."""
        if self.client.mode() != "online" or self.lease.record.is_shared:
            return None
        return self.lease.registry.history_of(self.lease.record, self.client.server())

    def _read_back_and_connect(
        self, is_first: bool
    ) -> tuple[Connection, StartPoint | None, ReadbackResult | None]:
        """Read the run back and then connect, again if the run turns out to have other rows.

        The row count must settle before the start, since wandb uploads its rows at that offset.
        """
        try:
            self._adopt_existing_id()
            self._read_other_folders_points()
        except protocols.ServerUnreachable:
            raise
        except RunUnreadable:
            pass  # `read_back` reports that
        was_resumed = False
        for attempt in itertools.count(1):
            result = None
            if history := self._history():
                result = read_back(history, self.lease.upload_state, self.deadline)
                if was_resumed and not (result.exists or result.problem):
                    result.problem = RunUnreadable("W&B resumes the run, but does not list it")
            try:
                connection, start_point = self._connect(is_first, bool(result and result.exists))
            except protocols.RunDeleted as error:
                if self._is_named_by_user() or attempt >= _MAX_STARTS:
                    raise
                self._replace_deleted_run(error)
                continue
            if not (history and result) or result.problem or start_point or attempt >= _MAX_STARTS:
                break
            # If no project is named, only wandb knows it, and we may have read the wrong one.
            was_overlooked = connection.info.is_resumed and not (result.exists or was_resumed)
            was_resumed = connection.info.is_resumed
            if not (_has_grown(history, result) or was_overlooked):
                break
            self.streams.reporter.debug(f"run {history.run.run_id} has rows that were counted late")
            self.client.disconnect(self.streams.exit_code() or 0)
            is_first = False
        return connection, start_point, result

    def _read_back_open_run(self, info: RunInfo) -> ReadbackResult | None:
        """Read back a run that is open already. An outage is not waited out.

        A wait would hold up the script's own rows, too.
        """
        history, state = self._history(), self.lease.upload_state
        if history is None:
            return None
        if not (info.is_resumed or state.server_state):
            return ReadbackResult(state.confirmed)
        try:
            return read_back(history, state, self.deadline)
        except protocols.ServerUnreachable as error:
            return ReadbackResult(state.confirmed, problem=error)

    def _read_back_after_rewind(self, last_step: int) -> ReadbackResult | None:
        """Read the rows that a rewind has kept, and record where it has cut each retired stream."""
        if (history := self._history()) is None:
            return None
        try:
            kept = history.read_up_to(last_step)
        except RunUnreadable as error:
            return ReadbackResult(UploadProgress(), problem=error)
        streams = self.lease.record.streams
        names = streams.source_names(streams.retired)
        streams.cut_at = {name: end for name in names if (end := kept.sent.end_of(name))}
        return ReadbackResult(kept)

    def _adopt_existing_id(self) -> None:
        """Switch to the id of another of the run's first streams, if the server has that run.

        A folder that has lost its registry cannot know which stream the id was derived from.
        """
        record = self.lease.record
        if record.url is not None or len(record.streams.active) < 2:
            return
        ids = list(itertools.islice(self.streams.first_ids(), _MAX_IDS_TRIED))
        if record.id not in ids or (history := self._history()) is None:
            return
        if history.count() is not None:
            return
        used = {record.id, *(run.id for run in self.lease.registry.read())}
        for run_id in (run_id for run_id in ids if run_id not in used):
            if history.server.count_rows(record.path._replace(run_id=run_id)) is not None:
                self.lease.change_id(run_id)
                return

    def _read_other_folders_points(self) -> None:
        """Record the series that other folders have sent to a run that is named by its id.

        Without them, an evaluator in this folder would be taken for the trainer. Raises
        RunLiveElsewhere if the trainer is uploading from another folder now.
        """
        is_named = any(stream.spec.settings.run_id for stream in self.streams.all())
        if not is_named or (history := self._history()) is None:
            return
        listed, state = self.lease.record.streams, self.lease.upload_state
        count, known_count = history.count(), state.latest_progress.rows
        if not count or (count == known_count and listed.elsewhere is None):
            return
        our_streams = listed.source_names([*listed.active, *listed.retired])
        all_rows = read_rows(history.server, history.run, range(0), count, STEP_LIMIT)
        first_rows = itertools.islice(all_rows, min(count, PAGE_ROWS))
        rows = [row for row in first_rows if _is_foreign(row.get(SOURCES_KEY), our_streams)]
        if not rows:
            return
        run_state = history.server.read_state(history.run)
        # If this folder has left the run open, the run's state says nothing about other folders.
        is_left_open = state.server_state is not None and state.ending is None
        exit_code = int(run_state in _FAILED_STATES)
        if is_left_open and listed.elsewhere and count == known_count:
            exit_code = listed.elsewhere.exit_code
        series = series_in_rows(rows)
        listed.elsewhere = OtherFolderPoints(series.starts, exit_code, series.main)
        is_live_elsewhere = run_state == "running" and not (is_left_open and count <= known_count)
        if is_live_elsewhere and not self.streams.trainer_streams():
            reason = "its run is live in a folder that cannot be reached from here"
            raise protocols.RunLiveElsewhere(reason)

    def _replace_deleted_run(self, error: protocols.RunDeleted) -> None:
        """Switch to a new run. It gets only the live streams, or all streams in a sync."""
        record = self.lease.record
        new_id = derived_id(record.id, "deleted")
        self.streams.reporter.warn(f"{error}; {new_id} takes the place of {record.id}")
        if live := [name for name, stream in self.streams.journals().items() if stream.own]:
            record.streams.retire_all_but(live)
        record.part_of = record.media_folder = None
        record.streams.alerted = {}
        record.streams.refused = []
        self.lease.change_id(new_id)

    def _connect(self, is_first: bool, exists: bool) -> tuple[Connection, StartPoint | None]:
        """Start the run and update its record. Also return the rewind or fork, if one was made."""
        record = self.lease.record
        start_point = run_description.new_start_point(self.streams)
        request = self._request(is_first, exists)
        if start_point is None:
            connection = self.client.connect(request)
        else:
            connection, was_accepted = self._connect_at(start_point, request)
            record.streams.start_points_used.append(start_point.name)
            if was_accepted:  # what W&B has cut off must not be sent again
                self.streams.reporter.debug(f"run {record.id} starts with {start_point.settings}")
                record.streams.retire_all_but(start_point.kept_streams)
            else:
                start_point = None
        info = connection.info
        record.project, record.entity, record.name = info.project, info.entity, info.name
        record.is_shared, record.is_offline = info.is_shared, info.is_offline
        if not info.is_offline:
            record.url = info.url
            if not (self.client.is_joined and record.labels):  # else they may be held back
                record.labels = run_description.merged_labels(self.streams)
        if info.media_folder:
            record.media_folder = str(info.media_folder)
        return connection, start_point

    def _connect_at(self, start_point: StartPoint, request: RunRequest) -> tuple[Connection, bool]:
        """Connect with a rewind or fork, or else without. Also return whether W&B accepted it."""
        with_start_point = dataclasses.replace(request, start_point=start_point.settings)
        for _ in range(2):  # the first error may be temporary
            try:
                return self.client.connect(with_start_point), True
            except protocols.StartRefused as error:
                reason = str(error)
        connection = self.client.connect(request)  # if this fails too, the cause is elsewhere
        settings = " ".join(f"{name}={value}" for name, value in start_point.settings.items())
        message = f"the run goes on without {settings}, which W&B refuses: {reason}"
        self.streams.reporter.warn(message)
        return connection, False

    def _request(self, is_first: bool, exists: bool) -> RunRequest:
        """Return the arguments with which to start the run. `exists` says that W&B has the run."""
        streams, record = self.streams, self.lease.record
        state_folder = self.lease.registry.folder.path
        settings = run_description.latest_settings(streams)
        labels = run_description.merged_labels(streams)
        labels_to_send = shorten_labels(self._labels_to_send(labels, exists))
        name_if_new = None
        if "name" not in labels and settings.run_id:  # another folder may have named the run
            name_if_new = labels_to_send.pop("name", None)
        # The user's `must` or `never` applies to the first start, and not to one after a fault.
        is_strict = settings.resume in ("must", "never") and is_first and self._is_named_by_user()
        was_script_run = any(stream.spec.settings.is_in_script_run for stream in streams.all())
        is_private = any(live.stream.is_private for live in streams.own().values())
        return RunRequest(
            run_id=record.wandb_id,
            project=record.project,
            entity=record.entity,
            labels=labels_to_send,
            name_if_new=name_if_new,
            config=run_description.merged_config(streams).overwriting,
            resume=str(settings.resume) if is_strict else "allow",
            start_point={},
            is_shared=record.is_shared,
            offline_folder=state_folder,
            last_media_folder=record.media_path(state_folder),
            unconfirmed_media=record.unconfirmed_media(state_folder),
            has_unknown_definitions=record.url is not None and was_script_run,
            log_folder=None if is_private else str(streams.folder),
            trainer=_trainer_to_describe(streams, exists),
        )

    def _labels_to_send(self, labels: dict[str, Any], exists: bool) -> dict[str, Any]:
        """Return the labels to set at the start, given those that the streams ask for."""
        streams, record = self.streams, self.lease.record
        if record.url is None and not exists:
            default_name = run_description.latest_settings(streams).default_name
            defaults = {"name": default_name} if default_name else self.default_labels
            return defaults | ({"name": record.name} if record.name else {}) | labels
        changed = run_description.changed_labels(streams, record.labels)
        # A sync or an evaluator must not undo what someone has edited in W&B.
        return labels | changed if run_description.is_own_job_trainer(streams) else changed

    def _is_named_by_user(self) -> bool:
        """Return whether a live writer has asked for exactly this run."""
        settings = run_description.latest_settings(self.streams)
        names_run = settings.run_id is not None or settings.resume == "must"
        return names_run and bool(self.streams.own()) and not self.lease.record.copied_from


def shorten_labels(labels: dict[str, Any]) -> dict[str, Any]:
    """Return the labels within W&B's limits. A long one keeps its end, after a hash of it all."""
    shortened = dict(labels)
    for name, limit in _MAX_LABEL_CHARACTERS.items():
        text = labels.get(name) or ""
        if len(text) > limit:
            start = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8] + "..."
            shortened[name] = start + text[len(start) - limit :]
    return shortened


def _trainer_to_describe(streams: RunStreams, run_exists: bool) -> protocols.TrainerProcess | None:
    """Return the journal's description of the trainer's last attempt, unless W&B has one."""
    trainer_streams = streams.trainer_streams()
    attempts = [s.spec.settings for s in streams.journals().values() if s in trainer_streams]
    if streams.own() or not attempts:
        return None
    last = attempts[-1]
    was_never_online = last.mode in ("disabled", "offline") and not last.is_in_script_run
    if run_exists and not was_never_online:
        return None
    hidden = {*last.withheld, *withheld({})}
    trainer = protocols.TrainerProcess(
        command=[] if "command" in hidden else last.command,
        host=None if "host" in hidden else last.host,
        git_commit=None if "git_commit" in hidden else last.git_commit,
    )
    return trainer if any(trainer) else None


def _is_foreign(sources_text: object, our_streams: set[str]) -> bool:
    """Return whether a row's sources are journals of another folder."""
    sources = RowSources.from_text(sources_text)
    names = {source.stream for source in sources.ranges} if sources else set()
    return bool(names) and names.isdisjoint(our_streams) and not any(map(is_plain_stream, names))


def _has_grown(history: RunHistory, result: ReadbackResult) -> bool:
    """Return whether rows have appeared after the wait, as on a server that lags unusually."""
    with contextlib.suppress(RunUnreadable):
        return result.has_waited and (history.count() or 0) != result.progress.rows
    return False


def _state_if_same_core(state: UploadState, info: RunInfo) -> UploadState | None:
    """Return `state` cut to the rows that this wandb-core has, if the last rows went to it."""
    if not info.start_id:
        return None
    if state.offline and state.offline.start_id == info.start_id:
        return dataclasses.replace(state, offline=state.offline.up_to(info.next_step))
    if state.in_flight and state.in_flight.start_id == info.start_id:
        return dataclasses.replace(state, in_flight=state.in_flight.up_to(info.next_step))
    return None


def _assume_all_arrived(state: UploadState, result: ReadbackResult | None) -> UploadProgress:
    """Return the rows of a run that cannot be read back, assuming that none was lost.

    A missing row can be sent later, but a duplicate cannot be removed.
    """
    estimates = (state.latest_progress, result.progress if result else UploadProgress())
    assumed = max(estimates, key=lambda progress: progress.own_rows).copy()
    for progress in estimates:
        assumed.sent.add_ranges_of(progress.sent)
        assumed.next_step = max(assumed.next_step, progress.next_step)
    return assumed


def is_media_folder_missing(record: RunRecord, folder: Path) -> bool:
    """Return whether wandb's folder of media that may not have been uploaded is gone."""
    path = record.media_path(folder)
    return path is not None and not path.exists()


def find_lost_media(history: RunHistory, rows: UploadProgress) -> dict[str, RowSources]:
    """Return the files that W&B lacks for about the last 1,000 rows, with their rows' sources."""
    width = rows.next_step * PAGE_ROWS // max(1, rows.rows)
    steps = range(max(0, rows.next_step - width), rows.next_step)
    sources_by_file: dict[str, RowSources] = {}
    for row in read_rows(history.server, history.run, steps, PAGE_ROWS):
        if sources := RowSources.from_text(row.get(SOURCES_KEY)):
            for quoted_name in _MEDIA_FILE_IN_JSON.findall(json.dumps(row)):
                sources_by_file[json.loads(quoted_name)] = sources
    missing = history.server.missing_files(history.run, list(reversed(sources_by_file)))
    return {name: sources_by_file[name] for name in missing}


def _recreate_lost_media(
    streams: RunStreams, history: RunHistory, rows: UploadProgress
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each image or sound that W&B lacks, from the event files.

    A row can reach W&B before its files do, and wandb's copies may be on a node that was lost.
    """
    missing = find_lost_media(history, rows)
    ranges = [source for sources in missing.values() for source in sources.ranges]
    names = {source.stream for source in ranges}
    skipped = SentRanges()
    for name in names:
        skipped.add_range(name, 0, min(r.start for r in ranges if r.stream == name), 0)
    for stream in streams.all() if missing else ():
        cursor = streams.cursor(stream, skipped, ReadMode.ALL)
        for batch in cursor.new_batches() if cursor.names() & names else ():
            media = (value for value in batch.values if type(value) is Media)
            for content in (part for value in media for part in value.parts if type(part) is bytes):
                digest = hashlib.sha256(content).hexdigest()[:_HASH_CHARACTERS]
                yield from ((name, content) for name in missing if f"_{digest}." in name)
