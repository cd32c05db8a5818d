"""Finds out, when a writer is built, whether it is to use W&B."""

import sys

from tbshim._base import redact
from tbshim._base.reporter import Reporter
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._hosting.clients import import_wandb
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import check_for_wandb
from tbshim._sharing.live_runs import session_options
from tbshim._sharing.watching import watch_for_wandb
from tbshim._upload.protocols import WandbUnusable


def remember_wandbs_keys() -> None:
    """A key that the program has given to `wandb.login` may be in no variable and no file."""
    redact.remember(session_options().get("api_key"))


def prepare_wandb(config: WandBConfig, folder: LogFolder, reporter: Reporter) -> bool:
    """Return whether the writer is to log to W&B. Raises ValueError for a wrong setting."""
    if config.mode == "disabled":
        return False
    check_for_wandb(config)
    if config.uploader == "process":
        return True
    if config.uploader == "thread":
        try:  # now, and not in the first logging call
            import_wandb(to_share=True)
        except WandbUnusable as error:
            reporter.once("wandb", error.line())
            return False
    watch_for_wandb()
    tensorboard_sync = sys.modules.get("tbshim._sharing.tensorboard_sync")  # if wandb is in use
    if tensorboard_sync and tensorboard_sync.is_reading(folder.path):
        reporter.say(
            f"wandb.init(sync_tensorboard=True) is already uploading {folder}, so this writer only"
            " writes event files. Remove that argument to let tbshim upload"
        )
        return False
    return True
