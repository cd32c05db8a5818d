"""The points that go from a logging call to the folder and to W&B, and their counts.

The counts have no lock, since `stats()` may run in a signal handler. Only one thread writes each
field, and readers copy a dictionary before they iterate over it.
"""

import enum
import shlex
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._base.redact import scrub_name

INT64_LIMIT = 2**63
# The limits of each queue. A million points take about 70 MB, and last a fast job for minutes.
MAX_QUEUED_POINTS = 2**20
# Room for a few hundred large images, and small compared with the memory of a trainer.
MAX_QUEUED_BYTES = 256 * 2**20
# A full queue waits this long for a disk that writes nothing, and then drops points. It is longer
# than a loaded shared file system takes, and far below NCCL's timeout.
STUCK_SECONDS = 10


class CallKind(enum.Enum):
    """What the value of a queued call is."""

    SCALAR = enum.auto()  # a Python number
    FLOAT_TENSOR = enum.auto()  # a Python number, written with torch's `new_style`
    DOUBLE_TENSOR = enum.auto()  # the same, with `double_precision`
    EVENT = enum.auto()  # an Event proto
    NEW_FILE = enum.auto()  # nothing: the folder starts another event file
    RECORD = enum.auto()  # a JournalRecord
    TASK = enum.auto()  # a function to run once the calls before it are recorded


SCALAR_KINDS = (CallKind.SCALAR, CallKind.FLOAT_TENSOR, CallKind.DOUBLE_TENSOR)


class Calls(NamedTuple):
    """Consecutive calls of one kind, as columns of equal length."""

    kind: CallKind
    subfolder: str  # of the log folder; "" for the log folder itself
    tags: list[str]
    values: list[Any]
    steps: list[int]
    walltimes: list[float]


class Media(NamedTuple):
    """The data for a W&B image, histogram or table, which is built when its row is sent."""

    kind: str
    parts: tuple[Any, ...]  # the arguments of that kind's builder in `_wandb/media.py`
    size: int  # in bytes


class Point(NamedTuple):
    """One value of an event: a number, a text, Media, or a dict of hyperparameters."""

    tag: str
    value: Any


def scalars_folder(main_tag: str, key: str) -> str:
    """Return the sub-folder in which torch's `add_scalars` writes a key."""
    return f"{scrub_name(main_tag).replace('/', '_')}_{scrub_name(key)}"


def series_name(subfolder: str, tag: str) -> str:
    """Return `main/key` for a tag in a sub-folder of `add_scalars`, else the tag."""
    if not subfolder:
        return tag
    key = subfolder[len(tag) + 1 :]
    return f"{tag}/{key}"


class Confirmation(NamedTuple):
    """What W&B's server has last confirmed, and the last error in talking to it."""

    confirmed_step: int | None = None
    confirmed_at: float | None = None
    last_error: str | None = None

    def fields(self) -> dict[str, Any]:
        """Return the fields as `stats()` and `tbshim status --json` show them."""
        step, confirmed_at, error = self
        age = None if confirmed_at is None else round(max(0, time.time() - confirmed_at), 1)
        return {"confirmed_step": step, "confirmed_age": age, "last_error": error}


@dataclass
class FileCounts:
    """Counts the points of one writer in its event files."""

    offered: int = 0
    published: int = 0  # readers can see them
    overflowed: int = 0  # the queue had no room for them
    unwritable: int = 0  # their file could not be written

    def stats(self, state: str, queued: int = 0, lost: int = 0) -> dict[str, Any]:
        """Return the "tensorboard" part of `writer.stats()`.

        `queued` and `lost` count the calls that are still in the call queue, or that failed there.
        """
        dropped = self.overflowed + self.unwritable
        pending = max(0, self.offered - self.published - dropped) + queued
        return _stats(state, self.published, pending, dropped + lost)


@dataclass
class Delivery:
    """Counts one stream's points, as its uploader knows them."""

    sent: int = 0  # given to wandb, including those that were refused
    position: int = 0  # in the stream, after the last sent point
    confirmed: int = 0
    refused: int = 0
    thinned: int = 0  # left out by `every`, and so neither delivered nor dropped
    sent_for_others: int = 0  # points of earlier writers that the run lacked
    is_left_to_leader: bool = False  # another process uploads the stream
    confirmation: Confirmation = field(default_factory=Confirmation)


@dataclass
class WandbCounts:
    """Counts the points of one writer in W&B. Both dictionaries are by stream, oldest first."""

    offered: dict[str, int] = field(default_factory=dict)
    deliveries: dict[str, Delivery] = field(default_factory=dict)
    overflowed: int = 0

    def refused(self) -> int:
        return sum(delivery.refused for delivery in self.deliveries.copy().values())

    def confirmation(self) -> Confirmation:
        """Return the confirmation of the newest stream that has one."""
        for delivery in reversed(self.deliveries.copy().values()):
            if delivery.confirmation != Confirmation():
                return delivery.confirmation
        return Confirmation()

    def stats(self, state: str, queued: int, lost: int, only_confirmed: bool) -> dict[str, Any]:
        """Return the "wandb" part of `stats()`. With `only_confirmed`, sent points are pending."""
        offered = self.offered.copy()
        sent = 0
        for_others = 0
        for stream, delivery in self.deliveries.copy().items():
            offered[stream] = offered.get(stream, 0) - delivery.thinned
            if only_confirmed:
                sent += delivery.confirmed
            else:
                sent += offered[stream] if delivery.is_left_to_leader else delivery.sent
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


DISABLED_STATS = FileCounts().stats("disabled")


def describe_losses(
    stats: dict[str, dict[str, Any]], refused: int, is_pending_lost: bool, folder: str
) -> list[str]:
    """Return a warning for each output that lacks points. `folder` is the one to sync."""
    lost = {
        output: counts["dropped"] + (counts["pending"] if is_pending_lost else 0)
        for output, counts in stats.items()
    }
    warnings = []
    if unwritten := lost["tensorboard"]:
        warnings.append(f"{unwritten:,} points are not in the event files: see the warnings above")
    if refused:
        warnings.append(f"W&B refused {refused:,} points: see the warnings above")
    if unsent := lost["wandb"] - refused:
        remedy = f"to send them, run: tbshim sync {shlex.quote(folder)}"
        warnings.append(f"up to {unsent:,} points were not delivered to W&B; {remedy}")
    return warnings
