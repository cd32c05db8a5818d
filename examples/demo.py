"""Trains a tiny GPT twice, and shows that both ways to W&B give the same run. It needs no account.

The first job logs live. The second has W&B disabled, and `tbshim sync` sends its folder afterwards.
Further arguments go to tiny_gpt.py.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from offline_file import read_records

TOOLS = Path(sys.executable).parent
TORCHRUN = [TOOLS / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def run(command: list[Any], mode: str, folder: Path) -> None:
    print(f"\n$ WANDB_MODE={mode} {shlex.join(map(str, command))}", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    environment = {"OMP_NUM_THREADS": "1"} | os.environ | {"WANDB_MODE": mode}
    subprocess.run(command, cwd=folder, env=environment, check=True)


def contents(folder: Path) -> dict[str, Any]:
    """What the offline run under a folder holds. Floats are rounded as event files round them."""
    held: dict[str, Any] = {"points": [], "config": {}, "axes": {}}
    for record in read_records(next(folder.rglob("*.wandb"))):
        row = {i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item}
        values = ((name, np.float32(value)) for name, value in row.items() if name[0] != "_")
        held["points"] += [(row["global_step"], *point) for point in sorted(values)]
        items = (*record.run.config.update, *record.config.update)
        held["config"] |= {item.key: item.value_json for item in items if item.key != "_wandb"}
        held["axes"][record.metric.name] = record.metric.step_metric
        if record.HasField("run"):
            held["labels"] = record.run.project, record.run.display_name
        if record.HasField("exit"):
            held["exit code"] = record.exit.exit_code
    return held


def main() -> None:
    root = Path(time.strftime("runs/demo-%Y%m%d-%H%M%S"))
    train = [*TORCHRUN, Path(__file__).resolve().with_name("tiny_gpt.py"), *sys.argv[1:]]
    run(train, "offline", root / "live")
    run(train, "disabled", root / "synced")
    run([TOOLS / "tbshim", "sync", "runs", "--mode=offline"], "offline", root / "synced")

    live, synced = contents(root / "live"), contents(root / "synced")
    if different := [part for part in live if live[part] != synced.get(part)]:
        sys.exit(f"The two runs differ in: {', '.join(different)}")
    points = sum(name not in ("global_step", "samples") for _, name, _ in live["points"])
    print(f"\nThe two runs are equal: {points:,} points, config, axes, name and status.")
    tools = os.path.relpath(TOOLS)
    print(f"TensorBoard:  {tools}/tensorboard --logdir {root}")
    print(f"W&B:          {tools}/wandb leet {root}/live/runs/tiny-gpt/wandb")


if __name__ == "__main__":
    main()
