"""`tbshim status`."""
