"""The log folder: where it is, the files in it, and who is using them."""
