"""Puts the writer in the place of torch's and tensorboardX's, for programs that are not edited."""

import functools
import importlib
import json
import os
import sys
import types
from typing import Any

from tbshim._base.import_hooks import when_imported
from tbshim._base.reporter import Reporter
from tbshim._settings.config import WandBConfig, chosen_settings
from tbshim._settings.defaults import set_defaults

_OUR_MODULES = {
    "torch.utils.tensorboard": "tbshim._writer.api.torch_writer",
    "tensorboardX": "tbshim._writer.api.x_writer",
}
FLAGS_VARIABLE = "_TBSHIM_RUN_SETTINGS"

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


def inherited_flags() -> dict[str, Any]:
    """Return the settings of the `tbshim run` that this process runs under."""
    return dict(json.loads(os.environ.get(FLAGS_VARIABLE, "{}")))


def install_as_in_parent() -> None:
    """Under `tbshim run`: install, with its flags for what `install` was not given."""
    install(WandBConfig(**inherited_flags() | _installed))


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
