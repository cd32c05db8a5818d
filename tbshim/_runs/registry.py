"""The registry: a log folder's W&B runs in `tbshim.json`, and their streams in its state file.

`tbshim.json` is rewritten in place. The state file has a copy, for a reader that finds it torn.
"""

import contextlib
import glob
import hashlib
import json
import math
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
    """`tbshim.json` exists, but is damaged."""


class Registry:
    """Reads and edits the registry in `folder`, which also has its runs' upload state and leases.

    `logs` is the log folder, if the registry is kept outside it. The methods may raise OSError,
    NewerFormat or UnreadableRegistry.
    """

    def __init__(self, folder: LogFolder, logs: LogFolder | None = None) -> None:
        self.folder = folder
        self.path = folder.path / formats.REGISTRY
        self._logs = logs or folder
        self.streams_path = folder.path / formats.STREAM_LISTS
        self._copy_path = self.path.with_suffix(".json.copy")
        # The file as it was last read. Fields that a later release has added are written back.
        self._other_fields: dict[str, Any] = {}
        self._entries: dict[str, dict[str, Any]] = {}  # by run id
        self._to_migrate: dict[str, dict[str, Any]] = {}  # entries of formats 1 to 3, by run id

    def read(self) -> list[RunRecord]:
        formats.check_format(self.folder.path)
        return self._read()

    def has_runs(self) -> bool:
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            return bool(self._content()["runs"])
        return self.path.exists()

    def create(self) -> None:
        """Create the folder and the files that `editing` needs."""
        self.folder.prepare()
        self.folder.path.mkdir(parents=True, exist_ok=True)
        state_file.create_files(self.folder.path)

    def reset(self) -> None:
        """Replace an unreadable registry by an empty one. The state file keeps its text."""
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
        if formats.is_earlier_format(self.folder.path):  # it may lack the lock and state files
            self.create()
        with state_file.locked(self.folder.path):
            runs = self._read()
            for run in runs:
                if run.id in self._to_migrate:
                    self.state_files(run.id).save(self.upload_state_of(run))
            self._to_migrate = {}
            yield runs
            self._write(runs)

    def upload_state_of(self, run: RunRecord) -> UploadState:
        """Return the upload state of a run that this object has read."""
        if entry := self._to_migrate.get(run.id):
            return migration.upload_state_of(entry, run, self.folder.path, self._logs.path)
        return self.state_files(run.id).load()

    def history_of(self, run: RunRecord, server: Server) -> RunHistory:
        """Return a reader of the run's rows on the server."""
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

    def state_files(self, run_id: str) -> UploadStateFiles:
        return UploadStateFiles(self.folder, run_id)

    def leader_request_path(self, run_id: str) -> Path:
        return formats.leader_request_path(self.folder.path, run_id)

    def copy_from(self, other: "Registry") -> None:
        """Copy the runs and their records, except leases, from another registry of these logs."""
        runs = other.read()
        with state_file.locked(self.folder.path):
            for run in runs:
                pattern = formats.run_file(Path(), glob.escape(run.id), "*").name
                for source in state_file.find(other.folder.path, pattern):
                    target = self.folder.path / source.name
                    if source.suffix == ".ledger":  # a real file, of formats 1 to 3
                        with source.open("rb") as old, atomic_write(target) as new:
                            shutil.copyfileobj(old, new)
                    elif not source.match(formats.LEASES):
                        state_file.write({target: state_file.read(source)}, self.folder.machine)
                self.state_files(run.id).save(other.upload_state_of(run))
            self._write(runs)

    def _content(self) -> Any:
        """Return the parsed `tbshim.json`. A file that is missing or still empty has no runs."""
        try:
            text = self.path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            text = b'{"runs": []}'
        try:
            return json.loads(text)
        except ValueError:
            return json.loads(state_file.read(self._copy_path) or text or b'{"runs": []}')

    def _read(self) -> list[RunRecord]:
        """Return the runs, converted if the file is of formats 1 to 3."""
        self._other_fields = {}
        self._to_migrate = {}
        try:
            content = self._content()
            entries = formats.from_plain(content["runs"], list[dict[str, Any]])
            if content.get("version") in migration.LEDGER_FORMATS:
                folders = content.get("folder"), self.folder.path, self._logs.path
                runs = [migration.record_of(entry, *folders) for entry in entries]
                self._to_migrate = {entry["id"]: entry for entry in entries}
            else:
                stream_lists = self._stream_lists()
                runs = formats.from_plain(entries, list[RunRecord])
                self._entries = {entry["id"]: entry for entry in entries}
                for run in runs:
                    run.streams = stream_lists.get(run.id, run.streams)
        except formats.DECODE_ERRORS as error:
            message = f"cannot read {self.folder}/{self.path.name}: {error}"
            raise UnreadableRegistry(message) from error
        self._other_fields = content | {"runs": None}
        return runs

    def _stream_lists(self) -> dict[str, StreamList]:
        """Return each run's streams. If the record is damaged, all streams get assigned again."""
        with contextlib.suppress(*formats.DECODE_ERRORS):
            return formats.decode(state_file.read(self.streams_path) or b"", dict[str, StreamList])
        return {}

    def _write(self, runs: list[RunRecord]) -> None:
        """Store the runs, and upload them if the folder is in an object store."""
        if not runs:
            return
        location = self._logs.location()
        entries = []
        for run in runs:
            if not self.original_of(run):  # the folder may have been moved here
                run.written_in = location
            entries.append(self._entries.get(run.id, {}) | formats.to_plain(run))
            del entries[-1]["streams"]
        content = {"version": None} | self._other_fields  # the version comes first
        content |= {"version": formats.FORMAT, "folder": location, "runs": entries}
        self._replace(content, {run.id: run.streams for run in runs})
        with contextlib.suppress(StoreError):  # the next edit tries again
            self.folder.upload([self.path.with_name(formats.STATE), self.path])

    def _replace(self, content: dict[str, Any], lists: dict[str, StreamList]) -> None:
        """Write what has changed. The lists go first, since one without its run does no harm."""
        text = json.dumps(content, indent=1).encode()
        records = {self.streams_path: formats.encode(lists), self._copy_path: text}
        changed = {path: new for path, new in records.items() if state_file.read(path) != new}
        state_file.write(changed, self.folder.machine)
        if (old := self.path.read_bytes()) != text:
            padded = text.ljust(len(old))  # valid JSON even before the truncation
            self.folder.machine.write_in_place(self.path, [(0, padded)], is_durable=True)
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
    """Return a log folder's registry: in the folder, or if that is read-only, in the state folder.

    A newer registry in another place is copied first; with `read_only`, it is returned instead.
    """
    registry = Registry(folder)
    is_read_only = is_folder_read_only(folder.path)
    others = []
    if is_read_only:
        formats.check_format(folder.path)
        others = [registry]
        registry = _registry_in_state_home(folder.location(), folder)
    elif not registry.has_runs():  # format 1 may have used either name in the state folder
        others = [_registry_in_state_home(url, folder) for url in (folder.url, f"{folder.url}/")]
    if not registry.has_runs():
        others += _registry_before_a_move(folder)
        for archive in journal_file.archive_folders(folder.path):
            others.append(Registry(LogFolder(archive, folder.machine), folder))
    if is_read_only and not read_only:
        registry.create()
        _save_location(folder)
    saved_at = registry.path.stat().st_mtime if others and registry.has_runs() else -math.inf
    if newer := [o for o in others if o.has_runs() and o.path.stat().st_mtime > saved_at]:
        if read_only:
            return newer[-1]
        registry.copy_from(newer[-1])
    return registry


def registry_for_command(folder: LogFolder) -> Registry:
    """Create the files that the folder lacks, and return `registry_for(folder)`."""
    if not is_folder_read_only(folder.path):
        Registry(folder).create()
    return registry_for(folder)


def _save_location(folder: LogFolder) -> None:
    """Store where a read-only folder is, so that its runs are found after it is moved."""
    if file := _first_event_file(folder):
        path = _location_file(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or _registry_before_a_move(folder):
            path.write_bytes(os.fsencode(folder.location()))


def _registry_before_a_move(folder: LogFolder) -> list[Registry]:
    """Return the registry that the folder had when it was synced read-only, if it has one."""
    with contextlib.suppress(OSError):
        if file := _first_event_file(folder):
            location = os.fsdecode(_location_file(file).read_bytes())
            is_copy = location != folder.location() and Path(location, file.name).exists()
            if not is_copy:
                return [_registry_in_state_home(location, folder)]
    return []


def _first_event_file(folder: LogFolder) -> Path | None:
    return min(folder.path.glob("*tfevents*"), default=None)


def _location_file(file: Path) -> Path:
    """Return the file that stores the location of the folder with this first event file."""
    name = hashlib.sha256(os.fsencode(f"{file.name} {fingerprint_of(file)}")).hexdigest()[:16]
    return state_home() / "read-only" / name


def is_folder_read_only(folder: Path) -> bool:
    """Return whether a folder cannot be written, or is missing and cannot be created."""
    if not folder.exists():
        return not os.access(next(filter(Path.exists, folder.parents)), os.W_OK, effective_ids=True)
    has_write_bit = folder.stat().st_mode & 0o222  # root may write anyway, but should not
    return not (has_write_bit and os.access(folder, os.W_OK, effective_ids=True))


def _registry_in_state_home(location: str, logs: LogFolder) -> Registry:
    name = hashlib.sha256(os.fsencode(location)).hexdigest()[:16]
    return Registry(LogFolder(state_home() / name, logs.machine), logs)
