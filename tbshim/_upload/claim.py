"""A live writer's claim to its run, as the leader that uploads or as a follower.

One of them holds the run's lease, and uploads for all. The others are followers: they only write
files, and take the lease when it is free. A process that needs the run for itself, as for a `Run`
object, pins it. The leader then hands the lease over, and nobody else takes it.
"""

import contextlib
import os
from collections.abc import Callable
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
from tbshim._upload.run_choice import InitArguments, LiveWriter, RunChoice

# A leader looks every 2 s. One that has not begun to hand over by now is stuck, or cannot.
_HAND_OVER_SECONDS = 10

_MAX_DIFFERENCES_NAMED = 5

# A disk that has failed is tried again this often.
_RETRY_SECONDS = 1
# What other jobs do may decide a stream's run too, and so may the time that it has waited.
_REVIEW_SECONDS = 5


@dataclass
class RunHome:
    """Where a run is kept, and its record as it was last seen."""

    folder: LogFolder
    registry: Registry
    record: RunRecord
    writer_file: Path  # for the heartbeat and the notes


class WriterClaim:
    """The claim of a process's writers to one run. One thread calls it at a time.

    `first` is the first writer's stream. Methods that wait raise UploadStopped once `stop` is set.
    Any may raise NewerFormat or FolderGone.
    """

    def __init__(
        self,
        folder: LogFolder,
        first: TrainerStream,
        stop: Flag,
        reporter: Reporter,
        init_arguments: InitArguments | None = None,
    ) -> None:
        self.needs_run = False
        self._folder = folder
        self._first = first
        self.must_decide = init_arguments is not None  # which run this is, though that is in doubt
        self._init_arguments = init_arguments
        self._journals: dict[TrainerStream, JournalStream] = {}  # of all the writers
        self.streams: list[TrainerStream] = []  # those in the run of `home`
        self.has_next_run = False  # a later writer has begun another experiment
        self.likely_url: str | None = (
            None  # while there is no `home`: of the run that it may continue
        )
        self._undecided: dict[
            TrainerStream, int
        ] = {}  # with the version of the spec that was judged
        self._review_at = 0.0
        self._led_run_id: str | None = None
        self.add_stream(first)
        self.stop = stop
        self._reporter = reporter
        self._home: RunHome | None = None
        self._leader_request: Lease | None = None
        self._needs_separate_run = not folder.can_be_shared

    @property
    def _settings(self) -> StreamSettings:
        return self._journals[self._first].spec.settings.updated(
            self._init_arguments.settings if self._init_arguments else {}
        )

    @property
    def home(self) -> RunHome | None:
        return self._home

    @property
    def is_shared(self) -> bool:
        """Whether the run is in wandb's mode for several writers."""
        return self._settings.mode == "shared"

    @property
    def poll_seconds(self) -> float:
        return self._folder.poll_seconds

    @property
    def has_requested_lead(self) -> bool:
        return self._leader_request is not None

    def add_stream(self, stream: TrainerStream) -> None:
        """The next attempt chooses its run."""
        if stream not in self._journals:
            name = os.path.relpath(stream.path, self._folder.path)
            places = OpenFolders()
            places.fallback_folders[stream.written_in].add(stream.private_folder)
            self._journals[stream] = JournalStream(self._folder, name, folders=places)
            self._journals[stream].refresh()
            self._undecided[stream] = -1

    def is_assignment_due(self) -> bool:
        """Return whether another attempt may decide the run of a stream."""
        for stream in self._undecided:
            self._journals[stream].refresh()
        has_news = any(
            self._journals[s].spec.version != seen for s, seen in self._undecided.items()
        )
        is_late = self.must_decide or self._folder.machine.uptime() >= self._review_at
        return has_news or (is_late and bool(self._undecided))

    def assign_runs(self, led_run_id: str | None) -> None:
        """Give the streams their runs, without taking a lease.

        This process may hold one already.
        """
        self._led_run_id = led_run_id
        try:
            self._persist(lambda: self._attempt(may_lead=False))
        finally:
            self._led_run_id = None

    def leave_run(self) -> None:
        """Go on to the next run, without the streams of this one."""
        self.release()
        for stream in self.streams:
            del self._journals[stream]
            self._undecided.pop(stream, None)
        self._first = next(iter(self._journals))
        self._home = self._init_arguments = None
        self.assign_runs(led_run_id=None)

    def try_to_lead(self) -> RunLease | None:
        """Choose the run if that has not been done. Return its lease, or None for a follower.

        It is also None, and there is no `home`, while it is in doubt which run this is.
        With `needs_run` there is always a lease: of a run of its own, if that cannot be helped.
        """
        machine = self._folder.machine
        deadline = None
        while True:
            lease = self._persist(lambda: self._attempt(may_lead=True))
            if lease or not self.needs_run or self._home is None:
                return lease
            deadline = deadline or machine.uptime() + _HAND_OVER_SECONDS
            if self.has_requested_lead and machine.wait(self.stop, self._folder.poll_seconds):
                raise UploadStopped("the process that uploads this run did not hand it over")
            self._needs_separate_run |= not self.has_requested_lead or machine.uptime() > deadline

    def request_leadership(self) -> bool:
        """Keep the run for this leader. Return False if another process has asked for it first."""
        if self._home is None or self._leader_request:
            return True
        try:
            with self._home.registry.editing():
                return self._take_leader_request(self._home)
        except (OSError, UnreadableRegistry):  # then no other process can pin it either
            return True

    def run_lease_state(self) -> LeaseState:
        """For a follower: who is uploading now. A pin counts as a leader, since it is about to
        be."""
        if self._home is None:
            return LeaseState.FREE
        registry = self._home.registry
        state = run_lease.run_lease_state(registry, self._home.record.id)
        if state is LeaseState.FREE and run_lease.is_lead_requested(registry, self._home.record.id):
            return LeaseState.UNDECIDED
        return state

    def stored_record(self) -> RunRecord | None:
        """For a follower: the run's record as its leader has last stored it."""
        if home := self._home:
            with contextlib.suppress(OSError, UnreadableRegistry):
                return _run_with(self.streams, home.folder, home.registry.read())
        return None

    def release(self) -> None:
        """Give up the pin."""
        if leader_request := self._leader_request:
            self._leader_request = None
            leader_request.release()

    def _persist(self, attempt: Callable[[], RunLease | None]) -> RunLease | None:
        """Wait for the folder for as long as it takes, since only it can say which run this is."""

        def with_folder_up_to_date() -> RunLease | None:
            run_choice.refresh_folder(self._folder, self._reporter)
            return attempt()

        while True:
            try:
                return run_choice.retry_while_busy(
                    with_folder_up_to_date, self._folder, self.stop, self._reporter
                )
            except OSError as error:
                if not isinstance(error, FileNotFoundError):  # else it is being removed
                    self._reporter.failure(
                        "uploads wait until the log folder can be written", error
                    )
                if self._folder.machine.wait(self.stop, _RETRY_SECONDS):
                    raise UploadStopped(str(error)) from error

    def _attempt(self, may_lead: bool) -> RunLease | None:
        if self._home and not self._home.writer_file.exists():
            if not self._led_run_id:
                raise FolderGone
            self.streams, self._undecided = list(self._journals), {}  # nothing can judge them now
            return None
        if self._needs_separate_run and not self._led_run_id:
            self._leave_other_folder()
        folder, registry, writer_file = self._find_home()
        _start_afresh_if_unreadable(registry, self._reporter)
        lease = None
        try:
            with run_choice.editing_unless_busy(folder, registry) as runs:
                # Earlier jobs first, since this one may be the restart of one of them.
                left_out = [stream.name for stream in self._journals]
                if any(run_lease.is_leased(registry, run.id) for run in runs):
                    left_out += leases.streams_with_leases(folder.path)  # the leader reads those
                run_choice.assign_new_streams(folder, registry, runs, but=left_out)
                if (record := self._choose(folder, registry, runs)) is None:
                    return None
                self._home = RunHome(folder, registry, record, writer_file)
                if may_lead and self._may_lead(self._home):
                    lease = RunLease(
                        folder, registry, record, self._reporter, writer_file=writer_file
                    )
        except OSError:
            if lease:
                lease.release()
            self.release()
            raise
        return lease

    def _find_home(self) -> tuple[LogFolder, Registry, Path]:
        """Return the folder of the run's streams, its registry, and the file for our lease.

        Where the log folder is read-only or gone, those two are in a folder of our own.
        """
        if self._home and (self._led_run_id or not self._needs_separate_run):
            return self._home.folder, self._home.registry, self._home.writer_file
        first, folder = self._first, self._folder
        if first.writer_file.exists() and not is_folder_read_only(folder.path):
            folder = self._home_folder()
            return folder, registry_for(folder), first.writer_file
        if is_folder_read_only(folder.path):
            registry = registry_for(folder)
        elif self._settings.has_run or self._init_arguments:
            first.private_folder.mkdir(0o700, exist_ok=True)
            registry = Registry(LogFolder(first.private_folder, folder.machine), folder)
            registry.create()
        else:  # its journal has gone too, before anyone had read it
            raise FolderGone
        create_shared(writer_file := formats.writer_file(registry.folder.path, first.name))
        return folder, registry, writer_file

    def _home_folder(self) -> LogFolder:
        """Return the folder that keeps the run. It is another if that has the run of this id."""
        folder = self._folder
        run_id = self._settings.run_id
        if run_id is None or self._settings.stands_in_for:
            return folder
        with contextlib.suppress(UnreadableRegistry):
            registry = registry_for(folder)
            runs = registry.read()
            homes = run_choice.assign_new_streams(folder, registry, runs).folder_of_run
            is_rebuilt = any(run_id in run.copied_from and run.streams.rebuilt_to for run in runs)
            if self._needs_separate_run and not self._settings.is_in_script_run:
                return folder
            if run_id in homes:
                return open_folder(homes[run_id], folder.machine)
            if is_rebuilt or self._needs_separate_run:
                return folder
        if other := run_choice.home_of_live_run(folder, self._settings):
            run_choice.save_home(folder, self._first.name, other)
            return open_folder(other, folder.machine)
        return folder

    def _leave_other_folder(self) -> None:
        home = self._home
        if home and run_choice.load_home(self._folder.path, self._first.name):
            with home.registry.editing() as runs:
                for run in runs:
                    for stream in self._journals:
                        run.streams.remove(os.path.relpath(stream.path, home.folder.path))
            run_choice.save_home(self._folder, self._first.name, self._folder.path)

    def _choose(
        self, folder: LogFolder, registry: Registry, runs: list[RunRecord]
    ) -> RunRecord | None:
        """Give each stream its run if that can be decided.

        Return the run that is to be uploaded now.
        """
        self._review_at = folder.machine.uptime() + _REVIEW_SECONDS
        names = {s: os.path.relpath(s.path, folder.path) for s in self._journals}
        own_runs = [run for run in runs if run.key != OTHER_PROJECT_KEY]
        run_of = {name: run for run in own_runs for name in run.streams.active}
        unplaced = {}
        for stream, journal in self._journals.items():
            if not journal.spec.end:
                journal.poll()
            run = run_of.get(names[stream])
            is_undecided = run is None or names[stream] in run.streams.undecided
            if is_undecided or (run and self._must_leave(run, registry)):
                unplaced[journal] = stream
        self._undecided = {}
        opened = {names[stream]: journal for stream, journal in self._journals.items()}
        chooser = run_choice.RunChooser(folder, registry, runs, opened)
        for journal in run_choice.in_decision_order(unplaced):
            stream = unplaced[journal]
            run = run_of.get(names[stream])
            is_moved = run is not None and names[stream] not in run.streams.undecided
            self._assign(stream, names[stream], is_moved, chooser, list(runs))
        run_of = {n: r for r in runs if r.key != OTHER_PROJECT_KEY for n in r.streams.active}
        placed = {stream: run_of[name] for stream, name in names.items() if name in run_of}
        kept = [run for run in placed.values() if self._home and run.id == self._home.record.id]
        run = next(iter(kept or placed.values()), None)
        self.streams = [stream for stream in placed if placed[stream] is run]
        self.has_next_run = len(self.streams) < len(placed)
        if self._home and not kept:
            self.release()
            self._home = None
        return run

    def _assign(
        self,
        stream: TrainerStream,
        name: str,
        is_moved: bool,
        chooser: run_choice.RunChooser,
        earlier_runs: list[RunRecord],
    ) -> None:
        journal = self._journals[stream]
        urgency = run_choice.urgency_of(journal, self._folder.machine.uptime())
        if urgency is not Urgency.HAS_ENDED and (is_moved or self.must_decide):
            urgency = Urgency.NEEDS_RUN
        init_arguments = self._init_arguments if stream == self._first else None
        writer = LiveWriter(self._needs_separate_run, self._led_run_id)
        choice = chooser.assign(name, journal, urgency, writer, init_arguments)
        if choice.run is None or name in choice.run.streams.undecided:
            self._undecided[stream] = journal.spec.version
        if choice.run:
            self._reporter.debug(f"stream {name} goes to run {choice.run.id}: {choice.reason}")
            settings = journal.spec.settings.updated(
                init_arguments.settings if init_arguments else {}
            )
            if line := _line_about(choice, choice.run, earlier_runs, settings):
                self._reporter.warn_once(line, line)
        elif choice.nearest:
            self.likely_url = choice.nearest.url
            main = chooser.jobs_of(choice.nearest).main_series
            if urgency is Urgency.OVERDUE and main and main not in journal.spec.series:
                self._reporter.warn_once(
                    "undecided",
                    f"this job's points wait until it logs {main!r} or ends, since that tells"
                    " whether it is a new experiment. For an evaluator, set TBSHIM_ROLE=evaluator",
                )

    def _must_leave(self, run: RunRecord, registry: Registry) -> bool:
        """A stream keeps its run, unless it cannot share that, or another is asked for."""
        if (
            self._needs_separate_run
            and run.id != self._led_run_id
            and self._is_used_by_others(registry, run.id)
        ):
            return True
        settings = self._settings
        is_other_id = self._init_arguments is not None and settings.run_id not in (None, run.id)
        is_elsewhere = not run.is_in(settings.project, settings.entity)
        return self._home is None and (is_other_id or is_elsewhere)

    def _is_used_by_others(self, registry: Registry, run_id: str) -> bool:
        is_lead_requested = (
            run_lease.is_lead_requested(registry, run_id) and not self.has_requested_lead
        )
        return is_lead_requested or run_lease.is_leased(registry, run_id)

    def _may_lead(self, home: RunHome) -> bool:
        if self.needs_run and not self._take_leader_request(home):
            return False
        return not self._is_used_by_others(home.registry, home.record.id)

    def _take_leader_request(self, home: RunHome) -> bool:
        path = home.registry.leader_request_path(home.record.id)
        if self._leader_request or not home.folder.can_be_shared:
            return True
        is_lead_requested = run_lease.is_lead_requested(home.registry, home.record.id)
        if is_lead_requested and not leases.is_held_by_own_trainer(path):
            return False
        self._leader_request = Lease(home.registry.folder, path, home.writer_file, for_trainer=True)
        return True


def remove_from_runs(stream: TrainerStream, home: LogFolder) -> None:
    """Take a stream out of the runs of a folder, since it moves on with all its points.

    Raises OSError or UnreadableRegistry.
    """
    registry = registry_for(home)
    if registry.has_runs():
        with registry.editing() as runs:
            for run in runs:
                run.streams.remove(os.path.relpath(stream.path, home.path))
                if not run.streams.active:
                    run.exit_code = 0


def second_run_warning(run_id: str) -> str:
    return f"another writer is live, so this one has its own W&B run, {run_id}"


def _run_with(
    streams: list[TrainerStream], folder: LogFolder, runs: list[RunRecord]
) -> RunRecord | None:
    names = {os.path.relpath(stream.path, folder.path) for stream in streams}
    own_runs = [run for run in runs if run.key != OTHER_PROJECT_KEY]
    return next((run for run in own_runs if names.intersection(run.streams.active)), None)


def _start_afresh_if_unreadable(registry: Registry, reporter: Reporter) -> None:
    try:
        registry.read()
    except UnreadableRegistry as error:
        registry.reset()
        reporter.warn(f"{error}; it is now written anew, and the folder's run is found by its id")


def _line_about(
    choice: RunChoice, run: RunRecord, earlier_runs: list[RunRecord], settings: StreamSettings
) -> str | None:
    """Return what the user is to hear of a run that may not be the expected one."""
    has_other_id = settings.run_id not in (None, run.wandb_id, *run.copied_from)
    earlier = [r for r in earlier_runs if r.is_main and r.is_in(run.project, None)]
    if choice.nearest and choice.decision and choice.decision.kind.makes_new_run:
        named = join_limited(choice.decision.differences, _MAX_DIFFERENCES_NAMED)
        why = {
            DecisionKind.STARTS_OVER: "logs from the first step again",
            DecisionKind.CALLS_INIT: "calls wandb.init before any step",
            DecisionKind.DIFFERS: "is another writer"
            if named == NO_SETTINGS
            else f"differs in {named}",
        }[choice.decision.kind]
        return (
            f"this job gets a new W&B run, {run.id}, since it {why}. If it is a restart of run"
            f" {choice.nearest.wandb_id}, set WANDB_RESUME=allow"
        )
    if run.copied_from and not (run.name or run.streams.rebuilt_to):
        return f"this folder is a copy, so it has its own W&B run, {run.id}"
    if has_other_id or (settings.slot or MAIN_KEY) != run.key:
        return second_run_warning(run.id)
    if choice.decision and choice.decision.is_tie:
        named = f", named {run.name!r}" if run.name else ""
        return (
            f"several runs of this folder fit this job, so it joins the latest, {run.wandb_id}"
            f"{named}. To choose, give it a run's WANDB_NAME or WANDB_RUN_ID"
        )
    if earlier and run not in earlier_runs and migration.has_made_up_id(settings):
        return (
            f"wandb.init came before the writer, and made a new run. To continue this folder's"
            f" run {earlier[-1].wandb_id} next time, build the writer first and set"
            " WANDB_RESUME=allow"
        )
    return None
