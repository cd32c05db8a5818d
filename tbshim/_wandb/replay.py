"""Reads the parts of event files that W&B lacks, and sends them the way live records go."""

from __future__ import annotations

import heapq
import os
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._events.framing import read_records
from tbshim._records import Batch, Form, Kind
from tbshim._wandb.feed import Feed
from tbshim._wandb.ledger import Coverage
from tbshim._wandb.replica import Replica

_EVENTS_A_BATCH = 2000
_BYTES_A_BATCH = 4_000_000

_Located = tuple[Event, str, int, int]  # with its file, and the bytes that it takes there


class Replay:
    """Remembers how far it has read, so that it can be asked again as files grow."""

    def __init__(
        self, folder: Path, covered: Mapping[str, Coverage], on_problem: Callable[[str], None]
    ) -> None:
        self._folder, self._covered, self._on_problem = folder, dict(covered), on_problem
        self._positions: dict[str, int] = {}

    def batches(self, files: list[str]) -> Iterator[Batch]:
        """The unread events of all the files, in the order in which they were logged."""
        timelines = (_timeline(self._events(file)) for file in files)
        batch = None
        for _, (event, file, start, end) in heapq.merge(*timelines, key=itemgetter(0)):
            if batch and (
                (batch.file, batch.ends[-1]) != (file, start)
                or len(batch.ends) >= _EVENTS_A_BATCH
                or start - batch.start >= _BYTES_A_BATCH
            ):
                yield batch
                batch = None
            if batch is None:
                batch = Batch(Kind(Form.EVENT, os.path.dirname(file)), [], [], [], [], file, start)
            batch.tags.append("")
            batch.values.append(event)
            batch.steps.append(event.step)
            batch.walltimes.append(event.wall_time)
            batch.ends.append(end)
        if batch:
            yield batch

    def unread_bytes(self, files: list[str]) -> int:
        return sum(stop - start for file in files for start, stop in self._gaps(file))

    def _gaps(self, file: str) -> list[tuple[int, int]]:
        try:
            size = (self._folder / file).stat().st_size
        except OSError as error:
            self._on_problem(str(error))
            return []
        return list(self._covered.get(file, Coverage()).gaps(self._positions.get(file, 0), size))

    def _events(self, file: str) -> Iterator[_Located]:
        path = self._folder / file
        try:
            for gap in self._gaps(file):
                for start, end, data in read_records(path, *gap, self._on_problem):
                    self._positions[file] = end
                    try:
                        yield Event.FromString(data), file, start, end
                    except DecodeError:
                        self._on_problem(f"{path}: the record at byte {start} is not an event")
        except OSError as error:
            self._on_problem(str(error))


def _timeline(events: Iterator[_Located]) -> Iterator[tuple[float, _Located]]:
    """A file's header is written after its first point was timed, so it takes that point's time."""
    head = []
    for located in events:
        head.append(located)
        if located[0].HasField("summary") or len(head) >= _EVENTS_A_BATCH:
            break
    yield from ((head[-1][0].wall_time, located) for located in head)
    yield from ((located[0].wall_time, located) for located in events)


def deliver(feed: Feed, replica: Replica, overwrite: bool) -> None:
    """Send whatever a feed has ready. `overwrite` lets its arguments replace the run's."""
    if arguments := feed.take_arguments():
        replica.configure(arguments, overwrite)
    if rows := feed.rows.take_ready():
        replica.send(rows)
    if feed.hparams:
        hparams, feed.hparams = feed.hparams, {}
        replica.configure(hparams)
    if feed.summary:
        summary, feed.summary = feed.summary, {}
        replica.summarize(summary)
