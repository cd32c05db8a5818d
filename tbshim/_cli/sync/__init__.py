"""`tbshim sync`."""
