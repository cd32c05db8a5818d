"""The `file_writer` that torch's `add_*` methods, and some frameworks, write summaries to."""

import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter

from tbshim._base.guard import try_catch_guard
from tbshim._base.records import Form
from tbshim._trainer.dispatch import Kind
from tbshim._trainer.tensors import as_step

_SETTINGS_PLUGINS = ("text", "hparams", "custom_scalars")


class QueueingFileWriter(FileWriter):
    """It does not hold its writer, so a writer that the program drops is seen to be gone."""

    def __init__(self, owner: Any, to_wandb: bool, folder: str = "") -> None:
        self.cfg, self._tbshim_reporter = owner.cfg, owner._tbshim_reporter
        self._session, self._hold = owner._tbshim_session, owner._tbshim_hold
        self._log_dir, self._to_wandb, self._folder = owner.log_dir, to_wandb, folder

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
        session, values = self._session, event.summary.value
        if session is None:
            return
        event.wall_time = time.time() if walltime is None else walltime
        to_wandb = self._to_wandb and bool(values)
        kind = Kind(session.recorder, Form.EVENT, self._folder, to_wandb, event.ByteSize())
        tag = values[0].tag if values else ""
        early = all(value.metadata.plugin_data.plugin_name in _SETTINGS_PLUGINS for value in values)
        step = event.step if step is None else as_step(step)
        session.submit(kind, tag, event, step, event.wall_time, early)
