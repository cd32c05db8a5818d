"""Counts a writer's points for `stats()`: those offered to an output, delivered and dropped."""

import enum
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class DropReason(enum.Enum):
    """Why a point did not reach an output."""

    QUEUE_FULL = enum.auto()
    BAD_FILE_NAME = enum.auto()
    REFUSED = enum.auto()  # its row was sent without it, so it also counts as sent


class _Cause(NamedTuple):
    """Who dropped points, and why."""

    counter: str
    reason: DropReason


class Health(NamedTuple):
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
class PointCounts:
    """The points of one writer in one output.

    It has no lock, since `stats()` may run in a signal handler. Each field has one thread that
    writes it, and readers copy a dictionary before they iterate over it.
    """

    counter: str = ""  # keeps the drops that the standby reports apart from the trainer's own
    offered: int = 0
    sent: dict[str, int] = field(default_factory=dict)  # by stream
    confirmed: dict[str, int] = field(default_factory=dict)  # by stream: known to have arrived
    sent_for_others: int = 0  # points of earlier writers that the run lacked
    health: Health = field(default_factory=Health)
    _dropped: dict[_Cause, int] = field(default_factory=dict)

    def add_sent(self, points: int, stream: str = "") -> None:
        self.sent[stream] = self.sent.get(stream, 0) + points

    def drop(self, reason: DropReason, points: int = 1) -> None:
        """Count points as lost. Every loss is counted here."""
        cause = _Cause(self.counter, reason)
        self._dropped[cause] = self._dropped.get(cause, 0) + points

    def refused(self) -> int:
        """Return how many of the dropped points W&B would not take."""
        drops = self._dropped.copy()
        return sum(n for cause, n in drops.items() if cause.reason is DropReason.REFUSED)

    def update(self, other: "PointCounts") -> None:
        """Take over the latest figures of another counter, such as the standby's."""
        self.sent.update(other.sent)
        self.confirmed.update(other.confirmed)
        self._dropped.update(other._dropped)
        self.health = other.health
        self.sent_for_others = other.sent_for_others or self.sent_for_others

    def stats(
        self, state: str, queued: int = 0, lost: int = 0, only_confirmed: bool = False
    ) -> dict[str, Any]:
        """Return one output's part of `writer.stats()`.

        `queued` and `lost` count calls that have not been offered to the output: those still in
        the queue, and those that failed there. With `only_confirmed`, a point that was sent but
        is not known to have arrived is not counted as delivered.
        """
        if only_confirmed:
            sent = sum(self.confirmed.copy().values())
        else:
            sent = sum(self.sent.copy().values())
        dropped = sum(self._dropped.copy().values())
        delivered = max(0, sent - self.refused())
        pending = max(0, self.offered - delivered - dropped) + queued
        if state == "failed":
            dropped += pending
            pending = 0
        if not only_confirmed:
            delivered += self.sent_for_others
        return {
            "state": state,
            "delivered": delivered,
            "pending": pending,
            "dropped": dropped + lost,
        }
