"""Encodes calls as torch's writer would, less any secret."""

import time
from collections.abc import Iterator

from tensorboard.compat.proto.event_pb2 import Event, SourceMetadata
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT

from tbshim._base.records import SCALAR_KINDS, CallKind, Calls
from tbshim._base.redact import scrub_name
from tbshim._folder.events.event_secrets import remove_secrets
from tbshim._folder.events.framing import frame, frame_all
from tbshim._folder.events.plain_scalars import PlainScalars, serialise

_TORCH_WRITER = "tensorboard.summary.writer.event_file_writer"


def file_header() -> bytes:
    """Return the record with which an event file starts."""
    source = SourceMetadata(writer=_TORCH_WRITER)
    event = Event(wall_time=time.time(), file_version="brain.Event:2", source_metadata=source)
    return frame(event.SerializeToString())


def encode(calls: Calls) -> bytes:
    """Return the records that these calls add to an event file."""
    return frame_all(serialised_events(calls))


def serialised_events(calls: Calls) -> list[bytes]:
    """Return the event of each call, without its framing."""
    if calls.kind is CallKind.EVENT:
        for event in calls.values:
            remove_secrets(event)
        return [event.SerializeToString() for event in calls.values]
    if calls.kind not in SCALAR_KINDS:
        return []
    if any(scrub_name(tag) != tag for tag in set(calls.tags)):
        calls = calls._replace(tags=list(map(scrub_name, calls.tags)))
    if calls.kind is CallKind.SCALAR and all(calls.walltimes):
        return serialise(PlainScalars(calls.tags, calls.values, calls.steps, calls.walltimes))
    return list(_serialised_scalars(calls))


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
