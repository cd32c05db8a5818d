"""A live writer's place in its run, which other processes may be writing to as well.

One of them holds the run's lease, and uploads for all. The others are guests: they only write
files, and take the lease when it is free. A process that needs the run for itself, as for a `Run`
object, pins it. The holder then hands the lease over, and nobody else takes it.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass

from tbshim._base.reporter import Reporter, first_few
from tbshim._base.threads.worker import Flag
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.storage import formats
from tbshim._folder.storage.locations import open_folder
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._runs.verdict import NO_SETTINGS, Decision, Moment
from tbshim._upload.choose import acquire, run_choice
from tbshim._upload.choose.run_choice import Asked, LiveWriter, RunChoice
from tbshim._upload.orders import OwnStream
from tbshim._upload.protocols import UploadStopped
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.state import migration, run_lease
from tbshim._upload.state.registry import Registry, UnreadableRegistry, registry_for
from tbshim._upload.state.run_lease import RunLease
from tbshim._upload.state.run_record import MAIN_KEY, OTHER_PROJECT_KEY, RunRecord

# A holder looks every 2 s. One that has not begun to hand over by now is stuck, or cannot.
_HAND_OVER_SECONDS = 10

_MAX_DIFFERENCES_NAMED = 5

# A disk that has failed is tried again this often.
_RETRY_SECONDS = 1


@dataclass
class Home:
    """Where a run is kept, and its record as it was last seen."""

    folder: LogFolder
    registry: Registry
    record: RunRecord


class WriterClaim:
    """The claim of a process's writers to one run. One thread calls it at a time.

    `first` is the first writer's stream. Methods that wait raise UploadStopped once `stop` is set.
    Any may raise NewerFormat.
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
        self._journal = JournalStream(folder, os.path.relpath(first.path, folder.path))
        self._journal.refresh()
        self.stop = stop
        self._reporter = reporter
        self._streams = [first.path]  # of all the writers
        self._home: Home | None = None
        self._pin: Lease | None = None
        self._keeps_apart = not folder.can_be_shared

    @property
    def _settings(self) -> StreamSettings:
        return self._journal.spec.settings.updated(self._asked.settings if self._asked else {})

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
        """The next attempt puts it in the run's record."""
        if stream.path not in self._streams:
            self._streams.append(stream.path)

    def choose(self) -> None:
        """Give the streams their run, without taking its lease."""
        self._persist(lambda: self._attempt(may_hold=False))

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
                return self._run_with_our_stream(home.folder, home.registry.read())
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
                self._reporter.failure("uploads wait until the log folder can be written", error)
                if self._folder.machine.wait(self.stop, _RETRY_SECONDS):
                    raise UploadStopped(str(error)) from error

    def _attempt(self, may_hold: bool) -> RunLease | None:
        if self._keeps_apart:
            self._leave_other_folder()
        folder = self._home_folder()
        registry = registry_for(folder)
        _set_aside_if_unreadable(registry, self._reporter)
        lease = None
        try:
            with acquire.editing_unless_busy(folder, registry) as runs:
                # While there is a holder, that gives other streams their runs.
                if not any(run_lease.is_leased(registry, run.id) for run in runs):
                    own = [stream.name for stream in self._streams]
                    run_choice.assign_new_streams(folder, registry, runs, but=own)
                if (record := self._choose(folder, registry, runs)) is None:
                    return None
                self._home = Home(folder, registry, record)
                if may_hold and self._may_hold(self._home):
                    lease = RunLease(folder, registry, self._home.record, self._reporter)
        except OSError:
            if lease:
                lease.release()
            self.release()
            raise
        return lease

    def _home_folder(self) -> LogFolder:
        """Return the folder that keeps the run. It is another if that has the run of this id."""
        if self._home and not self._keeps_apart:
            return self._home.folder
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
            folder.path.mkdir(parents=True, exist_ok=True)
            run_choice.note_home(folder.path, self._first.name, other)
            return open_folder(other, folder.machine)
        return folder

    def _leave_other_folder(self) -> None:
        home = self._home
        note = formats.home_path(self._folder.path, self._first.name)
        if home and note.exists():
            with home.registry.editing() as runs:
                for run in runs:
                    for stream in self._streams:
                        run.streams.remove(os.path.relpath(stream, home.folder.path))
            note.unlink()

    def _choose(
        self, folder: LogFolder, registry: Registry, runs: list[RunRecord]
    ) -> RunRecord | None:
        """A stream keeps the run that it has, unless the program has asked for another."""
        names = [os.path.relpath(stream, folder.path) for stream in self._streams]
        run = self._run_with_our_stream(folder, runs)
        is_taken = run and self._keeps_apart and self._is_used_by_others(registry, run.id)
        if run is None or is_taken or (self._home is None and self._contradicts(run)):
            self.release()
            writer = LiveWriter(self._keeps_apart)
            earlier_runs = list(runs)
            self._journal.look()
            moment = run_choice.moment_for(self._journal, folder.machine.uptime())
            if self.must_decide and moment is Moment.EARLY:
                moment = Moment.AT_START
            chooser = run_choice.RunChooser(folder, registry, runs)
            choice = chooser.assign(names[0], self._journal, moment, writer, self._asked)
            if choice is None:
                return None
            run = choice.run
            self._reporter.debug(
                f"stream {names[0]} in {folder} goes to run {run.id}: {choice.reason}"
            )
            if line := _line_about(choice, earlier_runs, self._settings):
                self._reporter.say(line)
        for other in runs:
            for name in names if other is not run else ():
                other.streams.remove(name)
        run.streams.add(names)
        return run

    def _contradicts(self, run: RunRecord) -> bool:
        settings = self._settings
        is_other_id = self._asked is not None and settings.run_id not in (None, run.id)
        return is_other_id or not run.address.is_in(settings.project, settings.entity)

    def _run_with_our_stream(self, folder: LogFolder, runs: list[RunRecord]) -> RunRecord | None:
        names = {os.path.relpath(path, folder.path) for path in self._streams}
        own_runs = [run for run in runs if run.key != OTHER_PROJECT_KEY]
        return next((run for run in own_runs if names.intersection(run.streams.active)), None)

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
        if run_lease.is_pinned(home.registry, home.record.id):
            return False
        self._pin = Lease(home.registry.folder, path)
        return True


def withdraw(stream: OwnStream, home: LogFolder) -> None:
    """Take a stream out of the runs of a folder, since it moves on with all its points.

    Raises OSError or UnreadableRegistry.
    """
    registry = registry_for(home)
    if registry.path.exists():
        with registry.editing() as runs:
            for run in runs:
                run.streams.remove(os.path.relpath(stream.path, home.path))
                if not run.streams.active:
                    run.without_journal.exit_code = 0


def line_about_second_run(run_id: str) -> str:
    return f"another writer is live, so this one has its own W&B run, {run_id}"


def _set_aside_if_unreadable(registry: Registry, reporter: Reporter) -> None:
    try:
        registry.read()
    except UnreadableRegistry as error:
        aside = registry.path.replace(f"{registry.path}.unreadable")
        reporter.say(f"{error}; it is now {aside.name}, and the folder's run is found anew")


def _line_about(
    choice: RunChoice, earlier_runs: list[RunRecord], settings: StreamSettings
) -> str | None:
    """Return what the user is to hear of a run that may not be the expected one."""
    run = choice.run
    has_other_id = settings.run_id not in (None, run.wandb_id, *run.copied_from)
    earlier = [r for r in earlier_runs if r.is_main and r.address.is_in(run.address.project, None)]
    if choice.nearest and choice.verdict:
        differences = choice.verdict.differences
        named = first_few(differences, _MAX_DIFFERENCES_NAMED)
        how = "is not the writer of" if NO_SETTINGS in differences else f"differs in {named} from"
        if choice.verdict.decision is Decision.STARTS_OVER:
            how = f"starts over, and {how}"
        return (
            f"this job gets a new W&B run, {run.id}, since it {how} run {choice.nearest.wandb_id}."
            " To continue a run all the same, set WANDB_RESUME=allow"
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
            f" run {earlier[-1].wandb_id} next time, build the writer first, or set WANDB_RUN_ID"
        )
    return None
