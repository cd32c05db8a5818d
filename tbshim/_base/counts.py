"""Counts a writer's points for `stats()`: those offered to an output, delivered and dropped.

Nothing here has a lock, since `stats()` may run in a signal handler. Each field has one thread that
writes it, and readers copy a dictionary before they iterate over it.
"""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Confirmation(NamedTuple):
    """What W&B's server has last confirmed, and what has last gone wrong with it."""

    confirmed_step: int | None = None
    confirmed_at: float | None = None
    last_error: str | None = None

    def fields(self) -> dict[str, Any]:
        """Return it as `stats()` and `tbshim status --json` show it."""
        age = None
        if self.confirmed_at is not None:
            age = round(max(0, time.time() - self.confirmed_at), 1)
        return {
            "confirmed_step": self.confirmed_step,
            "confirmed_age": age,
            "last_error": self.last_error,
        }


@dataclass
class FileCounts:
    """The points of one writer in its event files."""

    offered: int = 0
    published: int = 0  # readers can see them
    overflowed: int = 0  # the queue had no room for them
    unwritable: int = 0  # their file could not be written

    def stats(self, state: str, queued: int = 0, lost: int = 0) -> dict[str, Any]:
        """Return the "tensorboard" part of `writer.stats()`.

        `queued` and `lost` count calls that have not been offered: those still in the queue of
        calls, and those that failed there.
        """
        dropped = self.overflowed + self.unwritable
        pending = max(0, self.offered - self.published - dropped) + queued
        return _stats(state, self.published, pending, dropped + lost)


@dataclass
class Delivery:
    """What has become of one stream's points, as its uploader knows it."""

    sent: int = 0  # handed to wandb, with those that were refused
    position: int = 0  # in the stream, after the last of those
    confirmed: int = 0
    refused: int = 0
    thinned: int = 0  # left out by `every`, and so neither delivered nor dropped
    sent_for_others: int = 0  # points of earlier writers that the run lacked
    is_left_to_holder: bool = False  # another process uploads the stream
    confirmation: Confirmation = field(default_factory=Confirmation)


@dataclass
class WandbCounts:
    """The points of one writer in W&B. Both dictionaries are by stream, oldest first."""

    offered: dict[str, int] = field(default_factory=dict)
    deliveries: dict[str, Delivery] = field(default_factory=dict)
    overflowed: int = 0

    def refused(self) -> int:
        return sum(delivery.refused for delivery in self.deliveries.copy().values())

    def confirmation(self) -> Confirmation:
        known = [delivery.confirmation for delivery in self.deliveries.copy().values()]
        return next(
            (confirmation for confirmation in reversed(known) if confirmation != Confirmation()),
            Confirmation(),
        )

    def stats(self, state: str, queued: int, lost: int, only_confirmed: bool) -> dict[str, Any]:
        """As `FileCounts.stats`. With `only_confirmed`, a point that is only sent is pending."""
        offered = self.offered.copy()
        sent = 0
        for_others = 0
        for stream, delivery in self.deliveries.copy().items():
            offered[stream] = offered.get(stream, 0) - delivery.thinned
            if only_confirmed:
                sent += delivery.confirmed
            else:
                sent += offered[stream] if delivery.is_left_to_holder else delivery.sent
                for_others += delivery.sent_for_others
        delivered = max(0, sent - self.refused())
        dropped = self.overflowed + self.refused()
        pending = max(0, sum(offered.values()) - delivered - dropped) + queued
        if state == "failed":
            dropped += pending
            pending = 0
        return _stats(state, delivered + for_others, pending, dropped + lost)


def _stats(state: str, delivered: int, pending: int, dropped: int) -> dict[str, Any]:
    return {"state": state, "delivered": delivered, "pending": pending, "dropped": dropped}
