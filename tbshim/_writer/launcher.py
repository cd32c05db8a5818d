"""`install()` and `tbshim run`, which replace the libraries' writers in an unedited script.

`tbshim run` sets the variables that `startup/sitecustomize.py` acts on. The command's first process
creates a marker file, which the first writer removes. If it is left at exit, there is a warning.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import FunctionType
from typing import Any, NoReturn

from tbshim._base.import_hooks import when_imported
from tbshim._base.reporter import Reporter
from tbshim._settings.config import WandBConfig, explicit_settings
from tbshim._settings.defaults import set_defaults

_OUR_MODULES = {
    "torch.utils.tensorboard": "tbshim._writer.torch_writer",
    "tensorboardX": "tbshim._writer.x_writer",
}
FLAGS_VARIABLE = "_TBSHIM_RUN_SETTINGS"
_MARKER_VARIABLE = "_TBSHIM_WRITER_WANTED"
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
# With one of these, Python would not run our `sitecustomize`.
_ISOLATING_OPTIONS = ("-I", "-E", "-S")

_installed: dict[str, Any] = {}  # the settings that `install` has been given


def install(config: WandBConfig | None = None) -> None:
    """Make torch's and tensorboardX's import paths give tbshim's writers. It may be called again.

    Call it before the script imports `SummaryWriter`. `config` gives the defaults of every writer.
    It imports neither library, and applies to this process and its forks.
    """
    if config is not None:
        set_defaults(config)
        _installed.update(explicit_settings(config))
    for library, our_module in _OUR_MODULES.items():
        # Whichever is imported first imports the other, and only then are both classes there.
        for name in (library, our_module):
            when_imported(name, functools.partial(_replace_writer, library))


def inherited_flags() -> dict[str, Any]:
    """Return the settings of the `tbshim run` that this process runs under."""
    return dict(json.loads(os.environ.get(FLAGS_VARIABLE, "{}")))


def install_as_in_parent() -> None:
    """Install the writers under `tbshim run`. The script's own `install` overrides its options."""
    install(WandBConfig(**inherited_flags() | _installed))


def _replace_writer(library: str) -> None:
    """Put our writer in a library's modules. An error must not fail the script's import."""
    try:
        ours = getattr(importlib.import_module(_OUR_MODULES[library]), "SummaryWriter", None)
    except Exception as error:
        Reporter().failure(f"{library} keeps its own SummaryWriter, so W&B gets nothing", error)
        return
    if ours is None:  # its module is still being imported
        return
    package: Any = sys.modules[library]
    theirs = package.writer.SummaryWriter
    method = theirs.add_hparams
    if theirs is not ours and getattr(method, "__globals__", None) is vars(package.writer):
        # This method looks the class up by name, and must not start a second W&B run.
        old_names = dict(vars(package.writer))
        theirs.add_hparams = FunctionType(method.__code__, old_names, None, method.__defaults__)
    package.SummaryWriter = package.writer.SummaryWriter = ours


def exec_command(command: list[str], is_module: bool, flags: WandBConfig) -> NoReturn:
    """Replace this process with the command. Raises OSError if that cannot be started."""
    if is_module:
        command = [*_this_python(), "-m", *command]
    elif _is_python_script(command[0]):
        command = [*_this_python(), *command]
    python_path = os.environ.get("PYTHONPATH")
    folders = python_path.split(os.pathsep) if python_path else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP_FOLDER, *folders]))
    os.environ[FLAGS_VARIABLE] = json.dumps(inherited_flags() | explicit_settings(flags))
    os.environ["_TBSHIM_RUN_PID"] = str(os.getpid())
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)


def _is_python_script(name: str) -> bool:
    """Return whether it is a `.py` file, or something else that only Python can run."""
    if not os.path.exists(name):
        return False
    suffix = Path(name).suffix.lower()
    return suffix == ".py" or (suffix in ("", ".pyc", ".pyz", ".zip") and not shutil.which(name))


def _this_python() -> list[str]:
    """Return this interpreter with its options, such as the `-u` that torchrun gives."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.stdout, "write_through", False):
        options.append("-u")
    return [sys.executable, *(option for option in options if option not in _ISOLATING_OPTIONS)]


def create_no_writer_marker() -> None:
    """Create the marker file, pass its path to children, and check it at exit. Raises OSError."""
    prefix = f"tbshim-run-{os.getpid()}-"
    if _MARKER_VARIABLE not in os.environ:
        descriptor, os.environ[_MARKER_VARIABLE] = tempfile.mkstemp(prefix=prefix)
        os.close(descriptor)
    if prefix in os.environ[_MARKER_VARIABLE]:  # else it belongs to an outer `tbshim run`
        atexit.register(_warn_if_no_writer, os.getpid(), os.environ[_MARKER_VARIABLE])


def remove_no_writer_marker(path: str | None = None) -> bool:
    """Remove the marker file, by default the inherited one. Return whether it existed."""
    with contextlib.suppress(OSError):
        os.unlink(path or os.environ.get(_MARKER_VARIABLE, ""))
        return True
    return False


def _warn_if_no_writer(pid: int, path: str) -> None:
    """Warn if no writer was built, unless another rank or a running child may have one."""
    if pid != os.getpid() or not remove_no_writer_marker(path):
        return
    try:  # not before the script has run, since this imports numpy
        import psutil

        from tbshim._writer.recorder import process_rank
    except ImportError:  # this Python finds tbshim on its path, but not tbshim's dependencies
        return
    _, world_size = process_rank(WandBConfig())
    if world_size == 1 and not psutil.Process().children():
        Reporter().warn(
            "the script has ended, and it built no SummaryWriter of torch's or tensorboardX's,"
            " so W&B has nothing. For other writers, use tbshim sync"
        )
