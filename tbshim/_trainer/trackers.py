"""Other trackers that capture TensorBoard by patching torch's `FileWriter.add_event`."""

import inspect
import types
from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter

from tbshim._base.records import Calls
from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag, Worker
from tbshim._folder.encoder import serialised_events

# A few megabytes. A tracker that is this far behind will not catch up.
_MAX_WAITING_POINTS = 100_000


class OtherTracker:
    """Feeds such a tracker, if there is one, on a thread of its own, since it may block."""

    def __init__(self, log_dir: str, reporter: Reporter) -> None:
        self._log_dir = log_dir
        self._reporter = reporter
        self._worker = Worker("other tracker", reporter.failure)
        self._writers: dict[str, FileWriter] = {}  # by sub-folder
        self._points_offered = 0
        self._points_fed = 0

    def offer(self, calls: Calls) -> None:
        """Pass calls on to the tracker, or say why not. The dispatcher's thread calls this."""
        add_event = FileWriter.add_event
        package = _package_of(add_event)
        if package == "torch":
            return
        # MLflow's run belongs to a thread: fed from ours, it would start a second one.
        if package != "clearml":
            self._reporter.once(
                "tracker",
                f"{package} has patched torch's FileWriter.add_event, and gets nothing from this"
                " writer; log to it directly, or use torch's writer and tbshim sync --follow",
            )
        elif self._points_offered - self._points_fed >= _MAX_WAITING_POINTS:
            self._reporter.once("tracker full", "clearml does not keep up, and misses points")
        else:
            self._reporter.once(
                "tracker", "clearml captures TensorBoard, and gets this writer's points too"
            )
            self._points_offered += len(calls.tags)
            self._worker.put(lambda: self._feed(add_event, calls))

    def flush(self, done: Flag) -> None:
        """Set `done` once the tracker has had all that was offered."""
        if self._points_offered:
            self._worker.put(done=done)
        else:
            done.set()

    def _feed(self, add_event: Callable[..., None], calls: Calls) -> None:
        self._points_fed += len(calls.tags)
        if calls.subfolder not in self._writers:
            folder = f"{self._log_dir}/{calls.subfolder}".rstrip("/")
            self._writers[calls.subfolder] = _writer_without_file(folder)
        for event in map(Event.FromString, serialised_events(calls)):
            add_event(self._writers[calls.subfolder], event, event.step, event.wall_time)


def _writer_without_file(folder: str) -> FileWriter:
    writer = object.__new__(FileWriter)
    sink: Any = types.SimpleNamespace(add_event=lambda event: None, get_logdir=lambda: folder)
    writer.event_writer = sink
    return writer


def _package_of(function: Any) -> str:
    """A wrapper may copy the name of what it wraps, but not its globals."""
    module = type(function).__module__
    if inspect.isfunction(function):
        module = function.__globals__["__name__"]
    return str(module).partition(".")[0]
