"""Gets a folder's run ready for the program's `wandb.init`, which is about to resume it."""

import secrets
import time
from typing import NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._folder import formats
from tbshim._folder.leases import Lease
from tbshim._folder.locations import open_folder
from tbshim._folder.log_folder import LogFolder
from tbshim._upload import acquire, claim, run_choice, run_lease
from tbshim._upload.notes import Notes
from tbshim._upload.registry import Registry, registry_for
from tbshim._upload.run_record import RunRecord

# A sync, or the standby of the job before, may be uploading the rest of the run.
_WAIT_SECONDS = 60


class WantedRun(NamedTuple):
    """What a `wandb.init` says of its run. None stands for any."""

    run_id: str | None
    project: str | None
    entity: str | None
    name: str | None


class EarlyClaim(NamedTuple):
    """A run that no other process is uploading to, and that none will take."""

    record: RunRecord
    registry: Registry
    was_live: bool  # another process has handed it over
    notes: Notes

    def release(self) -> None:
        """Call it unless a writer is about to join the run."""
        if pin := claim.early_pins.pop(self.registry.pin_path(self.record.id), None):
            pin.release()


def claim_early(folder: LogFolder, wanted: WantedRun, reporter: Reporter) -> EarlyClaim | None:
    """Return the run, or None if there is none or another process needs it.

    Raises OSError if the folder does not answer in time, and what `Registry` raises.
    """
    home = acquire.within_deadline(
        folder, lambda: _folder_with_runs(folder, wanted), lambda _: None
    )
    if home is None:
        return None
    stop = Flag()
    try:
        return acquire.within_deadline(
            home, lambda: _claim(home, wanted, stop, reporter), _release, _WAIT_SECONDS
        )
    finally:
        stop.set()


def _folder_with_runs(folder: LogFolder, wanted: WantedRun) -> LogFolder | None:
    if wanted.run_id and (home := run_choice.home_of_live_run(folder, wanted._asdict())):
        return open_folder(home)
    if folder.read(formats.REGISTRY) or formats.streams_in(folder.path):
        return folder
    return None


def _claim(
    folder: LogFolder, wanted: WantedRun, stop: Flag, reporter: Reporter
) -> EarlyClaim | None:
    acquire.retry_while_busy(
        lambda: acquire.bring_up_to_date(folder, reporter), folder, stop, reporter
    )
    registry = registry_for(folder)
    early = acquire.retry_while_busy(lambda: _pin(folder, registry, wanted), folder, stop, reporter)
    deadline = time.monotonic() + claim.HAND_OVER_SECONDS
    while early and run_lease.is_leased(registry, early.record.id):
        is_finishing = run_lease.is_finishing_elsewhere(registry, early.record.id)
        if stop.wait(folder.poll_seconds) or (time.monotonic() > deadline and not is_finishing):
            early.release()
            return None
    return early and early._replace(notes=registry.notes_of(early.record))


def _pin(folder: LogFolder, registry: Registry, wanted: WantedRun) -> EarlyClaim | None:
    with acquire.editing_unless_busy(folder, registry) as runs:
        run_choice.assign_new_streams(folder, registry, runs)
        if wanted.run_id:
            run = next((run for run in runs if run.id == wanted.run_id), None)
        else:
            run = run_choice.run_to_continue(runs, wanted.project, wanted.entity, wanted.name)
        if run and not wanted.run_id:  # the writer's stream has no name yet, and any other will do
            run = run_choice.fork_if_copy(registry, runs, run, secrets.token_hex(8), str(folder))
        if run is None or run.address.is_shared or run_lease.is_pinned(registry, run.id):
            return None
        was_live = run_lease.is_leased(registry, run.id)
        if folder.can_be_shared:
            path = registry.pin_path(run.id)
            claim.early_pins[path] = Lease(registry.folder, path)
        elif was_live:
            return None
        return EarlyClaim(run, registry, was_live, Notes())


def _release(early: EarlyClaim | None) -> None:
    if early:
        early.release()
