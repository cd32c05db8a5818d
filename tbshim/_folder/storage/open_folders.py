"""Finds a folder's files after someone has renamed or deleted it."""

import contextlib
import os
import weakref
from collections import defaultdict, deque
from pathlib import Path

from tbshim._folder.storage import formats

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
        # By folder: those whose sub-folders have what a writer could not put in it any more.
        self.stand_ins: dict[Path, set[Path]] = defaultdict(set)

    def keep_open(self, path: Path) -> None:
        """Open the folder that is at a path now, if there is one, and it is not open yet."""
        handles = self._handles.setdefault(path, deque(maxlen=_MAX_HANDLES_FOR_A_PATH))
        with contextlib.suppress(OSError):
            if not (handles and os.path.samestat(handles[-1].stat, path.stat())):
                handles.append(_Handle(path))

    def places_of(self, file: Path) -> list[Path]:
        """Return a file's path in each folder that has been in its folder's place."""
        places = []
        for path, handles in self._handles.copy().items():
            if file.is_relative_to(path):
                places += [handle.path / file.relative_to(path) for handle in handles.copy()]
        for stand_in in self.stand_ins.get(file.parent, ()):
            if formats.writer_of_stream(file.stem.removeprefix("tbshim-")) in stand_in.name:
                places += stand_in.glob(f"*/{file.name}")
        return places

    def close(self) -> None:
        self._handles = {}
