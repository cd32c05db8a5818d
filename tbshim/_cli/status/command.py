"""`tbshim status`: says how each run below a folder stands. It writes nothing."""

import dataclasses
import json
import os
import tempfile
import time
from argparse import Namespace
from operator import itemgetter
from typing import Any

from tbshim._base.reporter import SilentReporter
from tbshim._base.threads.worker import Flag
from tbshim._cli import interrupts, output
from tbshim._cli.counted_server import CountedServer
from tbshim._cli.progress import RateLimitNotice
from tbshim._cli.selection import Selection
from tbshim._cli.status.run_status import DEFAULT_MAX_LAG, RunStatus, statuses_in
from tbshim._cli.status.status_table import print_advice, print_statuses
from tbshim._cli.survey import FOLDER_ERRORS, survey_all
from tbshim._folder import leases
from tbshim._folder.storage.locations import open_folder
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._settings.config import WandBConfig
from tbshim._upload.protocols import RunUnreadable, Server, UploadStopped


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    interrupts.exit_on_signals()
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
            problems.append(selection.describe_nothing_in(options.logdirs))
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
        output.complain(problem)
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
