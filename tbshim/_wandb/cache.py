"""Manages the folders in the user's cache that hold wandb's files for an online run."""

import contextlib
import math
import os
import secrets
import shutil
from pathlib import Path

from tbshim._base.reporter import Reporter
from tbshim._folder.machine import Machine
from tbshim._runs.protocols import RunPath, RunUnreadable, Server

_CLEANUP_SECONDS = 30  # as often as rows are confirmed
_FILES_PER_QUERY = 500  # `missing_files` stops at the first page that is complete


def new_cache_folder(run_id: str) -> Path:
    """Return a path for one start of a run. If wandb cannot create it, it uses a temporary one."""
    return _root() / f"{run_id}-{secrets.token_hex(4)}"


def remove_cache_folder(path: Path | None) -> None:
    """Remove the cache folder that contains a path. A path outside the cache is left alone."""
    if path and _root() in path.parents:
        shutil.rmtree(_root() / path.relative_to(_root()).parts[0], ignore_errors=True)


def _root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.path.abspath(home), "tbshim")


class MediaCopies:
    """Removes wandb's copies of media once the server has them, since a quota may count files."""

    def __init__(
        self, files: Path, run: RunPath, server: Server, reporter: Reporter, machine: Machine
    ) -> None:
        self._files = files
        self._run = run
        self._server = server
        self._machine = machine
        self._queue = machine.queue("removing uploaded media", reporter.failure)
        self._cleanup_done = self._queue.put()
        self._cleaned_at = -math.inf

    def remove_uploaded_if_due(self) -> None:
        """Run `remove_uploaded` now and then, in the background, so that no row waits for it."""
        now = self._machine.uptime()
        if self._cleanup_done.is_set and now >= self._cleaned_at + _CLEANUP_SECONDS:
            self._cleaned_at = now
            self._cleanup_done = self._queue.put(self.remove_uploaded)

    def remove_uploaded(self) -> None:
        """Remove the files that the server has. The others stay, for a later start to upload."""
        with contextlib.suppress(OSError, RunUnreadable):
            paths = [path for path in self._files.glob("media/**/*") if not path.is_dir()]
            for start in range(0, len(paths), _FILES_PER_QUERY):
                page = paths[start : start + _FILES_PER_QUERY]
                names = [str(path.relative_to(self._files)) for path in page]
                for name in set(names).difference(self._server.missing_files(self._run, names)):
                    (self._files / name).unlink(missing_ok=True)
