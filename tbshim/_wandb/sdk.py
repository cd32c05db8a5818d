"""Starts and ends W&B runs, and looks after wandb's core process."""

import contextlib
import glob
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil
import wandb
from wandb.sdk.lib import wbauth
from wandb.sdk.wandb_setup import singleton  # unlike `wandb.setup`, it starts no core process

from tbshim._base import redact
from tbshim._base.config import BRANCHES, LABELS, WandBConfig
from tbshim._base.guard import Reporter
from tbshim._replica.link import GaveUp, Unreachable

# A sync or a standby must not describe its own machine and command as the run's.
NOT_THE_TRAINER = {"x_disable_meta": True, "x_disable_stats": True, "x_disable_machine_info": True}
NOT_THE_TRAINER |= {"disable_git": True, "disable_code": True, "disable_job_creation": True}
NOT_THE_TRAINER |= {"x_save_requirements": False, "save_code": False, "silent": True}
_PROBE_SECONDS = 10
_NO_ANSWER = re.compile(r"deadline exceeded|giving up|timed out|did not respond")
_STATUS = re.compile(r'"status":\d+')
_FATAL_UPLOAD = re.compile(rb"filestream: fatal error: ([^\n]{0,200})")


class Gone(GaveUp):
    """The server will not have this run id."""


def options_for(cfg: WandBConfig, reporter: Reporter) -> dict[str, Any]:
    """How to reach W&B: our defaults, then wandb's variables, then `cfg`. A wrong value raises."""
    of_run = {f"run_{name}": getattr(cfg, name) for name in LABELS}
    of_run |= {"run_id": cfg.run_id, "resume": cfg.resume}
    given = {name: getattr(cfg, name) for name in ("entity", "project", "save_code", "api_key")}
    given |= {"mode": cfg.mode, "base_url": cfg.base_url}
    given["root_dir"] = cfg.wandb_dir and os.path.abspath(cfg.wandb_dir)
    try:
        settings = wandb.Settings(
            console="off",  # Megatron prints its arguments, the API key among them
            quiet=True,
            init_timeout=30,
            finish_timeout=max(cfg.close_timeout, 1),
            finish_timeout_raises=True,
            stop_fn=lambda: reporter.say("W&B asked the run to stop; training goes on"),
        )
        settings.update_from_env_vars(dict(os.environ))
        settings.update_from_dict(given | of_run)
    except (ValueError, wandb.Error) as error:
        raise ValueError(redact.scrub(f"a W&B setting is wrong: {error}")) from None
    if redact.in_command_line(sys.argv):
        settings.x_disable_meta = True  # the metadata holds the command line
    names = settings.model_fields_set - {*of_run, *BRANCHES}
    return {name: getattr(settings, name) for name in names}


def options_of(run: wandb.Run) -> dict[str, Any]:
    """How the program's run reaches W&B."""
    mode = "offline" if run.offline else run.settings.mode
    key = {"api_key": run.settings.api_key} if run.settings.api_key else {}
    return {"mode": mode, "base_url": run.settings.base_url} | key


def mode_of(options: dict[str, Any]) -> str:
    """If it is unset: what `wandb offline` or `wandb disabled` left in wandb's settings file."""
    if "mode" not in options:
        options["mode"] = wandb.setup().settings.mode
    return str(options["mode"])


def lacks_key(settings: dict[str, Any]) -> bool:
    """Whether `wandb.init` would have to ask for a key."""
    if settings.get("api_key") or settings.get("identity_token_file"):
        return False
    server = wandb.Settings(base_url=settings["base_url"]) if "base_url" in settings else None
    session = wandb.setup(server).settings
    host = settings.get("base_url", session.base_url)
    return not (
        session.api_key
        or wbauth.session_credentials(host=host)
        or wbauth.read_netrc_auth(host=host)
    )


def start_core() -> None:
    """Before threads start runs, since each might start a core process of its own."""
    wandb.setup(wandb.Settings(silent=True))


def api(settings: dict[str, Any]) -> wandb.Api:
    if lacks_key(settings):
        raise GaveUp("there is no W&B API key; run wandb login")
    server = {"base_url": settings["base_url"]} if "base_url" in settings else None
    return wandb.Api(server, timeout=_PROBE_SECONDS, api_key=settings.get("api_key"))


def probe(settings: dict[str, Any]) -> None:
    """Raise Unreachable unless the server answers, sooner and more quietly than `wandb.init`."""
    try:
        api(settings)
    except wandb.Error as error:
        if _NO_ANSWER.search(str(error)):  # any other answer is for `start` to judge
            raise Unreachable("the server does not answer") from error


def start(options: Mapping[str, Any], config: Mapping[str, Any]) -> wandb.Run:
    """Start or resume a run that the program's own `wandb.init` does not see."""
    settings = {name: value for name, value in options.items() if value is not None}
    session = wandb.setup().settings
    asked = {name: getattr(session, name) for name in (*BRANCHES, "resume")}
    try:
        vars(session).update(dict.fromkeys(asked))  # WANDB_RESUME_FROM is for one start alone
        run = wandb.sdk.init(settings=settings, config=dict(config), reinit="create_new")
    except Exception as error:
        _free(settings["run_id"])
        raise _diagnosis(error, settings) from error
    finally:
        vars(session).update(asked)
    singleton().remove_active_run(run)
    return run


def finish(run: wandb.Run, exit_code: int) -> None:
    """The program may hold the Run object, so a copy is finished and the object goes quiet."""
    ending = object.__new__(type(run))
    vars(ending).update(
        {k: v for k, v in vars(run).items() if not callable(vars(wandb.Run).get(k))}
    )
    run._interface = None
    try:
        ending.finish(exit_code)
    except TimeoutError as error:
        raise GaveUp("the upload did not finish in time") from error
    except Exception:
        _free(run.id)
        raise


def starting_step(run: wandb.Run) -> int:
    """The next free step when a run was resumed, whatever has been logged since."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        state = Path(f"{run.settings.sync_file}.syncstate")
        return int(json.loads(state.read_bytes())["starting_step"])
    return int(getattr(run, "starting_step", 0))


def next_step(run: wandb.Run) -> int:
    if run.settings.mode == "shared":  # it has no step; this is a round trip all the same
        return 0 if run._interface and run.status() else -1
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


def kill_core() -> None:
    """wandb's exit handler waits without limit for a stuck core process, which only we need."""
    if singleton().most_recent_active_run is None:
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()
                    child.wait(1)
                    _teardown()


def _free(run_id: str) -> None:
    """Let a run id be used again. Only a dead core process is torn down: that ends every run."""
    try:
        singleton().assert_service().inform_finish(run_id)
    except Exception:
        _teardown()


def _teardown() -> None:
    with contextlib.suppress(Exception, SystemExit):  # it raises either if the core is dead
        wandb.teardown()
    os.environ.pop("WANDB_SERVICE", None)


def _diagnosis(error: Exception, settings: Mapping[str, Any]) -> Exception:
    text = " ".join(str(error).split())
    if isinstance(error, wandb.errors.AuthenticationError) or re.search(r"(error|HTTP) 401", text):
        return GaveUp("W&B refused the API key")
    if not isinstance(error, wandb.errors.CommError | wandb.errors.UsageError):
        return RuntimeError(f"wandb.init failed: {type(error).__name__}: {text}")
    # The error has the server's words. Only wandb's log has their status.
    logs = Path(settings["root_dir"]).glob(f"*wandb/run-*-{glob.escape(settings['run_id'])}*/logs")
    with contextlib.suppress(OSError, ValueError):
        text += " " + " ".join(_STATUS.findall((max(logs) / "debug-internal.log").read_text())[-1:])
    if re.search(r"(error|HTTP|:) ?(409|410)\b", text):
        return Gone(f"W&B refused the run: {error}")
    if _NO_ANSWER.search(text):
        return Unreachable(str(error))
    if isinstance(error, wandb.errors.UsageError) or re.search(r"(error|:) ?403\b", text):
        return GaveUp(f"W&B refused the run: {error}")
    return RuntimeError(f"W&B did not take the run: {error}")
