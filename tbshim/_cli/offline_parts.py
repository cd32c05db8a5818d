"""Uploads the offline parts of a script's own run, before a sync adds the rest of its points.

A part is the folder that wandb writes for one offline start of a run. Only the part has the
script's media, and the rows from before the writer joined the run. It also has the writer's rows,
and `wandb sync` uploads all rows or none. So a part is uploaded only if the run has none of them.
"""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._folder import formats, state_file
from tbshim._reading.journal_stream import JournalStream
from tbshim._reading.run_streams import RunStreams
from tbshim._runs.protocols import Server, UploadStopped
from tbshim._runs.registry import Registry
from tbshim._runs.run_lease import offline_parts_in
from tbshim._runs.upload_state import UploadProgress
from tbshim._upload.readback import Deadline, read_back

if TYPE_CHECKING:
    from tbshim._wandb.client import WandbSync


class OfflinePart(NamedTuple):
    path: Path
    streams: list[JournalStream]  # of the script that wrote it
    ends: dict[str, int]  # see `OfflinePartRecord`


class PartResult(NamedTuple):
    """What a sync has done with a part, as it is stored."""

    problem: str | None = None  # why W&B does not have all of it
    rows_before: int | None = None  # the run's row count; set only until an attempt has a result


class OfflineParts:
    """The offline parts of one run, and the stored results of uploading them."""

    def __init__(self, streams: RunStreams, registry: Registry) -> None:
        self._record = streams.record
        self._on_problem = streams.on_problem
        self._registry = registry
        self._parts = _find_parts(streams)
        self._path = formats.run_file(registry.folder.path, self._record.id, "parts.json")
        self._results: dict[str, PartResult] = {}  # by the part's name
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            stored = state_file.read(self._path) or b""
            self._results = formats.decode(stored, dict[str, PartResult])

    def unsent(self) -> list[OfflinePart]:
        """Return the parts that have no result yet, oldest first."""
        done = {name for name, result in self._results.items() if result.rows_before is None}
        return [part for part in self._parts if part.path.name not in done]

    def problems(self) -> list[str]:
        """Return a message for each part that could not be uploaded completely."""
        return [self._message(part) for part in self._parts if self._result_of(part).problem]

    def send(
        self, sender: "WandbSync", server: Server, deadline: Deadline, reporter: Reporter
    ) -> None:
        """Upload the unsent parts. Call it with the run's lease, before any other row is uploaded.

        A part that must not be uploaded goes to the streams' `on_problem`. A truncated one only
        gets a warning. Raises RunUnreadable, and UploadStopped if a later sync may still succeed.
        """
        run = self._record.path
        in_run = self._read_run(server, deadline) if self.unsent() else UploadProgress()
        for part in self.unsent():
            rows = server.count_rows(run)
            if rows and sender.has_sent(part.path, run):
                self._save(part, PartResult())
            elif problem := self._reason_not_to_send(part, in_run, rows, sender.can_resume):
                self._save(part, PartResult(problem))
                self._on_problem(self._message(part))
            else:
                reporter.print(f"sending {part.path} with wandb sync")
                self._save(part, PartResult(rows_before=rows or 0))
                # wandb writes its file every 15 s, so a kill may also cut it between two records.
                if sender.send(part.path, run) and all(s.spec.end for s in part.streams):
                    self._save(part, PartResult())
                else:
                    self._save(part, PartResult("it ends early, as after a kill"))
                    reporter.warn(self._message(part))
                # The next upload continues from the server's row count, so that must be final.
                if not deadline.pause(server.max_lag):
                    raise UploadStopped("the sync was interrupted after an offline run of wandb's")

    def _read_run(self, server: Server, deadline: Deadline) -> UploadProgress:
        """Return what the run has in W&B."""
        history = self._registry.history_of(self._record, server)
        if history.count() is None:
            return UploadProgress()
        result = read_back(history, self._registry.upload_state_of(self._record), deadline)
        if result.problem or not result.is_settled:
            raise result.problem or UploadStopped("the sync was interrupted before its first row")
        return result.progress

    def _reason_not_to_send(
        self, part: OfflinePart, in_run: UploadProgress, rows: int | None, can_resume: bool
    ) -> str | None:
        """Return why a part must not be uploaded. `rows` is None if W&B does not have the run."""
        record = self._record
        was_partly_sent = self._result_of(part).rows_before not in (None, rows or 0)
        # Only this folder's streams count. Other folders may upload to the same run.
        names = record.streams.source_names(record.streams.active)
        if was_partly_sent or any(in_run.sent.end_of(n) > part.ends.get(n, 0) for n in names):
            return "the run has some of its rows, which would arrive twice"
        if not part.path.is_dir():
            return "it is not there"
        if rows is None and record.url:
            return "its run has been deleted"
        if rows and not can_resume:
            return "wandb before 0.31 cannot add it to a run that has rows"
        for settings in (stream.spec.settings for stream in part.streams):
            excludes_more = not set(record.overrides.exclude or ()) <= set(settings.exclude)
            renames_more = not (record.overrides.rename or {}).items() <= settings.rename.items()
            if excludes_more or renames_more:
                return "wandb sync cannot apply --exclude or --rename to it"
        return None

    def _result_of(self, part: OfflinePart) -> PartResult:
        return self._results.get(part.path.name, PartResult())

    def _message(self, part: OfflinePart) -> str:
        problem = self._result_of(part).problem
        return f"W&B may lack what the script logged to wandb itself in {part.path}: {problem}"

    def _save(self, part: OfflinePart, result: PartResult) -> None:
        self._results[part.path.name] = result
        folder = self._registry.folder
        state_file.write({self._path: formats.encode(self._results)}, folder.machine)
        folder.upload([self._path.with_name(formats.STATE)])


def _find_parts(streams: RunStreams) -> list[OfflinePart]:
    """Return a run's parts. A rebuilt stream has none: a rebuild uses only the log folder."""
    folder = streams.folder.path
    journals = {s.name: s for s in streams.journals().values() if not streams.is_rebuilt(s)}
    parts = {}
    for stored in offline_parts_in(folder):
        if part_streams := [journals[name] for name in stored.streams if name in journals]:
            name = os.path.basename(stored.path)
            # The part may have been copied along with the log folder, or into it.
            paths = (Path(os.path.normpath(folder / stored.from_folder)), folder / "wandb" / name)
            path = next(filter(Path.is_dir, paths), Path(stored.path))
            parts[path.name] = OfflinePart(path, part_streams, stored.ends)
    return list(parts.values())
