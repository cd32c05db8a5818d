"""Notes, in the user's state folder, of the log folder that keeps each unfinished run.

Two uploaders would overwrite each other's rows, and folders that name one run id share no lease.
So a job that names such a run joins it in that folder, whose last uploader may still be at work.
"""

import contextlib
import os
from pathlib import Path

from tbshim._folder import leases
from tbshim._folder.leases import LeaseState
from tbshim._folder.storage import formats
from tbshim._folder.storage.locations import state_home
from tbshim._folder.storage.log_folder import LogFolder


def note_path(run_id: str) -> Path:
    return state_home() / "live" / run_id


def announce(note: Path, folder: LogFolder) -> None:
    """Note that a folder keeps a run. Raises OSError."""
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_bytes(os.fsencode(folder.location()))


def withdraw(note: Path, folder: LogFolder) -> None:
    """Remove a note, if it names this folder."""
    with contextlib.suppress(OSError):
        if note.read_bytes() == os.fsencode(folder.location()):
            note.unlink()


def other_folder_with(run_id: str, folder: LogFolder) -> Path | None:
    """Return another folder that keeps this run, if the run has not been ended there."""
    with contextlib.suppress(OSError, ValueError):
        home = Path(os.fsdecode(note_path(run_id).read_bytes()))
        if folder.is_distinct_from(LogFolder(home)):
            return home
    return None


def is_uploaded_from(home: Path, run_id: str) -> bool:
    """Return whether some process is uploading to a run from a folder, or is about to."""
    paths = formats.run_lease_path(home, run_id), formats.pin_path(home, run_id)
    return any(leases.state_of(path) is not LeaseState.FREE for path in paths)
