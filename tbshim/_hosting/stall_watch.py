"""Notices that a trainer has stopped logging, and that it logs again. It only reads the folder.

It has a thread of its own, since an uploader may be waiting for W&B, be a guest, or be inside a
trainer that holds the GIL. The alert goes to the run's holder through a file.
"""

import contextlib
import socket
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from tbshim._base.reporter import report_background_error
from tbshim._base.threads.worker import Worker
from tbshim._folder.journal import stall_notes
from tbshim._folder.journal.stall_notes import StallNote
from tbshim._folder.storage import formats
from tbshim._folder.storage.files import has_room
from tbshim._folder.storage.locations import open_folder
from tbshim._folder.storage.machine import THIS_MACHINE, Machine
from tbshim._runs import alert_rules, alert_texts
from tbshim._runs.alert_texts import Alert
from tbshim._runs.jobs import RunJobs
from tbshim._upload.choose.run_choice import read_jobs
from tbshim._upload.orders import OwnStream
from tbshim._upload.read import stream_facts
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.state.registry import UnreadableRegistry, registry_for

_LOOK_SECONDS = 2
# While a pause is long, but not yet a stall, the run's jobs are read this often at most.
_JUDGE_SECONDS = 60


class _Stall(NamedTuple):
    """One that has been reported."""

    stream: JournalStream
    since: float


class StallWatch:
    """Watches the streams of one process, which `streams` returns. `say` prints for its job."""

    def __init__(
        self,
        streams: Callable[[], Iterable[OwnStream]],
        say: Callable[[str], None],
        machine: Machine = THIS_MACHINE,
    ) -> None:
        self._streams = streams
        self._say = say
        self._machine = machine
        self._journals: dict[OwnStream, JournalStream] = {}
        self._points_seen: dict[OwnStream, float | None] = {}  # as the times of the latest
        self._logged_at = machine.uptime()  # when we saw it, so that no clock can be set meanwhile
        self._looked_at = self._logged_at
        self._next_judgement_at = 0.0
        self._stall: _Stall | None = None
        self._alerts = 0
        self._worker = Worker("stall watch", report_background_error, self._tick)

    def start(self) -> None:
        """Look regularly, for as long as there are streams."""
        self._worker.put()

    def look(self) -> None:
        now = self._machine.uptime()
        if self._has_logged():
            stall, self._stall = self._stall, None
            self._logged_at = self._next_judgement_at = now
            if stall:
                self._report(stall.stream, alert_texts.logs_again, now - stall.since)
        elif self._stall is None and now >= self._next_judgement_at:
            self._judge(now - self._logged_at)

    def _tick(self) -> float | None:
        late = self._machine.uptime() - self._looked_at
        if late > _JUDGE_SECONDS:  # the whole job has been suspended, or its disk has hung
            self._logged_at += late
        self._looked_at = self._machine.uptime()
        self.look()
        return _LOOK_SECONDS if self._journals else None

    def _has_logged(self) -> bool:
        self._journals = {
            own: self._journals.get(own)
            or JournalStream(open_folder(own.written_in, self._machine), own.name)
            for own in self._streams()
        }
        for journal in self._journals.values():
            journal.refresh()
            journal.has_writer = True
        before = self._points_seen
        self._points_seen = {own: j.index.logged_at for own, j in self._journals.items()}
        return any(time != before.get(own) for own, time in self._points_seen.items())

    def _judge(self, idle: float) -> None:
        """Of several writers, the one that has logged the most has the alert."""
        for own, journal in sorted(self._journals.items(), key=lambda item: -item[1].end):
            settings = journal.spec.settings
            shortest = settings.max_idle or alert_rules.MIN_IDLE_SECONDS
            if idle < shortest or journal.spec.end or settings.is_without_alerts:
                continue
            self._next_judgement_at = self._machine.uptime() + min(shortest, _JUDGE_SECONDS)
            jobs = self._jobs_of(own, journal)
            for stream in alert_rules.expected_to_log(jobs):
                if Path(stream.key).name != own.name or not alert_rules.is_past_start(stream):
                    continue
                of_ranks = self._machine.time() - alert_rules.others_logged_at(jobs, stream)
                is_too_long = min(idle, of_ranks) >= alert_rules.idle_limit(jobs, stream)
                # On a full disk the journal is silent too, though the trainer logs.
                if is_too_long and has_room(own.written_in):
                    self._stall = _Stall(journal, self._logged_at)
                    self._report(journal, alert_texts.stalled, idle)
                return

    def _jobs_of(self, own: OwnStream, journal: JournalStream) -> RunJobs:
        """A stream that has no run yet is judged by itself."""
        with contextlib.suppress(OSError, UnreadableRegistry, formats.NewerFormat):
            folder = open_folder(own.log_folder, self._machine)
            registry = registry_for(folder)
            for run in reversed(registry.read()):
                if own.name in (Path(name).name for name in run.streams.active):
                    return read_jobs(folder, registry.folder.path, run)
        return RunJobs([stream_facts.facts_of_journal(own.name, journal)])

    def _report(
        self,
        journal: JournalStream,
        words: Callable[[float, int | None, str], Alert],
        idle: float,
    ) -> None:
        alert = words(idle, journal.index.last_step, socket.gethostname())
        self._alerts += 1
        self._say(alert.text)
        with contextlib.suppress(FileNotFoundError):
            stall_notes.write(journal.path, StallNote(self._alerts, *alert), self._machine)
