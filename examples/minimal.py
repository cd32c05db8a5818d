"""The smallest use: ten steps, to TensorBoard and to W&B. With no API key, the run is offline."""

from tbshim import SummaryWriter

with SummaryWriter("runs/minimal") as writer:
    for step in range(10):
        rising, falling = 10 + step, 10 - step
        for k in range(5):
            writer.add_scalar(f"forward{k}", rising, step)
            writer.add_scalar(f"backward{k}", falling, step)
            # These count something other than the step, so they stay in TensorBoard.
            writer.add_scalar(f"forward{k} vs forward", rising, rising)
            writer.add_scalar(f"forward{k} vs backward", rising, falling)
