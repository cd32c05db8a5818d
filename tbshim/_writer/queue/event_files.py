"""A writer's files, as the training thread sees them: something to flush and to count."""

from collections.abc import Callable
from typing import Any

from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._folder.appender import Appender
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._settings.config import WandBConfig
from tbshim._writer.queue.dispatch import dispatcher
from tbshim._writer.queue.stats import DISABLED
from tbshim._writer.queue.writer_queue import WriterQueue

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
            self._reporter.once("flush", f"event files took over {FLUSH_SECONDS} s to flush")
        return done.is_set

    def stats(self, is_open: bool, queued: int, lost: int) -> dict[str, Any]:
        """Return the "tensorboard" part of `writer.stats()`."""
        if self.appender is None or self.appender.is_private:
            return dict(DISABLED)
        state = "closed"
        if self.appender.is_failing:
            state = "retrying"
        elif is_open:
            state = "running"
        return self.appender.counts.stats(state, queued, lost)
