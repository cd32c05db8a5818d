"""What a process has while it holds a run's lease, and uploads for all of the folder's writers."""

import dataclasses
import shlex
from collections.abc import Callable

from tbshim._base.reporter import Reporter, first_few
from tbshim._base.threads.worker import Flag
from tbshim._upload.live import folder_watch
from tbshim._upload.live.folder_watch import FolderWatch
from tbshim._upload.policy import StopSignals, UploadPolicy
from tbshim._upload.protocols import Client
from tbshim._upload.read import run_description
from tbshim._upload.read.restarts import live_restart
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.read.stream import LiveStream
from tbshim._upload.send.uploader import Totals, Uploader
from tbshim._upload.state.run_lease import RunLease

# A search for event files usually takes milliseconds. In a huge folder, the end goes on without it.
_SEARCH_SECONDS = 2
# The ranks of a job end together. Each that ends later than this has to start the run again.
_LINGER_SECONDS = 3
_LINGER_POLL_SECONDS = 0.1
_TAG_SETTINGS = ("axes", "exclude", "rename")
_MAX_CHANGES_NAMED = 10


class Holder:
    """An uploader that also follows the folder. Its methods raise what the uploader's raise.

    `is_pin_ours` says whether it is this process that has pinned the run, if one has.
    """

    def __init__(
        self,
        lease: RunLease,
        own_streams: list[LiveStream],
        client: Client,
        policy: UploadPolicy,
        signals: StopSignals,
        is_pin_ours: Callable[[], bool],
        reporter: Reporter,
    ) -> None:
        self.lease = lease
        self._machine = lease.folder.machine
        self.is_asked_to_hand_over = Flag()  # which stops the uploader after its current batch
        self._signals = dataclasses.replace(signals, interrupted=self.is_asked_to_hand_over)
        self._is_pin_ours = is_pin_ours
        self._reporter = reporter
        self.streams = RunStreams(
            lease.folder,
            lease.record,
            reporter,
            lambda problem: reporter.once(problem, problem),
            follows=True,
            state_folder=lease.registry.folder.path,
        )
        self.uploader = Uploader(lease, self.streams, client, policy, self._signals, reporter)
        self._own_streams = list(own_streams)
        for live in own_streams:
            self.uploader.add_stream(live)
        (self._first, *_) = [s for s in self.streams.journals().values() if s.own is own_streams[0]]
        tag_settings = self._first.spec.settings.given(_TAG_SETTINGS)
        self._watch = FolderWatch(lease, tag_settings, self._on_pin)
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
        self._watch.take_new_journals()
        searched = self._watch.search_now()
        if not searched.wait(_SEARCH_SECONDS) and len(known_before) > len(self._own_streams):
            searched.wait()  # earlier writers' files may have been moved, or have no journal
        self._find()
        if self._may_advise:
            journals = self.streams.journals().values()
            live = {stream.name for stream in journals if stream.has_writer}
            self._earlier_streams = self.lease.record.streams.names_in_stamps(known_before) - live
            self._killed_streams = {stream.name for stream in journals if not stream.spec.end}

    def follow(self, own_streams: list[LiveStream]) -> None:
        """Take in what the trainer's claim has just decided: these of its streams are the run's."""
        self.lease.take_in_stored_streams()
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
        if self.is_asked_to_hand_over.is_set:
            self.uploader.interrupt()
            self.lease.begin_finishing()
        elif self.lease.folder.can_be_shared:
            self._linger_for_other_ranks()
            # First, so that a guest which ends after the last look knows to wait for the lease.
            self.lease.begin_finishing()
            self._look_now()
        self._watch.stop()
        self._report_restart()
        self._report_earlier_points(self.uploader.finish())

    def release(self) -> None:
        self._watch.stop()
        self.streams.close()
        self.lease.release()

    def _on_pin(self) -> None:
        if not self._is_pin_ours():
            self.is_asked_to_hand_over.set()

    def _look_now(self) -> None:
        self._watch.take_new_journals()
        self._watch.search_now().wait(_SEARCH_SECONDS)
        self._find()

    def _find(self) -> None:
        self._changes_seen = self._watch.changes
        self._next_look_at = self._machine.uptime() + folder_watch.LOOK_SECONDS
        has_other_streams = len(self.lease.record.streams.active) > len(self.streams.own())
        if has_other_streams:
            self.streams.find(self._watch.event_files)
        if self._may_advise and self._has_other_ranks():
            self._reporter.once(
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
        self._watch.take_new_journals()
        self._find()
        deadline = self._machine.uptime() + _LINGER_SECONDS
        has_other_ranks = self._has_other_ranks()
        while has_other_ranks and self.streams.others_live() and self._machine.uptime() < deadline:
            if self._machine.wait(self._signals.deadline_passed, _LINGER_POLL_SECONDS):
                return
            self._find()

    def _report_restart(self) -> None:
        version = run_description.version(self.streams)
        restart = None if version == self._version_looked_at else live_restart(self.streams)
        self._version_looked_at = version
        if restart and restart.changes:
            changes = first_few(restart.changes, _MAX_CHANGES_NAMED)
            self._reporter.once(
                ("changes", restart.key),
                f"this restart continues run {self.lease.record.wandb_id}, and changes {changes}",
            )
        if restart and restart.went_back_to is not None:
            command = shlex.join(["tbshim", "rebuild", str(self.lease.folder)])
            self._reporter.once(
                "gone back",
                f"training has gone back to step {restart.went_back_to}, so W&B will show both"
                " branches. That is harmless after an ordinary restart. For a run with only the new"
                f" branch, stop the job and run: {command}",
            )

    def _report_earlier_points(self, totals: Totals) -> None:
        self._earlier_streams -= self.streams.own().keys()
        names = totals.calls.keys() & self._earlier_streams
        if earlier := sum(totals.calls[name] for name in names):
            self._own_streams[0].delivery.sent_for_others = earlier
        if names - self._killed_streams:  # what a kill leaves behind is routine, and worth no line
            self._reporter.once(
                "earlier", f"sent {earlier:,} points of earlier jobs that W&B did not have"
            )
