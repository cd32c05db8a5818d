"""Finds what a live restart of the trainer has changed, of which its user is to hear."""

from typing import NamedTuple

from tbshim._runs.verdict import differences
from tbshim._settings.config import START_POINT_SETTINGS
from tbshim._upload.read.run_streams import RunStreams


class Restart(NamedTuple):
    """How the trainer's last attempt differs from the one before it."""

    key: str  # of its first stream
    went_back_to: int | None  # the step, if it has taken the main series back
    changes: list[str]  # to the run's name and settings, in words


def live_restart(streams: RunStreams) -> Restart | None:
    """Return None unless the trainer's last attempt is live, has curves, and is not its first."""
    journals = streams.journals()
    jobs = streams.jobs()
    main = jobs.main_series or ""
    attempts = [job for job in jobs.trainers() if main in job.series]
    if len(attempts) < 2:
        return None
    before, last = attempts[-2:]
    live = [journals[s.key] for s in last.streams if s.key in journals]
    live = [s for s in live if (not s.own.stream.is_private if s.own else s.has_writer)]
    if not live:
        return None
    first_step = min(s.series[main].first for s in last.streams if main in s.series)
    reached = [
        s.activity.last_step
        for s in before.streams
        if s.main_series in (None, main) and not s.activity.is_open
    ]
    has_gone_back = any(step is not None and first_step < step for step in reached)
    # After a rewind, W&B itself drops the old branch.
    if jobs.main_restarts() or live[0].spec.settings.given(START_POINT_SETTINGS):
        has_gone_back = False
    new, old = last.streams[0], before.streams[0]
    changes = []
    if new.name not in (None, before.name) and before.name:
        changes.append(f"its name from {before.name!r} to {new.name!r}")
    if new.read_settings and old.read_settings:
        was, now = old.read_settings(), new.read_settings()
        names = [name for name in differences(new, before) if name in was.keys() & now.keys()]
        changes += [f"{name} from {was[name]!r:.40} to {now[name]!r:.40}" for name in names]
    return Restart(new.key, first_step if has_gone_back else None, changes)
