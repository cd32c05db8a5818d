"""Turns scalars into Python numbers without making the training thread wait for a device."""

import contextlib
import ctypes
import functools
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard._convert_np import make_np

from tbshim._base.records import INT64_LIMIT

_STREAM_NON_BLOCKING = 1  # the driver's CU_STREAM_NON_BLOCKING
_CAPTURE_MODE_RELAXED = 2  # and its CU_STREAM_CAPTURE_MODE_RELAXED
_NEVER_COMPUTED = "the device never computed it"


class DeviceTensor:
    """A private copy of a CUDA or ROCm tensor, made on the caller's stream and read later."""

    __slots__ = ("copied", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        with torch.cuda.device(tensor.device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a tensor has no value while a CUDA graph is captured")
            self.tensor = tensor.detach().clone()
            self.copied = torch.cuda.current_stream().record_event()

    def is_pending(self) -> bool:
        """Whether the device has yet to make the copy. If it has failed, reading will say so."""
        with contextlib.suppress(RuntimeError, OSError), _beside_graph_capture():
            return not self.copied.query()
        return False

    def on_host(self) -> torch.Tensor:
        """Return the tensor's value on the CPU. Raises TimeoutError if it is still pending."""
        if self.is_pending():
            raise TimeoutError(_NEVER_COMPUTED)
        with _own_stream(self.tensor.device):
            return self.tensor.to("cpu", non_blocking=True)


class Readings(dict[DeviceTensor, int | float]):
    """The values of tensors. Looking up one that could not be read raises the reason."""

    failure: Exception | None = None

    def __missing__(self, tensor: DeviceTensor) -> int | float:
        raise self.failure or TimeoutError(_NEVER_COMPUTED)


def as_number(value: Any) -> int | float | DeviceTensor:
    """Return what torch accepts as a scalar, exactly: integers stay integers. Raises otherwise."""
    if isinstance(value, torch.Tensor):
        if value.numel() != 1 or value.is_meta or value.is_complex():
            raise ValueError(f"a scalar is one real number; got shape {tuple(value.shape)}")
        if type(value) is not torch.Tensor:
            value = _replicated(value)
        if value.is_cuda:  # we cannot order other devices' work
            return DeviceTensor(value)
        value = value.item()
    if type(value) is float:
        return value
    if not isinstance(value, int):
        value = make_np(value).item()
    if isinstance(value, int) and abs(value) < INT64_LIMIT:
        return int(value)
    return float(value)


def as_step(step: Any) -> int | DeviceTensor:
    """Return the step as torch would write it. Raises if it is no number, or too large."""
    if step is None:
        return 0
    if isinstance(step, torch.Tensor):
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
    if isinstance(value, list | tuple) and torch.is_tensor(value[0]):
        value = torch.stack(list(value))
    elif isinstance(value, list | tuple):
        value = np.asarray(value)
    if isinstance(value, torch.Tensor) and value.numel() > 1:
        return value.detach().mean(dtype=torch.promote_types(value.dtype, torch.float32))
    if isinstance(value, np.ndarray) and value.size > 1:
        return value.mean()
    return value


def widened(value: Any) -> Any:
    """Return bfloat16 as float32. Torch's writer would make it float16, which ends at 65,504."""
    if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16:
        return value.detach().float()
    return value


def read_all(tensors: Sequence[DeviceTensor]) -> Readings:
    """Read those that have been computed, in one transfer for each device and dtype."""
    groups = defaultdict(list)
    numbers = Readings()
    for item in tensors:
        if not item.is_pending():
            groups[item.tensor.device, item.tensor.dtype, type(item.tensor)].append(item)
    for group in groups.values():
        try:
            numbers.update(zip(group, _read_back(group), strict=True))
        except Exception as error:
            numbers.failure = error
    return numbers


def _read_back(group: Sequence[DeviceTensor]) -> list[int | float]:
    with _own_stream(group[0].tensor.device):
        stacked = torch.stack([item.tensor.reshape(()) for item in group])
        host = stacked.to("cpu", non_blocking=True)
    return [value * 1 for value in host.tolist()]  # makes a bool into an int


def _replicated(tensor: Any) -> torch.Tensor:
    """Reading a sharded DTensor is a collective: on one rank, it would hang the job."""
    if hasattr(tensor, "to_local"):
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise ValueError("this DTensor is not replicated: call full_tensor() on every rank")
        tensor = tensor.to_local()
    return tensor  # type: ignore[no-any-return]


@contextlib.contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """Run beside the training's kernels rather than behind them, and wait for the result."""
    with _beside_graph_capture(), torch.cuda.device(device):
        stream = _side_stream(device)
        with torch.cuda.stream(stream):
            yield
        stream.record_event().synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """None from torch's pools: NCCL takes the high-priority streams, and graphs the others."""
    torch.cuda.mem_get_info(device)  # makes the device's context this thread's
    create = _driver("cuStreamCreate", "hipStreamCreateWithFlags")
    handle = ctypes.c_void_p()
    if error := create(ctypes.byref(handle), _STREAM_NON_BLOCKING):
        raise RuntimeError(f"the driver made no stream: error {error}")
    return torch.cuda.ExternalStream(handle.value, device)


@contextlib.contextmanager
def _beside_graph_capture() -> Iterator[None]:
    """By default, CUDA fails one thread's graph capture when another queries or allocates."""
    exchange = _driver("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode")
    exchange(ctypes.byref(mode := ctypes.c_int(_CAPTURE_MODE_RELAXED)))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _driver(in_cuda: str, in_rocm: str) -> Any:
    if torch.version.hip:
        return getattr(ctypes.CDLL("libamdhip64.so"), in_rocm)
    return getattr(ctypes.CDLL("libcuda.so.1"), in_cuda)
