"""Finds the run folders below a folder, and the event files that make up each."""

import contextlib
import fnmatch
import functools
import itertools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from tbshim._base.records import scalars_folder
from tbshim._folder.events.file_names import stream_of_file, writer_of_file
from tbshim._folder.events.framing import read_events
from tbshim._folder.journal import finding
from tbshim._folder.storage import formats
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._upload.read.bare_files import KERAS_FOLDERS
from tbshim._upload.state.registry import UnreadableRegistry, registry_for

_EVENTS_TO_JUDGE_BY = 2000  # more than Megatron has arguments
_HPARAMS_PREFIX = "_hparams_/"
_HPARAMS_EXPERIMENT = "_hparams_/experiment"


def find_run_folders(root: Path, only: Collection[str] | None = None) -> dict[Path, list[str]]:
    """Return each run folder with its event files, as paths relative to it.

    The sub-folders of `add_scalars` and `add_hparams` belong to the run folder above them. So do
    that folder's own event files, if they have been moved to a sub-folder; and Keras's `train`
    and `validation`. `only` names the sub-folders of the root to look in.
    """
    runs: dict[Path, list[str]] = {}
    homes: set[Path] = set()  # the folders that have files of tbshim's own
    known_streams = functools.cache(_known_streams)
    is_grid = functools.cache(lambda run: _only_describes_a_grid(run, runs[run]))
    above_others: set[Path] = set()  # the run folders that have others below them
    seen: set[str] = set()
    for path, subfolders, names in os.walk(root, followlinks=True):
        folder = Path(path)
        real_path = os.path.realpath(path)
        if real_path in seen:  # a second link to it, or a loop
            subfolders.clear()
            continue
        seen.add(real_path)
        if only is not None and folder == root:
            subfolders[:] = [name for name in subfolders if name in only]
        # wandb's own run folders may hold links to event files.
        subfolders[:] = sorted(name for name in subfolders if not _is_wandb_run(folder / name))
        if only is None:  # a folder is to be found under its own name, and not as `latest`
            subfolders[:] = [
                name for name in subfolders if not _is_link_within(folder / name, root)
            ]
        files = [folder / name for name in sorted(names) if "tfevents" in name]
        files = [file for file in files if file.is_file()]
        has_ours = formats.REGISTRY in names or bool(fnmatch.filter(names, formats.JOURNALS))
        if has_ours and folder != root and finding.is_aside(folder):
            homes.add(folder.parent)
            has_ours = False
        if has_ours:
            homes.add(folder)
        elif home := next((parent for parent in folder.parents if parent in homes), None):
            moved = [file for file in files if stream_of_file(file.name) in known_streams(home)]
            files = [file for file in files if file not in moved]
            for file in moved:
                runs.setdefault(home, []).append(str(file.relative_to(home)))
        if not files:
            continue
        run = next((parent for parent in folder.parents if parent in runs), None)
        if folder != root and _is_of_keras(folder, files, known_streams):
            run = folder.parent
        elif run is None:
            run = folder
        elif not _is_part_of(run, runs[run], files[0], known_streams, is_grid):
            above_others.add(run)
            run = folder
        runs.setdefault(run, []).extend(str(file.relative_to(run)) for file in files)
    grids = {run for run in above_others if is_grid(run) and not known_streams(run)}
    return {run: files for run, files in runs.items() if run not in grids}


def run_folders_around(folders: Sequence[Path]) -> list[Path]:
    """Return, for each, the run folder that takes in its own event files. Mostly that is itself."""
    has_event_files = functools.cache(_has_event_files)  # thousands may have the same parents

    def around(folder: Path) -> Path:
        for above in folder.parents if has_event_files(folder) else ():
            way_down = folder.relative_to(above)
            if str(way_down) in KERAS_FOLDERS or has_event_files(above):
                files = event_files_of(above, only=way_down.parts[:1])
                if any(Path(file).parent == way_down for file in files):
                    return above
        return folder

    return [around(folder) for folder in folders]


def event_files_of(folder: Path, only: Collection[str] | None = None) -> list[str]:
    """Return the event files of one run folder, as paths relative to it."""
    return find_run_folders(folder, only).get(folder, [])


def first_tags(file: Path, on_corrupt: Callable[[str], None] = lambda _: None) -> list[str]:
    """Return the tags of the first events in a file; none if it cannot be read."""
    tags: list[str] = []
    with contextlib.suppress(OSError):  # reported when the file is read in earnest
        events = read_events(file, 0, file.stat().st_size, on_corrupt)
        for stored in itertools.islice(events, _EVENTS_TO_JUDGE_BY):
            if stored.event:
                tags += [value.tag for value in stored.event.summary.value]
    return tags


def _known_streams(folder: Path) -> set[str]:
    """Return the names by which a folder's own files know streams."""
    names = set(finding.journals_in(folder))
    with contextlib.suppress(OSError, UnreadableRegistry, formats.NewerFormat):
        for run in registry_for(LogFolder(folder), read_only=True).read():
            names.update(os.path.basename(name) for name in run.streams.active if ".." not in name)
    return names


def _is_wandb_run(folder: Path) -> bool:
    return folder.parent.name in ("wandb", ".wandb") and any(folder.glob("*.wandb"))


def _is_link_within(path: Path, root: Path) -> bool:
    return path.is_symlink() and path.resolve().is_relative_to(root.resolve())


def _has_event_files(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(folder.glob("*tfevents*"))
    return False


def _is_of_keras(
    folder: Path, files: list[Path], known_streams: Callable[[Path], set[str]]
) -> bool:
    """Return whether a folder is one of the two in which Keras's callback logs one run.

    One that has a run of its own keeps it, and then so does the other.
    """
    if folder.name not in KERAS_FOLDERS or any(writer_of_file(file.name) for file in files):
        return False
    pair = [folder.with_name(name) for name in KERAS_FOLDERS]
    if any(map(known_streams, pair)) or finding.journals_in(folder.parent):
        return False
    # There is no `validation` during the first epoch. TensorFlow 2 ends its files' names so.
    return all(map(_has_event_files, pair)) or any(pair[0].glob("*tfevents*.v2"))


def _only_describes_a_grid(folder: Path, files: list[str]) -> bool:
    """Return whether these files have nothing but the list of a grid's hyperparameters."""
    tags: set[str] = set()
    for file in files:
        tags.update(first_tags(folder / file))
        if tags - {_HPARAMS_EXPERIMENT}:
            return False
    return bool(tags)


def _is_part_of(
    run: Path,
    run_files: list[str],
    file: Path,
    known_streams: Callable[[Path], set[str]],
    is_grid: Callable[[Path], bool],
) -> bool:
    """Return whether `add_scalars` or `add_hparams` of the run's writer made this file."""
    if writer := writer_of_file(file.name):
        return any(writer_of_file(name) == writer for name in run_files)
    tags = first_tags(file)
    if tags and tags[0].startswith(_HPARAMS_PREFIX):
        # `add_hparams` describes the experiment in each trial, and TensorFlow once, above them.
        is_own_run = tags[0] != _HPARAMS_EXPERIMENT or is_grid(run)
        if is_own_run and file.name not in known_streams(run):
            return False
        return len(tags) == len(set(tags))  # a training run would repeat its tags
    if len(set(tags)) != 1:
        return False
    torch_prefix = scalars_folder(tags[0], "")
    tensorboardx_prefix = f"{tags[0]}/"
    return str(file.parent.relative_to(run)).startswith((torch_prefix, tensorboardx_prefix))
