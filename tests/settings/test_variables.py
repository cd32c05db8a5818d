"""Settings that a job script can reach: TBSHIM_* variables, and the commands' flags."""

import shutil
from argparse import Namespace
from importlib.metadata import version
from pathlib import Path

import pytest
from readback import REPOSITORY, offline_run, points, sync_here
from torch.utils.tensorboard import SummaryWriter as TorchWriter

from tbshim import MEGATRON_AXES, SummaryWriter, WandBConfig
from tbshim._settings.defaults import with_defaults

TRAIN = """
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter("logs")
for tag in ("lm loss", "noise 1", "a vs b", "c vs d"):
    writer.add_scalar(tag, 1.0, 1)
"""
FLAGS = ["--axes", "a vs b=global_step", "--exclude", "noise *", "--rename", "lm loss=train/loss"]
FLAGS += ["--group", "g", "--tags", "x, y z", "--tags=w"]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("axes", " Megatron ", MEGATRON_AXES),
        ("axes", "micro loss/* = micro, megatron,", {"micro loss/*": "micro", **MEGATRON_AXES}),
        ("exclude", "*-time, grad norm", ["*-time", "grad norm"]),
        ("rename", "lm loss=train/loss,y=x=é", {"lm loss": "train/loss", "y=x": "é"}),
        ("rank", "LAST\n", "last"),
        ("rank", "3", 3),
        ("close_timeout", "2.5", 2.5),
        ("uploader", "Process", "process"),
        ("standby", "Off", False),
        ("standby", " ", True),
    ],
)
def test_each_variable(name, text, value, monkeypatch):
    monkeypatch.setenv(f"TBSHIM_{name.upper()}", text)
    assert getattr(with_defaults(WandBConfig()), name) == value


def test_code_wins_even_where_it_says_the_default(monkeypatch):
    for name, text in {
        "CLOSE_TIMEOUT": "1",
        "UPLOADER": "process",
        "STANDBY": "0",
        "RANK": "0",
    }.items():
        monkeypatch.setenv(f"TBSHIM_{name}", text)
    chosen = {"close_timeout": 60.0, "uploader": "thread", "standby": True, "rank": "last"}
    assert (
        vars(with_defaults(WandBConfig.from_args(Namespace(), **chosen))).items() > chosen.items()
    )
    config = WandBConfig.from_args(Namespace())
    assert vars(config).items() > (chosen | {"uploader": None}).items()
    config.close_timeout = 7
    assert (with_defaults(config).close_timeout, with_defaults(config).rank) == (7, 0)


@pytest.mark.parametrize(
    ("name", "text"),
    [("AXES", "samples"), ("AXES", "a=_step"), ("RENAME", "a="), ("RANK", "middle"), ("RANK", "9"),
     ("CLOSE_TIMEOUT", "soon"), ("CLOSE_TIMEOUT", "nan"), ("UPLOADER", "fork"), ("STANDBY", "hm")],
)  # fmt: skip
def test_a_wrong_value_names_its_variable(name, text, logs, monkeypatch):
    monkeypatch.setenv(f"TBSHIM_{name}", text)
    with pytest.raises(ValueError, match=f"^TBSHIM_{name} is"):
        SummaryWriter(logs)


@pytest.mark.parametrize("command", ["run", "sync"])
def test_flags_win_over_variables_and_hints_name_flags(command, spawn, server, monkeypatch):
    monkeypatch.setenv("TBSHIM_EXCLUDE", "lm loss")
    Path("train.py").write_text(TRAIN)
    if command == "run":
        more = ["--rank=first", "--close-timeout=50", "--uploader=process", "--no-standby"]
        done = spawn("-m", "tbshim", "run", *FLAGS, *more, "train.py").ends()
    else:
        exec(TRAIN + "writer.close()", {})
        done = spawn("-m", "tbshim", "sync", *FLAGS, "logs").ends()
    monkeypatch.delenv("TBSHIM_EXCLUDE")
    assert sync_here("logs") == 0
    assert sorted(points(server.run.rows)) == [("a vs b", 1, 1), ("train/loss", 1, 1)]
    assert (server.run.fields["groupName"], server.run.fields["tags"]) == ("g", ["x", "y z", "w"])
    (hint,) = done.warned()
    assert hint.endswith("To send them, name their x-axis: --axes 'c vs d=global_step'")


@pytest.mark.parametrize("flag", ["--rank=middle", "--axes=samples", "--close-timeout=-1"])
def test_a_wrong_flag_is_named(flag, spawn):
    assert (
        f"argument {flag.split('=')[0]}: " in spawn("-m", "tbshim", "run", flag, "x").ends(2).stderr
    )


@pytest.mark.parametrize(
    ("folder", "variable", "name"),
    [
        ("gpt 7b/TensorBoard/logs", "", "gpt 7b"),
        ("runs/seed1", "", "seed1"),
        ("a/tb", "mine", "mine"),
    ],
)
def test_a_run_is_named_after_its_folder(folder, variable, name, monkeypatch):
    monkeypatch.setenv("WANDB_NAME", variable) if variable else None
    with SummaryWriter(folder) as writer:
        writer.add_scalar("a", 1.0, 1)
    assert offline_run(folder).info.display_name == name


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["status", "."], ["sync", "."]])
def test_the_commands_import_only_what_they_need(arguments, spawn, server, logs):
    with TorchWriter(logs) as writer:
        writer.add_scalar("a", 1.0, 1)
    done = spawn("-X", "importtime", "-m", "tbshim", *arguments, fresh=True)
    done.ends(int("status" in arguments))
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    needed = {"wandb"} if arguments[0] == "sync" else set()
    assert imported & {"torch", "wandb", "numpy"} == needed
    assert arguments != ["--version"] or done.stdout.startswith("tbshim 0.")


def test_the_version_of_a_checkout_that_is_not_installed(spawn):
    shutil.copytree(REPOSITORY / "tbshim", "tbshim")
    done = spawn("-S", "-m", "tbshim", "--version", fresh=True).ends()
    assert done.stdout == f"tbshim {version('tbshim')}\n"
