"""Chooses a run, finds out what W&B has of it, and sends the rest through a `Client`.

Of the uploaders of a folder's live jobs, the one with a run's lease is its leader, and uploads for
all. The others are followers. A joined run is one that the script has started itself.
"""
