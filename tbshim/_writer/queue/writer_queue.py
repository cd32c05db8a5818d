"""One writer's way into the queue that all writers share."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tbshim._base import records
from tbshim._base.records import CallKind
from tbshim._base.reporter import Reporter
from tbshim._folder.journal.record_kinds import JournalRecord
from tbshim._folder.storage.machine import THIS_MACHINE
from tbshim._writer.queue.dispatch import INFO, SLOTS, CallInfo, call_queue, dispatcher
from tbshim._writer.queue.recorder import Recorder

_POINT_KINDS = (*records.SCALAR_KINDS, CallKind.EVENT)
# About what the dispatcher takes to make room once.
_POLL_SECONDS = 0.005
# It is to outlast the dispatcher's own wait for a disk.
_PATIENCE = 1.2


@dataclass(slots=True)
class FastPath:
    """`add_scalar` may append to the queue by itself while that is shorter than `limit` slots."""

    limit: int = 0
    is_barred: bool = False

    def open(self) -> None:
        if not self.is_barred:
            self.limit = records.MAX_QUEUED_POINTS * SLOTS

    def close(self) -> None:
        self.limit = 0

    def bar(self) -> None:
        """Close it for good."""
        self.is_barred = True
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
        """Queue a call of the program's. If the queue is full, wait while it moves.

        If it stands still, the call is dropped and counted, and later ones without a wait.
        """
        if self._has_room(info) or self._wait_for_room(info):
            self._media_bytes_put += info.media_bytes
            call_queue.extend((info, tag, value, step, walltime))
            return
        if info.kind in _POINT_KINDS:
            self._overflowed += 1
        self._reporter.once("queue", "the queue of calls is full and stuck; points are dropped")

    def put_record(self, record: JournalRecord) -> None:
        """Queue a record of our own, which always fits."""
        info = CallInfo(self._recorder, CallKind.RECORD)
        call_queue.extend((info, type(record).__name__, record, 0, time.time()))

    def put_record_if_room(self, record: JournalRecord) -> None:
        """Queue a record that is not worth a wait, nor the room of the program's points."""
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
            deadline = THIS_MACHINE.uptime() + _PATIENCE * records.STUCK_SECONDS
            while dispatcher.slots_taken == taken and not self._has_room(info):
                if THIS_MACHINE.uptime() > deadline:
                    self._gave_up_at = taken
                    return False
                time.sleep(_POLL_SECONDS)
            if self._has_room(info):
                return True
        return False

    def _media_bytes(self) -> int:
        return self._media_bytes_put - self._recorder.media_bytes_taken
