"""A log folder on a file system.

All of tbshim reads and writes local files. What differs for a folder in an object store is behind
the methods of this class, which `StoreFolder` overrides. `locations.open_folder` picks the class.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from tbshim._base.counts import FileCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._folder.storage.machine import THIS_MACHINE, Machine


class StoreError(OSError):
    """An object store did not do what was asked; it may later."""


class NoAccess(StoreError):
    """The same, where trying again soon will not help."""


class Publisher(Protocol):
    """Takes what a writer has appended to local files to where readers look for it."""

    @property
    def is_failing(self) -> bool: ...

    def add(self, path: Path, points: int) -> None:
        """Note that so many points have been appended to a file."""

    def seconds_until_due(self) -> float | None:
        """Return how soon `publish` should be called, or None if there is nothing to publish."""

    def publish(self, done: Flag) -> bool:
        """Start to publish all that was added, and set `done` afterwards.

        Returns whether those event files are now final, so that later events need new ones.
        """


class LogFolder:
    """A folder that readers see directly, so there is nothing to upload or download."""

    # How often a lease is touched. Five missed beats make a holder dead, and a restart waits.
    heartbeat_seconds: float = 2
    # How often to look whether another process has finished with the folder.
    poll_seconds: float = 0.25
    # Whether one process can upload what others write here, as they write it.
    can_be_shared = True

    def __init__(self, path: Path, machine: Machine = THIS_MACHINE) -> None:
        self.path = path
        self.machine = machine

    def __str__(self) -> str:
        """The folder as its user knows it: a path or a URL."""
        return str(self.path)

    @property
    def url(self) -> str:
        return f"file://{self.path}"

    def location(self) -> str:
        """Return the one name that the folder has, through whatever link it was reached."""
        return os.path.realpath(self.path)

    def is_distinct_from(self, other: "LogFolder") -> bool:
        """Return whether another location is another folder of the same kind. May raise OSError."""
        # By the inode alone: one file system may be mounted in two places.
        return type(other) is type(self) and other.path.stat().st_ino != self.path.stat().st_ino

    def publisher(self, counts: FileCounts, interval: float, reporter: Reporter) -> Publisher:
        """Return a publisher for one writer. It counts points as sent once readers can see them."""
        return _LocalPublisher(counts)

    def prepare(self) -> None:
        """Call it before the first write of a process. Raises OSError."""

    def download(self) -> None:
        """Bring the local files, here and below, up to date. Raises StoreError."""

    def upload(self, paths: Iterable[Path]) -> None:
        """Make readers see these files, in this order. Raises StoreError."""

    def not_uploaded(self) -> list[Path]:
        """Return the journals and event files, here and below, that readers may not have whole."""
        return []

    def delete(self, path: Path) -> None:
        """Remove a file, for readers too. Raises OSError."""
        path.unlink(missing_ok=True)

    def read(self, name: str) -> bytes | None:
        """Return a file as readers see it now, or None if there is none. Raises OSError."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None


class _LocalPublisher:
    """What has been appended is published already."""

    is_failing = False

    def __init__(self, counts: FileCounts) -> None:
        self._counts = counts

    def add(self, path: Path, points: int) -> None:
        self._counts.published += points

    def seconds_until_due(self) -> float | None:
        return None

    def publish(self, done: Flag) -> bool:
        done.set()
        return False
