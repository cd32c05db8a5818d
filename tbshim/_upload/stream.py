"""What the uploader needs of a stream, whether it has a journal or is only event files."""

from collections.abc import Iterator
from typing import Protocol

from tbshim._base.records import Batch
from tbshim._folder.run_spec import RunSpec
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.stream_cache import StreamCache


class Cursor(Protocol):
    """A place in a stream, which moves on as batches are read."""

    def new_batches(self) -> Iterator[Batch]:
        """Yield the batches that have been written since the last call.

        Points that were sent already may be left out of them, to save reading event files.
        """

    def new_batches_apart(self) -> list[Iterator[Batch]]:
        """The same, with an iterator for each writer whose calls the stream holds."""


class Stream(Protocol):
    """A `JournalStream`, or `BareFiles`."""

    spec: RunSpec

    @property
    def cache(self) -> StreamCache | None:
        """Its recent batches, if they are handed to this process in memory."""

    def cursor(self, sent: SentRanges) -> Cursor:
        """Return a cursor that will yield at least all that `sent` does not cover."""
