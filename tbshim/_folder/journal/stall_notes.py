"""The file in which whoever watches a trainer tells the run's uploader of a stall."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from tbshim._folder import state
from tbshim._folder.storage import stored
from tbshim._folder.storage.machine import Machine


class StallNote(NamedTuple):
    """The latest alert about a process. Odd numbers are stalls, and even ones their ends."""

    number: int
    title: str
    text: str
    level: str


def path_of(journal: Path) -> Path:
    return journal.with_suffix(".stall")


def write(journal: Path, note: StallNote, machine: Machine) -> None:
    """Raises OSError."""
    state.write({path_of(journal): stored.encode(note)}, machine)


def read(journal: Path) -> StallNote | None:
    with contextlib.suppress(OSError, *stored.DAMAGED):
        return stored.decode(state.read(path_of(journal)) or b"", StallNote)
    return None
