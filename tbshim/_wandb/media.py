"""Converts the data in TensorBoard summaries to W&B's media types."""

import io
import math
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import wandb
from numpy.typing import NDArray
from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData
from tensorboard.util.tensor_util import make_ndarray

from tbshim._base.records import Media
from tbshim._folder.event_points import mesh_data
from tbshim._runs.protocols import check_table

_MAX_BINS = 512  # W&B's limit


def build(media: Media) -> Any:
    """Return a value as `wandb.log` takes it. Raises if the data is invalid."""
    builders: dict[str, Callable[..., Any]] = {
        "images": lambda *images: [_image(image) for image in images],
        "audio": lambda *clips: [_from_file(wandb.Audio, clip, ".wav") for clip in clips],
        "histogram": _histogram_of_proto,
        "tensor": _tensor,
        "mesh": _meshes,
        "table": _table,
        "trials": _trials,
    }
    value = builders[media.kind](*media.parts)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _image(encoded: bytes) -> Any:
    if encoded.startswith(b"GIF"):  # torch writes a video as an animated image
        return wandb.Video(io.BytesIO(encoded), format="gif")
    return _from_file(wandb.Image, encoded, ".jpg" if encoded.startswith(b"\xff\xd8") else ".png")


def _from_file(media_type: Callable[[str], Any], content: bytes, suffix: str) -> Any:
    """Build media from a temporary file, so that wandb uploads these bytes and needs no codec."""
    with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
        file.write(content)
    try:
        media = media_type(file.name)
    except BaseException:
        os.unlink(file.name)
        raise
    weakref.finalize(media, os.unlink, file.name)
    return media


def _tensor(tag: str, plugin: str, tensor: Any) -> Any:
    """Return a histogram, a chart or a table, depending on the summary's TensorBoard plugin."""
    if plugin == "tensor":
        return _table(_array_of_add_tensor(tensor))
    array = make_ndarray(tensor)
    if plugin == "histograms":  # from TensorFlow 2
        left_edges, right_edges, counts = array.T
        return _histogram(counts, np.append(left_edges, right_edges[-1]))
    if plugin == "pr_curves":
        return _pr_curve(tag, array)
    return _table(array)


def _array_of_add_tensor(tensor: Any) -> NDArray[Any]:
    """Decode a tensor of torch's `add_tensor`, some of whose fields TensorBoard misreads."""
    shape = [dimension.size for dimension in tensor.tensor_shape.dim]
    if tensor.half_val:
        return np.array(tensor.half_val, np.int32).view(np.float32).reshape(shape)
    if tensor.uint32_val:
        return np.array(tensor.uint32_val).reshape(shape)
    array: NDArray[Any] = make_ndarray(tensor)
    return array.astype(str) if np.iscomplexobj(array) else array


def _histogram_of_proto(proto: Any) -> wandb.Histogram:
    edges = np.clip([proto.min, *proto.bucket_limit], proto.min, proto.max)
    return _histogram(np.array(proto.bucket), edges)


def _histogram(counts: NDArray[Any], edges: NDArray[Any]) -> wandb.Histogram:
    """Return a histogram without empty bins at its ends, and with bins merged to fit the limit."""
    filled = np.flatnonzero(counts)
    if filled.size:
        counts = counts[filled[0] : filled[-1] + 1]
        edges = edges[filled[0] : filled[-1] + 2]
    starts = np.arange(0, len(counts), math.ceil(len(counts) / _MAX_BINS))
    merged_counts = np.add.reduceat(counts, starts)
    merged_edges = np.append(edges[starts], edges[-1])
    return wandb.Histogram(np_histogram=(merged_counts, merged_edges))


def _pr_curve(title: str, data: NDArray[Any]) -> Any:
    """Return a line chart of precision against recall."""
    true_positives, false_positives, _, _, precision, recall = data
    thresholds = np.linspace(0, 1, len(recall))
    curve = np.stack([recall, precision, thresholds], axis=1)[true_positives + false_positives > 0]
    points = wandb.Table(columns=["recall", "precision", "threshold"], data=curve.tolist())
    return wandb.plot.line(points, "recall", "precision", title=title)


def _meshes(parts: list[Any]) -> list[wandb.Object3D]:
    """Return a batch of meshes. Each part holds the vertices, colors or faces of all of them."""
    arrays = {mesh_data(part).content_type: make_ndarray(part.tensor) for part in parts}
    vertices = arrays[MeshPluginData.VERTEX]
    absent = [None] * len(vertices)
    colors = arrays.get(MeshPluginData.COLOR, absent)
    faces = arrays.get(MeshPluginData.FACE, absent)
    return [_mesh(vertices[i], colors[i], faces[i]) for i in range(len(vertices))]


def _mesh(
    vertices: NDArray[Any], colors: NDArray[Any] | None, faces: NDArray[Any] | None
) -> wandb.Object3D:
    """Return a point cloud or, with faces, an OBJ file."""
    if faces is None:
        return wandb.Object3D(vertices if colors is None else np.hstack([vertices, colors]))
    if colors is not None:
        vertices = np.hstack([vertices, colors / 255])
    lines = [("v", *vertex) for vertex in vertices.tolist()]
    lines += [("f", *face) for face in (faces.astype(int) + 1).tolist()]  # OBJ counts from 1
    text = "\n".join(" ".join(map(str, line)) for line in lines)
    return wandb.Object3D(io.StringIO(text), file_type="obj")


def _table(
    array: Any, labels: Sequence[Any] | None = None, header: Sequence[str] = ()
) -> wandb.Table:
    """Return a table with one row for each index of the array's first dimension."""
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
    """Return a table with one row for each `add_hparams` trial."""
    names = list(dict.fromkeys(name for values in trials.values() for name in values))
    rows = [[trial, *map(values.get, names)] for trial, values in trials.items()]
    return wandb.Table(columns=["trial name", *names], data=rows, allow_mixed_types=True)
