"""`tbshim sync --dry-run`: lists each folder's points, and writes nothing."""

import contextlib
import signal

from tbshim._base.reporter import Reporter
from tbshim._cli import output
from tbshim._cli.survey import RunFolder
from tbshim._cli.sync.run_upload import Outcome
from tbshim._folder.journal.finding import journals_in
from tbshim._settings.config import WandBConfig
from tbshim._upload.choose.bare_streams import new_bare_streams
from tbshim._upload.read.reader import PointCount, count_points
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.state.registry import Registry, UnreadableRegistry
from tbshim._upload.state.run_record import Given, RunRecord


def list_points(
    folders: list[RunFolder], given: Given, config: WandBConfig, reporter: Reporter
) -> list[Outcome]:
    """Print a table for each folder. Return the outcomes, which say whether it could be read."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the list may be piped to `head`
    outcomes = [Outcome(folder, reporter) for folder in folders]
    for outcome in outcomes:
        with outcome.catching_errors():
            record = _record_with_all_streams(outcome.folder)
            record.sync_flags.add(given, dict(config.axes or {}))
            current_pass = record.sync_flags.last_pass
            folder = outcome.folder.folder
            streams = RunStreams(folder, record, reporter, outcome.fail, current_pass)
            streams.find(outcome.folder.event_files)
            _print_count(outcome.folder.name, count_points(streams))
    return outcomes


def _record_with_all_streams(run_folder: RunFolder) -> RunRecord:
    record = RunRecord("")
    with contextlib.suppress(OSError, UnreadableRegistry, IndexError):  # it only supplies the axes
        record = Registry(run_folder.folder).read()[-1]
    record.streams.active = []
    record.streams.add(list(journals_in(run_folder.folder.path)))
    record.streams.retired = []
    record.streams.add(new_bare_streams(run_folder.folder.path, [record], run_folder.event_files))
    return record


def _print_count(name: str, count: PointCount) -> None:
    rows: list[tuple[object, ...]] = [(name, "points", "")]
    rows += [(f"  {series}", points, "") for series, points in sorted(count.sent.items())]
    rows += [(f"  {tag}", points, "skipped") for tag, points in sorted(count.skipped.items())]
    output.print_table(rows)
