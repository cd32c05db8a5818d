"""The words with which a variable turns something on or off."""

import os

ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off")


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ON
