"""What tbshim adds to a library's SummaryWriter, be it torch's or tensorboardX's."""

import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary as summaries

from tbshim._base import redact
from tbshim._base.config import WandBConfig, choose, with_defaults
from tbshim._base.guard import Reporter, try_catch_guard
from tbshim._base.plain import plain_config
from tbshim._base.records import SCALAR_FORMS, Form, Note
from tbshim._trainer import process
from tbshim._trainer.dispatch import Kind
from tbshim._trainer.file_writer import QueueingFileWriter
from tbshim._trainer.opening import logs_on_this_rank
from tbshim._trainer.session import Session
from tbshim._trainer.stats import DISABLED
from tbshim._trainer.tensors import as_number, as_step, mean_of


class _Hold:
    """Lives as long as the program has a writer, a view of it or its file writer."""


class BaseWriter:
    _sink_class: ClassVar[type[QueueingFileWriter]] = QueueingFileWriter
    _pickled: ClassVar[tuple[str, ...]]
    log_dir: Any
    purge_step: Any
    file_writer: Any
    all_writers: Any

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
            title, text = (redact.scrub(checked(str(part))) for part in (title, text))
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
        share = self._session and self._session.started_share(needs_run_object=True)
        return share.run if share else None

    @property
    def url(self) -> str | None:
        """The run's page, or None if there is none; it waits as `run` does."""
        share = self._session and self._session.started_share(needs_run_object=False)
        return share.url if share else None

    @functools.cached_property
    def tb_writer(self) -> Any:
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
            self.finish(process.exit_code_of(exc_val))

    def __getstate__(self) -> dict[str, Any]:
        """A pickled copy does nothing, and carries no settings: they may hold secrets."""
        is_copy = self._session is not None or self._is_copy
        return {name: getattr(self, name) for name in self._pickled} | {"_is_copy": is_copy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, cfg=WandBConfig(), _session=None, _tbshim_reporter=Reporter())
        self._hold = _Hold()
        self._bind(to_wandb=True)

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __copy__(self) -> Any:
        return self

    def _configure(self, log_dir: Any, config: WandBConfig | None) -> WandBConfig:
        """Call before the library's constructor, which may choose `log_dir`."""
        if isinstance(log_dir, WandBConfig):
            log_dir, config = None, log_dir
        if not isinstance(config, WandBConfig | None):
            raise TypeError("config must be a WandBConfig; give yours as WandBConfig(config=...)")
        process.has_built_a_writer.set()
        self.cfg = config if config is not None else WandBConfig()
        settings = with_defaults(self.cfg)
        if log_dir and settings.local_dir and not settings.wandb_dir:
            settings = dataclasses.replace(settings, wandb_dir=settings.local_dir)
        self._tbshim_reporter = Reporter(settings.try_catch_guard, settings._speaks_flags)
        self._session: Session | None = None
        self._is_copy, self._hold, self.log_dir = False, _Hold(), log_dir or settings.local_dir
        self._bind(to_wandb=True)
        return settings

    def _start(self, settings: WandBConfig, suffix: str, flush_secs: float, logs: bool) -> None:
        if logs and logs_on_this_rank(settings):
            folder, reporter = str(self.log_dir), self._tbshim_reporter
            self._session = Session(settings, folder, suffix, flush_secs, reporter, self._hold)
        self._bind(to_wandb=True)
        if self._session:
            self._begin_event_file()

    def _logs(self) -> Session | None:
        if self._is_copy:
            self._tbshim_reporter.once("copy", "points logged to a pickled writer are not written")
        return self._session

    def _bind(self, to_wandb: bool) -> None:
        self._to_wandb = to_wandb
        self._sink, self._kinds = self._sink_class(self, to_wandb), dict[Form, Kind]()
        if session := self._session:
            self._kinds = {f: Kind(session.recorder, f, "", to_wandb) for f in SCALAR_FORMS}
            self._scalar = self._kinds[Form.SCALAR]
        self.file_writer, self.all_writers = self._sink, {str(self.log_dir): self._sink}

    def _get_file_writer(self) -> Any:
        return self._sink

    def _note(self, topic: str, data: dict[str, Any], early: bool = False, size: int = 0) -> None:
        if self._session and self._to_wandb:
            self._session.note(Note(topic, data), early, size)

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
            session.submit(kind, checked(tag), as_number(value), as_step(step), walltime)

    @try_catch_guard
    def _log(self, tag: str, value: Any, step: Any, kind: Kind, session: Session) -> None:
        if isinstance(value, str):
            event = Event(summary=summaries.text(tag, value), wall_time=time.time())
            kind = Kind(session.recorder, Form.EVENT, to_wandb=kind.to_wandb, size=event.ByteSize())
            session.submit(kind, tag, event, step, event.wall_time)
        else:
            session.submit(kind, checked(tag), as_number(mean_of(value)), step, time.time())


def checked(tag: Any) -> str:
    """A tag that an event can hold; anything else raises now rather than on the worker."""
    return tag if type(tag) is str and tag.isascii() else str(Summary.Value(tag=tag).tag)


def _flatten(mapping: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
