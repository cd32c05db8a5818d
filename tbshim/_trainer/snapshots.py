"""Takes a private copy of a media call's arguments, so that another thread can encode it."""

import contextlib
import functools
import importlib
import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event

from tbshim._trainer.tensors import Deferred

# A module that our thread was importing at a fork would stay locked in the child.
_IMPORTS = {"add_video": ["moviepy.editor"], "add_audio": ["wave"]}
_IMPORTS |= {name: ["PIL.PngImagePlugin"] for name in ("add_image", "add_images")}
_IMPORTS |= {"add_image_with_boxes": ["PIL.PngImagePlugin", "PIL.ImageDraw", "PIL.ImageFont"]}
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_MIN_SPARE_BYTES, _MAX_SPARE_BYTES = 2**18, 64 * 2**20

_spare: list[NDArray[Any]] = []


class NotCopyable(Exception):
    pass


class Call:
    """One call of a media method, apart from its step and its time."""

    def __init__(self, method: Callable[..., None], args: Any, kwargs: Any) -> None:
        given = _signature(method).bind(None, *args, **kwargs).arguments
        del given["self"]
        self.step, walltime = given.pop("global_step", None), given.pop("walltime", None)
        self.walltime = time.time() if walltime is None else float(walltime)
        self.arguments = given.pop("kwargs", {}) | given


class Unencoded:
    """A call whose arguments are ours alone."""

    def __init__(self, name: str, encode: Callable[..., Any], arguments: dict[str, Any]) -> None:
        _import_for(name)
        self.name, self._encode, self._on_device = name, encode, list[Deferred]()
        self._buffers: list[NDArray[Any]] = []
        self._arguments = _mapped(arguments, self._copy)

    def is_pending(self) -> bool:
        return any(tensor.is_pending() for tensor in self._on_device)

    def event(self, walltime: float) -> Any:
        arguments = _mapped(self._arguments, lambda x: x.on_host() if type(x) is Deferred else x)
        event = Event(summary=self._encode(**arguments), wall_time=walltime)
        _spare.extend(self._buffers)
        while sum(buffer.nbytes for buffer in _spare.copy()) > _MAX_SPARE_BYTES:
            del _spare[:1]
        return event

    def _copy_array(self, array: NDArray[Any]) -> NDArray[Any]:
        """Into memory that has been used before: touching new pages costs more than the copy."""
        if array.nbytes < _MIN_SPARE_BYTES or not array.flags.c_contiguous or array.dtype.hasobject:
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
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_cuda:
            self._on_device.append(Deferred(value))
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
    """The bytes that a copy would take; None if only the library knows what the values are."""
    sizes = []

    def weigh(value: Any) -> None:
        if isinstance(value, np.ndarray):
            sizes.append(value.nbytes)
        elif isinstance(value, torch.Tensor) and (value.is_cuda or type(value) in _PLAIN_TENSORS):
            if value.is_meta or hasattr(value, "to_local"):
                raise NotCopyable
            sizes.append(value.numel() * value.element_size())
        elif not isinstance(value, str | int | float | np.generic | None):
            raise NotCopyable

    try:
        _mapped(arguments, weigh)
    except NotCopyable:
        return None
    return sum(sizes) + 1


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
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
