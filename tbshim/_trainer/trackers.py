"""Other trackers that capture TensorBoard by patching torch's `FileWriter.add_event`."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter

from tbshim._base.guard import Reporter
from tbshim._base.records import Batch
from tbshim._base.worker import Flag, Worker
from tbshim._events.encoder import serialised

_MAX_WAITING_POINTS = 100_000


class OtherTracker:
    """Used by the dispatcher's thread. The tracker runs on another, since it may block."""

    def __init__(self, log_dir: str, reporter: Reporter) -> None:
        self._log_dir, self._reporter = log_dir, reporter
        self._worker = Worker("another tracker", reporter.failure)
        self._writers: dict[str, FileWriter] = {}  # by folder
        self._offered = self._fed = 0

    def offer(self, batch: Batch) -> None:
        add_event = FileWriter.add_event
        if (name := _patcher_of(add_event)) == "torch":
            return
        # MLflow's run belongs to a thread: fed from ours, it would start a second one.
        if name != "clearml":
            self._reporter.once(
                "tracker",
                f"{name} has patched torch's FileWriter.add_event, and gets nothing from this"
                " writer; log to it directly, or use torch's writer and tbshim sync --follow",
            )
        elif self._offered - self._fed >= _MAX_WAITING_POINTS:
            self._reporter.once("tracker full", "clearml does not keep up, and misses points")
        else:
            self._reporter.once("tracker", "clearml captures TensorBoard, and is fed from a thread")
            self._offered += len(batch.tags)
            self._worker.put(lambda: self._feed(add_event, batch))

    def flush(self, done: Flag) -> None:
        if self._offered:
            self._worker.put(done=done)
        else:
            done.set()

    def _feed(self, add_event: Callable[..., None], batch: Batch) -> None:
        self._fed += len(batch.tags)
        if batch.folder not in self._writers:  # torch's own writer, less the file
            writer = self._writers[batch.folder] = object.__new__(FileWriter)
            folder = f"{self._log_dir}/{batch.folder}".rstrip("/")
            sink: Any = types.SimpleNamespace(add_event=lambda _: None, get_logdir=lambda: folder)
            writer.event_writer = sink
        for event in map(Event.FromString, serialised(batch)):
            add_event(self._writers[batch.folder], event, event.step, event.wall_time)


def _patcher_of(function: Any) -> str:
    """A wrapper may copy the name of what it wraps, but not its globals."""
    owner = function.__globals__["__name__"] if inspect.isfunction(function) else None
    return str(owner or type(function).__module__).partition(".")[0]
