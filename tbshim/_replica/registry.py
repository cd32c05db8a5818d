"""Remembers which W&B run a log folder belongs to, and gives each run one writer at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import hashlib
import itertools
import json
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from tbshim._base.guard import Reporter
from tbshim._events.appender import is_remote
from tbshim._replica.ledger import Ledger

FILE_NAME = "tbshim.json"
FIRST_SEAT = "main"
_VERSION = 1

_held: dict[str, IO[bytes]] = {}  # this process's ledgers, by run id
_open_locks: set[IO[bytes]] = set()
_process_lock = threading.Lock()


class UnreadableIdentity(Exception):
    pass


@dataclass
class Identity:
    """One run of a log folder; docs/formats.md describes each field."""

    id: str
    seat: str = FIRST_SEAT
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    url: str | None = None
    owners: list[str] = field(default_factory=list)
    axes: dict[str, str] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    exit_code: int | None = 0
    safe_step: int = 0
    offline_file: str | None = None

    def belongs_to(self, project: str | None, entity: str | None) -> bool:
        pairs = (self.project, project), (self.entity, entity)
        return all(
            not (ours and theirs) or ours.lower() == theirs.lower() for ours, theirs in pairs
        )


class Claim:
    """The sole right to feed a run. It is the lock on the run's ledger, so it dies with us."""

    def __init__(self, folder: Path, identity: Identity, reporter: Reporter) -> None:
        self.folder, self.identity, self._reporter = folder, identity, reporter
        self._open_ledger()

    def update(self, **changes: Any) -> None:
        """Change the stored identity. If the disk fails, the next update makes up for it."""
        self.identity = dataclasses.replace(self.identity, **changes)
        try:
            with locked(self.folder):
                self.store(read_identities(self.folder))
        except (OSError, UnreadableIdentity) as error:
            self._reporter.failure(f"cannot update {self.folder / FILE_NAME}", error)

    def store(self, known: list[Identity]) -> None:
        ids = [identity.id for identity in known]
        index = ids.index(self.identity.id) if self.identity.id in ids else len(ids)
        runs = [*known[:index], self.identity, *known[index + 1 :]]
        content = {"version": _VERSION, "runs": [dataclasses.asdict(run) for run in runs]}
        draft = self.folder / f".{FILE_NAME}.new"
        with draft.open("w") as file:
            json.dump(content, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.folder / FILE_NAME)

    def move_to(self, run_id: str, owners: list[str]) -> None:
        """Forget this run, which the server refused, and put another in its place."""
        self.release()
        refused = self.identity.id
        self.identity = dataclasses.replace(self.identity, id=run_id, owners=owners, safe_step=0)
        with locked(self.folder):
            self._open_ledger()
            self.store([run for run in read_identities(self.folder) if run.id != refused])

    def release(self) -> None:
        _held.pop(self.identity.id, None)
        self.ledger.file.close()

    def _open_ledger(self) -> None:
        file = _ledger_path(self.folder, self.identity.id).open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            risk = "so a second process could share its W&B run"
            self._reporter.once("lock", f"cannot lock files in {self.folder}, {risk}: {error}")
        _held[self.identity.id] = file
        self.ledger = Ledger(file)


def new_run_id() -> str:
    return secrets.token_hex(6)


def claim_for_writer(folder: Path, wish: Identity, fresh: bool, reporter: Reporter) -> Claim:
    """Claim the run that `wish.id` names, else the seat's stored run, else a new one."""
    with locked(folder):
        try:
            known = read_identities(folder)
        except UnreadableIdentity as error:
            aside = (folder / FILE_NAME).replace(folder / f"{FILE_NAME}.unreadable")
            reporter.say(f"{error}; it is now {aside.name}, and a new W&B run starts")
            known = []
        taken = {run.seat for run in known if is_live(folder, run.id)}
        seat = next(seat for seat in _numbered(wish.seat) if seat not in taken)
        if wish.id:
            run_id = next(name for name in _numbered(wish.id) if not is_live(folder, name))
            stored = [run for run in known if run.id == run_id]
        else:
            run_id = new_run_id()
            stored = [] if fresh else [run for run in known if run.seat == seat][-1:]
        resumable = stored and stored[0].belongs_to(wish.project, wish.entity)
        base = stored[0] if resumable else Identity(run_id)
        identity = dataclasses.replace(
            wish,
            id=base.id,
            seat=seat,
            project=wish.project or base.project,
            entity=wish.entity or base.entity,
            name=wish.name or base.name,
            url=base.url,
            owners=list(dict.fromkeys(base.owners + wish.owners)),
            safe_step=base.safe_step,
            offline_file=base.offline_file,
        )
        if seat != wish.seat or wish.id not in ("", identity.id):
            reporter.say(f"another writer is live, so this one has its own W&B run, {identity.id}")
        claim = Claim(folder, identity, reporter)
        with contextlib.suppress(OSError):  # reported, and tried again, once the run has started
            claim.store([run for run in known if run.id != identity.id])
        return claim


def read_identities(folder: Path) -> list[Identity]:
    path = folder / FILE_NAME
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != _VERSION:
            raise ValueError(f"it has format version {content['version']}; upgrade tbshim")
        return [Identity(**run) for run in content["runs"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableIdentity(f"cannot read {path}: {error}") from error


def is_live(folder: Path, run_id: str) -> bool:
    try:
        with _ledger_path(folder, run_id).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass  # no ledger yet, or a file system without locks
    return run_id in _held


def state_folder(log_dir: str) -> Path:
    """The log folder; or, if that is remote or read-only, its twin in the user's state folder."""
    folder = Path(log_dir)
    if not is_remote(log_dir):
        log_dir = os.path.realpath(folder)
        if not folder.exists() or (os.access(folder, os.W_OK) and folder.stat().st_mode & 0o222):
            return folder
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return home / "tbshim" / hashlib.sha256(os.fsencode(log_dir)).hexdigest()[:16]


def copy_newer_state(source: Path, twin: Path) -> None:
    """Let a read-only folder's twin start from what the folder's writer knew."""
    ours, theirs = twin / FILE_NAME, source / FILE_NAME
    if theirs.exists() and (not ours.exists() or theirs.stat().st_mtime > ours.stat().st_mtime):
        twin.mkdir(parents=True, exist_ok=True)
        for path in (*source.glob(_ledger_path(source, "*").name), theirs):
            shutil.copyfile(path, twin / path.name)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder's identities still, for a moment."""
    folder.mkdir(parents=True, exist_ok=True)
    with _process_lock, (folder / ".tbshim.lock").open("ab", buffering=0) as file:
        _open_locks.add(file)
        try:
            with contextlib.suppress(OSError):  # Claim reports a file system without locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield
        finally:
            _open_locks.discard(file)


def _ledger_path(folder: Path, run_id: str) -> Path:
    return folder / f"tbshim-{run_id}.ledger"


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))


def _drop_inherited_locks() -> None:
    """A DataLoader worker that outlives its parent must not keep the parent's run locked."""
    global _process_lock
    _process_lock = threading.Lock()
    for file in (*_held.values(), *_open_locks):
        file.close()
    _held.clear()
    _open_locks.clear()


os.register_at_fork(after_in_child=_drop_inherited_locks)
