"""A live writer's place in its run, which other processes may be writing to as well.

One of them holds the run's lease, and uploads for all. The others are guests: they only write
files, and take the lease when it is free. A process that needs the run for itself, as for a `Run`
object, pins it. The holder then hands the lease over, and nobody else takes it.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tbshim._base.reporter import Reporter, first_few
from tbshim._base.threads.worker import Flag
from tbshim._folder import leases
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.storage import formats
from tbshim._folder.storage.files import create_shared
from tbshim._folder.storage.locations import open_folder
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.open_folders import OpenFolders
from tbshim._runs.verdict import NO_SETTINGS, Decision, Urgency
from tbshim._upload.choose import acquire, run_choice
from tbshim._upload.choose.run_choice import Asked, LiveWriter, RunChoice
from tbshim._upload.orders import OwnStream
from tbshim._upload.protocols import FolderGone, UploadStopped
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.state import migration, run_lease
from tbshim._upload.state.registry import (
    Registry,
    UnreadableRegistry,
    is_folder_read_only,
    registry_for,
)
from tbshim._upload.state.run_lease import RunLease
from tbshim._upload.state.run_record import MAIN_KEY, OTHER_PROJECT_KEY, RunRecord

# A holder looks every 2 s. One that has not begun to hand over by now is stuck, or cannot.
_HAND_OVER_SECONDS = 10

_MAX_DIFFERENCES_NAMED = 5

# A disk that has failed is tried again this often.
_RETRY_SECONDS = 1
# What other jobs do may decide a stream's run too, and so may the time that it has waited.
_REVIEW_SECONDS = 5


@dataclass
class Home:
    """Where a run is kept, and its record as it was last seen."""

    folder: LogFolder
    registry: Registry
    record: RunRecord
    writers_file: Path  # for the heartbeat and the notes


class WriterClaim:
    """The claim of a process's writers to one run. One thread calls it at a time.

    `first` is the first writer's stream. Methods that wait raise UploadStopped once `stop` is set.
    Any may raise NewerFormat or FolderGone.
    """

    def __init__(
        self,
        folder: LogFolder,
        first: OwnStream,
        stop: Flag,
        reporter: Reporter,
        asked: Asked | None = None,
    ) -> None:
        self.needs_run = False
        self._folder = folder
        self._first = first
        self.must_decide = asked is not None  # which run this is, though that is in doubt
        self._asked = asked
        self._journals: dict[OwnStream, JournalStream] = {}  # of all the writers
        self.streams: list[OwnStream] = []  # those in the run of `home`
        self.has_next_run = False  # a later writer has begun another experiment
        self.likely_url: str | None = (
            None  # while there is no `home`: of the run that it may continue
        )
        self._undecided: dict[OwnStream, int] = {}  # with the version of the spec that was judged
        self._review_at = 0.0
        self._held_id: str | None = None
        self.add_stream(first)
        self.stop = stop
        self._reporter = reporter
        self._home: Home | None = None
        self._pin: Lease | None = None
        self._keeps_apart = not folder.can_be_shared

    @property
    def _settings(self) -> StreamSettings:
        return self._journals[self._first].spec.settings.updated(
            self._asked.settings if self._asked else {}
        )

    @property
    def home(self) -> Home | None:
        return self._home

    @property
    def is_shared(self) -> bool:
        """Whether the run is in wandb's mode for several writers."""
        return self._settings.mode == "shared"

    @property
    def poll_seconds(self) -> float:
        return self._folder.poll_seconds

    @property
    def has_pin(self) -> bool:
        return self._pin is not None

    def add_stream(self, stream: OwnStream) -> None:
        """The next attempt chooses its run."""
        if stream not in self._journals:
            name = os.path.relpath(stream.path, self._folder.path)
            places = OpenFolders()
            places.stand_ins[stream.written_in].add(stream.private_folder)
            self._journals[stream] = JournalStream(self._folder, name, folders=places)
            self._journals[stream].refresh()
            self._undecided[stream] = -1

    def is_review_due(self) -> bool:
        """Return whether another attempt may decide the run of a stream."""
        for stream in self._undecided:
            self._journals[stream].refresh()
        has_news = any(
            self._journals[s].spec.version != seen for s, seen in self._undecided.items()
        )
        is_late = self.must_decide or self._folder.machine.uptime() >= self._review_at
        return has_news or (is_late and bool(self._undecided))

    def review(self, held_id: str | None) -> None:
        """Give the streams their runs, without taking a lease.

        This process may hold one already.
        """
        self._held_id = held_id
        try:
            self._persist(lambda: self._attempt(may_hold=False))
        finally:
            self._held_id = None

    def leave_run(self) -> None:
        """Go on to the next run, without the streams of this one."""
        self.release()
        for stream in self.streams:
            del self._journals[stream]
            self._undecided.pop(stream, None)
        self._first = next(iter(self._journals))
        self._home = self._asked = None
        self.review(held_id=None)

    def try_to_hold(self) -> RunLease | None:
        """Choose the run if that has not been done. Return its lease, or None for a guest.

        It is also None, and there is no `home`, while it is in doubt which run this is.
        With `needs_run` there is always a lease: of a run of its own, if that cannot be helped.
        """
        machine = self._folder.machine
        deadline = None
        while True:
            lease = self._persist(lambda: self._attempt(may_hold=True))
            if lease or not self.needs_run or self._home is None:
                return lease
            deadline = deadline or machine.uptime() + _HAND_OVER_SECONDS
            if self.has_pin and machine.wait(self.stop, self._folder.poll_seconds):
                raise UploadStopped("the process that uploads this run did not hand it over")
            self._keeps_apart |= not self.has_pin or machine.uptime() > deadline

    def pin(self) -> bool:
        """Keep the run for this holder. Return False if another process has asked for it first."""
        if self._home is None or self._pin:
            return True
        try:
            with self._home.registry.editing():
                return self._take_pin(self._home)
        except (OSError, UnreadableRegistry):  # then no other process can pin it either
            return True

    def state_of_run(self) -> LeaseState:
        """For a guest: who is uploading now. A pin counts as a holder, since it is about to be."""
        if self._home is None:
            return LeaseState.FREE
        registry = self._home.registry
        state = run_lease.state_of_run(registry, self._home.record.id)
        if state is LeaseState.FREE and run_lease.is_pinned(registry, self._home.record.id):
            return LeaseState.UNDECIDED
        return state

    def stored_record(self) -> RunRecord | None:
        """For a guest: the run's record as its holder has last stored it."""
        if home := self._home:
            with contextlib.suppress(OSError, UnreadableRegistry):
                return _run_with(self.streams, home.folder, home.registry.read())
        return None

    def release(self) -> None:
        """Give up the pin."""
        if pin := self._pin:
            self._pin = None
            pin.release()

    def _persist(self, attempt: Callable[[], RunLease | None]) -> RunLease | None:
        """Wait for the folder for as long as it takes, since only it can say which run this is."""

        def with_folder_up_to_date() -> RunLease | None:
            acquire.bring_up_to_date(self._folder, self._reporter)
            return attempt()

        while True:
            try:
                return acquire.retry_while_busy(
                    with_folder_up_to_date, self._folder, self.stop, self._reporter
                )
            except OSError as error:
                if not isinstance(error, FileNotFoundError):  # else it is being removed
                    self._reporter.failure(
                        "uploads wait until the log folder can be written", error
                    )
                if self._folder.machine.wait(self.stop, _RETRY_SECONDS):
                    raise UploadStopped(str(error)) from error

    def _attempt(self, may_hold: bool) -> RunLease | None:
        if self._home and not self._home.writers_file.exists():
            if not self._held_id:
                raise FolderGone
            self.streams, self._undecided = list(self._journals), {}  # nothing can judge them now
            return None
        if self._keeps_apart and not self._held_id:
            self._leave_other_folder()
        folder, registry, writers_file = self._find_home()
        _start_afresh_if_unreadable(registry, self._reporter)
        lease = None
        try:
            with acquire.editing_unless_busy(folder, registry) as runs:
                # Earlier jobs first, since this one may be the restart of one of them.
                left_out = [stream.name for stream in self._journals]
                if any(run_lease.is_leased(registry, run.id) for run in runs):
                    left_out += leases.streams_with_leases(folder.path)  # the holder reads those
                run_choice.assign_new_streams(folder, registry, runs, but=left_out)
                if (record := self._choose(folder, registry, runs)) is None:
                    return None
                self._home = Home(folder, registry, record, writers_file)
                if may_hold and self._may_hold(self._home):
                    lease = RunLease(
                        folder, registry, record, self._reporter, writers_file=writers_file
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
        if self._home and (self._held_id or not self._keeps_apart):
            return self._home.folder, self._home.registry, self._home.writers_file
        first, folder = self._first, self._folder
        if first.writers_file.exists() and not is_folder_read_only(folder.path):
            folder = self._home_folder()
            return folder, registry_for(folder), first.writers_file
        if is_folder_read_only(folder.path):
            registry = registry_for(folder)
        elif self._settings.has_run or self._asked:
            first.private_folder.mkdir(0o700, exist_ok=True)
            registry = Registry(LogFolder(first.private_folder, folder.machine), folder)
            registry.create()
        else:  # its journal has gone too, before anyone had read it
            raise FolderGone
        create_shared(writers_file := formats.writers_file(registry.folder.path, first.name))
        return folder, registry, writers_file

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
            if self._keeps_apart and not self._settings.is_in_programs_run:
                return folder
            if run_id in homes:
                return open_folder(homes[run_id], folder.machine)
            if is_rebuilt or self._keeps_apart:
                return folder
        if other := run_choice.home_of_live_run(folder, self._settings):
            run_choice.note_home(folder, self._first.name, other)
            return open_folder(other, folder.machine)
        return folder

    def _leave_other_folder(self) -> None:
        home = self._home
        if home and run_choice.noted_home(self._folder.path, self._first.name):
            with home.registry.editing() as runs:
                for run in runs:
                    for stream in self._journals:
                        run.streams.remove(os.path.relpath(stream.path, home.folder.path))
            run_choice.note_home(self._folder, self._first.name, self._folder.path)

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
                journal.look()
            run = run_of.get(names[stream])
            is_undecided = run is None or names[stream] in run.streams.undecided
            if is_undecided or (run and self._must_leave(run, registry)):
                unplaced[journal] = stream
        self._undecided = {}
        opened = {names[stream]: journal for stream, journal in self._journals.items()}
        chooser = run_choice.RunChooser(folder, registry, runs, opened)
        for journal in run_choice.in_order_of_judgement(unplaced):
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
        stream: OwnStream,
        name: str,
        is_moved: bool,
        chooser: run_choice.RunChooser,
        earlier_runs: list[RunRecord],
    ) -> None:
        journal = self._journals[stream]
        urgency = run_choice.urgency_of(journal, self._folder.machine.uptime())
        if urgency is not Urgency.HAS_ENDED and (is_moved or self.must_decide):
            urgency = Urgency.NEEDS_RUN
        asked = self._asked if stream == self._first else None
        writer = LiveWriter(self._keeps_apart, self._held_id)
        choice = chooser.assign(name, journal, urgency, writer, asked)
        if choice.run is None or name in choice.run.streams.undecided:
            self._undecided[stream] = journal.spec.version
        if choice.run:
            self._reporter.debug(f"stream {name} goes to run {choice.run.id}: {choice.reason}")
            settings = journal.spec.settings.updated(asked.settings if asked else {})
            if line := _line_about(choice, choice.run, earlier_runs, settings):
                self._reporter.once(line, line)
        elif choice.nearest:
            self.likely_url = choice.nearest.address.url
            main = chooser.jobs_of(choice.nearest).main_series
            if urgency is Urgency.OVERDUE and main and main not in journal.spec.series:
                self._reporter.once(
                    "undecided",
                    f"this job's points wait until it logs {main!r} or ends, since that tells"
                    " whether it is a new experiment. For an evaluator, set TBSHIM_ROLE=evaluator",
                )

    def _must_leave(self, run: RunRecord, registry: Registry) -> bool:
        """A stream keeps its run, unless it cannot share that, or another is asked for."""
        if (
            self._keeps_apart
            and run.id != self._held_id
            and self._is_used_by_others(registry, run.id)
        ):
            return True
        settings = self._settings
        is_other_id = self._asked is not None and settings.run_id not in (None, run.id)
        is_elsewhere = not run.address.is_in(settings.project, settings.entity)
        return self._home is None and (is_other_id or is_elsewhere)

    def _is_used_by_others(self, registry: Registry, run_id: str) -> bool:
        is_pinned = run_lease.is_pinned(registry, run_id) and not self.has_pin
        return is_pinned or run_lease.is_leased(registry, run_id)

    def _may_hold(self, home: Home) -> bool:
        if self.needs_run and not self._take_pin(home):
            return False
        return not self._is_used_by_others(home.registry, home.record.id)

    def _take_pin(self, home: Home) -> bool:
        path = home.registry.pin_path(home.record.id)
        if self._pin or not home.folder.can_be_shared:
            return True
        is_pinned = run_lease.is_pinned(home.registry, home.record.id)
        if is_pinned and not leases.is_of_own_trainer(path):
            return False
        self._pin = Lease(home.registry.folder, path, home.writers_file, is_trainers=True)
        return True


def withdraw(stream: OwnStream, home: LogFolder) -> None:
    """Take a stream out of the runs of a folder, since it moves on with all its points.

    Raises OSError or UnreadableRegistry.
    """
    registry = registry_for(home)
    if registry.has_runs():
        with registry.editing() as runs:
            for run in runs:
                run.streams.remove(os.path.relpath(stream.path, home.path))
                if not run.streams.active:
                    run.without_journal.exit_code = 0


def line_about_second_run(run_id: str) -> str:
    return f"another writer is live, so this one has its own W&B run, {run_id}"


def _run_with(
    streams: list[OwnStream], folder: LogFolder, runs: list[RunRecord]
) -> RunRecord | None:
    names = {os.path.relpath(stream.path, folder.path) for stream in streams}
    own_runs = [run for run in runs if run.key != OTHER_PROJECT_KEY]
    return next((run for run in own_runs if names.intersection(run.streams.active)), None)


def _start_afresh_if_unreadable(registry: Registry, reporter: Reporter) -> None:
    try:
        registry.read()
    except UnreadableRegistry as error:
        registry.start_afresh()
        reporter.say(f"{error}; it is now written anew, and the folder's run is found by its id")


def _line_about(
    choice: RunChoice, run: RunRecord, earlier_runs: list[RunRecord], settings: StreamSettings
) -> str | None:
    """Return what the user is to hear of a run that may not be the expected one."""
    has_other_id = settings.run_id not in (None, run.wandb_id, *run.copied_from)
    earlier = [r for r in earlier_runs if r.is_main and r.address.is_in(run.address.project, None)]
    if choice.nearest and choice.verdict and choice.verdict.decision.makes_new_run:
        named = first_few(choice.verdict.differences, _MAX_DIFFERENCES_NAMED)
        why = {
            Decision.STARTS_OVER: "logs from the first step again",
            Decision.CALLS_INIT: "calls wandb.init before any step",
            Decision.DIFFERS: "is another writer"
            if named == NO_SETTINGS
            else f"differs in {named}",
        }[choice.verdict.decision]
        return (
            f"this job gets a new W&B run, {run.id}, since it {why}. If it is a restart of run"
            f" {choice.nearest.wandb_id}, set WANDB_RESUME=allow"
        )
    if run.copied_from and not (run.address.name or run.streams.rebuilt_to):
        return f"this folder is a copy, so it has its own W&B run, {run.id}"
    if has_other_id or (settings.slot or MAIN_KEY) != run.key:
        return line_about_second_run(run.id)
    if choice.verdict and choice.verdict.is_tie:
        named = f", named {run.address.name!r}" if run.address.name else ""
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
