"""The ledger: a file that records which positions of which streams went into which W&B row.

An entry is written before its row is sent. After a crash, the entries of the rows that the server
does not have are removed. The positions that the ledger then no longer covers are what is missing.
"""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from tbshim._base.pace import paced
from tbshim._base.reporter import Reporter
from tbshim._folder.disk import DiskQueue, ignore_error
from tbshim._folder.files import checksum_before, open_to_append, replacing
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.sent_ranges import RecordId, SentRanges, Span

# Format 1 did not record the axes of its rows. With a pass of their own, its events are read again.
_FORMAT_1_PASS = -1
# A thousand entries: few reads, and little memory.
_READ_BYTES = 2**16
# A write takes milliseconds. A disk that needs this long is hanging, and W&B goes on without it.
_WRITE_SECONDS = 2
# Each upload to an object store is one more object. A ledger that is behind is mended from the run.
_UPLOAD_INTERVAL_SECONDS = 60
# Long enough for a store's client to finish its own retries.
_LAST_UPLOAD_SECONDS = 60


@dataclass(slots=True)
class LedgerEntry:
    """One line of the ledger. It describes a row, or something that produced no row.

    An entry without a row has the `_step` of the row before it.
    """

    step: int  # W&B's `_step`
    spans: list[Span]
    points: int
    is_row: bool = True
    training_step: int | None = None  # the row's `global_step`; earlier formats did not record it
    in_pass: int = 0
    axes: dict[str, str] = field(default_factory=dict)  # the x-axes of new series
    overwritten: dict[str, RecordId] = field(default_factory=dict)  # see `SentRanges`
    refused: int = 0  # points that W&B would not take: those of `spans`, or of `refused_in`
    refused_in: int | None = None  # the `_step` of a row that was sent without those points
    # Where it lies in the file, if it was read from there.
    start: int = 0
    end: int = 0

    def to_line(self) -> str:
        """A line starts with the newline, which thus ends a line that a crash has torn."""
        spans = [(span.stream, span.start, span.end, span.points) for span in self.spans]
        marks: dict[str, Any] = {}
        if self.training_step is not None:
            marks["x"] = self.training_step
        if self.axes:
            marks["axes"] = self.axes
        if self.overwritten:
            marks["overwritten"] = self.overwritten
        if self.in_pass:
            marks["pass"] = self.in_pass
        if self.refused:
            marks["refused"] = [self.refused, self.refused_in]
        return "\n" + json.dumps([self.step, self.points, spans, marks])

    @classmethod
    def from_line(cls, line: bytes) -> "LedgerEntry":
        """Raises ValueError or TypeError for a torn line."""
        step, points, spans, *rest = json.loads(line.decode())
        entry = cls(step, [Span(*span) for span in spans], points, in_pass=_FORMAT_1_PASS)
        for marks in rest:
            entry.training_step = marks.get("x")
            entry.in_pass = marks.get("pass", 0)
            entry.axes = marks.get("axes", {})
            entry.refused, entry.refused_in = marks.get("refused", (0, None))
            for name, record in marks.get("overwritten", {}).items():
                entry.overwritten[name] = RecordId(*record)
        # The first parts of a split row have no points either, but also nothing else.
        entry.is_row = not entry.refused and bool(points or not (spans or entry.axes))
        return entry

    def add_to(self, sent: SentRanges) -> None:
        sent.axes.update(self.axes)
        sent.overwritten.update(self.overwritten)
        for span in self.spans:
            sent.add_span(span, self.in_pass)
        sent.total_points += self.points
        sent.refused_points += self.refused
        if self.is_row:
            sent.next_step = self.step + 1
            sent.rows += 1
            sent.last_step = self.training_step


class LedgerReader:
    """Reads a ledger. Several threads may use it at once."""

    def __init__(self, file: IO[bytes] | None) -> None:
        self._file = file

    def entries(self, offset: int = 0) -> Iterator[LedgerEntry]:
        """Yield the entries from an offset on. Torn lines are passed over."""
        for line in paced(self._lines(offset)):
            text = line.rstrip(b"\0")  # a crash can leave NUL bytes in place of the last writes
            try:
                entry = LedgerEntry.from_line(text.lstrip(b"\0"))
            except (ValueError, TypeError):
                pass
            else:
                entry.start = max(0, offset - 1)
                entry.end = offset + len(text)
                yield entry
            offset += len(line) + 1

    def checksum_before(self, offset: int) -> int | None:
        if self._file is None:
            return None
        return checksum_before(self._file, offset)

    def _lines(self, offset: int) -> Iterator[bytes]:
        rest = b""
        while self._file and (block := os.pread(self._file.fileno(), _READ_BYTES, offset)):
            offset += len(block)
            *lines, rest = (rest + block).split(b"\n")
            yield from lines
        yield rest


@contextlib.contextmanager
def reading_ledger(path: Path) -> Iterator[LedgerReader]:
    """Yield a reader of a ledger whose lease this process need not hold. It may not exist."""
    if not path.exists():
        yield LedgerReader(None)
        return
    with path.open("rb") as file:
        yield LedgerReader(file)


class Ledger(LedgerReader):
    """The ledger of a run whose lease this process holds. The constructor may raise OSError."""

    _file: IO[bytes]

    def __init__(self, folder: LogFolder, path: Path, reporter: Reporter) -> None:
        super().__init__(open_to_append(path))
        self._folder = folder
        self._path = path
        self._reporter = reporter
        self._unwritten: list[bytes] = []
        self._writes = DiskQueue("the ledger", reporter.failure)
        self._last_write = self._writes.put()
        self._uploads = DiskQueue("the ledger's upload", ignore_error)
        self._next_upload = 0.0

    def append(self, entries: list[LedgerEntry]) -> None:
        """Write entries. Call it before their rows are sent: an entry can be undone, a row cannot.

        If the disk fails or hangs, the entries are kept and written later.
        """
        self._unwritten.append("".join(entry.to_line() for entry in paced(entries)).encode())
        is_disk_keeping_up = self._last_write.is_set
        self._last_write = self._writes.put(self._write)
        if is_disk_keeping_up:
            self._last_write.wait(_WRITE_SECONDS)

    def flush(self) -> None:
        """Wait until every entry is in the file. Raises OSError if they cannot be written."""
        self._writes.put(self._write).wait()
        if self._unwritten:  # without them, rows would be sent twice
            raise OSError("the ledger cannot be written")

    def replace_from(self, offset: int, entries: Iterable[LedgerEntry]) -> None:
        """Put entries in the place of all from an offset on. They may be read from the ledger.

        A crash in between leaves the ledger short, and the next uploader mends it from the run.
        """
        with tempfile.SpooledTemporaryFile(_READ_BYTES) as spool:
            for entry in entries:
                spool.write(entry.to_line().encode())
            spool.seek(0)
            self._file.truncate(offset)
            while block := spool.read(_READ_BYTES):
                self._unwritten.append(block)
                self.flush()

    def close(self) -> None:
        self._writes.put(self._write)
        if self._writes.put(self._file.close).wait(_WRITE_SECONDS):
            self._uploads.put(self._upload).wait(_LAST_UPLOAD_SECONDS)

    def _write(self) -> None:
        try:
            if self._unwritten and not self._path.exists() and self._path.parent.exists():
                self._write_anew()
            while self._unwritten:
                written = self._file.write(self._unwritten[0])
                self._unwritten[0] = self._unwritten[0][written:]
                if not self._unwritten[0]:
                    del self._unwritten[0]
        except OSError as error:
            self._reporter.failure("cannot record which rows were sent; retrying", error)
        if time.monotonic() > self._next_upload:
            self._next_upload = time.monotonic() + _UPLOAD_INTERVAL_SECONDS
            self._uploads.put(self._upload)

    def _write_anew(self) -> None:
        """The folder has been emptied or moved, and the writer goes on at the old path."""
        self._file.seek(0)
        with replacing(self._path) as copy:
            shutil.copyfileobj(self._file, copy)
        with open_to_append(self._path) as new:  # other threads may be reading the descriptor
            os.dup2(new.fileno(), self._file.fileno(), inheritable=False)

    def _upload(self) -> None:
        self._folder.upload([self._path])
