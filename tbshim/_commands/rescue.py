"""What the standby does once its trainer has died: it uploads the rest, and ends the runs."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tbshim._base.settings import server_lag
from tbshim._base.worker import Flag
from tbshim._commands.run_upload import Outcome, RunUpload, UploadPlan
from tbshim._commands.standby_log import StandbyReporter
from tbshim._commands.survey import FOLDER_ERRORS, RunFolder, run_folder_at, survey
from tbshim._folder import formats, leases
from tbshim._folder.locations import open_folder
from tbshim._upload import acquire, run_lease, standing
from tbshim._upload.client import Access, ServerUnreachable
from tbshim._upload.registry import Registry, registry_for
from tbshim._upload.resume import Patience, seconds_on_their_way
from tbshim._upload.run_record import REPLACED_KEY, RunRecord
from tbshim._upload.standby_messages import WriterInfo
from tbshim._upload.uploader import StopSignals


class _Rescue(NamedTuple):
    """An upload that has been opened, and its outcome."""

    upload: RunUpload
    outcome: Outcome


def rescue(writers: dict[str, WriterInfo]) -> None:
    """Finish the runs of these writers, unless a restart or a sync has got there first."""
    # All streams are given their runs first, since two writers may share one.
    folders = {writer_id: _folders_of(info) for writer_id, info in writers.items()}
    plan = UploadPlan(StopSignals(), wait_out_outages=True)
    plan.signals.shutdown.set()
    rescues: list[_Rescue] = []
    for writer_id, info in writers.items():
        reporter = StandbyReporter(info)
        reporter.debug(f"the trainer has died, and writer {writer_id} was not closed")
        os.environ.update(info.environment)
        open_access = functools.cache(functools.partial(_open_access, info, reporter))
        for run_folder in folders[writer_id]:
            with Outcome(run_folder, reporter).catching_errors():
                rescues += _open_runs(writer_id, run_folder, open_access, plan, reporter)
    with ThreadPoolExecutor(len(rescues) or 1) as pool:
        list(pool.map(_finish, rescues))
    for info in writers.values():
        acquire.upload_leftovers(open_folder(info.folder))


def _folders_of(info: WriterInfo) -> list[RunFolder]:
    """Return a writer's folder and any other that keeps its run, with all streams assigned."""
    root = open_folder(info.folder)
    found = {root.path: run_folder_at(root.path, root, [])}  # even without event files
    for run_folder in survey(root):
        is_below = root.path in run_folder.folder.path.parents
        if run_folder.streams_elsewhere or not is_below:
            found[run_folder.folder.path] = run_folder
    for run_folder in found.values():
        # An error is reported when the folder is opened again.
        with contextlib.suppress(*FOLDER_ERRORS):
            registry = registry_for(run_folder.folder)
            with registry.editing() as runs:
                run_folder.assign_streams(registry, runs)
    return list(found.values())


def _open_access(info: WriterInfo, reporter: StandbyReporter) -> Access:
    """Only if there is work: the standbys of many ranks would each start a core process."""
    from tbshim._wandb.access import WandbAccess

    return WandbAccess(info.config, reporter, info.client_options)


def _open_runs(
    writer_id: str,
    run_folder: RunFolder,
    open_access: Callable[[], Access],
    plan: UploadPlan,
    reporter: StandbyReporter,
) -> list[_Rescue]:
    def is_writers(record: RunRecord) -> bool:
        writers = map(formats.writer_of_stream, record.streams.active)
        return writer_id in writers and record.key != REPLACED_KEY

    rescues = []
    registry = registry_for(run_folder.folder)
    for record in filter(is_writers, registry.read()):
        if not run_lease.is_busy(registry, record.id):
            _wait_for_last_rows(registry, record, open_access)
        # Another rank's standby may have looked at the folder before this trainer died.
        while run_lease.is_finishing_elsewhere(registry, record.id):
            time.sleep(run_folder.folder.poll_seconds)
    with registry.editing() as runs:
        leases.remove_abandoned(registry.folder, list(leases.states_in(registry.folder)))
        for record in filter(is_writers, runs):
            if run_lease.is_busy(registry, record.id):
                reporter.debug(f"run {record.id} is left to the process that has it")
            elif not standing.has_ended_whole(run_folder.folder, registry, record):
                outcome = Outcome(run_folder, reporter)
                upload = RunUpload(outcome, registry, open_access(), plan)
                with outcome.catching_errors():
                    upload.open(record)
                    rescues.append(_Rescue(upload, outcome))
    return rescues


def _wait_for_last_rows(
    registry: Registry, record: RunRecord, open_access: Callable[[], Access]
) -> None:
    """This is done without the run's lease, so that a restart need not wait for us."""
    machine = registry.folder.machine
    notes = standing.note_death(registry, record)
    if not (notes.handed and notes.handed.is_last):
        time.sleep(seconds_on_their_way(notes, server_lag(), machine))
    elif not open_access().is_offline():  # the program has left the end of its run to wandb
        with contextlib.suppress(ServerUnreachable):
            standing.confirm(
                registry, record, notes, open_access().server, Patience.until(Flag(), machine)
            )


def _finish(rescue: _Rescue) -> None:
    with rescue.outcome.catching_errors():
        rescue.upload.finish()
        rescue.upload.confirm()
