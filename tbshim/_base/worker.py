"""A thread that feeds one output from a bounded queue."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, Protocol

from tbshim._base.guard import Reporter
from tbshim._base.records import Tally
from tbshim._trainer import process

MAX_QUEUED_POINTS = 2**20
MAX_QUEUED_BYTES = 256 * 2**20
MAX_BATCH_POINTS = 4096
_TICK_SECONDS = 0.5


class Output(Protocol):
    name: str
    tally: Tally

    @property
    def state(self) -> str: ...

    def write(self, items: list[Any]) -> None:
        """Take items in order. Called with none when the queue has been empty for a moment."""

    def backlog(self) -> tuple[int, int]:
        """The points and bytes that it took and still holds, which count against the queue."""

    def is_busy(self) -> bool:
        """Whether it needs `write` to be called although the queue is empty."""


class Worker:
    """`put` never waits. The thread runs while there is work, and starts again on demand."""

    def __init__(self, output: Output, reporter: Reporter) -> None:
        self.output = output
        self._reporter = reporter
        self._queue: deque[tuple[Any, int, int]] = deque()
        self._points = self._bytes = 0
        self._changed = threading.Condition()
        self._running = False

    def put(self, item: Any, points: int = 0, size: int = 0) -> bool:
        """Queue an item, unless the queue is full. One of no points and no size always fits."""
        held_points, held_bytes = self.output.backlog()
        with self._changed:
            if (points and self._points + held_points + points > MAX_QUEUED_POINTS) or (
                size and self._bytes + held_bytes >= MAX_QUEUED_BYTES
            ):
                return False
            self._queue.append((item, points, size))
            self._points += points
            self._bytes += size
            return True

    def wake(self) -> None:
        with self._changed:
            if self._queue and not self._running:
                name = f"tbshim {self.output.name}"
                threading.Thread(target=self._run, name=name, daemon=True).start()
                self._running = True
            elif self._queue:
                self._changed.notify()

    def _run(self) -> None:
        while (items := self._take()) is not None:
            try:
                self.output.write(items)
            except Exception as error:
                self._reporter.failure(f"the {self.output.name} output failed", error)

    def _take(self) -> list[Any] | None:
        with self._changed:
            if not self._queue:
                if not (self.output.is_busy() or process.has_begun.is_set()):
                    self._running = False
                    return None
                self._changed.wait(_TICK_SECONDS)
            items, taken = [], 0
            while self._queue and taken < MAX_BATCH_POINTS:
                item, points, size = self._queue.popleft()
                items.append(item)
                taken += points
                self._points -= points
                self._bytes -= size
            return items
