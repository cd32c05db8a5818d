"""Turns scalars into Python numbers without making the training thread wait for a device.

It never imports torch: a program that has a tensor has done that.
"""

import sys
import time
from typing import Any

import numpy as np

from tbshim._base.records import INT64_LIMIT
from tbshim._writer.values.device import DeviceTensor

_NUMPY_FLOATS = (np.float64, np.float32, np.float16)
_NUMPY_INTEGERS = (np.int64, np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8)
_PYTHON_TYPE = dict.fromkeys(_NUMPY_FLOATS, float) | dict.fromkeys(_NUMPY_INTEGERS, int)

_plain_tensor: type | None = None  # torch.Tensor, once one has come by the slow path


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def quick_number(value: Any) -> int | float | None:
    """As `as_number` for the usual kinds of value, and None for any other. It never raises."""
    kind = type(value)
    if kind is _plain_tensor and value.is_cpu:
        try:
            value = value.item()
        except RuntimeError:  # it holds several numbers, or none
            return None
        kind = type(value)
    if kind is float or (kind is int and abs(value) < INT64_LIMIT):
        return value  # type: ignore[no-any-return]
    python_type = _PYTHON_TYPE.get(kind)
    return python_type(value) if python_type else None


def as_number(value: Any) -> int | float | DeviceTensor:
    """Return what torch accepts as a scalar, exactly: integers stay integers. Raises otherwise."""
    global _plain_tensor
    if is_tensor(value):
        _plain_tensor = sys.modules["torch"].Tensor
        if value.numel() != 1 or value.is_meta or value.is_complex():
            raise ValueError(f"a scalar is one real number; got shape {tuple(value.shape)}")
        if type(value) is not _plain_tensor:
            value = _replicated(value)
        if value.is_cuda:  # we cannot order other devices' work
            return DeviceTensor(value)
        value = value.item()
    if type(value) is float:
        return value
    if not isinstance(value, int):
        if not (np.isscalar(value) or hasattr(value, "__array__")):
            raise TypeError(f"a scalar is one real number; got a {type(value).__name__}")
        value = np.asarray(value).item()
    if isinstance(value, int) and abs(value) < INT64_LIMIT:
        return int(value)
    return float(value)


def as_step(step: Any) -> int | DeviceTensor:
    """Return the step as torch would write it. Raises if it is no number, or too large."""
    if step is None:
        return 0
    if is_tensor(step):
        step = as_number(step)
        if isinstance(step, DeviceTensor):
            return step
    number = int(step)
    if abs(number) >= INT64_LIMIT:
        raise ValueError(f"step {number} does not fit in 64 bits")
    return number


def walltime_or_now(walltime: Any) -> float:
    if walltime is None:
        return time.time()
    return float(walltime)


def mean_of(value: Any) -> Any:
    """Return the mean of several numbers, on their own device; anything else, unchanged."""
    if isinstance(value, list | tuple) and is_tensor(value[0]):
        value = sys.modules["torch"].stack(list(value))
    elif isinstance(value, list | tuple) or (hasattr(value, "__array__") and not is_tensor(value)):
        value = np.asanyarray(value)
    if is_tensor(value) and value.numel() > 1:
        torch = sys.modules["torch"]
        return value.detach().mean(dtype=torch.promote_types(value.dtype, torch.float32))
    if isinstance(value, np.ndarray) and value.size > 1:
        return value.mean()
    return value


def widened(value: Any) -> Any:
    """Return bfloat16 as float32. Torch's writer would make it float16, which ends at 65,504."""
    if is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16:
        return value.detach().float()
    return value


def _replicated(tensor: Any) -> Any:
    """Reading a sharded DTensor is a collective: on one rank, it would hang the job."""
    if hasattr(tensor, "to_local"):
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise ValueError("this DTensor is not replicated: call full_tensor() on every rank")
        tensor = tensor.to_local()
    return tensor
