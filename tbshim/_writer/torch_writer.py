"""The drop-in SummaryWriter."""

import os
import time
from typing import Any

from torch.utils.tensorboard import FileWriter as TorchFileWriter
from torch.utils.tensorboard import SummaryWriter as TorchSummaryWriter
from torch.utils.tensorboard import summary as summaries
from torch.utils.tensorboard._convert_np import make_np

from tbshim._base.records import INT64_LIMIT, CallKind, scalars_folder
from tbshim._settings.config import WandBConfig, try_catch_guard
from tbshim._writer import trackers
from tbshim._writer.base_writer import QueueingFileWriter, checked_tag
from tbshim._writer.dispatch import CallInfo, call_queue
from tbshim._writer.media_writer import MediaWriter
from tbshim._writer.session import LibraryTraits
from tbshim._writer.tensors import fast_number, walltime_or_now

_enqueue = call_queue.extend  # each lookup is a twentieth of a call's cost


class _FileWriter(QueueingFileWriter, TorchFileWriter):
    """Torch's other methods end in `add_event`."""


class SummaryWriter(MediaWriter, TorchSummaryWriter, library=TorchSummaryWriter):
    """Torch's SummaryWriter, which also logs to W&B. No call waits for an output.

    `config`, or a WandBConfig in the place of `log_dir`, sets up the W&B side.
    """

    _tbshim_file_writer_class = _FileWriter
    _tbshim_library_traits = LibraryTraits(TorchFileWriter)
    _tbshim_as_array = make_np
    _tbshim_pickled = ("log_dir", "max_queue", "flush_secs", "filename_suffix", "default_bins")

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | WandBConfig | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        *,
        config: WandBConfig | None = None,
    ) -> None:
        settings = self._tbshim_configure(log_dir, config)
        super().__init__(self.log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)
        self._tbshim_start(settings, filename_suffix, flush_secs, logs=True)

    def add_scalar(
        self,
        tag: Any,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        # The one fast path: it takes only what can neither fail nor change later.
        number = scalar_value if type(scalar_value) is float else fast_number(scalar_value)
        if (
            number is not None
            and type(global_step) is int
            and type(tag) is str
            and walltime is None
            and not new_style
            and len(call_queue) < self._tbshim_fast_path.limit
            and abs(global_step) < INT64_LIMIT
            and tag.isascii()
        ):
            _enqueue((self._tbshim_scalar_info, tag, number, global_step, time.time()))
            return
        kind = CallKind.SCALAR
        if new_style and double_precision:
            kind = CallKind.DOUBLE_TENSOR
        elif new_style:
            kind = CallKind.FLOAT_TENSOR
        info = self._tbshim_scalar_infos.get(kind)
        self._tbshim_add_scalar(tag, scalar_value, global_step, walltime, info)

    @try_catch_guard
    def add_scalars(
        self,
        main_tag: Any,
        tag_scalar_dict: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        if not (session := self._tbshim_active_session()):
            return
        walltime = walltime_or_now(walltime)
        for key, value in tag_scalar_dict.items():
            folder = checked_tag(scalars_folder(main_tag, key))
            info = CallInfo(session.recorder, CallKind.SCALAR, folder, self._tbshim_to_wandb)
            self._tbshim_add_scalar(main_tag, value, global_step, walltime, info)

    @try_catch_guard
    def add_hparams(
        self,
        hparam_dict: Any,
        metric_dict: Any,
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        def summarise(hparams: Any, metrics: Any) -> list[tuple[Any, Any]]:
            made = [*summaries.hparams(hparams, metrics, hparam_domain_discrete)]
            made += [summaries.scalar(name, value) for name, value in metrics.items()]
            return [(summary, global_step) for summary in made]

        self._tbshim_add_trial(hparam_dict, metric_dict, run_name, summarise)
        if self._tbshim_session:
            trackers.offer_hparams(TorchSummaryWriter.add_hparams, hparam_dict, metric_dict)


WandbTBShim = SummaryWriter
