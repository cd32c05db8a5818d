"""Converts any object of settings into plain, redacted data that W&B accepts as a config."""

import argparse
import ast
import contextlib
import dataclasses
import enum
import functools
import json
import math
import os
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from tbshim._base import redact
from tbshim._base.records import INT64_LIMIT
from tbshim._base.reporter import Reporter, join_limited

MAX_VALUE_BYTES = 1_000_000  # W&B's limit
_MAX_CONFIG_BYTES = 9_000_000  # W&B's limit is 10 MB, and wandb adds keys of its own
# A value with more items would hardly fit in 1 MB. Twice as many take a few tenths of a second.
_MAX_ITEMS_IN_VALUE = 100_000
_MAX_ITEMS = 200_000
_MAX_NAMES_IN_WARNING = 5
_MAX_DEPTH = 10  # deeper than real configs go
_MAX_LITERAL_CHARACTERS = 1000  # a longer text is prose or a dump, and slow to parse


class _TooLarge(Exception):
    """A value exceeds a limit, so its conversion is abandoned."""


class _Members(NamedTuple):
    """The names in an object of settings, and how to read the value of one, which may raise."""

    names: list[Any]
    read: Callable[[Any], Any]


def plain_config(settings: Any, reporter: Reporter | None) -> dict[str, Any]:
    """Return a redacted copy of any object of settings, as plain data. This never raises.

    Values that are too large or cannot be read are left out, and values that are nested too deeply
    are cut off. The reporter gets a warning about each kind. The secrets found are remembered.
    """
    if settings is None:
        return {}
    converter = _Converter()
    config = {}
    with converter.leaving_out_on_error("the config"):
        if isinstance(settings, Sequence):
            raise TypeError("it has no names")
        members = _members(settings) or _Members(list(vars(settings)), vars(settings).get)
        if len(members.names) > _MAX_ITEMS_IN_VALUE:
            converter.too_large.append(f"every name after the first {_MAX_ITEMS_IN_VALUE:,}")
        for key in members.names[:_MAX_ITEMS_IN_VALUE]:
            name = _text(key)
            if name == "_wandb":  # wandb keeps its own data there
                name = "wandb_"
            try:
                with converter.leaving_out_on_error(repr(name)):
                    config[name] = converter.convert(name, members.read(key), id(settings))
            except _TooLarge:
                converter.too_large.append(repr(name))
    if reporter:
        converter.report_to(reporter)
    # Last, since a value may quote a secret that only a later one names.
    return dict(redact.scrubbed(config))


class _Converter:
    """Makes the values of one config plain, within its limits, and learns their secrets."""

    def __init__(self) -> None:
        self.too_large: list[str] = []
        self._too_deep: list[str] = []
        self._unreadable: list[str] = []
        self._items_left = _MAX_ITEMS
        self._bytes_left = _MAX_CONFIG_BYTES
        self._name = ""
        # The current value is too large if it leaves less than this.
        self._items_floor = 0
        self._bytes_floor = 0

    def convert(self, name: str, value: Any, parent: int) -> Any:
        """Return one top-level value as plain data. Raises _TooLarge."""
        self._name = repr(name)
        self._items_floor = max(0, self._items_left - _MAX_ITEMS_IN_VALUE)
        self._bytes_floor = max(0, self._bytes_left - MAX_VALUE_BYTES)
        bytes_before = self._bytes_left
        plain = self._setting(name, value, (parent,))
        self._bytes_left = bytes_before
        self._spend(items=0, size=len(name) + len(json.dumps(plain)))
        return plain

    @contextlib.contextmanager
    def leaving_out_on_error(self, what: str) -> Iterator[None]:
        """Record and suppress an error in the block, such as OmegaConf's for `???`."""
        try:
            yield
        except _TooLarge:
            raise
        except Exception as error:  # its message may quote a secret
            self._unreadable.append(f"{what} ({type(error).__name__})")

    def report_to(self, reporter: Reporter) -> None:
        """Warn of all that was left out or cut."""
        limits = f"a value may have 1 MB and {_MAX_ITEMS_IN_VALUE:,} items,"
        limits += f" and a config 9 MB and {_MAX_ITEMS:,}"
        for names, problem in (
            (self.too_large, f"is left out of W&B: {limits}"),
            (self._too_deep, f"is cut off in W&B below {_MAX_DEPTH} levels"),
            (self._unreadable, "cannot be read, and is left out of W&B"),
        ):
            if names:
                message = f"{join_limited(names, _MAX_NAMES_IN_WARNING)} {problem}"
                reporter.warn_once(message, message)

    def _spend(self, items: int, size: int) -> None:
        """Subtract items and bytes from what the config may still have. Raises _TooLarge."""
        items_left, bytes_left = self._items_left - items, self._bytes_left - size
        if items_left < self._items_floor or bytes_left < self._bytes_floor:
            raise _TooLarge
        self._items_left, self._bytes_left = items_left, bytes_left

    def _setting(self, name: str, value: Any, parents: tuple[int, ...]) -> Any:
        """Return a named value as plain data, redacted if the name is that of a secret."""
        plain = self._plain(value, parents)
        if not isinstance(plain, float) and redact.remember_if_secret(name, plain):
            return redact.REDACTED
        return plain

    def _plain(self, value: Any, parents: tuple[int, ...]) -> Any:
        """Return a value as plain data. `parents` are its containers' ids, to detect a cycle."""
        if isinstance(value, enum.Enum):
            return str(value.name)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int) and abs(value) < INT64_LIMIT:
            return int(value)
        if isinstance(value, float) and math.isfinite(value):
            return float(value)
        if hasattr(type(value), "shape") and hasattr(type(value), "tolist"):  # numpy's or torch's
            return self._array(value, parents)
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str | bytes | bytearray):
            return self._plain_text(str(value))
        members = _members(value)
        if members or isinstance(value, Sequence | Set):
            return self._container(value, members, parents)
        return self._plain_text(str(value))

    def _plain_text(self, text: str) -> str:
        self._spend(items=0, size=len(text))
        redact.learn_from(text)
        return _text(text)

    def _array(self, array: Any, parents: tuple[int, ...]) -> Any:
        if math.prod(array.shape) > _MAX_ITEMS_IN_VALUE:
            return f"<{type(array).__name__} of shape {tuple(array.shape)}>"
        values = array.tolist()
        if hasattr(values, "tolist"):  # `tolist` does not convert a long double
            return _text(values)
        return self._plain(values, parents)

    def _container(self, container: Any, members: _Members | None, parents: tuple[int, ...]) -> Any:
        """Return a dict for an object that has `members`, and otherwise a list."""
        if len(parents) > _MAX_DEPTH and self._name not in self._too_deep[-1:]:
            self._too_deep.append(self._name)
        if id(container) in parents or len(parents) > _MAX_DEPTH:
            return f"<{type(container).__name__}>"
        parents = (*parents, id(container))
        self._spend(items=len(members.names if members else container), size=0)
        if members:
            section = {}
            for key in members.names:
                name = self._plain_text(str(key))
                with self.leaving_out_on_error(f"{name!r} in {self._name}"):
                    section[name] = self._setting(name, members.read(key), parents)
            return section
        sequence = container if isinstance(container, Sequence) else list(container)
        items = []
        for index in range(len(sequence)):  # an error would end an iterator
            with self.leaving_out_on_error(f"item {index} in {self._name}"):
                items.append(self._plain(sequence[index], parents))
        texts = iter(redact.command_line([item for item in items if isinstance(item, str)]))
        return [next(texts) if isinstance(item, str) else item for item in items]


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
    return value if str(value) == text and not isinstance(value, tuple | set) else text


def _members(value: Any) -> _Members | None:
    """Return the members of a mapping or of a record of any common kind; None for anything else."""
    kind = type(value)
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # the test that `dict()` uses
        return _Members(list(value.keys()), value.__getitem__)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(value)]
        names += getattr(value, "__dict__", ())
    elif hasattr(kind, "__attrs_attrs__"):
        names = [attribute.name for attribute in kind.__attrs_attrs__]
    elif hasattr(kind, "model_fields") or hasattr(kind, "__fields__"):  # pydantic 2 or 1
        names = [name for name, _ in value]
    elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
        names = list(vars(value))
    else:
        return None
    return _Members(list(dict.fromkeys(names)), functools.partial(getattr, value))


def _text(value: Any) -> str:
    """Return a value as valid UTF-8 text that has no special meaning to wandb."""
    text = str(value).encode(errors="replace").decode()
    if text.startswith("wandb-artifact://") or text == "artifactVersion":
        return repr(text)  # wandb would try to download an artifact for either of these
    return text
