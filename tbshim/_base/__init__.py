"""What all layers share. It imports neither torch nor wandb."""
