"""Rows to a run. Only this package imports wandb, and only on a rank that logs to it."""
