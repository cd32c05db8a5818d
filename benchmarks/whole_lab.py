"""Times `tbshim status` for one finished run, and for many."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from trials import Figures

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from standin import StandIn

_JOB = """
import sys, tbshim
config = tbshim.WandBConfig(config={f"argument{index}": index for index in range(100)})
with tbshim.SummaryWriter(sys.argv[1], config=config) as writer:
    for step in range(1000):
        for index in range(10):
            writer.add_scalar(f"series {index}", 1 / (step + 3), step)
"""


def by_number_of_runs(counts: list[int], rounds: int) -> dict[str, list[Figures]]:
    """Each run is a copy of one that has been uploaded."""
    samples: dict[str, list[Figures]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "original")
        server = StandIn()
        server_at = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "madeup00" * 5}
        subprocess.run(
            [sys.executable, "-c", _JOB, original], env=os.environ | server_at, check=True
        )
        server.stop()
        for count in counts:
            for index in range(count):
                copy = Path(scratch, f"lab of {count}", f"run{index}")
                shutil.copytree(original, copy, symlinks=True, copy_function=os.link)
        shutil.rmtree(original)
        for count in counts * rounds:
            samples[f"{count:,}"].append(_status(Path(scratch, f"lab of {count}"), count))
    return samples


def _status(folder: Path, count: int) -> Figures:
    command = [sys.executable, "-m", "tbshim", "status", folder, "--max-idle=15m", "--json"]
    start = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    seconds = time.perf_counter() - start
    assert [run["step"] for run in json.loads(printed)["runs"]] == [999] * count
    return {"seconds": seconds}
