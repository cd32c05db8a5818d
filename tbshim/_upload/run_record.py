"""A run's entry in `tbshim.json`. docs/formats.md describes each stored field."""

import copy
import hashlib
import os
import re
import secrets
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tbshim._folder.encoder import stream_of_file
from tbshim._upload.client import RunPath

MAIN_KEY = "main"
OTHER_PROJECT_KEY = "copy"  # of a run that a sync made there from all of the folder's streams
REPLACED_KEY = "replaced"  # of a run whose streams `tbshim rebuild` has given to a new one

_STORED_TYPES: list[tuple[Any, str]] = [
    (str, "id seat"),
    (str | None, "project entity name url last_error offline_file unconfirmed_files part_of"),
    (int, "safe_step on_server confirmed_rows was_offline is_shared all_branches is_rebuilt"),
    (int | None, "exit_code server_rows confirmed_step"),
    (int | float, "rebuilt_at"),
    (int | float | None, "confirmed_at"),
    (list[str], "owners retired exclude branched copied_from"),
    (list[dict[str, str]], "added_axes"),
    (dict[str, str], "axes rename marks"),
    (dict[str, int | float], "alerted cut_at seen_live rebuilt_to"),
    (dict, "labels given"),
]


@dataclass
class RunAddress:
    """Where the run is in W&B, and what it is called there."""

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    url: str | None = None  # None until the run has been online
    is_shared: bool = False  # wandb's `mode="shared"`
    # The id in W&B, if this record has a local one such as `abc-2` because another uploader holds
    # `abc` and both write to the same run.
    part_of: str | None = None

    def is_in(self, project: str | None, entity: str | None) -> bool:
        """Return whether the run may be in this project and entity. None stands for any."""
        return _may_be_same(self.project, project) and _may_be_same(self.entity, entity)


@dataclass
class StreamList:
    """The streams that belong to the run."""

    active: list[str] = field(default_factory=list)  # oldest first
    retired: list[str] = field(default_factory=list)  # cut off by a rewind or by a deleted run
    branches_made: list[str] = field(default_factory=list)  # rewinds and forks
    # By stream or bare file that a rewind has retired: the position up to which the run has it.
    cut_at: dict[str, int] = field(default_factory=dict)
    marks: dict[str, str] = field(default_factory=dict)  # by bare file; see `file_identity`
    # By stream: the latest start of another stream at which it was still being written.
    seen_live: dict[str, float] = field(default_factory=dict)

    def __contains__(self, stream: str) -> bool:
        return stream in self.active or stream in self.retired

    def add(self, streams: list[str]) -> None:
        self.active = list(dict.fromkeys([*self.active, *streams]))

    def remove(self, stream: str) -> None:
        self.active = [other for other in self.active if other != stream]

    def retire_all_but(self, kept: list[str]) -> None:
        self.retired += [stream for stream in self.active if stream not in kept]
        self.active = list(kept)

    def as_a_copy_needs_them(self) -> list[str]:
        """A new run must also be sent what this one had before a rewind."""
        cut = {stream_of_file(name) for name in self.cut_at} | self.cut_at.keys()
        return [*(s for s in self.retired if s in cut or os.path.basename(s) in cut), *self.active]


@dataclass
class SyncFlags:
    """The flags of earlier `tbshim sync` commands, which later ones keep to."""

    given: dict[str, Any] = field(default_factory=dict)  # labels, exclude and rename
    added_axes: list[dict[str, str]] = field(default_factory=list)  # for pass 1, 2 and so on

    def add(self, given: dict[str, Any], axes: dict[str, str]) -> None:
        """Remember a command's flags. Axes that are new start another pass."""
        self.given.update(given)
        so_far = {}
        if self.added_axes:
            so_far = self.added_axes[-1]
        if not axes.items() <= so_far.items():
            self.added_axes.append(so_far | axes)


@dataclass
class WithoutJournal:
    """What a journal would say, for the streams that have none."""

    axes: dict[str, str] = field(default_factory=dict)
    exclude: list[str] = field(default_factory=list)
    rename: dict[str, str] = field(default_factory=dict)
    exit_code: int | None = 0  # None if the last writer was killed

    def tag_settings(self) -> dict[str, Any]:
        return {"axes": self.axes, "exclude": self.exclude, "rename": self.rename}


@dataclass(frozen=True)
class Confirmed:
    """How much of the ledger the server is known to have."""

    next_step: int = 0  # it has every row of the ledger below this `_step`
    ledger_rows: int = 0  # that is this many
    # How many rows it has below that `_step`, with those that others logged. None if not known.
    server_rows: int | None = 0
    last_step: int | None = None  # the training step of the last of our rows
    time: float | None = None  # when the server confirmed that row


@dataclass
class UploadHistory:
    """What is known to have been sent, besides what the ledger says."""

    steps_in_run: int = 0  # every row below this `_step` is in the run, be it online or offline
    confirmed: Confirmed = Confirmed()
    last_error: str | None = None  # with the server's address; None once a later row is confirmed
    offline_file: str | None = None  # wandb's file, if the run was last written offline
    was_offline: bool = False  # at some time since it was last compared with the server
    media_folder: str | None = None  # wandb's folder with files that may not have been uploaded
    fingerprint: str | None = None  # of the streams, when the run was last finished whole
    labels: dict[str, Any] = field(default_factory=dict)  # as last sent
    alerted: dict[str, int] = field(default_factory=dict)  # by stream: up to which position


@dataclass
class Rebuild:
    """Says that `tbshim rebuild` has made the run. For any other, `ends` is empty."""

    # By stream or bare file: how far it had got. All before that is read in the order of steps.
    ends: dict[str, int] = field(default_factory=dict)
    time: float = 0
    keeps_all_branches: bool = False
    is_done: bool = False


@dataclass
class RunRecord:
    """One run of a log folder. Paths in it are relative to the folder of `tbshim.json`."""

    id: str
    # A restart continues the last run with its key. Stored as `seat`, and in journals as `slot`.
    key: str = MAIN_KEY
    address: RunAddress = field(default_factory=RunAddress)
    streams: StreamList = field(default_factory=StreamList)
    sync_flags: SyncFlags = field(default_factory=SyncFlags)
    without_journal: WithoutJournal = field(default_factory=WithoutJournal)
    upload: UploadHistory = field(default_factory=UploadHistory)
    rebuild: Rebuild = field(default_factory=Rebuild)
    # The runs of the original folders, and those that a rebuild has replaced.
    copied_from: list[str] = field(default_factory=list)
    unknown: dict[str, Any] = field(default_factory=dict)  # stored fields of a later release

    @property
    def is_main(self) -> bool:
        return self.key == MAIN_KEY

    @property
    def wandb_id(self) -> str:
        return self.address.part_of or self.id

    @property
    def path(self) -> RunPath:
        return RunPath(self.address.entity, self.address.project, self.wandb_id)

    @property
    def needs_offline_check(self) -> bool:
        """Whether an offline part has yet to be compared with the server.

        A shared run cannot be read back, so for it this is true only while it is offline.
        """
        if self.upload.offline_file:
            return True
        return self.upload.was_offline and not self.address.is_shared

    def unconfirmed_media(self, folder: Path) -> dict[str, Path]:
        """Return the files that may not have been uploaded, newest first, by name in the run."""
        if self.upload.media_folder is None:
            return {}
        files = Path(os.path.normpath(folder / self.upload.media_folder))
        paths = [path for path in files.glob("media/**/*") if path.is_file()]
        paths.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        return {str(path.relative_to(files)): path for path in paths}

    def for_copy_at(self, location: str) -> "RunRecord":
        """Return the run for a copy of the folder. The same place always gets the same id."""
        run = copy.deepcopy(self)
        run.id = hashlib.sha256(os.fsencode(f"{self.id} {location}")).hexdigest()[:12]
        run.address = RunAddress(self.address.project, self.address.entity)
        run.upload = UploadHistory(labels=run.upload.labels, alerted=run.upload.alerted)
        run.streams.active = run.streams.as_a_copy_needs_them()
        run.copied_from.append(self.wandb_id)
        return run

    def to_stored(self) -> dict[str, Any]:
        """Return the record as `tbshim.json` holds it. These names never change."""
        return self.unknown | {
            "id": self.id,
            "seat": self.key,
            "project": self.address.project,
            "entity": self.address.entity,
            "name": self.address.name,
            "url": self.address.url,
            "owners": self.streams.active,
            "retired": self.streams.retired,
            "cut_at": self.streams.cut_at,
            "marks": self.streams.marks,
            "seen_live": self.streams.seen_live,
            "labels": self.upload.labels,
            "given": self.sync_flags.given,
            "added_axes": self.sync_flags.added_axes,
            "alerted": self.upload.alerted,
            "axes": self.without_journal.axes,
            "exclude": self.without_journal.exclude,
            "rename": self.without_journal.rename,
            "exit_code": self.without_journal.exit_code,
            "safe_step": self.upload.steps_in_run,
            "on_server": self.upload.confirmed.next_step,
            "confirmed_rows": self.upload.confirmed.ledger_rows,
            "server_rows": self.upload.confirmed.server_rows,
            "confirmed_step": self.upload.confirmed.last_step,
            "confirmed_at": self.upload.confirmed.time,
            "last_error": self.upload.last_error,
            "was_offline": self.upload.was_offline,
            "offline_file": self.upload.offline_file,
            "unconfirmed_files": self.upload.media_folder,
            "fingerprint": self.upload.fingerprint,
            "branched": self.streams.branches_made,
            "is_shared": self.address.is_shared,
            "part_of": self.address.part_of,
            "copied_from": self.copied_from,
            "rebuilt_to": self.rebuild.ends,
            "rebuilt_at": self.rebuild.time,
            "all_branches": self.rebuild.keeps_all_branches,
            "is_rebuilt": self.rebuild.is_done,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "RunRecord":
        """The reverse of `to_stored`. Raises KeyError or TypeError if it is no such record."""
        defaults = cls(stored["id"]).to_stored()
        defaults["server_rows"] = None  # formats 1 and 2 did not count them
        # Format 1 has neither of these fields.
        defaults["was_offline"] = bool(stored.get("offline_file"))
        if not defaults["was_offline"]:
            defaults["on_server"] = stored.get("safe_step", 0)
        stored = defaults | stored
        _check_types(stored)
        return cls(
            id=stored["id"],
            key=stored["seat"],
            address=RunAddress(
                project=stored["project"],
                entity=stored["entity"],
                name=stored["name"],
                url=stored["url"],
                is_shared=stored["is_shared"],
                part_of=stored["part_of"],
            ),
            streams=StreamList(
                active=stored["owners"],
                retired=stored["retired"],
                branches_made=stored["branched"],
                cut_at=stored["cut_at"],
                marks=stored["marks"],
                seen_live=stored["seen_live"],
            ),
            sync_flags=SyncFlags(given=stored["given"], added_axes=stored["added_axes"]),
            without_journal=WithoutJournal(
                axes=stored["axes"],
                exclude=stored["exclude"],
                rename=stored["rename"],
                exit_code=stored["exit_code"],
            ),
            upload=UploadHistory(
                steps_in_run=stored["safe_step"],
                confirmed=Confirmed(
                    next_step=stored["on_server"],
                    ledger_rows=stored["confirmed_rows"],
                    server_rows=stored["server_rows"],
                    last_step=stored["confirmed_step"],
                    time=stored["confirmed_at"],
                ),
                last_error=stored["last_error"],
                offline_file=stored["offline_file"],
                was_offline=stored["was_offline"],
                media_folder=stored["unconfirmed_files"],
                fingerprint=stored["fingerprint"],
                labels=stored["labels"],
                alerted=stored["alerted"],
            ),
            rebuild=Rebuild(
                ends=stored["rebuilt_to"],
                time=stored["rebuilt_at"],
                keeps_all_branches=stored["all_branches"],
                is_done=stored["is_rebuilt"],
            ),
            copied_from=stored["copied_from"],
            unknown={name: value for name, value in stored.items() if name not in defaults},
        )


def assigned_streams(runs: list[RunRecord]) -> list[str]:
    """Return the streams that have been given a run."""
    own_runs = [run for run in runs if run.key != OTHER_PROJECT_KEY]
    return [stream for run in own_runs for stream in (*run.streams.active, *run.streams.retired)]


def new_run_id() -> str:
    return secrets.token_hex(6)


def _check_types(stored: dict[str, Any]) -> None:
    """A file that was damaged or edited is refused here, and not wherever a field is first used."""
    for kind, names in _STORED_TYPES:
        for name in names.split():
            if not _has_type(stored[name], kind):
                raise TypeError(f"a run's {name!r} is {stored[name]!r:.80}")
    if re.search("[/\0]", stored["id"]):
        raise TypeError(f"{stored['id']!r:.80} is no run id")


def _has_type(value: Any, kind: Any) -> bool:
    if typing.get_origin(kind) is list:
        (item_kind,) = typing.get_args(kind)
        return isinstance(value, list) and all(_has_type(item, item_kind) for item in value)
    if typing.get_origin(kind) is dict:
        _, item_kind = typing.get_args(kind)
        return isinstance(value, dict) and all(_has_type(v, item_kind) for v in value.values())
    return isinstance(value, kind)


def _may_be_same(one: str | None, other: str | None) -> bool:
    return not one or not other or one.lower() == other.lower()
