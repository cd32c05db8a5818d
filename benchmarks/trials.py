"""One measurement each. `bench.py` runs every trial in a fresh process."""

import contextlib
import io
import logging
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import family
import numpy as np
import psutil
import torch
import wandb
from contenders import (
    CONTENDERS,
    ROW_LOGGERS,
    SCALARS_A_STEP,
    TAGS,
    Contender,
    points_in_wandb,
    scalars_in_event_files,
)

import tbshim
import tbshim.__main__

logging.getLogger("tbshim").setLevel(logging.ERROR)  # outputs are read back instead

WORK_SECONDS = 0.010
# The first holds the GIL. The second lets go of it all the time, as a launch-bound step does.
WORK = {"pure Python": lambda: None, "torch operations": torch.ones(8).neg_}
VALUES = {
    "floats": float,
    "CPU tensors": torch.tensor,
    "ints": lambda value: int(1 / value),
    "NumPy numbers": np.float32,
}
MEDIA_CALLS = 20
Figures = dict[str, float]


def burst(folder: Path, name: str, steps: int, kind: str) -> Figures:
    """Log as fast as the writer allows."""
    family.adopt_orphans()
    contender = CONTENDERS[name](str(folder))
    values = [[VALUES[kind](_value(step, n)) for n in range(len(TAGS))] for step in range(steps)]
    # After a fork, the first write to each page of the heap is slow.
    assert [n + offset for n in range(500_000) for offset in (0.5, 1000)]
    time.sleep(1 + random.random())  # so that a burst meets tbshim's timer by chance alone
    core, cpu, own_cpu = family.cpu_seconds(), time.process_time(), time.thread_time()
    start = time.perf_counter()
    for step, row in enumerate(values):
        contender.log_step(step, row)
    logged, own_cpu = time.perf_counter(), time.thread_time() - own_cpu
    contender.close()
    per_scalar = 1e6 / (steps * SCALARS_A_STEP)
    figures = {
        "caller": (logged - start) * per_scalar,
        "caller cpu": own_cpu * per_scalar,
        "cpu": (time.process_time() - cpu) * per_scalar,
        "close": time.perf_counter() - logged,
        "core cpu": (family.cpu_seconds() - core) * per_scalar,
    }
    figures["all cpu"] = figures["cpu"] + figures["core cpu"]
    _check_whole(folder, contender, steps)
    return figures


def busy_loop(folder: Path, name: str, steps: int) -> Figures:
    """Each step holds the GIL for 10 ms of its own CPU time; all other time counts as added."""
    contender = CONTENDERS[name](str(folder)) if name in CONTENDERS else Contender()
    start = time.perf_counter()
    for step in range(steps):
        _work(WORK["pure Python"])
        contender.log_step(step, [_value(step, index) for index in range(len(TAGS))])
    logged = time.perf_counter()
    pending = contender.writer.stats()["wandb"]["pending"] if contender.feeds_wandb else 0
    contender.close()
    closed = time.perf_counter()
    figures = {
        "added": ((logged - start) / steps - WORK_SECONDS) * 1e3,
        "with close": ((closed - start) / steps - WORK_SECONDS) * 1e3,
        "queued": 100 * pending / (steps * len(TAGS)),
    }
    _check_whole(folder, contender, steps)
    return figures


def media(folder: Path, name: str, method: str, shape: tuple[int, ...]) -> Figures:
    """Calls come far enough apart for each to be encoded before the next."""
    contender, callers = CONTENDERS[name](str(folder)), []
    values = torch.randn(shape) if method == "add_histogram" else torch.rand(shape)
    for step in range(MEDIA_CALLS + 1):
        start = time.perf_counter()
        getattr(contender.writer, method)("media", values, step)
        callers.append(time.perf_counter() - start)
        time.sleep(0.1)
        if step == 0:  # it imports what it needs
            contender.writer.flush()
            if contender.feeds_wandb:
                contender.writer.flush_all()
            time.sleep(2)
            cpu = time.process_time()
    contender.close()
    figures = {"cpu": (time.process_time() - cpu) / MEDIA_CALLS * 1e3}
    require(scalars_in_event_files(folder), MEDIA_CALLS + 1, "the event files")
    if contender.feeds_wandb:
        require(points_in_wandb(folder, ["media"]), MEDIA_CALLS + 1, "W&B")
    return figures | {"caller": statistics.mean(callers[1:]) * 1e3}


def many_tags(folder: Path, count: str) -> Figures:
    contender, tags = CONTENDERS["tbshim"](str(folder)), [f"t{n}" for n in range(int(count))]
    start = time.perf_counter()
    for step in range(3):
        for tag in tags:
            contender.writer.add_scalar(tag, 0.5, step)
    contender.close()
    figures = {"seconds": time.perf_counter() - start}
    require(points_in_wandb(folder, tags), 3 * len(tags), "W&B")
    return figures


def healing(folder: Path, name: str, scalars: int, work: str) -> Figures:
    """10 ms steps in a restarted job, until its run has every earlier point."""
    steps, added = scalars // len(TAGS), []
    writer = tbshim.SummaryWriter(folder, config=tbshim.WandBConfig(mode="offline"))
    if "wandb.init" in name:
        wandb.init(mode="offline", dir=folder, resume="allow")
    start = time.perf_counter()
    while writer.stats()["wandb"]["delivered"] < scalars:
        for _ in range(50):
            before = time.perf_counter()
            _work(WORK[work])
            writer.add_scalar(TAGS[0], 0.5, steps + len(added))
            added.append((time.perf_counter() - before - WORK_SECONDS) * 1e3)
    figures = {"worst": max(added), "p99": float(np.percentile(added, 99))}
    figures |= {"mean": statistics.mean(added), "seconds": time.perf_counter() - start}
    writer.close(), wandb.finish()
    require(points_in_wandb(folder), scalars + len(added), "W&B")
    return figures


def flushes(folder: Path, url: str) -> Figures:
    """The store is in memory, so all the time is tbshim's own."""
    os.environ["XDG_STATE_HOME"] = str(folder)
    seconds = []
    with tbshim.SummaryWriter(url, config=tbshim.WandBConfig(mode="disabled")) as writer:
        for step in range(1100):
            writer.add_scalar(TAGS[0], 0.5, step)
            start = time.perf_counter()
            writer.flush()
            seconds.append(time.perf_counter() - start)
    require(writer.stats()["tensorboard"]["delivered"], len(seconds), "the store")
    first, last = statistics.median(seconds[:100]), statistics.median(seconds[-100:])
    return {"first": first * 1e3, "last": last * 1e3}


def launch_bound(folder: Path, name: str, steps: int) -> Figures:
    """Each step launches 200 small kernels, then logs CUDA scalars."""
    contender = CONTENDERS[name](str(folder)) if name in CONTENDERS else Contender()
    state = torch.ones(len(TAGS), device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    for step in range(steps):
        for _ in range(200):
            state.add_(1)
        contender.log_step(step, list(state.unbind()))
    torch.cuda.synchronize()
    figures = {"step": (time.perf_counter() - start) / steps * 1e3}
    contender.close()
    _check_whole(folder, contender, steps)
    return figures


def long_run(folder: Path, steps: int) -> Figures:
    """One paced run, sampled after a tenth of its steps and at its end."""
    family.adopt_orphans()
    contender, figures = CONTENDERS["tbshim"](str(folder)), {}
    cpu = time.process_time()
    for step in range(steps):
        contender.log_step(step, [_value(step, index) for index in range(len(TAGS))])
        if step % 1000 == 999:
            while contender.writer.stats()["wandb"]["pending"] > 1000 * len(TAGS):
                time.sleep(0.05)
        if step + 1 in (steps // 10, steps):
            label = "early" if step + 1 < steps else "late"
            spent = time.process_time() - cpu
            figures[f"{label} cpu"] = spent / ((step + 1) * SCALARS_A_STEP) * 1e6
            figures[f"{label} memory"] = _peak_megabytes()
            figures[f"{label} core memory"] = sum(c.memory_info().rss for c in _cores()) / 1e6
    contender.close()
    _check_whole(folder, contender, steps)
    return figures


def steady(folder: Path, rate: str, seconds: int) -> Figures:
    """Log so many points a second, all of them for W&B, and watch a leader's uploader process."""
    family.adopt_orphans()
    writer = CONTENDERS["tbshim"](str(folder)).writer
    (side,) = family.uploader_processes()
    steps, start, backlog, memory = int(rate) * seconds // len(TAGS), time.perf_counter(), [], []
    for step in range(steps):
        for index, tag in enumerate(TAGS):
            writer.add_scalar(tag, _value(step, index), step)
        if step % 20 == 0:
            time.sleep(max(0, start + seconds * step / steps - time.perf_counter()))
        if step % (steps // 100) == 0:
            backlog.append(writer.stats()["wandb"]["pending"] / int(rate))
            memory.append(side.memory_info().rss / 1e6)
    logged = time.perf_counter()
    writer.close()
    figures = {"rate": steps * len(TAGS) / (logged - start), "close": time.perf_counter() - logged}
    for name, samples in {"backlog": backlog, "memory": memory}.items():
        figures |= {f"early {name}": max(samples[10:30]), f"late {name}": max(samples[80:])}
    require(points_in_wandb(folder), steps * len(TAGS), "W&B")
    return figures


def rows(folder: Path, name: str, width: int, values_a_second: int, seconds: int) -> Figures:
    """A script with a run of its own calls `wandb.log` with so many numbers, at a steady rate."""
    contender, keys = ROW_LOGGERS[name](str(folder)), [f"train/metric-{n}" for n in range(width)]
    steps, backlog = values_a_second * seconds // width, [0.0]
    values = [{key: _value(step, n) for n, key in enumerate(keys)} for step in range(100)]
    start, cpu = time.perf_counter(), time.process_time()
    for step in range(steps):
        wandb.log(values[step % 100], step=step)
        if step % 10 == 0:
            time.sleep(max(0, start + seconds * step / steps - time.perf_counter()))
        if contender.writer and step % (steps // 20) == 0:
            backlog.append(contender.writer.stats()["wandb"]["pending"] / values_a_second)
    logged, memory = time.perf_counter(), psutil.Process().memory_info().rss / 1e6
    contender.close()
    figures = {"cpu": (time.process_time() - cpu) / steps * 1e6, "memory": memory}
    figures |= {"rate": steps * width / (logged - start), "end": time.perf_counter() - logged}
    require(points_in_wandb(folder, keys), steps * width, "W&B")
    return figures | {"backlog": max(backlog)}


def follower(folder: Path) -> Figures:
    """The memory of the uploader process of a writer whose run another process holds."""
    family.adopt_orphans()
    source = "import sys, tbshim\nconfig = tbshim.WandBConfig(mode='offline')\n"
    source += "writer = tbshim.SummaryWriter(sys.argv[1], config=config)\n"
    source += "writer.add_scalar('eval', 1.0, 1), writer.url, print(flush=True), sys.stdin.read()"
    leader = CONTENDERS["tbshim"](str(folder))
    (leaders,) = family.uploader_processes()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", source, folder], **pipes) as evaluator:
        evaluator.stdout.readline()
        time.sleep(5)
        (memory,) = [p.memory_full_info() for p in family.uploader_processes() if p != leaders]
    leader.close()
    return {"resident": memory.rss / 1e6, "own": memory.uss / 1e6}


def write_events(folder: Path, scalars: int) -> Figures:
    with tbshim.SummaryWriter(folder, config=tbshim.WandBConfig(mode="disabled")) as writer:
        for step in range(scalars // len(TAGS)):
            for index, tag in enumerate(TAGS):
                writer.add_scalar(tag, _value(step, index), step)
            if step % 10_000 == 0:
                writer.flush()
    return {}


def sync(folder: Path, scalars: int) -> Figures:
    sys.argv = ["tbshim", "sync", str(folder), "--mode=offline"]
    start = time.perf_counter()
    quiet = io.StringIO()
    with contextlib.suppress(SystemExit), redirect_stdout(quiet), redirect_stderr(quiet):
        tbshim.__main__.main()
    figures = {"seconds": time.perf_counter() - start, "memory": _peak_megabytes()}
    require(points_in_wandb(folder), scalars, "W&B")
    return figures


def write_branches(folder: Path, scalars: int) -> Figures:
    """Ten attempts, each of which begins a hundredth of its steps before the last one ended."""
    steps = scalars // len(TAGS) // 10
    for attempt in range(10):
        first = attempt * (steps - steps // 100)
        with tbshim.SummaryWriter(folder, config=tbshim.WandBConfig(mode="disabled")) as writer:
            for step in range(first, first + steps):
                for index, tag in enumerate(TAGS):
                    writer.add_scalar(tag, _value(step, index + attempt), step)
                if step % 10_000 == 0:
                    writer.flush()
    return {}


def upload_branches(folder: Path, command: str, scalars: int) -> Figures:
    """The command runs in a process of its own, whose memory is sampled."""
    arguments = [sys.executable, "-m", "tbshim", command, str(folder), "--mode=offline"]
    start, memory = time.perf_counter(), 0
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            memory = max(memory, process.memory_info().rss)
        time.sleep(0.05)
    figures = {"seconds": time.perf_counter() - start, "memory": memory / 1e6}
    replaced = 9 * scalars // 1000 * (command == "rebuild")
    require(points_in_wandb(folder), scalars - replaced, "W&B")
    return figures


def plain_rows(folder: Path, scalars: int) -> Figures:
    start = time.perf_counter()
    contender, steps = CONTENDERS["wandb.log alone"](str(folder)), scalars // len(TAGS)
    for step in range(steps):
        contender.log_step(step, [_value(step, index) for index in range(len(TAGS))])
    contender.close()
    figures = {"seconds": time.perf_counter() - start, "memory": _peak_megabytes()}
    _check_whole(folder, contender, steps)
    return figures


def _work(operation: Callable[[], object]) -> None:
    until = time.thread_time() + WORK_SECONDS
    while time.thread_time() < until:
        operation()


def _value(step: int, index: int) -> float:
    return 1 / (step + index + 3)


def _cores() -> list[psutil.Process]:
    return [
        child for child in psutil.Process().children(recursive=True) if child.name() == "wandb-core"
    ]


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def _check_whole(folder: Path, contender: Contender, steps: int) -> None:
    if contender.writer:
        require(scalars_in_event_files(folder), steps * SCALARS_A_STEP, "the event files")
    if contender.run or contender.feeds_wandb:
        require(points_in_wandb(folder), steps * len(TAGS), "W&B")


class DroppedPoints(Exception):
    pass


def require(found: int, expected: int, where: str) -> None:
    if found != expected:
        raise DroppedPoints(f"{found:,} of {expected:,} points in {where}")
