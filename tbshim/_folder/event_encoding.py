"""Encodes calls as torch's writer would, less any secret, and decodes scalars in bulk.

A simple scalar is an event with only a time, a step, one tag and its `simple_value`. Most events
are simple scalars, and handling many at once is far faster than a protobuf call for each.
"""

import functools
import struct
import time
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SourceMetadata
from tensorboard.compat.proto.types_pb2 import DT_DOUBLE, DT_FLOAT
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tbshim._base import redact
from tbshim._base.records import SCALAR_KINDS, CallKind, Calls
from tbshim._base.reporter import OnProblem
from tbshim._folder import event_files
from tbshim._folder.event_files import MAX_SCALAR_BYTES, StoredEvent, read_events

if TYPE_CHECKING:
    from tbshim._folder.scalar_block import ScalarBlock

_TORCH_WRITER = "tensorboard.summary.writer.event_file_writer"
# About 2,500 scalars, which hides the cost of a call to NumPy.
_BLOCK_BYTES = 128 * 1024
# Fewer bytes are read event by event, so most uploader processes do without NumPy's 10 MB.
_MIN_BULK_BYTES = 16 * 1024
_MIN_BULK_SCALARS = 8

_pack_walltime = functools.partial(struct.Struct("<Bd").pack, 0x09)
_pack_value = struct.Struct("<f").pack


class SimpleScalars(NamedTuple):
    """Consecutive simple scalars, as columns."""

    tags: list[str]
    values: list[float]
    steps: list[int]
    walltimes: list[float]


class StoredScalars(NamedTuple):
    """Consecutive simple scalars, the file offset of the first, and the offset after each."""

    start: int
    ends: list[int]
    scalars: SimpleScalars

    @property
    def end(self) -> int:
        return self.ends[-1]


def file_header() -> bytes:
    """Return the record with which an event file starts."""
    source = SourceMetadata(writer=_TORCH_WRITER)
    event = Event(wall_time=time.time(), file_version="brain.Event:2", source_metadata=source)
    return event_files.frame(event.SerializeToString())


def serialised_events(calls: Calls) -> list[bytes]:
    """Return the serialised event of each call, with secrets removed."""
    if calls.kind is CallKind.EVENT:
        for event in calls.values:
            _remove_secrets(event)
        return [event.SerializeToString() for event in calls.values]
    if calls.kind not in SCALAR_KINDS:
        return []
    if any(redact.scrub_name(tag) != tag for tag in set(calls.tags)):
        calls = calls._replace(tags=list(map(redact.scrub_name, calls.tags)))
    if calls.kind is CallKind.SCALAR and all(calls.walltimes):  # protobuf omits a time of 0
        return _serialise_in_bulk(calls)
    return list(_serialise_one_by_one(calls))


def read_simple_scalars(path: Path, start: int, stop: int, count: int) -> SimpleScalars | None:
    """Return the events between two offsets, if they are `count` undamaged simple scalars.

    Otherwise, and near the file's end, return None. Raises OSError if the file cannot be read.
    """
    status = path.stat()
    if not 0 < stop - start <= count * MAX_SCALAR_BYTES or status.st_size < start + _MIN_BULK_BYTES:
        return None
    if stop - start > _MIN_BULK_BYTES:
        block = _read_block(path, start, stop - start)
    else:  # the next calls will ask for the events that follow
        version = status.st_size, status.st_ctime_ns
        block = _cached_block(path, start - start % _BLOCK_BYTES, version)
    indexes = block.find(start, stop, count)
    return SimpleScalars(*block.columns(indexes)) if indexes else None


def read_in_bulk(
    path: Path, start: int, stop: int, on_corrupt: OnProblem
) -> Iterator[StoredEvent | StoredScalars]:
    """Yield what `read_events` does, except that consecutive simple scalars come as one item."""
    while stop - start >= _MIN_BULK_BYTES:
        block_end = min(stop, start + _BLOCK_BYTES)
        block = _read_block(path, start, block_end - start)
        groups = block.groups_by_offset(_MIN_BULK_SCALARS)
        events = None
        while start < block_end - MAX_SCALAR_BYTES:
            item: StoredEvent | StoredScalars | None
            if indexes := groups.get(start):
                scalars = SimpleScalars(*block.columns(indexes))
                item = StoredScalars(start, block.ends[indexes].tolist(), scalars)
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
    from tbshim._folder.scalar_block import ScalarBlock  # it imports NumPy

    return ScalarBlock(event_files.read_bytes(path, start, size), start)


@functools.lru_cache(maxsize=64)  # of 100 kB each, for files that are read side by side
def _cached_block(path: Path, start: int, file_version: object) -> "ScalarBlock":
    return _read_block(path, start, _BLOCK_BYTES + _MIN_BULK_BYTES)


def _serialise_in_bulk(calls: Calls) -> list[bytes]:
    """Return simple scalars as protobuf would write them, by joining their encoded fields."""
    step_fields = {step: Event(step=step).SerializeToString() for step in set(calls.steps)}
    fields = zip(
        map(_pack_walltime, calls.walltimes),
        map(step_fields.__getitem__, calls.steps),
        map(_summary_up_to_value, calls.tags),
        map(_pack_value, array("f", calls.values)),  # the array makes a huge value infinite
        strict=True,
    )
    return list(map(b"".join, fields))


@functools.lru_cache(maxsize=2**15)  # more tags than nearly any run has, in a few MB at most
def _summary_up_to_value(tag: str) -> bytes:
    event = Event()
    event.summary.value.add(tag=tag, simple_value=0)
    return bytes(event.SerializeToString()).removesuffix(_pack_value(0))


def _serialise_one_by_one(calls: Calls) -> Iterator[bytes]:
    """Yield the serialised events of scalars of any kind."""
    event = Event()  # refilling one event is much cheaper than building another
    value = event.summary.value.add()
    tensor_values = None
    if calls.kind is not CallKind.SCALAR:
        is_double = calls.kind is CallKind.DOUBLE_TENSOR
        value.metadata.plugin_data.plugin_name = "scalars"
        value.tensor.dtype = DT_DOUBLE if is_double else DT_FLOAT
        tensor_values = value.tensor.double_val if is_double else value.tensor.float_val
    columns = zip(calls.tags, calls.values, calls.steps, calls.walltimes, strict=True)
    for tag, number, step, walltime in columns:
        value.tag, event.step, event.wall_time = tag, step, walltime
        if tensor_values is None:
            value.simple_value = float(number)
        else:
            tensor_values[:] = [float(number)]
        yield event.SerializeToString()


def _remove_secrets(event: Any) -> None:
    """Redact an event's tags, texts and hyperparameters. An event without secrets is unchanged."""
    for value in event.summary.value:
        plugin = value.metadata.plugin_data
        if plugin.plugin_name == "hparams":
            plugin.content = _redacted_hparams(plugin.content)
        elif plugin.plugin_name in ("text", ""):
            name = value.tag.removesuffix("/text_summary")
            for index, encoded in enumerate(value.tensor.string_val):
                text = redact.logged_text(name, encoded.decode(errors="surrogateescape"))
                value.tensor.string_val[index] = text.encode(errors="surrogateescape")
        if (tag := redact.scrub_name(value.tag)) != value.tag:
            value.tag = tag


def _redacted_hparams(content: bytes) -> bytes:
    """Return the serialised data of the hparams plugin without secrets."""
    try:
        data = HParamsPluginData.FromString(content)
    except DecodeError:
        return content
    settings = list(data.session_start_info.hparams.items())
    for info in data.experiment.hparam_infos:
        settings += [(info.name, choice) for choice in info.domain_discrete.values]
    for name, setting in settings:  # first, since a value may quote the secret of a later setting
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
