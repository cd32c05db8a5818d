"""Looks for what other writers add to a folder, on behalf of the process that holds its run."""

import contextlib
import fnmatch
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tbshim._base.reporter import report_background_error
from tbshim._base.threads.worker import Flag
from tbshim._folder import leases, state
from tbshim._folder.events.file_names import writer_of_file
from tbshim._folder.journal.finding import journals_in
from tbshim._folder.leases import LeaseState
from tbshim._folder.storage import formats
from tbshim._upload.choose import run_choice
from tbshim._upload.choose.bare_streams import give_to_earlier_jobs, new_bare_streams
from tbshim._upload.read.discovery import event_files_of
from tbshim._upload.state.registry import UnreadableRegistry
from tbshim._upload.state.run_lease import RunLease
from tbshim._upload.state.run_record import RunRecord, assigned_streams

# Often enough for a program that waits for a hand-over, and little for a shared file system.
LOOK_SECONDS = 2
_STREAM_FILES = ("*tfevents*", formats.JOURNALS)


class _Listing(NamedTuple):
    """What one look has seen."""

    files: set[str]  # of streams
    leased: set[str]  # the streams that may have a writer
    subfolders: set[str]
    sizes: dict[Path, int]  # of the files that have no run yet, since they hold no points


class FolderWatch:
    """Lists the folder in the background, and gives new streams their runs.

    `tag_settings` are for event files that have no journal. `on_pin` is called while any process
    has pinned the run. The search for event files has a queue of its own, since it may take long.
    """

    def __init__(
        self, lease: RunLease, tag_settings: dict[str, object], on_pin: Callable[[], None]
    ) -> None:
        self.event_files: list[str] = []
        self.changes = 0  # grows whenever the run may have another stream or file
        self._lease = lease
        self._path = lease.folder.path
        self._tag_settings = tag_settings
        self._on_pin = on_pin
        self._looks = lease.folder.machine.queue("looking at the folder", report_background_error)
        self._searches = lease.folder.machine.queue(
            "looking for event files", report_background_error
        )
        self._last_search = self._searches.put()
        self._is_running = True
        self._is_in_doubt = False  # about a journal's run
        self._has_files_in_doubt = False
        self._looked_at: _Listing | None = None
        self._searched: _Listing | None = None
        self._new_subfolders: set[str] = set()
        self._journals_without_run: list[Path] = []
        self._files_without_run: list[Path] = []
        self._stored_lists: bytes | None = None
        if lease.folder.can_be_shared:
            self._looks.put_later(LOOK_SECONDS, self._look_again_and_again)

    def take_new_journals(self) -> None:
        """Give the run the streams that have come, on this thread. Errors are passed over."""
        with contextlib.suppress(OSError, UnreadableRegistry):
            self._assign_journals()
            self._take_stored_streams()

    def search_now(self) -> Flag:
        """Search every sub-folder, changed or not. The flag is set afterwards."""
        self._last_search = self._searches.put(lambda: self._search(self._list(), is_thorough=True))
        return self._last_search

    def stop(self) -> None:
        self._is_running = False

    def _look_again_and_again(self) -> None:
        try:
            self._look()
        finally:
            if self._is_running:
                self._looks.put_later(LOOK_SECONDS, self._look_again_and_again)

    def _look(self) -> None:
        if not self._is_running or self._lease.is_folder_gone():
            return
        registry = self._lease.registry
        if leases.state_of(registry.pin_path(self._lease.record.id)) is LeaseState.LIVE:
            self._on_pin()
        listing = self._list()
        if listing != self._looked_at or self._is_in_doubt:
            self._assign_journals()
            self._looked_at = listing
            self.changes += 1
        has_news = listing != self._searched or self._new_subfolders or self._has_files_in_doubt
        if has_news and self._last_search.is_set:
            self._last_search = self._searches.put(lambda: self._search(listing, is_thorough=False))
        if (stored_lists := state.read(registry.streams_path)) is None:
            self._lease.save()  # the writer has made its folder again
        elif stored_lists != self._stored_lists:
            self._take_stored_streams()
        self._stored_lists = stored_lists

    def _list(self) -> _Listing:
        with os.scandir(self._path) as scan:
            entries = {entry.name: entry for entry in scan}
        sizes = {}
        for path in (*self._journals_without_run, *self._files_without_run):
            with contextlib.suppress(OSError):
                sizes[path] = path.stat().st_size
        return _Listing(
            files={name for glob in _STREAM_FILES for name in fnmatch.filter(entries, glob)},
            leased=set(leases.streams_with_leases(self._path)),
            subfolders={name for name, entry in entries.items() if entry.is_dir()},
            sizes=sizes,
        )

    def _search(self, listing: _Listing, is_thorough: bool) -> None:
        """A folder may also hold checkpoints, so only sub-folders that matter are searched."""
        only = None
        new_subfolders = listing.subfolders - (self._searched or listing).subfolders
        if self._searched and not is_thorough:
            only = {file.partition("/")[0] for file in self.event_files}
            only |= new_subfolders | self._new_subfolders  # its first file may come a moment later
        event_files = event_files_of(self._path, only)
        if self._is_running and not self._lease.is_folder_gone():
            self._assign_files(event_files)
        self.event_files = event_files
        self._new_subfolders = new_subfolders
        self._searched = listing
        self.changes += 1

    def _assign_journals(self) -> None:
        lease = self._lease
        if lease.is_folder_gone():
            return
        assigned = set(assigned_streams(self._runs()))
        journals = {n: path for n, path in journals_in(self._path).items() if n not in assigned}
        self._journals_without_run = list(journals.values())
        self._is_in_doubt = False
        if journals:
            with lease.registry.editing() as stored:
                rest = run_choice.assign_new_streams(lease.folder, lease.registry, stored)
            self._is_in_doubt = rest.is_in_doubt
            self._take_stored_streams()

    def _assign_files(self, event_files: list[str]) -> None:
        record = self._lease.record
        runs = self._runs()
        assigned = set(assigned_streams(runs))
        # A tbshim writer's file comes before its journal, which is what counts.
        foreign_files = [file for file in event_files if not writer_of_file(file)]
        self._files_without_run = [self._path / f for f in foreign_files if f not in assigned]
        self._has_files_in_doubt = False
        if not (record.is_main and new_bare_streams(self._path, runs, foreign_files)):
            return
        if not record.streams.marks:
            vars(record.without_journal).update(self._tag_settings)
        self._lease.save()
        with self._lease.registry.editing() as stored:
            new = new_bare_streams(self._path, stored, foreign_files)
            later = give_to_earlier_jobs(self._lease.folder, stored, new, foreign_files)
            for run in stored:
                run.streams.add(later if run.id == record.id else [])
            self._has_files_in_doubt = not set(new) <= set(assigned_streams(stored))
        self._take_stored_streams()

    def _runs(self) -> list[RunRecord]:
        record = self._lease.record
        return [run for run in self._lease.registry.read() if run.id != record.id] + [record]

    def _take_stored_streams(self) -> None:
        streams = self._lease.record.streams
        before = list(streams.active)
        self._lease.take_in_stored_streams()
        if streams.active != before:
            self.changes += 1
