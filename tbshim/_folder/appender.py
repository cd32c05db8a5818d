"""Appends a writer's batches to its journal and event files, and keeps trying if the disk fails."""

import contextlib
import os
import shutil
import stat
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from tbshim._base import records
from tbshim._base.counts import FileCounts
from tbshim._base.plain import plain_config
from tbshim._base.records import CallKind, Calls
from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._folder.events import encoder, file_names
from tbshim._folder.journal import finding, journal_file
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.journal_file import JournalLine
from tbshim._folder.journal.record_kinds import (
    Arguments,
    End,
    EventFile,
    Events,
    JournalRecord,
    Settings,
    SpecRecord,
)
from tbshim._folder.journal.run_spec import RunSpec
from tbshim._folder.leases import Lease
from tbshim._folder.storage import formats
from tbshim._folder.storage.files import can_write_in
from tbshim._folder.storage.log_folder import LogFolder

# A failed write is cheap, and whoever makes room wants to see the effect.
_RETRY_SECONDS = 0.5
# For a file in a sub-folder, while the log folder itself can be written. A stray error has passed.
_MAX_FAILURES = 20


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
    """The files of one writer. Its methods only queue work for the disk, and never wait.

    A folder that `is_private` is tbshim's own, and is made so that no other user can read it.
    """

    def __init__(
        self,
        folder: LogFolder,
        writer_id: str,
        suffix: str,
        flush_secs: float,
        reporter: Reporter,
        is_private: bool = False,
    ) -> None:
        self.folder = folder
        self.counts = FileCounts()
        self._writer_id = writer_id
        self._suffix = suffix
        self._reporter = reporter
        self.is_private = is_private
        self._queue = folder.machine.queue("event files", reporter.failure)
        self._publisher = folder.publisher(self.counts, flush_secs, reporter)
        self._event_files: dict[str, _File] = {}  # by sub-folder
        self._for_wandb_alone: _File | None = None  # takes the events of unwritable sub-folders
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
                self._reporter.once("disk", "the queue for event files is full; points are dropped")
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

    def remove_folder(self) -> None:
        """For `after_writes`: remove a private folder, unless a stream is being written in it."""
        if self._journal is None or self._journal.spec.end:
            shutil.rmtree(self.folder.path, ignore_errors=True)
            self._event_files = {}
            self._journal = None

    def _is_stuck(self) -> bool:
        return self.seconds_stuck() >= records.STUCK_SECONDS

    def _is_full(self, with_media: bool) -> bool:
        if self._accepted.points - self._written.points >= records.MAX_QUEUED_POINTS:
            return True
        waiting_bytes = self._accepted.media_bytes - self._written.media_bytes
        return with_media and waiting_bytes >= records.MAX_QUEUED_BYTES

    def _encode_and_write(self, writes: list[Write]) -> None:
        self._encoded += len(writes)
        self._replace_deleted_files({write.calls.subfolder for write in writes if write.calls})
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
                file for file in files if file_names.writer_of_file(file.name) != self._writer_id
            ]
            if all(file.stat().st_mtime_ns < written_at for file in earlier):
                from tbshim._folder.events.hparams_file import read_hparams  # few folders need YAML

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
            if self._for_wandb_alone is None:
                name = file_names.new_name_for_wandb_alone(self._writer_id)
                self._for_wandb_alone = _File(name, bytearray())
            file = self._for_wandb_alone
        start = file.size
        file.unwritten += encoder.encode(calls)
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
        name = file_names.new_file_name(self._writer_id, self._suffix)
        name = os.path.normpath(os.path.join(calls.subfolder, name))
        file = _File(name, bytearray(encoder.file_header()))
        if calls.subfolder:
            try:
                self._write(file)
            except (OSError, ValueError) as error:
                if self._for_wandb_alone or self._can_write_in_folder():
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
        return self._journal

    def _replace_deleted_files(self, subfolders: set[str]) -> None:
        file = self._journal
        if file and self._report_if_deleted(file):
            lines = [JournalLine(record, 0, 0).to_bytes() for record in file.spec.as_records()]
            file.unwritten = bytearray().join([journal_file.HEADER, *lines])
            file.written_bytes = 0
            file.file_numbers = {}
            self._for_wandb_alone = None
        for subfolder in subfolders & self._event_files.keys():
            if self._report_if_deleted(self._event_files[subfolder]):
                self._give_up(self._event_files[subfolder])

    def _report_if_deleted(self, file: _File) -> bool:
        path = self._path_of(file)
        if not file.written_bytes or file in self._dirty or os.path.exists(path):
            return False
        self._reporter.once(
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
            self._for_wandb_alone = None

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
            _let_go(self._ended_journals.pop())
        while self._when_written:
            self._when_written.pop().set()

    def _try_to_write(self, file: _File) -> None:
        try:
            self._write(file)
        except formats.NewerFormat as error:
            self._reporter.once("format", f"only event files are written: {error}")
            file.unwritten = bytearray()
        except (OSError, ValueError) as error:
            file.failures += 1
            folder = self._path_of(file).parent
            self._reporter.failure(f"cannot write events in {folder}; retrying", error)
            if file.failures >= _MAX_FAILURES and "/" in file.name and self._can_write_in_folder():
                self._give_up(file)
            return
        del self._dirty[file]

    def _write(self, file: _File) -> None:
        path = self._path_of(file)
        if not file.written_bytes:
            self._make_folder(path.parent)
        if isinstance(file, _Journal) and file.lease is None:
            formats.check_format(path.parent)
            first = [JournalLine(r, 0, 0).to_bytes() for r in finding.first_records(path.parent)]
            file.lease = Lease(self.folder, formats.stream_lease_path(path), can_take=False)
            after_header = len(journal_file.HEADER)
            file.unwritten[after_header:after_header] = b"".join(first)
        self.folder.machine.append(path, file.written_bytes, file.unwritten)
        if isinstance(file, _Journal) and not file.written_bytes:
            file.parts.append(path.open("ab", buffering=0))
        self._publisher.add(path, file.unwritten_points)
        file.written_bytes = file.size
        file.unwritten = bytearray()
        file.unwritten_points = 0
        file.failures = 0

    def _make_folder(self, folder: Path) -> None:
        """A group that may write to the log folder may write to its sub-folders too."""
        root = self.folder.path
        os.makedirs(root, 0o700 if self.is_private else 0o777, exist_ok=True)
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
        return can_write_in(self.folder.path)

    def _path_of(self, file: _File) -> Path:
        return self.folder.path / file.name


def _let_go(ended: _Journal) -> None:
    """Call it once the events are written too, since readers then take the stream for whole."""
    for part in ended.parts:
        with part, contextlib.suppress(OSError):
            if part is not ended.parts[-1] and ended.spec.end:
                part.write(JournalLine(ended.spec.end, 0, 0).to_bytes())
    if ended.lease:
        ended.lease.release()
