"""The registry, `tbshim.json`: the list of a log folder's W&B runs."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tbshim._folder import formats, locks
from tbshim._folder.file_identity import mark_of
from tbshim._folder.files import replacing
from tbshim._folder.locations import open_folder, state_home
from tbshim._folder.log_folder import LogFolder, StoreError
from tbshim._upload.run_record import RunRecord


class UnreadableRegistry(Exception):
    """`tbshim.json` is there, but damaged."""


class Registry:
    """The `tbshim.json` in one folder. The ledgers and leases of its runs lie beside it.

    Every method may raise OSError or NewerFormat, and those that read it UnreadableRegistry.
    """

    def __init__(self, folder: LogFolder) -> None:
        self.folder = folder
        self.path = folder.path / formats.REGISTRY
        self._other_fields: dict[str, Any] = {}  # of the file as it was last read

    def read(self) -> list[RunRecord]:
        """Return the runs. In a copy of a folder that is still in its place, each is a new one."""
        formats.check_format(self.folder.path)
        return self._read()

    def _read(self) -> list[RunRecord]:
        try:
            stored = json.loads(self.path.read_bytes())
            runs = [RunRecord.from_stored(run) for run in stored["runs"]]
            origin = os.fspath(stored.get("folder", ""))
        except FileNotFoundError:
            self._other_fields = {}
            return []
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UnreadableRegistry(
                f"cannot read {self.folder}/{self.path.name}: {error}"
            ) from error
        self._other_fields = stored | {"runs": None}
        if self._is_copy_of(origin, runs):
            return [run.for_copy_at(self.folder.location()) for run in runs]
        return runs

    @contextlib.contextmanager
    def editing(self) -> Iterator[list[RunRecord]]:
        """Hold the registry lock and yield the runs. They are stored unless the block raises."""
        formats.check_format(self.folder.path)
        self.folder.path.mkdir(parents=True, exist_ok=True)
        with locks.exclusively(self.folder.path / formats.REGISTRY_LOCK):
            runs = self._read()
            yield runs
            self._write(runs)

    def ledger_path(self, run_id: str) -> Path:
        return formats.ledger_path(self.folder.path, run_id)

    def lease_path(self, run_id: str) -> Path:
        return formats.run_lease_path(self.folder.path, run_id)

    def pin_path(self, run_id: str) -> Path:
        return formats.pin_path(self.folder.path, run_id)

    def take_over(self, other: "Registry") -> None:
        """Copy the runs and ledgers of another registry of the same log folder."""
        self.folder.path.mkdir(parents=True, exist_ok=True)
        for ledger in other.folder.path.glob(formats.LEDGERS):
            shutil.copyfile(ledger, self.folder.path / ledger.name)
        self._write(other.read())

    def _write(self, runs: list[RunRecord]) -> None:
        stored = {"version": None, "token": secrets.token_hex(8)} | self._other_fields
        stored |= {
            "version": formats.FORMAT,
            "folder": self.folder.location(),
            "runs": [run.to_stored() for run in runs],
        }
        content = json.dumps(stored, indent=1).encode()
        if runs and not (self.path.exists() and self.path.read_bytes() == content):
            with replacing(self.path) as file:
                file.write(content)
        with contextlib.suppress(StoreError):  # the next edit tries again
            self.folder.upload([self.path])

    def _is_copy_of(self, origin: str, runs: list[RunRecord]) -> bool:
        """Return whether the folder in which the file was written still has it, with these runs.

        If a folder is moved under a live writer, that writes a new file, with another token.
        """
        if origin in ("", self.folder.location()):
            return False
        original = open_folder(origin)
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            if self.folder.is_distinct_from(original):
                theirs = json.loads(original.read(formats.REGISTRY) or b"")
                their_ids = {run["id"] for run in theirs["runs"]}
                is_same_file = self._other_fields.get("token") in (None, theirs.get("token"))
                return is_same_file and any(run.id in their_ids for run in runs)
        return False


def registry_for(folder: LogFolder, read_only: bool = False) -> Registry:
    """Return a log folder's registry: in the folder, or in the user's state folder if need be.

    A newer registry in the other place is copied first; with `read_only`, it is returned instead.
    """
    registry = Registry(folder)
    is_read_only = _is_read_only(folder.path)
    others = []
    if is_read_only:
        formats.check_format(folder.path)
        others = [registry]
        registry = _registry_in_state_home(folder.location())
    elif not registry.path.exists():  # format 1 kept the runs of a URL there
        others = [_registry_in_state_home(folder.url), _registry_in_state_home(f"{folder.url}/")]
    if not registry.path.exists():
        others += _registry_before_a_move(folder)
    if is_read_only and not read_only:
        _note_location(folder)
    for other in others:
        if _is_newer(other.path, registry.path):
            if read_only:
                return other
            registry.take_over(other)
    return registry


def _note_location(folder: LogFolder) -> None:
    """A read-only folder cannot carry its runs along, so its first event file leads to them."""
    if file := _first_event_file(folder):
        note = _note_about(file)
        note.parent.mkdir(parents=True, exist_ok=True)
        if not note.exists() or _registry_before_a_move(folder):
            note.write_bytes(os.fsencode(folder.location()))


def _registry_before_a_move(folder: LogFolder) -> list[Registry]:
    """Return the registry that the folder had when it was synced read-only, if it has one."""
    with contextlib.suppress(OSError):
        if file := _first_event_file(folder):
            location = os.fsdecode(_note_about(file).read_bytes())
            is_copy = location != folder.location() and Path(location, file.name).exists()
            if not is_copy:
                return [_registry_in_state_home(location)]
    return []


def _first_event_file(folder: LogFolder) -> Path | None:
    return min(folder.path.glob("*tfevents*"), default=None)


def _note_about(file: Path) -> Path:
    name = hashlib.sha256(os.fsencode(f"{file.name} {mark_of(file)}")).hexdigest()[:16]
    return state_home() / "read-only" / name


def _is_read_only(folder: Path) -> bool:
    if not folder.exists():
        return False
    has_write_bit = folder.stat().st_mode & 0o222  # root may write anyway, but should not
    return not (has_write_bit and os.access(folder, os.W_OK, effective_ids=True))


def _is_newer(path: Path, other: Path) -> bool:
    if not path.exists():
        return False
    return not other.exists() or path.stat().st_mtime > other.stat().st_mtime


def _registry_in_state_home(location: str) -> Registry:
    name = hashlib.sha256(os.fsencode(location)).hexdigest()[:16]
    return Registry(LogFolder(state_home() / name))
