"""The sole right to upload to a run, and with it the right to change its record and notes."""

import contextlib
import copy
import dataclasses
import os
import secrets
import threading
from pathlib import Path

from tbshim._base.reporter import Reporter, report_background_error
from tbshim._folder import leases
from tbshim._folder import state as folder_state
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.storage import formats
from tbshim._folder.storage.files import create_shared
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.machine import Machine
from tbshim._folder.storage.record_file import RecordFile
from tbshim._upload.state import live_folders
from tbshim._upload.state.note_writer import NoteWriter
from tbshim._upload.state.notes import Instant, NoteFiles
from tbshim._upload.state.registry import Registry, UnreadableRegistry
from tbshim._upload.state.run_record import RunRecord

# A write takes milliseconds. A disk that needs this long is hanging, and W&B goes on without it.
_SAVE_SECONDS = 2

# wandb takes a run id once in a process, whatever the folder.
_ids_in_use: dict[str, Machine] = {}


class RunLease:
    """Holds a run's lease until `release`. Create it while holding the registry lock.

    `folder` is the log folder. A command has no `writers_file`, so one is made for the time being.
    The constructor may raise OSError.
    """

    def __init__(
        self,
        folder: LogFolder,
        registry: Registry,
        record: RunRecord,
        reporter: Reporter,
        state: LeaseState = LeaseState.LIVE,
        writers_file: Path | None = None,
    ) -> None:
        self._is_file_temporary = writers_file is None
        self._writers_file = writers_file or formats.writers_file(
            registry.folder.path, secrets.token_hex(4)
        )
        self.folder = folder
        self.registry = registry
        self.record = record
        self.notes = registry.notes_of(record)  # as the last holder has left them
        # If its node has been lost, the server's lag has been passing while that was found out.
        silent = leases.seconds_silent(registry.lease_path(record.id))
        self._reporter = reporter
        self._stored_streams = set(record.streams.active)  # as they were last read or written
        self._merging = threading.Lock()
        self._storing = threading.Lock()  # keeps a reading from being older than the last writing
        self._saves = folder.machine.queue(registry.path.name, reporter.failure)
        self._announcements = folder.machine.queue(
            "the note of a live run", report_background_error
        )
        self._take(state)
        if (handed := self.notes.handed) and silent and not handed.is_last:
            now = Instant.now(folder.machine)
            handed.alive_at = now._replace(uptime=now.uptime - silent, time=now.time - silent)
            handed.is_dead = True

    def save(self) -> None:
        """Store the record as it is now. If the disk fails, the next call makes up for it."""
        self._save_in_place_of(self.record.id)

    def change_id(self, run_id: str) -> None:
        """Give the record to another run, with notes and a lease of its own, and store it."""
        old_id = self.record.id
        self.release()
        self.record.id = run_id
        with folder_state.locked(self.registry.folder.path):
            self._take(self._lease.state)
        self._save_in_place_of(old_id)

    def add_streams(self, streams: list[str]) -> None:
        """Add to the record's streams. Any thread may call it."""
        with self._merging:
            self.record.streams.add(streams)

    def take_in_stored_streams(self) -> None:
        """Learn of the streams that others have given the run, or taken from it.

        Raises OSError or UnreadableRegistry.
        """
        with self._storing:
            if not self.is_folder_gone():
                self._merge_streams(self.registry.read(), self.record.id)

    def begin_finishing(self) -> None:
        """From now on, other writers wait for the lease, and do not count on this holder."""
        self._lease.change_state(LeaseState.FINISHING)

    def note_run_has_ended(self) -> None:
        """Let a job in another folder that names this run keep it there from now on."""
        note = live_folders.note_path(self.record.id)
        withdrawal = self._announcements.put(lambda: live_folders.withdraw(note, self.folder))
        withdrawal.wait(_SAVE_SECONDS)

    def is_lost(self) -> bool:
        """Return whether another process has taken this one for dead, and the run over."""
        return self._lease.is_lost()

    def is_folder_gone(self) -> bool:
        """Return whether its user has removed the folder. Another may have its path by now."""
        return not self._writers_file.exists()

    def release(self) -> None:
        self._is_released = True
        self.note_writer.close()
        self._lease.release(before=self._move_notes)
        if self._is_file_temporary:
            with contextlib.suppress(OSError):
                self.registry.folder.delete(self._writers_file)
        _ids_in_use.pop(self.record.id, None)

    def _take(self, state: LeaseState) -> None:
        run_id = self.record.id
        state_folder = self.registry.folder
        self.note_files = NoteFiles(state_folder, run_id)
        if self._is_file_temporary:
            create_shared(self._writers_file)
        self._move_notes()
        self._lease = Lease(
            state_folder, self.registry.lease_path(run_id), self._writers_file, state
        )
        self.note_writer = NoteWriter(
            state_folder,
            self._writers_file,
            self.note_files.paths,
            self._lease.is_lost,
            self._reporter,
        )
        self._is_released = False
        _ids_in_use[run_id] = self.folder.machine
        if state is LeaseState.LIVE and state_folder is self.folder and self.folder.can_be_shared:
            note = live_folders.note_path(run_id)
            self._announcements.put(lambda: live_folders.announce(note, self.folder))

    def _move_notes(self) -> None:
        self.note_files.collect()
        own_file = RecordFile(self._writers_file, self.folder.machine)
        if stale := {path.name for path in self.note_files.paths}.intersection(own_file.names()):
            own_file.write(dict.fromkeys(stale), is_durable=False)

    def _save_in_place_of(self, stored_id: str) -> None:
        self._saves.put(lambda: self._store(stored_id)).wait(_SAVE_SECONDS)

    def _store(self, stored_id: str) -> None:
        if self.is_folder_gone():
            return
        try:
            with self._storing:
                with self.registry.editing() as runs:
                    if self._is_released and is_leased(self.registry, stored_id):
                        return  # the record is another uploader's now
                    self._merge_streams(runs, stored_id)
                    streams = copy.copy(self.record.streams)  # its lists are replaced, not changed
                    _put(dataclasses.replace(self.record, streams=streams), runs, stored_id)
                self._stored_streams = set(streams.active)
        except FileNotFoundError:
            pass  # it is going just now
        except (OSError, UnreadableRegistry) as error:
            self._reporter.failure(f"cannot update {self.registry.path}", error)

    def _merge_streams(self, runs: list[RunRecord], stored_id: str) -> None:
        """Other writers add their streams to the stored record, and may move them on later."""
        streams = self.record.streams
        stored = next((run.streams for run in runs if run.id == stored_id), None)
        if stored is None:
            return
        with self._merging:
            streams.add([name for name in stored.active if name not in self._stored_streams])
            for name in self._stored_streams.difference(stored.active):
                streams.remove(name)
            streams.launch, streams.ranks = stored.launch, stored.ranks
            streams.undecided = stored.undecided
            streams.marks = stored.marks | streams.marks
            self._stored_streams = set(stored.active)


def _put(record: RunRecord, runs: list[RunRecord], stored_id: str) -> None:
    ids = [run.id for run in runs]
    if stored_id in ids:
        runs[ids.index(stored_id)] = record
    else:
        runs.append(record)


def state_of_run(registry: Registry, run_id: str) -> LeaseState:
    """Return who is uploading to a run."""
    if run_id in _ids_in_use:
        return LeaseState.LIVE
    return leases.state_of(registry.lease_path(run_id))


def is_leased(registry: Registry, run_id: str) -> bool:
    return state_of_run(registry, run_id) is not LeaseState.FREE


def is_pinned(registry: Registry, run_id: str) -> bool:
    """Return whether some process needs the run for itself. See `WriterClaim`."""
    return leases.state_of(registry.pin_path(run_id)) is not LeaseState.FREE


def is_busy(registry: Registry, run_id: str) -> bool:
    return is_leased(registry, run_id) or is_pinned(registry, run_id)


os.register_at_fork(after_in_child=_ids_in_use.clear)
