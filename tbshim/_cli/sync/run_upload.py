"""Hosts an uploader in a command."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base.reporter import Reporter
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder
from tbshim._cli.sync.left_out import with_former_excludes
from tbshim._cli.sync.offline_parts import OfflineParts, PartSender
from tbshim._folder.journal.batch import Batch
from tbshim._folder.leases import LeaseState
from tbshim._upload.policy import StopSignals, UploadPolicy
from tbshim._upload.protocols import Access, RunUnreadable, ServerUnreachable, UploadStopped
from tbshim._upload.read import run_description
from tbshim._upload.read.reader import find_unsent
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.rows.branches import Branches
from tbshim._upload.send import standing
from tbshim._upload.send.resume import Patience, catch_up
from tbshim._upload.send.uploader import Uploader
from tbshim._upload.state import live_folders, run_lease
from tbshim._upload.state.notes import Checkpoint, Notes
from tbshim._upload.state.registry import Registry
from tbshim._upload.state.run_lease import RunLease
from tbshim._upload.state.run_record import Given, RunRecord

LIVE_WRITER = (
    "a live writer is already uploading this run, so it needs no sync now."
    " If points are missing once the job has ended, sync again"
)
# More than two of `--follow`'s polls. Other writers flush whole steps, so longer would gain little.
_IDLE_SECONDS = 5
# Of the server's lag. By then W&B usually shows a run's rows, so one request confirms them.
_FIRST_LOOK = 1 / 5


@dataclass(frozen=True)
class UploadPlan:
    """What a command wants of all its uploads."""

    signals: StopSignals
    wait_out_outages: bool
    follows: bool = False  # the folder may still grow
    verifies: bool = False
    part_sender: PartSender | None = None  # None if no offline part is to be sent
    axes: dict[str, str] = field(default_factory=dict)  # to add to the run's
    given: Given = field(default_factory=Given)
    on_batch: Callable[[Path, Batch], None] = lambda folder, batch: None
    on_sent: Callable[[object, int], None] = lambda upload, points: None  # all so far of an upload
    # By run: the row count at which this command has seen it come to rest.
    idle_counts: dict[str, int] = field(default_factory=dict)


@dataclass
class Outcome:
    """What became of one run, for the command's closing table."""

    folder: RunFolder
    reporter: Reporter
    sent: int = 0
    skipped: int = 0
    has_offline_parts: bool = False  # to send; their points are not counted
    run_name: str | None = None  # in W&B
    where: str = "no summaries"
    has_failed: bool = False
    was_interrupted: bool = False

    def describe(self, record: RunRecord) -> None:
        self.run_name = record.address.name
        is_offline = record.last_start.is_offline
        self.where = f"offline run {record.id}" if is_offline else str(record.address.url)

    def fail(self, problem: str) -> None:
        self.has_failed = True
        self.reporter.once(problem, problem)

    @contextlib.contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Report an error that concerns only this folder, and do not raise it."""
        try:
            yield
        except FOLDER_ERRORS as error:
            self.fail(f"{self.folder.folder}: {error}")


@dataclass(frozen=True)
class _Open:
    """What an upload has while it holds the run's lease."""

    lease: RunLease
    streams: RunStreams
    uploader: Uploader


class RunUpload:
    """The upload of one run. After any error, it has been given up and cleared away."""

    def __init__(
        self, outcome: Outcome, registry: Registry, access: Access, plan: UploadPlan
    ) -> None:
        self._outcome = outcome
        self._reporter = outcome.reporter
        self._registry = registry
        self._access = access
        self._plan = plan
        self._open: _Open | None = None
        self._is_verified = not plan.verifies
        self._ended: Uploader | None = None  # until its rows have been confirmed

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def is_needed(self, record: RunRecord) -> bool:
        """Return False if the run has all that the folder has, and need not be started."""
        self._outcome.describe(record)
        if self._plan.verifies or self._is_live(record):
            return True
        notes = self._registry.notes_of(record)
        is_left_to_original = self._has_original_started(record)
        if not (is_left_to_original or (notes.state and notes.state.ending)):
            return True
        streams = self._streams_of(record)
        streams.find(self._outcome.folder.event_files)
        if self._plan.part_sender and OfflineParts(streams, self._registry).unsent():
            return True
        if is_left_to_original:  # a copy may be the older, and so is not to end the run
            is_needed = self._may_lack_points(streams, notes)
        else:
            is_needed = not self._is_as_it_was_left(streams, notes)
        if not is_needed:
            self._reporter.debug(f"run {record.id} lacks nothing, and is not started")
        return is_needed

    def open(self, record: RunRecord, branches: Branches | None = None) -> None:
        """Take the run's lease. Call it while holding the registry lock. Raises UploadStopped.

        `branches` saves a rebuilt run the search for them.
        """
        run_folder = self._outcome.folder
        if self._is_live(record):
            raise UploadStopped(LIVE_WRITER)
        run_id = run_folder.joined_id or record.id
        home = live_folders.other_folder_with(run_id, run_folder.folder)
        if home and live_folders.is_uploaded_from(home, run_id):
            raise UploadStopped(f"its run is live in {home}; sync this folder when that has ended")
        record.address.project = record.address.project or self._access.project
        record.address.entity = record.address.entity or self._access.entity
        client = self._access.client(self._reporter)
        if client.is_disabled():
            raise UploadStopped("W&B is disabled in wandb's settings; pass --mode online")
        plan = self._plan
        policy = UploadPolicy(
            idle_seconds=_IDLE_SECONDS,
            wait_out_outages=plan.wait_out_outages,
            idle_count=plan.idle_counts.get(record.wandb_id),
            default_labels=_default_labels(run_folder),
        )
        state = LeaseState.LIVE if plan.follows else LeaseState.FINISHING
        self._reporter.debug(f"run {record.id} in {run_folder.folder} has {record.streams.active}")
        streams = self._streams_of(record)
        streams.branches = branches
        lease = RunLease(run_folder.folder, self._registry, record, self._reporter, state)
        on_batch = functools.partial(plan.on_batch, run_folder.folder.path)
        on_sent = functools.partial(plan.on_sent, object())
        uploader = Uploader(
            lease, streams, client, policy, plan.signals, self._reporter, on_batch, on_sent
        )
        self._open = _Open(lease, streams, uploader)

    def note_new_streams(self, run_folder: RunFolder) -> None:
        """Take in what a later look at the folder has found."""
        self._outcome.folder = run_folder
        if self._open:
            self._open.lease.take_in_stored_streams()

    def sync_once(self) -> None:
        if self._open:
            with self._giving_up_on_error(self._open):
                self._open.streams.find(self._outcome.folder.event_files)
                self._send_offline_parts(self._open)
                self._verify_once(self._open)
                self._open.uploader.sync_once()

    def finish(self) -> None:
        """Send the rest, and end the run. Call `confirm` afterwards."""
        if self._open:
            with self._giving_up_on_error(self._open):
                if self._plan.follows:  # writers may have been counting on it
                    self._open.lease.begin_finishing()
                    self._open.lease.take_in_stored_streams()
                self._open.streams.find(self._outcome.folder.event_files)
                self._send_offline_parts(self._open)
                if not self._verify_once(self._open):
                    self._open.uploader.finish()
            self._ended = self._open.uploader
            self._close(self._open)

    def confirm(self) -> None:
        """Wait for the server to show the rows of a run that has been ended."""
        uploader, self._ended = self._ended, None
        if uploader and (count := uploader.confirm(first_look=_FIRST_LOOK)) is not None:
            self._plan.idle_counts[uploader.record.wandb_id] = count

    def _send_offline_parts(self, opened: _Open) -> None:
        """It must come before the uploader starts the run."""
        sender = self._plan.part_sender
        if sender is None or opened.uploader.is_connected:
            return
        parts = OfflineParts(opened.streams, self._registry)
        self._outcome.has_offline_parts |= bool(parts.unsent())
        patience = Patience.until(self._plan.signals.deadline_passed, self._registry.folder.machine)
        try:
            parts.send(sender, self._access.server, patience, self._reporter, self._outcome.fail)
        except RunUnreadable as error:
            raise UploadStopped(str(error)) from error

    def _verify_once(self, opened: _Open) -> bool:
        """For `--verify`: read the run back. Return whether it lacks nothing."""
        if self._is_verified or self._access.is_offline():
            return False
        self._is_verified = True
        finding = opened.uploader.verify()
        record, notes, streams = opened.lease.record, opened.lease.notes, opened.streams
        if not (finding.exists and notes.state) or record.last_start.is_offline:
            return False
        server = self._access.server
        with contextlib.suppress(RunUnreadable):
            media = list(record.unconfirmed_media(self._registry.folder.path))
            if server.lacking_files(record.path, media):
                return False
            if record.address.url:
                has_labels = run_description.labels(streams) == record.last_start.labels
            else:  # another copy of the folder has made the run
                has_labels = not self._plan.given.labels()
            if not has_labels:
                return False
            if notes.state.ending:
                return standing.is_ended_with_all(streams, notes, finding.checkpoint)
            lacks_points = find_unsent(
                streams, streams.covered_by(finding.checkpoint, notes)
            ).points
            ended_as = "finished" if streams.exit_code() == 0 else "failed"
            if not lacks_points and server.read_state(record.path) == ended_as:
                record.address.url = record.address.url or server.url_of(record.path)
                opened.lease.save()
                return True
        return False

    @contextlib.contextmanager
    def _giving_up_on_error(self, opened: _Open) -> Iterator[None]:
        try:
            yield
        except BaseException:
            opened.uploader.abandon()
            self._close(opened)
            raise

    def _close(self, opened: _Open) -> None:
        totals = opened.uploader.totals()
        outcome = self._outcome
        outcome.sent += totals.sent
        outcome.skipped += totals.skipped + totals.lost
        outcome.describe(opened.lease.record)
        outcome.was_interrupted = totals.was_interrupted
        outcome.has_failed |= bool(totals.lost) or totals.was_interrupted
        self._open = None
        opened.lease.release()

    def _streams_of(self, record: RunRecord) -> RunStreams:
        record.sync_flags.add(with_former_excludes(record, self._plan.given), self._plan.axes)
        return RunStreams(
            self._outcome.folder.folder,
            record,
            self._reporter,
            on_problem=self._outcome.fail,
            current_pass=record.sync_flags.last_pass,
            follows=self._plan.follows,
            state_folder=self._registry.folder.path,
        )

    def _is_live(self, record: RunRecord) -> bool:
        """The run may be uploaded from this folder, or from the one that it is a copy of."""
        folders = filter(None, (self._outcome.folder.folder, self._registry.original_of(record)))
        registries = (self._registry, *map(Registry, folders))
        return any(run_lease.is_busy(registry, record.id) for registry in registries)

    def _has_original_started(self, record: RunRecord) -> bool:
        original = self._registry.original_of(record)
        with contextlib.suppress(*FOLDER_ERRORS):  # another folder's trouble is not this one's
            runs = Registry(original).read() if original else []
            if url := next((run.address.url for run in runs if run.id == record.id), None):
                self._outcome.where = url
                return True
        return False

    def _may_lack_points(self, streams: RunStreams, notes: Notes) -> bool:
        rows = self._rows_in_run(streams.record, notes, may_be_behind=True)
        if rows is None:
            return True
        return find_unsent(streams, streams.covered_by(rows, notes), only_oldest=True).points > 0

    def _is_as_it_was_left(self, streams: RunStreams, notes: Notes) -> bool:
        """Return whether neither the folder nor the run has changed since the run was ended."""
        record = streams.record
        if not standing.is_ended_with_all(streams, notes, notes.furthest):
            return False
        if self._access.is_offline():
            return True
        if (
            record.last_start.is_offline
            or run_description.labels(streams) != record.last_start.labels
        ):
            return False
        if record.address.is_shared:
            return True
        rows = self._rows_in_run(record, notes, may_be_behind=False)
        if rows is None:
            return False
        return rows == notes.furthest or standing.is_ended_with_all(streams, notes, rows)

    def _rows_in_run(
        self, record: RunRecord, notes: Notes, may_be_behind: bool
    ) -> Checkpoint | None:
        """Return None if the server does not say. Rows of other folders are not waited for, unless
        this one `may_be_behind` them.
        """
        if self._access.is_offline():
            return notes.furthest
        server = self._access.server
        machine = self._registry.folder.machine
        with contextlib.suppress(ServerUnreachable):
            if notes.handed or may_be_behind:
                patience = Patience.until(self._plan.signals.deadline_passed, machine)
                finding = standing.confirm(self._registry, record, notes, server, patience)
            else:
                history = self._registry.history_of(record, server)
                finding = catch_up(history, notes, Patience(machine, lambda seconds: False))
            if finding.exists and not finding.problem:
                return finding.checkpoint
        return None


def _default_labels(run_folder: RunFolder) -> dict[str, Any]:
    if run_folder.joined_id:  # no one folder is to name it
        return {"name": run_folder.joined_id}
    return {"name": run_folder.name, "group": run_folder.group}
