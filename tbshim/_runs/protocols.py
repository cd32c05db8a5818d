"""The uploader's interfaces: its commands and status, and W&B's client, errors and limits.

`_wandb` implements the protocols with the wandb SDK, and the unit tests implement them in memory.
"""

import enum
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tbshim._base.plain_data import MAX_VALUE_BYTES
from tbshim._base.records import Delivery, Media
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._folder import formats
from tbshim._rows.grouping import Row

PAGE_ROWS = 1000  # the most rows in one answer, as in wandb's own reader
_MAX_ROW_BYTES = 9_000_000  # W&B's limit is about 10 MB, and the source ranges and wandb add to it
_MAX_TABLE_ROWS = 10_000  # wandb truncates a logged table there
_MAX_TABLE_CELLS = 250_000  # wandb checks each cell in Python, which then takes seconds
_NUMBER_BYTES = 32  # the longest float as JSON, with its punctuation
_MEDIA_BYTES = 25_000  # the largest histogram; other media leave only a reference in the row


class TrainerStream(NamedTuple):
    """Where one of the trainer's streams is written."""

    name: str
    log_folder: Path
    # Used after the log folder has been removed, and from the start with `with_tensorboard=False`.
    private_folder: Path
    is_private: bool = False

    @property
    def written_in(self) -> Path:
        return self.private_folder if self.is_private else self.log_folder

    @property
    def writer_file(self) -> Path:
        """The file whose absence shows that the log folder was removed, even if it is back."""
        return formats.writer_file(self.log_folder, self.name)

    @property
    def path(self) -> Path:
        return self.written_in / self.name


class RunHandle(NamedTuple):
    """Lets another process write to a run, through the wandb-core in which the run is open."""

    pickled: bytes  # the Run and its settings
    is_script_run: bool  # the script has started it, and ends it
    may_have_definitions: bool = False  # by calls of `define_metric` that no journal has


@dataclass
class UploadCommand:
    """Everything that the trainer wants of an upload, so a new process needs only the latest one.

    Times are those of `Machine.uptime`, which all processes on a machine share.
    """

    streams: tuple[TrainerStream, ...] = ()  # each has its first records in the folder
    expected_streams: int = 0  # with those whose first records are still being written
    start_at: float = 0  # the script may be about to call `wandb.init`
    must_start_now: bool = False  # the script is waiting for the run
    needs_run: bool = False  # no other process may be the run's leader
    was_started: bool = False  # by the process that had this upload before
    drains: int = 0  # how often the trainer has asked for every row so far to be sent
    url_requests: int = 0  # how often the script has read `url` before the run had started
    # Set when the streams are complete: send all, end the run, and wait until then for W&B.
    end_by: float | None = None
    must_stop: bool = False  # end the run at once; the folder keeps what is left
    # Set once the script has ended its own run: wait until then for W&B to show the last rows.
    confirm_by: float | None = None
    has_script_uploaded_all: bool = False  # its `finish` has not timed out


class UploadPhase(enum.Enum):
    """The phase of an upload. The values are the words that `stats()` uses."""

    CONNECTING = "connecting"
    RUNNING = "running"
    FAILED = "failed"
    CLOSED = "closed"
    DISABLED = "disabled"


@dataclass(frozen=True)
class UploadStatus:
    """Everything that an upload reports to its trainer."""

    state: UploadPhase = UploadPhase.CONNECTING
    url: str | None = None
    run_names: dict[str, Any] = field(default_factory=dict)  # for a later stream to continue it
    deliveries: dict[str, Delivery] = field(default_factory=dict)  # by stream
    drains: int = 0  # how many are done
    # While the run is undecided: the URL of the run that the job will probably continue.
    likely_url: str | None = None
    url_requests: int = 0  # how many have been answered
    has_started: bool = False  # the run has started, here or in its leader
    is_follower: bool = False
    is_starting: bool = True  # it has not tried to reach W&B yet
    progress: int = 0  # grows while it reads the folder, or waits for rows that W&B is to show
    has_delivered: bool = False  # it has ended the run, and only waits for W&B to show the rows
    has_ended: bool = False
    is_run_broken: bool = False  # it has ended because the trainer's Run object no longer works
    awaits_confirmation: bool = False  # of its rows in a run that the script has yet to end
    has_asked_server: bool = False  # for that confirmation
    run_handle: RunHandle | None = None  # of a run that it has started in the trainer's wandb-core
    exit_code: int = 0  # the run's, as last read from the folder


@dataclass(frozen=True)
class UploadPolicy:
    """The options of an uploader, which differ between a live upload and a command."""

    idle_seconds: float  # an open row is sent when it has had no new value for this long
    wait_out_outages: bool = True  # at shutdown too, until the deadline
    takes_over: bool = False  # another uploader may have sent points of the live streams
    default_labels: dict[str, Any] = field(default_factory=dict)  # for a run without a name
    idle_count: int | None = None  # a row count at which this process has seen no upload under way


@dataclass(frozen=True)
class StopSignals:
    """The flags with which any thread tells an uploader to stop. They are never cleared."""

    # Someone is waiting for the end, so errors are no longer retried for ever.
    shutdown: Flag = field(default_factory=Flag)
    # The time for the shutdown has run out, so nothing is retried.
    deadline_passed: Flag = field(default_factory=Flag)
    # Stop reading after the current batch.
    interrupted: Flag = field(default_factory=Flag)


class RunUnreadable(Exception):
    """The server has not said what the run holds."""


class ServerUnreachable(RunUnreadable):
    """The server does not answer; it may later."""


class RateLimited(ServerUnreachable):
    """The server has answered with 429, and asks for a pause."""


class UploadStopped(Exception):
    """Nothing more will reach this run from this uploader, so it does not retry."""


class RunDeleted(UploadStopped):
    """The run was deleted in W&B, so its id cannot be used again."""


class RunCancelled(UploadStopped):
    """The upload was interrupted before it had started the run."""


class WandbUnusable(UploadStopped):
    """wandb cannot be imported, or lacks a part that we need. No message means it is disabled."""

    def warning(self) -> str:
        return f"only event files are written, and tbshim sync can upload them later: {self}"


class RunLiveElsewhere(UploadStopped):
    """The run's trainer is uploading to it from a folder that cannot be reached from here."""


class LeaseLost(UploadStopped):
    """Another process has concluded that this one is dead, and has become the run's leader."""


class FolderGone(UploadStopped):
    """The user has removed the log folder, so nothing is left to upload. The run stays as it is."""


class RunBroken(UploadStopped):
    """The trainer's Run object no longer works. Another uploader may resume the run."""


class UploadRefused(Exception):
    """The server has refused an upload with a status that wandb does not retry."""


class ContentRefused(UploadRefused):
    """The server has refused an upload because of its content, such as one of its rows."""


class StartRefused(Exception):
    """The start of a run has failed, perhaps only for now, or only for a rewind or a fork."""


class LimitExceeded(ValueError):
    """A value is larger than W&B accepts."""


class RejectedValue(NamedTuple):
    """A value that was left out of its row, and why."""

    row: Row
    name: str
    error: Exception


class LogResult(NamedTuple):
    """The values and rows that wandb has not accepted."""

    left_out: list[RejectedValue]
    postponed: list[Row]  # they hold tables, for which wandb needs an answer from the server


class RunPath(NamedTuple):
    """Identifies a run on the server."""

    entity: str | None
    project: str | None
    run_id: str


class TrainerProcess(NamedTuple):
    """The trainer's metadata, for a run's Overview tab."""

    command: list[str]
    host: str | None
    git_commit: str | None


@dataclass(frozen=True)
class RunRequest:
    """Which run to start or resume, and how."""

    run_id: str
    project: str | None
    entity: str | None
    labels: dict[str, Any]  # the name, group, tags, notes and job type to set
    name_if_new: str | None  # for a run without a name, unless W&B turns out to have it already
    config: dict[str, Any]
    resume: str  # allow, must or never, as in wandb
    start_point: dict[str, str]  # `resume_from` or `fork_from`, which replace `resume`
    is_shared: bool  # wandb's mode for a run that several processes write to
    offline_folder: Path  # where an offline run goes, unless the user has chosen a place
    last_media_folder: Path | None  # wandb's, of an earlier start that has not ended cleanly
    unconfirmed_media: dict[str, Path]  # files that may not have been uploaded, by name in the run
    # The script has had a Run object, and may have defined metrics that no journal has.
    has_unknown_definitions: bool
    log_folder: str | None  # to name in a hint; None if no event files are written
    trainer: TrainerProcess | None = None  # if the trainer has not described the run


@dataclass(frozen=True)
class RunInfo:
    """A run, as it was when the client connected to it."""

    project: str | None
    entity: str | None
    name: str | None
    url: str | None
    # The lowest `_step` that wandb accepts. The run may have higher ones: wandb reads a cache.
    next_step: int
    is_resumed: bool  # the server had the run already
    # Identifies this start of the run, if its wandb-core outlives the uploader. All rows that an
    # earlier uploader has given to that wandb-core are in the run, or in flight.
    start_id: str | None = None
    is_shared: bool = False
    is_offline: bool = False
    media_folder: Path | None = None  # where media wait for their upload, if it is online
    script_part: Path | None = None  # wandb's folder, if it is offline and the script holds it


class Connection(Protocol):
    """A started run. A method that raises anything not named here has lost the connection."""

    info: RunInfo

    def pop_error(self) -> str | None:
        """Return the latest error that wandb has had with the server since the last call."""

    def define_axes(self, axes: Mapping[str, str]) -> None:
        """Give series their x-axes, by name, unless the script's definitions cover them.

        An axis for `global_step` itself is the key that replaces it.
        """

    def define_metrics(self, definitions: Mapping[str, Any]) -> None:
        """Repeat the script's `define_metric` calls, given as their arguments by name."""

    def log(self, rows: list[Row]) -> LogResult:
        """Give rows to wandb, each with its source ranges. They arrive later, in this order.

        A value that wandb rejects is left out, and counted in its row's source ranges.
        """

    def update_labels(self, labels: Mapping[str, Any]) -> None:
        """Change the run's name, group, tags, notes or job type.

        wandb also resends the other labels, as this connection knows them. An empty list of tags
        clears nothing.
        """

    def restore_script_config(self, values: Mapping[str, Any]) -> None:
        """Record the script's own config values, and send again those that ours replaced."""

    def send_config(self, values: Mapping[str, Any]) -> None:
        """Send config values, even those that the run seems to have."""

    def upload_file(self, name: str, content: bytes) -> None:
        """Add a file to the run."""

    def write_output(self, text: str) -> None:
        """Add lines to the run's Logs tab."""

    def update_config(self, values: Mapping[str, Any], overwrite: bool) -> None:
        """Set config values; without `overwrite`, only those that the run does not have."""

    def update_summary(self, values: Mapping[str, Any], overwrite: bool) -> None:
        """Set summary values; without `overwrite`, only those that the run does not have."""

    def alert(self, title: str, text: str, level: str) -> None: ...


class Client(Protocol):
    """Starts, checks and ends one W&B run.

    After any exception but UploadStopped, the uploader calls `disconnect` and connects again.
    """

    is_joined: bool  # the run is the script's own, which we add to and never end
    is_open: bool  # there is a run already, so `connect` starts none
    run_handle: RunHandle | None  # of a run that the client has started for the script to use

    @property
    def has_lost_run_object(self) -> bool:
        """Whether a Run that the script holds has ended, so that no other may be started."""

    @property
    def address(self) -> str:
        """The server's URL."""

    def is_disabled(self) -> bool:
        """Return whether wandb's own settings have turned W&B off."""

    def mode(self) -> str:
        """Return online, shared or offline. With no API key, it is offline."""

    def server(self) -> "Server": ...

    def connect(self, request: RunRequest) -> Connection:
        """Start or resume the run. Raises ServerUnreachable, StartRefused or UploadStopped."""

    def lowest_free_step(self) -> int:
        """Return a `_step` above all that others have logged to the run; 0 if nobody else does."""

    def check(self) -> None:
        """Raise UploadRefused or ConnectionError if wandb has silently stopped uploading."""

    def flush(self, exit_code: int) -> None:
        """Wait until wandb has uploaded all rows, and disconnect. Raises as `check` does."""

    def finish(self, exit_code: int, was_preempted: bool) -> None:
        """Wait until wandb has uploaded all rows, and end the run. A joined run is left open."""

    def mark_finished_by_script(self) -> None:
        """Record that the script's `finish` has returned for a joined run, without a timeout."""

    def has_ended_complete(self) -> bool:
        """Return whether the run has been ended, by us or by the script, with every row in it."""

    def disconnect(self, exit_code: int) -> None:
        """Close the connection after a fault. This never raises."""


class Server(Protocol):
    """Reads what a run holds, without starting it. Any thread may call it.

    It shows a row some time after its upload. Every method may raise RunUnreadable.
    """

    @property
    def max_lag(self) -> float:
        """The most seconds from the upload of a row until the server shows it."""

    def count_rows(self, run: RunPath) -> int | None:
        """Return how many rows the run has, or None if there is no such run."""

    def read_state(self, run: RunPath) -> str:
        """Return a run's state in W&B, such as running, finished or failed."""

    def url_of(self, run: RunPath) -> str:
        """Return the address of a run's page."""

    def add_tag(self, run: RunPath, tag: str) -> None:
        """Tag a run, without starting it."""

    def read_page(self, run: RunPath, start: int, stop: int) -> list[dict[str, Any]]:
        """Return the rows of these `_step`s in order; of more than PAGE_ROWS, only a sample."""

    def missing_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
        """Return the files that the run does not have. `names` lists the newest first."""


class CommandAccess(Protocol):
    """Gives a command, which may work on many runs, its clients and its server."""

    project: str | None  # for a run that has none yet
    entity: str | None

    @property
    def server(self) -> Server: ...

    def is_offline(self) -> bool:
        """Return whether runs are written to wandb's files, and not to the server."""

    def client(self, reporter: Reporter) -> Client:
        """Return a client for one run."""


class FittedRow(NamedTuple):
    """The rows to send in place of one row, and the values that fit in none of them."""

    parts: list[Row]
    left_out: list[RejectedValue]


def check_table(shape: tuple[int, ...]) -> None:
    """Raise LimitExceeded if a table of this shape is too large."""
    if shape[0] > _MAX_TABLE_ROWS or math.prod(shape) > _MAX_TABLE_CELLS:
        limit = f"{_MAX_TABLE_ROWS:,} rows and {_MAX_TABLE_CELLS:,} cells"
        raise LimitExceeded(f"a table takes {limit}; this has shape {shape}")


def fit_to_limits(row: Row, axes: Collection[str]) -> FittedRow:
    """Leave out a row's oversized values, and split it if it is still too large.

    wandb would drop the whole row. Every part gets the values named in `axes`, and the last part
    gets the source ranges.
    """
    values = row.values
    sizes = {name: _size(value) for name, value in values.items() if type(value) is not float}
    if sum(map(len, values)) + _NUMBER_BYTES * len(values) + sum(sizes.values()) <= MAX_VALUE_BYTES:
        return FittedRow([row], [])
    x_values = {name: values[name] for name in axes if name in values}
    parts = [Row(row.step, row.walltime, dict(x_values))]
    left_out = []
    room = _MAX_ROW_BYTES
    for name, value in values.items():
        size = len(json.dumps(name)) + _NUMBER_BYTES + sizes.get(name, 0)
        if size > MAX_VALUE_BYTES:
            error = LimitExceeded(f"it is {size:,} bytes, past the 1 MB limit")
            left_out.append(RejectedValue(row, name, error))
            continue
        if size > room:
            parts.append(Row(row.step, row.walltime, dict(x_values)))
            room = _MAX_ROW_BYTES
        parts[-1].values[name] = value
        room -= size
    parts[-1].sources = row.sources
    row.sources.left_out += len(left_out)
    parts[-1].names_with_step = row.names_with_step
    return FittedRow(parts, left_out)


def _size(value: Any) -> int:
    """Return about how many bytes a value adds to a row."""
    if isinstance(value, Media):
        return min(value.size, _MEDIA_BYTES)
    try:
        return len(json.dumps(value, skipkeys=True, default=lambda _: ""))
    except (ValueError, RecursionError):
        return 0  # wandb will refuse it, and that is reported
