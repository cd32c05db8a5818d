"""Whether this rank logs, and what each of its streams opens with."""

import functools
import os
import secrets
import socket
import sys
from typing import Any, NamedTuple

from tbshim._base import redact, slurm
from tbshim._base.git import git
from tbshim._base.plain import plain_config
from tbshim._base.reporter import Reporter, report_background_error
from tbshim._base.threads.worker import Worker
from tbshim._folder.events.file_names import this_origin
from tbshim._folder.storage.log_folder import LogFolder
from tbshim._settings.config import WandBConfig
from tbshim._settings.defaults import default_run_name, run_settings, wandb_setting, withheld
from tbshim._writer.queue.recorder import Opening

# Together, these tell one launch from the next wherever its launcher allows that.
_LAUNCH_VARIABLES = (
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
)
_RESTART_COUNTS = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
# git takes milliseconds. On a file system that hangs, the job goes on without its commit.
_GIT_SECONDS = 2
# With the pid, this tells one process from every other that has written in a folder.
_INTERPRETER = secrets.token_hex(4)


class Rank(NamedTuple):
    """Where a process stands in its job."""

    rank: int
    world_size: int


def opening_for(
    config: WandBConfig, log_folder: LogFolder, job: str, reporter: Reporter
) -> Opening:
    """Return a writer's settings and config, redacted.

    Writers that a process has open on one folder at the same time have the same `job`.
    """
    run_config = plain_config(config.config, reporter)
    settings = settings_of_run(config, log_folder, of_session={})
    settings["folder"] = str(log_folder)
    settings["origin"] = this_origin()
    settings["mode"] = config.mode
    settings["process"] = f"{_INTERPRETER}.{os.getpid()}"
    settings["job"] = job
    if hasattr(sys, "ps1"):  # IPython sets it too
        settings["is_interactive"] = True
    rank, world_size = process_rank(config)
    if world_size > 1:
        launch = [str(world_size), *(os.environ.get(name, "") for name in _LAUNCH_VARIABLES)]
        settings |= {"launch": ",".join(launch), "rank": rank}
    if any(os.environ.get(name, "").strip().strip("0") for name in _RESTART_COUNTS):
        settings["is_restart"] = True
    if job_id := os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID"):
        settings["scheduler_job"] = job_id.strip()
    if start := slurm.this_start():
        settings["slurm"] = start
    settings |= _describe_process(settings.get("withheld", []))
    return Opening(settings, run_config)


def settings_of_run(
    config: WandBConfig, log_folder: LogFolder, of_session: dict[str, Any]
) -> dict[str, Any]:
    """As `run_settings`, for this folder and this rank."""
    settings = run_settings(config, of_session)
    if kept_back := withheld(of_session):
        settings["withheld"] = kept_back
    settings["default_name"] = default_run_name(log_folder.path)
    if config.rank == "all":
        run_key = f"rank{process_rank(config).rank}"
        settings["slot"] = run_key
        settings.setdefault("group", log_folder.path.name)
        for name in settings.keys() & {"run_id", "name", "default_name"}:
            settings[name] += f"-{run_key}"
    return settings


def process_rank(config: WandBConfig) -> Rank:
    """Return the rank from the fork's arguments, else torch.distributed, else the launcher."""
    if config._rank_and_world_size:
        return Rank(*config._rank_and_world_size)
    distributed = sys.modules.get("torch.distributed")  # the program may have no torch
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Rank(distributed.get_rank(), distributed.get_world_size())
    for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank in os.environ and size in os.environ:
            return Rank(int(os.environ[rank]), int(os.environ[size]))
    return Rank(0, 1)


def logs_on_this_rank(config: WandBConfig) -> bool:
    """Raises ValueError if the config names a rank that the job does not have."""
    if config.rank in (None, "all"):
        return True
    rank, world_size = process_rank(config)
    if config.rank == "first":
        return rank == 0
    if config.rank == "last":
        return rank == world_size - 1
    if isinstance(config.rank, int) and config.rank >= world_size:
        name = "rank"
        if os.environ.get("TBSHIM_RANK", "").strip() == str(config.rank):
            name = "TBSHIM_RANK"
        raise ValueError(f"{name} is {config.rank}; use first, last, all or 0 to {world_size - 1}")
    return rank == config.rank


def _describe_process(kept_back: list[str]) -> dict[str, Any]:
    """Return the command line, host and git commit, for a run that is synced later or rebuilt."""
    described: dict[str, Any] = {}
    if "command" not in kept_back:
        described["command"] = redact.command_line(list(map(str, sys.argv)))
    if "host" not in kept_back:
        described["host"] = redact.scrub(wandb_setting("host", {}) or socket.gethostname())
    if "git_commit" not in kept_back:
        described["git_commit"] = wandb_setting("git_commit", {}) or _git_commit()
    return described


@functools.cache
def _git_commit() -> str | None:
    """Return the commit of the working folder. It is looked up once, like the process's code."""
    found: list[str] = []

    def look_up() -> None:
        root = wandb_setting("git_root", {}) or "."
        found.append(git(root, "rev-parse", "--quiet", "--verify", "HEAD").strip())

    Worker("git", report_background_error).put(look_up).wait(_GIT_SECONDS)
    return next(filter(None, found), None)
