"""Builds W&B's own types from the data in summaries."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import wandb
from numpy.typing import NDArray
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData
from tensorboard.util.tensor_util import make_ndarray

from tbshim._base.records import Media
from tbshim._events.convert import mesh_data
from tbshim._replica.limits import check_table

_MAX_BINS = 512  # W&B's limit

_Built = TypeVar("_Built")


def built(value: Any) -> Any:
    """A value as `wandb.log` takes it."""
    if type(value) is not Media:
        return value
    if value.kind in ("images", "audio"):
        items = [(_image if value.kind == "images" else _audio)(part) for part in value.parts]
        return items[0] if len(items) == 1 else items
    builders: dict[str, Callable[..., Any]]
    builders = {"histogram": _binned, "tensor": _tensor_media, "mesh": _mesh, "table": _table}
    return builders[value.kind](*value.parts)


def _tensor_media(tag: str, plugin: str, tensor: Any) -> Any:
    array = _torch_tensor(tensor) if plugin == "tensor" else make_ndarray(tensor)
    if plugin == "histograms":  # TensorFlow 2: a left edge, a right edge and a count per bin
        return _histogram(array[:, 2], np.append(array[:, 0], array[-1, 1]))
    return _pr_curve(tag, array) if plugin == "pr_curves" else _table(array)


def _torch_tensor(tensor: Any) -> NDArray[Any]:
    """Torch's `add_tensor` fills some fields in a way that TensorBoard's reader misreads."""
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if tensor.half_val:
        return np.array(tensor.half_val, np.int32).view(np.float32).reshape(shape)
    if tensor.uint32_val:
        return np.array(tensor.uint32_val).reshape(shape)
    array: NDArray[Any] = make_ndarray(tensor)
    return array.astype(str) if np.iscomplexobj(array) else array


def _binned(proto: Any) -> Any:
    edges = np.clip([proto.min, *proto.bucket_limit], proto.min, proto.max)
    return _histogram(np.array(proto.bucket), edges)


def _mesh(parts: list[Any]) -> Any:
    arrays = {mesh_data(part).content_type: make_ndarray(part.tensor) for part in parts}
    colors, faces = arrays.get(MeshPluginData.COLOR), arrays.get(MeshPluginData.FACE)
    return _meshes(arrays[MeshPluginData.VERTEX], colors, faces)


def _histogram(counts: NDArray[Any], edges: NDArray[Any]) -> wandb.Histogram:
    filled = np.flatnonzero(counts)
    if filled.size:
        counts, edges = counts[filled[0] : filled[-1] + 1], edges[filled[0] : filled[-1] + 2]
    starts = np.arange(0, len(counts), -(-len(counts) // _MAX_BINS))
    merged = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    return wandb.Histogram(np_histogram=merged)


def _image(encoded: bytes) -> wandb.Image | wandb.Video:
    if encoded.startswith(b"GIF"):  # torch writes a video as an animated image
        return wandb.Video(io.BytesIO(encoded), format="gif")
    return _from_file(wandb.Image, encoded, ".jpg" if encoded.startswith(b"\xff\xd8") else ".png")


def _audio(encoded: bytes) -> wandb.Audio:
    return _from_file(wandb.Audio, encoded, ".wav")


def _pr_curve(title: str, data: NDArray[Any]) -> Any:
    """`data` holds four kinds of counts, then precision and recall, by threshold."""
    thresholds = np.linspace(0, 1, data.shape[1])
    curve = np.stack([data[5], data[4], thresholds], axis=1)[data[0] + data[1] > 0]
    points = wandb.Table(columns=["recall", "precision", "threshold"], data=curve.tolist())
    return wandb.plot.line(points, "recall", "precision", title=title)


def _meshes(vertices: NDArray[Any], colors: NDArray[Any] | None, faces: NDArray[Any] | None) -> Any:
    objects = []
    for index, points in enumerate(vertices):
        if colors is not None:
            points = np.hstack([points, colors[index] / (1 if faces is None else 255)])
        if faces is None:
            objects.append(wandb.Object3D(points))
        else:
            lines = [("v", *point) for point in points.tolist()]
            lines += [("f", *face) for face in (faces[index].astype(int) + 1).tolist()]
            text = "\n".join(" ".join(map(str, line)) for line in lines)
            objects.append(wandb.Object3D(io.StringIO(text), file_type="obj"))
    return objects[0] if len(objects) == 1 else objects


def _table(
    array: Any, labels: Sequence[Any] | None = None, header: Sequence[str] = ()
) -> wandb.Table:
    """One row for each index of the first dimension."""
    array = np.atleast_1d(array)
    check_table(array.shape)
    cells = array.reshape(len(array), -1)
    columns, rows = [f"D{index}" for index in range(cells.shape[1])], cells.tolist()
    if labels is not None:
        columns = [*header, *columns]
        rows = [[*label, *row] for label, row in zip(labels, rows, strict=True)]
    return wandb.Table(columns=list(columns), data=rows)


def _from_file(build: Callable[[str], _Built], content: bytes, suffix: str) -> _Built:
    """Given a file, wandb uploads these very bytes and needs no codec."""
    with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
        file.write(content)
    media = build(file.name)
    weakref.finalize(media, os.unlink, file.name)
    return media
