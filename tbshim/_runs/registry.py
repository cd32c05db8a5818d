"""The registry: a log folder's W&B runs in `tbshim.json`, and their streams in a shared record.

`tbshim.json` is rewritten in place. A record has a copy of it, for a reader that finds it torn.
"""

import contextlib
import glob
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tbshim._folder import formats, journal_file, state_file
from tbshim._folder.event_files import fingerprint_of
from tbshim._folder.log_folder import LogFolder, StoreError, open_folder, state_home
from tbshim._folder.machine import atomic_write
from tbshim._runs import migration
from tbshim._runs.protocols import Server
from tbshim._runs.run_record import RunRecord, StreamList
from tbshim._runs.upload_state import RunHistory, UploadState, UploadStateFiles


class UnreadableRegistry(Exception):
    """`tbshim.json` is there, but damaged."""


class Registry:
    """The registry in one folder. The notes and leases of its runs lie beside it.

    `logs` is the log folder, if that is another. Every method may raise OSError or NewerFormat,
    and those that read the registry UnreadableRegistry.
    """

    def __init__(self, folder: LogFolder, logs: LogFolder | None = None) -> None:
        self.folder = folder
        self.path = folder.path / formats.REGISTRY
        self._logs = logs or folder
        self.streams_path = folder.path / formats.STREAM_LISTS
        self._copy_path = self.path.with_suffix(".json.copy")
        # Of the file as it was last read:
        self._other_fields: dict[str, Any] = {}
        self._entries: dict[str, dict[str, Any]] = {}  # by id
        self._to_migrate: dict[str, dict[str, Any]] = {}  # the entries of an earlier format, by id

    def read(self) -> list[RunRecord]:
        formats.check_format(self.folder.path)
        return self._read()

    def has_runs(self) -> bool:
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            return bool(self._content()["runs"])
        return self.path.exists()

    def create(self) -> None:
        """Make it ready for editing. See `state.create_files` for who may."""
        self.folder.prepare()
        self.folder.path.mkdir(parents=True, exist_ok=True)
        state_file.create_files(self.folder.path)

    def reset(self) -> None:
        """Replace a registry that cannot be read by an empty one, and keep its text in a record."""
        with state_file.locked(self.folder.path):
            damaged = {self.path.with_suffix(".json.unreadable"): self.path.read_bytes()}
            state_file.write(damaged, self.folder.machine)
            self._replace({"version": formats.FORMAT, "runs": []}, {})

    @contextlib.contextmanager
    def editing(self) -> Iterator[list[RunRecord]]:
        """Hold the folder's lock and yield the runs. They are stored unless the block raises.

        Raises FileNotFoundError if the folder has been removed.
        """
        formats.check_format(self.folder.path)
        if formats.is_earlier_format(self.folder.path):  # so a writer has not made its files
            self.create()
        with state_file.locked(self.folder.path):
            runs = self._read()
            for run in runs:
                if run.id in self._to_migrate:
                    UploadStateFiles(self.folder, run.id).save(self.upload_state_of(run))
            self._to_migrate = {}
            yield runs
            self._write(runs)

    def upload_state_of(self, run: RunRecord) -> UploadState:
        """Return the notes of a run that this object has read."""
        if entry := self._to_migrate.get(run.id):
            return migration.upload_state_of(entry, run, self.folder.path, self._logs.path)
        return UploadStateFiles(self.folder, run.id).load()

    def history_of(self, run: RunRecord, server: Server) -> RunHistory:
        ledger = migration.Ledger(self.folder.path, self._logs.path, run)
        return RunHistory(server, run.path, ledger.sources_of)

    def original_of(self, run: RunRecord) -> LogFolder | None:
        """Return the folder in which a run's streams are written, if this one is a copy of it."""
        if run.written_in in (None, self._logs.location()):
            return None
        original = open_folder(str(run.written_in), self.folder.machine)
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            if self._logs.is_distinct_from(original) and _still_has(original, run):
                return original
        return None

    def lease_path(self, run_id: str) -> Path:
        return formats.run_lease_path(self.folder.path, run_id)

    def leader_request_path(self, run_id: str) -> Path:
        return formats.leader_request_path(self.folder.path, run_id)

    def copy_from(self, other: "Registry") -> None:
        """Copy the runs and records of another registry of the same log folder."""
        runs = other.read()
        with state_file.locked(self.folder.path):
            for run in runs:
                self._copy_records_of(run.id, other)
                UploadStateFiles(self.folder, run.id).save(other.upload_state_of(run))
            self._write(runs)

    def _copy_records_of(self, run_id: str, other: "Registry") -> None:
        """Copy all that another registry of the same log folder keeps for a run, but its leases."""
        pattern = formats.run_file(Path(), glob.escape(run_id), "*").name
        for path in state_file.find(other.folder.path, pattern):
            if path.suffix == ".ledger":  # of format 3 or earlier, and read as a file
                with path.open("rb") as theirs, atomic_write(self.folder.path / path.name) as ours:
                    shutil.copyfileobj(theirs, ours)
            elif not path.match(formats.LEASES):
                state_file.write(
                    {self.folder.path / path.name: state_file.read(path)}, self.folder.machine
                )

    def _content(self) -> Any:
        """Return what `tbshim.json` holds. One that is missing, or being created, has no runs."""
        try:
            text = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            text = b'{"runs": []}'
        try:
            return json.loads(text)
        except ValueError:
            return json.loads(state_file.read(self._copy_path) or text or b'{"runs": []}')

    def _read(self) -> list[RunRecord]:
        self._other_fields = {}
        self._to_migrate = {}
        try:
            content = self._content()
            entries = formats.from_plain(content["runs"], list[dict[str, Any]])
            runs = (
                self._migrated(content)
                if migration.is_old_registry(content)
                else self._runs(entries)
            )
        except formats.DECODE_ERRORS as error:
            raise UnreadableRegistry(
                f"cannot read {self.folder}/{self.path.name}: {error}"
            ) from error
        self._other_fields = content | {"runs": None}
        return runs

    def _runs(self, entries: list[dict[str, Any]]) -> list[RunRecord]:
        lists: dict[str, StreamList] = {}
        # Without the lists, each stream is given its run anew.
        with contextlib.suppress(*formats.DECODE_ERRORS):
            lists = formats.decode(state_file.read(self.streams_path) or b"", dict[str, StreamList])
        runs = formats.from_plain(entries, list[RunRecord])
        self._entries = {entry["id"]: entry for entry in entries}
        for run in runs:
            run.streams = lists.get(run.id, run.streams)
        return runs

    def _migrated(self, content: dict[str, Any]) -> list[RunRecord]:
        places = content.get("folder"), self.folder.path, self._logs.path
        runs = [migration.record_of(entry, *places) for entry in content["runs"]]
        self._to_migrate = {entry["id"]: entry for entry in content["runs"]}
        return runs

    def _write(self, runs: list[RunRecord]) -> None:
        if not runs:
            return
        location = self._logs.location()
        for run in runs:
            if not self.original_of(run):  # it may have been moved here
                run.written_in = location
        content = {"version": None} | self._other_fields
        content |= {
            "version": formats.FORMAT,
            "folder": location,
            "runs": [self._entry_for(run) for run in runs],
        }
        self._replace(content, {run.id: run.streams for run in runs})
        with contextlib.suppress(StoreError):  # the next edit tries again
            self.folder.upload([self.path.with_name(formats.STATE), self.path])

    def _entry_for(self, run: RunRecord) -> dict[str, Any]:
        """Return a run's entry in `tbshim.json`, with any fields that a later release has added."""
        entry: dict[str, Any] = self._entries.get(run.id, {}) | formats.to_plain(run)
        del entry["streams"]
        return entry

    def _replace(self, content: dict[str, Any], lists: dict[str, StreamList]) -> None:
        """The records go first: a list without its run does no harm."""
        text = json.dumps(content, indent=1).encode()
        records = {self.streams_path: formats.encode(lists), self._copy_path: text}
        changed = {path: new for path, new in records.items() if state_file.read(path) != new}
        state_file.write(changed, self.folder.machine)
        if (old := self.path.read_bytes()) != text:
            self.folder.machine.write_in_place(
                self.path, [(0, text.ljust(len(old)))], is_durable=True
            )
            os.truncate(self.path, len(text))


def _still_has(folder: LogFolder, run: RunRecord) -> bool:
    """Return whether a folder has a run's first stream, or lists the run."""
    if any(has_stream(folder, stream) for stream in run.streams.active[:1]):
        return True
    runs = json.loads(folder.read(formats.REGISTRY) or b"")["runs"]
    return any(other["id"] == run.id for other in runs)


def has_stream(folder: LogFolder, stream: str) -> bool:
    """Return whether a folder has a stream's journal, or the event file that is the stream."""
    return journal_file.journal_of(folder.path, stream).exists() or (folder.path / stream).exists()


def registry_for(folder: LogFolder, read_only: bool = False) -> Registry:
    """Return a log folder's registry: in the folder, or in the user's state folder if need be.

    A newer registry in the other place is copied first; with `read_only`, it is returned instead.
    """
    registry = Registry(folder)
    is_read_only = is_folder_read_only(folder.path)
    others = []
    if is_read_only:
        formats.check_format(folder.path)
        others = [registry]
        registry = _registry_in_state_home(folder.location(), folder)
    elif not registry.has_runs():
        others = [_registry_in_state_home(at, folder) for at in migration.earlier_locations(folder)]
    if not registry.has_runs():
        others += _registry_before_a_move(folder)
        others += [
            Registry(LogFolder(at, folder.machine), folder)
            for at in journal_file.archive_folders(folder.path)
        ]
    if is_read_only and not read_only:
        registry.create()
        _note_location(folder)
    for other in [other for other in others if _is_newer(other, registry)][-1:]:
        if read_only:
            return other
        registry.copy_from(other)
    return registry


def registry_for_command(folder: LogFolder) -> Registry:
    """As `registry_for`, after creating the files that the folder lacks."""
    if not is_folder_read_only(folder.path):
        Registry(folder).create()
    return registry_for(folder)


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
                return [_registry_in_state_home(location, folder)]
    return []


def _first_event_file(folder: LogFolder) -> Path | None:
    return min(folder.path.glob("*tfevents*"), default=None)


def _note_about(file: Path) -> Path:
    name = hashlib.sha256(os.fsencode(f"{file.name} {fingerprint_of(file)}")).hexdigest()[:16]
    return state_home() / "read-only" / name


def is_folder_read_only(folder: Path) -> bool:
    """A folder that is not there is read-only if it cannot be made."""
    if not folder.exists():
        return not os.access(next(filter(Path.exists, folder.parents)), os.W_OK, effective_ids=True)
    has_write_bit = folder.stat().st_mode & 0o222  # root may write anyway, but should not
    return not (has_write_bit and os.access(folder, os.W_OK, effective_ids=True))


def _is_newer(one: Registry, other: Registry) -> bool:
    if not one.has_runs():
        return False
    return not other.has_runs() or one.path.stat().st_mtime > other.path.stat().st_mtime


def _registry_in_state_home(location: str, logs: LogFolder) -> Registry:
    name = hashlib.sha256(os.fsencode(location)).hexdigest()[:16]
    return Registry(LogFolder(state_home() / name, logs.machine), logs)
