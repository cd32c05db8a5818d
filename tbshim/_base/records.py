"""The data that travels from a call to the log folder, and from there to a row."""

import enum
from typing import Any, NamedTuple

from tbshim._base.redact import scrub_name

INT64_LIMIT = 2**63
# The limits of each queue. A million points take about 70 MB, and last a fast job for minutes.
MAX_QUEUED_POINTS = 2**20
# Room for some hundred large images, and little beside the memory of a trainer.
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
    """Neighbouring calls of one kind, as columns of equal length."""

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
