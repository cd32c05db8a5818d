"""Appends a writer's pieces to its journal and event files, and keeps trying if the disk fails."""

import errno
import os
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from tbshim._base import records, stores
from tbshim._base.counts import Counts
from tbshim._base.guard import Reporter
from tbshim._base.leases import Lease
from tbshim._base.records import Batch, Form, Note, Piece
from tbshim._base.worker import Flag, Worker
from tbshim._events import journal
from tbshim._events.encoder import encode, new_file
from tbshim._events.shipper import Shipper

# Retrying cannot mend a folder name that the file system refuses.
_BAD_NAME = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST)
_RETRY_SECONDS = 0.5


class Entry(NamedTuple):
    piece: Piece
    batch: Batch | None  # for an event file
    note: Note | None  # for the journal


@dataclass(eq=False)
class _File:
    name: str  # below the log folder
    unwritten: bytearray
    written: int = 0
    points: int = 0  # of the unwritten bytes

    @property
    def size(self) -> int:
        return self.written + len(self.unwritten)


@dataclass(eq=False)
class _Journal(_File):
    numbers: dict[_File, int] = field(default_factory=dict)  # of the event files that it names
    setup: journal.Setup = field(default_factory=journal.Setup)
    lease: Lease | None = None  # says that the stream is still being written


class Appender:
    def __init__(
        self, log_dir: str, writer_id: str, suffix: str, flush_secs: float, reporter: Reporter
    ) -> None:
        self.counts, self._is_failing = Counts(), False
        self._log_dir, self._naming, self._reporter = log_dir, (writer_id, suffix), reporter
        self._worker = Worker("event files", reporter.failure, self._write_when_due)
        self._event_files: dict[str, _File] = {}  # by folder
        self._journals: dict[str, _Journal] = {}  # by stream
        self._dirty: dict[_File, None] = {}
        self._pieces: list[Piece] = []  # encoded, and not all written
        self._accepted, self._stored = [0, 0], [0, 0]  # positions and bytes of media
        self._shipper = Shipper(self.counts, reporter) if stores.url_of(log_dir) else None
        self._unshipped: dict[_File, int] = {}  # with their points
        self._interval, self._next_shipment = flush_secs, monotonic() + flush_secs

    @property
    def is_failing(self) -> bool:
        return self._is_failing or bool(self._shipper and self._shipper.is_failing)

    def put(self, entries: list[Entry]) -> None:
        """This never waits."""
        kept = []
        for piece, batch, note in entries:
            points = _points(batch)
            self.counts.offered += points
            held, size = (a - b for a, b in zip(self._accepted, self._stored, strict=True))
            is_full = held >= records.MAX_QUEUED_POINTS
            is_full |= bool(piece.size) and size >= records.MAX_QUEUED_BYTES
            if is_full and (points or piece.end > piece.start):
                self.counts.drop("full", points)
                self._reporter.once("disk", "the queue for event files is full; points are dropped")
            else:
                _weigh(self._accepted, piece)
                kept.append(Entry(piece, batch, note))
        self._worker.put(lambda: self._take(kept))

    def flush(self, done: Flag) -> None:
        if self._shipper:
            self._worker.put(lambda: self._ship(done))
        else:
            self._worker.put(self._write, done)

    def _take(self, entries: list[Entry]) -> None:
        self._replace_deleted({batch.folder for _, batch, _ in entries if batch})
        for piece, batch, note in entries:
            self._pieces.append(piece)
            if batch:
                self._add_events(piece, batch, note)
            elif note:
                self._add_line(piece, note)
        self._write_when_due()

    def _add_events(self, piece: Piece, batch: Batch, note: Note | None) -> None:
        file = self._event_files.get(batch.folder)
        if file is None or batch.form is Form.NEW_FILE:
            name, header = new_file(*self._naming)
            file = _File(os.path.normpath(os.path.join(batch.folder, name)), bytearray(header))
            self._event_files[batch.folder] = file
        start, self._dirty[file] = file.size, None
        file.unwritten += encode(batch)
        file.points += _points(batch)
        if note:
            numbers = self._journal(piece.stream).numbers
            if file not in numbers:
                numbers[file] = len(numbers)
                self._add_line(piece, Note("file", {"file": numbers[file], "name": file.name}))
            place = {"file": numbers[file], "start": start, "end": file.size}
            self._add_line(piece, Note("events", place | note.data))

    def _add_line(self, piece: Piece, note: Note) -> None:
        file = self._journal(piece.stream)
        file.unwritten += journal.line(note, piece.start, piece.time)
        self._dirty[file] = None
        if note.topic in journal.SETUP_TOPICS:
            file.setup.take(note)

    def _journal(self, stream: str) -> _Journal:
        if stream not in self._journals:
            name = journal.journal_path("", stream).name
            self._journals = {stream: _Journal(name, bytearray(journal.header()))}
        return self._journals[stream]

    def _replace_deleted(self, folders: set[str]) -> None:
        event_files = {key: self._event_files[key] for key in folders & self._event_files.keys()}
        for key, file in (*event_files.items(), *self._journals.items()):
            path = os.path.join(self._log_dir, file.name)
            if file.written and file not in self._dirty and not os.path.exists(path):
                self._reporter.once("deleted", f"{path} was deleted; later points go to a new file")
                if isinstance(file, _Journal):
                    lines = [journal.line(note, 0, 0) for note in file.setup.notes()]
                    file.written, file.numbers = 0, {}
                    file.unwritten = bytearray().join([journal.header(), *lines])
                else:
                    del self._event_files[key]

    def _write_when_due(self) -> float | None:
        self._write()
        if self._unshipped and monotonic() >= self._next_shipment:
            self._ship(None)
        return _RETRY_SECONDS if self._dirty or self._unshipped else None

    def _ship(self, done: Flag | None) -> None:
        """An object cannot be appended to, so later events go to new files."""
        self._write()
        ready = {} if self._dirty else self._unshipped
        paths = [Path(self._log_dir, file.name) for file in sorted(ready, key=_journals_first)]
        if self._shipper:
            self._shipper.put(paths, sum(ready.values()), done)
        if ready:
            self._event_files, self._unshipped = {}, {}
        self._next_shipment = monotonic() + self._interval

    def _write(self) -> None:
        for file in sorted(self._dirty, key=_journals_first):
            folder = os.path.join(self._log_dir, os.path.dirname(file.name))
            try:
                self._append(file, folder, os.path.join(self._log_dir, file.name))
                if self._shipper:
                    self._unshipped[file] = self._unshipped.get(file, 0) + file.points
                else:
                    self.counts.sent[""] = self.counts.sent.get("", 0) + file.points
                file.written = file.size
            except journal.NewerFormat as error:
                self._reporter.once("format", f"only event files are written: {error}")
            except Exception as error:
                if not (isinstance(error, ValueError) or getattr(error, "errno", 0) in _BAD_NAME):
                    self._reporter.failure(f"cannot write events in {folder}; retrying", error)
                    continue
                self._reporter.failure(f"cannot write events in {folder}", error)
                self.counts.drop("refused name", file.points)
            file.unwritten, file.points = bytearray(), 0
            del self._dirty[file]
        self._is_failing = bool(self._dirty)
        while self._pieces and not self._dirty:
            _weigh(self._stored, piece := self._pieces.pop())
            piece.is_stored = True

    def _append(self, file: _File, folder: str, path: str) -> None:
        if not file.written:
            os.makedirs(folder, exist_ok=True)
        if isinstance(file, _Journal) and file.lease is None:
            journal.check_format(Path(folder))
            file.lease = Lease(Path(path).with_suffix(journal.LEASE_SUFFIX))
        with open(path, "ab") as opened:
            # A failed write may have left part of a record: carry on from its last byte.
            opened.write(file.unwritten[max(0, opened.tell() - file.written) :])
        if isinstance(file, _Journal) and file.lease and file.setup.end:
            file.lease.release()


def _journals_first(file: _File) -> bool:
    """Then every event that a kill leaves behind has its line."""
    return not isinstance(file, _Journal)


def _points(batch: Batch | None) -> int:
    return len(batch.tags) if batch and batch.form is not Form.NEW_FILE else 0


def _weigh(total: list[int], piece: Piece) -> None:
    total[0] += max(1, len(piece.tags))
    total[1] += piece.size
