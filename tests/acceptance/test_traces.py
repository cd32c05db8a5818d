"""The recorded calls of four Megatron forks, against torch's writer and a real offline run."""

import pytest
import wandb
from readback import FORKS, offline_run, play, points, timeless, trace, trace_points
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import MEGATRON_AXES, SummaryWriter, WandBConfig


@pytest.mark.parametrize("fork", FORKS)
def test_event_files_equal_torchs_and_wandb_has_a_row_per_step(fork, logs, tmp_path, warned):
    calls = trace(fork)
    for writer in (TorchWriter(tmp_path / "torch"), SummaryWriter(logs, max_queue=1000)):
        with writer:
            play(calls, writer)

    assert timeless(logs) == timeless(tmp_path / "torch")
    run = offline_run(logs)
    assert set(points(run.rows)) == trace_points(calls)
    assert len(run.rows) <= 25
    training = [row for row in run.rows if any(name.endswith("lm loss") for name in row)]
    assert [(row["_step"], row["global_step"]) for row in training] == [
        (i, i) for i in range(1, 21)
    ]
    assert {run.axes[name] for name, _, _ in points(run.rows)} == {"global_step"}
    arguments = {call["args"][0]: call["args"][1] for call in calls if call["method"] == "add_text"}
    assert {name: str(value) for name, value in run.config.items()} == arguments
    assert run.config["num_layers"] == 24
    assert not list(run.files.glob("media/**/*"))
    assert len(warned('" vs "')) == 1
    assert writer.stats()["wandb"]["pending"] == writer.stats()["wandb"]["dropped"] == 0


@pytest.mark.parametrize("fork", FORKS)
def test_megatron_axes_put_every_point_on_its_own_x(fork, logs, warned):
    calls = trace(fork)
    with SummaryWriter(logs, config=WandBConfig(axes=MEGATRON_AXES)) as writer:
        play(calls, writer)

    run = offline_run(logs)
    for axis in {call["axis"] for call in calls if "axis" in call}:
        expected = trace_points(calls, axis)
        names, x = {name for name, _, _ in expected}, axis.replace("iteration", "global_step")
        assert {point for point in points(run.rows, x) if point[0] in names} == expected
        assert {run.axes[name] for name in names} == {x}
    assert len(run.rows) <= 26
    assert not warned('" vs "')


@pytest.mark.parametrize(
    ("fork", "starter", "axes"),
    [
        ("nvidia", "script", None),
        ("nvidia", "writer", MEGATRON_AXES),
        ("deepspeedai", "script", MEGATRON_AXES),
        ("deepspeedai", "writer", None),
    ],
)
def test_a_fork_that_also_calls_wandb_has_one_whole_run(fork, starter, axes, logs, server):
    calls = trace(f"{fork}_with_wandb")
    writer = SummaryWriter(logs, config=WandBConfig(axes=axes))
    if starter == "script":
        wandb.init(project="theirs", name="their name", config={"num_layers": "kept"})
    else:
        assert writer.run is wandb.run
    play(calls, writer, wandb)
    writer.close()
    wandb.finish()

    logged = [(call["args"], call["kwargs"]) for call in calls if call["method"] == "wandb.log"]
    theirs = {
        (name, args[1] if args[1:] else kwargs["step"], float(value))
        for args, kwargs in logged
        for name, value in args[0].items()
    }
    rows = server.run.rows
    assert set(points(rows)) >= theirs | trace_points(calls)
    assert len(rows) <= 26
    assert [row["_step"] for row in rows[:20]] == [row["global_step"] for row in rows[:20]]
    if starter == "script":
        assert (server.run.project, server.run.fields["displayName"]) == ("theirs", "their name")
        assert (server.run.config["num_layers"], server.run.config["hidden_size"]) == ("kept", 2048)
    assert server.run.exit_code == 0
