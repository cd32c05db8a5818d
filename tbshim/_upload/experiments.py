"""Sorts the streams and plain event files that a folder already has into experiments."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from tbshim._folder.event_files import fingerprint_of, identify_files, stream_of_file
from tbshim._folder.journal_file import journal_of, journals_in
from tbshim._folder.log_folder import LogFolder
from tbshim._reading import journal_stream
from tbshim._reading.journal_stream import JournalStream, facts_of_journal
from tbshim._reading.plain_files import first_tags
from tbshim._runs.jobs import (
    DecisionKind,
    RunJobs,
    StreamFacts,
    Urgency,
    decide_by_steps,
    decide_run,
    last_trained,
)
from tbshim._runs.registry import Registry
from tbshim._runs.run_record import (
    MAIN_KEY,
    RunRecord,
    assigned_streams,
    id_for_file,
    order_of_file,
)
from tbshim._upload.run_choice import urgency_of

# Finds the event files that have no journal and no run yet, and gives earlier ones a run.


def new_plain_streams(folder: Path, runs: list[RunRecord], event_files: list[str]) -> list[str]:
    """Return the streams without a journal that have no run yet, unless they hold no summary."""
    assigned = assigned_streams(runs)
    known: dict[str, str | None] = dict.fromkeys(assigned)
    for run in runs:
        known |= run.streams.fingerprints
    with_journal = set(journals_in(folder))
    files = [file for file in event_files if stream_of_file(file) not in with_journal]
    streams = []
    for name, found in identify_files(folder, files, known).items():
        stream = stream_of_file(name)
        # In this order: a live writer's journal comes before its first summary.
        is_new = stream not in assigned and first_tags(folder / found.path)
        if is_new and not journal_of(folder, stream).exists():
            streams.append(stream)
    return streams


def assign_earlier_files(
    folder: LogFolder,
    runs: list[RunRecord],
    streams: list[str],
    event_files: list[str],
    decides_now: bool = False,
) -> list[str]:
    """Deal with those of the new plain streams that a job has found in the folder at its start.

    If it starts over, they get a run of their own, and else its run. Return the other streams.
    """
    others = [stream for stream in streams if "tfevents" in stream]
    first_files = journal_stream.first_files({*event_files, *others})
    oldest = min((first_files[file] for file in others), default=None)
    finder = _first_to_find(folder, runs, oldest) if oldest else None
    if finder is None:
        return streams
    run, job = finder
    earlier = [file for file in others if journal_stream.existed_at_start(job, first_files[file])]
    curves = RunJobs(
        journal_stream.facts_of_file(file, folder.path / file, job.spec.settings)
        for file in sorted({first_files[file] for file in earlier})
    )
    urgency = Urgency.HAS_ENDED if decides_now else urgency_of(job, folder.machine.uptime())
    # The job has its run already, so only its steps can tell whose these files are.
    facts = journal_stream.facts_of_journal(job.name, job)
    facts = dataclasses.replace(facts, asked_before_any_step=None)
    kind = decide_by_steps(facts, curves, urgency, differs=True)
    if kind.makes_new_run and facts.role != "evaluator":
        own_run = RunRecord(id_for_plain_streams(folder.path, earlier, event_files))
        own_run.streams.add(earlier)
        runs.insert(0, own_run)
    elif kind is DecisionKind.CONTINUES or facts.role == "evaluator":
        run.streams.add(earlier)
    return [stream for stream in streams if stream not in earlier]


def _first_to_find(
    folder: LogFolder, runs: list[RunRecord], file: str
) -> tuple[RunRecord, JournalStream] | None:
    """Return the first job that began beside a file and has logged a scalar, or may yet.

    There is none if the file has come while a job was live, since it is then that job's.
    """
    found = []
    for run in (run for run in runs if run.key == MAIN_KEY):
        for name in (name for name in run.streams.active if "/" not in name):
            stream = JournalStream(folder, name)
            stream.poll()
            existed_at_start = journal_stream.existed_at_start(stream, file)
            if stream.is_live and not existed_at_start:
                return None
            if existed_at_start and (stream.is_live or stream.spec.series):
                found.append((run, stream))
                break
    return min(found, key=lambda finder: finder[1].order, default=None)


def id_for_plain_streams(folder: Path, streams: list[str], event_files: list[str]) -> str:
    """Return the id of a run that starts with these streams, which have no journals."""
    found = identify_files(folder, event_files, {})
    first = min((name for name in found if stream_of_file(name) in streams), key=order_of_file)
    return id_for_file(first, fingerprint_of(folder / found[first].path))


# Sorts a folder's streams into experiments, whichever runs they were once given.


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
            journals[name].poll()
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
            decision = decide_run(stream, experiments, Urgency.HAS_ENDED, resumes=False)
            experiment = RunJobs() if decision.kind.makes_new_run else experiments[decision.run]
            of_run[run_of[stream.key]] = experiment
        experiments = [*(other for other in experiments if other is not experiment), experiment]
        experiment.add(stream)
    return experiments[last_trained(experiments)]
