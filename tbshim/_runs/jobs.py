"""Groups a run's streams into jobs, and finds its trainer among them.

A run's name, config and status never describe anything but its trainer's curves. Live jobs, `sync`,
`status` and `rebuild` all go by this module and `verdict.py`. docs/runs.md has the rule in words.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._folder.journal.divergence import Divergence
from tbshim._folder.journal.series import SeriesSteps

# Lightning logs it with every value of training and of validation, so it has more steps than any.
_NEVER_MAIN = ("epoch",)


class Activity(NamedTuple):
    """How a stream's writer has been logging."""

    is_open: bool = False  # its process is alive, and has not closed it
    logged_at: float | None = None
    last_step: int | None = None
    longest_pause: float = 0


@dataclass(frozen=True, eq=False)
class StreamFacts:
    """What the rule needs of a stream."""

    key: str  # its name in the run's record
    owner: str  # the streams of one process's job have the same
    series: Mapping[str, SeriesSteps] = field(default_factory=dict)
    # Its config by its first scalar. None if it has none to compare, like another writer's files.
    read_settings: Callable[[], Mapping[str, Any]] | None = None
    name: str | None = None  # as given
    default_name: str | None = None
    role: str | None = None
    launch: str | None = None  # of a job with several ranks. Another launch may have the same.
    rank: int = 0
    exit_code: int | None = 0  # 0 while it is live, and None if it was killed
    started: float = 0  # this and the next are compared only within one process
    ended: float = 0
    earlier: int = 0  # how many journals its folder had when it began
    # The rest is for `alert_rules.py`.
    activity: Activity = field(default_factory=Activity)
    not_finite: Mapping[str, Divergence] = field(default_factory=dict)
    process: str | None = None
    is_interactive: bool = False
    max_idle: float | None = None


@dataclass(eq=False)
class Job:
    """One launch, with all its ranks."""

    streams: list[StreamFacts] = field(default_factory=list)
    series: set[str] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)

    @property
    def role(self) -> str | None:
        return self.streams[0].role

    @property
    def name(self) -> str | None:
        """The name that it would give a run."""
        return self.streams[0].name or self.streams[0].default_name

    def exit_code(self) -> int | None:
        """Return that of a process that has failed, None if one was killed, and else 0."""
        by_owner: dict[str, list[StreamFacts]] = {}
        for stream in self.streams:
            by_owner.setdefault(stream.owner, []).append(stream)
        return next((code for code in map(_exit_code, by_owner.values()) if code != 0), 0)


class RunJobs:
    """The jobs of one run. Add its streams in the order in which they were given to it."""

    def __init__(self, streams: Iterable[StreamFacts] = ()) -> None:
        self.jobs: list[Job] = []
        self._by_owner: dict[str, Job] = {}
        self._by_launch: dict[str, Job] = {}
        self._curves: dict[str, SeriesSteps] = {}
        self._curves_of_declared: dict[str, SeriesSteps] = {}  # of the jobs with `role="trainer"`
        for stream in streams:
            self.add(stream)

    def add(self, stream: StreamFacts) -> None:
        job = self.job_of(stream)
        if job is None:
            job = Job()
            self.jobs.append(job)
        job.streams.append(stream)
        job.series.update(stream.series)
        job.ranks.add(stream.rank)
        self._by_owner[stream.owner] = job
        if stream.launch:
            self._by_launch[stream.launch] = job
        if stream.role != "evaluator":
            _extend(self._curves, stream.series)
        if stream.role == "trainer":
            _extend(self._curves_of_declared, stream.series)

    def job_of(self, stream: StreamFacts) -> Job | None:
        """Return the job that a stream belongs to, if the run has it. A launch has a rank once."""
        if job := self._by_owner.get(stream.owner):
            return job
        job = self._by_launch.get(stream.launch or "")
        return job if job and stream.rank not in job.ranks else None

    def main_series(self) -> dict[str, SeriesSteps]:
        """Return the series that have the most distinct steps."""
        curves = self._curves_of_declared or self._curves
        most = max((series.steps for series in curves.values()), default=0)
        return {name: series for name, series in curves.items() if series.steps == most}

    def trainers(self) -> list[Job]:
        """Return the trainer's attempts, oldest first."""
        main = self.main_series()
        trainers: list[Job] = []
        for job in self.jobs:
            has_failed_early = not job.series and job.exit_code() != 0 and job.role is None
            is_restart = has_failed_early and bool(trainers) and job.name == trainers[-1].name
            # One that died before it had a run may have been given that after a later one.
            is_restart = is_restart and job.streams[0].earlier >= trainers[-1].streams[0].earlier
            if is_restart or _trains(job, main):
                trainers.append(job)
        return trainers

    def trainer_streams(self) -> list[StreamFacts]:
        """Return the streams of all the trainer's attempts, oldest first."""
        return [stream for job in self.trainers() for stream in job.streams]

    def last_trainer_with_curves(self) -> Job | None:
        main = self.main_series()
        return next((job for job in reversed(self.jobs) if _trains(job, main)), None)

    def exit_code(self) -> int | None:
        """Return the run's status: that of the trainer's last attempt. None says it was killed."""
        trainers = self.trainers()
        return trainers[-1].exit_code() if trainers else 0


def _trains(job: Job, main: Mapping[str, SeriesSteps]) -> bool:
    """While a run has no curves, there is nothing that a job's name could be untrue of."""
    if job.role:
        return job.role == "trainer"
    return not main or not job.series.isdisjoint(main)


def _extend(curves: dict[str, SeriesSteps], more: Mapping[str, SeriesSteps]) -> None:
    """Steps that are logged again count once. A stream's are taken to be evenly spaced."""
    for name, new in more.items():
        if name.rpartition("/")[2] in _NEVER_MAIN:
            continue
        old = curves.get(name)
        if old is None:
            curves[name] = new
            continue
        shared = max(0, min(old.last, new.last) - max(old.first, new.first) + 1)
        share_of_new = 1 - shared / (new.last - new.first + 1)
        steps = max(new.steps, old.steps + int(new.steps * share_of_new))
        curves[name] = SeriesSteps(min(old.first, new.first), None, steps, max(old.last, new.last))


def _exit_code(streams: list[StreamFacts]) -> int | None:
    """A failure stands unless the same process has begun another stream since."""
    if any(stream.exit_code is None for stream in streams):
        return None
    last = max(streams, key=lambda stream: stream.started)
    for stream in reversed(streams):
        if stream.exit_code and (stream is last or stream.ended >= last.started):
            return stream.exit_code
    return 0
