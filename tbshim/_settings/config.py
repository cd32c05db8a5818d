"""`WandBConfig`, a writer's settings, and the decorator that applies its `try_catch_guard`."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar, overload

from tbshim._base import redact
from tbshim._base.reporter import Reporter
from tbshim._settings import variables

MODES = ("online", "offline", "disabled", "shared")
RESUME_POLICIES = ("allow", "must", "never", "auto")
# The settings that describe a run to its readers, and that can be edited in W&B.
LABELS = ("name", "group", "tags", "notes", "job_type")
# The settings that start a run from an earlier step of itself, or of another run.
START_POINT_SETTINGS = ("resume_from", "fork_from")

_TEXT_FIELDS = ("entity", "project", "name", "run_id", "api_key", "group", "job_type", "base_url")
# Eleven days. Much larger timeouts overflow the system's timers.
_MAX_CLOSE_TIMEOUT = 1e6
# By setting: the names that Megatron forks have for it.
_FORK_ARGUMENTS = {
    "local_dir": ("tensorboard_dir",),
    "queue_size": ("tensorboard_queue_size",),
    "log_interval": ("tensorboard_log_interval", "log_interval"),
    "project": ("wandb_project",),
    "entity": ("wandb_entity", "wandb_team"),
    "name": ("wandb_name", "wandb_exp_name", "wandb_run_name"),
    "run_id": ("wandb_id",),
    "resume": ("wandb_resume",),
    "api_key": ("wandb_api_key",),
    "group": ("wandb_group",),
    "wandb_dir": ("wandb_save_dir",),
    "base_url": ("wandb_host",),
}
# The defaults that are not None. They are kept apart, to tell them from an explicit value.
_FALLBACKS = {
    "with_tensorboard": True,
    "try_catch_guard": True,
    "close_timeout": 60.0,
    "standby": True,
    "alerts": True,
}
_UNSET: Any = object()
_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass
class WandBConfig:
    """The settings of a `SummaryWriter`: pass one as its `config=`, or in place of `log_dir`.

    A field that is unset comes from the flags of `tbshim run`, then from its `TBSHIM_*` variable,
    then from wandb's own settings. A wrong value raises ValueError.

    Attributes:
        project, entity, name, notes, tags, group, job_type: As in `wandb.init`. These `tags` label
            the run; below, a tag is the name of a series.
        save_code, base_url, api_key: As in wandb's settings. The key is written to no file.
        config: The run's config: a Namespace, a mapping, a dataclass or a similar object.
        mode: "online", "offline", "shared", or "disabled", which leaves W&B to `tbshim sync`.
        run_id: The W&B run to log to. By default, a restart continues its log folder's run.
        resume: "allow" (also "auto" or True), "must", or "never" (also False).
        role: "trainer" or "evaluator". Only a trainer sets the run's name, config and status.
            If unset, a job is a trainer if it logs the run's main series, usually the loss.
        rank: Which rank logs: "first", "last" (also -1), a number, or "all" for a run each.
            By default, every writer logs.
        local_dir: The log folder. If the writer is also given `log_dir`, it acts as `wandb_dir`.
        wandb_dir: The folder for wandb's own files.
        with_tensorboard: If False, no event files are kept, and only W&B gets the points.
        axes: The x-axis of the tags that match a glob, as in `{"* vs samples": "samples"}`.
        exclude: Globs for the tags that W&B does not get.
        rename: Other names for tags in W&B, as in `{"lm loss": "train/loss"}`.
        every: Send W&B about one point of each series in every N steps. Event files get all.
        close_timeout: The longest wait for W&B at the end, in seconds. The default is 60.
        alerts: If False, W&B sends no alert when the job stalls or diverges.
        max_idle: The time without logging after which the job counts as stalled, such as "15m".
        standby: If False, the uploader ends with the script, so a crash needs a later sync.
        uploader: With "thread", `writer.run` and `wandb.run` exist from the start. With "process",
            the writer never shares a run with the script.
        try_catch_guard: If False, an error in a logging call is raised, instead of a warning.
        queue_size, log_interval, magic: Accepted for Megatron forks, and ignored.
    """

    config: Any = field(default=None, repr=False)  # it may hold secrets
    log_interval: int = 1
    queue_size: int = 1000
    local_dir: str | os.PathLike[str] | None = None
    entity: str | None = None
    project: str | None = None
    save_code: bool | None = None
    tags: Sequence[str] | None = None
    name: str | None = None
    notes: str | None = None
    resume: str | bool | None = None
    run_id: str | None = None
    magic: bool = False
    api_key: str | None = field(default=None, repr=False)
    with_tensorboard: bool = _UNSET
    try_catch_guard: bool = _UNSET
    mode: str | None = None
    group: str | None = None
    job_type: str | None = None
    rank: str | int | None = None
    close_timeout: float = _UNSET
    axes: Mapping[str, str] | None = None
    exclude: Sequence[str] | None = None
    rename: Mapping[str, str] | None = None
    wandb_dir: str | os.PathLike[str] | None = None
    base_url: str | None = None
    uploader: str | None = None
    standby: bool = _UNSET
    role: str | None = None
    alerts: bool = _UNSET
    max_idle: float | str | timedelta | None = None
    every: int | None = None
    _rank_and_world_size: tuple[int, int] | None = field(default=None, repr=False, kw_only=True)
    # The settings came from flags, so hints name flags and not Python arguments.
    _from_command_line: bool | None = field(default=None, repr=False, kw_only=True)
    # The values that are only defaults, and that a flag or a variable may therefore replace.
    _defaults: dict[str, Any] = field(default_factory=dict, repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        self._defaults = dict(self._defaults)
        for name, fallback in _FALLBACKS.items():
            if getattr(self, name) is _UNSET:
                setattr(self, name, fallback)
                self._defaults[name] = fallback
        for name in _TEXT_FIELDS:
            setattr(self, name, _text(getattr(self, name)))
        redact.remember(self.api_key)
        self.uploader = parse_choice("uploader", self.uploader, ("thread", "process"))
        self.role = parse_choice("role", self.role, ("trainer", "evaluator"))
        self.mode = parse_choice("mode", self.mode, MODES)
        if isinstance(self.resume, bool):
            self.resume = "allow" if self.resume else "never"
        self.resume = parse_choice("resume", self.resume, RESUME_POLICIES)
        self.rank = _parse_rank(self.rank)
        for name, parse in _PARSERS.items():
            value = getattr(self, name)
            try:
                if value is not None or name in _FALLBACKS:
                    setattr(self, name, parse(value))
            except ValueError as error:
                raise ValueError(f"{name} is {value!r}; {error}") from None

    @classmethod
    def default(cls, project: str, run_id: str | None = None) -> "WandBConfig":
        """Return a config that names only a project, and perhaps a run."""
        return cls(project=project, run_id=run_id)

    @classmethod
    def from_args(cls, args: Any, **overrides: Any) -> "WandBConfig":
        """Return the config for a Megatron fork's arguments, which also become the run's config.

        Keyword arguments override single fields. Unless one is `rank`, the last rank logs.
        """

        def argument(name: str) -> Any:
            try:
                is_key = isinstance(args, Mapping) and name in args
                return args[name] if is_key else getattr(args, name)
            except Exception:  # it is absent or unreadable; reading the run's config warns of that
                return None

        values = {"config": args, "rank": "all" if argument("wandb_init_all_ranks") else "last"}
        for setting, names in _FORK_ARGUMENTS.items():
            if found := [value for value in map(argument, names) if value not in (None, "")]:
                values[setting] = found[0]
        if argument("wandb_logger") is False or argument("use_wandb") is False:
            values["mode"] = "disabled"
        if argument("rank") is not None and argument("world_size") is not None:
            values["_rank_and_world_size"] = (int(argument("rank")), int(argument("world_size")))
        defaults = {} if "rank" in overrides else {"rank": "last"}
        return cls(**(values | overrides), _defaults=defaults)


def explicit_settings(config: WandBConfig) -> dict[str, Any]:
    """Return the fields that the user has set, even if they were set to the default value."""
    values = {setting.name: getattr(config, setting.name) for setting in dataclasses.fields(config)}
    defaults = values.pop("_defaults")
    return {
        name: value
        for name, value in values.items()
        if value is not None and not (name in defaults and value == defaults[name])
    }


def parse_choice(name: str, value: object, choices: Sequence[str], or_else: str = "") -> str | None:
    """Return the choice that `value` spells in any letter case, or None if it is unset or blank.

    Raises ValueError for anything else. `or_else` ends that message's list of choices.
    """
    text = _text(value)
    if text and text.lower() not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(choices)}{or_else}")
    return text and text.lower()


def _text(value: object) -> str | None:
    return None if value is None else str(value).strip() or None


def _parse_rank(value: str | int | None) -> str | int | None:
    text = str(value).strip()
    if text.isdecimal():
        return int(text)
    value = "last" if text == "-1" else value
    return parse_choice("rank", value, ("first", "last", "all"), " or a rank's number")


def _parse_switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("use True or False")
    return value


def _parse_close_timeout(value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= _MAX_CLOSE_TIMEOUT:
        raise ValueError("use 0 to 1e6 seconds")
    return value


def _parse_max_idle(value: Any) -> float:
    is_timedelta = isinstance(value, timedelta)
    seconds = value.total_seconds() if is_timedelta else variables.duration(str(value))
    if seconds <= 0:
        raise ValueError("use a time such as 15m, or alerts=False")
    return float(seconds)


def _parse_every(value: object) -> int:
    with contextlib.suppress(ValueError):
        if (steps := variables.count(str(value))) > 0:
            return steps
    raise ValueError("use a number of steps, or 1 to keep all points")


def _parse_strings(value: Any) -> list[str]:
    strings = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(item, str) for item in strings):
        raise ValueError("use a string or a list of strings")
    return strings


def _parse_names(value: object) -> dict[str, str]:
    if isinstance(value, Mapping):
        texts = [*value.keys(), *value.values()]
        if all(isinstance(text, str) and text for text in texts):
            return dict(value)
    raise ValueError("use a mapping from tags to names")


def _parse_axes(value: object) -> dict[str, str]:
    axes = _parse_names(value)
    if any(axis.startswith("_") or "*" in axis for axis in axes.values()):
        raise ValueError("an axis must not start with '_' or hold '*'")
    return axes


# Each returns a field's value in its normal form, or raises a ValueError that says what to use.
_PARSERS: dict[str, Callable[[object], object]] = {
    "tags": _parse_strings,
    "exclude": _parse_strings,
    "axes": _parse_axes,
    "rename": _parse_names,
    "max_idle": _parse_max_idle,
    "every": _parse_every,
    "standby": _parse_switch,
    "alerts": _parse_switch,
    "close_timeout": _parse_close_timeout,
}


@overload
def try_catch_guard(function: _Function) -> _Function: ...
@overload
def try_catch_guard() -> Callable[[_Function], _Function]: ...
def try_catch_guard(function: Callable[..., Any] | None = None) -> Any:
    """Decorate a function so that an exception in it gives a warning, and does not stop training.

    The call then returns None. Each cause is reported once, to the `tbshim` logger.
    KeyboardInterrupt and SystemExit are not caught. Nothing is caught in a method of an object
    whose `cfg.try_catch_guard` is False. Use it as `@try_catch_guard` or `@try_catch_guard()`.
    """
    if function is None:
        return try_catch_guard
    default_reporter = Reporter()

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            owner = next(iter(args), None)
            reporter: Reporter = getattr(owner, "_tbshim_reporter", default_reporter)
            config = getattr(owner, "cfg", None)  # the script may change it at any time
            if isinstance(config, WandBConfig):  # if it is unset there, `install()` may have set it
                is_guarded = explicit_settings(config).get("try_catch_guard", reporter.guarded)
            else:
                is_guarded = getattr(config, "try_catch_guard", reporter.guarded)
            if not is_guarded:
                raise
            name = function.__name__.removeprefix("_tbshim").lstrip("_")
            candidates = (*args[:2], kwargs.get("tag"), kwargs.get("main_tag"))
            tag = next((repr(value) for value in candidates if isinstance(value, str)), "")
            reporter.failure(f"{name}({tag}) was skipped", error)
            return None

    return guarded
