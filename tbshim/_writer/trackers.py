"""Passes calls on to ClearML and MLflow, which patch a library's `FileWriter.add_event`."""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.records import SCALAR_KINDS, CallKind, Calls
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag, Worker
from tbshim._folder.event_encoding import serialised_events
from tbshim._writer.dispatch import CallInfo
from tbshim._writer.tensors import DeviceTensor

# A few megabytes. A tracker that is this far behind will not catch up.
_MAX_WAITING_POINTS = 100_000
# MLflow's autolog imports this before it patches torch's writer.
MLFLOW_MODULE = "mlflow.pytorch"


class OtherTracker:
    """Passes one writer's calls to the tracker that has patched `file_writer`, if any has.

    ClearML may block, so it gets its own thread. An MLflow run belongs to one thread, so MLflow is
    called on the caller's.
    """

    def __init__(self, file_writer: Any, log_dir: str, reporter: Reporter) -> None:
        self._file_writer = file_writer
        self._library = file_writer.__module__.partition(".")[0] if file_writer else None
        self._log_dir = log_dir
        self._reporter = reporter
        self._worker = Worker("other tracker", reporter.failure)
        self._writers: dict[str, Any] = {}  # by sub-folder
        self._points_offered = 0
        self._points_fed = 0

    def may_run_in_caller(self) -> bool:
        """Return whether MLflow has been imported, and so may patch the library at any time."""
        return self._library == "torch" and MLFLOW_MODULE in sys.modules

    def runs_in_caller(self) -> bool:
        return self.may_run_in_caller() and self._is_patched()

    def offer_in_caller(
        self, info: CallInfo, tag: str, value: Any, step: Any, walltime: float
    ) -> None:
        """Pass a call to MLflow on this thread, as torch's writer does."""
        if not (self.runs_in_caller() and info.kind in (*SCALAR_KINDS, CallKind.EVENT)):
            return
        try:
            value, step = _wait_for_value(value), int(_wait_for_value(step) or 0)
            calls = Calls(info.kind, info.subfolder, [tag], [value], [step], [walltime])
            for event in map(Event.FromString, serialised_events(calls)):
                if event.HasField("summary"):
                    self._writer_for(info.subfolder).add_summary(event.summary, step, walltime)
        except Exception as error:
            self._reporter.failure("mlflow misses a point", error)

    def offer(self, calls: Calls) -> None:
        """Pass calls to ClearML, or warn of an unknown tracker. The dispatcher calls this."""
        if self.runs_in_caller() or not self._is_patched():
            return
        add_event = self._file_writer.add_event
        package = _package_of(add_event)
        if package != "clearml":
            message = (
                f"{package} has patched {self._library}'s FileWriter.add_event, and gets nothing"
                f" from this writer; log to it directly, or use {self._library}'s writer and"
                " tbshim sync --follow"
            )
        elif self._points_offered - self._points_fed >= _MAX_WAITING_POINTS:
            message = "clearml is too slow and misses points; log less often"
        else:
            message = "clearml captures TensorBoard, and gets this writer's points too"
            self._points_offered += len(calls.tags)
            self._worker.put(lambda: self._feed(add_event, calls))
        self._reporter.warn_once(message, message)

    def flush(self, done: Flag) -> None:
        """Set `done` once the tracker has received all calls so far."""
        if self._points_offered:
            self._worker.put(done=done)
        else:
            done.set()

    def _feed(self, add_event: Callable[..., None], calls: Calls) -> None:
        self._points_fed += len(calls.tags)
        for event in map(Event.FromString, serialised_events(calls)):
            add_event(self._writer_for(calls.subfolder), event, event.step, event.wall_time)

    def _is_patched(self) -> bool:
        return bool(self._library) and _package_of(self._file_writer.add_event) != self._library

    def _writer_for(self, subfolder: str) -> Any:
        """Return a FileWriter of the library's that has no file."""
        if subfolder not in self._writers:
            folder = f"{self._log_dir}/{subfolder}".rstrip("/")
            writer = object.__new__(self._file_writer)
            writer.event_writer = types.SimpleNamespace(
                add_event=lambda event: None, get_logdir=lambda: folder
            )
            writer._default_metadata = {}  # tensorboardX's reads it
            self._writers[subfolder] = writer
        return self._writers[subfolder]


def offer_hparams(add_hparams: Any, hparams: dict[str, Any], metrics: dict[str, Any]) -> None:
    """If MLflow has patched torch's `add_hparams`, give MLflow what that patch would.

    The patch itself cannot be called, since it goes on to write event files.
    """
    if _package_of(add_hparams) == "mlflow" and hparams:
        mlflow = sys.modules["mlflow"]
        if mlflow.active_run():
            mlflow.log_params(hparams)
            mlflow.log_metrics(metrics, step=0)


def _wait_for_value(value: Any) -> Any:
    return value.wait_for_number() if type(value) is DeviceTensor else value


def _package_of(function: Any) -> str:
    """Return the package that defines a function. A wrapper may copy names, but not globals."""
    module = type(function).__module__
    if inspect.isfunction(function):
        module = function.__globals__["__name__"]
    return str(module).partition(".")[0]
