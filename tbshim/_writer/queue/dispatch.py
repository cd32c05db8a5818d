"""The queue that every writer's calls go to, and the thread that empties it in their order."""

import itertools
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any

from tbshim._base.records import CallKind, Calls
from tbshim._base.reporter import Reporter
from tbshim._folder.appender import Appender
from tbshim._folder.events.settings_filter import TEXTS_IN_A_DUMP, is_text
from tbshim._folder.storage.machine import THIS_MACHINE, Machine
from tbshim._writer.queue.recorder import Recorder
from tbshim._writer.values.device import DeviceTensor
from tbshim._writer.values.snapshots import UnencodedMedia
from tbshim._writer.values.tensors import as_step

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
        while texts < min(TEXTS_IN_A_DUMP, end // SLOTS):
            start = end - (texts + 1) * SLOTS
            if not _may_be_argument(call_queue[start + INFO], call_queue[start + VALUE]):
                break
            texts += 1
        self._texts_held = texts if self._texts_held < texts < TEXTS_IN_A_DUMP else 0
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
        info.recorder.settings_filter.foresee(event, step or 0)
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
