"""Prints what `tbshim status` has found, for a reader."""

import os
import shlex
import time
from collections import Counter

from tbshim._cli import output
from tbshim._cli.status.run_status import RunStatus
from tbshim._settings.variables import describe_duration

_WIDTH = 100
_HEADER = ("state", "health", "step", "idle", "points", "missing")
_GAP = 2


def print_statuses(statuses: list[RunStatus]) -> None:
    """Print the table, and below it what does not fit there."""
    rows: list[tuple[object, ...]] = [_HEADER, *map(_cells, statuses)]
    columns = zip(*rows, strict=True)
    used = sum(_GAP + max(len(output.printable(cell)) for cell in column) for column in columns)
    folders = ["folder", *_short_folders([status.folder for status in statuses])]
    names = ["name", *_distinct_names(statuses)]
    room = _WIDTH - used - _GAP
    name_width = min(max(map(len, names)), max(room // 2, room - max(map(len, folders))))
    output.print_table(
        [
            (_cut_start(folder, room - name_width), _cut_middle(name, name_width), *row)
            for folder, name, row in zip(folders, names, rows, strict=True)
        ]
    )
    for status in statuses:
        for line in _remarks(status, is_only_run=len(statuses) == 1):
            print(output.printable(line))


def print_advice(statuses: list[RunStatus], arguments: list[str]) -> None:
    """Say how to get the missing points to W&B. `arguments` name the folders."""
    lacking = [status for status in statuses if status.missing or status.unsent_parts]
    if not lacking:
        return
    command = ["tbshim", "sync", *arguments]
    if any(status.needs_verify for status in lacking):
        command.insert(2, "--verify")
    when = "To send them"
    if all(status.state == "live" for status in lacking):
        when = "If any are missing once the job has ended"
    print(f"{when}, run: {output.printable(shlex.join(command))}")


def _cells(status: RunStatus) -> tuple[object, ...]:
    step, logged_at = status.trainer.step, status.trainer.logged_at
    idle = "-" if logged_at is None else describe_duration(max(0, time.time() - logged_at))
    counts = (status.points, status.missing)
    health = "-" if status.health == "ok" and status.trainer.has_failed else status.health
    return (status.state, health, "-" if step is None else step, idle, *counts)


def _remarks(status: RunStatus, is_only_run: bool) -> list[str]:
    folder = status.folder
    lines = []
    if status.trainer.reason:
        lines.append(f"The job of {folder} failed: {status.trainer.reason}")
    if status.health == "stalled":
        lines.append(f"The trainer of {folder} is alive, but has stopped logging.")
    if status.state == "live" and status.missing:
        behind = f"W&B is {describe_duration(status.lag)} behind {folder}"
        lines.append(f"{behind}. To allow that, pass a longer --max-lag.")
    if is_only_run and status.in_flight:
        lines.append(f"{status.in_flight:,} points are on their way to W&B.")
    confirmed = status.confirmation.fields()
    if is_only_run and (status.url or status.id):
        lines.append(f"Run: {status.url or status.id}")
    if is_only_run and None not in (confirmed["confirmed_step"], confirmed["confirmed_age"]):
        age = describe_duration(confirmed["confirmed_age"])
        lines.append(f"W&B last confirmed a row {age} ago, of step {confirmed['confirmed_step']}.")
    if is_only_run and status.trainer.diverged:
        lines.append(f"Not finite: {_cut_middle(', '.join(status.trainer.diverged), 80)}")
    if is_only_run and status.thinned:
        lines.append(f"{status.thinned:,} more points are left out of W&B by thinning.")
    if status.refused:
        lines.append(f"W&B has refused {status.refused:,} points of {folder}.")
    if status.left_out:
        lines.append(
            f"{status.left_out:,} values of {folder} are past W&B's limits, or wandb could not"
            " encode them. They are left out."
        )
    lines += [f"Left out of W&B from {folder}, {kind.describe()}" for kind in status.not_for_wandb]
    lines += [f"wandb's offline part {path} has yet to be sent." for path in status.unsent_parts]
    lines += status.part_problems
    if error := status.confirmation.last_error:
        lines.append(f"Last error for {folder}: {error}")
    return lines


def _distinct_names(statuses: list[RunStatus]) -> list[str]:
    """Experiments of one folder that have the same name get their ids added."""
    counts = Counter((status.folder, status.name) for status in statuses)
    names = []
    for status in statuses:
        needs_id = status.id and counts[status.folder, status.name] > 1
        names.append(output.printable(f"{status.name} ({status.id})" if needs_id else status.name))
    return names


def _short_folders(folders: list[str]) -> list[str]:
    """Return paths from the working folder, for those that are below it."""
    here = os.path.join(os.getcwd(), "")
    return [output.printable(folder.removeprefix(here)) for folder in folders]


def _cut_start(text: str, width: int) -> str:
    return text if len(text) <= width else f"...{text[len(text) - width + 3 :]}"


def _cut_middle(text: str, width: int) -> str:
    """The names of a sweep's runs may differ at either end."""
    if len(text) <= width:
        return text
    start = (width - 3) // 2
    return text[:start] + _cut_start(text[start:], width - start)
