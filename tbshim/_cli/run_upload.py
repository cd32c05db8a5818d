"""The upload of one run by `tbshim sync` or `tbshim rebuild`."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._cli import output
from tbshim._cli.offline_parts import OfflineParts, PartSender
from tbshim._cli.output import Progress, RateLimitNotice
from tbshim._cli.run_status import with_former_excludes
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder
from tbshim._folder.batches import Batch
from tbshim._folder.leases import LeaseState
from tbshim._reading import run_description
from tbshim._reading.reader import find_unsent
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.branches import Branches
from tbshim._runs import run_lease
from tbshim._runs.protocols import (
    CommandAccess,
    RunPath,
    RunUnreadable,
    Server,
    ServerUnreachable,
    StopSignals,
    UploadPolicy,
    UploadStopped,
)
from tbshim._runs.registry import Registry
from tbshim._runs.run_lease import RunLease
from tbshim._runs.run_record import RunRecord, SyncOverrides
from tbshim._runs.upload_state import UploadProgress, UploadState
from tbshim._settings.config import WandBConfig, explicit_settings
from tbshim._upload import readback
from tbshim._upload.readback import Deadline, read_back
from tbshim._upload.uploader import Uploader

if TYPE_CHECKING:
    from tbshim._wandb.client import WandbAccess

# A server whose rows are counted as they are read back, for the progress of `--verify`.


class CountedServer:
    """See `Server`. A run is taken to be read whole once it has been counted."""

    def __init__(self, server: Server) -> None:
        self.progress = Progress("verifying", "rows")
        self.max_lag = server.max_lag
        self._server = server
        self._rows_read: dict[RunPath, dict[int, int]] = {}  # by the start of their page

    def count_rows(self, run: RunPath) -> int | None:
        count = self._server.count_rows(run)
        if run not in self._rows_read:
            self.progress.expect(run, count or 0)
        return count

    def read_state(self, run: RunPath) -> str:
        return self._server.read_state(run)

    def url_of(self, run: RunPath) -> str:
        return self._server.url_of(run)

    def add_tag(self, run: RunPath, tag: str) -> None:
        self._server.add_tag(run, tag)

    def read_page(self, run: RunPath, start: int, stop: int) -> list[dict[str, Any]]:
        page = self._server.read_page(run, start, stop)
        pages = self._rows_read.setdefault(run, {})
        # A page that may be a sample is read again from the same start, and then counts once.
        self.progress.advance(run, len(page) - pages.get(start, 0))
        pages[start] = len(page)
        self.progress.count(run, sum(pages.values()))
        return page

    def missing_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
        return self._server.missing_files(run, names)


# What `tbshim sync` and `tbshim rebuild` have in common.

# An upload may end with a long queue in wandb, and no job is waiting for it.
_DEFAULT_CLOSE_TIMEOUT = 300
# Each folder has its own run, so these cannot apply.
_IGNORED_VARIABLES = ("WANDB_RUN_ID", "WANDB_NAME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM")


def open_access(config: WandBConfig, reporter: Reporter, stop: Flag) -> "WandbAccess":
    """Import wandb, and start its core process. Raises CommandFailed, as without an API key."""
    from tbshim._wandb.client import WandbAccess

    for variable in _IGNORED_VARIABLES:
        os.environ.pop(variable, None)
    if "close_timeout" not in explicit_settings(config):
        config.close_timeout = _DEFAULT_CLOSE_TIMEOUT
    try:
        access = WandbAccess(config, reporter, RateLimitNotice(stop).wait)
    except UploadStopped as error:
        raise output.CommandFailed(error) from error
    if access.lacks_key():
        raise output.CommandFailed(
            "nothing was uploaded, because there is no W&B API key."
            " Run wandb login, or set WANDB_API_KEY, and then run this command again"
        )
    return access


def warn_if_offline(access: "WandbAccess", mode_flag: str | None) -> None:
    if access.is_offline() and not mode_flag:
        output.print_error(
            "nothing reached the server, because wandb is set to offline mode (see WANDB_MODE)."
            " To upload, pass --mode online"
        )


def bytes_in(run_folder: RunFolder) -> int:
    """Return the size of a folder's event files."""
    paths = [run_folder.folder.path / name for name in run_folder.event_files]
    return sum(path.stat().st_size for path in paths if path.exists())


# Hosts an uploader in a command.

LIVE_WRITER_MESSAGE = (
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
    given: SyncOverrides = field(default_factory=SyncOverrides)
    on_batch: Callable[[Path, Batch], None] = lambda folder, batch: None
    on_sent: Callable[[object, int], None] = lambda upload, points: None  # all so far of an upload
    # By run: the row count at which this command has seen it come to rest.
    idle_counts: dict[str, int] = field(default_factory=dict)


@dataclass
class UploadOutcome:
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
        self.run_name = record.name
        is_offline = record.is_offline
        self.where = f"offline run {record.id}" if is_offline else str(record.url)

    def fail(self, problem: str) -> None:
        self.has_failed = True
        self.reporter.warn_once(problem, problem)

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
        self, outcome: UploadOutcome, registry: Registry, access: CommandAccess, plan: UploadPlan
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
        upload_state = self._registry.upload_state_of(record)
        is_left_to_original = self._has_original_started(record)
        if not (
            is_left_to_original or (upload_state.server_state and upload_state.server_state.ending)
        ):
            return True
        streams = self._streams_of(record)
        streams.find(self._outcome.folder.event_files)
        if self._plan.part_sender and OfflineParts(streams, self._registry).unsent():
            return True
        if is_left_to_original:  # a copy may be the older, and so is not to end the run
            is_needed = self._may_lack_points(streams, upload_state)
        else:
            is_needed = not self._is_as_it_was_left(streams, upload_state)
        if not is_needed:
            self._reporter.debug(f"run {record.id} lacks nothing, and is not started")
        return is_needed

    def open(self, record: RunRecord, branches: Branches | None = None) -> None:
        """Take the run's lease. Call it while holding the registry lock. Raises UploadStopped.

        `branches` saves a rebuilt run the search for them.
        """
        run_folder = self._outcome.folder
        if self._is_live(record):
            raise UploadStopped(LIVE_WRITER_MESSAGE)
        run_id = run_folder.joined_id or record.id
        home = run_lease.other_folder_of_run(run_id, run_folder.folder)
        if home and run_lease.is_uploaded_from(home, run_id):
            raise UploadStopped(f"its run is live in {home}; sync this folder when that has ended")
        record.project = record.project or self._access.project
        record.entity = record.entity or self._access.entity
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

    def add_new_streams(self, run_folder: RunFolder) -> None:
        """Take in what a later look at the folder has found."""
        self._outcome.folder = run_folder
        if self._open:
            self._open.lease.merge_stored_streams()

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
                    self._open.lease.mark_finishing()
                    self._open.lease.merge_stored_streams()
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
        deadline = Deadline.until(self._plan.signals.deadline_passed, self._registry.folder.machine)
        try:
            parts.send(sender, self._access.server, deadline, self._reporter, self._outcome.fail)
        except RunUnreadable as error:
            raise UploadStopped(str(error)) from error

    def _verify_once(self, opened: _Open) -> bool:
        """For `--verify`: read the run back. Return whether it lacks nothing."""
        if self._is_verified or self._access.is_offline():
            return False
        self._is_verified = True
        result = opened.uploader.verify()
        record, upload_state, streams = (
            opened.lease.record,
            opened.lease.upload_state,
            opened.streams,
        )
        if not (result.exists and upload_state.server_state) or record.is_offline:
            return False
        server = self._access.server
        with contextlib.suppress(RunUnreadable):
            media = list(record.unconfirmed_media(self._registry.folder.path))
            if server.missing_files(record.path, media):
                return False
            if record.url:
                has_labels = run_description.merged_labels(streams) == record.labels
            else:  # another copy of the folder has made the run
                has_labels = not self._plan.given.labels()
            if not has_labels:
                return False
            if upload_state.server_state.ending:
                return readback.is_complete(streams, upload_state, result.progress)
            lacks_points = find_unsent(
                streams, streams.sent_ranges_for(result.progress, upload_state)
            ).points
            ended_as = "finished" if streams.exit_code() == 0 else "failed"
            if not lacks_points and server.read_state(record.path) == ended_as:
                record.url = record.url or server.url_of(record.path)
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
        record.add_sync_flags(with_former_excludes(record, self._plan.given), self._plan.axes)
        return RunStreams(
            self._outcome.folder.folder,
            record,
            self._reporter,
            on_problem=self._outcome.fail,
            current_backfill=record.last_backfill,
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
            if url := next((run.url for run in runs if run.id == record.id), None):
                self._outcome.where = url
                return True
        return False

    def _may_lack_points(self, streams: RunStreams, upload_state: UploadState) -> bool:
        rows = self._rows_in_run(streams.record, upload_state, may_be_behind=True)
        if rows is None:
            return True
        return (
            find_unsent(
                streams, streams.sent_ranges_for(rows, upload_state), only_oldest=True
            ).points
            > 0
        )

    def _is_as_it_was_left(self, streams: RunStreams, upload_state: UploadState) -> bool:
        """Return whether neither the folder nor the run has changed since the run was ended."""
        record = streams.record
        if not readback.is_complete(streams, upload_state, upload_state.latest_progress):
            return False
        if self._access.is_offline():
            return True
        if record.is_offline or run_description.merged_labels(streams) != record.labels:
            return False
        if record.is_shared:
            return True
        rows = self._rows_in_run(record, upload_state, may_be_behind=False)
        if rows is None:
            return False
        return rows == upload_state.latest_progress or readback.is_complete(
            streams, upload_state, rows
        )

    def _rows_in_run(
        self, record: RunRecord, upload_state: UploadState, may_be_behind: bool
    ) -> UploadProgress | None:
        """Return None if the server does not say. Rows of other folders are not waited for, unless
        this one `may_be_behind` them.
        """
        if self._access.is_offline():
            return upload_state.latest_progress
        server = self._access.server
        machine = self._registry.folder.machine
        with contextlib.suppress(ServerUnreachable):
            if upload_state.in_flight or may_be_behind:
                deadline = Deadline.until(self._plan.signals.deadline_passed, machine)
                result = readback.confirm_rows(
                    self._registry, record, upload_state, server, deadline
                )
            else:
                history = self._registry.history_of(record, server)
                result = read_back(history, upload_state, Deadline(machine, lambda seconds: False))
            if result.exists and not result.problem:
                return result.progress
        return None


def _default_labels(run_folder: RunFolder) -> dict[str, Any]:
    if run_folder.joined_id:  # no one folder is to name it
        return {"name": run_folder.joined_id}
    return {"name": run_folder.name, "group": run_folder.group}
