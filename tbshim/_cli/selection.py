"""Which run folders a command takes: its paths and its filters, as people give them."""

import glob
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from tbshim._cli.output import CommandFailed
from tbshim._folder.leases import streams_with_leases
from tbshim._folder.storage.locations import open_folder
from tbshim._upload.rows.tag_mapping import matches


class Found(NamedTuple):
    """A run folder, as a filter sees it."""

    path: Path
    event_files: list[str]  # relative to it
    run_name: str  # "" if its path below the command's folders says nothing
    names: list[Path]  # its paths from those folders


class _Filter:
    """A glob for the names of run folders. Unless it starts with a wildcard, it is a path too."""

    def __init__(self, text: str, roots: Sequence[Path]) -> None:
        self._glob = os.path.normpath(text)
        self._places: set[Path] = set()
        if not glob.has_magic(text.partition("/")[0]) or "://" in text:
            location = os.path.expanduser(text)
            patterns = [str(open_folder(location).path), *(str(root / text) for root in roots)]
            found = [path for pattern in patterns for path in expand(pattern)]
            self._places = {form for path in found for form in _forms_of(Path(path))}
        # Such a folder counts as a match even while it has no event files.
        self.is_below_roots = not set(roots).isdisjoint(
            above for place in self._places for above in (place, *place.parents)
        )

    def takes(self, folder: Found) -> bool:
        """Return whether it names the folder, one above it, or a place with some of its files."""
        names = [str(above) for name in folder.names for above in (name, *name.parents[:-1])]
        if any(matches(name, self._glob) for name in names):
            return True
        files = (folder.path / file for file in folder.event_files if self._places)
        paths = (form for file in files for form in _forms_of(file))
        return any(not self._places.isdisjoint((path, *path.parents)) for path in paths)


@dataclass
class Selection:
    """The flags that say which run folders to take, and whether to join them."""

    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    since: float | None = None
    run_id: str | None = None
    keeps_live: bool = False  # whatever `since` says, since a job may have hung long ago

    @classmethod
    def from_options(cls, options: Namespace) -> "Selection":
        return cls(options.include, options.exclude_runs, options.since, options.id)

    def as_flags(self) -> list[str]:
        """Return them for a command to advise, which is not to take what this one left out."""
        flags = [f"--include={text}" for text in self.include]
        flags += [f"--exclude-runs={text}" for text in self.exclude]
        if self.since is not None:
            flags.append(f"--since={datetime.fromtimestamp(self.since).isoformat('T', 'seconds')}")
        return [*flags, f"--id={self.run_id}"] if self.run_id else flags

    def check(self, folders: Sequence[Found], roots: Sequence[Path]) -> None:
        """Raise CommandFailed for a filter that matches no folder. A typo could leak a run."""
        for flag, texts in (("--include", self.include), ("--exclude-runs", self.exclude)):
            for text in texts:
                wanted = _Filter(text, roots)
                if not (wanted.is_below_roots or any(map(wanted.takes, folders))):
                    example = f", such as {str(folders[0].names[0])!r}" if folders else ""
                    raise CommandFailed(
                        f"{flag} {text!r} matches no folder, so nothing was done."
                        f" Give a folder's path, or a glob for its name{example}"
                    )

    def taken(self, folders: Sequence[Found], roots: Sequence[Path]) -> list[Found]:
        included = [_Filter(text, roots) for text in self.include]
        return [
            folder
            for folder in self.not_excluded(folders, roots)
            if (not included or any(wanted.takes(folder) for wanted in included))
            and self._is_recent(folder)
        ]

    def not_excluded(self, folders: Sequence[Found], roots: Sequence[Path]) -> list[Found]:
        excluded = [_Filter(text, roots) for text in self.exclude]
        return [folder for folder in folders if not any(one.takes(folder) for one in excluded)]

    def describe_nothing_in(self, logdirs: Sequence[str]) -> str:
        """Return the message for a command that has found no folder."""
        message = f"there are no event files under {', '.join(logdirs)}"
        if self.include or self.exclude or self.since is not None:
            message += " that --include, --exclude-runs and --since let pass"
        return message

    def _is_recent(self, folder: Found) -> bool:
        if self.keeps_live and streams_with_leases(folder.path):
            return True
        times = ((folder.path / file).stat().st_mtime for file in folder.event_files)
        return self.since is None or max(times) >= self.since


def log_locations(texts: Sequence[str]) -> list[str]:
    """Return the folders, event files and URLs that a command's arguments name.

    Other files are passed over, since `runs/*` may bring some. Raises ValueError.
    """
    locations = []
    for text in texts:
        found = [text] if "://" in text else expand(os.path.expanduser(text))
        if not found:
            raise ValueError(f"{text} is not a folder")
        locations += [path for path in found if not os.path.isfile(path) or is_event_file(path)]
    if not locations:
        raise ValueError(f"{texts[0]} is not a folder, nor an event file")
    return locations


def is_event_file(path: str | Path) -> bool:
    return "tfevents" in os.path.basename(path) and os.path.isfile(path)


def expand(pattern: str) -> list[str]:
    """Return a path that exists, or else the paths that it matches as a glob."""
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern))


def _forms_of(path: Path) -> tuple[Path, Path]:
    return Path(os.path.abspath(path)), Path(os.path.realpath(path))
