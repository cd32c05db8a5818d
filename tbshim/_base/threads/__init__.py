"""Background threads that are safe beside a signal handler, a fork and the exit."""
