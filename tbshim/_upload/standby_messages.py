"""What a trainer and its standby tell each other over their socket."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._base.config import WandBConfig
from tbshim._base.counts import PointCounts
from tbshim._base.records import Batch


class WriterInfo(NamedTuple):
    """What the standby needs to reach a writer's folder and its run."""

    folder: str  # the local path
    config: WandBConfig
    client_options: dict[str, Any]  # for wandb, where the trainer knows better than `config`
    environment: dict[str, str]
    argv: list[str]


class StreamUpdate(NamedTuple):
    """What a stream has gained since the last command."""

    folder: str
    has_files: bool
    spec: Any  # a RunSpec, or None if it has not changed
    batches: list[Batch]
    end: int
    offered: int  # its points for W&B so far


@dataclass
class UploadCommand:
    """What the trainer wants of a run that the standby uploads, with `uploader="process"`."""

    writer: WriterInfo | None = None  # only in the first command to each standby process
    updates: dict[str, StreamUpdate] = field(default_factory=dict)  # by stream
    drains: int = 0  # how many have been asked for in all
    is_ending: bool = False
    has_deadline_passed: bool = False


class UploadStatus(NamedTuple):
    """How such a run stands."""

    state: str  # the value of an UploadState
    url: str | None
    run_names: dict[str, Any]
    counts: dict[str, PointCounts]  # by stream
    drains: int  # how many are done
    has_started: bool
    has_ended: bool
    lines: list[str]  # for the trainer to log


class TrainerMessage(NamedTuple):
    """One message from the trainer."""

    writers: dict[str, WriterInfo] | None  # all that are open, by id; None if that has not changed
    commands: dict[int, UploadCommand]  # by upload


class StandbyMessage(NamedTuple):
    """One message from the standby."""

    upload: int
    status: UploadStatus
