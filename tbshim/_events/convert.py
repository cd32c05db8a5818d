"""Reads the points out of a summary, for live logging and for `tbshim sync` alike."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData
from tensorboard.util.tensor_util import make_ndarray

from tbshim._base.records import Media
from tbshim._wandb import media

_TENSORBOARD_ONLY = ("custom_scalars", "graph_keras_model", "graph_run_metadata_graph")


class Converter:
    """Yields (tag, value): a number, a text, Media, or a dict of hyperparameters."""

    def __init__(self) -> None:
        self._plugins: dict[str, str] = {}  # TensorFlow 1 names a tag's plugin only once

    def points(self, summary: Any) -> Iterator[tuple[str, Any]]:
        mesh_parts = []
        for value in summary.value:
            field = value.WhichOneof("value")
            if field == "simple_value":
                yield value.tag, value.simple_value
                continue
            if plugin := value.metadata.plugin_data.plugin_name:
                self._plugins[value.tag] = plugin
            plugin = self._plugins.get(value.tag, "")
            if plugin == "hparams":
                yield value.tag, _hparams(value)
            elif plugin == "mesh":
                mesh_parts.append(value)
            elif field == "tensor" and plugin not in _TENSORBOARD_ONLY:
                yield from _tensor_points(value.tag, plugin, value.tensor)
            elif field == "histo":
                yield value.tag, Media(partial(_histogram, value.histo), 2 * value.ByteSize())
            elif field == "image":
                yield value.tag, _encoded(media.image, [value.image.encoded_image_string])
            elif field == "audio":
                yield value.tag, _encoded(media.audio, [value.audio.encoded_audio_string])
        if mesh_parts:
            mesh = Media(partial(_mesh, mesh_parts), summary.ByteSize())
            yield _mesh_data(mesh_parts[0]).name, mesh


def _tensor_points(tag: str, plugin: str, tensor: Any) -> Iterator[tuple[str, Any]]:
    strings = tensor.string_val
    if plugin == "images":  # TensorFlow 2: width, height, then the images
        yield tag, _encoded(media.image, strings[2:])
    elif plugin == "audio":  # TensorFlow 2: each clip, then its label
        yield tag, _encoded(media.audio, strings[::2])
    elif tensor.dtype == DT_STRING:
        if plugin in ("text", ""):
            text = "\n".join(string.decode(errors="replace") for string in strings)
            yield tag.removesuffix("/text_summary"), text
    elif plugin == "scalars" or not (plugin or tensor.tensor_shape.dim):
        numbers = tensor.float_val or tensor.double_val
        yield tag, numbers[0] if numbers else make_ndarray(tensor).item()
    else:
        yield tag, Media(partial(_tensor_media, tag, plugin, tensor), 2 * tensor.ByteSize())


def _tensor_media(tag: str, plugin: str, tensor: Any) -> Any:
    array = _torch_tensor(tensor) if plugin == "tensor" else make_ndarray(tensor)
    if plugin == "histograms":  # TensorFlow 2: a left edge, a right edge and a count per bin
        return media.histogram(array[:, 2], np.append(array[:, 0], array[-1, 1]))
    return media.pr_curve(tag, array) if plugin == "pr_curves" else media.table(array)


def _torch_tensor(tensor: Any) -> NDArray[Any]:
    """Torch's `add_tensor` fills some fields in a way that TensorBoard's reader misreads."""
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if tensor.half_val:
        return np.array(tensor.half_val, np.int32).view(np.float32).reshape(shape)
    if tensor.uint32_val:
        return np.array(tensor.uint32_val).reshape(shape)
    array: NDArray[Any] = make_ndarray(tensor)
    return array.astype(str) if np.iscomplexobj(array) else array


def _histogram(histogram: Any) -> Any:
    edges = np.clip([histogram.min, *histogram.bucket_limit], histogram.min, histogram.max)
    return media.histogram(np.array(histogram.bucket), edges)


def _encoded(build: Any, items: list[bytes]) -> Media:
    return Media(partial(media.batch, build, items), sum(map(len, items)))


def _mesh_data(value: Any) -> Any:
    return MeshPluginData.FromString(value.metadata.plugin_data.content)


def _mesh(parts: list[Any]) -> Any:
    arrays = {_mesh_data(part).content_type: make_ndarray(part.tensor) for part in parts}
    colors, faces = arrays.get(MeshPluginData.COLOR), arrays.get(MeshPluginData.FACE)
    return media.meshes(arrays[MeshPluginData.VERTEX], colors, faces)


def _hparams(value: Any) -> dict[str, Any]:
    session = HParamsPluginData.FromString(value.metadata.plugin_data.content).session_start_info
    values = {
        name: getattr(item, item.WhichOneof("kind") or "string_value")
        for name, item in session.hparams.items()
    }
    # The format keeps every number as a float.
    return {k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in values.items()}
