"""The queue of all writers' calls, and the thread that records them in order."""

import contextlib
import itertools
import os
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple, Protocol

from tbshim._base import records
from tbshim._base.records import DISABLED_STATS, CallKind, Calls
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag, Worker
from tbshim._folder.event_points import MIN_TEXTS_IN_DUMP, is_text
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import THIS_MACHINE, Machine
from tbshim._folder.record_kinds import JournalRecord
from tbshim._settings.config import WandBConfig
from tbshim._writer.appender import Appender
from tbshim._writer.recorder import Recorder
from tbshim._writer.tensors import DeviceTensor, UnencodedMedia, as_step

# The queue that every writer's calls go to, and the thread that empties it in their order.

# One flat list with five slots a call: its CallInfo, tag, value, step and wall time. A tuple for
# each call would set off garbage collection, which is slow over a heap the size of torch's.
call_queue: list[Any] = []
SLOTS = 5
INFO, TAG, VALUE, STEP, WALLTIME = range(SLOTS)

# Some milliseconds of work, after which training gets the GIL back.
_CALLS_AT_ONCE = 4096
# Under a second for the disk's thread. A much longer write would look like a disk that is stuck.
_CALLS_IN_A_WRITE = 16 * _CALLS_AT_ONCE
# What a kill can lose. Shorter rounds mean smaller batches, which cost more for each point.
_DISPATCH_SECONDS = 0.25
# A small part of a training step, which is how far a device usually lags.
_POLL_SECONDS = 0.01
_UNFINISHED_TYPES = frozenset((DeviceTensor, UnencodedMedia))


@dataclass(eq=False, slots=True)
class CallInfo:
    """What calls have in common. Neighbours with the very same object are recorded together."""

    recorder: Recorder
    kind: CallKind
    subfolder: str = ""
    to_wandb: bool = True
    media_bytes: int = 0


class Dispatcher:
    """Hands queued calls to their recorders. It encodes media, but never blocks on an output.

    It leaves calls in the queue while one of the `appenders` is behind.
    """

    def __init__(self, machine: Machine = THIS_MACHINE) -> None:
        self.appenders: weakref.WeakKeyDictionary[Appender, None] = weakref.WeakKeyDictionary()
        self.slots_taken = 0  # so far
        # While there are any, the queue is looked at unasked. This also keeps them alive.
        self._users: set[object] = set()
        self._device_deadlines: dict[object, float] = {}
        self._touched: dict[Recorder, None] = {}  # an ordered set: those with something to publish
        self._texts_held = 0  # by the last round
        self._worker = machine.worker("dispatcher", Reporter().failure, self._round)

    def add_user(self, user: object) -> None:
        self._users.add(user)
        self.wake()

    def remove_user(self, user: object) -> None:
        self._users.discard(user)

    def wake(self) -> None:
        """Start a round now."""
        self._worker.put()

    def set_device_deadline(self, key: object, deadline: float) -> None:
        """From then on, drop the tensors that a device has not computed, and do not wait."""
        self._device_deadlines[key] = deadline

    def clear_device_deadline(self, key: object) -> None:
        self._device_deadlines.pop(key, None)

    def _round(self) -> float | None:
        # What arrives meanwhile waits for the next round: small batches cost more.
        slots_left = self._slots_to_take()
        unpublished = 0
        while slots_left > 0 and not self._is_ahead() and (taken := self._dispatch(slots_left)):
            slots_left -= taken
            self.slots_taken += taken
            unpublished += taken
            if unpublished >= _CALLS_IN_A_WRITE * SLOTS:
                self._publish()
                unpublished = 0
        self._publish()
        if slots_left > 0:
            return _POLL_SECONDS
        if self._users or call_queue:
            return _DISPATCH_SECONDS
        return None

    def _is_ahead(self) -> bool:
        """Return whether a disk must catch up first. A close does not wait: it has a time limit."""
        appenders = [reference() for reference in self.appenders.keyrefs()]
        return not self._device_deadlines and any(a and a.is_behind() for a in appenders)

    def _slots_to_take(self) -> int:
        """A few arguments at the end may begin a dump, so they wait while more keep coming."""
        end = len(call_queue)
        texts = 0
        while texts < min(MIN_TEXTS_IN_DUMP, end // SLOTS):
            start = end - (texts + 1) * SLOTS
            if not _may_be_argument(call_queue[start + INFO], call_queue[start + VALUE]):
                break
            texts += 1
        self._texts_held = texts if self._texts_held < texts < MIN_TEXTS_IN_DUMP else 0
        return end - self._texts_held * SLOTS

    def _dispatch(self, most_slots: int) -> int:
        """Record the queue's first calls, and return how many slots that were.

        That is none if a device has yet to compute the very first.
        """
        slots = call_queue[: min(most_slots, _CALLS_AT_ONCE * SLOTS)]
        taken = len(slots)
        values_and_steps = slots[VALUE::SLOTS] + slots[STEP::SLOTS]
        if not _UNFINISHED_TYPES.isdisjoint(map(type, values_and_steps)):
            self._publish()  # encoding takes a while
            taken = self._count_ready_slots(slots)
            slots = _finish_calls(slots[:taken])
        start = 0
        foreseen_up_to = 0
        for info, group in itertools.groupby(slots[INFO::SLOTS]):
            stop = start + SLOTS * len(list(group))
            if start >= foreseen_up_to:
                foreseen_up_to = _foresee_texts(slots, start)
            calls = Calls(
                kind=info.kind,
                subfolder=info.subfolder,
                tags=slots[start + TAG : stop : SLOTS],
                values=slots[start + VALUE : stop : SLOTS],
                steps=slots[start + STEP : stop : SLOTS],
                walltimes=slots[start + WALLTIME : stop : SLOTS],
            )
            self._record(info, calls)
            start = stop
        del call_queue[:taken]
        return taken

    def _record(self, info: CallInfo, calls: Calls) -> None:
        try:
            if info.kind is CallKind.TASK:
                self._publish()
                (task,) = calls.values
                task()
            else:
                info.recorder.media_bytes_taken += info.media_bytes
                info.recorder.record(calls, info.to_wandb, info.media_bytes)
        except Exception as error:
            info.recorder.count_failure(f"{calls.tags[0]!r} was skipped", error, len(calls.tags))
        self._touched[info.recorder] = None

    def _publish(self) -> None:
        for recorder in self._touched:
            recorder.publish()
        self._touched.clear()

    def _count_ready_slots(self, slots: list[Any]) -> int:
        """Count up to a tensor that is not computed yet. A media call is taken by itself."""
        now = time.monotonic()
        may_wait = all(now < deadline for deadline in self._device_deadlines.copy().values())
        for start in range(0, len(slots), SLOTS):
            value = slots[start + VALUE]
            if may_wait and (_is_pending(value) or _is_pending(slots[start + STEP])):
                return start
            if type(value) is UnencodedMedia:
                return start or SLOTS
        return len(slots)


def _may_be_argument(info: CallInfo, value: Any) -> bool:
    if info.kind is not CallKind.EVENT or not info.recorder.settings_filter.takes_arguments:
        return False
    return info.to_wandb and type(value) is not UnencodedMedia and is_text(value)


def _foresee_texts(slots: list[Any], start: int) -> int:
    """Show the arguments that come next to their filters. Return the slot after the last."""
    while start < len(slots) and _may_be_argument(slots[start + INFO], slots[start + VALUE]):
        info, _, event, step, _ = slots[start : start + SLOTS]
        info.recorder.settings_filter.look_ahead(event, step or 0)
        start += SLOTS
    return start


def _is_pending(slot: Any) -> bool:
    return type(slot) in _UNFINISHED_TYPES and slot.is_pending()


def _finish_calls(slots: list[Any]) -> list[Any]:
    """Return the calls with their tensors read and their media encoded, less those that fail."""
    finished: list[Any] = []
    for start in range(0, len(slots), SLOTS):
        info, tag, value, step, walltime = slots[start : start + SLOTS]
        try:
            if type(step) is DeviceTensor:
                step = as_step(step.number())
            if type(value) is DeviceTensor:
                value = value.number()
            elif type(value) is UnencodedMedia:
                value = value.to_event(walltime)
            finished += (info, tag, value, step, walltime)
        except Exception as error:
            what = f"the tensor for {tag!r} cannot be read"
            if type(value) is UnencodedMedia:
                what = f"{value.method}({tag!r}) was skipped"
            info.recorder.media_bytes_taken += info.media_bytes
            info.recorder.count_failure(what, error)
    return finished


dispatcher = Dispatcher()
os.register_at_fork(after_in_child=call_queue.clear)
os.register_at_fork(after_in_child=dispatcher.__init__)  # type: ignore[misc]


# One writer's way into the queue that all writers share.

_POINT_KINDS = (*records.SCALAR_KINDS, CallKind.EVENT)
# About what the dispatcher takes to make room once.
_ROOM_POLL_SECONDS = 0.005
# It is to outlast the dispatcher's own wait for a disk.
_TIMEOUT_FACTOR = 1.2


@dataclass(slots=True)
class FastPath:
    """`add_scalar` may append to the queue by itself while that is shorter than `limit` slots."""

    limit: int = 0
    is_disabled: bool = False

    def open(self) -> None:
        if not self.is_disabled:
            self.limit = records.MAX_QUEUED_POINTS * SLOTS

    def close(self) -> None:
        self.limit = 0

    def disable(self) -> None:
        """Close it for good."""
        self.is_disabled = True
        self.close()


class WriterQueue:
    """Queues a writer's calls, within the queue's limits. It takes no lock; only `put` waits."""

    def __init__(self, recorder: Recorder, reporter: Reporter) -> None:
        self.fast_path = FastPath()
        self._recorder = recorder
        self._reporter = reporter
        self._media_bytes_put = 0
        self._overflowed = 0
        self._gave_up_at: int | None = None  # the dispatcher's `slots_taken`

    def put(self, info: CallInfo, tag: str, value: Any, step: Any, walltime: float) -> None:
        """Queue a call of the script's. If the queue is full, wait while it moves.

        If it stands still, the call is dropped and counted, and later ones without a wait.
        """
        if self._has_room(info) or self._wait_for_room(info):
            self._media_bytes_put += info.media_bytes
            call_queue.extend((info, tag, value, step, walltime))
            return
        if info.kind in _POINT_KINDS:
            self._overflowed += 1
        self._reporter.warn_once(
            "queue", "the queue of calls is full and stuck; points are dropped"
        )

    def put_record(self, record: JournalRecord) -> None:
        """Queue a record of our own, which always fits."""
        info = CallInfo(self._recorder, CallKind.RECORD)
        call_queue.extend((info, type(record).__name__, record, 0, time.time()))

    def put_record_if_room(self, record: JournalRecord) -> None:
        """Queue a record that is not worth a wait, nor the room of the script's points."""
        if len(call_queue) < records.MAX_QUEUED_POINTS * SLOTS // 2:
            self.put_record(record)

    def put_new_file(self) -> None:
        """Have the later calls go to a new event file."""
        info = CallInfo(self._recorder, CallKind.NEW_FILE, to_wandb=False)
        call_queue.extend((info, "", None, 0, 0.0))

    def put_task(self, task: Callable[[], object]) -> None:
        """Have the dispatcher run a function soon, once it has recorded the calls so far."""
        call_queue.extend((CallInfo(self._recorder, CallKind.TASK), "", task, 0, 0.0))
        dispatcher.wake()

    def has_room_for_copy(self, size: int) -> bool:
        """Half the room is kept for media that the caller then encodes, so that none is lost."""
        return self._media_bytes() + size <= records.MAX_QUEUED_BYTES / 2

    def queued_points(self) -> int:
        infos = call_queue[INFO::SLOTS]
        return sum(info.recorder is self._recorder and info.kind in _POINT_KINDS for info in infos)

    def lost_points(self) -> int:
        """Return the number of calls that found the queue full, or failed in it."""
        return self._overflowed + self._recorder.failed_calls

    def _has_room(self, info: CallInfo) -> bool:
        has_bytes = not info.media_bytes or self._media_bytes() < records.MAX_QUEUED_BYTES
        return has_bytes and len(call_queue) < records.MAX_QUEUED_POINTS * SLOTS

    def _wait_for_room(self, info: CallInfo) -> bool:
        """Return whether there is room."""
        while (taken := dispatcher.slots_taken) != self._gave_up_at:
            dispatcher.wake()
            deadline = THIS_MACHINE.uptime() + _TIMEOUT_FACTOR * records.STUCK_SECONDS
            while dispatcher.slots_taken == taken and not self._has_room(info):
                if THIS_MACHINE.uptime() > deadline:
                    self._gave_up_at = taken
                    return False
                time.sleep(_ROOM_POLL_SECONDS)
            if self._has_room(info):
                return True
        return False

    def _media_bytes(self) -> int:
        return self._media_bytes_put - self._recorder.media_bytes_taken


# A writer's files, as the training thread sees them: something to flush and to count.

# Longer than a loaded shared file system takes, and far below NCCL's timeout.
FLUSH_SECONDS = 10


def appender_for(
    config: WandBConfig,
    folder: LogFolder,
    writer_id: str,
    suffix: str,
    flush_secs: float,
    reporter: Reporter,
) -> Appender | None:
    """Without TensorBoard, the uploader reads a private folder. Without either, there is none."""
    is_private, has_uploader = not config.with_tensorboard, config.mode != "disabled"
    if is_private and not has_uploader:
        return None
    return Appender(folder, writer_id, suffix, flush_secs, reporter, is_private, has_uploader)


class EventFiles:
    """`appender` is as `appender_for` returns it."""

    def __init__(self, appender: Appender | None, queue: WriterQueue, reporter: Reporter) -> None:
        self.appender = appender
        if appender:
            dispatcher.appenders[appender] = None
        self._queue = queue
        self._reporter = reporter
        self._slow_flush: Flag | None = None

    def begin_flush(self) -> Flag:
        """Return a flag that is set once the files hold every call, or a write has failed."""
        done = Flag()
        if appender := self.appender:
            self._queue.put_task(lambda: appender.flush(done))
        else:
            self._queue.put_task(done.set)
        return done

    def written(self) -> Flag:
        """On the dispatcher's thread: return a flag for when all that is recorded is written."""
        done = Flag()
        if self.appender:
            self.appender.when_written(done)
        else:
            done.set()
        return done

    def after_writes(self, task: Callable[[], object]) -> Flag:
        """Run a task on the disk's thread, once the calls so far are written. Then set the flag."""
        done = Flag()
        if appender := self.appender:
            self._queue.put_task(lambda: appender.after_writes(task, done))
        return done

    def on_dispatcher(self, task: Callable[[], object]) -> Flag:
        """For work with an appender, whose locks a signal handler's thread must never hold."""
        done = Flag()
        self._queue.put_task(task)
        self._queue.put_task(done.set)
        return done

    def flush(self) -> bool:
        """Return whether the wait was over in time. While the disk hangs, only the first waits."""
        done = self.begin_flush()
        if self._slow_flush and not self._slow_flush.is_set:
            return False
        if not done.wait(FLUSH_SECONDS):
            self._slow_flush = done
            self._reporter.warn_once("flush", f"event files took over {FLUSH_SECONDS} s to flush")
        return done.is_set

    def stats(self, is_open: bool, queued: int, lost: int) -> dict[str, Any]:
        """Return the "tensorboard" part of `writer.stats()`."""
        if self.appender is None or self.appender.is_private:
            return dict(DISABLED_STATS)
        state = "closed"
        if self.appender.is_failing:
            state = "retrying"
        elif is_open:
            state = "running"
        return self.appender.counts.stats(state, queued, lost)


# Passes the calls of forked children to their parent's writer, as tensorboardX does.
#
# Each child has a pipe of its own, so one that is killed holds up no other. A call is in that pipe
# when it returns, so nothing is lost when a pool terminates its workers.

# More than a pipe holds, so one round gets all that was sent before it began.
_CALLS_IN_A_ROUND = 4096
_BUSY_SECONDS = 0.001
_IDLE_SECONDS = 0.1


class ForwardedCall(NamedTuple):
    """The arguments of `Session.submit`, less the recorder."""

    kind: CallKind
    subfolder: str
    to_wandb: bool
    media_bytes: int
    tag: str
    value: Any
    step: Any
    walltime: float
    is_setting: bool


class Receiver(Protocol):
    """A session that takes the calls of its copies in forked children."""

    def submit_forwarded(self, call: ForwardedCall) -> None: ...


# By `id`, which a fork keeps. A child keeps its parent's too, and so serves its own children.
fork_receivers: weakref.WeakValueDictionary[int, Receiver] = weakref.WeakValueDictionary()

_from_children: list[Connection] = []
_to_parent: Connection | None = None
_sending = threading.RLock()
_forking = threading.local()  # `pipe` is for the fork that this thread is making


def send_to_parent(receiver: int, call: ForwardedCall) -> bool:
    """Return False if there is no parent any more. It waits while the pipe is full."""
    with _sending, contextlib.suppress(OSError):
        if _to_parent:
            _to_parent.send((receiver, call))
            return True
    return False


def wait_for_forked_calls(seconds: float) -> None:
    """Wait until the calls that children have made so far are queued, or the time is up."""
    if _from_children:
        _worker.put(_receive).wait(seconds)


def _receive() -> float | None:
    """Return how soon to look again, or None if no child is left."""
    ready = wait(_from_children.copy(), timeout=0)
    for pipe in _from_children.copy():
        if pipe in ready:
            _receive_from(pipe)
    if not _from_children:
        return None
    return _BUSY_SECONDS if ready else _IDLE_SECONDS


def _receive_from(pipe: Connection) -> None:
    for _ in range(_CALLS_IN_A_ROUND):
        try:
            if not pipe.poll():
                return
            key, call = pipe.recv()
        except (EOFError, OSError):  # the child has ended, perhaps in the middle of a call
            _from_children.remove(pipe)
            pipe.close()
            return
        if receiver := fork_receivers.get(key):
            receiver.submit_forwarded(call)


def _before_fork() -> None:
    _forking.pipe = None
    if fork_receivers:
        with contextlib.suppress(OSError):  # the child then says that its points are not written
            _forking.pipe = Pipe(duplex=False)


def _in_parent() -> None:
    if pipe := getattr(_forking, "pipe", None):
        reading, writing = pipe
        writing.close()
        _from_children.append(reading)
        _worker.put()


def _in_child() -> None:
    global _to_parent, _sending
    _sending = threading.RLock()
    _to_parent = None
    if pipe := getattr(_forking, "pipe", None):
        reading, _to_parent = pipe
        reading.close()
    while _from_children:  # or a sibling would not notice that the parent has gone
        _from_children.pop().close()


_worker = Worker("forked workers", Reporter().failure, _receive)
os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
