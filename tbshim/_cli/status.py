"""`tbshim status`: prints how each run below some folders is doing. It changes no folder."""

import dataclasses
import json
import os
import shlex
import tempfile
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from tbshim._base.reporter import SilentReporter, join_limited
from tbshim._base.threads import Flag
from tbshim._cli import output
from tbshim._cli.run_status import MAX_LAG, RunStatus, statuses_in
from tbshim._cli.run_upload import ServerWithProgress
from tbshim._cli.survey import FOLDER_ERRORS, Selection, survey_all
from tbshim._folder import leases
from tbshim._folder.log_folder import open_folder
from tbshim._settings.config import WandBConfig
from tbshim._settings.variables import describe_duration

_TABLE_WIDTH = 100
_COLUMN_GAP = 2
_MAX_SERIES_NAMED = 20  # `--json` has them all
_JSON_FIELDS = ("folder", "id", "url", "name", "state", "health")
_JSON_COUNTS = ("points", "missing", "in_flight", "refused", "thinned")


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    output.exit_on_signals()
    selection = dataclasses.replace(Selection.from_options(options), keeps_live=True)
    problems: list[str] = []
    statuses: list[RunStatus] = []
    max_lag = next(t for t in (options.max_lag, options.max_idle, MAX_LAG) if t is not None)
    with tempfile.TemporaryDirectory(prefix="tbshim-status-") as scratch:
        server = _open_server(config, scratch) if options.verify else None
        if not all(open_folder(logdir).url.startswith("file://") for logdir in options.logdirs):
            os.environ["XDG_STATE_HOME"] = scratch  # a new mirror has only what the store has
        roots = [open_folder(logdir) for logdir in options.logdirs]
        folders = survey_all(roots, selection, with_live_streams=True)
        # It is no problem if all runs are older than `--since`.
        if not (folders or survey_all(roots, dataclasses.replace(selection, since=None))):
            problems.append(selection.no_runs_message(options.logdirs))
        for folder in folders:  # so that the leases of all dead nodes expire at the same time
            leases.states_in(folder.logs)
        for folder in folders:
            try:
                statuses += statuses_in(folder, server, problems.append, max_lag)
            except FOLDER_ERRORS as error:
                problems.append(f"{folder.logs}: {error}")
    if server:
        server.progress.close()

    # A folder that passes `--since` may also hold older experiments.
    statuses = [s for s in statuses if s.state == "live" or s.written_at >= (selection.since or 0)]
    # A process with several writers has not stalled while any of them logs.
    activity = (item for status in statuses for item in status.trainer.active_at.items())
    latest_activity = dict(sorted(activity, key=itemgetter(1)))
    for status in statuses:
        status.health = status.trainer.health(latest_activity, options.max_idle)
    statuses = [s for s in statuses if not options.state or s.state in options.state]
    statuses.sort(key=_urgency)

    if options.json:
        print(json.dumps({"runs": [_as_json(status) for status in statuses]}))
    elif statuses:
        _print_table(statuses)
        for status in statuses:
            for remark in _remarks(status, is_only_run=len(statuses) == 1):
                print(output.printable(remark))
        _print_sync_command(statuses, [*options.logdirs, *selection.as_flags()])
        if server and not problems and all(_is_uploaded(s) and not s.in_flight for s in statuses):
            gaps = (s.left_out or s.thinned or s.not_for_wandb or s.part_problems for s in statuses)
            points = "every other point" if any(gaps) else "every point"
            print(f"Checked against the server: W&B has {points}.")
    for problem in dict.fromkeys(problems):
        output.print_error(problem)
    is_unhealthy = options.max_idle is not None and not all(map(_is_healthy, statuses))
    return int(bool(problems) or is_unhealthy or not all(map(_is_uploaded, statuses)))


def _open_server(config: WandBConfig, scratch: str) -> ServerWithProgress:
    from tbshim._wandb.options import options_for
    from tbshim._wandb.server import WandbServer

    os.environ.update(WANDB_CACHE_DIR=scratch, WANDB_SILENT="true", WANDB_MODE="online")
    wait = output.RateLimitNotice(Flag()).wait
    return ServerWithProgress(WandbServer(options_for(config, SilentReporter()), wait=wait))


def _is_healthy(status: RunStatus) -> bool:
    return status.health == "ok" and not status.trainer.failure


def _is_uploaded(status: RunStatus) -> bool:
    return not (status.missing or status.refused or status.unsent_parts)


def _urgency(status: RunStatus) -> tuple[bool, ...]:
    """Return a sort key that puts problems first, and among them the jobs that hold GPUs."""
    is_fine = _is_healthy(status) and _is_uploaded(status)
    return _is_healthy(status), is_fine, status.state != "live", status.health == "ok"


def _as_json(status: RunStatus) -> dict[str, Any]:
    lists = {"left_out": sorted(set().union(*status.not_for_wandb.values()))}
    lists |= {"unsent_parts": status.unsent_parts, "part_problems": status.part_problems}
    return {
        **{name: getattr(status, name) for name in (*_JSON_FIELDS, *_JSON_COUNTS)},
        "lag": round(status.lag, 1),
        "step": status.trainer.step,
        "idle": status.trainer.idle_seconds(),
        "reason": status.trainer.failure,
        **status.confirmation.fields(),
        **{name: items for name, items in lists.items() if items},
    }


def _print_table(statuses: list[RunStatus]) -> None:
    """Print a row for each run. Folders and names are shortened to fit the table's width."""
    working_folder = os.path.join(os.getcwd(), "")
    name_counts = Counter((status.folder, status.name) for status in statuses)
    folders, names = ["folder"], ["name"]
    rows: list[tuple[object, ...]] = [("state", "health", "step", "idle", "points", "missing")]
    for status in statuses:
        folders.append(output.printable(status.folder.removeprefix(working_folder)))
        needs_id = status.id and name_counts[status.folder, status.name] > 1
        names.append(output.printable(f"{status.name} ({status.id})" if needs_id else status.name))
        health = "-" if status.health == "ok" and status.trainer.failure else status.health
        step = "-" if status.trainer.step is None else status.trainer.step
        seconds = status.trainer.idle_seconds()
        idle = "-" if seconds is None else describe_duration(seconds)
        rows.append((status.state, health, step, idle, status.points, status.missing))
    widths = [max(map(len, map(output.printable, column))) for column in zip(*rows, strict=True)]
    room = _TABLE_WIDTH - sum(widths) - _COLUMN_GAP * (len(widths) + 1)
    name_width = min(max(map(len, names)), max(room // 2, room - max(map(len, folders))))
    folders = [_cut_start(folder, room - name_width) for folder in folders]
    names = [_cut_middle(name, name_width) for name in names]
    output.print_table([(f, n, *row) for f, n, row in zip(folders, names, rows, strict=True)])


def _remarks(status: RunStatus, is_only_run: bool) -> Iterator[str]:
    """Yield what the table cannot show of a run. Some details are only for a single run."""
    folder = status.folder
    if status.trainer.failure:
        yield f"The job of {folder} failed: {status.trainer.failure}"
    if status.health == "stalled":
        yield f"The trainer of {folder} is alive, but has stopped logging."
    if status.state == "live" and status.missing:
        lag = describe_duration(status.lag)
        yield f"W&B is {lag} behind {folder}. To allow that, pass a longer --max-lag."
    if is_only_run:
        if status.in_flight:
            yield f"{status.in_flight:,} points are on their way to W&B."
        if status.url or status.id:
            yield f"Run: {status.url or status.id}"
        step, age = itemgetter("confirmed_step", "confirmed_age")(status.confirmation.fields())
        if step is not None and age is not None:
            yield f"W&B last confirmed a row {describe_duration(age)} ago, of step {step}."
        if status.trainer.diverged:
            yield f"Not finite: {_cut_middle(', '.join(status.trainer.diverged), 80)}"
        if status.thinned:
            yield f"{status.thinned:,} more points are left out of W&B by thinning."
    if status.refused:
        yield f"W&B has refused {status.refused:,} points of {folder}."
    if status.left_out:
        yield (
            f"{status.left_out:,} values of {folder} are past W&B's limits, or wandb could not"
            " encode them. They are left out."
        )
    for reason, series in status.not_for_wandb.items():
        names = join_limited(list(map(repr, series)), _MAX_SERIES_NAMED)
        hint = " (see --json)" if len(series) > _MAX_SERIES_NAMED else ""
        yield f"Left out of W&B from {folder}, {reason}" + (names and f": {names}{hint}")
    yield from (f"wandb's offline run {path} has yet to be sent." for path in status.unsent_parts)
    yield from status.part_problems
    if status.confirmation.last_error:
        yield f"Last error for {folder}: {status.confirmation.last_error}"


def _print_sync_command(statuses: list[RunStatus], arguments: list[str]) -> None:
    """Print the command that uploads the missing points, if there are any."""
    if incomplete := [status for status in statuses if status.missing or status.unsent_parts]:
        verify = ["--verify"] if any(status.needs_verify for status in incomplete) else []
        command = shlex.join(["tbshim", "sync", *verify, *arguments])
        are_all_live = all(status.state == "live" for status in incomplete)
        when = "If any are missing once the job has ended" if are_all_live else "To send them"
        print(f"{when}, run: {output.printable(command)}")


def _cut_start(text: str, width: int) -> str:
    return text if len(text) <= width else f"...{text[len(text) - width + 3 :]}"


def _cut_middle(text: str, width: int) -> str:
    """Shorten a text in its middle, since the names in a sweep may differ at either end."""
    start = max(0, width - 3) // 2
    return text[:start] + _cut_start(text[start:], width - start)
