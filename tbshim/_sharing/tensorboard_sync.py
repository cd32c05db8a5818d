"""Keeps wandb's own `sync_tensorboard=True` and tbshim from uploading one folder twice.

wandb starts to read a whole folder, our files included, when a library's writer opens it.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from tbshim._folder.events.file_names import writer_of_file
from tbshim._sharing.live_runs import process
from tbshim._wandb import compat
from tbshim._wandb.compat import Part

_kept_from_wandb: set[str] = set()


def is_reading(folder: Path) -> bool:
    """Return whether wandb has begun with a folder: a library has opened it since `wandb.init`."""
    if wandb.run is None or not wandb.patched["tensorboard"]:
        return False
    if os.path.realpath(folder) in _kept_from_wandb:
        return False
    host = socket.gethostname()
    with contextlib.suppress(OSError):
        for path in folder.glob("*tfevents*"):
            is_theirs = host in path.name and not writer_of_file(path.name)
            if is_theirs and _was_opened_after(path, wandb.run.start_time):
                return True
    return False


def _was_opened_after(path: Path, moment: float) -> bool:
    seconds = path.name.partition("tfevents.")[2].partition(".")[0]
    return seconds.isdecimal() and int(seconds) >= int(moment)


@functools.cache
def keep_wandb_out() -> None:
    """From now on, wandb does not start to read the folder of an open writer."""
    with contextlib.suppress(compat.MissingPart):
        original = compat.find(Part.TENSORBOARD_CALLBACK)
        name = compat.path_of(Part.TENSORBOARD_CALLBACK).rpartition(".")[2]
        setattr(wandb.Run, name, functools.partialmethod(_on_opened, original))


def _on_opened(
    run: wandb.Run, original: Callable[..., None], logdir: str, *args: Any, **kwargs: Any
) -> None:
    folder = os.path.realpath(logdir)
    writers = [
        *process.without_run,
        *(w for live in process.open if live.may_share for w in live.writers),
    ]
    writer = next((w for w in writers if w.folder.location() == folder), None)
    if writer is None:
        original(run, logdir, *args, **kwargs)
        return
    _kept_from_wandb.add(folder)
    writer.reporter.once(
        "sync_tensorboard",
        f"tbshim uploads all event files in {writer.folder}, so sync_tensorboard=True leaves that"
        " folder out. You can remove that argument",
    )
    writer.join_run()
