"""The queue of calls, and the thread that records them."""
