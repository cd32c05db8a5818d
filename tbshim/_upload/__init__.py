"""Turns a log folder into the rows of a run. It reaches W&B only through a `Client`."""
