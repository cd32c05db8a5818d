"""`tbshim run` and `install()`, which put our writers in the place of the libraries' own."""
