"""What a run needs of a writer. `_writer/lifetime/run_binding.py` implements it."""

from typing import Any, NamedTuple, Protocol

from tbshim._base.reporter import Reporter
from tbshim._base.threads.worker import Flag
from tbshim._folder.journal.record_kinds import JournalRecord
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._settings.config import WandBConfig
from tbshim._upload.choose.claim import WriterClaim
from tbshim._upload.orders import OwnStream


class WrittenStream(NamedTuple):
    """A writer's open stream, and the settings in its journal."""

    stream: OwnStream
    settings: StreamSettings


class Continued(NamedTuple):
    """The run that the program's `wandb.init` has just started for a writer."""

    claim: WriterClaim
    config: dict[str, Any]  # the call's, plain
    # Its name and so on, if they and its config wait until it turns out to be the trainer.
    held_back: dict[str, Any] | None


class Writer(Protocol):
    """A writer is bound to a run from its first point for W&B until its stream ends."""

    folder: LogFolder
    config: WandBConfig
    names: dict[str, Any]  # the project, entity, run id and run key that its code asks for
    reporter: Reporter
    has_program_finished_its_run: bool
    last_run_id: str | None  # of the run that it has fed before, and is to continue

    @property
    def named_id(self) -> str | None:
        """The run id in its settings, be it from its code or from a variable."""

    def take_other_id(self, run_id: str) -> None:
        """Name this id from now on, since another folder has the one that it named, and say so."""

    def log_for_program(self, record: JournalRecord) -> None:
        """Queue a record of something that the program did, like a call of the writer."""

    def describe_run(self, record: JournalRecord) -> None:
        """Queue a record that describes the run."""

    def run_for_media(self) -> Any:
        """Return what `writer.run` does. Only the first call waits for it."""

    def is_second_writer(self) -> bool:
        """Return whether a writer on another folder was built first, and has yet to log."""

    def join_run(self) -> None:
        """Find a run now, and not at the first point. This also undoes `step_aside`."""

    def step_aside(self) -> None:
        """Leave the run, but not the stream. Until `join_run`, calls only go to the files."""

    def end_stream_in_its_run(self) -> None:
        """After `step_aside`: give the stream so far to the run that was left."""

    def written_stream(self) -> WrittenStream | None:
        """Wait until the folder has every call so far. Return None if the disk does not answer."""

    def end_with_programs_run(self, exit_code: int) -> None:
        """End the stream, since the program is finishing the run, and wait for its upload."""

    def wait_at_end(self, flag: Flag) -> None:
        """Have the writer's next close, and the program's exit, wait for a flag."""
