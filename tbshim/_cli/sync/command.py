"""`tbshim sync`: uploads the runs below a folder, several at once."""

import contextlib
import itertools
import os
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._cli import interrupts, output, uploading
from tbshim._cli.counted_server import CountedServer
from tbshim._cli.progress import Progress
from tbshim._cli.selection import Selection
from tbshim._cli.survey import RunFolder, start_time, survey_all
from tbshim._cli.sync import dry_run
from tbshim._cli.sync.offline_parts import PartSender
from tbshim._cli.sync.outcome_table import print_outcomes, say_if_nothing_was_new
from tbshim._cli.sync.run_upload import LIVE_WRITER, Outcome, RunUpload, UploadPlan
from tbshim._folder.journal.batch import Batch
from tbshim._folder.storage.locations import open_folder
from tbshim._folder.storage.log_folder import LogFolder, StoreError
from tbshim._settings.config import WandBConfig
from tbshim._upload.choose import acquire, run_choice
from tbshim._upload.policy import StopSignals
from tbshim._upload.protocols import Access
from tbshim._upload.read.discovery import first_tags
from tbshim._upload.state.registry import Registry, registry_for_command
from tbshim._upload.state.run_record import Given, RunRecord

# Each look lists the whole tree, and wandb uploads only every 15 s.
_FOLLOW_SECONDS = 2
# Enough to hide a server's delays. More only wait for the GIL.
_AT_ONCE = 8
# Each keeps its run's description in memory. This many take longer to upload than a server lags.
_MAX_UNCONFIRMED = 64
_Result = TypeVar("_Result")


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    roots = [open_folder(logdir) for logdir in options.logdirs]
    selection = Selection.from_options(options)
    if (left_over := os.environ.get("WANDB_RUN_ID", "").strip()) and not options.id:
        output.complain(
            f"WANDB_RUN_ID is ignored, since it may be left over from a job. To join these folders"
            f" into that run, pass --id {output.printable(left_over)}"
        )
    folders = _find_folders(roots, selection, checks_filters=True)
    reporter = Reporter(names_flags=True)
    if options.dry_run or config.mode == "disabled":
        if not options.dry_run:
            output.complain(
                "W&B is disabled, so nothing is uploaded; to upload, pass --mode online"
            )
        outcomes = dry_run.list_points(folders, given_by(config), config, reporter)
    else:
        request = SyncRequest(
            roots, selection, config, follows=options.follow, verifies=options.verify
        )
        stop = Flag()
        access = uploading.open_access(config, reporter, stop)
        server = CountedServer(access.server)
        if options.verify:
            access.server = server
        sync = Sync(request, access, reporter, access.part_sender(), stop)
        interrupts.stop_on_signals(sync.stop, sync.clear_up)
        outcomes = sync.run(folders)
        server.progress.close()
        sync.progress.close()
        reporter.wait_for_lines()
        print_outcomes(outcomes)
        uploading.say_if_offline_unasked(access, options.mode)
        if sync.was_cut_short():
            output.complain("interrupted; run the same command again to continue")
            return output.INTERRUPTED
        say_if_nothing_was_new(outcomes)
    if not outcomes:
        output.complain(selection.describe_nothing_in(options.logdirs))
    return int(not outcomes or any(outcome.has_failed for outcome in outcomes))


def given_by(config: WandBConfig) -> Given:
    """Return the settings that the runs are to remember."""
    return Given(
        group=config.group,
        tags=list(config.tags or ()) or None,
        exclude=list(config.exclude or ()) or None,
        rename=dict(config.rename or {}) or None,
        every=config.every,
    ).without_secrets()


@dataclass(frozen=True)
class SyncRequest:
    """What the user has asked for."""

    roots: list[LogFolder]
    selection: Selection
    config: WandBConfig
    follows: bool = False
    verifies: bool = False


class _Key(NamedTuple):
    """Names one run of one folder."""

    folder: Path
    run_id: str  # "" for what concerns the folder as a whole


class _FolderRun(NamedTuple):
    """A run, as one folder has it."""

    folder: RunFolder
    registry: Registry
    record: RunRecord


class Sync:
    """One pass over the folders; with `--follow`, one after another until `stop`."""

    def __init__(
        self,
        request: SyncRequest,
        access: Access,
        reporter: Reporter,
        part_sender: PartSender | None = None,
        stop: Flag | None = None,
    ) -> None:
        self._request = request
        self._access = access
        self._reporter = reporter
        self._stop = stop or Flag()
        self._is_between_passes = False
        self._has_skipped_work = False
        self._outcomes: dict[_Key, Outcome] = {}
        self._uploads: dict[_Key, RunUpload] = {}
        self._unconfirmed: deque[RunUpload] = deque()  # ended, oldest first
        self.progress = Progress("uploading", "points")
        self._plan = UploadPlan(
            StopSignals(deadline_passed=self._stop),
            wait_out_outages=request.follows,  # a single pass fails at once, and can be run again
            follows=request.follows,
            verifies=request.verifies,
            part_sender=part_sender,
            axes=dict(request.config.axes or {}),
            given=given_by(request.config),
            on_batch=self._on_batch,
            on_sent=self.progress.count,
        )
        self._plan.signals.shutdown.set()  # someone is waiting from the start

    def find_folders(self) -> list[RunFolder]:
        """Look again. A filter's folder may have gone since the start. Raises StoreError."""
        return _find_folders(self._request.roots, self._request.selection, checks_filters=False)

    def run(
        self,
        folders: list[RunFolder],
    ) -> list[Outcome]:
        """Upload, and return what became of each run."""
        for run_folder in folders:
            self.progress.expect(run_folder.folder.path, uploading.bytes_in(run_folder))
        try:
            self._make_passes(folders)
        finally:
            _at_once(self._finish, list(self._uploads))
        _at_once(RunUpload.confirm, self._uploads.values())
        return [self._outcomes[key] for key in sorted(self._outcomes)]

    def stop(self) -> None:
        """Make `run` return after the current batches. A signal handler may call this."""
        if not self._is_between_passes:  # else the little that has come since is still sent
            self._plan.signals.interrupted.set()
        self._stop.set()

    def clear_up(self) -> None:
        """Leave no process behind, since this process is about to die."""
        if self._plan.part_sender:
            self._plan.part_sender.abort()

    def was_cut_short(self) -> bool:
        """Return whether a signal has kept points from being sent that were in the folder."""
        if self._plan.follows and any(o.was_interrupted for o in self._outcomes.values()):
            return True
        return self._has_skipped_work or (self._stop.is_set and not self._plan.follows)

    def _on_batch(self, folder: Path, batch: Batch) -> None:
        self.progress.advance(folder, batch.file_bytes, is_work=bool(batch.tags))

    def _make_passes(self, folders: list[RunFolder]) -> None:
        while True:
            self._is_between_passes = False
            by_id: dict[str, list[_FolderRun]] = defaultdict(list)
            for folder_run in itertools.chain(*_at_once(self._runs_in, folders)):
                by_id[folder_run.record.wandb_id].append(folder_run)
            _at_once(self._sync_parts_of_a_run, by_id.values())
            self._is_between_passes = True
            is_any_open = any(upload.is_open for upload in self._uploads.values())
            take_turns = any(len(parts) > 1 for parts in by_id.values())
            have_all_ended = self._outcomes and not (is_any_open or take_turns)
            if not self._plan.follows or have_all_ended or self._stop.wait(_FOLLOW_SECONDS):
                return
            with contextlib.suppress(StoreError):
                folders = self.find_folders()

    def _runs_in(self, run_folder: RunFolder) -> list[_FolderRun]:
        if self._stop.is_set:
            self._has_skipped_work = True
            return []
        key = _Key(run_folder.folder.path, "")
        outcome = self._outcomes.setdefault(key, Outcome(run_folder, self._reporter))
        records = []
        with outcome.catching_errors():
            registry = registry_for_command(run_folder.folder)
            records = self._runs_of(run_folder, registry, outcome)
        has_nothing = not (records or self._plan.follows or run_folder.feeds_another_folder)
        if not (outcome.has_failed or has_nothing):
            del self._outcomes[key]
        return [_FolderRun(run_folder, registry, record) for record in records]

    def _sync_parts_of_a_run(self, parts: list[_FolderRun]) -> None:
        """Several folders may name one run. They take turns, the oldest first."""
        if len(parts) > 1:
            parts.sort(key=lambda part: start_time(part.folder.folder, part.record))
        for part in parts:
            self._sync_run(*part, takes_turns=len(parts) > 1)
            if not self._stop.is_set:
                self.progress.expect(part.folder.folder.path, 0)
            key = _Key(part.folder.folder.path, part.record.id)
            if len(parts) > 1 and key in self._uploads:
                self._finish(key)
                self._uploads.pop(key).confirm()

    def _runs_of(
        self, run_folder: RunFolder, registry: Registry, outcome: Outcome
    ) -> list[RunRecord]:
        folder = run_folder.folder
        config = self._request.config

        def choose() -> list[RunRecord]:
            with acquire.editing_unless_busy(folder, registry) as runs:
                return run_folder.runs_to_sync(registry, runs, config.project, config.entity)

        records = acquire.retry_while_busy(choose, folder, self._stop, self._reporter)
        acquire.upload_leftovers(folder)
        for stream, home in run_folder.homes_to_note.items():
            with contextlib.suppress(OSError):  # its points are then looked for in the run
                run_choice.note_home(folder, stream, home)
        if not records and not registry.has_runs():  # perhaps because its files are corrupt
            for file in run_folder.event_files:
                first_tags(folder.path / file, outcome.fail)
        if run_folder.has_live_writer_without_run and not (records or self._plan.follows):
            outcome.fail(f"{folder}: {LIVE_WRITER}")
        return records

    def _sync_run(
        self, run_folder: RunFolder, registry: Registry, record: RunRecord, takes_turns: bool
    ) -> None:
        key = _Key(run_folder.folder.path, record.id)
        outcome = self._outcomes.setdefault(key, Outcome(run_folder, self._reporter))
        with outcome.catching_errors():
            if key in self._uploads:
                self._uploads[key].note_new_streams(run_folder)
            elif self._stop.is_set:
                self._has_skipped_work = True
                return
            else:
                self._uploads[key] = RunUpload(outcome, registry, self._access, self._plan)
                stays_open = self._plan.follows and not takes_turns
                if stays_open or self._uploads[key].is_needed(record):
                    self._open(self._uploads[key], run_folder.folder, registry, record.id)
            if self._plan.follows:
                self._uploads[key].sync_once()
            else:
                self._uploads[key].finish()
                self._confirm_later(self._uploads[key])

    def _confirm_later(self, upload: RunUpload) -> None:
        """The server's lag passes while other runs are uploaded."""
        self._unconfirmed.append(upload)
        if len(self._unconfirmed) > _MAX_UNCONFIRMED:
            self._unconfirmed.popleft().confirm()

    def _open(self, upload: RunUpload, folder: LogFolder, registry: Registry, run_id: str) -> None:
        def attempt() -> None:
            with acquire.editing_unless_busy(folder, registry) as runs:
                upload.open(next(run for run in runs if run.id == run_id))

        acquire.retry_while_busy(attempt, folder, self._stop, self._reporter)

    def _finish(self, key: _Key) -> None:
        with self._outcomes[key].catching_errors():
            self._uploads[key].finish()


def _find_folders(
    roots: list[LogFolder], selection: Selection, checks_filters: bool
) -> list[RunFolder]:
    for root in roots:
        root.download()
    return survey_all(roots, selection, checks_filters=checks_filters)


def _at_once(function: Callable[[Any], _Result], items: Iterable[Any]) -> list[_Result]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))
