"""Measures tbshim beside the other ways to log, and prints Markdown tables."""

import argparse
import itertools
import multiprocessing
import os
import platform
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
import trials
from contenders import CONTENDERS, ROW_LOGGERS
from earlier_writers import by_earlier_writers
from footprint import OUTAGE_SECONDS, WAYS, one_writer, writer_in_each_epoch
from read_table import read_table
from run_age import by_age
from small_runs import RUNS, STEPS, small_runs
from trials import Figures
from whole_lab import by_number_of_runs

NO_LOGGING = "no logging"
TBSHIM = [name for name in CONTENDERS if name.startswith("tbshim")]
Samples = dict[str, list[Figures]]


def measure(trial: Callable[..., Figures], *arguments: Any, folder: str | None = None) -> Figures:
    """Short trials are forked from a server that has done the imports, which take seconds."""
    is_short = trial in (trials.burst, trials.busy_loop, trials.many_tags)
    context = multiprocessing.get_context("forkserver" if is_short else "spawn")
    multiprocessing.set_forkserver_preload(["trials"])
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
            median = statistics.median(values)
            cells.append(f"{median:,.0f}{spread}" if median >= 1000 else f"{median:.3g}{spread}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def cost(options: argparse.Namespace) -> None:
    columns = {
        "caller": "caller, µs",
        "caller cpu": "caller's CPU, µs",
        "cpu": "trainer's CPU, µs",
        "core cpu": "other processes' CPU, µs",
        "all cpu": "all CPU, µs",
        "close": "close, s",
    }
    for kind in trials.VALUES:
        names = ["tbshim", "torch"]
        if kind == "floats":
            names = [*TBSHIM, "torch", "torch + sync_tensorboard", "wandb.log alone"]
        names = CONTENDERS if options.long else names
        samples = interleaved(names, options.rounds, trials.burst, options.steps, kind)
        print_table(kind, columns, samples)


def loop(options: argparse.Namespace) -> None:
    names = [NO_LOGGING, *(name for name in CONTENDERS if options.long or name != "tensorboardX")]
    samples = interleaved(names, options.rounds, trials.busy_loop, options.steps // 2)
    columns = {
        "added": "added to a step, ms",
        "with close": "the same with close, ms",
        "queued": "left in tbshim's queue, %",
    }
    print_table("10 ms steps", columns, samples)


def steady(options: argparse.Namespace) -> None:
    columns = {"rate": "points logged a second", "close": "close, s"}
    columns |= {f"{when} backlog": f"backlog {when}, s" for when in ("early", "late")}
    columns |= {f"{when} memory": f"uploader process {when}, MB" for when in ("early", "late")}
    print_table(
        f"for {options.seconds} s",
        columns,
        interleaved(["40000"], 1, trials.steady, options.seconds),
    )
    columns = {"resident": "resident, MB", "own": "not shared with others, MB"}
    print_table("uploader process", columns, {"of a follower": [measure(trials.follower)]})


def rows(options: argparse.Namespace) -> None:
    samples = interleaved(ROW_LOGGERS, options.rounds, trials.rows, 30, 15_000, 10)
    print_table("wandb.log of 30 numbers", {"cpu": "trainer's CPU for a call, µs"}, samples)
    columns = {"rate": "values logged a second", "backlog": "longest backlog, s"}
    columns |= {"end": "the end, s", "memory": "trainer's memory, MB"}
    samples = interleaved(ROW_LOGGERS, 1, trials.rows, 100, 40_000, options.seconds)
    print_table(f"wandb.log of 100 numbers, for {options.seconds} s", columns, samples)


def media(options: argparse.Namespace) -> None:
    cases = [("add_histogram", (10**6,)), ("add_image", (3, 512, 512))]
    for method, shape in cases + [("add_histogram", (10**7,))] * options.long:
        columns = {"caller": "caller, ms", "cpu": "process CPU, ms"}
        for threads in ("1", None) if method == "add_histogram" else ("1",):
            with mock.patch.dict(os.environ, {"OMP_NUM_THREADS": threads} if threads else {}):
                names = ["tbshim", "torch"]
                samples = interleaved(names, options.rounds, trials.media, method, shape)
            print_table(f"{method} of {shape}, OMP_NUM_THREADS={threads}", columns, samples)


def tags(options: argparse.Namespace) -> None:
    samples = interleaved(["2000", "20000"], options.rounds, trials.many_tags)
    print_table("tags, for 3 steps", {"seconds": "seconds, with close"}, samples)


def heal(options: argparse.Namespace) -> None:
    samples: Samples = defaultdict(list)
    scalars = options.scalars if options.long else options.scalars // 5
    for work, name in itertools.product(trials.WORK, TBSHIM[:2]):
        with tempfile.TemporaryDirectory() as folder:
            measure(trials.write_events, scalars, folder=folder)
            figures = measure(trials.healing, name, scalars, work, folder=folder)
        samples[f"{name}; {work}"].append(figures)
    columns = {name: f"added to a step: {name}, ms" for name in ("worst", "p99", "mean")}
    print_table(f"healing {scalars:,} points", columns | {"seconds": "seconds"}, samples)


def tree(options: argparse.Namespace) -> None:
    columns = {"seconds": "seconds", "cpu": "CPU of all processes, s"}
    columns |= {"started": "requests that start or update a run"}
    for delay in (0, 0.1) if options.long else (0,):
        title = f"{RUNS} runs of {STEPS} points; answers take {delay} s"
        print_table(title, columns, {name: [figures] for name, figures in small_runs(delay)})


def age(options: argparse.Namespace) -> None:
    ages = [10_000, options.old_steps]
    columns = {str(steps): f"{steps:,} steps" for steps in ages}
    print_table("four scalars a step", columns, by_age(ages, options.rounds))


def writers(options: argparse.Namespace) -> None:
    counts = [10, 1000]
    columns = {str(count): f"after {count:,} writers" for count in counts}
    print_table("800 arguments", columns, by_earlier_writers(counts, options.rounds))


def lab(options: argparse.Namespace) -> None:
    samples = by_number_of_runs([1, 1000], options.rounds)
    print_table("runs of 10,000 points", {"seconds": "tbshim status, s"}, samples)


def store(options: argparse.Namespace) -> None:
    samples = interleaved(["memory://bucket/run"], options.rounds, trials.flushes)
    columns = {"first": "the first hundred, ms", "last": "after 1,000, ms"}
    print_table("flush() to an object store", columns, samples)


def footprint(options: argparse.Namespace) -> None:
    for has_outage in (False, True):
        when = f"an outage of {OUTAGE_SECONDS} s" if has_outage else "W&B can be reached"
        rounds = 1 if has_outage else options.rounds
        columns = {"close": "close, s", "files": "files in the folder", "size": "their size, MB"}
        samples = interleaved(WAYS, rounds, one_writer, has_outage)
        print_table(f"2,000 steps of 20 scalars; {when}", columns, samples)
        columns = {"first": "first epoch, s", "second": "second, s", "later": "later ones, ms"}
        columns |= {"worst": "the worst of those, ms", "runs": "runs in W&B"}
        samples = interleaved(WAYS, rounds, writer_in_each_epoch, has_outage)
        print_table(f"a writer in each epoch; {when}", columns, samples)


def table(options: argparse.Namespace) -> None:
    columns = {"cpu": "CPU for a scalar, µs", "wall": "time, µs", "memory": "peak MB"}
    for scalars in (200_000, 2_000_000):
        print_table(f"{scalars:,} scalars", columns, read_table(scalars, options.rounds))


def cuda(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available():
        print("\nCUDA: skipped, since there is no GPU")
        return
    names = [NO_LOGGING, "tbshim", "torch"]
    samples = interleaved(names, options.rounds, trials.launch_bound, options.steps)
    print_table("launch-bound loop", {"step": "step, ms"}, samples)


def long(options: argparse.Namespace) -> None:
    figures = measure(trials.long_run, options.scalars)
    columns = {"cpu": "process CPU, µs", "memory": "peak MB", "core memory": "wandb core MB"}
    marks = {"early": options.scalars // 10, "late": options.scalars}
    samples = {
        f"{steps:,}": [{column: figures[f"{mark} {column}"] for column in columns}]
        for mark, steps in marks.items()
    }
    print_table("steps", columns, samples)


def sync(options: argparse.Namespace) -> None:
    samples: Samples = defaultdict(list)
    for scalars in [options.scalars] * options.rounds + [10 * options.scalars] * options.long:
        with tempfile.TemporaryDirectory() as folder:
            measure(trials.write_events, scalars, folder=folder)
            figures = measure(trials.sync, scalars, folder=folder)
        samples[f"tbshim sync, {scalars:,}"].append(figures)
        samples[f"wandb.log alone, {scalars:,}"].append(measure(trials.plain_rows, scalars))
    print_table("scalars", {"seconds": "seconds", "memory": "peak MB"}, samples)


def rebuild(options: argparse.Namespace) -> None:
    samples: Samples = defaultdict(list)
    for scalars in [options.scalars] + [10 * options.scalars] * options.long:
        for command in ("sync", "rebuild"):
            with tempfile.TemporaryDirectory() as folder:
                measure(trials.write_branches, scalars, folder=folder)
                figures = measure(trials.upload_branches, command, scalars, folder=folder)
            samples[f"tbshim {command}, {scalars:,}"].append(figures)
    print_table("scalars", {"seconds": "seconds", "memory": "peak MB"}, samples)


def main() -> None:
    in_order = (cost, loop, steady, rows, media, tags, sync, rebuild, tree, heal)
    in_order += (age, writers, lab, store, footprint, table, cuda, long)
    parts = {part.__name__: part for part in in_order}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts)
    parser.add_argument("--long", action="store_true", help="add the trials that take long")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=180)
    parser.add_argument("--scalars", type=int, default=1_000_000)
    parser.add_argument("--old-steps", type=int, default=1_000_000)
    options = parser.parse_args()

    nowhere = "http://127.0.0.1:9"
    os.environ.update(WANDB_BASE_URL=nowhere, WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=nowhere)
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    here = Path(__file__).resolve().parent
    os.environ["PYTHONPATH"] = f"{here}:{here.parent}"  # for the fork server, and for commands
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "wandb", "tensorboardX"))
    print(
        f"{os.cpu_count()} {platform.machine()} cores, Python {sys.version.split()[0]}, {packages}"
    )
    start = time.monotonic()
    for name in options.only or [name for name in parts if options.long or name != "long"]:
        psutil.cpu_times_percent()
        parts[name](options)
        if stolen := getattr(psutil.cpu_times_percent(), "steal", 0):
            print(f"\nThe hypervisor withheld {stolen}% of the CPU during {name}.", flush=True)
    print(f"\nThis took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
