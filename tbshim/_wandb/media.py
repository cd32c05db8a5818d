"""Builds W&B's own types from the data in summaries."""

from __future__ import annotations

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import wandb
from numpy.typing import NDArray

MAX_TABLE_ROWS = 10_000
MAX_TABLE_CELLS = 250_000
_MAX_BINS = 512  # W&B's limit

_Built = TypeVar("_Built")


def histogram(counts: NDArray[Any], edges: NDArray[Any]) -> wandb.Histogram:
    filled = np.flatnonzero(counts)
    if filled.size:
        counts, edges = counts[filled[0] : filled[-1] + 1], edges[filled[0] : filled[-1] + 2]
    starts = np.arange(0, len(counts), -(-len(counts) // _MAX_BINS))
    merged = np.add.reduceat(counts, starts), np.append(edges[starts], edges[-1])
    return wandb.Histogram(np_histogram=merged)


def image(encoded: bytes) -> wandb.Image | wandb.Video:
    if encoded.startswith(b"GIF"):  # torch writes a video as an animated image
        return wandb.Video(io.BytesIO(encoded), format="gif")
    return _from_file(wandb.Image, encoded, ".jpg" if encoded.startswith(b"\xff\xd8") else ".png")


def audio(encoded: bytes) -> wandb.Audio:
    return _from_file(wandb.Audio, encoded, ".wav")


def batch(build: Callable[[bytes], Any], encoded: Sequence[bytes]) -> Any:
    return build(encoded[0]) if len(encoded) == 1 else [build(item) for item in encoded]


def pr_curve(title: str, data: NDArray[Any]) -> Any:
    """`data` holds four kinds of counts, then precision and recall, by threshold."""
    thresholds = np.linspace(0, 1, data.shape[1])
    curve = np.stack([data[5], data[4], thresholds], axis=1)[data[0] + data[1] > 0]
    points = wandb.Table(columns=["recall", "precision", "threshold"], data=curve.tolist())
    return wandb.plot.line(points, "recall", "precision", title=title)


def meshes(vertices: NDArray[Any], colors: NDArray[Any] | None, faces: NDArray[Any] | None) -> Any:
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


def table(
    array: NDArray[Any], labels: Sequence[Any] | None = None, header: Sequence[Any] | None = None
) -> wandb.Table:
    """One row for each index of the first dimension."""
    array = np.atleast_1d(array)
    if len(array) > MAX_TABLE_ROWS or array.size > MAX_TABLE_CELLS:
        limit = f"{MAX_TABLE_ROWS:,} rows and {MAX_TABLE_CELLS:,} cells"
        raise ValueError(f"a table takes {limit}; this has shape {array.shape}")
    cells = array.reshape(len(array), -1)
    columns, rows = [f"D{index}" for index in range(cells.shape[1])], cells.tolist()
    if labels is not None:
        columns = [*map(str, header or ["label"]), *columns]
        labelled = zip(labels, rows, strict=True)
        rows = [[*map(str, label if header else [label]), *row] for label, row in labelled]
    return wandb.Table(columns=list(columns), data=rows)


def _from_file(build: Callable[[str], _Built], content: bytes, suffix: str) -> _Built:
    """Given a file, wandb uploads these very bytes and needs no codec."""
    with tempfile.NamedTemporaryFile(suffix=suffix, delete=False) as file:
        file.write(content)
    media = build(file.name)
    weakref.finalize(media, os.unlink, file.name)
    return media
