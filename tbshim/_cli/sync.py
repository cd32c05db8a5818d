"""`tbshim sync`: uploads the runs below some folders, several at once."""

import contextlib
import os
import signal
from argparse import Namespace
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from tbshim._base.reporter import Reporter
from tbshim._cli import output, run_upload
from tbshim._cli.run_upload import RunUpload, ServerWithProgress, UploadOutcome, UploadPlan
from tbshim._cli.survey import RunFolder, Selection, survey_all
from tbshim._folder.journal_file import journals_in
from tbshim._folder.log_folder import StoreError, open_folder
from tbshim._reading.plain_files import first_tags
from tbshim._reading.reader import count_points
from tbshim._runs.protocols import CommandAccess
from tbshim._runs.registry import UnreadableRegistry
from tbshim._runs.run_record import RunRecord
from tbshim._settings.config import WandBConfig
from tbshim._upload import run_choice
from tbshim._upload.experiments import new_plain_streams

# Each poll lists the whole tree, and wandb uploads only every 15 s.
_FOLLOW_SECONDS = 2
# Enough threads to hide a server's delays. More would only wait for the GIL.
_AT_ONCE = 8
# Each unconfirmed run stays in memory. This many take longer to upload than a server lags.
_MAX_UNCONFIRMED = 64
# The final table should fit on a screen.
_MAX_RUNS_LISTED = 10
_MAX_PROJECTS_LISTED = 3
_Result = TypeVar("_Result")
_Folders = list[RunFolder]
_FolderRun = tuple[RunFolder, RunRecord]  # a run, with one of the folders that have points for it


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    if (run_id := os.environ.get("WANDB_RUN_ID", "").strip()) and not options.id:
        output.print_error(
            f"WANDB_RUN_ID is ignored, since it may be left over from a job. To join these folders"
            f" into that run, pass --id {output.printable(run_id)}"
        )
    roots = [open_folder(logdir) for logdir in options.logdirs]
    selection = Selection.from_options(options)
    folders = survey_all(roots, selection)
    selection.checks_filters = False  # at a later poll, a filter's folder may be gone
    plan = UploadPlan(Reporter(hints_use_flags=True), config, options.follow, options.verify)
    if options.dry_run or config.mode == "disabled":
        if not options.dry_run:
            output.print_error("W&B is disabled, so nothing is uploaded; pass --mode online")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the list may be piped to `head`
        outcomes = [_list_points(folder, plan) for folder in folders]
    else:
        access = run_upload.open_access(config, plan)
        server = ServerWithProgress(access.server)
        if options.verify:
            access.server = server
        sender = plan.part_sender = access.part_sender()
        sync = Sync(plan, access)
        output.stop_on_signals(sync.stop, clean_up=lambda: sender.abort() if sender else None)
        outcomes = sync.run(folders, lambda: survey_all(roots, selection))
        server.progress.close()
        plan.progress.close()
        plan.reporter.wait_for_messages()
        print_outcomes(outcomes, sync.was_interrupted())
        run_upload.warn_if_incomplete(access, options.mode, sync.was_interrupted())
        if sync.was_interrupted():
            return output.INTERRUPTED
    if not outcomes:
        output.print_error(selection.no_runs_message(options.logdirs))
    return int(not outcomes or any(outcome.has_failed for outcome in outcomes))


class Sync:
    """Uploads the runs of some folders once, or with `--follow` until `stop` is called."""

    def __init__(self, plan: UploadPlan, access: CommandAccess) -> None:
        self._plan = plan
        self._access = access
        self._stop = plan.signals.deadline_passed
        self._is_idle = False  # `--follow` is waiting for its next poll
        self._has_skipped_work = False
        # By folder and run id. The id is "" for an outcome that concerns the folder as a whole.
        self._outcomes: dict[tuple[Path, str], UploadOutcome] = {}
        self._uploads: dict[tuple[Path, str], RunUpload] = {}
        self._unconfirmed: deque[RunUpload] = deque()  # oldest first

    def run(self, folders: _Folders, search: Callable[[], _Folders]) -> list[UploadOutcome]:
        """Upload the folders, and return each run's outcome. Each later poll calls `search`."""
        for folder in folders:
            self._plan.progress.expect(folder.logs.path, folder.event_bytes())
        try:
            while self._sync_all(folders) and not self._stop.wait(_FOLLOW_SECONDS):
                with contextlib.suppress(StoreError):
                    folders = search()
        finally:
            _in_parallel(self._finish, list(self._uploads))
        _in_parallel(RunUpload.confirm, self._uploads.values())
        return [self._outcomes[key] for key in sorted(self._outcomes)]

    def stop(self) -> None:
        """Make `run` return after the current batches. A signal handler may call this."""
        if not self._is_idle:  # otherwise the few points since the last poll are still uploaded
            self._plan.signals.interrupted.set()
        self._stop.set()

    def was_interrupted(self) -> bool:
        """Return whether `stop` has kept points from being uploaded that were in the folders."""
        if not self._plan.follows:
            return self._stop.is_set
        return self._has_skipped_work or any(o.was_interrupted for o in self._outcomes.values())

    def _sync_all(self, folders: _Folders) -> bool:
        """Upload what the folders have now. Return whether to poll them again."""
        self._is_idle = False
        by_id: dict[str, list[_FolderRun]] = defaultdict(list)
        for folder, records in zip(folders, _in_parallel(self._runs_in, folders), strict=True):
            for record in records:
                by_id[record.wandb_id].append((folder, record))
        _in_parallel(self._sync_run, by_id.values())
        self._is_idle = True
        is_any_open = any(upload.is_open for upload in self._uploads.values())
        is_any_joined = any(len(folder_runs) > 1 for folder_runs in by_id.values())
        return self._plan.follows and (is_any_open or is_any_joined or not self._outcomes)

    def _runs_in(self, folder: RunFolder) -> list[RunRecord]:
        """Assign a folder's streams to runs, and return the runs to upload."""
        if self._stop.is_set:
            self._has_skipped_work = True
            return []
        logs, config, follows = folder.logs, self._plan.flags, self._plan.follows
        key = logs.path, ""
        outcome = self._outcomes.setdefault(key, UploadOutcome(folder, self._plan.reporter))
        records: list[RunRecord] = []
        with outcome.catching_errors():
            registry = folder.open_registry()
            with self._plan.editing_runs(folder) as runs:
                assigned = folder.assign_runs(runs, config.project, config.entity)
            records = assigned  # only now that they are stored
            run_choice.upload_orphaned_files(logs)
            for stream, home in folder.homes_to_save.items():
                with contextlib.suppress(OSError):  # its points are then looked for in the run
                    run_choice.save_home(logs, stream, home)
            if not records and not registry.has_runs():
                for path in folder.event_paths():  # to report the files that are corrupt
                    first_tags(path, outcome.fail)
            if folder.has_live_writer_without_run and not (records or follows):
                outcome.fail(f"{logs}: {run_upload.LIVE_WRITER_MESSAGE}")
        # The folder keeps an outcome of its own only if it has failed, or has nothing to upload.
        if not outcome.has_failed and (records or follows or folder.feeds_another_folder):
            del self._outcomes[key]
        return records

    def _sync_run(self, folder_runs: list[_FolderRun]) -> None:
        """Upload one W&B run. If it is in several folders, they take turns, oldest first."""
        is_joined = len(folder_runs) > 1
        if is_joined:
            folder_runs.sort(key=lambda pair: RunFolder.start_time(*pair))
        for folder, record in folder_runs:
            key = folder.logs.path, record.id
            outcome = self._outcomes.setdefault(key, UploadOutcome(folder, self._plan.reporter))
            outcome.folder = folder  # a later poll may have found more event files
            if self._stop.is_set and key not in self._uploads:
                self._has_skipped_work = True
                continue
            with outcome.catching_errors():
                self._upload(outcome, record, is_joined)
            if not self._stop.is_set:
                self._plan.progress.expect(folder.logs.path, 0)
            if is_joined:
                self._finish(key)
                self._uploads.pop(key).confirm()

    def _upload(self, outcome: UploadOutcome, record: RunRecord, is_joined: bool) -> None:
        """Open a run if that is needed, and upload what one folder has for it."""
        key, plan = (outcome.folder.logs.path, record.id), self._plan
        if (upload := self._uploads.get(key)) is None:
            upload = self._uploads[key] = RunUpload(outcome, self._access, plan)
            if (plan.follows and not is_joined) or upload.is_needed(record):
                with plan.editing_runs(outcome.folder) as runs:
                    upload.open(next(run for run in runs if run.id == record.id))
        if plan.follows:
            upload.sync_once()
        else:
            upload.finish()
            self._unconfirmed.append(upload)  # the server's lag passes while others are uploaded
            if len(self._unconfirmed) > _MAX_UNCONFIRMED:
                self._unconfirmed.popleft().confirm()

    def _finish(self, key: tuple[Path, str]) -> None:
        with self._outcomes[key].catching_errors():
            self._uploads[key].finish()


def _in_parallel(function: Callable[[Any], _Result], items: Iterable[Any]) -> list[_Result]:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return list(pool.map(function, items))


def _list_points(folder: RunFolder, plan: UploadPlan) -> UploadOutcome:
    """Print how many points each series of a folder has, for `--dry-run`. Write nothing."""
    outcome = UploadOutcome(folder, plan.reporter)
    with outcome.catching_errors():
        record = RunRecord("")
        with contextlib.suppress(OSError, UnreadableRegistry, IndexError):
            record = folder.registry.read()[-1]  # only for its settings: it gets all streams
        record.streams.active, record.streams.retired = list(journals_in(folder.logs.path)), []
        record.streams.add(new_plain_streams(folder.logs.path, [record], folder.event_files))
        plan.store_flags(record)
        count = count_points(folder.read_streams(record, outcome.fail, plan.reporter))
        rows: list[tuple[object, ...]] = [(folder.name, "points", "")]
        rows += [(f"  {series}", points, "") for series, points in sorted(count.sent.items())]
        rows += [(f"  {tag}", points, "skipped") for tag, points in sorted(count.skipped.items())]
        output.print_table(rows)
    return outcome


def print_outcomes(outcomes: list[UploadOutcome], was_interrupted: bool = False) -> None:
    """Print the final table. Of many runs, it lists only the first failures and the totals."""
    if not outcomes:
        return
    failures = [outcome for outcome in outcomes if outcome.has_failed]
    is_long = len(outcomes) > _MAX_RUNS_LISTED
    runs_per_folder = Counter(outcome.folder.logs.path for outcome in outcomes)
    rows: list[tuple[object, ...]] = [("run", "sent", "skipped", "result")]
    for outcome in failures[:_MAX_RUNS_LISTED] if is_long else outcomes:
        name = outcome.folder.name
        if runs_per_folder[outcome.folder.logs.path] > 1 and outcome.run_name not in (None, name):
            name += f" ({outcome.run_name})"
        result = "FAILED" if outcome.has_failed else outcome.where
        rows.append((name, outcome.sent, outcome.skipped, result))
    sent = sum(outcome.sent for outcome in outcomes)
    if is_long:
        skipped = sum(outcome.skipped for outcome in outcomes)
        urls = {o.where.partition("/runs/")[0] for o in outcomes if "/runs/" in o.where}
        projects = " ".join(sorted(urls)[:_MAX_PROJECTS_LISTED]) or "offline"
        result = f"{len(failures):,} FAILED" if failures else projects
        rows.append((f"all {len(outcomes):,} runs", sent, skipped, result))
    output.print_table(rows)
    if not (sent or failures or was_interrupted or any(o.has_offline_parts for o in outcomes)):
        print("There were no new points to send.")
