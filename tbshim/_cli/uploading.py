"""What `tbshim sync` and `tbshim rebuild` have in common."""

import os
from typing import TYPE_CHECKING

from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._cli import output
from tbshim._cli.progress import RateLimitNotice
from tbshim._cli.survey import RunFolder
from tbshim._settings.config import WandBConfig, chosen_settings
from tbshim._upload.protocols import UploadStopped

if TYPE_CHECKING:
    from tbshim._wandb.access import WandbAccess

# An upload may end with a long queue in wandb, and no job is waiting for it.
_DEFAULT_CLOSE_TIMEOUT = 300
# Each folder has its own run, so these cannot apply.
_IGNORED_VARIABLES = ("WANDB_RUN_ID", "WANDB_NAME", "WANDB_RESUME_FROM", "WANDB_FORK_FROM")


def open_access(config: WandBConfig, reporter: Reporter, stop: Flag) -> "WandbAccess":
    """Import wandb, and start its core process. Raises CommandFailed, as without an API key."""
    from tbshim._wandb.access import WandbAccess

    for variable in _IGNORED_VARIABLES:
        os.environ.pop(variable, None)
    if "close_timeout" not in chosen_settings(config):
        config.close_timeout = _DEFAULT_CLOSE_TIMEOUT
    try:
        access = WandbAccess(config, reporter, RateLimitNotice(stop).wait)
    except UploadStopped as error:
        raise output.CommandFailed(error) from error
    if access.lacks_key():
        raise output.CommandFailed(
            "nothing was uploaded, because there is no W&B API key."
            " Run wandb login, or set WANDB_API_KEY, and then run this command again"
        )
    return access


def say_if_offline_unasked(access: "WandbAccess", mode_flag: str | None) -> None:
    if access.is_offline() and not mode_flag:
        output.complain(
            "nothing reached the server, because wandb is set to offline mode (see WANDB_MODE)."
            " To upload, pass --mode online"
        )


def bytes_in(run_folder: RunFolder) -> int:
    """Return the size of a folder's event files."""
    paths = [run_folder.folder.path / name for name in run_folder.event_files]
    return sum(path.stat().st_size for path in paths if path.exists())
