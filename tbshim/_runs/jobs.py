"""The rules for jobs: which is the trainer, which run it joins, and when it gets an alert."""

import contextlib
import enum
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tbshim._base.reporter import join_limited
from tbshim._folder import formats, state_file
from tbshim._folder.formats import writer_of_stream
from tbshim._folder.machine import Machine
from tbshim._folder.series import (
    DIVERGED_POINTS,
    DIVERGED_POINTS_FROM_START,
    NonFiniteStreak,
    SeriesStart,
    is_loss,
    may_be_main,
)
from tbshim._settings.variables import describe_duration

# Groups a run's streams into jobs, and finds its trainer among them.
#
# Live jobs, `sync`, `status` and `rebuild` all go by this module and `jobs.py`. docs/runs.md has
# the rule in words.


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
    # The rest is for `jobs.py`.
    activity: Activity = field(default_factory=Activity)
    not_finite: Mapping[str, NonFiniteStreak] = field(default_factory=dict)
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

    def last_training_job(self) -> Job | None:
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


# Decides whether a job continues one of its folder's runs, or is another experiment.

NO_SETTINGS = "(its settings are unknown)"
CALLED_INIT = "wandb.init"
READ_RUN = "writer.run"
_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.IGNORECASE)


class Urgency(enum.Enum):
    """How long a job's run may stay undecided."""

    CAN_WAIT = enum.auto()
    OVERDUE = enum.auto()  # it can, but its points have waited for a minute
    NEEDS_RUN = enum.auto()  # the script is waiting for a `Run`
    HAS_ENDED = enum.auto()


class DecisionKind(enum.Enum):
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
        return self in (DecisionKind.STARTS_OVER, DecisionKind.CALLS_INIT, DecisionKind.DIFFERS)


class Decision(NamedTuple):
    """`run` is the index of the nearest run, and `differing_settings` are from that one's
    trainer."""

    kind: DecisionKind
    run: int
    differences: list[str]
    is_tie: bool = False  # another run is as near


def decide_run(
    job: StreamFacts, runs: Sequence[RunJobs], urgency: Urgency, resumes: bool
) -> Decision:
    """Judge a writer's stream against at least one run. The runs come oldest first.

    A job that `resumes` has said so itself.
    """
    indexes = range(len(runs))
    for index in indexes:
        if (same := runs[index].job_of(job)) and _is_part_of(job, same):
            return Decision(DecisionKind.CONTINUES, index, [])
    restarted = [index for index in indexes if _is_restart_of(job, runs[index])]
    of_process = [index for index in indexes if runs[index].job_of(job)]
    by_run = {
        index: differing_settings(job, runs[index].last_training_job())
        for index in of_process or restarted or indexes
    }
    fewest = min(map(len, by_run.values()))
    nearest = [index for index, differing in by_run.items() if len(differing) == fewest]
    index = nearest[last_trained([runs[index] for index in nearest])]
    kind = DecisionKind.CONTINUES
    if not (resumes or restarted or job.role == "evaluator"):
        kind = decide_by_steps(job, runs[index], urgency, differs=bool(by_run[index]))
    return Decision(kind, index, by_run[index], is_tie=len(nearest) > 1 and not of_process)


def decide_by_steps(
    job: StreamFacts, run: RunJobs, urgency: Urgency, differs: bool
) -> DecisionKind:
    """Return what becomes of a job that no id, `resume`, role or scheduler speaks for."""
    by_settings = DecisionKind.DIFFERS if differs else DecisionKind.CONTINUES
    if job.asked_before_any_step == CALLED_INIT:
        return DecisionKind.CALLS_INIT
    if job.asked_before_any_step == READ_RUN:
        return by_settings
    can_wait = urgency in (Urgency.CAN_WAIT, Urgency.OVERDUE)
    first_step = run.first_main_step()
    if first_step is None:
        is_waiting = can_wait and _may_have_rival(job, run)
        return DecisionKind.UNDECIDED if is_waiting else DecisionKind.CONTINUES
    if start := job.series.get(run.main_series or ""):
        if run.main_restarts():
            return by_settings
        if _starts_over(start, first_step):
            return (
                DecisionKind.STARTS_OVER
                if differs or not job.is_old_format
                else DecisionKind.CONTINUES
            )
        return (
            DecisionKind.UNDECIDED if can_wait and start.second is None else DecisionKind.CONTINUES
        )
    if urgency is Urgency.HAS_ENDED or (job.role == "trainer" and job.main_series):
        return DecisionKind.CONTINUES
    known = {name for trainer in run.trainers() for name in trainer.series}
    own = [start for name, start in job.series.items() if name not in known]
    if urgency is Urgency.NEEDS_RUN:
        return DecisionKind.ADDS_POINTS if own else by_settings
    is_under_way = any(start.second is not None or start.first > first_step for start in own)
    is_beside_trainer = any(stream.activity.is_open for stream in run.trainer_streams())
    is_evaluator = is_under_way and (is_beside_trainer or urgency is Urgency.OVERDUE)
    if is_evaluator or (own and run.job_of(job)):
        return DecisionKind.ADDS_POINTS
    return DecisionKind.UNDECIDED


def last_trained(runs: Sequence[RunJobs]) -> int:
    """Return the index of the run whose trainer was the last to start, whoever has logged since.

    Only journals say when they started. Where that does not decide, the last in `runs` is taken.
    """
    starts = {}
    for index, run in enumerate(runs):
        trainer = run.last_training_job()
        if trainer and trainer.streams[0].read_settings:
            starts[index] = trainer.streams[0].earlier
    last_start = max(starts.values(), default=0)
    return max(index for index in range(len(runs)) if starts.get(index, last_start) == last_start)


def differing_settings(job: StreamFacts, trainer: Job | None) -> list[str]:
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


# Says whether a run's trainer has stalled or diverged. Alerts and `status` both go by it.
#
# A new kind of alert gets its rule here, and its words in `jobs.py`.

# Evaluations and checkpoints make pauses, and the next may be longer than those so far.
_PAUSES = 3
MIN_IDLE_SECONDS = 30 * 60


class Divergence(NamedTuple):
    """Series of one stream that have stopped being finite together, the earliest first."""

    stream: StreamFacts
    series: dict[str, NonFiniteStreak]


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


def find_divergences(jobs: RunJobs) -> Iterator[Divergence]:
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
            yield Divergence(stream, together)


def _has_diverged(name: str, run: NonFiniteStreak, earlier: list[StreamFacts]) -> bool:
    was_finite = run.last_finite_step is not None or any(_was_finite(s, name) for s in earlier)
    return run.points >= (DIVERGED_POINTS if was_finite else DIVERGED_POINTS_FROM_START)


def _was_finite(stream: StreamFacts, name: str) -> bool:
    """Nothing is known of the values of a stream that has no journal, and so no process."""
    if run := stream.not_finite.get(name):
        return run.last_finite_step is not None
    return name in stream.series and stream.process is not None


# The words of tbshim's own alerts. Each is also a line in the job's output.

_MAX_SERIES_NAMED = 10


class Alert(NamedTuple):
    """W&B takes 64 characters of a title, and 4,096 of a text."""

    title: str
    text: str
    level: str


def stalled_alert(idle: float, step: int | None, host: str) -> Alert:
    text = (
        f"the trainer has stalled: it is alive on {host}, and has logged no loss for"
        f" {describe_duration(idle)}, since step {step}"
    )
    return Alert("The trainer has stalled", text, "ERROR")


def recovered_alert(idle: float, step: int | None, host: str) -> Alert:
    text = f"the trainer logs again on {host}, at step {step}, after {describe_duration(idle)}"
    return Alert("The trainer logs again", text, "INFO")


def diverged_alert(found: Divergence) -> Alert:
    names = join_limited([f"{name!r:.200}" for name in found.series], _MAX_SERIES_NAMED)
    step = min(run.first_step for run in found.series.values())
    text = f"training has diverged: from step {step} on, no point is finite in {names}"
    return Alert(f"Training has diverged at step {step}", text, "ERROR")


# The file in which whoever watches a trainer tells the run's uploader of a stall.


class StallRecord(NamedTuple):
    """The latest alert about a process. Odd numbers are stalls, and even ones their ends."""

    number: int
    title: str
    text: str
    level: str


def stall_path(journal: Path) -> Path:
    return journal.with_suffix(".stall")


def write_stall(journal: Path, note: StallRecord, machine: Machine) -> None:
    """Raises OSError."""
    state_file.write({stall_path(journal): formats.encode(note)}, machine)


def read_stall(journal: Path) -> StallRecord | None:
    with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
        return formats.decode(state_file.read(stall_path(journal)) or b"", StallRecord)
    return None
