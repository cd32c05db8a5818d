"""The local mirror of a folder in an object store, and its manifest of what the store holds.

No object is ever appended to. A journal is uploaded in numbered parts, each of which replaces the
file from its offset on. A retry thus puts the same bytes under the same name.
"""

import atexit
import contextlib
import fcntl
import functools
import json
import os
import re
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import IO

from tbshim._folder import formats
from tbshim._folder.machine import atomic_write

MANIFEST = ".tbshim-stored"
_PART_NAME = re.compile(r"(?P<file>tbshim-.+)\.\d{8}-(?P<offset>\d+)")
_MUTABLE_SUFFIXES = (".json", ".state", ".lease", ".checkpoint", ".handed", ".exported", ".exit")
_START_TIME = re.compile(r"tfevents\.(?P<seconds>\d{10})\.")

_Digest = tuple[int, ...]  # an object's size and checksum
_buckets_in_use: dict[Path, IO[bytes]] = {}  # with the file on which we hold a shared lock


class Mirror:
    """One folder of a mirror, without its sub-folders. Get it from `mirror_at`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._forget_manifest()

    def stored(self) -> dict[str, _Digest]:
        """Return the objects that the store is known to hold, by name."""
        with self._lock:
            self._read_manifest()
            return dict(self._stored)

    def upload(self, name: str, put: Callable[[Path, bytes], None]) -> None:
        """Bring the store's copy of a file up to date, by calling `put` if that is needed."""
        if upload := self._next_upload(name):
            name, content = upload
            put(self._path / name, content)
            self._append_to_manifest(name, *digest_of(content))

    def save_download(self, name: str, content: bytes) -> None:
        """Put a downloaded object in the mirror."""
        self._path.mkdir(parents=True, exist_ok=True)
        path = self._path / name
        if part := _PART_NAME.fullmatch(name):
            offset = int(part["offset"])
            with (self._path / part["file"]).open("ab") as journal:
                # A journal only grows, so a longer one has lines that have yet to be uploaded.
                if not part["file"].endswith(".journal") or journal.tell() < offset + len(content):
                    journal.truncate(offset)
                    journal.write(content)
        elif path.suffix == ".lease" and self._has_changed_here(path):  # its holder is on this node
            return
        else:
            with atomic_write(path) as file:
                file.write(content)
            if started := _START_TIME.search(name):  # `--since` uses an event file's time
                os.utime(path, (int(started["seconds"]),) * 2)
        self._append_to_manifest(name, *digest_of(content))

    def remove(self, name: str) -> None:
        """Remove the file of an object that has been deleted from the store."""
        self._append_to_manifest(name)
        part = _PART_NAME.fullmatch(name)
        (self._path / (part["file"] if part else name)).unlink(missing_ok=True)

    def remove_if_all_is_stored(self) -> None:
        """Remove the folder's files, unless the store lacks some of their content."""
        paths = [path for path in self._path.iterdir() if path.is_file()]
        stored = self.stored()
        for path in paths:
            if holds_events(path.name) and path.name not in stored:
                return
            if path.suffix == ".journal" and self._next_upload(path.name):
                return
            if path.name == formats.REGISTRY and self._has_changed_here(path):
                return
        for path in sorted(paths, key=lambda path: path.name != MANIFEST):
            path.unlink()

    def _has_changed_here(self, path: Path) -> bool:
        """Return whether a file has been changed since it was uploaded or downloaded."""
        known = self.stored().get(path.name)
        return known is not None and path.exists() and known != digest_of(path.read_bytes())

    def _next_upload(self, name: str) -> tuple[str, bytes] | None:
        """Return the name and content of the object that the store needs for a file, if any."""
        with self._lock, (self._path / name).open("rb") as file:
            self._read_manifest()
            if not name.endswith(".journal"):
                content = file.read()
                return None if self._stored.get(name) == digest_of(content) else (name, content)
            file.seek(offset := self._stored_size(name, file))
            content = file.read()
            return (f"{name}.{len(self._parts[name]):08d}-{offset}", content) if content else None

    def _stored_size(self, name: str, journal: IO[bytes]) -> int:
        """Return the end of the last stored part with which a journal still agrees."""
        replaced_from = float("inf")
        for part, offset in reversed(self._parts[name].items()):
            size = self._stored[part][0]
            journal.seek(offset)
            is_replaced = offset + size > replaced_from
            if not is_replaced and digest_of(journal.read(size)) == self._stored[part]:
                return offset + size
            replaced_from = min(replaced_from, offset)
        return 0

    def _append_to_manifest(self, name: str, *digest: int) -> None:
        """Record that the store holds an object; without a digest, that the object is gone."""
        with (self._path / MANIFEST).open("a") as file:
            file.write(f"\n{json.dumps([name, *digest])}")  # the newline ends a torn line

    def _forget_manifest(self) -> None:
        self._stored: dict[str, _Digest] = {}
        self._parts: dict[str, dict[str, int]] = defaultdict(dict)  # offsets by journal and name
        self._bytes_read = 0
        self._last_line = b""

    def _read_manifest(self) -> None:
        """Read the manifest's new lines, so that an upload costs the same whatever came before."""
        try:
            file = (self._path / MANIFEST).open("rb")
        except FileNotFoundError:
            self._forget_manifest()
            return
        with file:
            file.seek(self._bytes_read - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # the mirror was created again
                self._forget_manifest()
                file.seek(0)
            for line in file:
                with contextlib.suppress(ValueError):
                    self._add_entry(*json.loads(line))
                    self._bytes_read = file.tell()
                    self._last_line = line

    def _add_entry(self, name: str, *digest: int) -> None:
        self._stored.pop(name, None)
        if digest:
            self._stored[name] = digest
        if part := _PART_NAME.fullmatch(name):
            self._parts[part["file"]].pop(name, None)
            if digest:
                self._parts[part["file"]][name] = int(part["offset"])


@functools.lru_cache(maxsize=1024)  # a writer has a folder for each key of `add_scalars`
def mirror_at(path: Path) -> Mirror:
    """Return the mirror object of a folder, which remembers what it has read of the manifest."""
    return Mirror(path)


def use_bucket(bucket: Path) -> None:
    """Keep a bucket's mirror until this process ends. The last process to use it removes it."""
    if bucket not in _buckets_in_use:
        bucket.mkdir(parents=True, exist_ok=True)
        lock = bucket.parents[2] / f"{bucket.parent.name}-{bucket.name}.in-use"
        _buckets_in_use[bucket] = file = lock.open("ab")
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)


def clean_up_mirrors() -> None:
    """Remove the uploaded files from the mirrors that no other process uses. Call it at exit."""
    while _buckets_in_use:
        bucket, file = _buckets_in_use.popitem()
        with file, contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for folder, _, _ in os.walk(bucket, topdown=False):
                if Path(folder, MANIFEST).exists():
                    mirror_at(Path(folder)).remove_if_all_is_stored()
                with contextlib.suppress(OSError):
                    os.rmdir(folder)


def digest_of(content: bytes) -> _Digest:
    return len(content), zlib.crc32(content)


def is_mirrored(name: str) -> bool:
    """Return whether an object belongs in a mirror."""
    return holds_events(name) or may_change(name) or bool(_PART_NAME.fullmatch(name))


def holds_events(name: str) -> bool:
    return "tfevents" in name or (name.startswith("tbshim-") and name.endswith(".events"))


def may_change(name: str) -> bool:
    """Return whether an object is ever replaced under the same name."""
    return name.startswith("tbshim") and name.endswith(_MUTABLE_SUFFIXES)


atexit.register(clean_up_mirrors)  # a writer's exit handler is registered later, and so runs first
os.register_at_fork(after_in_child=mirror_at.cache_clear)
os.register_at_fork(after_in_child=_buckets_in_use.clear)
