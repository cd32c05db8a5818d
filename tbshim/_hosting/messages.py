"""What a trainer and its side process tell each other over their socket."""

import dataclasses
import enum
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base import redact
from tbshim._settings.config import WandBConfig
from tbshim._upload.orders import Order, RunHandle, Status


class Trainer(NamedTuple):
    """What the side process takes over of its trainer, so that the run describes that."""

    environment: dict[str, str]
    folder: str
    argv: list[str]
    main_file: str | None
    main_module: str | None  # if it was started with `-m`
    secrets: frozenset[str]
    has_secret_in_metadata: bool  # in a variable that a wandb-core of its own would upload

    @classmethod
    def of_this_process(cls) -> "Trainer":
        main = sys.modules.get("__main__")
        return cls(
            environment=environment_for_side_process(),
            folder=_working_folder(),
            argv=redact.command_line(list(map(str, sys.argv))),
            main_file=getattr(main, "__file__", None),
            main_module=getattr(getattr(main, "__spec__", None), "name", None),
            secrets=redact.known(),
            has_secret_in_metadata=redact.environment() != os.environ.copy(),
        )


@dataclasses.dataclass(frozen=True)
class Setup:
    """How an upload reaches W&B."""

    config: WandBConfig  # without any class of the program's
    trainer: Trainer
    session_options: dict[str, Any]  # of the program's wandb, for what `config` leaves open
    programs_options: dict[str, Any] | None = None  # how the program's own run reaches W&B
    core: str | None = None  # the address of the trainer's wandb-core, if the program needs a Run
    handle: RunHandle | None = None  # of the run, once it is open in that core

    @property
    def outlives_trainer(self) -> bool:
        return self.config.standby or self.config.uploader == "process"

    def with_own_core(self) -> "Setup":
        return dataclasses.replace(self, core=None, handle=None)


class Role(enum.Enum):
    """What the side process does for an upload."""

    UPLOAD = enum.auto()
    WATCH = enum.auto()  # the program is to end its run; see that W&B has it all afterwards
    CHECK_EXIT = enum.auto()  # the run has ended; correct it if the trainer's exit status differs


class Request(NamedTuple):
    """From the trainer. Each replaces the last with its key, and None withdraws it."""

    role: Role
    setup: Setup
    order: Order
    wants_debug: bool
    reported_exits: dict[Path, int]  # by journal: the exit status that the trainer has expected


class Line(NamedTuple):
    """For the job's output."""

    text: str
    is_debug: bool


class Report(NamedTuple):
    """From the side process."""

    key: int
    content: Status | Line | Exception


def environment_for_side_process() -> dict[str, str]:
    """Return the trainer's environment, less the address of a core process that dies with it."""
    return {name: value for name, value in redact.environment().items() if name != "WANDB_SERVICE"}


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"
