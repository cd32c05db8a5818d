"""A log folder, on a file system or in an object store."""

import concurrent.futures
import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tbshim._base.records import FileCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._folder import formats, mirror
from tbshim._folder.machine import THIS_MACHINE, DiskQueue, Machine
from tbshim._folder.mirror import Digest, StoreObject, mirror_at

# A log folder on a file system.
#
# All of tbshim reads and writes local files. What differs for a folder in an object store is behind
# the methods of this class, which `StoreFolder` overrides. `locations.open_folder` picks the class.


class StoreError(OSError):
    """An object store did not do what was asked; it may later."""


class NoAccess(StoreError):
    """The same, where trying again soon will not help."""


class Publisher(Protocol):
    """Takes what a writer has appended to local files to where readers look for it."""

    @property
    def is_failing(self) -> bool: ...

    def add(self, path: Path, points: int) -> None:
        """Note that so many points have been appended to a file."""

    def seconds_until_due(self) -> float | None:
        """Return how soon `publish` should be called, or None if there is nothing to publish."""

    def publish(self, done: Flag) -> bool:
        """Start to publish all that was added, and set `done` afterwards.

        Returns whether those event files are now final, so that later events need new ones.
        """


class LogFolder:
    """A folder that readers see directly, so there is nothing to upload or download."""

    # How often a lease is touched. Five missed beats make a holder dead, and a restart waits.
    heartbeat_seconds: float = 2
    # How often to look whether another process has finished with the folder.
    poll_seconds: float = 0.25
    # Whether one process can upload what others write here, as they write it.
    can_be_shared = True

    def __init__(self, path: Path, machine: Machine = THIS_MACHINE) -> None:
        self.path = path
        self.machine = machine

    def __str__(self) -> str:
        """The folder as its user knows it: a path or a URL."""
        return str(self.path)

    @property
    def url(self) -> str:
        return f"file://{self.path}"

    def location(self) -> str:
        """Return the one name that the folder has, through whatever link it was reached."""
        return os.path.realpath(self.path)

    def is_distinct_from(self, other: "LogFolder") -> bool:
        """Return whether another location is another folder of the same kind. May raise OSError."""
        # By the inode alone: one file system may be mounted in two places.
        return type(other) is type(self) and other.path.stat().st_ino != self.path.stat().st_ino

    def publisher(self, counts: FileCounts, interval: float, reporter: Reporter) -> Publisher:
        """Return a publisher for one writer. It counts points as sent once readers can see them."""
        return _LocalPublisher(counts)

    def prepare(self) -> None:
        """Call it before the first write of a process. Raises OSError."""

    def download(self) -> None:
        """Bring the local files, here and below, up to date. Raises StoreError."""

    def upload(self, paths: Iterable[Path]) -> None:
        """Make readers see these files, in this order. Raises StoreError."""

    def not_uploaded(self) -> list[Path]:
        """Return the journals and event files, here and below, that readers may not have whole."""
        return []

    def delete(self, path: Path) -> None:
        """Remove a file, for readers too. Raises OSError."""
        path.unlink(missing_ok=True)

    def read(self, name: str) -> bytes | None:
        """Return a file as readers see it now, or None if there is none. Raises OSError."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None


class _LocalPublisher:
    """What has been appended is published already."""

    is_failing = False

    def __init__(self, counts: FileCounts) -> None:
        self._counts = counts

    def add(self, path: Path, points: int) -> None:
        self._counts.published += points

    def seconds_until_due(self) -> float | None:
        return None

    def publish(self, done: Flag) -> bool:
        done.set()
        return False


# A log folder in an object store, reached through fsspec and worked on in a local mirror.

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Enough to hide a store's latency, and few enough event files to hold in memory.
_DOWNLOADS_AT_ONCE = 16
# The store's own client has retried already, so there is no hurry.
_RETRY_SECONDS = 2
_LOGIN_ERROR = re.compile("Credential|Token|Profile|Refresh")


class StoreFolder(LogFolder):
    """See `LogFolder`. `path` is the mirror."""

    # Each beat and each look is a request, which costs money.
    heartbeat_seconds = 5
    poll_seconds = 2
    can_be_shared = False  # each node sees only its own mirror

    def __init__(self, path: Path, url: str, machine: Machine) -> None:
        super().__init__(path, machine)
        self._url = url
        below_bucket = url.partition("://")[2].count("/")
        self._bucket = path.parents[below_bucket - 1] if below_bucket else path  # its mirror

    def __str__(self) -> str:
        return self._url

    @property
    def url(self) -> str:
        return self._url

    def location(self) -> str:
        return self._url

    def is_distinct_from(self, other: LogFolder) -> bool:
        return isinstance(other, StoreFolder) and other.url != self.url

    def publisher(self, counts: FileCounts, interval: float, reporter: Reporter) -> Publisher:
        return _StorePublisher(self, counts, interval, reporter)

    def download(self) -> None:
        """Files that have yet to be uploaded from the mirror are kept."""
        self.prepare()
        known = {path.parent: mirror_at(path.parent).stored() for path in self._manifests()}
        listed = self._list()
        for folder, stored in known.items():
            for name in stored:
                if folder / name not in listed:
                    mirror_at(folder).remove(name)
        wanted = [
            path
            for path in sorted(listed)
            if mirror.may_change(path.name) or path.name not in known.get(path.parent, ())
        ]
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            for start in range(0, len(wanted), _DOWNLOADS_AT_ONCE):
                paths = wanted[start : start + _DOWNLOADS_AT_ONCE]
                for path, content in zip(paths, pool.map(self._get, paths), strict=True):
                    if content and known.get(path.parent, {}).get(path.name) != Digest.of(content):
                        mirror_at(path.parent).take_download(StoreObject(path.name, content))

    def prepare(self) -> None:
        mirror.use_bucket(self._bucket)

    def upload(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.exists, paths):
            if upload := mirror_at(path.parent).next_upload(path.name):
                self._put(path.with_name(upload.name), upload.content)
                mirror_at(path.parent).mark_stored(upload)

    def not_uploaded(self) -> list[Path]:
        paths = sorted(self.path.glob(formats.JOURNALS))
        for folder, _, names in os.walk(self.path):
            stored = mirror_at(Path(folder)).stored()
            new = sorted(name for name in names if mirror.holds_events(name) and name not in stored)
            paths += [Path(folder, name) for name in new]
        return paths

    def read(self, name: str) -> bytes | None:
        return self._get(self.path / name)

    def delete(self, path: Path) -> None:
        super().delete(path)
        with self._store(path) as (store, key), contextlib.suppress(FileNotFoundError):
            store.rm_file(key)

    def _manifests(self) -> Iterator[Path]:
        return self.path.rglob(mirror.MANIFEST)

    def _list(self) -> set[Path]:
        """Return our objects in the store, as the paths that they have in the mirror."""
        with self._store(self.path) as (store, prefix):
            store.invalidate_cache()
            keys = [Path(key[len(prefix) :].lstrip("/")) for key in store.find(prefix)]
        return {self.path / k for k in keys if mirror.is_mirrored(k.name) and ".." not in k.parts}

    def _get(self, path: Path) -> bytes | None:
        with self._store(path) as (store, key), contextlib.suppress(FileNotFoundError):
            return bytes(store.cat_file(key))
        return None

    def _put(self, path: Path, content: bytes) -> None:
        with self._store(path) as (store, key):
            if "gs" in store.protocol and content.endswith(b"\r"):
                # gcsfs follows a small upload with a bare "\n", so a server may take our last byte
                # for part of the boundary. An upload in chunks has no boundary.
                store.pipe_file(key, content, chunksize=len(content))
            else:
                store.pipe_file(key, content)

    @contextlib.contextmanager
    def _store(self, path: Path) -> Iterator[tuple[Any, str]]:
        """Yield fsspec's file system and the key for a path. Any error becomes a StoreError."""
        url = self._url + str(path).removeprefix(str(self.path))
        try:
            import fsspec

            yield fsspec.core.url_to_fs(url)
        except ImportError as error:
            scheme = url.partition(":")[0]
            needed = str(error)
            if extra := _EXTRAS.get(scheme):
                needed = f"tbshim's {extra} extra: pip install '.[{extra}]'"
            raise NoAccess(f"{scheme}:// needs {needed}") from error
        except Exception as error:
            if _is_about_access(error):
                raise NoAccess(f"{url}: {error!r}") from error
            raise StoreError(f"{url}: {error!r}") from error


def _is_about_access(error: Exception) -> bool:
    """Each store's library has errors of its own, and gcsfs gives a 403 as a plain OSError."""
    if isinstance(error, PermissionError | FileNotFoundError | ValueError):
        return True
    is_of_login = _LOGIN_ERROR.search(type(error).__name__) is not None
    return is_of_login or getattr(error, "code", 0) in (401, 403) or "Forbidden" in str(error)


class _Upload(NamedTuple):
    """Files to upload together, and the points that they hold."""

    paths: list[Path]
    points: int


class _StorePublisher:
    """Uploads a writer's files every `interval` seconds, and keeps trying until that works."""

    def __init__(
        self, folder: StoreFolder, counts: FileCounts, interval: float, reporter: Reporter
    ) -> None:
        self.is_failing = False
        self._folder = folder
        self._counts = counts
        self._interval = interval
        self._reporter = reporter
        self._due = time.monotonic() + interval
        self._added: dict[Path, int] = {}  # points by file
        self._uploads: deque[_Upload] = deque()
        self._waiting: list[Flag] = []
        self._is_retry_due = False
        self._queue = DiskQueue("the object store", reporter.failure)

    def add(self, path: Path, points: int) -> None:
        self._added[path] = self._added.get(path, 0) + points

    def seconds_until_due(self) -> float | None:
        if not self._added:
            return None
        return self._due - time.monotonic()

    def publish(self, done: Flag) -> bool:
        # Journals first: then every event that a kill leaves in the store has its line.
        paths = sorted(self._added, key=lambda path: path.suffix != ".journal")
        upload = _Upload(paths, sum(self._added.values()))
        self._added = {}
        self._due = time.monotonic() + self._interval
        self._queue.put(lambda: self._start(upload, done))
        return bool(paths)

    def _start(self, upload: _Upload, done: Flag) -> None:
        self._uploads.append(upload)
        self._waiting.append(done)
        if not self._is_retry_due:
            self._upload_all()

    def _upload_all(self) -> None:
        self._is_retry_due = False
        try:
            while self._uploads:
                self._folder.upload(self._uploads[0].paths)
                self._counts.published += self._uploads.popleft().points
            self.is_failing = False
        except OSError as error:
            self.is_failing = True
            self._reporter.failure("cannot upload events; they are kept on this machine", error)
            if not isinstance(error, NoAccess):
                self._is_retry_due = True
                self._queue.put_later(_RETRY_SECONDS, self._upload_all)
                return
        while self._waiting:
            self._waiting.pop().set()


# Turns a path or a URL into the object for that log folder.

_MIRRORS = "tbshim-stores"


def state_home() -> Path:
    """Return the folder in which tbshim keeps what cannot be kept in a log folder."""
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(os.path.abspath(home), "tbshim")


def open_folder(location: str | os.PathLike[str], machine: Machine = THIS_MACHINE) -> LogFolder:
    """Return the folder at a path, at a URL, or at a path inside a URL's mirror.

    This does not touch the disk, which may hang.
    """
    path = _local_path(os.fspath(location))
    # Only our own state holds mirrors. A user's folder may have the same name.
    if f"/{_MIRRORS}/" in path and path.startswith(mirrors := f"{state_home()}/{_MIRRORS}/"):
        return StoreFolder(Path(path), path.removeprefix(mirrors).replace("/", "://", 1), machine)
    return LogFolder(Path(path), machine)


def _local_path(location: str) -> str:
    scheme, is_url, rest = location.partition("://")
    if not is_url:
        return os.path.abspath(location)
    if scheme.lower() == "file":
        return os.path.abspath(rest)
    return f"{state_home()}/{_MIRRORS}/{scheme.lower()}{os.path.normpath('/' + rest)}"
