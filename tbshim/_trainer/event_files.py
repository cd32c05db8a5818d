"""A writer's event files, as the training thread sees them: something to flush and to count."""

from typing import Any

from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._folder.appender import Appender
from tbshim._trainer.stats import DISABLED
from tbshim._trainer.writer_queue import WriterQueue

# Longer than a loaded shared file system takes, and far below NCCL's timeout.
_FLUSH_SECONDS = 10


class EventFiles:
    """`appender` is None for a writer that has `with_tensorboard=False`."""

    def __init__(self, appender: Appender | None, queue: WriterQueue, reporter: Reporter) -> None:
        self._appender = appender
        self._queue = queue
        self._reporter = reporter
        self._slow_flush: Flag | None = None

    @property
    def are_written(self) -> bool:
        return self._appender is not None

    def begin_flush(self) -> Flag:
        """Return a flag that is set once the files hold every call so far."""
        done = Flag()
        if appender := self._appender:
            self._queue.put_task(lambda: appender.flush(done))
        else:
            self._queue.put_task(done.set)
        return done

    def flush(self) -> None:
        """Wait for the files. While the disk hangs, only the first call waits for it."""
        done = self.begin_flush()
        if self._slow_flush and not self._slow_flush.is_set:
            return
        if not done.wait(_FLUSH_SECONDS):
            self._slow_flush = done
            self._reporter.once("flush", f"event files took over {_FLUSH_SECONDS} s to flush")

    def stats(self, is_open: bool, queued: int, lost: int) -> dict[str, Any]:
        """Return the "tensorboard" part of `writer.stats()`."""
        if self._appender is None:
            return dict(DISABLED)
        state = "closed"
        if self._appender.is_failing:
            state = "retrying"
        elif is_open:
            state = "running"
        return self._appender.counts.stats(state, queued, lost)
