"""Years of other writers' event files, moved with `tbshim sync`."""

import pytest
from readback import losses, points, sync_here
from syncing import by_name, table, write
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import SummaryWriter

FOLDERS = ["gpt/seed1/tensorboard", "gpt/seed2", "gpt/debug", "t5/seed1", "alone"]


def test_a_tree_gets_groups_a_short_table_and_no_litter(logs, sync, server):
    for folder in (*FOLDERS, *(f"many/{n}" for n in range(7))):
        write(logs / folder, range(3))
    done = sync(logs).ends()
    groups = {name: run.fields.get("groupName") for name, run in by_name(server).items()}
    assert groups.items() > {"gpt/seed1": "gpt", "t5/seed1": "t5", "alone": None}.items()
    assert [points(run.rows) for run in server.runs.values()] == [losses(range(3))] * 12
    assert (table(done)[1][:5], len(table(done)), done.stderr.splitlines()[-1].split(",")[:2]) == (
        ["all", "12", "runs", "36", "0"],
        2,
        ["uploading: 100%", " 36 points"],
    )
    assert "wandb:" not in done.stderr
    left = sorted(path.suffix for path in (logs / "alone").iterdir() if "tfevents" not in path.name)
    assert left == [".json", ".lock", ".state"]

    server.bodies.clear()
    write(logs / "alone", [3], filename_suffix=".z")
    assert sync_here(logs) == 0
    started = {
        i for i in server.runs for b in server.bodies if b"UpsertBucket" in b and i.encode() in b
    }
    assert [points(server.runs[i].rows) for i in started] == [losses(range(4))]


def test_a_filter_that_is_wrong_or_leaves_nothing_is_named(logs, sync, server):
    write(logs, range(3))
    assert sync(logs, "--include=absent").ends(1).warned("--include")
    assert "a date with the year first" in sync(logs, "--since=3/4/21").ends(2).stderr


@pytest.mark.parametrize("writer", [SummaryWriter, TorchWriter])
def test_a_markdown_table_of_arguments_becomes_config_keys(writer, logs, server):
    arguments = {
        "seed": 1,
        "env_id": "a|b",
        "lr": 2.5e-4,
        "cuda": True,
        "hf_token": "hf_madeUpTable",
    }
    rows = "\n".join(f"|{name}|{value}|" for name, value in arguments.items())
    wide = "| a | b | c |\n|---|---|---|\n| 1 | 2 | 3 |"
    with writer(logs) as opened:
        opened.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
        opened.add_text("padded", "| name | value |\r\n| :--- | ---: |\r\n| layers | 2 |\r\n")
        opened.add_text("wide", wide)
        opened.add_scalar("loss", 1.0, 1)
    assert sync_here(logs) == 0
    assert server.run.config == arguments | {"hf_token": "[redacted]", "layers": 2, "wide": wide}
