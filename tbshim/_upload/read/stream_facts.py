"""Reads what the rule in `_runs` needs out of journals and event files."""

import bisect
import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tbshim._base.reporter import SilentReporter
from tbshim._folder.journal.journal_index import JournalIndex
from tbshim._folder.journal.record_kinds import Events, JournalRecord, Log, StepCounts
from tbshim._folder.journal.series import SeriesSteps
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._runs.jobs import Activity, StreamFacts
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.rows.tag_mapping import TagMapping
from tbshim._upload.state import migration
from tbshim._upload.state.run_record import StreamList


def facts_of_journal(key: str, stream: JournalStream) -> StreamFacts:
    """Return the facts as of the stream's last `look`."""
    spec = stream.spec
    settings = spec.settings
    if path := migration.file_with_uncounted_steps(stream.index, stream.path.parent):
        spec.series = _sample(path, settings)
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
    return StreamFacts(key, owner=key, series=_sample(path, settings))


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
        is_after_all = migration.is_after_all_other_files(stream.spec.settings)
        while waiting and (is_after_all or has_found(stream, waiting[0].key)):
            ordered.append(waiting.pop(0))
        ordered.append(facts_of_journal(key, stream))
    return ordered + waiting


def has_found(stream: JournalStream, file: str) -> bool:
    """Return whether another writer's file was in the folder when a stream began."""
    return os.path.basename(file) <= (stream.spec.settings.last_other_file or "")


def first_files(files: Collection[str]) -> dict[str, str]:
    """Return, for each, the file in the folder itself whose writer has made it."""
    top = sorted(file for file in files if "/" not in file)  # which is by time

    def first_for(file: str) -> str:
        return top[max(0, bisect.bisect(top, os.path.basename(file)) - 1)] if top else file

    return {file: first_for(file) for file in files}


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


def _sample(path: Path, settings: StreamSettings) -> dict[str, SeriesSteps]:
    # A guest seldom needs it, and it is large.
    from tbshim._upload.read.sampling import series_in_file

    mapping = TagMapping(settings, SilentReporter())
    return series_in_file(path, lambda tag: bool(mapping[tag]) and mapping.counts_iterations(tag))
