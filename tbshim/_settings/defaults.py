"""Fills in settings from `install()`, `tbshim run --config`, the environment and wandb's files."""

import ast
import configparser
import contextlib
import dataclasses
import difflib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from tbshim._base import environment, redact
from tbshim._base.plain_data import plain_config
from tbshim._base.reporter import process_reporter
from tbshim._settings import config as config_module
from tbshim._settings import variables
from tbshim._settings.config import LABELS, WandBConfig, explicit_settings, parse_choice

_OLD_MODE_NAMES = {"dryrun": "offline", "run": "online"}
# wandb's variable for each field of `WandBConfig` that selects or labels a run.
_RUN_FIELDS = ("project", "entity", "run_id", "resume", *LABELS)
_VARIABLES = {name: f"WANDB_{name.upper()}" for name in _RUN_FIELDS} | {"group": "WANDB_RUN_GROUP"}
_GENERIC_NAME = re.compile(r"(tensorboard|tb)([-_]?(logs?|dir))?|logs?|runs|events|summaries", re.I)
_NAME_OF_SPLIT = re.compile(r"train(ing)?|val(id|idation)?|eval(uation)?|test|dev", re.I)
_NAME_OF_LINK = re.compile(r"(latest|last|current|newest)([-_].*)?", re.I)

_FORBIDDEN_CHARACTERS = {"project": "/\\#?%:", "run_id": ":;,#?/'"}
_MAX_PROJECT_CHARACTERS = 128
_MAX_RUN_TAG_CHARACTERS = 64

# W&B's makers say that it shows a row 2 to 4 s after its upload, on a quiet day.
_DEFAULT_SERVER_LAG = 20.0
_MAX_SERVER_LAG = 3600

# What each of wandb's switches keeps from W&B, by the names of `StreamSettings`.
_WITHHELD_BY_SWITCH = {
    "disable_git": ["git_commit"],
    "x_disable_meta": ["command", "host", "git_commit"],
    "x_disable_machine_info": ["command", "host", "git_commit"],
}

# It carries the values of `tbshim run --config` to the job.
_CONFIG_VARIABLE = "_TBSHIM_RUN_CONFIG"
_MAX_CONFIG_BYTES = 100_000  # Linux starts no process that has a variable of 128 KiB
_CONFIG_TOO_LARGE = "the settings are larger than 100 kB; give only those that tell the runs apart"
_CONFIG_WORDS = {"true": True, "false": False, "null": None, "none": None}

_installed_defaults: dict[str, Any] = {}


def set_defaults(defaults: WandBConfig) -> None:
    """Give every later writer these settings, where it leaves its own unset."""
    _installed_defaults.update(explicit_settings(defaults))


def with_defaults(config: WandBConfig) -> WandBConfig:
    """Return a copy of `config`, filled in from `set_defaults` and then from the environment.

    Raises ValueError, naming the variable, if one of them has a wrong value.
    """
    values = _installed_defaults | explicit_settings(config)
    for name, parse in variables.PARSERS.items():
        variable = f"TBSHIM_{name.upper()}"
        text = variables.unquote(os.environ.get(variable, ""))
        if not text or name in values:
            continue
        try:
            values[name] = getattr(WandBConfig(**{name: parse(text)}), name)
        except ValueError as error:
            raise ValueError(f"{variable} is {text!r}: {error}") from None
    if inherited := inherited_config():
        values["config"] = inherited | plain_config(values.get("config"), process_reporter())
    config = dataclasses.replace(config, **values)
    server_lag()  # so that a wrong value raises now, and not on a thread
    _normalize_wandb_variables()
    if config.mode is None and environment.is_enabled("WANDB_DISABLED"):
        config.mode = "disabled"
    if config.mode is None and (mode := os.environ.get("WANDB_MODE")):
        config.mode = _OLD_MODE_NAMES.get(mode, mode)
    return config


def server_lag() -> float:
    """Return the longest time in seconds that W&B may take to show a row. Raises ValueError."""
    text = variables.unquote(os.environ.get("TBSHIM_SERVER_LAG", ""))
    try:
        seconds = variables.duration(text) if text else _DEFAULT_SERVER_LAG
    except ValueError as error:
        raise ValueError(f"TBSHIM_SERVER_LAG is {text!r}: {error}") from None
    if not 0 < seconds <= _MAX_SERVER_LAG:
        raise ValueError(f"TBSHIM_SERVER_LAG is {text!r}; use more than 0 s, and up to an hour")
    return seconds


def run_settings(config: WandBConfig, session_settings: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Return the run's settings that a journal stores, as fields of `StreamSettings`.

    Each value is from `config`, or else from the script's `wandb.setup` (`session_settings`), from
    wandb's variables, or from its settings files.
    """
    names = ("axes", "exclude", "rename", "role", "max_idle", "every")
    settings: dict[str, Any] = {name: getattr(config, name) for name in names}
    settings["is_without_alerts"] = not config.alerts
    from_files = _read_settings_files()
    for name, variable in _VARIABLES.items():
        wandb_name = f"run_{name}" if name in LABELS else name
        from_script = getattr(config, name) or session_settings.get(wandb_name)
        settings[name] = from_script or os.environ.get(variable) or from_files.get(wandb_name)
    if tags := settings["tags"]:
        settings["tags"] = tags.split(",") if isinstance(tags, str) else list(tags)
    for name in ("name", "notes"):
        settings[name] = settings[name] and str(settings[name])
    for name in config_module.START_POINT_SETTINGS:
        settings[name] = os.environ.get(f"WANDB_{name.upper()}", "").strip()
    if settings["resume_from"] and not settings["run_id"]:
        settings["run_id"] = settings["resume_from"].partition("?")[0]
    return {name: value for name, value in settings.items() if value}


def check_for_wandb(config: WandBConfig) -> None:
    """Raise ValueError for a value that wandb would refuse only later, in the uploader process."""
    settings = run_settings(config)
    problems = [
        f"{name} {settings[name]!r} cannot contain any of {characters}"
        for name, characters in _FORBIDDEN_CHARACTERS.items()
        if set(settings.get(name, "")).intersection(characters)
    ]
    if len(settings.get("project", "")) > _MAX_PROJECT_CHARACTERS:
        problems.append(f"project has more than {_MAX_PROJECT_CHARACTERS} characters")
    if not all(0 < len(tag) <= _MAX_RUN_TAG_CHARACTERS for tag in settings.get("tags", ())):
        problems.append(f"each of the tags must have 1 to {_MAX_RUN_TAG_CHARACTERS} characters")
    if config.base_url and not re.match(r"https?://\w", config.base_url):
        problems.append(f"base_url {config.base_url!r} must start with http:// or https://")
    if problems:
        raise ValueError(redact.scrub(f"a W&B setting is wrong: {problems[0]}"))


def report_unknown_variables() -> None:
    """Warn once about each unknown TBSHIM_* variable, and suggest the most similar known one."""
    known = [f"TBSHIM_{name.upper()}" for name in (*variables.PARSERS, "debug", "server_lag")]
    for name in list(os.environ):
        if name.upper().startswith("TBSHIM_") and name not in known:
            names = [*known, *_VARIABLES.values(), "WANDB_MODE"]
            endings = {other.partition("_")[2]: other for other in names}
            ending = name.upper().partition("_")[2]
            (nearest,) = difflib.get_close_matches(ending, endings, n=1, cutoff=0)
            message = f"{name} is not a variable of tbshim's; did you mean {endings[nearest]}?"
            process_reporter().warn_once(name, message)


def short_name(folder: PurePath) -> str:
    """Return a folder's path without generic last parts, such as `tensorboard` or `logs`."""
    parts = [part for part in folder.parts if part != "/"]
    if parts[-2:-1] == [".summary"] and parts[-1].isdecimal():  # Sample Factory's, for each policy
        *parts, _, policy = parts
        if parts and policy != "0":
            parts[-1] += f"-{policy}"
    while parts and _GENERIC_NAME.fullmatch(parts[-1]):
        parts.pop()
    return "/".join(parts)


def default_run_name(folder: PurePath) -> str:
    """Return the name for a run that has none, from the path of its log folder."""
    if any(map(_NAME_OF_LINK.fullmatch, folder.parts)):  # only then is a disk access worthwhile
        folder = PurePath(os.path.realpath(folder))
    path = PurePath(short_name(folder))
    if _NAME_OF_SPLIT.fullmatch(path.name) and path.parent.name != "runs":
        return str(PurePath(PurePath(short_name(path.parent)).name, path.name))
    return path.name or "run"


def user_settings_file() -> Path:
    """Return wandb's settings file for all of the user's projects."""
    folder = os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb"
    return Path(os.path.expanduser(folder), "settings")


def wandb_setting(name: str, session_settings: Mapping[str, Any]) -> str:
    """Return a setting from `wandb.setup`, a variable or a settings file; "" if it is unset."""
    variable = f"WANDB_{name.upper()}"
    # wandb takes WANDB__DISABLE_META for WANDB_X_DISABLE_META.
    from_variable = os.environ.get(variable) or os.environ.get(variable.replace("_X_", "__", 1))
    value = session_settings.get(name) or from_variable or _read_settings_files().get(name, "")
    return str(value).strip()


def withheld(session_settings: Mapping[str, Any]) -> list[str]:
    """Return what wandb's settings keep from W&B: any of command, host, git_commit and output."""
    names = {"output"} if wandb_setting("console", session_settings).lower() == "off" else set()
    for switch, withheld_names in _WITHHELD_BY_SWITCH.items():
        if wandb_setting(switch, session_settings).lower() in environment.ON:
            names.update(withheld_names)
    return sorted(names)


def _read_settings_files() -> dict[str, str]:
    """Read wandb's settings files without importing wandb, which takes a second."""
    root = Path(os.environ.get("WANDB_DIR", ""))
    parser = configparser.ConfigParser(interpolation=None)
    for path in (user_settings_file(), root / "wandb/settings", root / ".wandb/settings"):
        with contextlib.suppress(configparser.Error, UnicodeError):  # wandb reports the damage
            parser.read(path)
    return dict(parser["default"]) if "default" in parser else {}


def _normalize_wandb_variables() -> None:
    """Normalize the variables in which wandb would refuse a capital letter or a newline."""
    choices = {"WANDB_MODE": (*config_module.MODES, *_OLD_MODE_NAMES)}
    choices["WANDB_RESUME"] = config_module.RESUME_POLICIES
    choices["WANDB_CONSOLE"] = ("auto", "off", "wrap", "wrap_raw", "wrap_emu", "redirect")
    values = {name: parse_choice(name, os.environ.get(name), choices[name]) for name in choices}
    values["WANDB_API_KEY"] = os.environ.get("WANDB_API_KEY", "").strip()
    for name, value in values.items():
        if not value:
            os.environ.pop(name, None)
        elif value != os.environ[name]:
            os.environ[name] = value


def inherited_config() -> dict[str, Any]:
    """Return the `--config` values of the `tbshim run` that started this process."""
    return dict(json.loads(os.environ.get(_CONFIG_VARIABLE, "{}")))


def export_config_options(options: Sequence[str]) -> None:
    """Put the values of `--config` options into the environment. Raises ValueError.

    They are redacted first, since job scripts often print their environment.
    """
    config = inherited_config()
    for option in options:
        values = {str(name): value for name, value in _read_option(option).items()}
        plain = plain_config(values, process_reporter())
        if len(plain) < len(values):
            raise ValueError(_CONFIG_TOO_LARGE)
        config = _merged(config, plain)
    text = json.dumps(redact.scrubbed(config))
    if len(text) > _MAX_CONFIG_BYTES:
        raise ValueError(_CONFIG_TOO_LARGE)
    os.environ[_CONFIG_VARIABLE] = text


def _read_option(option: str) -> dict[Any, Any]:
    """Return the values of one `--config` option: `KEY=VALUE`, or the path of a file."""
    path = os.path.expanduser(option)
    if "=" in option and not os.path.isfile(path):  # a sweep's folders have names like lr=0.1
        return _parse_pair(option)
    from tbshim._settings.settings_file import read_settings  # its parser is slow to import

    try:
        return read_settings(Path(path), is_hand_written=True)
    except OSError as error:
        problem = f"{error.strerror}; give KEY=VALUE, or a YAML or JSON file"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"cannot read {option!r}: {problem}")


def _parse_pair(option: str) -> dict[str, Any]:
    """Parse `optimizer.lr=0.1` into `{"optimizer": {"lr": 0.1}}`."""
    key, _, text = option.partition("=")
    value = _parse_value(text.strip())
    for name in reversed(key.split(".")):
        if not name.strip():
            raise ValueError(f"the key {key!r} lacks a name; give one as in optimizer.lr=0.1")
        value = {name.strip(): value}
    return dict(value)


def _parse_value(text: str) -> Any:
    """Parse a Python literal, or return the text. YAML would read `010` as 8 and `1:30` as 90."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text)
        json.dumps(value, allow_nan=False)  # it refuses `1j`, and a hash such as `12e3456`
        if not isinstance(value, tuple):
            return value
    return _CONFIG_WORDS.get(text.lower(), text)


def _merged(earlier: Any, later: Any) -> Any:
    """Merge nested dictionaries. Where both have a value, the later one wins."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {name: _merged(earlier.get(name), value) for name, value in later.items()}
