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

# `WandBConfig`: a writer's settings, and the names that Megatron forks have for them.

MODES = ("online", "offline", "disabled", "shared")
RESUME_POLICIES = ("allow", "must", "never", "auto")
# The settings that describe a run to its readers, and that can be edited in W&B.
LABELS = ("name", "group", "tags", "notes", "job_type")
# The settings that start a run from an earlier step: of itself, or of another run.
START_POINT_SETTINGS = ("resume_from", "fork_from")

_TEXT_FIELDS = ("entity", "project", "name", "run_id", "api_key", "group", "job_type", "base_url")
# Eleven days. Much larger timeouts overflow the system's timers.
_MAX_CLOSE_TIMEOUT = 1e6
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
_FALLBACKS = {
    "with_tensorboard": True,
    "try_catch_guard": True,
    "close_timeout": 60.0,
    "standby": True,
    "alerts": True,
}
_UNSET: Any = object()


@dataclass
class WandBConfig:
    """Settings for the writer. What is left unset falls to the environment, and wandb's login.

    A wrong value raises ValueError. docs/reference.md describes each field.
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
    # The values that nobody chose, which a flag or a variable may therefore replace.
    _unchosen: dict[str, Any] = field(default_factory=dict, repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        self._unchosen = dict(self._unchosen)
        for name, fallback in _FALLBACKS.items():
            if getattr(self, name) is _UNSET:
                setattr(self, name, fallback)
                self._unchosen[name] = fallback
        for name in _TEXT_FIELDS:
            setattr(self, name, _text(getattr(self, name)))
        redact.remember(self.api_key)
        self.uploader = parse_choice("uploader", self.uploader, ("thread", "process"))
        self.role = parse_choice("role", self.role, ("trainer", "evaluator"))
        self.mode = parse_choice("mode", self.mode, MODES)
        self.resume = _resume_policy(self.resume)
        self.rank = _rank(self.rank)
        self.tags = _strings("tags", self.tags)
        self.exclude = _strings("exclude", self.exclude)
        self.axes = _axes(self.axes)
        self.rename = _names("rename", self.rename)
        self.max_idle = _max_idle(self.max_idle)
        self.every = _every(self.every)
        for name in ("standby", "alerts"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} is {getattr(self, name)!r}; use True or False")
        timeout = self.close_timeout
        if not isinstance(timeout, int | float) or not 0 <= timeout <= _MAX_CLOSE_TIMEOUT:
            raise ValueError(f"close_timeout is {timeout!r}; use 0 to 1e6 seconds")

    @classmethod
    def default(cls, project: str, run_id: str | None = None) -> "WandBConfig":
        """Return a config that names only a project, and perhaps a run."""
        return cls(project=project, run_id=run_id)

    @classmethod
    def from_args(cls, args: Any, **overrides: Any) -> "WandBConfig":
        """Read any Megatron fork's arguments. The last rank logs, unless `rank=` says otherwise."""

        def argument(name: str) -> Any:
            try:
                return (
                    args[name]
                    if isinstance(args, Mapping) and name in args
                    else getattr(args, name)
                )
            except Exception:  # it is absent, or cannot be read; the run's config says the latter
                return None

        values = {"config": args, "rank": "last"}
        if argument("wandb_init_all_ranks"):
            values["rank"] = "all"
        for setting, names in _FORK_ARGUMENTS.items():
            given = [value for value in map(argument, names) if value not in (None, "")]
            if given:
                values[setting] = given[0]
        if argument("wandb_logger") is False or argument("use_wandb") is False:
            values["mode"] = "disabled"
        if argument("rank") is not None and argument("world_size") is not None:
            values["_rank_and_world_size"] = (int(argument("rank")), int(argument("world_size")))
        unchosen = {}
        if "rank" not in overrides:
            unchosen["rank"] = "last"
        return cls(**(values | overrides), _unchosen=unchosen)


def explicit_settings(config: WandBConfig) -> dict[str, Any]:
    """Return the fields that someone has set, even if they set them to the default."""
    chosen = {}
    for setting in dataclasses.fields(config):
        value = getattr(config, setting.name)
        is_fallback = setting.name in config._unchosen and value == config._unchosen[setting.name]
        if value is not None and not is_fallback and setting.name != "_unchosen":
            chosen[setting.name] = value
    return chosen


def parse_choice(name: str, value: object, choices: Sequence[str], or_else: str = "") -> str | None:
    """Return the choice that `value` spells in any letter case, or None if it is unset or blank.

    Raises ValueError for anything else. `or_else` ends that message's list of choices.
    """
    text = _text(value)
    if text is None:
        return None
    if text.lower() not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(choices)}{or_else}")
    return text.lower()


def _text(value: object) -> str | None:
    if value is None:
        return None
    return str(value).strip() or None


def _resume_policy(value: str | bool | None) -> str | None:
    if value is True:
        return "allow"
    if value is False:
        return "never"
    return parse_choice("resume", value, RESUME_POLICIES)


def _rank(value: str | int | None) -> str | int | None:
    if str(value).strip() == "-1":
        return "last"
    if str(value).strip().isdecimal():
        return int(str(value))
    return parse_choice("rank", value, ("first", "last", "all"), " or a rank's number")


def _max_idle(value: Any) -> float | None:
    if value is None:
        return None
    try:
        seconds = value.total_seconds() if isinstance(value, timedelta) else None
        seconds = variables.duration(str(value)) if seconds is None else seconds
    except ValueError as error:
        raise ValueError(f"max_idle is {value!r}: {error}") from None
    if seconds <= 0:
        raise ValueError(f"max_idle is {value!r}; use a time such as 15m, or alerts=False")
    return float(seconds)


def _every(value: Any) -> int | None:
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        if (steps := variables.count(str(value))) > 0:
            return steps
    raise ValueError(f"every is {value!r}; use a number of steps, or 1 to keep all points")


def _strings(name: str, values: Any) -> list[str] | None:
    if values is None:
        return None
    if not isinstance(values, list | tuple | set):
        values = [values]
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"{name} is {list(values)!r}; use a string or a list of strings")
    return list(values)


def _names(name: str, mapping: Any) -> dict[str, str] | None:
    if mapping is None:
        return None
    if isinstance(mapping, Mapping):
        texts = [*mapping.keys(), *mapping.values()]
        if all(isinstance(text, str) and text for text in texts):
            return dict(mapping)
    raise ValueError(f"{name} is {mapping!r}; use a mapping from tags to names")


def _axes(mapping: Any) -> dict[str, str] | None:
    axes = _names("axes", mapping)
    for axis in (axes or {}).values():
        if axis.startswith("_") or "*" in axis:
            raise ValueError(f"axis {axis!r} must not start with '_' or hold '*'")
    return axes


# The decorator that turns an error in a logging call into a log line.

_Function = TypeVar("_Function", bound=Callable[..., Any])


@overload
def try_catch_guard(function: _Function) -> _Function: ...
@overload
def try_catch_guard() -> Callable[[_Function], _Function]: ...
def try_catch_guard(function: Callable[..., Any] | None = None) -> Any:
    """Make an Exception cost only the call: it is logged once per cause, and None is returned.

    On a method of an object whose `cfg.try_catch_guard` is False, errors raise.
    """
    if function is None:
        return try_catch_guard
    own_reporter = Reporter()

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            owner = next(iter(args), None)
            reporter: Reporter = getattr(owner, "_tbshim_reporter", own_reporter)
            if not _is_guarded(getattr(owner, "cfg", None), reporter.guarded):
                raise
            name = function.__name__.removeprefix("_tbshim").lstrip("_")
            reporter.failure(f"{name}({_tag_of_call(args, kwargs)}) was skipped", error)
            return None

    return guarded


def _tag_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    for value in (*args[:2], kwargs.get("tag"), kwargs.get("main_tag")):
        if isinstance(value, str):
            return repr(value)
    return ""


def _is_guarded(config: Any, otherwise: bool) -> bool:
    """The script may change its config at any time; `install()` fills only what that leaves."""
    if isinstance(config, WandBConfig):
        return bool(explicit_settings(config).get("try_catch_guard", otherwise))
    return getattr(config, "try_catch_guard", otherwise)
