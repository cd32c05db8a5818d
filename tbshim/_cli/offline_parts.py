"""Sends the offline parts of a script's own run, before a sync fills in the rest.

A part is wandb's folder for one offline start of a run. Only it has the script's media, and the
rows from before the writer joined. It also has the writer's rows, and wandb sends all or none. So
a part is sent only while the run has no row that the part may have.
"""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from tbshim._base.reporter import Reporter
from tbshim._folder import formats, state_file
from tbshim._reading.journal_stream import JournalStream
from tbshim._reading.run_streams import RunStreams
from tbshim._runs.protocols import RunPath, Server, UploadStopped
from tbshim._runs.registry import Registry
from tbshim._runs.run_lease import offline_parts_in
from tbshim._runs.upload_state import UploadProgress
from tbshim._upload.readback import Deadline, read_back

_CUT_SHORT = "it ends early, as after a kill"


class PartSender(Protocol):
    """`wandb sync`. `_wandb/client.py` implements it."""

    can_resume: bool  # if not, a part would go over the rows that its run has

    def has_sent(self, part: Path, run: RunPath) -> bool:
        """Return whether wandb's own mark says that a part has been sent to this run."""

    def send(self, part: Path, run: RunPath) -> bool:
        """Return whether the part could be read to its end. Raises UploadStopped."""

    def abort(self) -> None:
        """End every `send`. A signal handler may call this."""


@dataclass
class OfflinePart:
    """An offline part that belongs to a run."""

    path: Path
    writers: list[JournalStream]  # of the script that has written it
    ends: dict[str, int]  # see `OfflinePartRecord`


class PartResult(NamedTuple):
    """What a sync has done with a part."""

    problem: str | None = None  # why W&B does not have all of it
    rows_before: int | None = None  # the run's count; set from the start of a try to its result


class OfflineParts:
    """The parts of one run, and the notes about them."""

    def __init__(self, streams: RunStreams, registry: Registry) -> None:
        self._streams = streams
        self._registry = registry
        self._parts = _parts_of(streams)
        self._path = formats.run_file(registry.folder.path, streams.record.id, "parts.json")
        self._notes: dict[str, PartResult] = {}  # by the part's name
        with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
            self._notes = formats.decode(state_file.read(self._path) or b"", dict[str, PartResult])

    def unsent(self) -> list[OfflinePart]:
        """Return the parts that a sync has yet to deal with, oldest first."""
        done = {name for name, note in self._notes.items() if note.rows_before is None}
        return [part for name, part in self._parts.items() if name not in done]

    def problems(self) -> list[str]:
        """Return a line for each part that could not be sent whole."""
        return [
            _line(part, problem)
            for name, part in self._parts.items()
            if (problem := self._notes.get(name, PartResult()).problem)
        ]

    def send(
        self,
        sender: PartSender,
        server: Server,
        deadline: Deadline,
        reporter: Reporter,
        on_problem: Callable[[str], None],
    ) -> None:
        """Send the unsent parts, and name each that cannot be sent whole. Hold the run's lease.

        One that was cut short is no problem of the sync's, and only gets a line.
        Raises RunUnreadable. Raises UploadStopped if a later sync may yet send a part, which any
        row of ours would prevent.
        """
        parts = self.unsent()
        run = self._streams.record.path
        held = self._rows_in_run(server, deadline) if parts else UploadProgress()
        for part in parts:
            rows = server.count_rows(run)
            if rows and sender.has_sent(part.path, run):
                self._note(part, PartResult())
            elif obstacle := self._obstacle_to(part, held, rows, sender):
                self._note(part, PartResult(obstacle))
                on_problem(_line(part, obstacle))
            else:
                self._send(part, rows or 0, sender, reporter)
                # The next upload takes its offset from the count, and the last row is not known.
                if not deadline.pause(server.max_lag):
                    raise UploadStopped("it was interrupted after one of wandb's offline parts")

    def _send(self, part: OfflinePart, rows: int, sender: PartSender, reporter: Reporter) -> None:
        reporter.print(f"sending {part.path} with wandb sync")
        self._note(part, PartResult(rows_before=rows))
        is_whole = sender.send(part.path, self._streams.record.path)
        # wandb writes its file every 15 s, so a kill may cut it between two records.
        if is_whole and all(stream.spec.end for stream in part.writers):
            self._note(part, PartResult())
        else:
            self._note(part, PartResult(_CUT_SHORT))
            reporter.warn(_line(part, _CUT_SHORT))

    def _rows_in_run(self, server: Server, deadline: Deadline) -> UploadProgress:
        record = self._streams.record
        history = self._registry.history_of(record, server)
        if history.count() is None:
            return UploadProgress()
        result = read_back(history, self._registry.upload_state_of(record), deadline)
        if result.problem or not result.is_settled:
            raise result.problem or UploadStopped("it was interrupted before it had sent a row")
        return result.progress

    def _obstacle_to(
        self, part: OfflinePart, held: UploadProgress, rows: int | None, sender: PartSender
    ) -> str | None:
        """Return why a part is not to be sent to a run with so many rows, if there is a reason."""
        rows_before = self._notes.get(part.path.name, PartResult()).rows_before
        has_grown = rows_before not in (None, rows or 0)  # since a try that did not end well
        listed = self._streams.record.streams
        own = listed.source_names(listed.active)  # other folders may feed the run, too
        if has_grown or any(held.sent.end_of(name) > part.ends.get(name, 0) for name in own):
            return "the run has some of its rows, which would arrive twice"
        if not part.path.is_dir():
            return "it is not there"
        if rows is None and self._streams.record.url:
            return "its run has been deleted"
        if rows and not sender.can_resume:
            return "wandb before 0.31 cannot add it to a run that has rows"
        given = self._streams.record.overrides
        for settings in (stream.spec.settings for stream in part.writers):
            excludes_more = not set(given.exclude or ()) <= set(settings.exclude)
            renames_more = not (given.rename or {}).items() <= settings.rename.items()
            if excludes_more or renames_more:
                return "wandb sync cannot apply --exclude or --rename to it"
        return None

    def _note(self, part: OfflinePart, note: PartResult) -> None:
        self._notes[part.path.name] = note
        state_file.write({self._path: formats.encode(self._notes)}, self._registry.folder.machine)
        self._registry.folder.upload([self._path.with_name(formats.STATE)])


def _parts_of(streams: RunStreams) -> dict[str, OfflinePart]:
    """Return the parts by name. A rebuilt run is made of the folder's points alone."""
    folder = streams.folder.path
    journals = {s.name: s for s in streams.journals().values() if not streams.is_rebuilt(s)}
    parts = {}
    for start in offline_parts_in(folder):
        if writers := [journals[name] for name in start.streams if name in journals]:
            name = os.path.basename(start.path)
            # It may have been copied along with the log folder, or into it.
            places = (Path(os.path.normpath(folder / start.from_folder)), folder / "wandb" / name)
            path = next(filter(Path.is_dir, places), Path(start.path))
            parts[name] = OfflinePart(path, writers, start.ends)
    return parts


def _line(part: OfflinePart, problem: str) -> str:
    return f"W&B may lack what the program logged to wandb itself in {part.path}: {problem}"
