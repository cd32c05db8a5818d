"""The inbox that every writer's calls go to, and the thread that empties it in their order."""

import itertools
import math
import os
import time
from dataclasses import dataclass
from typing import Any

from tbshim._base.guard import Reporter
from tbshim._base.records import Batch, Form
from tbshim._base.worker import Worker
from tbshim._trainer.recorder import Recorder
from tbshim._trainer.snapshots import Unencoded
from tbshim._trainer.tensors import Deferred, as_step, read_all

# One flat list, five slots a call: kind, tag, value, step, wall time. A tuple per call would set
# off garbage collection, which is slow over a heap the size of torch's.
inbox: list[Any] = []
SLOTS = 5
_BATCH_SLOTS = 4096 * SLOTS
_DISPATCH_SECONDS = 0.25
_DEVICE_POLL_SECONDS = 0.01
_UNFINISHED = frozenset((Deferred, Unencoded))


@dataclass(eq=False, slots=True)
class Kind:
    """What neighbouring calls share. Those with the very same Kind object form a batch."""

    recorder: Recorder
    form: Form
    folder: str = ""  # below the log folder
    to_wandb: bool = True
    size: int = 0  # bytes of media


class Dispatcher:
    """Its thread encodes media, but never waits for a disk, a server or a device."""

    def __init__(self) -> None:
        self.users: set[object] = set()  # while there are any, the inbox is looked at unasked
        self.tensor_deadline = math.inf  # when to stop waiting for a hung device
        self._touched: dict[Recorder, None] = {}
        self._worker = Worker("dispatcher", Reporter().failure, self._round)

    def serve(self, user: object) -> None:
        self.users.add(user)
        self.wake()

    def wake(self) -> None:
        self._worker.put()

    def _round(self) -> float | None:
        # What arrives meanwhile waits for the next round: small batches cost more.
        left = len(inbox)
        while left > 0 and (taken := self._dispatch()):
            left -= taken
        self._publish()
        if left > 0:
            return _DEVICE_POLL_SECONDS
        return _DISPATCH_SECONDS if self.users or inbox else None

    def _dispatch(self) -> int:
        """Record the inbox's first calls, unless a device has yet to compute the very first."""
        slots = inbox[:_BATCH_SLOTS]
        taken = len(slots)
        if not _UNFINISHED.isdisjoint(map(type, slots[2::SLOTS] + slots[3::SLOTS])):
            self._publish()  # encoding takes a while
            taken = self._ready_slots(slots)
            slots = _finished(slots[:taken])
        start = 0
        for kind, group in itertools.groupby(slots[::SLOTS]):
            stop = start + SLOTS * len(list(group))
            tags, values, steps, times = (slots[start + n : stop : SLOTS] for n in (1, 2, 3, 4))
            self._record(kind, Batch(kind.form, kind.folder, tags, values, steps, times))
            start = stop
        del inbox[:taken]
        return taken

    def _record(self, kind: Kind, batch: Batch) -> None:
        try:
            if kind.form is Form.TASK:
                self._publish()
                batch.values[0]()
            else:
                kind.recorder.bytes_taken += kind.size
                kind.recorder.record(batch, kind.to_wandb, kind.size)
        except Exception as error:
            kind.recorder.lose(f"{batch.tags[0]!r} was skipped", error, len(batch.tags))
        self._touched[kind.recorder] = None

    def _publish(self) -> None:
        for recorder in self._touched:
            recorder.publish()
        self._touched.clear()

    def _ready_slots(self, slots: list[Any]) -> int:
        """Up to a tensor that is not computed yet; and media goes in a batch of its own."""
        is_patient = time.monotonic() < self.tensor_deadline
        for index, slot in enumerate(slots):
            if type(slot) in _UNFINISHED and is_patient and slot.is_pending():
                return index - index % SLOTS
            if index % SLOTS == SLOTS - 1 and type(slots[index - 2]) is Unencoded:
                return index + 1 - SLOTS or SLOTS
        return len(slots)


def _finished(slots: list[Any]) -> list[Any]:
    """The calls with their tensors read and their media encoded. One that fails is left out."""
    numbers, failure = read_all([slot for slot in slots if type(slot) is Deferred])
    kept: list[Any] = []
    for index in range(0, len(slots), SLOTS):
        kind, tag, value, step, walltime = slots[index : index + SLOTS]
        try:
            value = numbers[value] if type(value) is Deferred else value
            step = as_step(numbers[step]) if type(step) is Deferred else step
            value = value.event(walltime) if type(value) is Unencoded else value
            kept += kind, tag, value, step, walltime
        except Exception as error:
            kind.recorder.bytes_taken += kind.size
            if type(value) is Unencoded:
                kind.recorder.lose(f"{value.name}({tag!r}) was skipped", error)
            else:
                cause = failure if isinstance(error, KeyError) else error
                kind.recorder.lose(f"the tensor for {tag!r} cannot be read", cause)
    return kept


dispatcher = Dispatcher()
os.register_at_fork(after_in_child=inbox.clear)
os.register_at_fork(after_in_child=dispatcher.__init__)  # type: ignore[misc]
