"""Hosts an uploader in a process that only reads the folder: a sync, or a standby."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base.records import Batch
from tbshim._base.reporter import Reporter
from tbshim._commands.survey import FOLDER_ERRORS, RunFolder
from tbshim._folder.leases import LeaseState
from tbshim._upload import live_runs, run_lease
from tbshim._upload.branches import Branches
from tbshim._upload.checkpoint import Checkpoints
from tbshim._upload.client import Access, RunUnreadable, UploadStopped
from tbshim._upload.ledger import reading_ledger
from tbshim._upload.registry import Registry
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_record import RunRecord
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.tag_mapping import STEP_AXIS
from tbshim._upload.uploader import StopSignals, Uploader, UploadPolicy
from tbshim._upload.value_match import find_unsent

LIVE_WRITER = (
    "a live writer is already uploading this run, so it needs no sync now."
    " If points are missing once the job has ended, sync again"
)
# More than two of `--follow`'s polls. Other writers flush whole steps, so longer would gain little.
_IDLE_SECONDS = 5


@dataclass(frozen=True)
class UploadPlan:
    """What a command wants of all its uploads."""

    signals: StopSignals
    wait_out_outages: bool
    follows: bool = False  # the folder may still grow
    verifies: bool = False
    axes: dict[str, str] = field(default_factory=dict)  # to add to the run's
    given: dict[str, Any] = field(default_factory=dict)  # settings that win over the journal's
    on_batch: Callable[[Path, Batch], None] = lambda folder, batch: None


@dataclass
class Outcome:
    """What became of one run, for the command's closing table."""

    folder: RunFolder
    reporter: Reporter
    sent: int = 0
    skipped: int = 0
    where: str = "no summaries"
    has_failed: bool = False
    was_interrupted: bool = False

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
    scratch: Path  # for wandb's own files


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
        self._has_lost_rows = False

    @property
    def is_open(self) -> bool:
        return self._open is not None

    def is_needed(self, record: RunRecord) -> bool:
        """Return False if neither the folder nor the run has changed since the run was finished."""
        self._outcome.where = _where(record)
        if self._plan.verifies or not record.upload.fingerprint:
            return True
        if run_lease.is_busy(self._registry, record.id):
            return True
        streams = self._streams_of(record)
        streams.find(self._outcome.folder.event_files)
        if streams.fingerprint() != record.upload.fingerprint:
            return True
        with reading_ledger(self._registry.ledger_path(record.id)) as ledger:
            checkpoints = Checkpoints(self._registry.folder.path, record.id, ledger)
            sent = checkpoints.below(record.upload.steps_in_run).sent.copy(streams.current_pass)
        if find_unsent(streams, sent, only_oldest=True).points:
            return True
        if not self._server_still_has(record, sent):
            return True
        self._reporter.debug(f"run {record.id} is as it was left, and is not started")
        return False

    def open(self, record: RunRecord, branches: Branches | None = None) -> None:
        """Take the run's lease. Call it while holding the registry lock. Raises UploadStopped.

        `branches` saves a rebuilt run the search for them.
        """
        run_folder = self._outcome.folder
        registries = (self._registry, Registry(run_folder.folder))
        if any(run_lease.is_busy(registry, record.id) for registry in registries):
            raise UploadStopped(LIVE_WRITER)
        if home := live_runs.other_folder_with(record.id, run_folder.folder):
            raise UploadStopped(f"its run is live in {home}; sync this folder when that has ended")
        record.address.project = record.address.project or self._access.project
        record.address.entity = record.address.entity or self._access.entity
        scratch = self._registry.folder.path / f".tbshim-upload-{record.id}"
        client = self._access.client(self._reporter, scratch)
        if client.is_disabled():
            raise UploadStopped("W&B is disabled in wandb's settings; pass --mode online")
        plan = self._plan
        policy = UploadPolicy(
            idle_seconds=_IDLE_SECONDS,
            wait_out_outages=plan.wait_out_outages,
            verify_first=plan.verifies or self._has_lost_rows,
            default_labels={"name": run_folder.name, "group": run_folder.group},
        )
        state = LeaseState.FINISHING
        if plan.follows:
            state = LeaseState.LIVE
        self._reporter.debug(f"run {record.id} in {run_folder.folder} has {record.streams.active}")
        streams = self._streams_of(record)
        streams.branches = branches
        lease = RunLease(run_folder.folder, self._registry, record, self._reporter, state)
        on_batch = functools.partial(plan.on_batch, run_folder.folder.path)
        uploader = Uploader(lease, streams, client, policy, plan.signals, self._reporter, on_batch)
        self._open = _Open(lease, streams, uploader, scratch)

    def note_new_streams(self, run_folder: RunFolder) -> None:
        """Take in what a later look at the folder has found."""
        self._outcome.folder = run_folder
        if self._open:
            self._open.lease.take_in_stored_streams()

    def sync_once(self) -> None:
        if self._open:
            with self._giving_up_on_error(self._open):
                self._open.streams.find(self._outcome.folder.event_files)
                self._open.uploader.sync_once()

    def finish(self) -> None:
        """Send the rest, and end the run."""
        if self._open:
            with self._giving_up_on_error(self._open):
                if self._plan.follows:  # writers may have been counting on it
                    self._open.lease.begin_finishing()
                    self._open.lease.take_in_stored_streams()
                self._open.streams.find(self._outcome.folder.event_files)
                self._open.uploader.finish()
            self._close(self._open)

    def remove_scratch(self) -> None:
        """Remove wandb's temporary files, but for media that a later sync may have to upload."""
        if opened := self._open:
            media = opened.lease.record.unconfirmed_media(self._registry.folder.path)
            _remove_all_but(opened.scratch, set(media.values()))

    @contextlib.contextmanager
    def _giving_up_on_error(self, opened: _Open) -> Iterator[None]:
        try:
            yield
        except BaseException:
            opened.uploader.abandon()
            self._close(opened)
            raise

    def _close(self, opened: _Open) -> None:
        progress = opened.uploader.progress()
        outcome = self._outcome
        outcome.sent += progress.sent.total() - progress.refused
        outcome.skipped += progress.skipped + progress.refused
        outcome.where = _where(opened.lease.record)
        outcome.was_interrupted = progress.was_interrupted
        outcome.has_failed |= bool(progress.refused) or progress.was_interrupted
        self.remove_scratch()
        self._open = None
        opened.lease.release()

    def _streams_of(self, record: RunRecord) -> RunStreams:
        record.sync_flags.add(self._plan.given, self._plan.axes)
        return RunStreams(
            self._outcome.folder.folder,
            record,
            self._reporter,
            on_problem=self._outcome.fail,
            current_pass=len(record.sync_flags.added_axes),
            follows=self._plan.follows,
            state_folder=self._registry.folder.path,
        )

    def _server_still_has(self, record: RunRecord, sent: SentRanges) -> bool:
        """Return whether the run still has the rows that it had when it was last finished."""
        if self._access.is_offline():
            return True
        if record.needs_offline_check:
            return False
        try:
            rows = self._access.server.count_rows(record.path)
            if rows is None or rows < (record.upload.confirmed.server_rows or sent.rows):
                return False
            if rows > sent.rows > 0 and sent.last_step is not None and not record.address.is_shared:
                # Another folder's job, unknown to this one, may have written over our rows.
                last_rows = self._access.server.read_rows(record.path, sent.next_step - 1)
                last_row = next(iter(last_rows), {})
                self._has_lost_rows = last_row.get(STEP_AXIS) != sent.last_step
        except RunUnreadable:
            return False
        return not self._has_lost_rows


def _where(record: RunRecord) -> str:
    if record.upload.offline_file:
        return f"offline run {record.id}"
    return str(record.address.url)


def _remove_all_but(folder: Path, kept: set[Path]) -> None:
    if not any(folder in path.parents for path in kept):
        shutil.rmtree(folder, ignore_errors=True)
        return
    for path in folder.iterdir():
        if path.is_dir() and not path.is_symlink():
            _remove_all_but(path, kept)
        elif path not in kept:
            path.unlink(missing_ok=True)
