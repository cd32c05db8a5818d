"""The queue of all writers' calls, and the dispatcher thread that records them in order."""

import itertools
import os
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tbshim._base import records
from tbshim._base.records import CallKind, Calls
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._folder.event_points import MIN_TEXTS_IN_DUMP, is_text
from tbshim._folder.machine import THIS_MACHINE, Machine
from tbshim._folder.record_kinds import JournalRecord
from tbshim._writer.appender import Appender
from tbshim._writer.recorder import Recorder
from tbshim._writer.tensors import DeviceTensor, UnencodedMedia, as_step

# One flat list with five slots per call: its CallInfo, tag, value, step and wall time. A tuple per
# call would trigger garbage collection, which is slow on a heap as large as torch's.
call_queue: list[Any] = []
SLOTS = 5
INFO, TAG, VALUE, STEP, WALLTIME = range(SLOTS)

# Longer than a busy shared file system takes, and far below NCCL's timeout.
FLUSH_SECONDS = 10
# A few milliseconds of work, after which training gets the GIL back.
_CALLS_PER_CHUNK = 4096
# Under a second of work for the disk thread. A much longer write would look like a stuck disk.
_CALLS_PER_WRITE = 16 * _CALLS_PER_CHUNK
# What a kill can lose. Shorter rounds mean smaller batches, which cost more per point.
_ROUND_SECONDS = 0.25
# A small part of a training step, which is how far a GPU usually lags.
_DEVICE_POLL_SECONDS = 0.01
# About the time that the dispatcher takes for one chunk.
_ROOM_POLL_SECONDS = 0.005
# A caller's wait for room must outlast the dispatcher's own wait for a disk.
_ROOM_TIMEOUT_FACTOR = 1.2
_DEFERRED_TYPES = frozenset((DeviceTensor, UnencodedMedia))
_POINT_KINDS = (*records.SCALAR_KINDS, CallKind.EVENT)


@dataclass(eq=False, slots=True)
class CallInfo:
    """Says where a call goes. Adjacent calls that share this object are recorded as one batch."""

    recorder: Recorder
    kind: CallKind
    subfolder: str = ""
    to_wandb: bool = True
    media_bytes: int = 0
    is_setting: bool = False  # a text or hyperparameter, which may come before `wandb.init`


@dataclass(slots=True)
class FastPath:
    """`add_scalar` may append to the queue directly while the queue has under `limit` slots."""

    limit: int = 0


class Dispatcher:
    """Passes queued calls to their recorders. It encodes media, but never blocks on an output."""

    def __init__(self, machine: Machine = THIS_MACHINE) -> None:
        # Calls stay in the queue while one of these is behind.
        self.appenders: weakref.WeakKeyDictionary[Appender, None] = weakref.WeakKeyDictionary()
        # The queue is polled while it has users. This set also keeps them alive.
        self.users: set[object] = set()
        # One for each close in progress. After it, tensors that a GPU has not computed are dropped.
        self.device_deadlines: dict[object, float] = {}
        self.slots_taken = 0
        self._unpublished: dict[Recorder, None] = {}  # an ordered set
        self._texts_held_back = 0
        self._worker = machine.worker("dispatcher", Reporter().failure, self._round)

    def add_user(self, user: object) -> None:
        self.users.add(user)
        self.wake()

    def wake(self) -> None:
        """Start a round now."""
        self._worker.put()

    def _round(self) -> float | None:
        """Record the calls queued so far. Return the seconds until the next round, if any."""
        slots_left = self._count_slots_to_take()
        unpublished = 0
        while slots_left > 0 and not self._is_disk_behind():
            taken = self._dispatch_chunk(slots_left)
            if not taken:
                break
            slots_left -= taken
            self.slots_taken += taken
            unpublished += taken
            if unpublished >= _CALLS_PER_WRITE * SLOTS:
                self._publish()
                unpublished = 0
        self._publish()
        if slots_left > 0:
            return _DEVICE_POLL_SECONDS
        return _ROUND_SECONDS if self.users or call_queue else None

    def _is_disk_behind(self) -> bool:
        """Return whether to wait for a disk. A close has a time limit, so it does not wait."""
        appenders = [reference() for reference in self.appenders.keyrefs()]
        return not self.device_deadlines and any(a and a.is_behind() for a in appenders)

    def _count_slots_to_take(self) -> int:
        """Return the queue's length, less the texts at its end if more of them keep coming.

        They may be the start of a dump of the script's arguments, which is known by its length.
        """
        end = len(call_queue)
        texts = 0
        while texts < min(MIN_TEXTS_IN_DUMP, end // SLOTS):
            start = end - (texts + 1) * SLOTS
            if not _may_be_argument(call_queue[start + INFO], call_queue[start + VALUE]):
                break
            texts += 1
        self._texts_held_back = texts if self._texts_held_back < texts < MIN_TEXTS_IN_DUMP else 0
        return end - self._texts_held_back * SLOTS

    def _dispatch_chunk(self, max_slots: int) -> int:
        """Record the first calls. Return their number of slots: 0 if the first waits for a GPU."""
        slots = call_queue[: min(max_slots, _CALLS_PER_CHUNK * SLOTS)]
        taken = len(slots)
        values_and_steps = slots[VALUE::SLOTS] + slots[STEP::SLOTS]
        if not _DEFERRED_TYPES.isdisjoint(map(type, values_and_steps)):
            self._publish()  # encoding takes a while
            taken = self._count_ready_slots(slots)
            slots = _resolve_deferred(slots[:taken])
        start = 0
        previewed_up_to = 0
        for info, group in itertools.groupby(slots[INFO::SLOTS]):
            stop = start + SLOTS * len(list(group))
            if start >= previewed_up_to:
                previewed_up_to = _preview_texts(slots, start)
            columns = [slots[start + slot : stop : SLOTS] for slot in (TAG, VALUE, STEP, WALLTIME)]
            self._record(info, Calls(info.kind, info.subfolder, *columns))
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
        self._unpublished[info.recorder] = None

    def _publish(self) -> None:
        for recorder in self._unpublished:
            recorder.publish()
        self._unpublished.clear()

    def _count_ready_slots(self, slots: list[Any]) -> int:
        """Count the slots before the first pending tensor. A media call is a chunk by itself."""
        now = time.monotonic()
        may_wait = all(now < deadline for deadline in self.device_deadlines.copy().values())
        for start in range(0, len(slots), SLOTS):
            value = slots[start + VALUE]
            if may_wait and (_is_pending(value) or _is_pending(slots[start + STEP])):
                return start
            if type(value) is UnencodedMedia:
                return start or SLOTS
        return len(slots)


def _may_be_argument(info: CallInfo, value: Any) -> bool:
    """Return whether a call is a text that may hold one of the script's arguments."""
    if info.kind is not CallKind.EVENT or not info.recorder.settings_filter.expects_arguments:
        return False
    return info.to_wandb and type(value) is not UnencodedMedia and is_text(value)


def _preview_texts(slots: list[Any], start: int) -> int:
    """Show the next texts to their settings filters. Return the slot after the last text."""
    while start < len(slots) and _may_be_argument(slots[start + INFO], slots[start + VALUE]):
        info, _, event, step, _ = slots[start : start + SLOTS]
        info.recorder.settings_filter.look_ahead(event, step or 0)
        start += SLOTS
    return start


def _is_pending(slot: Any) -> bool:
    return type(slot) in _DEFERRED_TYPES and slot.is_pending()


def _resolve_deferred(slots: list[Any]) -> list[Any]:
    """Return the calls with their tensors read and their media encoded, less those that fail."""
    resolved: list[Any] = []
    for start in range(0, len(slots), SLOTS):
        info, tag, value, step, walltime = slots[start : start + SLOTS]
        try:
            if type(step) is DeviceTensor:
                step = as_step(step.number())
            if type(value) is DeviceTensor:
                value = value.number()
            elif type(value) is UnencodedMedia:
                value = value.to_event(walltime)
            resolved += (info, tag, value, step, walltime)
        except Exception as error:
            what = f"{tag!r} was skipped, since its tensor cannot be read"
            if type(value) is UnencodedMedia:
                what = f"{value.method}({tag!r}) was skipped"
            info.recorder.media_bytes_taken += info.media_bytes
            info.recorder.count_failure(what, error)
    return resolved


class WriterQueue:
    """Queues one writer's calls, within the queue's limits. Only `put` and `flush` wait."""

    def __init__(self, recorder: Recorder, appender: Appender, reporter: Reporter) -> None:
        dispatcher.appenders[appender] = None
        self.fast_path = FastPath()
        self.dropped_points = 0
        self._recorder = recorder
        self._appender = appender
        self._reporter = reporter
        self._media_bytes_put = 0
        self._gave_up_at: int | None = None  # the dispatcher's `slots_taken` at that time
        self._slow_flush: Flag | None = None

    def put(self, info: CallInfo, tag: str, value: Any, step: Any, walltime: float) -> None:
        """Queue one of the script's calls. If the queue is full, wait for room.

        If the dispatcher is stuck, drop the call. Later calls are then dropped without a wait.
        """
        if self._has_room(info) or self._wait_for_room(info):
            self._media_bytes_put += info.media_bytes
            call_queue.extend((info, tag, value, step, walltime))
            return
        if info.kind in _POINT_KINDS:
            self.dropped_points += 1
        self._reporter.warn_once(
            "queue",
            "logging is stuck and its queue is full, so points are dropped. Check the log folder's"
            " disk and the GPU; writer.stats() counts the losses",
        )

    def put_record(self, record: JournalRecord) -> None:
        """Queue one of tbshim's own journal records, even if the queue is full."""
        info = CallInfo(self._recorder, CallKind.RECORD)
        call_queue.extend((info, type(record).__name__, record, 0, time.time()))

    def put_new_file(self) -> None:
        """Make the later calls go to a new event file."""
        info = CallInfo(self._recorder, CallKind.NEW_FILE, to_wandb=False)
        call_queue.extend((info, "", None, 0, 0.0))

    def put_task(self, task: Callable[[], object]) -> Flag:
        """Run a function on the dispatcher thread, after the calls so far. Then set the flag.

        Use an appender only in this way: a signal handler's thread must never hold its locks.
        """
        done = Flag()
        for function in (task, done.set):
            call_queue.extend((CallInfo(self._recorder, CallKind.TASK), "", function, 0, 0.0))
        dispatcher.wake()
        return done

    def put_disk_task(self, task: Callable[[], object]) -> Flag:
        """Run a function on the disk thread, after the calls so far. Then set the flag."""
        return self._ask_appender(lambda done: self._appender.disk_queue.put(task, done))

    def when_written(self) -> Flag:
        """Return a flag that is set once the calls so far are written, however long that takes."""
        return self._ask_appender(self._appender.when_written)

    def begin_flush(self) -> Flag:
        """Return a flag that is set once the files hold every call, or a write has failed."""
        return self._ask_appender(self._appender.flush)

    def flush(self) -> bool:
        """Flush, and return whether that ended in time. While a disk hangs, only one call waits."""
        done = self.begin_flush()
        if self._slow_flush and not self._slow_flush.is_set:
            return False
        if not done.wait(FLUSH_SECONDS):
            self._slow_flush = done
            self._reporter.warn_once(
                "flush",
                f"event files took over {FLUSH_SECONDS} s to flush, so writing continues in the"
                " background. Check the log folder's disk",
            )
        return done.is_set

    def is_half_empty(self) -> bool:
        return len(call_queue) < records.MAX_QUEUED_POINTS * SLOTS // 2

    def has_room_for_copy(self, size: int) -> bool:
        """Return whether unencoded media fit. Half of the room is reserved for encoded media."""
        return self._media_bytes() + size <= records.MAX_QUEUED_BYTES / 2

    def queued_points(self) -> int:
        infos = call_queue[INFO::SLOTS]
        return sum(info.recorder is self._recorder and info.kind in _POINT_KINDS for info in infos)

    def _ask_appender(self, request: Callable[[Flag], object]) -> Flag:
        done = Flag()
        self.put_task(lambda: request(done))
        return done

    def _has_room(self, info: CallInfo) -> bool:
        media_fit = not info.media_bytes or self._media_bytes() < records.MAX_QUEUED_BYTES
        return media_fit and len(call_queue) < records.MAX_QUEUED_POINTS * SLOTS

    def _wait_for_room(self, info: CallInfo) -> bool:
        """Wait for as long as the dispatcher makes progress. Return whether there is room."""
        while (taken := dispatcher.slots_taken) != self._gave_up_at:
            dispatcher.wake()
            deadline = THIS_MACHINE.uptime() + _ROOM_TIMEOUT_FACTOR * records.STUCK_SECONDS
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


dispatcher = Dispatcher()
os.register_at_fork(after_in_child=call_queue.clear)
os.register_at_fork(after_in_child=dispatcher.__init__)  # type: ignore[misc]
