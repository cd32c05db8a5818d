"""The stream of a tbshim writer: read from its cache while it is there, else from the folder."""

import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from tbshim._base.records import Batch, Point
from tbshim._folder import formats, leases
from tbshim._folder.convert import EventConverter
from tbshim._folder.file_identity import is_in_bytes, mark_of, stream_in_bytes
from tbshim._folder.framing import read_events
from tbshim._folder.journal import JournalLine
from tbshim._folder.journal_index import JournalIndex
from tbshim._folder.leases import LeaseState
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.machine import Machine
from tbshim._folder.plain_scalars import read_plain_scalars
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.stream_cache import StreamCache

# A journal line is written just before its events. NFS may show the two up to a minute apart.
_EVENTS_DELAY_SECONDS = 60
# A shorter journal is read in milliseconds, and not worth another file.
_MIN_BYTES_TO_INDEX = 32 * 1024


class JournalStream:
    """One stream. `index` describes its journal as far as `refresh` has read it.

    `path_in_folder` is the stream's name or, if it is written in another folder, the path to it.
    `state_folder` may hold a stored index; a stream that has finished is given its `index`.
    """

    def __init__(
        self,
        folder: LogFolder,
        path_in_folder: str,
        on_problem: Callable[[str], None] = lambda problem: None,
        cache: StreamCache | None = None,
        state_folder: Path | None = None,
        index: JournalIndex | None = None,
    ) -> None:
        self.name = os.path.basename(path_in_folder)
        self.path = formats.journal_path(folder.path, path_in_folder)
        self.cache = cache
        self.may_grow = False  # another process is writing it, or just was
        self.has_writer = cache is not None  # at the last `is_live`
        self.event_paths: dict[str, Path] = {}  # of the event files that have been moved
        # For a file that was uploaded before its journal came: whether a tag of it was sent.
        self.was_sent_bare: Callable[[str], bool] = lambda tag: True
        self.on_problem = on_problem
        self._index_path = formats.index_path(state_folder or folder.path, self.name)
        self._indexed_bytes = 0
        if cache:
            self.index = JournalIndex(spec=cache.spec)
        else:
            self.index = index or self.stored_index()
        self.spec = self.index.spec

    @property
    def end(self) -> int:
        """The position after the last."""
        if self.cache:
            return self.cache.end
        return self.index.end

    @property
    def started(self) -> float:
        return float(self.spec.settings.get("time", 0))

    @property
    def order(self) -> tuple[int, float]:
        """The key by which a folder's streams are sorted: how many it had at this one's start."""
        return self.spec.settings.get("earlier", 0), self.started

    @property
    def first_tag(self) -> str | None:
        """The first tag that the writer logged, by which its job is known."""
        return self.spec.settings.get("first_tag")

    @property
    def alive_until(self) -> float:
        """The time of the writer's last sign of life; infinite while it lives."""
        if end := self.spec.end:
            # A brief writer may be closed before the dispatcher has recorded its start.
            return max(self.started, float(end["time"]))
        if self.has_writer:
            return math.inf
        return max(self.started, self.index.last_time)

    def use_cache(self, cache: StreamCache) -> None:
        """Read from memory from now on. A cursor goes on from where it is."""
        self.cache = cache
        self.spec = cache.spec
        self.has_writer = True

    def event_path(self, name: str) -> Path:
        """Return where an event file that the journal names is now."""
        return self.event_paths.get(name) or self.path.parent / name

    def has_just_changed(self) -> bool:
        """Return whether events that the journal names may have yet to be seen here."""
        try:
            return time.time() < self.path.stat().st_mtime + _EVENTS_DELAY_SECONDS
        except OSError:
            return False

    def stored_index(self) -> JournalIndex:
        return JournalIndex.load(self._index_path, self.path)

    def store_index(self, sent: SentRanges, machine: Machine) -> None:
        """Index the journal as far as all of it has been sent. Raises OSError."""

        def is_sent(line: JournalLine) -> bool:
            return not sent.unsent(self.name, line.position, line.end)

        size = self.path.stat().st_size
        if size < _MIN_BYTES_TO_INDEX or size == self._indexed_bytes:
            return
        index = self.stored_index()
        offset_before = index.offset
        index.read_on(self.path, lambda problem: None, may_take=is_sent)
        self._indexed_bytes = index.offset
        if index.offset > offset_before:
            index.save(self._index_path, self.path, machine)

    def refresh(self) -> None:
        """Read what has been added to the journal. A cache is kept up to date by its writer."""
        if self.cache is None:
            self.index.read_on(self.path, self.on_problem)

    def is_live(self) -> bool:
        """Return whether the stream's writer is alive and has not ended it."""
        self.has_writer = self.cache is not None or is_leased(self.path)
        self.refresh()  # after the lease, or a stream that ends in between would look killed
        return self.has_writer and not self.spec.end

    def cursor(self, sent: SentRanges) -> "_JournalCursor":
        return _JournalCursor(self, sent)


def is_leased(journal: Path) -> bool:
    """Return whether some process holds the lease on a journal's stream."""
    lease = formats.stream_lease_path(journal)
    return lease.exists() and leases.state_of(lease) is not LeaseState.FREE


class _JournalCursor:
    """See `Cursor`. It starts where the stored index ends, if all before that has been sent."""

    def __init__(self, stream: JournalStream, sent: SentRanges) -> None:
        self._stream = stream
        self._sent = sent
        start = JournalIndex()
        if stream.index.is_over and not sent.unsent(stream.name, 0, stream.index.end):
            start = stream.index
        elif stream.cache is None or (stream.cache.end and 0 not in stream.cache):
            stored = stream.stored_index()
            if not sent.unsent(stream.name, 0, stored.end):
                start = stored
        self._position = start.end
        self._journal = start.reader(stream.path, stream.on_problem)
        self._earlier_summary = start.summary_lines()
        self._bytes_passed_over = sum(start.described_bytes.values())
        self._converter = EventConverter(self._report_bad_value)
        self._names_in_bytes: dict[Path, str] = {}

    def new_batches(self) -> Iterator[Batch]:
        if self._bytes_passed_over:  # for the progress bar
            yield Batch(self._stream.name, 0, 0, time=0, file_bytes=self._bytes_passed_over)
            self._bytes_passed_over = 0
        while self._earlier_summary:  # the summary is written again at each connection
            line = self._earlier_summary.pop(0)
            yield Batch(self._stream.name, line.position, line.end, line.time, line.record)
        cache = self._stream.cache
        if cache is None:
            yield from self._from_disk()
            return
        end = cache.end
        while self._position < end:
            position = self._position
            if batch := cache.read(position):
                self._position = batch.end
                yield batch
                continue
            yield from self._from_disk()
            if self._position == position:  # it was dropped: the cache and the disk were full
                self._position = cache.next_start(position)

    def new_batches_apart(self) -> list[Iterator[Batch]]:
        return [self.new_batches()]

    def _from_disk(self) -> Iterator[Batch]:
        """Yield batches from the folder, until it has no more or the cache has the next one."""
        cache = self._stream.cache
        for line in self._journal.new_lines():
            if cache and (self._position in cache or line.position >= cache.end):
                return
            if line.position < self._position or line.end == line.position:
                continue
            if line.record.topic == "events":
                batch = self._batch_of_events(line)
            else:
                batch = Batch(self._stream.name, line.position, line.end, line.time, line.record)
            if batch is None:
                return
            self._position = line.end
            yield batch

    def _batch_of_events(self, line: JournalLine) -> Batch | None:
        """Return None if the events that the line names have yet to be written."""
        place = line.record.data
        batch = Batch(self._stream.name, line.position, line.position, line.time)
        batch.file_bytes = place["end"] - place["start"]
        if not self._sent.unsent(batch.stream, line.position, line.end):
            return batch
        try:
            self._read_events(line, batch)
        except FileNotFoundError:
            pass  # its writer was killed between the journal and the file
        except OSError as error:
            self._stream.on_problem(str(error))
        if batch.end < line.end and self._stream.may_grow and self._stream.has_just_changed():
            return None
        return batch

    def _read_events(self, line: JournalLine, batch: Batch) -> None:
        place = line.record.data
        path = self._stream.event_path(place["file"])
        subfolder = os.path.dirname(place["file"])
        # The journal has exact integers and redacted texts. None means that a point is left out.
        instead = {(index, tag): value for index, tag, value in place.get("instead", ())}
        # A copy of the folder may have been synced before its journal had arrived.
        in_bytes = self._name_in_bytes(path)
        is_partly_sent = self._sent.overlaps(in_bytes, place["start"], place["end"])
        scalars = None
        if not (instead or subfolder or is_partly_sent):
            scalars = read_plain_scalars(path, place["start"], place["end"], place["count"])
        if scalars:
            batch.tags = scalars.tags
            batch.values = scalars.values
            batch.steps = scalars.steps
            batch.walltimes = scalars.walltimes
            batch.ends = list(range(line.position + 1, line.end + 1))
            batch.end = line.end
            return
        events = read_events(path, place["start"], place["end"], self._stream.on_problem)
        for index, stored in enumerate(events):
            points = []
            if stored.event:
                points = self._converter.points(stored.event, subfolder)
            if instead:
                points = [Point(tag, instead.get((index, tag), value)) for tag, value in points]
                points = [point for point in points if point.value is not None]
            if is_partly_sent and self._sent.has(in_bytes, stored.start):
                points = self._not_sent_bare(points, in_bytes)
            batch.add_event(points, stored.event, batch.end + 1)

    def _name_in_bytes(self, path: Path) -> str:
        """Return what stamps call an event file that was sent without its journal, if any was."""
        if path not in self._names_in_bytes:
            is_worth_a_look = any(map(is_in_bytes, self._sent.ranges))
            mark = mark_of(path) if is_worth_a_look else ""
            if mark is None:  # it has yet to be written
                return ""
            self._names_in_bytes[path] = stream_in_bytes(mark)
        return self._names_in_bytes[path]

    def _not_sent_bare(self, points: list[Point], in_bytes: str) -> list[Point]:
        if not self._sent.has(in_bytes, 0):  # past a short journal, whose settings were known
            return []
        return [point for point in points if not self._stream.was_sent_bare(point.tag)]

    def _report_bad_value(self, problem: str) -> None:
        self._stream.on_problem(f"{self._stream.path.parent}: {problem}")
