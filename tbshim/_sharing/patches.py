"""Patches `wandb.init`, `wandb.log` and `sync_tensorboard` while a writer is open."""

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
from tbshim._runs.registry import UnreadableRegistry
from tbshim._sharing import wandb_init
from tbshim._sharing.hooks import StepCounter, patched, plain_values
from tbshim._sharing.live_runs import LiveRun, Writer, process_runs
from tbshim._sharing.wandb_init import InitCall
from tbshim._upload import claim, run_choice
from tbshim._uploader_process.proxy import STOP_SECONDS
from tbshim._wandb import compat
from tbshim._wandb.compat import Internal

# Keeps wandb's own `sync_tensorboard=True` and tbshim from uploading one folder twice.
#
# wandb starts to read a whole folder, our files included, when a library's writer opens it.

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
def exclude_from_sync_tensorboard() -> None:
    """From now on, wandb does not start to read the folder of an open writer."""
    with contextlib.suppress(compat.MissingInternal):
        original = compat.find(Internal.TENSORBOARD_CALLBACK)
        name = compat.path_of(Internal.TENSORBOARD_CALLBACK).rpartition(".")[2]
        setattr(wandb.Run, name, functools.partialmethod(_on_opened, original))


def _on_opened(
    run: wandb.Run, original: Callable[..., None], logdir: str, *args: Any, **kwargs: Any
) -> None:
    folder = os.path.realpath(logdir)
    writers = [
        *process_runs.without_run,
        *(w for live in process_runs.open if live.may_share for w in live.writers),
    ]
    writer = next((w for w in writers if w.folder.location() == folder), None)
    if writer is None:
        original(run, logdir, *args, **kwargs)
        return
    _kept_from_wandb.add(folder)
    writer.reporter.warn_once(
        "sync_tensorboard",
        f"tbshim uploads all event files in {writer.folder}, so sync_tensorboard=True leaves that"
        " folder out. You can remove that argument",
    )
    writer.join_run()


# Patches `wandb.init` and `wandb.log` while a writer is open, and acts on the script's calls.

# A few writes. The script is not kept waiting for a disk that hangs.
_DISK_SECONDS = 10


_module_log_counters: weakref.WeakKeyDictionary[Writer, StepCounter] = weakref.WeakKeyDictionary()


class _Patch:
    """A patch on one attribute, which is put on and taken off as it is needed."""

    def __init__(self, replacement: Callable[..., Any]) -> None:
        self._replacement = replacement
        self._undo = contextlib.ExitStack()
        self._patch: object = None
        self._pid = 0

    def keep_on(self, owner: object, name: str, again_if_replaced: bool = True) -> None:
        is_replaced = again_if_replaced and vars(owner).get(name) is not self._patch
        if self._patch is None or is_replaced or self._pid != os.getpid():
            self._undo.close()
            self._undo.enter_context(patched(owner, name, self._replacement))
            self._patch = vars(owner)[name]
            self._pid = os.getpid()

    def take_off(self) -> None:
        self._undo.close()
        self._patch = None


def patch_while_needed() -> None:
    """Call it whenever a writer or a run has come or gone."""
    exclude_from_sync_tensorboard()
    has_writers = bool(process_runs.without_run) or process_runs.global_run() is not None
    if has_writers:
        _init_patch.keep_on(wandb, "init", again_if_replaced=False)  # another patch calls ours
    else:
        _init_patch.take_off()
    if (has_writers or process_runs.last_logged_to) and wandb.run is None:
        _log_patch.keep_on(wandb, "log")
    elif wandb.run is None:
        _log_patch.take_off()
    script_run = process_runs.script_run()
    if (
        script_run
        and not script_run.disabled
        and process_runs.without_run
        and not process_runs.global_run()
    ):
        with contextlib.suppress(compat.MissingInternal):  # reported at the first point
            _early_row_patch.keep_on(*compat.hook_point(script_run, Internal.LOG))
    else:
        _early_row_patch.take_off()


def stop_watching_for_early_row() -> None:
    """A writer is about to put its own hooks on the run."""
    _early_row_patch.take_off()


def _on_module_log(
    original: Callable[..., None], data: Any, step: int | None = None, commit: bool | None = None
) -> None:
    """Takes the place of `wandb.log` while there is no `wandb.run`."""
    live = process_runs.global_run()
    writers = live.writers if live else process_runs.without_run
    writer = next(iter(writers), process_runs.last_logged_to)
    if writer is None or process_runs.script_run():
        (wandb.run.log if wandb.run else original)(data, step, commit)
        return
    process_runs.last_logged_to = writer
    plain = plain_values(data, None, 0, None)
    if plain.unencoded and (run := writer.run_for_media()):
        run.log(data, step, commit)
        return
    if plain.unencoded:
        plain_values(data, None, 0, writer.reporter)
    counter = _module_log_counters.setdefault(writer, StepCounter())
    writer.log_for_script(counter.record(plain, None if step is None else int(step), commit))


def _on_early_row(original: Any, data: Any, step: Any = None, commit: Any = None) -> None:
    """Have a writer join the script's run before its first point, if the script begins a row.

    `wandb.watch` does that. Once wandb has those values, our first row would go over them. The
    same goes for any row of a resumed run, which wandb drops if the job has gone back; and of one
    that is the writer's, since it names no other: its next point may be the same value again.
    """
    run = process_runs.script_run()
    writer = next(iter(process_runs.without_run), None)
    if run and writer and (run.resumed or not writer.names or (commit is False and step is None)):
        writer.join_run()
        original = getattr(*compat.hook_point(run, Internal.LOG))
    original(data, step, commit)


def _on_init(init: Callable[..., wandb.Run], *args: Any, **kwargs: Any) -> wandb.Run:
    """Takes the place of `wandb.init`. The uploads yield, and their writers join the call's run."""
    with process_runs.init_lock:
        return _make(InitCall(init, args, kwargs))


def _make(call: InitCall) -> wandb.Run:
    ours = [run for run in process_runs.open if run.may_share and not run.is_script_run]
    is_for_writers = not (call.wants_separate_run or process_runs.script_run())
    main = next((run for run in ours if _is_named(run, call)), None)
    if is_for_writers:
        main = main or process_runs.global_run()
    is_first = is_for_writers and not process_runs.has_seen_init
    process_runs.has_seen_init |= not call.wants_separate_run
    try:
        if main in ours and main:
            others = [run for run in ours if run.names.items() <= main.names.items()]
            return _take_over(call, main, others if is_for_writers else [])
        writer = next(iter(process_runs.without_run), None)
        if is_first and writer and not wandb_init.asks_for_own_run(call, writer):
            return _make_before_first_point(call, writer)
        return call.make()
    finally:
        patch_while_needed()


def _make_before_first_point(call: InitCall, writer: Writer) -> wandb.Run:
    run = wandb_init.continue_run(call, writer, has_logged=False)
    if writer in process_runs.claims and run:
        writer.join_run()
        return run
    _withdraw(writer)
    return run or call.make()


def _take_over(call: InitCall, main: LiveRun, others: list[LiveRun]) -> wandb.Run:
    leaving = [main, *(run for run in others if run is not main)]
    writers = {writer: run for run in leaving for writer in run.writers}
    first = main.writers[0]
    for run in leaving:
        if run.run_object:
            run.run_object.is_superseded = True
        run.upload.stop()
    for writer in writers:
        writer.pause_run()
    try:
        for run in leaving:
            if not run.upload.has_ended.wait(STOP_SECONDS):
                run.upload.kill()
        for writer, run in writers.items():
            # What has been added to another run, or to one that the script had, stays there.
            if run.upload.status.has_started and (run is not main or main.is_continuation):
                writer.end_stream_in_old_run()
            elif run is not main:
                _withdraw(writer)
        return _make_for(call, main, first, [w for w, run in writers.items() if run is main])
    finally:
        for writer in writers:
            writer.join_run()


def _make_for(call: InitCall, main: LiveRun, first: Writer, writers: list[Writer]) -> wandb.Run:
    run = None
    if not main.is_continuation and not wandb_init.asks_for_own_run(call, first):
        run = wandb_init.continue_run(call, first, has_logged=True)
    if run is None and main.is_continuation and _is_named(main, call):
        process_runs.last_ended[str(main.folder)].wait(STOP_SECONDS)
    run = run or call.make()
    if first not in process_runs.claims:
        for writer in writers:
            _withdraw(writer)
    left = main.upload.status.run_names.get("run_id")
    if main.upload.status.has_started and run.id != left and not main.is_continuation:
        first.reporter.warn(f"the writer moves to the program's run, and leaves run {left} behind")
    return run


def _withdraw(writer: Writer) -> None:
    """Take a writer's stream out of the run that it had, so that it can go to the script's."""
    if written := writer.written_stream():
        with contextlib.suppress(OSError, UnreadableRegistry):
            run_choice.call_with_timeout(
                writer.folder,
                lambda: claim.remove_from_runs(written.stream, writer.folder),
                lambda _: None,
                _DISK_SECONDS,
            )


def _is_named(run: LiveRun, call: InitCall) -> bool:
    run_id = run.upload.status.run_names.get("run_id") or run.names.get("run_id")
    return call.names_run(run_id or run.continued_id)


_init_patch = _Patch(_on_init)
_log_patch = _Patch(_on_module_log)
_early_row_patch = _Patch(_on_early_row)
