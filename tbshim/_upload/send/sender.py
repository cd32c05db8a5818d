"""Reads a run's streams, and sends what is pending: config, axes, rows, summary and alerts."""

from collections.abc import Callable
from dataclasses import dataclass

from tbshim._base.records import Media
from tbshim._folder.journal.record_kinds import Traceback
from tbshim._runs.alert_texts import Alert
from tbshim._settings.defaults import withheld
from tbshim._upload.protocols import ContentRefused, LeftOut, ServerUnreachable, UploadStopped
from tbshim._upload.read import run_description
from tbshim._upload.read.reader import RunReader
from tbshim._upload.rows.grouping import Row, number_rows
from tbshim._upload.rows.row_builder import PendingRows
from tbshim._upload.rows.stamps import Stamp
from tbshim._upload.rows.tag_mapping import SPARE_STEP_AXIS, STEP_AXIS
from tbshim._upload.send import limits
from tbshim._upload.send.connect import Route, Started
from tbshim._upload.send.monitor import Monitor
from tbshim._upload.send.refusals import RefusalSearch
from tbshim._upload.send.run_request import within_limits

# A line that names more cannot be read.
_MAX_NAME_CHARACTERS = 200
# wandb defines no more axes than this, and a stamp must stay far below its limit for a value.
_MAX_AXES_IN_STAMP = 3000
# Each try in an outage holds up the other rows for as long as wandb waits, which is 20 s.
_PUT_OFF_SECONDS = 60


@dataclass(frozen=True)
class SenderParts:
    """What the senders of one uploader have in common."""

    route: Route
    monitor: Monitor
    reconnect: Callable[[], Started]  # after the sender has closed the handover
    exit_code: Callable[[], int]
    on_all_refused: Callable[[], None]  # it may pause
    on_lost: Callable[[str, int], None]  # is told the stream and the number of points
    on_rows: Callable[[list[Row]], None]  # is told of those that are about to be sent


class Sender:
    """The uploader's state from one fault to the next. Its methods raise what the client raises.

    `suspects` is for `RefusalSearch`.
    """

    def __init__(self, parts: SenderParts, started: Started, suspects: int) -> None:
        self._parts = parts
        self._lease = parts.route.lease
        self._streams = parts.route.streams
        self._client = parts.route.client
        self._reporter = parts.route.reporter
        self._machine = self._streams.folder.machine
        self._search = RefusalSearch(suspects, self._attempt)
        self._trials_sent: Media | None = None
        self._put_off: list[Row] = []  # they hold tables, and have met an outage
        self._put_off_until = 0.0
        self._last_refusal = ""
        self._needs_spare_axis = False  # the program has a `global_step` of its own
        self._programs_step: object = None  # the latest value of that
        self._take_connection(started)
        self._read_from_the_start()

    def send_description(self) -> None:
        """Send the config and every x-axis. W&B forgets the axes that a process does not repeat."""
        self._send_changed_description()
        self._connection.define_axes(self._sent.axes)
        # wandb replaces the summary with what it read at the resume, where this may be stale.
        next_step = self.handover.handed.next_step
        if next_step and self._connection.info.is_resumed and not self._client.is_joined:
            self._connection.update_summary({"_step": next_step - 1}, overwrite=True)

    def send_complete_rows(self) -> None:
        """Send the rows that are complete, and all that goes with them."""
        self._send_changed_description()
        for mapping in self.reader.tag_mappings():
            mapping.report_tags_without_axis()
        self._send_new_axes()
        rows = self._fit(self.pending.rows.take_complete())
        self._parts.on_rows(rows)
        if self._put_off and self._machine.uptime() >= self._put_off_until:
            rows, self._put_off = self._put_off + rows, []
        if rows and self._search.is_all_refused:
            self._parts.on_all_refused()
        if rest := self._search.send(rows):
            self._send_rows(rest)
        self.record_refused_rows()
        self._send_summary(rows)
        self._send_output()
        while self.pending.alerts:
            record, call = self.pending.alerts.pop(0)
            self.send_alert(
                record.stream, record.position, Alert(call.title, call.text, call.level)
            )

    def send_alert(self, key: str, number: int, alert: Alert) -> None:
        """Send an alert at most once. W&B does not say which it has had, so the record does."""
        streams = self._lease.record.streams
        if self.handover.is_offline:  # an offline alert reaches nobody, so it is sent online again
            key += " offline"
        if number >= streams.alerted.get(key, 0):
            self._connection.alert(*alert)
            streams.alerted = streams.alerted | {key: number + 1}
            self._lease.save()

    def read_again_if_needed(self) -> bool:
        """Go back to the rows that a search has stepped over. Return whether there are any."""
        is_needed = self._search.take_passed_over()
        if is_needed:
            self._read_from_the_start()
        return is_needed

    def record_positions_without_rows(self, is_end: bool) -> None:
        """Note the positions that produced no row, so that they need not be read again."""
        if spans := self.reader.take_unassigned(is_end):
            self.handover.add_without_row(Stamp(spans, self._sent.current_pass))

    def send_trials(self) -> None:
        """Put the table of trials in the summary. Each version of it is an artifact in W&B."""
        table = run_description.trials_table(self._streams)
        if table and table != self._trials_sent:
            self._connection.update_summary({"hparams": table}, overwrite=True)
            self._trials_sent = table

    def send_last_rows(self, may_wait: Callable[[], bool]) -> None:
        """Send the rows that were held back or put off, since no other is to come.

        Raises UploadStopped if the server has taken no row that says that it is not at fault.
        """
        if self._search.has_held_back():
            if self._search.is_all_refused or not self.handover.handed.own_rows:
                raise UploadStopped(f"W&B refuses every row: {self._last_refusal}")
            self._put_off += self._search.retry_held_back()
        while self._put_off:
            rows, self._put_off = self._put_off, []
            self._send_rows(rows)
            if self._put_off and not may_wait():
                raise ServerUnreachable("wandb cannot log a table while the server does not answer")

    def record_refused_rows(self) -> None:
        """Count the rows that were refused twice. Call it once the server has taken an upload."""
        streams = self._lease.record.streams
        rows = self._search.take_given_up()
        for row in rows:
            stamp = Stamp(row.stamp.spans, row.stamp.in_pass, row.stamp.repeats)
            streams.refused = [*streams.refused, stamp]
            names = ", ".join(map(repr, row.values))[:_MAX_NAME_CHARACTERS]
            self._reporter.say(
                f"W&B refuses the row of step {row.step} ({names}); the rest goes on"
            )
            for span in row.stamp.spans:
                self._parts.on_lost(span.stream, span.points)
        if rows:
            self._lease.save()
            self._publish_counts()

    def _take_connection(self, started: Started) -> None:
        self.handover = started.handover
        self._connection = started.connection
        self._next_step = max(self.handover.handed.next_step, started.connection.info.next_step)
        self._is_among_others = started.is_among_others
        self._description_version: int | None = None
        self._labels = run_description.labels(self._streams)  # as the start has sent them
        self._is_held_back = self._client.is_joined and any(
            stream.own and stream.spec.settings.is_held_back for stream in self._streams.all()
        )
        self._parts.monitor.watch(started.connection, started.handover, started.history)
        self._publish_counts()

    def _read_from_the_start(self) -> None:
        refused = self._lease.record.streams.refused
        # It need not grow as rows are sent: the reader has passed those.
        self._sent = self.handover.sum_with(None, refused, self._streams.current_pass)
        self.pending = PendingRows()
        self.reader = RunReader(self._streams, self._sent, self.pending)
        stamped = self.handover.handed.sent.axes
        self._unstamped_axes = {n: a for n, a in self._sent.axes.items() if n not in stamped}
        self._put_off = []

    def _send_changed_description(self) -> None:
        version = run_description.version(self._streams)
        if version == self._description_version:
            return
        if self._connection.info.start_id:  # the program writes to the same wandb-core
            self._connection.note_programs_config(run_description.programs_config(self._streams))
        self._send_changed_labels()
        config = run_description.config(self._streams, self._client.is_joined)
        overwriting = {name: config.values[name] for name in config.overwriting}
        self._connection.update_config(config.values, overwrite=False)
        self._connection.update_config(overwriting, overwrite=True)
        definitions = run_description.metric_definitions(self._streams)
        self._connection.define_metrics(definitions)
        self._needs_spare_axis |= STEP_AXIS in (d["step_metric"] for d in definitions.values())
        self._description_version = version

    def _send_changed_labels(self) -> None:
        """Which job is the trainer may only show once it has logged."""
        record = self._lease.record
        if self._is_held_back and run_description.works_for_trainer(self._streams):
            self._is_held_back = False
            self._connection.send_config(run_description.programs_config(self._streams))
            changed = run_description.labels(self._streams)
            changed |= run_description.changed_labels(self._streams, record.last_start.labels)
        elif self._client.is_joined:  # the program has set them itself
            if not (self._is_held_back or self.handover.is_offline):
                record.last_start.labels = run_description.labels(self._streams)
            return
        else:
            changed = run_description.changed_labels(self._streams, self._labels)
        self._labels = run_description.labels(self._streams)
        if changed:
            self._connection.update_labels(within_limits(changed))
            record.address.name = changed.get("name", record.address.name)
            if not self.handover.is_offline:
                record.last_start.labels = self._labels
            self._lease.save()

    def _send_new_axes(self) -> None:
        axes = self.pending.new_axes
        if not axes:
            return
        self.pending.new_axes = {}
        self._connection.define_axes(axes)
        self._sent.axes.update(axes)
        self._unstamped_axes.update(axes)
        self.handover.add_without_row(Stamp(axes=axes))

    def _send_output(self) -> None:
        """Send console output. In the script's own run, wandb has captured the traceback itself."""
        records, self.pending.output = self.pending.output, []
        if self._client.is_joined:
            records = [record for record in records if not isinstance(record, Traceback)]
        if records and "output" not in withheld({}):
            self._connection.write_output("".join(record.text for record in records))

    def _fit(self, rows: list[Row]) -> list[Row]:
        """Return the rows within W&B's limits, with their stamps filled in."""
        axes = self.reader.axes() if rows else set()
        fitted = []
        for row in rows:
            row.count_repeats(axes)
            parts, left_out = limits.fit(row, axes)
            parts[-1].stamp.in_pass = self._sent.current_pass
            fitted += parts
            if left_out:
                self._report_left_out(left_out)
            if len(parts) > 1:
                message = f"step {row.step} is past W&B's 10 MB limit; its row is split"
                self._reporter.once("row", message)
        return fitted

    def _send_rows(self, rows: list[Row]) -> None:
        lowest_free = self._client.lowest_free_step()
        is_among_others = self._is_among_others or lowest_free > self._next_step
        self._is_among_others = False
        self._next_step = number_rows(rows, max(self._next_step, lowest_free))
        self._leave_global_step_to_program(rows)
        self._chart_programs_values_at_their_steps(rows)
        self._stamp_new_axes(rows)
        self.handover.add(rows, is_among_others)
        self._parts.monitor.note_sent()
        self._publish_counts()
        logged = self._connection.log(rows)
        self._report_left_out(logged.left_out)
        if logged.put_off:
            self._put_off += logged.put_off
            self._put_off_until = self._machine.uptime() + _PUT_OFF_SECONDS
            self._reporter.debug(f"{len(logged.put_off)} rows wait until the server answers")
        if logged.put_off or logged.left_out:
            put_off = set(logged.put_off)
            self.handover.correct([row for row in rows if row not in put_off])
            self._publish_counts()

    def _leave_global_step_to_program(self, rows: list[Row]) -> None:
        """Move our series to the spare axis once the program's `global_step` differs from the step.

        A definition applies to earlier rows too, so those have the spare axis from the first sign.
        """
        has_moved = STEP_AXIS in self._sent.axes
        for row in rows:
            self._programs_step = row.values.get(STEP_AXIS, self._programs_step)
            is_programs = row.names_with_step or row.stepless_names
            if is_programs and self._programs_step not in (None, row.step) and not has_moved:
                self.pending.new_axes[STEP_AXIS] = SPARE_STEP_AXIS
                has_moved = True
            if has_moved:
                row.step_names = (SPARE_STEP_AXIS,)
            elif self._needs_spare_axis or self._programs_step is not None:
                row.step_names = (STEP_AXIS, SPARE_STEP_AXIS)

    def _chart_programs_values_at_their_steps(self, rows: list[Row]) -> None:
        """Once `_step` is no longer the step that the program gave, its series need our axis."""
        for row in rows:
            if row.names_with_step and row.number != row.step:
                for name in (row.names_with_step & row.values.keys()) - {STEP_AXIS}:
                    if type(row.values[name]) is dict:  # W&B makes `name.key` of each of its items
                        name += "*"
                    if name not in self._sent.axes:
                        self.pending.new_axes[name] = STEP_AXIS
        self._send_new_axes()

    def _stamp_new_axes(self, rows: list[Row]) -> None:
        """The first row of a series says its x-axis, which each restart has to define again."""
        unstamped = self._unstamped_axes
        for row in rows:
            if not unstamped:
                return
            names = unstamped.keys() & row.values.keys()
            names |= unstamped.keys() & {f"{name}*" for name in row.names_with_step}
            for name in sorted(names)[:_MAX_AXES_IN_STAMP]:
                axis = unstamped.pop(name)
                if len(name) <= _MAX_NAME_CHARACTERS:
                    row.stamp.axes[name] = axis

    def _attempt(self, rows: list[Row]) -> list[Row]:
        """See `Attempt`. Only the end of a connection makes wandb upload at once."""
        self._send_rows(rows)
        self._parts.monitor.disconnect()
        is_refused = False
        try:
            self._client.flush(self._parts.exit_code())
        except ContentRefused as error:
            is_refused = True
            self._last_refusal = str(error)
            self.handover.note_error(self._parts.monitor.describe_error(str(error)))
            if len(rows) == 1:  # then no part of the upload is on its way, and nothing is awaited
                self.handover.correct([])
        self.handover.close(is_delivered=not is_refused)
        self._take_connection(self._parts.reconnect())
        self.send_description()
        self.pending.new_summary_names.update(self.pending.summary)
        arrived_below = self.handover.handed.next_step
        unsent = [row for row in rows if row.number >= arrived_below and row not in self._put_off]
        return unsent if is_refused else []

    def _report_left_out(self, values: list[LeftOut]) -> None:
        for row, name, error in values:
            self._reporter.failure(f"{name[:_MAX_NAME_CHARACTERS]!r} is left out of W&B", error)
            self._parts.on_lost(next((span.stream for span in row.stamp.spans), ""), 1)

    def _publish_counts(self) -> None:
        """Let `stats()` see how many points of each live stream have been dealt with."""
        sent = self.handover.handed.sent
        refused = [span for stamp in self._lease.record.streams.refused for span in stamp.spans]
        for stream, live in self._streams.own().items():
            own_refused = sum(span.points for span in refused if span.stream == stream)
            live.delivery.sent = sent.calls.get(stream, 0) + own_refused
            live.delivery.thinned = sent.thinned[stream].points if stream in sent.thinned else 0
            live.delivery.position = sent.end_of(stream)

    def _send_summary(self, rows: list[Row]) -> None:
        """wandb puts each row's values in the summary, so a later write is sent again after it."""
        summary = self.pending.summary
        new_names = self.pending.new_summary_names & summary.keys()
        self.pending.new_summary_names.clear()
        overwriting = {name for row in rows for name in summary.keys() & row.values.keys()}
        live_streams = self._streams.own()
        for name in new_names:
            # In the program's run, the writes of earlier jobs must not win over its own.
            if not self._client.is_joined or summary[name].record.stream in live_streams:
                overwriting.add(name)
        values = {name: summary[name].value for name in overwriting}
        self._connection.update_summary(values, overwrite=True)
        values = {name: summary[name].value for name in new_names - overwriting}
        self._connection.update_summary(values, overwrite=False)
