"""The processes that have written to a run: which were guests, and whether one has failed the run.

A process that starts after another has ended is its restart, and has the last word. Those that run
side by side may be the ranks of one job, or a trainer and an evaluator.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tbshim._upload.journal_stream import JournalStream


@dataclass
class Process:
    """One process, as the journals of its streams describe it."""

    started: float
    streams: list[JournalStream] = field(default_factory=list)
    job: str | None = None  # the first tag that it logged, which a restart of it logs first too
    alive_until: float = 0  # as far as is known; infinite while it lives
    exit_code: int | None = 0  # None if it was killed
    is_guest: bool = False  # it began while another process was writing to the run


def processes_of(
    streams: Mapping[str, JournalStream], seen_live: Mapping[str, float]
) -> list[Process]:
    """Return the processes of these streams, by start. Both arguments are by the record's names."""
    by_name: dict[str | None, Process] = {}
    for name, stream in streams.items():
        settings = stream.spec.settings
        process = by_name.setdefault(settings.get("process"), Process(stream.started))
        process.streams.append(stream)
        process.job = process.job or stream.first_tag
        process.alive_until = max(process.alive_until, stream.alive_until, seen_live.get(name, 0))
    processes = sorted(by_name.values(), key=lambda process: process.started)
    others_alive_until = -math.inf
    for process in processes:
        process.exit_code = _exit_code(process.streams)
        process.is_guest = process.started <= others_alive_until
        others_alive_until = max(others_alive_until, process.alive_until)
    return processes


def failed_process(processes: list[Process]) -> Process | None:
    """Return the last of the trainer's processes that has failed and has not been restarted."""
    side_jobs = _side_jobs(processes)
    trainers = [process for process in processes if process.job not in side_jobs]
    for process in reversed(trainers):
        if process.exit_code != 0 and process.alive_until >= trainers[-1].started:
            return process
    return None


def _side_jobs(processes: list[Process]) -> set[str | None]:
    """Return the jobs, such as evaluators, that ran beside an older job which has logged more."""
    calls: Counter[str | None] = Counter()
    for process in processes:
        calls[process.job] += sum(stream.end for stream in process.streams)
    side_jobs = set()
    alive_until: dict[str | None, float] = {}  # by job, oldest first
    for process in processes:
        alive_until.setdefault(process.job, -math.inf)
        jobs = list(alive_until)
        for other in jobs:
            older, younger = sorted((other, process.job), key=jobs.index)
            if alive_until[other] >= process.started and calls[older] > calls[younger]:
                side_jobs.add(younger)
        alive_until[process.job] = max(alive_until[process.job], process.alive_until)
    return side_jobs


def _exit_code(streams: list[JournalStream]) -> int | None:
    if any(not (stream.spec.end or stream.has_writer) for stream in streams):
        return None
    # As among processes, a failure stands unless another stream has begun since.
    last = max(streams, key=lambda stream: stream.started)
    for stream in reversed(streams):
        end = stream.spec.end
        if end and end["exit_code"] and (stream is last or end["time"] >= last.started):
            return int(end["exit_code"])
    return 0
