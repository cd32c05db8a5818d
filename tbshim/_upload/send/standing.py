"""How a run stands against its folder, for a process that does not hold its lease."""

import contextlib
import dataclasses
from collections.abc import Callable

from tbshim._base.reporter import SilentReporter
from tbshim._base.threads.worker import Flag
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._settings.defaults import server_lag
from tbshim._upload.choose import acquire
from tbshim._upload.protocols import Client, Server, ServerUnreachable
from tbshim._upload.read.discovery import event_files_of
from tbshim._upload.read.reader import has_unread_positions
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.send.resume import Finding, Patience, catch_up, seconds_on_their_way
from tbshim._upload.state import run_lease
from tbshim._upload.state.notes import Checkpoint, Instant, NoteFiles, Notes, RunState
from tbshim._upload.state.registry import Registry, UnreadableRegistry
from tbshim._upload.state.run_record import RunRecord

# A few writes, or requests to an object store. If they fail, the next uploader asks W&B again.
_SAVE_SECONDS = 5


def confirm(
    registry: Registry,
    record: RunRecord,
    notes: Notes,
    server: Server,
    patience: Patience,
    gives_up: bool = True,
) -> Finding:
    """Find out what a run has, and note that unless an uploader has come meanwhile.

    If it `gives_up` on the rows that have not turned up in time, the next uploader does not wait
    for them again. Raises ServerUnreachable.
    """
    finding = catch_up(registry.history_of(record, server), notes, patience)
    is_at_rest = finding.is_settled and (finding.has_all_handed or gives_up)
    if finding.exists and not finding.problem and (is_at_rest or notes.handed):
        state = dataclasses.replace(notes.state or RunState())
        state.confirm(finding.checkpoint, patience.machine.time())
        confirmed = Notes(state, None if is_at_rest else notes.handed, notes.exported)
        _replace_notes(registry, record, notes, confirmed)
    return finding


def wait_for_last_rows(
    registry: Registry, record: RunRecord, open_client: Callable[[], Client], stop: Flag
) -> None:
    """Wait for the rows that an uploader has left on their way, and that has just gone."""
    machine = registry.folder.machine
    notes = _note_death(registry, record)
    if not (notes.handed and notes.handed.is_last):
        machine.wait(stop, seconds_on_their_way(notes, server_lag(), machine))
    elif open_client().mode() == "online":  # the program has left the end of its run to wandb
        with contextlib.suppress(ServerUnreachable):
            confirm(registry, record, notes, open_client().server(), Patience.until(stop, machine))


def _note_death(registry: Registry, record: RunRecord) -> Notes:
    """Spare others the doubt of how long the uploader has lived."""
    notes = registry.notes_of(record)
    if notes.handed is None or notes.handed.is_dead or notes.handed.is_last:
        return notes
    now = Instant.now(registry.folder.machine)
    handed = dataclasses.replace(notes.handed, alive_at=now, is_dead=True)
    _replace_notes(registry, record, notes, dataclasses.replace(notes, handed=handed))
    return dataclasses.replace(notes, handed=handed)


def is_ended_with_all(streams: RunStreams, notes: Notes, rows: Checkpoint) -> bool:
    """Return whether a run that has these rows was ended with all that its streams hold now."""
    if notes.state is None or notes.state.ending != streams.ending():
        return False
    return not has_unread_positions(streams, streams.covered_by(rows, notes))


def has_ended_whole(folder: LogFolder, registry: Registry, record: RunRecord) -> bool:
    """Return whether an uploader has handed over all that the folder has, and ended the run."""
    notes = registry.notes_of(record)
    if notes.state is None or notes.state.ending is None:
        return False
    streams = RunStreams(
        folder, record, SilentReporter(), lambda problem: None, state_folder=registry.folder.path
    )
    streams.find(event_files_of(folder.path))
    return is_ended_with_all(streams, notes, notes.furthest)


def _replace_notes(registry: Registry, record: RunRecord, old: Notes, new: Notes) -> None:
    def replace() -> None:
        with registry.editing() as runs:
            is_free = record.id in (run.id for run in runs) and not run_lease.is_leased(
                registry, record.id
            )
            if is_free and registry.notes_of(record) == old:
                NoteFiles(registry.folder, record.id).save(new)

    if new != old:
        with contextlib.suppress(OSError, UnreadableRegistry):
            acquire.within_deadline(registry.folder, replace, lambda _: None, _SAVE_SECONDS)
