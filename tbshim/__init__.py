"""A drop-in SummaryWriter that also logs to Weights & Biases, and never stalls training."""

from tbshim import health
from tbshim._config import MEGATRON_AXES, WandBConfig
from tbshim._guard import try_catch_guard
from tbshim._launch import install
from tbshim._writer import SummaryWriter

WandbTBShim = SummaryWriter

__all__ = [
    "MEGATRON_AXES",
    "SummaryWriter",
    "WandBConfig",
    "WandbTBShim",
    "health",
    "install",
    "try_catch_guard",
]
