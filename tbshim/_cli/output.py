"""How the commands print."""

import sys
from collections.abc import Sequence

INTERRUPTED = 130  # the shell's exit code for Ctrl-C


class CommandFailed(Exception):
    """A command cannot go on. The message is for its user."""


def complain(problem: str) -> None:
    print(f"tbshim: {problem}", file=sys.stderr)


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """Print columns. One that holds a number is aligned right."""
    columns = []
    for values in zip(*rows, strict=True):
        texts = [printable(value) for value in values]
        width = max(map(len, texts))
        if any(type(value) is int for value in values):
            columns.append([text.rjust(width) for text in texts])
        else:
            columns.append([text.ljust(width) for text in texts])
    for cells in zip(*columns, strict=True):
        print("  ".join(cells).rstrip())


def printable(value: object) -> str:
    """Return a value as text, without control characters that a terminal would act on."""
    if type(value) is int:
        return f"{value:,}"
    text = str(value)
    if text.isprintable():
        return text
    return ascii(text)
