"""Judges whether a job continues one of its folder's runs, or is another experiment."""

import enum
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tbshim._folder.journal.series import SeriesSteps
from tbshim._runs.jobs import Job, RunJobs, StreamFacts

NO_SETTINGS = "(its settings are unknown)"
_ADDRESS = re.compile(r"\b0x[0-9a-f]+")


class Moment(enum.Enum):
    """When a job is judged."""

    EARLY = enum.auto()  # it is live, and its points can wait for more steps
    LATE = enum.auto()  # it has ended, or has waited for long enough
    AT_START = enum.auto()  # it must have a run now, as for `wandb.init`


class Decision(enum.Enum):
    CONTINUES = enum.auto()
    STARTS_OVER = enum.auto()  # and differs, so it gets a new run
    DIFFERS = enum.auto()  # before any step is known, which is enough for a new run
    IN_DOUBT = enum.auto()


class Verdict(NamedTuple):
    """`run` is the index of the nearest run, and `differences` are from that one's trainer."""

    decision: Decision
    run: int
    differences: list[str]
    is_tie: bool = False  # another run is as near


def judge(job: StreamFacts, runs: Sequence[RunJobs], moment: Moment, resumes: bool) -> Verdict:
    """Judge a job by its first stream, against at least one run. The runs come oldest first.

    A job that `resumes` has said so itself, or its launcher has.
    """
    for index, run in enumerate(runs):
        if run.job_of(job):
            return Verdict(Decision.CONTINUES, index, [])
    by_run = [differences(job, run.last_trainer_with_curves()) for run in runs]
    fewest = min(map(len, by_run))
    nearest = [index for index, differing in enumerate(by_run) if len(differing) == fewest]
    index = nearest[latest([runs[index] for index in nearest])]
    decision = Decision.CONTINUES
    if by_run[index] and not resumes and job.role != "evaluator":
        decision = decision_for_different(job.series, runs[index].main_series(), moment)
    return Verdict(decision, index, by_run[index], is_tie=len(nearest) > 1)


def latest(runs: Sequence[RunJobs]) -> int:
    """Return the index of the run whose trainer was the last to start, whoever has logged since.

    Only journals say when they started. Where that does not decide, the last in `runs` is taken.
    """
    starts = {}
    for index, run in enumerate(runs):
        trainer = run.last_trainer_with_curves()
        if trainer and trainer.streams[0].read_settings:
            starts[index] = trainer.streams[0].earlier
    last_start = max(starts.values(), default=0)
    return max(index for index in range(len(runs)) if starts.get(index, last_start) == last_start)


def decision_for_different(
    own: Mapping[str, SeriesSteps], main: Mapping[str, SeriesSteps], moment: Moment
) -> Decision:
    """Return what becomes of a job that differs from the trainer of a run with these curves."""
    logged = [name for name in own if name in main]
    if any(_starts_over(own[name], main[name]) for name in logged):
        return Decision.STARTS_OVER
    if moment is Moment.AT_START and not own:
        return Decision.DIFFERS
    is_known = not main or any(own[name].second is not None for name in logged)
    return Decision.IN_DOUBT if moment is Moment.EARLY and not is_known else Decision.CONTINUES


def differences(job: StreamFacts, trainer: Job | None) -> list[str]:
    """Return "name" if the job gives another, and the settings that both have and that differ."""
    if trainer is None:
        return []
    theirs = trainer.streams[0]
    if theirs.read_settings is None or job.read_settings is None:
        return [NO_SETTINGS]
    old, new = theirs.read_settings(), job.read_settings()
    names = [name for name in new if name in old and not _is_same(old[name], new[name])]
    return ["name"] * (job.name not in (None, trainer.name)) + names


def _starts_over(own: SeriesSteps, main: SeriesSteps) -> bool:
    """A job that logs every 100 steps starts at 100, whatever the run's first step was."""
    gap = 0 if own.second is None else own.second - own.first
    return own.first <= main.first or (gap > 0 and own.first <= gap)


def _is_same(old: Any, new: Any) -> bool:
    return bool(old == new) or _ADDRESS.sub("", str(old)) == _ADDRESS.sub("", str(new))
