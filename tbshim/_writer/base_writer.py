"""The methods that tbshim adds to both torch's and tensorboardX's SummaryWriter."""

import dataclasses
import functools
import time
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from tbshim._base.exit_status import exit_code_of
from tbshim._base.plain_data import flatten, plain_config
from tbshim._base.records import DISABLED_STATS, SCALAR_KINDS, CallKind, Confirmation
from tbshim._base.reporter import Reporter
from tbshim._folder.record_kinds import AlertCall, JournalRecord, Send, SummaryChange
from tbshim._settings.config import WandBConfig, parse_choice, try_catch_guard
from tbshim._settings.defaults import with_defaults
from tbshim._writer import launcher
from tbshim._writer.dispatch import CallInfo, FastPath
from tbshim._writer.recorder import logs_on_this_rank
from tbshim._writer.session import Session
from tbshim._writer.tensors import as_number, as_step, mean_of, walltime_or_now

_SETTING_KINDS = ("text", "hparams", "custom_scalars")  # names of TensorBoard plugins
_Value = TypeVar("_Value")


class QueueingFileWriter:
    """A writer's `file_writer`. The library's `add_*` methods and some frameworks write to it.

    It does not refer to the writer, so a writer that the script drops is freed.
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
    def event_writer(self) -> Any:
        """A substitute for the library's event writer, which scripts mostly use to flush."""
        return types.SimpleNamespace(
            add_event=lambda event: self.add_event(event, event.step, event.wall_time),
            get_logdir=self.get_logdir,
            flush=self.flush,
            close=self.close,
            reopen=self.reopen,
        )

    def get_logdir(self) -> str:
        """Return the log folder."""
        return str(self._log_dir)

    @try_catch_guard
    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        """Queue a copy of an `Event` for the event file. W&B gets the values in its summary."""
        self._submit(Event.FromString(event.SerializeToString()), step, walltime)

    @try_catch_guard
    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        """Queue a copy of a `Summary` for the event file and for W&B."""
        self._submit(Event(summary=summary), global_step, walltime)

    @try_catch_guard
    def flush(self) -> None:
        """Wait, for at most 10 seconds, until the event files hold every call so far."""
        if self._session:
            self._session.flush()

    close = flush

    def reopen(self) -> None:
        """Do nothing: a closed writer reopens on its next call."""

    def _submit(self, event: Any, step: Any, walltime: float | None) -> None:
        if self._session is None:
            return
        values = event.summary.value
        event.wall_time = walltime_or_now(walltime)
        info = CallInfo(self._session.recorder, CallKind.EVENT, self._subfolder)
        info.to_wandb = self._to_wandb and bool(values)
        info.media_bytes = event.ByteSize()
        info.is_setting = all(v.metadata.plugin_data.plugin_name in _SETTING_KINDS for v in values)
        step = as_step(event.step if step is None else step)
        self._session.submit(info, values[0].tag if values else "", event, step, event.wall_time)


class _Handle:
    """An object that lives for as long as the script has a writer, its view or its file writer."""


class _Shadowable(Generic[_Value]):
    """A property whose name a subclass may use for an attribute of its own."""

    def __init__(self, getter: Callable[[Any], _Value]) -> None:
        self._getter = getter
        self.__doc__ = getter.__doc__

    def __get__(self, writer: Any, _: Any = None) -> _Value:
        return cast(_Value, self) if writer is None else self._getter(writer)


class BaseWriter:
    """The base of both writers. Scripts subclass those, so private names start with `_tbshim`."""

    _tbshim_file_writer_class: ClassVar[type[QueueingFileWriter]] = QueueingFileWriter
    _tbshim_library_file_writer: ClassVar[type | None] = None  # which other trackers may patch
    _tbshim_pickled: ClassVar[tuple[str, ...]]
    log_dir: Any
    purge_step: Any
    file_writer: Any
    all_writers: Any

    @try_catch_guard
    def log(self, mapping: Mapping[str, Any], step: Any = None) -> None:
        """Log many numbers and texts to TensorBoard and W&B. It blocks no more than `add_scalar`.

        Args:
            mapping: Values by name. Nested keys are joined with "/". A tensor, array or list logs
                its mean.
            step: The x value. By default it is the latest step, or the next if a name repeats.
        """
        if not (session := self._tbshim_active_session()):
            return
        if step is not None:
            step = as_step(step)
        info = CallInfo(session.recorder, CallKind.SCALAR, to_wandb=self._tbshim_to_wandb)
        # Numbers go first, so that the texts beside them are not mistaken for script arguments.
        for tag, value in sorted(flatten(mapping).items(), key=lambda x: isinstance(x[1], str)):
            self._tbshim_log(tag, value, step, info, session)

    @try_catch_guard
    def update_summary(self, mapping: Mapping[str, Any]) -> None:
        """Set values in the W&B run's summary, without blocking. TensorBoard gets nothing.

        They override the last logged values of the same names. Nested keys are joined with "/".
        """
        if self._tbshim_active_session():
            values = flatten(plain_config(dict(mapping), self._tbshim_reporter))
            self._tbshim_record(SummaryChange(values))

    @try_catch_guard
    def alert(self, title: str, text: str, level: str = "warn") -> None:
        """Send a W&B alert, without blocking. `level` is "info", "warn" or "error"."""
        if self._tbshim_active_session():
            level = parse_choice("level", level, ("info", "warn", "warning", "error")) or "warn"
            level = level.removesuffix("ing").upper()
            self._tbshim_record(AlertCall(checked_text(str(title)), checked_text(str(text)), level))

    @try_catch_guard
    def flush(self) -> None:
        """Block, for at most 10 seconds, until the event files hold every call so far.

        It does not wait for W&B, and the current step's row stays open; see `flush_all`.
        """
        if self._tbshim_session:
            self._tbshim_session.flush()

    @try_catch_guard
    def flush_all(self) -> None:
        """Send the current step's row to W&B now, and not at the next step. It does not block."""
        if session := self._tbshim_session:
            if session.binding.is_bound:
                session.submit_record(Send())
            session.reporter.raise_background_error()

    @try_catch_guard
    def close(self) -> None:
        """Write the event files, send the rest to W&B, and end the run if tbshim started it.

        It blocks while the upload makes progress, up to `close_timeout`. If W&B cannot be reached,
        it returns after about 10 seconds and the upload continues. A later call reopens the writer,
        and from then on the run stays open until `finish()` or the script's exit.
        """
        if self._tbshim_session and self._tbshim_to_wandb:
            self._tbshim_session.close()
        self.flush()

    @try_catch_guard
    def finish(self, exit_code: int = 0) -> None:
        """Close the writer, and block until W&B shows every row or `close_timeout` runs out.

        It ends the run, unless the script started it. An `exit_code` other than 0 fails the run.
        """
        if self._tbshim_session and self._tbshim_to_wandb:
            self._tbshim_session.finish(int(exit_code))
        self.flush()

    @try_catch_guard
    def stats(self) -> dict[str, dict[str, Any]]:
        """Return a dict for "tensorboard" and one for "wandb", without blocking.

        Each has the output's "state", and its points that are "delivered", "pending" and "dropped".
        """
        if self._tbshim_session:
            return self._tbshim_session.stats()
        wandb = DISABLED_STATS | Confirmation().fields()
        return {"tensorboard": dict(DISABLED_STATS), "wandb": wandb}

    @_Shadowable
    def run(self) -> Any:
        """The `wandb.Run`, or None. Reading it starts the run, and blocks for up to 30 seconds."""
        return self._tbshim_session.run_object() if self._tbshim_session else None

    @_Shadowable
    def url(self) -> str | None:
        """The run's page, or None. Reading it starts the run, and blocks for up to 30 seconds."""
        return self._tbshim_session.url() if self._tbshim_session else None

    @functools.cached_property
    def tb_writer(self) -> Any:
        """A view of this writer that logs only to TensorBoard; None if it writes no event files."""
        if self._tbshim_session is None or not self._tbshim_has_files:
            return None
        view = object.__new__(type(self))
        # A Megatron fork sets `add_scalar` on the instance, and that would also log to W&B.
        vars(view).update({k: v for k, v in vars(self).items() if not k.startswith("add_")})
        view._tbshim_set_outputs(to_wandb=False)
        return view

    def __exit__(self, exc_type: object, exc_val: BaseException | None, exc_tb: object) -> None:
        """Close the writer. An exception marks the run as failed."""
        if exc_val is None:
            self.close()
        else:
            self.finish(exit_code_of(exc_val))

    def __getstate__(self) -> dict[str, Any]:
        """Return the state of a copy that logs nothing. Settings may hold secrets, and stay out."""
        is_copy = self._tbshim_session is not None or self._tbshim_is_copy
        return {name: getattr(self, name) for name in self._tbshim_pickled} | {"_is_copy": is_copy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.cfg = WandBConfig()
        self._tbshim_init(Reporter(), is_copy=vars(self).pop("_is_copy"))

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__

    def _tbshim_configure(self, log_dir: Any, config: WandBConfig | None) -> WandBConfig:
        """Return the complete settings. Call it before the library's constructor."""
        if isinstance(log_dir, WandBConfig):
            log_dir, config = None, log_dir
        if not isinstance(config, WandBConfig | None):
            raise TypeError("config must be a WandBConfig; give yours as WandBConfig(config=...)")
        launcher.remove_no_writer_marker()
        config = config or WandBConfig()
        settings = with_defaults(config)
        if isinstance(vars(self).get("cfg", config), WandBConfig):  # else a subclass uses the name
            self.cfg = config
        self._tbshim_has_files = settings.with_tensorboard
        if log_dir and settings.local_dir and not settings.wandb_dir:
            settings = dataclasses.replace(settings, wandb_dir=settings.local_dir)
        self.log_dir = log_dir or settings.local_dir
        self._tbshim_init(Reporter(settings.try_catch_guard, settings._from_command_line))
        return settings

    def _tbshim_init(self, reporter: Reporter, is_copy: bool = False) -> None:
        """Set up a writer that logs nothing yet."""
        self._tbshim_session: Session | None = None
        self._tbshim_reporter = reporter
        self._tbshim_is_copy = is_copy
        self._tbshim_handle = _Handle()
        self._tbshim_set_outputs(to_wandb=True)

    def _tbshim_start(
        self, settings: WandBConfig, suffix: str = "", flush_secs: float = 0, enabled: bool = True
    ) -> None:
        """Start the session, if this rank logs. Call it after the library has chosen `log_dir`."""
        if enabled and logs_on_this_rank(settings):
            self._tbshim_session = Session(self, settings, suffix, flush_secs)
        self._tbshim_set_outputs(to_wandb=True)
        if self._tbshim_session:
            self._tbshim_begin_event_file()

    def _tbshim_set_outputs(self, to_wandb: bool) -> None:
        """Build all that depends on the session, and on whether calls also go to W&B."""
        self._tbshim_to_wandb = to_wandb
        self.file_writer = self._tbshim_file_writer = self._tbshim_file_writer_class(self, to_wandb)
        self.all_writers = {str(self.log_dir): self._tbshim_file_writer}
        self._tbshim_fast_path = FastPath()
        self._tbshim_scalar_infos: dict[CallKind, CallInfo] = {}
        if session := self._tbshim_session:
            for kind in SCALAR_KINDS:
                self._tbshim_scalar_infos[kind] = CallInfo(session.recorder, kind, "", to_wandb)
            self._tbshim_scalar_info = self._tbshim_scalar_infos[CallKind.SCALAR]
            self._tbshim_fast_path = session.queue.fast_path

    def _tbshim_active_session(self) -> Session | None:
        """Return the session, or None if this writer logs nothing."""
        if self._tbshim_is_copy:
            message = "points logged to a pickled writer are not written; build a new writer"
            self._tbshim_reporter.warn_once("copy", message)
        return self._tbshim_session

    def _get_file_writer(self) -> Any:
        return self._tbshim_file_writer

    def _tbshim_record(self, record: JournalRecord, **options: Any) -> None:
        """Queue a journal record, which is only for W&B. The options are `submit_record`'s."""
        if self._tbshim_session and self._tbshim_to_wandb:
            self._tbshim_session.submit_record(record, **options)

    @try_catch_guard
    def _tbshim_begin_event_file(self) -> None:
        if (step := self.purge_step) is not None:
            restart = SessionLog(status=SessionLog.START)
            self._tbshim_file_writer.add_event(Event(step=step, file_version="brain.Event:2"))
            self._tbshim_file_writer.add_event(Event(step=step, session_log=restart))
            self.purge_step = None
        self.flush()  # as with torch's writer, the folder and its file exist on return

    @try_catch_guard
    def _tbshim_log(
        self, tag: str, value: Any, step: Any, info: CallInfo, session: Session
    ) -> None:
        if isinstance(value, str):
            event = Event(summary=_text_summary(tag, value), wall_time=time.time())
            info = CallInfo(session.recorder, CallKind.EVENT, "", info.to_wandb, event.ByteSize())
            session.submit(info, tag, event, step, event.wall_time)
        else:
            session.submit(info, checked_text(tag), as_number(mean_of(value)), step, time.time())


class PlainWriter(BaseWriter):
    """A writer that needs neither torch nor tensorboardX, for the jobs of `tbshim check`."""

    def __init__(self, log_dir: str, config: WandBConfig) -> None:
        self.purge_step = None
        self._tbshim_start(self._tbshim_configure(log_dir, config))

    def add_png(self, tag: str, png: bytes, step: int) -> None:
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self.file_writer.add_summary(Summary(value=[value]), step)


def checked_text(tag: Any) -> str:
    """Return a tag that an event can hold. Anything else raises now, and not on another thread."""
    if type(tag) is str and tag.isascii():
        return tag
    return str(Summary.Value(tag=tag).tag)


def _text_summary(tag: str, text: str) -> Any:
    """Return the summary that `add_text` writes."""
    summary = Summary()
    value = summary.value.add(tag=f"{tag}/text_summary")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(text.encode())
    return summary
