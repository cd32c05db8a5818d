"""Gives each stream its run, by the rule in `_runs`, and finds out who is to upload it."""
