"""The two kinds of run that a client uploads to: one that it owns, and one that it has joined."""

import wandb

from tbshim._upload.client import UploadStopped
from tbshim._wandb import compat, sdk


class OwnedRun:
    """A run that tbshim started. It ends it, and starts it again after a fault."""

    def __init__(self, run: wandb.Run) -> None:
        self.run = run
        self._log = compat.DebugLog(run.settings.log_internal)
        self._has_ended_whole = False

    def first_free_step(self) -> int:
        """Return the step from which on the run has none of our rows."""
        return sdk.next_step(self.run)

    def lowest_free_step(self) -> int:
        """Nobody else moves this run's step, so there is no need to ask."""
        return 0

    def has_stopped_uploading(self) -> bool:
        return self._log.fatal_upload_error() is not None

    def check(self) -> None:
        """Raise ConnectionError if the run needs to be started again."""
        _check_core(self.run)
        self._check_uploads()

    def finish(self, exit_code: int) -> None:
        """Raises ConnectionError if rows were lost, and UploadStopped if time runs out."""
        sdk.finish(self.run, exit_code)
        self._check_uploads()
        compat.mark_finished(self.run)
        self._has_ended_whole = True

    def has_ended_whole(self) -> bool:
        return self._has_ended_whole

    def survives_fault(self) -> bool:
        return False

    def _check_uploads(self) -> None:
        if failure := self._log.fatal_upload_error():
            raise ConnectionError(failure)


class JoinedRun:
    """A run of the program's. Ending it, or starting it again, would break the program's calls."""

    def __init__(self, run: wandb.Run, has_our_rows: bool) -> None:
        self.run = run
        self._has_our_rows = has_our_rows
        self._log = compat.DebugLog(run.settings.log_internal)

    def first_free_step(self) -> int:
        """Return the step from which on the run has none of our rows."""
        if self._has_our_rows:
            return sdk.next_step(self.run)
        self._has_our_rows = True
        return compat.starting_step(self.run)  # any later rows are the program's

    def lowest_free_step(self) -> int:
        """A child process of the program may be logging to the run, too."""
        return sdk.next_step(self.run)

    def check(self) -> None:
        """Raise ConnectionError if the core process has died, and the program's calls with it."""
        _check_core(self.run)

    def finish(self, exit_code: int) -> None:
        """Leave the run open. Raises UploadStopped if wandb has stopped uploading it."""
        if failure := self._log.fatal_upload_error():
            raise UploadStopped(failure)

    def has_ended_whole(self) -> bool:
        return compat.has_finished_in_time(self.run) and not self._log.fatal_upload_error()

    def survives_fault(self) -> bool:
        return sdk.is_alive(self.run)


def _check_core(run: wandb.Run) -> None:
    if not sdk.is_alive(run):
        raise ConnectionError("wandb's core process is gone")
