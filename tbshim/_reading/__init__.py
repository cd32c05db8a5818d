"""Reads the streams of a run out of its log folder."""
