"""Looks for what other writers add to a folder, on behalf of the process that holds its run."""

import contextlib
import fnmatch
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tbshim._base.worker import Flag
from tbshim._folder import formats, leases
from tbshim._folder.disk import ignore_error
from tbshim._folder.encoder import writer_of_file
from tbshim._folder.leases import LeaseState
from tbshim._upload import run_choice
from tbshim._upload.discovery import event_files_of
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_record import assigned_streams

# Often enough for a program that waits for a hand-over, and little for a shared file system.
LOOK_SECONDS = 2
_STREAM_FILES = ("*tfevents*", formats.JOURNALS, "tbshim-*.stream.lease")


class _Listing(NamedTuple):
    """What one look has seen."""

    files: set[str]  # of streams
    subfolders: set[str]
    sizes: dict[Path, int]  # of the files that have no run yet, since they hold no points


class FolderWatch:
    """Lists the folder on the disk's executor, and gives new streams their runs.

    `tag_settings` are for event files that have no journal. `on_pin` is called while any process
    has pinned the run.
    """

    def __init__(
        self, lease: RunLease, tag_settings: dict[str, object], on_pin: Callable[[], None]
    ) -> None:
        self.event_files: list[str] | None = None  # None until the first look is done
        self.changes = 0  # grows whenever the run may have another stream or file
        self._lease = lease
        self._path = lease.folder.path
        self._tag_settings = tag_settings
        self._on_pin = on_pin
        self._queue = lease.folder.machine.queue("looking for new files", ignore_error)
        self._is_running = True
        self._last: _Listing | None = None
        self._new_subfolders: set[str] = set()
        self._without_run: list[Path] = []
        self._registry_time: int | None = None
        if lease.folder.can_be_shared:
            self._queue.put_later(LOOK_SECONDS, self._look_again_and_again)

    def look_now(self) -> Flag:
        """Look at everything, whether or not it seems changed. The flag is set afterwards."""
        return self._queue.put(lambda: self._look(is_thorough=True))

    def stop(self) -> None:
        self._is_running = False

    def _look_again_and_again(self) -> None:
        try:
            self._look(is_thorough=False)
        finally:
            if self._is_running:
                self._queue.put_later(LOOK_SECONDS, self._look_again_and_again)

    def _look(self, is_thorough: bool) -> None:
        if not self._is_running:
            return
        with os.scandir(self._path) as scan:
            entries = {entry.name: entry for entry in scan}
        listing = _Listing(
            files={name for glob in _STREAM_FILES for name in fnmatch.filter(entries, glob)},
            subfolders={name for name, entry in entries.items() if entry.is_dir()},
            sizes=self._sizes(),
        )
        registry = self._lease.registry
        pin = registry.pin_path(self._lease.record.id)
        if pin.name in entries and leases.state_of(pin) is LeaseState.LIVE:
            self._on_pin()
        if is_thorough or listing != self._last or self._new_subfolders:
            self._take_new_files(listing, is_thorough)
        if formats.REGISTRY in entries:
            registry_time = entries[formats.REGISTRY].stat().st_mtime_ns
            if is_thorough or registry_time != self._registry_time:
                self._take_stored_streams()
                self._registry_time = registry_time

    def _take_new_files(self, listing: _Listing, is_thorough: bool) -> None:
        """A folder may also hold checkpoints, so only sub-folders that matter are searched."""
        only = None
        new_subfolders = set()
        if self._last and self.event_files is not None:
            new_subfolders = listing.subfolders - self._last.subfolders
        if self._last and self.event_files is not None and not is_thorough:
            only = {file.partition("/")[0] for file in self.event_files}
            only |= new_subfolders | self._new_subfolders  # its first file may come a moment later
        event_files = event_files_of(self._path, only)
        self._assign(event_files)
        self.event_files = event_files
        self._new_subfolders = new_subfolders
        self._last = listing
        self.changes += 1

    def _assign(self, event_files: list[str]) -> None:
        lease = self._lease
        record = lease.record
        runs = [run for run in lease.registry.read() if run.id != record.id] + [record]
        assigned = set(assigned_streams(runs))
        journals = [name for name in formats.streams_in(self._path) if name not in assigned]
        # A tbshim writer's file comes before its journal, which is what counts.
        foreign_files = [file for file in event_files if not writer_of_file(file)]
        self._without_run = [formats.journal_path(self._path, name) for name in journals]
        self._without_run += [self._path / file for file in foreign_files if file not in assigned]
        if journals:
            with lease.registry.editing() as stored:
                run_choice.assign_new_streams(lease.folder, lease.registry, stored)
            lease.take_in_stored_streams()
        if record.is_main and (
            bare := run_choice.new_bare_streams(self._path, runs, foreign_files)
        ):
            if not record.streams.marks:
                vars(record.without_journal).update(self._tag_settings)
            lease.add_streams(bare)
            lease.save()

    def _take_stored_streams(self) -> None:
        streams = self._lease.record.streams
        before = list(streams.active)
        self._lease.take_in_stored_streams()
        if streams.active != before:
            self.changes += 1

    def _sizes(self) -> dict[Path, int]:
        sizes = {}
        for path in self._without_run:
            with contextlib.suppress(OSError):
                sizes[path] = path.stat().st_size
        return sizes
