"""TensorBoard's default histogram, as torch makes it, in less time."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import HistogramProto

_BLOCK = 2**18  # values that are sorted at once, within the cache


def default_histogram(values: NDArray[Any], bins: Sequence[float]) -> Any:
    """None unless the values are floats within the bins. Torch widens them before it sorts."""
    if values.dtype not in (np.float16, np.float32, np.float64) or not values.size:
        return None
    values = values.reshape(-1)
    narrow = np.promote_types(values.dtype, np.float32)
    edges, narrow_edges = _edges(tuple(bins), narrow)
    below, ends = np.zeros(len(edges), np.intp), list[Any]()
    for start in range(0, len(values), _BLOCK):
        (block := values[start : start + _BLOCK].astype(narrow)).sort()
        below += block.searchsorted(narrow_edges)
        ends += block[0], block[-1]
    low, high = float(np.min(ends)), float(np.max(ends))
    if not edges[0] < low <= high < edges[-1]:
        return None
    first, last = np.searchsorted(edges, [low, high], side="right")
    # Torch adds an empty first bin.
    counts = np.diff(below[first:last], prepend=[0, 0], append=len(values))
    wide = values.astype(float, copy=False)
    return HistogramProto(
        min=low,
        max=high,
        num=len(wide),
        sum=wide.sum(),
        sum_squares=wide.dot(wide),
        bucket_limit=edges[first - 1 : last + 1].tolist(),
        bucket=counts.tolist(),
    )


@functools.lru_cache(maxsize=4)
def _edges(bins: tuple[float, ...], dtype: Any) -> tuple[NDArray[Any], NDArray[Any]]:
    """A value is below an edge exactly when it is below that edge rounded up to its own type."""
    edges = np.array(bins, float)
    narrow = edges.astype(dtype)
    return edges, np.where(narrow < edges, np.nextafter(narrow, dtype.type(np.inf)), narrow)
