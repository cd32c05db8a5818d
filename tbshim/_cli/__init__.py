"""The command line. Each command has a folder, and `arguments.py` has their flags."""
