"""Python runs this as each process under `tbshim run` starts. It then runs the user's own.

Only the command's own process imports tbshim at once; the others do when they import a writer.
It may find itself in any Python 3.
"""

import os
import sys
from importlib.machinery import SourceFileLoader

_HERE = os.path.dirname(os.path.abspath(__file__))
# Those that `install` watches; it cannot be imported yet.
_MODULES_WITH_A_WRITER = (
    *("torch.utils.tensorboard", "tbshim._writer.torch_writer"),
    *("tensorboardX", "tbshim._writer.x_writer"),
)


def _install() -> None:
    try:
        from tbshim._writer.launcher import install_as_in_parent

        install_as_in_parent()
    except Exception as error:
        line = "tbshim: {} keeps its own SummaryWriter, and W&B gets nothing from it: {!r}\n"
        sys.stderr.write(line.format(sys.executable, error))


def _install_at_import_of_a_writer() -> None:
    """The hooks are loaded by their path, since importing the package would take 50 ms."""
    hooks = type(sys)("tbshim_import_hooks")
    path = os.path.join(_HERE, os.pardir, os.pardir, "_base", "import_hooks.py")
    SourceFileLoader(hooks.__name__, path).exec_module(hooks)
    for module in _MODULES_WITH_A_WRITER:
        hooks.when_imported(module, _install)


def _watch_for_a_script_without_a_writer() -> None:
    try:
        if os.environ.get("_TBSHIM_RUN_PID") == str(os.getpid()):
            from tbshim._writer import launcher

            launcher.create_no_writer_marker()
        if os.environ.get("WORLD_SIZE", "1") != "1":  # the writer may be on another node
            os.unlink(os.environ["_TBSHIM_WRITER_WANTED"])
    except Exception:  # this Python has no tbshim, or the file is gone; it is only for a hint
        pass


def _make_way_for_the_users() -> None:
    """If there is none, this raises the ImportError that Python expects."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    if sys.version_info >= (3, 7):  # noqa: UP036  an older one could not read the hooks
        _install_at_import_of_a_writer()
    try:
        _make_way_for_the_users()
    finally:
        _watch_for_a_script_without_a_writer()
