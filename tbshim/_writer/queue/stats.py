"""What a writer says of its points when it closes."""

import shlex
from typing import Any

from tbshim._base.counts import FileCounts

DISABLED = FileCounts().stats("disabled")


def describe_losses(
    stats: dict[str, dict[str, Any]], refused: int, is_pending_lost: bool, folder: str
) -> list[str]:
    """Return a phrase for each output that lacks points. `folder` has those for W&B."""
    lost = {output: counts["dropped"] for output, counts in stats.items()}
    if is_pending_lost:
        lost = {output: lost[output] + counts["pending"] for output, counts in stats.items()}
    phrases = []
    if lost["tensorboard"]:
        phrases.append(
            f"{lost['tensorboard']:,} points are not in the event files: see the lines above"
        )
    if refused:
        phrases.append(f"W&B refused {refused:,} points: see the lines above")
        lost["wandb"] -= refused
    if lost["wandb"]:
        remedy = f"to send them, run: tbshim sync {shlex.quote(folder)}"
        phrases.append(f"up to {lost['wandb']:,} points were not delivered to W&B; {remedy}")
    return phrases
