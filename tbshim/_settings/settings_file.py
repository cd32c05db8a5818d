"""Reads a YAML or JSON file of settings, without running any code that it names."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

# Reads a YAML or JSON file of settings, without running any code that it names.

# Python's YAML parser takes seconds for more, and no settings are that long.
_MAX_BYTES = 2**20


class Pickled(str):
    """Stands for an object that only its own code could read, such as a tensor."""


def _construct_plain(loader: Any, tag: str, node: Any) -> Any:
    """Return a Python object as the plain data that it was written with."""
    if "object/apply:pathlib." in tag:
        return str(PurePosixPath(*loader.construct_sequence(node)))
    if "object/apply:" in tag:
        return Pickled(f"<{tag.rpartition(':')[2]}>")
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value or tag.rpartition(":")[2]  # a class or a function has only its tag


# Subclasses, so that the script's own SafeLoader stays as it is.
_PlainLoader: Any = type("PlainLoader", (yaml.SafeLoader,), {})
_PlainLoader.add_multi_constructor("", _construct_plain)
_HandWrittenLoader: Any = type("HandWrittenLoader", (_PlainLoader,), {})
_HandWrittenLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def read_settings(path: Path, is_hand_written: bool) -> dict[Any, Any]:
    """Return the settings. Raises OSError, and ValueError for a file that holds none.

    A person who writes `1e-3` means a number. PyYAML writes that only for a text.
    """
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError("it is larger than 1 MB")
    is_json = path.suffix.lower() == ".json"
    loader = _HandWrittenLoader if is_hand_written else _PlainLoader
    try:
        settings = json.loads(data) if is_json else yaml.load(data, loader)
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        # Not the parser's own words, which quote the file, and so perhaps a secret.
        raise ValueError(f"it is not valid {'JSON' if is_json else 'YAML'}{_line(error)}") from None
    if not isinstance(settings, dict | None):
        raise ValueError("it has no names and values")
    return settings or {}


def _line(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f" (line {error.lineno})"
    mark = getattr(error, "problem_mark", None)
    return f" (line {mark.line + 1})" if mark else ""


# Reads the `hparams.yaml` that Lightning writes beside its event files.


def read_hparams(path: Path) -> dict[Any, Any]:
    """Return the settings. Raises OSError, and ValueError for a file that holds none."""
    settings = read_settings(path, is_hand_written=False)
    # Lightning's event has a better value for those.
    return {name: value for name, value in settings.items() if not isinstance(value, Pickled)}
