"""A live writer's place in its run, which other processes may be writing to as well.

One of them holds the run's lease, and uploads for all. The others are guests: they only write
files, and take the lease when it is free. A process that needs the run for itself, as for a `Run`
object, pins it. The holder then hands the lease over, and nobody else takes it.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._folder import formats
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.locations import open_folder
from tbshim._folder.log_folder import LogFolder
from tbshim._upload import acquire, run_choice, run_lease
from tbshim._upload.registry import Registry, UnreadableRegistry, registry_for
from tbshim._upload.run_choice import LiveWriter
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_record import MAIN_KEY, RunRecord
from tbshim._upload.standing import has_ended_whole

# A holder looks every 2 s. One that has not begun to hand over by now is stuck, or cannot.
HAND_OVER_SECONDS = 10

# wandb takes a run id once in a process. By id: the folder of the writers that have it.
_reserved_ids: dict[str, Path] = {}
# By path: the pins that were taken for a `wandb.init`, until its writer comes for them.
early_pins: dict[Path, Lease] = {}


@dataclass
class _Place:
    """Where a run is kept, and its record as it was last seen."""

    folder: LogFolder
    registry: Registry
    record: RunRecord


class WriterClaim:
    """The claim of a process's writers to one run. One thread calls it at a time.

    `folder`, `stream` and `settings` are the first writer's. Methods that wait raise UploadStopped
    once `stop` is set. Any may raise NewerFormat.
    """

    def __init__(
        self,
        folder: LogFolder,
        stream: str,
        settings: Mapping[str, Any],
        stop: Flag,
        reporter: Reporter,
    ) -> None:
        self.needs_run = False
        self.has_joined_live_run = False
        self._folder = folder
        self._stream = stream
        self._settings = dict(settings)
        self._stop = stop
        self._reporter = reporter
        self._streams = [folder.path / stream]  # of all the writers
        self._removed: list[Path] = []
        self._place: _Place | None = None
        self._pin: Lease | None = None
        self._keeps_apart = not folder.can_be_shared
        self._reserved: set[str] = set()

    @property
    def record(self) -> RunRecord | None:
        """The run's record, as it was at the last attempt."""
        if self._place is None:
            return None
        return self._place.record

    @property
    def has_pin(self) -> bool:
        return self._pin is not None

    def add_stream(self, folder: Path, stream: str) -> None:
        """The next attempt puts it in the run's record."""
        self._streams.append(folder / stream)

    def remove_stream(self, folder: Path, stream: str) -> None:
        self._streams.remove(folder / stream)
        self._removed.append(folder / stream)

    def try_to_hold(self) -> RunLease | None:
        """Choose the run if that has not been done. Return its lease, or None for a guest.

        With `needs_run` there is always a lease: of a run of its own, if that cannot be helped.
        If the disk fails or hangs, the lease is taken in a temporary folder, so that W&B still
        gets the points.
        """
        folder = self._folder
        acquire.retry_while_busy(
            lambda: acquire.bring_up_to_date(folder, self._reporter),
            folder,
            self._stop,
            self._reporter,
        )
        deadline = None
        while True:
            lease = acquire.retry_while_busy(self._attempt, folder, self._stop, self._reporter)
            if lease or not self.needs_run:
                return lease
            deadline = deadline or time.monotonic() + HAND_OVER_SECONDS
            if not self.has_pin or self._stop.wait(folder.poll_seconds):
                self._keeps_apart = True
            self._keeps_apart |= time.monotonic() > deadline

    def pin(self) -> bool:
        """Keep the run for this holder. Return False if another process has asked for it first."""
        place = self._place
        if place is None or self._pin:
            return True

        def take() -> bool:
            with place.registry.editing():
                return self._take_pin(place)

        try:
            return acquire.within_deadline(self._folder, take, undo=lambda _: None)
        except (OSError, UnreadableRegistry):  # then no other process can pin it either
            return True

    def state_of_run(self) -> LeaseState:
        """For a guest: who is uploading now. A pin counts as a holder, since it is about to be."""
        if self._place is None:
            return LeaseState.FREE
        registry = self._place.registry
        state = run_lease.state_of_run(registry, self._place.record.id)
        if state is LeaseState.FREE and run_lease.is_pinned(registry, self._place.record.id):
            return LeaseState.UNDECIDED
        return state

    def stored_record(self) -> RunRecord | None:
        """For a guest: the run's record as its holder has last stored it."""
        if place := self._place:
            with contextlib.suppress(OSError, UnreadableRegistry):
                return self._run_with_our_stream(place.folder, place.registry.read())
        return None

    def has_run_ended_whole(self) -> bool:
        """For a guest: whether the last holder has ended the run with all that the folder has."""
        record = self.stored_record()
        if self._place is None or record is None:
            return False
        return has_ended_whole(self._place.folder, self._place.registry, record)

    def leave(self) -> None:
        """For a guest: take the streams that were removed out of the run's record."""
        if place := self._place:
            with contextlib.suppress(OSError, UnreadableRegistry), place.registry.editing() as runs:
                for run in runs:
                    for stream in self._removed:
                        run.streams.remove(os.path.relpath(stream, place.folder.path))

    def release(self) -> None:
        """Give up the pin, and let other writers of this process use the run's id."""
        self._release_pin()
        while self._reserved:
            _reserved_ids.pop(self._reserved.pop(), None)

    def _attempt(self) -> RunLease | None:
        try:
            return acquire.within_deadline(self._folder, self._choose_and_lease, undo=_release)
        except OSError as error:
            self._reporter.failure("cannot store the W&B run's id in the folder yet", error)
            return self._lease_in_temporary_folder(is_disk_hung=isinstance(error, TimeoutError))

    def _choose_and_lease(self) -> RunLease | None:
        if self._keeps_apart:
            self._leave_other_folder()
        folder = self._home()
        registry = registry_for(folder)
        _set_aside_if_unreadable(registry, self._reporter)
        return self._lease_in(folder, registry)

    def _lease_in(self, folder: LogFolder, registry: Registry) -> RunLease | None:
        lease = None
        try:
            with acquire.editing_unless_busy(folder, registry) as runs:
                if not any(run_lease.is_leased(registry, run.id) for run in runs):
                    run_choice.assign_new_streams(folder, registry, runs)  # else a holder does
                self._place = _Place(folder, registry, self._choose(folder, registry, runs))
                if self._may_hold(self._place):
                    lease = RunLease(folder, registry, self._place.record, self._reporter)
        except OSError:
            _release(lease)
            self._release_pin()
            raise
        return lease

    def _lease_in_temporary_folder(self, is_disk_hung: bool) -> RunLease | None:
        """It is still the folder's run, if the folder can be read."""
        folder = self._folder
        real = Registry(folder)
        stored: list[RunRecord] = []
        if not is_disk_hung:
            with contextlib.suppress(OSError, UnreadableRegistry):
                stored = real.read()
        is_in_use = any(run.is_main and run_lease.is_leased(real, run.id) for run in stored)
        if is_in_use and not self.needs_run:
            return None
        temporary = Registry(LogFolder(Path(tempfile.mkdtemp(prefix="tbshim-")), folder.machine))
        runs = []
        if is_in_use:
            self._settings["slot"] = f"{MAIN_KEY}-2"
        elif stored:
            temporary.take_over(real)
            runs = temporary.read()
        self._place = None
        record = self._choose(temporary.folder, temporary, runs, names_from=folder)
        self._place = _Place(folder, temporary, record)
        lease = RunLease(folder, temporary, record, self._reporter)
        lease.also_store_in(real)
        return lease

    def _home(self) -> LogFolder:
        """Return the folder that keeps the run. It is another if that has the run of this id."""
        if self._place and not self._keeps_apart:
            return self._place.folder
        folder = self._folder
        run_id = self._settings.get("run_id")
        if run_id is None:
            return folder
        with contextlib.suppress(UnreadableRegistry):
            registry = registry_for(folder)
            runs = registry.read()
            homes = run_choice.assign_new_streams(folder, registry, runs).folder_of_run
            is_own_copy = any(
                run_id in run.copied_from or (run.id == run_id and registry.original_of(run))
                for run in runs
            )
            is_other_writers = _reserved_ids.get(run_id, folder.path) != folder.path
            if self._keeps_apart and "home" not in self._settings:
                return folder
            if run_id in homes:
                return open_folder(homes[run_id], folder.machine)
            if is_own_copy or is_other_writers or self._keeps_apart:
                return folder
        if home := run_choice.home_of_live_run(folder, self._settings):
            folder.path.mkdir(parents=True, exist_ok=True)
            run_choice.note_home(folder.path, self._stream, home)
            return open_folder(home, folder.machine)
        return folder

    def _leave_other_folder(self) -> None:
        place = self._place
        note = formats.home_path(self._folder.path, self._stream)
        if place and note.exists():
            with place.registry.editing() as runs:
                for run in runs:
                    for stream in self._streams:
                        run.streams.remove(os.path.relpath(stream, place.folder.path))
            note.unlink()

    def _choose(
        self,
        folder: LogFolder,
        registry: Registry,
        runs: list[RunRecord],
        names_from: LogFolder | None = None,
    ) -> RunRecord:
        base = (names_from or folder).path
        run = self._run_with_our_stream(names_from or folder, runs)
        is_taken = run and self._keeps_apart and self._is_used_by_others(registry, run.id)
        if run is None or self._place is None or is_taken:
            self._release_pin()
            name = os.path.relpath(self._folder.path / self._stream, base)
            writer = LiveWriter(self._keeps_apart, lambda run_id: self._reserve(run_id, base))
            earlier_runs = list(runs)
            run, reason = run_choice.assign_stream(
                folder, registry, runs, name, self._settings, writer
            )
            self.has_joined_live_run = run_lease.is_busy(registry, run.id)
            self._reporter.debug(f"stream {name} in {base} goes to run {run.id}: {reason}")
            _say_if_run_is_unexpected(run, earlier_runs, self._settings, self._reporter)
        for other in runs:
            for stream in (*self._removed, *self._streams):
                if other is not run or stream in self._removed:
                    other.streams.remove(os.path.relpath(stream, base))
        self._removed = []
        run.streams.add([os.path.relpath(stream, base) for stream in self._streams])
        return run

    def _run_with_our_stream(self, folder: LogFolder, runs: list[RunRecord]) -> RunRecord | None:
        names = {os.path.relpath(path, folder.path) for path in (*self._streams, *self._removed)}
        return next((run for run in runs if names.intersection(run.streams.active)), None)

    def _is_used_by_others(self, registry: Registry, run_id: str) -> bool:
        is_pinned = run_lease.is_pinned(registry, run_id) and not self.has_pin
        return is_pinned or run_lease.is_leased(registry, run_id)

    def _may_hold(self, place: _Place) -> bool:
        if self.needs_run and not self._take_pin(place):
            return False
        return not self._is_used_by_others(place.registry, place.record.id)

    def _take_pin(self, place: _Place) -> bool:
        path = place.registry.pin_path(place.record.id)
        self._pin = self._pin or early_pins.pop(path, None)
        if self._pin or not place.folder.can_be_shared:
            return True
        if run_lease.is_pinned(place.registry, place.record.id):
            return False
        self._pin = Lease(place.registry.folder, path)
        return True

    def _release_pin(self) -> None:
        if pin := self._pin:
            self._pin = None
            pin.release()

    def _reserve(self, run_id: str, folder: Path) -> bool:
        if run_id not in _reserved_ids:
            self._reserved.add(run_id)
        return _reserved_ids.setdefault(run_id, folder) == folder


def _release(lease: RunLease | None) -> None:
    if lease:
        lease.release()


def _set_aside_if_unreadable(registry: Registry, reporter: Reporter) -> None:
    try:
        registry.read()
    except UnreadableRegistry as error:
        aside = registry.path.replace(f"{registry.path}.unreadable")
        reporter.say(f"{error}; it is now {aside.name}, and the folder's run is found anew")


def _say_if_run_is_unexpected(
    run: RunRecord, earlier_runs: list[RunRecord], settings: Mapping[str, Any], reporter: Reporter
) -> None:
    has_other_id = settings.get("run_id") not in (None, run.wandb_id, *run.copied_from)
    last = run_choice.run_to_continue(earlier_runs, run.address.project, run.address.entity, None)
    if run.copied_from and not (run.address.name or run.streams.rebuilt_to):
        reporter.say(f"this folder is a copy, so it has its own W&B run, {run.id}")
    elif has_other_id or settings.get("slot", MAIN_KEY) != run.key:
        reporter.say(f"another writer is live, so this one has its own W&B run, {run.id}")
    elif last and run not in earlier_runs and settings.get("may_continue"):
        reporter.say(
            f"wandb.init came before the writer, and made a new run. To continue this folder's"
            f" run {last.wandb_id} next time, build the writer first, or set WANDB_RUN_ID"
        )


os.register_at_fork(after_in_child=_reserved_ids.clear)
os.register_at_fork(after_in_child=early_pins.clear)
