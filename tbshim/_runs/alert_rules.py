"""Says whether a run's trainer has stalled or diverged. Alerts and `status` both go by it.

A new kind of alert gets its rule here, and its words in `alert_texts.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tbshim._folder.journal.series import (
    DIVERGED_POINTS,
    DIVERGED_POINTS_FROM_START,
    NotFiniteRun,
    is_loss,
)
from tbshim._runs.jobs import RunJobs, StreamFacts

# Evaluations and checkpoints make pauses, and the next may be longer than those so far.
_PAUSES = 3
MIN_IDLE_SECONDS = 30 * 60


class Diverged(NamedTuple):
    """Series of one stream that have stopped being finite together, the earliest first."""

    stream: StreamFacts
    series: dict[str, NotFiniteRun]


def expected_to_log(jobs: RunJobs) -> list[StreamFacts]:
    """Return the open streams of the trainer, and of a job that is starting and may be it."""
    trainers = jobs.trainers()
    starting = [job for job in jobs.jobs if not job.series and job.role is None]
    streams = [stream for job in dict.fromkeys([*trainers, *starting]) for stream in job.streams]
    return [stream for stream in streams if stream.activity.is_open and not stream.is_interactive]


def is_past_start(stream: StreamFacts) -> bool:
    """The first step may take hours, to compile or to fill a cache."""
    return any(series.second is not None for series in stream.series.values())


def idle_limit(jobs: RunJobs, stream: StreamFacts) -> float:
    """Return the seconds without a loss after which a stream's trainer has stalled."""
    pauses = [other.activity.longest_pause for other in jobs.trainer_streams()]
    return stream.max_idle or max(MIN_IDLE_SECONDS, _PAUSES * max(pauses, default=0))


def others_logged_at(jobs: RunJobs, stream: StreamFacts) -> float:
    """Return when the trainer's other ranks last logged. One that is quiet has not stalled."""
    others = [other for other in expected_to_log(jobs) if other.process != stream.process]
    return max((other.activity.logged_at or 0 for other in others), default=0)


def diverged(jobs: RunJobs) -> Iterator[Diverged]:
    """Yield the losses of the trainer's last attempt that have diverged, or its main series."""
    attempts = [job for job in jobs.trainers() if job.series]
    if not attempts:
        return
    earlier = [stream for job in attempts[:-1] for stream in job.streams]
    has_loss = any(map(is_loss, attempts[-1].series))
    for stream in attempts[-1].streams:
        left = {
            name: run
            for name, run in sorted(stream.not_finite.items(), key=lambda item: item[1].first_step)
            if (is_loss(name) if has_loss else name == jobs.main_series)
        }
        while first := next((n for n, run in left.items() if _has_diverged(n, run, earlier)), None):
            leader = left[first]
            together = {first: leader} | {
                name: run
                for name, run in left.items()
                if run.first_step >= leader.first_step
                and (run.last_finite_step or 0) < leader.fifth_step
            }
            left = {name: run for name, run in left.items() if name not in together}
            yield Diverged(stream, together)


def _has_diverged(name: str, run: NotFiniteRun, earlier: list[StreamFacts]) -> bool:
    was_finite = run.last_finite_step is not None or any(_was_finite(s, name) for s in earlier)
    return run.points >= (DIVERGED_POINTS if was_finite else DIVERGED_POINTS_FROM_START)


def _was_finite(stream: StreamFacts, name: str) -> bool:
    """Nothing is known of the values of a stream that has no journal, and so no process."""
    if run := stream.not_finite.get(name):
        return run.last_finite_step is not None
    return name in stream.series and stream.process is not None
