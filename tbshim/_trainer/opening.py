"""Whether this rank logs, and the notes that each of its streams opens with."""

import os
import secrets
import sys

import torch.distributed

from tbshim._base import redact
from tbshim._base.config import WandBConfig, run_settings
from tbshim._base.guard import Reporter
from tbshim._base.plain import plain_config
from tbshim._base.records import Note

_GENERIC_NAMES = ("", "tensorboard", "tb", "logs", "log", "runs", "events", "summaries")
_INTERPRETER = secrets.token_hex(4)


def opening_notes(cfg: WandBConfig, log_dir: str, reporter: Reporter) -> list[Note]:
    redact.remember(os.environ.get("WANDB_API_KEY"))
    redact.in_command_line(sys.argv)
    config, settings = plain_config(cfg.config, reporter), run_settings(cfg)
    parts = [part for part in log_dir.split("/") if part.lower() not in _GENERIC_NAMES]
    settings["default_name"] = parts[-1] if parts else "run"
    settings |= {"mode": cfg.mode, "process": f"{_INTERPRETER}.{os.getpid()}"}
    if cfg.rank == "all":
        slot = settings["slot"] = f"rank{process_rank(cfg)[0]}"
        settings.setdefault("group", os.path.basename(log_dir))
        for name in settings.keys() & {"run_id", "name", "default_name"}:
            settings[name] += f"-{slot}"
    return [Note("settings", settings), Note("config", config)]


def process_rank(cfg: WandBConfig) -> tuple[int, int]:
    """This process's rank, and the world size."""
    if cfg._rank_and_world_size:
        return cfg._rank_and_world_size
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for rank, size in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    return 0, 1


def logs_on_this_rank(cfg: WandBConfig) -> bool:
    if cfg.rank in (None, "all"):
        return True
    rank, world_size = process_rank(cfg)
    if isinstance(cfg.rank, int) and cfg.rank >= world_size:
        raise ValueError(f"rank is {cfg.rank}; use first, last, all or 0 to {world_size - 1}")
    return rank == {"first": 0, "last": world_size - 1}.get(str(cfg.rank), cfg.rank)
