"""Keeps wandb's own `sync_tensorboard=True` and tbshim from uploading one folder twice.

wandb starts to read a whole folder, our files included, when a library's writer opens it.
"""

import contextlib
import functools
import os
import socket
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from tbshim._base.records import JournalRecord
from tbshim._folder.encoder import writer_of_file
from tbshim._wandb import compat
from tbshim._wandb.compat import Part
from tbshim._wandb.thread_run import Writer

_open_writers: weakref.WeakSet[Writer] = weakref.WeakSet()
_kept_from_wandb: set[str] = set()


def keep_wandb_out(writer: Writer) -> None:
    """From now until `let_wandb_in`, wandb does not start to read the writer's folder."""
    _patch()
    _open_writers.add(writer)


def let_wandb_in(writer: Writer) -> None:
    _open_writers.discard(writer)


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
def _patch() -> None:
    with contextlib.suppress(compat.MissingPart):
        original = compat.find(Part.TENSORBOARD_CALLBACK)
        name = compat.path_of(Part.TENSORBOARD_CALLBACK).rpartition(".")[2]
        setattr(wandb.Run, name, functools.partialmethod(_on_opened, original))


def _on_opened(
    run: wandb.Run, original: Callable[..., None], logdir: str, *args: Any, **kwargs: Any
) -> None:
    folder = os.path.realpath(logdir)
    writer = next((w for w in list(_open_writers) if w.folder.location() == folder), None)
    if writer is None:
        original(run, logdir, *args, **kwargs)
        return
    _kept_from_wandb.add(folder)
    writer.reporter.once(
        "sync_tensorboard",
        f"tbshim uploads all event files in {writer.folder}, so sync_tensorboard=True leaves that"
        " folder out. You can remove that argument",
    )
    writer.log_for_program(JournalRecord("send", {}))  # makes it join the run, and upload


os.register_at_fork(after_in_child=_open_writers.clear)
