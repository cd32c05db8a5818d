"""The command line. Each command has a module, and `arguments.py` has their flags."""
