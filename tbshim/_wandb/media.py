"""Builds W&B's own types from the data in summaries."""

import io
import math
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
from tbshim._folder.event_points import mesh_data
from tbshim._runs.protocols import check_table

_MAX_BINS = 512  # W&B's limit

_Built = TypeVar("_Built")


def build(media: Media) -> Any:
    """Return a value as `wandb.log` takes it. Raises if the data makes no sense."""
    builders: dict[str, Callable[..., Any]] = {
        "images": _images,
        "audio": _audio,
        "histogram": _histogram_of_proto,
        "tensor": _tensor,
        "mesh": _meshes,
        "table": _table,
        "trials": _trials,
    }
    return builders[media.kind](*media.parts)


def _images(*encoded: bytes) -> Any:
    return _one_or_list([_image(image) for image in encoded])


def _image(encoded: bytes) -> wandb.Image | wandb.Video:
    if encoded.startswith(b"GIF"):  # torch writes a video as an animated image
        return wandb.Video(io.BytesIO(encoded), format="gif")
    if encoded.startswith(b"\xff\xd8"):
        return _from_file(wandb.Image, encoded, ".jpg")
    return _from_file(wandb.Image, encoded, ".png")


def _audio(*encoded: bytes) -> Any:
    return _one_or_list([_from_file(wandb.Audio, clip, ".wav") for clip in encoded])


def _tensor(tag: str, plugin: str, tensor: Any) -> Any:
    if plugin == "tensor":
        return _table(_array_of_add_tensor(tensor))
    array = make_ndarray(tensor)
    if plugin == "histograms":  # TensorFlow 2's
        left_edges, right_edges, counts = array.T
        return _histogram(counts, np.append(left_edges, right_edges[-1]))
    if plugin == "pr_curves":
        return _pr_curve(tag, array)
    return _table(array)


def _array_of_add_tensor(tensor: Any) -> NDArray[Any]:
    """Torch's `add_tensor` fills some fields in a way that TensorBoard's reader misreads."""
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if tensor.half_val:
        return np.array(tensor.half_val, np.int32).view(np.float32).reshape(shape)
    if tensor.uint32_val:
        return np.array(tensor.uint32_val).reshape(shape)
    array: NDArray[Any] = make_ndarray(tensor)
    if np.iscomplexobj(array):
        return array.astype(str)
    return array


def _histogram_of_proto(proto: Any) -> wandb.Histogram:
    edges = np.clip([proto.min, *proto.bucket_limit], proto.min, proto.max)
    return _histogram(np.array(proto.bucket), edges)


def _histogram(counts: NDArray[Any], edges: NDArray[Any]) -> wandb.Histogram:
    """Empty bins at both ends are cut off, and neighbours are merged until the rest fit."""
    filled = np.flatnonzero(counts)
    if filled.size:
        counts = counts[filled[0] : filled[-1] + 1]
        edges = edges[filled[0] : filled[-1] + 2]
    starts = np.arange(0, len(counts), math.ceil(len(counts) / _MAX_BINS))
    merged_counts = np.add.reduceat(counts, starts)
    merged_edges = np.append(edges[starts], edges[-1])
    return wandb.Histogram(np_histogram=(merged_counts, merged_edges))


def _pr_curve(title: str, data: NDArray[Any]) -> Any:
    true_positives, false_positives, _, _, precision, recall = data
    thresholds = np.linspace(0, 1, len(recall))
    curve = np.stack([recall, precision, thresholds], axis=1)[true_positives + false_positives > 0]
    points = wandb.Table(columns=["recall", "precision", "threshold"], data=curve.tolist())
    return wandb.plot.line(points, "recall", "precision", title=title)


def _meshes(parts: list[Any]) -> Any:
    """Each array has one entry for each mesh of a batch."""
    arrays = {mesh_data(part).content_type: make_ndarray(part.tensor) for part in parts}
    meshes = []
    for index in range(len(arrays[MeshPluginData.VERTEX])):
        of_mesh = {content: array[index] for content, array in arrays.items()}
        colors = of_mesh.get(MeshPluginData.COLOR)
        faces = of_mesh.get(MeshPluginData.FACE)
        meshes.append(_mesh(of_mesh[MeshPluginData.VERTEX], colors, faces))
    return _one_or_list(meshes)


def _mesh(
    vertices: NDArray[Any], colors: NDArray[Any] | None, faces: NDArray[Any] | None
) -> wandb.Object3D:
    """Return a point cloud or, with faces, an OBJ file."""
    if faces is None:
        if colors is not None:
            vertices = np.hstack([vertices, colors])
        return wandb.Object3D(vertices)
    if colors is not None:
        vertices = np.hstack([vertices, colors / 255])
    lines = [("v", *vertex) for vertex in vertices.tolist()]
    lines += [("f", *face) for face in (faces.astype(int) + 1).tolist()]  # OBJ counts from 1
    text = "\n".join(" ".join(map(str, line)) for line in lines)
    return wandb.Object3D(io.StringIO(text), file_type="obj")


def _table(
    array: Any, labels: Sequence[Any] | None = None, header: Sequence[str] = ()
) -> wandb.Table:
    """The table has one row for each index of the array's first dimension."""
    array = np.atleast_1d(array)
    check_table(array.shape)
    cells = array.reshape(len(array), -1)
    columns = [f"D{index}" for index in range(cells.shape[1])]
    rows = cells.tolist()
    if labels is not None:
        columns = [*header, *columns]
        rows = [[*label, *row] for label, row in zip(labels, rows, strict=True)]
    return wandb.Table(columns=list(columns), data=rows)


def _trials(trials: dict[str, dict[str, Any]]) -> wandb.Table:
    names = list(dict.fromkeys(name for values in trials.values() for name in values))
    rows = [[trial, *map(values.get, names)] for trial, values in trials.items()]
    return wandb.Table(columns=["trial name", *names], data=rows, allow_mixed_types=True)


def _one_or_list(items: list[Any]) -> Any:
    if len(items) == 1:
        return items[0]
    return items


def _from_file(kind: Callable[[str], _Built], content: bytes, suffix: str) -> _Built:
    """Given a file, wandb uploads these very bytes and needs no codec."""
    with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
        file.write(content)
    try:
        media = kind(file.name)
    except BaseException:
        os.unlink(file.name)
        raise
    weakref.finalize(media, os.unlink, file.name)
    return media
