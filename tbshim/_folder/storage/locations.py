"""Turns a path or a URL into the object for that log folder."""

import os
from pathlib import Path

from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.machine import THIS_MACHINE, Machine
from tbshim._folder.storage.store_folder import StoreFolder

_MIRRORS = "tbshim-stores"


def state_home() -> Path:
    """Return the folder in which tbshim keeps what cannot be kept in a log folder."""
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(os.path.abspath(home), "tbshim")


def open_folder(location: str | os.PathLike[str], machine: Machine = THIS_MACHINE) -> LogFolder:
    """Return the folder at a path, at a URL, or at a path inside a URL's mirror.

    This does not touch the disk, which may hang.
    """
    path = _local_path(os.fspath(location))
    # Only our own state holds mirrors. A user's folder may have the same name.
    if f"/{_MIRRORS}/" in path and path.startswith(mirrors := f"{state_home()}/{_MIRRORS}/"):
        return StoreFolder(Path(path), path.removeprefix(mirrors).replace("/", "://", 1), machine)
    return LogFolder(Path(path), machine)


def _local_path(location: str) -> str:
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return os.path.abspath(location)
    if scheme.lower() == "file":
        return os.path.abspath(rest)
    return f"{state_home()}/{_MIRRORS}/{scheme.lower()}{os.path.normpath('/' + rest)}"
