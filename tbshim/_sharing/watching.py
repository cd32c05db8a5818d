"""Begins to watch the program's wandb once the program imports that, if it ever does."""

import functools

from tbshim._base.import_hooks import when_imported
from tbshim._base.reporter import Reporter, describe
from tbshim._hosting.clients import import_wandb
from tbshim._sharing.live_runs import process


@functools.cache
def watch_for_wandb() -> None:
    when_imported("wandb", _begin)


def _begin() -> None:
    try:
        import_wandb(to_share=False)
        from tbshim._sharing import program
    except Exception as error:  # the program's import must not fail for it
        Reporter().debug(f"the program's wandb is not watched: {describe(error)}")
        return
    process.on_change = program.patch_while_needed
    process.before_joining = program.stop_watching_for_early_row
    process.on_change()
