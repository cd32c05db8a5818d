"""Our side of W&B. Only this package imports wandb, and only on a rank that logs to it."""
