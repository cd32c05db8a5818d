"""The folder that `tbshim run` puts on PYTHONPATH, for its `sitecustomize` alone."""
