"""`tbshim run`: sets the environment that `startup/sitecustomize.py` acts on, and execs."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from tbshim._settings.config import WandBConfig, chosen_settings
from tbshim._writer.launch.launcher import FLAGS_VARIABLE, inherited_flags

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))
# With one of these, Python would not run our `sitecustomize`.
_ISOLATING_OPTIONS = ("-I", "-E", "-S")


def become(command: list[str], is_module: bool, flags: WandBConfig) -> NoReturn:
    """Replace this process with the command. Raises OSError if that cannot be started."""
    if is_module:
        command = [*_this_python(), "-m", *command]
    elif _is_python_script(command[0]):
        command = [*_this_python(), *command]
    given = os.environ.get("PYTHONPATH")
    folders = given.split(os.pathsep) if given else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([_STARTUP_FOLDER, *folders]))
    os.environ[FLAGS_VARIABLE] = json.dumps(inherited_flags() | chosen_settings(flags))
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
