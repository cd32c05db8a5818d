"""Reads a run's streams out of the folder."""
