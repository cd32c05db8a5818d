"""`tbshim status`: says how each run below a folder stands. It writes nothing."""

import json
import os
import shlex
import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tbshim._base.config import WandBConfig
from tbshim._base.reporter import SilentReporter
from tbshim._commands import output
from tbshim._commands.survey import FOLDER_ERRORS, RunFolder, Selection, open_root, survey
from tbshim._folder import leases
from tbshim._folder.leases import LeaseState
from tbshim._upload import ledger, run_lease
from tbshim._upload.client import RunUnreadable, Server, UploadStopped
from tbshim._upload.registry import Registry, registry_for
from tbshim._upload.run_streams import RunStreams
from tbshim._upload.sent_ranges import SentRanges
from tbshim._upload.value_match import count_unsent, match_points


@dataclass
class RunStatus:
    """One line of the output. docs/commands.md describes the fields."""

    folder: str
    id: str | None  # None until a writer or a sync has made the run
    url: str | None
    state: str
    points: int
    missing: int
    is_on_server: bool
    needs_verify: bool = False  # the ledger says that points were sent which the server lacks


def main(options: Namespace, config: WandBConfig) -> int:
    """Run the command, and return its exit code."""
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # and clear up
    selection = Selection.from_options(options)
    problems: list[str] = []
    with tempfile.TemporaryDirectory(prefix="tbshim-status-") as scratch:
        server = None
        if options.verify:
            server = _open_server(config, scratch)
        if not open_root(options.logdir).url.startswith("file://"):
            os.environ["XDG_STATE_HOME"] = scratch  # a new mirror shows only what the store holds
        root = open_root(options.logdir)
        root.download()
        folders = survey(root, selection, with_live_streams=True)
        statuses: list[RunStatus] = []
        for folder in folders:
            try:
                statuses += statuses_in(folder, server, problems.append)
            except (*FOLDER_ERRORS, RunUnreadable) as error:
                problems.append(f"{folder.folder}: {error}")
    if options.json:
        _print_json(statuses)
    elif statuses:
        _print_table(statuses, options.logdir)
    if not folders:
        problems.append(selection.describe_nothing_in(options.logdir))
    for problem in dict.fromkeys(problems):
        output.complain(problem)
    return int(bool(problems) or any(status.missing for status in statuses))


def _open_server(config: WandBConfig, scratch: str) -> Server:
    from tbshim._wandb.options import options_for
    from tbshim._wandb.server import WandbServer

    os.environ.update(WANDB_CACHE_DIR=scratch, WANDB_SILENT="true", WANDB_MODE="online")
    try:
        return WandbServer(options_for(config, SilentReporter()))
    except UploadStopped as error:
        raise output.CommandFailed(error) from error


def statuses_in(
    run_folder: RunFolder, server: Server | None, on_problem: Callable[[str], None]
) -> Iterator[RunStatus]:
    """Yield the status of each run in a folder. With a server, each is checked against it."""
    folder = run_folder.folder
    while LeaseState.UNDECIDED in leases.states_in(folder):
        time.sleep(folder.poll_seconds)
        folder.download()
    registry = registry_for(folder, read_only=True)
    runs = registry.read()
    stored_ids = {run.id for run in runs}
    for record in run_folder.runs_to_sync(runs):
        current_pass = len(record.sync_flags.added_axes)
        streams = RunStreams(folder, record, SilentReporter(), on_problem, current_pass)
        streams.find(run_folder.event_files)
        status = _status_by_ledger(streams, registry)
        if server:
            _correct_by_server(status, streams, registry, server)
        status.state = _state(streams, registry, status.is_on_server)
        if record.id not in stored_ids:
            status.id = None
        yield status


def _status_by_ledger(streams: RunStreams, registry: Registry) -> RunStatus:
    record = streams.record
    path = registry.ledger_path(record.id)
    sent = ledger.read_ledger(path, streams.current_pass, record.upload.steps_on_server)
    missing = count_unsent(streams, sent)
    return RunStatus(
        folder=str(streams.folder),
        id=record.wandb_id,
        url=record.address.url,
        state="",
        points=sent.total_points + missing,
        missing=missing,
        is_on_server=record.address.url is not None,
    )


def _correct_by_server(
    status: RunStatus, streams: RunStreams, registry: Registry, server: Server
) -> None:
    """Read the whole run back, and look for each point."""
    record = streams.record
    run = record.path
    next_step = server.next_step(run)
    status.is_on_server = next_step is not None
    if next_step is None:
        status.url = None
        status.missing = status.points
        return
    nothing_sent = SentRanges(streams.current_pass)
    found, missing = match_points(
        streams, nothing_sent, lambda: server.read_rows(run, 0, next_step)
    )
    status.points = found.points + missing
    media = record.unconfirmed_media(registry.folder.path)
    missing += len(server.lacking_files(run, list(media)))
    status.needs_verify = missing > status.missing
    status.missing = missing


def _state(streams: RunStreams, registry: Registry, is_on_server: bool) -> str:
    if streams.is_live() or run_lease.state_of_run(registry, streams.record.id) is LeaseState.LIVE:
        return "live"
    if not is_on_server:
        return "never sent"
    exit_code = streams.exit_code()
    if exit_code is None:
        return "killed"
    if exit_code:
        return "failed"
    return "finished"


def _print_json(statuses: list[RunStatus]) -> None:
    fields = ("folder", "id", "url", "state", "points", "missing")
    runs = [{name: getattr(status, name) for name in fields} for status in statuses]
    print(json.dumps({"runs": runs}))


def _print_table(statuses: list[RunStatus], logdir: str) -> None:
    rows: list[tuple[object, ...]] = [("folder", "state", "points", "missing", "run")]
    for status in statuses:
        run = status.url or status.id or ""
        rows.append((status.folder, status.state, status.points, status.missing, run))
    output.print_table(rows)
    lacking = [status for status in statuses if status.missing]
    if not lacking:
        return
    command = ["tbshim", "sync", logdir]
    if any(status.needs_verify for status in lacking):
        command.insert(-1, "--verify")
    when = "To send them"
    if all(status.state == "live" for status in lacking):
        when = "If any are missing once the job has ended"
    print(f"{when}, run: {output.printable(shlex.join(command))}")
