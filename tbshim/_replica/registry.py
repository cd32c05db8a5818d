"""Remembers which W&B runs a log folder has, and gives each one follower at a time."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tbshim._base import leases, locks, stores
from tbshim._base.guard import Reporter
from tbshim._base.leases import Holder, Lease
from tbshim._base.worker import Worker
from tbshim._events.journal import FORMAT, REGISTRY, check_format
from tbshim._replica.identity import MAIN_SLOT, Identity, new_run_id
from tbshim._replica.ledger import Ledger

_DISK_SECONDS = 2

# wandb takes a run id once in a process, whatever the folder.
_claimed: dict[tuple[int, str], object] = {}  # by process and run id


class UnreadableRegistry(Exception):
    pass


class Claim:
    """The sole right to feed a run. Make it while the registry is being edited."""

    def __init__(
        self,
        log_dir: str,
        folder: Path,
        identity: Identity,
        reporter: Reporter,
        holder: Holder = Holder.LIVE,
    ) -> None:
        self.log_dir, self.folder, self.identity = log_dir, folder, identity
        self._reporter, self._seen = reporter, set(identity.owners)
        self._disk = Worker(REGISTRY, reporter.failure)
        self._take(holder)

    def update(self, **changes: Any) -> None:
        """Change the stored identity. If the disk fails, the next update makes up for it."""
        before = self.identity.id
        vars(self.identity).update(changes)
        if before != self.identity.id:
            self.release(before)
            self._take(self.lease.holder)
        self._disk.put(lambda: self._store(before)).wait(_DISK_SECONDS)

    def retire_all_but(self, heirs: list[str], **changes: Any) -> None:
        """The other streams are no longer part of the run."""
        others = [stream for stream in self.identity.owners if stream not in heirs]
        self.update(owners=heirs, retired=self.identity.retired + others, **changes)

    def release(self, run_id: str | None = None) -> None:
        self.ledger.close()
        self.lease.release()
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

    def _take(self, holder: Holder) -> None:
        self.ledger = Ledger(ledger_path(self.folder, self.identity.id), self._reporter)
        self.lease = Lease(_lease_path(self.folder, self.identity.id), holder)
        _claimed[os.getpid(), self.identity.id] = self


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
    wanted, is_programs = settings.get("run_id"), "home" in settings
    if not (is_programs and live_in):  # a copy of a folder has its own run, under another id
        wanted = next((run.id for run in reversed(runs) if wanted in run.copied_from), wanted)
    if wanted:
        run_id = next(name for name in _numbered(wanted) if not is_taken(name) and take(name))
        stored = [run for run in runs if run.id == run_id]
    else:
        run_id = new_run_id()
        is_fresh = settings.get("resume") == "never" or "fork_from" in settings
        stored = [] if is_fresh else [run for run in runs if run.seat == slot]
    project, entity = settings.get("project"), settings.get("entity")
    run = stored[-1] if stored and stored[-1].belongs_to(project, entity) else Identity(run_id)
    run.seat, run.project, run.entity = slot, project or run.project, entity or run.entity
    if wanted != run.id and (is_programs or settings.get("mode") == "shared"):
        run.part_of = wanted  # another process feeds the same run, with a ledger of its own
    for other in runs:
        other.owners = [owner for owner in other.owners if owner != stream]
    run.owners.append(stream)
    runs[:] = [*(other for other in runs if other.id != run.id), run]
    return run


def holder_of_run(folder: Path, run_id: str) -> Holder:
    if (os.getpid(), run_id) in _claimed or locks.is_flocked(ledger_path(folder, run_id)):
        return Holder.LIVE
    return leases.holder_of(_lease_path(folder, run_id))


def is_fed(folder: Path, run_id: str) -> bool:
    return holder_of_run(folder, run_id) is not Holder.NOBODY


def read_runs(folder: Path) -> list[Identity]:
    """In a copy of a folder that is still where it was, each run is a new one."""
    check_format(folder)
    path = folder / REGISTRY
    try:
        stored = json.loads(path.read_bytes())
        runs = [Identity.from_stored(run) for run in stored["runs"]]
    except FileNotFoundError:
        return []
    except (ValueError, KeyError, TypeError) as error:
        raise UnreadableRegistry(f"cannot read {stores.shown(path)}: {error}") from error
    is_copy = _is_copy(folder, stored.get("folder"), {run.id for run in runs})
    return [run.for_copy_at(_location(folder)) for run in runs] if is_copy else runs


@contextlib.contextmanager
def editing(folder: Path) -> Iterator[list[Identity]]:
    """Hold a folder's runs still for a moment, and store them if they were changed."""
    check_format(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locks.exclusively(folder / ".tbshim.lock"):
        leases.remove_abandoned(folder)
        yield (runs := read_runs(folder))
        _write_runs(folder, runs)


def state_folder(log_dir: str, read_only: bool = False) -> Path:
    """The log folder; or, if that cannot be written, its twin in the user's state folder."""
    folder = Path(log_dir)
    may_write = os.access(folder, os.W_OK, effective_ids=True)
    if not folder.exists() or (may_write and folder.stat().st_mode & 0o222):
        url = stores.url_of(folder) or f"file://{folder}"  # format 1 kept a URL's runs in a twin
        state, earlier = folder, [_twin(url), _twin(f"{url}/")]
        earlier = [] if (folder / REGISTRY).exists() else earlier
    else:
        check_format(folder)
        state, earlier = _twin(os.path.realpath(folder)), [folder]
    ours = state / REGISTRY
    for theirs in (path / REGISTRY for path in earlier if (path / REGISTRY).exists()):
        if not ours.exists() or theirs.stat().st_mtime > ours.stat().st_mtime:
            if read_only:
                return theirs.parent
            state.mkdir(parents=True, exist_ok=True)
            for path in theirs.parent.glob(ledger_path(state, "*").name):
                shutil.copyfile(path, state / path.name)
            _write_runs(state, read_runs(theirs.parent))
    return state


def ledger_path(folder: Path, run_id: str) -> Path:
    return folder / f"tbshim-{run_id}.ledger"


def _lease_path(folder: Path, run_id: str) -> Path:
    return folder / f"tbshim-{run_id}.run.lease"


def _write_runs(folder: Path, runs: list[Identity]) -> None:
    stored = {"version": FORMAT, "folder": _location(folder)}
    path, draft = folder / REGISTRY, folder / f".{REGISTRY}.{os.getpid()}"
    text = json.dumps(stored | {"runs": list(map(dataclasses.asdict, runs))}, indent=1)
    if runs and not (path.exists() and path.read_text() == text):
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    with contextlib.suppress(stores.StoreError):  # the next edit tries again
        stores.push([path])


def _location(folder: Path) -> str:
    return stores.url_of(folder) or os.path.realpath(folder)


def _is_copy(folder: Path, origin: str | None, run_ids: set[str]) -> bool:
    if origin in (None, _location(folder)) or ("://" in str(origin)) != bool(stores.url_of(folder)):
        return False
    original = Path(stores.local_folder(str(origin)), REGISTRY)
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        # By the inode alone: one file system may be mounted in two places.
        if stores.url_of(folder) or original.parent.stat().st_ino != folder.stat().st_ino:
            theirs = json.loads(stores.read(original) or b"")["runs"]
            return any(run["id"] in run_ids for run in theirs)
    return False


def _twin(name: str) -> Path:
    return stores.state_home() / hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _numbered(name: str) -> Iterator[str]:
    return itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
