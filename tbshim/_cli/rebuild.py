"""`tbshim rebuild`: makes a new W&B run of a folder, without the points that restarts replaced."""

import copy
import os
import secrets
import time
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field

from tbshim._base.reporter import Reporter
from tbshim._cli import output, run_upload
from tbshim._cli.output import CommandFailed
from tbshim._cli.run_upload import RunUpload, UploadOutcome, UploadPlan
from tbshim._cli.survey import FOLDER_ERRORS, RunFolder, Selection, roots_of, survey_all
from tbshim._folder import formats, leases
from tbshim._folder.batches import Batch
from tbshim._folder.log_folder import LogFolder, open_folder
from tbshim._reading import run_description
from tbshim._reading.reader import count_points, find_branches
from tbshim._reading.run_streams import RunStreams
from tbshim._rows.branches import Branches
from tbshim._runs.protocols import CommandAccess, RunUnreadable
from tbshim._runs.run_record import MAIN_KEY, REPLACED_KEY, RunRecord, SyncOverrides
from tbshim._settings.config import WandBConfig
from tbshim._upload import run_choice
from tbshim._upload.experiments import last_experiment

_MAX_FOLDERS_NAMED = 3
_ONLY_IN_OLD_RUN = (
    "Nothing was deleted. Only the old run has: system metrics, wandb's console logs, saved files"
    " and artifacts; media that the script gave to wandb.log, and what it logged before the"
    " writer's first point; and edits made in W&B."
)


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    logdir, *more = options.logdirs
    if more:
        raise CommandFailed("rebuild takes one folder, and this matches several")
    overrides = SyncOverrides(
        name=config.name,
        rename=dict(config.rename or {}) or None,
        rebuilt_every=config.every,
        exclude=options.exclude,  # an empty list means that no tag is left out
        exclude_only_these=options.exclude is not None,
    ).without_secrets()
    axes = dict(config.axes or {})
    request = RebuildRequest(config.project, config.entity, axes, overrides, options.all_branches)
    try:
        (root,) = roots_of([open_folder(logdir)])
        rebuilder = Rebuilder(open_folder(root), request, Reporter(hints_use_flags=True))
        outcome = rebuilder.outcome
        if options.dry_run:
            rebuilder.print_counts()
            return int(outcome.has_failed)
        if config.mode == "disabled":
            raise CommandFailed("W&B is disabled; pass --mode online, or --dry-run")
        access = run_upload.open_access(config, rebuilder.plan)
        output.stop_on_signals(rebuilder.stop)
        rebuilder.run(access)
    except FOLDER_ERRORS as error:
        raise CommandFailed(f"{logdir}: {error}") from error
    run_upload.warn_if_incomplete(access, options.mode, outcome.was_interrupted)
    return output.INTERRUPTED if outcome.was_interrupted else int(outcome.has_failed)


@dataclass(frozen=True)
class RebuildRequest:
    """The command's flags. A setting that is unset stays as it is in the old run."""

    project: str | None = None
    entity: str | None = None
    axes: dict[str, str] = field(default_factory=dict)
    overrides: SyncOverrides = field(default_factory=SyncOverrides)
    keeps_all_branches: bool = False

    def matches(self, record: RunRecord) -> bool:
        """Return whether a run was rebuilt with these flags."""
        return (
            record.is_in(self.project, self.entity)
            and self.axes.items() <= record.all_added_axes.items()
            and record.overrides.updated(self.overrides) == record.overrides
            and self.keeps_all_branches == record.keeps_all_branches
        )

    def new_record(self, old_runs: list[RunRecord]) -> RunRecord:
        """Return a run without streams, with the last old run's settings and these flags."""
        last = old_runs[-1]
        record = RunRecord(
            secrets.token_hex(6),
            project=self.project or last.project,
            entity=self.entity or last.entity,
            axes=last.axes,
            exclude=last.exclude,
            rename=last.rename,
            exit_code=last.exit_code,
            rebuilt_at=time.time(),
            keeps_all_branches=self.keeps_all_branches,
        )
        labels = formats.from_plain(last.labels, SyncOverrides)
        inherited = SyncOverrides(name=last.name).updated(labels).updated(last.overrides)
        record.add_sync_flags(inherited.updated(self.overrides), last.all_added_axes | self.axes)
        for run in old_runs:
            record.streams.fingerprints |= run.streams.fingerprints
            record.copied_from += [*run.copied_from, run.wandb_id]
        return record


class Rebuilder:
    """Rebuilds the run of a folder. Its methods raise CommandFailed, and any of FOLDER_ERRORS."""

    def __init__(self, root: LogFolder, request: RebuildRequest, reporter: Reporter) -> None:
        # Earlier folders have logged to the same run by its id. Their streams join the new run.
        *self._earlier, self._folder = _folders_of_one_run(root)
        self._logs = self._folder.logs
        self._request = request
        self.outcome = UploadOutcome(self._folder, reporter)
        self.plan = UploadPlan(reporter)

    def print_counts(self) -> None:
        """Print how many points of each series the new run would keep and drop. Write nothing."""
        streams, _ = self._prepare_new_run(self._folder.open_registry(read_only=True).read())
        count, dropped = count_points(streams), _dropped_points(streams)
        rows: list[tuple[object, ...]] = [("series", "kept", "dropped", "")]
        for name in sorted({*count.sent, *dropped, *+count.skipped}):
            remark = "left out of W&B" if count.skipped[name] > 0 else ""
            rows.append((name, count.sent.get(name, 0), dropped[name], remark))
        rows.append(("in all", sum(count.sent.values()), dropped.total(), ""))
        output.print_table(rows)

    def run(self, access: CommandAccess) -> RunRecord:
        """Make the new run or continue an interrupted one, upload it, and print the result."""
        registry, outcome = self._folder.open_registry(), self.outcome
        with self.plan.editing_runs(self._folder) as runs:
            self._refuse_if_live()
        streams, replaced_ids = self._prepare_new_run(copy.deepcopy(runs))
        record = streams.record
        upload = RunUpload(outcome, access, self.plan)
        with registry.editing() as stored:
            self._refuse_if_live()
            if stored != runs:
                raise CommandFailed(f"another process has just used {self._logs}; try again")
            self._folder.assign_runs(stored)
            _replace_runs(stored, replaced_ids, record)
            upload.open(record, streams.branches)
        for folder in self._earlier:
            _move_streams(folder, self._logs)

        self.plan.progress.expect(self._logs.path, self._folder.event_bytes())
        with outcome.catching_errors():
            upload.finish()
            upload.confirm()
            if not outcome.was_interrupted:
                self.plan.progress.expect(self._logs.path, 0)
        self.plan.progress.close()

        old_runs = [run for run in stored if run.wandb_id in record.copied_from and run.url]
        for run in [] if outcome.has_failed or access.is_offline() else old_runs:
            try:
                access.server.add_tag(run.path, "superseded")  # it has the new run's name
            except RunUnreadable as error:
                self.plan.reporter.warn(
                    f"the old run {run.wandb_id} could not be tagged as superseded ({error})."
                    " If it still exists, tag it in W&B"
                )
        self._print_result(record, old_runs, _dropped_points(streams).total())
        return record

    def stop(self) -> None:
        """Make `run` return after the current batch. A signal handler may call this."""
        self.plan.signals.interrupted.set()
        self.plan.signals.deadline_passed.set()

    def _print_result(self, new: RunRecord, old_runs: list[RunRecord], dropped: int) -> None:
        self.plan.reporter.wait_for_messages()
        print(output.printable(f"New run: {new.url or new.id}"))
        for run in old_runs:
            print(output.printable(f"Old run: {run.url}"))
        if not self.outcome.has_failed:
            sent = self.outcome.sent
            print(f"Uploaded {sent:,} points. Restarts and syncs now go to the new run.")
            if dropped:
                print(f"Points that a restart replaced, and that the new run omits: {dropped:,}.")
            if old_runs:
                print(_ONLY_IN_OLD_RUN)
        if self._earlier:
            print(f"For a restart in a new folder to continue it, set WANDB_RUN_ID={new.id}")

    def _prepare_new_run(self, runs: list[RunRecord]) -> tuple[RunStreams, list[str]]:
        """Return the streams of the new run, and the ids of the runs that it replaces.

        The new run is not in the registry yet, unless an earlier rebuild was interrupted.
        """
        self._folder.assign_runs(runs)
        names, old_runs = last_experiment(self._logs, self._folder.registry, runs)
        if not old_runs:
            reason = "it has no points, or a run for each rank"
            raise CommandFailed(f"{self._logs} has no run to rebuild: {reason}")
        last = old_runs[-1]
        if last.streams.rebuilt_to and not last.is_rebuild_done and self._request.matches(last):
            streams = self._folder.read_streams(last, self.outcome.fail, self.plan.reporter)
            if all(map(streams.is_rebuilt, streams.all())):  # no job has logged since
                return streams, []

        record = self._request.new_record(old_runs)
        for folder in self._earlier:
            path = os.path.relpath(folder.logs.path, self._logs.path)
            record.streams.add([f"{path}/{name}" for name in _stream_names(folder)])
        record.streams.add(names)
        streams = self._folder.read_streams(record, self.outcome.fail, self.plan.reporter)
        # The rewinds and forks in the journals were meant for the old run.
        while start_point := run_description.new_start_point(streams):
            record.streams.start_points_used.append(start_point.name)
        branches = self._find_branches(streams)
        record.streams.rebuilt_to = {s.name: 0 for s in streams.journals().values()} | branches.ends
        for stream, end in branches.ends.items():  # the old run has already sent these alerts
            record.streams.alerted |= {stream: end, f"{stream} offline": end}
        if not record.keeps_all_branches:
            streams.branches = branches
        return streams, [run.id for run in old_runs]

    def _find_branches(self, streams: RunStreams) -> Branches:
        """Read the streams to find the replaced points, and show the progress."""
        progress = output.Progress("reading", "points")
        progress.expect(streams, self._folder.event_bytes())
        points = 0

        def on_batch(batch: Batch) -> None:
            nonlocal points
            if self.plan.signals.interrupted.is_set:
                raise KeyboardInterrupt  # nothing has been written yet
            points += len(batch.tags)
            progress.advance(streams, batch.file_bytes)
            progress.count(streams, points)

        try:
            branches = find_branches(streams, on_batch=on_batch)
            progress.expect(streams, 0)
            return branches
        finally:
            progress.close()

    def _refuse_if_live(self) -> None:
        """Raise CommandFailed if a process writes to any of the folders, or uploads their run."""
        folders = (self._logs, self._folder.registry.folder, *(f.logs for f in self._earlier))
        states = {path: state for logs in folders for path, state in leases.states_in(logs).items()}
        if held := [path for path, state in states.items() if state is not leases.LeaseState.FREE]:
            lease = max(held, key=lambda path: path.name.endswith(".run.lease"))
            raise CommandFailed(
                f"{self._logs} is live: {leases.describe_owner(lease)} is writing to it."
                " Stop that job, rebuild, and then start it again"
            )


def _folders_of_one_run(root: LogFolder) -> list[RunFolder]:
    """Return the run folder at `root`, or the folders below it that share a run, oldest first."""
    folders = survey_all([root], Selection())
    if not folders:
        raise CommandFailed(f"there are no event files under {root}")
    if at_root := [folder for folder in folders if folder.logs.path == root.path]:
        return at_root[:1]
    runs_in = {folder.logs.path: _read_runs(folder) for folder in folders}
    runs = [run for folder_runs in runs_in.values() for run in folder_runs]
    folders = [folder for folder in folders if runs_in[folder.logs.path]] or folders[:1]
    if len(folders) == 1:
        return folders
    if (count := len({run.wandb_id for run in runs})) > 1:
        names = " or ".join(str(folder.logs) for folder in folders[:_MAX_FOLDERS_NAMED])
        raise CommandFailed(f"{root} holds {count} runs; name the folder of one, such as {names}")
    if any(run.streams.fingerprints for run in runs):
        raise CommandFailed(
            f"{root} has one run in several folders, with event files that tbshim did not write."
            " Copy those files into one folder, and rebuild that"
        )
    return sorted(folders, key=lambda folder: folder.start_time(runs_in[folder.logs.path][0]))


def _read_runs(folder: RunFolder) -> list[RunRecord]:
    return folder.assign_runs(folder.open_registry(read_only=True).read())


def _stream_names(folder: RunFolder) -> list[str]:
    return [name for run in _read_runs(folder) for name in run.streams.active]


def _replace_runs(runs: list[RunRecord], replaced_ids: list[str], new: RunRecord) -> None:
    """Make `new` the last of the runs, and the only current one that has its streams."""
    runs[:] = [run for run in runs if run.id != new.id]
    for run in runs:
        if run.id in replaced_ids:
            run.key = REPLACED_KEY
        elif run.key.startswith(MAIN_KEY):
            for stream in new.streams.active:
                run.streams.remove(stream)
    runs.append(new)


def _move_streams(folder: RunFolder, home: LogFolder) -> None:
    """Record that a folder's streams now belong to a run of the folder `home`."""
    registry = folder.open_registry()
    for name in _stream_names(folder):
        run_choice.save_home(folder.logs, name, home.path)
    with registry.editing() as runs:
        for run in runs:
            run.key = REPLACED_KEY
            run.streams.active = []


def _dropped_points(streams: RunStreams) -> Counter[str]:
    return streams.branches.dropped if streams.branches else Counter()
