"""Makes a process's first `wandb.init` continue the run of a writer's folder."""

import contextlib
import time
from typing import Any

import wandb

from tbshim._base.config import LABELS
from tbshim._base.records import JournalRecord
from tbshim._base.reporter import describe
from tbshim._upload import standing
from tbshim._upload.client import ServerUnreachable
from tbshim._upload.early_claim import EarlyClaim, WantedRun, claim_early
from tbshim._upload.resume import Finding, Patience
from tbshim._wandb import compat, sdk
from tbshim._wandb.late_init import InitCall
from tbshim._wandb.server import WandbServer
from tbshim._wandb.thread_run import Writer

# One question to the server. In an outage, `wandb.init` itself goes on for 90 s.
_QUESTION_SECONDS = 5


def make_or_continue(call: InitCall, writer: Writer) -> wandb.Run:
    """Return the call's run. Only what wandb itself raises for the call is raised."""
    early = None
    try:
        if wanted := _wanted_run(call, writer):
            early = claim_early(writer.folder, wanted, writer.reporter)
    except Exception as error:
        writer.reporter.say(f"wandb.init cannot continue this folder's run: {describe(error)}")
    if early is None:
        return call.make()
    run = None
    try:
        run = _resume(call, early, writer)
    finally:
        if run is None:
            early.release()
    if run is None:
        return call.make()
    writer.log_for_program(JournalRecord("send", {}))  # makes it join the run, and take the pin
    return run


def _wanted_run(call: InitCall, writer: Writer) -> WantedRun | None:
    """Return None if the call, or the writer, asks for a run of its own."""
    project = call.setting("project")
    entity = call.setting("entity")
    run_id = call.setting("run_id")
    for name, theirs in {"project": project, "entity": entity, "run_id": run_id}.items():
        if writer.names.get(name, theirs) != theirs:
            return None
    resume = call.setting("resume")
    is_own = any(map(call.setting, ("resume_from", "fork_from", "sweep_id")))
    is_own |= "slot" in writer.names or call.setting("mode") in ("disabled", "shared")
    if is_own or resume in ("never", False) or not call.can_be_changed:
        return None
    if resume:
        return WantedRun(run_id, project, entity, name=None)
    return WantedRun(run_id, project, entity, call.setting("name"))


def _resume(call: InitCall, early: EarlyClaim, writer: Writer) -> wandb.Run | None:
    """Return None if the run has been deleted, so that the call is to make a new one."""
    record = early.record
    is_named = call.setting("run_id") is not None
    changes: dict[str, Any] = {}
    finding = _wait_for_count(early, call, writer)
    if not is_named:
        # wandb would try to resume a deleted run until its time is up, and then raise.
        if record.address.url and finding and not (finding.exists or finding.problem):
            return None
        changes = {"id": record.wandb_id, "resume": "allow"}
        changes |= {"project": record.address.project, "entity": record.address.entity}
        changes["name"] = call.setting("name") or record.address.name
    if early.was_live:  # it is not this process's to describe
        changes |= {label: record.last_start.labels.get(label) for label in LABELS}
        changes |= {"name": record.address.name, "config": None}
    try:
        run = call.make(**changes)
    except wandb.Error as error:
        if is_named or not sdk.says_run_is_deleted(error):
            raise
        return None
    if early.was_live:
        call.add_config_to(run)
    if not is_named:
        compat.allow_config_changes(run)
        writer.reporter.say(
            f"wandb.init continues run {record.wandb_id} of {writer.folder};"
            ' for a new run, pass resume="never"'
        )
    return run


def _wait_for_count(early: EarlyClaim, call: InitCall, writer: Writer) -> Finding | None:
    """wandb uploads at the offset that the server counts now, over any rows that show up later."""
    if call.setting("mode") in ("offline", "dryrun"):
        return None
    options = dict(writer.client_options)
    options |= {name: call.setting(name) for name in ("base_url", "api_key") if call.setting(name)}
    server = WandbServer(options, _QUESTION_SECONDS)
    seconds_left = server.max_lag

    def pause(seconds: float) -> bool:
        nonlocal seconds_left
        time.sleep(max(0, min(seconds, seconds_left)))
        seconds_left -= seconds
        return seconds_left >= 0

    patience = Patience(early.registry.folder.machine, pause)
    with contextlib.suppress(ServerUnreachable):
        return standing.confirm(early.registry, early.record, early.notes, server, patience)
    return None
