"""Groups a run's streams into jobs, and finds its trainer among them.

Live jobs, `sync`, `status` and `rebuild` all go by this module and `verdict.py`. docs/runs.md has
the rule in words.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tbshim._folder.journal.series import NotFiniteRun, SeriesStart, is_loss, may_be_main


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
    series: Mapping[str, SeriesStart] = field(default_factory=dict)
    main_series: str | None = None  # by its own points alone
    main_went_back_to: int | None = None
    first_curve_at: float = 0
    has_company: bool = False  # another writer may have been live at its start
    # Its config by its first loss or curve. None if it has none, like another writer's files.
    read_settings: Callable[[], Mapping[str, Any]] | None = None
    name: str | None = None  # as given
    default_name: str | None = None
    role: str | None = None
    launch: str | None = None  # of a job with several ranks. Another launch may have the same.
    rank: int = 0
    scheduler_job: str | None = None
    is_restart: bool = False  # by the word of Slurm or torchrun
    asked_before_any_step: str | None = None  # see `StreamSettings`
    is_old_format: bool = False  # from before a job that starts over always got a new run
    exit_code: int | None = 0  # 0 while it is live, and None if it was killed
    started: float = 0  # this and the next are compared only within one process
    ended: float = 0
    earlier: int = 0  # how many journals its folder had when it began
    # The rest is for `alert_rules.py`.
    activity: Activity = field(default_factory=Activity)
    not_finite: Mapping[str, NotFiniteRun] = field(default_factory=dict)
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
        self._first_steps: dict[str, int] = {}  # by series, of the jobs that are no evaluators
        self._main: str | None = None
        self._main_from: StreamFacts | None = None  # the stream that has made it so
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
            self._update_main_series(stream, job)

    def job_of(self, stream: StreamFacts) -> Job | None:
        """Return the job that a stream belongs to, if the run has it. A launch has a rank once."""
        if job := self._by_owner.get(stream.owner):
            return job
        job = self._by_launch.get(stream.launch or "")
        return job if job and stream.rank not in job.ranks else None

    @property
    def main_series(self) -> str | None:
        """The trainer's first loss to reach two steps; until then, its first series to do so."""
        return self._main

    def first_main_step(self) -> int | None:
        return self._first_steps.get(self._main or "")

    def main_restarts(self) -> bool:
        """Return whether the main series has begun again within one job, as a batch number does."""
        steps = [s.main_went_back_to for s in self.trainer_streams() if s.main_series == self._main]
        return any(step is not None and step <= (self.first_main_step() or 0) for step in steps)

    def trainers(self) -> list[Job]:
        """Return the trainer's attempts, oldest first."""
        trainers: list[Job] = []
        for job in self.jobs:
            has_failed_early = not job.series and job.exit_code() != 0 and job.role is None
            is_restart = has_failed_early and bool(trainers) and job.name == trainers[-1].name
            # One that died before it had a run may have been given that after a later one.
            is_restart = is_restart and job.streams[0].earlier >= trainers[-1].streams[0].earlier
            if is_restart or self._trains(job):
                trainers.append(job)
        return trainers

    def trainer_streams(self) -> list[StreamFacts]:
        """Return the streams of all the trainer's attempts, oldest first."""
        return [stream for job in self.trainers() for stream in job.streams]

    def last_trainer_with_curves(self) -> Job | None:
        return next((job for job in reversed(self.jobs) if self._trains(job)), None)

    def exit_code(self) -> int | None:
        """Return the run's status: that of the trainer's last attempt. None says it was killed."""
        trainers = self.trainers()
        return trainers[-1].exit_code() if trainers else 0

    def _trains(self, job: Job) -> bool:
        """While a run has no curves, there is nothing that a job's name could be untrue of."""
        if job.role:
            return job.role == "trainer"
        return self._main is None or self._main in job.series

    def _update_main_series(self, stream: StreamFacts, job: Job) -> None:
        # A series may get its second step from a later writer, as with one for each epoch.
        earlier = self._first_steps
        continued = [n for n, s in stream.series.items() if earlier.get(n, s.first) != s.first]
        curves = [*filter(None, [stream.main_series]), *filter(may_be_main, continued)]
        curve = max(curves, key=is_loss, default=None)
        for name, start in stream.series.items():
            earlier[name] = min(start.first, earlier.get(name, start.first))
        if curve is None:
            return
        if (chosen := self._main_from) is None:
            is_main = True
        elif self._main in job.series:
            is_main = is_loss(curve) and not is_loss(self._main or "")
        elif "trainer" in (stream.role, chosen.role):
            is_main = chosen.role != "trainer"
        else:  # clocks are compared only for writers that were live together
            is_earlier = stream.first_curve_at < chosen.first_curve_at
            is_main = stream.has_company and stream.main_series is not None and is_earlier
        if is_main:
            self._main, self._main_from = curve, stream


def _exit_code(streams: list[StreamFacts]) -> int | None:
    """A failure stands unless the same process has begun another stream since."""
    if any(stream.exit_code is None for stream in streams):
        return None
    last = max(streams, key=lambda stream: stream.started)
    for stream in reversed(streams):
        if stream.exit_code and (stream is last or stream.ended >= last.started):
            return stream.exit_code
    return 0
