"""`tbshim rebuild`."""
