"""Sends a run's config, axes, rows, summary and alerts, and isolates rows that W&B refuses."""

from collections.abc import Callable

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
from tbshim._upload.connect import RunStarter, shorten_labels
from tbshim._upload.monitor import Monitor, StartedRun

_MAX_REFUSED_ONCE = 16  # after this many refused rows in a row, the server may be at fault
_MAX_NAME_CHARACTERS = 200  # in a warning, or in a row's sources
# wandb defines no more axes than this, and a row's sources must stay far below its size limit.
_MAX_AXES_IN_SOURCES = 3000
# In an outage, each attempt to log a table holds up the other rows for 20 s.
_POSTPONE_SECONDS = 60


class RefusalSearch:
    """Finds the rows that the server always refuses, so that the later rows can arrive.

    wandb uploads many rows at once, and stops for good when an upload is refused. So the next
    `suspects` rows are sent by bisection. A row that is refused alone is set aside, and the rows
    after it are sent one by one, since they may be similar. Once one arrives, the held-back rows
    get a second attempt, in case the server was refusing everything. Only then are they given up.

    `attempt` sends rows, waits for the result, and returns the rows that a refusal has lost.
    """

    def __init__(self, suspects: int, attempt: Callable[[list[Row]], list[Row]]) -> None:
        self.refused_once: list[Row] = []
        self.given_up: list[Row] = []  # refused twice
        self.has_skipped_rows = False  # they must be read from the folder again
        self._suspects = suspects
        self._attempt = attempt

    @property
    def is_all_refused(self) -> bool:
        """Whether the server seems to refuse every row."""
        return len(self.refused_once) >= _MAX_REFUSED_ONCE

    def send(self, rows: list[Row]) -> list[Row]:
        """Send rows until the search is over, and return the remaining rows."""
        while rows and (self._suspects or self.refused_once):
            if self.is_all_refused:  # try only the newest row, to get past a long refused stretch
                has_arrived = not self._attempt(rows[-1:])
                self.has_skipped_rows |= len(rows) > 1 or not has_arrived
                return self.retry_refused_once() if has_arrived else []
            size = max(1, self._suspects // 2)
            group, rows = rows[:size], rows[size:]
            lost = self._attempt(group)
            if not lost:
                self._suspects = max(0, self._suspects - len(group))
                rows = self.retry_refused_once() + rows
            elif len(group) == 1:
                self._suspects = 0
                self.refused_once += group
            else:
                self._suspects = len(lost)
                rows = lost + rows
        return rows

    def retry_refused_once(self) -> list[Row]:
        """Send each held-back row again. If one arrives, return the rest, to be sent normally."""
        rows, self.refused_once = self.refused_once, []
        while rows and self._attempt(rows[:1]):
            self.given_up.append(rows.pop(0))
        return rows[1:]


class Sender:
    """Sends what the run's streams hold, until the next fault. Raises what the client raises.

    Only the end of a connection makes wandb upload at once, so a `RefusalSearch` reconnects
    after each attempt. `suspects` is the number of rows to search.
    """

    def __init__(
        self, starter: RunStarter, monitor: Monitor, run: StartedRun, suspects: int
    ) -> None:
        self.search = RefusalSearch(suspects, self._attempt)
        self._starter = starter
        self._monitor = monitor
        self._lease = starter.lease
        self._streams = starter.streams
        self._client = starter.client
        self._reporter = starter.streams.reporter
        self._machine = starter.streams.folder.machine
        self._trials_sent: Media | None = None
        self._postponed: list[Row] = []  # rows with tables, which wandb cannot log in an outage
        self._postponed_until = 0.0
        self._last_refusal = ""
        self._needs_spare_axis = False  # the script has a `global_step` of its own
        self._script_step: object = None  # the latest value of the script's `global_step`
        self._use_connection(run)
        self._restart_reading()

    def send_description(self) -> None:
        """Send the config and every x-axis. W&B forgets the axes that a process does not repeat."""
        self._send_changed_description()
        self._connection.define_axes(self._sent.axes)
        # wandb replaces the summary with what it read at the resume, where `_step` may be stale.
        next_step = self.tracker.submitted.next_step
        if next_step and self._connection.info.is_resumed and not self._client.is_joined:
            self._connection.update_summary({"_step": next_step - 1}, overwrite=True)

    def pop_complete_rows(self) -> list[Row]:
        """Send the config and axes that must come first, and return the rows to send next."""
        self._send_changed_description()
        for mapping in self.reader.tag_mappings():
            mapping.report_tags_without_axis()
        self._send_new_axes()
        rows = self._fit_to_limits(self.pending.rows.pop_complete())
        if self._postponed and self._machine.uptime() >= self._postponed_until:
            rows, self._postponed = self._postponed + rows, []
        return rows

    def send(self, rows: list[Row]) -> None:
        """Send rows, and then the pending summary values, console output and alerts."""
        if remaining := self.search.send(rows):
            self._log_rows(remaining)
        self.record_refused_rows()
        self._send_summary(rows)
        output, self.pending.output = self.pending.output, []
        if self._client.is_joined:  # wandb has captured the script's traceback itself
            output = [record for record in output if not isinstance(record, Traceback)]
        if output and "output" not in withheld({}):
            self._connection.write_output("".join(record.text for record in output))
        while self.pending.alerts:
            source, call = self.pending.alerts.pop(0)
            self.send_alert(*source, Alert(call.title, call.text, call.level))

    def send_alert(self, key: str, number: int, alert: Alert) -> None:
        """Send an alert unless the run's record lists it as sent. W&B cannot be asked for that."""
        streams = self._lease.record.streams
        if self.tracker.is_offline:  # an offline alert reaches nobody, so it is sent online again
            key += " offline"
        if number >= streams.alerted.get(key, 0):
            self._connection.alert(*alert)
            streams.alerted = streams.alerted | {key: number + 1}
            self._lease.save()

    def send_trials(self) -> None:
        """Put the table of trials in the summary if it has changed. Each version is an artifact."""
        table = run_description.trials_table(self._streams)
        if table and table != self._trials_sent:
            self._connection.update_summary({"hparams": table}, overwrite=True)
            self._trials_sent = table

    def send_last_rows(self, wait_for_server: Callable[[], bool]) -> None:
        """Send the held-back and postponed rows. Raises UploadStopped if W&B refuses every row."""
        if self.search.refused_once:
            if self.search.is_all_refused or not self.tracker.submitted.own_rows:
                raise UploadStopped(f"W&B refuses every row: {self._last_refusal}")
            self._postponed += self.search.retry_refused_once()
        while self._postponed:
            rows, self._postponed = self._postponed, []
            self._log_rows(rows)
            if self._postponed and not wait_for_server():
                raise ServerUnreachable("wandb cannot log a table while the server does not answer")

    def restart_if_rows_were_skipped(self) -> bool:
        """Go back to the rows that a finished search has skipped. Return whether there are any."""
        if self.search.refused_once or not self.search.has_skipped_rows:
            return False
        self.search.has_skipped_rows = False
        self._restart_reading()
        return True

    def record_positions_without_rows(self, is_end: bool) -> None:
        """Record the positions that produced no row, so that they need not be read again."""
        if ranges := self.reader.pop_unassigned(is_end):
            self.tracker.add_without_row(RowSources(ranges, self._sent.current_backfill))

    def record_refused_rows(self) -> None:
        """Store and report the rows that were refused twice. Call it after a successful upload."""
        streams = self._lease.record.streams
        rows, self.search.given_up = self.search.given_up, []
        for row in rows:
            sources = RowSources(row.sources.ranges, row.sources.backfill, row.sources.repeats)
            streams.refused = [*streams.refused, sources]
            names = ", ".join(map(repr, row.values))[:_MAX_NAME_CHARACTERS]
            self._reporter.warn(
                f"W&B refuses the row of step {row.step} ({names}), so it is left out; later rows"
                " are sent. Check these names and their values"
            )
            for source in sources.ranges:
                self._monitor.count_lost(source.stream, source.points)
        if rows:
            self._lease.save()
            self._monitor.publish_sent(self.tracker.submitted.sent)

    def _use_connection(self, run: StartedRun) -> None:
        self.tracker, self.history = run.tracker, run.history
        self._connection = run.connection
        self._next_step = max(run.tracker.submitted.next_step, run.connection.info.next_step)
        self._has_other_writers = run.has_other_writers
        self._description_version: int | None = None
        self._labels = run_description.merged_labels(self._streams)  # as the start has sent them
        self._are_labels_held_back = self._client.is_joined and any(
            stream.own and stream.spec.settings.is_held_back for stream in self._streams.all()
        )
        self._monitor.watch(run)

    def _restart_reading(self) -> None:
        """Discard all that is pending, and read the streams again, skipping what was sent."""
        # These ranges need not grow as rows are sent, because the reader never goes back.
        self._sent = self.tracker.sent_ranges(backfill=self._streams.current_backfill)
        self.pending = PendingRows()
        self.reader = RunReader(self._streams, self._sent, self.pending)
        in_rows = self.tracker.submitted.sent.axes
        self._axes_not_in_rows = {n: x for n, x in self._sent.axes.items() if n not in in_rows}
        self._postponed = []

    def _send_changed_description(self) -> None:
        """Send the labels, config and metric definitions, if a journal has changed them."""
        version = run_description.description_version(self._streams)
        if version == self._description_version:
            return
        if self._connection.info.start_id:  # the script writes to the same wandb-core
            self._connection.restore_script_config(run_description.script_config(self._streams))
        self._send_changed_labels()
        config = run_description.merged_config(self._streams, self._client.is_joined)
        self._connection.update_config(config.values, overwrite=False)
        self._connection.update_config(config.overwriting, overwrite=True)
        definitions = run_description.metric_definitions(self._streams)
        self._connection.define_metrics(definitions)
        self._needs_spare_axis |= STEP_AXIS in (d["step_metric"] for d in definitions.values())
        self._description_version = version

    def _send_changed_labels(self) -> None:
        """Send changed labels, and a script's held-back ones once it proves to be the trainer."""
        record = self._lease.record
        labels = run_description.merged_labels(self._streams)
        if self._are_labels_held_back and run_description.is_own_job_trainer(self._streams):
            self._are_labels_held_back = False
            self._connection.send_config(run_description.script_config(self._streams))
            changed = labels | run_description.changed_labels(self._streams, record.labels)
        elif self._client.is_joined:  # the script sets the labels itself
            if not (self._are_labels_held_back or self.tracker.is_offline):
                record.labels = labels
            return
        else:
            changed = run_description.changed_labels(self._streams, self._labels)
        self._labels = labels
        if changed:
            self._connection.update_labels(shorten_labels(changed))
            record.name = changed.get("name", record.name)
            if not self.tracker.is_offline:
                record.labels = labels
            self._lease.save()

    def _send_new_axes(self) -> None:
        if axes := self.pending.new_axes:
            self.pending.new_axes = {}
            self._connection.define_axes(axes)
            self._sent.axes.update(axes)
            self._axes_not_in_rows.update(axes)
            self.tracker.add_without_row(RowSources(axes=axes))

    def _fit_to_limits(self, rows: list[Row]) -> list[Row]:
        """Return the rows within W&B's size limits, with their sources completed."""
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

    def _log_rows(self, rows: list[Row]) -> None:
        """Give rows their `_step`s, store that they are in flight, and pass them to wandb."""
        lowest_free = self._client.lowest_free_step()
        has_other_writers = self._has_other_writers or lowest_free > self._next_step
        self._has_other_writers = False
        self._next_step = number_rows(rows, max(self._next_step, lowest_free))
        self._choose_step_names(rows)
        self._define_axes_of_script_series(rows)
        self._add_axes_to_sources(rows)
        self.tracker.add(rows, has_other_writers)
        self._monitor.start_waiting()
        self._monitor.publish_sent(self.tracker.submitted.sent)
        logged = self._connection.log(rows)
        self._report_left_out(logged.left_out)
        if logged.postponed:
            self._postponed += logged.postponed
            self._postponed_until = self._machine.uptime() + _POSTPONE_SECONDS
            self._reporter.debug(f"{len(logged.postponed)} rows wait until the server answers")
        if logged.postponed or logged.left_out:
            postponed = set(logged.postponed)
            self.tracker.replace_last_rows([row for row in rows if row not in postponed])
            self._monitor.publish_sent(self.tracker.submitted.sent)

    def _choose_step_names(self, rows: list[Row]) -> None:
        """Move our series to the spare axis once the script's `global_step` differs from the step.

        That also applies to earlier rows, so rows get both keys once the script uses `global_step`.
        """
        has_moved = STEP_AXIS in self._sent.axes
        for row in rows:
            self._script_step = row.values.get(STEP_AXIS, self._script_step)
            has_script_values = row.names_with_step or row.stepless_names
            if has_script_values and self._script_step not in (None, row.step) and not has_moved:
                self.pending.new_axes[STEP_AXIS] = SPARE_STEP_AXIS
                has_moved = True
            if has_moved:
                row.step_names = (SPARE_STEP_AXIS,)
            elif self._needs_spare_axis or self._script_step is not None:
                row.step_names = (STEP_AXIS, SPARE_STEP_AXIS)

    def _define_axes_of_script_series(self, rows: list[Row]) -> None:
        """Give the script's series our x-axis, once `_step` differs from the script's step."""
        for row in rows:
            if row.names_with_step and row.number != row.step:
                for name in (row.names_with_step & row.values.keys()) - {STEP_AXIS}:
                    if type(row.values[name]) is dict:  # W&B makes `name.key` of each item
                        name += "*"
                    if name not in self._sent.axes:
                        self.pending.new_axes[name] = STEP_AXIS
        self._send_new_axes()

    def _add_axes_to_sources(self, rows: list[Row]) -> None:
        """Store each series' x-axis in its first row, since a restart must define it again."""
        axes = self._axes_not_in_rows
        for row in rows:
            if not axes:
                return
            names = axes.keys() & row.values.keys()
            names |= axes.keys() & {f"{name}*" for name in row.names_with_step}
            for name in sorted(names)[:_MAX_AXES_IN_SOURCES]:
                axis = axes.pop(name)
                if len(name) <= _MAX_NAME_CHARACTERS:
                    row.sources.axes[name] = axis

    def _attempt(self, rows: list[Row]) -> list[Row]:
        """Upload rows at once and reconnect. Return the rows that a refusal has lost."""
        self._log_rows(rows)
        self._monitor.disconnect()
        is_refused = False
        try:
            self._client.flush(self._streams.exit_code_for_wandb())
        except ContentRefused as error:
            is_refused = True
            self._last_refusal = str(error)
            self.tracker.set_error(self._monitor.publish_error(str(error)))
            if len(rows) == 1:  # nothing is in flight, so the next start need not wait
                self.tracker.replace_last_rows([])
        self.tracker.close(is_delivered=not is_refused)
        self._use_connection(self._starter.start())
        self.send_description()
        self.pending.new_summary_names.update(self.pending.summary)
        arrived_below = self.tracker.submitted.next_step
        unsent = [row for row in rows if row.number >= arrived_below and row not in self._postponed]
        return unsent if is_refused else []

    def _report_left_out(self, values: list[RejectedValue]) -> None:
        for row, name, error in values:
            self._reporter.failure(f"{name[:_MAX_NAME_CHARACTERS]!r} is left out of W&B", error)
            self._monitor.count_lost(row.sources.ranges[0].stream if row.sources.ranges else "", 1)

    def _send_summary(self, rows: list[Row]) -> None:
        """Send the new summary values, and those that wandb has just overwritten with `rows`."""
        summary = self.pending.summary
        new_names = self.pending.new_summary_names & summary.keys()
        self.pending.new_summary_names.clear()
        overwriting = {name for row in rows for name in summary.keys() & row.values.keys()}
        live_streams = self._streams.own()
        for name in new_names:
            # In the script's run, values of earlier jobs must not replace the script's own.
            if not self._client.is_joined or summary[name].record.stream in live_streams:
                overwriting.add(name)
        values = {name: summary[name].value for name in overwriting}
        self._connection.update_summary(values, overwrite=True)
        values = {name: summary[name].value for name in new_names - overwriting}
        self._connection.update_summary(values, overwrite=False)
