"""What a trainer and its standby tell each other. Each message replaces the one before it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._base.config import WandBConfig
from tbshim._base.counts import Counts
from tbshim._base.records import Piece


class Order(NamedTuple):
    """How to reach a writer's folder and its run."""

    folder: str
    cfg: WandBConfig
    options: dict[str, Any]  # for wandb, if the trainer knows better than `cfg`
    environment: dict[str, str]
    argv: list[str]


class News(NamedTuple):
    """What a stream has gained."""

    folder: str
    is_stored: bool  # its writer keeps event files
    setup: Any  # None if it is unchanged
    pieces: list[Piece]
    end: int


@dataclass
class Wish:
    """What the trainer wants of a run that the standby feeds."""

    order: Order | None = None  # only in the first
    news: dict[str, News] = field(default_factory=dict)  # by stream
    drains: int = 0
    is_ending: bool = False
    is_expired: bool = False


class Report(NamedTuple):
    """How such a run stands."""

    state: str
    url: str | None
    names: dict[str, Any]
    counts: dict[str, Counts]  # by stream
    drains: int
    has_started: bool
    has_ended: bool
    lines: list[str]
