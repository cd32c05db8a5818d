"""Reads CUDA and ROCm tensors without making the training thread, or the device, wait.

The caller's stream gets a copy to pinned memory and an event, and nothing else. A kernel would
stall the device when it is first loaded, and a stream of our own would be queued behind training
anyway where CUDA_DEVICE_MAX_CONNECTIONS is 1, as Megatron sets it.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # else each function imports it: a program without tensors may have no torch
    import torch

_CAPTURE_MODE_RELAXED = 2  # the driver's CU_STREAM_CAPTURE_MODE_RELAXED
_SLOT_BYTES = 8  # the largest real number
# Pinning memory is slow and may wait for the device, so scalars share blocks, which are reused.
_SLOTS_IN_BLOCK = 4096

_free_blocks: list["torch.Tensor"] = []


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


_current_block: _Block | None = None


class DeviceTensor:
    """A tensor's value at the time of the call, on its way to the host.

    Its methods make the tensor's device the thread's own, so only a thread of ours may call them;
    except `wait_for_number`.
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
            # If another stream has allocated it, that could use its memory again before the copy.
            tensor.record_stream(stream)
            self._copied = stream.record_event()

    def is_pending(self) -> bool:
        """Whether the device has yet to make the copy. If it has failed, reading will say so."""
        with contextlib.suppress(RuntimeError, OSError):
            return not self._has_arrived()
        return False

    def on_host(self) -> "torch.Tensor":
        """Return the value. Raises TimeoutError if it is still pending, or the device's error."""
        if not self._has_arrived():
            raise TimeoutError("the device never computed it")
        return self._host

    def number(self) -> int | float:
        """As `on_host`, for a scalar. A bool becomes an int."""
        return self.on_host().item() * 1

    def wait_for_number(self) -> int | float:
        """As `number`, but it waits for the device, as torch's writer does."""
        self._copied.synchronize()
        return self._host.item() * 1

    def _has_arrived(self) -> bool:
        import torch

        # A thread that has set no device would make a context on GPU 0, which may be another
        # rank's. So would a guard, when it goes back to that one.
        torch.cuda.set_device(self._device)
        with _beside_graph_capture():
            return bool(self._copied.query())

    def _slot_like(self, tensor: "torch.Tensor") -> "torch.Tensor":
        global _current_block
        block = _current_block
        while block is None or (offset := next(block.offsets, None)) is None:
            block = _Block()
            _current_block = block
        self._block = block
        slot = block.memory[offset : offset + tensor.element_size()]
        return slot.view(tensor.dtype).view(tensor.shape)


def _pinned(size: int) -> "torch.Tensor":
    import torch

    with torch.inference_mode(False):  # or it could not be written to outside that mode
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


@contextlib.contextmanager
def _beside_graph_capture() -> Iterator[None]:
    """By default, CUDA fails one thread's graph capture when another queries an event."""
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
