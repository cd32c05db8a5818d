"""The two kinds of run that a client uploads to: one that it owns, and one that it has joined."""

import re

import wandb

from tbshim._upload.protocols import ContentRefused, UploadRefused
from tbshim._wandb import compat, sdk

_STATUS = re.compile(r"failed to upload: (4\d\d)")
_STATUSES_FOR_CONTENT = ("400", "413", "415", "422")


class OwnedRun:
    """A run that tbshim started. It ends it, and starts it again after a fault."""

    def __init__(self, run: wandb.Run) -> None:
        self.run = run
        self._log = compat.DebugLog(run.settings.log_internal)
        self.has_finished = False

    def lowest_free_step(self) -> int:
        """Nobody else moves this run's step, so there is no need to ask."""
        return 0

    def check(self) -> None:
        """Raise ConnectionError or UploadRefused if the run needs to be started again."""
        _check_core(self.run)
        _check_uploads(self._log)

    def finish(self, exit_code: int) -> None:
        """Raises as `check` does if rows were lost, and UploadStopped if time runs out."""
        sdk.finish(self.run, exit_code)
        _check_uploads(self._log)
        self.has_finished = True

    def has_ended_whole(self) -> bool:
        return self.has_finished

    def survives_fault(self) -> bool:
        return False


class JoinedRun:
    """A run of the program's. Ending it, or starting it again, would break the program's calls."""

    def __init__(self, run: wandb.Run) -> None:
        self.run = run
        self._log = compat.DebugLog(run.settings.log_internal)
        self.has_finished = False

    def lowest_free_step(self) -> int:
        """A child process of the program may be logging to the run, too."""
        return sdk.next_step(self.run)

    def check(self) -> None:
        """As `OwnedRun.check`."""
        _check_core(self.run)
        _check_uploads(self._log)

    def finish(self, exit_code: int) -> None:
        """Leave the run open. Raises as `check` does if wandb has stopped uploading it."""
        _check_uploads(self._log)

    def has_ended_whole(self) -> bool:
        return self.has_finished and not self._log.fatal_upload_error()

    def survives_fault(self) -> bool:
        return sdk.is_alive(self.run) and not self._log.fatal_upload_error()


def _check_core(run: wandb.Run) -> None:
    if not sdk.is_alive(run):
        raise ConnectionError("wandb's core process is gone")


def _check_uploads(log: compat.DebugLog) -> None:
    if failure := log.fatal_upload_error():
        raise _upload_error(failure)


def _upload_error(failure: str) -> Exception:
    status = _STATUS.search(failure)
    if status is None or status[1] == "401":  # starting the run again tells if the key is at fault
        return ConnectionError(failure)
    if status[1] in _STATUSES_FOR_CONTENT:
        return ContentRefused(failure)
    return UploadRefused(failure)
