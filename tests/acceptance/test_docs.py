"""The manual's snippets and commands run, and its tables are complete."""

import ast
import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from manual import blocks, commands, follow
from readback import REPOSITORY, points, wait_until

from tbshim import SummaryWriter, WandBConfig

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
TESTED_APART = ("object-stores.md", "recipes.md", "ray.md")
GIVEN = """
import argparse, torch
args = argparse.Namespace(tensorboard_dir="runs/megatron", rank=0, world_size=1)
model = torch.nn.Sequential(torch.nn.Linear(2, 2))
"""
TRAIN = """
from torch.utils.tensorboard import SummaryWriter
writer = SummaryWriter("runs/train")
writer.add_scalar("loss", 0.5, 1)
"""


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_snippets(page, spawn, server):
    done = spawn("-c", "\n".join([GIVEN, *blocks(page, "python")])).ends()
    expected = ("log_ratio", "another writer is live", "moves to the program")
    assert all(any(text in line for text in expected) for line in done.said())


@pytest.mark.parametrize(
    "page", [p for p in PAGES if commands(p) and p.name not in TESTED_APART], ids=lambda p: p.name
)
def test_commands(page, server):
    Path("train.py").write_text(TRAIN)
    rebuilds = page.name == "going-back.md"
    if rebuilds or page.name == "watching.md":
        exec(TRAIN.replace("torch.utils.tensorboard", "tbshim") + "writer.close()", {})
    elif not any("train.py" in line for line in commands(page)):
        exec(TRAIN + "writer.close()", {})
    follow(commands(page), fresh=page.name == "README.md")
    held = [(set(points(run.rows)), run.exit_code) for run in server.runs.values()]
    assert held == [({("loss", 1, 0.5)}, 0)] * (1 + rebuilds)


RECIPES_SCRIPT = """
import argparse, os, time
from torch.utils.tensorboard import SummaryWriter
parser = argparse.ArgumentParser()
is_dated = "WANDB_RUN_ID" in os.environ  # as the folders of those two recipes are
parser.add_argument("--logdir", default=f"runs/{time.time() if is_dated else 'train'}")
SummaryWriter(parser.parse_args().logdir).add_scalar("loss", 0.5, int(os.environ["START"]))
"""
RECIPES = {  # the names of the runs that each is to make
    "Lightning": ["gpt"],
    "Hugging Face": ["bert-ft"],
    "torchtitan": ["llama-8b"],
    "Sweeps": ["lr-0.1", "lr-0.01"],
    "Containers": ["train"],
    "A shared account's folder": ["train"],
    "TensorBoard alone": [],
}


def recipe_texts():
    _, *sections = (REPOSITORY / "docs" / "recipes.md").read_text().split("\n## ")
    return {section.partition("\n")[0]: section for section in sections}


@pytest.mark.parametrize("title", RECIPES)
def test_recipes(title, server, monkeypatch):
    texts = recipe_texts()
    assert texts.keys() == RECIPES.keys()
    Path("train.py").write_text(RECIPES_SCRIPT), Path("recipe.md").write_text(texts[title])
    starts = [1, 2] if "WANDB_RUN_ID" in texts[title] else [1]
    for start in starts:
        monkeypatch.setenv("START", str(start))
        follow(commands(Path("recipe.md")))
    held = [(run.fields["displayName"], points(run.rows)) for run in server.runs.values()]
    assert held == [(name, [("loss", step, 0.5) for step in starts]) for name in RECIPES[title]]
    assert list(Path("runs").rglob("*tfevents*"))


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
    Path("recipe.md").write_text(recipe_texts()["Containers"])
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [*unshare, "sh", "-c", "\n".join(commands(Path("recipe.md")))]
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


def messages():
    """The start of each line that the source prints, where that is a few fixed words."""
    printers = ("say", "once", "failure", "complain", "CommandFailed")
    for path in (REPOSITORY / "tbshim").rglob("*.py"):
        for call in (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Call)):
            name = getattr(call.func, "attr", getattr(call.func, "id", None))
            if name in printers and call.args:
                message = call.args[name == "once"]
                texts = [n.value for n in ast.walk(message) if isinstance(n, ast.Constant)]
                wordy = [text.split() for text in map(str, texts) if len(text.split()) >= 4]
                if wordy and isinstance(message, ast.Constant | ast.JoinedStr):
                    yield " ".join(wordy[0][:4]).strip(";,: ")


def test_troubleshooting_has_every_line_that_is_printed():
    page = (REPOSITORY / "docs" / "troubleshooting.md").read_text()
    starts = list(messages())
    assert len(starts) > 50
    assert [start for start in starts if start not in page] == []
