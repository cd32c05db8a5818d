"""Puts the writer in the place of torch's and tensorboardX's, for programs that are not edited."""

import atexit
import builtins
import functools
import importlib
import json
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from tbshim._base import exit_status
from tbshim._base.import_hooks import when_imported
from tbshim._base.reporter import Reporter
from tbshim._settings.config import WandBConfig, chosen_settings
from tbshim._settings.defaults import set_defaults
from tbshim._writer.launch import writer_wanted

_OUR_MODULES = {
    "torch.utils.tensorboard": "tbshim._writer.api.torch_writer",
    "tensorboardX": "tbshim._writer.api.x_writer",
}
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
_SETTINGS_VARIABLE = "_TBSHIM_RUN_SETTINGS"

_installed: dict[str, Any] = {}  # the settings that `install` has been given


def install(config: WandBConfig | None = None) -> None:
    """Make torch's and tensorboardX's import paths give tbshim's writers. It may be called again.

    Call it before the program imports the name. `config` fills what a writer leaves unset. It
    imports neither library, and holds for this process and its forks.
    """
    if config is not None:
        set_defaults(config)
        _installed.update(chosen_settings(config))
    for library, our_module in _OUR_MODULES.items():
        # Whichever is imported first imports the other, and only then are both classes there.
        for name in (library, our_module):
            when_imported(name, functools.partial(_replace_writer, library))


def install_as_in_parent() -> None:
    """In a descendant of `tbshim run`: install, with its flags for what `install` was not given."""
    flags = json.loads(os.environ.get(_SETTINGS_VARIABLE, "{}"))
    install(WandBConfig(**flags | _installed))


def _replace_writer(library: str) -> None:
    """An error here must not fail the program's import."""
    try:
        ours = getattr(importlib.import_module(_OUR_MODULES[library]), "SummaryWriter", None)
    except Exception as error:
        Reporter().failure(f"{library} keeps its own SummaryWriter", error)
        return
    if ours is None:  # its module is still being imported
        return
    package: Any = sys.modules[library]
    theirs = package.writer.SummaryWriter
    method = theirs.add_hparams
    if theirs is not ours and getattr(method, "__globals__", None) is vars(package.writer):
        # It looks the class up by name, and must not start a second W&B run.
        old_names = dict(vars(package.writer))
        theirs.add_hparams = types.FunctionType(
            method.__code__, old_names, None, method.__defaults__
        )
    package.SummaryWriter = package.writer.SummaryWriter = ours


def _install_in_descendants() -> None:
    os.environ[_SETTINGS_VARIABLE] = json.dumps(_installed)
    given = os.environ.get("PYTHONPATH")
    folders = given.split(os.pathsep) if given else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP_FOLDER, *folders]))


def _say_if_no_writer(pid: int, notice: str) -> None:
    """Of several ranks, none can know: Megatron builds its writer on the last alone.

    Nor can a process whose children are still running.
    """
    if pid != os.getpid() or not writer_wanted.take_down(notice):
        return
    # Not before the program has run: this imports numpy.
    import psutil

    from tbshim._writer.queue.opening import process_rank

    if process_rank(WandBConfig()).world_size == 1 and not psutil.Process().children():
        Reporter().say(
            "the program has ended, and it built no SummaryWriter of torch's or tensorboardX's,"
            " so W&B has nothing. For other writers, use tbshim sync"
        )


def run_program(target: str, arguments: list[str], is_module: bool) -> None:
    """Run a script or a module as `python` itself would, and `install` in each that it starts."""
    sys.argv = [target, *arguments]
    _install_in_descendants()
    if notice := writer_wanted.post():
        atexit.register(_say_if_no_writer, os.getpid(), notice)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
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
