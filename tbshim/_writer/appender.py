"""Appends a writer's batches to its journal and event files, and keeps trying if the disk fails."""

import contextlib
import os
import shutil
import stat
import tempfile
from collections import deque
from collections.abc import Callable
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
from tbshim._folder.batches import Batch
from tbshim._folder.journal_file import JournalLine
from tbshim._folder.leases import StreamLease
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import OpenFolders, create_shared, has_room
from tbshim._folder.record_kinds import (
    Arguments,
    End,
    EventFile,
    Events,
    JournalRecord,
    RunSpec,
    Settings,
    SpecRecord,
)

# A failed write is cheap, and whoever makes room wants to see the effect.
_RETRY_SECONDS = 0.5
# For a file in a sub-folder, while the log folder itself can be written. A stray error has passed.
_MAX_FAILURES = 20
_REMOVAL_SECONDS = 0.25


class Write(NamedTuple):
    """What one batch adds to the folder: calls for an event file, a journal record, or both."""

    batch: Batch
    calls: Calls | None
    record: JournalRecord | None
    wandb_points: int = 0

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
    failures: int = 0  # in a row

    @property
    def size(self) -> int:
        return self.written_bytes + len(self.unwritten)


@dataclass(eq=False)
class _Journal(_File):
    """The journal of the writer's current stream."""

    stream: str = ""
    file_numbers: dict[str, int] = field(default_factory=dict)  # of the event files that it names
    spec: RunSpec = field(default_factory=RunSpec)  # to start again from, if it is deleted
    lease: StreamLease | None = None  # says that the stream is still being written
    part: int = 0  # how often it has been begun anew
    is_diverted: bool = False  # this part is in the private folder
    places: OpenFolders = field(default_factory=OpenFolders)  # of the parts, which all get the end


@dataclass
class _Volume:
    """A running total of batches. One thread adds to it."""

    points: int = 0
    media_bytes: int = 0

    def add(self, batch: Batch) -> None:
        self.points += max(1, len(batch.tags))
        self.media_bytes += batch.media_bytes


class Appender:
    """The files of one writer. Its methods only queue work for the disk, and never wait.

    Only a call for an event file creates the log folder, and with it all other files that the
    writer and its uploader need. While the folder is gone, the journal goes on in the
    `private_folder`, which no other user can read. If the writer `is_private`, all but those other
    files are there. Without an uploader, it has no use for either.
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
        self._log_folder = folder
        self._has_uploader = has_uploader
        self._has_created_files = False
        self._is_folder_gone = False
        self.counts = FileCounts()
        self._writer_id = writer_id
        self._suffix = suffix
        self._reporter = reporter
        self.is_private = is_private
        self._queue = folder.machine.queue("event files", reporter.failure)
        self._publisher = self.folder.publisher(self.counts, flush_secs, reporter)
        self._event_files: dict[str, _File] = {}  # by sub-folder
        self._wandb_only_file: _File | None = None  # takes the events of unwritable sub-folders
        self._journal: _Journal | None = None
        self._dirty: dict[_File, None] = {}  # an ordered set: the files with unwritten bytes
        self._unwritten: deque[Write] = deque()  # all that were accepted
        self._encoded = 0  # how many of those are in `_dirty`
        self._accepted = _Volume()
        self._written = _Volume()
        self._progress_at = 0.0
        self._when_written: list[Flag] = []
        self._is_timer_set = False
        self._ended_journals: list[_Journal] = []  # that still have their leases

    @property
    def is_failing(self) -> bool:
        return any(file.failures for file in list(self._dirty)) or self._publisher.is_failing

    def seconds_stuck(self) -> float:
        """Return for how long writes have been waiting, with none of them done."""
        return self.folder.machine.uptime() - self._progress_at if self._unwritten else 0

    def is_behind(self) -> bool:
        """Return whether more writes should wait: the queue is full, and the disk is at work."""
        return self._is_full(with_media=True) and not self._is_stuck()

    def unwritten(self) -> list[Write]:
        return list(self._unwritten.copy())

    def put(self, writes: list[Write]) -> list[Write]:
        """Queue writes. Return those that were dropped, since too many wait for a stuck disk."""
        is_stuck = self._is_stuck()
        accepted = []
        dropped = []
        for write in writes:
            self.counts.offered += write.points
            is_droppable = write.points or write.batch.end > write.batch.start
            if is_stuck and is_droppable and self._is_full(write.batch.media_bytes > 0):
                dropped.append(write)
                self.counts.overflowed += write.points
                self._reporter.warn_once(
                    "disk", "the queue for event files is full; points are dropped"
                )
            else:
                self._accepted.add(write.batch)
                accepted.append(write)
        if not self._unwritten:
            self._progress_at = self.folder.machine.uptime()
        self._unwritten += accepted
        self._queue.put(lambda: self._encode_and_write(accepted))
        return dropped

    def flush(self, done: Flag) -> None:
        """Set `done` once all that was put has been published, or a write of it has failed."""
        self._queue.put(lambda: self._flush(done))

    def when_written(self, done: Flag) -> None:
        """Set `done` once all that was put is in the local files, however long that takes."""

        def add() -> None:
            self._when_written.append(done)
            self._write_and_publish_if_due()

        self._queue.put(add)

    def after_writes(self, task: Callable[[], object], done: Flag) -> None:
        """Run a task that touches the disk, and then set `done`."""
        self._queue.put(task, done)

    def remove_private_folder(self) -> None:
        """For `after_writes`: remove it, unless a stream is being written."""
        if self._journal is None or self._journal.spec.end:
            shutil.rmtree(self.private_folder, ignore_errors=True)
            if self.is_private:
                self._event_files = {}
                self._has_created_files = False

    def journal_path(self) -> Path | None:
        """For `after_writes`: return where the latest part of the journal is."""
        return self._path_of(self._journal) if self._journal else None

    def _is_stuck(self) -> bool:
        return self.seconds_stuck() >= records.STUCK_SECONDS

    def _is_full(self, with_media: bool) -> bool:
        if self._accepted.points - self._written.points >= records.MAX_QUEUED_POINTS:
            return True
        waiting_bytes = self._accepted.media_bytes - self._written.media_bytes
        return with_media and waiting_bytes >= records.MAX_QUEUED_BYTES

    def _encode_and_write(self, writes: list[Write]) -> None:
        self._encoded += len(writes)
        subfolders = {write.calls.subfolder for write in writes if write.calls}
        self._is_folder_gone = self._has_created_files and not self._writer_file().exists()
        if subfolders and self._is_folder_gone:
            # The user's `rm -rf` would fail if files came back before it has finished.
            self.folder.machine.wait(Flag(), _REMOVAL_SECONDS)
            self._is_folder_gone = self._has_created_files = False
        if writes:
            self._replace_deleted_files(subfolders)
        unwritable: set[str] = set()
        for write in writes:
            if write.calls:
                self._add_events(write, write.calls, unwritable)
            elif write.record:
                self._add_line(write.batch, write.record)
            if isinstance(write.record, Settings) and "has_run" in write.record.values:
                self._add_lightnings_settings(write.batch)
        self._write_and_publish_if_due()

    def _add_lightnings_settings(self, batch: Batch) -> None:
        """Lightning writes `hparams.yaml` only if there is none, so it may be an earlier job's."""
        path = self.folder.path / "hparams.yaml"
        with contextlib.suppress(OSError, ValueError):
            written_at = path.stat().st_mtime_ns
            files = self.folder.path.glob("*tfevents*")
            earlier = [
                file for file in files if event_files.writer_of_file(file.name) != self._writer_id
            ]
            if all(file.stat().st_mtime_ns < written_at for file in earlier):
                from tbshim._settings.settings_file import read_hparams  # few folders need YAML

                self._add_line(batch, Arguments(plain_config(read_hparams(path), self._reporter)))

    def _add_events(self, write: Write, calls: Calls, unwritable: set[str]) -> None:
        """`unwritable` has the sub-folders that have been tried in this round."""
        meant_for = ""
        if calls.subfolder not in unwritable and (file := self._event_file_for(calls)):
            file.unwritten_points += write.points
        else:
            unwritable.add(calls.subfolder)
            self.counts.unwritable += write.points
            meant_for = calls.subfolder
            if self._wandb_only_file is None:
                name = event_files.new_wandb_only_file_name(self._writer_id)
                self._wandb_only_file = _File(name, bytearray())
            file = self._wandb_only_file
        start = file.size
        file.unwritten += event_encoding.encode_calls(calls)
        self._dirty[file] = None
        if isinstance(write.record, Events):
            number = self._number_of(file, write.batch)
            events = msgspec.structs.replace(
                write.record, file=number, start=start, end=file.size, subfolder=meant_for
            )
            self._add_line(write.batch, events)

    def _event_file_for(self, calls: Calls) -> _File | None:
        """Return None if the calls' sub-folder cannot be written, and the log folder can."""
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
                    problem = f"cannot write events in {self._path_of(file).parent}"
                    self._reporter.failure(problem, error)
                    return None
        self._event_files[calls.subfolder] = file
        return file

    def _number_of(self, file: _File, batch: Batch) -> int:
        """Return the number by which the journal knows an event file; give it one if need be."""
        numbers = self._journal_of(batch.stream).file_numbers
        if file.name not in numbers:
            numbers[file.name] = len(numbers)
            self._add_line(batch, EventFile(numbers[file.name], file.name))
        return numbers[file.name]

    def _add_line(self, batch: Batch, record: JournalRecord) -> None:
        file = self._journal_of(batch.stream)
        file.unwritten += JournalLine(record, batch.start, batch.time).to_bytes()
        self._dirty[file] = None
        if isinstance(record, SpecRecord):
            file.spec.apply(record)
        if isinstance(record, End):
            self._ended_journals.append(file)

    def _journal_of(self, stream: str) -> _Journal:
        if self._journal is None or self._journal.stream != stream:
            name = formats.journal_path("", stream).name
            self._journal = _Journal(name, bytearray(journal_file.HEADER), stream=stream)
            self._journal.is_diverted = self._is_folder_gone
        return self._journal

    def _replace_deleted_files(self, subfolders: set[str]) -> None:
        file = self._journal
        if file and file not in self._dirty and self._needs_new_part(file):
            file.part += 1
            file.is_diverted = self._is_folder_gone
            file.spec.settings = file.spec.settings.updated({"part": file.part})
            lines = [JournalLine(record, 0, 0).to_bytes() for record in file.spec.as_records()]
            file.unwritten = bytearray().join([journal_file.HEADER, *lines])
            file.written_bytes = 0
            file.file_numbers = {}
            self._wandb_only_file = None
        for subfolder in subfolders & self._event_files.keys():
            if self._report_if_deleted(self._event_files[subfolder]):
                self._give_up(self._event_files[subfolder])

    def _needs_new_part(self, file: _Journal) -> bool:
        if file.is_diverted and not self._is_folder_gone:
            return True
        return bool(file.written_bytes) and not os.path.exists(self._path_of(file))

    def _report_if_deleted(self, file: _File) -> bool:
        path = self._path_of(file)
        if not file.written_bytes or file in self._dirty or os.path.exists(path):
            return False
        self._reporter.warn_once(
            "deleted", f"{path} was deleted or moved; later points go to a new file"
        )
        return True

    def _give_up(self, file: _File) -> None:
        """Write no more to an event file, and tell the journal's readers not to wait for it."""
        self.counts.unwritable += file.unwritten_points
        self._dirty.pop(file, None)
        self._event_files = {key: f for key, f in self._event_files.items() if f is not file}
        if self._journal and file.name in self._journal.file_numbers:
            number = self._journal.file_numbers[file.name]
            record = EventFile(number, file.name, is_given_up=True)
            self._add_line(Batch(self._journal.stream, 0, 0, time=0), record)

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
            self._wandb_only_file = None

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
            self._try_to_write(file)
        if self._dirty:
            return
        for _ in range(self._encoded):
            self._progress_at = self.folder.machine.uptime()
            self._written.add(self._unwritten.popleft().batch)
        self._encoded = 0
        while self._ended_journals:
            self._let_go(self._ended_journals.pop())
        while self._when_written:
            self._when_written.pop().set()

    def _try_to_write(self, file: _File) -> None:
        try:
            self._write(file)
        except formats.NewerFormat as error:
            self._reporter.warn_once("format", f"only event files are written: {error}")
            file.unwritten = bytearray()
        except (OSError, ValueError) as error:
            if isinstance(error, FileNotFoundError) and (
                file.written_bytes or self._has_created_files
            ):
                self._lose(file)  # it has been deleted just now
                return
            file.failures += 1
            folder = self._path_of(file).parent
            self._reporter.failure(f"cannot write events in {folder}; retrying", error)
            if file.failures >= _MAX_FAILURES and "/" in file.name and self._can_write_in_folder():
                self._give_up(file)
            return
        del self._dirty[file]

    def _lose(self, file: _File) -> None:
        if isinstance(file, _Journal):
            del self._dirty[file]
            file.written_bytes = file.size  # the next write finds it gone, and begins another part
            file.unwritten = bytearray()
            if file.spec.end:
                self._queue.put(lambda: self._write_end_again(file))
        else:
            self._give_up(file)
            self._queue.put(self._write_and_publish_if_due)

    def _write_end_again(self, file: _Journal) -> None:
        self._is_folder_gone = True
        if file is self._journal and not file.is_diverted:
            self._replace_deleted_files(set())
            self._dirty[file] = None
            self._write_and_publish_if_due()

    def _write(self, file: _File) -> None:
        path = self._path_of(file)
        is_diverted = isinstance(file, _Journal) and file.is_diverted
        if is_diverted and not self._has_uploader:
            file.unwritten = bytearray()
            return
        if is_diverted:
            self.private_folder.mkdir(0o700, exist_ok=True)
            path.parent.mkdir(exist_ok=True)
        elif not file.written_bytes:
            self._make_folder(path.parent)
        if isinstance(file, _Journal) and not is_diverted:
            self._hold_stream(file)
        self.folder.machine.append(path, file.written_bytes, file.unwritten)
        if not is_diverted:
            self._publisher.add(path, file.unwritten_points)
        file.written_bytes = file.size
        file.unwritten = bytearray()
        file.unwritten_points = 0
        file.failures = 0

    def _hold_stream(self, file: _Journal) -> None:
        """Take the stream's lease before its first line, or before one that comes after its end."""
        folder = self.folder.path
        if not file.written_bytes:
            formats.check_format(folder)
        if file.lease is None and not (file.written_bytes or file.part):
            first = [
                JournalLine(record, 0, 0).to_bytes()
                for record in journal_file.first_records(folder)
            ]
            after_header = len(journal_file.HEADER)
            file.unwritten[after_header:after_header] = b"".join(first)
        if file.lease is None or not file.written_bytes:
            file.places.keep_open(folder)
            file.lease = file.lease or StreamLease(self.folder, file.stream, file.places)
            file.lease.write()

    def _create_files(self) -> None:
        """Create the log folder, and the files that are only changed in place from now on."""
        self.folder.prepare()
        os.makedirs(self.folder.path, 0o700 if self.is_private else 0o777, exist_ok=True)
        with contextlib.suppress(formats.NewerFormat):  # the journal says so
            formats.check_format(self.folder.path)
            create_shared(self._writer_file())
            # With a private writer, the uploader finds another place for a folder that is
            # read-only.
            with contextlib.suppress(*[OSError] * self.is_private):
                if self._has_uploader:
                    self._create_files_for_uploader(self._log_folder)
            self._has_created_files = True

    def _create_files_for_uploader(self, folder: LogFolder) -> None:
        folder.prepare()
        folder.path.mkdir(parents=True, exist_ok=True)
        state_file.create_files(folder.path)
        create_shared(folder.path / formats.UPLOADER_LOG)
        create_shared(formats.writer_file(folder.path, self._writer_id))
        if self.is_private:
            state_file.create_files(self.private_folder)

    def _writer_file(self) -> Path:
        return formats.writer_file(self.folder.path, self._writer_id)

    def _make_folder(self, folder: Path) -> None:
        """A group that may write to the log folder may write to its sub-folders too."""
        root = self.folder.path
        if not self._has_created_files:
            self._create_files()
        missing = [path for path in (folder, *folder.parents) if root in path.parents]
        for path in reversed([path for path in missing if not path.is_dir()]):
            path.mkdir(exist_ok=True)
            with contextlib.suppress(OSError):  # not every file system has modes
                path.chmod(path.stat().st_mode | root.stat().st_mode & stat.S_IWGRP)

    def _can_write_in_folder(self) -> bool:
        try:
            self._make_folder(self.folder.path)
        except OSError:
            return False
        return has_room(self.folder.path)

    def _path_of(self, file: _File) -> Path:
        if isinstance(file, _Journal) and file.is_diverted:
            return self.private_folder / str(file.part) / file.name
        return self.folder.path / file.name

    def _let_go(self, ended: _Journal) -> None:
        """Call it once the events are written too, since readers then take the stream for whole."""
        latest = self._path_of(ended)
        for part in ended.places.locations_of(self.folder.path / ended.name):
            with contextlib.suppress(OSError):  # it has been moved with its folder, or is gone
                if ended.spec.end and not (latest.exists() and part.samefile(latest)):
                    line = JournalLine(ended.spec.end, 0, 0).to_bytes()
                    self.folder.machine.append(part, part.stat().st_size, line)
        if ended.lease:
            ended.lease.release()
        ended.lease = None
        ended.places.close()
