"""Measures tbshim beside the other ways to log, and prints Markdown tables. W&B is offline."""

import argparse
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import trials
from contenders import CONTENDERS
from trials import Figures

NO_LOGGING = "no logging"
Samples = dict[str, list[Figures]]


def measure(trial: Callable[..., Figures], *arguments: Any, folder: str | None = None) -> Figures:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(trial, Path(folder or scratch), *arguments).result()


def interleaved(names: Iterable[str], rounds: int, trial: Any, *arguments: Any) -> Samples:
    samples: Samples = defaultdict(list)
    for name in list(names) * rounds:
        try:
            samples[name].append(measure(trial, name, *arguments))
        except trials.DroppedPoints as error:
            print(f"{name}: this run does not count: {error}", flush=True)
    return samples


def print_table(title: str, columns: dict[str, str], samples: Samples) -> None:
    """Each cell is a median, with the lowest and the highest run."""
    print(f"\n| {title} | {' | '.join(columns.values())} |\n{'|---' * (len(columns) + 1)}|")
    for name, runs in samples.items():
        cells = []
        for values in ([run[column] for run in runs] for column in columns):
            spread = f" ({min(values):.3g}-{max(values):.3g})" if len(set(values)) > 1 else ""
            cells.append(f"{statistics.median(values):.3g}{spread}" if values else "dropped points")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cost(options: argparse.Namespace) -> None:
    columns = {
        "caller": "caller, µs",
        "caller cpu": "caller's CPU, µs",
        "cpu": "process CPU, µs",
        "core cpu": "wandb core CPU, µs",
        "close": "close, s",
    }
    for title, as_tensors in (("floats", False), ("CPU tensors", True)):
        samples = interleaved(CONTENDERS, options.rounds, trials.burst, options.steps, as_tensors)
        print_table(title, columns, samples)


def loop(options: argparse.Namespace) -> None:
    names = [NO_LOGGING, *CONTENDERS]
    samples = interleaved(names, options.rounds, trials.busy_loop, options.steps // 2)
    columns = {
        "added": "added to a step, ms",
        "with close": "the same with close, ms",
        "queued": "left in tbshim's queue, %",
    }
    print_table("10 ms steps", columns, samples)


def cuda(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        print("\nCUDA: skipped, since there is no GPU")
        return
    names = [NO_LOGGING, "tbshim", "torch"]
    samples = interleaved(names, options.rounds, trials.launch_bound, options.steps)
    print_table("launch-bound loop", {"step": "step, ms"}, samples)


def long(options: argparse.Namespace) -> None:
    figures = measure(trials.long_run, options.long_steps)
    columns = {"cpu": "process CPU, µs", "memory": "peak MB", "core memory": "wandb core MB"}
    marks = {"early": options.long_steps // 10, "late": options.long_steps}
    samples = {
        f"{steps:,}": [{column: figures[f"{mark} {column}"] for column in columns}]
        for mark, steps in marks.items()
    }
    print_table("steps", columns, samples)


def sync(options: argparse.Namespace) -> None:
    samples: Samples = defaultdict(list)
    small, large = options.long_steps, 10 * options.long_steps
    for scalars in [small] * min(3, options.rounds) + [large]:
        with tempfile.TemporaryDirectory() as folder:
            measure(trials.write_events, scalars, folder=folder)
            figures = measure(trials.sync, scalars, folder=folder)
        samples[f"tbshim sync, {scalars:,}"].append(figures)
        samples[f"wandb.log alone, {scalars:,}"].append(measure(trials.bare_rows, scalars))
    print_table("scalars", {"seconds": "seconds", "memory": "peak MB"}, samples)


def main() -> None:
    parts = {part.__name__: part for part in (cost, loop, cuda, long, sync)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--long-steps", type=int, default=1_000_000)
    options = parser.parse_args()

    nowhere = "http://127.0.0.1:9"
    os.environ.update(WANDB_BASE_URL=nowhere, WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=nowhere)
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "wandb", "tensorboardX"))
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {sys.version.split()[0]}, {packages}"
    )
    for name in options.only:
        parts[name](options)


if __name__ == "__main__":
    main()
