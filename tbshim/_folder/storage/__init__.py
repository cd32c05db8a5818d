"""Where a log folder is, on a disk or in an object store, and how its files are written."""
