"""The leader of a live run, which watches the folder and uploads for all of its writers."""

import contextlib
import dataclasses
import fnmatch
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tbshim._base.reporter import report_background_error
from tbshim._base.threads import Flag
from tbshim._folder import formats, leases, state_file
from tbshim._folder.event_files import writer_of_file
from tbshim._folder.journal_file import journals_in
from tbshim._folder.leases import LeaseState
from tbshim._reading import run_description
from tbshim._reading.journal_stream import LiveStream
from tbshim._reading.plain_files import event_files_of
from tbshim._reading.run_streams import RunStreams
from tbshim._runs.protocols import Client, StopSignals, UploadPolicy
from tbshim._runs.registry import UnreadableRegistry
from tbshim._runs.run_lease import RunLease
from tbshim._runs.run_record import RunRecord, assigned_streams
from tbshim._upload import run_choice
from tbshim._upload.claim import WriterClaim
from tbshim._upload.experiments import assign_earlier_files, new_plain_streams
from tbshim._upload.uploader import Uploader

POLL_SECONDS = 2  # soon enough for a script that waits to lead, and light on a shared file system
_STREAM_FILES = ("*tfevents*", formats.JOURNALS)
_SEARCH_SECONDS = 2  # a search for event files takes milliseconds, except in a huge folder
# The ranks of a job end together. A rank that ends later than this must start the run again.
_LINGER_SECONDS = 3
_LINGER_POLL_SECONDS = 0.1
_TAG_SETTINGS = ("axes", "exclude", "rename")


class _Listing(NamedTuple):
    """The top level of the log folder. While it is unchanged, no stream needs a run."""

    stream_files: set[str]
    leased_streams: set[str]
    subfolders: set[str]
    sizes: dict[Path, int]  # of the files that have no run yet, because they hold no points


@dataclass(eq=False)
class FolderWatch:
    """Polls the log folder in the background, and assigns other writers' new streams to runs.

    The search for event files may be slow, so it has its own queue.
    """

    lease: RunLease
    tag_settings: dict[str, object]  # for plain event files
    on_leader_request: Callable[[], None]  # called at each poll while any process asks to lead

    def __post_init__(self) -> None:
        self.event_files: list[str] = []
        self.changes = 0  # grows whenever the run may have a new stream or file
        self._path = self.lease.folder.path
        machine = self.lease.folder.machine
        self._polls = machine.queue("polling the folder", report_background_error)
        self._searches = machine.queue("searching for event files", report_background_error)
        self._last_search = self._searches.put()
        self._is_running = True
        self._has_undecided_journals = False
        self._has_undecided_files = False
        self._listing_at_poll: _Listing | None = None
        self._listing_at_search: _Listing | None = None
        self._new_subfolders: set[str] = set()
        self._journals_without_run: list[Path] = []
        self._files_without_run: list[Path] = []
        self._stored_lists: bytes | None = None
        if self.lease.folder.can_be_shared:
            self._polls.put_later(POLL_SECONDS, self._poll_repeatedly)

    def assign_new_journals(self) -> None:
        """Assign new journals to runs now, on the calling thread. Disk errors are ignored."""
        with contextlib.suppress(OSError, UnreadableRegistry):
            self._assign_journals()
            self.lease.merge_stored_streams()

    def search_now(self) -> Flag:
        """Start a search of all sub-folders for event files. The flag is set when it is done."""
        self._last_search = self._searches.put(lambda: self._search(self._list(), everywhere=True))
        return self._last_search

    def stop(self) -> None:
        self._is_running = False

    def _poll_repeatedly(self) -> None:
        try:
            if self._is_running and not self.lease.is_folder_gone():
                self._poll()
        finally:
            if self._is_running:
                self._polls.put_later(POLL_SECONDS, self._poll_repeatedly)

    def _poll(self) -> None:
        """Check for a request to lead, for new streams, and for changes to the stored streams."""
        registry = self.lease.registry
        if leases.state_of(registry.leader_request_path(self.lease.record.id)) is LeaseState.LIVE:
            self.on_leader_request()
        listing = self._list()
        if listing != self._listing_at_poll or self._has_undecided_journals:
            self._assign_journals()
            self._listing_at_poll = listing
            self.changes += 1
        expects_files = self._new_subfolders or self._has_undecided_files
        if self._last_search.is_set and (listing != self._listing_at_search or expects_files):
            self._last_search = self._searches.put(lambda: self._search(listing, everywhere=False))
        if (stored_lists := state_file.read(registry.streams_path)) is None:
            self.lease.save()  # the writer has created its folder again
        elif stored_lists != self._stored_lists:
            self.lease.merge_stored_streams()
            self.changes += 1
        self._stored_lists = stored_lists

    def _list(self) -> _Listing:
        with os.scandir(self._path) as scan:
            entries = {entry.name: entry for entry in scan}
        without_run = [*self._journals_without_run, *self._files_without_run]
        return _Listing(
            stream_files={name for glob in _STREAM_FILES for name in fnmatch.filter(entries, glob)},
            leased_streams=set(leases.streams_with_leases(self._path)),
            subfolders={name for name, entry in entries.items() if entry.is_dir()},
            sizes={path: formats.file_size(path) for path in without_run},
        )

    def _search(self, listing: _Listing, everywhere: bool) -> None:
        """Find event files, and assign the new plain ones to runs.

        A folder may also hold checkpoints. So a routine search covers only the sub-folders that
        have event files or are new. A new one is searched twice, since its file may come later.
        """
        subfolders = None
        new_subfolders = listing.subfolders - (self._listing_at_search or listing).subfolders
        if self._listing_at_search and not everywhere:
            subfolders = {file.partition("/")[0] for file in self.event_files}
            subfolders |= new_subfolders | self._new_subfolders
        event_files = event_files_of(self._path, subfolders)
        if self._is_running and not self.lease.is_folder_gone():
            # A tbshim writer's file is assigned with its journal, which may appear later.
            self._assign_plain_files([file for file in event_files if not writer_of_file(file)])
        self.event_files = event_files
        self._new_subfolders = new_subfolders
        self._listing_at_search = listing
        self.changes += 1

    def _assign_journals(self) -> None:
        lease = self.lease
        if lease.is_folder_gone():
            return
        assigned = set(assigned_streams(self._runs()))
        journals = [path for name, path in journals_in(self._path).items() if name not in assigned]
        self._journals_without_run = journals
        self._has_undecided_journals = False
        if journals:
            with lease.registry.editing() as stored:
                unassigned = run_choice.assign_new_streams(lease.folder, lease.registry, stored)
            self._has_undecided_journals = unassigned.has_undecided
            self.lease.merge_stored_streams()

    def _assign_plain_files(self, files: list[str]) -> None:
        record, runs = self.lease.record, self._runs()
        assigned = set(assigned_streams(runs))
        self._files_without_run = [self._path / file for file in files if file not in assigned]
        self._has_undecided_files = False
        if not (record.is_main and new_plain_streams(self._path, runs, files)):
            return
        if not record.streams.fingerprints:  # these are the run's first plain files
            for name, value in self.tag_settings.items():
                setattr(record, name, value)
        self.lease.save()
        with self.lease.registry.editing() as stored:
            new = new_plain_streams(self._path, stored, files)
            later = assign_earlier_files(self.lease.folder, stored, new, files)
            for run in stored:
                run.streams.add(later if run.id == record.id else [])
            self._has_undecided_files = not set(new) <= set(assigned_streams(stored))
        self.lease.merge_stored_streams()

    def _runs(self) -> list[RunRecord]:
        """Return the folder's runs, with our own record in the place of the stored one."""
        record = self.lease.record
        return [run for run in self.lease.registry.read() if run.id != record.id] + [record]


class Leader:
    """Runs an `Uploader` for all writers of a live run. It raises what the uploader raises."""

    def __init__(
        self,
        lease: RunLease,
        claim: WriterClaim,
        own_streams: list[LiveStream],
        client: Client,
        policy: UploadPolicy,
        signals: StopSignals,
    ) -> None:
        self.lease = lease
        self._claim = claim
        self._reporter = reporter = claim.reporter
        self.must_step_down = Flag()  # stops the uploader after its current batch
        self.streams = RunStreams(
            lease.folder,
            lease.record,
            reporter,
            lambda problem: reporter.warn_once(problem, problem),
            follows=True,
            state_folder=lease.registry.folder.path,
        )
        self._signals = dataclasses.replace(signals, interrupted=self.must_step_down)
        self.uploader = Uploader(lease, self.streams, client, policy, self._signals, reporter)
        self._machine = lease.folder.machine
        self._own_streams = list(own_streams)
        for live in own_streams:
            self.uploader.add_stream(live)
        self._first = next(s for s in self.streams.journals().values() if s.own is own_streams[0])
        tag_settings = self._first.spec.settings.select(_TAG_SETTINGS)
        self._watch = FolderWatch(lease, tag_settings, self._on_leader_request)
        self._changes_seen = 0
        self._next_refresh_at = 0.0
        # The streams that had no writer at the start, by their names in source ranges.
        self._earlier_streams: set[str] = set()
        self._killed_streams: set[str] = set()
        self._version_reported: int | None = None
        self._is_first_leader = not policy.takes_over  # else the job has had its warnings

    def begin(self) -> None:
        """Find the streams that other processes have written."""
        known_before = set(self.lease.record.streams.active)
        # Earlier writers' files may have been moved, or have no journal.
        self._scan_now(must_complete=len(known_before) > len(self._own_streams))
        if self._is_first_leader:
            journals = self.streams.journals().values()
            live = {stream.name for stream in journals if stream.has_writer}
            self._earlier_streams = self.lease.record.streams.source_names(known_before) - live
            self._killed_streams = {stream.name for stream in journals if not stream.spec.end}

    def update_own_streams(self, own_streams: list[LiveStream]) -> None:
        """Apply a new assignment, by which these streams of the trainer belong to the run."""
        self.lease.merge_stored_streams()
        for live in own_streams:
            if live.stream.name not in self.streams.own():
                self.uploader.add_stream(live)

    def sync_once(self) -> None:
        """Send the complete rows of all writers."""
        is_due = self._machine.uptime() >= self._next_refresh_at
        has_changes = self._watch.changes != self._changes_seen
        if has_changes or (is_due and self.streams.has_streams_of_others()):
            self._refresh_streams()
        self.uploader.sync_once()
        self._report_restart()
        self._report_earlier_points()

    def drain(self) -> None:
        self.uploader.drain()
        self._report_earlier_points()

    def finish(self) -> None:
        """Send all that any writer has written by now, and end the run."""
        self.streams.refresh_own()
        if self.must_step_down.is_set:
            self.uploader.was_interrupted = True
            self.lease.mark_finishing()
        elif self.lease.folder.can_be_shared:
            self._wait_for_other_ranks()
            # A follower that ends after our last scan must know that we will not upload for it.
            self.lease.mark_finishing()
            self._scan_now()
        self._watch.stop()
        self._report_restart()
        self.uploader.finish()
        self._report_earlier_points()

    def release(self) -> None:
        self._watch.stop()
        self.streams.close()
        self.lease.release()

    def _on_leader_request(self) -> None:
        if not self._claim.has_requested_lead:  # else the request is this process's own
            self.must_step_down.set()

    def _scan_now(self, must_complete: bool = False) -> None:
        """Scan all of the folder for new streams, without waiting for the next poll."""
        self._watch.assign_new_journals()
        searched = self._watch.search_now()
        if not searched.wait(_SEARCH_SECONDS) and must_complete:
            searched.wait()
        self._refresh_streams()

    def _refresh_streams(self) -> None:
        """Open or refresh the streams of other writers."""
        self._changes_seen = self._watch.changes
        self._next_refresh_at = self._machine.uptime() + POLL_SECONDS
        if len(self.lease.record.streams.active) > len(self.streams.own()):
            self.streams.find(self._watch.event_files)
        if self._is_first_leader and self._has_other_ranks():
            self._reporter.warn_once(
                "ranks",
                "several ranks write to this folder, and W&B gets the points of them all."
                ' To log from one, set WandBConfig(rank="last") or TBSHIM_RANK=last',
            )

    def _has_other_ranks(self) -> bool:
        """Return whether other live processes log our series, or are too many to be evaluators."""
        ours = self._first.spec
        others = [stream.spec for stream in self.streams.others_live()]
        others = [spec for spec in others if spec.settings.process != ours.settings.process]
        is_alike = any(spec.series.keys() & ours.series.keys() for spec in others)
        return is_alike or len({spec.settings.process for spec in others}) > 2

    def _wait_for_other_ranks(self) -> None:
        self._watch.assign_new_journals()
        self._refresh_streams()
        deadline = self._machine.uptime() + _LINGER_SECONDS
        has_other_ranks = self._has_other_ranks()
        while has_other_ranks and self.streams.others_live() and self._machine.uptime() < deadline:
            if self._machine.wait(self._signals.deadline_passed, _LINGER_POLL_SECONDS):
                return
            self._refresh_streams()

    def _report_restart(self) -> None:
        version = run_description.description_version(self.streams)
        if version != self._version_reported:
            self._version_reported = version
            run_description.warn_about_restart(self.streams)

    def _report_earlier_points(self) -> None:
        """Count the points sent for earlier jobs. Warn, unless those jobs were killed."""
        self._earlier_streams -= self.streams.own().keys()
        calls = self.uploader.totals().calls
        names = calls.keys() & self._earlier_streams
        if points := sum(calls[name] for name in names):
            self._own_streams[0].delivery.sent_for_others = points
        if names - self._killed_streams:
            message = f"sent {points:,} points of earlier jobs that W&B did not have"
            self._reporter.warn_once("earlier", message)
