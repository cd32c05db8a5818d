"""Times whole commands on a tree of small runs, online, against the tests' stand-in."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter
from trials import Figures

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from standin import StandIn

RUNS, STEPS = 200, 100
_SYNC = "import tbshim.__main__ as m; m.main()"
_ONE_AT_A_TIME = f"import tbshim._cli.sync as s; s._AT_ONCE = 1; {_SYNC}"
_WANDB_ALONE = f"""
import sys, wandb
from tbshim._wandb.options import NO_METADATA
for _ in range({RUNS}):
    with wandb.init(dir=sys.argv[2], settings=NO_METADATA | {{"console": "off"}}) as run:
        for step in range({STEPS}):
            run.log({{"loss": 1 / (step + 3)}}, step=step, commit=True)
"""


class _Server(StandIn):
    def __init__(self, delay: float) -> None:
        self._delay = delay
        super().__init__()

    def answer(self, path: str, body: bytes) -> tuple[int, object]:
        time.sleep(self._delay)
        return super().answer(path, body)


def small_runs(delay: float) -> Iterator[tuple[str, Figures]]:
    """`delay` is the seconds that the server takes over each answer."""
    ways = {} if delay else {"wandb alone, one after another": _WANDB_ALONE}
    ways |= {"one after another": _ONE_AT_A_TIME, "tbshim sync": _SYNC}
    for name, source in ways.items():
        with tempfile.TemporaryDirectory() as folder:
            _write_runs(Path(folder))
            server = _Server(delay)
            yield name, _timed(source, folder, server)
            if source == _SYNC:
                yield "again, with nothing to send", _timed(source, folder, server)
                yield "the same for one run alone", _timed(source, f"{folder}/0/0", server)
            server.stop()


def _write_runs(folder: Path) -> None:
    for run in range(RUNS):
        with SummaryWriter(folder / f"{run // 10}/{run}") as writer:
            for step in range(STEPS):
                writer.add_scalar("loss", 1 / (step + 3), step)


def _timed(source: str, folder: str, server: StandIn) -> Figures:
    server_at = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "madeup00" * 5}
    server.bodies.clear()
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    command = [sys.executable, "-c", source, "sync", folder]
    subprocess.run(command, env=os.environ | server_at, check=True, capture_output=True)
    figures = {"seconds": time.perf_counter() - start, "cpu": sum(os.times()[:4]) - cpu}
    assert [len(run.rows) for run in server.runs.values()] == [STEPS] * RUNS
    return figures | {"started": sum(b"UpsertBucket" in body for body in server.bodies)}
