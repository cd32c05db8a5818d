"""Starts, checks and ends `wandb.Run` objects and wandb-core, and interprets their errors."""

import contextlib
import os
import pickle
import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, cast

import psutil
import wandb

from tbshim._base.plain_data import plain_config
from tbshim._runs import protocols
from tbshim._runs.protocols import RunHandle, UploadStopped
from tbshim._settings.config import LABELS, START_POINT_SETTINGS
from tbshim._wandb import compat
from tbshim._wandb.compat import Internal

# SIGKILL takes effect at once, unless the process is stuck on a disk.
_KILL_SECONDS = 1
_NO_ANSWER = re.compile(r"deadline exceeded|giving up|timed out|did not respond")
_DELETED = "previously created and deleted"
_STATUS_IN_MESSAGE = re.compile(r"(?:error|HTTP|:) ?(40\d|410)\b")
_UPLOAD_STATUS = re.compile(r"failed to upload: (4\d\d)")
_STATUSES_FOR_CONTENT = ("400", "413", "415", "422")


def start(settings: Mapping[str, Any], config: Mapping[str, Any]) -> wandb.Run:
    """Start or resume a run that the script's own `wandb.init` does not see.

    Raises ServerUnreachable, StartRefused, or UploadStopped for a permanent refusal.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    session = wandb.setup()
    # Hide variables such as WANDB_RESUME_FROM and WANDB_NAME, which do not apply to every start.
    # Where they do apply, `settings` has their values.
    names = (*START_POINT_SETTINGS, "resume", *(f"run_{label}" for label in LABELS))
    hidden = {name: getattr(session.settings, name) for name in names}
    # The script or a library may have patched the public `wandb.init`.
    init = compat.find_or(wandb.init, Internal.INIT)
    try:
        vars(session.settings).update(dict.fromkeys(hidden))
        # wandb would add the values of `config-defaults.yaml` and `config_paths` unredacted.
        defaults = dict(compat.find_or(dict, Internal.CONFIG_CLASS)()) | session.config
        config = plain_config(defaults, None) | dict(config)
        run: wandb.Run = init(settings=settings, config=config, reinit="create_new")
    except Exception as error:
        release_id(settings["run_id"], session)
        raise _start_error(error, settings) from error
    finally:
        vars(session.settings).update(hidden)
    try:
        compat.check_parts(to_share=False, run=run)
    except compat.MissingInternal:
        run.finish(1)
        raise
    compat.hide_from_script(run)
    return run


def handle_of(run: wandb.Run, is_script_run: bool) -> RunHandle:
    """Return what another process needs in order to `attach` to a run."""
    settings = compat.plain_settings(vars(run.settings))
    has_defined_metrics = bool(compat.find_or(True, Internal.HAS_DEFINED_METRICS, run))
    pickled = pickle.dumps((run, settings))
    return RunHandle(pickled, is_script_run, is_script_run and has_defined_metrics)


def attach(handle: RunHandle) -> wandb.Run:
    """Return a Run that writes to another process's run, and that `wandb.init` does not see.

    Both processes must use the same wandb-core. Raises RunBroken.
    """
    try:
        run, settings = pickle.loads(handle.pickled)
        compat.attach(run, settings)
    except compat.MissingInternal:
        raise
    except Exception as error:
        raise protocols.RunBroken(f"the trainer's wandb-core does not answer: {error}") from error
    return cast(wandb.Run, run)


def next_step(run: wandb.Run) -> int:
    """Return a run's next free `_step`; 0 for a shared run, which has none."""
    if run.settings.mode == "shared":
        return 0
    # A resumed run reports 0 until something is logged. An empty dictionary would get a timestamp
    # and become a row; this one holds no value at all.
    run.log({"_timestamp": {}}, commit=False)
    return int(run.step)


def is_alive(run: wandb.Run) -> bool:
    """Return whether wandb-core still answers for a run."""
    try:
        if run.settings.mode == "shared":
            run.status()
            return not compat.is_detached(run)
        next_step(run)
    except Exception:
        return False
    return True


def finish(run: wandb.Run, exit_code: int) -> None:
    """End a run, unless the script has begun to. Raises UploadStopped if the upload times out."""
    if compat.has_begun_to_finish(run):  # detaching it now would make the script's call raise
        return
    try:
        compat.detach_for_finish(run).finish(exit_code)
    except TimeoutError as error:
        raise UploadStopped("the upload did not finish in time") from error
    except Exception:
        release_id(run.id, compat.session_of(run))
        raise


def forget_if_core_is_dead(run: wandb.Run) -> None:
    """If a run's wandb-core has died, make the run ignore later calls, which would raise."""
    try:
        if not compat.has_begun_to_finish(run):
            run.status()
    except Exception:
        with contextlib.suppress(Exception):
            finish(run, 1)


def release_id(run_id: str, session: Any) -> None:
    """Let a run id be used again in a session. If its wandb-core is dead, end the session."""
    try:
        if service := compat.find_or(None, Internal.SERVICE, session):
            service().inform_finish(run_id)
    except Exception:
        if session is compat.current_session():  # a later session may be the script's
            tear_down()


def core_address() -> str:
    """Return the address of this process's wandb-core, which is started if necessary."""
    wandb.setup()
    if address := os.environ.get("WANDB_SERVICE"):
        return address
    raise protocols.WandbUnusable("the script has removed the variable WANDB_SERVICE; leave it set")


def kill_core() -> None:
    """Kill wandb-core, unless the script may have a run. At exit, wandb waits for it for ever."""
    if compat.find_or(True, Internal.LAST_ACTIVE_RUN, compat.current_session()) is not None:
        return
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == "wandb-core":
                child.kill()
                child.wait(_KILL_SECONDS)
                tear_down()


def tear_down() -> None:
    """End every run and wandb-core, and make wandb read its settings again."""
    with contextlib.suppress(Exception, SystemExit):  # it raises either if wandb-core is dead
        wandb.teardown()
    os.environ.pop("WANDB_SERVICE", None)


def is_run_deleted_error(error: Exception) -> bool:
    """Return whether `wandb.init` has failed because the run was deleted in W&B."""
    return _DELETED in str(error) or "410" in _STATUS_IN_MESSAGE.findall(str(error))


def raise_upload_error(log: compat.DebugLog) -> None:
    """Raise ConnectionError or UploadRefused if wandb-core has stopped uploading a run."""
    if failure := log.fatal_upload_error():
        status = _UPLOAD_STATUS.search(failure)
        if status is None or status[1] == "401":  # a new start shows whether the key is wrong
            raise ConnectionError(failure)
        if status[1] in _STATUSES_FOR_CONTENT:
            raise protocols.ContentRefused(failure)
        raise protocols.UploadRefused(failure)


def _start_error(error: Exception, settings: Mapping[str, Any]) -> Exception:
    """Return the exception that tells the uploader why `wandb.init` has failed."""
    text = " ".join(str(error).split())
    statuses = {int(status) for status in _STATUS_IN_MESSAGE.findall(text)}
    if isinstance(error, wandb.errors.AuthenticationError) or 401 in statuses:
        return UploadStopped("W&B refused the API key; run wandb login, or set WANDB_API_KEY")
    last_error = ""  # wandb retries a 409 until it times out, and may then report only the timeout
    if log := compat.latest_debug_log(settings["root_dir"], settings["run_id"]):
        last_error = log.pop_error() or ""
        statuses.add(log.last_http_status)
    if 410 in statuses or _DELETED in text + last_error:  # any other 409 is temporary
        return protocols.RunDeleted(f"W&B says that run {settings['run_id']} was deleted")
    if HTTPStatus.TOO_MANY_REQUESTS in statuses:
        return protocols.RateLimited("W&B's rate limit has kept the run from starting")
    if not isinstance(error, wandb.errors.CommError | wandb.errors.UsageError):
        return protocols.StartRefused(f"wandb.init failed: {type(error).__name__}: {text}")
    if _NO_ANSWER.search(text):
        return protocols.ServerUnreachable(str(error))
    # With a rewind or a fork, it may be only that which is forbidden.
    has_start_point = not settings.keys().isdisjoint(START_POINT_SETTINGS)
    if (isinstance(error, wandb.errors.UsageError) or 403 in statuses) and not has_start_point:
        return UploadStopped(f"W&B refused the run: {error}")
    return protocols.StartRefused(f"W&B did not take the run: {error}")
