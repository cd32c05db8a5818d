"""Finds the alerts that are due for a run whose trainer is live, each once."""

from collections.abc import Iterator
from typing import NamedTuple

from tbshim._base.reporter import Reporter
from tbshim._folder.journal import stall_notes
from tbshim._runs import alert_rules, alert_texts
from tbshim._runs.alert_texts import Alert
from tbshim._upload.read import run_description
from tbshim._upload.read.run_streams import RunStreams

_LOOK_SECONDS = 2


class DueAlert(NamedTuple):
    """An alert, and its place among those with its key. See `StreamList.alerted`."""

    key: str
    number: int
    alert: Alert


class LiveAlerts:
    """For a live job's uploader. A stall is noticed elsewhere, in `_hosting/stall_watch.py`."""

    def __init__(self, streams: RunStreams, reporter: Reporter) -> None:
        self._streams = streams
        self._reporter = reporter
        self._watched: set[str] = set()
        self._named: set[tuple[str, str]] = set()  # the series that have had an alert, by stream
        self._version: int | None = None
        self._next_look_at = 0.0

    def due(self, is_end: bool) -> Iterator[DueAlert]:
        now = self._streams.folder.machine.uptime()
        if is_end or now >= self._next_look_at:
            self._next_look_at = now + _LOOK_SECONDS
            yield from self._stalls()
        if (version := run_description.version(self._streams)) != self._version:
            yield from self._divergences()
            self._version = version  # only now, since sending an alert may fail

    def _stalls(self) -> Iterator[DueAlert]:
        for key, stream in self._streams.journals().items():
            if (stream.has_writer or stream.own) and (note := stall_notes.read(stream.path)):
                # Each rank of a job has a note of its own.
                job = next(
                    job for job in self._streams.jobs().jobs if key in (s.key for s in job.streams)
                )
                alert = Alert(note.title, note.text, note.level)
                yield DueAlert(f"{job.streams[0].key} stall", note.number, alert)

    def _divergences(self) -> Iterator[DueAlert]:
        journals = self._streams.journals()
        self._watched.update(key for key, s in journals.items() if s.has_writer or s.own)
        if not any(journals[key].spec.not_finite for key in self._watched & journals.keys()):
            return
        jobs = self._streams.jobs()
        for found in alert_rules.diverged(jobs):
            key = found.stream.key
            if not self._wants_alerts(key):
                continue
            job = jobs.job_of(found.stream)
            job_key = job.streams[0].key if job else key
            series = {(job_key, name) for name in found.series}
            if not series.isdisjoint(self._named):
                self._named |= series
                continue
            due = DueAlert(f"{job_key} {next(iter(found.series))}", 0, alert_texts.diverged(found))
            if due.number >= self._streams.record.streams.alerted.get(due.key, 0):
                self._reporter.once(due[:2], due.alert.text)
                yield due
            self._named |= series

    def _wants_alerts(self, key: str) -> bool:
        if key not in self._watched:
            return False
        settings = self._streams.journals()[key].spec.settings
        return not (settings.is_without_alerts or settings.is_interactive)
