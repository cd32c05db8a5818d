"""Encodes, finds, reads and indexes journals."""

import base64
import contextlib
import functools
import json
import struct
import zlib
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import add, sub
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec

from tbshim._folder import formats, leases, state_file
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import ThinningState
from tbshim._folder.formats import FORMAT
from tbshim._folder.machine import Machine, OpenFolders
from tbshim._folder.record_kinds import (
    EventFile,
    Events,
    JournalRecord,
    LiveJournals,
    Log,
    RunSpec,
    Settings,
    SpecRecord,
    record_of,
)

# What a journal needs in order to give back the exact scalars that an event file has as float32.
#
# That is four bytes for each, and usually none for values that came from tensors.

_Numbers = list[int | float]
_EXACT_INTEGERS = 2**53  # a float holds any below this
_MANY_VALUES = 500


class ExactValues(NamedTuple):
    """The fields of an `Events` record that have those names."""

    remainders: str = ""  # each value's bits as a float64, less those of its float32, in Base64
    integers: str = ""  # a 1 for each value that is an integer, in hexadecimal
    exact: str = ""  # all the values in MessagePack, where the other two cannot say it


def pack_exact_values(values: _Numbers) -> ExactValues:
    """Return what the event file loses of these numbers."""
    integers = ""
    if int in set(map(type, values)):
        integers = f"{int(''.join('01'[type(value) is int] for value in values), 2):x}"
    if not integers or all(type(v) is not int or abs(v) < _EXACT_INTEGERS for v in values):
        with contextlib.suppress(OverflowError):  # a value is too large or too small for float32
            remainders = array("i", map(sub, _bits(array("d", values)), _bits_of_float32(values)))
            return ExactValues(
                base64.b64encode(remainders).decode() if any(remainders) else "", integers
            )
    return ExactValues(exact=base64.b64encode(msgspec.msgpack.encode(values)).decode())


def unpack_exact_values(packed: ExactValues, rounded: list[float]) -> _Numbers:
    """Return the exact numbers, given those of the event file. Raises ValueError for damage."""
    values: _Numbers = list(rounded)
    if packed.exact:
        values = msgspec.msgpack.decode(
            base64.b64decode(packed.exact, validate=True), type=_Numbers
        )
    if packed.remainders:
        remainders = array("i", base64.b64decode(packed.remainders, validate=True))
        if len(remainders) != len(rounded):
            raise ValueError(f"{len(remainders)} values stand for {len(rounded)} events")
        values = array("d", _sums(_bits_of_float32(values), remainders)).tolist()
    if len(values) != len(rounded):
        raise ValueError(f"{len(values)} values stand for {len(rounded)} events")
    if packed.integers:
        flags = f"{int(packed.integers, 16):0{len(values)}b}"
        values = [int(v) if flag == "1" else v for flag, v in zip(flags, values, strict=True)]
    return values


def _sums(bits: "array[int]", remainders: "array[int]") -> bytes:
    if len(bits) < _MANY_VALUES:
        return array("q", map(add, bits, remainders)).tobytes()
    import numpy  # which the uploader process of most jobs does without

    return numpy.add(bits, remainders).tobytes()


def _bits(floats: "array[float]") -> "array[int]":
    return array("q", floats.tobytes())


def _bits_of_float32(values: _Numbers) -> "array[int]":
    # `struct` takes many numbers faster than an array does, but refuses those that are too large.
    return array("q", struct.pack(f"{len(values)}d", *array("f", values)))


# A stream's journal: JSON lines with the order of its events, and all that they cannot hold.

HEADER = b'{"version": %d}\n' % FORMAT
_encode = json.JSONEncoder(separators=(",", ":")).encode
# Some thousand lines: few reads, and little memory.
_READ_BYTES = 2**20


class _Stored(NamedTuple):
    """A line as JSON has it."""

    topic: str
    position: int
    time: float
    data: dict[str, Any]


class JournalLine(NamedTuple):
    """A record, with its position in the stream and the time at which it was made."""

    record: JournalRecord
    position: int
    time: float
    event_file: str = ""  # a reader fills in the name of the one that the record gives by number

    @property
    def end(self) -> int:
        """The position after this line's."""
        return self.position + self.record.positions

    def to_bytes(self) -> bytes:
        """Return the line as it is stored."""
        line = _Stored(self.record.topic, self.position, self.time, self.record.to_data())
        if isinstance(self.record, Log):
            # msgspec writes floats ten times as fast, but NaN as null, and no lone surrogate.
            with contextlib.suppress(UnicodeError):
                if b"null" not in (text := msgspec.json.encode(line)):
                    return text + b"\n"
        return _encode(line).encode() + b"\n"


class JournalOffset(NamedTuple):
    """Where a reader is in a journal, and by what it knows that journal again."""

    offset: int = len(HEADER)
    line_bytes: int = 0  # of the line before
    checksum: int = 0  # of that line

    def after(self, text: bytes) -> "JournalOffset":
        return JournalOffset(self.offset + len(text), len(text), zlib.crc32(text))

    def is_in(self, file: IO[bytes]) -> bool:
        """Return whether a file has that line here. Afterwards the file is at the offset."""
        file.seek(self.offset - self.line_bytes)
        return zlib.crc32(file.read(self.line_bytes)) == self.checksum


class JournalReader:
    """Reads a journal, which may still be growing. A corrupt line is reported and skipped.

    To go on where another reader stopped, pass its `place` and `event_files`. A journal that
    `is_over` is not opened unless its size has changed. NFS may show a live one's size late.

    When a folder is renamed or deleted, its writer begins another part of the journal. The parts
    that `folders` finds are read in their order.
    """

    def __init__(
        self,
        path: Path,
        on_corrupt: Callable[[str], None],
        place: JournalOffset,
        event_files: Mapping[int, str],
        is_over: bool,
        folders: OpenFolders | None = None,
    ) -> None:
        self.place = place
        self.event_files = dict(event_files)  # names by number
        self.corrupt_lines = 0  # so far
        self._is_over = is_over
        self._path = path
        self._on_corrupt = on_corrupt
        self._folders = folders or OpenFolders()

    def new_lines(self) -> Iterator[JournalLine]:
        """Yield the whole lines that have not been read yet.

        A line counts as read when the next is asked for. So the line at which a loop breaks comes
        again in the next call.
        """
        while texts := self._read_ahead():
            for text in texts:
                try:
                    line = self._parse(text)
                except formats.DECODE_ERRORS:
                    if not text.startswith(formats.EXIT_PREFIX):
                        self.corrupt_lines += 1
                        place = f"{self._path}: corrupt line at byte {self.place.offset}"
                        self._on_corrupt(f"{place}; its points are taken from the event files")
                else:
                    yield line
                self.place = self.place.after(text)

    def _parse(self, text: bytes) -> JournalLine:
        topic, position, time, data = formats.from_plain(json.loads(text), _Stored)
        record = record_of(topic, data)
        if isinstance(record, EventFile):
            self.event_files[record.file] = record.name
        name = (
            self.event_files.get(record.file, "") if isinstance(record, EventFile | Events) else ""
        )
        return JournalLine(record, position, time, name)

    def _read_ahead(self) -> list[bytes]:
        is_at_start = self.place == JournalOffset()  # which is a place in every part
        texts = None if is_at_start else self._texts_in(self._path, self.place)
        return self._read_in_any_part() if texts is None else texts

    def _read_in_any_part(self) -> list[bytes]:
        """Go on in the part that has the reader's place, or else at the start of the next one."""
        parts = sorted([*self._folders.locations_of(self._path), self._path], key=_number_of_part)
        later_parts = parts
        for index, part in enumerate(parts):
            texts = self._texts_in(part, self.place)
            if texts:
                return texts
            if texts is not None:
                later_parts = parts[index + 1 :]
        for part in later_parts:
            if texts := self._texts_in(part, JournalOffset()):
                self.place = JournalOffset()
                return texts
        return []

    def _texts_in(self, part: Path, place: JournalOffset) -> list[bytes] | None:
        """Return the next whole lines after a place, or None if the file lacks that or is gone."""
        try:
            if self._is_over and part.stat().st_size == place.offset:
                return []
            with part.open("rb") as file:
                if not place.is_in(file):
                    return None
                return [text for text in file.readlines(_READ_BYTES) if text.endswith(b"\n")]
        except (FileNotFoundError, NotADirectoryError):
            return None


def lines_of(path: Path, folders: OpenFolders | None = None) -> Iterator[JournalLine]:
    """Yield a journal's lines from its start. Damage is left to the reader that uploads it."""
    reader = JournalReader(
        path, lambda problem: None, JournalOffset(), {}, is_over=False, folders=folders
    )
    return reader.new_lines()


def _number_of_part(path: Path) -> int:
    """It is in the first record."""
    with contextlib.suppress(OSError, *formats.DECODE_ERRORS), path.open("rb") as file:
        file.readline()
        return int(_Stored(*json.loads(file.readline())).data["part"])
    return 0


# What the first lines of a journal add up to, so that a reader need not read them again.


class _SummaryLine(NamedTuple):
    """A journal line that changes one name in the summary."""

    record: kinds.SummaryChange
    position: int
    time: float


@dataclass
class JournalIndex:
    """A journal, up to a `place`. Stored, it is only a cache: losing it costs time."""

    place: JournalOffset = field(default_factory=JournalOffset)
    end: int = 0  # the position after those lines
    has_points: bool = False
    logged_at: float | None = None  # of the last of those lines with a point that alerts go by
    longest_pause: float = 0  # between two such lines, from the first scalar on
    is_closed: bool = False  # the writer has been closed since, though its stream goes on
    last_step: int | None = None  # of the main series
    spec: RunSpec = field(default_factory=RunSpec)
    event_files: dict[int, str] = field(default_factory=dict)  # names by number
    described_bytes: dict[str, int] = field(default_factory=dict)  # by event file
    summary: dict[str, _SummaryLine] = field(default_factory=dict)  # each name's last write
    given_up: set[str] = field(default_factory=set)  # event files that get no more of their bytes
    thinning: ThinningState | None = None  # as of `end`
    is_over: bool = False  # its writer had gone when it was stored

    def reader(
        self, path: Path, on_corrupt: Callable[[str], None], folders: OpenFolders | None = None
    ) -> JournalReader:
        """Return a reader of the lines that come next."""
        return JournalReader(path, on_corrupt, self.place, self.event_files, self.is_over, folders)

    def read_more(
        self,
        path: Path,
        on_corrupt: Callable[[str], None],
        may_take: Callable[[JournalLine], bool] = lambda line: True,
        folders: OpenFolders | None = None,
    ) -> None:
        """Take in the journal's further lines, up to the first that `may_take` refuses."""
        reader = self.reader(path, on_corrupt, folders)
        for line in reader.new_lines():
            if not may_take(line):
                break
            self._take(line)
        self.place = reader.place
        self.event_files = reader.event_files
        end = self.spec.end
        if end and end.awaits_exit and (code := formats.true_exit_code(path)) is not None:
            self.spec.apply(kinds.End(code, end.time))

    def summary_lines(self) -> list[JournalLine]:
        """Return records that leave the summary as all of those lines together would."""
        return sorted(
            (JournalLine(*line) for line in self.summary.values()), key=lambda line: line.position
        )

    def save(self, path: Path, machine: Machine) -> None:
        """Raises OSError."""
        state_file.write({path: formats.encode(self)}, machine)

    @classmethod
    def load(cls, path: Path, journal_path: Path) -> "JournalIndex":
        """Return the stored index; an empty one if it is missing, torn, or of another journal."""
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            index = formats.decode(state_file.read(path) or b"", cls)
            with journal_path.open("rb") as file:
                if index.place.is_in(file):
                    return index
        return cls()

    def _take(self, line: JournalLine) -> None:
        match line.record:
            case kinds.SpecRecord() as record:
                self.spec.apply(record)
                return
            case kinds.EventFile(is_given_up=True):
                self.given_up.add(line.event_file)
            case kinds.EventFile():
                self.described_bytes[line.event_file] = 0
            case kinds.Events() as events:
                self._note_point(line.time, events.step, is_watched=events.step is not None)
                self.described_bytes[line.event_file] = events.end
                self.has_points |= events.count > 0
            case kinds.Log() as log:
                step = log.step if log.main_step is None and not log.is_stepless else log.main_step
                self._note_point(line.time, step, log.is_watched)
            case kinds.Table():
                self._note_point(line.time, None, is_watched=False)
            case kinds.SummaryChange() as change:
                self._take_summary(change, line)
            case kinds.Closed():
                self.is_closed = True
        self.end = max(self.end, line.end)

    def _note_point(self, time: float, step: int | None, is_watched: bool) -> None:
        self.is_closed = False
        if self.last_step is not None and not is_watched:
            return
        if self.logged_at is not None and self.last_step is not None:
            self.longest_pause = max(self.longest_pause, time - self.logged_at)
        self.logged_at = time
        self.last_step = self.last_step if step is None else step

    def _take_summary(self, change: kinds.SummaryChange, line: JournalLine) -> None:
        by_name = {name: kinds.SummaryChange({}, [name]) for name in change.removed}
        for name, value in change.values.items():
            by_name[name] = kinds.SummaryChange({name: value}, by_script=change.by_script)
        for name, record in by_name.items():
            self.summary[name] = _SummaryLine(record, line.position, line.time)


# Finds a log folder's journals, which may have been moved aside.
#
# When a job resumes, NeMo moves the files of its log folder into `run_0/`, the next time into
# `run_1/`, and so on. They are read where they are.

_ARCHIVE_GLOB = "run_[0-9]*"


def journals_in(folder: Path) -> dict[str, Path]:
    """Return the journals of a folder's streams, by stream."""
    places = (*archive_folders(folder), folder)
    paths = [path for place in places for path in place.glob(formats.JOURNALS)]
    return {path.stem.removeprefix("tbshim-"): path for path in paths}


def journal_of(folder: Path, stream: str) -> Path:
    """Return a stream's journal; if there is none, the path that it would have."""
    path = formats.journal_path(folder, stream)
    if "/" in stream or "tfevents" in stream or path.exists():
        return path
    return _moved_journals(folder, _modified(folder)).get(stream, path)


def archive_folders(folder: Path) -> list[Path]:
    """Return the sub-folders to which a folder's own files have been moved, oldest first."""
    asides = sorted(folder.glob(_ARCHIVE_GLOB), key=lambda aside: (len(aside.name), aside.name))
    return [aside for aside in asides if is_archive_folder(aside)]


def is_archive_folder(folder: Path) -> bool:
    """A `run_0` may just as well be a run of its own, or a folder from elsewhere with that name."""
    if not folder.match(_ARCHIVE_GLOB):
        return False
    parent = folder.parent.resolve()
    places = set()
    for place in _places_written_in(folder):
        if place.resolve() == parent:
            return True
        places.add(place)
    # If the parent has been moved since, the files of the job that came next name the same place.
    number = folder.name.removeprefix("run_")
    following = folder.with_name(f"run_{int(number) + 1}") if number.isdecimal() else parent
    if places and following != parent and not places.isdisjoint(_places_written_in(following)):
        return is_archive_folder(following)
    return bool(places) and not places.isdisjoint(_places_written_in(parent))


def first_records(folder: Path) -> list[SpecRecord]:
    """Return what a new journal notes of its folder. It orders the streams without any clock."""
    journals = journals_in(folder)
    settings: dict[str, int | str] = {"earlier": len(journals)}
    others = [path.name for path in folder.glob("*tfevents*") if ".tbshim-" not in path.name]
    settings["last_other_file"] = max(others, default="")
    sizes = {}
    for stream in leases.streams_with_leases(folder):
        with contextlib.suppress(OSError, KeyError):
            sizes[stream] = journals[stream].stat().st_size
    settings["has_company"] = bool(sizes)
    return [Settings(settings), LiveJournals(sizes)] if sizes else [Settings(settings)]


@functools.lru_cache(maxsize=16)
def _moved_journals(folder: Path, modified: int) -> dict[str, Path]:
    return journals_in(folder)


def _modified(folder: Path) -> int:
    with contextlib.suppress(OSError):
        return folder.stat().st_mtime_ns
    return 0


def _places_written_in(folder: Path) -> Iterator[Path]:
    """There are several if the folder was moved between two jobs. The latest comes first."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        yield Path(json.loads((folder / formats.REGISTRY).read_bytes())["folder"])
    for journal in folder.glob(formats.JOURNALS):
        index = JournalIndex()
        index.read_more(
            journal,
            lambda problem: None,
            lambda line: isinstance(line.record, Settings | LiveJournals),
        )
        if written_in := index.spec.settings.folder:
            yield Path(written_in)
