"""Names event files, and encodes calls as torch's writer would."""

import itertools
import os
import re
import socket
import time
from collections.abc import Iterator

from tensorboard.compat.proto.event_pb2 import Event, SourceMetadata
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT

from tbshim._base.records import SCALAR_FORMS, Batch, Form
from tbshim._events.framing import frame

_TORCH_WRITER = "tensorboard.summary.writer.event_file_writer"
_WRITER_ID = re.compile(r"\.tbshim-([0-9a-f]{8})")

_file_numbers = itertools.count()


def new_file(writer_id: str, suffix: str) -> tuple[str, bytes]:
    """An event file's name and first record."""
    # TensorBoard reads a folder's files in name order, hence the padding.
    origin = f"{socket.gethostname()}.{os.getpid()}.{next(_file_numbers):06d}.tbshim-{writer_id}"
    source = SourceMetadata(writer=_TORCH_WRITER)
    event = Event(wall_time=time.time(), file_version="brain.Event:2", source_metadata=source)
    name = f"events.out.tfevents.{int(time.time()):010d}.{origin}{suffix}"
    return name, frame(event.SerializeToString())


def owner_of(file: str) -> str:
    """The id of the tbshim writer that made an event file; for any other file, its own path."""
    match = _WRITER_ID.search(os.path.basename(file))
    return match[1] if match else file


def encode(batch: Batch) -> bytes:
    return b"".join(map(frame, serialised(batch)))


def serialised(batch: Batch) -> Iterator[bytes]:
    if batch.form is Form.EVENT:
        yield from (event.SerializeToString() for event in batch.values)
    elif batch.form in SCALAR_FORMS:
        event = Event()  # refilling one event costs a small part of building another
        value, numbers = event.summary.value.add(), None
        if batch.form is not Form.SCALAR:
            value.metadata.plugin_data.plugin_name = "scalars"
            is_double = batch.form is Form.DOUBLE_TENSOR
            value.tensor.dtype = DT_DOUBLE if is_double else DT_FLOAT
            numbers = value.tensor.double_val if is_double else value.tensor.float_val
        for tag, number, step, walltime in zip(*batch[2:], strict=True):
            value.tag, event.step, event.wall_time = tag, step, walltime
            if numbers is None:
                value.simple_value = float(number)
            else:
                numbers[:] = [float(number)]
            yield event.SerializeToString()
