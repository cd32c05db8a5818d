"""Makes the script's `wandb.init` start or resume the run of a writer's folder."""

import contextlib
import inspect
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import wandb

from tbshim._base.plain_data import plain_config
from tbshim._base.reporter import describe_error
from tbshim._base.threads import Flag
from tbshim._runs.protocols import ServerUnreachable
from tbshim._settings.config import LABELS
from tbshim._settings.defaults import server_lag
from tbshim._sharing.live_runs import ResumedRun, Writer, WrittenStream, process_runs
from tbshim._upload import readback, run_choice
from tbshim._upload.claim import RunHome, WriterClaim
from tbshim._upload.readback import Deadline, ReadbackResult
from tbshim._upload.run_choice import InitArguments
from tbshim._wandb import compat, sdk
from tbshim._wandb.server import WandbServer

# Reads a `wandb.init` call that comes after a writer has been built.


class InitCall:
    """One call of `wandb.init` by the script, which has not been made yet."""

    def __init__(self, init: Callable[..., wandb.Run], args: Any, kwargs: Any) -> None:
        self._make: Callable[..., wandb.Run] = lambda **changes: init(*args, **kwargs | changes)
        self.can_be_changed = not args
        arguments = inspect.signature(init).bind_partial(*args, **kwargs).arguments
        arguments = arguments.pop("kwargs", {}) | arguments  # another patch may be in between
        self._settings = _set_fields(arguments.get("settings") or {})
        self._given = {name.removeprefix("run_"): value for name, value in self._settings.items()}
        self._given |= self._settings
        for name, value in arguments.items():
            if value is not None:
                self._given[{"id": "run_id"}.get(name, name)] = value
        self.wants_separate_run = self._given.get("reinit") == "create_new"

    def make(self, **changes: Any) -> wandb.Run:
        """Let wandb have the call, with these arguments changed, and return its run."""
        compat.reread_variables()
        if "settings" in changes:
            changes["settings"] = wandb.Settings(**changes["settings"] | self._settings)
        return self._make(**changes)

    def setting(self, name: str) -> Any:
        """Return a setting as the call gives it, or else as its WANDB_* variable does."""
        variable = "WANDB_RUN_GROUP" if name == "group" else f"WANDB_{name.upper()}"
        return self._given.get(name, os.environ.get(variable) or None)

    def names_run(self, run_id: str | None) -> bool:
        named = self._given.get("run_id") or os.environ.get("WANDB_RUN_ID")
        return named is not None and named == run_id

    def add_config_to(self, run: wandb.Run) -> None:
        """For another job's run: the script reads its config, but W&B gets only new names."""
        config = self.config()
        held = dict(run.config)
        run.config.update({name: config[name] for name in config.keys() - held.keys()})
        compat.set_config_locally(run, config)

    def config(self) -> dict[str, Any]:
        return compat.config_values(
            self._given.get("config") or {},
            include=self._given.get("config_include_keys"),
            exclude=self._given.get("config_exclude_keys"),
        )


def _set_fields(settings: wandb.Settings | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(settings, wandb.Settings):
        return {name: getattr(settings, name) for name in settings.model_fields_set}
    return dict(settings)


# Makes the script's `wandb.init` start or resume the run that a writer's folder has for it.

# One question to the server. In an outage, `wandb.init` itself goes on for 90 s.
_QUESTION_SECONDS = 5
# A sync, or the uploader process of the job before, may be uploading the rest of the run.
_CLAIM_SECONDS = 60
_NAMES = ("project", "entity", "run_id")
_SERVER_SETTINGS = ("base_url", "api_key")


def asks_for_own_run(call: InitCall, writer: Writer) -> bool:
    """Return whether the call, or the writer, wants another run than the folder's."""
    for name in _NAMES:
        if call.setting(name) and writer.names.get(name) not in (None, call.setting(name)):
            return True
    is_own = any(map(call.setting, ("resume_from", "fork_from", "sweep_id")))
    is_own |= "slot" in writer.names or call.setting("mode") in ("disabled", "shared")
    return is_own or call.setting("resume") in ("never", False) or not call.can_be_changed


def continue_run(call: InitCall, writer: Writer, has_logged: bool) -> wandb.Run | None:
    """Return the call's run, or None if the call is to be made as it is.

    Only what wandb itself raises for the call is raised.
    """
    written = writer.written_stream()
    claim = written and _claim(call, writer, written)
    if not (written and claim and claim.home):
        return None
    run = None
    try:
        run = _make(call, writer, written, claim.home, has_logged)
    finally:
        if run is not None and run.id == claim.home.record.wandb_id and not run.disabled:
            held_back = _labels(call, written) if _is_held_back(claim.home, writer) else None
            process_runs.claims[writer] = ResumedRun(claim, _plain_config(call), held_back)
        else:
            claim.release()
    return run


def _claim(call: InitCall, writer: Writer, written: WrittenStream) -> WriterClaim | None:
    """Choose the run, and have any other process that uploads to it hand it over."""
    settings = {
        name: value for name in (*_NAMES, "name", "resume") if (value := call.setting(name))
    }
    stop = Flag()
    init_arguments = InitArguments(settings, _plain_config(call))
    claim = WriterClaim(writer.folder, written.stream, stop, writer.reporter, init_arguments)
    claim.needs_run = True

    def hold() -> None:
        try:
            if lease := claim.try_to_lead():
                lease.release()  # the pin keeps the run for us
        finally:
            if stop.is_set:
                claim.release()

    try:
        run_choice.call_with_timeout(writer.folder, hold, lambda _: None, _CLAIM_SECONDS)
    except Exception as error:
        stop.set()
        writer.reporter.warn(
            f"wandb.init cannot continue this folder's run: {describe_error(error)}"
        )
        return None
    return claim


def _make(
    call: InitCall,
    writer: Writer,
    written: WrittenStream,
    home: RunHome,
    has_logged: bool,
) -> wandb.Run | None:
    """Return None if the run has been deleted, so that the call is to make a new one."""
    record = home.record
    is_named = call.setting("run_id") is not None
    is_continued = len(record.streams.active) > 1
    changes = _left_to_writer(call, writer, written)
    result = _wait_for_count(home, call, changes) if is_continued or has_logged else None
    if has_logged and not (is_continued or call.setting("name")):
        changes.setdefault("name", written.settings.default_name)
    if not is_named:
        # wandb would try to resume a deleted run until its time is up, and then raise.
        if record.url and result and not (result.exists or result.problem):
            return None
        changes |= {"id": record.wandb_id, "project": record.project}
        changes |= {"entity": record.entity}
        changes["name"] = call.setting("name") or changes.get("name") or record.name
    if (is_continued or has_logged) and not (is_named and call.setting("resume")):
        changes["resume"] = "allow"
    if _is_held_back(home, writer):
        changes |= {label: record.labels.get(label) for label in LABELS}
        changes |= {"name": record.name, "config": None}
    try:
        run = call.make(**changes)
    except wandb.Error as error:
        if is_named or not sdk.is_run_deleted_error(error):
            raise
        return None
    if _is_held_back(home, writer):
        call.add_config_to(run)
    if changes.get("resume") or has_logged:
        compat.allow_config_changes(run)
    if is_continued and not (is_named or has_logged or call.setting("resume")):
        writer.reporter.warn(
            f"wandb.init continues run {record.wandb_id} of {writer.folder};"
            ' for a new run, pass resume="never"'
        )
    return run


def _is_held_back(home: RunHome, writer: Writer) -> bool:
    """Before its first step, nobody can tell a trainer's restart from an evaluator."""
    record = home.record
    has_started = record.url is not None
    return has_started and len(record.streams.active) > 1 and writer.config.role != "trainer"


def _labels(call: InitCall, written: WrittenStream) -> dict[str, Any]:
    labels = {name: call.setting(name) or getattr(written.settings, name) for name in LABELS}
    if isinstance(tags := labels["tags"], str):
        labels["tags"] = tags.split(",")
    return plain_config({name: value for name, value in labels.items() if value}, None)


def _plain_config(call: InitCall) -> dict[str, Any]:
    with contextlib.suppress(Exception):  # wandb raises that itself
        return plain_config(call.config(), None)
    return {}


def _left_to_writer(call: InitCall, writer: Writer, written: WrittenStream) -> dict[str, Any]:
    """Return the writer's own settings, as arguments, where the call has none."""
    ours = written.settings.given([*LABELS, "mode"])
    changes = {name: value for name, value in ours.items() if not call.setting(name)}
    server = {name: value for name in _SERVER_SETTINGS if (value := getattr(writer.config, name))}
    return changes | ({"settings": server} if server else {})


def _wait_for_count(
    home: RunHome, call: InitCall, changes: dict[str, Any]
) -> ReadbackResult | None:
    """wandb uploads at the offset that the server counts now, over any rows that show up later."""
    mode = call.setting("mode") or changes.get("mode") or compat.default_mode()
    if mode in ("offline", "dryrun", "disabled"):
        return None
    options = {name: call.setting(name) for name in _SERVER_SETTINGS if call.setting(name)}
    seconds_left = server_lag()

    def pause(seconds: float) -> bool:
        nonlocal seconds_left
        time.sleep(max(0, min(seconds, seconds_left)))
        seconds_left -= seconds
        return seconds_left >= 0

    options = compat.session_options() | options | changes.get("settings", {})
    server = WandbServer(options, _QUESTION_SECONDS, pause)
    registry, record = home.registry, home.record
    deadline = Deadline(registry.folder.machine, pause)
    with contextlib.suppress(ServerUnreachable, OSError):
        return readback.confirm_rows(
            registry, record, registry.upload_state_of(record), server, deadline
        )
    return None
