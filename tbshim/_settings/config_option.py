"""Reads `tbshim run --config`, and carries its values to the job in the environment."""

import ast
import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tbshim._base import redact
from tbshim._base.plain import plain_config
from tbshim._base.reporter import process_reporter

_VARIABLE = "_TBSHIM_RUN_CONFIG"
_MAX_BYTES = 100_000  # Linux starts no program that has a variable of 128 KiB
_TOO_LARGE = "the settings are larger than 100 kB; give only those that tell the runs apart"
_WORDS = {"true": True, "false": False, "null": None, "none": None}


def inherited() -> dict[str, Any]:
    """Return the values of the `tbshim run` that this process runs under."""
    return dict(json.loads(os.environ.get(_VARIABLE, "{}")))


def pass_on(options: Sequence[str]) -> None:
    """Give each `KEY=VALUE` and each file's values to later processes. Raises ValueError.

    They are redacted first, since job scripts often print their environment.
    """
    config = inherited()
    for option in options:
        given = {str(name): value for name, value in _read(option).items()}
        plain = plain_config(given, process_reporter())
        if len(plain) < len(given):
            raise ValueError(_TOO_LARGE)
        config = _merged(config, plain)
    text = json.dumps(redact.scrubbed(config))
    if len(text) > _MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    os.environ[_VARIABLE] = text


def _read(option: str) -> dict[Any, Any]:
    path = os.path.expanduser(option)
    if "=" in option and not os.path.isfile(path):  # a sweep's folders have names like lr=0.1
        return _read_pair(option)
    from tbshim._settings.settings_file import read_settings  # its parser is slow to import

    try:
        return read_settings(Path(path), is_hand_written=True)
    except OSError as error:
        problem = f"{error.strerror}; give KEY=VALUE, or a YAML or JSON file"
    except ValueError as error:
        problem = str(error)
    raise ValueError(f"cannot read {option!r}: {problem}")


def _read_pair(option: str) -> dict[str, Any]:
    """`optimizer.lr=0.1` gives `{"optimizer": {"lr": 0.1}}`."""
    key, _, text = option.partition("=")
    value = _read_value(text.strip())
    for name in reversed(key.split(".")):
        if not name.strip():
            raise ValueError(f"the key {key!r} lacks a name; give one as in optimizer.lr=0.1")
        value = {name.strip(): value}
    return dict(value)


def _read_value(text: str) -> Any:
    """Not as YAML, which would make 8 of `010`, 90 of `1:30`, and nothing of `#fff`."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text)
        json.dumps(value, allow_nan=False)  # it refuses `1j`, and a hash such as `12e3456`
        if not isinstance(value, tuple):
            return value
    return _WORDS.get(text.lower(), text)


def _merged(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {name: _merged(earlier.get(name), value) for name, value in later.items()}
