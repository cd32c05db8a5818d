"""Copies scalars and media from the caller, without making the caller or a GPU wait.

The caller's CUDA stream gets only a copy to pinned memory and an event. A kernel would stall the
device when it is first loaded. A stream of our own would queue behind training anyway where
CUDA_DEVICE_MAX_CONNECTIONS is 1, as in Megatron. Torch is imported only for a call with a tensor.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._base.records import INT64_LIMIT

if TYPE_CHECKING:
    import torch

_CAPTURE_MODE_RELAXED = 2  # the driver's CU_STREAM_CAPTURE_MODE_RELAXED
_SLOT_BYTES = 8  # the largest real number
# Pinning memory is slow and may wait for the device, so scalars share blocks, which are reused.
_SLOTS_IN_BLOCK = 4096
_NUMPY_FLOATS = (np.float64, np.float32, np.float16)
_NUMPY_INTEGERS = (np.int64, np.int32, np.int16, np.int8, np.uint32, np.uint16, np.uint8)
_PYTHON_TYPE = dict.fromkeys(_NUMPY_FLOATS, float) | dict.fromkeys(_NUMPY_INTEGERS, int)
# Every later point waits for the queued media, and a kill would lose it. With the dispatcher's own
# round, this limit makes that wait about a second.
_MAX_BACKLOG_SECONDS = 0.75
# Encoding costs as much as this many bytes do, however small the array is.
_OVERHEAD_BYTES = 20_000
# Until a method has been timed: about what a PNG of noise takes.
_DEFAULT_SECONDS_PER_BYTE = 100e-9
# Below this size, malloc reuses memory by itself.
_MIN_SPARE_BYTES = 2**18
# The memory kept for later copies: a few large images or layers.
_MAX_SPARE_BYTES = 64 * 2**20
# The methods that may be encoded later, and the modules that they need. The caller imports those:
# a module that our thread was importing at a fork would stay locked.
MEDIA_METHODS: dict[str, list[str]] = {
    "add_histogram": [],
    "add_pr_curve": [],
    "add_pr_curve_raw": [],
    "add_mesh": [],
    "add_video": ["moviepy.editor"],
    "add_audio": ["wave"],
    "add_image": ["PIL.PngImagePlugin"],
    "add_images": ["PIL.PngImagePlugin"],
    "add_image_with_boxes": ["PIL.PngImagePlugin", "PIL.ImageDraw", "PIL.ImageFont"],
}

_plain_tensor: type | None = None  # torch.Tensor, once `as_number` has seen a tensor
_current_block: "_Block | None" = None
_free_blocks: list["torch.Tensor"] = []
_spare_buffers: list[NDArray[Any]] = []
_seconds_per_byte = {"add_histogram": 5e-9}  # of encoding, by method
_backlog: dict[int, tuple[str, int]] = {}  # the method and size of each UnencodedMedia, by its id
os.register_at_fork(after_in_child=_backlog.clear)


class _Block:
    """Pinned memory for many scalars. It is free again once nothing refers to this object."""

    def __init__(self) -> None:
        try:
            self.memory = _free_blocks.pop()
        except IndexError:
            self.memory = _pinned(_SLOT_BYTES * _SLOTS_IN_BLOCK)
        self.offsets = iter(range(0, len(self.memory), _SLOT_BYTES))

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # it got no memory, or Python is exiting
            _free_blocks.append(self.memory)


class DeviceTensor:
    """A tensor's value at the time of the call, on its way to the host.

    Its methods, except `wait_for_number`, set the thread's current device. So only tbshim's threads
    may call them.
    """

    __slots__ = ("_block", "_copied", "_device", "_host")

    def __init__(self, tensor: "torch.Tensor") -> None:
        import torch

        self._device = tensor.device
        with torch.cuda.device(tensor.device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("a tensor has no value while a CUDA graph is captured")
            tensor = tensor.detach()
            if tensor.numel() == 1 and tensor.element_size() <= _SLOT_BYTES:
                self._host = self._slot_like(tensor)
                self._host.copy_(tensor, non_blocking=True)
            else:
                self._host = tensor.to("cpu", non_blocking=True, copy=True)  # torch pins it
            stream = torch.cuda.current_stream()
            # Another stream may have allocated the tensor, and could reuse it before the copy.
            tensor.record_stream(stream)
            self._copied = stream.record_event()

    def is_pending(self) -> bool:
        """Return whether the copy is still to be made. If it has failed, `on_host` raises."""
        with contextlib.suppress(RuntimeError, OSError):
            return not self._has_arrived()
        return False

    def on_host(self) -> "torch.Tensor":
        """Return the value. Raises TimeoutError if it is still pending, or the device's error."""
        if not self._has_arrived():
            raise TimeoutError("the device never computed it")
        return self._host

    def number(self) -> int | float:
        """Return a scalar's value, with a bool as an int. It raises as `on_host` does."""
        return self.on_host().item() * 1

    def wait_for_number(self) -> int | float:
        """Wait for the device, as torch's writer does, and return a scalar's value."""
        self._copied.synchronize()
        return self._host.item() * 1

    def _has_arrived(self) -> bool:
        import torch

        # A thread that has set no device would create a context on GPU 0, which may be another
        # rank's. So would `with torch.cuda.device(...)`, when it switches back.
        torch.cuda.set_device(self._device)
        with _relaxed_capture_mode():
            return bool(self._copied.query())

    def _slot_like(self, tensor: "torch.Tensor") -> "torch.Tensor":
        global _current_block
        block = _current_block
        while block is None or (offset := next(block.offsets, None)) is None:
            block = _current_block = _Block()
        self._block = block
        slot = block.memory[offset : offset + tensor.element_size()]
        return slot.view(tensor.dtype).view(tensor.shape)


def _pinned(size: int) -> "torch.Tensor":
    import torch

    with torch.inference_mode(False):  # or it could not be written to outside that mode
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


@contextlib.contextmanager
def _relaxed_capture_mode() -> Iterator[None]:
    """Let this thread query an event, which by default fails another thread's graph capture."""
    exchange = _capture_mode_function()
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@functools.cache
def _capture_mode_function() -> Any:
    import torch

    if torch.version.hip:
        # Its library's name differs by release, so look among those that torch has loaded.
        loaded = ctypes.CDLL(torch._C.__file__)
        return getattr(loaded, "hipThreadExchangeStreamCaptureMode", lambda mode: None)
    return ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def fast_number(value: Any) -> int | float | None:
    """Return `as_number(value)` for the usual types, and None for any other. It never raises."""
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
        if type(value) is not _plain_tensor and hasattr(value, "to_local"):
            # Reading a sharded DTensor is a collective: on one rank, it would hang the job.
            if not all(placement.is_replicate() for placement in value.placements):
                raise ValueError("this DTensor is not replicated: call full_tensor() on every rank")
            value = value.to_local()
        if value.is_cuda:  # other devices are read at once, since we cannot order their work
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
    return time.time() if walltime is None else float(walltime)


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


def bfloat16_to_float32(value: Any) -> Any:
    """Return bfloat16 as float32. Torch's writer would make it float16, which ends at 65,504."""
    if is_tensor(value) and value.dtype == sys.modules["torch"].bfloat16:
        return value.detach().float()
    return value


class UnencodedMedia:
    """A media call whose arguments have been copied, so that the script cannot change them."""

    def __init__(
        self, method: str, size: int, encode: Callable[..., Any], arguments: dict[str, Any]
    ) -> None:
        _import_for(method)
        self.method = method
        self._encode = encode
        self._on_device: list[DeviceTensor] = []
        self._buffers: list[NDArray[Any]] = []
        self._arguments = _map_leaves(arguments, self._copy)
        self._size = size
        _backlog[id(self)] = method, size

    def __del__(self) -> None:
        _backlog.pop(id(self), None)  # it may have been dropped, or have failed

    def is_pending(self) -> bool:
        return any(tensor.is_pending() for tensor in self._on_device)

    def to_event(self, walltime: float) -> Any:
        """Encode the call. It raises what the library raises."""
        arguments = _map_leaves(self._arguments, _on_host)
        start = time.monotonic()
        event = Event(summary=self._encode(**arguments), wall_time=walltime)
        _record_encoding_time(self.method, self._size, time.monotonic() - start)
        _backlog.pop(id(self), None)
        _spare_buffers.extend(self._buffers)
        while sum(buffer.nbytes for buffer in _spare_buffers.copy()) > _MAX_SPARE_BYTES:
            del _spare_buffers[:1]
        return event

    def _copy_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Copy an array into reused memory, since touching new pages costs more than the copy."""
        is_plain = type(array) is np.ndarray and not array.dtype.hasobject  # not masked, say
        if array.nbytes < _MIN_SPARE_BYTES or not (is_plain and array.flags.c_contiguous):
            return array.copy(order="K")
        buffer = None
        with contextlib.suppress(IndexError):
            buffer = _spare_buffers.pop()
        if buffer is None or not array.nbytes <= buffer.nbytes < 4 * array.nbytes:
            buffer = np.empty(array.nbytes, np.uint8)
        self._buffers.append(buffer)
        copy = buffer[: array.nbytes].view(array.dtype).reshape(array.shape)
        np.copyto(copy, array)
        return copy

    def _copy(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._copy_array(value)
        if not is_tensor(value):
            return value
        import torch

        if value.is_cuda:
            self._on_device.append(DeviceTensor(value))
            return self._on_device[-1]
        if value.is_cpu and value.dtype in (torch.float32, torch.float64, torch.uint8):
            # Torch's own copy would wake its pool of threads, which then spin.
            return torch.from_numpy(self._copy_array(value.detach().numpy()))
        return value.detach().to("cpu", copy=True)


def has_time_to_encode(method: str, size: int) -> bool:
    """Return whether the backlog has room for one more media call. If not, its caller encodes."""
    queued = [_encoding_seconds(*call) for call in _backlog.copy().values()]
    return not queued or sum(queued) + _encoding_seconds(method, size) <= _MAX_BACKLOG_SECONDS


def _encoding_seconds(method: str, size: int) -> float:
    return _seconds_per_byte.get(method, _DEFAULT_SECONDS_PER_BYTE) * (size + _OVERHEAD_BYTES)


def _record_encoding_time(method: str, size: int, seconds: float) -> None:
    """Update a method's moving average. The time includes waits for the GIL."""
    average = (_encoding_seconds(method, size) + seconds) / 2
    _seconds_per_byte[method] = average / (size + _OVERHEAD_BYTES)


def size_of(arguments: dict[str, Any]) -> int | None:
    """Return the bytes that a copy would take, or None if an argument cannot be copied."""
    leaves: list[Any] = []
    _map_leaves(arguments, leaves.append)
    size = 1
    for value in leaves:
        if isinstance(value, np.ndarray):
            size += value.nbytes
        elif is_tensor(value) and _is_copyable(value):
            size += value.numel() * value.element_size()
        elif not isinstance(value, str | int | float | np.generic | None):
            return None
    return size


def _is_copyable(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    is_ordinary = tensor.is_cuda or type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_ordinary and not (tensor.is_meta or hasattr(tensor, "to_local"))


def _on_host(value: Any) -> Any:
    return value.on_host() if type(value) is DeviceTensor else value


def _map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested dicts, lists and tuples with a function applied to each leaf."""
    if type(value) is dict:
        return {name: _map_leaves(item, function) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, function) for item in value)
    return function(value)


@functools.cache
def _import_for(method: str) -> None:
    for module in MEDIA_METHODS[method]:
        importlib.import_module(module)
    if "image" in method:
        importlib.import_module("PIL.Image").preinit()
