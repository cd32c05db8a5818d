"""The recent batches of a stream that is being written, kept in memory for its uploader."""

from collections import deque
from typing import NamedTuple

from tbshim._base import records
from tbshim._base.counts import PointCounts
from tbshim._base.records import Batch
from tbshim._folder.log_folder import LogFolder
from tbshim._folder.run_spec import RunSpec

# Batches are kept after they are read: wandb uploads every 15 s, so a core process that dies takes
# recent rows with it. This is 15 s of a job that logs several times faster than W&B advises.
_KEPT_POINTS = 100_000
_KEPT_BYTES = 8_000_000
# An empty batch takes about as much memory as this many points.
_BATCH_OVERHEAD_POINTS = 8


class StreamCache:
    """Lets W&B be fed without reading the disk, which may hang or hold no event files at all.

    One thread adds batches, and another reads them. A batch that is no longer here is on the disk.
    """

    def __init__(self, stream: str, counts: PointCounts, has_files: bool) -> None:
        self.stream = stream
        self.counts = counts  # of the writer's points for W&B
        self.has_files = has_files
        self.spec = RunSpec()
        self.end = 0  # the reader may read up to this position
        self.offered = 0  # the stream's points for W&B
        self.has_reader = True  # else there is no point in adding batches
        self._read_up_to = 0
        self._by_start: dict[int, Batch] = {}
        self._in_order: deque[Batch] = deque()
        self._points = 0
        self._bytes = 0

    def __contains__(self, position: int) -> bool:
        """Whether a batch that starts at this position is here."""
        return position in self._by_start

    def add(self, batch: Batch) -> bool:
        """Keep a batch. Return False if the cache is full of batches that are nowhere else."""
        while self._in_order and self._may_forget(self._in_order[0], batch):
            oldest = self._in_order.popleft()
            del self._by_start[oldest.start]
            self._points -= _weight(oldest)
            self._bytes -= oldest.media_bytes
        if self._has_no_room_for(batch):
            return False
        self._by_start[batch.start] = batch
        self._in_order.append(batch)
        self._points += _weight(batch)
        self._bytes += batch.media_bytes
        return True

    def read(self, position: int) -> Batch | None:
        """Return the batch that starts at a position, if it is here. It may then be forgotten."""
        batch = self._by_start.get(position)
        if batch:
            self._read_up_to = batch.end
        return batch

    def leave_to_the_disk(self) -> None:
        """Let batches be forgotten once they are on the disk, since another process reads that."""
        position = self._read_up_to
        while (batch := self._by_start.get(position)) and batch.is_on_disk:
            position = batch.end
        self._read_up_to = position

    def next_start(self, position: int) -> int:
        """Return the start of the first batch here that lies after a position; else the end."""
        return min([self.end, *(start for start in list(self._by_start) if start > position)])

    def clear(self) -> None:
        """Free the memory of a stream that has ended and been uploaded."""
        self._by_start = {}
        self._in_order = deque()
        self._points = 0
        self._bytes = 0

    def _may_forget(self, oldest: Batch, new: Batch) -> bool:
        if oldest.end > self._read_up_to:
            return oldest.is_on_disk and self._has_no_room_for(new)
        is_more_than_kept = self._points > _KEPT_POINTS or self._bytes > _KEPT_BYTES
        return is_more_than_kept or self._has_no_room_for(new)

    def _has_no_room_for(self, batch: Batch) -> bool:
        if self._points >= records.MAX_QUEUED_POINTS:
            return True
        return batch.media_bytes > 0 and self._bytes >= records.MAX_QUEUED_BYTES


class LiveStream(NamedTuple):
    """A stream of this process, and the folder that it is written in."""

    folder: LogFolder
    cache: StreamCache


def _weight(batch: Batch) -> int:
    return len(batch.tags) + _BATCH_OVERHEAD_POINTS
