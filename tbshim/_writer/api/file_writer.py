"""The `file_writer` that a library's `add_*` methods, and some frameworks, write summaries to."""

from typing import Any

from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.records import CallKind
from tbshim._settings.guard import try_catch_guard
from tbshim._writer.queue.dispatch import CallInfo
from tbshim._writer.values.tensors import as_step, walltime_or_now

_SETTINGS_PLUGINS = ("text", "hparams", "custom_scalars")


class _EventWriter:
    """What programs find as `file_writer.event_writer`, and mostly use to flush."""

    def __init__(self, file_writer: "QueueingFileWriter") -> None:
        self._file_writer = file_writer
        self.get_logdir = file_writer.get_logdir
        self.flush = file_writer.flush
        self.close = file_writer.close
        self.reopen = file_writer.reopen

    def add_event(self, event: Any) -> None:
        self._file_writer.add_event(event, event.step, event.wall_time)


class QueueingFileWriter:
    """Queues events for a writer's session. A subclass also derives from its library's FileWriter.

    It does not refer to the writer itself, so one that the program drops is seen to be gone.
    """

    def __init__(self, writer: Any, to_wandb: bool, subfolder: str = "") -> None:
        self.cfg = writer.cfg
        self._tbshim_reporter = writer._tbshim_reporter
        self._session = writer._tbshim_session
        self._handle = writer._tbshim_handle
        self._log_dir = writer.log_dir
        self._to_wandb = to_wandb
        self._subfolder = subfolder

    @property
    def event_writer(self) -> "_EventWriter":
        return _EventWriter(self)

    def get_logdir(self) -> str:
        return str(self._log_dir)

    @try_catch_guard
    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        self._submit(Event.FromString(event.SerializeToString()), step, walltime)

    @try_catch_guard
    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        self._submit(Event(summary=summary), global_step, walltime)

    @try_catch_guard
    def flush(self) -> None:
        if self._session:
            self._session.flush()

    close = flush

    def reopen(self) -> None:
        """Nothing to do: a closed writer reopens on its next call."""

    def _submit(self, event: Any, step: Any, walltime: float | None) -> None:
        session = self._session
        if session is None:
            return
        values = event.summary.value
        event.wall_time = walltime_or_now(walltime)
        if step is None:
            step = event.step
        to_wandb = self._to_wandb and bool(values)
        info = CallInfo(
            session.recorder, CallKind.EVENT, self._subfolder, to_wandb, event.ByteSize()
        )
        tag = next((value.tag for value in values), "")
        plugins = (value.metadata.plugin_data.plugin_name for value in values)
        is_setting = all(plugin in _SETTINGS_PLUGINS for plugin in plugins)
        session.submit(info, tag, event, as_step(step), event.wall_time, is_setting)
