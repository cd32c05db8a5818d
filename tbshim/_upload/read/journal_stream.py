"""The stream of a tbshim writer, as its journal describes it."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tbshim._folder import leases
from tbshim._folder.events.framing import read_events
from tbshim._folder.journal import finding
from tbshim._folder.journal.journal_file import lines_of
from tbshim._folder.journal.journal_index import JournalIndex
from tbshim._folder.journal.record_kinds import Events
from tbshim._folder.journal.thinning import ThinningState
from tbshim._folder.leases import LeaseState
from tbshim._folder.storage import formats
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.machine import Machine
from tbshim._folder.storage.open_folders import OpenFolders
from tbshim._upload.read.stream import LiveStream
from tbshim._upload.rows.sent_ranges import SentRanges

# A journal line is written just before its events. NFS may show the two up to a minute apart.
EVENTS_DELAY_SECONDS = 60
# A shorter journal is read in milliseconds, and not worth another file.
_MIN_BYTES_TO_INDEX = 32 * 1024
# Those of the time that W&B takes to confirm a fast job's rows.
_MAX_SNAPSHOTS = 64


class JournalStream:
    """One stream. `index` describes its journal as far as `refresh` has read it.

    `path_in_folder` is the stream's name or, if it is written in another folder, the path to it.
    `state_folder` may hold a stored index; a stream that has finished is given its `index`.
    In `folders`, its files are still found after a rename.
    """

    def __init__(
        self,
        folder: LogFolder,
        path_in_folder: str,
        on_problem: Callable[[str], None] = lambda problem: None,
        state_folder: Path | None = None,
        index: JournalIndex | None = None,
        folders: OpenFolders | None = None,
    ) -> None:
        self.name = os.path.basename(path_in_folder)
        self.path = finding.journal_of(folder.path, path_in_folder)
        self.folders = folders or OpenFolders()
        self.own: LiveStream | None = None
        self.may_grow = False  # it is being written, or just was
        self.has_writer = False  # at the last `look`
        self.is_removed = False  # then nothing says that its writer was killed
        self.event_paths: dict[str, Path] = {}  # of the event files that have been moved
        # For a file that was uploaded before its journal came: whether a tag of it was sent.
        self.was_sent_bare: Callable[[str], bool] = lambda tag: True
        self.on_problem = on_problem
        self.thinning_snapshots: deque[ThinningState] = deque(maxlen=_MAX_SNAPSHOTS)
        self._index_path = formats.index_path(state_folder or folder.path, self.name)
        self._indexed_bytes = 0
        self.index = index or self.stored_index()
        self.spec = self.index.spec

    @property
    def end(self) -> int:
        """The position after the last."""
        return self.index.end

    @property
    def started(self) -> float:
        return self.spec.settings.time

    @property
    def order(self) -> tuple[int, float]:
        """The key by which a folder's streams are sorted: how many it had at this one's start."""
        return self.spec.settings.earlier, self.started

    def event_path(self, name: str) -> Path:
        """Return where an event file that the journal names is now.

        It has no name if the line with that is corrupt. Then it is the writer's first other file.
        """
        if not name:
            files = self.path.parent.glob(
                f"*tfevents*.tbshim-{formats.writer_of_stream(self.name)}*"
            )
            named = self.index.event_files.values()
            return min((file for file in files if file.name not in named), default=self.path)
        return self.event_paths.get(name) or self.path.parent / name

    def events_between(self, start: int, end: int) -> Iterator[tuple[str, Any]]:
        """Yield the events that lie between the lines before and after some positions.

        Each comes with its sub-folder. This reads the whole journal, and is for one with a hole.
        """
        before: dict[str, int] = {}  # by file
        after: dict[str, int] = {}
        for line in lines_of(self.path, self.folders):
            if isinstance(line.record, Events) and line.position >= end:
                after.setdefault(line.event_file, line.record.start)
            elif isinstance(line.record, Events) and line.end <= start:
                before[line.event_file] = line.record.end
        for name in {*self.index.event_files.values(), *after} or {""}:
            with contextlib.suppress(OSError):
                path = self.event_path(name)
                stop = after.get(name) or self._end_of_own_events(name, path)
                for stored in read_events(path, before.get(name, 0), stop, self.on_problem):
                    if stored.event:
                        yield os.path.dirname(name), stored.event

    def _end_of_own_events(self, name: str, path: Path) -> int:
        """The writer's next stream may go on in the same file."""
        writer, _, number = self.name.partition("-")
        following = formats.journal_path(self.path.parent, f"{writer}-{int(number or 1) + 1}")
        for line in lines_of(following):
            if isinstance(line.record, Events) and line.event_file == name:
                return line.record.start
        return path.stat().st_size

    def has_just_changed(self) -> bool:
        """Return whether events that the journal names may have yet to be seen here."""
        try:
            return time.time() < self.path.stat().st_mtime + EVENTS_DELAY_SECONDS
        except OSError:
            return False

    def stored_index(self) -> JournalIndex:
        return JournalIndex.load(self._index_path, self.path)

    def store_index(self, sent: SentRanges, machine: Machine) -> None:
        """Index the journal as far as all of it has been sent. Raises OSError.

        That of a thinned stream is indexed as far as a snapshot, which the index then holds.
        """
        size = self.path.stat().st_size
        if size < _MIN_BYTES_TO_INDEX or size == self._indexed_bytes:
            return
        index = self.stored_index()
        place_before = index.place
        gaps = sent.unsent(self.name, 0, sys.maxsize)
        end = gaps[0].start if gaps else sys.maxsize
        if snapshots := [*filter(None, [index.thinning]), *self.thinning_snapshots.copy()]:
            usable = [snapshot for snapshot in snapshots if index.end < snapshot.end <= end]
            if not usable:
                return
            index.thinning = usable[-1]
            end = index.thinning.end
        index.read_on(self.path, lambda problem: None, may_take=lambda line: line.end <= end)
        self._indexed_bytes = index.place.offset
        if index.place != place_before:
            index.save(self._index_path, machine)

    def refresh(self) -> None:
        """Read what has been added to the journal."""
        self.index.read_on(self.path, self.on_problem, folders=self.folders)

    def look(self) -> None:
        """Find out whether the stream's writer is alive, and `refresh`."""
        if self.index.is_over and not self.own:  # a run may have thousands of those
            place = self.index.place
            self.refresh()
            self.index.is_over = self.index.place == place
            if self.index.is_over:
                return
        self.has_writer = self.own.has_writer if self.own else is_leased(self.path)
        self.refresh()  # after the lease, or a stream that ends in between would look killed
        self.is_removed = not (self.own or self.has_writer or self.path.exists())

    @property
    def is_live(self) -> bool:
        """Whether, at the last `look`, its writer was alive and had not ended it."""
        return self.has_writer and not self.spec.end


def is_leased(journal: Path) -> bool:
    """Return whether some process holds the lease on a journal's stream."""
    return leases.state_of(formats.stream_lease_path(journal)) is not LeaseState.FREE
