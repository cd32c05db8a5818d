"""What tbshim adds to a library's SummaryWriter, be it torch's or tensorboardX's."""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from tbshim._base.exit_status import exit_code_of
from tbshim._base.plain_data import flatten, plain_config
from tbshim._base.records import DISABLED_STATS, SCALAR_KINDS, CallKind, Confirmation
from tbshim._base.reporter import Reporter
from tbshim._folder.record_kinds import AlertCall, JournalRecord, SummaryChange
from tbshim._settings.config import WandBConfig, parse_choice, try_catch_guard
from tbshim._settings.defaults import with_defaults
from tbshim._writer import launcher
from tbshim._writer.dispatch import CallInfo, FastPath
from tbshim._writer.recorder import logs_on_this_rank
from tbshim._writer.session import LibraryTraits, Session
from tbshim._writer.tensors import as_number, as_step, mean_of, walltime_or_now

# The `file_writer` that a library's `add_*` methods, and some frameworks, write summaries to.

_SETTINGS_PLUGINS = ("text", "hparams", "custom_scalars")


class _EventWriter:
    """What scripts find as `file_writer.event_writer`, and mostly use to flush."""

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

    It does not refer to the writer itself, so one that the script drops is seen to be gone.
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


# What tbshim adds to a library's SummaryWriter, be it torch's or tensorboardX's.

_Value = TypeVar("_Value")


class _Handle:
    """Lives as long as the script has a writer, a view of it or its file writer."""


class _Shadowable(Generic[_Value]):
    """A property whose name a subclass may use for an attribute of its own."""

    def __init__(self, read: Callable[[Any], _Value]) -> None:
        self._read = read
        self.__doc__ = read.__doc__

    def __get__(self, writer: Any, _: Any = None) -> _Value:
        if writer is None:
            return cast(_Value, self)
        return self._read(writer)


class BaseWriter:
    """The methods that both of our writers have. Scripts subclass their writer, so every private
    name here starts with `_tbshim`.
    """

    _tbshim_file_writer_class: ClassVar[type[QueueingFileWriter]] = QueueingFileWriter
    _tbshim_library_traits: ClassVar[LibraryTraits] = LibraryTraits()
    _tbshim_pickled: ClassVar[tuple[str, ...]]
    log_dir: Any
    purge_step: Any
    file_writer: Any
    all_writers: Any

    @try_catch_guard
    def log(self, mapping: Mapping[str, Any], step: Any = None) -> None:
        """Log numbers and texts to both outputs. Nested keys join with "/"; arrays log their mean.

        Without a step, it is the latest one logged, or the next when a key comes again.
        """
        if not (session := self._tbshim_active_session()):
            return
        if step is not None:
            step = as_step(step)
        info = CallInfo(session.recorder, CallKind.SCALAR, to_wandb=self._tbshim_to_wandb)
        # Numbers go first, so that the texts beside them are not taken for arguments.
        for tag, value in sorted(flatten(mapping).items(), key=_is_text):
            self._tbshim_log(tag, value, step, info, session)

    @try_catch_guard
    def update_summary(self, mapping: Mapping[str, Any]) -> None:
        """Set values in the W&B run's summary."""
        if self._tbshim_active_session():
            values = flatten(plain_config(dict(mapping), self._tbshim_reporter))
            self._tbshim_record(SummaryChange(values))

    @try_catch_guard
    def alert(self, title: str, text: str, level: str = "warn") -> None:
        """Send a W&B alert. `level` is info, warn or error."""
        if self._tbshim_active_session():
            chosen = parse_choice("level", level, ("info", "warn", "warning", "error")) or "warn"
            title = checked_tag(str(title))
            text = checked_tag(str(text))
            level = chosen.removesuffix("ing").upper()
            self._tbshim_record(AlertCall(title, text, level))

    @try_catch_guard
    def flush_all(self) -> None:
        """Send the open W&B rows, without waiting."""
        if self._tbshim_session:
            self._tbshim_session.send_open_rows()

    @try_catch_guard
    def flush(self) -> None:
        """Wait, for at most 10 seconds, until the event files hold every call so far."""
        if self._tbshim_session:
            self._tbshim_session.flush()

    @try_catch_guard
    def finish(self, exit_code: int = 0) -> None:
        """Close, within `close_timeout`. A code other than 0 marks the W&B run as failed."""
        if self._tbshim_session and self._tbshim_to_wandb:
            self._tbshim_session.finish(int(exit_code))
        self.flush()

    @try_catch_guard
    def close(self) -> None:
        """As `finish()`, but it waits for no confirmation, and at most 10 s in an outage."""
        if self._tbshim_session and self._tbshim_to_wandb:
            self._tbshim_session.close()
        self.flush()

    @try_catch_guard
    def stats(self) -> dict[str, dict[str, Any]]:
        """For "tensorboard" and "wandb": the state, and the points delivered, pending, dropped."""
        if self._tbshim_session:
            return self._tbshim_session.stats()
        return {
            "tensorboard": dict(DISABLED_STATS),
            "wandb": DISABLED_STATS | Confirmation().fields(),
        }

    @_Shadowable
    def run(self) -> Any:
        """The W&B run, or None if it has not started within 30 seconds or there is none."""
        return self._tbshim_session.run_object() if self._tbshim_session else None

    @_Shadowable
    def url(self) -> str | None:
        """The run's page, or None if there is none; it waits as `run` does."""
        return self._tbshim_session.url() if self._tbshim_session else None

    @functools.cached_property
    def tb_writer(self) -> Any:
        """A view of this writer that logs to TensorBoard alone; None without TensorBoard."""
        if self._tbshim_session is None or not self._tbshim_has_files:
            return None
        view = object.__new__(type(self))
        # One fork rebinds `add_scalar` on the instance, and that binding points to us.
        vars(view).update({k: v for k, v in vars(self).items() if not k.startswith("add_")})
        view._tbshim_bind(to_wandb=False)
        return view

    def __exit__(self, exc_type: object, exc_val: BaseException | None, exc_tb: object) -> None:
        if exc_val is None:
            self.close()
        else:
            self.finish(exit_code_of(exc_val))

    def __getstate__(self) -> dict[str, Any]:
        """A pickled copy does nothing, and carries no settings: they may hold secrets."""
        is_copy = self._tbshim_session is not None or self._tbshim_is_copy
        return {name: getattr(self, name) for name in self._tbshim_pickled} | {"_is_copy": is_copy}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.cfg = WandBConfig()
        self._tbshim_session: Session | None = None
        self._tbshim_reporter = Reporter()
        self._tbshim_is_copy = vars(self).pop("_is_copy")
        self._tbshim_handle = _Handle()
        self._tbshim_bind(to_wandb=True)

    def __deepcopy__(self, memo: object) -> Any:
        return self

    def __copy__(self) -> Any:
        return self

    def _tbshim_configure(self, log_dir: Any, config: WandBConfig | None) -> WandBConfig:
        """Return the complete settings. Call it before the library's constructor."""
        if isinstance(log_dir, WandBConfig):
            config = log_dir
            log_dir = None
        if not isinstance(config, WandBConfig | None):
            raise TypeError("config must be a WandBConfig; give yours as WandBConfig(config=...)")
        launcher.remove_no_writer_marker()
        config = config or WandBConfig()
        settings = with_defaults(config)
        if isinstance(vars(self).get("cfg", config), WandBConfig):  # else it is a subclass's own
            self.cfg = config
        self._tbshim_has_files = settings.with_tensorboard
        if log_dir and settings.local_dir and not settings.wandb_dir:
            settings = dataclasses.replace(settings, wandb_dir=settings.local_dir)
        self._tbshim_reporter = Reporter(settings.try_catch_guard, settings._from_command_line)
        self._tbshim_session = None
        self._tbshim_is_copy = False
        self._tbshim_handle = _Handle()
        self.log_dir = log_dir or settings.local_dir
        self._tbshim_bind(to_wandb=True)
        return settings

    def _tbshim_start(
        self, settings: WandBConfig, suffix: str, flush_secs: float, logs: bool
    ) -> None:
        """Start the session, if this rank logs. The library's constructor has chosen `log_dir`."""
        if logs and logs_on_this_rank(settings):
            own = self._tbshim_reporter, self._tbshim_handle, self._tbshim_library_traits
            self._tbshim_session = Session(settings, str(self.log_dir), suffix, flush_secs, *own)
        self._tbshim_bind(to_wandb=True)
        if self._tbshim_session:
            self._tbshim_begin_event_file()

    def _tbshim_active_session(self) -> Session | None:
        """Return the session, or None if this writer logs nothing."""
        if self._tbshim_is_copy:
            self._tbshim_reporter.warn_once(
                "copy", "points logged to a pickled writer are not written"
            )
        return self._tbshim_session

    def _tbshim_bind(self, to_wandb: bool) -> None:
        """Build all that depends on the session, and on whether calls also go to W&B."""
        self._tbshim_to_wandb = to_wandb
        self._tbshim_file_writer = self._tbshim_file_writer_class(self, to_wandb)
        self.file_writer = self._tbshim_file_writer
        self.all_writers = {str(self.log_dir): self._tbshim_file_writer}
        self._tbshim_fast_path = FastPath()
        self._tbshim_scalar_infos: dict[CallKind, CallInfo] = {}
        if session := self._tbshim_session:
            for kind in SCALAR_KINDS:
                self._tbshim_scalar_infos[kind] = CallInfo(session.recorder, kind, "", to_wandb)
            self._tbshim_scalar_info = self._tbshim_scalar_infos[CallKind.SCALAR]
            self._tbshim_fast_path = session.queue.fast_path

    def _get_file_writer(self) -> Any:
        return self._tbshim_file_writer

    def _tbshim_record(
        self, record: JournalRecord, is_setting: bool = False, media_bytes: int = 0
    ) -> None:
        """Queue a journal record, which is for W&B alone.

        One that `is_setting` does not start the run the first time, since `wandb.init` may follow.
        """
        if self._tbshim_session and self._tbshim_to_wandb:
            self._tbshim_session.submit_record(record, is_setting, media_bytes)

    @try_catch_guard
    def _tbshim_begin_event_file(self) -> None:
        if self.purge_step is not None:
            restart = SessionLog(status=SessionLog.START)
            self._tbshim_file_writer.add_event(
                Event(step=self.purge_step, file_version="brain.Event:2")
            )
            self._tbshim_file_writer.add_event(Event(step=self.purge_step, session_log=restart))
            self.purge_step = None
        self.flush()  # as with torch's writer, the folder and its file exist on return

    @try_catch_guard
    def _tbshim_add_scalar(self, tag: Any, value: Any, step: Any, walltime: Any, info: Any) -> None:
        if session := self._tbshim_active_session():
            walltime = walltime_or_now(walltime)
            session.submit(info, checked_tag(tag), as_number(value), as_step(step), walltime)

    @try_catch_guard
    def _tbshim_log(
        self, tag: str, value: Any, step: Any, info: CallInfo, session: Session
    ) -> None:
        if isinstance(value, str):
            event = Event(summary=_text_summary(tag, value), wall_time=time.time())
            info = CallInfo(session.recorder, CallKind.EVENT, "", info.to_wandb, event.ByteSize())
            session.submit(info, tag, event, step, event.wall_time)
        else:
            session.submit(info, checked_tag(tag), as_number(mean_of(value)), step, time.time())


def checked_tag(tag: Any) -> str:
    """Return a tag that an event can hold. Anything else raises now, and not on another thread."""
    if type(tag) is str and tag.isascii():
        return tag
    return str(Summary.Value(tag=tag).tag)


def _text_summary(tag: str, text: str) -> Any:
    """Return what `add_text` writes."""
    summary = Summary()
    value = summary.value.add(tag=f"{tag}/text_summary")
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(text.encode())
    return summary


def _is_text(item: tuple[str, Any]) -> bool:
    _, value = item
    return isinstance(value, str)


# A writer that needs neither torch nor tensorboardX. The jobs of `tbshim check` use it.


class PlainWriter(BaseWriter):
    """It has `log` for numbers and texts."""

    def __init__(self, log_dir: str, config: WandBConfig) -> None:
        self.purge_step = None
        settings = self._tbshim_configure(log_dir, config)
        self._tbshim_start(settings, suffix="", flush_secs=0, logs=True)

    def add_png(self, tag: str, png: bytes, step: int) -> None:
        value = Summary.Value(tag=tag, image=Summary.Image(encoded_image_string=png))
        self.file_writer.add_summary(Summary(value=[value]), step)
