"""Decides whether a job continues one of its folder's runs, or is another experiment."""

import enum
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from tbshim._folder.journal.series import SeriesStart
from tbshim._folder.storage.formats import writer_of_stream
from tbshim._runs.jobs import Job, RunJobs, StreamFacts

NO_SETTINGS = "(its settings are unknown)"
CALLED_INIT = "wandb.init"
READ_RUN = "writer.run"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.IGNORECASE)


class Urgency(enum.Enum):
    """How long a job's run may stay undecided."""

    CAN_WAIT = enum.auto()
    OVERDUE = enum.auto()  # it can, but its points have waited for a minute
    NEEDS_RUN = enum.auto()  # the program is waiting for a `Run`
    HAS_ENDED = enum.auto()


class Decision(enum.Enum):
    CONTINUES = enum.auto()
    # It has yet to log the main series, and has others of its own, which the run may get meanwhile.
    ADDS_POINTS = enum.auto()
    UNDECIDED = enum.auto()
    # Each of these makes a new run.
    STARTS_OVER = enum.auto()
    CALLS_INIT = enum.auto()
    DIFFERS = enum.auto()

    @property
    def makes_new_run(self) -> bool:
        return self in (Decision.STARTS_OVER, Decision.CALLS_INIT, Decision.DIFFERS)


class Verdict(NamedTuple):
    """`run` is the index of the nearest run, and `differences` are from that one's trainer."""

    decision: Decision
    run: int
    differences: list[str]
    is_tie: bool = False  # another run is as near


def judge(job: StreamFacts, runs: Sequence[RunJobs], urgency: Urgency, resumes: bool) -> Verdict:
    """Judge a writer's stream against at least one run. The runs come oldest first.

    A job that `resumes` has said so itself.
    """
    indexes = range(len(runs))
    for index in indexes:
        if (same := runs[index].job_of(job)) and _is_part_of(job, same):
            return Verdict(Decision.CONTINUES, index, [])
    restarted = [index for index in indexes if _is_restart_of(job, runs[index])]
    of_process = [index for index in indexes if runs[index].job_of(job)]
    by_run = {
        index: differences(job, runs[index].last_trainer_with_curves())
        for index in of_process or restarted or indexes
    }
    fewest = min(map(len, by_run.values()))
    nearest = [index for index, differing in by_run.items() if len(differing) == fewest]
    index = nearest[latest([runs[index] for index in nearest])]
    decision = Decision.CONTINUES
    if not (resumes or restarted or job.role == "evaluator"):
        decision = decide(job, runs[index], urgency, differs=bool(by_run[index]))
    return Verdict(decision, index, by_run[index], is_tie=len(nearest) > 1 and not of_process)


def decide(job: StreamFacts, run: RunJobs, urgency: Urgency, differs: bool) -> Decision:
    """Return what becomes of a job that no id, `resume`, role or scheduler speaks for."""
    by_settings = Decision.DIFFERS if differs else Decision.CONTINUES
    if job.asked_before_any_step == CALLED_INIT:
        return Decision.CALLS_INIT
    if job.asked_before_any_step == READ_RUN:
        return by_settings
    can_wait = urgency in (Urgency.CAN_WAIT, Urgency.OVERDUE)
    first_step = run.first_main_step()
    if first_step is None:
        is_waiting = can_wait and _may_have_rival(job, run)
        return Decision.UNDECIDED if is_waiting else Decision.CONTINUES
    if start := job.series.get(run.main_series or ""):
        if run.main_restarts():
            return by_settings
        if _starts_over(start, first_step):
            return Decision.STARTS_OVER if differs or not job.is_old_format else Decision.CONTINUES
        return Decision.UNDECIDED if can_wait and start.second is None else Decision.CONTINUES
    if urgency is Urgency.HAS_ENDED or (job.role == "trainer" and job.main_series):
        return Decision.CONTINUES
    known = {name for trainer in run.trainers() for name in trainer.series}
    own = [start for name, start in job.series.items() if name not in known]
    if urgency is Urgency.NEEDS_RUN:
        return Decision.ADDS_POINTS if own else by_settings
    is_under_way = any(start.second is not None or start.first > first_step for start in own)
    is_beside_trainer = any(stream.activity.is_open for stream in run.trainer_streams())
    is_evaluator = is_under_way and (is_beside_trainer or urgency is Urgency.OVERDUE)
    if is_evaluator or (own and run.job_of(job)):
        return Decision.ADDS_POINTS
    return Decision.UNDECIDED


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


def _is_part_of(stream: StreamFacts, job: Job) -> bool:
    """Another rank is, and so is a writer that has reopened. Another writer goes by its steps."""
    is_other_rank = all(other.owner != stream.owner for other in job.streams)
    writers = {writer_of_stream(other.key) for other in job.streams}
    return is_other_rank or writer_of_stream(stream.key) in writers


def _is_restart_of(job: StreamFacts, run: RunJobs) -> bool:
    """The job's first attempt may have logged nothing, and the run be another's."""
    streams = (stream for other in run.jobs for stream in other.streams)
    return job.is_restart and any(
        job.scheduler_job in (None, stream.scheduler_job) or stream.is_old_format
        for stream in streams
    )


def _may_have_rival(job: StreamFacts, run: RunJobs) -> bool:
    """Return whether another live writer may yet draw the run's first curve, in the same series."""
    for other in run.trainers():
        if any(stream.activity.is_open for stream in other.streams):
            is_far_enough = job.main_series or (job.series and other is run.job_of(job))
            if not (is_far_enough and other.series.isdisjoint(job.series)):
                return True
    return False


def _starts_over(start: SeriesStart, first_step: int) -> bool:
    """A job that logs every 100 steps starts at 100, whatever the run's first step was."""
    interval = 0 if start.second is None else start.second - start.first
    return start.first <= first_step or (interval > 0 and start.first <= interval)


def _is_same(old: Any, new: Any) -> bool:
    return bool(old == new) or _ADDRESS.sub("", str(old)) == _ADDRESS.sub("", str(new))
