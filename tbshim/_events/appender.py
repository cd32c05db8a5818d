"""Appends encoded events to their files, and keeps trying while the disk fails."""

from __future__ import annotations

import errno
import os
import time
from dataclasses import dataclass, field
from typing import Any

from tensorboard.compat import tf

from tbshim._base.guard import Reporter
from tbshim._base.records import Finish, Flush, Tally
from tbshim._events.encoder import Chunk

# Retrying cannot mend a folder name that the file system refuses.
_BAD_NAME = (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EEXIST)


def is_remote(log_dir: str) -> bool:
    return "://" in log_dir


@dataclass
class _Unwritten:
    start: int
    data: bytearray = field(default_factory=bytearray)
    points: int = 0


class FileOutput:
    name = "event files"

    def __init__(self, log_dir: str, flush_secs: float, reporter: Reporter) -> None:
        self._open = False
        self.tally = Tally()
        self._log_dir, self._reporter = log_dir, reporter
        self._unwritten: dict[str, _Unwritten] = {}
        self._failing = False
        self._backlog = 0, 0
        self._remote_files: dict[str, Any] = {}
        # An object store may upload the whole file again at each write.
        self._interval = flush_secs if is_remote(log_dir) else 0
        self._next_write = 0.0

    @property
    def state(self) -> str:
        return "retrying" if self._failing else "running" if self._open else "closed"

    def backlog(self) -> tuple[int, int]:
        return self._backlog

    def is_busy(self) -> bool:
        return self.state != "closed"

    def write(self, items: list[Chunk | Flush | Finish]) -> None:
        for item in items:
            if isinstance(item, Chunk):
                self._open = True
                unwritten = self._unwritten.setdefault(item.file, _Unwritten(item.start))
                unwritten.data += item.data
                unwritten.points += item.points
                continue
            self._write_all()
            if isinstance(item, Finish):
                self._open = False
            item.done.set()
        if self._unwritten and time.monotonic() >= self._next_write:
            self._write_all()
        held = self._unwritten.values()
        self._backlog = sum(file.points for file in held), sum(len(file.data) for file in held)

    def _write_all(self) -> None:
        for file, unwritten in list(self._unwritten.items()):
            try:
                self._append(os.path.join(self._log_dir, file), unwritten)
                self.tally.delivered += unwritten.points
            except Exception as error:
                folder = os.path.join(self._log_dir, os.path.dirname(file))
                bad_name = isinstance(error, ValueError) or getattr(error, "errno", 0) in _BAD_NAME
                if not bad_name:
                    self._reporter.failure(f"cannot write events in {folder}; retrying", error)
                    continue
                self._reporter.failure(f"cannot write events in {folder}", error)
                self.tally.lost += unwritten.points
            del self._unwritten[file]
        self._failing = bool(self._unwritten)
        self._next_write = time.monotonic() + self._interval

    def _append(self, path: str, unwritten: _Unwritten) -> None:
        if is_remote(path):
            if path not in self._remote_files:
                tf.io.gfile.makedirs(os.path.dirname(path))
                self._remote_files[path] = tf.io.gfile.GFile(path, "wb")
            self._remote_files[path].write(bytes(unwritten.data))
            self._remote_files[path].flush()
            return
        if unwritten.start == 0:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            # A failed write may have left part of a record: carry on from its last byte.
            file.write(unwritten.data[max(0, file.tell() - unwritten.start) :])
