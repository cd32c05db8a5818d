"""The sole right to upload to a run, and with it the right to change its record and ledger."""

import os
from pathlib import Path

from tbshim._base.reporter import Reporter
from tbshim._folder import leases, locks
from tbshim._folder.disk import DiskQueue
from tbshim._folder.leases import Lease, LeaseState
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.checkpoint import Checkpoint, Checkpoints
from tbshim._upload.ledger import Ledger
from tbshim._upload.registry import Registry, UnreadableRegistry
from tbshim._upload.run_record import RunRecord

# A write takes milliseconds. A disk that needs this long is hanging, and W&B goes on without it.
_SAVE_SECONDS = 2

# wandb takes a run id once in a process, whatever the folder. The values tell who has it.
_ids_in_use: dict[str, object] = {}


class RunLease:
    """Holds a run's lease until `release`. Create it while holding the registry lock.

    `folder` is the log folder. The constructor may raise OSError.
    """

    def __init__(
        self,
        folder: LogFolder,
        registry: Registry,
        record: RunRecord,
        reporter: Reporter,
        state: LeaseState = LeaseState.LIVE,
    ) -> None:
        self.folder = folder
        self.registry = registry
        self.record = record
        self._reporter = reporter
        self._streams_seen = set(record.streams.active)
        self._saves = DiskQueue(registry.path.name, reporter.failure)
        self._checkpoint_saves = DiskQueue("a checkpoint", reporter.failure)
        self._last_checkpoint = self._checkpoint_saves.put()
        self._take(state)

    def save(self) -> None:
        """Store the record as it is now. If the disk fails, the next call makes up for it."""
        self._save_in_place_of(self.record.id)

    def save_checkpoint(
        self, checkpoint: Checkpoint, journals: dict[str, Path], is_offline: bool
    ) -> None:
        """See `Checkpoints.save`. It is done in the background, and `release` waits for it."""
        checkpoints = self.checkpoints
        self._last_checkpoint = self._checkpoint_saves.put(
            lambda: checkpoints.save(checkpoint, journals, is_offline)
        )

    def change_id(self, run_id: str) -> None:
        """Give the record to another run, with a ledger and a lease of its own, and store it."""
        old_id = self.record.id
        self.release()
        self.record.id = run_id
        self._take(self._lease.state)
        self._save_in_place_of(old_id)

    def is_lost(self) -> bool:
        """Return whether another process has taken this one for dead, and the run over."""
        return self._lease.is_lost()

    def release(self) -> None:
        self._last_checkpoint.wait(_SAVE_SECONDS)
        self._is_released = True
        self.ledger.close()
        self._lease.release()
        _ids_in_use.pop(self.record.id, None)

    def _take(self, state: LeaseState) -> None:
        run_id = self.record.id
        state_folder = self.registry.folder
        self.ledger = Ledger(state_folder, self.registry.ledger_path(run_id), self._reporter)
        self._lease = Lease(state_folder, self.registry.lease_path(run_id), state)
        self.checkpoints = Checkpoints(state_folder.path, run_id, self.ledger)
        self._is_released = False
        _ids_in_use[run_id] = self

    def _save_in_place_of(self, stored_id: str) -> None:
        self._saves.put(lambda: self._store(stored_id)).wait(_SAVE_SECONDS)

    def _store(self, stored_id: str) -> None:
        try:
            with self.registry.editing() as runs:
                if self._is_released and is_leased(self.registry, stored_id):
                    return  # the record is another uploader's now
                stored = next((run for run in runs if run.id == stored_id), None)
                if stored is None:
                    runs.append(self.record)
                else:
                    self._keep_streams_added_to(stored)
                    runs[runs.index(stored)] = self.record
        except (OSError, UnreadableRegistry) as error:
            self._reporter.failure(f"cannot update {self.registry.path}", error)

    def _keep_streams_added_to(self, stored: RunRecord) -> None:
        """Another process may have given the run the stream of a writer that has W&B disabled."""
        added = [stream for stream in stored.streams.active if stream not in self._streams_seen]
        self.record.streams.add(added)
        self._streams_seen.update(self.record.streams.active)


def state_of_run(registry: Registry, run_id: str) -> LeaseState:
    """Return who is uploading to a run."""
    if run_id in _ids_in_use or locks.is_flocked(registry.ledger_path(run_id)):
        return LeaseState.LIVE
    return leases.state_of(registry.folder, registry.lease_path(run_id))


def is_leased(registry: Registry, run_id: str) -> bool:
    return state_of_run(registry, run_id) is not LeaseState.FREE


def reserve_id(run_id: str, stream: str) -> bool:
    """Keep a run id for a stream until its lease is taken. Return False if another has it."""
    return _ids_in_use.setdefault(run_id, stream) == stream


os.register_at_fork(after_in_child=_ids_in_use.clear)
