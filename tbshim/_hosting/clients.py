"""Opens the client of an upload. Only this imports wandb, and only when it is called."""

from importlib.machinery import PathFinder
from typing import TYPE_CHECKING, Any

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


def client_options(setup: Setup, reporter: Reporter) -> dict[str, Any]:
    """Raises WandbUnusable, or UploadStopped if wandb refuses a setting."""
    import_wandb(to_share=False)
    from tbshim._wandb.options import NOT_THE_TRAINER, options_for

    try:
        options = options_for(setup.config, reporter, setup.session_options)
    except ValueError as error:
        raise UploadStopped(str(error)) from None
    if setup.programs_options is None:
        return options
    return options | setup.programs_options | NOT_THE_TRAINER  # the program has described it


def open_client(setup: Setup, reporter: Reporter, **options: Any) -> "WandbClient":
    """Return a client whose run the program does not see. Raises as `client_options` does."""
    options = client_options(setup, reporter) | options
    from tbshim._wandb.client import WandbClient

    return WandbClient(options, reporter)
