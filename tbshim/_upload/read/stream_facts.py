"""Reads what the rule in `_runs` needs out of journals and event files."""

import bisect
import dataclasses
import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from tbshim._base.reporter import SilentReporter
from tbshim._folder.journal.journal_index import JournalIndex
from tbshim._folder.journal.record_kinds import Events, JournalRecord, Log, SeriesStarts
from tbshim._folder.journal.series import SeriesTracker, is_loss
from tbshim._folder.journal.stream_settings import StreamSettings
from tbshim._runs.jobs import Activity, RunJobs, StreamFacts
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.rows.tag_mapping import TagMapping
from tbshim._upload.state import migration
from tbshim._upload.state.run_record import StreamList


def facts_of_journal(key: str, stream: JournalStream) -> StreamFacts:
    """Return the facts as of the stream's last `look`."""
    spec = stream.spec
    settings = spec.settings
    if path := migration.file_with_uncounted_steps(stream.index, stream.path.parent):
        sample = _sample(path, settings)
        spec.series = sample.starts
        settings = spec.settings = settings.updated({"main_series": sample.main})
    settings = migration.with_main_series(settings, spec.series)
    prefix = settings.prefix
    exit_code = 0 if stream.has_writer or stream.is_removed else None
    index = stream.index
    is_open = stream.has_writer and not (spec.end or index.is_closed)
    return StreamFacts(
        key=key,
        owner=settings.job or settings.process or key,
        series={prefix + tag: series for tag, series in spec.series.copy().items()},
        main_series=settings.main_series and prefix + settings.main_series,
        main_went_back_to=settings.main_went_back_to,
        first_curve_at=settings.first_curve_at,
        has_company=settings.has_company,
        read_settings=functools.cache(lambda: _settings_at_start(stream)),
        name=settings.name,
        default_name=settings.default_name,
        role=settings.role,
        launch=settings.launch,
        rank=settings.rank,
        scheduler_job=settings.scheduler_job,
        is_restart=settings.is_restart,
        asked_before_any_step=settings.asked_before_any_step,
        is_old_format=migration.is_before_format_5(settings),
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
    sample = _sample(path, settings)
    return StreamFacts(key, key, sample.starts, sample.main, sample.main_went_back_to)


def jobs_of(
    listed: StreamList, journals: Mapping[str, JournalStream], files: Iterable[StreamFacts]
) -> RunJobs:
    """Return a run's jobs. A file comes before the first journal that has found it there."""
    jobs = RunJobs()
    if elsewhere := listed.elsewhere:  # what other folders have sent counts as one earlier job
        main = migration.main_series_of(elsewhere)
        jobs.add(StreamFacts("", "", elsewhere.series, main, exit_code=elsewhere.exit_code))
    waiting = sorted(files, key=lambda file: file.key)
    for key, stream in journals.items():
        is_after_all = migration.is_after_all_other_files(stream.spec.settings)
        while waiting and (is_after_all or has_found(stream, waiting[0].key)):
            jobs.add(waiting.pop(0))
        facts = facts_of_journal(key, stream)
        if key in listed.undecided:  # it speaks for no job, not even its own
            facts = dataclasses.replace(facts, role="evaluator", owner=key, launch=None)
        jobs.add(facts)
    for file in waiting:
        jobs.add(file)
    return jobs


def has_found(stream: JournalStream, file: str) -> bool:
    """Return whether another writer's file was in the folder when a stream began."""
    return os.path.basename(file) <= (stream.spec.settings.last_other_file or "")


def first_files(files: Collection[str]) -> dict[str, str]:
    """Return, for each, the file in the folder itself whose writer has made it."""
    top = sorted(file for file in files if "/" not in file)  # which is by time

    def first_for(file: str) -> str:
        return top[max(0, bisect.bisect(top, os.path.basename(file)) - 1)] if top else file

    return {file: first_for(file) for file in files}


def _settings_at_start(stream: JournalStream) -> dict[str, Any]:
    """Return a stream's config as it was at its first loss, or its first curve."""
    index = JournalIndex()
    index.read_on(stream.path, lambda _: None, lambda line: not _is_past_start(line.record, index))
    samples = stream.spec.settings.repeated_texts
    arguments = {name: value for name, value in index.spec.arguments.items() if name not in samples}
    return arguments | index.spec.config | index.spec.hparams


def _is_past_start(record: JournalRecord, before: JournalIndex) -> bool:
    if isinstance(record, SeriesStarts):
        return any(is_loss(tag) or s.second is not None for tag, s in record.values.items())
    if isinstance(record, Events) and migration.is_before_format_5(before.spec.settings):
        return record.step is not None
    return isinstance(record, Log) and record.joins


def _sample(path: Path, settings: StreamSettings) -> SeriesTracker:
    # A guest seldom needs it, and it is large.
    from tbshim._upload.read.sampling import series_in_file

    mapping = TagMapping(settings, SilentReporter())
    return series_in_file(path, lambda tag: bool(mapping[tag]) and mapping.counts_iterations(tag))
