"""Reads back what was really written."""

import contextlib
import io
import json
import os
import signal
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from offline_file import read_records
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from tbshim.__main__ import main
from tbshim._folder import leases
from tbshim._folder.log_folder import LogFolder

KEY = "0123456789abcdef" * 2 + "madeup00"
IS_OLD_WANDB = version("wandb").startswith("0.2")
REPOSITORY = Path(__file__).parents[2]
# In seconds, for whatever a test expects to end. It only ends a hang, just before pytest would: the
# tests run side by side, and one may take five times as long as it does alone.
PATIENCE = 280
FORKS = ["epfllm", "nvidia", "bigscience", "deepspeedai"]


def wait_until(condition, seconds=PATIENCE):
    """Poll until a condition holds. A costly one is polled less often, to save CPU."""
    deadline = time.monotonic() + seconds
    while True:
        start = time.thread_time()
        if condition():
            return
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02 + min(0.5, 10 * (time.thread_time() - start)))


def event_files(log_dir):
    """Each folder's events, file by file, as TensorBoard's loader reads them."""
    folders = {}
    for path in sorted(Path(log_dir).rglob("*tfevents*")):
        events = list(LegacyEventFileLoader(str(path)).Load())
        folders.setdefault(str(path.parent.relative_to(log_dir)), []).append(events)
    return folders


def timeless(log_dir):
    folders = event_files(log_dir)
    for files in folders.values():
        files.sort(key=lambda events: events[0].wall_time)  # by name, torch's 10 is before its 9
        for event in (event for events in files for event in events):
            event.wall_time = 0
    return folders


def scalars(log_dir, folder="."):
    """(tag, step, value) for each scalar in a folder's event files."""
    found = []
    for event in (event for events in event_files(log_dir).get(folder, []) for event in events):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                found.append((value.tag, event.step, value.simple_value))
            elif value.metadata.plugin_data.plugin_name == "scalars":
                found.append((value.tag, event.step, make_ndarray(value.tensor).item()))
    return found


def counts(writer):
    """A writer's state for W&B, and its points delivered, pending and dropped."""
    stats = writer.stats()["wandb"]
    return [stats[name] for name in ("state", "delivered", "pending", "dropped")]


def losses(steps):
    """What `train` in a test script logs."""
    return [("loss", step, step / 4) for step in steps]


def points(rows, axis="global_step"):
    """(name, x, value) for each value in W&B rows."""
    return [
        (name, row.get(axis), value)
        for row in rows
        for name, value in row.items()
        if name not in ("global_step", "_step", "_timestamp", "_runtime", "_tbshim")
    ]


@dataclass
class OfflineRun:
    """Everything that the offline files under a folder hold."""

    ids: set = field(default_factory=set)
    rows: list = field(default_factory=list)
    config: dict = field(default_factory=dict)
    summary: dict = field(default_factory=dict)
    axes: dict = field(default_factory=dict)
    files: Path | None = None
    info: object = None
    exit_code: int | None = None

    def _read(self, record):
        kind = record.WhichOneof("record_type")
        if kind == "history":
            self.rows.append(_items(record.history.item))
        elif kind == "run":
            self.ids.add(record.run.run_id)
            self.info = record.run
            self.config.update(_items(record.run.config.update))
        elif kind in ("config", "summary"):
            getattr(self, kind).update(_items(getattr(record, kind).update))
        elif kind == "metric":
            self.axes[record.metric.name or record.metric.glob_name] = record.metric.step_metric
        elif kind == "exit":
            self.exit_code = record.exit.exit_code


def offline_run(folder):
    run = OfflineRun()
    paths = sorted(Path(folder).rglob("offline-run-*/*.wandb"), key=lambda path: path.parent.name)
    for path in paths:
        run.files = path.parent / "files"
        for record in read_records(path):
            run._read(record)
    run.config.pop("_wandb", None)
    return run


def _items(items):
    values = {}
    for item in items:
        *parents, name = item.nested_key or [item.key]
        target = values
        for parent in parents:
            target = target.setdefault(parent, {})
        target[name] = json.loads(item.value_json)
    return values


def trace(name):
    def tensors(item):
        if "tensor" not in item:
            return item
        return torch.tensor(item["tensor"], dtype=getattr(torch, item["dtype"])).view(item["shape"])

    lines = (REPOSITORY / "tests" / "data" / "traces" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line, object_hook=tensors) for line in lines]


def play(calls, writer, wandb=None):
    for call in calls:
        target, method = writer, call["method"]
        if method.startswith("wandb."):
            target, method = wandb, method.removeprefix("wandb.")
        if method != "flush_all" or hasattr(writer, method):
            getattr(target, method)(*call["args"], **call["kwargs"])


def trace_points(calls, axis="iteration"):
    return {
        (tag, int(step), value.item() if torch.is_tensor(value) else value)
        for tag, value, step in (call["args"] for call in calls if call.get("axis") == axis)
    }


def essence(run):
    """Return what live, repaired and synced runs share. Floats are as event files hold them."""

    def rounded(value):
        if isinstance(value, dict):
            return json.dumps(
                {key: item for key, item in value.items() if "path" not in key}, sort_keys=True
            )
        return float(np.float32(value)) if isinstance(value, float) else value

    axes = {name.replace("\\.", "."): axis.replace("\\.", ".") for name, axis in run.axes.items()}
    x_names = {"global_step", "_step", "_timestamp", "_runtime", "_wandb", "_tbshim", "samples"}
    held = [
        (name, row[axes.get(name, "global_step")], rounded(value))
        for row in run.rows
        for name, value in row.items()
        if name not in x_names
    ]
    labels = ("displayName", "groupName", "tags", "notes", "jobType")
    return {
        "points": sorted(held),
        "axes": axes,
        "config": run.config,
        "summary": {k: rounded(v) for k, v in run.summary.items() if k not in x_names},
        "labels": {"project": run.project} | {name: run.fields.get(name) for name in labels},
        "exit_code": run.exit_code,
    }


def sync_here(*arguments):
    """Run `tbshim sync` in this process, and return its exit code."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with pytest.raises(SystemExit) as ending:
        main(["sync", *map(str, arguments)])
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return ending.value.code


def status_here(*arguments):
    """Each run's state, points and unconfirmed points, from `tbshim status --json`, by folder."""
    printed, environment = io.StringIO(), dict(os.environ)
    handler = signal.getsignal(signal.SIGTERM)
    with contextlib.redirect_stdout(printed), pytest.raises(SystemExit) as ending:
        main(["status", "--json", *map(str, arguments)])
    signal.signal(signal.SIGTERM, handler)
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)
    runs = sorted(json.loads(printed.getvalue())["runs"], key=lambda run: run["folder"])
    assert ending.value.code == int(any(run["missing"] or "unsent_parts" in run for run in runs))
    return [(run["state"], run["points"], run["missing"] + run["in_flight"]) for run in runs]


def named(rows, name):
    return [point for point in points(rows) if point[0] == name]


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def leases_held(folder):
    """The state of each of a folder's leases that has not been released, by its name."""
    states = leases.states_in(LogFolder(Path(folder)))
    return {path.name: state.name for path, state in states.items() if state.name != "FREE"}
