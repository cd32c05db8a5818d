"""`tbshim sync`: uploads the runs below a folder, several at once."""

import contextlib
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click

from tbshim._base.config import WandBConfig, chosen_settings
from tbshim._base.records import Batch
from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._commands import dry_run, output
from tbshim._commands.run_upload import LIVE_WRITER, Outcome, RunUpload, UploadPlan, WandbAccess
from tbshim._commands.survey import RunFolder, Selection, open_root, survey
from tbshim._folder.discovery import first_tags
from tbshim._folder.log_folder import LogFolder, StoreError
from tbshim._upload import acquire
from tbshim._upload.client import UploadStopped
from tbshim._upload.registry import Registry, registry_for
from tbshim._upload.run_record import RunRecord
from tbshim._upload.uploader import StopSignals

# A sync may end with a long queue in wandb, and no job is waiting for it.
_DEFAULT_CLOSE_TIMEOUT = 300
# Each look lists the whole tree, and wandb uploads only every 15 s.
_FOLLOW_SECONDS = 2
# Enough to hide a server's delays. More only wait for the GIL.
_AT_ONCE = 8
# The closing table is to fit on a screen.
_MAX_RUNS_LISTED = 10
_MAX_PROJECTS_LISTED = 3
# Each folder has its own run, so these cannot apply.
_IGNORED_VARIABLES = ("WANDB_RUN_ID", "WANDB_NAME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM")
_REMEMBERED_SETTINGS = ("group", "tags", "exclude", "rename")


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    for variable in _IGNORED_VARIABLES:
        os.environ.pop(variable, None)
    if "close_timeout" not in chosen_settings(config):
        config.close_timeout = _DEFAULT_CLOSE_TIMEOUT
    root = open_root(options.logdir)
    selection = Selection.from_options(options)
    reporter = Reporter(names_flags=True)
    given = {name: value for name in _REMEMBERED_SETTINGS if (value := getattr(config, name))}
    if options.dry_run or config.mode == "disabled":
        if not options.dry_run:
            output.complain("W&B is disabled, so this only lists; pass --mode online to send")
        root.download()
        outcomes = dry_run.list_points(survey(root, selection), given, config, reporter)
    else:
        sync = Sync(root, selection, config, given, options, reporter)
        outcomes = sync.run()
        reporter.wait_for_lines()
        _print_outcomes(outcomes)
        if sync.was_cut_short():
            output.complain("interrupted; the same command carries on from here")
            return output.INTERRUPTED
    if not outcomes:
        output.complain(selection.describe_nothing_in(options.logdir))
    return int(not outcomes or any(outcome.has_failed for outcome in outcomes))


class _Key(NamedTuple):
    folder: Path
    run_id: str  # "" for what concerns the folder as a whole


class Sync:
    """One pass over the folders; with `--follow`, one after another until Ctrl-C."""

    def __init__(
        self,
        root: LogFolder,
        selection: Selection,
        config: WandBConfig,
        given: dict[str, Any],
        options: Namespace,
        reporter: Reporter,
    ) -> None:
        self._root = root
        self._selection = selection
        self._config = config
        self._reporter = reporter
        self._stop = Flag()
        self._is_between_passes = False
        self._has_skipped_work = False
        self._outcomes: dict[_Key, Outcome] = {}
        self._uploads: dict[_Key, RunUpload] = {}
        self._advance_bar: Callable[[int], None] = lambda file_bytes: None
        self._plan = UploadPlan(
            StopSignals(deadline_passed=self._stop),
            wait_out_outages=options.follow,  # a single pass fails at once, and can be run again
            follows=options.follow,
            verifies=options.verify,
            axes=dict(config.axes or {}),
            given=given,
            on_batch=self._on_batch,
        )
        self._plan.signals.shutdown.set()  # someone is waiting from the start

    def run(self) -> list[Outcome]:
        """Upload, and return what became of each run. Raises StoreError or CommandFailed."""
        self._stop_on_signals()
        folders = self._find_folders()
        try:
            access = WandbAccess.open(self._config, self._reporter, {})
        except UploadStopped as error:
            raise output.CommandFailed(error) from error
        size = sum((f.folder.path / name).stat().st_size for f in folders for name in f.event_files)
        hidden = self._plan.follows or not sys.stderr.isatty()
        with click.progressbar(length=size, label="syncing", file=sys.stderr, hidden=hidden) as bar:
            self._advance_bar = bar.update
            try:
                self._make_passes(folders, access)
            finally:
                _at_once(self._finish, list(self._uploads))
            if not self._stop.is_set:
                bar.update(size - bar.pos)
        return [self._outcomes[key] for key in sorted(self._outcomes)]

    def was_cut_short(self) -> bool:
        """Return whether a signal has kept points from being sent that were in the folder."""
        if self._plan.follows and any(o.was_interrupted for o in self._outcomes.values()):
            return True
        return self._has_skipped_work or (self._stop.is_set and not self._plan.follows)

    def _make_passes(self, folders: list[RunFolder], access: WandbAccess) -> None:
        while True:
            self._is_between_passes = False
            _at_once(lambda folder: self._sync_folder(folder, access), folders)
            self._is_between_passes = True
            have_all_ended = self._outcomes and not any(u.is_open for u in self._uploads.values())
            if not self._plan.follows or have_all_ended or self._stop.wait(_FOLLOW_SECONDS):
                return
            with contextlib.suppress(StoreError):
                folders = self._find_folders()

    def _find_folders(self) -> list[RunFolder]:
        self._root.download()
        return survey(self._root, self._selection)

    def _sync_folder(self, run_folder: RunFolder, access: WandbAccess) -> None:
        if self._stop.is_set:
            self._has_skipped_work = True
            return
        key = _Key(run_folder.folder.path, "")
        outcome = self._outcomes.setdefault(key, Outcome(run_folder, self._reporter))
        records = []
        with outcome.catching_errors():
            registry = registry_for(run_folder.folder)
            records = self._runs_of(run_folder, registry, outcome)
        has_nothing = not (records or self._plan.follows or run_folder.feeds_another_folder)
        if not (outcome.has_failed or has_nothing):
            del self._outcomes[key]
        for record in records:
            self._sync_run(run_folder, registry, record, access)

    def _runs_of(
        self, run_folder: RunFolder, registry: Registry, outcome: Outcome
    ) -> list[RunRecord]:
        folder = run_folder.folder

        def choose() -> list[RunRecord]:
            with acquire.editing_unless_busy(folder, registry) as runs:
                return run_folder.runs_to_sync(runs, self._config.project, self._config.entity)

        records = acquire.retry_while_busy(choose, folder, self._stop, self._reporter)
        acquire.upload_leftovers(folder)
        if not records and not registry.path.exists():  # perhaps because its files are corrupt
            for file in run_folder.event_files:
                first_tags(folder.path / file, outcome.fail)
        if run_folder.has_live_writer_without_run and not (records or self._plan.follows):
            outcome.fail(f"{folder}: {LIVE_WRITER}")
        return records

    def _sync_run(
        self, run_folder: RunFolder, registry: Registry, record: RunRecord, access: WandbAccess
    ) -> None:
        key = _Key(run_folder.folder.path, record.id)
        outcome = self._outcomes.setdefault(key, Outcome(run_folder, self._reporter))
        with outcome.catching_errors():
            if key in self._uploads:
                self._uploads[key].note_new_streams(run_folder, record)
            elif self._stop.is_set:
                self._has_skipped_work = True
                return
            else:
                self._uploads[key] = RunUpload(outcome, registry, access, self._plan)
                if self._uploads[key].is_needed(record):
                    self._open(self._uploads[key], run_folder.folder, registry, record.id)
            if self._plan.follows:
                self._uploads[key].sync_once()
            else:
                self._uploads[key].finish()

    def _open(self, upload: RunUpload, folder: LogFolder, registry: Registry, run_id: str) -> None:
        def attempt() -> None:
            with acquire.editing_unless_busy(folder, registry) as runs:
                upload.open(next(run for run in runs if run.id == run_id))

        acquire.retry_while_busy(attempt, folder, self._stop, self._reporter)

    def _finish(self, key: _Key) -> None:
        with self._outcomes[key].catching_errors():
            self._uploads[key].finish()

    def _on_batch(self, batch: Batch) -> None:
        self._advance_bar(batch.file_bytes)

    def _stop_on_signals(self) -> None:
        """The first signal stops between batches. A second ends the process, which is safe too."""

        def on_signal(number: int, frame: object) -> None:
            if self._stop.is_set:
                signal.signal(number, signal.SIG_DFL)
                for upload in list(self._uploads.values()):
                    upload.remove_scratch()
                signal.raise_signal(number)
            if not self._is_between_passes:  # else the little that has come since is still sent
                self._plan.signals.interrupted.set()
            self._stop.set()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, on_signal)


def _at_once(function: Callable[[Any], None], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(function, items))


def _print_outcomes(outcomes: list[Outcome]) -> None:
    """Of many runs, only the first failures are listed, and then the total."""
    if not outcomes:
        return
    is_long = len(outcomes) > _MAX_RUNS_LISTED
    listed = outcomes
    if is_long:
        listed = [outcome for outcome in outcomes if outcome.has_failed][:_MAX_RUNS_LISTED]
    rows: list[tuple[object, ...]] = [("run", "sent", "skipped", "result")]
    for outcome in listed:
        result = outcome.where
        if outcome.has_failed:
            result = "FAILED"
        rows.append((outcome.folder.name, outcome.sent, outcome.skipped, result))
    if is_long:
        sent = sum(outcome.sent for outcome in outcomes)
        skipped = sum(outcome.skipped for outcome in outcomes)
        rows.append((f"all {len(outcomes):,} runs", sent, skipped, _overall_result(outcomes)))
    output.print_table(rows)


def _overall_result(outcomes: list[Outcome]) -> str:
    if failures := sum(outcome.has_failed for outcome in outcomes):
        return f"{failures:,} FAILED"
    urls = [outcome.where for outcome in outcomes if "/runs/" in outcome.where]
    projects = sorted({url.partition("/runs/")[0] for url in urls})
    return " ".join(projects[:_MAX_PROJECTS_LISTED]) or "offline"
