"""Reads the parts of event files that W&B lacks, and sends them the way live records go."""

from __future__ import annotations

import heapq
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.records import Batch, Form, Kind
from tbshim._events.framing import read_records
from tbshim._replica.feed import Feed
from tbshim._replica.ledger import Coverage
from tbshim._wandb.replica import Replica

_BATCH_BYTES = 100_000
_MAX_HEADER_EVENTS = 10

# Wall time, file, start, end, form, tag, value, step. A plain tuple: there may be millions.
_Record = tuple[float, str, int, int, Form, str, Any, int]


class Replay:
    """Remembers how far it has read, so that it can be asked again as files grow."""

    def __init__(
        self, folder: Path, covered: Mapping[str, Coverage], on_problem: Callable[[str], None]
    ) -> None:
        self._folder, self._covered, self._on_problem = folder, dict(covered), on_problem
        self._positions: dict[str, int] = {}

    def batches(self, files: list[str]) -> Iterator[Batch]:
        """The unread events of all the files, in the order in which they were logged."""
        timelines = [_timeline(self._records(file)) for file in files]
        batch = None
        for _, record in heapq.merge(*timelines, key=itemgetter(0)):
            walltime, file, start, end, form, tag, value, step = record
            if batch and (
                batch.ends[-1] != start
                or batch.file is not file
                or batch.kind.form is not form
                or start - batch.start >= _BATCH_BYTES
            ):
                yield batch
                batch = None
            if batch is None:
                batch = Batch(Kind(form, os.path.dirname(file)), [], [], [], [], file, start)
            batch.tags.append(tag)
            batch.values.append(value)
            batch.steps.append(step)
            batch.walltimes.append(walltime)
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

    def _records(self, file: str) -> Iterator[_Record]:
        path, in_run_folder = self._folder / file, not os.path.dirname(file)
        try:
            for gap in self._gaps(file):
                for start, end, data in read_records(path, *gap, self._on_problem):
                    self._positions[file] = end
                    try:
                        event = Event.FromString(data)
                    except DecodeError:
                        self._on_problem(f"{path}: the record at byte {start} is not an event")
                        continue
                    form, tag, value, values = Form.EVENT, "", event, event.summary.value
                    # Plain scalars travel as live ones do, at half the cost of an event.
                    only = values[0] if in_run_folder and len(values) == 1 else None
                    if only is not None and only.HasField("simple_value"):
                        form, tag, value = Form.SCALAR, only.tag, only.simple_value
                    yield event.wall_time, file, start, end, form, tag, value, event.step
        except OSError as error:
            self._on_problem(str(error))


def _timeline(records: Iterator[_Record]) -> Iterator[tuple[float, _Record]]:
    """A file's header is written after its first point was timed, so it takes that point's time."""
    head = []
    for record in itertools.islice(records, _MAX_HEADER_EVENTS):
        head.append(record)
        *_, form, _, value, _ = record
        if form is Form.SCALAR or value.HasField("summary"):
            break
    yield from ((head[-1][0], record) for record in head)
    yield from ((record[0], record) for record in records)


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
