"""Undoes what NeMo does to tbshim's own files when a job resumes.

It moves the files of the log folder into `run_0/`, at the next resume into `run_1/`, and so on.
Event files may stay there. The registry, notes and journals are only found in the folder itself.
"""

import contextlib
import json
from pathlib import Path

from tbshim._folder import formats
from tbshim._folder.journal_index import JournalIndex
from tbshim._folder.log_folder import LogFolder


def bring_back(folder: LogFolder) -> None:
    """Move our files back from each `run_N` to which they were moved. Errors are passed over."""
    with contextlib.suppress(OSError):
        if (folder.path / formats.REGISTRY).exists():
            return
        for aside in sorted(folder.path.glob("run_[0-9]*"), reverse=True):
            if _was_moved_to(aside):
                # The registry goes last: another rank that finds it in place looks no further.
                for path in (*aside.glob("tbshim-*"), aside / formats.REGISTRY):
                    _move_if_free(path, folder.path / path.name)


def _was_moved_to(aside: Path) -> bool:
    """A `run_0` may just as well be a run of its own, or a whole folder that got that name."""
    written_in = _name_when_written(aside)
    if written_in in (None, aside.name):
        return False
    return written_in == aside.parent.name or not (aside / "wandb").exists()


def _name_when_written(folder: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return Path(json.loads((folder / formats.REGISTRY).read_bytes())["folder"]).name
    for journal in folder.glob(formats.JOURNALS):
        index = JournalIndex()
        index.read_on(journal, lambda problem: None, lambda line: line.record.topic == "settings")
        return index.spec.settings.get("folder_name")
    return None


def _move_if_free(source: Path, target: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # another rank has been quicker
        if not target.exists():
            source.rename(target)
