"""Reads a run's streams once, to find where training has gone back."""

import contextlib
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import SessionLog

from tbshim._base.records import Batch
from tbshim._folder.file_identity import MAX_HEADER_EVENTS
from tbshim._folder.file_names import writer_of_file
from tbshim._folder.framing import read_events
from tbshim._upload.branches import Branches
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.stream import Stream
from tbshim._upload.tag_mapping import TagMapping


class _Purge(NamedTuple):
    """A writer was built with `purge_step`."""

    time: float
    step: int


class _MappedBatch(NamedTuple):
    """A batch, and the mapping of its stream."""

    batch: Batch
    mapping: TagMapping


def find_branches(
    streams: RunStreams,
    ends: Mapping[str, int] | None = None,
    on_batch: Callable[[Batch], None] = lambda batch: None,
) -> Branches:
    """Return the cuts of all streams; with `ends`, of what they held at an earlier rebuild."""
    branches = Branches()
    chosen = [stream for stream in streams.all() if ends is None or streams.is_rebuilt(stream)]
    purges = sorted(filter(None, map(_purge_in, streams.event_paths().values())), reverse=True)
    if (rebuilt_at := streams.record.rebuild.time) and ends is not None:
        purges = [purge for purge in purges if purge.time <= rebuilt_at]
    by_stream = [_batches_of(streams, stream) for stream in chosen]
    for batch, mapping in heapq.merge(*by_stream, key=lambda item: item.batch.time):
        on_batch(batch)
        while purges and purges[-1].time <= batch.time:
            branches.note_purge(purges.pop().step)
        if ends is None or batch.end <= ends.get(batch.stream, 0):
            branches.note(batch, mapping)
        elif batch.start < ends.get(batch.stream, 0):  # a bare file has grown since
            branches.note(batch.with_only([e <= ends[batch.stream] for e in batch.ends]), mapping)
    for purge in reversed(purges):
        branches.note_purge(purge.step)
    return branches


def _batches_of(streams: RunStreams, stream: Stream) -> Iterator[_MappedBatch]:
    mapping = streams.tag_mapping(stream, streams.current_pass)
    for batch in streams.cursor(stream, SentRanges(streams.current_pass)).new_batches():
        yield _MappedBatch(batch, mapping)


def _purge_in(path: Path) -> _Purge | None:
    """The writers of torch and tensorboardX put it at the start of their file."""
    purge = None
    with contextlib.suppress(OSError):
        events = read_events(path, 0, path.stat().st_size, lambda problem: None)
        for event in (stored.event for stored in itertools.islice(events, MAX_HEADER_EVENTS)):
            if event and event.session_log.status == SessionLog.START:
                purge = _Purge(event.wall_time, event.step)
            elif event and event.HasField("summary"):
                if purge and not writer_of_file(path.name):  # a bare file's start has this time
                    return purge._replace(time=event.wall_time)
                break
    return purge
