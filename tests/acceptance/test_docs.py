"""The manual's snippets and commands run, and its tables are complete."""

import csv
import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from manual import blocks, commands, follow, section, sections
from readback import REPOSITORY, points, wait_until
from torch.utils import tensorboard

import tbshim
from tbshim import SummaryWriter, WandBConfig

DEVELOPER_PAGES = ("architecture.md", "contributing.md", "formats.md", "performance.md")
PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
USER_PAGES = [page for page in PAGES if page.name not in DEVELOPER_PAGES]
GIVEN = """
import argparse, torch
args = argparse.Namespace(tensorboard_dir="runs/megatron", rank=0, world_size=1)
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
"""
TRAIN = """
import argparse, os, time
from torch.utils.tensorboard import SummaryWriter
parser = argparse.ArgumentParser()
is_dated = "WANDB_RUN_ID" in os.environ  # as the folders of those two recipes are
parser.add_argument("--logdir", default=f"runs/{time.time() if is_dated else 'train'}")
writer = SummaryWriter(parser.parse_known_args()[0].logdir)
writer.add_scalar("loss", 0.5, int(os.environ.get("START", 1)))
"""


def write_logs(library):
    """Log one point to runs/train with that library's writer."""
    with library.SummaryWriter("runs/train") as writer:
        writer.add_scalar("loss", 0.5, 1)


@pytest.mark.parametrize(
    "page",
    [p for p in USER_PAGES if blocks(p.read_text(), "python") and p.name != "old-logs.md"],
    ids=lambda page: page.name,
)
def test_python_snippets(page, spawn, server):
    done = spawn("-c", "\n".join([GIVEN, *blocks(page.read_text(), "python")])).ends()
    assert [line for line in done.warned() if "log_ratio" not in line] == []


# By heading: the library that has logged beforehand, and the names of the runs afterwards.
RECIPES = {
    "tbshim": (None, ["train"]),
    "Without editing the script": (None, ["first-try"]),
    "Megatron": (None, ["train"]),
    "Lightning": (None, ["gpt"]),
    "Hugging Face": (None, ["bert-ft"]),
    "torchtitan": (None, ["llama-8b"]),
    "Containers": (None, ["train"]),
    "Without internet": (None, ["train"]),
    "A folder shared between accounts": (None, ["train"]),
    "Crashes": (tensorboard, ["train"]),
    "Going back to a checkpoint": (tbshim, ["train", "train"]),
    "tbshim status": (tbshim, ["train"]),
    "From cron": (tbshim, ["train"]),
    "Upload old logs": (tensorboard, ["train"]),
}
TEXTS = {h: text for p in USER_PAGES for h, text in sections(p).items() if commands(text)}


def test_every_command_has_a_test():
    apart = {"Sweeps", "Why a job died", "Curves as a table", "Live charts without internet"}
    apart.add("S3 and GCS")  # in tests/faults/test_stores.py
    assert TEXTS.keys() == RECIPES.keys() | apart


@pytest.mark.parametrize("heading", RECIPES)
def test_commands(heading, server, monkeypatch):
    library, names = RECIPES[heading]
    Path("train.py").write_text(TRAIN)
    if library:
        write_logs(library)
    lines = commands(TEXTS[heading])
    starts = [1, 2] if any("WANDB_RUN_ID" in line for line in lines) else [1]
    for start in starts:
        monkeypatch.setenv("START", str(start))
        follow(lines, fresh=heading == "tbshim")
    held = [(r.fields["displayName"], points(r.rows), r.exit_code) for r in server.runs.values()]
    assert held == [(name, [("loss", step, 0.5) for step in starts], 0) for name in names]


def test_a_sweep_has_its_settings_in_the_config(server):
    Path("train.py").write_text(TRAIN)
    follow(commands(TEXTS["Sweeps"]))
    held = [(run.fields["displayName"], run.config) for run in server.runs.values()]
    assert held == [(f"lr-{lr}", {"model": "small", "lr": float(lr)}) for lr in ("1e-2", "1e-3")]


def test_live_charts_without_internet(server):
    Path("train.py").write_text(TRAIN)
    lines = commands(TEXTS["Live charts without internet"])
    follow(lines, interrupt_when=lambda: any(run.rows for run in server.runs.values()))
    assert points(server.run.rows) == [("loss", 1, 0.5)]


def test_status_says_why_a_job_died(server):
    Path("crash.py").write_text(TRAIN + "raise ValueError('bad batch')")
    (line,) = commands(TEXTS["Why a job died"])
    follow([f"{line} > report.txt"])
    assert "ValueError: bad batch" in Path("report.txt").read_text()
    assert server.run.exit_code == 1


def test_curves_as_a_table():
    write_logs(tensorboard)
    text = TEXTS["Curves as a table"]
    follow(commands(text))
    for name in ("loss.csv", "all.csv"):
        rows = csv.DictReader(Path(name).read_text().splitlines())
        assert [(row["tag"], row["step"], row["value"]) for row in rows] == [("loss", "1", "0.5")]
    pytest.importorskip("pandas")
    names = {}
    exec(*blocks(text, "python"), names)
    assert names["curves"].to_numpy().tolist() == [[0.5]]


STOPPED_SCRIPT = """
import pathlib, signal, sys
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter("runs/train")
def save_checkpoint(number, frame):
    writer.add_scalar("loss", 0.5, 2)
    sys.exit(3)
signal.signal(signal.SIGTERM, save_checkpoint)
writer.add_scalar("loss", 0.5, 1)
pathlib.Path("started").touch()
signal.pause()
"""


def test_the_container_recipe_passes_sigterm_on_as_process_1(server):
    unshare = ["unshare", "--map-current-user", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this machine allows no PID namespace")
    Path("train.py").write_text(STOPPED_SCRIPT)
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [*unshare, "sh", "-c", "\n".join(commands(section("clusters.md", "Containers")))]
    with subprocess.Popen(command, env=os.environ | path, stdout=subprocess.PIPE) as container:
        wait_until(Path("started").exists)
        (process_1,) = psutil.Process(container.pid).children()
        process_1.terminate()
        assert b"train" in container.stdout.read()  # the table of the sync
    assert (container.returncode, server.run.exit_code) == (3, 3)
    assert points(server.run.rows) == [("loss", 1, 0.5), ("loss", 2, 0.5)]


def test_the_reference_names_every_method_and_setting():
    reference = (REPOSITORY / "docs" / "reference.md").read_text()
    names = [*dir(SummaryWriter), *(field.name for field in dataclasses.fields(WandBConfig))]
    public = [name for name in names if not name.startswith("_")]
    assert [name for name in public if not re.search(rf"`{name}[`(]", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
