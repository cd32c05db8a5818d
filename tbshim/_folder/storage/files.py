"""Creates the files that several processes write to, and replaces a file atomically."""

import contextlib
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# More than is left in a block that a file has already.
_MIN_FREE_BYTES = 64 * 1024


@contextlib.contextmanager
def replacing(path: Path, is_durable: bool = True) -> Iterator[IO[bytes]]:
    """Yield a new file that takes the place of `path` when the block ends without an error.

    A reader on any node sees the old content or the new one whole; if it `is_durable`, also after
    a crash of the machine.
    """
    draft = path.with_name(f".tbshim-draft-{secrets.token_hex(4)}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            if is_durable:
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def create_shared(path: Path, content: bytes = b"") -> None:
    """Create a file if it is missing, so that whoever may write in its folder may write to it.

    A teammate's file that may be replaced, but not written, is replaced by a copy of our own.
    """
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        if os.access(path, os.W_OK, effective_ids=True):
            return
        with path.open("rb") as theirs, replacing(path) as ours:
            shutil.copyfileobj(theirs, ours)
    with contextlib.suppress(OSError):  # not every file system has modes
        folder_mode = path.parent.stat().st_mode
        sharing = 0 if folder_mode & stat.S_ISVTX else folder_mode & (stat.S_IWGRP | stat.S_IWOTH)
        path.chmod(path.stat().st_mode | sharing)


def has_room(folder: Path) -> bool:
    """Return whether a folder can be written, and its disk is not full."""
    try:
        return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= _MIN_FREE_BYTES
    except OSError:
        return False
