"""The lease on a run: the sole right to upload to it, and to change its stored state."""

import contextlib
import copy
import os
import secrets
import threading
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tbshim._base.reporter import Reporter, report_background_error
from tbshim._folder import formats, leases, state_file
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.log_folder import LogFolder, state_home
from tbshim._folder.machine import Machine, create_shared
from tbshim._folder.state_file import RecordFile
from tbshim._rows.source_ranges import SentRanges
from tbshim._runs.registry import Registry, UnreadableRegistry
from tbshim._runs.run_record import RunRecord
from tbshim._runs.upload_state import Timestamp, UploadStateFiles, UploadStateWriter

# Notes, in the user's state folder, of the log folder that keeps each unfinished run.
#
# Two uploaders would overwrite each other's rows, and folders that name one run id share no lease.
# So a job that names such a run joins it in that folder, whose last uploader may still be at work.


def live_run_file(run_id: str) -> Path:
    return state_home() / "live" / run_id


def register_live_run(note: Path, folder: LogFolder) -> None:
    """Note that a folder keeps a run. Raises OSError."""
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_bytes(os.fsencode(folder.location()))


def unregister_live_folder(note: Path, folder: LogFolder) -> None:
    """Remove a note, if it names this folder."""
    with contextlib.suppress(OSError):
        if note.read_bytes() == os.fsencode(folder.location()):
            note.unlink()


def other_folder_of_run(run_id: str, folder: LogFolder) -> Path | None:
    """Return another folder that keeps this run, if the run has not been ended there."""
    with contextlib.suppress(OSError, ValueError):
        home = Path(os.fsdecode(live_run_file(run_id).read_bytes()))
        if folder.is_distinct_from(LogFolder(home)):
            return home
    return None


def is_uploaded_from(home: Path, run_id: str) -> bool:
    """Return whether some process is uploading to a run from a folder, or is about to."""
    paths = formats.run_lease_path(home, run_id), formats.leader_request_path(home, run_id)
    return any(leases.state_of(path) is not LeaseState.FREE for path in paths)


# The sole right to upload to a run, and with it the right to change its record and notes.

# A write takes milliseconds. A disk that needs this long is hanging, and W&B goes on without it.
_SAVE_SECONDS = 2

# wandb takes a run id once in a process, whatever the folder.
_ids_in_use: dict[str, Machine] = {}


class RunLease:
    """Holds a run's lease until `release`. Create it while holding the registry lock.

    `folder` is the log folder. A command has no `writer_file`, so one is made for the time being.
    The constructor may raise OSError.
    """

    def __init__(
        self,
        folder: LogFolder,
        registry: Registry,
        record: RunRecord,
        reporter: Reporter,
        state: LeaseState = LeaseState.LIVE,
        writer_file: Path | None = None,
    ) -> None:
        self._is_file_temporary = writer_file is None
        self._writer_file = writer_file or formats.writer_file(
            registry.folder.path, secrets.token_hex(4)
        )
        self.folder = folder
        self.registry = registry
        self.record = record
        self.upload_state = registry.upload_state_of(record)  # as the last leader has left them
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
        if (in_flight := self.upload_state.in_flight) and silent and not in_flight.is_last:
            now = Timestamp.now(folder.machine)
            in_flight.alive_at = now._replace(uptime=now.uptime - silent, time=now.time - silent)
            in_flight.is_dead = True

    def save(self) -> None:
        """Store the record as it is now. If the disk fails, the next call makes up for it."""
        self._save_in_place_of(self.record.id)

    def change_id(self, run_id: str) -> None:
        """Give the record to another run, with notes and a lease of its own, and store it."""
        old_id = self.record.id
        self.release()
        self.record.id = run_id
        with state_file.locked(self.registry.folder.path):
            self._take(self._lease.state)
        self._save_in_place_of(old_id)

    def add_streams(self, streams: list[str]) -> None:
        """Add to the record's streams. Any thread may call it."""
        with self._merging:
            self.record.streams.add(streams)

    def merge_stored_streams(self) -> None:
        """Learn of the streams that others have given the run, or taken from it.

        Raises OSError or UnreadableRegistry.
        """
        with self._storing:
            if not self.is_folder_gone():
                self._merge_streams(self.registry.read(), self.record.id)

    def mark_finishing(self) -> None:
        """From now on, other writers wait for the lease, and do not count on this leader."""
        self._lease.change_state(LeaseState.FINISHING)

    def unregister_live_run(self) -> None:
        """Let a job in another folder that names this run keep it there from now on."""
        note = live_run_file(self.record.id)
        withdrawal = self._announcements.put(lambda: unregister_live_folder(note, self.folder))
        withdrawal.wait(_SAVE_SECONDS)

    def is_lost(self) -> bool:
        """Return whether another process has taken this one for dead, and the run over."""
        return self._lease.is_lost()

    def is_folder_gone(self) -> bool:
        """Return whether its user has removed the folder. Another may have its path by now."""
        return not self._writer_file.exists()

    def release(self) -> None:
        self._is_released = True
        self.state_writer.close()
        self._lease.release(before=self._move_upload_state)
        if self._is_file_temporary:
            with contextlib.suppress(OSError):
                self.registry.folder.delete(self._writer_file)
        _ids_in_use.pop(self.record.id, None)

    def _take(self, state: LeaseState) -> None:
        run_id = self.record.id
        state_folder = self.registry.folder
        self.state_files = UploadStateFiles(state_folder, run_id)
        if self._is_file_temporary:
            create_shared(self._writer_file)
        self._move_upload_state()
        self._lease = Lease(
            state_folder, self.registry.lease_path(run_id), self._writer_file, state
        )
        self.state_writer = UploadStateWriter(
            state_folder,
            self._writer_file,
            self.state_files.paths,
            self._lease.is_lost,
            self._reporter,
        )
        self._is_released = False
        _ids_in_use[run_id] = self.folder.machine
        if state is LeaseState.LIVE and state_folder is self.folder and self.folder.can_be_shared:
            note = live_run_file(run_id)
            self._announcements.put(lambda: register_live_run(note, self.folder))

    def _move_upload_state(self) -> None:
        self.state_files.collect()
        own_file = RecordFile(self._writer_file, self.folder.machine)
        if stale := {path.name for path in self.state_files.paths}.intersection(own_file.names()):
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
                    _put(msgspec.structs.replace(self.record, streams=streams), runs, stored_id)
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
            streams.fingerprints = stored.fingerprints | streams.fingerprints
            self._stored_streams = set(stored.active)


def _put(record: RunRecord, runs: list[RunRecord], stored_id: str) -> None:
    ids = [run.id for run in runs]
    if stored_id in ids:
        runs[ids.index(stored_id)] = record
    else:
        runs.append(record)


def run_lease_state(registry: Registry, run_id: str) -> LeaseState:
    """Return who is uploading to a run."""
    if run_id in _ids_in_use:
        return LeaseState.LIVE
    return leases.state_of(registry.lease_path(run_id))


def is_leased(registry: Registry, run_id: str) -> bool:
    return run_lease_state(registry, run_id) is not LeaseState.FREE


def is_lead_requested(registry: Registry, run_id: str) -> bool:
    """Return whether some process needs the run for itself. See `WriterClaim`."""
    return leases.state_of(registry.leader_request_path(run_id)) is not LeaseState.FREE


def is_busy(registry: Registry, run_id: str) -> bool:
    return is_leased(registry, run_id) or is_lead_requested(registry, run_id)


os.register_at_fork(after_in_child=_ids_in_use.clear)


# The note by which a sync finds an offline part of a run that the script has held.

_FILES = "tbshim-*.part.json"


@dataclass
class OfflinePartRecord:
    """Where wandb writes one offline start of a run, and which of our rows go into it."""

    path: str
    from_folder: str  # the same, relative to the log folder
    time: float
    streams: list[str]  # of the script's writers, by the names that stamps use
    ends: dict[str, int]  # by stream: the part has no position before this one


def save_offline_part(lease: RunLease, part: Path, streams: list[str], sent: SentRanges) -> None:
    """Store the note. `sent` is all that the uploader takes the run to have already."""
    folder = lease.folder.path
    ends = {stream: sent.end_of(stream) for stream in sent.ranges}
    now = lease.folder.machine.time()
    start = OfflinePartRecord(str(part), os.path.relpath(part, folder), now, streams, ends)
    path = folder / _FILES.replace("*", part.name)
    lease.state_writer.put(path, formats.encode(start), is_durable=True)


def offline_parts_in(folder: Path) -> list[OfflinePartRecord]:
    """Return a log folder's notes, oldest first."""
    starts = []
    for path in state_file.find(folder, _FILES):
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            starts.append(formats.decode(state_file.read(path) or b"", OfflinePartRecord))
    return sorted(starts, key=lambda start: start.time)
