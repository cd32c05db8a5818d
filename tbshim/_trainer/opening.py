"""Whether this rank logs, and the notes that each of its streams opens with."""

import os
import secrets
import sys
from pathlib import PurePath

import torch.distributed

from tbshim._base import redact, slurm
from tbshim._base.config import WandBConfig, run_settings, short_name
from tbshim._base.guard import Reporter
from tbshim._base.plain import plain_config
from tbshim._base.records import Note

_INTERPRETER = secrets.token_hex(4)


def opening_notes(cfg: WandBConfig, log_dir: str, reporter: Reporter) -> list[Note]:
    redact.remember(os.environ.get("WANDB_API_KEY"))
    redact.in_command_line(sys.argv)
    config, settings = plain_config(cfg.config, reporter), run_settings(cfg)
    settings["default_name"] = os.path.basename(short_name(PurePath(log_dir))) or "run"
    settings |= {"slurm": start} if (start := slurm.this_start()) else {}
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
        name = (
            "TBSHIM_RANK" if os.environ.get("TBSHIM_RANK", "").strip() == str(cfg.rank) else "rank"
        )
        raise ValueError(f"{name} is {cfg.rank}; use first, last, all or 0 to {world_size - 1}")
    return rank == {"first": 0, "last": world_size - 1}.get(str(cfg.rank), cfg.rank)
