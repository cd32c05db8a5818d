"""The `file_writer` that torch's `add_*` methods, and some frameworks, write summaries to."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

from tensorboard.compat.proto.event_pb2 import Event
from torch.utils.tensorboard import FileWriter

from tbshim._base.guard import try_catch_guard
from tbshim._base.records import Form, Kind
from tbshim._trainer.tensors import as_step

if TYPE_CHECKING:
    from tbshim._trainer.writer import SummaryWriter

_SETTINGS_PLUGINS = ("text", "hparams", "custom_scalars")


class QueueingFileWriter(FileWriter):
    def __init__(self, owner: SummaryWriter, folder: str = "") -> None:
        self.cfg, self._tbshim_reporter = owner.cfg, owner._tbshim_reporter
        self._owner, self._folder = owner, folder

    def get_logdir(self) -> str:
        return str(self._owner.log_dir)

    @try_catch_guard
    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        self._submit(Event.FromString(event.SerializeToString()), step, walltime)

    @try_catch_guard
    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        self._submit(Event(summary=summary), global_step, walltime)

    def flush(self) -> None:
        self._owner.flush()

    def close(self) -> None:
        self._owner.flush()

    def reopen(self) -> None:
        """Nothing to do: a closed writer reopens on its next call."""

    def _submit(self, event: Any, step: Any, walltime: float | None) -> None:
        pipeline, values = self._owner._logs(), event.summary.value
        if pipeline is None:
            return
        event.wall_time = time.time() if walltime is None else walltime
        to_wandb = self._owner._to_wandb and bool(values)
        kind = Kind(Form.EVENT, self._folder, to_wandb, event.ByteSize())
        tag = values[0].tag if values else ""
        early = all(value.metadata.plugin_data.plugin_name in _SETTINGS_PLUGINS for value in values)
        step = event.step if step is None else as_step(step)
        pipeline.submit(kind, tag, event, step, event.wall_time, early or bool(self._folder))
