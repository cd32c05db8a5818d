"""The small records that a folder's processes share, such as upload progress and indexes.

They are all in one file, and each is named as if it were a file beside that. Up to format 4 it was
one, and that is still read where the record is missing.
"""

import contextlib
import fnmatch
import json
from collections.abc import Mapping
from pathlib import Path

from tbshim._folder import locks
from tbshim._folder.storage import formats
from tbshim._folder.storage.files import create_shared
from tbshim._folder.storage.machine import Machine
from tbshim._folder.storage.record_file import RecordFile


def create_files(folder: Path) -> None:
    """Create those of the shared files that a folder lacks. Raises OSError or NewerFormat.

    Only a writer that is starting, or a command, may call this for a user's folder.
    """
    formats.check_format(folder)
    create_shared(folder / formats.LOCK)
    create_shared(folder / formats.STATE)
    no_runs = json.dumps({"version": formats.FORMAT, "runs": []})
    create_shared(folder / formats.REGISTRY, no_runs.encode())


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Return the folder's lock. Entering it raises FileNotFoundError if the folder is gone."""
    return locks.exclusively(folder / formats.LOCK)


def read(path: Path) -> bytes | None:
    """Return a record: None if there is none, and no bytes if it is damaged. Raises OSError."""
    content = RecordFile(path.with_name(formats.STATE)).read(path.name)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes() if content is None else content
    return None


def find(folder: Path, pattern: str) -> list[Path]:
    """Return the records whose names match a glob."""
    names = fnmatch.filter(RecordFile(folder / formats.STATE).names(), pattern)
    return sorted({*(folder / name for name in names), *folder.glob(pattern)})


def write(records: Mapping[Path, bytes | None], machine: Machine) -> None:
    """Set or remove records of one folder, in one step. Raises OSError."""
    if records:
        folder = next(iter(records)).parent
        with locked(folder):
            by_name = {path.name: content for path, content in records.items()}
            RecordFile(folder / formats.STATE, machine).write(by_name)
