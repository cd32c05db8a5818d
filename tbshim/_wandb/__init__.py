"""The W&B side. Nothing here is imported on a rank that does not log to W&B."""
