"""Event files that no journal accounts for, as a source. Each is a stream, by byte offset."""

import heapq
import itertools
import os
from collections.abc import Callable, Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

from tbshim._base.guard import Reporter
from tbshim._base.records import Piece
from tbshim._events.convert import Converter
from tbshim._events.framing import read_events
from tbshim._events.journal import Setup
from tbshim._replica.ledger import Held

_PIECE_BYTES = 100_000
_MAX_HEADER_EVENTS = 10

_Record = tuple[float, str, int, int, Any]  # wall time, file, start, end, event


class BareFiles:
    """They come from another writer, from format 1, or from past the end of a torn journal."""

    def __init__(
        self, folder: Path, settings: dict[str, Any], on_problem: Callable[[str], None]
    ) -> None:
        self.setup = Setup(settings)
        self.starts: dict[str, int] = {}  # by file
        self.sent_before: dict[str, Any] = {}  # arguments: the run may hold better values for them
        self._folder, self._on_problem = folder, on_problem
        self.rewind()

    def rewind(self) -> None:
        self._positions: dict[str, int] = {}
        self._converter = Converter(Reporter())

    def pieces(self, held: Held) -> Iterator[Piece]:
        """What has come since the last call, in the order of its wall times."""
        timelines = [_timeline(self._records(file, held)) for file in list(self.starts)]
        piece, folder = None, ""
        for when, file, start, end, event in heapq.merge(*timelines, key=itemgetter(0)):
            if piece and (piece.end != start or piece.stream != file or _is_full(piece)):
                yield from self._with_notes(piece, held)
                piece = None
            if piece is None:
                piece, folder = Piece(file, start, start, when), os.path.dirname(file)
            piece.add_event(self._converter.sort(event, folder), event, end)
        if piece:
            yield from self._with_notes(piece, held)

    def _with_notes(self, piece: Piece, held: Held) -> Iterator[Piece]:
        piece.file_bytes = piece.end - piece.start
        yield piece
        was_sent = any(piece.start in spans for spans in held.passes[piece.stream].values())
        for note in self._converter.take_notes():
            if note.topic == "summary":
                if not was_sent:
                    yield Piece(piece.stream, piece.end, piece.end, piece.time, note)
            elif was_sent:
                self.sent_before.update(note.data)
                self.setup.changes += 1
            else:
                self.setup.take(note)

    def _records(self, file: str, held: Held) -> Iterator[_Record]:
        path, position = self._folder / file, self._positions.get(file, self.starts[file])
        try:
            size = path.stat().st_size
            # Up to its first scalar a file holds settings, which the ledger cannot vouch for.
            for start, end, event in read_events(path, 0, 0 if position else size, lambda _: None):
                if event is None:
                    break
                position = self._positions[file] = end
                yield event.wall_time, file, start, end, event
                if any(type(value) is float for _, value in self._converter.points(event, "")):
                    break
            for gap in held.lacks(file, position, size):
                for start, end, event in read_events(path, *gap, self._on_problem):
                    self._positions[file] = end
                    if event is not None:
                        yield event.wall_time, file, start, end, event
        except OSError as error:
            self._on_problem(str(error))


def _is_full(piece: Piece) -> bool:
    return piece.end - piece.start >= _PIECE_BYTES


def _timeline(records: Iterator[_Record]) -> Iterator[_Record]:
    """A file's header is written after its first point was timed, so it takes that point's time."""
    head = []
    for record in itertools.islice(records, _MAX_HEADER_EVENTS):
        head.append(record)
        if record[-1].HasField("summary"):
            break
    yield from ((head[-1][0], *record[1:]) for record in head)
    yield from records
