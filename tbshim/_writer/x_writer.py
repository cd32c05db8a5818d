"""The drop-in for tensorboardX's SummaryWriter."""

import functools
import os
import time
from typing import Any

import tensorboardX
from tensorboard.compat.proto.event_pb2 import Event
from tensorboardX import summary as summaries
from tensorboardX.x2num import make_np

from tbshim._base.records import INT64_LIMIT, CallKind
from tbshim._base.redact import scrub_name
from tbshim._settings.config import WandBConfig, try_catch_guard
from tbshim._writer.base_writer import QueueingFileWriter, checked_tag
from tbshim._writer.dispatch import call_queue
from tbshim._writer.media_writer import MediaWriter
from tbshim._writer.session import LibraryTraits
from tbshim._writer.tensors import fast_number

_LibraryWriter: Any = tensorboardX.SummaryWriter
_LibraryFileWriter: Any = tensorboardX.FileWriter
_clean_tag = functools.lru_cache(maxsize=2**16)(summaries._clean_tag)


class _FileWriter(QueueingFileWriter, _LibraryFileWriter):  # type: ignore[misc]
    """tensorboardX has protos of its own, with the same bytes."""

    _default_metadata: dict[str, Any] = {}  # noqa: RUF012  `use_metadata` replaces it

    @try_catch_guard
    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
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
    """tensorboardX's SummaryWriter, which also logs to W&B. No call waits for an output.

    `config` sets up the W&B side. With `write_to_disk=False`, nothing is logged anywhere.
    """

    _tbshim_file_writer_class = _FileWriter
    _tbshim_library_traits = LibraryTraits(_LibraryFileWriter, serves_forks=True)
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
        if logdir is None:
            logdir = log_dir
        settings = self._tbshim_configure(logdir, config)
        comet = comet_config or {"disabled": True}
        given = comment, purge_step, max_queue, flush_secs, filename_suffix, write_to_disk
        _LibraryWriter.__init__(self, self.log_dir, *given, None, comet, **kwargs)
        self.log_dir = self.logdir
        self._tbshim_uses_comet = not comet.get("disabled")
        self._tbshim_start(settings, filename_suffix, flush_secs, logs=bool(write_to_disk))

    def add_scalar(
        self,
        tag: Any,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        session = self._tbshim_session
        number = scalar_value if type(scalar_value) is float else fast_number(scalar_value)
        if display_name or summary_description or not session or self._tbshim_needs_the_library():
            arguments = tag, scalar_value, global_step, walltime, display_name, summary_description
            self._tbshim_add_described(*arguments)
        elif (
            number is not None
            and type(global_step) is int
            and type(tag) is str
            and walltime is None
            and len(call_queue) < self._tbshim_fast_path.limit
            and abs(global_step) < INT64_LIMIT
            and tag.isascii()
        ):
            call_queue.extend(
                (self._tbshim_scalar_info, _clean_tag(tag), number, global_step, time.time())
            )
        else:
            self._tbshim_add_any(tag, scalar_value, global_step, walltime)

    @try_catch_guard
    def add_scalars(
        self,
        main_tag: Any,
        tag_scalar_dict: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        if self._tbshim_active_session():
            main_tag = scrub_name(main_tag)  # both become names of folders
            tag_scalar_dict = {scrub_name(key): value for key, value in tag_scalar_dict.items()}
            for key in tag_scalar_dict:  # the library finds its file writers here, by path
                folder = checked_tag(f"{main_tag}/{key}".lstrip("/"))
                path = os.path.join(self._tbshim_file_writer.get_logdir(), main_tag, key)
                self.all_writers[path] = _FileWriter(self, self._tbshim_to_wandb, folder)
            _LibraryWriter.add_scalars(self, main_tag, tag_scalar_dict, global_step, walltime)

    @try_catch_guard
    def add_hparams(
        self, hparam_dict: Any, metric_dict: Any, name: str | None = None, global_step: Any = None
    ) -> None:
        def summarise(hparams: Any, metrics: Any) -> list[tuple[Any, Any]]:
            scalars = [(summaries.scalar(*metric), global_step) for metric in metrics.items()]
            return [*((summary, None) for summary in summaries.hparams(hparams, metrics)), *scalars]

        self._tbshim_add_trial(hparam_dict, metric_dict, name, summarise)
        if self._tbshim_session:
            self._get_comet_logger().log_parameters(hparam_dict, step=global_step)

    def close(self) -> None:
        super().close()
        if comet := self._comet_logger:  # type: ignore[has-type]
            self._comet_logger = None
            comet.end()

    @staticmethod
    def _tbshim_tag(tag: Any) -> str:
        return str(_clean_tag(checked_tag(tag)))

    def _tbshim_needs_the_library(self) -> bool:
        return self._tbshim_uses_comet or bool(self.file_writer._default_metadata)

    def _tbshim_call(self, name: str, args: Any, kwargs: Any) -> None:
        if self._tbshim_needs_the_library() and name != "add_embedding":
            getattr(_LibraryWriter, name)(self, *args, **kwargs)
        else:
            super()._tbshim_call(name, args, kwargs)

    @try_catch_guard
    def _tbshim_add_described(self, *arguments: Any) -> None:
        if self._tbshim_active_session():
            _LibraryWriter.add_scalar(self, *arguments)

    @try_catch_guard
    def _tbshim_add_any(self, tag: Any, value: Any, step: Any, walltime: Any) -> None:
        if not (isinstance(value, int | float) or hasattr(value, "is_cuda")):
            value = make_np(value)  # it knows JAX's arrays and others
        info = self._tbshim_scalar_infos[CallKind.SCALAR]
        self._tbshim_add_scalar(self._tbshim_tag(tag), value, step, walltime, info)
