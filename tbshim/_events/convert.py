"""Reads the points out of an event, and tells the program's settings from them."""

import re
from collections.abc import Iterator
from typing import Any

from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData
from tensorboard.util.tensor_util import make_ndarray

from tbshim._base import redact
from tbshim._base.guard import Reporter
from tbshim._base.plain import parse_argument, plain_config
from tbshim._base.records import Media, Note, series_name

_TWO_COLUMNS = re.compile(r" *:?-+:? *\| *:?-+:? *")
_TENSORBOARD_ONLY = ("custom_scalars", "graph_keras_model", "graph_run_metadata_graph")


class Converter:
    def __init__(self, reporter: Reporter) -> None:
        self.argument_tags: set[str] | None = None  # None once a scalar has been seen
        self._reporter = reporter
        self._plugins: dict[str, str] = {}  # TensorFlow 1 names a tag's plugin only once
        self._arguments: dict[str, Any] = {}
        self._notes: list[Note] = []
        self._hparams_folders: set[str] = set()

    def points(self, event: Any, folder: str) -> list[tuple[str, Any]]:
        """Each (name, value): a number, a text, Media, or a dict of hyperparameters."""
        values = event.summary.value
        if len(values) == 1 and not folder and (only := values[0]).HasField("simple_value"):
            return [(only.tag, only.simple_value)]
        return [(series_name(folder, tag), value) for tag, value in self._convert(event.summary)]

    def sort(self, event: Any, folder: str) -> list[tuple[str, Any]]:
        """The points for rows, redacted. Those for the config or the summary become notes."""
        if folder in self._hparams_folders:
            metrics = {k: v for k, v in self._convert(event.summary) if isinstance(v, float)}
            self._notes += [Note("summary", {"values": metrics})] if metrics else []
        elif event.file_version and not folder:
            self.argument_tags = set()  # until the next scalar, texts are the program's arguments
        points = []
        for name, value in self.points(event, folder):
            if isinstance(value, dict):
                self._notes.append(Note("hparams", plain_config(value, self._reporter)))
                self._hparams_folders.update([folder] if folder else [])
            elif isinstance(value, str):
                if self.argument_tags is None or name in self.argument_tags:
                    points.append((name, redact.logged_text(name, value)))
                else:
                    self.argument_tags.add(name)
                    texts = _table_of_settings(value) or {name: value}
                    self._arguments.update({k: parse_argument(v) for k, v in texts.items()})
            elif folder not in self._hparams_folders:
                self.argument_tags = self.argument_tags if type(value) is Media else None
                points.append((name, value))
        return points

    def take_notes(self) -> list[Note]:
        notes, self._notes = self._notes, []
        if self._arguments:  # together, since one may quote a secret that a later one names
            notes.append(Note("arguments", plain_config(self._arguments, self._reporter)))
            self._arguments = {}
        return notes

    def _convert(self, summary: Any) -> Iterator[tuple[str, Any]]:
        mesh_parts = []
        for value in summary.value:
            field = value.WhichOneof("value")
            if plugin := value.metadata.plugin_data.plugin_name:
                self._plugins[value.tag] = plugin
            plugin = self._plugins.get(value.tag, "")
            if field == "simple_value":
                yield value.tag, value.simple_value
            elif plugin == "hparams":
                yield value.tag, _hparams(value)
            elif plugin == "mesh":
                mesh_parts.append(value)
            elif field == "tensor" and plugin not in _TENSORBOARD_ONLY:
                yield from _tensor_points(value.tag, plugin, value.tensor)
            elif field == "histo":
                yield value.tag, Media("histogram", (value.histo,), 2 * value.ByteSize())
            elif field == "image":
                yield value.tag, _encoded("images", [value.image.encoded_image_string])
            elif field == "audio":
                yield value.tag, _encoded("audio", [value.audio.encoded_audio_string])
        if mesh_parts:
            yield mesh_data(mesh_parts[0]).name, Media("mesh", (mesh_parts,), summary.ByteSize())


def _table_of_settings(text: str) -> dict[str, str]:
    """The rows of a Markdown table of names and values; nothing for any other text."""
    lines = [line.strip().removeprefix("|").removesuffix("|") for line in text.strip().splitlines()]
    if len(lines) < 3 or not _TWO_COLUMNS.fullmatch(lines[1]):
        return {}
    rows = [line.partition("|") for line in lines[2:]]
    is_table = all(bar and name.strip() for name, bar, _ in rows)
    return {name.strip(): value.strip() for name, _, value in rows} if is_table else {}


def mesh_data(value: Any) -> Any:
    return MeshPluginData.FromString(value.metadata.plugin_data.content)


def _tensor_points(tag: str, plugin: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    strings = tensor.string_val
    if plugin == "images":  # TensorFlow 2: width, height, then the images
        yield tag, _encoded(plugin, strings[2:])
    elif plugin == "audio":  # TensorFlow 2: each clip, then its label
        yield tag, _encoded(plugin, strings[::2])
    elif tensor.dtype == DT_STRING:
        if plugin in ("text", ""):
            text = "\n".join(string.decode(errors="replace") for string in strings)
            yield tag.removesuffix("/text_summary"), text
    elif plugin == "scalars" or not (plugin or tensor.tensor_shape.dim):
        numbers = tensor.float_val or tensor.double_val
        yield tag, numbers[0] if numbers else make_ndarray(tensor).item()
    else:
        yield tag, Media("tensor", (tag, plugin, tensor), 2 * tensor.ByteSize())


def _encoded(kind: str, items: list[bytes]) -> Media:
    return Media(kind, tuple(items), sum(map(len, items)))


def _hparams(value: Any) -> dict[str, Any]:
    session = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info
    values = {
        name: getattr(item, item.WhichOneof("kind") or "string_value")
        for name, item in session.hparams.items()
    }
    # The format keeps every number as a float.
    return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in values.items()}
