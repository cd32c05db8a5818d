"""The drop-in for tensorboardX's SummaryWriter."""

import functools
import os
import time
from typing import Any

import tensorboardX
from tensorboard.compat.proto.event_pb2 import Event
from tensorboardX import summary as summaries
from tensorboardX.x2num import make_np

from tbshim._base.records import INT64_LIMIT
from tbshim._base.redact import scrub_name
from tbshim._settings.config import WandBConfig, try_catch_guard
from tbshim._writer import forks
from tbshim._writer.base_writer import QueueingFileWriter, checked_text
from tbshim._writer.dispatch import call_queue
from tbshim._writer.media_writer import MediaWriter
from tbshim._writer.tensors import as_number, as_step, fast_number, walltime_or_now

_LibraryWriter: Any = tensorboardX.SummaryWriter
_LibraryFileWriter: Any = tensorboardX.FileWriter
_clean_tag = functools.lru_cache(maxsize=2**16)(summaries._clean_tag)


class _FileWriter(QueueingFileWriter, _LibraryFileWriter):  # type: ignore[misc]
    """Converts tensorboardX's own protobuf classes, and applies `use_metadata`."""

    _default_metadata: dict[str, Any] = {}  # noqa: RUF012  `use_metadata` replaces it

    @try_catch_guard
    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        """Queue a copy of a `Summary` for the event file and for W&B."""
        event = Event()
        event.summary.MergeFromString(summary.SerializeToString())
        self._submit(event, global_step, walltime)

    def _submit(self, event: Any, step: Any, walltime: float | None) -> None:
        if step is None:
            step = self._default_metadata.get("global_step")
        if walltime is None:
            walltime = self._default_metadata.get("walltime")
        super()._submit(event, step, walltime)


class SummaryWriter(MediaWriter, _LibraryWriter, library=_LibraryWriter):  # type: ignore[misc]
    """Writes event files as tensorboardX's SummaryWriter does, and logs the same to W&B.

    The `add_*` methods only queue their data, so a slow disk or network does not slow training. A
    bad call is skipped with a warning. At the script's exit, the writer closes by itself.
    """

    _tbshim_file_writer_class = _FileWriter
    _tbshim_library_file_writer = _LibraryFileWriter
    _tbshim_as_array = make_np
    _tbshim_pickled = ("log_dir", "logdir", "default_bins", "scalar_dict", "_comet_logger")

    def __init__(
        self,
        logdir: Any = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: Any = None,
        comet_config: dict[str, Any] | None = None,
        *,
        config: WandBConfig | None = None,
        **kwargs: Any,
    ) -> None:
        """Create the folder `logdir` and an event file. It does not wait for W&B.

        `config` has the W&B settings, and the other arguments are tensorboardX's. With
        `write_to_disk=False`, nothing is logged anywhere. Forked children may log to this writer.
        """
        settings = self._tbshim_configure(log_dir if logdir is None else logdir, config)
        comet = comet_config or {"disabled": True}
        arguments = comment, purge_step, max_queue, flush_secs, filename_suffix, write_to_disk
        _LibraryWriter.__init__(self, self.log_dir, *arguments, None, comet, **kwargs)
        self.log_dir = self.logdir
        self._tbshim_uses_comet = not comet.get("disabled")
        self._tbshim_start(settings, filename_suffix, flush_secs, enabled=bool(write_to_disk))
        if session := self._tbshim_session:
            forks.receivers[id(session)] = session

    def add_scalar(
        self,
        tag: Any,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        """Log a number to TensorBoard and to W&B, where the points of one step share a row.

        It waits for neither the disk nor the network, unless a million calls fill the queue.

        Args:
            tag: The name of the series. As in tensorboardX, unusual characters become "_".
            scalar_value: A number, or a tensor or array with one element.
            global_step: The x value, by default 0.
            walltime: The time in seconds since the epoch, by default now.
            display_name: The chart's title in TensorBoard.
            summary_description: The chart's description in TensorBoard.
        """
        number = scalar_value if type(scalar_value) is float else fast_number(scalar_value)
        if (
            number is not None
            and type(global_step) is int
            and type(tag) is str
            and walltime is None
            and len(call_queue) < self._tbshim_fast_path.limit
            and abs(global_step) < INT64_LIMIT
            and tag.isascii()
            and not (display_name or summary_description or self._tbshim_needs_library())
        ):
            info = self._tbshim_scalar_info
            call_queue.extend((info, _clean_tag(tag), number, global_step, time.time()))
        else:
            texts = display_name, summary_description
            self._tbshim_add_scalar(tag, scalar_value, global_step, walltime, *texts)

    @try_catch_guard
    def add_scalars(
        self, main_tag: Any, tag_scalar_dict: Any, global_step: Any = None, walltime: Any = None
    ) -> None:
        """Log a dict of numbers at `global_step`. It blocks to read a tensor from a GPU.

        TensorBoard draws them in one chart, `main_tag`. W&B gets each as `main_tag/key`.
        """
        if self._tbshim_active_session():
            main_tag = scrub_name(main_tag)  # both become names of folders
            tag_scalar_dict = {scrub_name(key): value for key, value in tag_scalar_dict.items()}
            for key in tag_scalar_dict:  # the library finds its file writers here, by path
                folder = checked_text(f"{main_tag}/{key}".lstrip("/"))
                path = os.path.join(self._tbshim_file_writer.get_logdir(), main_tag, key)
                self.all_writers[path] = _FileWriter(self, self._tbshim_to_wandb, folder)
            _LibraryWriter.add_scalars(self, main_tag, tag_scalar_dict, global_step, walltime)

    @try_catch_guard
    def add_hparams(
        self, hparam_dict: Any, metric_dict: Any, name: str | None = None, global_step: Any = None
    ) -> None:
        """Log a trial's hyperparameters and final metrics, without blocking.

        TensorBoard gets them in the subfolder `name`. In W&B, `hparam_dict` goes to the config
        and `metric_dict` to the summary. After several calls, the run also has a table `hparams`.
        """

        def summarise(hparams: Any, metrics: Any) -> list[tuple[Any, Any]]:
            scalars = [(summaries.scalar(*metric), global_step) for metric in metrics.items()]
            return [*((summary, None) for summary in summaries.hparams(hparams, metrics)), *scalars]

        self._tbshim_add_trial(hparam_dict, metric_dict, name, summarise)
        if self._tbshim_session:
            self._get_comet_logger().log_parameters(hparam_dict, step=global_step)

    @try_catch_guard
    def add_openvino_graph(self, xmlname: Any) -> None:
        """Log the graph in an OpenVINO file, only to TensorBoard. It blocks to read the file."""
        if self._tbshim_active_session():
            _LibraryWriter.add_openvino_graph(self, xmlname)

    def close(self) -> None:
        """Write the event files, send the rest to W&B, and end the run and any Comet experiment.

        It blocks while the upload makes progress, and for about 10 seconds in an outage.
        """
        super().close()
        if comet := self._comet_logger:  # type: ignore[has-type]
            self._comet_logger = None
            comet.end()

    @staticmethod
    def _tbshim_tag(tag: Any) -> str:
        return str(_clean_tag(checked_text(tag)))

    def _tbshim_needs_library(self) -> bool:
        """Return whether tensorboardX's own method must run, for Comet or `use_metadata`."""
        return self._tbshim_uses_comet or bool(self.file_writer._default_metadata)

    def _tbshim_call(self, name: str, args: Any, kwargs: Any) -> None:
        if self._tbshim_needs_library() and name != "add_embedding":
            getattr(_LibraryWriter, name)(self, *args, **kwargs)
        else:
            super()._tbshim_call(name, args, kwargs)

    @try_catch_guard
    def _tbshim_add_scalar(
        self, tag: Any, value: Any, step: Any, walltime: Any, *texts: str
    ) -> None:
        if not (session := self._tbshim_active_session()):
            return
        if any(texts) or self._tbshim_needs_library():
            _LibraryWriter.add_scalar(self, tag, value, step, walltime, *texts)
            return
        if not (isinstance(value, int | float) or hasattr(value, "is_cuda")):
            value = make_np(value)  # it knows JAX's arrays and others
        call = self._tbshim_tag(tag), as_number(value), as_step(step), walltime_or_now(walltime)
        session.submit(self._tbshim_scalar_info, *call)
