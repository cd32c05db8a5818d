"""The thread in the uploader process that uploads a trainer's streams to one run."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tbshim._base.reporter import Reporter, describe_error
from tbshim._base.threads import Flag
from tbshim._folder.leases import LeaseState
from tbshim._folder.log_folder import open_folder
from tbshim._folder.machine import THIS_MACHINE, Machine
from tbshim._folder.record_kinds import StreamSettings
from tbshim._reading.journal_stream import JournalStream, LiveStream
from tbshim._runs import protocols
from tbshim._runs.protocols import RunBroken, UploadCommand, UploadPhase, UploadStopped
from tbshim._runs.registry import Registry
from tbshim._runs.run_lease import RunLease
from tbshim._runs.run_record import RunRecord
from tbshim._settings.defaults import server_lag
from tbshim._upload.claim import WriterClaim, open_journal

# `leader` and `readback` are imported late. They load the code that reads events, which would be
# most of a follower's memory.
if TYPE_CHECKING:
    from tbshim._upload.leader import Leader

_POLL_SECONDS = 0.25  # as often as the trainer writes new batches
_FOLLOWER_POLL_SECONDS = 2  # once for each heartbeat of the leader's lease
_ELSEWHERE_POLL_SECONDS = 15  # for asking W&B whether a trainer in another folder is still running
# Evaluation may add to a row some seconds after training. After this long, a second row is better
# than a chart that lags.
_IDLE_SECONDS = 30


@dataclass(eq=False)
class UploadThread:
    """Carries out a trainer's upload commands on a background thread. No public method blocks.

    It uploads while this process leads the run, and otherwise waits as a follower; see `claim.py`.
    """

    new_client: Callable[[], protocols.Client]  # only a leader calls it, once
    reporter: Reporter
    on_change: Callable[[], None]  # called after a change of status that someone may be waiting for
    machine: Machine = THIS_MACHINE

    def __post_init__(self) -> None:
        self._command = UploadCommand()  # all commands so far, merged
        self._status = protocols.UploadStatus()
        self._signals = protocols.StopSignals()
        self._streams: dict[str, LiveStream] = {}
        self._first_journal: JournalStream | None = None
        self._claim: WriterClaim | None = None
        self._client: protocols.Client | None = None
        self._leader: Leader | None = None
        self._last_leader: Leader | None = None  # kept after its release, for the status
        self._was_follower = False
        self._must_stop = False
        self._next_attempt_at = 0.0
        self._worker = self.machine.worker("W&B", self._on_error, self._tick)

    def send(self, command: UploadCommand) -> Flag:
        """Queue a command, and return a flag that is set when it is done."""
        if command.end_by is not None or command.must_stop:
            self._signals.shutdown.set()
        if command.must_stop:
            self._must_stop = True
            self._signals.deadline_passed.set()
            if leader := self._leader:
                leader.must_step_down.set()
        return self._worker.put(lambda: self._execute(command))

    def status(self) -> protocols.UploadStatus:
        deliveries = {name: copy.copy(live.delivery) for name, live in self._streams.copy().items()}
        leader = self._last_leader
        return dataclasses.replace(
            self._status,
            deliveries=deliveries,
            progress=leader.uploader.progress if leader else 0,
            is_starting=self._client is None,
        )

    def _execute(self, command: UploadCommand) -> None:
        """Do what a command asks beyond the earlier commands."""
        if self._status.has_ended:
            if command.confirm_by is not None and not self._status.has_asked_server:
                self._confirm_script_run(command.confirm_by, command.has_script_uploaded_all)
            return
        before = self._command
        self._command = command = _merge_commands(before, command)
        if command.must_stop:
            self._step_down()
            self._stop(UploadPhase.CLOSED)
            return
        for stream in command.streams[len(before.streams) :]:
            self._streams[stream.name] = LiveStream(stream)
            if self._claim:
                self._claim.add_stream(stream)
        if command.end_by is not None:
            self._end(command.end_by)
        elif command.drains > before.drains:
            if leader := self._find_leader():
                self._call(leader, leader.drain)
            self._update_status(drains=command.drains)
        if command.url_requests > before.url_requests and not self._status.has_ended:
            if leader := self._find_leader():
                self._call(leader, lambda: None)  # connecting is enough
            if self._claim and self._claim.home is None:
                url = self._claim.likely_url
                self._update_status(likely_url=url, url_requests=command.url_requests)

    def _tick(self) -> float | None:
        """Upload what is new. Return the seconds until the next call, or None for never."""
        if self._status.has_ended or not self._streams:
            return None
        if (self._claim or self._may_start()) and (leader := self._find_leader()):
            self._call(leader, lambda: self._sync_unless_commands_wait(leader))
        return _FOLLOWER_POLL_SECONDS if self._status.is_follower else _POLL_SECONDS

    def _sync_unless_commands_wait(self, leader: "Leader") -> None:
        # The points of a stream that is about to be added must go into the same rows.
        has_all_streams = len(self._command.streams) >= self._command.expected_streams
        if has_all_streams and not self._worker.has_tasks_waiting():
            leader.sync_once()

    def _may_start(self) -> bool:
        """Return False while the script may still be about to name a project, or to disable W&B."""
        if self._command.must_start_now or self._command.was_started:
            return True
        if self.machine.uptime() < self._command.start_at:
            return False
        settings = self._settings()
        has_run = Registry(open_folder(self._command.streams[0].log_folder)).has_runs()
        return has_run or bool(settings.project) or settings.has_second_step

    def _settings(self) -> StreamSettings:
        """Return the current settings of the first stream."""
        if self._first_journal is None:
            first = self._command.streams[0]
            self._first_journal = open_journal(first, open_folder(first.written_in, self.machine))
        self._first_journal.refresh()
        return self._first_journal.spec.settings

    def _open_claim(self) -> WriterClaim:
        if self._claim is None:
            if self._settings().mode == "disabled":  # by the script; a later sync chooses the run
                raise protocols.WandbUnusable("")
            first, *others = self._command.streams
            is_gone = not (first.is_private or first.writer_file.exists())
            if is_gone and self._command.was_started and not self._settings().run_id:
                raise protocols.FolderGone  # only the folder knew which run this is
            folder = open_folder(first.log_folder, self.machine)
            self._claim = WriterClaim(folder, first, self._signals.deadline_passed, self.reporter)
            for stream in others:
                self._claim.add_stream(stream)
        return self._claim

    def _open_client(self) -> protocols.Client:
        self._client = self._client or self.new_client()
        return self._client

    def _must_lead(self) -> bool:
        """Return whether no other process may upload for this one."""
        is_shared = self._claim is not None and self._claim.is_shared  # each process uploads
        is_private = any(stream.is_private for stream in self._command.streams)
        return self._command.needs_run or is_shared or is_private

    def _find_leader(self) -> "Leader | None":
        """Take or give up the lead, as needed. Return the leader if it is this process."""
        claim = self._open_claim()
        claim.must_decide = self._command.needs_run or self._command.drains > self._status.drains
        self._update_assignments(claim)
        if self._leader and self._must_lead() and not claim.needs_run:
            claim.needs_run = True
            if not claim.request_leadership():  # another process has asked first
                self._leader.must_step_down.set()
        if self._leader and self._leader.must_step_down.is_set:
            self.reporter.debug("another process needs the run, and gets it")
            self._step_down()
        if self._leader is None and self.machine.uptime() >= self._next_attempt_at:
            may_lead = self._must_lead() or claim.run_lease_state() is LeaseState.FREE
            if may_lead if claim.home else claim.is_assignment_due():
                self._try_to_lead(claim)
            if self._leader is None and claim.home:
                self._report_as_follower(claim)
        return self._leader

    def _update_assignments(self, claim: WriterClaim) -> None:
        """Assign undecided streams to runs, and end each run that a later writer has left."""
        if claim.home and claim.is_assignment_due():
            leader = self._leader
            claim.assign_runs(leader.lease.record.id if leader else None)
            if leader and claim.home and claim.home.record.id == leader.lease.record.id:
                leader.update_own_streams(self._streams_in_run(claim))
            elif leader:
                leader.update_own_streams([])
                self._end_run(leader)
        while claim.has_next_run:
            if self._leader is None and not self._has_run_ended_complete(claim):
                self._try_to_lead(claim)
            if self._leader:
                self._end_run(self._leader)
            claim.leave_run()

    def _streams_in_run(self, claim: WriterClaim) -> list[LiveStream]:
        return [self._streams[stream.name] for stream in claim.streams]

    def _try_to_lead(self, claim: WriterClaim) -> None:
        if self._client and self._client.has_lost_run_object:
            raise RunBroken("another process has uploaded to the run meanwhile")
        claim.needs_run = self._must_lead()
        if lease := claim.try_to_lead():
            try:
                self._become_leader(lease, claim)
            finally:
                if self._leader is None:
                    lease.release()
        elif claim.home and not self._was_follower:
            self.reporter.debug("another process leads the run, and uploads this one's points")
            self._was_follower = True

    def _become_leader(self, lease: RunLease, claim: WriterClaim) -> None:
        from tbshim._upload.leader import Leader

        client = self._open_client()
        if client.is_disabled():
            raise protocols.WandbUnusable("")
        takes_over = self._was_follower or self._command.was_started
        streams = self._streams_in_run(claim)
        for live in streams:
            live.delivery.is_left_to_leader = False
        policy = protocols.UploadPolicy(_IDLE_SECONDS, takes_over=takes_over)
        leader = Leader(lease, claim, streams, client, policy, self._signals)
        self._leader = self._last_leader = leader
        if self._must_stop:
            leader.must_step_down.set()
        leader.begin()
        if not all(stream.spec.version for stream in leader.streams.all() if stream.own):
            raise protocols.FolderGone  # a journal has just been removed

    def _call(self, leader: "Leader", action: Callable[[], None]) -> None:
        """Connect and call `action`. Become a follower if the lead is lost meanwhile."""
        try:
            leader.uploader.connect()
            self._report_run(leader.lease.record, is_follower=False)
            action()
        except protocols.RunCancelled:
            self._step_down()
        except protocols.RunLiveElsewhere as error:
            if self._command.end_by is not None:
                raise
            message = f"this job's points wait, since {error}. They are sent when that job ends"
            self.reporter.warn_once("elsewhere", message)
            self._next_attempt_at = self.machine.uptime() + _ELSEWHERE_POLL_SECONDS
            self._release_leader()
        except protocols.LeaseLost as error:
            self.reporter.debug(str(error))
            leader.uploader.abandon()
            self._step_down()

    def _step_down(self) -> None:
        """Stop being the leader. Incomplete rows are left to the next leader."""
        if (leader := self._leader) is None:
            return
        leader.must_step_down.set()
        if leader.uploader.is_connected:
            with contextlib.suppress(protocols.RunCancelled):
                leader.finish()
        self._was_follower = True
        self._release_leader()
        if self._client and self._client.has_lost_run_object and not self._must_stop:
            raise RunBroken("another process is now uploading to the run")

    def _end_run(self, leader: "Leader") -> None:
        """Send the remaining points, end the run, and wait for W&B to confirm the rows."""
        self._call(leader, leader.finish)
        if self._release_leader():
            leader.uploader.confirm()

    def _end(self, confirm_by: float) -> None:
        """Send the last points or leave them to another leader, and end the upload."""
        for live in self._streams.values():
            live.has_writer = False
        while self._streams and (leader := self._lead_for_last_points()):
            self._call(leader, leader.finish)
            if self._leader and not leader.uploader.was_interrupted:
                break
            self._step_down()  # another process has asked to lead
        leader = self._leader
        self._release()
        self._update_status(has_delivered=True)
        if leader:
            leader.uploader.confirm(confirm_by - self.machine.uptime())
        client = self._client if leader else None
        is_unconfirmed = client is not None and client.is_joined and client.mode() == "online"
        self._stop(UploadPhase.CLOSED, awaits_confirmation=is_unconfirmed)

    def _lead_for_last_points(self) -> "Leader | None":
        """Become the leader, or return None if another process is sure to send our last points."""
        if self._must_stop:
            raise UploadStopped("the time for closing has run out")
        claim = self._open_claim()
        claim.must_decide = True
        if claim.home is None and self._command.was_started:
            self._wait_for_previous_uploader(claim)
        elif claim.home is None:
            self._try_to_lead(claim)
        self._update_assignments(claim)
        while self._leader is None:
            state = claim.run_lease_state()
            can_follow = state is LeaseState.LIVE and not self._must_lead()
            if can_follow or self._has_run_ended_complete(claim):
                self._report_as_follower(claim)
                return None
            if state is LeaseState.FREE or self._must_lead():
                self._try_to_lead(claim)
            elif self.machine.wait(self._signals.deadline_passed, claim.folder.poll_seconds):
                raise UploadStopped("the process that uploads this run did not finish in time")
        return self._leader

    def _wait_for_previous_uploader(self, claim: WriterClaim) -> None:
        """Wait for the rows that it left in flight, without the lease, which a restart may want."""
        from tbshim._upload import readback

        claim.assign_runs()
        if (home := claim.home) is None or claim.run_lease_state() is not LeaseState.FREE:
            return
        state = readback.record_uploader_death(home.registry, home.record)
        deadline = readback.Deadline.until(self._signals.deadline_passed, self.machine)
        if not (state.in_flight and state.in_flight.is_last):
            deadline.pause(state.seconds_in_flight(server_lag(), self.machine))
        elif self._open_client().mode() == "online":  # the script has left the run's end to wandb
            with contextlib.suppress(protocols.ServerUnreachable):
                server = self._open_client().server()
                readback.confirm_rows(home.registry, home.record, state, server, deadline)

    def _has_run_ended_complete(self, claim: WriterClaim) -> bool:
        home, record = claim.home, claim.stored_record()
        if home is None or record is None or claim.run_lease_state() is not LeaseState.FREE:
            return False
        from tbshim._upload.readback import has_ended_complete

        return has_ended_complete(home.folder, home.registry, record)

    def _confirm_script_run(self, confirm_by: float, has_uploaded_all: bool) -> None:
        """Wait for W&B to confirm our rows in a run that the script has now ended."""
        if self._claim:
            self._claim.release()
        is_waiting = self._status.awaits_confirmation
        if is_waiting and has_uploaded_all and self._client and self._last_leader:
            self._client.mark_finished_by_script()
            seconds = confirm_by - self.machine.uptime()
            is_waiting = self._last_leader.uploader.confirm(seconds) is None
        self._update_status(awaits_confirmation=is_waiting, has_asked_server=True)

    def _on_error(self, what: str, error: Exception) -> None:
        """End the upload after an error that is not retried."""
        self.reporter.debug(f"the upload stops: {describe_error(error)}")
        phase = UploadPhase.FAILED
        if isinstance(error, protocols.WandbUnusable):
            phase = UploadPhase.DISABLED
            if str(error):
                self.reporter.warn_once("wandb", error.warning())
        elif isinstance(error, RunBroken):
            phase = UploadPhase.CONNECTING
        elif isinstance(error, protocols.FolderGone):
            phase = UploadPhase.CLOSED
        elif not self._must_stop:  # else `close()` reports the loss
            self.reporter.failure("W&B logging has stopped", error)
        try:
            if self._leader:
                self._leader.uploader.abandon()
        finally:
            self._stop(phase)

    def _release_leader(self) -> "Leader | None":
        """Release the run's lease if this process has it, and return the former leader."""
        leader, self._leader = self._leader, None
        if leader:
            leader.release()
        return leader

    def _release(self, is_run_broken: bool = False) -> None:
        """Release the lease, and the request to lead unless the script's run still needs it."""
        leader = self._release_leader()
        is_script_run = leader and self._client and self._client.is_joined and not is_run_broken
        # A follower must not resume the run before the script has ended it.
        if self._claim and not (leader and is_script_run and leader.streams.others_live()):
            self._claim.release()

    def _stop(self, phase: UploadPhase, awaits_confirmation: bool = False) -> None:
        """End the upload. CONNECTING means that the run is broken, and will be resumed."""
        is_run_broken = phase is UploadPhase.CONNECTING
        if not awaits_confirmation:
            self._release(is_run_broken)
        self._update_status(
            state=phase,
            has_ended=True,
            is_run_broken=is_run_broken,
            awaits_confirmation=awaits_confirmation,
            exit_code=self._last_leader.streams.exit_code_for_wandb() if self._last_leader else 0,
        )

    def _report_as_follower(self, claim: WriterClaim) -> None:
        """Show in the status that another process uploads, and the run's URL once it has one."""
        for live in self._streams_in_run(claim):
            live.delivery.is_left_to_leader = True
        is_reported = self._status.has_started and self._status.is_follower
        if not is_reported and (record := claim.stored_record()):
            self._report_run(record, is_follower=True)

    def _report_run(self, record: RunRecord, is_follower: bool) -> None:
        names = {"run_id": record.wandb_id, "project": record.project, "entity": record.entity}
        self._update_status(
            state=UploadPhase.RUNNING,
            url=None if record.is_offline else record.url,
            run_names=names,
            has_started=record.is_offline or record.url is not None,
            is_follower=is_follower,
            run_handle=self._client.run_handle if self._client else None,
        )

    def _update_status(self, **changes: object) -> None:
        status = dataclasses.replace(self._status, **changes)  # type: ignore[arg-type]
        if status != self._status:
            self._status = status
            self.on_change()


def _merge_commands(old: UploadCommand, new: UploadCommand) -> UploadCommand:
    """Return `new`, without taking back anything that `old` has asked for."""
    return dataclasses.replace(
        new,
        streams=max(old.streams, new.streams, key=len),
        must_start_now=old.must_start_now or new.must_start_now,
        needs_run=old.needs_run or new.needs_run,
        drains=max(old.drains, new.drains),
        url_requests=max(old.url_requests, new.url_requests),
        must_stop=old.must_stop or new.must_stop,
    )
