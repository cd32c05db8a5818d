"""Finds a log folder's journals, which may have been moved aside.

When a job resumes, NeMo moves the files of its log folder into `run_0/`, the next time into
`run_1/`, and so on. They are read where they are.
"""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path

from tbshim._folder import leases
from tbshim._folder.journal.journal_index import JournalIndex
from tbshim._folder.journal.record_kinds import LiveJournals, Settings, SpecRecord
from tbshim._folder.storage import formats

_ASIDE = "run_[0-9]*"


def journals_in(folder: Path) -> dict[str, Path]:
    """Return the journals of a folder's streams, by stream."""
    places = (*folders_aside(folder), folder)
    paths = [path for place in places for path in place.glob(formats.JOURNALS)]
    return {path.stem.removeprefix("tbshim-"): path for path in paths}


def journal_of(folder: Path, stream: str) -> Path:
    """Return a stream's journal; if there is none, the path that it would have."""
    path = formats.journal_path(folder, stream)
    if "/" in stream or "tfevents" in stream or path.exists():
        return path
    return _moved_journals(folder, _modified(folder)).get(stream, path)


def folders_aside(folder: Path) -> list[Path]:
    """Return the sub-folders to which a folder's own files have been moved, oldest first."""
    asides = sorted(folder.glob(_ASIDE), key=lambda aside: (len(aside.name), aside.name))
    return [aside for aside in asides if is_aside(aside)]


def is_aside(folder: Path) -> bool:
    """A `run_0` may just as well be a run of its own, or a folder from elsewhere with that name."""
    if not folder.match(_ASIDE):
        return False
    parent = folder.parent.resolve()
    places = set()
    for place in _places_written_in(folder):
        if place.resolve() == parent:
            return True
        places.add(place)
    # If the parent has been moved since, the files of the job that came next name the same place.
    number = folder.name.removeprefix("run_")
    following = folder.with_name(f"run_{int(number) + 1}") if number.isdecimal() else parent
    if places and following != parent and not places.isdisjoint(_places_written_in(following)):
        return is_aside(following)
    return bool(places) and not places.isdisjoint(_places_written_in(parent))


def first_records(folder: Path) -> list[SpecRecord]:
    """Return what a new journal notes of its folder. It orders the streams without any clock."""
    journals = journals_in(folder)
    settings: dict[str, int | str] = {"earlier": len(journals)}
    others = [path.name for path in folder.glob("*tfevents*") if ".tbshim-" not in path.name]
    settings["last_other_file"] = max(others, default="")
    sizes = {}
    for stream in leases.streams_with_leases(folder):
        with contextlib.suppress(OSError, KeyError):
            sizes[stream] = journals[stream].stat().st_size
    settings["has_company"] = bool(sizes)
    return [Settings(settings), LiveJournals(sizes)] if sizes else [Settings(settings)]


@functools.lru_cache(maxsize=16)
def _moved_journals(folder: Path, modified: int) -> dict[str, Path]:
    return journals_in(folder)


def _modified(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return folder.stat().st_mtime_ns
    return 0


def _places_written_in(folder: Path) -> Iterator[Path]:
    """There are several if the folder was moved between two jobs. The latest comes first."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        yield Path(json.loads((folder / formats.REGISTRY).read_bytes())["folder"])
    for journal in folder.glob(formats.JOURNALS):
        index = JournalIndex()
        index.read_on(
            journal,
            lambda problem: None,
            lambda line: isinstance(line.record, Settings | LiveJournals),
        )
        if written_in := index.spec.settings.folder:
            yield Path(written_in)
