"""What a writer says of its points when it closes."""

import shlex
from typing import Any

from tbshim._base import stores
from tbshim._base.counts import Counts

DISABLED = Counts().stats("disabled")


def losses(stats: dict[str, dict[str, Any]], is_over: bool, folder: str | None) -> list[str]:
    """`folder` is None without event files. Pending points are lost only if it `is_over`."""
    files, wandb = (item["pending"] * is_over + item["dropped"] for item in stats.values())
    parts = []
    if files:
        parts.append(f"{files:,} points are not in the event files: see the lines above")
    if wandb:
        remedy = "with no event files, they cannot be sent later"
        if folder:
            remedy = f"to send them, run: tbshim sync {shlex.quote(stores.shown(folder))}"
        parts.append(f"up to {wandb:,} points were not delivered to W&B; {remedy}")
    return parts
