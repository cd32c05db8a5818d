"""Knows an event file by what it is, wherever it has been moved or copied in its log folder."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tbshim._folder.events.file_names import writer_of_file
from tbshim._folder.events.framing import read_events

# rsync writes a file as `.NAME.XXXXXX`, and renames it when it is whole.
_TEMPORARY_NAME = re.compile(r"\.(?P<name>.+)\.[0-9A-Za-z]{6}")
# A file starts with up to three events that hold no summary; with a graph, a few more.
MAX_HEADER_EVENTS = 10


class FoundFile(NamedTuple):
    """Where a file is now, relative to the log folder; and its mark, if that had to be read."""

    path: str
    mark: str | None


def identify(
    folder: Path, event_files: list[str], known: Mapping[str, str | None]
) -> dict[str, FoundFile]:
    """Return the files by their names, which are the paths at which they were first seen.

    `known` has the names so far, with their marks where those are known. Of several copies of a
    file, the longest is returned.
    """
    marks = {path: known.get(path) for path in event_files}
    marks |= {path: mark_of(folder / path) for path in event_files if path not in known}
    if any(marks[path] for path in event_files if path not in known):  # it may be a copy of any
        marks = {path: mark or mark_of(folder / path) for path, mark in marks.items()}
    by_mark = {mark: name for name, mark in known.items() if mark}
    unmarked = {os.path.basename(name): name for name in known if not known[name]}
    found: dict[str, FoundFile] = {}
    for path in sorted(event_files, key=lambda path: (path not in known, path != _final(path))):
        mark = marks[path]
        if path in known:
            name = path
        elif mark in by_mark:
            name = by_mark[mark]
        elif (namesake := _namesake(path, unmarked)) and namesake not in marks:  # it has moved
            name = namesake
        else:
            name = _final(path)
        if mark:
            by_mark.setdefault(mark, name)
        if name not in found or _size(folder / path) > _size(folder / found[name].path):
            found[name] = FoundFile(path, mark)
    return found


def mark_of(path: Path) -> str | None:
    """Return a hash of a file's records up to its first summary; None if it has none yet.

    The first record alone would not do: some writers give it a time in whole seconds. If a file
    starts with many other events, such as graphs, those will do.
    """
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):
        events = read_events(path, 0, path.stat().st_size, lambda problem: None)
        for number, stored in enumerate(events, start=1):
            if stored.event:
                digest.update(stored.event.SerializeToString(deterministic=True))
            if number == MAX_HEADER_EVENTS or (stored.event and stored.event.HasField("summary")):
                return digest.hexdigest()[:16]
    return None


def stream_in_bytes(mark: str) -> str:
    """Return the name under which stamps know a file, when its positions are byte offsets."""
    return f"@{mark}"


def is_in_bytes(stream: str) -> bool:
    return stream.startswith("@")


def _namesake(path: str, names: Mapping[str, str]) -> str | None:
    """`names` are by their last parts. That of a tbshim file says enough even inside another."""
    base_name = os.path.basename(_final(path))
    if writer_of_file(path):
        parts = (part for part in names if writer_of_file(part) and part in base_name)
        return names.get(next(parts, ""))
    return names.get(base_name)


def _final(path: str) -> str:
    place, name = os.path.split(path)
    if temporary := _TEMPORARY_NAME.fullmatch(name):
        return os.path.join(place, temporary["name"])
    return path


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
