"""Times `tbshim.read_scalars` beside tbparse."""

import importlib.util
import multiprocessing
import resource
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tbshim

_TAGS = [f"metric-{index}" for index in range(20)]


def read_table(scalars: int, rounds: int) -> dict[str, list[dict[str, float]]]:
    """Each sample has `cpu` and `wall`, in µs for a scalar, and `memory`, the peak in MB.

    tbparse reads only torch's file, since it reads the same bytes in tbshim's folder.
    """
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        _in_new_process(_write, "tbshim", Path(scratch, "small"), 1000)
        for writer in ("tbshim", "torch"):
            _in_new_process(_write, writer, Path(scratch, writer), scalars)
        trials = [("tbshim", "tbshim"), ("tbshim", "torch")] * rounds
        if importlib.util.find_spec("tbparse"):
            trials.insert(2, ("tbparse", "torch"))
        else:
            print("tbparse: skipped, since it is not installed; it comes with the bench extra")
        for reader, writer in trials:
            figures = _in_new_process(_read, reader, Path(scratch, writer), scalars)
            samples[f"{reader} reads what {writer} wrote"].append(figures)
    return samples


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _write(name: str, folder: Path, scalars: int) -> None:
    from torch.utils.tensorboard import SummaryWriter

    if name == "torch":
        writer = SummaryWriter(folder, max_queue=10_000)
    else:
        writer = tbshim.SummaryWriter(folder, config=tbshim.WandBConfig(mode="disabled"))
    with writer:
        for step in range(scalars // len(_TAGS)):
            for index, tag in enumerate(_TAGS):
                writer.add_scalar(tag, 1 / (step + index + 3), step)


def _read(name: str, folder: Path, scalars: int) -> dict[str, float]:
    """A small folder is read first, so that no import is timed."""
    read = _with_tbparse if name == "tbparse" else tbshim.read_scalars
    read(folder.with_name("small"))
    cpu, wall = time.process_time(), time.perf_counter()
    table = read(folder)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    assert len(table) == scalars
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return {"cpu": cpu / scalars * 1e6, "wall": wall / scalars * 1e6, "memory": memory}


def _with_tbparse(folder: Path) -> Any:
    from tbparse import SummaryReader

    return SummaryReader(str(folder), extra_columns={"dir_name", "wall_time"}).scalars
