"""A drop-in SummaryWriter that also logs to Weights & Biases, and never stalls training."""

from tbshim import health
from tbshim._base.config import MEGATRON_AXES, WandBConfig
from tbshim._base.guard import try_catch_guard
from tbshim._trainer.launch import install
from tbshim._trainer.writer import SummaryWriter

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
