"""Records which positions of which streams went into which W&B row.

W&B tells a resumed run its next free `_step`. Every row from that step on never arrived, so
the ledger, cut there, says exactly what the run lacks.
"""

import bisect
import contextlib
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from tbshim._base import locks, stores
from tbshim._base.guard import Reporter
from tbshim._base.pace import paced
from tbshim._base.worker import Worker
from tbshim._replica.rows import Row

FORMAT_1_PASS = -1  # its lines do not name the axes of their rows, so their events are read again
_DISK_SECONDS = 2
_UPLOAD_SECONDS = 60


class Coverage:
    """Ranges of positions. Those that touch are merged."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # start, end, start, end...

    def add(self, start: int, end: int) -> None:
        if start < end:
            left, right = bisect.bisect_left(self._edges, start), bisect.bisect(self._edges, end)
            self._edges[left:right] = [start] * (1 - left % 2) + [end] * (1 - right % 2)

    def __contains__(self, position: int) -> bool:
        return bisect.bisect(self._edges, position) % 2 == 1

    def gaps(self, start: int, end: int) -> list[tuple[int, int]]:
        left, right = bisect.bisect(self._edges, start), bisect.bisect_left(self._edges, end)
        edges = [start, *self._edges[left:right], end][left % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False)) if start < end else []


class Held:
    """What a run holds. A pass is one set of added axes; a later one sends more series."""

    def __init__(self, current_pass: int = 0) -> None:
        self.current_pass = current_pass
        self.next_step = self.total = 0  # one past its last row; and its points
        self.end: int | None = None  # the offset of the first line that was not believed
        self.points: Counter[str] = Counter()  # by stream
        self.axes: dict[str, str] = {}  # by name
        self.overwritten: dict[str, list[Any]] = {}  # by name: the summary note that a row replaced
        self.passes: dict[str, dict[int, Coverage]] = defaultdict(lambda: defaultdict(Coverage))

    def lacks(self, stream: str, start: int, end: int) -> list[tuple[int, int]]:
        return self.passes[stream][self.current_pass].gaps(start, end)

    def take(self, spans: list[list[Any]], marks: dict[str, Any]) -> None:
        self.axes.update(marks.get("axes", {}))
        self.overwritten.update(marks.get("overwritten", {}))
        for stream, start, end, *points in spans:
            self.passes[stream][min(marks.get("pass", 0), self.current_pass)].add(start, end)
            self.points[stream] += sum(points)


def read(
    file: IO[bytes], next_step: float, current_pass: int, ends: Mapping[str, int] | None = None
) -> Held:
    """What the rows below `next_step` hold, up to the first that goes past a stream's end."""
    held = Held(current_pass)
    for offset, step, points, spans, marks in _lines(file):
        is_past = ends and any(span[2] > ends.get(span[0], span[2]) for span in spans)
        if max(step, 0) >= next_step or is_past:
            held.end = offset
            break
        held.take(spans, marks)
        held.next_step, held.total = step + 1, held.total + points
    return held


def look(path: Path, next_step: float, current_pass: int) -> Held:
    """As `read`, for a process that does not hold the run."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return read(file, next_step, current_pass)
    return Held(current_pass)


def _lines(file: IO[bytes]) -> Iterator[tuple[int, int, int, Any, dict[str, Any]]]:
    offset = file.seek(0)
    with open(file.fileno(), "rb", closefd=False) as lines:
        for line in paced(lines):
            try:
                step, points, spans, *marks = json.loads(line.strip(b"\0\n").decode())
            except (ValueError, TypeError):
                pass  # torn by a kill or a full disk
            else:
                yield offset, step, points, spans, marks[0] if marks else {"pass": FORMAT_1_PASS}
            offset += len(line)


class Ledger:
    """One JSON line per row: `[_step, points, [[stream, start, end, points], ...], marks]`."""

    def __init__(self, path: Path, reporter: Reporter) -> None:
        self._path, self._file = path, locks.open_to_append(path)
        self._reporter, self._unwritten = reporter, list[bytes]()
        self._disk = Worker("the ledger", reporter.failure)
        self._store, self._next_upload = Worker("the ledger's store", reporter.failure), 0.0
        self._last_write = self._disk.put()

    def append(self, rows: list[Row]) -> None:
        """Call before the rows are logged: `cut` can undo a line, but not invent one."""
        lines = ([row.number, sum(s[3] for s in row.spans), row.spans, row.marks] for row in rows)
        # The first newline ends a torn line.
        self._unwritten.append("\n".join(["", *map(json.dumps, paced(lines))]).encode())
        is_keeping_up, self._last_write = self._last_write.is_set, self._disk.put(self._write)
        if is_keeping_up:  # a disk that hangs is waited for once
            self._last_write.wait(_DISK_SECONDS)

    def read(
        self, next_step: float, current_pass: int = 0, ends: Mapping[str, int] | None = None
    ) -> Held:
        self._disk.put(self._write).wait()
        if self._unwritten:  # without them, rows would be sent twice
            raise OSError("the ledger cannot be written")
        return read(self._file, next_step, current_pass, ends)

    def cut(self, held: Held) -> None:
        """Forget the lines that `held` does not believe."""
        if held.end is not None:
            self._file.truncate(held.end)

    def close(self) -> None:
        self._disk.put(self._write)
        self._disk.put(self._file.close).wait(_DISK_SECONDS)
        if stores.url_of(self._path):
            self._store.put(self._upload).wait(_UPLOAD_SECONDS)

    def _upload(self) -> None:
        with contextlib.suppress(OSError):  # a ledger that is behind is mended from the run
            stores.push([self._path])

    def _write(self) -> None:
        try:
            while self._unwritten:
                if rest := self._unwritten[0][self._file.write(self._unwritten[0]) :]:
                    self._unwritten[0] = rest
                else:
                    del self._unwritten[0]
        except OSError as error:
            self._reporter.failure("cannot write the ledger; retrying", error)
        if stores.url_of(self._path) and time.monotonic() > self._next_upload:
            self._next_upload = time.monotonic() + _UPLOAD_SECONDS
            self._store.put(self._upload)
