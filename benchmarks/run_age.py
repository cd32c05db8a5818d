"""Times whole commands on a young run and on an old one, online, against the tests' stand-in."""

import bisect
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import family
import psutil
from trials import Figures

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from standin import HISTORY, StandIn

# The killed job's last rows, which the server never gets.
_LOST_STEPS = 100
_TIMED_STEPS = 1500
_PRELUDE = """
import resource, sys, time, torch, tbshim
writer, first = tbshim.SummaryWriter("logs"), int(sys.argv[1])

def log(step):
    for tag in ("loss", "lr", "norm", "speed"):
        writer.add_scalar(tag, 1 / (step + 3), step)
"""
# It goes as fast as W&B takes its rows, and waits to be killed.
_LONG_JOB = f"""{_PRELUDE}
def report(text):
    writer.flush_all(), writer.flush()
    while writer.stats()["wandb"]["pending"]:
        time.sleep(0.05)
    print(text, flush=True)
    sys.stdin.readline()

for step in range(first - {_LOST_STEPS}):
    log(step)
    if step % 10 == 0:
        writer.flush()  # a line in the journal, as a slower job would write
    while step % 1000 == 0 and writer.stats()["wandb"]["pending"] > 20_000:
        time.sleep(0.05)
writer.flush_all()
while writer.stats()["wandb"]["confirmed_step"] != step:
    time.sleep(0.05)
report("confirmed")
for step in range(first - {_LOST_STEPS}, first):
    log(step)
report("logged")
"""
_TEN_STEPS = f"""{_PRELUDE}
for step in range(first, first + 10):
    log(step)
writer.close()
"""
_TIMED_JOB = f"""{_PRELUDE}
operation, start = torch.ones(8).neg_, time.perf_counter()
for step in range(first, first + {_TIMED_STEPS}):
    until = time.thread_time() + 0.003
    while time.thread_time() < until:
        operation()
    log(step)
print((time.perf_counter() - start) / {_TIMED_STEPS} * 1e3)
writer.close()
"""


class _Server(StandIn):
    def lines_in(self, history: list[str], readable: int, steps: range) -> list[str]:
        """By bisection, or the stand-in itself would slow down with the run's age."""
        start, stop = (
            bisect.bisect_left(history, edge, key=lambda line: json.loads(line)["_step"])
            for edge in (steps.start, steps.stop)
        )
        return history[start : min(stop, readable)]

    def answer(self, path: str, body: bytes) -> tuple[int, object]:
        self.bodies.clear()
        return super().answer(path, body)


class _AgedRun:
    """A job that was killed after so many steps, with its folder and its server."""

    def __init__(self, scratch: Path, steps: int) -> None:
        self._scratch = scratch
        self._steps = steps
        self._server = _Server()
        self._environment = os.environ | {
            "WANDB_BASE_URL": self._server.url,
            "WANDB_API_KEY": "madeup00" * 5,
        }
        self.figures: dict[str, list[float]] = defaultdict(list)

    def train_and_kill(self) -> None:
        job = subprocess.Popen(
            [sys.executable, "-c", _LONG_JOB, str(self._steps)],
            cwd=self._scratch,
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert job.stdout.readline() == b"confirmed\n"
        trainer = psutil.Process(job.pid)
        self.figures["the job's memory at its end, MB"].append(trainer.memory_info().rss / 1e6)
        self._server.stores_rows = False
        job.stdin.write(b"\n")
        assert job.stdout.readline() == b"logged\n"
        trainer.suspend()  # or it would replace its uploader process
        (side,) = family.uploader_processes()
        for process in (*side.children(), side, trainer):
            process.kill()
        job.wait()
        self._server.stores_rows = True
        shutil.copytree(self._scratch / "logs", self._scratch / "killed", symlinks=True)

    def measure_once(self) -> None:
        steps = self._steps
        self._go_back_to_the_kill()
        self._time("status of a killed run", "-m", "tbshim", "status", "logs", exit_code=1)
        self._time("sync completes a killed run", "-m", "tbshim", "sync", "logs")
        self._time("status of a finished run", "-m", "tbshim", "status", "logs")
        self._time("sync with nothing to send", "-m", "tbshim", "sync", "logs")
        self._time("a restart after a clean end logs ten steps", "-c", _TEN_STEPS, str(steps))
        self._require_rows(steps + 10)
        self._go_back_to_the_kill()
        self._time("a restart after a kill logs ten steps", "-c", _TEN_STEPS, str(steps))
        self._require_rows(steps + 10)
        self._go_back_to_the_kill()
        step_time = float(self._run("-c", _TIMED_JOB, str(steps)))
        self.figures["a 3 ms step after that kill, ms"].append(step_time)
        self._require_rows(steps + _TIMED_STEPS)
        shutil.rmtree(self._scratch / "logs")
        runs = dict(self._server.runs)
        step_time = float(self._run("-c", _TIMED_JOB, "0"))
        self.figures["a 3 ms step in a fresh folder, ms"].append(step_time)
        self._server.runs = runs

    def stop(self) -> None:
        self._server.stop()

    def _go_back_to_the_kill(self) -> None:
        shutil.rmtree(self._scratch / "logs", ignore_errors=True)
        shutil.copytree(self._scratch / "killed", self._scratch / "logs", symlinks=True)
        os.sync()
        del self._server.run.streams[HISTORY][self._steps - _LOST_STEPS :]

    def _require_rows(self, rows: int) -> None:
        assert len(self._server.run.streams[HISTORY]) == rows

    def _time(self, name: str, *arguments: str, exit_code: int = 0) -> None:
        cpu = family.cpu_seconds()
        self._run(*arguments, exit_code=exit_code)
        self.figures[f"{name}, CPU s"].append(family.cpu_seconds() - cpu)

    def _run(self, *arguments: str, exit_code: int = 0) -> bytes:
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=self._scratch, env=self._environment, capture_output=True
        )
        assert done.returncode == exit_code, done.stderr
        family.wait_for_uploader_processes()
        return done.stdout


def by_age(ages: list[int], rounds: int) -> dict[str, list[Figures]]:
    """Return each measure's samples, with one figure for each number of steps."""
    family.adopt_orphans()
    with tempfile.TemporaryDirectory() as scratch:
        runs = {}
        for steps in ages:
            Path(scratch, str(steps)).mkdir()
            runs[str(steps)] = _AgedRun(Path(scratch, str(steps)), steps)
            runs[str(steps)].train_and_kill()
        for run in list(runs.values()) * rounds:
            run.measure_once()
        for run in runs.values():
            run.stop()
    samples: dict[str, list[Figures]] = {}
    for name in runs[str(ages[0])].figures:
        columns = [run.figures[name] for run in runs.values()]
        samples[name] = [dict(zip(runs, row, strict=True)) for row in zip(*columns, strict=True)]
    return samples
