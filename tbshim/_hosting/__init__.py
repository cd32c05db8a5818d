"""Where a trainer's uploads run: in its side process, or on a thread of its own."""
