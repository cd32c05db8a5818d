"""The thread in the uploader process that uploads a trainer's streams to one run."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from tbshim._base.reporter import Reporter, describe_error
from tbshim._base.threads import Flag
from tbshim._folder.leases import LeaseState
from tbshim._folder.log_folder import open_folder
from tbshim._folder.machine import THIS_MACHINE, Machine, OpenFolders
from tbshim._folder.record_kinds import StreamSettings
from tbshim._reading.journal_stream import JournalStream, LiveStream
from tbshim._runs.protocols import (
    Client,
    FolderGone,
    LeaseLost,
    RunBroken,
    RunCancelled,
    RunLiveElsewhere,
    StopSignals,
    TrainerStream,
    UploadCommand,
    UploadPhase,
    UploadPolicy,
    UploadStatus,
    UploadStopped,
    WandbUnusable,
)
from tbshim._runs.registry import Registry
from tbshim._runs.run_lease import RunLease
from tbshim._runs.run_record import RunRecord
from tbshim._upload.claim import WriterClaim

if TYPE_CHECKING:  # a follower does without the code that reads events, which is most of our memory
    from tbshim._upload.leader import Leader

# As often as the trainer writes new batches.
_POLL_SECONDS = 0.25
# A follower reads the run's lease this often, which is once for each of its heartbeats.
_FOLLOWER_POLL_SECONDS = 2
# The server is asked this often whether a trainer that we cannot reach is still running.
_ELSEWHERE_SECONDS = 15
# Evaluation may add to a row some seconds after training. Later, a second row is better than a
# chart that lags.
_POLICY = UploadPolicy(idle_seconds=30)


class UploadThread:
    """Gets live streams to one run, as its orders say. Any thread may call it, and none waits.

    It uploads while this process holds the run, and is a follower while another does; see
    `claim.py`. `open_client` is called once, and only by a leader. `on_change` is called when the
    status has changed in a way that someone may wait for.
    """

    def __init__(
        self,
        open_client: Callable[[], Client],
        reporter: Reporter,
        on_change: Callable[[], None],
        machine: Machine = THIS_MACHINE,
    ) -> None:
        self._new_client = open_client
        self._reporter = reporter
        self._on_change = on_change
        self._machine = machine
        self._command = UploadCommand()  # as far as the thread has got
        self._status = UploadStatus()
        self._signals = StopSignals()
        self._streams: dict[str, LiveStream] = {}
        self._first_journal: JournalStream | None = None
        self._claim: WriterClaim | None = None
        self._client: Client | None = None
        self._leader: Leader | None = None
        self._last_leader: Leader | None = None  # it stays after the end
        self._was_follower = False
        self._must_stop = False
        self._next_try_at = 0.0
        self._worker = self._machine.worker("W&B", self._give_up, self._tick)

    def send(self, command: UploadCommand) -> Flag:
        """Return a flag that is set once the order is carried out. An outdated one does nothing."""
        if command.end_by is not None or command.must_stop:
            self._signals.shutdown.set()
        if command.must_stop:
            self._must_stop = True
            self._signals.deadline_passed.set()
            if leader := self._leader:
                leader.must_step_down.set()
        return self._worker.put(lambda: self._take(command))

    def status(self) -> UploadStatus:
        streams = self._streams.copy()
        deliveries = {name: copy.copy(live.delivery) for name, live in streams.items()}
        leader = self._last_leader
        return dataclasses.replace(
            self._status,
            deliveries=deliveries,
            progress=leader.uploader.progress if leader else 0,
            is_starting=self._client is None,
        )

    def _take(self, command: UploadCommand) -> None:
        if self._status.has_ended:
            if command.confirm_by is not None and not self._status.has_asked_server:
                self._confirm_script_run(command.confirm_by, command.has_script_uploaded_all)
            return
        before = self._command
        self._command = command = _furthest(before, command)
        if command.must_stop:
            self._step_down()
            self._stop(UploadPhase.CLOSED)
            return
        for stream in command.streams[len(before.streams) :]:
            self._add(stream)
        if command.end_by is not None:
            self._end(command.end_by)
        elif command.drains > before.drains:
            self._work(lambda leader: leader.drain())
            self._report(drains=command.drains)
        if command.url_requests > before.url_requests and not self._status.has_ended:
            self._work(lambda leader: None)
            if self._claim and self._claim.home is None:
                self._report(likely_url=self._claim.likely_url, url_requests=command.url_requests)

    def _confirm_script_run(self, deadline: float, has_uploaded_all: bool) -> None:
        if self._claim:
            self._claim.release()
        is_waiting = self._status.awaits_confirmation
        if is_waiting and has_uploaded_all and self._client and self._last_leader:
            self._client.mark_finished_by_script()
            is_waiting = (
                self._last_leader.uploader.confirm(deadline - self._machine.uptime()) is None
            )
        self._report(awaits_confirmation=is_waiting, has_asked_server=True)

    def _add(self, stream: TrainerStream) -> None:
        live = LiveStream(stream)
        self._streams[stream.name] = live
        if self._first_journal is None:
            folder = open_folder(stream.written_in, self._machine)
            places = OpenFolders()
            places.fallback_folders[stream.written_in].add(stream.private_folder)
            self._first_journal = JournalStream(folder, stream.name, folders=places)
        if self._claim:
            self._claim.add_stream(stream)

    def _tick(self) -> float | None:
        if self._status.has_ended or not self._streams:
            return None
        if self._claim is None and not self._may_start():
            return _POLL_SECONDS
        self._work(self._sync_unless_commands_wait)
        if not self._status.is_follower:
            return _POLL_SECONDS
        return _FOLLOWER_POLL_SECONDS

    def _may_start(self) -> bool:
        """With no project named, the script may be about to name one, or to disable W&B."""
        if self._command.must_start_now or self._command.was_started:
            return True
        if self._machine.uptime() < self._command.start_at:
            return False
        settings = self._settings()
        has_run = Registry(open_folder(self._command.streams[0].log_folder)).has_runs()
        return has_run or bool(settings.project) or settings.has_second_step

    def _settings(self) -> StreamSettings:
        """Return those of the first stream, as they stand."""
        if self._first_journal is None:
            return StreamSettings()
        self._first_journal.refresh()
        return self._first_journal.spec.settings

    def _work(self, method: "Callable[[Leader], None]") -> None:
        """Call a method of the leader, if this process is that or can become it."""
        claim = self._open_claim()
        claim.must_decide = self._command.needs_run or self._command.drains > self._status.drains
        self._review(claim)
        if self._leader and self._needs_run() and not claim.needs_run:
            claim.needs_run = True
            if not claim.request_leadership():  # another process has asked first
                self._leader.must_step_down.set()
        if self._leader and self._leader.must_step_down.is_set:
            self._reporter.debug("another process needs the run, and gets it")
            self._step_down()
        if self._leader is None:
            if self._machine.uptime() < self._next_try_at:
                return
            may_lead = self._needs_run() or claim.run_lease_state() is LeaseState.FREE
            if may_lead if claim.home else claim.is_assignment_due():
                self._try_to_lead()
        if self._leader:
            self._call(self._leader, method)
        elif claim.home:
            self._wait_as_follower(claim)

    def _review(self, claim: WriterClaim) -> None:
        """Place the streams that have no run yet. A run that a later writer has left is ended."""
        if claim.home and claim.is_assignment_due():
            run_id = self._leader.lease.record.id if self._leader else None
            claim.assign_runs(run_id)
            if self._leader:
                is_same_run = claim.home is not None and claim.home.record.id == run_id
                self._leader.follow(self._streams_in_run(claim) if is_same_run else [])
                if not is_same_run:
                    self._end_run(self._leader)
        while claim.has_next_run:
            if self._leader is None and not self._has_run_ended_complete(claim):
                self._try_to_lead()
            if self._leader:
                self._end_run(self._leader)
            claim.leave_run()

    def _end_run(self, leader: "Leader") -> None:
        """Send the rest, end the run, and wait for W&B to show it."""
        self._call(leader, lambda leader: leader.finish())
        if self._leader:
            self._leader = None
            leader.release()
            leader.uploader.confirm()

    def _streams_in_run(self, claim: WriterClaim) -> list[LiveStream]:
        return [self._streams[stream.name] for stream in claim.streams]

    def _call(self, leader: "Leader", method: "Callable[[Leader], None]") -> None:
        try:
            leader.uploader.connect()
            self._report_run(leader.lease.record, is_follower=False)
            method(leader)
        except RunCancelled:
            self._step_down()
        except RunLiveElsewhere as error:
            if self._command.end_by is not None:
                raise
            self._reporter.warn_once("elsewhere", f"this job's points wait, since {error}")
            self._next_try_at = self._machine.uptime() + _ELSEWHERE_SECONDS
            self._leader = None
            leader.release()
        except LeaseLost as error:
            self._reporter.debug(str(error))
            leader.uploader.abandon()
            self._step_down()

    def _sync_unless_commands_wait(self, leader: "Leader") -> None:
        """Take a new stream in first, so that all streams go into the same rows."""
        if not self._worker.has_tasks_waiting():
            leader.sync_once()

    def _open_claim(self) -> WriterClaim:
        if self._claim is None:
            if self._settings().mode == "disabled":  # by the script; a sync chooses its run
                raise WandbUnusable("")
            first, *others = self._command.streams
            is_gone = not (first.is_private or first.writer_file.exists())
            if is_gone and self._command.was_started and not self._settings().run_id:
                raise FolderGone  # with it has gone which run this is
            folder = open_folder(first.log_folder, self._machine)
            stop = self._signals.deadline_passed
            self._claim = WriterClaim(folder, first, stop, self._reporter)
            for stream in others:
                self._claim.add_stream(stream)
        self._claim.stop = self._signals.deadline_passed
        return self._claim

    def _needs_run(self) -> bool:
        """Nobody else could read a private stream; and in shared mode, each process uploads."""
        is_shared = self._claim is not None and self._claim.is_shared
        return (
            self._command.needs_run or is_shared or any(s.is_private for s in self._command.streams)
        )

    def _try_to_lead(self) -> None:
        claim = self._open_claim()
        if self._client and self._client.has_lost_run_object:
            raise RunBroken("another process has had the run")
        claim.needs_run = self._needs_run()
        if lease := claim.try_to_lead():
            try:
                self._lead(lease, claim)
            finally:
                if self._leader is None:
                    lease.release()
        elif claim.home and not self._was_follower:
            self._reporter.debug("another process holds the run, and uploads this one's points")
            self._was_follower = True

    def _lead(self, lease: RunLease, claim: WriterClaim) -> None:
        from tbshim._upload.leader import Leader

        client = self._open_client()
        if client.is_disabled():
            raise WandbUnusable("")
        policy = dataclasses.replace(
            _POLICY, takes_over=self._was_follower or self._command.was_started
        )
        streams = self._streams_in_run(claim)
        for live in streams:
            live.delivery.is_left_to_leader = False
        leader = Leader(
            lease,
            streams,
            client,
            policy,
            self._signals,
            lambda: claim.has_requested_lead,
            self._reporter,
        )
        self._leader = self._last_leader = leader
        if self._must_stop:
            leader.must_step_down.set()
        leader.begin()
        if not all(s.spec.version for s in leader.streams.all() if s.own):
            raise FolderGone  # just now

    def _step_down(self) -> None:
        """Stop being the leader. Rows that are still open are left to the next."""
        leader = self._leader
        if leader is None:
            return
        leader.must_step_down.set()
        if leader.uploader.is_connected:
            with contextlib.suppress(RunCancelled):
                leader.finish()
        self._leader = None
        self._was_follower = True
        leader.release()
        if self._client and self._client.has_lost_run_object and not self._must_stop:
            raise RunBroken("another process has the run")

    def _wait_as_follower(self, claim: WriterClaim) -> None:
        for live in self._streams_in_run(claim):
            live.delivery.is_left_to_leader = True
        # Until the leader has started the run, that has no address.
        has_address = self._status.has_started and self._status.is_follower
        if not has_address and (record := claim.stored_record()):
            self._report_run(record, is_follower=True)

    def _end(self, confirm_until: float) -> None:
        for live in self._streams.values():
            live.has_writer = False
        while self._streams and not self._leave_to_leader_or_lead():
            if leader := self._leader:
                self._call(leader, lambda leader: leader.finish())
                if self._leader and not leader.uploader.totals().was_interrupted:
                    break
                self._step_down()  # a process that wants the run has interrupted it
        leader = self._leader
        self._release()
        self._report(has_delivered=True)
        if leader:
            leader.uploader.confirm(confirm_until - self._machine.uptime())
        client = self._client if leader else None
        is_unconfirmed = client is not None and client.is_joined and client.mode() == "online"
        self._stop(UploadPhase.CLOSED, awaits_confirmation=is_unconfirmed)

    def _leave_to_leader_or_lead(self) -> bool:
        """Return True if another process is sure to upload our last points; else become leader."""
        if self._must_stop:
            raise UploadStopped("its time has run out")
        claim = self._open_claim()
        claim.must_decide = True
        if claim.home is None and self._command.was_started:
            self._wait_for_last_rows(claim)
        elif claim.home is None:
            self._try_to_lead()
        self._review(claim)
        while self._leader is None:
            state = claim.run_lease_state()
            is_in_good_hands = state is LeaseState.LIVE and not self._needs_run()
            if is_in_good_hands or self._has_run_ended_complete(claim):
                self._wait_as_follower(claim)
                return True
            if state is LeaseState.FREE or self._needs_run():
                self._try_to_lead()
            elif self._machine.wait(self._signals.deadline_passed, claim.poll_seconds):
                raise UploadStopped("the process that uploads this run did not finish in time")
        return False

    def _wait_for_last_rows(self, claim: WriterClaim) -> None:
        """Wait for those of the uploader before, without the lease, which a restart may want."""
        from tbshim._upload import readback

        claim.assign_runs(led_run_id=None)
        if (home := claim.home) and claim.run_lease_state() is LeaseState.FREE:
            stop = self._signals.deadline_passed
            readback.wait_for_last_rows(home.registry, home.record, self._open_client, stop)

    def _open_client(self) -> Client:
        self._client = self._client or self._new_client()
        return self._client

    def _has_run_ended_complete(self, claim: WriterClaim) -> bool:
        home, record = claim.home, claim.stored_record()
        if home is None or record is None or claim.run_lease_state() is not LeaseState.FREE:
            return False
        from tbshim._upload.readback import has_ended_complete

        return has_ended_complete(home.folder, home.registry, record)

    def _give_up(self, what: str, error: Exception) -> None:
        self._reporter.debug(f"the upload stops: {describe_error(error)}")
        state = UploadPhase.FAILED
        if isinstance(error, WandbUnusable):
            state = UploadPhase.DISABLED
            if str(error):
                self._reporter.warn_once("wandb", error.warning())
        elif isinstance(error, RunBroken):
            state = UploadPhase.CONNECTING
        elif isinstance(error, FolderGone):
            state = UploadPhase.CLOSED
        elif not self._must_stop:  # else `close()` reports the loss
            self._reporter.failure("W&B logging has stopped", error)
        try:
            if self._leader:
                self._leader.uploader.abandon()
        finally:
            self._stop(state, is_run_broken=isinstance(error, RunBroken))

    def _release(self, is_broken: bool = False) -> None:
        is_script_still_uploading = False
        if leader := self._leader:
            self._leader = None
            leader.release()
            is_joined = self._client is not None and self._client.is_joined and not is_broken
            is_script_still_uploading = is_joined and bool(leader.streams.others_live())
        # A follower must not resume the run before the script has ended it.
        if self._claim and not is_script_still_uploading:
            self._claim.release()

    def _stop(
        self, state: UploadPhase, awaits_confirmation: bool = False, is_run_broken: bool = False
    ) -> None:
        if not awaits_confirmation:
            self._release(is_run_broken)
        self._report(
            state=state,
            has_ended=True,
            is_run_broken=is_run_broken,
            awaits_confirmation=awaits_confirmation,
            exit_code=self._last_leader.uploader.exit_code() if self._last_leader else 0,
        )

    def _report_run(self, record: RunRecord, is_follower: bool) -> None:
        is_offline = record.is_offline
        self._report(
            state=UploadPhase.RUNNING,
            url=None if is_offline else record.url,
            run_names={
                "run_id": record.wandb_id,
                "project": record.project,
                "entity": record.entity,
            },
            has_started=is_offline or record.url is not None,
            is_follower=is_follower,
            run_handle=self._client.run_handle if self._client else None,
        )

    def _report(self, **changes: object) -> None:
        status = dataclasses.replace(self._status, **changes)  # type: ignore[arg-type]
        if status != self._status:
            self._status = status
            self._on_change()


def _furthest(one: UploadCommand, other: UploadCommand) -> UploadCommand:
    """Every field of an order only grows."""
    return dataclasses.replace(
        other,
        streams=max(one.streams, other.streams, key=len),
        must_start_now=one.must_start_now or other.must_start_now,
        needs_run=one.needs_run or other.needs_run,
        drains=max(one.drains, other.drains),
        url_requests=max(one.url_requests, other.url_requests),
        must_stop=one.must_stop or other.must_stop,
    )
