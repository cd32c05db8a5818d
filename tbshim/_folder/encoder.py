"""Names event files, and encodes calls as torch's writer would."""

import itertools
import os
import re
import socket
import time
from collections.abc import Iterator

from tensorboard.compat.proto.event_pb2 import Event, SourceMetadata
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT

from tbshim._base.records import SCALAR_KINDS, CallKind, Calls
from tbshim._folder.framing import frame

_TORCH_WRITER = "tensorboard.summary.writer.event_file_writer"
_WRITER_ID = re.compile(r"\.tbshim-([0-9a-f]{8})")

_ORIGIN = re.compile(r"tfevents\.\d+\.(.+)\.\d+\.tbshim-")
_file_numbers = itertools.count()


def new_file_name(writer_id: str, suffix: str) -> str:
    """Return a name for a writer's next event file."""
    # TensorBoard reads a folder's files in name order, hence the padding.
    ending = f"{next(_file_numbers):06d}.tbshim-{writer_id}{suffix}"
    return f"events.out.tfevents.{int(time.time()):010d}.{this_origin()}.{ending}"


def this_origin() -> str:
    """Return this host and process, as the name of an event file has them."""
    return f"{socket.gethostname()}.{os.getpid()}"


def origin_of_file(file: str) -> str:
    """Return `this_origin` of the tbshim writer that made an event file; "" if that is unknown."""
    match = _ORIGIN.search(os.path.basename(file))
    return match[1] if match else ""


def file_header() -> bytes:
    """Return the record with which an event file starts."""
    source = SourceMetadata(writer=_TORCH_WRITER)
    event = Event(wall_time=time.time(), file_version="brain.Event:2", source_metadata=source)
    return frame(event.SerializeToString())


def writer_of_file(file: str) -> str | None:
    """Return the id of the tbshim writer that made an event file; None for any other writer."""
    if match := _WRITER_ID.search(os.path.basename(file)):
        return match[1]
    return None


def stream_of_file(file: str) -> str:
    """Return the name under which a run lists an event file: its writer's id, or its own path."""
    return writer_of_file(file) or file


def encode(calls: Calls) -> bytes:
    """Return the records that these calls add to an event file."""
    return b"".join(map(frame, serialised_events(calls)))


def serialised_events(calls: Calls) -> Iterator[bytes]:
    """Yield the event of each call, without its framing."""
    if calls.kind is CallKind.EVENT:
        yield from (event.SerializeToString() for event in calls.values)
    elif calls.kind in SCALAR_KINDS:
        yield from _serialised_scalars(calls)


def _serialised_scalars(calls: Calls) -> Iterator[bytes]:
    event = Event()  # refilling one event costs a small part of building another
    value = event.summary.value.add()
    tensor_values = None
    if calls.kind is not CallKind.SCALAR:
        value.metadata.plugin_data.plugin_name = "scalars"
    if calls.kind is CallKind.FLOAT_TENSOR:
        value.tensor.dtype = DT_FLOAT
        tensor_values = value.tensor.float_val
    elif calls.kind is CallKind.DOUBLE_TENSOR:
        value.tensor.dtype = DT_DOUBLE
        tensor_values = value.tensor.double_val
    columns = zip(calls.tags, calls.values, calls.steps, calls.walltimes, strict=True)
    for tag, number, step, walltime in columns:
        value.tag = tag
        event.step = step
        event.wall_time = walltime
        if tensor_values is None:
            value.simple_value = float(number)
        else:
            tensor_values[:] = [float(number)]
        yield event.SerializeToString()
