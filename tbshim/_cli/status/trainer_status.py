"""Works out how a run's trainer is doing, for `tbshim status`."""

import contextlib
import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field

from tbshim._runs import alert_rules
from tbshim._runs.jobs import RunJobs
from tbshim._upload.read.bare_files import BareFiles
from tbshim._upload.read.run_streams import RunStreams
from tbshim._upload.read.sampling import end_of_file


@dataclass
class TrainerStatus:
    """Its times are by the trainer's clock."""

    step: int | None = None
    logged_at: float | None = None
    diverged: list[str] = field(default_factory=list)  # the series
    has_failed: bool = False  # or was killed, and no restart has begun
    reason: str | None = None  # why it has failed
    # By process: when it last logged to this run, or began to. Only those that are expected to.
    heard_at: dict[str | None, float] = field(default_factory=dict)
    idle_limit: float = math.inf

    def health(
        self, now: float, elsewhere: Mapping[str | None, float], max_idle: float | None
    ) -> str:
        """`elsewhere` says when each process last logged to any run."""
        heard = [max(time, elsewhere.get(process, 0)) for process, time in self.heard_at.items()]
        if heard and now - max(heard) >= (self.idle_limit if max_idle is None else max_idle):
            return "stalled"
        return "diverged" if self.diverged else "ok"


def trainer_status(streams: RunStreams) -> TrainerStatus:
    status = _by_journals(streams.jobs()) if streams.journals() else TrainerStatus()
    status.has_failed = streams.exit_code() != 0 and not status.heard_at
    if status.has_failed:
        status.reason = _reason_for_failure(streams)
    if status.logged_at is None:
        for stream in streams.of_trainer():
            if isinstance(stream, BareFiles):
                _add_bare_files(status, stream, streams)
    return status


def _reason_for_failure(streams: RunStreams) -> str:
    """Return the last line of the trainer's exception, or else how its process has ended."""
    exit_code = streams.exit_code()
    if exit_code is None:
        return "killed by a signal, or its machine was lost"
    journals = streams.journals()
    for attempt in streams.jobs().trainers()[-1:]:
        for stream in attempt.streams:
            if stream.key in journals and (error := journals[stream.key].spec.settings.error):
                return error
    with contextlib.suppress(ValueError):  # by convention, 128 plus the number of a signal
        return f"exit code {exit_code} ({signal.Signals(exit_code - 128).name})"
    return f"exit code {exit_code}"


def _by_journals(jobs: RunJobs) -> TrainerStatus:
    status = TrainerStatus(
        diverged=[name for bad in alert_rules.diverged(jobs) for name in bad.series]
    )
    for job in jobs.trainers():
        activities = [stream.activity for stream in job.streams]
        steps = [activity.last_step for activity in activities if activity.last_step is not None]
        times = [activity.logged_at for activity in activities if activity.logged_at is not None]
        status.step = max(steps, default=status.step)
        status.logged_at = max(times, default=status.logged_at)
    for stream in alert_rules.expected_to_log(jobs):
        heard_at = stream.activity.logged_at or stream.started
        status.heard_at[stream.process] = max(heard_at, status.heard_at.get(stream.process, 0))
        if alert_rules.is_past_start(stream):
            status.idle_limit = min(status.idle_limit, alert_rules.idle_limit(jobs, stream))
    return status


def _add_bare_files(status: TrainerStatus, files: BareFiles, streams: RunStreams) -> None:
    """Nothing says whether their writer is alive, so it is never taken for stalled."""
    mapping = streams.tag_mapping(files, in_pass=0)
    with contextlib.suppress(OSError):
        for path in sorted(files.paths.values(), key=lambda path: -path.stat().st_mtime):
            status.logged_at = status.logged_at or path.stat().st_mtime
            status.step, status.diverged = end_of_file(path, mapping.counts_iterations)
            if status.step is not None:
                return
