"""The ways to log that the benchmark compares, and how to count what each really wrote."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorboardX
import torch.utils.tensorboard
import wandb

import tbshim
from tbshim._folder.event_files import read_events

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from offline_file import read_records

TAGS = [f"metric-{index}" for index in range(20)]
VS_TAGS = [f"{tag} vs samples" for tag in TAGS[:10]]
SCALARS_A_STEP = len(TAGS) + len(VS_TAGS)


@dataclass
class Contender:
    writer: Any = None
    run: Any = None
    logs_rows: bool = False
    feeds_wandb: bool = False  # through tbshim
    logs_scalars: bool = True

    def log_step(self, step: int, values: list[Any]) -> None:
        if self.writer and self.logs_scalars:
            add_scalar, samples = self.writer.add_scalar, step * 512
            for tag, value in zip(TAGS, values, strict=True):
                add_scalar(tag, value, step)
            for tag, value in zip(VS_TAGS, values, strict=False):
                add_scalar(tag, value, samples)
        if self.logs_rows:
            self.run.log(dict(zip(TAGS, values, strict=True)), step=step, commit=True)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        if self.run:
            self.run.finish()


def _tbshim(folder: str, **settings: Any) -> Contender:
    config = tbshim.WandBConfig(**{"mode": "offline"} | settings)
    writer = tbshim.SummaryWriter(folder, max_queue=1000, config=config)
    _ = writer.url  # starts the run
    return Contender(writer, feeds_wandb=config.mode != "disabled")


def _beside_init(folder: str, logs_rows: bool = False) -> Contender:
    run = _run(folder)
    writer = tbshim.SummaryWriter(folder, max_queue=1000)
    _ = writer.url  # starts the upload
    return Contender(writer, run, logs_rows, feeds_wandb=True, logs_scalars=not logs_rows)


def _torch(folder: str) -> Any:
    return torch.utils.tensorboard.SummaryWriter(folder, max_queue=1000)


def _tensorboardx(folder: str) -> Any:
    return tensorboardX.SummaryWriter(folder, max_queue=1000)


def _run(folder: str, **options: Any) -> Any:
    return wandb.init(mode="offline", dir=folder, **options)


def _sync_tensorboard(folder: str) -> Contender:
    run = _run(folder, sync_tensorboard=True)
    return Contender(_torch(folder), run)


CONTENDERS: dict[str, Callable[[str], Contender]] = {
    "tbshim": _tbshim,
    "tbshim, with wandb.init": _beside_init,
    'tbshim, mode="disabled"': lambda folder: _tbshim(folder, mode="disabled"),
    "torch": lambda folder: Contender(_torch(folder)),
    "tensorboardX": lambda folder: Contender(_tensorboardx(folder)),
    "torch + sync_tensorboard": _sync_tensorboard,
    "tensorboardX + wandb.log": lambda folder: Contender(_tensorboardx(folder), _run(folder), True),
    "wandb.log alone": lambda folder: Contender(None, _run(folder), True),
}
# Scripts that log only with `wandb.log`.
ROW_LOGGERS: dict[str, Callable[[str], Contender]] = {
    "beside tbshim": lambda folder: _beside_init(folder, logs_rows=True),
    "wandb alone": CONTENDERS["wandb.log alone"],
}


def scalars_in_event_files(folder: Path) -> int:
    return sum(
        len(stored.event.summary.value)
        for path in folder.glob("*tfevents*")
        for stored in read_events(path, 0, path.stat().st_size, print)
    )


def points_in_wandb(folder: Path, names: Iterable[str] = TAGS) -> int:
    """Only the series on the step axis count: sync_tensorboard also sends the others."""
    tags = set(names)
    return sum(
        (item.key or item.nested_key[0]) in tags and item.nested_key[1:] in ([], ["_type"])
        for path in folder.glob("wandb/offline-run-*/*.wandb")
        for record in read_records(path)
        for item in record.history.item
    )
