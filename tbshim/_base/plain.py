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
from tbshim._base.records import INT64_LIMIT
from tbshim._base.reporter import Reporter

MAX_VALUE_BYTES = 1_000_000  # W&B's limit
_MAX_CONFIG_BYTES = 9_000_000  # W&B's limit is 10 MB, and wandb adds keys of its own
_MAX_ITEMS = 100_000  # a longer list would hardly fit in a value
_MAX_DEPTH = 10  # deeper than real configs go
_MAX_LITERAL_CHARACTERS = 1000  # a longer text is prose or a dump, and slow to parse


def plain_config(settings: Any, reporter: Reporter | None) -> dict[str, Any]:
    """Return a snapshot of a Namespace, dataclass or mapping. No value in it can raise.

    Raises ValueError if `settings` itself is none of these. Values that are too large are left
    out, and named to the reporter.
    """
    if settings is None:
        return {}
    members = _members(settings)
    if members is None:
        if not hasattr(settings, "__dict__"):
            kind = type(settings).__name__
            raise ValueError(f"config is a {kind}; use a Namespace, a dataclass or a mapping")
        members = vars(settings)
    _plain(members, ())  # learns the secrets first: one may be quoted before its own setting
    config = {}
    room = _MAX_CONFIG_BYTES
    for key, value in members.items():
        name = _text(key)
        if name == "_wandb":  # wandb keeps its own data there
            name = "wandb_"
        plain = _setting(name, value, (id(settings),))
        size = len(name) + len(json.dumps(plain))
        if size <= min(room, MAX_VALUE_BYTES):
            config[name] = plain
            room -= size
        elif reporter:
            limits = "W&B takes 1 MB a value and 10 MB a config"
            reporter.once(("config", name), f"{name!r} is left out of W&B: {limits}")
    return config


def parse_argument(text: str) -> Any:
    """Return the number, flag or list that prints as `text`, so W&B can sort by it; else `text`."""
    if len(text) >= _MAX_LITERAL_CHARACTERS or "\\" in text:
        return text
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    if str(value) != text or isinstance(value, tuple | set):
        return text
    return value


def _members(value: Any) -> Mapping[Any, Any] | None:
    """Return the named members of a mapping, dataclass or Namespace; None for anything else."""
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
    if isinstance(plain, str | int) and redact.is_secret(name, plain):
        return redact.REDACTED
    return plain


def _plain(value: Any, parents: tuple[int, ...]) -> Any:
    """`parents` are the ids of the containers that hold the value, to notice a loop."""
    try:
        if isinstance(value, enum.Enum):
            return str(value.name)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and abs(value) < INT64_LIMIT:
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if hasattr(value, "shape") and hasattr(value, "tolist"):  # numpy's or torch's
            return _plain_array(value, parents)
        members = _members(value)
        if members is not None or isinstance(value, list | tuple | set | frozenset):
            return _plain_container(value, members, parents)
        if isinstance(value, os.PathLike):
            return _text(os.fspath(value))
        return _text(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _plain_array(array: Any, parents: tuple[int, ...]) -> Any:
    if math.prod(array.shape) > _MAX_ITEMS:
        return f"<{type(array).__name__} of shape {tuple(array.shape)}>"
    values = array.tolist()
    if hasattr(values, "tolist"):  # a long double stays one
        return _text(values)
    return _plain(values, parents)


def _plain_container(
    container: Any, members: Mapping[Any, Any] | None, parents: tuple[int, ...]
) -> Any:
    items = container
    if members is not None:
        items = members
    if id(container) in parents or len(parents) > _MAX_DEPTH or len(items) > _MAX_ITEMS:
        return f"<{type(container).__name__}>"
    parents = (*parents, id(container))
    if members is not None:
        return {_text(key): _setting(_text(key), item, parents) for key, item in members.items()}
    redact.in_command_line([item for item in container if isinstance(item, str)])
    return [_plain(item, parents) for item in container]


def _text(value: Any) -> str:
    text = str(value).encode(errors="replace").decode()
    redact.learn_from(text)
    text = redact.scrub(text)
    if text.startswith("wandb-artifact://") or text == "artifactVersion":
        return repr(text)  # wandb would try to download an artifact for either of these
    return text
