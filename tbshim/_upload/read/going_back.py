"""Notices that a live trainer has gone back to an earlier step."""

from tbshim._runs.jobs import Job
from tbshim._settings.config import START_POINT_SETTINGS
from tbshim._upload.read.run_streams import RunStreams


def step_gone_back_to(streams: RunStreams) -> int | None:
    """Return the step to which the trainer's last attempt has gone back, if that one is live.

    An evaluator may take checkpoints in any order.
    """
    journals = streams.journals()
    jobs = streams.jobs()
    *earlier, last = jobs.trainers() or [Job()]
    live = [journals[s.key] for s in last.streams if s.key in journals]
    live = [s for s in live if (not s.own.stream.is_private if s.own else s.has_writer)]
    if not live or live[0].spec.settings.given(START_POINT_SETTINGS):
        return None  # in the latter case, W&B itself drops the old branch
    main = jobs.main_series()
    before = [journals[s.key] for job in earlier for s in job.streams if s.key in journals]
    reached = [s.index.last_step for s in before if not (s.has_writer or s.index.last_step is None)]
    first_steps = [s.series[name].first for s in last.streams for name in main.keys() & s.series]
    if reached and first_steps and min(first_steps) < (reached[-1] or 0):
        return min(first_steps)
    steps = [step for s in live if (step := s.spec.settings.went_back_to) is not None]
    return min(steps, default=None)
