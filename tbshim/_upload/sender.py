"""Sends a run's config, axes, rows, summary and alerts, and isolates rows that W&B refuses."""

from collections.abc import Callable
from dataclasses import dataclass

from tbshim._base.records import Media
from tbshim._folder.record_kinds import Traceback
from tbshim._reading import run_description
from tbshim._reading.reader import RunReader
from tbshim._rows.grouping import Row, number_rows
from tbshim._rows.row_builder import PendingRows
from tbshim._rows.source_ranges import RowSources
from tbshim._rows.tag_mapping import SPARE_STEP_AXIS, STEP_AXIS
from tbshim._runs import protocols
from tbshim._runs.jobs import Alert
from tbshim._runs.protocols import ContentRefused, RejectedValue, ServerUnreachable, UploadStopped
from tbshim._settings.defaults import withheld
from tbshim._upload.connect import StartedRun, UploadContext, shorten_labels
from tbshim._upload.monitor import Monitor

# Finds the rows that the server always refuses, so that the rows behind them can arrive.
#
# wandb uploads many rows at once, and stops for good when an upload is refused. So after a refusal,
# rows are sent in groups that halve, and each group is waited for. A row that is refused alone is
# held back, and the rows after it go one by one, since its neighbours may be like it. Once one has
# arrived, each row that was held back is tried again, in case the server was refusing everything
# for a while. Only then is it given up.

# After this many refused rows without one that arrives, the rows may not be to blame.
_MAX_HELD_BACK = 16

# Sends rows, waits for them, and returns those that the server has refused, or lost with those.
Attempt = Callable[[list[Row]], list[Row]]


class RefusalSearch:
    """One of the next `suspects` rows is refused. With none, every row is passed on."""

    def __init__(self, suspects: int, attempt: Attempt) -> None:
        self._suspects = suspects
        self._attempt = attempt
        self._held_back: list[Row] = []  # refused once
        self._given_up: list[Row] = []  # refused twice
        self._has_passed_over = False

    @property
    def is_all_refused(self) -> bool:
        """Whether the server seems to refuse whatever it is sent."""
        return len(self._held_back) >= _MAX_HELD_BACK

    def send(self, rows: list[Row]) -> list[Row]:
        """Send rows until the search is over, and return the others."""
        while rows and (self._suspects or self._held_back):
            if self.is_all_refused:
                return self._try_newest(rows)
            size = max(1, self._suspects // 2)
            group, rows = rows[:size], rows[size:]
            lost = self._attempt(group)
            if not lost:
                self._suspects = max(0, self._suspects - len(group))
                rows = self.retry_held_back() + rows
            elif len(group) == 1:
                self._suspects = 0
                self._held_back += group
            else:
                self._suspects = len(lost)
                rows = lost + rows
        return rows

    def retry_held_back(self) -> list[Row]:
        """Give the rows that were held back their second try.

        If one arrives, the server was at fault, and the rest are returned to be sent as any others.
        """
        rows, self._held_back = self._held_back, []
        while rows and self._attempt(rows[:1]):
            self._given_up.append(rows.pop(0))
        return rows[1:]

    def has_held_back(self) -> bool:
        return bool(self._held_back)

    def take_given_up(self) -> list[Row]:
        """Remove and return the rows that were refused twice. Call it once an upload has worked."""
        rows, self._given_up = self._given_up, []
        return rows

    def should_read_again(self) -> bool:
        """Return whether it is time to read the rows again that were neither sent nor held back."""
        is_time = self._has_passed_over and not self._held_back
        self._has_passed_over &= not is_time
        return is_time

    def _try_newest(self, rows: list[Row]) -> list[Row]:
        """A long stretch of refused rows is stepped over. They stay in the folder, as unsent."""
        has_arrived = not self._attempt(rows[-1:])
        self._has_passed_over |= len(rows) > 1 or not has_arrived
        return self.retry_held_back() if has_arrived else []


# Reads a run's streams, and sends what is pending: config, axes, rows, summary and alerts.

# A line that names more cannot be read.
_MAX_NAME_CHARACTERS = 200
# wandb defines no more axes than this, and a stamp must stay far below its limit for a value.
_MAX_AXES_IN_SOURCES = 3000
# Each try in an outage holds up the other rows for as long as wandb waits, which is 20 s.
_POSTPONE_SECONDS = 60


@dataclass(frozen=True)
class SenderContext:
    """What the senders of one uploader have in common."""

    context: UploadContext
    monitor: Monitor
    reconnect: Callable[[], StartedRun]  # after the sender has closed the handover
    exit_code: Callable[[], int]
    on_all_refused: Callable[[], None]  # it may pause
    on_lost: Callable[[str, int], None]  # is told the stream and the number of points
    on_rows: Callable[[list[Row]], None]  # is told of those that are about to be sent


class Sender:
    """The uploader's state from one fault to the next. Its methods raise what the client raises.

    `suspects` is for `RefusalSearch`.
    """

    def __init__(self, parts: SenderContext, started: StartedRun, suspects: int) -> None:
        self._parts = parts
        self._lease = parts.context.lease
        self._streams = parts.context.streams
        self._client = parts.context.client
        self._reporter = parts.context.reporter
        self._machine = self._streams.folder.machine
        self._search = RefusalSearch(suspects, self._attempt)
        self._trials_sent: Media | None = None
        self._postponed: list[Row] = []  # they hold tables, and have met an outage
        self._postponed_until = 0.0
        self._last_refusal = ""
        self._needs_spare_axis = False  # the script has a `global_step` of its own
        self._script_step: object = None  # the latest value of that
        self._take_connection(started)
        self._read_from_the_start()

    def send_description(self) -> None:
        """Send the config and every x-axis. W&B forgets the axes that a process does not repeat."""
        self._send_changed_description()
        self._connection.define_axes(self._sent.axes)
        # wandb replaces the summary with what it read at the resume, where this may be stale.
        next_step = self.tracker.submitted.next_step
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
        if self._postponed and self._machine.uptime() >= self._postponed_until:
            rows, self._postponed = self._postponed + rows, []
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
        if self.tracker.is_offline:  # an offline alert reaches nobody, so it is sent online again
            key += " offline"
        if number >= streams.alerted.get(key, 0):
            self._connection.alert(*alert)
            streams.alerted = streams.alerted | {key: number + 1}
            self._lease.save()

    def read_again_if_needed(self) -> bool:
        """Go back to the rows that a search has stepped over. Return whether there are any."""
        is_needed = self._search.should_read_again()
        if is_needed:
            self._read_from_the_start()
        return is_needed

    def record_positions_without_rows(self, is_end: bool) -> None:
        """Note the positions that produced no row, so that they need not be read again."""
        if ranges := self.reader.take_unassigned(is_end):
            self.tracker.add_without_row(RowSources(ranges, self._sent.current_backfill))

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
            if self._search.is_all_refused or not self.tracker.submitted.own_rows:
                raise UploadStopped(f"W&B refuses every row: {self._last_refusal}")
            self._postponed += self._search.retry_held_back()
        while self._postponed:
            rows, self._postponed = self._postponed, []
            self._send_rows(rows)
            if self._postponed and not may_wait():
                raise ServerUnreachable("wandb cannot log a table while the server does not answer")

    def record_refused_rows(self) -> None:
        """Count the rows that were refused twice. Call it once the server has taken an upload."""
        streams = self._lease.record.streams
        rows = self._search.take_given_up()
        for row in rows:
            sources = RowSources(row.sources.ranges, row.sources.backfill, row.sources.repeats)
            streams.refused = [*streams.refused, sources]
            names = ", ".join(map(repr, row.values))[:_MAX_NAME_CHARACTERS]
            self._reporter.warn(
                f"W&B refuses the row of step {row.step} ({names}); the rest goes on"
            )
            for source_range in row.sources.ranges:
                self._parts.on_lost(source_range.stream, source_range.points)
        if rows:
            self._lease.save()
            self._publish_counts()

    def _take_connection(self, started: StartedRun) -> None:
        self.tracker = started.tracker
        self._connection = started.connection
        self._next_step = max(self.tracker.submitted.next_step, started.connection.info.next_step)
        self._has_other_writers = started.has_other_writers
        self._description_version: int | None = None
        self._labels = run_description.merged_labels(self._streams)  # as the start has sent them
        self._is_held_back = self._client.is_joined and any(
            stream.own and stream.spec.settings.is_held_back for stream in self._streams.all()
        )
        self._parts.monitor.watch(started.connection, started.tracker, started.history)
        self._publish_counts()

    def _read_from_the_start(self) -> None:
        refused = self._lease.record.streams.refused
        # It need not grow as rows are sent: the reader has passed those.
        self._sent = self.tracker.sent_ranges_with(None, refused, self._streams.current_backfill)
        self.pending = PendingRows()
        self.reader = RunReader(self._streams, self._sent, self.pending)
        recorded = self.tracker.submitted.sent.axes
        self._unrecorded_axes = {n: a for n, a in self._sent.axes.items() if n not in recorded}
        self._postponed = []

    def _send_changed_description(self) -> None:
        version = run_description.description_version(self._streams)
        if version == self._description_version:
            return
        if self._connection.info.start_id:  # the script writes to the same wandb-core
            self._connection.restore_script_config(run_description.script_config(self._streams))
        self._send_changed_labels()
        config = run_description.merged_config(self._streams, self._client.is_joined)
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
        if self._is_held_back and run_description.has_trainer_stream(self._streams):
            self._is_held_back = False
            self._connection.send_config(run_description.script_config(self._streams))
            changed = run_description.merged_labels(self._streams)
            changed |= run_description.changed_labels(self._streams, record.labels)
        elif self._client.is_joined:  # the script has set them itself
            if not (self._is_held_back or self.tracker.is_offline):
                record.labels = run_description.merged_labels(self._streams)
            return
        else:
            changed = run_description.changed_labels(self._streams, self._labels)
        self._labels = run_description.merged_labels(self._streams)
        if changed:
            self._connection.update_labels(shorten_labels(changed))
            record.name = changed.get("name", record.name)
            if not self.tracker.is_offline:
                record.labels = self._labels
            self._lease.save()

    def _send_new_axes(self) -> None:
        axes = self.pending.new_axes
        if not axes:
            return
        self.pending.new_axes = {}
        self._connection.define_axes(axes)
        self._sent.axes.update(axes)
        self._unrecorded_axes.update(axes)
        self.tracker.add_without_row(RowSources(axes=axes))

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
            parts, left_out = protocols.fit_to_limits(row, axes)
            parts[-1].sources.backfill = self._sent.current_backfill
            fitted += parts
            if left_out:
                self._report_left_out(left_out)
            if len(parts) > 1:
                message = f"step {row.step} is past W&B's 10 MB limit; its row is split"
                self._reporter.warn_once("row", message)
        return fitted

    def _send_rows(self, rows: list[Row]) -> None:
        lowest_free = self._client.lowest_free_step()
        has_other_writers = self._has_other_writers or lowest_free > self._next_step
        self._has_other_writers = False
        self._next_step = number_rows(rows, max(self._next_step, lowest_free))
        self._leave_global_step_to_script(rows)
        self._chart_script_values_at_their_steps(rows)
        self._record_new_axes(rows)
        self.tracker.add(rows, has_other_writers)
        self._parts.monitor.mark_sent()
        self._publish_counts()
        logged = self._connection.log(rows)
        self._report_left_out(logged.left_out)
        if logged.postponed:
            self._postponed += logged.postponed
            self._postponed_until = self._machine.uptime() + _POSTPONE_SECONDS
            self._reporter.debug(f"{len(logged.postponed)} rows wait until the server answers")
        if logged.postponed or logged.left_out:
            postponed = set(logged.postponed)
            self.tracker.correct([row for row in rows if row not in postponed])
            self._publish_counts()

    def _leave_global_step_to_script(self, rows: list[Row]) -> None:
        """Move our series to the spare axis once the script's `global_step` differs from the step.

        A definition applies to earlier rows too, so those have the spare axis from the first sign.
        """
        has_moved = STEP_AXIS in self._sent.axes
        for row in rows:
            self._script_step = row.values.get(STEP_AXIS, self._script_step)
            is_script_run = row.names_with_step or row.stepless_names
            if is_script_run and self._script_step not in (None, row.step) and not has_moved:
                self.pending.new_axes[STEP_AXIS] = SPARE_STEP_AXIS
                has_moved = True
            if has_moved:
                row.step_names = (SPARE_STEP_AXIS,)
            elif self._needs_spare_axis or self._script_step is not None:
                row.step_names = (STEP_AXIS, SPARE_STEP_AXIS)

    def _chart_script_values_at_their_steps(self, rows: list[Row]) -> None:
        """Once `_step` is no longer the step that the script gave, its series need our axis."""
        for row in rows:
            if row.names_with_step and row.number != row.step:
                for name in (row.names_with_step & row.values.keys()) - {STEP_AXIS}:
                    if type(row.values[name]) is dict:  # W&B makes `name.key` of each of its items
                        name += "*"
                    if name not in self._sent.axes:
                        self.pending.new_axes[name] = STEP_AXIS
        self._send_new_axes()

    def _record_new_axes(self, rows: list[Row]) -> None:
        """The first row of a series says its x-axis, which each restart has to define again."""
        unrecorded = self._unrecorded_axes
        for row in rows:
            if not unrecorded:
                return
            names = unrecorded.keys() & row.values.keys()
            names |= unrecorded.keys() & {f"{name}*" for name in row.names_with_step}
            for name in sorted(names)[:_MAX_AXES_IN_SOURCES]:
                axis = unrecorded.pop(name)
                if len(name) <= _MAX_NAME_CHARACTERS:
                    row.sources.axes[name] = axis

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
            self.tracker.set_error(self._parts.monitor.format_upload_error(str(error)))
            if len(rows) == 1:  # then no part of the upload is on its way, and nothing is awaited
                self.tracker.correct([])
        self.tracker.close(is_delivered=not is_refused)
        self._take_connection(self._parts.reconnect())
        self.send_description()
        self.pending.new_summary_names.update(self.pending.summary)
        arrived_below = self.tracker.submitted.next_step
        unsent = [row for row in rows if row.number >= arrived_below and row not in self._postponed]
        return unsent if is_refused else []

    def _report_left_out(self, values: list[RejectedValue]) -> None:
        for row, name, error in values:
            self._reporter.failure(f"{name[:_MAX_NAME_CHARACTERS]!r} is left out of W&B", error)
            self._parts.on_lost(
                next((source_range.stream for source_range in row.sources.ranges), ""), 1
            )

    def _publish_counts(self) -> None:
        """Let `stats()` see how many points of each live stream have been dealt with."""
        sent = self.tracker.submitted.sent
        refused = [
            source_range
            for sources in self._lease.record.streams.refused
            for source_range in sources.ranges
        ]
        for stream, live in self._streams.own().items():
            own_refused = sum(
                source_range.points for source_range in refused if source_range.stream == stream
            )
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
            # In the script's run, the writes of earlier jobs must not win over its own.
            if not self._client.is_joined or summary[name].record.stream in live_streams:
                overwriting.add(name)
        values = {name: summary[name].value for name in overwriting}
        self._connection.update_summary(values, overwrite=True)
        values = {name: summary[name].value for name in new_names - overwriting}
        self._connection.update_summary(values, overwrite=False)
