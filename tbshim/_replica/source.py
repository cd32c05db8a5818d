"""A writer's stream, by position: from memory while it is there, else from the log folder."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from tbshim._base import records
from tbshim._base.counts import Counts
from tbshim._base.guard import Reporter
from tbshim._base.leases import Holder, holder_of
from tbshim._base.records import Note, Piece
from tbshim._events.convert import Converter
from tbshim._events.framing import read_events
from tbshim._events.journal import LEASE_SUFFIX, SETUP_TOPICS, JournalReader, Setup, journal_path
from tbshim._replica.ledger import Held

# Kept after it is read: wandb uploads every 15 s, so a dead core takes recent rows with it.
_KEPT_POINTS, _KEPT_BYTES = 100_000, 8_000_000
_WRITE_SECONDS = 60  # how long a journal line may be ahead of its events


class Tail:
    """The latest pieces of a stream that this process writes. One thread adds, another reads."""

    def __init__(self, stream: str, counts: Counts, has_files: bool) -> None:
        self.stream, self.counts, self.has_files, self.setup = stream, counts, has_files, Setup()
        self.pieces: dict[int, Piece] = {}  # by start
        self.end = self.read = 0
        self.is_followed = True
        self._order: deque[Piece] = deque()
        self._points = self._bytes = 0

    def add(self, piece: Piece) -> bool:
        """False if there is no room, and the disk has none of the pieces that fill it."""
        while self._order and self._may_forget(self._order[0], piece):
            self._weigh(self.pieces.pop(self._order.popleft().start), -1)
        if self._is_full(piece):
            return False
        self._order.append(self.pieces.setdefault(piece.start, piece))
        self._weigh(piece, +1)
        return True

    def next_after(self, position: int) -> int:
        """Where the next piece that is still here starts."""
        return min([self.end, *(start for start in list(self.pieces) if start > position)])

    def _may_forget(self, oldest: Piece, new: Piece) -> bool:
        if oldest.end <= self.read:
            return self._points > _KEPT_POINTS or self._bytes > _KEPT_BYTES or self._is_full(new)
        return oldest.is_stored and self._is_full(new)

    def _is_full(self, new: Piece) -> bool:
        no_bytes = new.size > 0 and self._bytes >= records.MAX_QUEUED_BYTES
        return no_bytes or self._points >= records.MAX_QUEUED_POINTS

    def _weigh(self, piece: Piece, sign: int) -> None:
        self._points += sign * (len(piece.tags) + 8)  # a piece itself weighs as much as 8 points
        self._bytes += sign * piece.size


class Source:
    def __init__(
        self, folder: Path, owner: str, on_problem: Callable[[str], None], tail: Tail | None = None
    ) -> None:
        self.stream, self.tail = os.path.basename(owner), tail
        self.setup = tail.setup if tail else Setup()
        self.indexed: dict[str, int] = {}  # by event file: how far the journal accounts for it
        self.has_points, self._stored_end = False, 0
        self.waits_for_events = False
        self._path, self._on_problem = journal_path(folder, owner), on_problem
        self._scan = JournalReader(self._path, on_problem)
        self._converter = Converter(Reporter())
        self.rewind()

    @property
    def is_live(self) -> bool:
        lease = self._path.with_suffix(LEASE_SUFFIX)
        is_held = self.tail is not None or holder_of(lease) is not Holder.NOBODY
        self.refresh()  # after the lease: a stream that has ended since is not taken for killed
        return is_held and not self.setup.end

    @property
    def end(self) -> int:
        return self.tail.end if self.tail else self._stored_end

    def rewind(self) -> None:
        self._position, self._journal = 0, JournalReader(self._path, self._on_problem)

    def refresh(self) -> None:
        """Bring `setup` up to date. A tail's is kept so by its writer."""
        for note, position, _ in () if self.tail else self._scan:
            if note.topic in SETUP_TOPICS:
                self.setup.take(note)
            elif note.topic in ("file", "events"):
                self.indexed[note.data["file"]] = note.data.get("end", 0)
                self.has_points |= bool(count := note.data.get("count", 0))
                self._stored_end = position + count
            else:
                self._stored_end = position + 1

    def pieces(self, held: Held) -> Iterator[Piece]:
        """What has come since the last call. Events that the run holds may be left out."""
        if (tail := self.tail) is None:
            yield from self._stored(held)
            return
        end = tail.end
        while (position := self._position) < end:
            if piece := tail.pieces.get(position):
                self._position = tail.read = piece.end
                yield piece
                continue
            yield from self._stored(held)
            if self._position == position:  # it is nowhere, or not on the disk yet
                self._position = tail.next_after(position)

    def _stored(self, held: Held) -> Iterator[Piece]:
        for note, position, when in self._journal:
            count = note.data["count"] if note.topic == "events" else 1
            if self.tail and (self._position in self.tail.pieces or position >= self.tail.end):
                return
            if position < self._position or not count or note.topic in ("file", *SETUP_TOPICS):
                continue
            piece = Piece(self.stream, position, position + 1, when, note)
            if note.topic == "events":
                piece.note, piece.end = None, position
                piece.file_bytes = note.data["end"] - note.data["start"]
                if held.lacks(self.stream, position, position + count):
                    self._read_events(piece, note)
                    if piece.end < position + count and self._is_being_written():
                        return
            self._position = position + count
            yield piece

    def _read_events(self, piece: Piece, note: Note) -> None:
        file, start, end = (note.data[key] for key in ("file", "start", "end"))
        instead = {(index, name): value for index, name, value in note.data.get("instead", ())}
        path, folder = self._path.parent / file, os.path.dirname(file)
        try:
            for index, (_, _, event) in enumerate(read_events(path, start, end, self._on_problem)):
                points = self._converter.points(event, folder) if event else []
                if instead:
                    points = [(name, instead.get((index, name), value)) for name, value in points]
                    points = [point for point in points if point[1] is not None]
                piece.add_event(points, event, piece.end + 1)
        except FileNotFoundError:
            pass  # its writer was killed between the journal and the file
        except OSError as error:
            self._on_problem(str(error))

    def _is_being_written(self) -> bool:
        return self.waits_for_events and time.time() < self._path.stat().st_mtime + _WRITE_SECONDS
