"""Makes the script's `wandb.init` start or resume the run of a writer's log folder."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import wandb

from tbshim._base.plain_data import plain_config
from tbshim._base.reporter import describe_error
from tbshim._base.threads import Flag
from tbshim._runs.protocols import ServerUnreachable
from tbshim._runs.registry import UnreadableRegistry
from tbshim._settings.config import LABELS
from tbshim._settings.defaults import server_lag
from tbshim._sharing.live_runs import LiveRun, ResumedRun, process_runs
from tbshim._upload import readback
from tbshim._upload.claim import RunHome, WriterClaim, remove_from_runs
from tbshim._upload.readback import Deadline, ReadbackResult
from tbshim._upload.run_choice import InitArguments, call_with_timeout
from tbshim._uploader_process.proxy import STOP_SECONDS
from tbshim._wandb import compat, sdk
from tbshim._wandb.server import WandbServer

if TYPE_CHECKING:
    from tbshim._writer.run_binding import RunBinding, WrittenStream

# For one request to the server. In an outage, `wandb.init` itself keeps trying for 90 s.
_REQUEST_SECONDS = 5
# A sync, or the uploader of the previous job, may still be uploading the run.
_CLAIM_SECONDS = 60
# For a few writes. The script must not wait for a disk that hangs.
_DISK_SECONDS = 10
_RUN_NAMES = ("project", "entity", "run_id")
_SERVER_SETTINGS = ("base_url", "api_key")


class InitCall:
    """One of the script's calls of `wandb.init`, before it is passed on to wandb."""

    def __init__(self, init: Callable[..., wandb.Run], args: Any, kwargs: Any) -> None:
        self._init: Callable[..., wandb.Run] = lambda **changes: init(*args, **kwargs | changes)
        self._has_positional_arguments = bool(args)
        arguments = inspect.signature(init).bind_partial(*args, **kwargs).arguments
        arguments = arguments.pop("kwargs", {}) | arguments  # another library may have wrapped it
        settings = arguments.get("settings") or {}
        if isinstance(settings, wandb.Settings):
            settings = {name: getattr(settings, name) for name in settings.model_fields_set}
        self._settings = dict(settings)
        self._values = {name.removeprefix("run_"): value for name, value in settings.items()}
        self._values |= self._settings
        for name, value in arguments.items():
            if value is not None:
                self._values["run_id" if name == "id" else name] = value
        self.wants_separate_run = self._values.get("reinit") == "create_new"

    def execute(self, **changes: Any) -> wandb.Run:
        """Call wandb's own `init`, with these arguments changed."""
        compat.reread_variables()
        if "settings" in changes:
            changes["settings"] = wandb.Settings(**changes["settings"] | self._settings)
        return self._init(**changes)

    def setting(self, name: str) -> Any:
        """Return a setting from the call's arguments, or else from its WANDB_* variable."""
        variable = "WANDB_RUN_GROUP" if name == "group" else f"WANDB_{name.upper()}"
        return self._values.get(name, os.environ.get(variable) or None)

    def settings(self, *names: str) -> dict[str, Any]:
        """Return those of these settings that have a value."""
        return {name: value for name in names if (value := self.setting(name))}

    def names(self, run: LiveRun) -> bool:
        """Return whether the call asks for this run's id."""
        run_id = run.upload.status.run_names.get("run_id") or run.names.get("run_id")
        requested = self._values.get("run_id") or os.environ.get("WANDB_RUN_ID")
        return requested is not None and requested == (run_id or run.continued_id)

    def allows_run_of(self, writer: RunBinding) -> bool:
        """Return False if the call or the writer asks for another run than the folder's."""
        for name in _RUN_NAMES:
            if self.setting(name) and writer.names.get(name) not in (None, self.setting(name)):
                return False
        return not (
            self.settings("resume_from", "fork_from", "sweep_id")
            or self.setting("mode") in ("disabled", "shared")
            or self.setting("resume") in ("never", False)
            or "slot" in writer.names
            or self._has_positional_arguments
        )

    def config(self) -> dict[str, Any]:
        return compat.config_values(
            self._values.get("config") or {},
            include=self._values.get("config_include_keys"),
            exclude=self._values.get("config_exclude_keys"),
        )

    def plain_config(self) -> dict[str, Any]:
        with contextlib.suppress(Exception):  # wandb raises that error itself
            return plain_config(self.config(), None)
        return {}


def on_init(init: Callable[..., wandb.Run], *args: Any, **kwargs: Any) -> wandb.Run:
    """Replace `wandb.init`: stop the uploads in its way, and let their writers join its run."""
    with process_runs.init_lock:
        try:
            return _handle(InitCall(init, args, kwargs))
        finally:
            process_runs.update_patches()


def _handle(call: InitCall) -> wandb.Run:
    our_runs = [run for run in process_runs.open if run.may_share and not run.is_script_run]
    is_for_writers = not (call.wants_separate_run or process_runs.script_run())
    is_first = is_for_writers and not process_runs.has_seen_init
    process_runs.has_seen_init |= not call.wants_separate_run
    main = next(filter(call.names, our_runs), process_runs.global_run() if is_for_writers else None)
    if main and main in our_runs:
        others = [r for r in our_runs if r is not main and r.names.items() <= main.names.items()]
        return _take_over(call, main, others if is_for_writers else [])
    writer = next(iter(process_runs.writers_without_run), None)
    if not (is_first and writer and call.allows_run_of(writer)):
        return call.execute()
    run = _continue_folder_run(call, writer, has_logged=False)
    if writer in process_runs.resumed:
        writer.join_run()
    else:
        _unassign_stream(writer)
    return run or call.execute()


def _take_over(call: InitCall, main: LiveRun, others: list[LiveRun]) -> wandb.Run:
    """Stop these runs' uploads, execute the call, and move all their writers to its run."""
    runs = [main, *others]
    writers = {writer: run for run in runs for writer in run.writers}
    main_writers = list(main.writers)
    for run in runs:
        run.is_superseded = True
        run.upload.stop()
    for writer in writers:
        writer.pause()
    try:
        for run in runs:
            if not run.upload.has_ended.wait(STOP_SECONDS):
                run.upload.kill()
        for writer, run in writers.items():
            # Points in another run, or in one that the script has finished, stay there.
            if run.upload.status.has_started and (run is not main or main.is_continuation):
                writer.end_stream_in_old_run()
            elif run is not main:
                _unassign_stream(writer)
        return _replace_run(call, main, main_writers)
    finally:
        for writer in writers:
            writer.join_run()


def _replace_run(call: InitCall, old: LiveRun, writers: list[RunBinding]) -> wandb.Run:
    """Execute the call for the writers of a stopped run. If it may, it resumes that run."""
    first = writers[0]
    run = None
    if not old.is_continuation and call.allows_run_of(first):
        run = _continue_folder_run(call, first, has_logged=True)
    elif old.is_continuation and call.names(old):
        process_runs.last_delivered[str(old.folder)].wait(STOP_SECONDS)
    run = run or call.execute()
    if first not in process_runs.resumed:
        for writer in writers:
            _unassign_stream(writer)
    old_id = old.upload.status.run_names.get("run_id")
    if old.upload.status.has_started and run.id != old_id and not old.is_continuation:
        first.reporter.warn(
            f"the writer moves to the script's run, and leaves run {old_id} behind. To avoid that,"
            " call wandb.init before the writer logs"
        )
    return run


def _unassign_stream(writer: RunBinding) -> None:
    """Remove a writer's stream from its run in the registry, so that it can join the script's."""
    if written := writer.written_stream():
        remove = functools.partial(remove_from_runs, written.stream, writer.folder)
        with contextlib.suppress(OSError, UnreadableRegistry):
            call_with_timeout(writer.folder, remove, lambda _: None, _DISK_SECONDS)


def _continue_folder_run(call: InitCall, writer: RunBinding, has_logged: bool) -> wandb.Run | None:
    """Execute the call on the folder's run. Return None if it is to be executed unchanged.

    It raises only what wandb itself raises for the call.
    """
    written = writer.written_stream()
    claim = written and _claim_run(call, writer, written)
    if not (written and claim and (home := claim.home)):
        return None
    run = None
    try:
        run = _execute_on(home, call, writer, written, has_logged)
    finally:
        if run is not None and run.id == home.record.wandb_id and not run.disabled:
            labels = _labels(call, written) if _may_be_evaluator(home, writer) else None
            process_runs.resumed[writer] = ResumedRun(claim, call.plain_config(), labels)
        else:
            claim.release()
    return run


def _claim_run(call: InitCall, writer: RunBinding, written: WrittenStream) -> WriterClaim | None:
    """Choose the folder's run, and make any other process that uploads to it stop."""
    stop = Flag()
    arguments = InitArguments(call.settings(*_RUN_NAMES, "name", "resume"), call.plain_config())
    claim = WriterClaim(writer.folder, written.stream, stop, writer.reporter, arguments)
    claim.needs_run = True

    def acquire() -> None:
        try:
            if lease := claim.try_to_lead():
                lease.release()  # the claim's request to lead keeps the run for us
        except Exception:
            claim.release()
            raise

    try:
        call_with_timeout(writer.folder, acquire, lambda _: claim.release(), _CLAIM_SECONDS)
    except Exception as error:
        stop.set()
        writer.reporter.warn(
            f"wandb.init cannot continue this folder's run: {describe_error(error)}. To continue"
            " it, pass its id and resume='allow'"
        )
        return None
    return claim


def _execute_on(
    home: RunHome, call: InitCall, writer: RunBinding, written: WrittenStream, has_logged: bool
) -> wandb.Run | None:
    """Execute the call with the id of the folder's run. Return None if that run was deleted."""
    record = home.record
    is_named = call.setting("run_id") is not None
    is_continued = len(record.streams.active) > 1
    # The writer's own settings apply where the call has none.
    defaults = written.settings.select([*LABELS, "mode"])
    changes = {name: value for name, value in defaults.items() if not call.setting(name)}
    if server := {name: v for name in _SERVER_SETTINGS if (v := getattr(writer.config, name))}:
        changes["settings"] = server
    result = _wait_for_earlier_rows(home, call, changes) if is_continued or has_logged else None
    if has_logged and not (is_continued or call.setting("name")):
        changes.setdefault("name", written.settings.default_name)
    if not is_named:
        # wandb would try to resume a deleted run until its time is up, and then raise.
        if record.url and result and not (result.exists or result.problem):
            return None
        changes |= {"id": record.wandb_id, "project": record.project, "entity": record.entity}
        changes["name"] = call.setting("name") or changes.get("name") or record.name
    if (is_continued or has_logged) and not (is_named and call.setting("resume")):
        changes["resume"] = "allow"
    if _may_be_evaluator(home, writer):
        changes |= {label: record.labels.get(label) for label in LABELS}
        changes |= {"name": record.name, "config": None}
    try:
        run = call.execute(**changes)
    except wandb.Error as error:
        if is_named or not sdk.is_run_deleted_error(error):
            raise
        return None
    if _may_be_evaluator(home, writer):
        # The script reads its own config, but W&B only gets the names that the run lacks.
        config = call.config()
        run.config.update({name: config[name] for name in config.keys() - dict(run.config).keys()})
        compat.set_config_locally(run, config)
    if changes.get("resume") or has_logged:
        compat.allow_config_changes(run)
    if is_continued and not (is_named or has_logged or call.setting("resume")):
        writer.reporter.warn(
            f"wandb.init continues run {record.wandb_id} of {writer.folder};"
            ' for a new run, pass resume="never"'
        )
    return run


def _may_be_evaluator(home: RunHome, writer: RunBinding) -> bool:
    """Return whether this job may be an evaluator. Only its steps can show that it is a trainer."""
    record = home.record
    has_started = record.url is not None
    return has_started and len(record.streams.active) > 1 and writer.config.role != "trainer"


def _labels(call: InitCall, written: WrittenStream) -> dict[str, Any]:
    labels = {name: call.setting(name) or getattr(written.settings, name) for name in LABELS}
    if isinstance(tags := labels["tags"], str):
        labels["tags"] = tags.split(",")
    return plain_config({name: value for name, value in labels.items() if value}, None)


def _wait_for_earlier_rows(
    home: RunHome, call: InitCall, changes: dict[str, Any]
) -> ReadbackResult | None:
    """Wait until the server counts all the rows that were sent. wandb would overwrite the rest."""
    mode = call.setting("mode") or changes.get("mode") or compat.default_mode()
    if mode in ("offline", "dryrun", "disabled"):
        return None
    seconds_left = server_lag()

    def pause(seconds: float) -> bool:
        nonlocal seconds_left
        time.sleep(max(0, min(seconds, seconds_left)))
        seconds_left -= seconds
        return seconds_left >= 0

    options = compat.session_options() | call.settings(*_SERVER_SETTINGS)
    server = WandbServer(options | changes.get("settings", {}), _REQUEST_SECONDS, pause)
    registry, record = home.registry, home.record
    deadline = Deadline(registry.folder.machine, pause)
    with contextlib.suppress(ServerUnreachable, OSError):
        state = registry.upload_state_of(record)
        return readback.confirm_rows(registry, record, state, server, deadline)
    return None
