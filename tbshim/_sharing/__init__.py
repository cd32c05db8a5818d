"""Shares a run between the writers and a script that calls wandb itself."""
