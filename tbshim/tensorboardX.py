"""A drop-in for tensorboardX's SummaryWriter. It needs tensorboardX."""

import importlib.util

if importlib.util.find_spec("tensorboardX") is None:
    raise ModuleNotFoundError(
        "tbshim.tensorboardX needs: pip install tensorboardX", name="tensorboardX"
    )

from tbshim._writer.x_writer import SummaryWriter

__all__ = ["SummaryWriter"]
