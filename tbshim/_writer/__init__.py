"""The trainer's side: the writers, and all between a call and the log folder."""
