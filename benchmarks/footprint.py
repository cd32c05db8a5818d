"""What a job leaves in its log folder, and how long `close()` takes. Online, with the stand-in."""

import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch.utils.tensorboard
import wandb
from contenders import TAGS, Contender, scalars_in_event_files
from trials import Figures, require

import tbshim

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from standin import StandIn

STEPS = 2000
EPOCHS = 12
STEPS_AN_EPOCH = 10
# wandb's `init` and `finish` wait for the end of an outage, so the trial has to end it.
OUTAGE_SECONDS = 30

WAYS: dict[str, Callable[[Path], Contender]] = {
    "tbshim": lambda logs: Contender(tbshim.SummaryWriter(logs), feeds_wandb=True),
    "torch": lambda logs: Contender(torch.utils.tensorboard.SummaryWriter(logs)),
    "wandb alone": lambda logs: Contender(run=wandb.init(dir=logs)),
}


def one_writer(folder: Path, name: str, has_outage: bool) -> Figures:
    """The outage begins halfway through the steps, once the run has started."""
    server, logs = _start_server(folder), folder / "logs"
    contender = WAYS[name](logs)
    _train(contender, range(STEPS // 2))
    if contender.feeds_wandb:
        _ = contender.writer.url  # waits for the start
    if has_outage:
        _begin_outage(server)
    _train(contender, range(STEPS // 2, STEPS))
    start = time.perf_counter()
    contender.close()
    figures = {"close": time.perf_counter() - start}
    _finish_and_check(contender, server, logs, STEPS)
    files = [path for path in logs.rglob("*") if path.is_symlink() or path.is_file()]
    return figures | {
        "files": len(files),
        "size": sum(path.lstat().st_size for path in files) / 1e6,
    }


def writer_in_each_epoch(folder: Path, name: str, has_outage: bool) -> Figures:
    """Each epoch opens a writer or a run, logs and closes it. The outage begins with the second."""
    server, logs, seconds = _start_server(folder), folder / "logs", []
    for epoch in range(EPOCHS):
        if has_outage and epoch == 1:
            _begin_outage(server)
        start = time.perf_counter()
        contender = WAYS[name](logs)
        _train(contender, range(epoch * STEPS_AN_EPOCH, (epoch + 1) * STEPS_AN_EPOCH))
        contender.close()
        seconds.append(time.perf_counter() - start)
    _finish_and_check(contender, server, logs, EPOCHS * STEPS_AN_EPOCH)
    return {
        "first": seconds[0],
        "second": seconds[1],
        "later": statistics.median(seconds[2:]) * 1e3,
        "worst": max(seconds[2:]) * 1e3,
        "runs": len(server.runs),
    }


def _start_server(folder: Path) -> StandIn:
    server = StandIn()
    os.environ.update(WANDB_BASE_URL=server.url, WANDB_API_KEY="madeup00" * 5, WANDB_PROJECT="p")
    os.environ.update(XDG_CACHE_HOME=str(folder / "cache"), XDG_STATE_HOME=str(folder / "state"))
    (folder / "logs").mkdir()
    return server


def _begin_outage(server: StandIn) -> None:
    server.set_fault(503)
    ending = threading.Timer(OUTAGE_SECONDS, server.set_fault, [None])
    ending.daemon = True
    ending.start()


def _train(contender: Contender, steps: range) -> None:
    for step in steps:
        row = {tag: 1 / (step + index + 3) for index, tag in enumerate(TAGS)}
        if contender.run:
            contender.run.log(row, step=step)
        else:
            for tag, value in row.items():
                contender.writer.add_scalar(tag, value, step)


def _finish_and_check(contender: Contender, server: StandIn, logs: Path, steps: int) -> None:
    server.set_fault(None)
    if contender.feeds_wandb:
        contender.writer.finish()
    if contender.writer:
        require(scalars_in_event_files(logs), steps * len(TAGS), "the event files")
    if contender.run or contender.feeds_wandb:
        rows = [row for run in server.runs.values() for row in run.rows]
        require(sum(tag in row for row in rows for tag in TAGS), steps * len(TAGS), "W&B")
