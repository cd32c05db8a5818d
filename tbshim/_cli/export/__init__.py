"""`tbshim export` and `tbshim.read_scalars`."""
