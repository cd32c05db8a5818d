"""Appends a writer's pieces to its journal and event files, and keeps trying if the disk fails."""

import errno
import os
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import IO, Any, NamedTuple

from tbshim._base import locks, records
from tbshim._base.counts import Counts
from tbshim._base.guard import Reporter
from tbshim._base.records import Batch, Form, Note, Piece
from tbshim._base.worker import Flag, Worker
from tbshim._events import journal
from tbshim._events.encoder import encode, new_file

# Retrying cannot mend a folder name that the file system refuses.
_BAD_NAME = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST)
_RETRY_SECONDS = 0.5


def is_remote(log_dir: str) -> bool:
    return "://" in log_dir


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
    remote: Any = None

    @property
    def size(self) -> int:
        return self.written + len(self.unwritten)


@dataclass(eq=False)
class _Journal(_File):
    numbers: dict[_File, int] = field(default_factory=dict)  # of the event files that it names
    lock: IO[bytes] | None = None  # says that the stream is still being written
    has_ended: bool = False


class Appender:
    def __init__(
        self, log_dir: str, writer_id: str, suffix: str, flush_secs: float, reporter: Reporter
    ) -> None:
        self.counts, self.is_failing = Counts(), False
        self._log_dir, self._naming, self._reporter = log_dir, (writer_id, suffix), reporter
        self._worker = Worker("event files", reporter.failure, self._write_when_due)
        self._event_files: dict[str, _File] = {}  # by folder
        self._journals: dict[str, _Journal] = {}  # by stream
        self._dirty: dict[_File, None] = {}
        self._pieces: list[Piece] = []  # encoded, and not all written
        self._accepted, self._stored = [0, 0], [0, 0]  # positions and bytes of media
        # An object store may upload the whole file again at each write.
        self._interval, self._next_write = flush_secs if is_remote(log_dir) else 0, 0.0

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
        self._worker.put(self._write, done)

    def _take(self, entries: list[Entry]) -> None:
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
        file.has_ended, self._dirty[file] = note.topic == "end", None

    def _journal(self, stream: str) -> _Journal:
        if stream not in self._journals:
            name = journal.journal_path("", stream).name
            self._journals = {stream: _Journal(name, bytearray(journal.header()))}
        return self._journals[stream]

    def _write_when_due(self) -> float | None:
        if monotonic() >= self._next_write:
            self._write()
        return _RETRY_SECONDS if self._dirty else None

    def _write(self) -> None:
        # Journals first: then every event that a kill leaves behind has its line.
        for file in sorted(self._dirty, key=lambda file: not isinstance(file, _Journal)):
            folder = os.path.join(self._log_dir, os.path.dirname(file.name))
            try:
                self._append(file, folder, os.path.join(self._log_dir, file.name))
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
        self.is_failing, self._next_write = bool(self._dirty), monotonic() + self._interval
        while self._pieces and not self._dirty:
            _weigh(self._stored, piece := self._pieces.pop())
            piece.is_stored = not is_remote(self._log_dir)

    def _append(self, file: _File, folder: str, path: str) -> None:
        if is_remote(path):
            from tensorboard.compat import tf

            if file.remote is None:
                tf.io.gfile.makedirs(folder)
                file.remote = tf.io.gfile.GFile(path, "wb")
            file.remote.write(bytes(file.unwritten))
            file.remote.flush()
            return
        if not file.written:
            os.makedirs(folder, exist_ok=True)
        if isinstance(file, _Journal) and file.lock is None:
            journal.check_format(Path(folder))
            file.lock = locks.hold(Path(path))
        with open(path, "ab") as opened:
            # A failed write may have left part of a record: carry on from its last byte.
            opened.write(file.unwritten[max(0, opened.tell() - file.written) :])
        if isinstance(file, _Journal) and file.lock and file.has_ended:
            file.lock.close()


def _points(batch: Batch | None) -> int:
    return len(batch.tags) if batch and batch.form is not Form.NEW_FILE else 0


def _weigh(total: list[int], piece: Piece) -> None:
    total[0] += max(1, len(piece.tags))
    total[1] += piece.size
