"""`tbshim check`."""
