"""Uploads one run for a command: the part that `tbshim sync` and `tbshim rebuild` share."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tbshim._base.reporter import Reporter
from tbshim._cli import output
from tbshim._cli.offline_parts import OfflineParts
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder
from tbshim._folder.batches import Batch
from tbshim._folder.leases import LeaseState
from tbshim._reading import run_description
from tbshim._reading.reader import find_unsent
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.branches import Branches
from tbshim._runs import protocols, run_lease
from tbshim._runs.protocols import CommandAccess, RunPath, Server, StopSignals, UploadStopped
from tbshim._runs.registry import Registry
from tbshim._runs.run_record import RunRecord, SyncOverrides
from tbshim._runs.upload_state import UploadProgress, UploadState
from tbshim._settings.config import WandBConfig, explicit_settings
from tbshim._upload import readback, run_choice
from tbshim._upload.readback import Deadline
from tbshim._upload.uploader import Uploader

if TYPE_CHECKING:
    from tbshim._wandb.client import WandbAccess, WandbSync

LIVE_WRITER_MESSAGE = (
    "a live writer is already uploading this run, so it needs no sync now."
    " If points are missing once the job has ended, sync again"
)
# Longer than a writer's: an upload may end with a long queue in wandb, and no job is waiting.
_DEFAULT_CLOSE_TIMEOUT = 300
# Each folder has its own run, so these cannot apply.
_IGNORED_VARIABLES = ("WANDB_RUN_ID", "WANDB_NAME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM")
# More than two of `--follow`'s polls. Other writers flush whole steps, so longer would gain little.
_IDLE_SECONDS = 5
# After this share of its maximum lag W&B usually shows a run's rows, so one request confirms them.
_LAG_BEFORE_CONFIRMING = 1 / 5


def open_access(config: WandBConfig, plan: UploadPlan) -> WandbAccess:
    """Import wandb, and start wandb-core. Raises CommandFailed or UploadStopped."""
    from tbshim._wandb.client import WandbAccess

    for variable in _IGNORED_VARIABLES:
        os.environ.pop(variable, None)
    config.close_timeout = explicit_settings(config).get("close_timeout", _DEFAULT_CLOSE_TIMEOUT)
    notice = output.RateLimitNotice(plan.signals.deadline_passed)
    access = WandbAccess(config, plan.reporter, notice.wait)
    if access.lacks_key():
        raise output.CommandFailed(
            "nothing was uploaded, because there is no W&B API key."
            " Run wandb login, or set WANDB_API_KEY, and then run this command again"
        )
    return access


def warn_if_incomplete(access: WandbAccess, mode_flag: str | None, was_interrupted: bool) -> None:
    """Tell the user if wandb was offline without `--mode`, or if the upload was interrupted."""
    if access.is_offline() and not mode_flag:
        output.print_error(
            "nothing reached the server, because wandb is set to offline mode (see WANDB_MODE)."
            " To upload, pass --mode online"
        )
    if was_interrupted:
        output.print_error("interrupted; run the same command again to continue")


class ServerWithProgress:
    """A `Server` that shows how many rows have been read back, for `--verify`."""

    def __init__(self, server: Server) -> None:
        self.progress = output.Progress("verifying", "rows")
        self._server = server
        self._rows_read: dict[RunPath, dict[int, int]] = {}  # by the first step of their page

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    def count_rows(self, run: RunPath) -> int | None:
        count = self._server.count_rows(run)
        if run not in self._rows_read:
            self.progress.expect(run, count or 0)
        return count

    def read_page(self, run: RunPath, start: int, stop: int) -> list[dict[str, Any]]:
        page = self._server.read_page(run, start, stop)
        pages = self._rows_read.setdefault(run, {})
        # A page that may be a sample is read again from the same start, and then counts once.
        self.progress.advance(run, len(page) - pages.get(start, 0))
        pages[start] = len(page)
        self.progress.count(run, sum(pages.values()))
        return page


@dataclass
class UploadPlan:
    """The options, stop signals and progress bar that all uploads of one command share."""

    reporter: Reporter
    flags: WandBConfig = field(default_factory=WandBConfig)  # of a sync; see `store_flags`
    follows: bool = False  # the folders may still grow
    verifies: bool = False
    part_sender: WandbSync | None = None  # None if no offline part is to be uploaded

    def __post_init__(self) -> None:
        self.progress = output.Progress("uploading", "points")
        self.final_row_counts: dict[str, int] = {}  # by W&B's id, of the runs that it has ended
        self.signals = StopSignals()
        self.signals.shutdown.set()  # the user is waiting, so errors are not retried for ever

    def store_flags(self, record: RunRecord) -> None:
        """Add the command's flags to a run's record, which keeps them for later syncs."""
        flags = self.flags
        overrides = SyncOverrides(
            group=flags.group,
            tags=list(flags.tags or ()) or None,
            exclude=list(flags.exclude or ()) or None,
            rename=dict(flags.rename or {}) or None,
            every=flags.every,
        ).without_secrets()
        former = set(record.overrides.exclude or ())
        if overrides.exclude is not None and not former <= set(overrides.exclude):
            # The points that an earlier `--exclude` left out stay missing, and `status` says so.
            former.update(record.overrides.once_excluded or ())
            overrides = overrides.updated(SyncOverrides(once_excluded=sorted(former)))
        record.add_sync_flags(overrides, dict(flags.axes or {}))

    @contextlib.contextmanager
    def editing_runs(self, folder: RunFolder) -> Iterator[list[RunRecord]]:
        """Wait until a folder is not busy, and then do what `Registry.editing` does."""

        def lock() -> list[RunRecord]:
            return stack.enter_context(run_choice.editing_unless_busy(folder.logs, folder.registry))

        stop = self.signals.deadline_passed
        with contextlib.ExitStack() as stack:
            yield run_choice.retry_while_busy(lock, folder.logs, stop, self.reporter)


@dataclass
class UploadOutcome:
    """The result of a command for one run, or for a folder that gave no run."""

    folder: RunFolder
    reporter: Reporter
    sent: int = 0
    skipped: int = 0
    has_offline_parts: bool = False  # to upload; their points are not counted
    run_name: str | None = None  # in W&B
    where: str = "no summaries"  # the run's URL, if it has one
    has_failed: bool = False
    was_interrupted: bool = False

    def set_run(self, record: RunRecord) -> None:
        self.run_name = record.name
        self.where = f"offline run {record.id}" if record.is_offline else str(record.url)

    def fail(self, problem: str) -> None:
        self.has_failed = True
        self.reporter.warn_once(problem, problem)

    @contextlib.contextmanager
    def catching_errors(self) -> Iterator[None]:
        """Report an error that concerns only this folder, and do not raise it."""
        try:
            yield
        except FOLDER_ERRORS as error:
            self.fail(f"{self.folder.logs}: {error}")


class RunUpload:
    """The upload of one run: `open`, any number of `sync_once`, `finish`, and then `confirm`.

    After an error it is closed, and the later calls do nothing.
    """

    # These exist from `open` on.
    _lease: run_lease.RunLease
    _streams: RunStreams
    _uploader: Uploader

    def __init__(self, outcome: UploadOutcome, access: CommandAccess, plan: UploadPlan) -> None:
        self.is_open = False  # it holds the run's lease
        self._outcome = outcome
        self._registry = outcome.folder.registry
        self._access = access
        self._plan = plan
        self._must_verify = plan.verifies and not access.is_offline()
        self._must_confirm = False

    def is_needed(self, record: RunRecord) -> bool:
        """Return False if the run has all that the folder has, and so need not be started."""
        self._outcome.set_run(record)
        if self._plan.verifies or self._is_live(record):
            return True
        state = self._registry.upload_state_of(record)
        original_url = self._url_in_original_folder(record)
        self._outcome.where = original_url or self._outcome.where
        if not (original_url or (state.server_state and state.server_state.ending)):
            return True
        streams = self._streams_of(record)
        streams.find(self._outcome.folder.event_files)
        if self._plan.part_sender and OfflineParts(streams, self._registry).unsent():
            return True
        if not original_url:
            return not self._is_unchanged_since_end(streams, state)
        # A copy of a folder may be older than the original, so it only adds missing points.
        rows = self._read_run(record, state, wait=True)
        return rows is None or _lacks_points(streams, state, rows)

    def open(self, record: RunRecord, branches: Branches | None = None) -> None:
        """Take the run's lease. Call it while the registry is locked. Raises UploadStopped.

        A rebuild passes the `branches` that it has found, so that they are not searched again.
        """
        folder, plan, reporter = self._outcome.folder, self._plan, self._plan.reporter
        if self._is_live(record):
            raise UploadStopped(LIVE_WRITER_MESSAGE)
        run_id = folder.joined_id or record.id
        home = run_lease.other_folder_of_run(run_id, folder.logs)
        if home and run_lease.is_uploaded_from(home, run_id):
            raise UploadStopped(f"its run is live in {home}; sync this folder when that has ended")
        record.project = record.project or self._access.project
        record.entity = record.entity or self._access.entity
        client = self._access.client(reporter)
        if client.is_disabled():
            raise UploadStopped("W&B is disabled in wandb's settings; pass --mode online")
        labels = {"name": folder.name, "group": folder.group}
        policy = protocols.UploadPolicy(
            idle_seconds=_IDLE_SECONDS,
            wait_out_outages=plan.follows,  # otherwise the command fails, and can be run again
            idle_count=plan.final_row_counts.get(record.wandb_id),
            default_labels={"name": folder.joined_id} if folder.joined_id else labels,
        )

        def on_batch(batch: Batch) -> None:
            plan.progress.advance(folder.logs.path, batch.file_bytes, is_work=bool(batch.tags))

        on_sent = functools.partial(plan.progress.count, object())
        reporter.debug(f"run {record.id} in {folder.logs} has {record.streams.active}")
        self._streams = self._streams_of(record)
        self._streams.branches = branches
        state = LeaseState.LIVE if plan.follows else LeaseState.FINISHING
        self._lease = run_lease.RunLease(folder.logs, self._registry, record, reporter, state)
        self._uploader = Uploader(
            self._lease, self._streams, client, policy, plan.signals, reporter, on_batch, on_sent
        )
        self.is_open = True

    def sync_once(self) -> None:
        """Upload what is new in the outcome's folder, and leave the run open."""
        if self.is_open:
            with self._closing_on_error():
                self._prepare()
                self._uploader.sync_once()

    def finish(self) -> None:
        """Upload the rest, end the run, and release its lease."""
        if self.is_open:
            with self._closing_on_error():
                if self._plan.follows:  # from now on, new writers must upload for themselves
                    self._lease.mark_finishing()
                if self._prepare():
                    self._uploader.finish()
            self._must_confirm = True
            self._close()

    def confirm(self) -> None:
        """Wait until the server shows the rows of the finished run."""
        if self._must_confirm:
            self._must_confirm = False
            count = self._uploader.confirm(first_query=_LAG_BEFORE_CONFIRMING)
            if count is not None:
                self._plan.final_row_counts[self._lease.record.wandb_id] = count
            del self._uploader, self._streams, self._lease  # a sync may have thousands of runs

    def _prepare(self) -> bool:
        """Find new streams, upload offline parts, and verify. Return False if nothing is to do."""
        plan = self._plan
        if plan.follows:
            self._lease.merge_stored_streams()
        self._streams.find(self._outcome.folder.event_files)
        if plan.part_sender and not self._uploader.is_connected:
            parts = OfflineParts(self._streams, self._registry)
            self._outcome.has_offline_parts |= bool(parts.unsent())
            parts.send(plan.part_sender, self._access.server, self._deadline(), plan.reporter)
        if self._must_verify:
            self._must_verify = False
            with contextlib.suppress(protocols.RunUnreadable):
                return not self._verify()
        return True

    def _verify(self) -> bool:
        """Read the whole run back, and return whether it has all points, files and labels."""
        result = self._uploader.verify()
        record, state, server = self._lease.record, self._lease.upload_state, self._access.server
        if not (result.exists and state.server_state) or record.is_offline:
            return False
        media = record.unconfirmed_media(self._registry.folder.path)
        if record.url:
            has_labels = run_description.merged_labels(self._streams) == record.labels
        else:  # another copy of the folder has made the run
            has_labels = not (self._plan.flags.group or self._plan.flags.tags)
        if not has_labels or server.missing_files(record.path, list(media)):
            return False
        if state.server_state.ending:
            return readback.is_complete(self._streams, state, result.progress)
        if _lacks_points(self._streams, state, result.progress):
            return False
        final_state = "finished" if self._streams.exit_code() == 0 else "failed"
        if server.read_state(record.path) != final_state:
            return False
        record.url = record.url or server.url_of(record.path)
        self._lease.save()
        return True

    def _is_unchanged_since_end(self, streams: RunStreams, state: UploadState) -> bool:
        """Return whether neither the folder nor the run has changed since the run was ended."""
        record = streams.record
        if not readback.is_complete(streams, state, state.latest_progress):
            return False
        if self._access.is_offline():
            return True
        if record.is_offline or run_description.merged_labels(streams) != record.labels:
            return False
        if record.is_shared:  # it cannot be read back
            return True
        rows = self._read_run(record, state, wait=bool(state.in_flight))
        if rows is None:
            return False
        return rows == state.latest_progress or readback.is_complete(streams, state, rows)

    def _read_run(self, record: RunRecord, state: UploadState, wait: bool) -> UploadProgress | None:
        """Return what a run has, or None if that is unknown. With `wait`, late rows count too."""
        if self._access.is_offline():
            return state.latest_progress
        registry, server = self._registry, self._access.server
        try:
            if wait:
                result = readback.confirm_rows(registry, record, state, server, self._deadline())
            else:
                no_wait = Deadline(registry.folder.machine, lambda seconds: False)
                result = readback.read_back(registry.history_of(record, server), state, no_wait)
        except protocols.ServerUnreachable:
            return None
        return result.progress if result.exists and not result.problem else None

    def _deadline(self) -> Deadline:
        return Deadline.until(self._plan.signals.deadline_passed, self._registry.folder.machine)

    def _is_live(self, record: RunRecord) -> bool:
        """Return whether a process uploads the run from this folder, or from its original."""
        folders = filter(None, (self._outcome.folder.logs, self._registry.original_of(record)))
        registries = (self._registry, *map(Registry, folders))
        return any(run_lease.is_busy(registry, record.id) for registry in registries)

    def _url_in_original_folder(self, record: RunRecord) -> str | None:
        """Return the run's URL, if this folder is a copy of one that has uploaded the run."""
        if original := self._registry.original_of(record):
            with contextlib.suppress(*FOLDER_ERRORS):
                return next((r.url for r in Registry(original).read() if r.id == record.id), None)
        return None

    def _streams_of(self, record: RunRecord) -> RunStreams:
        """Store the command's flags in the record, and return its streams without reading them."""
        plan, outcome = self._plan, self._outcome
        plan.store_flags(record)
        return outcome.folder.streams_of(record, outcome.fail, plan.reporter, plan.follows)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._uploader.abandon()
            self._close()
            raise

    def _close(self) -> None:
        """Add the uploader's totals to the outcome, and release the lease."""
        totals, outcome = self._uploader.totals(), self._outcome
        outcome.sent += totals.sent
        outcome.skipped += totals.skipped + totals.lost
        outcome.set_run(self._lease.record)
        outcome.was_interrupted = totals.was_interrupted
        outcome.has_failed |= bool(totals.lost) or totals.was_interrupted
        self.is_open = False
        self._lease.release()


def _lacks_points(streams: RunStreams, state: UploadState, rows: UploadProgress) -> bool:
    """Return whether the streams have a point that is not in a run with these rows."""
    return find_unsent(streams, streams.sent_ranges_for(rows, state), only_oldest=True).points > 0
