"""The cache folders that hold wandb's files for an online run, and their clean-up."""

import contextlib
import math
import os
import secrets
import shutil
from pathlib import Path

from tbshim._base.reporter import Reporter
from tbshim._folder.machine import THIS_MACHINE, Machine
from tbshim._runs.protocols import RunPath, RunUnreadable, Server

# The folders in the user's cache that hold wandb's own files while a run is online.


def new_cache_folder(run_id: str) -> Path:
    """Return a path for one start of a run. If wandb cannot create it, it takes a temporary one."""
    return _root() / f"{run_id}-{secrets.token_hex(4)}"


def remove_cache_folder(path: Path | None) -> None:
    """Remove the cache folder that a path is in. A path outside the cache is left alone."""
    if path and _root() in path.parents:
        shutil.rmtree(_root() / path.relative_to(_root()).parts[0], ignore_errors=True)


def _root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.path.abspath(home), "tbshim")


# Removes wandb's copies of media once the server has them. A quota may count files.

_ASK_SECONDS = 30  # as often as rows are confirmed
_FILES_AT_ONCE = 500  # the server checks no more than one page of files name by name


class MediaCopies:
    """The copies in the `files` folder of one start of a run.

    It is not for a run that the script holds, since its media objects refer to those files.
    """

    def __init__(
        self,
        files: Path,
        run: RunPath,
        server: Server,
        reporter: Reporter,
        machine: Machine = THIS_MACHINE,
    ) -> None:
        self._files = files
        self._run = run
        self._server = server
        self._machine = machine
        self._questions = machine.queue("removing uploaded media", reporter.failure)
        self._last_question = self._questions.put()
        self._asked_at = -math.inf

    def remove_uploaded_if_due(self) -> None:
        """Do it in the background, so that no row waits for the server's answer."""
        now = self._machine.uptime()
        if self._last_question.is_set and now >= self._asked_at + _ASK_SECONDS:
            self._asked_at = now
            self._last_question = self._questions.put(self.remove_uploaded)

    def remove_uploaded(self) -> None:
        """What is in doubt stays, for a later start to upload."""
        with contextlib.suppress(OSError, RunUnreadable):
            paths = [path for path in self._files.glob("media/**/*") if not path.is_dir()]
            for start in range(0, len(paths), _FILES_AT_ONCE):
                page = paths[start : start + _FILES_AT_ONCE]
                names = [str(path.relative_to(self._files)) for path in page]
                for name in set(names).difference(self._server.missing_files(self._run, names)):
                    (self._files / name).unlink(missing_ok=True)
