"""Reads the `hparams.yaml` that Lightning writes beside its event files."""

from pathlib import Path
from typing import Any

from tbshim._settings.settings_file import Pickled, read_settings


def read_hparams(path: Path) -> dict[Any, Any]:
    """Return the settings. Raises OSError, and ValueError for a file that holds none."""
    settings = read_settings(path, is_hand_written=False)
    # Lightning's event has a better value for those.
    return {name: value for name, value in settings.items() if not isinstance(value, Pickled)}
