"""Settings: the forks' names, ranks, wrong values, and what reaches the run's config."""

import dataclasses
import enum
import functools
import os
import pty
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from readback import KEY, offline_run, scalars, wait_until

from tbshim import SummaryWriter, WandBConfig, WandbTBShim

EPFLLM = {"wandb_entity": "e", "wandb_name": "n", "wandb_id": "i", "wandb_resume": "must"}
NEOX = {"wandb_team": "e", "wandb_run_name": "n", "wandb_group": "g", "wandb_host": "http://h"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({}, {"rank": "last", "mode": None, "project": None, "try_catch_guard": True}),
        (EPFLLM, {"entity": "e", "name": "n", "run_id": "i", "resume": "must"}),
        ({"wandb_api_key": KEY, "wandb_logger": True}, {"api_key": KEY, "mode": None}),
        ({"wandb_exp_name": "n", "wandb_save_dir": "d"}, {"name": "n", "wandb_dir": "d"}),
        ({"wandb_project": "", "wandb_exp_name": ""}, {"project": None, "name": None}),
        (NEOX, {"entity": "e", "name": "n", "group": "g", "base_url": "http://h"}),
        ({"use_wandb": False}, {"mode": "disabled"}),
        ({"wandb_logger": False}, {"mode": "disabled"}),
        ({"wandb_init_all_ranks": True}, {"rank": "all"}),
        (
            {"tensorboard_dir": "d", "tensorboard_queue_size": 5},
            {"local_dir": "d", "queue_size": 5},
        ),
    ],
)
def test_from_args_knows_each_forks_names(names, expected):
    cfg = WandBConfig.from_args(Namespace(**names))
    assert {name: getattr(cfg, name) for name in expected} == expected


def test_settings_reach_the_run(logs, server):
    cfg = WandBConfig.default("project", run_id="chosen")
    more = {"entity": "us", "name": "n", "notes": "x", "tags": "t", "group": "g", "job_type": "j"}
    with WandbTBShim(dataclasses.replace(cfg, local_dir=logs, magic=True, **more)) as writer:
        assert writer.url == f"{server.url}/us/project/runs/chosen"
        assert (writer.run.id, writer.cfg.project) == ("chosen", "project")
    fields = server.runs["chosen"].fields
    sent = [fields[name] for name in ("displayName", "notes", "tags", "groupName", "jobType")]
    assert sent == ["n", "x", ["t"], "g", "j"]
    assert list(logs.glob("*tfevents*"))


def test_what_is_unset_falls_to_wandbs_variables_however_they_are_typed(logs, monkeypatch):
    variables = {"PROJECT": "env", "NAME": "env", "MODE": " Offline", "DIR": "elsewhere"}
    for name, value in {**variables, "API_KEY": f"{KEY}\n", "RESUME": ""}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with SummaryWriter(logs, config=WandBConfig(name="given")) as writer:
        writer.add_scalar("a", 1, 1)
    info = offline_run("elsewhere").info
    assert (info.project, info.display_name) == ("env", "given")
    assert not (logs / "wandb").exists()


def test_wandbs_login_is_used(logs, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    machine = server.url.removeprefix("http://")
    (Path.home() / ".netrc").write_text(f"machine {machine} login user password {KEY}\n")
    with SummaryWriter(logs) as first, SummaryWriter(logs / "second") as second:
        assert first.url != second.url
    assert len(server.runs) == 2


def test_with_no_key_the_run_is_offline_even_at_a_terminal(no_torch, logs):
    source = (
        f"from tbshim.tensorboardX import *; SummaryWriter({str(logs)!r}).add_scalar('a', 1, 1)"
    )
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, "-c", source], stdin=theirs, stderr=theirs, timeout=50, check=True
    )
    output = os.read(ours, 10**5).decode()
    assert output.count("no W&B API key") == 1
    assert f"wandb login && tbshim sync {logs}" in output
    assert len(offline_run(logs).rows) == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"mode": "ofline"}, "online, offline, disabled"),
        ({"resume": "yes"}, "allow, must, never"),
        ({"rank": -2}, "first, last, all or a rank's number"),
        ({"rank": 3}, "0 to 0"),
        ({"close_timeout": "soon"}, "seconds"),
        ({"axes": ["a"]}, "mapping"),
        ({"axes": {"a": "_step"}}, "must not start"),
        ({"exclude": [1]}, "list of strings"),
        ({"project": "a/b"}, "cannot contain"),
        ({"tags": ["x" * 65]}, "64 characters"),
    ],
)
def test_a_wrong_setting_raises_at_construction(setting, message, logs):
    with pytest.raises(ValueError, match=message):
        SummaryWriter(logs, config=WandBConfig(**setting))
    assert not logs.exists()


def test_choices_may_be_typed_in_any_case():
    cfg = WandBConfig(mode=" OFFLINE ", rank="Last", resume="Never", project=" p ")
    assert (cfg.mode, cfg.rank, cfg.resume, cfg.project) == ("offline", "last", "never", "p")
    assert WandBConfig(rank=" 2").rank == 2


@pytest.mark.parametrize(
    ("rank", "loggers"), [("last", [2]), ("first", [0]), (1, [1]), ("all", [0, 1, 2])]
)
def test_which_ranks_log(rank, loggers, logs):
    for own in range(3):
        args = Namespace(rank=own, world_size=3, tensorboard_dir=logs, wandb_id="job")
        with WandbTBShim(WandBConfig.from_args(args, rank=rank)) as writer:
            writer.add_scalar("rank", own, 0)
    assert [value for _, _, value in scalars(logs)] == loggers
    assert offline_run(logs).ids == {f"job-rank{n}" if rank == "all" else "job" for n in loggers}


def test_a_plain_writer_logs_on_any_rank(logs, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    for config in (None, WandBConfig(rank="first")):
        with SummaryWriter(logs, config=config) as writer:
            writer.add_scalar("a", 1, 0)
    assert scalars(logs) == [("a", 0, 1)]


def test_another_rank_creates_no_file_or_thread_and_does_not_import_wandb(program, logs):
    source = """
        import threading, torch
        args = {"rank": 0, "world_size": 2, "tensorboard_dir": "logs"}
        with SummaryWriter(WandBConfig.from_args(args)) as writer:
            train(writer, range(3))
            writer.add_embedding(torch.rand(2, 2))
            writer.add_hparams({"a": 1}, {"b": 2})
            writer.add_image("never looked at", None)
            writer.file_writer.add_summary(torch.utils.tensorboard.summary.scalar("a", 1))
            writer.log({"a": 1}), writer.update_summary({"a": 1}), writer.alert("a", "b")
            writer.flush(), writer.flush_all()
            print(writer.run, writer.url, writer.tb_writer, writer.stats()["wandb"]["state"])
            print(threading.active_count(), "wandb" in sys.modules)
    """
    done = program(source, fresh=True).ends()
    assert (done.stdout, done.stderr) == ("None None None disabled\n1 False\n", "")
    assert not logs.exists()


class Hostile:
    def __repr__(self):
        raise RuntimeError


@pytest.mark.parametrize("container", [dict, Namespace, dataclasses.make_dataclass("Args", [])])
def test_no_value_in_the_config_can_fail_the_run(container, logs, server, warned):
    loop = []
    loop.append(loop)
    given_and_sent = {
        "dtype": (torch.bfloat16, "torch.bfloat16"),
        "enum": (enum.Enum("Mask", "causal").causal, "causal"),
        "path": (Path("a/b"), "a/b"),
        "nested": (Namespace(inner={1: (2, np.float32(0.5))}), {"inner": {"1": [2, 0.5]}}),
        "tensor": (torch.ones(2), [1.0, 1.0]),
        "weights": (torch.zeros(1000, 1000), "<Tensor of shape (1000, 1000)>"),
        "hostile": (Hostile(), None),
        "loop": (loop, ["<list>"]),
        "nan": (float("nan"), "nan"),
        "huge": (2**70, str(2**70)),
        "bad text": ("\udc80", "?"),
        "artifact": ("wandb-artifact://a/b/c:v0", "'wandb-artifact://a/b/c:v0'"),
    }
    values = {name: given for name, (given, _) in given_and_sent.items()}
    config = container()
    (config if container is dict else vars(config)).update(values, long="x" * 2_000_000)
    with SummaryWriter(logs, config=WandBConfig(config=config)) as writer:
        writer.add_scalar("a", 1, 1)
    del given_and_sent["hostile"]
    assert server.run.config == {name: sent for name, (_, sent) in given_and_sent.items()}
    assert len(server.run.rows) == len(warned("'long' is left out")) == 1


@pytest.mark.parametrize("starter", ["writer", "script, resuming"])
def test_the_scripts_config_wins_over_our_guesses(starter, logs, server):
    args = Namespace(betas=(0.9, 0.99), lr=1e-4, name="1", default=(1, 2))
    if "resuming" in starter:
        with SummaryWriter(logs, config=WandBConfig(run_id="chosen", project="p")) as writer:
            writer.add_text("betas", "(0.9, 0.99)"), writer.add_scalar("loss", 1.0, 0)
    if "script" in starter:
        wandb.init(id="chosen", project="p", resume="allow")
    with SummaryWriter(logs) as writer:
        for name, value in vars(args).items():
            writer.add_text(name, str(value))
        writer.add_scalar("loss", 1.0, 1)
        config = writer.run.config
        wait_until(lambda: "default" in server.run.config)
        config.setdefaults({"default": args.default})
        assert config.default == [1, 2]
        config.name = "1"
        config.update(args)
    wandb.finish()
    assert server.run.config == {"betas": [0.9, 0.99], "lr": 1e-4, "name": "1", "default": [1, 2]}


def test_a_later_guess_does_not_replace_a_value_of_the_scripts(logs, server):
    with SummaryWriter(logs) as writer:
        config = writer.run.config
        config.db_pass = "as the script set it"
        for tag in ("db_pass", "second", "third"):
            writer.add_text(tag, "x"), writer.flush()
        assert config.db_pass == "as the script set it"
    assert (server.run.config["db_pass"] == "x", server.run.config["third"]) == (False, "x")


def test_a_dict_with_shared_references_is_cut_at_the_configs_limits(logs, server, warned):
    endless = functools.reduce(lambda inner, _: {"a": inner, "b": inner}, range(40), 1)
    with SummaryWriter(logs) as writer:
        writer.update_summary({"deep": endless, "best": {"loss": 0.5}})
        writer.log(endless, 1)
    summary = server.run.summary
    assert (summary["best/loss"], summary["deep" + "/a" * 10]) == (0.5, "<dict>")
    assert len(warned("'deep' is cut off")) == len(warned("log() was skipped")) == 1
