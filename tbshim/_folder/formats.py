"""The names of tbshim's files, their format version, and how records are stored as JSON."""

import contextlib
import heapq
import json
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

# The names of tbshim's files, and the version of their format. See docs/formats.md.

FORMAT = 5
REGISTRY = "tbshim.json"
STREAM_LISTS = "tbshim-streams.json"
STATE = "tbshim.state"
LOCK = ".tbshim.lock"
UPLOADER_LOG = "tbshim-standby.log"
JOURNALS = "tbshim-*.journal"
LEASES = "tbshim-*.lease"
# A process that is ending appends this to its journal, and the C library then its exit status.
EXIT_PREFIX = b"exit "


class NewerFormat(Exception):
    """A later release has written in this folder."""


def journal_path(folder: Path | str, stream: str) -> Path:
    """Return a stream's journal. A stream of another folder is named by a path: `../val/0123`."""
    place, name = os.path.split(stream)
    return Path(os.path.normpath(os.path.join(folder, place, f"tbshim-{name}.journal")))


def stream_lease_path(journal: Path) -> Path:
    return journal.with_suffix(".stream.lease")


def writer_file(folder: Path, stream: str) -> Path:
    """Return the file that only a stream's writer and its uploader write to."""
    return folder / f"tbshim-{writer_of_stream(stream)}.lease"


def true_exit_code(journal: Path) -> int | None:
    """Return the status with which a stream's process has exited, if it has left that."""
    with contextlib.suppress(OSError, IndexError):
        with journal.open("rb") as file:
            file.seek(-len(EXIT_PREFIX) - 1, os.SEEK_END)
            if (ending := file.read()).startswith(EXIT_PREFIX):
                return ending[-1]
        return journal.with_suffix(".exit").read_bytes()[0]  # up to format 4
    return None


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
    """Return the id of the writer whose stream this is: `0123abcd` for `../val/0123abcd-2`."""
    return os.path.basename(stream).partition("-")[0]


def check_format(folder: Path) -> None:
    """Raise NewerFormat if a later release has written here. Unreadable files are passed over.

    Of the journals, only the latest is opened: once a later release has written one, we write none.
    """
    for path in (folder / REGISTRY, *heapq.nlargest(1, folder.glob(JOURNALS), key=_modified)):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            version = _version_of(path)
            if version > FORMAT:
                raise NewerFormat(
                    f"{path} has format version {version},"
                    f" and this tbshim knows up to {FORMAT}; upgrade tbshim"
                )


def is_earlier_format(folder: Path) -> bool:
    """Return whether a folder's registry was last written by an earlier release."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        return _version_of(folder / REGISTRY) < FORMAT
    return False


def _modified(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def _version_of(path: Path) -> int:
    with path.open("rb") as file:
        if path.name == REGISTRY:
            return int(json.load(file)["version"])
        return int(json.loads(file.readline())["version"])


# Stores typed records as JSON, and checks their types when it reads them.

_Record = TypeVar("_Record")

# What `decode` and `from_plain` raise. msgspec's own error is a ValueError.
DECODE_ERRORS = (ValueError, LookupError, TypeError, RecursionError)
_READABLE = (4, FORMAT)  # format 5 has only added fields


def encode(record: object) -> bytes:
    """Return a file's content. Not by msgspec's own encoder, which loses NaN and odd file names."""
    stored = {"version": FORMAT, "content": to_plain(record)}
    return json.dumps(stored, separators=(",", ":")).encode()


def decode(content: bytes, kind: type[_Record]) -> _Record:
    """The reverse of `encode`. Raises one of DAMAGED, also for a file of another format."""
    stored = json.loads(content)
    if stored["version"] not in _READABLE:
        raise ValueError(f"it has format version {stored['version']!r:.20}")
    return from_plain(stored["content"], kind)


def to_plain(record: object) -> Any:
    """Return a record as dicts and lists."""
    return msgspec.to_builtins(record, str_keys=True)


def from_plain(plain: Any, kind: type[_Record]) -> _Record:
    """The reverse of `to_plain`. Raises one of DAMAGED."""
    return msgspec.convert(plain, kind, str_keys=True)
