"""What the checks of `tbshim check` are made of."""

import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

# Importing wandb from a cold network file system can take most of this.
_CHILD_SECONDS = 180


class CheckFailed(Exception):
    """The message says what was found."""


class Check(NamedTuple):
    """One thing that tbshim assumes."""

    name: str
    assumption: str
    consequence: str  # for the user, if it does not hold
    run: Callable[[], str | None]  # raises if it does not; it may return what it has measured
    needs: str | None = None  # the name of a check that must have passed


def run_python(source: str, *arguments: object) -> "subprocess.CompletedProcess[str]":
    """Run code in a second process that sees the same packages. Raises CheckFailed if it hangs."""
    with_path = f"import sys; sys.path = {sys.path!r}\n{source}"
    command = [sys.executable, "-c", with_path, *map(str, arguments)]
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise CheckFailed(f"a second process did not end within {_CHILD_SECONDS} s") from None
