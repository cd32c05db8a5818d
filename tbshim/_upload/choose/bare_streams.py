"""Finds the event files that have no journal and no run yet, and gives earlier ones a run."""

import dataclasses
from pathlib import Path

from tbshim._folder.events.file_identity import identify, mark_of
from tbshim._folder.events.file_names import stream_of_file
from tbshim._folder.journal.finding import journal_of, journals_in
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._runs.jobs import RunJobs
from tbshim._runs.verdict import Decision, Urgency, decide
from tbshim._upload.choose.run_choice import urgency_of
from tbshim._upload.read import stream_facts
from tbshim._upload.read.discovery import first_tags
from tbshim._upload.read.journal_stream import JournalStream
from tbshim._upload.state.run_ids import id_for_file, order_of_file
from tbshim._upload.state.run_record import MAIN_KEY, RunRecord, assigned_streams


def new_bare_streams(folder: Path, runs: list[RunRecord], event_files: list[str]) -> list[str]:
    """Return the streams without a journal that have no run yet, unless they hold no summary."""
    assigned = assigned_streams(runs)
    known: dict[str, str | None] = dict.fromkeys(assigned)
    for run in runs:
        known |= run.streams.marks
    with_journal = set(journals_in(folder))
    files = [file for file in event_files if stream_of_file(file) not in with_journal]
    streams = []
    for name, found in identify(folder, files, known).items():
        stream = stream_of_file(name)
        # In this order: a live writer's journal comes before its first summary.
        is_new = stream not in assigned and first_tags(folder / found.path)
        if is_new and not journal_of(folder, stream).exists():
            streams.append(stream)
    return streams


def give_to_earlier_jobs(
    folder: LogFolder,
    runs: list[RunRecord],
    streams: list[str],
    event_files: list[str],
    decides_now: bool = False,
) -> list[str]:
    """Deal with those of the new bare streams that a job has found in the folder at its start.

    If it starts over, they get a run of their own, and else its run. Return the other streams.
    """
    others = [stream for stream in streams if "tfevents" in stream]
    first_files = stream_facts.first_files({*event_files, *others})
    oldest = min((first_files[file] for file in others), default=None)
    finder = _first_to_find(folder, runs, oldest) if oldest else None
    if finder is None:
        return streams
    run, job = finder
    earlier = [file for file in others if stream_facts.has_found(job, first_files[file])]
    curves = RunJobs(
        stream_facts.facts_of_file(file, folder.path / file, job.spec.settings)
        for file in sorted({first_files[file] for file in earlier})
    )
    urgency = Urgency.HAS_ENDED if decides_now else urgency_of(job, folder.machine.uptime())
    # The job has its run already, so only its steps can tell whose these files are.
    facts = stream_facts.facts_of_journal(job.name, job)
    facts = dataclasses.replace(facts, asked_before_any_step=None)
    decision = decide(facts, curves, urgency, differs=True)
    if decision.makes_new_run and facts.role != "evaluator":
        own_run = RunRecord(id_for_bare_streams(folder.path, earlier, event_files))
        own_run.streams.add(earlier)
        runs.insert(0, own_run)
    elif decision is Decision.CONTINUES or facts.role == "evaluator":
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
            stream.look()
            has_found = stream_facts.has_found(stream, file)
            if stream.is_live and not has_found:
                return None
            if has_found and (stream.is_live or stream.spec.series):
                found.append((run, stream))
                break
    return min(found, key=lambda finder: finder[1].order, default=None)


def id_for_bare_streams(folder: Path, streams: list[str], event_files: list[str]) -> str:
    """Return the id of a run that starts with these streams, which have no journals."""
    found = identify(folder, event_files, {})
    first = min((name for name in found if stream_of_file(name) in streams), key=order_of_file)
    return id_for_file(first, mark_of(folder / found[first].path))
