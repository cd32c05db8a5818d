"""Sends what is pending over one connection: config, axes, rows, summary and alerts."""

from collections.abc import Callable

from tbshim._base.pace import paced
from tbshim._base.reporter import Reporter
from tbshim._upload import limits, run_description
from tbshim._upload.client import Client, Connection, Refusal
from tbshim._upload.ledger import LedgerEntry
from tbshim._upload.reader import RunReader
from tbshim._upload.resume import ResumePoint
from tbshim._upload.row_builder import Alert, PendingRows
from tbshim._upload.rows import Row, number_rows
from tbshim._upload.run_lease import RunLease
from tbshim._upload.run_streams import RunStreams


class Sender:
    """The uploader's state for as long as one connection lasts. Any fault discards it.

    Its methods raise what the connection raises. `on_refusal` hears of each value that is left out.
    """

    def __init__(
        self,
        lease: RunLease,
        streams: RunStreams,
        client: Client,
        connection: Connection,
        start: ResumePoint,
        on_refusal: Callable[[Refusal], None],
        reporter: Reporter,
    ) -> None:
        self.sent = start.sent  # its counts of points grow as rows are sent; its ranges do not
        self.next_step = start.next_step
        self.pending = PendingRows()
        self.reader = RunReader(streams, self.sent, self.pending)
        self._lease = lease
        self._streams = streams
        self._client = client
        self._connection = connection
        self._on_refusal = on_refusal
        self._reporter = reporter
        self._description_version: int | None = None

    def send_description(self) -> None:
        """Send the config and every x-axis. W&B forgets the axes that a process does not repeat."""
        self._send_changed_description()
        self._connection.define_axes(self.sent.axes)

    def send_complete_rows(self) -> None:
        """Send the rows that are complete, and all that goes with them."""
        self._send_changed_description()
        for mapping in self.reader.tag_mappings():
            mapping.report_tags_without_axis()
        self._send_new_axes()
        rows = self._fit(self.pending.rows.take_complete())
        if rows:
            self._send_rows(rows)
        self._send_summary(rows)
        while self.pending.alerts:
            self._send_alert(self.pending.alerts.pop(0))

    def record_positions_without_rows(self) -> None:
        """Record the positions that produced no row, so that they need not be read again."""
        if spans := self.reader.take_unassigned():
            self._record([LedgerEntry(self.next_step - 1, spans, points=0)])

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

    def _send_new_axes(self) -> None:
        axes = self.pending.new_axes
        if not axes:
            return
        self.pending.new_axes = {}
        self._connection.define_axes(axes)
        self.sent.axes.update(axes)
        self._record([LedgerEntry(self.next_step - 1, spans=[], points=0, axes=axes)])

    def _fit(self, rows: list[Row]) -> list[Row]:
        axes = {axis for mapping in self.reader.tag_mappings() for axis in mapping.axes.values()}
        fitted = []
        for row in paced(rows):
            parts, refusals = limits.fit(row, axes)
            fitted += parts
            for refusal in refusals:
                self._on_refusal(refusal)
            if len(parts) > 1:
                message = f"step {row.step} is past W&B's 10 MB limit; its row is split"
                self._reporter.once("row", message)
        return fitted

    def _send_rows(self, rows: list[Row]) -> None:
        first_free = max(self.next_step, self._client.lowest_free_step())
        self.next_step = number_rows(rows, first_free)
        self._record([_entry_for(row) for row in rows])
        for refusal in self._connection.log(rows):
            self._on_refusal(refusal)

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
    return LedgerEntry(row.number, row.spans, points, overwritten=row.overwritten)
