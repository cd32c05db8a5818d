"""Builds rows, summary values and alerts from the batches that have not been sent yet."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._base.pace import paced
from tbshim._base.records import Batch, JournalRecord, Media
from tbshim._upload.rows import Row, RowGrouper
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.stamps import RecordId, Span
from tbshim._upload.tag_mapping import MAX_NAMES, STEP_AXIS, TagMapping


class SummaryValue(NamedTuple):
    """A value that was written to the summary. It stands until its name gets a later point."""

    value: Any
    record: RecordId
    is_programs: bool  # the program wrote it to `run.summary` itself
    time: float  # a rebuilt run's streams are not read in the order of time


class Alert(NamedTuple):
    """An alert, and the record that it came from."""

    record: RecordId
    title: str
    text: str
    level: str


@dataclass
class PendingRows:
    """What has been built for a run and not sent yet. All its streams add to the same one."""

    rows: RowGrouper = field(default_factory=RowGrouper)
    new_axes: dict[str, str] = field(default_factory=dict)  # by series
    summary: dict[str, SummaryValue] = field(default_factory=dict)  # all that stand, sent or not
    new_summary_names: set[str] = field(default_factory=set)
    alerts: list[Alert] = field(default_factory=list)
    # Their programs log with `step=`. wandb would hold such a row until the next step, as we do.
    waiting_streams: set[str] = field(default_factory=set)

    def close_idle_rows(self, seconds: float, now: float) -> None:
        def is_held(row: Row) -> bool:
            return any(span.stream in self.waiting_streams for span in row.stamp.spans)

        self.rows.close_idle(seconds, now, is_held)


class RowBuilder:
    """Adds the batches of one stream to the pending rows.

    Each row is given the span of positions that it answers for. That span starts where the one
    before it ended, so it also covers any positions in between that produced no point.
    """

    def __init__(
        self, mapping_in_pass: Callable[[int], TagMapping], sent: SentRanges, pending: PendingRows
    ) -> None:
        self._mapping_in_pass = functools.cache(mapping_in_pass)
        self.mapping = self._mapping_in_pass(sent.current_pass)
        self.skipped: Counter[str] = Counter()  # the points that are left out of W&B, by tag
        self._sent = sent
        self._pending = pending
        self._unassigned: dict[str, Span] = {}  # by stream: what was read since its last point
        self._passed_over: list[Span] = []  # the same, before points that had been sent
        self._known_tags: set[str] = set()

    def add(self, batch: Batch) -> None:
        earlier = unassigned = self._unassigned.get(batch.stream)
        if unassigned is None or unassigned.end != batch.start:
            unassigned = Span(batch.stream, batch.start, batch.start)
        if batch.end > batch.start:
            if earlier and earlier is not unassigned and earlier.end > earlier.start:
                self._passed_over.append(earlier)
            unassigned.end = batch.end
            self._unassigned[batch.stream] = unassigned
        if batch.record:
            self._add_record(batch, batch.record, unassigned)
        else:
            self._add_points(batch, unassigned)

    def take_unassigned(self) -> list[Span]:
        """Remove and return the positions that have been read and that no row answers for."""
        spans = [*self._passed_over, *self._unassigned.values()]
        self._passed_over = []
        self._unassigned.clear()
        return [
            Span(span.stream, gap.start, gap.stop)
            for span in spans
            for gap in self._sent.unsent(span.stream, span.start, span.end)
        ]

    def _add_points(self, batch: Batch, unassigned: Span) -> None:
        self._note_tags(batch.tags)
        rows = self._pending.rows
        mapping = self.mapping
        passes = [
            (self._mapping_in_pass(number), ranges)
            for number, ranges in self._sent.by_pass(batch.stream).items()
            if ranges.overlaps(batch.start, batch.end)
        ]
        next_ends = [*batch.ends[1:], 0]
        columns = (batch.tags, batch.values, batch.steps, batch.walltimes, batch.ends, next_ends)
        for tag, value, step, walltime, end, next_end in paced(zip(*columns, strict=False)):
            series = mapping[tag]
            if series is None:
                continue
            name, axis = series
            was_sent = passes and any(
                end - 1 in ranges and mapping_of_pass[tag] for mapping_of_pass, ranges in passes
            )
            if was_sent:
                if axis == STEP_AXIS:  # a later point on another axis still belongs to this step
                    rows.step = step
                self._pass_over(unassigned, end)
                continue
            if axis == STEP_AXIS:
                row = rows.add({name: value}, step, walltime)
            else:
                row = rows.join({name: value, axis: step}, walltime)
            if next_end == end:  # an event counts as sent only with the last of its points
                end = unassigned.start
            self._assign(row, name, unassigned, end)

    def _note_tags(self, tags: list[str]) -> None:
        """Note the axis of each new series, and count the points that are left out."""
        if len(self._known_tags) < MAX_NAMES:
            for tag in set(tags) - self._known_tags:
                self._known_tags.add(tag)
                series = self.mapping[tag]
                if series is None:
                    self.skipped[tag] = 0
                elif self._sent.axes.get(series.name) != series.axis:
                    self._pending.new_axes[series.name] = series.axis
        if self.skipped:
            self.skipped.update(filter(self.skipped.__contains__, tags))

    def _assign(self, row: Row, name: str, unassigned: Span, end: int) -> None:
        """Make a row answer for one more point, and for the unassigned positions up to `end`."""
        spans = row.stamp.spans
        if spans and spans[-1].end == unassigned.start and spans[-1].stream == unassigned.stream:
            spans[-1].end = end
            spans[-1].points += 1
        else:
            spans.append(Span(unassigned.stream, unassigned.start, end, 1))
        unassigned.start = end
        if name in self._pending.summary:
            row.stamp.overwritten[name] = self._pending.summary.pop(name).record

    def _pass_over(self, unassigned: Span, end: int) -> None:
        """Keep the next row from answering for sent positions, whose own row may yet be lost."""
        gaps = self._sent.unsent(unassigned.stream, unassigned.start, end)
        if not gaps or gaps[-1].stop < end:  # else an earlier pass has sent the point
            self._passed_over += [Span(unassigned.stream, gap.start, gap.stop) for gap in gaps]
            unassigned.start = end

    def _add_record(self, batch: Batch, record: JournalRecord, unassigned: Span) -> None:
        """Handle one journal record.

        After each reconnection, records come again that have been sent. A topic that makes points
        belongs below the test for that. One above it must be harmless to repeat.
        """
        record_id = RecordId(batch.stream, batch.start)
        if record.topic == "summary":
            self._add_summary(record_id, record.data, batch.time)
        elif record.topic == "alert":
            self._pending.alerts.append(Alert(record_id, **record.data))
        elif record.topic == "send":  # `flush_all()`, or the end of the stream
            self._pending.rows.close_all()
        elif self._sent.has(batch.stream, batch.start):
            self._pass_over(unassigned, batch.end)
        elif record.topic == "table":
            self._add_table(record.data, unassigned)
        elif record.topic == "log":
            self._add_programs_log(record.data, unassigned)

    def _add_summary(self, record_id: RecordId, data: dict[str, Any], written: float) -> None:
        summary = self._pending.summary
        is_programs = bool(data.get("by_program"))
        for name in data.get("removed", ()):
            summary.pop(name, None)
        for name, value in data["values"].items():
            if not is_programs:
                if self.mapping.excludes(name):
                    continue
                name = self.mapping.name_of(name)
            if name in summary and summary[name].time > written:
                continue
            if self._sent.overwritten.get(name) == record_id:
                summary.pop(name, None)
            else:
                summary[name] = SummaryValue(value, record_id, is_programs, written)
                self._pending.new_summary_names.add(name)

    def _add_table(self, data: dict[str, Any], unassigned: Span) -> None:
        self._note_tags([data["tag"]])
        if series := self.mapping[data["tag"]]:
            table = Media("table", (data["cells"], data["labels"], data["header"]), 0)
            row = self._pending.rows.add({series.name: table}, data["step"], data["walltime"])
            self._assign(row, series.name, unassigned, unassigned.end)

    def _add_programs_log(self, data: dict[str, Any], unassigned: Span) -> None:
        """Add the values of one `wandb.log` call."""
        values = {}
        for key, value in data["values"].items():
            if (name := self.mapping.key_of(key)) is None:
                self.skipped[key] += 1
            else:
                values[name] = value
        if not values:
            return
        rows = self._pending.rows
        if data["holds"]:  # it had a step, and did not commit
            self._pending.waiting_streams.add(unassigned.stream)
        if data["joins"]:  # it had no step
            rows.step = data["step"]
            row = rows.join(values, data["walltime"], is_stepless=True)
        else:
            row = rows.add(values, data["step"], data["walltime"])
            row.names_with_step = row.names_with_step.union(values)
        for name in values:
            self._assign(row, name, unassigned, unassigned.end)
