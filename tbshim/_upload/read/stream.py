"""What the uploader needs of a stream, whether it has a journal or is only event files."""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

from tbshim._base.counts import Delivery
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.run_spec import RunSpec
from tbshim._folder.journal.thinning import Thinner
from tbshim._upload.orders import OwnStream


class Reading(enum.Enum):
    """What a cursor's batches are for, which says how they are to be thinned."""

    WHOLE = enum.auto()  # not at all
    AS_LOGGED = enum.auto()
    FOR_REBUILD = enum.auto()  # after the points that were replaced have been taken out


class Cursor(Protocol):
    """A place in a stream, which moves on as batches are read."""

    def new_batches(self) -> Iterator[Batch]:
        """Yield the batches that have been written since the last call.

        Points that were sent already may be left out of them, to save reading event files.
        """

    def new_batches_apart(self) -> list[Iterator[Batch]]:
        """The same, with an iterator for each writer whose calls the stream holds."""

    def names(self) -> set[str]:
        """Return the names that its batches have."""

    def thinner_for(self, name: str) -> Thinner | None:
        """Return a new thinner for the batches of that name, if they are to be thinned."""


@dataclass
class LiveStream:
    """A stream of the trainer that this uploader works for."""

    stream: OwnStream
    delivery: Delivery = field(default_factory=Delivery)
    has_writer: bool = True  # the trainer says so itself, which no lost lease can change


class Stream(Protocol):
    """A `JournalStream`, or `BareFiles`."""

    spec: RunSpec

    @property
    def own(self) -> LiveStream | None:
        """None unless it is a stream of the trainer that this uploader works for."""
