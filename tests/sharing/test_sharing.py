"""The script also calls wandb itself."""

import pytest
import torch
import wandb
from readback import losses, named, points

from tbshim import SummaryWriter


@pytest.mark.parametrize(
    ("starter", "with_step", "first_to_end"),
    [
        ("script", True, "close"),
        ("script", False, "finish"),
        ("writer", True, "finish"),
        ("writer", False, "close"),
    ],
)
def test_no_point_is_lost_on_either_side(starter, with_step, first_to_end, logs, server):
    writer = SummaryWriter(logs)
    if starter == "script":
        wandb.init(project="theirs")
    reward = torch.zeros(())
    for step in range(10):
        writer.add_scalar("loss", step / 4, step)  # the writer's run has not started yet
        for _ in range(1 if with_step else 3):
            wandb.log(
                {"reward": reward.add_(1), "same": 1}, **({"step": step} if with_step else {})
            )
    assert writer.run is wandb.run
    ends = [writer.close, wandb.finish]
    for end in ends if first_to_end == "close" else reversed(ends):
        end()

    rows = server.run.rows
    assert named(rows, "loss") == losses(range(10))
    assert [value for _, _, value in named(rows, "reward")] == list(range(1, int(reward) + 1))
    assert len(named(rows, "same")) == int(reward)
    if with_step:
        assert [(row["_step"], row["reward"]) for row in rows] == [(n, n + 1) for n in range(10)]
    assert wandb.init is wandb.sdk.init
    assert not vars(writer.run).keys() & {"_log", "_finish", "_define_metric"}
    assert wandb.run is None


@pytest.mark.parametrize("script_first", [True, False])
def test_a_value_that_both_sides_log_stays_on_its_step(script_first, logs, server):
    wandb.init()
    with SummaryWriter(logs) as writer:
        for step in range(5):
            if script_first and step:
                wandb.log({"loss": step / 4})
            writer.add_scalar("ours alone", step, step)
            writer.add_scalar("loss", step / 4, step)
            if not script_first:
                wandb.log({"loss": step / 4})
    wandb.finish()
    assert named(server.run.rows, "loss") == losses(range(5))
    assert len(server.run.rows) == 5


def test_close_leaves_the_scripts_run_open(logs, server):
    run = wandb.init()
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
        run.log({"x": 1}, commit=False)
        run.log({"y": 2})
    assert (wandb.run, server.run.exit_code) == (run, None)
    wandb.log({"after": 3})
    wandb.finish()
    first, second = server.run.rows
    assert (first["loss"], first["x"], first["y"], second["after"]) == (0.25, 1, 2, 3)


def test_wandb_log_after_the_writers_own_run_has_closed(logs, server):
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
        wandb.log({"during": 1})
    wandb.log({"after": 2})
    writer.finish()
    assert {name for name, _, _ in points(server.run.rows)} == {"loss", "during", "after"}
    wandb.init(mode="disabled")  # takes `wandb.log` back from this test's writer


def test_one_writer_through_the_scripts_successive_runs(logs, server):
    writer = SummaryWriter(logs)
    with wandb.init(id="first"):
        writer.add_scalar("loss", 0.25, 1)
    with pytest.raises(KeyError), wandb.init(id="second"):
        writer.add_scalar("loss", 0.5, 2)
        raise KeyError
    writer.close()
    stored = {name: (points(run.rows), run.exit_code) for name, run in server.runs.items()}
    assert stored == {"first": (losses([1]), 0), "second": (losses([2]), 1)}
    assert len(list(logs.glob("*tfevents*"))) == 1


def test_the_scripts_media_and_one_bad_value(logs, server, warned, tmp_path):
    wandb.init()
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
        page = tmp_path / "page.html"
        page.write_text("<p>first</p>")
        table = wandb.Table(columns=["a"], data=[[1]])
        wandb.log({"page": wandb.Html(page), "table": table, "bad": object()}, step=1)
        page.unlink()
    wandb.finish()
    (row,) = server.run.rows
    assert b"first" in server.run.files[row["page"]["path"]]
    assert (row["loss"], row["table"]["nrows"]) == (0.25, 1)
    assert len(warned("'bad' is left out")) == 1


def test_a_disabled_run_of_the_script_keeps_wandb_off(logs, server, warned):
    wandb.init(mode="disabled")
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
    assert (server.runs, warned()) == ({}, [])


def test_neither_side_ends_the_run_and_the_script_exits(program, server):
    source = """
        import wandb
        writer = SummaryWriter("logs")
        wandb.init()
        for step in range(5):
            train(writer, [step])
            wandb.log({"theirs": step}, step)
    """
    program(source).ends()
    assert named(server.run.rows, "loss") == losses(range(5))
    assert [(row["_step"], row["theirs"]) for row in server.run.rows] == [(n, n) for n in range(5)]
    assert server.run.exit_code == 0
