"""Chooses the run for a process's live writers, and decides whether the process leads that run.

The leader holds the run's lease, and uploads for all. Followers only write files, and take the
lease when it is free. A process that must be the leader, for example to have a `Run` object, stores
a leader request. The current leader then releases the lease, and no other follower takes it.
"""

import contextlib
import functools
import os
from dataclasses import dataclass
from pathlib import Path

from tbshim._base.reporter import Reporter, join_limited
from tbshim._base.threads import Flag
from tbshim._folder import formats, leases
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.log_folder import LogFolder, open_folder
from tbshim._folder.machine import OpenFolders, create_shared
from tbshim._folder.record_kinds import StreamSettings
from tbshim._reading.journal_stream import JournalStream
from tbshim._runs import migration, run_lease
from tbshim._runs.jobs import NO_SETTINGS, DecisionKind, Urgency
from tbshim._runs.protocols import FolderGone, TrainerStream, UploadStopped
from tbshim._runs.registry import Registry, UnreadableRegistry, is_folder_read_only, registry_for
from tbshim._runs.run_lease import RunLease
from tbshim._runs.run_record import MAIN_KEY, OTHER_PROJECT_KEY, RunRecord
from tbshim._upload import run_choice
from tbshim._upload.run_choice import InitArguments, RunChoice

_HANDOVER_SECONDS = 10  # a leader polls every 2 s; one that has not reacted by now never will
_DISK_RETRY_SECONDS = 1
_REVIEW_SECONDS = 5  # other jobs, or the time that has passed, may decide a stream's run too
_MAX_DIFFERENCES_NAMED = 5
_UNDECIDED_WARNING = (
    "this job's points wait until it logs {!r} or ends, since that tells whether it is a new"
    " experiment. For an evaluator, set TBSHIM_ROLE=evaluator"
)


@dataclass
class RunHome:
    """Where a run is kept, and its record as it was last read."""

    folder: LogFolder
    registry: Registry
    record: RunRecord
    writer_file: Path  # for the lease's heartbeat and the upload state


@dataclass(eq=False)
class WriterClaim:
    """Assigns a process's streams to runs, and takes the lease of one. It is not thread-safe.

    Any method may raise NewerFormat or FolderGone.
    """

    folder: LogFolder
    first: TrainerStream  # the first writer's stream
    stop: Flag  # once it is set, the methods that wait raise UploadStopped
    reporter: Reporter
    init_arguments: InitArguments | None = None

    def __post_init__(self) -> None:
        self.needs_run = False  # this process must be the leader
        self.must_decide = self.init_arguments is not None  # choose a run now, even if in doubt
        self.home: RunHome | None = None  # None while the run is undecided
        self.streams: list[TrainerStream] = []  # those in the run of `home`
        self.has_next_run = False  # a later writer has begun another experiment
        self.likely_url: str | None = None  # of the run that an undecided job may continue
        self._journals: dict[TrainerStream, JournalStream] = {}
        self._undecided: dict[TrainerStream, int] = {}  # with the spec version that was examined
        self._review_at = 0.0
        self._leader_request: Lease | None = None
        self._needs_separate_run = not self.folder.can_be_shared
        self.add_stream(self.first)

    @property
    def is_shared(self) -> bool:
        """Whether the run is in wandb's mode for several writers."""
        return self._settings().mode == "shared"

    @property
    def has_requested_lead(self) -> bool:
        return self._leader_request is not None

    def add_stream(self, stream: TrainerStream) -> None:
        """Add a stream. The next `assign_runs` or `try_to_lead` chooses its run."""
        if stream not in self._journals:
            self._journals[stream] = open_journal(stream, self.folder)
            self._journals[stream].refresh()
            self._undecided[stream] = -1

    def is_assignment_due(self) -> bool:
        """Return whether another attempt may decide the run of an undecided stream."""
        for stream in self._undecided:
            self._journals[stream].refresh()
        if any(self._journals[s].spec.version != seen for s, seen in self._undecided.items()):
            return True
        is_time = self.must_decide or self.folder.machine.uptime() >= self._review_at
        return is_time and bool(self._undecided)

    def assign_runs(self, led_run_id: str | None = None, to_lead: bool = False) -> RunLease | None:
        """Assign the streams to runs; with `to_lead`, also try to take and return the run's lease.

        `led_run_id` is the run that this process leads already, if any. This retries while the
        folder is busy or failing, since only the folder knows the run.
        """
        attempt = functools.partial(self._attempt, led_run_id, to_lead)
        while True:
            try:
                return run_choice.retry_while_busy(attempt, self.folder, self.stop, self.reporter)
            except OSError as error:
                if not isinstance(error, FileNotFoundError):  # else the folder is being removed
                    self.reporter.failure("uploads wait until the log folder can be written", error)
                if self.folder.machine.wait(self.stop, _DISK_RETRY_SECONDS):
                    raise UploadStopped(str(error)) from error

    def try_to_lead(self) -> RunLease | None:
        """Choose the run, and return its lease. Return None for a follower or an undecided run.

        With `needs_run`, a process that cannot lead its run gets a separate run to lead.
        """
        machine = self.folder.machine
        deadline = None
        while True:
            lease = self.assign_runs(to_lead=True)
            if lease or not self.needs_run or self.home is None:
                return lease
            deadline = deadline or machine.uptime() + _HANDOVER_SECONDS
            if self.has_requested_lead and machine.wait(self.stop, self.folder.poll_seconds):
                raise UploadStopped("the process that uploads this run did not release it in time")
            self._needs_separate_run |= not self.has_requested_lead or machine.uptime() > deadline

    def request_leadership(self) -> bool:
        """Store a leader request. Return False if another process has stored one first."""
        if self.home is None or self._leader_request:
            return True
        try:
            with self.home.registry.editing():
                return self._store_leader_request(self.home)
        except (OSError, UnreadableRegistry):  # then no other process can store one either
            return True

    def leave_run(self) -> None:
        """Forget the current run and its streams, and continue with the next run."""
        self.release()
        for stream in self.streams:
            del self._journals[stream]
            self._undecided.pop(stream, None)
        self.first = next(iter(self._journals))
        self.home = self.init_arguments = None
        self.assign_runs()

    def run_lease_state(self) -> LeaseState:
        """Return the state of the run's lease. A requested lease is not free."""
        if self.home is None:
            return LeaseState.FREE
        registry, run_id = self.home.registry, self.home.record.id
        state = run_lease.run_lease_state(registry, run_id)
        if state is LeaseState.FREE and run_lease.is_lead_requested(registry, run_id):
            return LeaseState.UNDECIDED
        return state

    def stored_record(self) -> RunRecord | None:
        """Return the run's record as its leader has last stored it."""
        if home := self.home:
            with contextlib.suppress(OSError, UnreadableRegistry):
                run_of = self._runs_of_streams(home.folder, home.registry.read())
                return next((run_of[stream] for stream in self.streams if stream in run_of), None)
        return None

    def release(self) -> None:
        """Withdraw the leader request."""
        if request := self._leader_request:
            self._leader_request = None
            request.release()

    def _settings(self) -> StreamSettings:
        """Return the first stream's settings, with the arguments of `wandb.init` applied."""
        overrides = self.init_arguments.settings if self.init_arguments else {}
        return self._journals[self.first].spec.settings.updated(overrides)

    def _attempt(self, led_run_id: str | None, to_lead: bool) -> RunLease | None:
        """Assign the streams under the folder's lock, and take the lease if asked and possible."""
        run_choice.refresh_folder(self.folder, self.reporter)
        home = self.home
        if home and not home.writer_file.exists():
            if not led_run_id:
                raise FolderGone
            self.streams, self._undecided = list(self._journals), {}  # all join the current run
            return None
        if home and (led_run_id or not self._needs_separate_run):
            folder, registry, writer_file = home.folder, home.registry, home.writer_file
        else:
            if home:
                self._leave_other_folder(home)
            folder, registry, writer_file = self._find_home()
        try:
            registry.read()
        except UnreadableRegistry as error:
            registry.reset()
            self.reporter.warn(f"{error}; it is replaced, and the folder's run is found by its id")
        lease = None
        try:
            with run_choice.editing_unless_busy(folder, registry) as runs:
                # Assign earlier jobs first, since this job may be a restart of one of them.
                left_out = [stream.name for stream in self._journals]
                if any(run_lease.is_leased(registry, run.id) for run in runs):
                    left_out += leases.streams_with_leases(folder.path)  # the leader assigns those
                run_choice.assign_new_streams(folder, registry, runs, but=left_out)
                self._assign_own_streams(folder, registry, runs, led_run_id)
                if (record := self._select_run(folder, runs)) is None:
                    return None
                self.home = RunHome(folder, registry, record, writer_file)
                if not to_lead or (self.needs_run and not self._store_leader_request(self.home)):
                    return None
                if not self._is_used_by_others(registry, record.id):
                    lease = RunLease(
                        folder, registry, record, self.reporter, writer_file=writer_file
                    )
        except OSError:
            if lease:
                lease.release()
            self.release()
            raise
        return lease

    def _find_home(self) -> tuple[LogFolder, Registry, Path]:
        """Return the folder of the run's streams, its registry, and the file for our lease.

        If the log folder is read-only or gone, the registry and the file are in a private folder.
        """
        first, folder = self.first, self.folder
        if is_folder_read_only(folder.path):
            registry = registry_for(folder)
        elif first.writer_file.exists():
            folder = self._home_folder()
            return folder, registry_for(folder), first.writer_file
        elif self._settings().has_run or self.init_arguments:
            first.private_folder.mkdir(0o700, exist_ok=True)
            registry = Registry(LogFolder(first.private_folder, folder.machine), folder)
            registry.create()
        else:  # the journal was removed with the folder, before anyone had read it
            raise FolderGone
        create_shared(writer_file := formats.writer_file(registry.folder.path, first.name))
        return folder, registry, writer_file

    def _home_folder(self) -> LogFolder:
        """Return the log folder, or another folder if that keeps the run which the user named."""
        folder, settings = self.folder, self._settings()
        run_id = settings.run_id
        if run_id is None or settings.stands_in_for:
            return folder
        with contextlib.suppress(UnreadableRegistry):
            registry = registry_for(folder)
            runs = registry.read()
            homes = run_choice.assign_new_streams(folder, registry, runs).folder_of_run
            is_rebuilt = any(run_id in run.copied_from and run.streams.rebuilt_to for run in runs)
            if self._needs_separate_run and not settings.is_in_script_run:
                return folder
            if run_id in homes:
                return open_folder(homes[run_id], folder.machine)
            if is_rebuilt or self._needs_separate_run:
                return folder
        if other := run_choice.home_of_live_run(folder, settings):
            run_choice.save_home(folder, self.first.name, other)
            return open_folder(other, folder.machine)
        return folder

    def _leave_other_folder(self, home: RunHome) -> None:
        """If the streams have joined a run in another folder, remove them from that run."""
        if run_choice.load_home(self.folder.path, self.first.name):
            with home.registry.editing() as runs:
                for run in runs:
                    for stream in self._journals:
                        run.streams.remove(_name_in(home.folder, stream))
            run_choice.save_home(self.folder, self.first.name, self.folder.path)

    def _runs_of_streams(
        self, folder: LogFolder, runs: list[RunRecord]
    ) -> dict[TrainerStream, RunRecord]:
        """Return the run of each of our streams that has one."""
        runs = [run for run in runs if run.key != OTHER_PROJECT_KEY]
        run_of = {name: run for run in runs for name in run.streams.active}
        return {s: run for s in self._journals if (run := run_of.get(_name_in(folder, s)))}

    def _assign_own_streams(
        self, folder: LogFolder, registry: Registry, runs: list[RunRecord], led_run_id: str | None
    ) -> None:
        """Try to choose a run for each stream that is undecided, or must leave its run."""
        self._review_at = folder.machine.uptime() + _REVIEW_SECONDS
        run_of = self._runs_of_streams(folder, runs)
        to_assign = {}
        leaving = set()
        for stream, journal in self._journals.items():
            if not journal.spec.end:
                journal.poll()
            run = run_of.get(stream)
            if run is None or _name_in(folder, stream) in run.streams.undecided:
                to_assign[journal] = stream
            elif self._must_leave(run, registry, led_run_id):
                to_assign[journal] = stream
                leaving.add(stream)
        self._undecided = {}
        opened = {_name_in(folder, stream): journal for stream, journal in self._journals.items()}
        others = [run for run in runs if self._needs_separate_run and run.id != led_run_id]
        avoided = [run for run in others if run_lease.is_busy(registry, run.id)]
        chooser = run_choice.RunChooser(folder, registry, runs, opened, avoided)
        for journal in run_choice.in_decision_order(to_assign):
            stream, earlier_runs = to_assign[journal], list(runs)
            name, is_first = _name_in(folder, stream), stream == self.first
            urgency = run_choice.urgency_of(journal, folder.machine.uptime())
            if urgency is not Urgency.HAS_ENDED and (stream in leaving or self.must_decide):
                urgency = Urgency.NEEDS_RUN
            init_arguments = self.init_arguments if is_first else None
            choice = chooser.assign(name, journal, urgency, init_arguments)
            if choice.run is None or name in choice.run.streams.undecided:
                self._undecided[stream] = journal.spec.version
            if choice.run:
                self.reporter.debug(f"stream {name} goes to run {choice.run.id}: {choice.reason}")
                settings = self._settings() if is_first else journal.spec.settings
                if warning := _warning_about(choice, choice.run, earlier_runs, settings):
                    self.reporter.warn_once(warning, warning)
            elif choice.nearest:
                self.likely_url = choice.nearest.url
                main = chooser.jobs_of(choice.nearest).main_series
                if urgency is Urgency.OVERDUE and main and main not in journal.spec.series:
                    self.reporter.warn_once("undecided", _UNDECIDED_WARNING.format(main))

    def _select_run(self, folder: LogFolder, runs: list[RunRecord]) -> RunRecord | None:
        """Return the run to upload now: the current one while it has any of our streams."""
        run_of = self._runs_of_streams(folder, runs)
        current = [run for run in run_of.values() if self.home and run.id == self.home.record.id]
        selected = next(iter(current or run_of.values()), None)
        self.streams = [stream for stream, run in run_of.items() if run is selected]
        self.has_next_run = len(self.streams) < len(run_of)
        if self.home and not current:
            self.release()
            self.home = None
        return selected

    def _must_leave(self, run: RunRecord, registry: Registry, led_run_id: str | None) -> bool:
        """Return whether this process cannot share the run, or asks for a different one."""
        needs_lease = self._needs_separate_run and run.id != led_run_id
        if needs_lease and self._is_used_by_others(registry, run.id):
            return True
        settings = self._settings()
        is_other_id = self.init_arguments is not None and settings.run_id not in (None, run.id)
        is_other_project = not run.is_in(settings.project, settings.entity)
        return self.home is None and (is_other_id or is_other_project)

    def _is_used_by_others(self, registry: Registry, run_id: str) -> bool:
        if self.has_requested_lead:
            return run_lease.is_leased(registry, run_id)
        return run_lease.is_busy(registry, run_id)

    def _store_leader_request(self, home: RunHome) -> bool:
        """Do the work of `request_leadership`, while the caller holds the registry's lock."""
        if self._leader_request or not home.folder.can_be_shared:
            return True
        path = home.registry.leader_request_path(home.record.id)
        is_requested = run_lease.is_lead_requested(home.registry, home.record.id)
        if is_requested and not leases.is_held_by_own_trainer(path):
            return False
        self._leader_request = Lease(home.registry.folder, path, home.writer_file, for_trainer=True)
        return True


def open_journal(stream: TrainerStream, folder: LogFolder) -> JournalStream:
    """Return a reader of a stream's journal, which also finds it in the writer's private folder."""
    folders = OpenFolders()
    folders.fallback_folders[stream.written_in].add(stream.private_folder)
    return JournalStream(folder, _name_in(folder, stream), folders=folders)


def remove_from_runs(stream: TrainerStream, home: LogFolder) -> None:
    """Remove a stream from a folder's runs. Raises OSError or UnreadableRegistry."""
    registry = registry_for(home)
    if registry.has_runs():
        with registry.editing() as runs:
            for run in runs:
                run.streams.remove(_name_in(home, stream))
                if not run.streams.active:
                    run.exit_code = 0


def _name_in(folder: LogFolder, stream: TrainerStream) -> str:
    """Return the name by which a folder's registry lists a stream."""
    return os.path.relpath(stream.path, folder.path)


def second_run_warning(run_id: str) -> str:
    return f"another writer is live, so this one has its own W&B run, {run_id}"


def _warning_about(
    choice: RunChoice, run: RunRecord, earlier_runs: list[RunRecord], settings: StreamSettings
) -> str | None:
    """Return a warning if the chosen run may not be the one that the user expects."""
    if choice.nearest and choice.decision and choice.decision.kind.makes_new_run:
        names = join_limited(choice.decision.differences, _MAX_DIFFERENCES_NAMED)
        difference = "is another writer" if names == NO_SETTINGS else f"differs in {names}"
        reason = {
            DecisionKind.STARTS_OVER: "logs from the first step again",
            DecisionKind.CALLS_INIT: "calls wandb.init before any step",
            DecisionKind.DIFFERS: difference,
        }[choice.decision.kind]
        return (
            f"this job gets a new W&B run, {run.id}, since it {reason}. If it is a restart of run"
            f" {choice.nearest.wandb_id}, set WANDB_RESUME=allow"
        )
    if run.copied_from and not (run.name or run.streams.rebuilt_to):
        return f"this folder is a copy, so it has its own W&B run, {run.id}"
    has_other_id = settings.run_id not in (None, run.wandb_id, *run.copied_from)
    if has_other_id or (settings.slot or MAIN_KEY) != run.key:
        return second_run_warning(run.id)
    if choice.decision and choice.decision.is_tie:
        name = f", named {run.name!r}" if run.name else ""
        return (
            f"several runs of this folder fit this job, so it joins the latest, {run.wandb_id}"
            f"{name}. To choose, give it a run's WANDB_NAME or WANDB_RUN_ID"
        )
    earlier = [r for r in earlier_runs if r.is_main and r.is_in(run.project, None)]
    if earlier and run not in earlier_runs and migration.has_made_up_id(settings):
        return (
            f"wandb.init came before the writer, and made a new run. To continue this folder's"
            f" run {earlier[-1].wandb_id} next time, build the writer first and set"
            " WANDB_RESUME=allow"
        )
    return None
