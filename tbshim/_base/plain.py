"""Makes any settings object into plain, redacted data that W&B accepts as a config."""

import argparse
import ast
import dataclasses
import enum
import json
import math
import os
import types
from collections.abc import Mapping
from typing import Any

from tbshim._base import redact
from tbshim._base.guard import Reporter

MAX_VALUE_BYTES = 1_000_000
_MAX_CONFIG_BYTES = 9_000_000
_MAX_ITEMS = 100_000
_MAX_DEPTH = 10


def plain_config(settings: Any, reporter: Reporter | None) -> dict[str, Any]:
    """A snapshot of a Namespace, dataclass or mapping. No value in it can raise."""
    if settings is None:
        return {}
    members = _members(settings)
    if members is None and not hasattr(settings, "__dict__"):
        kind = type(settings).__name__
        raise ValueError(f"config is a {kind}; use a Namespace, a dataclass or a mapping")
    members = vars(settings) if members is None else members
    _plain(members, ())  # a secret may be quoted before the setting that names it
    config, room = {}, _MAX_CONFIG_BYTES
    for key, value in members.items():
        name = "wandb_" if key == "_wandb" else _text(key)  # wandb keeps its own data there
        plain = _setting(name, value, (id(settings),))
        size = len(name) + len(json.dumps(plain))
        if size <= min(room, MAX_VALUE_BYTES):
            config[name], room = plain, room - size
        elif reporter:
            limits = "W&B takes 1 MB a value and 10 MB a config"
            reporter.once(("config", name), f"{name!r} is left out of W&B: {limits}")
    return config


def parse_argument(text: str) -> Any:
    """The number, flag or list that prints as `text`, so that W&B can sort by it; else `text`."""
    try:
        value = ast.literal_eval(text) if len(text) < 1000 and "\\" not in text else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    return value if str(value) == text and not isinstance(value, tuple | set) else text


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        declared = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return {**declared, **getattr(value, "__dict__", {})}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    return None


def _setting(name: str, value: Any, parents: tuple[int, ...]) -> Any:
    plain = _plain(value, parents)
    is_secret = isinstance(plain, str | int) and redact.is_secret(name, plain)
    return redact.REDACTED if is_secret else plain


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    try:
        if isinstance(value, enum.Enum):
            return str(value.name)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and abs(value) < 2**63:
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if hasattr(value, "shape") and hasattr(value, "tolist"):  # numpy's or torch's
            if math.prod(value.shape) > _MAX_ITEMS:
                return f"<{type(value).__name__} of shape {tuple(value.shape)}>"
            value = value.tolist()  # a long double stays one
            return _text(value) if hasattr(value, "tolist") else _plain(value, parents)
        members = _members(value)
        if members is None and not isinstance(value, list | tuple | set | frozenset):
            return _text(os.fspath(value) if isinstance(value, os.PathLike) else value)
        size = len(value if members is None else members)
        if id(value) in parents or len(parents) > _MAX_DEPTH or size > _MAX_ITEMS:
            return f"<{type(value).__name__}>"
        parents = (*parents, id(value))
        if members is not None:
            return {_text(key): _setting(_text(key), v, parents) for key, v in members.items()}
        redact.in_command_line([item for item in value if isinstance(item, str)])
        return [_plain(item, parents) for item in value]
    except Exception:
        return f"<{type(value).__name__}>"


def _text(value: Any) -> str:
    text = str(value).encode(errors="replace").decode()
    redact.learn_from(text)
    text = redact.scrub(text)
    # wandb would try to download an artifact for either of these.
    return repr(text) if text.startswith("wandb-artifact://") or text == "artifactVersion" else text
