"""Opens the client of an upload. Only this imports wandb, and only when it is called."""

from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

from tbshim._base.reporter import Reporter, describe
from tbshim._hosting.messages import Setup
from tbshim._upload.protocols import UploadStopped, WandbUnusable

if TYPE_CHECKING:
    from tbshim._wandb.client import WandbClient


def import_wandb(to_share: bool) -> None:
    """Raises WandbUnusable."""
    try:
        from tbshim._wandb import client, compat  # noqa: F401
    except Exception as error:
        spec = PathFinder.find_spec("wandb")
        if spec and spec.submodule_search_locations is None:
            advice = f"{spec.origin} hides the wandb package, so rename it"
            raise WandbUnusable(f"{advice} ({describe(error)})") from error
        raise WandbUnusable(describe(error)) from error
    compat.check_modules(to_share)


def open_client(setup: Setup, reporter: Reporter, trainer_pid: int) -> "WandbClient":
    """Return the client. Raises WandbUnusable, RunBroken, or UploadStopped for a wrong setting."""
    import_wandb(to_share=setup.core is not None)
    from tbshim._wandb.client import WandbClient
    from tbshim._wandb.options import NOT_THE_TRAINER, options_for

    try:
        options = options_for(setup.config, reporter, setup.session_options)
    except ValueError as error:
        raise UploadStopped(str(error)) from None
    options |= {"x_stats_pid": trainer_pid, "silent": True}
    if setup.programs_options is not None:  # the program has described the run
        options |= setup.programs_options | NOT_THE_TRAINER
    if setup.core and setup.trainer.has_secret_in_metadata:
        options["x_disable_meta"] = True
    return WandbClient(options, reporter, handle=setup.handle, is_for_program=bool(setup.core))
