"""Tells `tbshim run` whether any process of its program has built a writer.

It makes an empty file, which the first writer removes.
"""

import contextlib
import os
import tempfile

_VARIABLE = "_TBSHIM_WRITER_WANTED"


def post() -> str | None:
    """Make the file, name it to later processes, and return its path.

    Return None if that fails, or if an outer `tbshim run` has made one.
    """
    if _VARIABLE in os.environ:
        return None
    try:
        descriptor, path = tempfile.mkstemp(prefix="tbshim-run-")
    except OSError:
        return None
    os.close(descriptor)
    os.environ[_VARIABLE] = path
    return path


def take_down(path: str | None = None) -> bool:
    """Remove that file, by default the one in the environment. Return whether it was there."""
    with contextlib.suppress(OSError):
        os.unlink(path or os.environ.get(_VARIABLE, ""))
        return True
    return False
