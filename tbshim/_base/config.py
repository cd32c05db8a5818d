"""The writer's settings, and the names that Megatron forks have for them."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from tbshim._base import redact, variables

MODES = ("online", "offline", "disabled", "shared")
_RESUME_POLICIES = ("allow", "must", "never", "auto")
_CHOICE_VARIABLES = {"WANDB_MODE": (*MODES, "dryrun", "run"), "WANDB_RESUME": _RESUME_POLICIES}
_TEXT_FIELDS = ("entity", "project", "name", "run_id", "api_key", "group", "job_type", "base_url")
LABELS = ("name", "group", "tags", "notes", "job_type")
BRANCHES = ("resume_from", "fork_from")
_RUN_VARIABLES = {
    **{name: name.upper() for name in ("project", "entity", "run_id", "resume", *LABELS)},
    "group": "RUN_GROUP",
}
_ARGUMENT_NAMES = {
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
_GENERIC_NAME = re.compile(r"(tensorboard|tb)([-_]?(logs?|dir))?|logs?|runs|events|summaries", re.I)
_FALLBACKS = {
    "with_tensorboard": True,
    "try_catch_guard": True,
    "close_timeout": 60.0,
    "uploader": "thread",
    "standby": True,
}
_UNSET: Any = object()

_defaults: dict[str, Any] = {}


@dataclass
class WandBConfig:
    """Settings for the writer. What is left unset falls to the environment, and wandb's login."""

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
    uploader: str = _UNSET
    standby: bool = _UNSET
    _rank_and_world_size: tuple[int, int] | None = field(default=None, repr=False, kw_only=True)
    _speaks_flags: bool | None = field(default=None, repr=False, kw_only=True)
    # The values that nobody chose, which a flag or a variable may therefore replace.
    _unchosen: dict[str, Any] = field(default_factory=dict, repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        unchosen = {name: v for name, v in _FALLBACKS.items() if getattr(self, name) is _UNSET}
        vars(self).update(unchosen, _unchosen=self._unchosen | unchosen)
        self.uploader = choose("uploader", self.uploader, ("thread", "process")) or "thread"
        if not isinstance(self.standby, bool):
            raise ValueError(f"standby is {self.standby!r}; use True or False")
        for name in _TEXT_FIELDS:
            value = getattr(self, name)
            setattr(self, name, None if value is None else str(value).strip() or None)
        redact.remember(self.api_key)
        if isinstance(self.resume, bool):
            self.resume = "allow" if self.resume else "never"
        self.mode = choose("mode", self.mode, MODES)
        self.resume = choose("resume", self.resume, _RESUME_POLICIES)
        if str(self.rank).strip().isdecimal():
            self.rank = int(str(self.rank))
        else:
            self.rank = choose("rank", self.rank, ("first", "last", "all"), " or a rank's number")
        if not isinstance(self.close_timeout, int | float) or not 0 <= self.close_timeout <= 1e6:
            raise ValueError(f"close_timeout is {self.close_timeout!r}; use 0 to 1e6 seconds")
        self.tags = _strings("tags", self.tags)
        self.exclude = _strings("exclude", self.exclude)
        self.axes = _names("axes", self.axes)
        self.rename = _names("rename", self.rename)
        for axis in (self.axes or {}).values():
            if axis.startswith("_") or "*" in axis:
                raise ValueError(f"axis {axis!r} must not start with '_' or hold '*'")

    @classmethod
    def default(cls, project: str, run_id: str | None = None) -> "WandBConfig":
        return cls(project=project, run_id=run_id)

    @classmethod
    def from_args(cls, args: Any, **overrides: Any) -> "WandBConfig":
        """Read any Megatron fork's arguments. The last rank logs, unless `rank=` says otherwise."""

        def argument(name: str) -> Any:
            return args.get(name) if isinstance(args, Mapping) else getattr(args, name, None)

        values = {"config": args, "rank": "all" if argument("wandb_init_all_ranks") else "last"}
        for setting, names in _ARGUMENT_NAMES.items():
            given = [value for value in map(argument, names) if value not in (None, "")]
            if given:
                values[setting] = given[0]
        if argument("wandb_logger") is False or argument("use_wandb") is False:
            values["mode"] = "disabled"
        if argument("rank") is not None and argument("world_size") is not None:
            values["_rank_and_world_size"] = int(argument("rank")), int(argument("world_size"))
        unchosen = {} if "rank" in overrides else {"rank": "last"}
        return cls(**{**values, **overrides}, _unchosen=unchosen)


def choose(name: str, value: object, choices: Sequence[str], or_else: str = "") -> str | None:
    """The choice that `value` spells, in any letter case; None if it is unset or blank."""
    text = "" if value is None else str(value).strip().lower()
    if text and text not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(choices)}{or_else}")
    return text or None


def set_defaults(defaults: WandBConfig) -> None:
    """Give every later writer these settings, where it leaves its own unset."""
    _defaults.update(chosen(defaults))


def chosen(cfg: WandBConfig) -> dict[str, Any]:
    unchosen = cfg._unchosen | {"_unchosen": cfg._unchosen}
    given = {f.name: getattr(cfg, f.name) for f in dataclasses.fields(cfg)}
    given = {name: value for name, value in given.items() if value is not None}
    return {name: v for name, v in given.items() if name not in unchosen or v != unchosen[name]}


def with_defaults(cfg: WandBConfig) -> WandBConfig:
    """A checked copy of `cfg`, filled in from `set_defaults` and then from the environment."""
    given = _defaults | chosen(cfg)
    for name, read in variables.READERS.items():
        text = os.environ.get(variable := f"TBSHIM_{name.upper()}", "").strip()
        try:
            if text and name not in given:
                given[name] = getattr(WandBConfig(**{name: read(text)}), name)
        except ValueError as error:
            raise ValueError(f"{variable} is {text!r}: {error}") from None
    cfg = dataclasses.replace(cfg, **given)
    # wandb reads these itself, and refuses a stray capital or newline.
    for variable, choices in _CHOICE_VARIABLES.items():
        _set_variable(variable, choose(variable, os.environ.get(variable), choices))
    _set_variable("WANDB_API_KEY", os.environ.get("WANDB_API_KEY", "").strip())
    mode = os.environ.get("WANDB_MODE")
    cfg.mode = cfg.mode or {"dryrun": "offline", "run": "online", None: None}.get(mode, mode)
    return cfg


def run_settings(cfg: WandBConfig) -> dict[str, Any]:
    """What the journal says of the run: `cfg`, and wandb's variables where that is unset."""
    settings: dict[str, Any] = {"axes": cfg.axes, "exclude": cfg.exclude, "rename": cfg.rename}
    for name, variable in _RUN_VARIABLES.items():
        value = getattr(cfg, name) or os.environ.get(f"WANDB_{variable}")
        settings[name] = value.split(",") if name == "tags" and isinstance(value, str) else value
    for name in ("name", "notes"):
        settings[name] = settings[name] and redact.scrub(str(settings[name]))
    for name in BRANCHES:
        settings[name] = os.environ.get(f"WANDB_{name.upper()}", "").strip()
    if settings["resume_from"]:
        settings["run_id"] = settings["run_id"] or settings["resume_from"].partition("?")[0]
    return {name: value for name, value in settings.items() if value}


def short_name(folder: PurePath) -> str:
    """A folder's path, less the last parts that say nothing, such as `tensorboard`."""
    parts = [part for part in folder.parts if part != "/"]
    while parts and _GENERIC_NAME.fullmatch(parts[-1]):
        parts.pop()
    return "/".join(parts)


def _set_variable(name: str, value: str | None) -> None:
    if not value:
        os.environ.pop(name, None)
    elif value != os.environ[name]:
        os.environ[name] = value


def _strings(name: str, values: Any) -> list[str] | None:
    if values is None:
        return None
    values = list(values) if isinstance(values, list | tuple | set) else [values]
    if not all(isinstance(value, str) for value in values):
        raise ValueError(f"{name} is {values!r}; use a string or a list of strings")
    return list(values)


def _names(name: str, mapping: Any) -> dict[str, str] | None:
    if mapping is None:
        return None
    if not isinstance(mapping, Mapping) or not all(
        isinstance(text, str) and text for pair in mapping.items() for text in pair
    ):
        raise ValueError(f"{name} is {mapping!r}; use a mapping from tags to names")
    return dict(mapping)
