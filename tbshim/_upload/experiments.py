"""Sorts the streams and plain event files that a folder already has into experiments."""

from pathlib import Path
from typing import NamedTuple

from tbshim._folder.event_files import fingerprint_of, identify_files, stream_of_file
from tbshim._folder.journal_file import journal_of, journals_in
from tbshim._folder.log_folder import LogFolder
from tbshim._reading import journal_stream
from tbshim._reading.journal_stream import JournalStream, existed_at_start, facts_of_journal
from tbshim._reading.plain_files import has_summary
from tbshim._runs import jobs, run_record
from tbshim._runs.jobs import DecisionKind, RunJobs, Urgency
from tbshim._runs.registry import Registry
from tbshim._runs.run_record import MAIN_KEY, RunRecord
from tbshim._upload.run_choice import urgency_of


class Experiment(NamedTuple):
    """The streams of one experiment, and the runs that a rebuild of it replaces; oldest first."""

    streams: list[str]
    runs: list[RunRecord]


def new_plain_streams(folder: Path, runs: list[RunRecord], event_files: list[str]) -> list[str]:
    """Return the streams that have a summary, but no journal and no run."""
    assigned = run_record.assigned_streams(runs)
    known: dict[str, str | None] = dict.fromkeys(assigned)
    for run in runs:
        known |= run.streams.fingerprints
    with_journal = set(journals_in(folder))
    files = [file for file in event_files if stream_of_file(file) not in with_journal]
    streams = []
    for name, found in identify_files(folder, files, known).items():
        stream = stream_of_file(name)
        # In this order, since a live writer creates its journal before its first summary.
        is_new = stream not in assigned and has_summary(folder / found.path)
        if is_new and not journal_of(folder, stream).exists():
            streams.append(stream)
    return streams


def id_for_plain_streams(folder: Path, streams: list[str], event_files: list[str]) -> str:
    """Return the id of a run that starts with these streams, which have no journals."""
    found = identify_files(folder, event_files, {})
    names = [name for name in found if stream_of_file(name) in streams]
    first = min(names, key=run_record.order_of_file)
    return run_record.id_for_file(first, fingerprint_of(folder / found[first].path))


def assign_earlier_files(
    folder: LogFolder,
    runs: list[RunRecord],
    streams: list[str],
    event_files: list[str],
    decides_now: bool = False,
) -> list[str]:
    """Assign the plain streams that were in the folder when a job began, and return the others.

    They get a run of their own if the job starts over, and the job's run if it continues them.
    """
    files = [stream for stream in streams if "tfevents" in stream]
    first_files = journal_stream.first_files({*event_files, *files})
    oldest = min((first_files[file] for file in files), default=None)
    found = _first_job_after(folder, runs, oldest) if oldest else None
    if found is None:
        return streams
    run, job = found
    earlier = [file for file in files if existed_at_start(job, first_files[file])]
    earlier_jobs = RunJobs(
        journal_stream.facts_of_file(file, folder.path / file, job.spec.settings)
        for file in sorted({first_files[file] for file in earlier})
    )
    urgency = Urgency.HAS_ENDED if decides_now else urgency_of(job, folder.machine.uptime())
    # The job has its run already, so only its steps can tell whether it continues these files.
    facts = facts_of_journal(job.name, job).with_settings(asked_before_any_step=None)
    kind = jobs.decide_by_steps(facts, earlier_jobs, urgency, differs=True)
    if kind is DecisionKind.CONTINUES or facts.settings.role == "evaluator":
        run.streams.add(earlier)
    elif kind.makes_new_run:
        runs.insert(0, RunRecord(id_for_plain_streams(folder.path, earlier, event_files)))
        runs[0].streams.add(earlier)
    return [stream for stream in streams if stream not in earlier]


def _first_job_after(
    folder: LogFolder, runs: list[RunRecord], file: str
) -> tuple[RunRecord, JournalStream] | None:
    """Return the first stream, with its run, that began after a file and has scalars or is live.

    Return None if the file appeared during a job that is still live, since it belongs to that job.
    """
    found = []
    for run in (run for run in runs if run.is_main):
        for name in (name for name in run.streams.active if "/" not in name):
            stream = JournalStream(folder, name)
            stream.poll()
            is_after_file = existed_at_start(stream, file)
            if stream.is_live and not is_after_file:
                return None
            if is_after_file and (stream.is_live or stream.spec.series):
                found.append((run, stream))
                break
    return min(found, key=lambda item: item[1].order, default=None)


def last_experiment(folder: LogFolder, registry: Registry, runs: list[RunRecord]) -> Experiment:
    """Return the experiment that was trained last. It may span several of the folder's runs."""
    runs = [run for run in runs if run.key.startswith(MAIN_KEY) and run.streams.active]
    runs.sort(key=lambda run: run.is_main)
    listed = {run.id: [*run.streams.retired, *run.streams.active] for run in runs}
    run_of = {name: run.id for run in runs for name in listed[run.id]}
    journals = {}
    for name in run_of:
        if journal_of(folder.path, name).exists():
            journals[name] = JournalStream(folder, name, state_folder=registry.folder.path)
            journals[name].poll()
    if not journals:
        return Experiment(listed[runs[-1].id] if runs else [], runs[-1:])
    if len(runs) > 1:
        journals = dict(sorted(journals.items(), key=lambda item: item[1].order))
    last = _jobs_of_last_experiment(journals, run_of)
    included = {stream.key for job in last.jobs for stream in job.streams}
    of_trainer = {stream.key for stream in last.trainer_streams()}
    replaced = []
    for run in runs:
        names = journals.keys() & listed[run.id]
        if names & of_trainer or (names and names <= included):
            replaced.append(run)
    plain = [name for run in replaced for name in listed[run.id] if name not in journals]
    return Experiment([*plain, *(name for name in journals if name in included)], replaced)


def _jobs_of_last_experiment(journals: dict[str, JournalStream], run_of: dict[str, str]) -> RunJobs:
    """Group streams into experiments, and return the one that was trained last.

    The streams of one run stay together. Runs that only `wandb.init` kept apart are joined.
    """
    experiments = [RunJobs()]
    by_run: dict[str, RunJobs] = {}
    for name, stream in journals.items():
        facts = facts_of_journal(name, stream).with_settings(asked_before_any_step=None)
        if (experiment := by_run.get(run_of[name])) is None:
            decision = jobs.decide_run(facts, experiments, Urgency.HAS_ENDED, resumes=False)
            experiment = RunJobs() if decision.kind.makes_new_run else experiments[decision.run]
            by_run[run_of[name]] = experiment
        experiments = [*(other for other in experiments if other is not experiment), experiment]
        experiment.add(facts)
    return experiments[jobs.last_trained(experiments)]
