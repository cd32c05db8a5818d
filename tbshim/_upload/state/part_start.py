"""The note by which a sync finds an offline part of a run that the program has held."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from tbshim._folder import state
from tbshim._folder.storage import stored
from tbshim._upload.rows.sent_ranges import SentRanges
from tbshim._upload.state.run_lease import RunLease

_FILES = "tbshim-*.part.json"


@dataclass
class PartStart:
    """Where wandb writes one offline start of a run, and which of our rows go into it."""

    path: str
    from_folder: str  # the same, relative to the log folder
    time: float
    streams: list[str]  # of the program's writers, by the names that stamps use
    ends: dict[str, int]  # by stream: the part has no position before this one


def note_start(lease: RunLease, part: Path, streams: list[str], sent: SentRanges) -> None:
    """Store the note. `sent` is all that the uploader takes the run to have already."""
    folder = lease.folder.path
    ends = {stream: sent.end_of(stream) for stream in sent.ranges}
    now = lease.folder.machine.time()
    start = PartStart(str(part), os.path.relpath(part, folder), now, streams, ends)
    path = folder / _FILES.replace("*", part.name)
    lease.note_writer.put(path, stored.encode(start), is_durable=True)


def starts_in(folder: Path) -> list[PartStart]:
    """Return a log folder's notes, oldest first."""
    starts = []
    for path in state.find(folder, _FILES):
        with contextlib.suppress(OSError, *stored.DAMAGED):
            starts.append(stored.decode(state.read(path) or b"", PartStart))
    return sorted(starts, key=lambda start: start.time)
