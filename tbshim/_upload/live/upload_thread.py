"""The loop that uploads a trainer's streams, on a thread of its side process."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

from tbshim._base.reporter import Reporter, describe
from tbshim._base.threads.worker import Flag
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._folder.leases import LeaseState
from tbshim._folder.storage.locations import open_folder
from tbshim._folder.storage.machine import THIS_MACHINE, Machine
from tbshim._folder.storage.open_folders import OpenFolders
from tbshim._upload.choose.claim import WriterClaim
from tbshim._upload.orders import Order, OwnStream, Status, UploadState
from tbshim._upload.policy import StopSignals, UploadPolicy
from tbshim._upload.protocols import (
    Client,
    FolderGone,
    LeaseLost,
    RunBroken,
    RunCancelled,
    RunLiveElsewhere,
    UploadStopped,
    WandbUnusable,
)
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.read.stream import LiveStream
from tbshim._upload.state.registry import Registry
from tbshim._upload.state.run_lease import RunLease
from tbshim._upload.state.run_record import RunRecord

if TYPE_CHECKING:  # a guest does without the code that reads events, which is most of our memory
    from tbshim._upload.live.holder import Holder

# As often as the trainer writes new batches.
_POLL_SECONDS = 0.25
# A guest reads the run's lease this often, which is once for each of its heartbeats.
_GUEST_POLL_SECONDS = 2
# The server is asked this often whether a trainer that we cannot reach is still running.
_ELSEWHERE_SECONDS = 15
# Evaluation may add to a row some seconds after training. Later, a second row is better than a
# chart that lags.
_POLICY = UploadPolicy(idle_seconds=30)


class UploadThread:
    """Gets live streams to one run, as its orders say. Any thread may call it, and none waits.

    It uploads while this process holds the run, and is a guest while another does; see `claim.py`.
    `open_client` is called once, and only by a holder. `on_change` is called when the status has
    changed in a way that someone may wait for.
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
        self._order = Order()  # as far as the thread has got
        self._status = Status()
        self._signals = StopSignals()
        self._streams: dict[str, LiveStream] = {}
        self._first_journal: JournalStream | None = None
        self._claim: WriterClaim | None = None
        self._client: Client | None = None
        self._holder: Holder | None = None
        self._last_holder: Holder | None = None  # it stays after the end
        self._was_guest = False
        self._must_stop = False
        self._next_try_at = 0.0
        self._worker = self._machine.worker("W&B", self._give_up, self._tick)

    def give(self, order: Order) -> Flag:
        """Return a flag that is set once the order is carried out. An outdated one does nothing."""
        if order.end_by is not None or order.must_stop:
            self._signals.shutdown.set()
        if order.must_stop:
            self._must_stop = True
            self._signals.deadline_passed.set()
            if holder := self._holder:
                holder.is_asked_to_hand_over.set()
        return self._worker.put(lambda: self._take(order))

    def status(self) -> Status:
        streams = self._streams.copy()
        deliveries = {name: copy.copy(live.delivery) for name, live in streams.items()}
        holder = self._last_holder
        return dataclasses.replace(
            self._status,
            deliveries=deliveries,
            progress=holder.uploader.progress if holder else 0,
            is_starting=self._client is None,
        )

    def _take(self, order: Order) -> None:
        if self._status.has_ended:
            if order.confirm_by is not None and not self._status.has_asked_server:
                self._confirm_programs_run(order.confirm_by, order.has_program_uploaded_all)
            return
        before = self._order
        self._order = order = _furthest(before, order)
        if order.must_stop:
            self._let_go()
            self._stop(UploadState.CLOSED)
            return
        for stream in order.streams[len(before.streams) :]:
            self._add(stream)
        if order.end_by is not None:
            self._end(order.end_by)
        elif order.drains > before.drains:
            self._work(lambda holder: holder.drain())
            self._report(drains=order.drains)
        if order.url_requests > before.url_requests and not self._status.has_ended:
            self._work(lambda holder: None)
            if self._claim and self._claim.home is None:
                self._report(likely_url=self._claim.likely_url, url_requests=order.url_requests)

    def _confirm_programs_run(self, deadline: float, has_uploaded_all: bool) -> None:
        if self._claim:
            self._claim.release()
        is_waiting = self._status.awaits_confirmation
        if is_waiting and has_uploaded_all and self._client and self._last_holder:
            self._client.note_finished_by_program()
            is_waiting = (
                self._last_holder.uploader.confirm(deadline - self._machine.uptime()) is None
            )
        self._report(awaits_confirmation=is_waiting, has_asked_server=True)

    def _add(self, stream: OwnStream) -> None:
        live = LiveStream(stream)
        self._streams[stream.name] = live
        if self._first_journal is None:
            folder = open_folder(stream.written_in, self._machine)
            places = OpenFolders()
            places.stand_ins[stream.written_in].add(stream.private_folder)
            self._first_journal = JournalStream(folder, stream.name, folders=places)
        if self._claim:
            self._claim.add_stream(stream)

    def _tick(self) -> float | None:
        if self._status.has_ended or not self._streams:
            return None
        if self._claim is None and not self._may_start():
            return _POLL_SECONDS
        self._work(self._sync_unless_orders_wait)
        if not self._status.is_guest:
            return _POLL_SECONDS
        return _GUEST_POLL_SECONDS

    def _may_start(self) -> bool:
        """With no project named, the program may be about to name one, or to disable W&B."""
        if self._order.is_hurried or self._order.was_started:
            return True
        if self._machine.uptime() < self._order.start_at:
            return False
        settings = self._settings()
        has_run = Registry(open_folder(self._order.streams[0].log_folder)).has_runs()
        return has_run or bool(settings.project) or settings.has_second_step

    def _settings(self) -> StreamSettings:
        """Return those of the first stream, as they stand."""
        if self._first_journal is None:
            return StreamSettings()
        self._first_journal.refresh()
        return self._first_journal.spec.settings

    def _work(self, method: "Callable[[Holder], None]") -> None:
        """Call a method of the holder, if this process is that or can become it."""
        claim = self._open_claim()
        claim.must_decide = self._order.needs_run or self._order.drains > self._status.drains
        self._review(claim)
        if self._holder and self._needs_run() and not claim.needs_run:
            claim.needs_run = True
            if not claim.pin():  # another process has asked first
                self._holder.is_asked_to_hand_over.set()
        if self._holder and self._holder.is_asked_to_hand_over.is_set:
            self._reporter.debug("another process needs the run, and gets it")
            self._let_go()
        if self._holder is None:
            if self._machine.uptime() < self._next_try_at:
                return
            may_hold = self._needs_run() or claim.state_of_run() is LeaseState.FREE
            if may_hold if claim.home else claim.is_review_due():
                self._try_to_hold()
        if self._holder:
            self._call(self._holder, method)
        elif claim.home:
            self._wait_as_guest(claim)

    def _review(self, claim: WriterClaim) -> None:
        """Place the streams that have no run yet. A run that a later writer has left is ended."""
        if claim.home and claim.is_review_due():
            run_id = self._holder.lease.record.id if self._holder else None
            claim.review(run_id)
            if self._holder:
                is_same_run = claim.home is not None and claim.home.record.id == run_id
                self._holder.follow(self._streams_in_run(claim) if is_same_run else [])
                if not is_same_run:
                    self._end_run(self._holder)
        while claim.has_next_run:
            if self._holder is None and not self._has_run_ended_whole(claim):
                self._try_to_hold()
            if self._holder:
                self._end_run(self._holder)
            claim.leave_run()

    def _end_run(self, holder: "Holder") -> None:
        """Send the rest, end the run, and wait for W&B to show it."""
        self._call(holder, lambda holder: holder.finish())
        if self._holder:
            self._holder = None
            holder.release()
            holder.uploader.confirm()

    def _streams_in_run(self, claim: WriterClaim) -> list[LiveStream]:
        return [self._streams[stream.name] for stream in claim.streams]

    def _call(self, holder: "Holder", method: "Callable[[Holder], None]") -> None:
        try:
            holder.uploader.connect()
            self._report_run(holder.lease.record, is_guest=False)
            method(holder)
        except RunCancelled:
            self._let_go()
        except RunLiveElsewhere as error:
            if self._order.end_by is not None:
                raise
            self._reporter.once("elsewhere", f"this job's points wait, since {error}")
            self._next_try_at = self._machine.uptime() + _ELSEWHERE_SECONDS
            self._holder = None
            holder.release()
        except LeaseLost as error:
            self._reporter.debug(str(error))
            holder.uploader.abandon()
            self._let_go()

    def _sync_unless_orders_wait(self, holder: "Holder") -> None:
        """Take a new stream in first, so that all streams go into the same rows."""
        if not self._worker.has_tasks_waiting():
            holder.sync_once()

    def _open_claim(self) -> WriterClaim:
        if self._claim is None:
            if self._settings().mode == "disabled":  # by the program; a sync chooses its run
                raise WandbUnusable("")
            first, *others = self._order.streams
            is_gone = not (first.is_private or first.writers_file.exists())
            if is_gone and self._order.was_started and not self._settings().run_id:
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
        return self._order.needs_run or is_shared or any(s.is_private for s in self._order.streams)

    def _try_to_hold(self) -> None:
        claim = self._open_claim()
        if self._client and self._client.is_spent:
            raise RunBroken("another process has had the run")
        claim.needs_run = self._needs_run()
        if lease := claim.try_to_hold():
            try:
                self._hold(lease, claim)
            finally:
                if self._holder is None:
                    lease.release()
        elif claim.home and not self._was_guest:
            self._reporter.debug("another process holds the run, and uploads this one's points")
            self._was_guest = True

    def _hold(self, lease: RunLease, claim: WriterClaim) -> None:
        from tbshim._upload.live.holder import Holder

        client = self._open_client()
        if client.is_disabled():
            raise WandbUnusable("")
        policy = dataclasses.replace(_POLICY, takes_over=self._was_guest or self._order.was_started)
        streams = self._streams_in_run(claim)
        for live in streams:
            live.delivery.is_left_to_holder = False
        holder = Holder(
            lease, streams, client, policy, self._signals, lambda: claim.has_pin, self._reporter
        )
        self._holder = self._last_holder = holder
        if self._must_stop:
            holder.is_asked_to_hand_over.set()
        holder.begin()
        if not all(s.spec.version for s in holder.streams.all() if s.own):
            raise FolderGone  # just now

    def _let_go(self) -> None:
        """Stop being the holder. Rows that are still open are left to the next."""
        holder = self._holder
        if holder is None:
            return
        holder.is_asked_to_hand_over.set()
        if holder.uploader.is_connected:
            with contextlib.suppress(RunCancelled):
                holder.finish()
        self._holder = None
        self._was_guest = True
        holder.release()
        if self._client and self._client.is_spent and not self._must_stop:
            raise RunBroken("another process has the run")

    def _wait_as_guest(self, claim: WriterClaim) -> None:
        for live in self._streams_in_run(claim):
            live.delivery.is_left_to_holder = True
        # Until the holder has started the run, that has no address.
        has_address = self._status.has_started and self._status.is_guest
        if not has_address and (record := claim.stored_record()):
            self._report_run(record, is_guest=True)

    def _end(self, confirm_until: float) -> None:
        for live in self._streams.values():
            live.has_writer = False
        while self._streams and not self._leave_to_holder_or_hold():
            if holder := self._holder:
                self._call(holder, lambda holder: holder.finish())
                if self._holder and not holder.uploader.totals().was_interrupted:
                    break
                self._let_go()  # a process that wants the run has interrupted it
        holder = self._holder
        self._release()
        self._report(has_delivered=True)
        if holder:
            holder.uploader.confirm(confirm_until - self._machine.uptime())
        client = self._client if holder else None
        is_unconfirmed = client is not None and client.is_joined and client.mode() == "online"
        self._stop(UploadState.CLOSED, awaits_confirmation=is_unconfirmed)

    def _leave_to_holder_or_hold(self) -> bool:
        """Return True if another process is sure to upload our last points; else become holder."""
        if self._must_stop:
            raise UploadStopped("its time has run out")
        claim = self._open_claim()
        claim.must_decide = True
        if claim.home is None and self._order.was_started:
            self._wait_for_last_rows(claim)
        elif claim.home is None:
            self._try_to_hold()
        self._review(claim)
        while self._holder is None:
            state = claim.state_of_run()
            is_in_good_hands = state is LeaseState.LIVE and not self._needs_run()
            if is_in_good_hands or self._has_run_ended_whole(claim):
                self._wait_as_guest(claim)
                return True
            if state is LeaseState.FREE or self._needs_run():
                self._try_to_hold()
            elif self._machine.wait(self._signals.deadline_passed, claim.poll_seconds):
                raise UploadStopped("the process that uploads this run did not finish in time")
        return False

    def _wait_for_last_rows(self, claim: WriterClaim) -> None:
        """Wait for those of the uploader before, without the lease, which a restart may want."""
        from tbshim._upload.send import standing

        claim.review(held_id=None)
        if (home := claim.home) and claim.state_of_run() is LeaseState.FREE:
            stop = self._signals.deadline_passed
            standing.wait_for_last_rows(home.registry, home.record, self._open_client, stop)

    def _open_client(self) -> Client:
        self._client = self._client or self._new_client()
        return self._client

    def _has_run_ended_whole(self, claim: WriterClaim) -> bool:
        home, record = claim.home, claim.stored_record()
        if home is None or record is None or claim.state_of_run() is not LeaseState.FREE:
            return False
        from tbshim._upload.send.standing import has_ended_whole

        return has_ended_whole(home.folder, home.registry, record)

    def _give_up(self, what: str, error: Exception) -> None:
        self._reporter.debug(f"the upload stops: {describe(error)}")
        state = UploadState.FAILED
        if isinstance(error, WandbUnusable):
            state = UploadState.DISABLED
            if str(error):
                self._reporter.once("wandb", error.line())
        elif isinstance(error, RunBroken):
            state = UploadState.CONNECTING
        elif isinstance(error, FolderGone):
            state = UploadState.CLOSED
        elif not self._must_stop:  # else `close()` reports the loss
            self._reporter.failure("W&B logging has stopped", error)
        try:
            if self._holder:
                self._holder.uploader.abandon()
        finally:
            self._stop(state, is_run_broken=isinstance(error, RunBroken))

    def _release(self, is_broken: bool = False) -> None:
        is_program_still_uploading = False
        if holder := self._holder:
            self._holder = None
            holder.release()
            is_joined = self._client is not None and self._client.is_joined and not is_broken
            is_program_still_uploading = is_joined and bool(holder.streams.others_live())
        # A guest must not resume the run before the program has ended it.
        if self._claim and not is_program_still_uploading:
            self._claim.release()

    def _stop(
        self, state: UploadState, awaits_confirmation: bool = False, is_run_broken: bool = False
    ) -> None:
        if not awaits_confirmation:
            self._release(is_run_broken)
        self._report(
            state=state,
            has_ended=True,
            is_run_broken=is_run_broken,
            awaits_confirmation=awaits_confirmation,
            exit_code=self._last_holder.uploader.exit_code() if self._last_holder else 0,
        )

    def _report_run(self, record: RunRecord, is_guest: bool) -> None:
        address = record.address
        is_offline = record.last_start.is_offline
        self._report(
            state=UploadState.RUNNING,
            url=None if is_offline else address.url,
            run_names={
                "run_id": record.wandb_id,
                "project": address.project,
                "entity": address.entity,
            },
            has_started=is_offline or address.url is not None,
            is_guest=is_guest,
            run_handle=self._client.run_handle if self._client else None,
        )

    def _report(self, **changes: object) -> None:
        status = dataclasses.replace(self._status, **changes)  # type: ignore[arg-type]
        if status != self._status:
            self._status = status
            self._on_change()


def _furthest(one: Order, other: Order) -> Order:
    """Every field of an order only grows."""
    return dataclasses.replace(
        other,
        streams=max(one.streams, other.streams, key=len),
        is_hurried=one.is_hurried or other.is_hurried,
        needs_run=one.needs_run or other.needs_run,
        drains=max(one.drains, other.drains),
        url_requests=max(one.url_requests, other.url_requests),
        must_stop=one.must_stop or other.must_stop,
    )
