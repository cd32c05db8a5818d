"""Object stores, through fsspec. All else in tbshim works on a local mirror of a URL.

No object is ever appended to. A journal or a ledger goes up in numbered parts, so a retry puts
the same bytes under the same name. Each mirrored folder lists what the store is known to hold.
"""

import contextlib
import json
import os
import re
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

_MANIFEST = ".tbshim-stored"
_IN_PARTS = (".journal", ".ledger")
_PART = re.compile(r"(tbshim-.+\.(?:journal|ledger))\.(\d{8})-(\d+)")
_OURS = re.compile(r".*tfevents.*|tbshim\.json|tbshim-.+\.(lease|(journal|ledger)\.\d{8}-\d+)")
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_DOWNLOADS = 16


class StoreError(OSError):
    pass


class NoAccess(StoreError):
    """Trying again soon will not help."""


class _Object(NamedTuple):
    size: int
    checksum: int


def state_home() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(os.path.abspath(home), "tbshim")


def local_folder(log_dir: str) -> str:
    """A folder's absolute path; for a URL, that of its mirror."""
    scheme, is_url, rest = log_dir.partition("://")
    if not is_url or scheme.lower() == "file":
        return os.path.abspath(rest or log_dir)
    return f"{state_home()}/tbshim-stores/{scheme.lower()}{os.path.normpath('/' + rest)}"


def url_of(path: Path | str) -> str | None:
    _, is_mirror, rest = str(path).partition("/tbshim-stores/")
    return rest.replace("/", "://", 1) if is_mirror else None


def shown(path: Path | str) -> str:
    """A folder as its user knows it."""
    return url_of(path) or str(path)


def push(paths: Iterable[Path]) -> None:
    """Upload what the store lacks of these files, in their order."""
    manifests: dict[Path, dict[str, _Object]] = {}
    for path in (path for path in paths if url_of(path) and path.exists()):
        if path.parent not in manifests:
            manifests[path.parent] = _manifest(path.parent)
        held = manifests[path.parent]
        name, content = _next_part(path, held) if path.suffix in _IN_PARTS else (path.name, None)
        content = path.read_bytes() if content is None else content
        if name and held.get(name) != _describe(content):
            with _store(path.parent / name) as (files, key):
                files.pipe_file(key, content)
            _note(path.parent / name, content)


def pull(root: Path) -> None:
    """Make a mirror what the store holds, keeping what has yet to be uploaded from it."""
    if not url_of(root):
        return
    known = {path.parent: _manifest(path.parent) for path in root.rglob(_MANIFEST)}
    with _store(root) as (files, prefix):
        files.invalidate_cache()
        keys = [key[len(prefix) :].lstrip("/") for key in files.find(prefix)]
    listed = {root / k for k in keys if _OURS.fullmatch(Path(k).name) and ".." not in Path(k).parts}
    for folder, held in known.items():
        _forget_deleted(folder, held, listed)
    changing = {path for path in listed if path.suffix in (".json", ".lease")}
    new = [path for path in listed if path.name not in known.get(path.parent, ())]
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        wanted = sorted({*new, *changing})
        for start in range(0, len(wanted), _DOWNLOADS):
            paths = wanted[start : start + _DOWNLOADS]
            for path, content in zip(paths, pool.map(read, paths), strict=True):
                if content and known.get(path.parent, {}).get(path.name) != _describe(content):
                    _take(path, content)


def unstored(folder: Path) -> list[Path]:
    """The event files in and below a mirror that were never uploaded."""
    by_folder = defaultdict(list)
    for path in sorted(folder.rglob("*tfevents*")):
        by_folder[path.parent].append(path.name)
    return [f / n for f, names in by_folder.items() for n in {*names} - _manifest(f).keys()]


def read(path: Path) -> bytes | None:
    """What the store holds for a path in a mirror; for any other path, its own content."""
    with contextlib.suppress(FileNotFoundError):
        if not url_of(path):
            return path.read_bytes()
        with _store(path) as (files, key), contextlib.suppress(FileNotFoundError):
            return bytes(files.cat_file(key))
    return None


def put_stamped(lease: Path) -> None:
    """Stores differ in how they report times, so a lease carries its own."""
    if url_of(lease):
        stamped = json.loads(lease.read_bytes()) | {"time": time.time()}
        with _store(lease) as (files, key):
            files.pipe_file(key, json.dumps(stamped).encode())


def delete(path: Path) -> None:
    path.unlink(missing_ok=True)
    if url_of(path):
        with _store(path) as (files, key), contextlib.suppress(FileNotFoundError):
            files.rm_file(key)


@contextlib.contextmanager
def _store(path: Path) -> Iterator[tuple[Any, str]]:
    url = shown(path)
    try:
        import fsspec

        yield fsspec.core.url_to_fs(url)
    except ImportError as error:
        extra = _EXTRAS.get(url.partition(":")[0])
        install = f"tbshim's {extra} extra: pip install '.[{extra}]'" if extra else error
        raise NoAccess(f"{url.partition(':')[0]}:// needs {install}") from error
    except Exception as error:
        is_lasting = isinstance(error, PermissionError | FileNotFoundError | ValueError)
        raise (NoAccess if is_lasting else StoreError)(f"{url}: {error!r}") from error


def _next_part(path: Path, held: dict[str, _Object]) -> tuple[str, bytes]:
    """A part replaces all from its offset on, since a ledger is also cut."""
    found = (part for part in map(_PART.fullmatch, sorted(held)) if part and part[1] == path.name)
    parts = [(int(part[3]), held[part[0]]) for part in found]
    with path.open("rb") as file:
        offset = 0
        for index, (start, stored) in reversed(list(enumerate(parts))):
            is_replaced = any(later < start + stored.size for later, _ in parts[index + 1 :])
            file.seek(start)
            if not is_replaced and _describe(file.read(stored.size)) == stored:
                offset = start + stored.size
                break
        file.seek(offset)
        content = file.read()
    return f"{path.name}.{len(parts):08d}-{offset}" if content else "", content


def _take(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if part := _PART.fullmatch(path.name):
        with path.with_name(part[1]).open("ab") as file:
            if not part[1].endswith(".journal") or file.tell() < int(part[3]) + len(content):
                file.truncate(int(part[3]))
                file.write(content)
    elif path.suffix == ".lease" and path.exists() and b'"time"' not in path.read_bytes():
        return  # it is the original
    else:
        (draft := path.with_name(f".draft.{os.getpid()}")).write_bytes(content)
        if path.suffix == ".lease":
            os.utime(draft, (json.loads(content)["time"],) * 2)
        elif begun := re.search(r"tfevents\.(\d{10})\.", path.name):  # for `--since`
            os.utime(draft, (int(begun[1]),) * 2)
        draft.replace(path)
    _note(path, content)


def _forget_deleted(folder: Path, held: dict[str, _Object], listed: set[Path]) -> None:
    if deleted := [name for name in held if folder / name not in listed]:
        with (folder / _MANIFEST).open("a") as file:
            file.writelines(f"\n{json.dumps([name])}" for name in deleted)
        for name in deleted:
            part = _PART.fullmatch(name)
            (folder / (part[1] if part else name)).unlink(missing_ok=True)


def _manifest(folder: Path) -> dict[str, _Object]:
    held = {}
    with contextlib.suppress(FileNotFoundError), (folder / _MANIFEST).open() as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                name, *held[name] = json.loads(line)
    return {name: _Object(*stored) for name, stored in held.items() if stored}


def _note(path: Path, content: bytes) -> None:
    with (path.parent / _MANIFEST).open("a") as file:
        file.write(f"\n{json.dumps([path.name, *_describe(content)])}")


def _describe(content: bytes) -> _Object:
    return _Object(len(content), zlib.crc32(content))
