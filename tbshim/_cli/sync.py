"""`tbshim sync`: uploads the runs below a folder, several at once."""

import contextlib
import itertools
import os
import signal
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._cli import output, run_upload
from tbshim._cli.offline_parts import PartSender
from tbshim._cli.output import Progress
from tbshim._cli.run_upload import (
    LIVE_WRITER_MESSAGE,
    CountedServer,
    RunUpload,
    UploadOutcome,
    UploadPlan,
)
from tbshim._cli.survey import RunFolder, Selection, start_time, survey_all
from tbshim._folder.batches import Batch
from tbshim._folder.journal_file import journals_in
from tbshim._folder.log_folder import LogFolder, StoreError, open_folder
from tbshim._reading.plain_files import first_tags
from tbshim._reading.reader import PointCount, count_points
from tbshim._reading.run_streams import RunStreams
from tbshim._runs.protocols import CommandAccess, StopSignals
from tbshim._runs.registry import Registry, UnreadableRegistry, registry_for_command
from tbshim._runs.run_record import RunRecord, SyncOverrides
from tbshim._settings.config import WandBConfig
from tbshim._upload import run_choice
from tbshim._upload.experiments import new_plain_streams

# `tbshim sync --dry-run`: lists each folder's points, and writes nothing.


def list_points(
    folders: list[RunFolder], given: SyncOverrides, config: WandBConfig, reporter: Reporter
) -> list[UploadOutcome]:
    """Print a table for each folder. Return the outcomes, which say whether it could be read."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the list may be piped to `head`
    outcomes = [UploadOutcome(folder, reporter) for folder in folders]
    for outcome in outcomes:
        with outcome.catching_errors():
            record = _record_with_all_streams(outcome.folder)
            record.add_sync_flags(given, dict(config.axes or {}))
            current_backfill = record.last_backfill
            folder = outcome.folder.folder
            streams = RunStreams(folder, record, reporter, outcome.fail, current_backfill)
            streams.find(outcome.folder.event_files)
            _print_count(outcome.folder.name, count_points(streams))
    return outcomes


def _record_with_all_streams(run_folder: RunFolder) -> RunRecord:
    record = RunRecord("")
    with contextlib.suppress(OSError, UnreadableRegistry, IndexError):  # it only supplies the axes
        record = Registry(run_folder.folder).read()[-1]
    record.streams.active = []
    record.streams.add(list(journals_in(run_folder.folder.path)))
    record.streams.retired = []
    record.streams.add(new_plain_streams(run_folder.folder.path, [record], run_folder.event_files))
    return record


def _print_count(name: str, count: PointCount) -> None:
    rows: list[tuple[object, ...]] = [(name, "points", "")]
    rows += [(f"  {series}", points, "") for series, points in sorted(count.sent.items())]
    rows += [(f"  {tag}", points, "skipped") for tag, points in sorted(count.skipped.items())]
    output.print_table(rows)


# The table with which `tbshim sync` ends.

# It is to fit on a screen.
_MAX_RUNS_LISTED = 10
_MAX_PROJECTS_LISTED = 3


def print_outcomes(outcomes: list[UploadOutcome]) -> None:
    """Of many runs, only the first failures are listed, and then the total."""
    if not outcomes:
        return
    is_long = len(outcomes) > _MAX_RUNS_LISTED
    listed = outcomes
    if is_long:
        listed = [outcome for outcome in outcomes if outcome.has_failed][:_MAX_RUNS_LISTED]
    rows: list[tuple[object, ...]] = [("run", "sent", "skipped", "result")]
    runs_in = Counter(outcome.folder.folder.path for outcome in outcomes)
    for outcome in listed:
        name = outcome.folder.name
        if runs_in[outcome.folder.folder.path] > 1 and outcome.run_name not in (None, name):
            name += f" ({outcome.run_name})"
        result = "FAILED" if outcome.has_failed else outcome.where
        rows.append((name, outcome.sent, outcome.skipped, result))
    if is_long:
        sent = sum(outcome.sent for outcome in outcomes)
        skipped = sum(outcome.skipped for outcome in outcomes)
        rows.append((f"all {len(outcomes):,} runs", sent, skipped, _overall_result(outcomes)))
    output.print_table(rows)


def print_if_nothing_was_new(outcomes: list[UploadOutcome]) -> None:
    """For a sync that was not interrupted."""
    if outcomes and not any(o.sent or o.has_offline_parts or o.has_failed for o in outcomes):
        print("There were no new points to send.")


def _overall_result(outcomes: list[UploadOutcome]) -> str:
    if failures := sum(outcome.has_failed for outcome in outcomes):
        return f"{failures:,} FAILED"
    urls = [outcome.where for outcome in outcomes if "/runs/" in outcome.where]
    projects = sorted({url.partition("/runs/")[0] for url in urls})
    return " ".join(projects[:_MAX_PROJECTS_LISTED]) or "offline"


# `tbshim sync`: uploads the runs below a folder, several at once.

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
        output.print_error(
            f"WANDB_RUN_ID is ignored, since it may be left over from a job. To join these folders"
            f" into that run, pass --id {output.printable(left_over)}"
        )
    folders = _find_folders(roots, selection, checks_filters=True)
    reporter = Reporter(hints_use_flags=True)
    if options.dry_run or config.mode == "disabled":
        if not options.dry_run:
            output.print_error(
                "W&B is disabled, so nothing is uploaded; to upload, pass --mode online"
            )
        outcomes = list_points(folders, overrides_from(config), config, reporter)
    else:
        request = SyncRequest(
            roots, selection, config, follows=options.follow, verifies=options.verify
        )
        stop = Flag()
        access = run_upload.open_access(config, reporter, stop)
        server = CountedServer(access.server)
        if options.verify:
            access.server = server
        sync = Sync(request, access, reporter, access.part_sender(), stop)
        output.stop_on_signals(sync.stop, sync.clean_up)
        outcomes = sync.run(folders)
        server.progress.close()
        sync.progress.close()
        reporter.wait_for_messages()
        print_outcomes(outcomes)
        run_upload.warn_if_offline(access, options.mode)
        if sync.was_cut_short():
            output.print_error("interrupted; run the same command again to continue")
            return output.INTERRUPTED
        print_if_nothing_was_new(outcomes)
    if not outcomes:
        output.print_error(selection.no_runs_message(options.logdirs))
    return int(not outcomes or any(outcome.has_failed for outcome in outcomes))


def overrides_from(config: WandBConfig) -> SyncOverrides:
    """Return the settings that the runs are to remember."""
    return SyncOverrides(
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
        access: CommandAccess,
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
        self._outcomes: dict[_Key, UploadOutcome] = {}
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
            given=overrides_from(request.config),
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
    ) -> list[UploadOutcome]:
        """Upload, and return what became of each run."""
        for run_folder in folders:
            self.progress.expect(run_folder.folder.path, run_upload.bytes_in(run_folder))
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

    def clean_up(self) -> None:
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
        outcome = self._outcomes.setdefault(key, UploadOutcome(run_folder, self._reporter))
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
        self, run_folder: RunFolder, registry: Registry, outcome: UploadOutcome
    ) -> list[RunRecord]:
        folder = run_folder.folder
        config = self._request.config

        def choose() -> list[RunRecord]:
            with run_choice.editing_unless_busy(folder, registry) as runs:
                return run_folder.runs_to_sync(registry, runs, config.project, config.entity)

        records = run_choice.retry_while_busy(choose, folder, self._stop, self._reporter)
        run_choice.upload_orphaned_files(folder)
        for stream, home in run_folder.homes_to_save.items():
            with contextlib.suppress(OSError):  # its points are then looked for in the run
                run_choice.save_home(folder, stream, home)
        if not records and not registry.has_runs():  # perhaps because its files are corrupt
            for file in run_folder.event_files:
                first_tags(folder.path / file, outcome.fail)
        if run_folder.has_live_writer_without_run and not (records or self._plan.follows):
            outcome.fail(f"{folder}: {LIVE_WRITER_MESSAGE}")
        return records

    def _sync_run(
        self, run_folder: RunFolder, registry: Registry, record: RunRecord, takes_turns: bool
    ) -> None:
        key = _Key(run_folder.folder.path, record.id)
        outcome = self._outcomes.setdefault(key, UploadOutcome(run_folder, self._reporter))
        with outcome.catching_errors():
            if key in self._uploads:
                self._uploads[key].add_new_streams(run_folder)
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
            with run_choice.editing_unless_busy(folder, registry) as runs:
                upload.open(next(run for run in runs if run.id == run_id))

        run_choice.retry_while_busy(attempt, folder, self._stop, self._reporter)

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
