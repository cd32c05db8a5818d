"""The code that calls the wandb SDK and W&B's server."""
