"""Times a restart in folders that few and many jobs have written to, against the stand-in."""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import family
from trials import Figures

sys.path.append(str(Path(__file__).parent.parent / "tests" / "support"))
from standin import StandIn

_STEPS = 10
_PRELUDE = f"""
import os, sys, torch.utils.tensorboard, tbshim

def attempt(number, mode):
    arguments = {{f"argument{{index}}": index for index in range(800)}} | {{"iteration": number}}
    config = tbshim.WandBConfig(config=arguments, mode=mode)
    with tbshim.SummaryWriter("logs", config=config) as writer:
        for step in range(number * {_STEPS}, (number + 1) * {_STEPS}):
            writer.add_scalar("loss", 1 / (step + 3), step)
"""
_EARLIER_JOBS = f"""{_PRELUDE}
for number in range(int(sys.argv[1])):
    if os.fork() == 0:
        attempt(number, "disabled")
        os._exit(0)
    os.wait()
"""
_RESTART = f"{_PRELUDE}\nattempt(int(sys.argv[1]), 'online')"


class _Folder:
    """A run with so many earlier attempts, all of which W&B has."""

    def __init__(self, scratch: Path, writers: int) -> None:
        self.server = StandIn()
        self._scratch = scratch
        self._attempts = writers
        self._run("-c", _EARLIER_JOBS, str(writers))
        self._run("-m", "tbshim", "sync", "logs")

    def restart(self) -> tuple[float, int]:
        """Return the CPU seconds of the whole job, and then the size of `tbshim.json`."""
        cpu = family.cpu_seconds()
        self._run("-c", _RESTART, str(self._attempts))
        family.wait_for_uploader_processes()
        cpu = family.cpu_seconds() - cpu
        self._attempts += 1
        assert len(self.server.run.received) == self._attempts * _STEPS
        return cpu, (self._scratch / "logs" / "tbshim.json").stat().st_size

    def _run(self, *arguments: str) -> None:
        server_at = {"WANDB_BASE_URL": self.server.url, "WANDB_API_KEY": "madeup00" * 5}
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self._scratch,
            env=os.environ | server_at,
            capture_output=True,
        )
        assert done.returncode == 0, done.stderr


def by_earlier_writers(counts: list[int], rounds: int) -> dict[str, list[Figures]]:
    """Return each measure's samples, with one figure for each number of earlier writers."""
    family.adopt_orphans()
    samples: dict[str, list[Figures]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        folders = {}
        for count in counts:
            (path := Path(scratch, f"{count:06}")).mkdir()
            folders[str(count)] = _Folder(path, count)
        for _ in range(rounds):
            cpu, sizes = zip(*(folder.restart() for folder in folders.values()), strict=True)
            samples["a restart logs ten steps, CPU s"].append(dict(zip(folders, cpu, strict=True)))
            samples["tbshim.json, bytes"].append(dict(zip(folders, sizes, strict=True)))
        for folder in folders.values():
            folder.server.stop()
    return samples
