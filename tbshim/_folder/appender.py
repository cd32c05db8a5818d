"""Appends a writer's batches to its journal and event files, and keeps trying if the disk fails."""

import contextlib
import errno
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from tbshim._base import records
from tbshim._base.counts import DropReason, PointCounts
from tbshim._base.records import Batch, CallKind, Calls, JournalRecord
from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._folder import encoder, formats, journal, moved_files
from tbshim._folder.journal import JournalLine
from tbshim._folder.leases import Lease
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.run_spec import SPEC_TOPICS, RunSpec

# Retrying cannot mend a folder name that the file system refuses.
_BAD_NAME_ERRORS = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST)
# A failed write is cheap, and whoever makes room wants to see the effect.
_RETRY_SECONDS = 0.5


class Write(NamedTuple):
    """What one batch adds to the folder: calls for an event file, a journal record, or both."""

    batch: Batch
    calls: Calls | None
    record: JournalRecord | None

    @property
    def points(self) -> int:
        if self.calls is None or self.calls.kind is CallKind.NEW_FILE:
            return 0
        return len(self.calls.tags)


@dataclass(eq=False)
class _File:
    """A file, and the bytes that have yet to be appended to it."""

    name: str  # relative to the log folder
    unwritten: bytearray
    written_bytes: int = 0
    unwritten_points: int = 0

    @property
    def size(self) -> int:
        return self.written_bytes + len(self.unwritten)


@dataclass(eq=False)
class _Journal(_File):
    """The journal of the writer's current stream."""

    stream: str = ""
    file_numbers: dict[str, int] = field(default_factory=dict)  # of the event files that it names
    spec: RunSpec = field(default_factory=RunSpec)  # to start again from, if it is deleted
    lease: Lease | None = None  # says that the stream is still being written
    # It and its earlier parts, which have been moved with their folder. Each is to get the end.
    parts: list[IO[bytes]] = field(default_factory=list)


@dataclass
class _Volume:
    """A running total of batches. One thread adds to it."""

    points: int = 0
    media_bytes: int = 0

    def add(self, batch: Batch) -> None:
        self.points += max(1, len(batch.tags))
        self.media_bytes += batch.media_bytes


class Appender:
    """The files of one writer. `put` and `flush` only queue work for the disk, and never wait."""

    def __init__(
        self, folder: LogFolder, writer_id: str, suffix: str, flush_secs: float, reporter: Reporter
    ) -> None:
        self.counts = PointCounts()
        self._folder = folder
        self._writer_id = writer_id
        self._suffix = suffix
        self._reporter = reporter
        self._queue = folder.machine.queue("event files", reporter.failure)
        self._publisher = folder.publisher(self.counts, flush_secs, reporter)
        self._event_files: dict[str, _File] = {}  # by sub-folder
        self._journal: _Journal | None = None
        self._dirty: dict[_File, None] = {}  # an ordered set: the files with unwritten bytes
        self._unwritten_batches: list[Batch] = []
        self._accepted = _Volume()
        self._written = _Volume()
        self._has_failed_write = False
        self._is_timer_set = False
        self._ended_journals: list[_Journal] = []  # that still have their leases
        self._queue.put(lambda: moved_files.bring_back(folder))

    @property
    def is_failing(self) -> bool:
        return self._has_failed_write or self._publisher.is_failing

    def put(self, writes: list[Write]) -> None:
        """Queue writes. If too many are waiting for the disk, they are dropped and counted."""
        accepted = []
        for write in writes:
            self.counts.offered += write.points
            is_droppable = write.points or write.batch.end > write.batch.start
            if is_droppable and self._has_no_room_for(write.batch):
                self.counts.drop(DropReason.QUEUE_FULL, write.points)
                self._reporter.once("disk", "the queue for event files is full; points are dropped")
            else:
                self._accepted.add(write.batch)
                accepted.append(write)
        self._queue.put(lambda: self._encode_and_write(accepted))

    def flush(self, done: Flag) -> None:
        """Set `done` once all that was put has been published, or a write of it has failed."""
        self._queue.put(lambda: self._flush(done))

    def _has_no_room_for(self, batch: Batch) -> bool:
        if self._accepted.points - self._written.points >= records.MAX_QUEUED_POINTS:
            return True
        waiting_bytes = self._accepted.media_bytes - self._written.media_bytes
        return batch.media_bytes > 0 and waiting_bytes >= records.MAX_QUEUED_BYTES

    def _encode_and_write(self, writes: list[Write]) -> None:
        self._replace_deleted_files({write.calls.subfolder for write in writes if write.calls})
        for write in writes:
            self._unwritten_batches.append(write.batch)
            if write.calls:
                self._add_events(write, write.calls)
            elif write.record:
                self._add_line(write.batch, write.record)
        self._write_and_publish_if_due()

    def _add_events(self, write: Write, calls: Calls) -> None:
        file = self._event_files.get(calls.subfolder)
        if file is None or calls.kind is CallKind.NEW_FILE:
            name = encoder.new_file_name(self._writer_id, self._suffix)
            name = os.path.normpath(os.path.join(calls.subfolder, name))
            file = _File(name, bytearray(encoder.file_header()))
            self._event_files[calls.subfolder] = file
        start = file.size
        file.unwritten += encoder.encode(calls)
        file.unwritten_points += write.points
        self._dirty[file] = None
        if write.record:
            place = {"file": self._number_of(file, write.batch), "start": start, "end": file.size}
            self._add_line(write.batch, JournalRecord("events", place | write.record.data))

    def _number_of(self, file: _File, batch: Batch) -> int:
        """Return the number by which the journal knows an event file; give it one if need be."""
        numbers = self._journal_of(batch.stream).file_numbers
        if file.name not in numbers:
            numbers[file.name] = len(numbers)
            naming = JournalRecord("file", {"file": numbers[file.name], "name": file.name})
            self._add_line(batch, naming)
        return numbers[file.name]

    def _add_line(self, batch: Batch, record: JournalRecord) -> None:
        file = self._journal_of(batch.stream)
        file.unwritten += JournalLine(record, batch.start, batch.time).to_bytes()
        self._dirty[file] = None
        if record.topic in SPEC_TOPICS:
            file.spec.apply(record)
        if record.topic == "end":
            self._ended_journals.append(file)

    def _journal_of(self, stream: str) -> _Journal:
        if self._journal is None or self._journal.stream != stream:
            name = formats.journal_path("", stream).name
            self._journal = _Journal(name, bytearray(journal.HEADER), stream=stream)
        return self._journal

    def _replace_deleted_files(self, subfolders: set[str]) -> None:
        for subfolder in subfolders & self._event_files.keys():
            if self._report_if_deleted(self._event_files[subfolder]):
                del self._event_files[subfolder]
        file = self._journal
        if file and self._report_if_deleted(file):
            lines = [JournalLine(record, 0, 0).to_bytes() for record in file.spec.as_records()]
            file.unwritten = bytearray().join([journal.HEADER, *lines])
            file.written_bytes = 0
            file.file_numbers = {}

    def _report_if_deleted(self, file: _File) -> bool:
        path = self._path_of(file)
        if not file.written_bytes or file in self._dirty or os.path.exists(path):
            return False
        self._reporter.once(
            "deleted", f"{path} was deleted or moved; later points go to a new file"
        )
        return True

    def _flush(self, done: Flag) -> None:
        self._write_all()
        if self._dirty:
            done.set()
        else:
            self._publish(done)
        self._set_timer()

    def _write_and_publish_if_due(self) -> None:
        self._write_all()
        wait = self._publisher.seconds_until_due()
        if wait is not None and wait <= 0 and not self._dirty:
            self._publish(Flag())
        self._set_timer()

    def _publish(self, done: Flag) -> None:
        are_files_final = self._publisher.publish(done)
        if are_files_final:
            self._event_files = {}

    def _set_timer(self) -> None:
        """Come back, unasked, while anything has yet to be written or published."""
        has_work_left = self._dirty or self._publisher.seconds_until_due() is not None
        if has_work_left and not self._is_timer_set:
            self._is_timer_set = True
            self._queue.put_later(_RETRY_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._is_timer_set = False
        self._write_and_publish_if_due()

    def _write_all(self) -> None:
        # Journals first: then every event that a kill leaves behind has its line.
        for file in sorted(self._dirty, key=lambda file: not isinstance(file, _Journal)):
            if self._write_or_give_up(file):
                file.unwritten = bytearray()
                file.unwritten_points = 0
                del self._dirty[file]
        self._has_failed_write = bool(self._dirty)
        while self._unwritten_batches and not self._dirty:
            batch = self._unwritten_batches.pop()
            batch.is_on_disk = True
            self._written.add(batch)
        while self._ended_journals and not self._dirty:
            _let_go(self._ended_journals.pop())

    def _write_or_give_up(self, file: _File) -> bool:
        """Return False if the write has failed and is worth trying again."""
        path = self._path_of(file)
        try:
            self._append(file, path)
            self._publisher.add(path, file.unwritten_points)
            file.written_bytes = file.size
        except formats.NewerFormat as error:
            self._reporter.once("format", f"only event files are written: {error}")
        except Exception as error:
            problem = f"cannot write events in {path.parent}"
            if not (
                isinstance(error, ValueError) or getattr(error, "errno", 0) in _BAD_NAME_ERRORS
            ):
                self._reporter.failure(f"{problem}; retrying", error)
                return False
            self._reporter.failure(problem, error)
            self.counts.drop(DropReason.BAD_FILE_NAME, file.unwritten_points)
        return True

    def _append(self, file: _File, path: Path) -> None:
        if not file.written_bytes:
            os.makedirs(path.parent, exist_ok=True)
        if isinstance(file, _Journal) and file.lease is None:
            formats.check_format(path.parent)
            # This puts the folder's streams in order, whatever their machines' clocks say.
            place = JournalRecord("settings", {"earlier": len(formats.streams_in(path.parent))})
            file.lease = Lease(self._folder, formats.stream_lease_path(path), can_take=False)
            after_header = len(journal.HEADER)
            file.unwritten[after_header:after_header] = JournalLine(place, 0, 0).to_bytes()
        self._folder.machine.append(path, file.written_bytes, file.unwritten)
        if isinstance(file, _Journal) and not file.written_bytes:
            file.parts.append(path.open("ab", buffering=0))

    def _path_of(self, file: _File) -> Path:
        return self._folder.path / file.name


def _let_go(ended: _Journal) -> None:
    """Call it once the events are written too, since readers then take the stream for whole."""
    line = JournalLine(JournalRecord("end", ended.spec.end), 0, 0).to_bytes()
    for part in ended.parts:
        with part, contextlib.suppress(OSError):
            if part is not ended.parts[-1]:
                part.write(line)
    if ended.lease:
        ended.lease.release()
