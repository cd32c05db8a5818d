"""A run is the same whether it was uploaded live, completed by a restart, or synced."""

import random
import shutil
from collections import Counter

import numpy as np
import pytest
import wandb
from conftest import end_all_writers
from readback import essence, losses, points, sync_here, wait_until
from standin import StoredRun
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import MEGATRON_AXES, SummaryWriter, WandBConfig

SETTINGS = {
    "name": "n", "group": "g", "tags": ["t1", "t2"], "notes": "x", "job_type": "j", "project": "p",
    "config": {"layers": 2, "hf_token": "hf_madeUpForEquality"}, "axes": MEGATRON_AXES,
    "exclude": ["noise"], "rename": {"c": "renamed"},
}  # fmt: skip


def random_calls(seed):
    """Return random writer calls. No two log the same value, so a repeat in the run is a bug."""
    rng, step, calls = random.Random(seed), 0, []
    for value in range(150):
        step += rng.choices([0, 1, 5, -4], [8, 4, 1, 1])[0]
        tag, real = rng.choice(["a", "b.x", "c", "noise", "d vs e"]), value + 0.1
        choices = [
            *[("add_scalar", tag, real, step)] * 6,
            ("add_scalar", "count", 2**40 + value, step),
            ("add_scalar", "a vs samples", real, 8 * step),
            ("add_scalars", "group", {"u": real, "v": 2**30 + value}, step),
            ("add_text", rng.choice(["lr", "sample"]), f"{value} hf_madeUpForEquality", step),
            ("add_histogram", "histogram", np.arange(value + 1.0), step),
            ("log", {"logged": real}),
            ("update_summary", {rng.choice(["a", "best"]): real}),
            ("add_hparams", {"trial": value}, {"score": real}, None, f"trial{value}"),
            ("tb_writer", "alone", real, step),
            rng.choice([("flush_all",), ("flush",), ("alert", "title", str(value))]),
        ]
        calls.append(rng.choice(choices))
    return [("add_text", "argument", "7"), *calls], rng


def play(folder, calls, exit_code, **settings):
    writer = SummaryWriter(folder, config=WandBConfig(**SETTINGS, **settings))
    for method, *arguments in calls:
        is_alone = method == "tb_writer"
        (writer.tb_writer.add_scalar if is_alone else getattr(writer, method))(*arguments)
    writer.finish(exit_code)


def cut(run, rows):
    """Make a run look as if its job was killed: only some rows, no config and no exit code."""
    del run.streams["wandb-history.jsonl"][rows:]
    summary = {name: value for row in run.rows for name, value in row.items()}
    run.streams["wandb-summary.json"] = [wandb.util.json_dumps_safer(summary)]
    run.raw_config, run.exit_code = {}, None


@pytest.mark.parametrize(("seed", "ways"), [(0, ["healed", "synced"]), (1, ["repaired", "mixed"])])
def test_random_calls_and_random_cuts(seed, ways, tmp_path, server):
    calls, rng = random_calls(seed)
    middle, exit_code = rng.randrange(1, len(calls)), rng.choice([0, 3])
    first, second = calls[:middle], calls[middle:]
    for way in ("live", *ways):
        folder, disabled = tmp_path / way, {"mode": "disabled"}
        play(folder, first, 1, run_id=way, **(disabled if way in ("synced", "mixed") else {}))
        if way == "healed":
            cut(server.runs[way], rng.randrange(len(server.runs[way].rows) + 1))
        play(folder, second, exit_code, run_id=way, **(disabled if way == "synced" else {}))
        for _ in range(2 if way == "repaired" else 0):
            cut(server.runs[way], rng.randrange(len(server.runs[way].rows)))
            assert sync_here(folder) == 0
        if way == "synced":
            assert sync_here(folder) == 0

    live = essence(server.runs.pop("live"))
    assert (live["exit_code"], live["labels"]["groupName"]) == (exit_code, "g")
    assert live["config"]["hf_token"] == "[redacted]"
    assert {"a", "b.x", "renamed", "count", "group/v"} <= {name for name, _, _ in live["points"]}
    assert not {"noise", "alone", "d vs e"} & {name for name, _, _ in live["points"]}
    assert set(Counter(live["points"]).values()) == {1}
    assert list(server.runs) == ways
    for way, run in server.runs.items():
        assert essence(run) == live, way
        assert len(run.alerts) == sum(call[0] == "alert" for call in calls)


def test_what_the_script_gave_wandb_itself_is_in_the_folder(logs, tmp_path, server):
    run = wandb.init(project="theirs", name="n", group="g", tags=["t"], config={"a": 1})
    with SummaryWriter(logs) as writer:
        for step in range(5):
            writer.add_scalar("loss", step / 4, step)
            wandb.log({"theirs": step, "nested": {"text": "é"}, "epoch": step // 2}, step=step)
        wandb.define_metric("theirs", step_metric="epoch")
        wandb.config.update({"later": [1, 2]})
        run.summary["loss"], run.name = 9.0, "renamed"
    wandb.log({"after close": 1}, step=5)
    wandb.finish(2)
    end_all_writers()  # until then, the uploader still writes its state to the folder
    live = essence(server.runs.pop(run.id))
    assert (live["summary"]["loss"], live["axes"]["theirs"], live["exit_code"]) == (9, "epoch", 2)

    ours = shutil.ignore_patterns("tbshim.json", "tbshim.state", "*.lease")
    assert sync_here(shutil.copytree(logs, tmp_path / "copy", ignore=ours)) == 0
    assert essence(server.run) == live


def test_a_job_that_ended_well_in_an_outage_is_not_marked_failed(program, server, sync):
    server.set_fault("hang")
    program('train(SummaryWriter("logs", config=WandBConfig(close_timeout=1)), range(5))').ends()
    server.set_fault(None)
    sync("logs").ends()
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(5)), 0)


def test_every_axis_survives_a_resume_and_a_sync(logs, server):
    with SummaryWriter(logs, config=WandBConfig(axes={"m/*": "m.step"})) as writer:
        for tag in ("early", "layer.0/norm", "m/loss", "_hidden"):
            writer.add_scalar(tag, 1.0, 1)
    axes = dict.fromkeys(["early", r"layer\.0/norm", "_hidden", r"m\.step"], "global_step")
    assert server.run.axes == axes | {"m/loss": r"m\.step"}
    with SummaryWriter(logs) as writer:
        writer.add_scalar("late", 1.0, 2)
    axes |= {"m/loss": r"m\.step", "late": "global_step"}
    assert server.run.axes == axes
    cut(server.run, 1)
    assert (sync_here(logs), server.run.axes) == (0, axes)


@pytest.mark.parametrize("first", ["logged", "torch's"])
def test_megatron_axes_add_the_skipped_series_once(first, logs, server):
    def train(steps):
        config = WandBConfig(mode="online")
        with TorchWriter(logs) if first == "torch's" else SummaryWriter(logs, config=config) as w:
            for step in steps:
                w.add_scalar("loss", step / 4, step)
                w.add_scalar("loss vs samples", step / 4, 8 * step)
        end_all_writers()

    train(range(10))
    assert sync_here(logs) == 0
    assert points(server.run.rows) == losses(range(10))
    assert sync_here(logs, "--megatron-axes") == 0
    cut(server.run, 15)
    train(range(10, 15))
    assert sync_here(logs, "--megatron-axes") == sync_here(logs) == 0
    expected = losses(range(15)) + [("loss vs samples", 8 * n, n / 4) for n in range(15)]
    assert [p for p in essence(server.run)["points"] if p[0] != "samples"] == expected


def test_follow_feeds_a_job_that_runs_without_wandb(logs, server, sync):
    logs.mkdir()
    follower, config = sync(logs, "--follow"), WandBConfig(mode="disabled", name="n", tags="t")
    for steps in (range(5), range(5, 10)):
        with SummaryWriter(logs, config=config) as writer:
            for step in steps:
                writer.add_scalar("loss", step / 4, step)
            writer.flush_all()
            wait_until(lambda n=steps.stop: len([*server.runs.values(), StoredRun()][0].rows) == n)
    follower.process.terminate()
    follower.ends()
    assert (points(server.run.rows), server.run.exit_code) == (losses(range(10)), 0)
    assert (server.run.fields["displayName"], server.run.fields["tags"]) == ("n", ["t"])
