"""Decides which of the process's runs a writer feeds, and what a `wandb.init` gets.

docs/sharing.md has the rules as a table.
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import wandb

from tbshim._base.records import JournalRecord
from tbshim._wandb import compat, first_init, tensorboard_sync
from tbshim._wandb.compat import Part
from tbshim._wandb.hooks import patched
from tbshim._wandb.late_init import InitCall
from tbshim._wandb.thread_run import RUN_START_SECONDS, Owner, ProcessRuns, ThreadRun, Writer

_init_patch = contextlib.ExitStack()
_writers_without_run: dict[Writer, None] = {}  # an ordered set
_early_row_patches: dict[Writer, contextlib.ExitStack] = {}


def run_for(writer: Writer) -> ThreadRun:
    """Return the run for a writer's first point, with the writer added to it.

    Raises MissingPart if that is a run of the program's, and cannot be shared.
    """
    _stop_watching_for_early_row()
    forget(writer)
    tensorboard_sync.keep_wandb_out(writer)
    run = _open_run_for(writer)
    run.add_writer(writer)
    return run


def watch_program(writer: Writer) -> None:
    """Until a new writer's first point, look out for what the program does with wandb."""
    tensorboard_sync.keep_wandb_out(writer)
    _writers_without_run[writer] = None
    _patch_init_while_needed()
    _watch_for_early_row(writer)


def forget(writer: Writer) -> None:
    """Undo `watch_program`."""
    tensorboard_sync.let_wandb_in(writer)
    _stop_watching_for_early_row(writer)
    if writer in _writers_without_run:
        del _writers_without_run[writer]
        _patch_init_while_needed()


def _watch_for_early_row(writer: Writer) -> None:
    """Have a writer join the program's run before its first point, if the program begins a row.

    `wandb.watch` does that. Once wandb has those values, our first row would go over them. The
    same goes for any row of a resumed run, which wandb drops if the job has gone back; and of one
    that is the writer's, since it names no other: its next point may be the same value again.
    """
    run = _runs.programs_run()
    if run is None or run.disabled or _runs.open or _early_row_patches:
        return
    with contextlib.suppress(compat.MissingPart):  # reported at the first point
        owner, name = compat.hook_point(run, Part.LOG)

        def log(original: Any, data: Any, step: Any = None, commit: Any = None) -> None:
            if run.resumed or not writer.names or (commit is False and step is None):
                _stop_watching_for_early_row(writer)
                writer.log_for_program(JournalRecord("send", {}))  # makes it join, and hook the run
                original = getattr(owner, name)
            original(data, step, commit)

        _early_row_patches[writer] = contextlib.ExitStack()
        _early_row_patches[writer].enter_context(patched(owner, name, log))


def _stop_watching_for_early_row(writer: Writer | None = None) -> None:
    """Undo `_watch_for_early_row`, for one writer or for any."""
    for watcher in list(_early_row_patches):
        if writer in (None, watcher):
            _early_row_patches.pop(watcher).close()


def _open_run_for(writer: Writer) -> ThreadRun:
    if programs := _runs.programs_run():
        joined = next((run for run in _runs.open if run.is_programs and run.run is programs), None)
        if joined is None:
            compat.check_run(programs, to_share=True)
            return ThreadRun(_runs, writer, programs)
        if joined.suits(writer):
            return joined
    for run in _runs.open:
        is_same_run = writer.last_run_id is not None and writer.last_run_id == run.continued_id
        is_same_folder = run.folder.path == writer.folder.path
        if not run.is_programs and (is_same_run or is_same_folder) and run.suits(writer):
            return run
    return ThreadRun(_runs, writer, joined=None)


def _on_programs_init(init: Callable[..., wandb.Run], *args: Any, **kwargs: Any) -> wandb.Run:
    """Takes the place of `wandb.init` while a run is ours, or a writer has none yet.

    The program gets that run if the call fits it. If not, its writers move to the program's run.
    """
    call = InitCall(init, args, kwargs)
    ours = [run for run in _runs.open if run.owner is Owner.TBSHIM]
    if call.wants_separate_run or _runs.programs_run():
        ours = [run for run in ours if _is_named(run, call)]
    main = next((run for run in ours if run.is_global or _is_named(run, call)), None)
    is_first = _awaits_first_init() and not call.wants_separate_run
    _runs.has_seen_init |= not call.wants_separate_run
    if main is None:
        return _make_for_new_writers(call, is_first)

    main.upload.has_chosen_run.wait(RUN_START_SECONDS)
    means_other_run = call.means_other_run(main.target(), main.environment)
    handed_over = None
    if not (means_other_run or main.is_continuation):
        handed_over = main.hand_over(call)

    leaving = [run for run in ours if run is not main and run.names.items() <= main.names.items()]
    if handed_over is None:
        leaving.insert(0, main)
    moving: dict[Writer, bool] = {}  # whether each takes its points along
    for run in leaving:
        has_started = run.client.cancel_if_not_started() is not None
        # What has been added to a run that the program had stays in that run alone.
        keeps_points = not has_started or (run is main and not main.is_continuation)
        moving |= dict.fromkeys(run.writers, keeps_points)
        if run is main and means_other_run and keeps_points:
            _say_that_writer_moves(main)

    with contextlib.ExitStack() as changes:
        for writer, keeps_points in reversed(moving.items()):  # they come back in their order
            changes.enter_context(writer.changing_run(keeps_points))
        if handed_over:
            return handed_over
        if _is_named(main, call):  # wandb takes an id once at a time
            main.upload.has_ended.wait(RUN_START_SECONDS)
        return call.make()


def _make_for_new_writers(call: InitCall, is_first: bool) -> wandb.Run:
    _patch_init_while_needed()
    if not is_first:
        return call.make()
    writer = next(iter(_writers_without_run))
    run = first_init.make_or_continue(call, writer)
    if writer in _writers_without_run:
        _watch_for_early_row(writer)
    return run


def _awaits_first_init() -> bool:
    has_run = _runs.has_seen_init or _runs.programs_run() is not None
    return bool(_writers_without_run) and not has_run


def _say_that_writer_moves(main: ThreadRun) -> None:
    message = "the writer moves to the program's run"
    if main.run:
        message += f", and leaves run {main.run.id} behind"
    main.writers[0].reporter.say(message)


def _is_named(run: ThreadRun, call: InitCall) -> bool:
    return call.names_run(run.target().get("run_id"))


def _patch_init_while_needed() -> None:
    is_needed = _awaits_first_init() or any(run.owner is Owner.TBSHIM for run in _runs.open)
    _init_patch.close()
    if is_needed:
        _init_patch.enter_context(patched(wandb, "init", _on_programs_init))


def _forget_parent() -> None:
    _runs.inherited = wandb.run
    _runs.open.clear()
    _runs.last_ended.clear()
    _runs.has_seen_init = False
    _writers_without_run.clear()
    _early_row_patches.clear()


_runs = ProcessRuns(on_change=_patch_init_while_needed)
os.register_at_fork(after_in_child=_forget_parent)
