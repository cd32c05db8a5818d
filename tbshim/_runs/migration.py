"""Reads log folders of formats 1 to 4.

Format 4 counted the steps of each series, instead of naming a main series. In formats 1 to 3, rows
do not hold their source ranges. A ledger file has them, with a line for each row. The ledger stays
in the folder, and is consulted whenever such a row is read back.
"""

import bisect
import contextlib
import functools
import glob
import json
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tbshim._folder import formats
from tbshim._folder.event_files import fingerprint_of, plain_stream_name
from tbshim._folder.journal_file import JournalIndex
from tbshim._folder.record_kinds import StreamSettings
from tbshim._folder.series import SeriesStart, is_loss, may_be_main
from tbshim._rows.source_ranges import RecordId, RowSources, SourceRange
from tbshim._rows.tag_mapping import STEP_AXIS
from tbshim._runs.run_record import OtherFolderPoints, RunRecord, StreamList
from tbshim._runs.upload_state import InFlight, RunEnding, ServerState, UploadProgress, UploadState

LEDGER_FORMATS = (1, 2, 3)
# Format 1 did not store axes. Its rows count as a separate backfill, and so are read again.
_FORMAT_1_BACKFILL = -1
_STREAM_LIST_FIELDS = {
    "owners": "active",
    "retired": "retired",
    "branched": "branches_made",
    "cut_at": "cut_at",
    "marks": "marks",
    "alerted": "alerted",
    "rebuilt_to": "rebuilt_to",
}
_UPLOAD_STATE_FIELDS = (
    *("safe_step", "on_server", "confirmed_rows", "server_rows", "confirmed_step", "confirmed_at"),
    *("last_error", "was_offline", "offline_file", "fingerprint", "seen_live"),
)


class _Line(NamedTuple):
    """A line of a ledger. A line that is no row has the `_step` of the row before it."""

    offset: int
    number: int  # the row's `_step`
    step: int | None  # its `global_step`, from format 3 on
    is_row: bool
    is_refused: bool  # the server has refused its points
    sources: RowSources


class Ledger:
    """The ledger of one run, if it has one. `logs` is the log folder, `folder` the registry's."""

    def __init__(self, folder: Path, logs: Path, record: RunRecord) -> None:
        self._path = formats.run_file(folder, record.id, "ledger")
        self._logs = logs
        self._fingerprints = record.streams.fingerprints
        self._streams: dict[str, str] = {}

    def sources_of(self, row: Mapping[str, Any]) -> RowSources | None:
        """Return the sources of a row on the server, or None if the row is not ours."""
        if not isinstance(row.get(STEP_AXIS), int | float):
            return None
        numbers, offsets = self._row_index
        index = bisect.bisect_left(numbers, row["_step"])
        if index == len(numbers) or numbers[index] != row["_step"]:
            return None
        axes: dict[str, str] = {}
        for line in self.lines(offsets[index]):
            axes |= line.sources.axes
            if line.is_row:
                line.sources.axes = axes
                # Someone else may have logged a row under the `_step` of one of ours that was lost.
                is_same = line.step is None or float(line.step) == float(row[STEP_AXIS])
                return line.sources if is_same else None
        return None

    def lines(self, offset: int = 0, containing: bytes = b"") -> Iterator[_Line]:
        """Yield the lines from `offset` on that contain the given text, skipping torn lines."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(offset)
            for text in file:
                if containing in text:
                    with contextlib.suppress(*formats.DECODE_ERRORS):
                        yield self._parse(text.rstrip(b"\n").strip(b"\0"), offset)
                offset += len(text)

    def stream_for(self, name: str) -> str:
        """Return a stream's current name. These formats named a plain event file by its path."""
        if "tfevents" not in name:
            return name
        if name not in self._streams:
            path = _current_path(self._logs, name)
            fingerprint = self._fingerprints.get(name) or fingerprint_of(path)
            self._streams[name] = plain_stream_name(fingerprint or name)
        return self._streams[name]

    @functools.cached_property
    def _row_index(self) -> tuple["array[int]", "array[int]"]:
        """The `_step` of each row, and the offset of the first line after the row before it."""
        numbers, offsets = array("q"), array("q")
        start = None
        for line in self.lines():
            start = line.offset if start is None else start
            if line.is_row:
                numbers.append(line.number)
                offsets.append(start)
                start = None
        return numbers, offsets

    def _parse(self, text: bytes, offset: int) -> _Line:
        number, points, ranges, *rest = json.loads(text.decode())
        extras: dict[str, Any] = rest[0] if rest else {"pass": _FORMAT_1_BACKFILL}
        sources = RowSources(backfill=extras.get("pass", 0), axes=extras.get("axes", {}))
        sources.ranges = [SourceRange(self.stream_for(name), *numbers) for name, *numbers in ranges]
        if not rest and sources.ranges:  # format 1 counted only the points of the whole row
            for source_range in sources.ranges[1:points]:
                source_range.points = 1
            sources.ranges[0].points = points - sources.points
        for name, (stream, position) in extras.get("overwritten", {}).items():
            sources.overwritten[name] = RecordId(self.stream_for(stream), position)
        refused, refused_in_row = extras.get("refused", (0, None))
        if refused_in_row is not None:
            sources.left_out = refused
        # The first parts of a split row have no points either, but also nothing else.
        is_row = not refused and bool(points or not (ranges or sources.axes))
        return _Line(offset, number, extras.get("x"), is_row, bool(refused and ranges), sources)


def record_of(run: dict[str, Any], written_in: str | None, folder: Path, logs: Path) -> RunRecord:
    """Convert a registry entry of formats 1 to 3. Raises one of `formats.DECODE_ERRORS`."""
    dropped = (*_STREAM_LIST_FIELDS, *_UPLOAD_STATE_FIELDS)
    kept = {name: run[name] for name in run if name not in dropped}
    kept |= {"written_in": written_in, "is_offline": bool(run.get("offline_file"))}
    record = formats.from_plain(kept, RunRecord)
    lists = {new: run[old] for old, new in _STREAM_LIST_FIELDS.items() if old in run}
    streams = record.streams = formats.from_plain(lists, StreamList)
    ledger = Ledger(folder, logs, record)
    for positions in (streams.cut_at, streams.rebuilt_to):
        for name in list(positions):
            positions[ledger.stream_for(name)] = positions.pop(name)
    lines = ledger.lines(containing=b'"refused"')
    streams.refused = [line.sources for line in lines if line.is_refused]
    return record


def upload_state_of(
    run: Mapping[str, Any], record: RunRecord, folder: Path, logs: Path
) -> UploadState:
    """Return the upload state of a registry entry of formats 1 to 3, from its whole ledger."""
    server_rows = run.get("server_rows")
    safe_step = 0 if run.get("offline_file") else run.get("safe_step", 0)
    confirmed_below = run.get("on_server", safe_step)
    state = ServerState(confirmed_at=run.get("confirmed_at"), last_error=run.get("last_error"))
    all_rows = UploadProgress()
    confirmed = None
    for line in Ledger(folder, logs, record).lines():
        if line.is_row:
            if line.number >= confirmed_below and confirmed is None:
                confirmed = all_rows.copy()
            all_rows.add(line.number, line.sources, line.step)
        elif not line.is_refused:
            state.add_without_row(line.sources, all_rows.sent)
    state.confirmed = confirmed or all_rows.copy()
    if server_rows is not None:  # with the rows that others have logged
        all_rows.rows += server_rows - state.confirmed.rows
        state.confirmed.rows = server_rows
    if run.get("fingerprint"):
        state.ending = RunEnding(record.exit_code, len(record.streams.active))
    if run.get("offline_file") or run.get("was_offline"):
        return UploadState(state, offline=InFlight(all_rows))
    return UploadState(state, InFlight(all_rows) if confirmed else None)


def file_with_uncounted_steps(index: JournalIndex, folder: Path) -> Path | None:
    """Return the event file from which to sample the series, if an old journal lists none."""
    if index.spec.settings.job is not None or not index.has_points or index.spec.series:
        return None
    return next((_current_path(folder, name) for name in index.described_bytes), None)


def is_before_format_5(settings: StreamSettings) -> bool:
    return settings.format < 5


def with_main_series(settings: StreamSettings, series: Mapping[str, SeriesStart]) -> StreamSettings:
    """Return a journal's settings with its main series. In format 4, the most steps decided."""
    if not is_before_format_5(settings) or (main := _with_most_steps(series)) is None:
        return settings
    # The job with more steps counts as having reached its second step earlier.
    first_curve_at = -series[main].steps_in_format_4
    return msgspec.structs.replace(
        settings, main_series=main, first_curve_at=first_curve_at, has_company=True
    )


def main_series_of(elsewhere: OtherFolderPoints) -> str | None:
    return elsewhere.main_series or _with_most_steps(elsewhere.series)


def has_made_up_id(settings: StreamSettings) -> bool:
    """Return whether wandb, and not the user, chose the id in a journal's settings."""
    return settings.is_id_made_up or bool(settings.others.get("may_continue"))


def _with_most_steps(series: Mapping[str, SeriesStart]) -> str | None:
    steps = {tag: s.steps_in_format_4 for tag, s in series.items() if may_be_main(tag)}
    curves = [tag for tag in steps if steps[tag] > 1]
    return max(curves, key=lambda tag: (is_loss(tag), steps[tag]), default=None)


def _current_path(folder: Path, event_file: str) -> Path:
    """Return an event file's path. The file may have been moved to a sub-folder."""
    path = folder / event_file
    return path if path.exists() else next(folder.glob(f"*/{glob.escape(event_file)}"), path)
