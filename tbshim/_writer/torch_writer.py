"""The drop-in for torch's SummaryWriter."""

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
from tbshim._writer.base_writer import QueueingFileWriter, checked_text
from tbshim._writer.dispatch import CallInfo, call_queue
from tbshim._writer.media_writer import MediaWriter
from tbshim._writer.tensors import as_number, as_step, fast_number, walltime_or_now

_enqueue = call_queue.extend  # each attribute lookup is 5% of the cost of `add_scalar`


class _FileWriter(QueueingFileWriter, TorchFileWriter):
    """Inherits torch's other methods, which all end in `add_event`."""


class SummaryWriter(MediaWriter, TorchSummaryWriter, library=TorchSummaryWriter):
    """Writes TensorBoard event files as torch's SummaryWriter does, and logs the same to W&B.

    The `add_*` methods only queue their data, so a slow disk or network does not slow training. A
    bad call is skipped with a warning. At the script's exit, the writer closes by itself.
    """

    _tbshim_file_writer_class = _FileWriter
    _tbshim_library_file_writer = TorchFileWriter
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
        """Create the log folder and an event file. It does not wait for W&B.

        Args:
            log_dir: The folder, by default a new one under `runs/`. Or a `WandBConfig`.
            comment: A suffix for the name of the default folder.
            purge_step: After a restart, TensorBoard hides earlier events from this step on.
            max_queue: Ignored, since events are written several times a second.
            flush_secs: How often the files of a folder in an object store are uploaded.
            filename_suffix: A suffix for the names of the event files.
            config: The W&B settings, such as the project. A wrong value raises ValueError.
        """
        settings = self._tbshim_configure(log_dir, config)
        super().__init__(self.log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)
        self._tbshim_start(settings, filename_suffix, flush_secs)

    def add_scalar(
        self,
        tag: Any,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """Log a number to TensorBoard and to W&B, where the points of one step share a row.

        It waits for neither the disk, the network nor a GPU. Only a burst of a million calls can
        fill the queue, and then it blocks until there is room.

        Args:
            tag: The name of the series, such as "train/loss".
            scalar_value: A number, or a tensor or array with one element. No `.item()` is needed.
            global_step: The x value, by default 0.
            walltime: The time in seconds since the epoch, by default now.
            new_style: Store the value in the event file as a tensor.
            double_precision: With `new_style`, store it with 64 bits. W&B always gets it exactly.
        """
        # The fast path takes only values that can neither fail nor change later.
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
        self, main_tag: Any, tag_scalar_dict: Any, global_step: Any = None, walltime: Any = None
    ) -> None:
        """Log a dict of numbers at `global_step`. It blocks no more than `add_scalar`.

        TensorBoard draws them in one chart, `main_tag`. W&B gets each as `main_tag/key`.
        """
        if not (session := self._tbshim_active_session()):
            return
        walltime = walltime_or_now(walltime)
        for key, value in tag_scalar_dict.items():
            folder = checked_text(scalars_folder(main_tag, key))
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
        """Log a trial's hyperparameters and final metrics, without blocking.

        TensorBoard gets them in the subfolder `run_name`. In W&B, `hparam_dict` goes to the config
        and `metric_dict` to the summary. After several calls, the run also has a table `hparams`.
        """

        def summarise(hparams: Any, metrics: Any) -> list[tuple[Any, Any]]:
            trial = [*summaries.hparams(hparams, metrics, hparam_domain_discrete)]
            trial += [summaries.scalar(name, value) for name, value in metrics.items()]
            return [(summary, global_step) for summary in trial]

        self._tbshim_add_trial(hparam_dict, metric_dict, run_name, summarise)
        if self._tbshim_session:
            trackers.offer_hparams(TorchSummaryWriter.add_hparams, hparam_dict, metric_dict)

    @try_catch_guard
    def add_tensor(
        self, tag: Any, tensor: Any, global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Log a tensor to TensorBoard, and to W&B as a `Table`. It blocks to read the tensor."""
        if self._tbshim_active_session():
            TorchSummaryWriter.add_tensor(self, tag, tensor, global_step, walltime)

    @try_catch_guard
    def _tbshim_add_scalar(self, tag: Any, value: Any, step: Any, walltime: Any, info: Any) -> None:
        if session := self._tbshim_active_session():
            walltime = walltime_or_now(walltime)
            session.submit(info, checked_text(tag), as_number(value), as_step(step), walltime)


WandbTBShim = SummaryWriter
