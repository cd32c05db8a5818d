"""A drop-in SummaryWriter that also logs to Weights & Biases, and never stalls training."""

import importlib
from typing import TYPE_CHECKING, Any

from tbshim._base.config import WandBConfig
from tbshim._base.guard import try_catch_guard
from tbshim._base.variables import MEGATRON_AXES

if TYPE_CHECKING:
    from tbshim import health
    from tbshim._trainer.launch import install
    from tbshim._trainer.writer import SummaryWriter, WandbTBShim

__all__ = [
    "MEGATRON_AXES",
    "SummaryWriter",
    "WandBConfig",
    "WandbTBShim",
    "health",
    "install",
    "try_catch_guard",
]

_NEED_TORCH = {"SummaryWriter": "writer", "WandbTBShim": "writer", "install": "launch"}


def __getattr__(name: str) -> Any:
    if name == "health":
        return importlib.import_module("tbshim.health")
    if name in _NEED_TORCH:
        return getattr(importlib.import_module(f"tbshim._trainer.{_NEED_TORCH[name]}"), name)
    raise AttributeError(f"module 'tbshim' has no attribute {name!r}")
