"""What a log folder stores about one W&B run. docs/formats.md describes each field.

Unless the user names a run, its id is derived from its first stream. So a folder that has lost
`tbshim.json` finds its run again, and so does a copy of the folder.
"""

import copy
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tbshim._base import redact
from tbshim._folder import event_files
from tbshim._folder.event_files import writer_of_file
from tbshim._folder.record_kinds import StreamSettings
from tbshim._folder.series import SeriesStart
from tbshim._rows.source_ranges import RowSources
from tbshim._runs.protocols import RunPath
from tbshim._settings.config import LABELS

MAIN_KEY = "main"
OTHER_PROJECT_KEY = "copy"  # of a run that a sync made of all streams, in another project
REPLACED_KEY = "replaced"  # of a run whose streams `tbshim rebuild` has given to a new one


@dataclass
class OtherFolderPoints:
    """A summary of the points that other folders have sent to the same run."""

    series: dict[str, SeriesStart]
    exit_code: int  # the run's, before this folder resumed it
    main_series: str | None = None


class StreamList(msgspec.Struct):
    """A run's streams, and the facts about them that the run's rows do not hold."""

    active: list[str] = []  # oldest first
    retired: list[str] = []  # cut off by a rewind or by a deleted run
    undecided: list[str] = []  # active, but without the main series, so they may yet leave the run
    start_points_used: list[str] = msgspec.field(default=[], name="branches_made")  # rewinds, forks
    # The next two map a stream's name in source ranges to a position.
    cut_at: dict[str, int] = {}  # where a rewind has cut a retired stream
    # By stream: the position up to which `tbshim rebuild` read it. Empty for any other run.
    rebuilt_to: dict[str, int] = {}
    fingerprints: dict[str, str] = msgspec.field(default={}, name="marks")  # by plain event file
    # The latest launch with several ranks that was given this run, and its ranks so far.
    launch: str | None = None
    ranks: list[int] = []
    elsewhere: OtherFolderPoints | None = None
    alerted: dict[str, int] = {}  # by key: the lowest number that is still to be sent
    refused: list[RowSources] = []  # of the rows that the server rejects

    def __contains__(self, stream: str) -> bool:
        return stream in self.active or stream in self.retired

    def add(self, streams: list[str]) -> None:
        self.active = list(dict.fromkeys([*self.active, *streams]))

    def remove(self, stream: str) -> None:
        self.active = [other for other in self.active if other != stream]
        self.undecided = [other for other in self.undecided if other != stream]

    def retire_all_but(self, kept: list[str]) -> None:
        self.retired = self.retired + [stream for stream in self.active if stream not in kept]
        self.active = list(kept)

    def streams_for_copy(self) -> list[str]:
        """Return the streams for a copy of the run, including those that a rewind has cut."""
        cut = [name for name in self.retired if self.cut_at.keys() & self.source_names([name])]
        return [*cut, *self.active]

    def source_names(self, streams: Iterable[str]) -> set[str]:
        """Return the names that these streams may have in source ranges."""
        wanted = set(streams)
        files = [file for file in self.fingerprints if event_files.stream_of_file(file) in wanted]
        plain_names = [event_files.plain_stream_name(self.fingerprints[file]) for file in files]
        return {*map(os.path.basename, wanted), *plain_names}


class SyncOverrides(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Settings from the flags of `sync` or `rebuild`, which override a journal's."""

    name: str | None = None
    group: str | None = None
    tags: list[str] | None = None
    notes: str | None = None
    job_type: str | None = None
    exclude: list[str] | None = None
    exclude_only_these: bool = False  # and not what the rebuilt streams exclude themselves
    once_excluded: list[str] | None = None  # by an earlier sync; those points stay missing
    rename: dict[str, str] | None = None
    every: int | None = None
    rebuilt_every: int | None = None  # for the rebuilt streams alone

    def labels(self) -> dict[str, Any]:
        return {name: value for name in LABELS if (value := getattr(self, name))}

    def updated(self, later: "SyncOverrides") -> "SyncOverrides":
        """Return a copy with the fields that are set in `later`."""
        return msgspec.structs.replace(self, **msgspec.to_builtins(later))

    def without_secrets(self) -> "SyncOverrides":
        return SyncOverrides(**redact.scrubbed(msgspec.to_builtins(self)))


class RunRecord(msgspec.Struct):
    """One run of a log folder: an entry of `tbshim.json`, and its `streams`."""

    id: str
    # A restart continues the last run with its key. Journals call it `slot`.
    key: str = msgspec.field(default=MAIN_KEY, name="seat")
    streams: StreamList = msgspec.field(default_factory=StreamList)

    # Where the run is in W&B, and what it is called there.
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    url: str | None = None  # None until the run has been online
    is_shared: bool = False  # wandb's `mode="shared"`
    # The id in W&B, if this record has a local one such as `abc-2` because another uploader holds
    # `abc` and both write to the same run.
    part_of: str | None = None

    written_in: str | None = None  # if that is another folder and still exists, this is a copy
    copied_from: list[str] = []  # the runs of the original folders, and those replaced by rebuilds

    # How the run was last started.
    labels: dict[str, Any] = {}  # the name, group and so on that W&B is believed to have
    is_offline: bool = False
    # wandb's folder with files that may not have been uploaded.
    media_folder: str | None = msgspec.field(default=None, name="unconfirmed_files")

    # The flags of earlier `tbshim sync` commands, which also apply to later ones.
    overrides: SyncOverrides = msgspec.field(default_factory=SyncOverrides, name="given")
    added_axes: list[dict[str, str]] = []  # for backfill 1, 2 and so on

    # The settings and exit code of plain event files, which have no journal to hold them.
    axes: dict[str, str] = {}
    exclude: list[str] = []
    rename: dict[str, str] = {}
    exit_code: int | None = 0  # None if the last writer was killed

    # How `tbshim rebuild` has made the run, if `streams.rebuilt_to` says that it has.
    rebuilt_at: float = 0
    keeps_all_branches: bool = msgspec.field(default=False, name="all_branches")
    is_rebuild_done: bool = msgspec.field(default=False, name="is_rebuilt")

    def __post_init__(self) -> None:
        if re.search("[/\0]", self.id):  # it becomes a part of file names
            raise ValueError(f"{self.id!r:.80} is not a valid run id")

    @property
    def is_main(self) -> bool:
        return self.key == MAIN_KEY

    @property
    def wandb_id(self) -> str:
        return self.part_of or self.id

    @property
    def path(self) -> RunPath:
        return RunPath(self.entity, self.project, self.wandb_id)

    @property
    def last_backfill(self) -> int:
        return len(self.added_axes)

    @property
    def all_added_axes(self) -> dict[str, str]:
        return self.added_axes[-1] if self.added_axes else {}

    def is_in(self, project: str | None, entity: str | None) -> bool:
        """Return whether the run may be in this project and entity. None means any."""
        return _may_be_same(self.project, project) and _may_be_same(self.entity, entity)

    def add_sync_flags(self, overrides: SyncOverrides, axes: dict[str, str]) -> None:
        """Remember a command's flags. Axes that are new start another backfill."""
        self.overrides = self.overrides.updated(overrides)
        if not axes.items() <= self.all_added_axes.items():
            self.added_axes.append(self.all_added_axes | axes)

    def plain_file_settings(self) -> StreamSettings:
        """Return the settings that map the tags of plain event files."""
        return StreamSettings(axes=self.axes, exclude=self.exclude, rename=self.rename)

    def media_path(self, folder: Path) -> Path | None:
        """Return wandb's folder of files that may not have been uploaded, if there is one."""
        path = self.media_folder  # up to format 4, relative to the registry's `folder`
        return None if path is None else Path(os.path.normpath(folder / path))

    def unconfirmed_media(self, folder: Path) -> dict[str, Path]:
        """Return the files that may not have been uploaded, newest first, by name in the run."""
        if (files := self.media_path(folder)) is None:
            return {}
        paths = [path for path in files.glob("media/**/*") if path.is_file()]
        paths.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        return {str(path.relative_to(files)): path for path in paths}

    def forked(self, run_id: str, written_in: str) -> "RunRecord":
        """Return a new run with the same streams, for a copy of the folder that continues apart."""
        run = copy.deepcopy(self)
        run.id = run_id
        run.written_in = written_in
        run.name = run.url = run.part_of = run.media_folder = None
        run.is_shared = run.is_offline = False
        run.streams.active = run.streams.streams_for_copy()
        run.streams.refused = []
        run.streams.elsewhere = None
        run.copied_from.append(self.wandb_id)
        return run


def assigned_streams(runs: list[RunRecord]) -> list[str]:
    """Return the streams that have been given a run."""
    lists = [run.streams for run in runs if run.key != OTHER_PROJECT_KEY]
    return [stream for streams in lists for stream in (*streams.active, *streams.retired)]


def id_for_journal(stream: str, settings: StreamSettings) -> str:
    """Return the run id for a journal. A stream's name has only 32 bits, so its origin is added."""
    return derived_id(os.path.basename(stream), settings.origin)


def id_for_file(name: str, fingerprint: str | None) -> str:
    """Return the run id for an event file. A tbshim writer's file gives the id of its journal."""
    if writer := writer_of_file(name):
        return id_for_journal(writer, StreamSettings(origin=event_files.origin_of_file(name)))
    return derived_id(os.path.basename(name), fingerprint or "")


def derived_id(origin: str, reason: str) -> str:
    """Return a run id that is a hash of a stream's name or another run's id, and a reason."""
    return hashlib.sha256(os.fsencode(f"{origin} {reason}")).hexdigest()[:12]


def order_of_file(name: str) -> tuple[bool, bool, str]:
    """Return the sort key that puts a run's first event file first. Names start with a time."""
    return "/" in name, not writer_of_file(name), os.path.basename(name)


def _may_be_same(one: str | None, other: str | None) -> bool:
    return not one or not other or one.lower() == other.lower()
