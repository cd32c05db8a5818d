"""The commands. Each has a module with a `main`, and `arguments.py` defines their flags."""
