"""The manual's snippets and commands run, and its tables are complete."""

import dataclasses
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest
from readback import REPOSITORY, points, wait_until

from tbshim import SummaryWriter, WandBConfig

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
GIVEN = """
import argparse, torch
args = argparse.Namespace(tensorboard_dir="runs/megatron", rank=0, world_size=1)
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
"""
TRAIN = """
from torch.utils.tensorboard import SummaryWriter
SummaryWriter("runs/train").add_scalar("loss", 0.5, 1)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


COMMANDS = [
    line
    for page in PAGES
    for block in blocks(page, "sh")
    for line in block.splitlines()
    if line.startswith(("tbshim ", "torchrun "))
]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_snippets(page, spawn, server):
    done = spawn("-c", "\n".join([GIVEN, *blocks(page, "python")])).ends()
    expected = ("log_ratio", "another writer is live", "moves to the program")
    assert all(any(text in line for text in expected) for line in done.said())


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, spawn, server, monkeypatch):
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    Path("train.py").write_text(TRAIN)
    with SummaryWriter("runs/old", config=WandBConfig(mode="disabled")) as writer:
        writer.add_scalar("loss", 0.5, 1)
    name, *arguments = shlex.split(command, comments=True)
    started = spawn(os.path.join(os.path.dirname(sys.executable), name), *arguments)
    if "--follow" in arguments:
        wait_until(lambda: server.runs and server.run.rows)
        started.process.send_signal(signal.SIGINT)
    started.ends()
    if "--dry-run" in arguments:
        assert "loss" in started.stdout
    else:
        assert {point for run in server.runs.values() for point in points(run.rows)} == {
            ("loss", 1, 0.5)
        }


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
