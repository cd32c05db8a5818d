"""Encodes, reads, indexes and finds journals.

A journal is a file of JSON lines with the order of a stream's events, and all that events cannot
hold. That includes the exact values of scalars, which an event file rounds to float32.
"""

import base64
import contextlib
import functools
import json
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import add, sub
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from tbshim._base.reporter import OnProblem
from tbshim._folder import formats, leases, state_file
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import ThinningState
from tbshim._folder.machine import Machine, OpenFolders

HEADER = b'{"version": %d}\n' % formats.FORMAT
# Some thousand lines: few reads, and little memory.
_READ_BYTES = 2**20
_MAX_EXACT_INTEGER = 2**53  # in a float
_MIN_VALUES_FOR_NUMPY = 500
# When a job resumes, NeMo moves the files of its log folder into `run_0/`, the next time into
# `run_1/`, and so on. We read the files in these archive folders.
_ARCHIVE_GLOB = "run_[0-9]*"

_Numbers = list[int | float]
_StoredLine = tuple[str, int, float, dict[str, Any]]  # topic, position, time, data
_decode_line = msgspec.json.Decoder(_StoredLine).decode
_encode_line = json.JSONEncoder(separators=(",", ":")).encode


def pack_exact_values(values: _Numbers) -> dict[str, Any]:
    """Return the fields of `Events` that keep what an event file loses: 4 bytes a number."""
    integers = ""
    if int in set(map(type, values)):
        integers = f"{int(''.join('01'[type(value) is int] for value in values), 2):x}"
    if not integers or all(type(v) is not int or abs(v) < _MAX_EXACT_INTEGER for v in values):
        with contextlib.suppress(OverflowError):  # a value is too large or too small for float32
            remainders = array("i", map(sub, _bits(values), _bits(array("f", values))))
            encoded = base64.b64encode(remainders).decode() if any(remainders) else ""
            return {"remainders": encoded, "integers": integers}
    return {"exact": base64.b64encode(msgspec.msgpack.encode(values)).decode()}


def unpack_exact_values(packed: kinds.Events, rounded: list[float]) -> _Numbers:
    """Return the exact numbers, given those of the event file. Raises ValueError for damage."""
    values: _Numbers = list(rounded)
    if packed.exact:
        values = msgspec.msgpack.decode(_from_base64(packed.exact), type=_Numbers)
    if packed.remainders:
        values = _add_remainders(values, array("i", _from_base64(packed.remainders)))
    if len(values) != len(rounded):
        raise ValueError(f"there are {len(values)} exact values for {len(rounded)} events")
    if packed.integers:
        flags = f"{int(packed.integers, 16):0{len(values)}b}"
        values = [int(v) if flag == "1" else v for flag, v in zip(flags, values, strict=True)]
    return values


def _add_remainders(values: _Numbers, remainders: "array[int]") -> _Numbers:
    if len(remainders) != len(values):
        raise ValueError(f"there are {len(remainders)} exact values for {len(values)} events")
    bits = _bits(array("f", values))
    if len(values) < _MIN_VALUES_FOR_NUMPY:
        sums = array("q", list(map(add, bits, remainders))).tobytes()
    else:
        import numpy  # most uploader processes do without it

        sums = numpy.add(bits, remainders).tobytes()
    return array("d", sums).tolist()


def _bits(numbers: Sequence[float]) -> "array[int]":
    """Return the bits of each number as a float64. `struct` converts faster than an array does."""
    return array("q", struct.pack(f"{len(numbers)}d", *numbers))


def _from_base64(text: str) -> bytes:
    return msgspec.convert(text, bytes)  # as strict as `b64decode(validate=True)`, and faster


class JournalLine(NamedTuple):
    """A record, with its position in the stream and the time at which it was made."""

    record: kinds.JournalRecord
    position: int
    time: float
    event_file: str = ""  # a reader fills in the name of the file that the record has as a number

    @property
    def end(self) -> int:
        """The position after the record."""
        return self.position + self.record.positions

    def to_bytes(self) -> bytes:
        """Return the line as it is stored."""
        line = self.record.topic, self.position, self.time, kinds.data_of(self.record)
        if isinstance(self.record, kinds.Log):
            # msgspec writes floats ten times as fast, but NaN as null, and no lone surrogate.
            with contextlib.suppress(UnicodeError):
                if b"null" not in (text := msgspec.json.encode(line)):
                    return text + b"\n"
        return _encode_line(line).encode() + b"\n"


class JournalOffset(NamedTuple):
    """A byte offset in a journal. The line before the offset identifies the journal."""

    offset: int = len(HEADER)
    line_bytes: int = 0
    checksum: int = 0

    def is_in(self, file: IO[bytes]) -> bool:
        """Return whether a file has that line before the offset, and seek to the offset."""
        file.seek(self.offset - self.line_bytes)
        return zlib.crc32(file.read(self.line_bytes)) == self.checksum


class JournalReader:
    """Reads the lines of a journal that come after an index. The journal may still be growing.

    A corrupt line is reported and skipped. When a log folder is renamed or deleted, its writer
    starts another part of the journal. The parts that `folders` finds are read in their order.
    """

    def __init__(
        self, index: "JournalIndex", path: Path, on_corrupt: OnProblem, folders: OpenFolders | None
    ) -> None:
        self.place = index.place
        self.event_files = dict(index.event_files)
        self.corrupt_lines = 0
        self._is_over = index.is_over
        self._path = path
        self._on_corrupt = on_corrupt
        self._folders = folders or OpenFolders()

    def new_lines(self) -> Iterator[JournalLine]:
        """Yield the complete lines that have not been read yet.

        A line counts as read when the next is requested. So the line at which a loop breaks comes
        again in the next call.
        """
        while texts := self._read_ahead():
            for text in texts:
                try:
                    line = self._parse(text)
                except formats.DECODE_ERRORS:
                    if not text.startswith(formats.EXIT_PREFIX):
                        self.corrupt_lines += 1
                        where = f"{self._path}: corrupt line at byte {self.place.offset}"
                        self._on_corrupt(f"{where}; its points are taken from the event files")
                else:
                    yield line
                size = len(text)
                self.place = JournalOffset(self.place.offset + size, size, zlib.crc32(text))

    def _parse(self, text: bytes) -> JournalLine:
        try:
            topic, position, time, data = _decode_line(text)
        except msgspec.DecodeError:  # only `json` reads NaN, infinity and lone surrogates
            topic, position, time, data = msgspec.convert(json.loads(text), _StoredLine)
        record = kinds.record_of(topic, data)
        if isinstance(record, kinds.Events):
            return JournalLine(record, position, time, self.event_files.get(record.file, ""))
        if isinstance(record, kinds.EventFile):
            self.event_files[record.file] = record.name
            return JournalLine(record, position, time, record.name)
        return JournalLine(record, position, time)

    def _read_ahead(self) -> list[bytes]:
        """Return the next lines of the current part of the journal, or else of the next part."""
        is_at_start = self.place == JournalOffset()  # which fits every part
        if not is_at_start and (texts := self._read_part(self._path, self.place)) is not None:
            return texts
        parts = sorted([*self._folders.locations_of(self._path), self._path], key=_number_of_part)
        later_parts = parts
        for index, part in enumerate(parts):
            if texts := self._read_part(part, self.place):
                return texts
            if texts is not None:
                later_parts = parts[index + 1 :]
        for part in later_parts:
            if texts := self._read_part(part, JournalOffset()):
                self.place = JournalOffset()
                return texts
        return []

    def _read_part(self, part: Path, start: JournalOffset) -> list[bytes] | None:
        """Return the complete lines after an offset; None if the file is gone or another file."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            # A live journal is always opened, since NFS may show its size late.
            if self._is_over and part.stat().st_size == start.offset:
                return []
            with part.open("rb") as file:
                if start.is_in(file):
                    return [text for text in file.readlines(_READ_BYTES) if text.endswith(b"\n")]
        return None


def lines_of(path: Path, folders: OpenFolders | None = None) -> Iterator[JournalLine]:
    """Yield a journal's lines from its start. Damage is ignored: the upload reports it."""
    return JournalReader(JournalIndex(), path, lambda problem: None, folders).new_lines()


def _number_of_part(path: Path) -> int:
    """Return which part of its journal a file is, according to the file's first record."""
    with contextlib.suppress(OSError, *formats.DECODE_ERRORS), path.open("rb") as file:
        file.readline()
        return int(json.loads(file.readline())[-1]["part"])
    return 0


class _SummaryLine(NamedTuple):
    """A journal line that changes one name in the summary."""

    record: kinds.SummaryChange
    position: int
    time: float


@dataclass
class JournalIndex:
    """The sum of a journal's lines up to the offset `place`. A stored index is only a cache."""

    place: JournalOffset = field(default_factory=JournalOffset)
    end: int = 0  # the position after those lines
    has_points: bool = False
    logged_at: float | None = None  # the time of the last line with a point that alerts watch
    longest_pause: float = 0  # between two such lines, from the first scalar on
    is_closed: bool = False  # the writer has been closed since, without ending its stream
    last_step: int | None = None  # of the main series
    spec: kinds.RunSpec = field(default_factory=kinds.RunSpec)
    event_files: dict[int, str] = field(default_factory=dict)  # names by number
    described_bytes: dict[str, int] = field(default_factory=dict)  # by event file
    summary: dict[str, _SummaryLine] = field(default_factory=dict)  # each name's last write
    given_up: set[str] = field(default_factory=set)  # event files that get no more bytes
    thinning: ThinningState | None = None  # as of `end`
    is_over: bool = False  # the writer was gone when the index was stored

    @classmethod
    def load(cls, path: Path, journal_path: Path) -> "JournalIndex":
        """Return the stored index; an empty one if it is missing, torn, or of another journal."""
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            index = formats.decode(state_file.read(path) or b"", cls)
            with journal_path.open("rb") as file:
                if index.place.is_in(file):
                    return index
        return cls()

    def save(self, path: Path, machine: Machine) -> None:
        """Store the index in the folder's state file. Raises OSError."""
        state_file.write({path: formats.encode(self)}, machine)

    def read_more(
        self,
        path: Path,
        on_corrupt: OnProblem,
        should_read: Callable[[JournalLine], bool] = lambda line: True,
        folders: OpenFolders | None = None,
    ) -> None:
        """Add the journal's next lines, up to the first for which `should_read` returns False."""
        reader = JournalReader(self, path, on_corrupt, folders)
        for line in takewhile(should_read, reader.new_lines()):
            self._add(line)
        self.place = reader.place
        self.event_files = reader.event_files
        end = self.spec.end
        if end and end.awaits_exit and (code := formats.true_exit_code(path)) is not None:
            self.spec.apply(kinds.End(code, end.time))

    def summary_lines(self) -> list[JournalLine]:
        """Return lines that have the same effect on the summary as all the indexed lines."""
        lines = [JournalLine(*line) for line in self.summary.values()]
        return sorted(lines, key=lambda line: line.position)

    def _add(self, line: JournalLine) -> None:
        record = line.record
        if isinstance(record, kinds.Events):
            self._add_point(line.time, record.step, is_watched=record.step is not None)
            self.described_bytes[line.event_file] = record.end
            self.has_points |= record.count > 0
        elif isinstance(record, kinds.Log):
            is_main_step = record.main_step is None and not record.is_stepless
            step = record.step if is_main_step else record.main_step
            self._add_point(line.time, step, record.is_watched)
        elif isinstance(record, kinds.SpecRecord):
            self.spec.apply(record)
            return
        elif isinstance(record, kinds.EventFile) and record.is_given_up:
            self.given_up.add(line.event_file)
        elif isinstance(record, kinds.EventFile):
            self.described_bytes[line.event_file] = 0
        elif isinstance(record, kinds.Table):
            self._add_point(line.time, None, is_watched=False)
        elif isinstance(record, kinds.SummaryChange):
            self._add_summary_change(record, line)
        elif isinstance(record, kinds.Closed):
            self.is_closed = True
        self.end = max(self.end, line.end)

    def _add_point(self, time: float, step: int | None, is_watched: bool) -> None:
        """Update the activity that alerts watch. Before the first step, any point counts."""
        self.is_closed = False
        if self.last_step is not None and not is_watched:
            return
        if self.logged_at is not None and self.last_step is not None:
            self.longest_pause = max(self.longest_pause, time - self.logged_at)
        self.logged_at = time
        self.last_step = self.last_step if step is None else step

    def _add_summary_change(self, change: kinds.SummaryChange, line: JournalLine) -> None:
        by_name = {name: kinds.SummaryChange({}, [name]) for name in change.removed}
        for name, value in change.values.items():
            by_name[name] = kinds.SummaryChange({name: value}, by_script=change.by_script)
        for name, record in by_name.items():
            self.summary[name] = _SummaryLine(record, line.position, line.time)


def first_records(folder: Path) -> list[kinds.SpecRecord]:
    """Return the records in which a new journal describes what its folder already holds."""
    journals = journals_in(folder)
    others = [path.name for path in folder.glob("*tfevents*") if ".tbshim-" not in path.name]
    sizes = {}
    for stream in leases.streams_with_leases(folder):
        with contextlib.suppress(OSError, KeyError):
            sizes[stream] = journals[stream].stat().st_size
    found = {"earlier": len(journals), "last_other_file": max(others, default="")}
    settings = kinds.Settings(found | {"has_company": bool(sizes)})
    return [settings, kinds.LiveJournals(sizes)] if sizes else [settings]


def journals_in(folder: Path) -> dict[str, Path]:
    """Return the journals in a folder and in its archive folders, by stream."""
    folders = (*archive_folders(folder), folder)
    paths = [path for parent in folders for path in parent.glob(formats.JOURNALS)]
    return {path.stem.removeprefix("tbshim-"): path for path in paths}


def journal_of(folder: Path, stream: str) -> Path:
    """Return a stream's journal; if there is none, the path that it would have."""
    path = formats.journal_path(folder, stream)
    if "/" in stream or "tfevents" in stream or path.exists():
        return path
    return _cached_journals_in(folder, formats.modified_ns(folder)).get(stream, path)


def archive_folders(folder: Path) -> list[Path]:
    """Return the sub-folders to which a folder's own files have been moved, oldest first."""
    candidates = sorted(folder.glob(_ARCHIVE_GLOB), key=lambda path: (len(path.name), path.name))
    return list(filter(is_archive_folder, candidates))


def is_archive_folder(folder: Path) -> bool:
    """Return whether a folder such as `run_0` holds files that were written in its parent.

    A folder with that name may also be a run of its own, or come from elsewhere.
    """
    if not folder.match(_ARCHIVE_GLOB):
        return False
    parent = folder.parent.resolve()
    origins = set()
    for origin in _original_folders(folder):
        if origin.resolve() == parent:
            return True
        origins.add(origin)
    # If the parent has been moved since, the files of the next job name the same original folder.
    number = folder.name.removeprefix("run_")
    following = folder.with_name(f"run_{int(number) + 1}") if number.isdecimal() else parent
    if origins and following != parent and not origins.isdisjoint(_original_folders(following)):
        return is_archive_folder(following)
    return bool(origins) and not origins.isdisjoint(_original_folders(parent))


@functools.lru_cache(maxsize=16)
def _cached_journals_in(folder: Path, modified_ns: int) -> dict[str, Path]:
    return journals_in(folder)


def _original_folders(folder: Path) -> Iterator[Path]:
    """Yield the paths at which a folder's files were written. A move between jobs gives several."""
    with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
        yield Path(json.loads((folder / formats.REGISTRY).read_bytes())["folder"])
    for journal in folder.glob(formats.JOURNALS):
        for record, *_ in lines_of(journal):
            if not isinstance(record, kinds.Settings | kinds.LiveJournals):
                break
            if isinstance(record, kinds.Settings) and record.values.get("folder"):
                yield Path(record.values["folder"])
