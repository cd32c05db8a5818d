"""Installs the writers in each process under `tbshim run`, and runs the user's `sitecustomize`.

Only the command's own process imports tbshim at once; the others do when they import a writer.
This file must work in any Python 3.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

_HERE = os.path.dirname(os.path.abspath(__file__))
# The modules that `install` watches. Its list cannot be imported yet.
_WRITER_MODULES = (
    *("torch.utils.tensorboard", "tbshim._writer.torch_writer"),
    *("tensorboardX", "tbshim._writer.x_writer"),
)


def _install() -> None:
    try:
        from tbshim._writer.launcher import install_as_in_parent

        install_as_in_parent()
    except Exception as error:
        message = "tbshim: {} keeps its own SummaryWriter, and W&B gets nothing from it: {!r}\n"
        sys.stderr.write(message.format(sys.executable, error))


def _install_when_imported() -> None:
    """Register import hooks. Their module is loaded by path, since the package takes 50 ms."""
    hooks = type(sys)("tbshim_import_hooks")
    path = os.path.join(_HERE, os.pardir, os.pardir, "_base", "import_hooks.py")
    SourceFileLoader(hooks.__name__, path).exec_module(hooks)
    for module in _WRITER_MODULES:
        hooks.when_imported(module, _install)


def _update_no_writer_marker() -> None:
    try:
        if os.environ.get("_TBSHIM_RUN_PID") == str(os.getpid()):
            from tbshim._writer import launcher

            launcher.create_no_writer_marker()
        if os.environ.get("WORLD_SIZE", "1") != "1":  # the writer may be on another node
            os.unlink(os.environ["_TBSHIM_WRITER_WANTED"])
    except Exception:  # this Python has no tbshim, or the file is gone; it is only for a hint
        pass


def _import_user_sitecustomize() -> None:
    """Import the user's `sitecustomize`, or raise the ImportError that Python expects."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 7):  # noqa: UP036  an older one could not read the hooks
        _install_when_imported()
    try:
        _import_user_sitecustomize()
    finally:
        _update_no_writer_marker()
