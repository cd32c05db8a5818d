"""A drop-in SummaryWriter that also logs to Weights & Biases, and never stalls training."""

import importlib
from typing import TYPE_CHECKING, Any

from tbshim._base import exit_status as _exit_status
from tbshim._base.version import VERSION as _VERSION
from tbshim._settings.config import WandBConfig, try_catch_guard
from tbshim._settings.variables import MEGATRON_AXES

if TYPE_CHECKING:
    from tbshim import health
    from tbshim._cli.export import read_scalars
    from tbshim._writer.launcher import install
    from tbshim._writer.torch_writer import SummaryWriter, WandbTBShim

__all__ = [
    "MEGATRON_AXES",
    "SummaryWriter",
    "WandBConfig",
    "WandbTBShim",
    "health",
    "install",
    "read_scalars",
    "try_catch_guard",
]
__version__ = _VERSION

# These are imported at their first use, so that `import tbshim` is quick and needs no torch.
_LAZY_NAMES = {
    "SummaryWriter": "tbshim._writer.torch_writer",
    "WandbTBShim": "tbshim._writer.torch_writer",
    "install": "tbshim._writer.launcher",
    "read_scalars": "tbshim._cli.export",
}

_exit_status.watch_sys_exit()


def __getattr__(name: str) -> Any:
    if name == "health":
        return importlib.import_module("tbshim.health")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(_LAZY_NAMES[name]), name)
    raise AttributeError(f"module 'tbshim' has no attribute {name!r}")
