"""How many of a writer's points an output was offered, has delivered and has dropped."""

from collections import Counter


class Counts:
    """Each field has one writing thread, and `stats()` may run in a signal handler: no locks."""

    def __init__(self) -> None:
        self.offered = 0
        self.sent: dict[str, int] = {}  # by stream; for W&B, as its ledger has them
        self.confirmed: dict[str, int] = {}  # wandb confirms nothing until a run ends or resumes
        self.healed = 0  # sent for earlier writers
        self._dropped: Counter[str] = Counter()

    def drop(self, reason: str, points: int = 1) -> None:
        """The one door for losses. "refused" is for a point whose row went on without it."""
        self._dropped[reason] += points

    def stats(
        self, state: str, waiting: int = 0, lost: int = 0, in_doubt: bool = False
    ) -> dict[str, int | str]:
        """`waiting` and `lost` calls were never offered. `in_doubt` trusts what was confirmed."""
        sent = sum((self.confirmed if in_doubt else self.sent).copy().values())
        dropped = sum(dict(self._dropped).values())
        delivered = max(0, sent - self._dropped["refused"])
        pending = max(0, self.offered - delivered - dropped) + waiting
        if state == "failed":
            pending, dropped = 0, dropped + pending
        delivered, dropped = delivered + (0 if in_doubt else self.healed), dropped + lost
        return {"state": state, "delivered": delivered, "pending": pending, "dropped": dropped}
