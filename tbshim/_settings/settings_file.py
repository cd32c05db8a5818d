"""Reads a YAML or JSON file of settings, without running any code that it names."""

import json
import re
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

# Python's YAML parser takes seconds for a larger file, and no settings are that long.
_MAX_BYTES = 2**20


class Pickled(str):
    """A placeholder for an object that only its own code could load, such as a tensor."""


def _construct_plain(loader: Any, tag: str, node: Any) -> Any:
    """Return plain data for a YAML node that describes a Python object."""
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

    In a hand-written file `1e-3` is a number. In one that PyYAML has written, it is a string.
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
        # The parser's own message quotes the file, and so perhaps a secret.
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else getattr(error, "lineno", None)
        where = f" (line {line})" if line else ""
        raise ValueError(f"it is not valid {'JSON' if is_json else 'YAML'}{where}") from None
    if not isinstance(settings, dict | None):
        raise ValueError("it has no names and values")
    return settings or {}


def read_hparams(path: Path) -> dict[Any, Any]:
    """Read the `hparams.yaml` that Lightning writes beside its event files, as `read_settings`."""
    settings = read_settings(path, is_hand_written=False)
    # Lightning's hparams event has a better value for a pickled object.
    return {name: value for name, value in settings.items() if not isinstance(value, Pickled)}
