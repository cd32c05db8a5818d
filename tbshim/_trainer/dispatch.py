"""Takes records from the inbox, reads their tensors, and hands batches to each output."""

from __future__ import annotations

import itertools
import math
import threading
import time
from typing import TYPE_CHECKING, Any

from tbshim._base.guard import Reporter
from tbshim._base.records import SCALAR_FORMS, Batch, Finish, Form, Start
from tbshim._base.worker import MAX_BATCH_POINTS, Worker
from tbshim._events.encoder import Encoder
from tbshim._replica.routes import Routes
from tbshim._trainer.tensors import Deferred, as_step, by_transfer, read_back

if TYPE_CHECKING:
    from tbshim._wandb.output import WandbOutput

# The inbox is one flat list, five slots a record: kind, tag, value, step, wall time. A tuple
# per record would set off garbage collection, which is slow over a heap the size of torch's.
SLOTS = 5


class Dispatcher:
    """Used by one thread, which never waits for an output or a device."""

    def __init__(
        self, inbox: list[Any], encoder: Encoder, routes: Routes, reporter: Reporter
    ) -> None:
        self.files: Worker | None = None
        self.wandb: tuple[Worker, WandbOutput] | None = None
        self.media_bytes_taken = 0
        self.unreadable = 0
        self.counting = threading.RLock()  # held while records are counted in two places
        self.tensor_deadline = math.inf  # when to stop waiting for a hung device
        self._inbox, self._encoder = inbox, encoder
        self._routes, self._reporter = routes, reporter
        self._step = 0
        self._stepless_tags: set[str] = set()

    def dispatch(self) -> bool:
        """Hand over the inbox's first records. False if a tensor is not computed yet."""
        slots = self._inbox[: MAX_BATCH_POINTS * SLOTS]
        taken = wanted = len(slots)
        if Deferred in map(type, slots[2::SLOTS] + slots[3::SLOTS]):
            taken = self._ready_slots(slots)
            slots = self._with_numbers(slots[:taken])
        with self.counting:
            self._hand_over_all(slots)
            del self._inbox[:taken]
        for worker in (self.files, self.wandb and self.wandb[0]):
            if worker:
                worker.wake()
        return taken == wanted

    def _hand_over_all(self, slots: list[Any]) -> None:
        start = 0
        for kind, group in itertools.groupby(slots[::SLOTS]):
            stop = start + SLOTS * len(list(group))
            tags, values, steps, times = (slots[start + n : stop : SLOTS] for n in (1, 2, 3, 4))
            batch = Batch(kind, tags, values, steps, times)
            start = stop
            self.media_bytes_taken += kind.size
            try:
                self._hand_over(batch)
            except Exception as error:
                self._reporter.failure(f"{batch.tags[0]!r} was skipped", error)
                self.unreadable += len(batch.tags)

    def _hand_over(self, batch: Batch) -> None:
        kind, count = batch.kind, len(batch.tags)
        if kind.form is Form.COMMAND and not kind.to_wandb:
            if self.files:
                self.files.put(batch.values[0])
            return
        self._fill_in_steps(batch)
        if self.files and kind.form not in (Form.COMMAND, Form.EMBEDDING):
            count = 0 if kind.form is Form.NEW_FILE else count
            chunk = self._encoder.encode(batch, count)
            if self._offer(self.files, chunk, count, count, kind.size):
                self._encoder.place(batch, chunk)
        if self.wandb:
            worker, output = self.wandb
            count = 0 if isinstance(batch.values[0], Start | Finish) else count
            self._offer(worker, batch, count, output.points_in(batch), kind.size)

    def _offer(self, worker: Worker, item: object, records: int, points: int, size: int) -> bool:
        tally = worker.output.tally
        tally.offered += points
        if worker.put(item, records, size):
            return True
        tally.overflowed += points
        name = worker.output.name
        self._reporter.once(name, f"the queue for {name} is full; points are dropped and counted")
        return False

    def _fill_in_steps(self, batch: Batch) -> None:
        """`log` without a step takes the latest one, and moves on when a tag comes again."""
        if batch.steps[0] is None:
            if not self._stepless_tags.isdisjoint(batch.tags):
                self._step, self._stepless_tags = self._step + 1, set()
            self._stepless_tags.update(batch.tags)
            batch.steps = [self._step] * len(batch.tags)
        elif batch.kind.form in SCALAR_FORMS and batch.kind.to_wandb:
            for tag, step in zip(reversed(batch.tags), reversed(batch.steps), strict=True):
                if self._routes.counts_iterations(tag):
                    if step != self._step:
                        self._step, self._stepless_tags = step, set()
                    return

    def _ready_slots(self, slots: list[Any]) -> int:
        if time.monotonic() < self.tensor_deadline:
            for index, slot in enumerate(slots):
                if type(slot) is Deferred and slot.is_pending():
                    return index - index % SLOTS
        return len(slots)

    def _with_numbers(self, slots: list[Any]) -> list[Any]:
        """The records with their tensors read. One that cannot be read is left out."""
        numbers: dict[Deferred, Any] = {}
        failure: Exception = TimeoutError("the device never computed it")
        ready = [slot for slot in slots if type(slot) is Deferred and not slot.is_pending()]
        for group in by_transfer(ready):
            try:
                numbers.update(zip(group, read_back(group), strict=True))
            except Exception as error:
                failure = error
        kept: list[Any] = []
        for index in range(0, len(slots), SLOTS):
            kind, tag, value, step, walltime = slots[index : index + SLOTS]
            try:
                value = numbers[value] if type(value) is Deferred else value
                step = as_step(numbers[step]) if type(step) is Deferred else step
                kept += kind, tag, value, step, walltime
            except (KeyError, ValueError, OverflowError) as error:
                cause = failure if isinstance(error, KeyError) else error
                self._reporter.failure(f"the tensor for {tag!r} cannot be read", cause)
                self.media_bytes_taken += kind.size
                self.unreadable += 1
        return kept
