"""What travels from the training thread to the outputs."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tbshim._wandb.share import Share

INT64_LIMIT = 2**63


class Form(enum.Enum):
    """What a record's value is."""

    SCALAR = enum.auto()  # a Python number
    FLOAT_TENSOR = enum.auto()  # a Python number, written with torch's `new_style`
    DOUBLE_TENSOR = enum.auto()  # the same, with `double_precision`
    EVENT = enum.auto()  # an Event proto
    NEW_FILE = enum.auto()  # nothing: the folder starts another event file
    EMBEDDING = enum.auto()  # a matrix, its labels and their header; never in event files
    COMMAND = enum.auto()  # one of the commands below


SCALAR_FORMS = (Form.SCALAR, Form.FLOAT_TENSOR, Form.DOUBLE_TENSOR)


@dataclass(eq=False, slots=True)
class Kind:
    """What neighbouring records share. Those with the very same Kind object form a batch."""

    form: Form
    folder: str = ""  # below the log folder
    to_wandb: bool = True
    size: int = 0  # bytes of media


@dataclass(slots=True)
class Batch:
    """Records as columns, and the bytes that they occupy in an event file."""

    kind: Kind
    tags: list[str]
    values: list[Any]
    steps: list[int]
    walltimes: list[float]
    file: str = ""  # below the log folder; empty if they are in no file
    start: int = 0
    ends: list[int] = field(default_factory=list)

    def names(self) -> list[str]:
        folder = self.kind.folder
        return [series_name(folder, tag) for tag in self.tags] if folder else self.tags


def scalars_folder(main_tag: str, key: str) -> str:
    """Where torch's `add_scalars` writes a key."""
    return f"{main_tag.replace('/', '_')}_{key}"


def series_name(folder: str, tag: str) -> str:
    """`main/key` for a tag in a folder of `add_scalars`."""
    return f"{tag}/{folder[len(tag) + 1 :]}" if folder else tag


class Media(NamedTuple):
    """A W&B object, built only when its row is sent."""

    build: Callable[[], Any]
    size: int


@dataclass
class Patience:
    """How long to keep trying W&B."""

    closing: threading.Event = field(default_factory=threading.Event)
    expired: threading.Event = field(default_factory=threading.Event)


class Start(NamedTuple):
    share: Share
    patience: Patience
    done: threading.Event


class SendRows(NamedTuple):
    pass


class Configure(NamedTuple):
    values: dict[str, Any]


class Summarize(NamedTuple):
    values: dict[str, Any]


class Alert(NamedTuple):
    title: str
    text: str
    level: str


class ProgramLog(NamedTuple):
    """The program's own call to `wandb.log`."""

    data: dict[str, Any]
    step: int | None
    commit: bool | None


class Flush(NamedTuple):
    done: threading.Event


class Finish(NamedTuple):
    exit_code: int
    done: threading.Event


@dataclass
class Tally:
    """An output's points. Each field has one writing thread, so none needs a lock."""

    offered: int = 0  # by the dispatcher
    overflowed: int = 0  # by the dispatcher
    adjusted: int = 0  # an event, offered as one point, may hold several or none
    delivered: int = 0
    unconfirmed: int = 0  # delivered to wandb, which confirms nothing until the run finishes
    lost: int = 0

    @property
    def dropped(self) -> int:
        return self.overflowed + self.lost

    @property
    def pending(self) -> int:
        return max(0, self.offered + self.adjusted - self.delivered - self.dropped)
