"""The words of tbshim's own alerts. Each is also a line in the job's output."""

from typing import NamedTuple

from tbshim._base.reporter import first_few
from tbshim._runs.alert_rules import Diverged
from tbshim._settings.variables import describe_duration

_MAX_SERIES_NAMED = 10


class Alert(NamedTuple):
    """W&B takes 64 characters of a title, and 4,096 of a text."""

    title: str
    text: str
    level: str


def stalled(idle: float, step: int | None, host: str) -> Alert:
    text = (
        f"the trainer has stalled: it is alive on {host}, and has logged no loss for"
        f" {describe_duration(idle)}, since step {step}"
    )
    return Alert("The trainer has stalled", text, "ERROR")


def logs_again(idle: float, step: int | None, host: str) -> Alert:
    text = f"the trainer logs again on {host}, at step {step}, after {describe_duration(idle)}"
    return Alert("The trainer logs again", text, "INFO")


def diverged(found: Diverged) -> Alert:
    names = first_few([f"{name!r:.200}" for name in found.series], _MAX_SERIES_NAMED)
    step = min(run.first_step for run in found.series.values())
    text = f"training has diverged: from step {step} on, no point is finite in {names}"
    return Alert(f"Training has diverged at step {step}", text, "ERROR")
