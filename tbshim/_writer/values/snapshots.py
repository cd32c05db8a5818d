"""Takes a private copy of a media call's arguments, so that another thread can encode it."""

import contextlib
import functools
import importlib
import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._writer.values import backlog
from tbshim._writer.values.device import DeviceTensor
from tbshim._writer.values.tensors import is_tensor, walltime_or_now

# A module that our thread was importing at a fork would stay locked in the child.
_IMPORTS = {
    "add_video": ["moviepy.editor"],
    "add_audio": ["wave"],
    "add_image": ["PIL.PngImagePlugin"],
    "add_images": ["PIL.PngImagePlugin"],
    "add_image_with_boxes": ["PIL.PngImagePlugin", "PIL.ImageDraw", "PIL.ImageFont"],
}
# Below this size, malloc reuses memory by itself.
_MIN_SPARE_BYTES = 2**18
# What is kept for later copies: a few large images or layers.
_MAX_SPARE_BYTES = 64 * 2**20

_spare: list[NDArray[Any]] = []


class _NotCopyable(Exception):
    """Only the library knows what to do with an argument."""


class MediaCall:
    """One call of a media method, apart from its step and its time."""

    def __init__(self, method: Callable[..., None], args: Any, kwargs: Any) -> None:
        given = _signature(method).bind(None, *args, **kwargs).arguments
        del given["self"]
        self.step = given.pop("global_step", None)
        self.walltime = walltime_or_now(given.pop("walltime", None))
        self.arguments = given.pop("kwargs", {}) | given


class UnencodedMedia:
    """A media call whose arguments have been copied, so that the program cannot change them."""

    def __init__(
        self, method: str, size: int, encode: Callable[..., Any], arguments: dict[str, Any]
    ) -> None:
        _import_for(method)
        self.method = method
        self._encode = encode
        self._on_device: list[DeviceTensor] = []
        self._buffers: list[NDArray[Any]] = []
        self._arguments = _mapped(arguments, self._copy)
        self._size = size
        backlog.add(self, method, size)

    def __del__(self) -> None:
        backlog.remove(self)  # it may have been dropped, or have failed

    def is_pending(self) -> bool:
        return any(tensor.is_pending() for tensor in self._on_device)

    def to_event(self, walltime: float) -> Any:
        """Encode the call. It raises what the library raises."""
        arguments = _mapped(self._arguments, _on_host)
        start = time.monotonic()
        event = Event(summary=self._encode(**arguments), wall_time=walltime)
        backlog.note_encoded(self.method, self._size, time.monotonic() - start)
        backlog.remove(self)
        _spare.extend(self._buffers)
        while sum(buffer.nbytes for buffer in _spare.copy()) > _MAX_SPARE_BYTES:
            del _spare[:1]
        return event

    def _copy_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Into memory that has been used before: touching new pages costs more than the copy."""
        is_plain = type(array) is np.ndarray and not array.dtype.hasobject  # not masked, say
        if array.nbytes < _MIN_SPARE_BYTES or not (is_plain and array.flags.c_contiguous):
            return array.copy(order="K")
        buffer = None
        with contextlib.suppress(IndexError):
            buffer = _spare.pop()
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
        if value.device.type == "cpu" and value.dtype in (
            torch.float32,
            torch.float64,
            torch.uint8,
        ):
            # Torch's own copy would wake its pool of threads, which then spin.
            return torch.from_numpy(self._copy_array(value.detach().numpy()))
        return value.detach().to("cpu", copy=True)


def size_of(arguments: dict[str, Any]) -> int | None:
    """Return the bytes that a copy would take; None if only the library can make one."""
    sizes = []

    def weigh(value: Any) -> None:
        if isinstance(value, np.ndarray):
            sizes.append(value.nbytes)
        elif is_tensor(value) and (value.is_cuda or _is_plain(value)):
            if value.is_meta or hasattr(value, "to_local"):
                raise _NotCopyable
            sizes.append(value.numel() * value.element_size())
        elif not isinstance(value, str | int | float | np.generic | None):
            raise _NotCopyable

    try:
        _mapped(arguments, weigh)
    except _NotCopyable:
        return None
    return sum(sizes) + 1


def _is_plain(tensor: Any) -> bool:
    import torch

    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def _on_host(value: Any) -> Any:
    if type(value) is DeviceTensor:
        return value.on_host()
    return value


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Return nested dicts, lists and tuples with a function applied to each leaf."""
    if type(value) is dict:
        return {name: _mapped(item, function) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    return function(value)


_signature = functools.cache(inspect.signature)


@functools.cache
def _import_for(method: str) -> None:
    for module in _IMPORTS.get(method, ()):
        importlib.import_module(module)
    if "image" in method:
        importlib.import_module("PIL.Image").preinit()
