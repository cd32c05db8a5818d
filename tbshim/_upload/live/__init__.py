"""Keeps the uploader going for a job that is still writing."""
