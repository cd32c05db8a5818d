"""Reads the `hparams.yaml` that Lightning writes beside its event files."""

from pathlib import Path, PurePosixPath
from typing import Any

import yaml

# Python's YAML parser takes seconds for more, and no settings are that long.
_MAX_BYTES = 2**20


class _Pickled(str):
    """Stands for an object that only its own code could read, such as a tensor."""


def _construct_plain(loader: Any, tag: str, node: Any) -> Any:
    """Return a Python object as the plain data that it was written with. No code is run."""
    if "object/apply:pathlib." in tag:
        return str(PurePosixPath(*loader.construct_sequence(node)))
    if "object/apply:" in tag:
        return _Pickled(f"<{tag.rpartition(':')[2]}>")
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return node.value or tag.rpartition(":")[2]  # a class or a function has only its tag


_PlainLoader: Any = type("PlainLoader", (yaml.SafeLoader,), {})  # others keep theirs as it is
_PlainLoader.add_multi_constructor("", _construct_plain)


def read_hparams(path: Path) -> dict[Any, Any]:
    """Return the settings. Raises OSError, and ValueError for a file that holds none."""
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError("it is larger than 1 MB")
    try:
        settings = yaml.load(path.read_bytes(), _PlainLoader) or {}
    except (yaml.YAMLError, TypeError, RecursionError) as error:
        # Not the parser's own words, which quote the file, and so perhaps a secret.
        raise ValueError("it is not valid YAML") from error
    if not isinstance(settings, dict):
        raise ValueError("it has no names and values")
    # Lightning's event has a better value for those.
    return {name: value for name, value in settings.items() if not isinstance(value, _Pickled)}
