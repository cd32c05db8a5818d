"""What a trainer tells an upload, and what it hears back. Both may cross to the side process.

Each says how things stand, and not what has changed. So a new side process needs only the latest.
"""

import enum
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base.counts import Delivery
from tbshim._folder.storage import formats


class OwnStream(NamedTuple):
    """A stream of the trainer's."""

    name: str
    log_folder: Path
    # It takes what the log folder cannot, since that is gone; with `with_tensorboard=False`, all.
    private_folder: Path
    is_private: bool = False

    @property
    def written_in(self) -> Path:
        return self.private_folder if self.is_private else self.log_folder

    @property
    def writers_file(self) -> Path:
        """If this is missing, the log folder has been removed, whatever is in its place."""
        return formats.writers_file(self.log_folder, self.name)

    @property
    def path(self) -> Path:
        return self.written_in / self.name


class RunHandle(NamedTuple):
    """Lets another process write to a run, through the wandb-core in which that is open."""

    pickled: bytes  # the Run and its settings
    is_programs: bool  # the program has started it, and ends it
    may_have_definitions: bool = False  # by calls of `define_metric` that no journal has


@dataclass(frozen=True)
class Order:
    """What the trainer wants. Its times are by `Machine.uptime`, which a host's processes share."""

    streams: tuple[OwnStream, ...] = ()  # each has its first records in the folder
    start_at: float = 0  # the program may be about to call `wandb.init`
    is_hurried: bool = False  # the program is waiting for the run
    needs_run: bool = False  # no other process may be its uploader
    was_started: bool = False  # by the process that had this upload before
    drains: int = 0  # how often it has asked for every row so far to be sent
    url_requests: int = 0  # how often it has read `url` before the run had started
    # Set once the streams are whole: send all, end the run, and wait until then for W&B to show it.
    end_by: float | None = None
    must_stop: bool = False  # let go of the run at once; the folder keeps what is left
    # Set once the program has ended its own run: wait until then for W&B to show the last rows.
    confirm_by: float | None = None
    has_program_uploaded_all: bool = False  # its `finish` has not timed out


class UploadState(enum.Enum):
    """How an upload stands. The values are the words that `stats()` uses."""

    CONNECTING = "connecting"
    RUNNING = "running"
    FAILED = "failed"
    CLOSED = "closed"
    DISABLED = "disabled"


@dataclass(frozen=True)
class Status:
    """How an upload stands."""

    state: UploadState = UploadState.CONNECTING
    url: str | None = None
    run_names: dict[str, Any] = field(default_factory=dict)  # for a later stream to continue it
    deliveries: dict[str, Delivery] = field(default_factory=dict)  # by stream
    drains: int = 0  # how many are done
    # While the run is undecided: the page of the one that the job may continue, as of that request.
    likely_url: str | None = None
    url_requests: int = 0
    has_started: bool = False  # the run has, here or in the process that holds it
    is_guest: bool = False
    is_starting: bool = True  # it has not tried to reach W&B yet
    progress: int = 0  # grows while it reads the folder, or waits for rows that W&B is to show
    has_delivered: bool = False  # it has ended the run, and only waits for W&B to show the rows
    has_ended: bool = False
    is_run_broken: bool = False  # it has ended since the trainer's Run object no longer works
    awaits_confirmation: bool = False  # of its rows in a run that the program has yet to end
    has_asked_server: bool = False  # for that confirmation
    run_handle: RunHandle | None = None  # of a run that it has started in the trainer's wandb-core
    exit_code: int = 0  # the run's, as of the last look at the folder
