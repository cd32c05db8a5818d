"""The ledger: a file that records which positions of which streams went into which W&B row.

An entry is written before its row is sent. After a crash, the ledger is truncated at the first
row that the server does not have. The positions that it then no longer covers are what is missing.
"""

import contextlib
import json
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from tbshim._base.pace import paced
from tbshim._base.reporter import Reporter
from tbshim._folder.disk import DiskQueue, ignore_error
from tbshim._folder.files import open_to_append
from tbshim._folder.log_folder import LogFolder
from tbshim._upload.sent_ranges import RecordId, SentRanges, Span

# Format 1 did not record the axes of its rows. With a pass of their own, its events are read again.
_FORMAT_1_PASS = -1
# A write takes milliseconds. A disk that needs this long is hanging, and W&B goes on without it.
_WRITE_SECONDS = 2
# Each upload to an object store is one more object. A ledger that is behind is mended from the run.
_UPLOAD_INTERVAL_SECONDS = 60
# Long enough for a store's client to finish its own retries.
_LAST_UPLOAD_SECONDS = 60


@dataclass(slots=True)
class LedgerEntry:
    """One line of the ledger. It describes a row, or positions that produced no row.

    An entry without a row has the step of the row before it, so it is discarded if that row never
    arrived.
    """

    step: int  # W&B's `_step`
    spans: list[Span]
    points: int
    in_pass: int = 0
    axes: dict[str, str] = field(default_factory=dict)  # the x-axes of new series
    overwritten: dict[str, RecordId] = field(default_factory=dict)  # see `SentRanges`

    def to_json(self) -> str:
        spans = [(span.stream, span.start, span.end, span.points) for span in self.spans]
        marks: dict[str, Any] = {}
        if self.axes:
            marks["axes"] = self.axes
        if self.overwritten:
            marks["overwritten"] = self.overwritten
        if self.in_pass:
            marks["pass"] = self.in_pass
        return json.dumps([self.step, self.points, spans, marks])

    @classmethod
    def from_json(cls, text: str) -> "LedgerEntry":
        """Raises ValueError or TypeError for a torn line."""
        step, points, spans, *rest = json.loads(text)
        entry = cls(step, [Span(*span) for span in spans], points, _FORMAT_1_PASS)
        for marks in rest:
            entry.in_pass = marks.get("pass", 0)
            entry.axes = marks.get("axes", {})
            for name, record in marks.get("overwritten", {}).items():
                entry.overwritten[name] = RecordId(*record)
        return entry

    def add_to(self, sent: SentRanges) -> None:
        sent.axes.update(self.axes)
        sent.overwritten.update(self.overwritten)
        for span in self.spans:
            sent.add_span(span, self.in_pass)
        sent.next_step = self.step + 1
        sent.total_points += self.points


class LedgerPrefix(NamedTuple):
    """The first entries of a ledger."""

    sent: SentRanges
    end: int | None  # the offset of the first entry that is left out; None if there is none


def read_ledger(path: Path, current_pass: int, below_step: float) -> SentRanges:
    """Add up the entries below a step, in a ledger whose lease this process does not hold."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return _read_prefix(file, current_pass, below_step).sent
    return SentRanges(current_pass)


def _read_prefix(
    file: IO[bytes],
    current_pass: int,
    below_step: float = math.inf,
    stream_ends: Mapping[str, int] | None = None,
) -> LedgerPrefix:
    sent = SentRanges(current_pass)
    for offset, entry in _read_entries(file):
        if max(entry.step, 0) >= below_step or (stream_ends and _goes_past(entry, stream_ends)):
            return LedgerPrefix(sent, offset)
        entry.add_to(sent)
    return LedgerPrefix(sent, None)


def _goes_past(entry: LedgerEntry, stream_ends: Mapping[str, int]) -> bool:
    return any(span.end > stream_ends.get(span.stream, span.end) for span in entry.spans)


def _read_entries(file: IO[bytes]) -> Iterator[tuple[int, LedgerEntry]]:
    """Yield each entry with its offset. Lines torn by a kill or a full disk are passed over."""
    offset = file.seek(0)
    with open(file.fileno(), "rb", closefd=False) as lines:  # the file itself has no buffer
        for line in paced(lines):
            try:
                entry = LedgerEntry.from_json(line.strip(b"\0\n").decode())
            except (ValueError, TypeError):
                pass
            else:
                yield offset, entry
            offset += len(line)


class Ledger:
    """The ledger of a run whose lease this process holds. The constructor may raise OSError."""

    def __init__(self, folder: LogFolder, path: Path, reporter: Reporter) -> None:
        self._folder = folder
        self._path = path
        self._file = open_to_append(path)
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
        # Each line starts with the newline, which thus ends a line that a crash has torn.
        self._unwritten.append("".join(f"\n{e.to_json()}" for e in paced(entries)).encode())
        is_disk_keeping_up = self._last_write.is_set
        self._last_write = self._writes.put(self._write)
        if is_disk_keeping_up:
            self._last_write.wait(_WRITE_SECONDS)

    def read(
        self,
        current_pass: int,
        below_step: float = math.inf,
        stream_ends: Mapping[str, int] | None = None,
    ) -> LedgerPrefix:
        """Add up the entries, up to the first whose step is not below `below_step`.

        It also stops at an entry that goes past the end that `stream_ends` gives for a stream.
        Raises OSError if there are entries that cannot be written.
        """
        self._writes.put(self._write).wait()
        if self._unwritten:  # without them, rows would be sent twice
            raise OSError("the ledger cannot be written")
        return _read_prefix(self._file, current_pass, below_step, stream_ends)

    def truncate(self, prefix: LedgerPrefix) -> None:
        """Remove the entries after a prefix."""
        if prefix.end is not None:
            self._file.truncate(prefix.end)

    def close(self) -> None:
        self._writes.put(self._write)
        if self._writes.put(self._file.close).wait(_WRITE_SECONDS):
            self._uploads.put(self._upload).wait(_LAST_UPLOAD_SECONDS)

    def _write(self) -> None:
        try:
            while self._unwritten:
                written = self._file.write(self._unwritten[0])
                self._unwritten[0] = self._unwritten[0][written:]
                if not self._unwritten[0]:
                    del self._unwritten[0]
        except OSError as error:
            self._reporter.failure("cannot write the ledger; retrying", error)
        if time.monotonic() > self._next_upload:
            self._next_upload = time.monotonic() + _UPLOAD_INTERVAL_SECONDS
            self._uploads.put(self._upload)

    def _upload(self) -> None:
        self._folder.upload([self._path])
