"""The training process: the writers, their queue, and their end of the standby."""
