"""Remembers which W&B runs a log folder has, and gives each one follower at a time."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._base import locks
from tbshim._base.guard import Reporter
from tbshim._base.worker import Worker
from tbshim._events.appender import is_remote
from tbshim._events.journal import FORMAT, REGISTRY, check_format
from tbshim._replica.ledger import Ledger

MAIN_SLOT = "main"
COPY_SLOT = "copy"  # a run in another project, which takes every stream of the folder
_DISK_SECONDS = 2

# wandb takes a run id once in a process, whatever the folder.
_claimed: dict[tuple[int, str], object] = {}  # by process and run id


class UnreadableRegistry(Exception):
    pass


@dataclass
class Identity:
    """One run of a log folder; docs/formats.md describes each field."""

    id: str
    seat: str = MAIN_SLOT
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    url: str | None = None
    owners: list[str] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)
    labels: dict[str, Any] = field(default_factory=dict)
    added_axes: list[dict[str, str]] = field(default_factory=list)
    alerted: dict[str, int] = field(default_factory=dict)
    axes: dict[str, str] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    exit_code: int | None = 0
    safe_step: int = 0
    offline_file: str | None = None
    branched: list[str] = field(default_factory=list)
    is_shared: bool = False
    part_of: str | None = None

    @property
    def wandb_id(self) -> str:
        return self.part_of or self.id

    def belongs_to(self, project: str | None, entity: str | None) -> bool:
        pairs = (self.project, project), (self.entity, entity)
        return all(not (a and b) or a.lower() == b.lower() for a, b in pairs)


class Claim:
    """The sole right to feed a run. It is the lock on the run's ledger, so it dies with us."""

    def __init__(self, log_dir: str, folder: Path, identity: Identity, reporter: Reporter) -> None:
        self.log_dir, self.folder, self.identity = log_dir, folder, identity
        self._reporter, self._seen = reporter, set(identity.owners)
        self._disk = Worker(REGISTRY, reporter.failure)
        self._open_ledger()

    def update(self, **changes: Any) -> None:
        """Change the stored identity. If the disk fails, the next update makes up for it."""
        before = self.identity.id
        vars(self.identity).update(changes)
        if before != self.identity.id:
            self.release(before)
            self._open_ledger()
        self._disk.put(lambda: self._store(before)).wait(_DISK_SECONDS)

    def retire_all_but(self, heirs: list[str], **changes: Any) -> None:
        """The other streams are no longer part of the run."""
        others = [stream for stream in self.identity.owners if stream not in heirs]
        self.update(owners=heirs, retired=self.identity.retired + others, **changes)

    def release(self, run_id: str | None = None) -> None:
        self.ledger.close()
        _claimed.pop((os.getpid(), run_id or self.identity.id), None)

    def _store(self, in_place_of: str) -> None:
        try:
            with editing(self.folder) as runs:
                ids = [run.id for run in runs]
                index = ids.index(in_place_of) if in_place_of in ids else len(ids)
                stored = runs[index].owners if index < len(runs) else []
                run = self.identity  # a writer without W&B may have been added meanwhile
                run.owners += [s for s in stored if s not in (*run.owners, *self._seen)]
                self._seen.update(run.owners)
                runs[index : index + 1] = [run]
        except (OSError, UnreadableRegistry) as error:
            self._reporter.failure(f"cannot update {self.folder / REGISTRY}", error)

    def _open_ledger(self) -> None:
        path = _ledger_path(self.folder, self.identity.id)
        self.ledger = Ledger(locks.hold(path), self._reporter)
        _claimed[os.getpid(), self.identity.id] = self
        if not locks.is_held(path):
            risk = "so a second process could share its W&B run"
            self._reporter.once("lock", f"cannot lock files in {self.folder}, {risk}")


def new_run_id() -> str:
    return secrets.token_hex(6)


def enrol(
    runs: list[Identity],
    stream: str,
    settings: Mapping[str, Any],
    live_in: Path | None = None,
) -> Identity:
    """Give a stream to the run that it names, else to the last in its slot, else to a new one.

    A writer that is to feed the run names its state folder, and passes over runs that are fed.
    """

    def is_taken(run_id: str) -> bool:
        return live_in is not None and is_fed(live_in, run_id)

    def take(run_id: str) -> bool:
        return live_in is None or _claimed.setdefault((os.getpid(), run_id), stream) == stream

    taken = {run.seat for run in runs if is_taken(run.id)}
    slot = next(s for s in _numbered(settings.get("slot", MAIN_SLOT)) if s not in taken)
    if wanted := settings.get("run_id"):
        run_id = next(name for name in _numbered(wanted) if not is_taken(name) and take(name))
        stored = [run for run in runs if run.id == run_id]
    else:
        run_id = new_run_id()
        is_fresh = settings.get("resume") == "never" or "fork_from" in settings
        stored = [] if is_fresh else [run for run in runs if run.seat == slot]
    project, entity = settings.get("project"), settings.get("entity")
    run = stored[-1] if stored and stored[-1].belongs_to(project, entity) else Identity(run_id)
    run.seat, run.project, run.entity = slot, project or run.project, entity or run.entity
    if wanted != run.id and ("home" in settings or settings.get("mode") == "shared"):
        run.part_of = wanted  # another process feeds the same run, with a ledger of its own
    for other in runs:
        other.owners = [owner for owner in other.owners if owner != stream]
    run.owners.append(stream)
    runs[:] = [*(other for other in runs if other.id != run.id), run]
    return run


def is_fed(folder: Path, run_id: str) -> bool:
    return (os.getpid(), run_id) in _claimed or locks.is_held(_ledger_path(folder, run_id))


def read_runs(folder: Path) -> list[Identity]:
    check_format(folder)
    path = folder / REGISTRY
    try:
        return [Identity(**run) for run in json.loads(path.read_bytes())["runs"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableRegistry(f"cannot read {path}: {error}") from error


@contextlib.contextmanager
def editing(folder: Path) -> Iterator[list[Identity]]:
    """Hold a folder's runs still for a moment, and store them if they were changed."""
    check_format(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locks.hold(folder / ".tbshim.lock", wait=True):
        runs = read_runs(folder)
        before = list(map(dataclasses.asdict, runs))
        yield runs
        if (after := list(map(dataclasses.asdict, runs))) != before:
            with (draft := folder / f".{REGISTRY}.new").open("w") as file:
                json.dump({"version": FORMAT, "runs": after}, file, indent=1)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(folder / REGISTRY)


def state_folder(log_dir: str) -> Path:
    """The log folder; or, if that is remote or read-only, its twin in the user's state folder."""
    folder = Path(log_dir)
    if not is_remote(log_dir):
        log_dir = os.path.realpath(folder)
        if not folder.exists() or (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222):
            return folder
        check_format(folder)
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    twin = home / "tbshim" / hashlib.sha256(os.fsencode(log_dir)).hexdigest()[:16]
    ours, theirs = twin / REGISTRY, folder / REGISTRY
    if theirs.exists() and (not ours.exists() or theirs.stat().st_mtime > ours.stat().st_mtime):
        twin.mkdir(parents=True, exist_ok=True)  # it starts from what the folder's writer knew
        for path in (*folder.glob(_ledger_path(folder, "*").name), theirs):
            shutil.copyfile(path, twin / path.name)
    return twin


def _ledger_path(folder: Path, run_id: str) -> Path:
    return folder / f"tbshim-{run_id}.ledger"


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
