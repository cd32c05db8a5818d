"""Starts W&B runs and manages wandb's core process, through the SDK's public calls."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from pathlib import Path
from typing import Any

import psutil
import wandb

from tbshim._base import redact
from tbshim._base.config import WandBConfig
from tbshim._base.guard import Reporter

_PROBE_SECONDS = 10
_NO_ANSWER = re.compile(r"deadline exceeded|giving up|timed out|did not respond")
_FATAL_UPLOAD = re.compile(rb"filestream: fatal error: ([^\n]{0,200})")
_SETTING_OF_FIELD = {
    "entity": "entity",
    "project": "project",
    "save_code": "save_code",
    "tags": "run_tags",
    "name": "run_name",
    "notes": "run_notes",
    "resume": "resume",
    "run_id": "run_id",
    "api_key": "api_key",
    "mode": "mode",
    "group": "run_group",
    "job_type": "run_job_type",
    "base_url": "base_url",
}

_lock = threading.Lock()
_runs_in_use = 0


class Unreachable(Exception):
    """The server does not answer; it may later."""


class GaveUp(Exception):
    """Nothing more will reach this run."""


class Refused(GaveUp):
    """The server said no; asking again will not help."""


class KeyRefused(Refused):
    pass


def settings_for(cfg: WandBConfig, default_dir: Path, reporter: Reporter) -> dict[str, Any]:
    """wandb's settings: our defaults, then its variables, then `cfg`. A wrong one raises."""
    redact.remember(os.environ.get("WANDB_API_KEY"))
    given = {setting: getattr(cfg, name) for name, setting in _SETTING_OF_FIELD.items()}
    given["root_dir"] = cfg.wandb_dir and os.path.abspath(cfg.wandb_dir)
    for setting in ("run_name", "run_notes"):
        given[setting] = given[setting] and redact.scrub(str(given[setting]))
    try:
        settings = wandb.Settings(
            root_dir=str(default_dir),
            console="off",  # Megatron prints its arguments, the API key among them
            quiet=True,
            init_timeout=30,
            finish_timeout=max(cfg.close_timeout, 1),
            finish_timeout_raises=True,
            stop_fn=lambda: reporter.say("W&B asked the run to stop; training goes on"),
        )
        settings.update_from_env_vars(dict(os.environ))
        settings.update_from_dict({key: value for key, value in given.items() if value is not None})
    except (ValueError, wandb.Error) as error:
        raise ValueError(redact.scrub(f"a W&B setting is wrong: {error}")) from None
    if redact.in_command_line(sys.argv):
        settings.x_disable_meta = True  # the metadata holds the command line
    return {name: getattr(settings, name) for name in settings.model_fields_set}


def lacks_key(settings: dict[str, Any]) -> bool:
    """Whether `wandb.init` would have to ask for a key."""
    if settings.get("api_key") or settings.get("identity_token_file"):
        return False
    server = wandb.Settings(base_url=settings["base_url"]) if "base_url" in settings else None
    if wandb.setup(server).settings.api_key:
        return False
    return wandb.run is not None or not wandb.login(prompt=False, verify=False)


def default_mode() -> str:
    """The mode that `wandb offline` or `wandb disabled` left in wandb's settings file."""
    return str(wandb.setup().settings.mode)


def probe(settings: dict[str, Any]) -> None:
    """Raise Unreachable unless the server answers.

    A failed `wandb.init` blocks its run id until every run of the process has been ended, so
    the waiting is done here instead.
    """
    server = {"base_url": settings["base_url"]} if "base_url" in settings else None
    try:
        wandb.Api(server, timeout=_PROBE_SECONDS, api_key=settings.get("api_key"))
    except wandb.Error as error:
        if _NO_ANSWER.search(str(error)):  # any other answer is for `start` to judge
            raise Unreachable("the server does not answer") from error


def start(settings: dict[str, Any], config: dict[str, Any], as_global: bool) -> wandb.Run:
    """Start or resume a run. A global one becomes `wandb.run`."""
    _count_runs(+1)
    try:
        if as_global and wandb.run is None:
            run = wandb.init(settings=settings, config=dict(config), reinit="return_previous")
            if run.id == settings["run_id"]:
                return run
        return wandb.init(settings=settings, config=dict(config), reinit="create_new")
    except Exception as error:
        _count_runs(-1)
        reset_core()
        raise _diagnosis(error) from error


def finish(run: wandb.Run, exit_code: int) -> None:
    """Finish a run that `start` returned."""
    try:
        run.finish(exit_code)
    except TimeoutError as error:
        raise GaveUp("the upload did not finish in time") from error
    finally:
        _count_runs(-1)


def next_step(run: wandb.Run) -> int:
    # A resumed run reports 0 until something is logged. An empty log would gain a timestamp
    # and become a row; this one holds no value at all.
    run.log({"_timestamp": {}}, commit=False)
    return int(run.step)


def is_alive(run: wandb.Run) -> bool:
    try:
        return next_step(run) >= 0  # a round trip to the core process
    except Exception:
        return False


class UploadWatch:
    """After one 401, wandb stops uploading for good, and says so only in its own log."""

    def __init__(self, run: wandb.Run) -> None:
        self._path, self._read = run.settings.log_internal, 0

    def failure(self) -> str | None:
        with contextlib.suppress(OSError), open(self._path, "rb") as log:
            log.seek(self._read)
            for line in log:
                if fatal := _FATAL_UPLOAD.search(line):
                    return f"wandb stopped uploading: {fatal[1].decode(errors='ignore')}"
                if line.endswith(b"\n"):
                    self._read += len(line)
        return None


def reset_core() -> None:
    """Let the next run have a new core process, unless that would end someone's run."""
    with _lock:
        if not _core_processes() or (_runs_in_use == 0 and wandb.run is None):
            _teardown()


def kill_core() -> None:
    """wandb's own exit handler waits without limit for a stuck core process."""
    if processes := _core_processes():
        for process in processes:
            process.kill()
        psutil.wait_procs(processes, timeout=1)
        _teardown()


def _teardown() -> None:
    with contextlib.suppress(Exception, SystemExit):  # it raises either if the core is dead
        wandb.teardown()
    os.environ.pop("WANDB_SERVICE", None)


def _core_processes() -> list[psutil.Process]:
    processes = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.name() == "wandb-core" and child.status() != psutil.STATUS_ZOMBIE:
                processes.append(child)
    return processes


def _count_runs(change: int) -> None:
    global _runs_in_use
    with _lock:
        _runs_in_use += change


def _diagnosis(error: Exception) -> Exception:
    text = " ".join(str(error).split())
    if isinstance(error, wandb.errors.AuthenticationError) or re.search(r"(error|HTTP) 401", text):
        return KeyRefused("W&B refused the API key")
    if not isinstance(error, wandb.errors.CommError | wandb.errors.UsageError):
        return RuntimeError(f"wandb.init failed: {type(error).__name__}: {text}")
    if _NO_ANSWER.search(text) and "HTTP 409" not in text:  # wandb retries a deleted run's 409
        return Unreachable(text)
    return Refused(f"W&B refused the run: {text}")


def _forget_parent() -> None:
    global _lock, _runs_in_use
    _lock, _runs_in_use = threading.Lock(), 0


os.register_at_fork(after_in_child=_forget_parent)
