"""TensorBoard's default histogram, as torch makes it, without torch's sort."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import HistogramProto

_BLOCK = 2**18  # values counted at once: more leave the cache, and fewer ask for the GIL more often
# Floats with the same 16 leading bits are within 7% of each other, and the edges are 10% apart.
_TRAILING_BITS = np.uint64(48)


def default_histogram(values: NDArray[Any], bins: Sequence[float]) -> Any:
    """Return the HistogramProto, or None unless the values are plain floats within the bins."""
    is_plain = type(values) is np.ndarray and values.dtype in (np.float16, np.float32, np.float64)
    if not (is_plain and values.size):
        return None
    edges, lowest_bins = _tables(tuple(bins))
    wide = np.ascontiguousarray(values, float).reshape(-1)
    low = wide.min()
    high = wide.max()
    if lowest_bins is None or not edges[0] < low <= high < edges[-1]:
        return None
    counts = np.zeros(len(edges), np.intp)  # by upper edge
    for start in range(0, len(wide), _BLOCK):
        block = wide[start : start + _BLOCK]
        leading_bits = (block.view(np.uint64) >> _TRAILING_BITS).view(np.int64)
        found = lowest_bins.take(leading_bits, mode="clip")  # the fastest mode; none is clipped
        found += block >= edges.take(found, mode="clip")
        counts += np.bincount(found, minlength=len(edges))
    first, last = edges.searchsorted([low, high], side="right")
    kept = slice(first - 1, last + 1)  # torch adds an empty first bin
    return HistogramProto(
        min=low,
        max=high,
        num=len(wide),
        sum=wide.sum(),
        sum_squares=wide.dot(wide),
        bucket_limit=edges[kept].tolist(),
        bucket=counts[kept].tolist(),
    )


@functools.lru_cache(maxsize=4)
def _tables(bins: tuple[float, ...]) -> tuple[NDArray[Any], NDArray[Any] | None]:
    """Return the edges, and for each 16 leading bits the lower of the two bins that it may mean.

    The second is None if the program has set finer bins, so that it may be more than two.
    """
    edges = np.array(bins, float)
    starts = np.arange(2**16, dtype=np.uint64) << _TRAILING_BITS
    ends = np.roll(starts, -1) - np.uint64(1)
    bin_of_start = edges.searchsorted(starts.view(float), side="right")
    bin_of_end = edges.searchsorted(ends.view(float), side="right")
    is_finite = np.isfinite(ends.view(float))
    if abs(bin_of_start - bin_of_end)[is_finite].max() > 1:
        return edges, None
    return edges, np.minimum(bin_of_start, bin_of_end)
