"""The lease on a run: the sole right to upload to it, and to change its stored state.

Two uploaders would overwrite each other's rows, but two log folders that name one run id share no
lease. So a file in the user's state folder names the log folder of each unfinished run, and a job
elsewhere that names the run joins it in that folder.
"""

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
from tbshim._runs.protocols import LeaseLost
from tbshim._runs.registry import Registry, UnreadableRegistry
from tbshim._runs.run_record import RunRecord
from tbshim._runs.upload_state import DISK_TIMEOUT_SECONDS, UploadState, UploadStateWriter

_OFFLINE_PART_FILES = "tbshim-*.part.json"

# The runs that this process has leased. wandb accepts a run id only once at a time in a process.
_ids_in_use: dict[str, Machine] = {}
os.register_at_fork(after_in_child=_ids_in_use.clear)


class RunLease:
    """Holds a run's lease until `release`. Create it under the registry's lock; may raise OSError.

    `folder` is the log folder. A command has no `writer_file`, and gets a temporary one.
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
        self.folder = folder
        self.registry = registry
        self.record = record
        self.upload_state = registry.upload_state_of(record)  # as of the end of the last connection
        self._reporter = reporter
        self._is_file_temporary = writer_file is None
        temporary_file = formats.writer_file(registry.folder.path, secrets.token_hex(4))
        self._writer_file = writer_file or temporary_file
        self._stored_streams = set(record.streams.active)  # as they were last read or written
        self._streams_lock = threading.Lock()
        self._registry_lock = threading.Lock()  # keeps a read from being older than the last write
        self._saves = folder.machine.queue(registry.path.name, reporter.failure)
        self._live_run_writes = folder.machine.queue("listing a live run", report_background_error)
        # If the last leader's node was lost, part of the server's lag has passed already.
        silent_seconds = leases.seconds_silent(registry.state_files(record.id).lease)
        self._acquire(state)
        in_flight = self.upload_state.in_flight
        if in_flight and silent_seconds and not in_flight.is_last:
            in_flight.set_alive_at(folder.machine, seconds_ago=silent_seconds, is_dead=True)

    def save(self, old_id: str | None = None) -> None:
        """Store the run's record, in the place of `old_id` if given. A failure is only logged."""
        stored_id = old_id or self.record.id
        self._saves.put(lambda: self._store(stored_id)).wait(DISK_TIMEOUT_SECONDS)

    def change_id(self, run_id: str) -> None:
        """Give the record another run id, with a new lease and an empty upload state."""
        old_id = self.record.id
        self.release()
        self.record.id = run_id
        self.upload_state = UploadState()
        with state_file.locked(self.registry.folder.path):
            self._acquire(self._lease.state)
        self.save(old_id)

    def add_streams(self, streams: list[str]) -> None:
        """Add streams to the record. Any thread may call it."""
        with self._streams_lock:
            self.record.streams.add(streams)

    def merge_stored_streams(self) -> None:
        """Apply other processes' changes to the run's streams. Raises what `Registry` raises."""
        with self._registry_lock:
            if not self.is_folder_gone():
                self._merge_streams(self.registry.read(), self.record.id)

    def mark_finishing(self) -> None:
        """Tell other writers to wait for the lease, since this leader may not upload for them."""
        self._lease.change_state(LeaseState.FINISHING)

    def unregister_live_run(self) -> None:
        """Let a job in another folder that names this run keep the run in that folder."""
        path = _live_run_file(self.record.id)

        def remove() -> None:
            with contextlib.suppress(OSError):
                if path.read_bytes() == os.fsencode(self.folder.location()):
                    path.unlink()

        self._live_run_writes.put(remove).wait(DISK_TIMEOUT_SECONDS)

    def raise_if_lost(self) -> None:
        """Raise LeaseLost if another process has considered this one dead, and taken the lease."""
        if self._lease.is_lost():
            raise LeaseLost("another process took the run over while this one was paused")

    def is_folder_gone(self) -> bool:
        """Return whether the user has removed the log folder. A new one may have its path."""
        return not self._writer_file.exists()

    def release(self) -> None:
        self._is_released = True
        self.state_writer.close()
        self._lease.release(before=self._move_upload_state)
        if self._is_file_temporary:
            with contextlib.suppress(OSError):
                self.registry.folder.delete(self._writer_file)
        _ids_in_use.pop(self.record.id, None)

    def _acquire(self, state: LeaseState) -> None:
        """Take the lease for the record's current id."""
        run_id, state_folder = self.record.id, self.registry.folder
        files = self._state_files = self.registry.state_files(run_id)
        if self._is_file_temporary:
            create_shared(self._writer_file)
        self._move_upload_state()
        lease = self._lease = Lease(state_folder, files.lease, self._writer_file, state)
        self.state_writer = UploadStateWriter(files, self._writer_file, lease, self._reporter)
        self._is_released = False
        _ids_in_use[run_id] = self.folder.machine
        if state is LeaseState.LIVE and state_folder is self.folder and self.folder.can_be_shared:
            path = _live_run_file(run_id)
            self._live_run_writes.put(lambda: self._register_live_run(path))

    def _register_live_run(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(self.folder.location()))

    def _move_upload_state(self) -> None:
        """Move the upload state to the folder's state file, and delete our writer file's copy."""
        self._state_files.move_to_state_file()
        file = RecordFile(self._writer_file, self.folder.machine)
        if stale := {path.name for path in self._state_files.paths}.intersection(file.names()):
            file.write(dict.fromkeys(stale), is_durable=False)

    def _store(self, stored_id: str) -> None:
        """Write the record to the registry, replacing the entry with the id `stored_id`."""
        if self.is_folder_gone():
            return
        try:
            with self._registry_lock:
                with self.registry.editing() as runs:
                    if self._is_released and is_leased(self.registry, stored_id):
                        return  # the record belongs to another uploader now
                    self._merge_streams(runs, stored_id)
                    streams = copy.copy(self.record.streams)  # its lists are replaced, not changed
                    record = msgspec.structs.replace(self.record, streams=streams)
                    ids = [run.id for run in runs]
                    if stored_id in ids:
                        runs[ids.index(stored_id)] = record
                    else:
                        runs.append(record)
                self._stored_streams = set(streams.active)
        except FileNotFoundError:
            pass  # the folder is being removed
        except (OSError, UnreadableRegistry) as error:
            self._reporter.failure(f"cannot update {self.registry.path}", error)

    def _merge_streams(self, runs: list[RunRecord], stored_id: str) -> None:
        """Add the streams that others have added to the stored run, and remove those they moved."""
        streams = self.record.streams
        stored = next((run.streams for run in runs if run.id == stored_id), None)
        if stored is None:
            return
        with self._streams_lock:
            streams.add([name for name in stored.active if name not in self._stored_streams])
            for name in self._stored_streams.difference(stored.active):
                streams.remove(name)
            streams.launch, streams.ranks = stored.launch, stored.ranks
            streams.undecided = stored.undecided
            streams.fingerprints = stored.fingerprints | streams.fingerprints
            self._stored_streams = set(stored.active)


def run_lease_state(registry: Registry, run_id: str) -> LeaseState:
    if run_id in _ids_in_use:
        return LeaseState.LIVE
    return leases.state_of(formats.run_lease_path(registry.folder.path, run_id))


def is_leased(registry: Registry, run_id: str) -> bool:
    return run_lease_state(registry, run_id) is not LeaseState.FREE


def is_lead_requested(registry: Registry, run_id: str) -> bool:
    """Return whether some process has asked to be the run's leader. See `WriterClaim`."""
    return leases.state_of(registry.leader_request_path(run_id)) is not LeaseState.FREE


def is_busy(registry: Registry, run_id: str) -> bool:
    return is_leased(registry, run_id) or is_lead_requested(registry, run_id)


def is_uploaded_from(home: Path, run_id: str) -> bool:
    """Return whether some process is uploading to a run from a folder, or is about to."""
    paths = formats.run_lease_path(home, run_id), formats.leader_request_path(home, run_id)
    return any(leases.state_of(path) is not LeaseState.FREE for path in paths)


def other_folder_of_run(run_id: str, folder: LogFolder) -> Path | None:
    """Return another folder that keeps this run, if the run has not been ended there."""
    with contextlib.suppress(OSError, ValueError):
        home = Path(os.fsdecode(_live_run_file(run_id).read_bytes()))
        if folder.is_distinct_from(LogFolder(home)):
            return home
    return None


def _live_run_file(run_id: str) -> Path:
    return state_home() / "live" / run_id


@dataclass
class OfflinePartRecord:
    """Tells a sync where wandb has written one offline start of the script's run."""

    path: str
    from_folder: str  # the same path, relative to the log folder
    time: float
    streams: list[str]  # of the script's writers, by their names in source ranges
    ends: dict[str, int]  # by stream: the part has no position before this one


def save_offline_part(lease: RunLease, part: Path, streams: list[str], sent: SentRanges) -> None:
    """Store an `OfflinePartRecord`. `sent` is what the run is assumed to have already."""
    folder = lease.folder.path
    ends = {stream: sent.end_of(stream) for stream in sent.ranges}
    now = lease.folder.machine.time()
    record = OfflinePartRecord(str(part), os.path.relpath(part, folder), now, streams, ends)
    path = folder / _OFFLINE_PART_FILES.replace("*", part.name)
    lease.state_writer.put(path, formats.encode(record), is_durable=True)


def offline_parts_in(folder: Path) -> list[OfflinePartRecord]:
    """Return a log folder's records of offline parts, oldest first."""
    records = []
    for path in state_file.find(folder, _OFFLINE_PART_FILES):
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            records.append(formats.decode(state_file.read(path) or b"", OfflinePartRecord))
    return sorted(records, key=lambda record: record.time)
