"""Keeps folders open, so that their files can still be read after someone has renamed them."""

import contextlib
import os
import weakref
from collections import deque
from pathlib import Path

# Some file systems give a folder another inode number at each look, so each seems a new one.
_MAX_HANDLES_FOR_A_PATH = 8


class _Handle:
    """An open folder, which is closed with this object. Only on Linux does `path` lead to it."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        weakref.finalize(self, os.close, descriptor)
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.stat = os.fstat(descriptor)


class OpenFolders:
    """For each of some paths, the folders that have been seen there."""

    def __init__(self) -> None:
        self._handles: dict[Path, deque[_Handle]] = {}

    def keep_open(self, path: Path) -> None:
        """Open the folder that is at a path now, if there is one, and it is not open yet."""
        handles = self._handles.setdefault(path, deque(maxlen=_MAX_HANDLES_FOR_A_PATH))
        with contextlib.suppress(OSError):
            if not (handles and os.path.samestat(handles[-1].stat, path.stat())):
                handles.append(_Handle(path))

    def places_of(self, file: Path) -> list[Path]:
        """Return a file's path in each folder that has been in its folder's place, oldest first."""
        return [
            handle.path / file.relative_to(path)
            for path, handles in self._handles.items()
            if file.is_relative_to(path)
            for handle in handles
        ]

    def close(self) -> None:
        self._handles = {}
