"""Notes, in the user's state folder, of the log folder in which each live run is kept.

Two uploaders would overwrite each other's rows, and folders that name one run id share no lease.
A note is only a hint: the lease in the folder that it names says whether the run is still live.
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
    """Raises OSError."""
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_bytes(os.fsencode(folder.location()))


def other_folder_with(run_id: str, folder: LogFolder) -> Path | None:
    """Return another folder from which this run is being uploaded now, if one is known."""
    with contextlib.suppress(OSError, ValueError):
        home = Path(os.fsdecode(note_path(run_id).read_bytes()))
        is_live = leases.state_of(formats.run_lease_path(home, run_id)) is not LeaseState.FREE
        if is_live and folder.is_distinct_from(LogFolder(home)):
            return home
    return None
