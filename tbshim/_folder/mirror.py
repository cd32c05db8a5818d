"""The local mirror of a folder in an object store, and its manifest of what the store holds.

No object is ever appended to. A journal goes up in numbered parts, each of which
replaces the file from its offset on. A retry thus puts the same bytes under the same name.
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
from pathlib import Path
from typing import IO, NamedTuple

from tbshim._folder import formats
from tbshim._folder.machine import atomic_write

MANIFEST = ".tbshim-stored"
_PART_NAME = re.compile(r"(?P<file>tbshim-.+)\.\d{8}-(?P<offset>\d+)")
_REPLACED_WHOLE = (".json", ".state", ".lease", ".checkpoint", ".handed", ".exported", ".exit")
_START_TIME = re.compile(r"tfevents\.(?P<seconds>\d{10})\.")


_buckets_in_use: dict[Path, IO[bytes]] = {}


class Digest(NamedTuple):
    """Tells one content of an object from another."""

    size: int
    checksum: int

    @classmethod
    def of(cls, content: bytes) -> "Digest":
        return cls(len(content), zlib.crc32(content))


class StoreObject(NamedTuple):
    """An object's name within its folder, and its bytes."""

    name: str
    content: bytes


class _Part(NamedTuple):
    """A stored part of a journal."""

    offset: int
    digest: Digest


class Mirror:
    """One folder of a mirror, without its sub-folders. Get it from `mirror_at`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._forget_manifest()

    def stored(self) -> dict[str, Digest]:
        """Return the objects that the store is known to hold, by name."""
        with self._lock:
            self._read_manifest()
            return dict(self._stored)

    def next_upload(self, name: str) -> StoreObject | None:
        """Return the object that brings the store's copy of a file up to date, if it needs one."""
        with self._lock:
            self._read_manifest()
            if name.endswith(".journal"):
                return self._next_part(name)
            content = (self._path / name).read_bytes()
            if self._stored.get(name) == Digest.of(content):
                return None
            return StoreObject(name, content)

    def mark_stored(self, stored: StoreObject) -> None:
        """Record that the store holds an object."""
        self._append_to_manifest([stored.name, *Digest.of(stored.content)])

    def take_download(self, stored: StoreObject) -> None:
        """Put a downloaded object in the mirror."""
        self._path.mkdir(parents=True, exist_ok=True)
        path = self._path / stored.name
        if part := _PART_NAME.fullmatch(stored.name):
            self._take_part(self._path / part["file"], int(part["offset"]), stored.content)
        elif path.suffix == ".lease" and self._has_changed_here(path):  # its holder is on this node
            return
        else:
            with atomic_write(path) as file:
                file.write(stored.content)
                file.flush()
                if modified := _modification_time(stored):
                    os.utime(file.fileno(), (modified, modified))
        self.mark_stored(stored)

    def remove(self, name: str) -> None:
        """Remove the file of an object that has been deleted from the store."""
        self._append_to_manifest([name])
        if part := _PART_NAME.fullmatch(name):
            name = part["file"]
        (self._path / name).unlink(missing_ok=True)

    def remove_if_all_is_stored(self) -> None:
        """Remove the folder's files, unless the store lacks some of what they say."""
        paths = [path for path in self._path.iterdir() if path.is_file()]
        for path in paths:
            if holds_events(path.name) and path.name not in self.stored():
                return
            if path.suffix == ".journal" and self.next_upload(path.name):
                return
            if path.name == formats.REGISTRY and self._has_changed_here(path):
                return
        for path in sorted(paths, key=lambda path: path.name != MANIFEST):
            path.unlink()

    def _has_changed_here(self, path: Path) -> bool:
        """Return whether a file has been changed since it was uploaded or downloaded."""
        known = self.stored().get(path.name)
        return known is not None and path.exists() and known != Digest.of(path.read_bytes())

    def _next_part(self, name: str) -> StoreObject | None:
        """The new part starts after the last one that the file still agrees with."""
        parts = self._parts[name]
        offset = 0
        with (self._path / name).open("rb") as file:
            replaced_from = float("inf")
            for part in reversed(parts.values()):
                end = part.offset + part.digest.size
                file.seek(part.offset)
                if end <= replaced_from and Digest.of(file.read(part.digest.size)) == part.digest:
                    offset = end
                    break
                replaced_from = min(replaced_from, part.offset)
            file.seek(offset)
            content = file.read()
        if not content:
            return None
        return StoreObject(f"{name}.{len(parts):08d}-{offset}", content)

    def _take_part(self, path: Path, offset: int, content: bytes) -> None:
        with path.open("ab") as file:
            # A journal only grows, so a longer one has lines that have yet to be uploaded.
            if path.suffix != ".journal" or file.tell() < offset + len(content):
                file.truncate(offset)
                file.write(content)

    def _append_to_manifest(self, entry: list[str | int]) -> None:
        with (self._path / MANIFEST).open("a") as file:
            file.write(f"\n{json.dumps(entry)}")  # the newline ends a torn line

    def _forget_manifest(self) -> None:
        self._stored: dict[str, Digest] = {}
        self._parts: dict[str, dict[str, _Part]] = defaultdict(dict)  # by file, then by name
        self._bytes_read = 0
        self._last_line = b""

    def _read_manifest(self) -> None:
        """Read only the new lines, so that an upload costs the same however many came before."""
        try:
            file = (self._path / MANIFEST).open("rb")
        except FileNotFoundError:
            self._forget_manifest()
            return
        with file:
            file.seek(self._bytes_read - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:  # the mirror was made anew
                self._forget_manifest()
                file.seek(0)
            for line in file:
                with contextlib.suppress(ValueError):
                    self._take_entry(json.loads(line))
                    self._bytes_read = file.tell()
                    self._last_line = line

    def _take_entry(self, entry: list[str | int]) -> None:
        name, *digest = entry
        name = str(name)
        part = _PART_NAME.fullmatch(name)
        self._stored.pop(name, None)
        if part:
            self._parts[part["file"]].pop(name, None)
        if digest:
            self._stored[name] = Digest(*map(int, digest))
        if digest and part:
            self._parts[part["file"]][name] = _Part(int(part["offset"]), self._stored[name])


@functools.lru_cache(maxsize=1024)  # a writer has a folder for each key of `add_scalars`
def mirror_at(path: Path) -> Mirror:
    """Return the mirror object of a folder, which remembers what it has read of the manifest."""
    return Mirror(path)


def use_bucket(bucket: Path) -> None:
    """Keep a bucket's mirror until this process ends. The last process to use it clears it away."""
    if bucket not in _buckets_in_use:
        bucket.mkdir(parents=True, exist_ok=True)
        lock = bucket.parents[2] / f"{bucket.parent.name}-{bucket.name}.in-use"
        _buckets_in_use[bucket] = file = lock.open("ab")
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_SH)


def clean_up_mirrors() -> None:
    """At exit: remove all that the stores have from the mirrors that no other process uses."""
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


def is_mirrored(name: str) -> bool:
    """Return whether an object is one that a mirror holds."""
    return holds_events(name) or may_change(name) or bool(_PART_NAME.fullmatch(name))


def holds_events(name: str) -> bool:
    return "tfevents" in name or (name.startswith("tbshim-") and name.endswith(".events"))


def may_change(name: str) -> bool:
    """Return whether an object is ever replaced under the same name."""
    return name.startswith("tbshim") and name.endswith(_REPLACED_WHOLE)


def _modification_time(stored: StoreObject) -> float | None:
    """An event file's time is what `--since` goes by.

    Up to format 4, a lease's was its heartbeat.
    """
    if stored.name.endswith(".lease") and stored.content.startswith(b'{"host"'):
        return float(json.loads(stored.content)["time"])
    if started := _START_TIME.search(stored.name):
        return int(started["seconds"])
    return None


atexit.register(clean_up_mirrors)  # a writer's exit handler is registered later, and so runs first
os.register_at_fork(after_in_child=mirror_at.cache_clear)
os.register_at_fork(after_in_child=_buckets_in_use.clear)
