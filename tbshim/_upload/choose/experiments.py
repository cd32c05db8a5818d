"""Sorts a folder's streams into experiments, whichever runs they were once given."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from tbshim._folder.journal.finding import journal_of
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._runs.jobs import RunJobs, StreamFacts
from tbshim._runs.verdict import Urgency, judge, latest
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.read.stream_facts import facts_of_journal
from tbshim._upload.state.registry import Registry
from tbshim._upload.state.run_record import MAIN_KEY, RunRecord


class Experiment(NamedTuple):
    """Its streams, and the runs that hold its trainer or nothing else. The oldest come first."""

    streams: list[str]
    runs: list[RunRecord]


def last_experiment(folder: LogFolder, registry: Registry, runs: list[RunRecord]) -> Experiment:
    """Return the experiment that was trained last. Only starting over makes another one."""
    runs = [run for run in runs if run.key.startswith(MAIN_KEY) and run.streams.active]
    runs.sort(key=lambda run: run.is_main)
    listed = {run.id: [*run.streams.retired, *run.streams.active] for run in runs}
    journals = {}
    for name in (name for names in listed.values() for name in names):
        if journal_of(folder.path, name).exists():
            journals[name] = JournalStream(folder, name, state_folder=registry.folder.path)
            journals[name].look()
    if not journals:
        return Experiment([name for run in runs[-1:] for name in listed[run.id]], runs[-1:])
    names = list(journals)
    if len(runs) > 1:
        names.sort(key=lambda name: journals[name].order)
    run_of = {name: run.id for run in runs for name in listed[run.id]}
    jobs = _last_of([facts_of_journal(name, journals[name]) for name in names], run_of)
    taken = {stream.key for job in jobs.jobs for stream in job.streams}
    of_trainer = {stream.key for stream in jobs.trainer_streams()}
    replaced = []
    for run in runs:
        own = journals.keys() & listed[run.id]
        if own & of_trainer or (own and own <= taken):
            replaced.append(run)
    without_journal = [name for run in replaced for name in listed[run.id] if name not in journals]
    return Experiment([*without_journal, *(name for name in names if name in taken)], replaced)


def _last_of(streams: list[StreamFacts], run_of: Mapping[str, str]) -> RunJobs:
    """The streams of one run stay together. Runs that only `wandb.init` kept apart are joined."""
    experiments = [RunJobs()]
    of_run: dict[str, RunJobs] = {}
    for stream in streams:
        stream = dataclasses.replace(stream, asked_before_any_step=None)
        if (experiment := of_run.get(run_of[stream.key])) is None:
            verdict = judge(stream, experiments, Urgency.HAS_ENDED, resumes=False)
            experiment = RunJobs() if verdict.decision.makes_new_run else experiments[verdict.run]
            of_run[run_of[stream.key]] = experiment
        experiments = [*(other for other in experiments if other is not experiment), experiment]
        experiment.add(stream)
    return experiments[latest(experiments)]
