"""The uploader: finds out what W&B has, and sends the rest."""
