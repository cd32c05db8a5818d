"""Appends a writer's batches to its journal and event files, and retries if the disk fails."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from tbshim._base import records
from tbshim._base.plain_data import plain_config
from tbshim._base.records import CallKind, Calls, FileCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._folder import event_encoding, event_files, formats, journal_file, state_file
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import Batch
from tbshim._folder.journal_file import JournalLine
from tbshim._folder.leases import StreamLease
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import OpenFolders, create_shared, has_room

# A failed write is cheap, and a user who frees disk space wants to see the effect.
_RETRY_SECONDS = 0.5
# A file in a sub-folder is given up after this many, if the log folder itself can be written.
_MAX_FAILURES = 20
# The user's `rm -rf` would fail if files came back before it has finished.
_REMOVAL_SECONDS = 0.25
_QUEUE_FULL = "the log folder's disk is stuck, so points are dropped; check that disk"


class Write(NamedTuple):
    """What one batch adds to the folder: calls for an event file, a journal record, or both."""

    batch: Batch  # with positions and a time, and without points
    calls: Calls | None
    record: kinds.JournalRecord | None
    wandb_points: int = 0

    @property
    def points(self) -> int:
        """The number of points for the event file."""
        calls = self.calls
        return len(calls.tags) if calls and calls.kind is not CallKind.NEW_FILE else 0


@dataclass(eq=False)
class _File:
    """A file, and the bytes that have yet to be appended to it."""

    name: str  # relative to the log folder
    unwritten: bytearray = field(default_factory=bytearray)
    written_bytes: int = 0
    unwritten_points: int = 0
    failures: int = 0  # in a row
    fallback_path: Path | None = None  # for a part of a journal that is in the private folder

    @property
    def size(self) -> int:
        return self.written_bytes + len(self.unwritten)


@dataclass(eq=False)
class _Journal(_File):
    """The journal of a stream. Each time that it is deleted or moved, another part is started."""

    stream: str = ""
    file_numbers: dict[str, int] = field(default_factory=dict)  # of the event files that it names
    spec: kinds.RunSpec = field(default_factory=kinds.RunSpec)  # a new part starts with this
    lease: StreamLease | None = None
    part: int = 0
    folders: OpenFolders = field(default_factory=OpenFolders)  # of all the parts


class Appender:
    """Writes the files of one writer. Its public methods only queue work for the disk.

    Only a call for an event file creates the log folder, and with it all other files that the
    writer and its uploader need. While the folder is gone, the journal continues in the
    `private_folder`, which no other user can read. If the writer `is_private`, its journal and
    event files are always there. Without an uploader, the private folder is not used.
    """

    def __init__(
        self,
        folder: LogFolder,
        writer_id: str,
        suffix: str,
        flush_secs: float,
        reporter: Reporter,
        is_private: bool = False,
        has_uploader: bool = True,
    ) -> None:
        self.private_folder = Path(tempfile.gettempdir(), f"tbshim-{writer_id}")
        self.folder = LogFolder(self.private_folder, folder.machine) if is_private else folder
        self.is_private = is_private
        self.counts = FileCounts()
        self._log_folder = folder
        self._writer_id = writer_id
        self._writer_file = formats.writer_file(self.folder.path, writer_id)
        self._suffix = suffix
        self._reporter = reporter
        self._has_uploader = has_uploader
        self._has_created_files = False
        self._is_folder_gone = False
        self.disk_queue = folder.machine.queue("event files", reporter.failure)
        self._publisher = self.folder.publisher(self.counts, flush_secs, reporter)
        self._event_files: dict[str, _File] = {}  # by sub-folder
        self._wandb_only_file: _File | None = None  # gets the events of unwritable sub-folders
        self._journal: _Journal | None = None
        self._dirty: dict[_File, None] = {}  # an ordered set: the files with unwritten bytes
        self.unwritten: deque[Write] = deque()
        self._encoded_writes = 0  # how many of those have their bytes in `_dirty`
        # Running totals. Each has one thread that adds to it, so they need no lock.
        self._points_queued = self._media_bytes_queued = 0
        self._points_written = self._media_bytes_written = 0
        self._progress_at = 0.0
        self._when_written: list[Flag] = []
        self._is_timer_set = False
        self._ended_journals: list[_Journal] = []  # that still have their leases

    @property
    def is_failing(self) -> bool:
        return any(file.failures for file in list(self._dirty)) or self._publisher.is_failing

    def seconds_stuck(self) -> float:
        """Return for how long writes have been waiting without any progress."""
        return self.folder.machine.uptime() - self._progress_at if self.unwritten else 0

    def is_behind(self) -> bool:
        """Return whether more writes should wait: the queue is full, and the disk is working."""
        return self._is_full(with_media=True) and self.seconds_stuck() < records.STUCK_SECONDS

    def put(self, writes: list[Write]) -> list[Write]:
        """Queue writes. Return those that were dropped because too many wait for a stuck disk."""
        is_stuck = self.seconds_stuck() >= records.STUCK_SECONDS
        accepted = []
        dropped = []
        for write in writes:
            self.counts.offered += write.points
            is_droppable = write.points or write.batch.end > write.batch.start
            if is_stuck and is_droppable and self._is_full(write.batch.media_bytes > 0):
                dropped.append(write)
                self.counts.overflowed += write.points
                self._reporter.warn_once("disk", _QUEUE_FULL)
            else:
                accepted.append(write)
                self._points_queued += max(1, write.points)
                self._media_bytes_queued += write.batch.media_bytes
        if not self.unwritten:
            self._progress_at = self.folder.machine.uptime()
        self.unwritten += accepted
        self.disk_queue.put(lambda: self._encode_and_write(accepted))
        return dropped

    def flush(self, done: Flag) -> None:
        """Set `done` once all the queued writes are published, or one of them has failed."""
        self.disk_queue.put(lambda: self._write_and_publish(flushed=done))

    def when_written(self, done: Flag) -> None:
        """Set `done` once all the queued writes are in the local files, however long that takes."""
        self.disk_queue.put(lambda: self._when_written.append(done))
        self.disk_queue.put(self._write_and_publish)

    def remove_private_folder(self) -> None:
        """Remove the private folder, unless a stream is open. Call it on the `disk_queue`."""
        if self._journal is None or self._journal.spec.end:
            shutil.rmtree(self.private_folder, ignore_errors=True)
            if self.is_private:
                self._event_files = {}
                self._has_created_files = False

    def journal_path(self) -> Path | None:
        """Return the path of the journal's latest part. Call it on the `disk_queue`."""
        return self._path_of(self._journal) if self._journal else None

    def _is_full(self, with_media: bool) -> bool:
        if self._points_queued - self._points_written >= records.MAX_QUEUED_POINTS:
            return True
        waiting_bytes = self._media_bytes_queued - self._media_bytes_written
        return with_media and waiting_bytes >= records.MAX_QUEUED_BYTES

    def _encode_and_write(self, writes: list[Write]) -> None:
        """Turn writes into bytes for their files, and append those."""
        self._encoded_writes += len(writes)
        subfolders = {write.calls.subfolder for write in writes if write.calls}
        self._is_folder_gone = self._has_created_files and not self._writer_file.exists()
        if subfolders and self._is_folder_gone:
            self.folder.machine.wait(Flag(), _REMOVAL_SECONDS)
            self._is_folder_gone = self._has_created_files = False
        if writes:
            self._restart_journal_if_moved()
        for file in [self._event_files[key] for key in subfolders & self._event_files.keys()]:
            if file not in self._dirty and self._is_missing(file):
                problem = f"{self._path_of(file)} was deleted or moved"
                self._reporter.warn_once("deleted", f"{problem}; later points go to a new file")
                self._give_up(file)
        unwritable: set[str] = set()
        for write in writes:
            if write.calls:
                self._add_events(write, write.calls, unwritable)
            elif write.record:
                self._add_line(write.batch, write.record)
            if isinstance(write.record, kinds.Settings) and "has_run" in write.record.values:
                self._add_lightning_hparams(write.batch)
        self._write_and_publish()

    def _add_lightning_hparams(self, batch: Batch) -> None:
        """Journal the settings in Lightning's `hparams.yaml`, unless an earlier job wrote it."""
        path = self.folder.path / "hparams.yaml"
        with contextlib.suppress(OSError, ValueError):
            written_at = path.stat().st_mtime_ns  # Lightning never replaces the file
            files = self.folder.path.glob("*tfevents*")
            earlier = [f for f in files if event_files.writer_of_file(f.name) != self._writer_id]
            if all(file.stat().st_mtime_ns < written_at for file in earlier):
                from tbshim._settings.settings_file import read_hparams  # few folders need YAML

                hparams = plain_config(read_hparams(path), self._reporter)
                self._add_line(batch, kinds.Arguments(hparams))

    def _add_events(self, write: Write, calls: Calls, unwritable: set[str]) -> None:
        """Encode calls and their journal line. `unwritable` collects sub-folders not to retry."""
        failed_subfolder = ""
        if calls.subfolder not in unwritable and (file := self._event_file_for(calls)):
            file.unwritten_points += write.points
        else:
            unwritable.add(failed_subfolder := calls.subfolder)
            self.counts.unwritable += write.points
            if self._wandb_only_file is None:
                self._wandb_only_file = _File(event_files.new_wandb_only_file_name(self._writer_id))
            file = self._wandb_only_file
        start = file.size
        file.unwritten += event_files.frame(*event_encoding.serialised_events(calls))
        self._dirty[file] = None
        if isinstance(write.record, kinds.Events):
            numbers = self._journal_of(write.batch.stream).file_numbers
            if file.name not in numbers:
                numbers[file.name] = len(numbers)
                self._add_line(write.batch, kinds.EventFile(numbers[file.name], file.name))
            location = {"file": numbers[file.name], "start": start, "end": file.size}
            events = msgspec.structs.replace(write.record, **location, subfolder=failed_subfolder)
            self._add_line(write.batch, events)

    def _event_file_for(self, calls: Calls) -> _File | None:
        """Return the calls' event file; None if only their sub-folder cannot be written."""
        if calls.subfolder in self._event_files and calls.kind is not CallKind.NEW_FILE:
            return self._event_files[calls.subfolder]
        name = event_files.new_file_name(self._writer_id, self._suffix)
        name = os.path.normpath(os.path.join(calls.subfolder, name))
        file = _File(name, bytearray(event_encoding.file_header()))
        if calls.subfolder:
            try:
                self._write(file)
            except (OSError, ValueError) as error:
                if self._wandb_only_file or self._can_write_in_folder():
                    self._report(file, "TensorBoard will lack them; check its name and mode", error)
                    return None
        self._event_files[calls.subfolder] = file
        return file

    def _add_line(self, batch: Batch, record: kinds.JournalRecord) -> None:
        journal = self._journal_of(batch.stream)
        journal.unwritten += JournalLine(record, batch.start, batch.time).to_bytes()
        self._dirty[journal] = None
        if isinstance(record, kinds.SpecRecord):
            journal.spec.apply(record)
        if isinstance(record, kinds.End):
            self._ended_journals.append(journal)

    def _journal_of(self, stream: str) -> _Journal:
        if self._journal is None or self._journal.stream != stream:
            self._journal = _Journal(formats.journal_path("", stream).name, stream=stream)
            self._start_part(self._journal)
        return self._journal

    def _start_part(self, journal: _Journal) -> None:
        """Start a journal's file, with all that the stream has said about its run so far."""
        fallback_path = self.private_folder / str(journal.part) / journal.name
        journal.fallback_path = fallback_path if self._is_folder_gone else None
        journal.unwritten = bytearray(journal_file.HEADER + _encode(journal.spec.as_records()))
        journal.written_bytes = 0
        journal.file_numbers = {}

    def _restart_journal_if_moved(self) -> None:
        """Start another part of the journal if its file is gone, or the log folder is back."""
        journal = self._journal
        if journal is None or journal in self._dirty:
            return
        if (journal.fallback_path and not self._is_folder_gone) or self._is_missing(journal):
            journal.part += 1
            journal.spec.apply(kinds.Settings({"part": journal.part}))
            self._start_part(journal)
            self._wandb_only_file = None

    def _is_missing(self, file: _File) -> bool:
        return file.written_bytes > 0 and not os.path.exists(self._path_of(file))

    def _give_up(self, file: _File) -> None:
        """Write no more to an event file, and tell the journal's readers not to wait for it."""
        self.counts.unwritable += file.unwritten_points
        self._dirty.pop(file, None)
        self._event_files = {key: f for key, f in self._event_files.items() if f is not file}
        if self._journal and file.name in self._journal.file_numbers:
            number = self._journal.file_numbers[file.name]
            record = kinds.EventFile(number, file.name, is_given_up=True)
            self._add_line(Batch(self._journal.stream, 0, 0, time=0), record)

    def _write_and_publish(self, flushed: Flag | None = None) -> None:
        """Write all pending bytes, and publish them if that is due or this is a flush.

        A timer calls this again for as long as anything is left to write or publish.
        """
        # Journals first: then every event that a kill leaves behind has its line.
        for file in sorted(self._dirty, key=lambda file: not isinstance(file, _Journal)):
            self._try_to_write(file)
        if not self._dirty:
            self._on_all_written()
            wait = self._publisher.seconds_until_due()
            is_due = flushed or (wait is not None and wait <= 0)
            if is_due and self._publisher.publish(flushed or Flag()):
                self._event_files = {}
                self._wandb_only_file = None
        elif flushed:
            flushed.set()
        has_work_left = self._dirty or self._publisher.seconds_until_due() is not None
        if has_work_left and not self._is_timer_set:
            self._is_timer_set = True
            self.disk_queue.put_later(_RETRY_SECONDS, self._on_timer)

    def _on_timer(self) -> None:
        self._is_timer_set = False
        self._write_and_publish()

    def _on_all_written(self) -> None:
        """Remove the written batches from the queue, and tell those who wait for them."""
        for _ in range(self._encoded_writes):
            self._progress_at = self.folder.machine.uptime()
            write = self.unwritten.popleft()
            self._points_written += max(1, write.points)
            self._media_bytes_written += write.batch.media_bytes
        self._encoded_writes = 0
        while self._ended_journals:  # only now, since readers then consider the stream complete
            self._close_journal(self._ended_journals.pop())
        while self._when_written:
            self._when_written.pop().set()

    def _try_to_write(self, file: _File) -> None:
        """Append a file's pending bytes. After an error they stay pending, or are given up."""
        try:
            self._write(file)
        except formats.NewerFormat as error:
            self._reporter.warn_once("format", f"only event files are written: {error}")
            file.unwritten = bytearray()
        except (OSError, ValueError) as error:
            had_folder = file.written_bytes or self._has_created_files
            if isinstance(error, FileNotFoundError) and had_folder:
                self._on_deleted(file)
                return
            file.failures += 1
            self._report(file, "retrying; check its free space and permissions", error)
            if file.failures >= _MAX_FAILURES and "/" in file.name and self._can_write_in_folder():
                self._give_up(file)
            return
        del self._dirty[file]

    def _report(self, file: _File, advice: str, error: Exception) -> None:
        folder = self._path_of(file).parent
        self._reporter.failure(f"cannot write events in {folder} ({advice})", error)

    def _on_deleted(self, file: _File) -> None:
        """Drop the pending bytes of a file that was deleted just before they were to be written."""
        if isinstance(file, _Journal):
            del self._dirty[file]
            file.written_bytes = file.size  # the next write finds it missing, and starts a new part
            file.unwritten = bytearray()
            if file.spec.end:
                self.disk_queue.put(lambda: self._write_end_again(file))
        else:
            self._give_up(file)
            self.disk_queue.put(self._write_and_publish)

    def _write_end_again(self, journal: _Journal) -> None:
        """Write a deleted journal's end to the private folder, where the uploader finds it."""
        self._is_folder_gone = True
        if journal is self._journal and not journal.fallback_path:
            self._restart_journal_if_moved()
            self._dirty[journal] = None
            self._write_and_publish()

    def _write(self, file: _File) -> None:
        """Append a file's pending bytes, and create what is needed for that. Raises OSError."""
        path = self._path_of(file)
        if not file.fallback_path:
            if not file.written_bytes:
                self._make_folder(path.parent)
            if isinstance(file, _Journal):
                self._prepare_journal(file)
            self.folder.machine.append(path, file.written_bytes, file.unwritten)
            self._publisher.add(path, file.unwritten_points)
            file.written_bytes = file.size
        elif self._has_uploader:
            self.private_folder.mkdir(0o700, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
            self.folder.machine.append(path, file.written_bytes, file.unwritten)
            file.written_bytes = file.size
        file.unwritten = bytearray()
        file.unwritten_points = file.failures = 0

    def _prepare_journal(self, journal: _Journal) -> None:
        """Take a stream's lease before its first line, and before a line that follows its end."""
        folder = self.folder.path
        if not journal.written_bytes:
            formats.check_format(folder)
        if journal.lease is None and not (journal.written_bytes or journal.part):
            start = len(journal_file.HEADER)
            journal.unwritten[start:start] = _encode(journal_file.first_records(folder))
        if journal.lease is None or not journal.written_bytes:
            journal.folders.keep_open(folder)
            if journal.lease is None:
                journal.lease = StreamLease(self.folder, journal.stream, journal.folders)
            journal.lease.write()

    def _close_journal(self, journal: _Journal) -> None:
        """Append the stream's end to the parts that have been moved away, and release the lease."""
        latest = self._path_of(journal)
        for part in journal.folders.locations_of(self.folder.path / journal.name):
            with contextlib.suppress(OSError):  # the part may be gone
                if (end := journal.spec.end) and not (latest.exists() and part.samefile(latest)):
                    self.folder.machine.append(part, part.stat().st_size, _encode([end]))
        if journal.lease:
            journal.lease.release()
        journal.lease = None
        journal.folders.close()

    def _create_files(self) -> None:
        """Create the log folder, and the files that are only changed in place from now on."""
        self.folder.prepare()
        os.makedirs(self.folder.path, 0o700 if self.is_private else 0o777, exist_ok=True)
        with contextlib.suppress(formats.NewerFormat):  # writing the journal reports this
            formats.check_format(self.folder.path)
            create_shared(self._writer_file)
            try:
                if self._has_uploader:
                    self._create_files_for_uploader(self._log_folder)
            except OSError:
                if not self.is_private:  # else the uploader keeps its state outside the folder
                    raise
            self._has_created_files = True

    def _create_files_for_uploader(self, folder: LogFolder) -> None:
        folder.prepare()
        folder.path.mkdir(parents=True, exist_ok=True)
        state_file.create_files(folder.path)
        create_shared(folder.path / formats.UPLOADER_LOG)
        create_shared(formats.writer_file(folder.path, self._writer_id))
        if self.is_private:
            state_file.create_files(self.private_folder)

    def _make_folder(self, folder: Path) -> None:
        """Create the log folder or a sub-folder, which inherits the group's write permission."""
        root = self.folder.path
        if not self._has_created_files:
            self._create_files()
        for path in reversed([folder, *folder.parents]):
            if root in path.parents and not path.is_dir():
                path.mkdir(exist_ok=True)
                with contextlib.suppress(OSError):  # not every file system has modes
                    path.chmod(path.stat().st_mode | root.stat().st_mode & stat.S_IWGRP)

    def _can_write_in_folder(self) -> bool:
        with contextlib.suppress(OSError):
            self._make_folder(self.folder.path)
            return has_room(self.folder.path)
        return False

    def _path_of(self, file: _File) -> Path:
        return file.fallback_path or self.folder.path / file.name


def _encode(spec_records: list[kinds.SpecRecord]) -> bytes:
    return b"".join(JournalLine(record, 0, 0).to_bytes() for record in spec_records)
