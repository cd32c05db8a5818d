"""Reads what the rule in `_runs` needs out of journals and event files."""

import functools
import glob
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tbshim._base.reporter import SilentReporter
from tbshim._folder.journal.journal_index import JournalIndex
from tbshim._folder.journal.record_kinds import Events, JournalRecord, Log, StepCounts
from tbshim._folder.journal.series import Series
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._runs.jobs import Activity, StreamFacts
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.rows.tag_mapping import TagMapping
from tbshim._upload.state import migration
from tbshim._upload.state.run_record import StreamList


def facts_of_journal(key: str, stream: JournalStream) -> StreamFacts:
    """Return the facts as of the stream's last `is_live`."""
    spec = stream.spec
    settings = spec.settings
    if migration.has_no_counts(settings) and stream.index.has_points and not spec.series:
        paths = [_moved_or_not(stream.event_path(name)) for name in stream.index.described_bytes]
        spec.series = dict(_sample(paths[:1], settings))
    prefix = settings.prefix
    exit_code = 0 if stream.has_writer else None
    index = stream.index
    is_open = stream.has_writer and not (spec.end or index.is_closed)
    return StreamFacts(
        key=key,
        owner=settings.job or settings.process or key,
        series={prefix + tag: series for tag, series in spec.series.copy().items()},
        read_settings=functools.cache(lambda: _settings_by_first_scalar(stream)),
        name=settings.name,
        default_name=settings.default_name,
        role=settings.role,
        launch=settings.launch,
        rank=settings.rank,
        earlier=settings.earlier,
        exit_code=spec.end.exit_code if spec.end else exit_code,
        started=stream.started,
        ended=spec.end.time if spec.end else 0,
        activity=Activity(is_open, index.logged_at, index.last_step, index.longest_pause),
        not_finite={prefix + t: bad for t, bad in spec.not_finite.items() if bad},
        process=settings.process,
        is_interactive=settings.is_interactive,
        max_idle=settings.max_idle,
    )


def facts_of_file(key: str, path: Path, settings: StreamSettings) -> StreamFacts:
    """For an event file that has no journal. `settings` are those of its tag mapping."""
    return StreamFacts(key, owner=key, series=_sample([path], settings))


def facts_of_other_folders(streams: StreamList) -> list[StreamFacts]:
    """What other folders have sent to the same run counts as one earlier job."""
    if elsewhere := streams.elsewhere:
        return [StreamFacts("", "", elsewhere.series, exit_code=elsewhere.exit_code)]
    return []


def in_order(
    journals: Mapping[str, JournalStream], files: Iterable[StreamFacts]
) -> list[StreamFacts]:
    """Return the facts of both. A file comes before the first journal that has found it there."""
    waiting = sorted(files, key=lambda file: file.key)
    ordered: list[StreamFacts] = []
    for key, stream in journals.items():
        while waiting and has_found(stream, waiting[0].key):
            ordered.append(waiting.pop(0))
        ordered.append(facts_of_journal(key, stream))
    return ordered + waiting


def has_found(stream: JournalStream, file: str) -> bool:
    """Return whether another writer's file was in the folder when a stream began."""
    last = stream.spec.settings.last_other_file
    return last is None or os.path.basename(file) <= last


def first_file_for(file: str, files: Iterable[str]) -> str:
    """Return the file in the folder itself whose writer has made a file of a sub-folder too."""
    name = os.path.basename(file)
    top = [other for other in files if "/" not in other]
    return max((other for other in top if other <= name), default=min(top, default=file))


def _settings_by_first_scalar(stream: JournalStream) -> dict[str, Any]:
    index = JournalIndex()
    index.read_on(stream.path, lambda _: None, lambda line: not _has_a_step(line.record))
    samples = stream.spec.settings.repeated_texts
    arguments = {name: value for name, value in index.spec.arguments.items() if name not in samples}
    return arguments | index.spec.config | index.spec.hparams


def _has_a_step(record: JournalRecord) -> bool:
    if isinstance(record, Events):
        return record.step is not None
    return isinstance(record, StepCounts | Log)


def _moved_or_not(path: Path) -> Path:
    return path if path.exists() else next(path.parent.glob(f"*/{glob.escape(path.name)}"), path)


def _sample(paths: list[Path], settings: StreamSettings) -> dict[str, Series]:
    from tbshim._upload.read.sampling import (
        series_in_files,  # a guest seldom needs it, and it is large
    )

    mapping = TagMapping(settings, SilentReporter())
    return series_in_files(paths, lambda tag: bool(mapping[tag]) and mapping.counts_iterations(tag))
