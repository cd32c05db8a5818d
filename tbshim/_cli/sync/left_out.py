"""Names what a folder has and its run is not meant to get. People delete folders on our word."""

from collections import defaultdict
from typing import NamedTuple

from tbshim._base.reporter import first_few
from tbshim._folder.journal.batch import Batch
from tbshim._folder.journal.record_kinds import Log, SummaryChange
from tbshim._upload.read.reader import RunReader
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.rows.row_builder import PendingRows
from tbshim._upload.rows.sent_ranges import SentRanges, Thinned
from tbshim._upload.rows.tag_mapping import TagMapping, matches
from tbshim._upload.send import limits
from tbshim._upload.state.run_record import Given, RunRecord

_MAX_SERIES_NAMED = 20  # `--json` has them all
_EXCLUDED = "as excluded"
_ONCE_EXCLUDED = "at least in part, by an earlier sync's --exclude"
_WITHOUT_AXIS = "for want of an x-axis (see tbshim sync --axes)"
_THINNED = "in part, as thinned (tbshim rebuild --every 1 sends them all)"
_PAST_LIMITS = "at least in part, as past W&B's limits"
_WHILE_DISABLED = "and in no file, since the program logged them to a disabled wandb"
_REPLACED = "at least in part, since a rebuild has dropped the points that later ones replaced"
_RETIRED = "all that a rewind has cut off, or that went to a run which has been deleted"


class LeftOutSeries(NamedTuple):
    """The series that are left out for one reason."""

    reason: str
    series: list[str]

    def describe(self) -> str:
        listed = first_few(list(map(repr, self.series)), _MAX_SERIES_NAMED)
        if len(self.series) > _MAX_SERIES_NAMED:
            listed += " (see --json)"
        return f"{self.reason}: {listed}" if listed else self.reason


def with_former_excludes(record: RunRecord, given: Given) -> Given:
    """Return a sync's flags, with the globs that its `--exclude` replaces. Their holes stay."""
    stored = record.sync_flags.given
    former = set(stored.exclude or ())
    if given.exclude is None or former <= set(given.exclude):
        return given
    return given.updated(Given(once_excluded=sorted(former.union(stored.once_excluded or ()))))


def find_left_out(streams: RunStreams, sent: SentRanges) -> list[LeftOutSeries]:
    """Read the whole folder, as if for an empty run that is thinned as the one with `sent` is."""
    empty = SentRanges(streams.current_pass)
    empty.thinned = {name: Thinned(sent.every_for(name, 1)) for name in sent.calls}
    reader = RunReader(streams, empty, PendingRows())
    found: dict[str, set[str]] = defaultdict(set)
    disabled = set()
    for stream in streams.journals().values():
        if stream.spec.settings.mode == "disabled":
            disabled.add(stream.name)
            found[_WHILE_DISABLED].update(stream.spec.settings.logged_before)
    for batch in reader.read():
        if batch.stream in disabled:
            found[_WHILE_DISABLED].update(_without_values(batch))
        found[_PAST_LIMITS].update(_too_large(reader))
    reader.pending.rows.close_all()
    found[_PAST_LIMITS].update(_too_large(reader))

    mappings = reader.tag_mappings()
    for tag in reader.skipped():
        found[_why_skipped(tag, mappings)].add(tag)
    found[_THINNED].update(reader.thinned_tags())
    if streams.branches:
        found[_REPLACED].update(+streams.branches.dropped)
    record = streams.record
    for glob in record.sync_flags.given.once_excluded or ():
        tags = (tag for mapping in mappings for tag, series in mapping.items() if series)
        found[_ONCE_EXCLUDED].update(tag for tag in tags if matches(tag, glob))

    left_out = [LeftOutSeries(reason, sorted(series)) for reason, series in found.items() if series]
    if record.streams.retired:
        left_out.append(LeftOutSeries(_RETIRED, []))
    return left_out


def _why_skipped(tag: str, mappings: list[TagMapping]) -> str:
    if any(mapping.excludes(tag) for mapping in mappings):
        return _EXCLUDED
    # A mapping that is full takes in no more tags.
    return _WITHOUT_AXIS if any(tag in mapping for mapping in mappings) else _PAST_LIMITS


def _without_values(batch: Batch) -> list[str]:
    """Return the names of what a journal could not hold of a call, such as an image."""
    return batch.record.lacks if isinstance(batch.record, Log | SummaryChange) else []


def _too_large(reader: RunReader) -> list[str]:
    rows = reader.pending.rows.take_complete()
    return [value.name for row in rows for value in limits.fit(row, ()).left_out]
