"""The training process: the writer, and its threads."""
