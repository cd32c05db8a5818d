"""Chooses a run, finds out what W&B has of it, and sends the rest through a `Client`."""
