"""The log folder's bytes: event files and journals."""
