"""The leader of a live run, which watches the folder and uploads for all of its writers."""

import contextlib
import dataclasses
import fnmatch
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tbshim._base.reporter import Reporter, join_limited, report_background_error
from tbshim._base.threads import Flag
from tbshim._folder import formats, leases, state_file
from tbshim._folder.event_files import writer_of_file
from tbshim._folder.journal_file import journals_in
from tbshim._folder.leases import LeaseState
from tbshim._reading import run_description
from tbshim._reading.journal_stream import LiveStream
from tbshim._reading.plain_files import event_files_of
from tbshim._reading.run_description import live_restart
from tbshim._reading.run_streams import RunStreams
from tbshim._runs.protocols import Client, StopSignals, UploadPolicy
from tbshim._runs.registry import UnreadableRegistry
from tbshim._runs.run_lease import RunLease
from tbshim._runs.run_record import RunRecord, assigned_streams
from tbshim._upload import run_choice
from tbshim._upload.experiments import assign_earlier_files, new_plain_streams
from tbshim._upload.uploader import Uploader, UploadTotals

# Looks for what other writers add to a folder, on behalf of the process that holds its run.

# Often enough for a script that waits for a hand-over, and little for a shared file system.
POLL_SECONDS = 2
_STREAM_FILES = ("*tfevents*", formats.JOURNALS)


class _Listing(NamedTuple):
    """What one look has seen."""

    files: set[str]  # of streams
    leased: set[str]  # the streams that may have a writer
    subfolders: set[str]
    sizes: dict[Path, int]  # of the files that have no run yet, since they hold no points


class FolderWatch:
    """Lists the folder in the background, and gives new streams their runs.

    `tag_settings` are for event files that have no journal. `on_leader_request` is called while any
    process has pinned the run. The search for event files has a queue of its own, since it may take
    long.
    """

    def __init__(
        self,
        lease: RunLease,
        tag_settings: dict[str, object],
        on_leader_request: Callable[[], None],
    ) -> None:
        self.event_files: list[str] = []
        self.changes = 0  # grows whenever the run may have another stream or file
        self._lease = lease
        self._path = lease.folder.path
        self._tag_settings = tag_settings
        self._on_leader_request = on_leader_request
        self._looks = lease.folder.machine.queue("looking at the folder", report_background_error)
        self._searches = lease.folder.machine.queue(
            "looking for event files", report_background_error
        )
        self._last_search = self._searches.put()
        self._is_running = True
        self._has_undecided = False  # about a journal's run
        self._has_files_in_doubt = False
        self._looked_at: _Listing | None = None
        self._searched: _Listing | None = None
        self._new_subfolders: set[str] = set()
        self._journals_without_run: list[Path] = []
        self._files_without_run: list[Path] = []
        self._stored_lists: bytes | None = None
        if lease.folder.can_be_shared:
            self._looks.put_later(POLL_SECONDS, self._look_again_and_again)

    def assign_new_journals(self) -> None:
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
                self._looks.put_later(POLL_SECONDS, self._look_again_and_again)

    def _look(self) -> None:
        if not self._is_running or self._lease.is_folder_gone():
            return
        registry = self._lease.registry
        if leases.state_of(registry.leader_request_path(self._lease.record.id)) is LeaseState.LIVE:
            self._on_leader_request()
        listing = self._list()
        if listing != self._looked_at or self._has_undecided:
            self._assign_journals()
            self._looked_at = listing
            self.changes += 1
        has_news = listing != self._searched or self._new_subfolders or self._has_files_in_doubt
        if has_news and self._last_search.is_set:
            self._last_search = self._searches.put(lambda: self._search(listing, is_thorough=False))
        if (stored_lists := state_file.read(registry.streams_path)) is None:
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
        self._has_undecided = False
        if journals:
            with lease.registry.editing() as stored:
                rest = run_choice.assign_new_streams(lease.folder, lease.registry, stored)
            self._has_undecided = rest.has_undecided
            self._take_stored_streams()

    def _assign_files(self, event_files: list[str]) -> None:
        record = self._lease.record
        runs = self._runs()
        assigned = set(assigned_streams(runs))
        # A tbshim writer's file comes before its journal, which is what counts.
        foreign_files = [file for file in event_files if not writer_of_file(file)]
        self._files_without_run = [self._path / f for f in foreign_files if f not in assigned]
        self._has_files_in_doubt = False
        if not (record.is_main and new_plain_streams(self._path, runs, foreign_files)):
            return
        if not record.streams.fingerprints:
            for name, value in self._tag_settings.items():
                setattr(record, name, value)
        self._lease.save()
        with self._lease.registry.editing() as stored:
            new = new_plain_streams(self._path, stored, foreign_files)
            later = assign_earlier_files(self._lease.folder, stored, new, foreign_files)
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
        self._lease.merge_stored_streams()
        if streams.active != before:
            self.changes += 1


# What a process has while it holds a run's lease, and uploads for all of the folder's writers.

# A search for event files usually takes milliseconds. In a huge folder, the end goes on without it.
_SEARCH_SECONDS = 2
# The ranks of a job end together. Each that ends later than this has to start the run again.
_LINGER_SECONDS = 3
_LINGER_POLL_SECONDS = 0.1
_TAG_SETTINGS = ("axes", "exclude", "rename")
_MAX_CHANGES_NAMED = 10


class Leader:
    """An uploader that also follows the folder. Its methods raise what the uploader's raise.

    `is_own_request` says whether it is this process that has pinned the run, if one has.
    """

    def __init__(
        self,
        lease: RunLease,
        own_streams: list[LiveStream],
        client: Client,
        policy: UploadPolicy,
        signals: StopSignals,
        is_own_request: Callable[[], bool],
        reporter: Reporter,
    ) -> None:
        self.lease = lease
        self._machine = lease.folder.machine
        self.must_step_down = Flag()  # which stops the uploader after its current batch
        self._signals = dataclasses.replace(signals, interrupted=self.must_step_down)
        self._is_own_request = is_own_request
        self._reporter = reporter
        self.streams = RunStreams(
            lease.folder,
            lease.record,
            reporter,
            lambda problem: reporter.warn_once(problem, problem),
            follows=True,
            state_folder=lease.registry.folder.path,
        )
        self.uploader = Uploader(lease, self.streams, client, policy, self._signals, reporter)
        self._own_streams = list(own_streams)
        for live in own_streams:
            self.uploader.add_stream(live)
        (self._first, *_) = [s for s in self.streams.journals().values() if s.own is own_streams[0]]
        tag_settings = self._first.spec.settings.given(_TAG_SETTINGS)
        self._watch = FolderWatch(lease, tag_settings, self._on_leader_request)
        self._changes_seen = 0
        self._next_look_at = 0.0
        # By their names in stamps: those that nobody was writing at the start.
        self._earlier_streams: set[str] = set()
        self._killed_streams: set[str] = set()
        self._version_looked_at: int | None = None
        self._may_advise = not policy.takes_over

    def begin(self) -> None:
        """Take in the streams that other processes have written."""
        known_before = set(self.lease.record.streams.active)
        self._watch.assign_new_journals()
        searched = self._watch.search_now()
        if not searched.wait(_SEARCH_SECONDS) and len(known_before) > len(self._own_streams):
            searched.wait()  # earlier writers' files may have been moved, or have no journal
        self._find()
        if self._may_advise:
            journals = self.streams.journals().values()
            live = {stream.name for stream in journals if stream.has_writer}
            self._earlier_streams = self.lease.record.streams.source_names(known_before) - live
            self._killed_streams = {stream.name for stream in journals if not stream.spec.end}

    def follow(self, own_streams: list[LiveStream]) -> None:
        """Take in what the trainer's claim has just decided: these of its streams are the run's."""
        self.lease.merge_stored_streams()
        for live in own_streams:
            if live.stream.name not in self.streams.own():
                self.uploader.add_stream(live)

    def sync_once(self) -> None:
        is_due = (
            self._machine.uptime() >= self._next_look_at and self.streams.has_streams_of_others()
        )
        if is_due or self._watch.changes != self._changes_seen:
            self._find()
        totals = self.uploader.sync_once()
        self._report_restart()
        self._report_earlier_points(totals)

    def drain(self) -> None:
        self._report_earlier_points(self.uploader.drain())

    def finish(self) -> None:
        """Send all that any writer has written by now, and end the run."""
        self.streams.refresh_own()
        if self.must_step_down.is_set:
            self.uploader.interrupt()
            self.lease.mark_finishing()
        elif self.lease.folder.can_be_shared:
            self._linger_for_other_ranks()
            # First, so that a follower which ends after the last look knows to wait for the lease.
            self.lease.mark_finishing()
            self._look_now()
        self._watch.stop()
        self._report_restart()
        self._report_earlier_points(self.uploader.finish())

    def release(self) -> None:
        self._watch.stop()
        self.streams.close()
        self.lease.release()

    def _on_leader_request(self) -> None:
        if not self._is_own_request():
            self.must_step_down.set()

    def _look_now(self) -> None:
        self._watch.assign_new_journals()
        self._watch.search_now().wait(_SEARCH_SECONDS)
        self._find()

    def _find(self) -> None:
        self._changes_seen = self._watch.changes
        self._next_look_at = self._machine.uptime() + POLL_SECONDS
        has_other_streams = len(self.lease.record.streams.active) > len(self.streams.own())
        if has_other_streams:
            self.streams.find(self._watch.event_files)
        if self._may_advise and self._has_other_ranks():
            self._reporter.warn_once(
                "ranks",
                "several ranks write to this folder, and W&B gets the points of them all."
                ' To log from one, set WandBConfig(rank="last") or TBSHIM_RANK=last',
            )

    def _has_other_ranks(self) -> bool:
        """They log what we log, or are more than any evaluator."""
        ours = self._first.spec
        others = [stream.spec for stream in self.streams.others_live()]
        others = [spec for spec in others if spec.settings.process != ours.settings.process]
        is_alike = any(spec.series.keys() & ours.series.keys() for spec in others)
        return is_alike or len({spec.settings.process for spec in others}) > 2

    def _linger_for_other_ranks(self) -> None:
        self._watch.assign_new_journals()
        self._find()
        deadline = self._machine.uptime() + _LINGER_SECONDS
        has_other_ranks = self._has_other_ranks()
        while has_other_ranks and self.streams.others_live() and self._machine.uptime() < deadline:
            if self._machine.wait(self._signals.deadline_passed, _LINGER_POLL_SECONDS):
                return
            self._find()

    def _report_restart(self) -> None:
        version = run_description.description_version(self.streams)
        restart = None if version == self._version_looked_at else live_restart(self.streams)
        self._version_looked_at = version
        if restart and restart.changes:
            changes = join_limited(restart.changes, _MAX_CHANGES_NAMED)
            self._reporter.warn_once(
                ("changes", restart.key),
                f"this restart continues run {self.lease.record.wandb_id}, and changes {changes}",
            )
        if restart and restart.went_back_to is not None:
            command = shlex.join(["tbshim", "rebuild", str(self.lease.folder)])
            self._reporter.warn_once(
                "gone back",
                f"training has gone back to step {restart.went_back_to}, so W&B will show both"
                " branches. That is harmless after an ordinary restart. For a run with only the new"
                f" branch, stop the job and run: {command}",
            )

    def _report_earlier_points(self, totals: UploadTotals) -> None:
        self._earlier_streams -= self.streams.own().keys()
        names = totals.calls.keys() & self._earlier_streams
        if earlier := sum(totals.calls[name] for name in names):
            self._own_streams[0].delivery.sent_for_others = earlier
        if names - self._killed_streams:  # what a kill leaves behind is routine, and worth no line
            self._reporter.warn_once(
                "earlier", f"sent {earlier:,} points of earlier jobs that W&B did not have"
            )
