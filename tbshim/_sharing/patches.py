"""Patches `wandb.init`, `wandb.log` and wandb's `sync_tensorboard` while a writer is open."""

import contextlib
import functools
import os
import socket
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import wandb

from tbshim._folder.event_files import writer_of_file
from tbshim._sharing.hooks import Patch, StepCounter, plain_values
from tbshim._sharing.live_runs import process_runs
from tbshim._sharing.wandb_init import on_init
from tbshim._wandb import compat
from tbshim._wandb.compat import Internal

_patches: dict[Callable[..., Any], Patch] = {}  # by replacement
_step_counters: weakref.WeakKeyDictionary[object, StepCounter] = weakref.WeakKeyDictionary()
_excluded_from_sync: set[str] = set()  # folders


def update() -> None:
    """Apply the patches that the open writers need now, and remove the others."""
    _patch_sync_tensorboard()
    global_run = process_runs.global_run()
    has_writers = bool(process_runs.writers_without_run or global_run)
    if not has_writers:
        _remove(on_init)
    elif on_init not in _patches or _patches[on_init].pid != os.getpid():
        _apply(on_init, wandb, "init")  # only once: another library's later patch calls ours
    if wandb.run is None:  # else `wandb.log` is that run's
        if has_writers or process_runs.last_logged_to:
            _apply(_on_module_log, wandb, "log")
        else:
            _remove(_on_module_log)
    script_run = process_runs.script_run()
    if script_run and not script_run.disabled and has_writers and not global_run:
        with contextlib.suppress(compat.MissingInternal):  # the first point warns of it
            _apply(_on_early_row, *compat.hook_point(script_run, Internal.LOG))
    else:
        _remove(_on_early_row)


def _apply(replacement: Callable[..., Any], owner: object, name: str) -> None:
    patch = _patches.get(replacement)
    if not (patch and patch.pid == os.getpid() and vars(owner).get(name) is patch.wrapper):
        _remove(replacement)
        _patches[replacement] = Patch(owner, name, replacement)


def _remove(replacement: Callable[..., Any]) -> None:
    if patch := _patches.pop(replacement, None):
        patch.remove()


def _on_module_log(original: Any, data: Any, step: Any = None, commit: Any = None) -> None:
    """Replace `wandb.log` while there is no `wandb.run`: pass the call to a writer."""
    global_run = process_runs.global_run()
    writers = global_run.writers if global_run else process_runs.writers_without_run
    writer = next(iter(writers), process_runs.last_logged_to)
    if writer is None or process_runs.script_run():
        (wandb.run.log if wandb.run else original)(data, step, commit)
        return
    process_runs.last_logged_to = writer
    plain = plain_values(data)
    if plain.unencoded:  # media need a Run object. Only the first such call waits for it.
        has_asked = writer.is_bound and writer.run and writer.run.uses_trainer_core
        if run := writer.session.run_object(waits=not has_asked):
            run.log(data, step, commit)
            return
        plain_values(data, reporter=writer.reporter)  # warns of what is left out
    counter = _step_counters.setdefault(writer, StepCounter())
    writer.session.submit_record(counter.record(plain, None if step is None else int(step), commit))


def _on_early_row(original: Any, data: Any, step: Any = None, commit: Any = None) -> None:
    """Replace `run.log` before a writer's first point. Let the writer join the run now if needed.

    That is so in three cases. The row is uncommitted, as `wandb.watch`'s are, and our first row
    would overwrite it. The run is resumed, and wandb drops the row if the job has gone back. Or the
    writer asks for no other run, and its next point may repeat this value.
    """
    run = process_runs.script_run()
    writer = next(iter(process_runs.writers_without_run), None)
    if run and writer and (run.resumed or not writer.names or (commit is False and step is None)):
        writer.join_run()
        original = getattr(*compat.hook_point(run, Internal.LOG))
    original(data, step, commit)


def is_synced_by_wandb(folder: Path) -> bool:
    """Return whether `sync_tensorboard=True` is already uploading a folder.

    wandb reads a whole folder, our files included, once a library's own writer has opened it.
    """
    if wandb.run is None or not wandb.patched["tensorboard"]:
        return False
    if os.path.realpath(folder) in _excluded_from_sync:
        return False
    with contextlib.suppress(OSError):
        for path in folder.glob("*tfevents*"):
            is_foreign = socket.gethostname() in path.name and not writer_of_file(path.name)
            opened_at = path.name.partition("tfevents.")[2].partition(".")[0]
            if is_foreign and opened_at.isdecimal() and int(opened_at) >= int(wandb.run.start_time):
                return True
    return False


@functools.cache
def _patch_sync_tensorboard() -> None:
    with contextlib.suppress(compat.MissingInternal):
        original = compat.find(Internal.TENSORBOARD_CALLBACK)
        name = Internal.TENSORBOARD_CALLBACK.path.rpartition(".")[2]
        setattr(wandb.Run, name, functools.partialmethod(_on_sync_folder, original))


def _on_sync_folder(run: wandb.Run, original: Any, logdir: str, *args: Any, **kwargs: Any) -> None:
    """Keep `sync_tensorboard=True` from uploading an open writer's folder a second time."""
    folder = os.path.realpath(logdir)
    writers = list(process_runs.writers_without_run)
    writers += [writer for live in process_runs.open if live.may_share for writer in live.writers]
    writer = next((writer for writer in writers if writer.folder.location() == folder), None)
    if writer is None:
        original(run, logdir, *args, **kwargs)
        return
    _excluded_from_sync.add(folder)
    writer.reporter.warn_once(
        "sync_tensorboard",
        f"tbshim uploads all event files in {writer.folder}, so sync_tensorboard=True leaves that"
        " folder out. You can remove that argument",
    )
    writer.join_run()
