"""A log folder, on a file system or in an object store.

All of tbshim reads and writes local files. For a folder in an object store, those files are a
mirror, which `StoreFolder` uploads and downloads through fsspec. `open_folder` picks the class.
"""

import concurrent.futures
import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tbshim._base.records import FileCounts
from tbshim._base.reporter import Reporter
from tbshim._base.threads import Flag
from tbshim._folder import formats, mirror
from tbshim._folder.machine import THIS_MACHINE, DiskQueue, Machine
from tbshim._folder.mirror import digest_of, mirror_at

_MIRRORS = "tbshim-stores"
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # pip's extra for each URL scheme
# Enough to hide a store's latency, and few enough event files to hold in memory.
_DOWNLOADS_AT_ONCE = 16
# The store's own client has retried already.
_RETRY_SECONDS = 2
_LOGIN_ERROR = re.compile("Credential|Token|Profile|Refresh")


class StoreError(OSError):
    """A request to an object store has failed. A retry may succeed."""


class NoAccess(StoreError):
    """An object store cannot be used, and a retry will not help soon."""


class LogFolder:
    """A folder that readers see directly, so there is nothing to upload or download."""

    # How often a lease's heartbeat is written. A restart waits for five missed beats.
    heartbeat_seconds: float = 2
    # How often to check whether another process has finished with the folder.
    poll_seconds: float = 0.25
    # Whether one process can upload what others write here, as they write it.
    can_be_shared = True

    def __init__(self, path: Path, machine: Machine = THIS_MACHINE, url: str = "") -> None:
        self.path = path
        self.url = url or f"file://{path}"
        self.machine = machine

    def __str__(self) -> str:
        """Return the folder as its user knows it: a path or a URL."""
        return str(self.path)

    def location(self) -> str:
        """Return the folder's unique name, through whatever link it was reached."""
        return os.path.realpath(self.path)

    def is_distinct_from(self, other: "LogFolder") -> bool:
        """Return whether `other` is another folder of the same kind. May raise OSError."""
        # Only the inode is compared, since one file system may be mounted in two places.
        return type(other) is type(self) and other.path.stat().st_ino != self.path.stat().st_ino

    def publisher(self, counts: FileCounts, interval: float, reporter: Reporter) -> "Publisher":
        """Return a publisher for one writer."""
        return Publisher(counts)

    def prepare(self) -> None:
        """Get the folder ready for the first write of a process. Raises OSError."""

    def download(self) -> None:
        """Bring the local files, here and below, up to date. Raises StoreError."""

    def upload(self, paths: Iterable[Path]) -> None:
        """Make files visible to readers, in the given order. Raises StoreError."""

    def not_uploaded(self) -> list[Path]:
        """Return the journals and event files, here and below, that may need an upload."""
        return []

    def delete(self, path: Path) -> None:
        """Remove a file, for readers too. Raises OSError."""
        path.unlink(missing_ok=True)

    def read(self, name: str) -> bytes | None:
        """Return a file as readers see it now, or None if there is none. Raises OSError."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_bytes()
        return None


class StoreFolder(LogFolder):
    """A folder in an object store. `path` is its local mirror."""

    # Each beat and each poll is a request, which costs money.
    heartbeat_seconds = 5
    poll_seconds = 2
    can_be_shared = False  # each node sees only its own mirror

    def __str__(self) -> str:
        return self.url

    def location(self) -> str:
        return self.url

    def is_distinct_from(self, other: LogFolder) -> bool:
        return isinstance(other, StoreFolder) and other.url != self.url

    def publisher(self, counts: FileCounts, interval: float, reporter: Reporter) -> "Publisher":
        return _StorePublisher(self, counts, interval, reporter)

    def prepare(self) -> None:
        levels_below_bucket = self.url.partition("://")[2].count("/")
        mirror.use_bucket((self.path, *self.path.parents)[levels_below_bucket])

    def download(self) -> None:
        """Bring the mirror up to date. Files that have yet to be uploaded are kept."""
        self.prepare()
        known: dict[Path, object] = {}  # digests
        for manifest in self.path.rglob(mirror.MANIFEST):
            stored = mirror_at(manifest.parent).stored()
            known |= {manifest.with_name(name): digest for name, digest in stored.items()}
        listed = self._list()
        for path in known.keys() - listed:
            mirror_at(path.parent).remove(path.name)
        wanted = [p for p in sorted(listed) if mirror.may_change(p.name) or p not in known]
        with concurrent.futures.ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            for start in range(0, len(wanted), _DOWNLOADS_AT_ONCE):
                paths = wanted[start : start + _DOWNLOADS_AT_ONCE]
                for path, content in zip(paths, pool.map(self.read, paths), strict=True):
                    if content and known.get(path) != digest_of(content):
                        mirror_at(path.parent).save_download(path.name, content)

    def upload(self, paths: Iterable[Path]) -> None:
        for path in filter(Path.exists, paths):
            mirror_at(path.parent).upload(path.name, self._put)

    def not_uploaded(self) -> list[Path]:
        paths = sorted(self.path.glob(formats.JOURNALS))
        for folder, _, names in os.walk(self.path):
            stored = mirror_at(Path(folder)).stored()
            new = sorted(name for name in names if mirror.holds_events(name) and name not in stored)
            paths += [Path(folder, name) for name in new]
        return paths

    def delete(self, path: Path) -> None:
        super().delete(path)
        with self._store(path) as (store, key), contextlib.suppress(FileNotFoundError):
            store.rm_file(key)

    def _list(self) -> set[Path]:
        """Return our objects in the store, as the paths that they have in the mirror."""
        with self._store(self.path) as (store, prefix):
            store.invalidate_cache()
            keys = [Path(key[len(prefix) :].lstrip("/")) for key in store.find(prefix)]
        return {self.path / k for k in keys if mirror.is_mirrored(k.name) and ".." not in k.parts}

    def read(self, name: str | Path) -> bytes | None:
        with self._store(self.path / name) as (store, key), contextlib.suppress(FileNotFoundError):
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
        url = self.url + str(path).removeprefix(str(self.path))
        try:
            import fsspec

            yield fsspec.core.url_to_fs(url)
        except ImportError as error:
            scheme = url.partition(":")[0]
            extra = _EXTRAS.get(scheme)
            needed = f"tbshim's {extra} extra: pip install '.[{extra}]'" if extra else error
            raise NoAccess(f"{scheme}:// needs {needed}") from error
        except Exception as error:
            kind = NoAccess if _is_access_error(error) else StoreError
            raise kind(f"{url}: {error!r}") from error


class Publisher:
    """Makes a writer's appended points visible to readers, and then counts them as published.

    This class is for a local folder, where appending is enough.
    """

    is_failing = False

    def __init__(self, counts: FileCounts) -> None:
        self._counts = counts

    def add(self, path: Path, points: int) -> None:
        """Register that a number of points have been appended to a file."""
        self._counts.published += points

    def seconds_until_due(self) -> float | None:
        """Return how soon `publish` should be called, or None if there is nothing to publish."""
        return None

    def publish(self, done: Flag) -> bool:
        """Start to publish all that was added, and set `done` afterwards.

        Returns whether those event files are now final, so that later events need new files.
        """
        done.set()
        return False


class _StorePublisher(Publisher):
    """Uploads a writer's files every `interval` seconds, and retries until that works."""

    def __init__(
        self, folder: StoreFolder, counts: FileCounts, interval: float, reporter: Reporter
    ) -> None:
        super().__init__(counts)
        self._folder = folder
        self._interval = interval
        self._reporter = reporter
        self._due = time.monotonic() + interval
        self._added = Counter[Path]()  # points by file
        self._to_upload = Counter[Path]()  # the same, once `publish` has been called
        self._waiting: list[Flag] = []
        self._is_retry_due = False
        self._queue = DiskQueue("the object store", reporter.failure)

    def add(self, path: Path, points: int) -> None:
        self._added[path] += points

    def seconds_until_due(self) -> float | None:
        return self._due - time.monotonic() if self._added else None

    def publish(self, done: Flag) -> bool:
        added, self._added = self._added, Counter()
        self._due = time.monotonic() + self._interval
        self._queue.put(lambda: self._start(added, done))
        return bool(added)

    def _start(self, added: Counter[Path], done: Flag) -> None:
        self._to_upload.update(added)
        self._waiting.append(done)
        if not self._is_retry_due:
            self._upload_all()

    def _upload_all(self) -> None:
        self._is_retry_due = False
        try:
            # Journals first: then every event that a kill leaves in the store has its line.
            for path in sorted(self._to_upload, key=lambda path: path.suffix != ".journal"):
                self._folder.upload([path])
                self._counts.published += self._to_upload.pop(path)
            self.is_failing = False
        except OSError as error:
            self.is_failing = True
            advice = "they are kept on this machine; check the store and your access to it"
            self._reporter.failure(f"cannot upload events ({advice})", error)
            if not isinstance(error, NoAccess):
                self._is_retry_due = True
                self._queue.put_later(_RETRY_SECONDS, self._upload_all)
                return
        while self._waiting:
            self._waiting.pop().set()


def open_folder(location: str | os.PathLike[str], machine: Machine = THIS_MACHINE) -> LogFolder:
    """Return the folder at a path, at a URL, or at a path inside a URL's mirror.

    This does not touch the disk, which may hang.
    """
    scheme, is_url, rest = os.fspath(location).partition("://")
    if is_url and scheme.lower() != "file":
        path = f"{state_home()}/{_MIRRORS}/{scheme.lower()}{os.path.normpath('/' + rest)}"
    else:
        path = os.path.abspath(rest if is_url else location)
    # Only our state folder holds mirrors. A user's folder may have the same name.
    if f"/{_MIRRORS}/" in path and path.startswith(mirrors := f"{state_home()}/{_MIRRORS}/"):
        return StoreFolder(Path(path), machine, path.removeprefix(mirrors).replace("/", "://", 1))
    return LogFolder(Path(path), machine)


def state_home() -> Path:
    """Return the folder in which tbshim keeps what cannot be kept in a log folder."""
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(os.path.abspath(home), "tbshim")


def _is_access_error(error: Exception) -> bool:
    """Return whether an error is about a login, a permission or a missing bucket."""
    if isinstance(error, PermissionError | FileNotFoundError | ValueError):
        return True
    # Each store's library has its own errors, and gcsfs raises a plain OSError for a 403.
    is_login_error = _LOGIN_ERROR.search(type(error).__name__) is not None
    return is_login_error or getattr(error, "code", 0) in (401, 403) or "Forbidden" in str(error)
