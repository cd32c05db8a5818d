"""Encodes batches as torch's writer would, and gives each record its place in an event file."""

from __future__ import annotations

import itertools
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import NamedTuple

from tensorboard.compat.proto.event_pb2 import Event, SourceMetadata
from torch.utils.tensorboard.summary import scalar

from tbshim._base.records import SCALAR_FORMS, Batch, Form
from tbshim._events.framing import frame

_TORCH_WRITER = "tensorboard.summary.writer.event_file_writer"
_WRITER_ID = re.compile(r"\.tbshim-([0-9a-f]{8})")

_file_numbers = itertools.count()


class Chunk(NamedTuple):
    file: str
    start: int
    data: bytes
    points: int


def owner_of(file: str) -> str:
    """The id of the tbshim writer that made an event file; for any other file, its own path."""
    match = _WRITER_ID.search(os.path.basename(file))
    return match[1] if match else file


class Encoder:
    def __init__(self, writer_id: str, filename_suffix: str) -> None:
        self._name_ending = f".tbshim-{writer_id}{filename_suffix}"
        self._files: dict[str, tuple[str, int]] = {}  # by folder: the file and its size

    def encode(self, batch: Batch, points: int) -> Chunk:
        """The bytes that follow those of the last chunk passed to `place`."""
        folder = batch.kind.folder
        if folder in self._files and batch.kind.form is not Form.NEW_FILE:
            (file, start), header = self._files[folder], b""
        else:
            file = os.path.normpath(os.path.join(folder, self._new_name()))
            start, header = 0, _file_header()
        records = [frame(event) for event in _serialised(batch)]
        ends = list(itertools.accumulate(map(len, records), initial=start + len(header)))
        batch.ends = ends[1:] or ends
        return Chunk(file, start, header + b"".join(records), points)

    def place(self, batch: Batch, chunk: Chunk) -> None:
        """Note that a chunk will be written."""
        batch.file, batch.start = chunk.file, chunk.start
        self._files[batch.kind.folder] = chunk.file, chunk.start + len(chunk.data)

    def _new_name(self) -> str:
        # TensorBoard reads a folder's files in name order, hence the padding.
        origin = f"{socket.gethostname()}.{os.getpid()}.{next(_file_numbers):06d}"
        return f"events.out.tfevents.{int(time.time()):010d}.{origin}{self._name_ending}"


def _file_header() -> bytes:
    source = SourceMetadata(writer=_TORCH_WRITER)
    event = Event(wall_time=time.time(), file_version="brain.Event:2", source_metadata=source)
    return frame(event.SerializeToString())


def _serialised(batch: Batch) -> Iterator[bytes]:
    form = batch.kind.form
    if form is Form.EVENT:
        for event, step in zip(batch.values, batch.steps, strict=True):
            event.step = step
            yield event.SerializeToString()
    elif form in SCALAR_FORMS:
        # Torch builds the event once; refilling it costs a small part of building another.
        new_style, double = form is not Form.SCALAR, form is Form.DOUBLE_TENSOR
        event = Event(summary=scalar("", 0.0, new_style=new_style, double_precision=double))
        value = event.summary.value[0]
        numbers = value.tensor.double_val if double else value.tensor.float_val
        columns = batch.tags, batch.values, batch.steps, batch.walltimes
        for tag, number, step, walltime in zip(*columns, strict=True):
            value.tag, event.step, event.wall_time = tag, step, walltime
            if new_style:
                numbers[0] = float(number)
            else:
                value.simple_value = float(number)
            yield event.SerializeToString()
