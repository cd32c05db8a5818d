"""Puts the writer in the place of torch's, for programs that are not edited."""

import builtins
import os
import runpy
import sys
import types
from pathlib import Path

import torch.utils.tensorboard.writer

from tbshim._base.config import WandBConfig, set_defaults
from tbshim._trainer.writer import SummaryWriter


def install(config: WandBConfig | None = None) -> None:
    """Make both of torch's import paths give tbshim's SummaryWriter. It may be called again.

    Call it before the program imports the name. `config` fills what a writer leaves unset.
    """
    if config is not None:
        set_defaults(config)
    module = torch.utils.tensorboard.writer
    if module.SummaryWriter is not SummaryWriter:
        # Torch's add_hparams looks the class up by name, and must not start a second W&B run.
        add_hparams = module.SummaryWriter.add_hparams
        kept = types.FunctionType(
            add_hparams.__code__, dict(vars(module)), argdefs=add_hparams.__defaults__
        )
        setattr(module.SummaryWriter, "add_hparams", kept)  # noqa: B010
    for namespace in (module, torch.utils.tensorboard):
        setattr(namespace, "SummaryWriter", SummaryWriter)  # noqa: B010


def run_program(target: str, arguments: list[str], is_module: bool) -> None:
    """Run a script or a module as `python` itself would."""
    sys.argv = [target, *arguments]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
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
