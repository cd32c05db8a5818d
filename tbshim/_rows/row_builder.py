"""Builds rows, summary values and alerts from the batches that have not been sent yet."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._base.records import Media
from tbshim._folder import record_kinds as kinds
from tbshim._folder.batches import Batch, LatestPoint, Thinner
from tbshim._folder.record_kinds import JournalRecord
from tbshim._rows.grouping import Row, RowGrouper
from tbshim._rows.source_ranges import Ranges, RecordId, SentRanges, SourceRange
from tbshim._rows.tag_mapping import MAX_NAMES, STEP_AXIS, TagMapping


class SummaryValue(NamedTuple):
    """A value that was written to the summary. A later point of the same name replaces it."""

    value: Any
    record: RecordId
    time: float  # a rebuilt run's streams are not read in the order of time


@dataclass
class PendingRows:
    """The rows and other data that a run's streams have produced, and that are not sent yet."""

    rows: RowGrouper = field(default_factory=RowGrouper)
    new_axes: dict[str, str] = field(default_factory=dict)  # by series
    summary: dict[str, SummaryValue] = field(default_factory=dict)  # current values, sent or not
    new_summary_names: set[str] = field(default_factory=set)
    alerts: list[tuple[RecordId, kinds.AlertCall]] = field(default_factory=list)
    output: list[kinds.Output] = field(default_factory=list)
    # The streams with `wandb.log(step=...)`. As in wandb, such a row waits for the next step.
    waiting_streams: set[str] = field(default_factory=set)


@dataclass(eq=False)
class RowBuilder:
    """Adds the batches of one stream to the pending rows.

    Each row gets a source range that starts where the previous one ended, so it also covers any
    positions in between that produced no point.
    """

    mapping_for_backfill: Callable[[int], TagMapping]
    sent: SentRanges
    pending: PendingRows
    thinner_for: Callable[[str], Thinner | None]  # called once for each stream name
    run_id: str | None  # the media of `wandb.log` are left out unless this run has their files

    def __post_init__(self) -> None:
        self.mapping_for_backfill = functools.cache(self.mapping_for_backfill)
        self.mapping = self.mapping_for_backfill(self.sent.current_backfill)
        self.skipped: Counter[str] = Counter()  # the points that are left out of W&B, by tag
        self.thinned_tags: set[str] = set()  # the tags that thinning has taken a point from
        self.thinner_for = functools.cache(self.thinner_for)
        self._unassigned: dict[str, SourceRange] = {}  # by stream: all since its last point
        self._closed_ranges: list[SourceRange] = []  # unassigned too, and no row can cover them
        self._known_tags: set[str] = set()

    def add(self, batch: Batch) -> None:
        """Add a batch's record, or its points that have not been sent."""
        earlier = unassigned = self._unassigned.get(batch.stream)
        if unassigned is None or unassigned.end != batch.start:
            thinner = self.thinner_for(batch.stream)
            unassigned = SourceRange(batch.stream, batch.start, batch.start)
            unassigned.every = thinner.every if thinner else 1
        if batch.end > batch.start:
            if earlier and earlier is not unassigned and earlier.end > earlier.start:
                self._closed_ranges.append(earlier)
            unassigned.end = batch.end
            self._unassigned[batch.stream] = unassigned
        if batch.record:
            self._add_record(batch, batch.record, unassigned)
        else:
            self._add_points(batch, unassigned)

    def add_last_points(self, stream: str) -> bool:
        """Add each series' last point when a thinned stream ends. Return whether any was new."""
        thinner = self.thinner_for(stream)
        if thinner is None:
            return False
        thinned = self.sent.thinned.get(stream)
        row = None
        sent = thinned.last_points if thinned else Ranges()
        for tag, point in thinner.pop_last_points(sent.__contains__):
            row = self._add_last_point(stream, tag, point, thinner.every) or row
        if (unassigned := self._unassigned.get(stream)) and unassigned.thinned:
            if row:
                row.sources.ranges.append(dataclasses.replace(unassigned))
                unassigned.start = unassigned.end
            unassigned.thinned = 0
        return row is not None

    def pop_unassigned(self) -> list[SourceRange]:
        """Remove and return the positions that have been read and belong to no row."""
        ranges = [*self._closed_ranges, *(s for s in self._unassigned.values() if not s.thinned)]
        self._closed_ranges = []
        # Only a row can record thinned points, and a row with the series' last point will come.
        self._unassigned = {name: s for name, s in self._unassigned.items() if s.thinned}
        return [
            SourceRange(part.stream, gap.start, gap.stop)
            for part in ranges
            for gap in self.sent.unsent(part.stream, part.start, part.end)
        ]

    def _add_points(self, batch: Batch, unassigned: SourceRange) -> None:
        """Put a batch's points in rows, except those that are excluded, sent or thinned out."""
        self._register_tags(batch.tags)
        rows = self.pending.rows
        mapping = self.mapping
        thinner = self.thinner_for(batch.stream)
        backfills = [
            (self.mapping_for_backfill(number), ranges)
            for number, ranges in self.sent.by_backfill(batch.stream).items()
            if ranges.overlaps(batch.start, batch.end)
        ]
        next_ends = [*batch.ends[1:], 0]
        columns = (batch.tags, batch.values, batch.steps, batch.walltimes, batch.ends, next_ends)
        for tag, value, step, walltime, end, next_end in zip(*columns, strict=False):
            series = mapping[tag]
            if series is None:
                continue
            name, axis = series
            was_sent = backfills and any(
                end - 1 in ranges and backfill_mapping[tag]
                for backfill_mapping, ranges in backfills
            )
            is_iteration = axis == STEP_AXIS
            is_kept = not thinner or thinner.keeps(tag, value, step, walltime, end, is_iteration)
            if was_sent or not is_kept:
                if is_iteration:  # a later point on another axis still belongs to this step
                    rows.step = step
                if was_sent:
                    self._skip_sent(unassigned, end)
                else:
                    unassigned.thinned += 1
                    self.thinned_tags.add(tag)
                continue
            if is_iteration:
                row = rows.add(name, value, step, walltime)
            else:
                row = rows.join({name: value, axis: step}, walltime)
            if next_end == end:  # an event counts as sent only with the last of its points
                end = unassigned.start
            self._assign(row, name, unassigned, end)
        if thinner:
            thinner.end_batch(batch)

    def _add_last_point(self, stream: str, tag: str, point: LatestPoint, every: int) -> Row | None:
        """Put a series' last point in a row, and return that row."""
        series = self.mapping[tag]
        if series is None:  # it has been excluded since
            return None
        rows = self.pending.rows
        if series.axis == STEP_AXIS:
            row = rows.add(series.name, point.value, point.step, point.walltime)
        else:
            row = rows.join({series.name: point.value, series.axis: point.step}, point.walltime)
        ranges = row.sources.ranges
        before = ranges[-1] if ranges and ranges[-1].is_last else None
        if before and before.stream == stream and before.end >= point.end - 1:
            before.end = point.end
            before.points += 1
        else:
            ranges.append(SourceRange(stream, point.end - 1, point.end, 1, every, is_last=True))
        return row

    def _register_tags(self, tags: list[str]) -> None:
        """Record the axis of each new series, and count the points that are left out."""
        if len(self._known_tags) < MAX_NAMES:
            for tag in set(tags) - self._known_tags:
                self._known_tags.add(tag)
                series = self.mapping[tag]
                if series is None:
                    self.skipped[tag] = 0
                elif self.sent.axes.get(series.name) != series.axis:
                    self.pending.new_axes[series.name] = series.axis
        if self.skipped:
            self.skipped.update(filter(self.skipped.__contains__, tags))

    def _assign(self, row: Row, name: str, unassigned: SourceRange, end: int) -> None:
        """Add one point, and the unassigned positions up to `end`, to a row's source ranges."""
        ranges = row.sources.ranges
        last = ranges[-1] if ranges and not ranges[-1].is_last else None
        if last and last.end == unassigned.start and last.stream == unassigned.stream:
            last.end = end
            last.points += 1
        else:
            last = SourceRange(unassigned.stream, unassigned.start, end, 1, unassigned.every)
            ranges.append(last)
        if unassigned.thinned:
            last.thinned += unassigned.thinned
            unassigned.thinned = 0
        unassigned.start = end
        if name in self.pending.summary:
            row.sources.overwritten[name] = self.pending.summary.pop(name).record

    def _skip_sent(self, unassigned: SourceRange, end: int) -> None:
        """Keep sent positions out of the next row's ranges, since their own row may yet be lost."""
        stream = unassigned.stream
        gaps = self.sent.unsent(stream, unassigned.start, end)
        if not gaps or gaps[-1].stop < end:  # otherwise an earlier backfill has sent the point
            self._closed_ranges += [SourceRange(stream, gap.start, gap.stop) for gap in gaps]
            unassigned.start = end
            unassigned.thinned = 0

    def _add_record(self, batch: Batch, record: JournalRecord, unassigned: SourceRange) -> None:
        """Handle one journal record.

        Records that have been sent come again after each reconnection. A kind that makes points
        belongs below the case that skips them. A kind above it must be harmless to repeat.
        """
        record_id = RecordId(batch.stream, batch.start)
        match record:
            case kinds.SummaryChange():
                self._add_summary(record_id, record, batch.time)
            case kinds.AlertCall():
                self.pending.alerts.append((record_id, record))
            case kinds.Send():
                if record.is_last:
                    self.add_last_points(batch.stream)
                self.pending.rows.close_all()
            case kinds.WriterEnds():
                self.add_last_points(batch.stream)
            case _ if self.sent.has(batch.stream, batch.start):
                self._skip_sent(unassigned, batch.end)
            case kinds.Output():
                self.pending.output.append(record)
            case kinds.Table():
                self._add_table(record, unassigned)
            case kinds.Log():
                self._add_script_log(record, unassigned)

    def _add_summary(self, record_id: RecordId, change: kinds.SummaryChange, time: float) -> None:
        """Apply a change of the summary, except for values that have been replaced since."""
        summary = self.pending.summary
        for name in change.removed:
            summary.pop(name, None)
        for name, value in change.values.items():
            if not change.by_script:
                if self.mapping.excludes(name):
                    continue
                name = self.mapping.name_of(name)
            if name in summary and summary[name].time > time:
                continue
            if self.sent.overwritten.get(name) == record_id:
                summary.pop(name, None)
            else:
                summary[name] = SummaryValue(value, record_id, time)
                self.pending.new_summary_names.add(name)

    def _add_table(self, table: kinds.Table, unassigned: SourceRange) -> None:
        self._register_tags([table.tag])
        if series := self.mapping[table.tag]:
            media = Media("table", (table.cells, table.labels, table.header), 0)
            row = self.pending.rows.add(series.name, media, table.step, table.walltime)
            self._assign(row, series.name, unassigned, unassigned.end)

    def _add_script_log(self, log: kinds.Log, unassigned: SourceRange) -> None:
        """Add the values of one `wandb.log` call."""
        values = {}
        for key, value in log.values.items():
            if (name := self.mapping.key_of(key)) is None:
                self.skipped[key] += 1
            elif log.media.get(key, self.run_id) == self.run_id:
                values[name] = value
        if not values:
            return
        rows = self.pending.rows
        if log.is_uncommitted:
            self.pending.waiting_streams.add(unassigned.stream)
        if log.is_stepless:
            rows.step = log.step
            row = rows.join(values, log.walltime, is_stepless=True)
        else:
            row = rows.add_with_step(values, log)
        for name in values:
            self._assign(row, name, unassigned, unassigned.end)
