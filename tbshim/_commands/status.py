"""`tbshim status`: says how each run below a folder stands. It writes nothing."""

import json
import os
import shlex
import tempfile
from argparse import Namespace
from typing import Any

from tbshim._base.config import WandBConfig
from tbshim._base.reporter import SilentReporter
from tbshim._commands import interrupts, output
from tbshim._commands.counted_server import CountedServer
from tbshim._commands.run_status import RunStatus, statuses_in
from tbshim._commands.selection import Selection
from tbshim._commands.survey import FOLDER_ERRORS, survey_all
from tbshim._folder import leases
from tbshim._folder.locations import open_folder
from tbshim._upload.client import RunUnreadable, Server, UploadStopped


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    interrupts.exit_on_signals()
    selection = Selection.from_options(options)
    problems: list[str] = []
    with tempfile.TemporaryDirectory(prefix="tbshim-status-") as scratch:
        server = None
        if options.verify:
            server = CountedServer(_open_server(config, scratch))
        if not all(open_folder(logdir).url.startswith("file://") for logdir in options.logdirs):
            os.environ["XDG_STATE_HOME"] = scratch  # a new mirror shows only what the store holds
        roots = [open_folder(logdir) for logdir in options.logdirs]
        for root in roots:
            root.download()
        folders = survey_all(roots, selection, with_live_streams=True)
        for folder in folders:  # so that all dead nodes' leases are watched at the same time
            leases.states_in(folder.folder)
        statuses: list[RunStatus] = []
        for folder in folders:
            try:
                statuses += statuses_in(folder, server, problems.append)
            except (*FOLDER_ERRORS, RunUnreadable) as error:
                problems.append(f"{folder.folder}: {error}")
    if server:
        server.progress.close()
    if options.json:
        print(json.dumps({"runs": [_as_json(status) for status in statuses]}))
    elif statuses:
        _print_table(statuses)
        _print_advice(statuses, [*options.logdirs, *selection.as_flags()])
        if server and not problems and all(_is_fine(s, max_lag=None) for s in statuses):
            other = " other" if any(map(_has_left_out_points, statuses)) else ""
            print(f"Checked against the server: W&B has every{other} point.")
    if not folders:
        problems.append(selection.describe_nothing_in(options.logdirs))
    for problem in dict.fromkeys(problems):
        output.complain(problem)
    return int(bool(problems) or not all(_is_fine(s, options.max_lag) for s in statuses))


def _is_fine(status: RunStatus, max_lag: float | None) -> bool:
    if max_lag is not None and status.state == "live":
        return status.lag <= max_lag
    return not (status.missing or status.refused or status.unsent_parts)


def _has_left_out_points(status: RunStatus) -> bool:
    return bool(status.left_out or status.not_for_wandb or status.part_problems)


def _open_server(config: WandBConfig, scratch: str) -> Server:
    from tbshim._wandb.options import options_for
    from tbshim._wandb.server import WandbServer

    os.environ.update(WANDB_CACHE_DIR=scratch, WANDB_SILENT="true", WANDB_MODE="online")
    try:
        return WandbServer(options_for(config, SilentReporter()))
    except UploadStopped as error:
        raise output.CommandFailed(error) from error


def _as_json(status: RunStatus) -> dict[str, Any]:
    return {
        "folder": status.folder,
        "id": status.id,
        "url": status.url,
        "state": status.state,
        "points": status.points,
        "missing": status.missing,
        "refused": status.refused,
        "lag": round(status.lag, 1),
        **status.health.fields(),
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


def _print_table(statuses: list[RunStatus]) -> None:
    rows: list[tuple[object, ...]] = [
        ("folder", "state", "points", "missing", "refused", "confirmed", "run")
    ]
    for status in statuses:
        counts = (status.points, status.missing, status.refused)
        run = status.url or status.id or ""
        rows.append((status.folder, status.state, *counts, _last_confirmation(status), run))
    output.print_table(rows)
    for status in statuses:
        if status.left_out:
            left_out = f"{status.left_out:,} values of {status.folder} are past W&B's limits"
            print(
                output.printable(f"{left_out}, or wandb could not encode them. They are left out.")
            )
        for kind in status.not_for_wandb:
            print(output.printable(f"Left out of W&B from {status.folder}, {kind.describe()}"))
        for path in status.unsent_parts:
            print(output.printable(f"wandb's offline part {path} has yet to be sent."))
        for problem in status.part_problems:
            print(output.printable(problem))
        if error := status.health.last_error:
            print(output.printable(f"Last error for {status.folder}: {error}"))


def _last_confirmation(status: RunStatus) -> str:
    fields = status.health.fields()
    if fields["confirmed_step"] is None or fields["confirmed_age"] is None:
        return "-"
    return f"step {fields['confirmed_step']}, {output.duration(fields['confirmed_age'])} ago"


def _print_advice(statuses: list[RunStatus], arguments: list[str]) -> None:
    lacking = [status for status in statuses if status.missing or status.unsent_parts]
    if not lacking:
        return
    if all(status.is_uploaded and not status.unsent_parts for status in lacking):
        ask = output.printable(shlex.join(["tbshim", "status", "--verify", *arguments]))
        print(f"They were uploaded, and are not confirmed yet. To ask W&B, run: {ask}")
        return
    command = ["tbshim", "sync", *arguments]
    if any(status.needs_verify for status in lacking):
        command.insert(2, "--verify")
    when = "To send them"
    if all(status.state == "live" for status in lacking):
        when = "If any are missing once the job has ended"
    print(f"{when}, run: {output.printable(shlex.join(command))}")
