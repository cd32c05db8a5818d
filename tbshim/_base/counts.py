"""How many of a writer's points an output was offered, has delivered and has dropped."""

from dataclasses import dataclass, field


@dataclass
class Counts:
    """Each field has one writing thread, and `stats()` may run in a signal handler: no locks."""

    origin: str = ""  # tells the losses of another process from ours
    offered: int = 0
    sent: dict[str, int] = field(default_factory=dict)  # by stream; for W&B, as in its ledger
    confirmed: dict[str, int] = field(default_factory=dict)  # when the run ended or resumed
    healed: int = 0  # sent for earlier writers
    _dropped: dict[tuple[str, str], int] = field(default_factory=dict)  # by origin and reason

    def drop(self, reason: str, points: int = 1) -> None:
        """The one door for losses. "refused" is for a point whose row went on without it."""
        self._dropped[self.origin, reason] = self._dropped.get((self.origin, reason), 0) + points

    def take_over(self, other: "Counts") -> "Counts":
        self.sent.update(other.sent)
        self.confirmed.update(other.confirmed)
        self._dropped.update(other._dropped)
        self.healed = other.healed or self.healed
        return self

    def stats(
        self, state: str, waiting: int = 0, lost: int = 0, in_doubt: bool = False
    ) -> dict[str, int | str]:
        """`waiting` and `lost` calls were never offered. `in_doubt` trusts what was confirmed."""
        sent = sum((self.confirmed if in_doubt else self.sent).copy().values())
        losses = self._dropped.copy()
        dropped = sum(losses.values())
        delivered = max(0, sent - sum(n for (_, why), n in losses.items() if why == "refused"))
        pending = max(0, self.offered - delivered - dropped) + waiting
        if state == "failed":
            pending, dropped = 0, dropped + pending
        delivered, dropped = delivered + (0 if in_doubt else self.healed), dropped + lost
        return {"state": state, "delivered": delivered, "pending": pending, "dropped": dropped}
