"""One upload, as the trainer sees it. It moves between the side process and a thread."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from weakref import WeakKeyDictionary

from tbshim._base import switches
from tbshim._base.counts import WandbCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag, Worker
from tbshim._folder.journal.record_kinds import JournalRecord
from tbshim._folder.storage.machine import THIS_MACHINE
from tbshim._hosting.clients import open_client
from tbshim._hosting.messages import Line, Request, Role, Setup
from tbshim._hosting.side_process import side_process
from tbshim._hosting.stall_watch import StallWatch
from tbshim._upload.choose.claim import WriterClaim
from tbshim._upload.live.upload_thread import Surroundings, UploadThread
from tbshim._upload.orders import Order, OwnStream, Status, UploadState
from tbshim._upload.protocols import Client

# An upload that is told to stop only has to end its run. This is long enough to learn of an outage.
STOP_SECONDS = 15
# Starting the side process takes some ten milliseconds. Nobody waits longer for a stuck one.
_SIDE_PROCESS_SECONDS = 1
# Of `close_timeout`. The wait for a confirmation must be over before the program gives up on us.
_SHARE_FOR_CONFIRMING = 0.8
# How late a wait for the disk notices that the upload is to stop.
_STOP_POLL_SECONDS = 0.1


@dataclasses.dataclass
class InTrainer:
    """What an upload needs in order to share its run with the program."""

    client: Client
    on_connected: Callable[[], None] = lambda: None  # called once, on the upload's thread
    claim: WriterClaim | None = None


class HostedUpload:
    """Any thread may call it. Only the methods that say so wait.

    What it is told takes effect in order, each thing once the files that it concerns are written,
    and none before the flag `after` is set.
    """

    def __init__(
        self,
        setup: Setup,
        reporter: Reporter,
        *,
        after: Flag | None = None,
        start_delay: float = 0,
        shared: InTrainer | None = None,
        may_use_side_process: bool = True,
    ) -> None:
        self.status = Status()
        self.has_started = Flag()  # it is also set if the upload ends before it gets that far
        self.has_ended = Flag()
        self._setup = setup
        self._reporter = reporter
        self._has_side_process = may_use_side_process and uses_side_process(setup)
        self._order = Order(start_at=THIS_MACHINE.uptime() + start_delay)
        # Any thread sets these, so they are kept apart from the order, which one thread changes.
        self._is_hurried = False
        self._needs_run = False
        self._must_stop = False
        self._is_moving = False
        self._held: dict[str, dict[int, JournalRecord]] = {}
        self._counts: dict[str, WandbCounts] = {}  # by stream
        self._drains: list[Flag] = []
        self._url_requests: list[Flag] = []
        self._reported_exits: dict[Path, int] = {}
        self._has_said_address = setup.programs_options is not None
        self._key = side_process.new_key()
        self._thread: UploadThread | None = None
        self._shared: InTrainer | None = None
        self._host_has_ended = Flag()
        self._worker = Worker("orders", reporter.failure)
        if after:
            self._worker.put(lambda: self._wait_for(after))
        self._host(shared)

    @property
    def state(self) -> UploadState:
        """The state, after taking in the latest counts."""
        if thread := self._thread:
            self._take_counts(thread.status())
        return self.status.state

    @property
    def is_stuck_in_trainer(self) -> bool:
        """Ask it once the time for the end has run out."""
        return self._thread is not None and not self._host_has_ended.is_set

    def wait_for_start_of_side_process(self) -> None:
        """Wait briefly, so that the program never sees the child that forks it."""
        if self._has_side_process and not side_process.is_running:
            side_process.update_soon().wait(_SIDE_PROCESS_SECONDS)

    def wait_until_side_process_knows(self) -> None:
        """Wait briefly. Afterwards what is written reaches W&B, whatever happens to the trainer."""
        if self._has_side_process:
            knows = Flag()
            self._worker.put(lambda: side_process.update_soon(knows))
            knows.wait(_SIDE_PROCESS_SECONDS)

    def add(
        self, stream: OwnStream, written: Flag, held: dict[int, JournalRecord], counts: WandbCounts
    ) -> None:
        """Upload a stream. The first one decides which run this is."""
        self._held[stream.name] = held
        self._counts[stream.name] = counts
        self._change(written, lambda order: {"streams": (*order.streams, stream)})

    def drain(self, written: Flag, done: Flag) -> None:
        """Send every row so far, and then set `done`."""
        self._drains.append(done)
        self._change(written, lambda order: {"drains": order.drains + 1})
        if self.has_ended.is_set:
            done.set()

    def end(self, written: Flag, began: float) -> None:
        """Send everything and end the run, or leave that to its holder. Then set `has_ended`."""
        end_by = began + _SHARE_FOR_CONFIRMING * self._setup.config.close_timeout
        self._change(written, lambda order: {"end_by": end_by})

    def hurry(self) -> None:
        """Start the run now, since the program is waiting for it."""
        self._is_hurried = True
        self._give()

    def request_url(self, written: Flag, done: Flag) -> None:
        """Start the run now. Set `done` once it has started, or has turned out to be undecided."""
        self._url_requests.append(done)
        self._is_hurried = True
        self._change(written, lambda order: {"url_requests": order.url_requests + 1})
        if self.has_started.is_set:
            done.set()

    def need_run(self) -> None:
        """Let no other process take the run over."""
        if not self._needs_run:
            self._needs_run = True
            self._give()

    def move_to_trainer(self, shared: InTrainer) -> None:
        """Have the present host yield, and go on with another client on a thread."""
        self._is_moving = True
        self._give()
        self._worker.put(lambda: self._move(shared))

    def stop(self) -> None:
        """Let go of the run, with whatever it has by now. Then set `has_ended`."""
        if not (self.has_ended.is_set or self._must_stop):
            self._must_stop = True
            self._give()
            self._worker.put(self._see_to_stop)

    def kill(self) -> None:
        """Give up on an upload that does not stop."""
        if not self.has_ended.is_set:
            self._kill_host()
            self._finish(dataclasses.replace(self.status, state=UploadState.FAILED, has_ended=True))

    def confirm_programs_run(self) -> Flag | None:
        """The program has ended its run. Return a flag that is set once W&B has been asked."""
        seconds = _SHARE_FOR_CONFIRMING * self._setup.config.close_timeout
        return self._thread.confirm_programs_run(seconds) if self._thread else None

    def check_exit(self, journal: Path, reported: int) -> bool:
        """Have the side process, if there is one, correct the run's status after the exit."""
        if not (self._has_side_process and self.status.state is UploadState.CLOSED):
            return False
        self._reported_exits = self._reported_exits | {journal: reported}
        side_process.add(self._key, self)
        side_process.update_soon().wait(_SIDE_PROCESS_SECONDS)
        return True

    def request(self) -> Request:
        role = Role.WATCH if self._thread else Role.UPLOAD
        if self.has_ended.is_set and not self.status.awaits_confirmation:
            role = Role.CHECK_EXIT
        order = dataclasses.replace(self._present_order(), was_started=self.status.has_started)
        return Request(role, self._setup, order, self._reporter.wants_debug, self._reported_exits)

    def take_report(self, key: int, content: Status | Line | Exception) -> None:
        if isinstance(content, Status):
            if key == self._key:
                self._take_status(content)
        elif isinstance(content, Exception):
            self._reporter.keep_for_caller(content)
        elif content.is_debug:
            self._reporter.debug(content.text)
        else:
            self._reporter.say(content.text)

    def do_without_side_process(self, reason: str) -> None:
        self._has_side_process = False
        self._reporter.once("side", f"there is no side process ({reason}), so a thread uploads")
        if not (self._thread or self.has_ended.is_set):
            self._host(shared=None)

    def _present_order(self) -> Order:
        must_stop = self._must_stop or self._is_moving
        return dataclasses.replace(
            self._order, is_hurried=self._is_hurried, needs_run=self._needs_run, must_stop=must_stop
        )

    def _change(self, written: Flag, changes: Callable[[Order], dict[str, object]]) -> None:
        def change() -> None:
            if self._wait_for(written):
                self._order = dataclasses.replace(self._order, **changes(self._order))  # type: ignore[arg-type]
                self._give()

        self._worker.put(change)

    def _wait_for(self, flag: Flag) -> bool:
        while not flag.wait(_STOP_POLL_SECONDS):
            if self._must_stop:
                return False
        return True

    def _give(self) -> None:
        if self.has_ended.is_set:
            return
        if thread := self._thread:
            thread.give(self._present_order())
        if self._has_side_process:
            side_process.update_soon()
        else:
            self._watch_for_stall()

    def _watch_for_stall(self) -> None:
        if self._order.end_by is None and not self._must_stop:
            _without_side_process[self] = self._order.streams
            _stall_watch().start()
        else:
            _without_side_process.pop(self, None)

    def _host(self, shared: InTrainer | None) -> None:
        """Start the loop anew: on a thread if it is to share its run, or has no other place."""
        last_key = self._key
        self._key = side_process.new_key()
        self._host_has_ended = Flag()
        self._shared = shared
        self._order = dataclasses.replace(self._order, was_started=self.status.has_started)
        self._thread = None
        if (
            shared
            or not self._has_side_process
            or "WANDB_CONSOLE" in self._setup.trainer.environment
        ):
            self._thread = self._new_thread(shared)
        self._is_moving = False
        if self._has_side_process:
            side_process.add(self._key, self)
        side_process.remove(last_key)
        self._give()

    def _new_thread(self, shared: InTrainer | None) -> UploadThread:
        def on_change() -> None:
            if thread is self._thread:
                self._take_status(thread.status())

        def client() -> Client:
            return shared.client if shared else open_client(self._setup, self._reporter)

        surroundings = Surroundings(
            client, self._reporter, on_change, is_in_trainer=True, held=self._held
        )
        thread = UploadThread(surroundings, shared.claim if shared else None)
        return thread

    def _move(self, shared: InTrainer) -> None:
        if not self._has_host_ended_in(STOP_SECONDS):
            self._kill_host()
        if not (self._must_stop or self.has_ended.is_set):
            self._host(shared)

    def _see_to_stop(self) -> None:
        if not self._has_host_ended_in(STOP_SECONDS):
            self.kill()
        elif not self.has_ended.is_set:
            self._finish(dataclasses.replace(self.status, state=UploadState.CLOSED, has_ended=True))

    def _has_host_ended_in(self, seconds: float) -> bool:
        return not self._order.streams or self._host_has_ended.wait(seconds)

    def _kill_host(self) -> None:
        side_process.remove(self._key)
        if self._thread is None:
            side_process.kill()

    def _take_status(self, status: Status) -> None:
        self._take_counts(status)
        is_last = status.has_ended and (
            self._must_stop or not (self._is_moving or status.is_run_broken)
        )
        before = self.status
        if not status.has_started:  # a new host does not know yet
            status = dataclasses.replace(
                status, has_started=before.has_started, url=before.url, run_names=before.run_names
            )
        elif self._shared and not status.is_guest and status.state is UploadState.RUNNING:
            on_connected, self._shared.on_connected = self._shared.on_connected, lambda: None
            on_connected()
        if is_last:
            self._finish(status)
        elif status.has_ended:
            self.status = dataclasses.replace(status, state=UploadState.CONNECTING, has_ended=False)
        else:
            self.status = status
        if status.has_started:
            self._say_address()
            self.has_started.set()
        answered = self._url_requests[: None if status.has_started else status.url_requests]
        for done in (*self._drains[: status.drains], *answered):
            done.set()
        if status.has_ended:
            self._host_has_ended.set()
        if status.is_run_broken and not (is_last or self._is_moving):
            self._reporter.debug("the trainer's Run no longer works, and another uploader goes on")
            self._needs_run = False
            self._host(shared=None)

    def _take_counts(self, status: Status) -> None:
        for stream, delivery in status.deliveries.items():
            self._counts[stream].deliveries[stream] = delivery

    def _finish(self, status: Status) -> None:
        self.status = status
        _without_side_process.pop(self, None)
        if status.has_started:
            self._say_address()
        self._reporter.wait_for_lines()
        if not (status.awaits_confirmation or self._reported_exits):
            side_process.remove(self._key)
        for flag in (self.has_started, self.has_ended, *self._drains, *self._url_requests):
            flag.set()

    def _say_address(self) -> None:
        if not (self._has_said_address or switches.is_on("WANDB_SILENT")):
            self._has_said_address = True
            address = self.status.url or f"the offline run {self.status.run_names['run_id']}"
            self._reporter.print(f"tbshim logs to {address}")


# The uploads whose trainer has to watch itself, and their streams.
_without_side_process: WeakKeyDictionary[HostedUpload, tuple[OwnStream, ...]] = WeakKeyDictionary()


@functools.cache
def _stall_watch() -> StallWatch:
    def streams() -> list[OwnStream]:
        return [stream for of_one in list(_without_side_process.values()) for stream in of_one]

    return StallWatch(streams, Reporter().say)


os.register_at_fork(after_in_child=_without_side_process.clear)


def uses_side_process(setup: Setup) -> bool:
    return setup.config.standby or setup.config.uploader == "process"
