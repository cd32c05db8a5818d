"""Puts the writer in the place of torch's and tensorboardX's, for programs that are not edited."""

import atexit
import builtins
import contextlib
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

import torch.utils.tensorboard.writer

from tbshim._base import exit_status
from tbshim._base.config import WandBConfig
from tbshim._base.reporter import Reporter
from tbshim._base.settings import set_defaults
from tbshim._trainer import process
from tbshim._trainer.opening import process_rank
from tbshim._trainer.writer import SummaryWriter


def install(config: WandBConfig | None = None) -> None:
    """Make torch's and tensorboardX's import paths give tbshim's writers. It may be called again.

    Call it before the program imports the name. `config` fills what a writer leaves unset.
    """
    if config is not None:
        set_defaults(config)
    _replace(torch.utils.tensorboard, SummaryWriter)
    with contextlib.suppress(Exception):  # if it is absent or broken, the program finds that out
        import tensorboardX

        from tbshim._trainer import x_writer

        _replace(tensorboardX, x_writer.SummaryWriter)


def _replace(package: Any, ours: type) -> None:
    if (theirs := package.writer.SummaryWriter) is not ours:
        # Its add_hparams looks the class up by name, and must not start a second W&B run.
        method = theirs.add_hparams
        old_names = dict(vars(package.writer))
        theirs.add_hparams = types.FunctionType(
            method.__code__, old_names, None, method.__defaults__
        )
    package.SummaryWriter = package.writer.SummaryWriter = ours


def _say_if_no_writer(pid: int) -> None:
    """Of several ranks, none can know: Megatron builds its writer on the last alone."""
    is_alone = process_rank(WandBConfig()).world_size == 1
    if is_alone and pid == os.getpid() and not process.has_built_a_writer.is_set:
        Reporter().say(
            "the program has ended, and it built no SummaryWriter of torch's or tensorboardX's,"
            " so W&B has nothing. For other writers, use tbshim sync"
        )


def run_program(target: str, arguments: list[str], is_module: bool) -> None:
    """Run a script or a module as `python` itself would."""
    sys.argv = [target, *arguments]
    atexit.register(_say_if_no_writer, os.getpid())
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        if is_module:
            sys.path[0] = os.getcwd()
    try:
        _run_as_main(target, is_module)
    except SystemExit as ending:
        exit_status.note_fatal(ending)
        raise


def _run_as_main(target: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    elif target.endswith(".py"):
        # runpy would take `__main__` away again before the script's exit handlers run.
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        path = os.path.abspath(target)
        vars(main).update(__file__=path, __builtins__=builtins, __cached__=None)
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    else:
        runpy.run_path(target, run_name="__main__")
