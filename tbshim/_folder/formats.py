"""The names of tbshim's files, their format version, and their JSON. See docs/formats.md."""

import contextlib
import heapq
import json
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

FORMAT = 5
REGISTRY = "tbshim.json"
STREAM_LISTS = "tbshim-streams.json"
STATE = "tbshim.state"
LOCK = ".tbshim.lock"
UPLOADER_LOG = "tbshim-standby.log"
JOURNALS = "tbshim-*.journal"
LEASES = "tbshim-*.lease"
# An exiting process appends this to its journal. The C library then appends the exit status.
EXIT_PREFIX = b"exit "
# What `decode` and `from_plain` raise for damaged data.
DECODE_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
_READABLE_FORMATS = (4, FORMAT)  # format 5 has only added fields

_Record = TypeVar("_Record")


class NewerFormat(Exception):
    """A later release has written in this folder."""


def journal_path(folder: Path | str, stream: str) -> Path:
    """Return a stream's journal. A stream of another folder is named by a path: `../val/0123`."""
    parent, name = os.path.split(stream)
    return Path(os.path.normpath(os.path.join(folder, parent, f"tbshim-{name}.journal")))


def stream_lease_path(journal: Path) -> Path:
    return journal.with_suffix(".stream.lease")


def writer_file(folder: Path, stream: str) -> Path:
    """Return the file that only a stream's writer and its uploader write to."""
    return folder / f"tbshim-{writer_of_stream(stream)}.lease"


def run_file(folder: Path, run_id: str, kind: str) -> Path:
    return folder / f"tbshim-{run_id}.{kind}"


def index_path(folder: Path, stream: str) -> Path:
    return folder / f"tbshim-{os.path.basename(stream)}.index"


def home_path(folder: Path, stream: str) -> Path:
    return folder / f"tbshim-{stream}.home"


def run_lease_path(folder: Path, run_id: str) -> Path:
    return folder / f"tbshim-{run_id}.run.lease"


def leader_request_path(folder: Path, run_id: str) -> Path:
    return folder / f"tbshim-{run_id}.pin.lease"


def writer_of_stream(stream: str) -> str:
    """Return the id of a stream's writer: `0123abcd` for `../val/0123abcd-2`."""
    return os.path.basename(stream).partition("-")[0]


def true_exit_code(journal: Path) -> int | None:
    """Return the exit status that a process has left at the end of its journal, if it has."""
    with contextlib.suppress(OSError, IndexError):
        with journal.open("rb") as file:
            file.seek(-len(EXIT_PREFIX) - 1, os.SEEK_END)
            if (ending := file.read()).startswith(EXIT_PREFIX):
                return ending[-1]
        return journal.with_suffix(".exit").read_bytes()[0]  # up to format 4
    return None


def check_format(folder: Path) -> None:
    """Raise NewerFormat if a later release has written in a folder. Unreadable files are ignored.

    Only the latest journal is opened: we write no journal after a later release has written one.
    """
    for path in (folder / REGISTRY, *heapq.nlargest(1, folder.glob(JOURNALS), key=modified_ns)):
        if (version := _version_of(path)) > FORMAT:
            limit = f"this tbshim knows up to {FORMAT}"
            raise NewerFormat(f"{path} has format version {version}, and {limit}; upgrade tbshim")


def is_earlier_format(folder: Path) -> bool:
    """Return whether a folder's registry was last written by an earlier release."""
    return _version_of(folder / REGISTRY) < FORMAT


def modified_ns(path: Path) -> int:
    """Return a file's modification time, or 0 if the file is gone."""
    with contextlib.suppress(OSError):
        return path.stat().st_mtime_ns
    return 0


def file_size(path: Path) -> int:
    """Return a file's size, or 0 if the file is gone."""
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def encode(record: object) -> bytes:
    """Return a record and the format version as JSON."""
    stored = {"version": FORMAT, "content": to_plain(record)}
    # msgspec's encoder would lose NaN, and refuse file names that are not UTF-8.
    return json.dumps(stored, separators=(",", ":")).encode()


def decode(content: bytes, kind: type[_Record]) -> _Record:
    """Return the record that `encode` stored. Raises DECODE_ERRORS, also for another format."""
    stored = json.loads(content)
    if stored["version"] not in _READABLE_FORMATS:
        raise ValueError(f"it has format version {stored['version']!r:.20}")
    return from_plain(stored["content"], kind)


def to_plain(record: object) -> Any:
    """Return a record as dicts and lists."""
    return msgspec.to_builtins(record, str_keys=True)


def from_plain(plain: Any, kind: type[_Record]) -> _Record:
    """Return the typed record for some dicts and lists. Raises DECODE_ERRORS."""
    return msgspec.convert(plain, kind, str_keys=True)


def _version_of(path: Path) -> int:
    """Return the format of a registry or a journal; the present format if it is unreadable."""
    with contextlib.suppress(OSError, *DECODE_ERRORS), path.open("rb") as file:
        return int(json.loads(file.read() if path.name == REGISTRY else file.readline())["version"])
    return FORMAT
