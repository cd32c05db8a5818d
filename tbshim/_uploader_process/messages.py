"""The messages between a trainer and its uploader process."""

import dataclasses
import enum
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base import redact
from tbshim._base.reporter import describe_error
from tbshim._runs.protocols import RunHandle, UploadCommand, UploadStatus, WandbUnusable
from tbshim._settings.config import WandBConfig


class TrainerInfo(NamedTuple):
    """What the uploader process copies from its trainer, so that the run describes the trainer."""

    environment: dict[str, str]  # without the address of the trainer's wandb-core, which ends first
    folder: str
    argv: list[str]
    main_file: str | None
    main_module: str | None  # if it was started with `-m`
    secrets: frozenset[str]
    has_secret_in_metadata: bool  # in a variable that the trainer's wandb-core would upload

    @classmethod
    def of_this_process(cls) -> "TrainerInfo":
        main = sys.modules.get("__main__")
        try:
            folder = os.getcwd()
        except FileNotFoundError:
            folder = "/"
        return cls(
            environment={k: v for k, v in redact.environment().items() if k != "WANDB_SERVICE"},
            folder=folder,
            argv=redact.command_line(list(map(str, sys.argv))),
            main_file=getattr(main, "__file__", None),
            main_module=getattr(getattr(main, "__spec__", None), "name", None),
            secrets=redact.known(),
            has_secret_in_metadata=redact.environment() != os.environ.copy(),
        )


@dataclasses.dataclass(frozen=True)
class UploadSetup:
    """How an upload reaches W&B."""

    config: WandBConfig  # without any class of the script's, which could not be unpickled
    trainer: TrainerInfo
    session_options: dict[str, Any]  # from the script's `wandb.setup`; `config` overrides them
    script_options: dict[str, Any] | None = None  # how the script's own run reaches W&B
    core: str | None = None  # the address of the trainer's wandb-core, if the script needs a Run
    handle: RunHandle | None = None  # of the run, once it is open in that wandb-core

    @property
    def outlives_trainer(self) -> bool:
        return self.config.standby or self.config.uploader == "process"

    def with_own_wandb_core(self) -> "UploadSetup":
        return dataclasses.replace(self, core=None, handle=None)


class RequestKind(enum.Enum):
    """What the uploader process does for an upload."""

    UPLOAD = enum.auto()
    CONFIRM = enum.auto()  # once the script has ended its run, check that W&B has every row
    CHECK_EXIT = enum.auto()  # the run has ended; correct it if the trainer's exit status differs


class UploadRequest(NamedTuple):
    """The state of one upload. The trainer sends these by key, and None to withdraw one."""

    kind: RequestKind
    setup: UploadSetup
    command: UploadCommand
    wants_debug: bool
    reported_exits: dict[Path, int]  # by journal: the exit status that the trainer expected


class LogMessage(NamedTuple):
    """A warning or a debug message, for the trainer to log."""

    text: str
    is_debug: bool = False


# The uploader process sends a report with the key of its upload, and None as a heartbeat.
Report = UploadStatus | LogMessage | Exception


def import_wandb(to_share: bool) -> None:
    """Import wandb and check its private parts. Raises WandbUnusable."""
    try:
        from tbshim._wandb import client, compat  # noqa: F401
    except Exception as error:
        spec = PathFinder.find_spec("wandb")
        if spec and spec.submodule_search_locations is None:
            advice = f"{spec.origin} hides the wandb package, so rename it"
            raise WandbUnusable(f"{advice} ({describe_error(error)})") from error
        raise WandbUnusable(describe_error(error)) from error
    compat.check_parts(to_share)
