"""The writers, and all that happens in the trainer between a logging call and the log folder."""
