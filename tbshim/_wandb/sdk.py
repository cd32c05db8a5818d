"""Starts, checks and ends `wandb.Run` objects, and looks after wandb-core."""

import contextlib
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, cast

import psutil
import wandb

from tbshim._base.plain_data import plain_config
from tbshim._runs.protocols import (
    ContentRefused,
    RateLimited,
    RunBroken,
    RunDeleted,
    RunHandle,
    ServerUnreachable,
    StartRefused,
    UploadRefused,
    UploadStopped,
    WandbUnusable,
)
from tbshim._settings.config import LABELS, START_POINT_SETTINGS
from tbshim._wandb import compat

# Starts and ends W&B runs, and looks after wandb's core process.

# SIGKILL takes effect at once, unless the process is stuck on a disk.
_KILL_SECONDS = 1
_NO_ANSWER = re.compile(r"deadline exceeded|giving up|timed out|did not respond")
_DELETED = "previously created and deleted"
_STATUS_IN_MESSAGE = re.compile(r"(?:error|HTTP|:) ?(40\d|410)\b")


def start_core() -> None:
    """Start wandb's core process. Threads that start runs at the same time would start one each."""
    wandb.setup(wandb.Settings(silent=True))


def is_server_error(error: Exception) -> bool:
    """Return whether a call has failed for want of the server's answer, whatever it was given."""
    return isinstance(error, wandb.errors.CommError)


def is_run_deleted_error(error: Exception) -> bool:
    return _DELETED in str(error) or "410" in _STATUS_IN_MESSAGE.findall(str(error))


def start(settings: Mapping[str, Any], config: Mapping[str, Any]) -> wandb.Run:
    """Start or resume a run that the script's own `wandb.init` does not see.

    Raises ServerUnreachable, RunDeleted, UploadStopped for any other lasting refusal, or
    StartRefused.
    """
    settings = {name: value for name, value in settings.items() if value is not None}
    session = wandb.setup()
    # WANDB_RESUME_FROM and its like are for one start alone, and WANDB_NAME and its like are not
    # for a run that this process has only joined. `settings` has them where they apply.
    names = (*START_POINT_SETTINGS, "resume", *(f"run_{label}" for label in LABELS))
    from_variables = {name: getattr(session.settings, name) for name in names}
    try:
        vars(session.settings).update(dict.fromkeys(from_variables))
        # wandb would add the values of `config-defaults.yaml` and `config_paths` as they are.
        config = plain_config(compat.default_config() | session.config, None) | dict(config)
        run = compat.init(settings=settings, config=config, reinit="create_new")
    except Exception as error:
        release_id(settings["run_id"], session)
        raise _diagnose(error, settings) from error
    finally:
        vars(session.settings).update(from_variables)
    try:
        compat.check_run(run, to_share=False)
    except compat.MissingInternal:
        run.finish(1)
        raise
    compat.hide_from_script(run)
    return run


def core_address() -> str:
    """Return the address of this process's wandb-core, which is started if need be."""
    wandb.setup()
    if address := os.environ.get("WANDB_SERVICE"):
        return address
    raise WandbUnusable("WANDB_SERVICE has been removed, so the program's run cannot be reached")


def handle_of(run: wandb.Run, is_script_run: bool) -> RunHandle:
    """Return what another process needs in order to `attach` to a run."""
    values = vars(run.settings)
    settings = {
        n: v for n, v in values.items() if isinstance(v, str | float | int | Sequence | dict)
    }
    may_have_definitions = is_script_run and compat.may_have_defined_metrics(run)
    return RunHandle(pickle.dumps((run, settings)), is_script_run, may_have_definitions)


def attach(handle: RunHandle) -> wandb.Run:
    """Return a Run that writes to another process's, and that `wandb.init` does not see.

    Both processes must use one wandb-core. Raises RunBroken.
    """
    try:
        run, settings = pickle.loads(handle.pickled)
        compat.attach(run, settings)
    except compat.MissingInternal:
        raise
    except Exception as error:
        raise RunBroken(
            f"the run cannot be reached in the trainer's wandb-core: {error}"
        ) from error
    return cast(wandb.Run, run)


def forget_if_core_is_dead(run: wandb.Run) -> None:
    """Make a run ignore later calls, which would raise, and let `wandb.init` start another core."""
    try:
        if not compat.has_begun_to_finish(run):
            run.status()
    except Exception:
        with contextlib.suppress(Exception):
            finish(run, 1)


def finish(run: wandb.Run, exit_code: int) -> None:
    """End a run, unless the script has begun to. Raises UploadStopped if its upload times out."""
    if compat.has_begun_to_finish(run):  # detaching it now would make the script's call raise
        return
    try:
        compat.detach_for_finish(run).finish(exit_code)
    except TimeoutError as error:
        raise UploadStopped("the upload did not finish in time") from error
    except Exception:
        release_id(run.id, compat.session_of(run))
        raise


def next_step(run: wandb.Run) -> int:
    """Return a run's next free `_step`; 0 for a shared run, which has none."""
    if run.settings.mode == "shared":
        return 0
    # A resumed run reports 0 until something is logged. An empty log would gain a timestamp
    # and become a row; this one holds no value at all.
    run.log({"_timestamp": {}}, commit=False)
    return int(run.step)


def is_alive(run: wandb.Run) -> bool:
    """Return whether the core process still answers for a run."""
    try:
        if run.settings.mode == "shared":
            run.status()
            return not compat.is_detached(run)
        next_step(run)
    except Exception:
        return False
    return True


def kill_core() -> None:
    """End the core process, unless the script needs it. At exit, wandb waits for it for ever."""
    if compat.may_script_have_a_run():
        return
    for core in compat.core_processes():
        with contextlib.suppress(psutil.Error):
            core.kill()
            core.wait(_KILL_SECONDS)
            tear_down()


def release_id(run_id: str, session: Any) -> None:
    """Let a run id be used again. Only a dead core process is torn down: that ends every run."""
    try:
        compat.release_run_id(run_id, session)
    except Exception:
        if not compat.is_torn_down(session):  # the next one may be the script's
            tear_down()


def tear_down() -> None:
    """End every run and the core process, and have wandb read its settings anew."""
    with contextlib.suppress(Exception, SystemExit):  # it raises either if the core is dead
        wandb.teardown()
    os.environ.pop("WANDB_SERVICE", None)


def _diagnose(error: Exception, settings: Mapping[str, Any]) -> Exception:
    """Return the exception that tells the uploader what a failed `wandb.init` means."""
    text = " ".join(str(error).split())
    statuses = {int(status) for status in _STATUS_IN_MESSAGE.findall(text)}
    if isinstance(error, wandb.errors.AuthenticationError) or 401 in statuses:
        return UploadStopped("W&B refused the API key")
    last_error = ""  # wandb retries a 409 until its time is up, and may then only say that
    if log := compat.latest_debug_log(settings["root_dir"], settings["run_id"]):
        last_error = log.take_error() or ""
        statuses.add(log.last_http_status() or 0)
    if 410 in statuses or _DELETED in text + last_error:  # any other 409 is a conflict that passes
        return RunDeleted(f"W&B says that run {settings['run_id']} was deleted")
    if HTTPStatus.TOO_MANY_REQUESTS in statuses:
        return RateLimited("W&B's rate limit has kept the run from starting")
    if not isinstance(error, wandb.errors.CommError | wandb.errors.UsageError):
        return StartRefused(f"wandb.init failed: {type(error).__name__}: {text}")
    if _NO_ANSWER.search(text):
        return ServerUnreachable(str(error))
    # It may be only the rewind or the fork that is forbidden.
    has_start_point = not settings.keys().isdisjoint(START_POINT_SETTINGS)
    if (isinstance(error, wandb.errors.UsageError) or 403 in statuses) and not has_start_point:
        return UploadStopped(f"W&B refused the run: {error}")
    return StartRefused(f"W&B did not take the run: {error}")


# The two kinds of run that a client uploads to: one that it owns, and one that it has joined.

_STATUS = re.compile(r"failed to upload: (4\d\d)")
_STATUSES_FOR_CONTENT = ("400", "413", "415", "422")


class OwnedRun:
    """A run that tbshim started. It ends it, and starts it again after a fault."""

    def __init__(self, run: wandb.Run) -> None:
        self.run = run
        self._log = compat.DebugLog(run.settings.log_internal)
        self.has_finished = False

    def lowest_free_step(self) -> int:
        """Nobody else moves this run's step, so there is no need to ask."""
        return 0

    def check(self) -> None:
        """Raise ConnectionError or UploadRefused if the run needs to be started again."""
        _check_core(self.run)
        _check_uploads(self._log)

    def finish(self, exit_code: int) -> None:
        """Raises as `check` does if rows were lost, and UploadStopped if time runs out."""
        finish(self.run, exit_code)
        _check_uploads(self._log)
        self.has_finished = True

    def has_ended_complete(self) -> bool:
        return self.has_finished

    def is_usable(self) -> bool:
        return False


class JoinedRun:
    """A run of the script's. Ending it, or starting it again, would break the script's calls."""

    def __init__(self, run: wandb.Run) -> None:
        self.run = run
        self._log = compat.DebugLog(run.settings.log_internal)
        self.has_finished = False

    def lowest_free_step(self) -> int:
        """A child process of the script may be logging to the run, too."""
        return next_step(self.run)

    def check(self) -> None:
        """As `OwnedRun.check`."""
        _check_core(self.run)
        _check_uploads(self._log)

    def finish(self, exit_code: int) -> None:
        """Leave the run open. Raises as `check` does if wandb has stopped uploading it."""
        _check_uploads(self._log)

    def has_ended_complete(self) -> bool:
        return self.has_finished and not self._log.fatal_upload_error()

    def is_usable(self) -> bool:
        return is_alive(self.run) and not self._log.fatal_upload_error()


def _check_core(run: wandb.Run) -> None:
    if not is_alive(run):
        raise ConnectionError("wandb's core process is gone")


def _check_uploads(log: compat.DebugLog) -> None:
    if failure := log.fatal_upload_error():
        raise _upload_error(failure)


def _upload_error(failure: str) -> Exception:
    status = _STATUS.search(failure)
    if status is None or status[1] == "401":  # starting the run again tells if the key is at fault
        return ConnectionError(failure)
    if status[1] in _STATUSES_FOR_CONTENT:
        return ContentRefused(failure)
    return UploadRefused(failure)
