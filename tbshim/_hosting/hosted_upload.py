"""One upload, as the trainer sees it. The work is done in a side process."""

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path

from tbshim._base import switches
from tbshim._base.counts import WandbCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag, Worker
from tbshim._folder.storage.machine import THIS_MACHINE
from tbshim._hosting.messages import Line, Request, Role, Setup
from tbshim._hosting.side_process import new_key, side_process_for
from tbshim._upload.orders import Order, OwnStream, Status, UploadState

# An upload that is told to stop only has to end its run. This is long enough to learn of an outage.
STOP_SECONDS = 15
# Starting the side process takes some ten milliseconds. Nobody waits longer for a stuck one.
_SIDE_PROCESS_SECONDS = 1
# Of `close_timeout`. The wait for a confirmation must be over before the program gives up on us.
_SHARE_FOR_CONFIRMING = 0.8
# How late a wait for the disk notices that the upload is to stop.
_STOP_POLL_SECONDS = 0.1


class HostedUpload:
    """Any thread may call it. Only the methods that say so wait.

    What it is told takes effect in order, each thing once the files that it concerns are written,
    and none before the flag `after` is set. `on_status` is shown each status that comes.
    """

    def __init__(
        self,
        setup: Setup,
        reporter: Reporter,
        *,
        after: Flag | None = None,
        start_delay: float = 0,
        on_status: Callable[[Status], None] = lambda status: None,
    ) -> None:
        self.setup = setup
        self.status = Status()
        self.has_started = Flag()  # it is also set if the upload ends before it gets that far
        self.has_delivered = Flag()  # likewise
        self.has_ended = Flag()
        self._after = after
        self._progress_at = -math.inf
        self._reporter = reporter
        self._on_status = on_status
        self._order = Order(start_at=THIS_MACHINE.uptime() + start_delay)
        # Any thread sets these, so they are kept apart from the order, which one thread changes.
        self._is_hurried = False
        self._needs_run = False
        self._must_stop = False
        self._is_moving = False
        self._counts: dict[str, WandbCounts] = {}  # by stream
        self._drains: list[Flag] = []
        self._url_requests: list[Flag] = []
        self._has_asked_server = Flag()
        self._reported_exits: dict[Path, int] = {}
        self._has_said_address = setup.programs_options is not None
        self._key = new_key()
        self._process = side_process_for(setup)
        self._host_has_ended = Flag()
        self._worker = Worker("orders", reporter.failure)
        if after:
            self._worker.put(lambda: self._wait_for(after))
        if (setup.programs_options or {}).get("mode") == "disabled":
            self._finish(Status(UploadState.DISABLED, has_ended=True))
        else:
            self._process.add(self._key, self)
            self._give()

    @property
    def is_at_work(self) -> bool:
        """Whether it may be using a wandb-core."""
        return not (self.has_delivered.is_set or self._host_has_ended.is_set)

    def seconds_without_progress(self) -> float:
        """Return for how long it has been waiting for W&B, or for an upload that may be."""
        if self.status.is_starting and (self._after is None or self._after.is_set):
            self._progress_at = time.monotonic()
        return time.monotonic() - self._progress_at

    def wait_for_start_of_side_process(self) -> None:
        """Wait briefly, so that the program never sees the child that forks it."""
        if not self._process.is_running:
            self._process.update_soon().wait(_SIDE_PROCESS_SECONDS)

    def wait_until_side_process_knows(self) -> None:
        """Wait briefly. Afterwards what is written reaches W&B, whatever happens to the trainer."""
        knows = Flag()
        self._worker.put(lambda: self._process.update_soon(knows))
        knows.wait(_SIDE_PROCESS_SECONDS)

    def add(self, stream: OwnStream, written: Flag, counts: WandbCounts) -> None:
        """Upload a stream. The first one decides which run this is."""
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
        end_by = began + _SHARE_FOR_CONFIRMING * self.setup.config.close_timeout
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

    def move_to(self, setup: Setup) -> None:
        """Let go of the run, and resume it in another wandb-core."""
        self._is_moving = True
        self._give()
        self._worker.put(lambda: self._move(setup))

    def stop(self) -> None:
        """Let go of the run, with whatever it has by now. Then set `has_ended`."""
        if not (self.has_ended.is_set or self._must_stop):
            self._must_stop = True
            self._give()
            self._worker.put(self._see_to_stop)

    def kill(self) -> None:
        """Give up on an upload that does not stop."""
        if not self.has_ended.is_set:
            self._process.kill_upload(self._key)
            self._finish(dataclasses.replace(self.status, state=UploadState.FAILED, has_ended=True))

    def confirm_programs_run(self, has_uploaded_all: bool) -> Flag:
        """The program has ended its run. Return a flag that is set once W&B has been asked."""
        seconds = _SHARE_FOR_CONFIRMING * self.setup.config.close_timeout
        self._order = dataclasses.replace(
            self._order,
            confirm_by=THIS_MACHINE.uptime() + seconds,
            has_program_uploaded_all=has_uploaded_all,
        )
        self._process.update_soon()
        return self._has_asked_server

    def check_exit(self, journal: Path, reported: int) -> bool:
        """Have the side process, if that outlives us, correct the run's status after the exit."""
        if not (self._process.is_detached and self.status.state is UploadState.CLOSED):
            return False
        self._reported_exits = self._reported_exits | {journal: reported}
        self._process.add(self._key, self)
        self._process.update_soon().wait(_SIDE_PROCESS_SECONDS)
        return True

    def request(self) -> Request:
        role = Role.UPLOAD
        if self.has_ended.is_set:
            role = Role.WATCH if self.status.awaits_confirmation else Role.CHECK_EXIT
        order = dataclasses.replace(self._present_order(), was_started=self.status.has_started)
        return Request(role, self.setup, order, self._reporter.wants_debug, self._reported_exits)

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

    def note_death_of_side_process(self) -> None:
        """Another takes its place, and goes on with all but a confirmation."""
        if self.has_ended.is_set:
            self._has_asked_server.set()

    def do_without_side_process(self, reason: str) -> None:
        if self.has_ended.is_set:
            return
        state = UploadState.FAILED  # so a private folder is kept, and `close()` names it
        if self.setup.config.with_tensorboard:
            state = UploadState.DISABLED
            self._reporter.once(
                "side",
                f"no process can be started to upload to W&B ({reason}). The log folder is"
                " complete: run tbshim sync on it",
            )
        self._finish(dataclasses.replace(self.status, state=state, has_ended=True))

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
        if not self.has_ended.is_set:
            self._process.update_soon()

    def _start_anew(self, setup: Setup) -> None:
        """The upload so far has ended. Start another, with another wandb-core."""
        last_process, last_key = self._process, self._key
        self._process = side_process_for(setup)
        self._key = new_key()
        last_process.remove(last_key)
        self.setup = setup
        self._host_has_ended = Flag()
        self._is_moving = False
        self._process.add(self._key, self)
        self._give()

    def _move(self, setup: Setup) -> None:
        if not self._has_host_ended_in(STOP_SECONDS):
            self._process.kill_upload(self._key)
        self._host_has_ended.set()
        if not (self._must_stop or self.has_ended.is_set):
            self._start_anew(setup)

    def _see_to_stop(self) -> None:
        if not self._has_host_ended_in(STOP_SECONDS):
            self.kill()
        elif not self.has_ended.is_set:
            self._finish(dataclasses.replace(self.status, state=UploadState.CLOSED, has_ended=True))

    def _has_host_ended_in(self, seconds: float) -> bool:
        return not self._order.streams or self._host_has_ended.wait(seconds)

    def _take_status(self, status: Status) -> None:
        for stream, delivery in status.deliveries.items():
            self._counts[stream].deliveries[stream] = delivery
        if status.run_handle:  # for the side process that takes this one's place
            self.setup = dataclasses.replace(self.setup, handle=status.run_handle)
        self._on_status(status)
        is_last = status.has_ended and (
            self._must_stop or not (self._is_moving or status.is_run_broken)
        )
        before = self.status
        if status.progress != before.progress:
            self._progress_at = time.monotonic()
        if not status.has_started:  # a new host does not know yet
            status = dataclasses.replace(
                status, has_started=before.has_started, url=before.url, run_names=before.run_names
            )
        if is_last:
            self._finish(status)
        elif status.has_ended:
            self.status = dataclasses.replace(status, state=UploadState.CONNECTING, has_ended=False)
        else:
            self.status = status
        if status.has_started:
            self._say_address()
            self.has_started.set()
        if status.has_delivered and not (self._is_moving or status.has_ended):
            self.has_delivered.set()
        answered = self._url_requests[: None if status.has_started else status.url_requests]
        for done in (*self._drains[: status.drains], *answered):
            done.set()
        if status.has_ended:
            self._host_has_ended.set()
        if status.has_asked_server:
            self._reporter.wait_for_lines()
            self._has_asked_server.set()
        if status.is_run_broken and not (is_last or self._is_moving):
            self._reporter.debug("the trainer's Run no longer works, and another uploader goes on")
            self._needs_run = False
            self._start_anew(self.setup.with_own_core())

    def _finish(self, status: Status) -> None:
        self.status = status
        if status.has_started:
            self._say_address()
        self._reporter.wait_for_lines()
        if not (status.awaits_confirmation or self._reported_exits):
            self._process.remove(self._key)
        for flag in (
            self.has_started,
            self.has_delivered,
            self.has_ended,
            *self._drains,
            *self._url_requests,
        ):
            flag.set()

    def _say_address(self) -> None:
        if not (self._has_said_address or switches.is_on("WANDB_SILENT")):
            self._has_said_address = True
            address = self.status.url or f"the offline run {self.status.run_names['run_id']}"
            self._reporter.print(f"tbshim logs to {address}")
