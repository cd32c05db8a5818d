"""Makes any settings object into plain, redacted data that W&B accepts as a config."""

import argparse
import ast
import dataclasses
import enum
import itertools
import json
import math
import os
import types
from collections.abc import Mapping
from typing import Any

from tbshim._base import redact
from tbshim._base.records import INT64_LIMIT
from tbshim._base.reporter import Reporter, first_few

MAX_VALUE_BYTES = 1_000_000  # W&B's limit
_MAX_CONFIG_BYTES = 9_000_000  # W&B's limit is 10 MB, and wandb adds keys of its own
# A value with more would hardly fit in its megabyte. Twice that takes a few tenths of a second.
_MAX_ITEMS_IN_VALUE = 100_000
_MAX_ITEMS = 200_000
_MAX_NAMES_IN_LINE = 5
_MAX_DEPTH = 10  # deeper than real configs go
_MAX_LITERAL_CHARACTERS = 1000  # a longer text is prose or a dump, and slow to parse


class _TooLarge(Exception):
    """A value is past a limit, and is not looked at further."""


def plain_config(settings: Any, reporter: Reporter | None) -> dict[str, Any]:
    """Return a redacted snapshot of a Namespace, dataclass or mapping. No value in it can raise.

    Raises ValueError if `settings` itself is none of these. Values that are too large are left
    out, and those that are too deep are cut. Both are named to the reporter.
    """
    if settings is None:
        return {}
    members = _members(settings)
    if members is None:
        if not hasattr(settings, "__dict__"):
            kind = type(settings).__name__
            raise ValueError(f"config is a {kind}; use a Namespace, a dataclass or a mapping")
        members = vars(settings)
    converter = _Converter()
    config = {}
    too_large = []
    for key, value in itertools.islice(members.items(), _MAX_ITEMS_IN_VALUE):
        name = _text(key)
        if name == "_wandb":  # wandb keeps its own data there
            name = "wandb_"
        try:
            config[name] = converter.convert(name, value, id(settings))
        except _TooLarge:
            too_large.append(repr(name))
    if len(members) > _MAX_ITEMS_IN_VALUE:
        too_large.append(f"every name after the first {_MAX_ITEMS_IN_VALUE:,}")
    if reporter and too_large:
        limits = (
            f"a value may have 1 MB and {_MAX_ITEMS_IN_VALUE:,} items,"
            f" and a config 9 MB and {_MAX_ITEMS:,}"
        )
        line = f"{first_few(too_large, _MAX_NAMES_IN_LINE)} is left out of W&B: {limits}"
        reporter.once(line, line)
    if reporter and converter.too_deep:
        names = first_few(converter.too_deep, _MAX_NAMES_IN_LINE)
        line = f"{names} is cut off in W&B below {_MAX_DEPTH} levels"
        reporter.once(line, line)
    # Last, since a value may quote a secret that only a later one names.
    return dict(redact.scrubbed(config))


def learn_secrets(settings: Mapping[str, Any]) -> None:
    """Remember the secrets that `plain_config` would find in these settings."""
    plain_config(settings, None)


class _Converter:
    """Makes the values of one config plain, within its limits, and learns their secrets."""

    def __init__(self) -> None:
        self.too_deep: list[str] = []
        self._items_left = _MAX_ITEMS
        self._bytes_left = _MAX_CONFIG_BYTES
        self._name = ""
        # What is left once the present value has had all that it may.
        self._items_floor = 0
        self._bytes_floor = 0

    def convert(self, name: str, value: Any, parent: int) -> Any:
        """Raises _TooLarge."""
        self._name = repr(name)
        self._items_floor = max(0, self._items_left - _MAX_ITEMS_IN_VALUE)
        self._bytes_floor = max(0, self._bytes_left - MAX_VALUE_BYTES)
        bytes_before = self._bytes_left
        plain = self._setting(name, value, (parent,))
        self._bytes_left = bytes_before
        self._use(items=0, size=len(name) + len(json.dumps(plain)))
        return plain

    def _use(self, items: int, size: int) -> None:
        if (
            self._items_left - items < self._items_floor
            or self._bytes_left - size < self._bytes_floor
        ):
            raise _TooLarge
        self._items_left -= items
        self._bytes_left -= size

    def _setting(self, name: str, value: Any, parents: tuple[int, ...]) -> Any:
        plain = self._plain(value, parents)
        if not isinstance(plain, float) and redact.remember_if_secret(name, plain):
            return redact.REDACTED
        return plain

    def _plain(self, value: Any, parents: tuple[int, ...]) -> Any:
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
                return self._array(value, parents)
            members = _members(value)
            if members is not None or isinstance(value, list | tuple | set | frozenset):
                return self._container(value, members, parents)
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            return self._learn_from(str(value))
        except _TooLarge:
            raise
        except Exception:
            return f"<{type(value).__name__}>"

    def _learn_from(self, text: str) -> str:
        self._use(items=0, size=len(text))
        redact.learn_from(text)
        return _text(text)

    def _array(self, array: Any, parents: tuple[int, ...]) -> Any:
        if math.prod(array.shape) > _MAX_ITEMS_IN_VALUE:
            return f"<{type(array).__name__} of shape {tuple(array.shape)}>"
        values = array.tolist()
        if hasattr(values, "tolist"):  # a long double stays one
            return _text(values)
        return self._plain(values, parents)

    def _container(
        self, container: Any, members: Mapping[Any, Any] | None, parents: tuple[int, ...]
    ) -> Any:
        if len(parents) > _MAX_DEPTH and self._name not in self.too_deep[-1:]:
            self.too_deep.append(self._name)
        if id(container) in parents or len(parents) > _MAX_DEPTH:
            return f"<{type(container).__name__}>"
        parents = (*parents, id(container))
        if members is not None:
            self._use(items=len(members), size=0)
            names = [self._learn_from(str(key)) for key in members]
            pairs = zip(names, members.values(), strict=True)
            return {name: self._setting(name, item, parents) for name, item in pairs}
        self._use(items=len(container), size=0)
        items = [self._plain(item, parents) for item in container]
        redact.learn_from_flags([item for item in items if isinstance(item, str)])
        return items


def flatten(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Join nested keys with "/". Raises ValueError if they are more than a config may have."""
    flat = {}
    items_left = len(mapping) + _MAX_ITEMS  # shared references can make a small dict endless

    def add(inner: Mapping[Any, Any], prefix: str) -> None:
        nonlocal items_left
        items_left -= len(inner)
        if items_left < 0:
            raise ValueError(f"it has more than {_MAX_ITEMS:,} nested items")
        for key, value in inner.items():
            if isinstance(value, Mapping):
                add(value, f"{prefix}{key}/")
            else:
                flat[f"{prefix}{key}"] = value

    add(mapping, "")
    return flat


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


def _text(value: Any) -> str:
    text = str(value).encode(errors="replace").decode()
    if text.startswith("wandb-artifact://") or text == "artifactVersion":
        return repr(text)  # wandb would try to download an artifact for either of these
    return text
