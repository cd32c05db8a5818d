"""Sends what is pending over one connection: config, axes, rows, summary and alerts."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tbshim._base.pace import paced
from tbshim._base.records import Media
from tbshim._base.reporter import Reporter
from tbshim._base.worker import Flag
from tbshim._upload import limits, run_description
from tbshim._upload.client import Client, Connection, Refusal
from tbshim._upload.ledger import LedgerEntry
from tbshim._upload.monitor import Monitor
from tbshim._upload.reader import RunReader
from tbshim._upload.refusals import RefusalSearch
from tbshim._upload.resume import ResumePoint
from tbshim._upload.row_builder import Alert, PendingRows
from tbshim._upload.rows import Row, number_rows
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import Span
from tbshim._upload.tag_mapping import STEP_AXIS

# While a refused row is searched for, each group of rows is waited for: four of wandb's uploads at
# most, with a question often enough that the search takes seconds where they come fast.
_ARRIVAL_SECONDS = 60
_ARRIVAL_POLL_SECONDS = 1
# A line that names more cannot be read.
_MAX_NAME_CHARACTERS = 200


@dataclass(frozen=True)
class SenderParts:
    """What the senders of one uploader have in common."""

    lease: RunLease
    streams: RunStreams
    client: Client
    monitor: Monitor
    search: RefusalSearch
    give_up: Flag  # set when there is no more time to wait for the server
    on_refused: Callable[[str, int], None]  # is told the stream and the number of such points
    reporter: Reporter


class Sender:
    """The uploader's state for as long as one connection lasts. Any fault discards it.

    Its methods raise what the connection raises.
    """

    def __init__(self, parts: SenderParts, connection: Connection, start: ResumePoint) -> None:
        # Its counts of points grow as rows are sent. Its ranges need not: the reader has passed.
        self.sent = start.checkpoint.sent.copy(parts.streams.current_pass)
        for row in parts.search.rows_to_skip():
            for span in row.spans:
                self.sent.add_span(Span(span.stream, span.start, span.end), self.sent.current_pass)
        self.next_step = start.next_step
        self.pending = PendingRows()
        self.reader = RunReader(parts.streams, self.sent, self.pending)
        self._parts = parts
        self._lease = parts.lease
        self._streams = parts.streams
        self._client = parts.client
        self._reporter = parts.reporter
        self._connection = connection
        self._description_version: int | None = None
        self._has_sent_rows = False
        self._trials_sent: Media | None = None

    def send_description(self) -> None:
        """Send the config and every x-axis. W&B forgets the axes that a process does not repeat."""
        self._send_changed_description()
        self._connection.define_axes(self.sent.axes)

    def send_complete_rows(self) -> None:
        """Send the rows that are complete, and all that goes with them."""
        self._send_changed_description()
        for mapping in self.reader.tag_mappings():
            mapping.report_tags_without_axis()
        self._send_new_axes(after_step=self.next_step - 1)
        rows, too_large = self._fit(self.pending.rows.take_complete())
        if rest := self._parts.search.send(rows, self._send_and_wait):
            self._send_rows(rest)
        self._record_refused_values(too_large)
        self._send_summary(rows)
        while self.pending.alerts:
            self._send_alert(self.pending.alerts.pop(0))

    def record_positions_without_rows(self) -> None:
        """Record the positions that produced no row, so that they need not be read again."""
        if spans := self.reader.take_unassigned():
            self._record([self._entry_without_row(spans)])

    def send_trials(self) -> None:
        """Put the table of trials in the summary. Each version of it is an artifact in W&B."""
        table = run_description.trials_table(self._streams)
        if table and table != self._trials_sent:
            self._connection.update_summary({"hparams": table}, overwrite=True)
            self._trials_sent = table

    def retry_refused_rows(self) -> None:
        """Give each row that was refused once its second try, since no other row is to come."""
        self._parts.search.retry_held_back(self._send_and_wait)

    def record_refused_rows(self) -> None:
        """Count the rows that were refused twice. Call it once the server has taken an upload."""
        for row in self._parts.search.take_given_up():
            entry = self._entry_without_row(row.spans)
            entry.refused = entry.points
            self._record([entry])
            names = ", ".join(map(repr, row.values))[:_MAX_NAME_CHARACTERS]
            self._reporter.say(
                f"W&B refuses the row of step {row.step} ({names}); the rest goes on"
            )
            for span in row.spans:
                self._parts.on_refused(span.stream, span.points)

    def _send_changed_description(self) -> None:
        version = run_description.version(self._streams)
        if version == self._description_version:
            return
        config = run_description.config(self._streams, self._client.is_joined)
        overwriting = {name: config.values[name] for name in config.overwriting}
        self._connection.update_config(config.values, overwrite=False)
        self._connection.update_config(overwriting, overwrite=True)
        self._connection.define_metrics(run_description.metric_definitions(self._streams))
        self._description_version = version

    def _send_new_axes(self, after_step: int) -> None:
        axes = self.pending.new_axes
        if not axes:
            return
        self.pending.new_axes = {}
        self._connection.define_axes(axes)
        self.sent.axes.update(axes)
        self._record([LedgerEntry(after_step, [], points=0, is_row=False, axes=axes)])

    def _fit(self, rows: list[Row]) -> limits.FittedRow:
        axes = {axis for mapping in self.reader.tag_mappings() for axis in mapping.axes.values()}
        fitted = limits.FittedRow([], [])
        for row in paced(rows):
            parts, refusals = limits.fit(row, axes)
            fitted.parts.extend(parts)
            fitted.refusals.extend(refusal._replace(row=parts[-1]) for refusal in refusals)
            if len(parts) > 1:
                message = f"step {row.step} is past W&B's 10 MB limit; its row is split"
                self._reporter.once("row", message)
        return fitted

    def _send_rows(self, rows: list[Row]) -> None:
        lowest_free = self._client.lowest_free_step()
        last_step = self.next_step - 1
        may_follow_others = lowest_free > self.next_step or not self._has_sent_rows
        self.next_step = number_rows(rows, max(self.next_step, lowest_free))
        if self._client.is_joined and may_follow_others:
            self._parts.monitor.note_others_below(rows[0].number + 1)
        self._has_sent_rows = True
        self._chart_programs_values_at_their_steps(rows, last_step)
        self._record([_entry_for(row) for row in rows])
        self._parts.monitor.note_sent(self.next_step)
        self._record_refused_values(self._connection.log(rows))

    def _chart_programs_values_at_their_steps(self, rows: list[Row], last_step: int) -> None:
        """Once `_step` is no longer the step that the program gave, its series need our axis."""
        for row in rows:
            if row.names_with_step and row.number != row.step:
                for name in row.names_with_step & row.values.keys():
                    if type(row.values[name]) is dict:  # W&B makes `name.key` of each of its items
                        name += "*"
                    if name not in self.sent.axes:
                        self.pending.new_axes[name] = STEP_AXIS
        self._send_new_axes(after_step=last_step)

    def _send_and_wait(self, rows: list[Row]) -> bool:
        """Return whether the rows have arrived. Raises UploadRefused if they will not."""
        self._send_rows(rows)
        deadline = time.monotonic() + _ARRIVAL_SECONDS
        while not self._parts.monitor.confirm_now():
            self._client.check()
            if self._parts.give_up.wait(_ARRIVAL_POLL_SECONDS) or time.monotonic() > deadline:
                return False
        self.record_refused_rows()
        return True

    def _record_refused_values(self, refusals: list[Refusal]) -> None:
        for row, name, error in refusals:
            self._reporter.failure(f"{name[:_MAX_NAME_CHARACTERS]!r} is left out of W&B", error)
            entry = self._entry_without_row([])
            entry.refused = 1
            entry.refused_in = row.number
            self._record([entry])
            self._parts.on_refused(next((span.stream for span in row.spans), ""), 1)

    def _entry_without_row(self, spans: list[Span]) -> LedgerEntry:
        points = sum(span.points for span in spans)
        return LedgerEntry(self.next_step - 1, spans, points, is_row=False)

    def _record(self, entries: list[LedgerEntry]) -> None:
        for entry in entries:
            entry.in_pass = self.sent.current_pass
            for span in entry.spans:
                self.sent.points[span.stream] += span.points
        self._lease.ledger.append(entries)
        for stream, cache in self._streams.caches().items():
            cache.counts.sent[stream] = self.sent.points[stream]

    def _send_summary(self, rows: list[Row]) -> None:
        """wandb puts each row's values in the summary, so a later write is sent again after it."""
        summary = self.pending.summary
        new_names = self.pending.new_summary_names & summary.keys()
        self.pending.new_summary_names.clear()
        overwriting = {name for row in rows for name in summary.keys() & row.values.keys()}
        live_streams = self._streams.caches()
        for name in new_names:
            # In the program's run, its own writes are made already, and old ones must not win.
            is_live_call = summary[name].record.stream in live_streams
            if not self._client.is_joined or (is_live_call and not summary[name].is_programs):
                overwriting.add(name)
        values = {name: summary[name].value for name in overwriting}
        self._connection.update_summary(values, overwrite=True)
        values = {name: summary[name].value for name in new_names - overwriting}
        self._connection.update_summary(values, overwrite=False)

    def _send_alert(self, alert: Alert) -> None:
        """Send an alert at most once. W&B does not say which it has had, so the record does."""
        upload = self._lease.record.upload
        key = alert.record.stream
        if upload.offline_file:  # an offline alert reaches nobody, so it is sent online again
            key += " offline"
        if alert.record.position >= upload.alerted.get(key, 0):
            self._connection.alert(alert.title, alert.text, alert.level)
            upload.alerted = upload.alerted | {key: alert.record.position + 1}
            self._lease.save()


def _entry_for(row: Row) -> LedgerEntry:
    points = sum(span.points for span in row.spans)
    return LedgerEntry(
        row.number, row.spans, points, training_step=row.step, overwritten=row.overwritten
    )
