"""Checkpoints: the sum of a ledger's first entries, stored so that nobody reads them again.

With them, and with an index of each journal, the cost of a restart does not grow with the run.
Both are only caches. One that is lost, torn or out of date is ignored, which costs only time.
"""

import contextlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from tbshim._folder import formats
from tbshim._folder.files import replacing
from tbshim._folder.journal import JournalLine
from tbshim._folder.journal_index import JournalIndex
from tbshim._upload.ledger import LedgerReader
from tbshim._upload.sent_ranges import SentRanges

# A ledger or a journal that is shorter is read in milliseconds, and not worth another file.
_MIN_BYTES_TO_STORE = 32 * 1024


@dataclass
class Checkpoint:
    """The ledger up to a byte offset, added up."""

    offset: int = 0
    sent: SentRanges = field(default_factory=SentRanges)
    checksum: int | None = None  # of the ledger's bytes just before the offset

    def advance(
        self, ledger: LedgerReader, below_step: float = math.inf, max_rows: float = math.inf
    ) -> "Checkpoint":
        """Return a checkpoint further on: up to a `_step`, or until it has so many rows in all."""
        sent = self.sent.copy()
        offset = self.offset
        for entry in ledger.entries(offset):
            if entry.step >= below_step or (entry.is_row and sent.rows >= max_rows):
                break
            entry.add_to(sent)
            offset = entry.end
        return Checkpoint(offset, sent, ledger.checksum_before(offset))


class Checkpoints:
    """The stored checkpoints of one run: one of the rows on the server, one of those offline."""

    def __init__(self, folder: Path, run_id: str, ledger: LedgerReader) -> None:
        self._folder = folder
        self._run_id = run_id
        self._ledger = ledger
        self._indexed_bytes: dict[Path, int] = {}  # by journal

    def below(self, step: float) -> Checkpoint:
        """Return the sum of the entries below a `_step`, from the nearest stored checkpoint."""
        stored = [self._load(is_offline) for is_offline in (False, True)]
        usable = [checkpoint for checkpoint in stored if checkpoint.sent.next_step <= step]
        nearest = max(usable, key=lambda checkpoint: checkpoint.offset, default=Checkpoint())
        return nearest.advance(self._ledger, below_step=step)

    def save(self, checkpoint: Checkpoint, journals: dict[str, Path], is_offline: bool) -> None:
        """Store a checkpoint, and index these journals, by stream, as far as it covers them."""
        with contextlib.suppress(OSError):
            if checkpoint.offset >= _MIN_BYTES_TO_STORE:
                self._store(checkpoint, is_offline)
            sent = checkpoint.sent.copy(current_pass=0)
            for stream, journal in journals.items():
                self._index(stream, journal, sent)

    def remove(self) -> None:
        """Call it before the ledger's earlier entries are changed."""
        for is_offline in (False, True):
            self._path(is_offline).unlink(missing_ok=True)

    def _path(self, is_offline: bool) -> Path:
        return formats.checkpoint_path(self._folder, self._run_id, is_offline)

    def _load(self, is_offline: bool) -> Checkpoint:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(self._path(is_offline).read_bytes())
            checksum = self._ledger.checksum_before(stored["offset"])
            if stored["version"] == formats.FORMAT and stored["checksum"] == checksum:
                return Checkpoint(
                    stored["offset"], SentRanges.from_stored(stored["sent"]), checksum
                )
        return Checkpoint()

    def _store(self, checkpoint: Checkpoint, is_offline: bool) -> None:
        stored = {
            "version": formats.FORMAT,
            "offset": checkpoint.offset,
            "checksum": checkpoint.checksum,
            "sent": checkpoint.sent.to_stored(),
        }
        with replacing(self._path(is_offline)) as file:
            file.write(json.dumps(stored).encode())
        if not is_offline:
            self._path(is_offline=True).unlink(missing_ok=True)

    def _index(self, stream: str, journal: Path, sent: SentRanges) -> None:
        def is_sent(line: JournalLine) -> bool:
            return not sent.unsent(stream, line.position, line.end)

        if not journal.exists() or journal.stat().st_size == self._indexed_bytes.get(journal):
            return
        path = formats.index_path(self._folder, stream)
        index = JournalIndex.load(path, journal)
        offset_before = index.offset
        index.read_on(journal, lambda problem: None, may_take=is_sent)
        self._indexed_bytes[journal] = index.offset
        if index.offset > offset_before and index.offset >= _MIN_BYTES_TO_STORE:
            index.save(path, journal)
