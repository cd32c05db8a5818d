"""The drop-in SummaryWriter."""

import dataclasses
import functools
import importlib.util
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter as TorchSummaryWriter
from torch.utils.tensorboard import summary as summaries
from torch.utils.tensorboard._convert_np import make_np

from tbshim._base import redact
from tbshim._base.config import WandBConfig, choose, with_defaults
from tbshim._base.guard import Reporter, try_catch_guard
from tbshim._base.plain import plain_config
from tbshim._base.records import INT64_LIMIT, SCALAR_FORMS, Form, Note, scalars_folder
from tbshim._replica.limits import PastLimit, check_table
from tbshim._trainer.dispatch import Kind, inbox
from tbshim._trainer.file_writer import QueueingFileWriter
from tbshim._trainer.opening import logs_on_this_rank
from tbshim._trainer.process import exit_code_of
from tbshim._trainer.session import DISABLED, Session
from tbshim._trainer.tensors import as_number, as_step, mean_of, widened


class _Hold:
    """Lives as long as the program has a writer, a view of it or its file writer."""


class SummaryWriter(TorchSummaryWriter):
    """Torch's SummaryWriter, which also logs to W&B. No call waits for an output.

    `config`, or a WandBConfig in the place of `log_dir`, sets up the W&B side.
    """

    file_writer: Any
    all_writers: Any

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
        if isinstance(log_dir, WandBConfig):
            log_dir, config = None, log_dir
        if not isinstance(config, WandBConfig | None):
            raise TypeError("config must be a WandBConfig; give yours as WandBConfig(config=...)")
        self.cfg = config if config is not None else WandBConfig()
        settings = with_defaults(self.cfg)
        if log_dir and settings.local_dir and not settings.wandb_dir:
            settings = dataclasses.replace(settings, wandb_dir=settings.local_dir)
        self._tbshim_reporter = Reporter(settings.try_catch_guard)
        self._session: Session | None = None
        self._is_copy, self._hold = False, _Hold()
        log_dir = self.log_dir = log_dir or settings.local_dir
        self._bind(to_wandb=True)
        super().__init__(log_dir, comment, purge_step, max_queue, flush_secs, filename_suffix)
        if logs_on_this_rank(settings):
            folder, reporter = str(self.log_dir), self._tbshim_reporter
            self._session = Session(
                settings, folder, filename_suffix, flush_secs, reporter, self._hold
            )
        self._bind(to_wandb=True)
        if self._session:
            self._begin_event_file()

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
        session = self._session
        if (
            type(scalar_value) is float
            and type(global_step) is int
            and type(tag) is str
            and walltime is None
            and not new_style
            and session is not None
            and len(inbox) < session.room
            and abs(global_step) < INT64_LIMIT
            and tag.isascii()
        ):
            inbox.extend((self._scalar, tag, scalar_value, global_step, time.time()))
        else:
            form = Form.DOUBLE_TENSOR if double_precision else Form.FLOAT_TENSOR
            kind = self._kinds.get(form if new_style else Form.SCALAR)
            self._add_scalar(tag, scalar_value, global_step, walltime, kind)

    @try_catch_guard
    def add_scalars(
        self,
        main_tag: Any,
        tag_scalar_dict: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        if not (session := self._logs()):
            return
        walltime = time.time() if walltime is None else walltime
        for key, value in tag_scalar_dict.items():
            folder = _checked(scalars_folder(main_tag, key))
            kind = Kind(session.recorder, Form.SCALAR, folder, self._to_wandb)
            self._add_scalar(main_tag, value, global_step, walltime, kind)

    @try_catch_guard
    def add_histogram(
        self,
        tag: Any,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        if not self._logs():
            return
        values = make_np(widened(values)).astype(float, copy=False)
        if not np.isfinite(values).all():
            values = values[np.isfinite(values)]
        if not values.size:
            raise ValueError("a histogram needs at least one finite value")
        if isinstance(bins, str) and bins == "tensorflow":  # these end short of ±1e20
            bins = np.array(self.default_bins)
            bins = np.union1d(bins, [min(values.min(), bins[0]), max(values.max(), bins[-1])])
        super().add_histogram(tag, values, global_step, bins, walltime, max_bins)

    @try_catch_guard
    def add_video(
        self,
        tag: Any,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
    ) -> None:
        if not self._logs():
            return
        if importlib.util.find_spec("moviepy") and importlib.util.find_spec("moviepy.editor"):
            super().add_video(tag, vid_tensor, global_step, fps, walltime)
        else:  # torch writes the same empty summary, and prints a line at every call
            self._tbshim_reporter.once("moviepy", "videos are left out: pip install 'moviepy<2'")
            self._sink.add_summary(Summary(value=[Summary.Value(tag=tag)]), global_step, walltime)

    @try_catch_guard
    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: Any = "default",
        metadata_header: Any = None,
    ) -> None:
        if not (session := self._logs()):
            return
        mat = make_np(widened(mat))
        if self.cfg.with_tensorboard:
            super().add_embedding(mat, metadata, label_img, global_step, tag, metadata_header)
        try:
            check_table(mat.shape)
        except PastLimit as error:
            if session.uses_wandb and self._to_wandb:
                self._tbshim_reporter.failure(f"{tag!r} is left out of W&B", error)
            return
        labels = metadata.tolist() if hasattr(metadata, "tolist") else metadata
        labels = labels and [list(map(str, x if metadata_header else [x])) for x in labels]
        table = {"tag": _checked(tag), "step": int(global_step or 0), "walltime": time.time()}
        table |= {"header": list(map(str, metadata_header or ["label"])), "labels": labels}
        self._note("table", table | {"cells": mat.tolist()}, size=32 * mat.size)

    @try_catch_guard
    def add_hparams(
        self,
        hparam_dict: Any,
        metric_dict: Any,
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        # Torch's own would build a second writer, which writes in the calling thread.
        if not (session := self._logs()):
            return
        hparams = {name: _item(value) for name, value in hparam_dict.items()}
        metrics = {name: _item(value) for name, value in metric_dict.items()}
        try:
            events = [*summaries.hparams(hparams, metrics, hparam_domain_discrete)]
            events += [summaries.scalar(name, value) for name, value in metrics.items()]
            folder = run_name or str(time.time())
            session.submit(
                Kind(session.recorder, Form.NEW_FILE, folder, to_wandb=False), "", None, 0, 0.0
            )
            for event in events:
                QueueingFileWriter(self, False, folder).add_summary(event, global_step)
        finally:  # W&B takes values that event files refuse, and takes them exactly
            reporter = self._tbshim_reporter
            self._note("hparams", plain_config(hparams, reporter), early=True)
            self._note("summary", {"values": plain_config(metrics, reporter)}, early=True)

    @try_catch_guard
    def log(self, mapping: Mapping[str, Any], step: Any = None) -> None:
        """Log numbers and texts to both outputs. Nested keys join with "/"; arrays log their mean.

        Without a step, it is the latest one logged, or the next when a key comes again.
        """
        if not (session := self._logs()):
            return
        step = None if step is None else as_step(step)
        kind = Kind(session.recorder, Form.SCALAR, to_wandb=self._to_wandb)
        for tag, value in sorted(_flatten(mapping), key=lambda item: isinstance(item[1], str)):
            self._log(tag, value, step, kind, session)

    @try_catch_guard
    def update_summary(self, mapping: Mapping[str, Any]) -> None:
        """Set values in the W&B run's summary."""
        if self._logs():
            values = plain_config(dict(_flatten(mapping)), self._tbshim_reporter)
            self._note("summary", {"values": values})

    @try_catch_guard
    def alert(self, title: str, text: str, level: str = "warn") -> None:
        """Send a W&B alert. `level` is info, warn or error."""
        if self._logs():
            chosen = choose("level", level, ("info", "warn", "warning", "error")) or "warn"
            title, text = (redact.scrub(_checked(str(part))) for part in (title, text))
            level = chosen.removesuffix("ing").upper()
            self._note("alert", {"title": title, "text": text, "level": level})

    @try_catch_guard
    def flush_all(self) -> None:
        """Send the open W&B rows, without waiting."""
        if self._session:
            self._session.send_rows()

    @try_catch_guard
    def flush(self) -> None:
        """Wait, for at most 10 seconds, until the event files hold every call so far."""
        if self._session:
            self._session.flush()

    @try_catch_guard
    def finish(self, exit_code: int = 0) -> None:
        """Close, within `close_timeout`. A code other than 0 marks the W&B run as failed."""
        if self._session and self._to_wandb:
            self._session.finish(int(exit_code))
        self.flush()

    @try_catch_guard
    def close(self) -> None:
        """As `finish()`; but once the writer has reopened, it waits for the event files alone."""
        if self._session and self._to_wandb:
            self._session.close()
        self.flush()

    @try_catch_guard
    def stats(self) -> dict[str, dict[str, Any]]:
        """For "tensorboard" and "wandb": the state, and the points delivered, pending, dropped."""
        if self._session:
            return self._session.stats()
        return {"tensorboard": dict(DISABLED), "wandb": dict(DISABLED)}

    @property
    def run(self) -> Any:
        """The W&B run, or None if it has not started within 30 seconds or there is none."""
        return self._session.wait_for_run() if self._session else None

    @property
    def url(self) -> str | None:
        """The run's page, or None if there is none; it waits as `run` does."""
        run = self.run
        return None if run is None or run.offline else run.url

    @functools.cached_property
    def tb_writer(self) -> "SummaryWriter | None":
        """A view of this writer that logs to TensorBoard alone; None without TensorBoard."""
        if self._session is None or not self.cfg.with_tensorboard:
            return None
        view = object.__new__(type(self))
        # One fork rebinds `add_scalar` on the instance, and that binding points to us.
        vars(view).update({k: v for k, v in vars(self).items() if not k.startswith("add_")})
        view._bind(to_wandb=False)
        return view

    def __exit__(self, exc_type: object, exc_val: BaseException | None, exc_tb: object) -> None:
        if exc_val is None:
            self.close()
        else:
            self.finish(exit_code_of(exc_val))

    def __getstate__(self) -> dict[str, Any]:
        """A pickled copy does nothing, and carries no settings: they may hold secrets."""
        names = ("log_dir", "max_queue", "flush_secs", "filename_suffix", "default_bins")
        is_copy = self._session is not None or self._is_copy
        return {name: getattr(self, name) for name in names} | {"_is_copy": is_copy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, cfg=WandBConfig(), _session=None, _tbshim_reporter=Reporter())
        self._hold = _Hold()
        self._bind(to_wandb=True)

    def __deepcopy__(self, memo: object) -> "SummaryWriter":
        return self

    def __copy__(self) -> "SummaryWriter":
        return self

    def _logs(self) -> Session | None:
        if self._is_copy:
            self._tbshim_reporter.once("copy", "points logged to a pickled writer are not written")
        return self._session

    def _bind(self, to_wandb: bool) -> None:
        self._to_wandb = to_wandb
        self._sink, self._kinds = QueueingFileWriter(self, to_wandb), dict[Form, Kind]()
        if session := self._session:
            self._kinds = {f: Kind(session.recorder, f, "", to_wandb) for f in SCALAR_FORMS}
            self._scalar = self._kinds[Form.SCALAR]
        self._get_file_writer()

    def _note(self, topic: str, data: dict[str, Any], early: bool = False, size: int = 0) -> None:
        if self._session and self._to_wandb:
            self._session.note(Note(topic, data), early, size)

    def _get_file_writer(self) -> QueueingFileWriter:
        self.file_writer, self.all_writers = self._sink, {str(self.log_dir): self._sink}
        return self._sink

    @try_catch_guard
    def _begin_event_file(self) -> None:
        if self.purge_step is not None:
            restart = SessionLog(status=SessionLog.START)
            self._sink.add_event(Event(step=self.purge_step, file_version="brain.Event:2"))
            self._sink.add_event(Event(step=self.purge_step, session_log=restart))
            self.purge_step = None
        self.flush()  # as with torch's writer, the folder and its file exist on return

    @try_catch_guard
    def _add_scalar(self, tag: Any, value: Any, step: Any, walltime: Any, kind: Any) -> None:
        if session := self._logs():
            walltime = time.time() if walltime is None else float(walltime)
            session.submit(kind, _checked(tag), as_number(value), as_step(step), walltime)

    @try_catch_guard
    def _log(self, tag: str, value: Any, step: Any, kind: Kind, session: Session) -> None:
        if isinstance(value, str):
            event = Event(summary=summaries.text(tag, value), wall_time=time.time())
            kind = Kind(session.recorder, Form.EVENT, to_wandb=kind.to_wandb, size=event.ByteSize())
            session.submit(kind, tag, event, step, event.wall_time)
        else:
            session.submit(kind, _checked(tag), as_number(mean_of(value)), step, time.time())


WandbTBShim = SummaryWriter


def _checked(tag: Any) -> str:
    """A tag that an event can hold; anything else raises now rather than on the worker."""
    return tag if type(tag) is str and tag.isascii() else str(Summary.Value(tag=tag).tag)


def _item(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _guarded(inherited: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(inherited)
    def method(self: SummaryWriter, *args: Any, **kwargs: Any) -> None:
        if self._logs():
            inherited(self, *args, **kwargs)

    return try_catch_guard(method)


# Torch's other methods need no restating: they end in `_get_file_writer()`.
for _name, _method in vars(TorchSummaryWriter).items():
    if _name.startswith("add_") and _name not in vars(SummaryWriter):
        setattr(SummaryWriter, _name, _guarded(_method))
