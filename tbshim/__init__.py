"""A drop-in SummaryWriter that also logs to Weights & Biases, and never stalls training."""

import importlib
from typing import TYPE_CHECKING, Any

from tbshim._base import exit_status as _exit_status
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

# The writer imports torch, which all else does without, so these are imported at their first use.
_LAZY_NAMES = {
    "SummaryWriter": "tbshim._trainer.writer",
    "WandbTBShim": "tbshim._trainer.writer",
    "install": "tbshim._trainer.launch",
}

_exit_status.watch_sys_exit()


def __getattr__(name: str) -> Any:
    if name == "health":
        return importlib.import_module("tbshim.health")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    raise AttributeError(f"module 'tbshim' has no attribute {name!r}")
