"""`tbshim status`: shows how each run below a folder is doing. It writes nothing."""

import dataclasses
import json
import os
import shlex
import tempfile
import time
from argparse import Namespace
from collections import Counter
from operator import itemgetter
from typing import Any

from tbshim._base.reporter import SilentReporter
from tbshim._base.threads import Flag
from tbshim._cli import output
from tbshim._cli.output import RateLimitNotice
from tbshim._cli.run_status import DEFAULT_MAX_LAG, RunStatus, statuses_in
from tbshim._cli.run_upload import CountedServer
from tbshim._cli.survey import FOLDER_ERRORS, Selection, survey_all
from tbshim._folder import leases
from tbshim._folder.log_folder import LogFolder, open_folder
from tbshim._runs.protocols import RunUnreadable, Server, UploadStopped
from tbshim._settings.config import WandBConfig
from tbshim._settings.variables import describe_duration

# Prints what `tbshim status` has found, for a reader.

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


# `tbshim status`: says how each run below a folder stands. It writes nothing.


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    output.exit_on_signals()
    selection = dataclasses.replace(Selection.from_options(options), keeps_live=True)
    problems: list[str] = []
    max_lag = next(t for t in (options.max_lag, options.max_idle, DEFAULT_MAX_LAG) if t is not None)
    with tempfile.TemporaryDirectory(prefix="tbshim-status-") as scratch:
        server = CountedServer(_open_server(config, scratch)) if options.verify else None
        if not all(open_folder(logdir).url.startswith("file://") for logdir in options.logdirs):
            os.environ["XDG_STATE_HOME"] = scratch  # a new mirror shows only what the store holds
        roots = [open_folder(logdir) for logdir in options.logdirs]
        for root in roots:
            root.download()
        folders = survey_all(roots, selection, with_live_streams=True)
        if not folders and not _has_older_runs(roots, selection):
            problems.append(selection.no_runs_message(options.logdirs))
        for folder in folders:  # so that all dead nodes' leases are watched at the same time
            leases.states_in(folder.folder)
        statuses: list[RunStatus] = []
        for folder in folders:
            try:
                statuses += statuses_in(folder, server, problems.append, max_lag)
            except (*FOLDER_ERRORS, RunUnreadable) as error:
                problems.append(f"{folder.folder}: {error}")
    if server:
        server.progress.close()
    # A folder that is still in use may hold earlier experiments.
    since = selection.since or 0
    statuses = [s for s in statuses if s.state == "live" or s.written_at >= since]
    _judge_health(statuses, options.max_idle)
    statuses = [s for s in statuses if not options.state or s.state in options.state]
    statuses.sort(key=_rank_of_problem)
    if options.json:
        print(json.dumps({"runs": [_as_json(status) for status in statuses]}))
    elif statuses:
        print_statuses(statuses)
        print_advice(statuses, [*options.logdirs, *selection.as_flags()])
        if server and not problems and all(_is_uploaded(s) and not s.in_flight for s in statuses):
            other = " other" if any(map(_has_left_out_points, statuses)) else ""
            print(f"Checked against the server: W&B has every{other} point.")
    for problem in dict.fromkeys(problems):
        output.print_error(problem)
    is_unwell = options.max_idle is not None and not all(map(_is_well, statuses))
    return int(bool(problems) or is_unwell or not all(map(_is_uploaded, statuses)))


def _has_older_runs(roots: list[LogFolder], selection: Selection) -> bool:
    """That nothing has been written lately is no problem, unlike a folder without any run."""
    if selection.since is None:
        return False
    return bool(survey_all(roots, dataclasses.replace(selection, since=None)))


def _judge_health(statuses: list[RunStatus], max_idle: float | None) -> None:
    """A process with several writers has not stalled while any of them logs."""
    heard = sorted((p for s in statuses for p in s.trainer.heard_at.items()), key=itemgetter(1))
    latest_by_process, now = dict(heard), time.time()
    for status in statuses:
        status.health = status.trainer.health(now, latest_by_process, max_idle)


def _is_well(status: RunStatus) -> bool:
    return status.health == "ok" and not status.trainer.has_failed


def _rank_of_problem(status: RunStatus) -> tuple[bool, ...]:
    """The lower, the sooner someone should look. A job that holds GPUs comes first."""
    is_well = _is_well(status)
    needs_look = not _is_uploaded(status)
    return is_well, is_well and not needs_look, status.state != "live", status.health == "ok"


def _is_uploaded(status: RunStatus) -> bool:
    return not (status.missing or status.refused or status.unsent_parts)


def _has_left_out_points(status: RunStatus) -> bool:
    return bool(status.left_out or status.thinned or status.not_for_wandb or status.part_problems)


def _open_server(config: WandBConfig, scratch: str) -> Server:
    from tbshim._wandb.options import options_for
    from tbshim._wandb.server import WandbServer

    os.environ.update(WANDB_CACHE_DIR=scratch, WANDB_SILENT="true", WANDB_MODE="online")
    try:
        return WandbServer(options_for(config, SilentReporter()), wait=RateLimitNotice(Flag()).wait)
    except UploadStopped as error:
        raise output.CommandFailed(error) from error


def _as_json(status: RunStatus) -> dict[str, Any]:
    logged_at = status.trainer.logged_at
    return {
        "folder": status.folder,
        "id": status.id,
        "url": status.url,
        "state": status.state,
        "points": status.points,
        "missing": status.missing,
        "in_flight": status.in_flight,
        "refused": status.refused,
        "lag": round(status.lag, 1),
        "name": status.name,
        "step": status.trainer.step,
        "idle": None if logged_at is None else round(max(0, time.time() - logged_at), 1),
        "health": status.health,
        "reason": status.trainer.reason,
        "thinned": status.thinned,
        **status.confirmation.fields(),
        **_left_out_as_json(status),
    }


def _left_out_as_json(status: RunStatus) -> dict[str, list[str]]:
    """A field is there only if it names something."""
    fields = {
        "left_out": sorted({name for kind in status.not_for_wandb for name in kind.series}),
        "unsent_parts": status.unsent_parts,
        "part_problems": status.part_problems,
    }
    return {name: names for name, names in fields.items() if names}
