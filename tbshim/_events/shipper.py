"""Uploads a writer's finished files from the mirror to its object store, until that works."""

from collections import deque
from pathlib import Path

from tbshim._base import stores
from tbshim._base.counts import Counts
from tbshim._base.guard import Reporter
from tbshim._base.worker import Flag, Worker

_RETRY_SECONDS = 2


class Shipper:
    def __init__(self, counts: Counts, reporter: Reporter) -> None:
        self.is_failing = False
        self._counts, self._reporter = counts, reporter
        self._queue: deque[tuple[list[Path], int]] = deque()
        self._waiting: deque[Flag] = deque()
        self._worker = Worker("the object store", reporter.failure, self._upload)

    def put(self, paths: list[Path], points: int, done: Flag | None) -> None:
        self._queue.append((paths, points))
        self._worker.put(lambda: self._waiting.append(done or Flag()))

    def _upload(self) -> float | None:
        try:
            while self._queue:
                stores.push(self._queue[0][0])
                self._counts.sent[""] = self._counts.sent.get("", 0) + self._queue.popleft()[1]
            self.is_failing = False
        except OSError as error:
            self.is_failing = True
            self._reporter.failure("cannot upload events; they are kept on this machine", error)
            if not isinstance(error, stores.NoAccess):
                return _RETRY_SECONDS
        while self._waiting:
            self._waiting.popleft().set()
        return None
