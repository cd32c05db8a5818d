"""Says whether a run's trainer has stalled or diverged. Alerts and `status` both go by it.

A new kind of alert gets its rule here, and its words in `alert_texts.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tbshim._folder.journal.divergence import Divergence
from tbshim._runs.jobs import RunJobs, StreamFacts

# Evaluations and checkpoints make pauses, and the next may be longer than those so far.
_PAUSES = 3
MIN_IDLE_SECONDS = 30 * 60


class Diverged(NamedTuple):
    """Series of one stream that have stopped being finite together."""

    stream: StreamFacts
    group: int
    series: dict[str, Divergence]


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
    """Return the seconds without a point after which a stream's trainer has stalled."""
    pauses = [other.activity.longest_pause for other in jobs.trainer_streams()]
    return stream.max_idle or max(MIN_IDLE_SECONDS, _PAUSES * max(pauses, default=0))


def others_logged_at(jobs: RunJobs, stream: StreamFacts) -> float:
    """Return when the trainer's other ranks last logged. One that is quiet has not stalled."""
    others = [other for other in expected_to_log(jobs) if other.process != stream.process]
    return max((other.activity.logged_at or 0 for other in others), default=0)


def diverged(jobs: RunJobs) -> Iterator[Diverged]:
    """Yield what was finite, in any attempt, and has not been in its last points."""
    attempts = [job for job in jobs.trainers() if job.series]
    earlier = [stream for job in attempts[:-1] for stream in job.streams]
    for stream in attempts[-1].streams if attempts else ():
        groups: dict[int, dict[str, Divergence]] = {}
        for name, bad in stream.not_finite.items():
            if bad.group or any(_was_finite(other, name) for other in earlier):
                groups.setdefault(bad.group, {})[name] = bad
        for group, series in sorted(groups.items()):
            if any(bad.is_sure for bad in series.values()):
                yield Diverged(stream, group, series)


def _was_finite(stream: StreamFacts, name: str) -> bool:
    """Nothing is known of the values of a stream that has no journal, and so no process."""
    bad = stream.not_finite.get(name)
    return bad.group > 0 if bad else name in stream.series and stream.process is not None
