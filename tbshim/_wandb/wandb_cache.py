"""The folders in the user's cache that hold wandb's own files while a run is online."""

import os
import secrets
import shutil
from pathlib import Path


def new_folder(run_id: str) -> Path:
    """Return a path for one start of a run. If wandb cannot create it, it takes a temporary one."""
    return _root() / f"{run_id}-{secrets.token_hex(4)}"


def remove(path: Path | None) -> None:
    """Remove the cache folder that a path is in. A path outside the cache is left alone."""
    if path and _root() in path.parents:
        shutil.rmtree(_root() / path.relative_to(_root()).parts[0], ignore_errors=True)


def _root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.path.abspath(home), "tbshim")
