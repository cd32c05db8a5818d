"""Writes a run's notes in the background, so that a disk which fails or hangs does not stop W&B."""

import math
import threading
from collections.abc import Callable, Collection
from pathlib import Path

from tbshim._base.reporter import Reporter, report_background_error
from tbshim._base.threads.worker import Flag
from tbshim._folder import state
from tbshim._folder.storage import formats
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._folder.storage.record_file import RecordFile

# A write takes milliseconds. A disk that needs this long is hanging, and W&B goes on without it.
_WRITE_SECONDS = 2
# Each upload to an object store is a request, which costs money.
_UPLOAD_INTERVAL_SECONDS = 60
# Long enough for a store's client to finish its own retries.
_LAST_UPLOAD_SECONDS = 60


class NoteWriter:
    """Writes files in the order of the calls. Of several contents, only the last is kept.

    Any thread may call it. A write that fails is tried again with the next. Nothing is written
    once the run's lease `is_lost`. Those of `own_notes` go to `writers_file`, and others to the
    folder's shared records.
    """

    def __init__(
        self,
        folder: LogFolder,
        writers_file: Path,
        own_notes: Collection[Path],
        is_lost: Callable[[], bool],
        reporter: Reporter,
    ) -> None:
        self._own_file = RecordFile(writers_file, folder.machine)
        self._own_notes = own_notes
        self._is_lost = is_lost
        self._folder = folder
        self._reporter = reporter
        self._lock = threading.Lock()
        self._unwritten: dict[Path, tuple[bytes, bool]] = {}
        self._writes = folder.machine.queue("the run's notes", reporter.failure)
        self._uploads = folder.machine.queue(
            "the upload of the run's notes", report_background_error
        )
        self._last_write = self._writes.put()
        self._is_hanging = False
        self._is_closed = False
        self._uploaded_at = -math.inf

    def put(self, path: Path, content: bytes, is_durable: bool = False) -> None:
        """Queue a write, without waiting."""
        with self._lock:
            if self._is_closed:
                return
            self._unwritten.pop(path, None)
            self._unwritten[path] = (content, is_durable)
        self._last_write = self._writes.put(self._write)

    def wait(self) -> None:
        """Wait for the writes so far. While the disk hangs, only the first call waits."""
        if not self._is_hanging:
            self._is_hanging = not self._last_write.wait(_WRITE_SECONDS)

    def publish(self) -> Flag:
        """Let other nodes see the files now. The flag is set once they can, or that has failed."""
        self._uploaded_at = self._folder.machine.uptime()
        paths = [self._own_file.path, self._folder.path / formats.STATE]
        return self._uploads.put(lambda: self._folder.upload(paths))

    def close(self) -> None:
        """Take no more writes, and wait for the last ones."""
        with self._lock:
            self._is_closed = True
        if self._writes.put(self._write).wait(_WRITE_SECONDS):
            self.publish().wait(_LAST_UPLOAD_SECONDS)

    def _write(self) -> None:
        if self._is_lost():
            return
        with self._lock:
            unwritten = dict(self._unwritten)
        try:
            own = {path.name: write for path, write in unwritten.items() if path in self._own_notes}
            if own:
                is_durable = any(durable for _, durable in own.values())
                self._own_file.write(
                    {name: content for name, (content, _) in own.items()}, is_durable
                )
            if self._own_file.path.exists():  # else it is another folder, with the same path
                shared = {
                    path: content
                    for path, (content, _) in unwritten.items()
                    if path.name not in own
                }
                state.write(shared, self._folder.machine)
            with self._lock:
                for path, write in unwritten.items():
                    if self._unwritten.get(path) is write:
                        del self._unwritten[path]
        except FileNotFoundError:
            pass  # its user has removed the folder
        except OSError as error:
            self._reporter.failure("cannot record which rows were sent; retrying", error)
        self._is_hanging = False
        if self._folder.machine.uptime() > self._uploaded_at + _UPLOAD_INTERVAL_SECONDS:
            self.publish()
