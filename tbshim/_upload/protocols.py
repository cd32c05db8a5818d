"""What the uploader asks of W&B, and how that can fail.

`_wandb/client.py` implements this with the wandb SDK, and the unit tests implement it in memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tbshim._base.reporter import Reporter
from tbshim._upload.orders import RunHandle
from tbshim._upload.rows.grouping import Row

PAGE_ROWS = 1000  # the most rows in one answer, as in wandb's own reader


class RunUnreadable(Exception):
    """What the run holds cannot be read back."""


class ServerUnreachable(RunUnreadable):
    """The server does not answer; it may later."""


class RateLimited(ServerUnreachable):
    """The server has answered with 429, and asks for a pause."""


class UploadStopped(Exception):
    """Nothing more will reach this run from this uploader, so it does not retry."""


class RunDeleted(UploadStopped):
    """The server no longer takes this run id."""


class RunCancelled(UploadStopped):
    """The upload was interrupted before it had started the run."""


class WandbUnusable(UploadStopped):
    """wandb cannot be imported, or lacks a part that we need. With no message, it is disabled."""

    def line(self) -> str:
        return f"only event files are written, and tbshim sync can upload them later: {self}"


class RunLiveElsewhere(UploadStopped):
    """The run's trainer is uploading to it from a folder that cannot be reached from here."""


class LeaseLost(UploadStopped):
    """Another process has taken this one for dead, and the run from it."""


class FolderGone(UploadStopped):
    """Its user has removed the log folder, so nothing is left to upload. The run stays as it is."""


class RunBroken(UploadStopped):
    """The trainer's Run object no longer works. Another uploader may resume the run."""


class UploadRefused(Exception):
    """The server has refused an upload with a status that wandb does not retry."""


class ContentRefused(UploadRefused):
    """The same, with a status that blames what the upload held, such as one of its rows."""


class StartRefused(Exception):
    """The server has answered the start of a run with an error that may pass, or that
    may be about the rewind or the fork that was asked for.
    """


class LeftOut(NamedTuple):
    """A value that was left out of its row, and why."""

    row: Row
    name: str
    error: Exception


class Logged(NamedTuple):
    """What wandb has not taken of some rows."""

    left_out: list[LeftOut]
    put_off: list[Row]  # they hold tables, for which wandb needs an answer from the server


class RunPath(NamedTuple):
    """Names a run to the server."""

    entity: str | None
    project: str | None
    run_id: str


class TrainerProcess(NamedTuple):
    """What a run's Overview tab says of the process that trained it."""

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
    start_point: dict[str, str]  # `resume_from` or `fork_from`, which take the place of `resume`
    is_shared: bool  # wandb's mode for a run that several processes write to
    offline_folder: Path  # where an offline run goes, unless the user has chosen a place
    last_media_folder: Path | None  # wandb's, of an earlier start that has not ended cleanly
    unconfirmed_media: dict[str, Path]  # files that may not have been uploaded, by name in the run
    # The program has held the run, and may have defined metrics that no journal has.
    has_unknown_definitions: bool
    log_folder: str | None  # to name in a hint; None if no event files are written
    trainer: TrainerProcess | None = None  # if no process of the trainer's has described the run


@dataclass(frozen=True)
class RunInfo:
    """A run, as it was when the client connected to it."""

    project: str | None
    entity: str | None
    name: str | None
    url: str | None
    # The lowest `_step` that wandb takes. The run may have higher ones: wandb goes by a cache.
    next_step: int
    is_resumed: bool  # the server had the run already
    # Names this start of the run, if its wandb-core outlives the uploader. All rows that an earlier
    # uploader has handed to it are in the run, or on their way.
    start_id: str | None = None
    is_shared: bool = False
    is_offline: bool = False
    media_folder: Path | None = None  # where media wait for their upload, if it is online
    programs_part: Path | None = None  # wandb's folder, if it is offline and the program holds it


class Connection(Protocol):
    """A started run. A method that raises anything not named here has lost the connection."""

    @property
    def info(self) -> RunInfo: ...

    def take_error(self) -> str | None:
        """Return the latest error that wandb has had with the server since the last call."""

    def define_axes(self, axes: Mapping[str, str]) -> None:
        """Give series their x-axes, by name, unless the program's definitions cover them."""

    def define_metrics(self, definitions: Mapping[str, Any]) -> None:
        """Repeat the program's `define_metric` calls: their arguments, by name."""

    def log(self, rows: list[Row]) -> Logged:
        """Hand rows to wandb, each with its stamp. They arrive later, in this order.

        A value that wandb cannot take is left out, and counted in its row's stamp.
        """

    def update_labels(self, labels: Mapping[str, Any]) -> None:
        """Change the run's name, group, tags, notes or job type."""

    def note_programs_config(self, values: Mapping[str, Any]) -> None:
        """Take in the program's own values, and undo any of ours that has replaced one."""

    def send_config(self, values: Mapping[str, Any]) -> None:
        """Send config values, whatever the run is thought to have."""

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
    """Our side of W&B, for one run.

    After any exception but UploadStopped, the uploader calls `disconnect` and connects again.
    """

    @property
    def is_joined(self) -> bool:
        """Whether the run is the program's own, which we add to and never end."""

    @property
    def is_open(self) -> bool:
        """Whether there is a run already, so that `connect` starts none."""

    @property
    def is_spent(self) -> bool:
        """Whether it has lost a Run object that the program holds, and so may not start another."""

    @property
    def run_handle(self) -> RunHandle | None:
        """The handle of a run that it has started for the program to use."""

    @property
    def address(self) -> str:
        """The server's URL."""

    def is_disabled(self) -> bool:
        """Return whether wandb's own settings have turned W&B off."""

    def mode(self) -> str:
        """Return online, shared or offline. With no API key, it is offline."""

    def server(self) -> "Server":
        """Return the server."""

    def connect(self, request: RunRequest) -> Connection:
        """Start or resume the run. Raises ServerUnreachable, StartRefused or UploadStopped."""

    def lowest_free_step(self) -> int:
        """Return a `_step` above all that others have logged to the run; 0 if nobody else does."""

    def check(self) -> None:
        """Raise if uploads have stopped without any call having failed: UploadRefused, if so."""

    def flush(self, exit_code: int) -> None:
        """Wait until wandb has uploaded all rows, and disconnect. Raises as `check` does."""

    def finish(self, exit_code: int, was_preempted: bool) -> None:
        """Wait until wandb has uploaded all rows, and end the run. A joined run is left open."""

    def note_finished_by_program(self) -> None:
        """Take in that the program's `finish` has returned for a joined run, without a timeout."""

    def has_ended_whole(self) -> bool:
        """Return whether the run has been ended, by us or by the program, with every row in it."""

    def disconnect(self, exit_code: int) -> None:
        """Give up the connection after a fault. This never raises."""


class Server(Protocol):
    """Says what a run holds, without starting it. Any thread may call it.

    It shows a row some time after its upload. Every method may raise RunUnreadable.
    """

    @property
    def max_lag(self) -> float:
        """The most seconds that this is taken to last."""

    def count_rows(self, run: RunPath) -> int | None:
        """Return how many rows the run has, or None if there is no such run."""

    def read_state(self, run: RunPath) -> str:
        """Return W&B's word for how a run stands, such as running, finished or failed."""

    def url_of(self, run: RunPath) -> str:
        """Return the address of a run's page."""

    def add_tag(self, run: RunPath, tag: str) -> None:
        """Tag a run, without starting it."""

    def read_page(self, run: RunPath, start: int, stop: int) -> list[dict[str, Any]]:
        """Return the rows of these `_step`s in order; of more than PAGE_ROWS, only a sample."""

    def lacking_files(self, run: RunPath, names: Sequence[str]) -> list[str]:
        """Return those of these files, given newest first, that the run does not have."""


class Access(Protocol):
    """How a process that works on many runs reaches W&B."""

    project: str | None  # for a run that has none yet
    entity: str | None

    @property
    def server(self) -> Server: ...

    def is_offline(self) -> bool:
        """Return whether runs are written to wandb's files, and not to the server."""

    def client(self, reporter: Reporter) -> Client:
        """Return a client for one run."""
