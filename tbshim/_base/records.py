"""What travels from a call to the log folder, and from there to a row."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

INT64_LIMIT = 2**63
MAX_QUEUED_POINTS = 2**20
MAX_QUEUED_BYTES = 256 * 2**20


class Form(enum.Enum):
    """What the value of a call is."""

    SCALAR = enum.auto()  # a Python number
    FLOAT_TENSOR = enum.auto()  # a Python number, written with torch's `new_style`
    DOUBLE_TENSOR = enum.auto()  # the same, with `double_precision`
    EVENT = enum.auto()  # an Event proto
    NEW_FILE = enum.auto()  # nothing: the folder starts another event file
    NOTE = enum.auto()  # a Note
    TASK = enum.auto()  # a function to run once the calls before it are recorded


SCALAR_FORMS = (Form.SCALAR, Form.FLOAT_TENSOR, Form.DOUBLE_TENSOR)


class Batch(NamedTuple):
    """Neighbouring calls of one form, as columns."""

    form: Form
    folder: str  # below the log folder
    tags: list[str]
    values: list[Any]
    steps: list[int]
    walltimes: list[float]


class Note(NamedTuple):
    """What an event file cannot hold. docs/formats.md lists the topics."""

    topic: str
    data: dict[str, Any]


class Media(NamedTuple):
    """What a W&B object is built from, when its row is sent."""

    kind: str
    parts: tuple[Any, ...]
    size: int


@dataclass(slots=True, eq=False)
class Piece:
    """The positions `start` to `end` of a stream: a note, or points as columns."""

    stream: str
    start: int
    end: int
    time: float
    note: Note | None = None
    tags: list[str] = field(default_factory=list)
    values: list[Any] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    walltimes: list[float] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # the position after each point's event
    size: int = 0  # bytes of media
    file_bytes: int = 0  # read for it from event files
    is_stored: bool = False  # in the log folder

    def add_event(self, points: list[tuple[str, Any]], event: Any, end: int) -> None:
        for tag, value in points:
            self.tags.append(tag)
            self.values.append(value)
            self.steps.append(event.step)
            self.walltimes.append(event.wall_time)
            self.ends.append(end)
            self.size += value.size if type(value) is Media else 0
        self.end = end


def scalars_folder(main_tag: str, key: str) -> str:
    """Where torch's `add_scalars` writes a key."""
    return f"{main_tag.replace('/', '_')}_{key}"


def series_name(folder: str, tag: str) -> str:
    """`main/key` for a tag in a folder of `add_scalars`."""
    return f"{tag}/{folder[len(tag) + 1 :]}" if folder else tag
