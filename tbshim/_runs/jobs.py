"""The rules for jobs: which one is the trainer, which run a job gets, and when it gets an alert.

Live jobs, `sync`, `status` and `rebuild` all use these rules. "Rule N" refers to the numbered list
in docs/runs.md.
"""

import contextlib
import dataclasses
import enum
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from tbshim._base.reporter import join_limited
from tbshim._folder import formats, series, state_file
from tbshim._folder.formats import writer_of_stream
from tbshim._folder.machine import Machine
from tbshim._folder.record_kinds import StreamSettings
from tbshim._folder.series import NonFiniteStreak, SeriesStart, is_loss, may_be_main
from tbshim._settings.variables import describe_duration

NO_SETTINGS = "(its settings are unknown)"
# The values of `StreamSettings.asked_before_any_step`.
CALLED_INIT = "wandb.init"
READ_RUN = "writer.run"
MIN_IDLE_SECONDS = 30 * 60
# Evaluations and checkpoints cause pauses, and the next one may be longer than any so far.
_PAUSE_FACTOR = 3
_MAX_SERIES_NAMED = 10
_MEMORY_ADDRESS = re.compile(r" at 0x[0-9a-f]+", re.IGNORECASE)


class Activity(NamedTuple):
    """How a stream's writer has been logging."""

    is_open: bool = False  # its process is alive, and has not closed the writer
    logged_at: float | None = None
    last_step: int | None = None
    longest_pause: float = 0


@dataclass(frozen=True, eq=False)
class StreamFacts:
    """What the rules need to know about a stream."""

    key: str  # its name in the run's record
    owner: str  # the same for the streams that one process writes for one job
    series: Mapping[str, SeriesStart] = field(default_factory=dict)
    main_series: str | None = None  # judged by this stream's points alone
    settings: StreamSettings = field(default_factory=StreamSettings)
    # Returns its config as it was when training began. None for a plain event file.
    read_config: Callable[[], Mapping[str, Any]] | None = None
    is_old_format: bool = False  # it predates rule 6
    exit_code: int | None = 0  # 0 while it is live, and None if it was killed
    started: float = 0  # this and the next are compared only within one process
    ended: float = 0
    activity: Activity = field(default_factory=Activity)
    not_finite: Mapping[str, NonFiniteStreak] = field(default_factory=dict)

    @property
    def process(self) -> str | None:
        return self.settings.process

    def with_settings(self, **changes: Any) -> "StreamFacts":
        return dataclasses.replace(self, settings=msgspec.structs.replace(self.settings, **changes))


@dataclass(eq=False)
class Job:
    """One launch, with all its ranks."""

    streams: list[StreamFacts] = field(default_factory=list)
    series: set[str] = field(default_factory=set)
    ranks: set[int] = field(default_factory=set)

    @property
    def settings(self) -> StreamSettings:
        return self.streams[0].settings

    @property
    def name(self) -> str | None:
        """The name that the job would give a run."""
        return self.settings.name or self.settings.default_name

    def exit_code(self) -> int | None:
        """Return the exit code of a process that failed, None if one was killed, and else 0."""
        by_process = defaultdict(list)
        for stream in self.streams:
            by_process[stream.owner].append(stream)
        return next((code for code in map(_exit_code, by_process.values()) if code != 0), 0)


class RunJobs:
    """The jobs of one run. Add the streams in the order in which the run got them."""

    def __init__(self, streams: Iterable[StreamFacts] = ()) -> None:
        self.jobs: list[Job] = []
        # The trainer's first loss to reach two steps; until then, its first series to do so.
        self.main_series: str | None = None
        self._main_source: StreamSettings | None = None  # of the stream that set the main series
        self._by_owner: dict[str, Job] = {}
        self._by_launch: dict[str | None, Job] = {}
        self._first_steps: dict[str, int] = {}  # by series; evaluators do not count
        for stream in streams:
            self.add(stream)

    def add(self, stream: StreamFacts) -> None:
        """Add a stream to its job, which may be a new one."""
        job = self.job_of(stream)
        if job is None:
            job = Job()
            self.jobs.append(job)
        job.streams.append(stream)
        job.series.update(stream.series)
        job.ranks.add(stream.settings.rank)
        self._by_owner[stream.owner] = job
        if stream.settings.launch:
            self._by_launch[stream.settings.launch] = job
        if stream.settings.role != "evaluator":
            self._update_main_series(stream, job)

    def job_of(self, stream: StreamFacts) -> Job | None:
        """Return the job that a stream belongs to, if the run has it."""
        if job := self._by_owner.get(stream.owner):
            return job
        # Two launches may have the same id, but one launch has each rank only once.
        job = self._by_launch.get(stream.settings.launch)
        return job if job and stream.settings.rank not in job.ranks else None

    def first_main_step(self) -> int | None:
        return self._first_steps.get(self.main_series or "")

    def main_restarts(self) -> bool:
        """Return whether the main series has begun again within one job, as a batch number does."""
        streams = [s for s in self.trainer_streams() if s.main_series == self.main_series]
        steps = [stream.settings.main_went_back_to for stream in streams]
        return any(step is not None and step <= (self.first_main_step() or 0) for step in steps)

    def trainers(self) -> list[Job]:
        """Return the trainer's attempts, oldest first."""
        trainers: list[Job] = []
        for job in self.jobs:
            if self._trains(job) or (trainers and _is_failed_restart(job, trainers[-1])):
                trainers.append(job)
        return trainers

    def trainer_streams(self) -> list[StreamFacts]:
        """Return the streams of all the trainer's attempts, oldest first."""
        return [stream for job in self.trainers() for stream in job.streams]

    def last_training_job(self) -> Job | None:
        return next(filter(self._trains, reversed(self.jobs)), None)

    def exit_code(self) -> int | None:
        """Return the exit code of the trainer's last attempt, or None if it was killed."""
        trainers = self.trainers()
        return trainers[-1].exit_code() if trainers else 0

    def _trains(self, job: Job) -> bool:
        """Return whether a job is a trainer. Until there is a main series, any job may be one."""
        if job.settings.role:
            return job.settings.role == "trainer"
        return self.main_series is None or self.main_series in job.series

    def _update_main_series(self, stream: StreamFacts, job: Job) -> None:
        """Make one of a new stream's series the main series, if the stream has a better claim."""
        # A series may get its second step from a later writer, as with one writer for each epoch.
        first_steps = self._first_steps
        continued = [n for n, s in stream.series.items() if first_steps.get(n, s.first) != s.first]
        candidates = [*filter(None, [stream.main_series]), *filter(may_be_main, continued)]
        candidate = max(candidates, key=is_loss, default=None)
        for name, start in stream.series.items():
            first_steps[name] = min(start.first, first_steps.get(name, start.first))
        if candidate is None:
            return
        new, old = stream.settings, self._main_source
        if old is None:
            is_main = True
        elif self.main_series in job.series:
            is_main = is_loss(candidate) and not is_loss(self.main_series or "")
        elif "trainer" in (new.role, old.role):
            is_main = old.role != "trainer"
        else:  # clocks are compared only between writers that were live together
            is_earlier = new.first_curve_at < old.first_curve_at
            is_main = new.has_company and stream.main_series is not None and is_earlier
        if is_main:
            self.main_series, self._main_source = candidate, new


def _exit_code(streams: list[StreamFacts]) -> int | None:
    """Return a process's exit code, or None if it was killed. A later stream clears a failure."""
    if any(stream.exit_code is None for stream in streams):
        return None
    last = max(streams, key=lambda stream: stream.started)
    for stream in reversed(streams):
        if stream.exit_code and (stream is last or stream.ended >= last.started):
            return stream.exit_code
    return 0


def _is_failed_restart(job: Job, trainer: Job) -> bool:
    """Return whether a job is a restart of the trainer that failed before it logged a scalar."""
    has_failed_early = not job.series and job.exit_code() != 0 and job.settings.role is None
    # A job that died before it had a run may have been added to the run after a later job.
    is_later = job.settings.earlier >= trainer.settings.earlier
    return has_failed_early and is_later and job.name == trainer.name


class Urgency(enum.Enum):
    """How long the choice of a job's run may wait."""

    CAN_WAIT = enum.auto()
    OVERDUE = enum.auto()  # it can wait, but the job's points have already waited for a minute
    NEEDS_RUN = enum.auto()  # the script is waiting for a `Run`
    HAS_ENDED = enum.auto()


class DecisionKind(enum.Enum):
    """What becomes of a job that is compared with a run."""

    CONTINUES = enum.auto()
    # It has not logged the main series yet. Meanwhile the run gets the job's other series.
    ADDS_POINTS = enum.auto()
    UNDECIDED = enum.auto()
    STARTS_OVER = enum.auto()  # rule 6
    CALLS_INIT = enum.auto()  # rule 4
    DIFFERS = enum.auto()  # rule 5

    @property
    def makes_new_run(self) -> bool:
        return self in (DecisionKind.STARTS_OVER, DecisionKind.CALLS_INIT, DecisionKind.DIFFERS)


class Decision(NamedTuple):
    """The result of comparing a job with a folder's runs."""

    kind: DecisionKind
    run: int  # the index of the closest run
    differences: list[str]  # the settings in which the job differs from that run's trainer
    is_tie: bool = False  # another run is as close


def decide_run(
    job: StreamFacts, runs: Sequence[RunJobs], urgency: Urgency, resumes: bool
) -> Decision:
    """Apply rules 3 to 7 to a stream, given at least one run. The runs come oldest first.

    `resumes` says that the user has given `resume`.
    """
    for index, run in enumerate(runs):
        if (same_job := run.job_of(job)) and _is_part_of(job, same_job):
            return Decision(DecisionKind.CONTINUES, index, [])
    restarted = [index for index, run in enumerate(runs) if _is_restart_of(job, run)]
    of_same_process = [index for index, run in enumerate(runs) if run.job_of(job)]
    differences = {
        index: differing_settings(job, runs[index].last_training_job())
        for index in of_same_process or restarted or range(len(runs))
    }
    fewest = min(map(len, differences.values()))
    closest = [index for index, names in differences.items() if len(names) == fewest]
    index = closest[last_trained([runs[index] for index in closest])]
    kind = DecisionKind.CONTINUES  # rule 3
    if not (resumes or restarted or job.settings.role == "evaluator"):
        kind = decide_by_steps(job, runs[index], urgency, differs=bool(differences[index]))
    is_tie = len(closest) > 1 and not of_same_process
    return Decision(kind, index, differences[index], is_tie)


def decide_by_steps(
    job: StreamFacts, run: RunJobs, urgency: Urgency, differs: bool
) -> DecisionKind:
    """Apply rules 4 to 7 to a stream and one run. `differs` says that their settings do."""
    by_settings = DecisionKind.DIFFERS if differs else DecisionKind.CONTINUES  # rule 5
    if job.settings.asked_before_any_step == CALLED_INIT:
        return DecisionKind.CALLS_INIT
    if job.settings.asked_before_any_step == READ_RUN:
        return by_settings
    can_wait = urgency in (Urgency.CAN_WAIT, Urgency.OVERDUE)
    first_step = run.first_main_step()
    if first_step is None:
        must_wait = can_wait and _may_have_rival(job, run)
        return DecisionKind.UNDECIDED if must_wait else DecisionKind.CONTINUES
    if start := job.series.get(run.main_series or ""):
        if run.main_restarts():
            return by_settings
        if _starts_over(start, first_step):
            is_new_run = differs or not job.is_old_format
            return DecisionKind.STARTS_OVER if is_new_run else DecisionKind.CONTINUES
        must_wait = can_wait and start.second is None  # the second step gives the interval
        return DecisionKind.UNDECIDED if must_wait else DecisionKind.CONTINUES

    # The job has not logged the main series: it is an evaluator, or a trainer that is starting.
    if urgency is Urgency.HAS_ENDED or (job.settings.role == "trainer" and job.main_series):
        return DecisionKind.CONTINUES
    known = {name for trainer in run.trainers() for name in trainer.series}
    new_series = [start for name, start in job.series.items() if name not in known]
    if urgency is Urgency.NEEDS_RUN:
        return DecisionKind.ADDS_POINTS if new_series else by_settings
    has_progressed = any(s.second is not None or s.first > first_step for s in new_series)
    is_trainer_live = any(stream.activity.is_open for stream in run.trainer_streams())
    is_evaluator = has_progressed and (is_trainer_live or urgency is Urgency.OVERDUE)
    if is_evaluator or (new_series and run.job_of(job)):
        return DecisionKind.ADDS_POINTS
    return DecisionKind.UNDECIDED


def last_trained(runs: Sequence[RunJobs]) -> int:
    """Return the index of the run whose trainer started last; in a tie, the highest index.

    The start of a trainer without a journal is unknown, and counts as a tie with the latest.
    """
    starts = {}
    for index, run in enumerate(runs):
        trainer = run.last_training_job()
        if trainer and trainer.streams[0].read_config:
            starts[index] = trainer.settings.earlier
    last_start = max(starts.values(), default=0)
    return max(index for index in range(len(runs)) if starts.get(index, last_start) == last_start)


def differing_settings(job: StreamFacts, trainer: Job | None) -> list[str]:
    """Return "name" if the job gives another name, and each shared config key that differs."""
    if trainer is None:
        return []
    previous = trainer.streams[0]
    if previous.read_config is None or job.read_config is None:
        return [NO_SETTINGS]
    old, new = previous.read_config(), job.read_config()
    keys = [key for key in new if key in old and not _is_same(old[key], new[key])]
    return keys if job.settings.name in (None, trainer.name) else ["name", *keys]


def _is_same(old: Any, new: Any) -> bool:
    """Return whether two config values are equal, apart from memory addresses in their text."""
    return old == new or _MEMORY_ADDRESS.sub("", str(old)) == _MEMORY_ADDRESS.sub("", str(new))


def _is_part_of(stream: StreamFacts, job: Job) -> bool:
    """Return whether a stream is another rank of a job, or one of its writers that has reopened.

    A new writer in the same process is neither: its steps decide.
    """
    is_other_rank = all(other.owner != stream.owner for other in job.streams)
    writers = {writer_of_stream(other.key) for other in job.streams}
    return is_other_rank or writer_of_stream(stream.key) in writers


def _is_restart_of(job: StreamFacts, run: RunJobs) -> bool:
    """Return whether Slurm or torchrun has restarted a job whose earlier attempt is in this run."""
    streams = (stream for other in run.jobs for stream in other.streams)
    return job.settings.is_restart and any(
        job.settings.scheduler_job in (None, stream.settings.scheduler_job) or stream.is_old_format
        for stream in streams
    )


def _may_have_rival(job: StreamFacts, run: RunJobs) -> bool:
    """Return whether another live writer may yet make one of the job's series the main series."""
    for other in run.trainers():
        if any(stream.activity.is_open for stream in other.streams):
            has_logged_enough = job.main_series or (job.series and other is run.job_of(job))
            if not (has_logged_enough and other.series.isdisjoint(job.series)):
                return True
    return False


def _starts_over(start: SeriesStart, first_step: int) -> bool:
    """Return whether a series begins at the run's first step or earlier, or one interval from 0."""
    interval = 0 if start.second is None else start.second - start.first
    return start.first <= first_step or (interval > 0 and start.first <= interval)


class Divergence(NamedTuple):
    """Series of one stream that have stopped being finite together, the earliest first."""

    stream: StreamFacts
    series: dict[str, NonFiniteStreak]


def expected_to_log(jobs: RunJobs) -> list[StreamFacts]:
    """Return the open streams of the trainer, and of starting jobs that may become the trainer."""
    starting = [job for job in jobs.jobs if not job.series and job.settings.role is None]
    streams = [s for job in dict.fromkeys([*jobs.trainers(), *starting]) for s in job.streams]
    return [s for s in streams if s.activity.is_open and not s.settings.is_interactive]


def is_past_start(stream: StreamFacts) -> bool:
    """Return whether a series has two steps. The first may take hours, for example to compile."""
    return any(start.second is not None for start in stream.series.values())


def idle_limit(jobs: RunJobs, stream: StreamFacts) -> float:
    """Return the seconds without a loss after which a stream's trainer has stalled."""
    longest_pause = max((s.activity.longest_pause for s in jobs.trainer_streams()), default=0)
    return stream.settings.max_idle or max(MIN_IDLE_SECONDS, _PAUSE_FACTOR * longest_pause)


def others_logged_at(jobs: RunJobs, stream: StreamFacts) -> float:
    """Return when the trainer's other ranks last logged. While one logs, none has stalled."""
    others = [s for s in expected_to_log(jobs) if s.process != stream.process]
    return max((other.activity.logged_at or 0 for other in others), default=0)


def find_divergences(jobs: RunJobs) -> Iterator[Divergence]:
    """Yield the diverged losses of the trainer's last attempt; without a loss, the main series."""
    attempts = [job for job in jobs.trainers() if job.series]
    if not attempts:
        return
    earlier = [stream for job in attempts[:-1] for stream in job.streams]
    has_loss = any(map(is_loss, attempts[-1].series))
    for stream in attempts[-1].streams:
        by_step = sorted(stream.not_finite.items(), key=lambda item: item[1].first_step)
        streaks = {n: s for n, s in by_step if (is_loss(n) if has_loss else n == jobs.main_series)}
        while name := next((n for n, s in streaks.items() if _has_diverged(n, s, earlier)), None):
            first = streaks[name]
            together = {name: first} | {
                other: streak
                for other, streak in streaks.items()
                if streak.first_step >= first.first_step
                and (streak.last_finite_step or 0) < first.fifth_step
            }
            streaks = {other: s for other, s in streaks.items() if other not in together}
            yield Divergence(stream, together)


def _has_diverged(name: str, streak: NonFiniteStreak, earlier: list[StreamFacts]) -> bool:
    """Return whether a streak is long enough. A series that was never finite gets more time."""
    was_finite = streak.last_finite_step is not None or any(_was_finite(s, name) for s in earlier)
    enough = series.DIVERGED_POINTS if was_finite else series.DIVERGED_POINTS_FROM_START
    return streak.points >= enough


def _was_finite(stream: StreamFacts, name: str) -> bool:
    """Return whether a series is known to have had a finite value, which needs a journal."""
    if streak := stream.not_finite.get(name):
        return streak.last_finite_step is not None
    return name in stream.series and stream.process is not None


class Alert(NamedTuple):
    """An alert for W&B, which accepts 64 characters of a title and 4,096 of a text."""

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
    step = min(streak.first_step for streak in found.series.values())
    text = f"training has diverged: from step {step} on, no point is finite in {names}"
    return Alert(f"Training has diverged at step {step}", text, "ERROR")


class StallRecord(NamedTuple):
    """The latest stall alert about a process, stored beside its journal for the leader to send."""

    number: int  # odd for a stall, and even for its end
    title: str
    text: str
    level: str


def write_stall(journal: Path, stall: StallRecord, machine: Machine) -> None:
    """Store a stall alert beside a journal. Raises OSError."""
    state_file.write({journal.with_suffix(".stall"): formats.encode(stall)}, machine)


def read_stall(journal: Path) -> StallRecord | None:
    with contextlib.suppress(OSError, *formats.DECODE_ERRORS):
        return formats.decode(state_file.read(journal.with_suffix(".stall")) or b"", StallRecord)
    return None
