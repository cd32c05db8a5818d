"""`tbshim rebuild`: makes a new W&B run of a folder, less what training went back on."""

import copy
import os
import secrets
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._cli import output, run_upload
from tbshim._cli.output import Progress
from tbshim._cli.run_upload import RunUpload, UploadOutcome, UploadPlan
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder, open_root, start_time, survey_folder
from tbshim._folder import formats, leases
from tbshim._folder.batches import Batch
from tbshim._folder.leases import LeaseState
from tbshim._folder.log_folder import LogFolder
from tbshim._reading import run_description
from tbshim._reading.reader import count_points, find_branches
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.branches import Branches
from tbshim._runs.protocols import CommandAccess, RunUnreadable, Server, StopSignals
from tbshim._runs.registry import Registry, registry_for, registry_for_command
from tbshim._runs.run_record import (
    MAIN_KEY,
    REPLACED_KEY,
    RunRecord,
    SyncOverrides,
)
from tbshim._settings.config import WandBConfig
from tbshim._upload import run_choice
from tbshim._upload.experiments import last_experiment

# What `tbshim rebuild` prints.

_ONLY_IN_OLD_RUN = (
    "Only the old run has: system metrics, wandb's console logs, saved files and artifacts; media"
    " that the script gave to wandb.log, and what it logged before the writer's first point; and"
    " edits made in W&B."
)


class RebuildCounts(NamedTuple):
    """A rebuild's points, by name."""

    kept: dict[str, int]
    left_out: dict[str, int]  # excluded, or without an x-axis
    dropped: Counter[str]


class RebuildResult(NamedTuple):
    """The new run, and those that it replaces."""

    new: RunRecord
    old: list[RunRecord]
    dropped: Counter[str]  # empty if an interrupted rebuild was continued


def print_counts(counts: RebuildCounts) -> None:
    """Print the result of a dry run."""
    dropped = counts.dropped
    rows: list[tuple[object, ...]] = [("series", "kept", "dropped", "")]
    for name in sorted({*counts.kept, *dropped, *counts.left_out}):
        remark = "left out of W&B" if name in counts.left_out else ""
        rows.append((name, counts.kept.get(name, 0), dropped[name], remark))
    rows.append(("in all", sum(counts.kept.values()), dropped.total(), ""))
    output.print_table(rows)


def print_result(result: RebuildResult, outcome: UploadOutcome) -> None:
    """Print the addresses of the runs and, unless the upload failed, what the new one has."""
    print(output.printable(f"New run: {result.new.url or result.new.id}"))
    for run in result.old:
        print(output.printable(f"Old run: {run.url}"))
    if outcome.has_failed:
        return
    print(f"Uploaded {outcome.sent:,} points. Restarts and syncs of this folder go to the new run.")
    if dropped := result.dropped.total():
        print(
            f"Points that training went back on, and that the new run does not have: {dropped:,}."
        )
    if result.old:
        print(f"Nothing was deleted. {_ONLY_IN_OLD_RUN}")


# `tbshim rebuild`: makes a new W&B run of a folder, less what training went back on.

_MAX_FOLDERS_NAMED = 3


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    reporter = Reporter(hints_use_flags=True)
    given = SyncOverrides(
        name=config.name,
        rename=dict(config.rename or {}) or None,
        rebuilt_every=config.every,
        exclude=options.exclude,
        exclude_only_these=options.exclude is not None,
    )
    request = RebuildRequest(
        config.project,
        config.entity,
        dict(config.axes or {}),
        given.without_secrets(),
        options.all_branches,
    )
    try:
        *others, home = folders_of_one_run(open_root(options.logdir))
        rebuilder = Rebuilder(home, request, reporter, others)
        if options.dry_run:
            print_counts(rebuilder.count())
            return int(rebuilder.outcome.has_failed)
        if config.mode == "disabled":
            raise output.CommandFailed("W&B is disabled; pass --mode online, or --dry-run")
        access = run_upload.open_access(config, reporter, rebuilder.signals.deadline_passed)
        output.stop_on_signals(rebuilder.stop)
        result = rebuilder.run(access)
    except FOLDER_ERRORS as error:
        raise output.CommandFailed(f"{options.logdir}: {error}") from error
    reporter.wait_for_messages()
    print_result(result, rebuilder.outcome)
    if others:
        print(f"For a restart in a new folder to continue it, set WANDB_RUN_ID={result.new.id}")
    run_upload.warn_if_offline(access, options.mode)
    if rebuilder.outcome.was_interrupted:
        output.print_error("interrupted; run the same command again to continue")
        return output.INTERRUPTED
    return int(rebuilder.outcome.has_failed)


@dataclass(frozen=True)
class RebuildRequest:
    """What the user has asked for. What is left unset stays as the old run has it."""

    project: str | None = None
    entity: str | None = None
    axes: dict[str, str] = field(default_factory=dict)
    given: SyncOverrides = field(default_factory=SyncOverrides)
    keeps_all_branches: bool = False

    def fits(self, record: RunRecord) -> bool:
        """Return whether a rebuild that has begun is the one that is asked for."""
        return (
            record.is_in(self.project, self.entity)
            and self.axes.items() <= record.all_added_axes.items()
            and record.overrides.updated(self.given) == record.overrides
            and self.keeps_all_branches == record.keeps_all_branches
        )


class _NewRun(NamedTuple):
    """A run that is not in the registry yet, unless an earlier rebuild was interrupted."""

    record: RunRecord
    streams: RunStreams
    runs_seen: list[RunRecord]
    replaced_ids: list[str]


class Rebuilder:
    """Rebuilds one folder's run. Its methods raise CommandFailed, and any of FOLDER_ERRORS.

    The `earlier_folders` name the same run by its id, and feed the new one from then on.
    """

    def __init__(
        self,
        run_folder: RunFolder,
        request: RebuildRequest,
        reporter: Reporter,
        earlier_folders: Sequence[RunFolder] = (),
    ) -> None:
        self._earlier_folders = earlier_folders
        self.outcome = UploadOutcome(run_folder, reporter)
        self._run_folder = run_folder
        self._folder = run_folder.folder
        self._request = request
        self._reporter = reporter
        self.signals = StopSignals()
        self.signals.shutdown.set()  # someone is waiting from the start

    def count(self) -> RebuildCounts:
        """Return what the new run would have. This writes nothing."""
        registry = registry_for(self._folder, read_only=True)
        streams = self._plan_new_run(registry, registry.read()).streams
        count = count_points(streams)
        return RebuildCounts(count.sent, +count.skipped, _dropped_from(streams))

    def run(self, access: CommandAccess) -> RebuildResult:
        """Make the new run, or go on with one that was interrupted, and upload it."""
        registry = registry_for_command(self._folder)

        def read_runs() -> list[RunRecord]:
            with run_choice.editing_unless_busy(self._folder, registry) as runs:
                self._refuse_if_live(registry)
                return list(runs)

        stop = self.signals.deadline_passed
        new_run = self._plan_new_run(
            registry, run_choice.retry_while_busy(read_runs, self._folder, stop, self._reporter)
        )
        progress = Progress("uploading", "points")
        progress.expect(self._folder.path, run_upload.bytes_in(self._run_folder))

        def on_batch(folder: Path, batch: Batch) -> None:
            progress.advance(folder, batch.file_bytes, is_work=bool(batch.tags))

        plan = UploadPlan(
            self.signals, wait_out_outages=False, on_batch=on_batch, on_sent=progress.count
        )
        upload = RunUpload(self.outcome, registry, access, plan)
        old = self._put_in_place(registry, new_run, upload)
        with self.outcome.catching_errors():
            upload.finish()
            upload.confirm()
            if not self.outcome.was_interrupted:
                progress.expect(self._folder.path, 0)
        progress.close()
        if not (self.outcome.has_failed or self.outcome.was_interrupted or access.is_offline()):
            self._tag_as_superseded(old, access.server)
        return RebuildResult(new_run.record, old, _dropped_from(new_run.streams))

    def stop(self) -> None:
        """Make `run` return after the current batch. A signal handler may call this."""
        self.signals.interrupted.set()
        self.signals.deadline_passed.set()

    def _tag_as_superseded(self, old_runs: list[RunRecord], server: Server) -> None:
        """Tag the replaced runs, which have the same name as the new one."""
        for run in old_runs:
            try:
                server.add_tag(run.path, "superseded")
            except RunUnreadable as error:
                self._reporter.warn(
                    f"the old run {run.wandb_id} could not be tagged as superseded ({error})."
                    " If it still exists, tag it in W&B"
                )

    def _plan_new_run(self, registry: Registry, runs: list[RunRecord]) -> _NewRun:
        seen = copy.deepcopy(runs)
        runs = copy.deepcopy(runs)
        self._run_folder.runs_to_sync(registry, runs)
        experiment = last_experiment(self._folder, registry, runs)
        old_runs = experiment.runs
        if not old_runs:
            raise output.CommandFailed(
                f"{self._folder} has no run to rebuild: it has no points, or a run for each rank"
            )
        last = old_runs[-1]
        streams = self._streams_of(last, registry)
        if _is_unfinished_rebuild(last, streams) and self._request.fits(last):
            return _NewRun(last, streams, seen, [])
        record = _successor(old_runs, self._request)
        for earlier in self._earlier_folders:
            place = os.path.relpath(earlier.folder.path, self._folder.path)
            record.streams.add([f"{place}/{name}" for name in _streams_with_run(earlier)])
        record.streams.add(experiment.streams)
        streams = self._streams_of(record, registry)
        # Rewinds and forks were meant for the old run.
        while start_point := run_description.new_start_point(streams):
            record.streams.start_points_used.append(start_point.name)
        branches = self._find_branches(streams)
        record.streams.rebuilt_to = dict.fromkeys((s.name for s in streams.journals().values()), 0)
        record.streams.rebuilt_to |= branches.ends
        for stream, end in branches.ends.items():  # the old run has had its alerts
            record.streams.alerted |= {stream: end, f"{stream} offline": end}
        if not record.keeps_all_branches:
            streams.branches = branches
        return _NewRun(record, streams, seen, [run.id for run in old_runs])

    def _streams_of(self, record: RunRecord, registry: Registry) -> RunStreams:
        streams = RunStreams(
            self._folder,
            record,
            self._reporter,
            on_problem=self.outcome.fail,
            current_backfill=record.last_backfill,
            state_folder=registry.folder.path,
        )
        streams.find(self._run_folder.event_files)
        return streams

    def _find_branches(self, streams: RunStreams) -> Branches:
        progress = Progress("reading", "points")
        progress.expect(self._folder.path, run_upload.bytes_in(self._run_folder))

        points = 0

        def on_batch(batch: Batch) -> None:
            nonlocal points
            if self.signals.interrupted.is_set:
                raise KeyboardInterrupt  # nothing has been written yet
            points += len(batch.tags)
            progress.advance(self._folder.path, batch.file_bytes)
            progress.count(self._folder.path, points)

        try:
            branches = find_branches(streams, on_batch=on_batch)
            progress.expect(self._folder.path, 0)
        finally:
            progress.close()
        return branches

    def _put_in_place(
        self, registry: Registry, new_run: _NewRun, upload: RunUpload
    ) -> list[RunRecord]:
        """Make the new run the folder's, and take its lease. Return the runs that it replaces."""
        with registry.editing() as runs:
            self._refuse_if_live(registry)
            if runs != new_run.runs_seen:
                raise output.CommandFailed(
                    f"another process has just used {self._folder}; try again"
                )
            record = new_run.record
            self._run_folder.runs_to_sync(registry, runs)
            for run in runs:
                if run.id in new_run.replaced_ids:
                    run.key = REPLACED_KEY
                elif run.key.startswith(MAIN_KEY) and run.id != record.id:
                    for stream in record.streams.active:
                        run.streams.remove(stream)
            runs[:] = [*(run for run in runs if run.id != record.id), record]
            upload.open(record, new_run.streams.branches)
        for earlier in self._earlier_folders:
            _hand_over(earlier, self._folder)
        return [run for run in runs if run.wandb_id in record.copied_from and run.url]

    def _refuse_if_live(self, registry: Registry) -> None:
        states = leases.states_in(self._folder) | leases.states_in(registry.folder)
        for earlier in self._earlier_folders:
            states |= leases.states_in(earlier.folder)
        held = [path for path, state in states.items() if state is not LeaseState.FREE]
        if held:
            lease = max(held, key=lambda path: path.name.endswith(".run.lease"))
            raise output.CommandFailed(
                f"{self._folder} is live: {leases.describe_owner(lease)} is writing to it."
                " Stop that job, rebuild, and then start it again"
            )


def folders_of_one_run(root: LogFolder) -> list[RunFolder]:
    """Return the folder of one run, or the folders that name one run by its id, oldest first."""
    root.download()
    folders = survey_folder(root)
    if chosen := [folder for folder in folders if folder.folder.path == root.path]:
        return chosen[:1]
    if not folders:
        raise output.CommandFailed(f"there are no event files under {root}")
    runs = {folder.folder.path: _runs_in(folder) for folder in folders}
    folders = [folder for folder in folders if runs[folder.folder.path]] or folders[:1]
    ids = {run.wandb_id for folder in folders for run in runs[folder.folder.path]}
    if len(folders) == 1:
        return folders
    if len(ids) > 1:
        names = [str(folder.folder) for folder in folders[:_MAX_FOLDERS_NAMED]]
        raise output.CommandFailed(
            f"{root} holds {len(ids)} runs; name the folder of one, such as {' or '.join(names)}"
        )
    if any(run.streams.fingerprints for of_folder in runs.values() for run in of_folder):
        raise output.CommandFailed(
            f"{root} has one run in several folders, with event files that tbshim did not write."
            " Copy those files into one folder, and rebuild that"
        )
    return sorted(folders, key=lambda f: start_time(f.folder, runs[f.folder.path][0]))


def _runs_in(run_folder: RunFolder) -> list[RunRecord]:
    registry = registry_for(run_folder.folder, read_only=True)
    return run_folder.runs_to_sync(registry, registry.read())


def _streams_with_run(run_folder: RunFolder) -> list[str]:
    return [name for run in _runs_in(run_folder) for name in run.streams.active]


def _hand_over(earlier: RunFolder, home: LogFolder) -> None:
    """Have a folder's streams feed the run that another folder keeps."""
    registry = registry_for_command(earlier.folder)
    for name in _streams_with_run(earlier):
        run_choice.save_home(earlier.folder, name, home.path)
    with registry.editing() as runs:
        for run in runs:
            run.key = REPLACED_KEY
            run.streams.active = []


def _is_unfinished_rebuild(record: RunRecord, streams: RunStreams) -> bool:
    is_unfinished = bool(record.streams.rebuilt_to) and not record.is_rebuild_done
    return is_unfinished and all(map(streams.is_rebuilt, streams.all()))


def _successor(old_runs: list[RunRecord], request: RebuildRequest) -> RunRecord:
    """Return a new run, without streams, that has the settings of the last of the old ones."""
    last = old_runs[-1]
    record = RunRecord(
        secrets.token_hex(6),
        project=request.project or last.project,
        entity=request.entity or last.entity,
        axes=last.axes,
        exclude=last.exclude,
        rename=last.rename,
        exit_code=last.exit_code,
        rebuilt_at=time.time(),
        keeps_all_branches=request.keeps_all_branches,
    )
    given = SyncOverrides(name=last.name).updated(formats.from_plain(last.labels, SyncOverrides))
    given = given.updated(last.overrides).updated(request.given)
    record.add_sync_flags(given, last.all_added_axes | request.axes)
    for run in old_runs:
        record.streams.fingerprints |= run.streams.fingerprints
        record.copied_from += [*run.copied_from, run.wandb_id]
    return record


def _dropped_from(streams: RunStreams) -> Counter[str]:
    return streams.branches.dropped if streams.branches else Counter()
