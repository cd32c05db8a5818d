"""Replacing a file atomically, and appending to one."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# More than is left in a block that a file has already.
_PROBE_BYTES = 64 * 1024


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


def open_to_append(path: Path) -> IO[bytes]:
    """Open a file, unbuffered, to read and append. It is created if need be.

    In a folder that a group shares, a teammate's file may be replaced but not written. Such a
    file is replaced by a copy of our own.
    """
    try:
        return path.open("a+b", buffering=0)
    except PermissionError:
        with path.open("rb") as theirs, replacing(path) as ours:
            shutil.copyfileobj(theirs, ours)
        return path.open("a+b", buffering=0)


def can_write_in(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(prefix=".tbshim-probe-", dir=folder) as probe:
            probe.write(bytes(_PROBE_BYTES))
    except OSError:
        return False
    return True
