"""Finds the runs under a folder, and the event files that make up each."""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from tbshim._base.records import scalars_folder
from tbshim._events.encoder import owner_of
from tbshim._events.framing import read_events

_EVENTS_TO_JUDGE_BY = 2000  # more than Megatron has arguments
_HPARAMS_PREFIX = "_hparams_/"


def find_runs(root: Path) -> dict[Path, list[str]]:
    """Each run folder with its event files, as paths relative to it."""
    runs: dict[Path, list[str]] = {}
    seen: set[str] = set()
    for path, subfolders, names in os.walk(root, followlinks=True):
        if (real := os.path.realpath(path)) in seen:  # a second link to it, or a loop
            subfolders.clear()
            continue
        seen.add(real)
        # wandb's own run folders may hold links to event files.
        subfolders[:] = sorted(name for name in subfolders if not _is_wandb_run(Path(path, name)))
        folder = Path(path)
        files = [folder / name for name in sorted(names) if "tfevents" in name]
        if files := [file for file in files if file.is_file()]:
            run = next((parent for parent in folder.parents if parent in runs), None)
            if run is None or not _is_part_of(run, runs[run], files[0]):
                run = folder
            runs.setdefault(run, []).extend(str(file.relative_to(run)) for file in files)
    return runs


def _is_wandb_run(folder: Path) -> bool:
    return folder.parent.name in ("wandb", ".wandb") and any(folder.glob("*.wandb"))


def _is_part_of(run: Path, run_files: list[str], file: Path) -> bool:
    """Whether `add_scalars` or `add_hparams` of the run's writer made this file."""
    owner = owner_of(str(file))
    if owner != str(file):  # tbshim's files name their writer
        return any(owner_of(name) == owner for name in run_files)
    tags = first_tags(file)
    if tags and tags[0].startswith(_HPARAMS_PREFIX):
        return len(tags) == len(set(tags))  # a training run would repeat its tags
    folder = str(file.parent.relative_to(run))
    return len(set(tags)) == 1 and folder.startswith((scalars_folder(tags[0], ""), f"{tags[0]}/"))


def first_tags(file: Path, on_corrupt: Callable[[str], None] = lambda _: None) -> list[str]:
    tags: list[str] = []
    with contextlib.suppress(OSError):  # reported when the file is read in earnest
        events = read_events(file, 0, file.stat().st_size, on_corrupt)
        for _, _, event in itertools.islice(events, _EVENTS_TO_JUDGE_BY):
            tags += [value.tag for value in event.summary.value] if event else []
    return tags
