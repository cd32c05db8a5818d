"""What a log folder remembers of one W&B run. docs/formats.md describes each field."""

import dataclasses
import hashlib
import os
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAIN_SLOT = "main"
COPY_SLOT = "copy"  # a run in another project, which takes every stream of the folder


@dataclass
class Identity:
    id: str
    seat: str = MAIN_SLOT
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    url: str | None = None
    owners: list[str] = field(default_factory=list)
    retired: list[str] = field(default_factory=list)
    labels: dict[str, Any] = field(default_factory=dict)
    given: dict[str, Any] = field(default_factory=dict)
    added_axes: list[dict[str, str]] = field(default_factory=list)
    alerted: dict[str, int] = field(default_factory=dict)
    axes: dict[str, str] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    exit_code: int | None = 0
    safe_step: int = 0
    on_server: int = 0
    was_offline: bool = False
    offline_file: str | None = None
    unconfirmed_files: str | None = None
    fingerprint: str | None = None
    branched: list[str] = field(default_factory=list)
    is_shared: bool = False
    part_of: str | None = None
    copied_from: list[str] = field(default_factory=list)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Identity":
        is_offline = bool(stored.get("offline_file"))  # format 1 has neither of these
        on_server = 0 if is_offline else stored.get("safe_step", 0)
        stored = {"was_offline": is_offline, "on_server": on_server} | stored
        return cls(**stored)

    @property
    def wandb_id(self) -> str:
        return self.part_of or self.id

    @property
    def has_unseen_part(self) -> bool:
        """An offline part has yet to be compared with the server. A shared run cannot be."""
        return bool(self.offline_file) or (self.was_offline and not self.is_shared)

    def belongs_to(self, project: str | None, entity: str | None) -> bool:
        pairs = (self.project, project), (self.entity, entity)
        return all(not (a and b) or a.lower() == b.lower() for a, b in pairs)

    def unconfirmed_media(self, folder: Path) -> dict[str, Path]:
        """By their names in the run, the newest first."""
        if self.unconfirmed_files is None:
            return {}
        files = Path(os.path.normpath(folder / self.unconfirmed_files))
        paths = [path for path in files.glob("media/**/*") if path.is_file()]
        paths.sort(key=lambda path: -path.stat().st_mtime)
        return {str(path.relative_to(files)): path for path in paths}

    def for_copy_at(self, location: str) -> "Identity":
        """A run that has nothing yet. Copying to the same place again gives the same one."""
        run_id = hashlib.sha256(os.fsencode(f"{self.id} {location}")).hexdigest()[:12]
        progress = ["name", "url", "safe_step", "on_server", "was_offline", "offline_file"]
        progress += ["unconfirmed_files", "fingerprint", "is_shared", "part_of"]
        fresh = {name: getattr(Identity, name) for name in progress}
        earlier = [*self.copied_from, self.wandb_id]
        return dataclasses.replace(self, id=run_id, copied_from=earlier, **fresh)


def known_streams(runs: list[Identity]) -> list[str]:
    """Those that have been given a run."""
    return [s for run in runs if run.seat != COPY_SLOT for s in (*run.owners, *run.retired)]


def new_run_id() -> str:
    return secrets.token_hex(6)
