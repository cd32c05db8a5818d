"""Encodes calls as torch's writer would, less any secret, and decodes scalars in bulk."""

import functools
import struct
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SourceMetadata
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tbshim._base import redact
from tbshim._base.records import SCALAR_KINDS, CallKind, Calls
from tbshim._base.redact import scrub_name
from tbshim._folder.event_files import (
    MAX_SCALAR_BYTES,
    StoredEvent,
    frame,
    frame_all,
    read_bytes,
    read_events,
)

if TYPE_CHECKING:
    from tbshim._folder.scalar_block import ScalarBlock

# Takes secrets out of an event: the one way in which our event files differ from torch's.


def remove_secrets(event: Any) -> None:
    """Redact an event's tags, texts and hyperparameters, in place. Without any, no byte changes."""
    for value in event.summary.value:
        plugin = value.metadata.plugin_data
        if plugin.plugin_name == "hparams":
            plugin.content = _redacted_hparams(plugin.content)
        elif plugin.plugin_name in ("text", ""):
            _redact_texts(value)
        if (tag := redact.scrub_name(value.tag)) != value.tag:
            value.tag = tag


def _redact_texts(value: Any) -> None:
    tag = value.tag.removesuffix("/text_summary")
    for index, encoded in enumerate(value.tensor.string_val):
        text = redact.logged_text(tag, encoded.decode(errors="surrogateescape"))
        value.tensor.string_val[index] = text.encode(errors="surrogateescape")


def _redacted_hparams(content: bytes) -> bytes:
    try:
        data = HParamsPluginData.FromString(content)
    except DecodeError:
        return content
    settings = list(data.session_start_info.hparams.items())
    for info in data.experiment.hparam_infos:
        settings += [(info.name, choice) for choice in info.domain_discrete.values]
    for name, setting in settings:  # first, since one may quote a secret that a later one names
        redact.learn_from(setting.string_value)
        redact.remember_if_secret(name, setting.string_value)
    has_changed = False
    for name, setting in settings:
        text = setting.string_value
        clean = redact.REDACTED if redact.remember_if_secret(name, text) else redact.scrub(text)
        if clean != text:
            setting.string_value = clean
            has_changed = True
    for info in data.experiment.metric_infos:
        if (tag := redact.scrub_name(info.name.tag)) != info.name.tag:
            info.name.tag = tag
            has_changed = True
    return bytes(data.SerializeToString()) if has_changed else content


# Writes and reads many events of the commonest kind at once, far faster than one by one.
#
# A plain scalar is an event with a time, a step, one tag and its `simple_value`, and nothing else.

# Some 2,500 scalars, which hides the cost of a call to NumPy.
_BLOCK_BYTES = 128 * 1024
# Fewer are read one by one. So the uploader process of most jobs does without NumPy, and its 10 MB.
_MIN_BYTES = 16 * 1024
_MIN_STRETCH = 8
_ZERO_AS_FLOAT = bytes(4)
_pack_walltime = functools.partial(struct.Struct("<Bd").pack, 0x09)
_pack_value = struct.Struct("<f").pack
# More tags than nearly any run has, in a few MB at most.
_CACHED_TAGS = 2**15


class SimpleScalars(NamedTuple):
    """Neighbouring events, as columns."""

    tags: list[str]
    values: list[float]
    steps: list[int]
    walltimes: list[float]


class StoredScalars(NamedTuple):
    """Neighbouring events, the offset of the first in its file, and the offset after each."""

    start: int
    ends: list[int]
    scalars: SimpleScalars

    @property
    def end(self) -> int:
        return self.ends[-1]


def serialise_scalars(scalars: SimpleScalars) -> list[bytes]:
    """Return the events as protobuf would write them. No wall time may be 0, which it omits."""
    step_fields = {step: Event(step=step).SerializeToString() for step in set(scalars.steps)}
    fields = zip(
        map(_pack_walltime, scalars.walltimes),
        map(step_fields.__getitem__, scalars.steps),
        map(_summary_up_to_value, scalars.tags),
        map(_pack_value, array("f", scalars.values)),  # the array makes a huge value infinite
        strict=True,
    )
    return list(map(b"".join, fields))


def read_simple_scalars(path: Path, start: int, stop: int, count: int) -> SimpleScalars | None:
    """Return the events between two offsets, if they are `count` undamaged plain scalars.

    Otherwise, and near the file's end, return None. Raises OSError if the file cannot be read.
    """
    status = path.stat()
    if not 0 < stop - start <= count * MAX_SCALAR_BYTES or status.st_size < start + _MIN_BYTES:
        return None
    if stop - start > _MIN_BYTES:
        block = _read_block(path, start, stop - start)
    else:  # the next calls will ask for what follows
        block = _shared_block(
            path, start - start % _BLOCK_BYTES, status.st_size, status.st_ctime_ns
        )
    part = block.filling(start, stop)
    return _scalars_in(block, part) if part and part.stop - part.start == count else None


def read_in_bulk(
    path: Path, start: int, stop: int, on_corrupt: Callable[[str], None]
) -> Iterator[StoredEvent | StoredScalars]:
    """As `read_events`, but a stretch of plain scalars comes as one item."""
    while stop - start >= _MIN_BYTES:
        block_end = min(stop, start + _BLOCK_BYTES)
        block = _read_block(path, start, block_end - start)
        stretches = (part for part in block.stretches() if part.stop - part.start >= _MIN_STRETCH)
        by_start = {int(block.starts[part.start]): part for part in stretches}
        events = None
        while start < block_end - MAX_SCALAR_BYTES:
            item: StoredEvent | StoredScalars | None
            if part := by_start.get(start):
                item = StoredScalars(start, block.ends[part].tolist(), _scalars_in(block, part))
                events = None
            else:
                events = events or read_events(path, start, stop, on_corrupt)
                item = next(events, None)
            if item is None:
                return
            yield item
            start = item.end
    yield from read_events(path, start, stop, on_corrupt)


def _read_block(path: Path, start: int, size: int) -> "ScalarBlock":
    from tbshim._folder.scalar_block import ScalarBlock  # see _MIN_BYTES

    return ScalarBlock(read_bytes(path, start, size), start)


@functools.lru_cache(maxsize=64)  # of 100 kB each, for files that are read side by side
def _shared_block(path: Path, start: int, file_size: int, changed_at: int) -> "ScalarBlock":
    """The last two arguments keep the cache from answering for a file that has changed."""
    return _read_block(path, start, _BLOCK_BYTES + _MIN_BYTES)


def _scalars_in(block: "ScalarBlock", part: slice) -> SimpleScalars:
    columns = block.tags, block.values, block.steps, block.walltimes
    return SimpleScalars(*(column[part].tolist() for column in columns))


@functools.lru_cache(maxsize=_CACHED_TAGS)
def _summary_up_to_value(tag: str) -> bytes:
    event = Event()
    event.summary.value.add(tag=tag, simple_value=0)
    return bytes(event.SerializeToString()).removesuffix(_ZERO_AS_FLOAT)


# Encodes calls as torch's writer would, less any secret.

_TORCH_WRITER = "tensorboard.summary.writer.event_file_writer"


def file_header() -> bytes:
    """Return the record with which an event file starts."""
    source = SourceMetadata(writer=_TORCH_WRITER)
    event = Event(wall_time=time.time(), file_version="brain.Event:2", source_metadata=source)
    return frame(event.SerializeToString())


def encode_calls(calls: Calls) -> bytes:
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
        return serialise_scalars(
            SimpleScalars(calls.tags, calls.values, calls.steps, calls.walltimes)
        )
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
