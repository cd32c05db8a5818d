"""The manual's snippets and commands run, and its tables are complete."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
from manual import blocks, commands, follow
from readback import REPOSITORY, points

from tbshim import SummaryWriter, WandBConfig

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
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
    "page", [p for p in PAGES if commands(p) and p.name != "object-stores.md"], ids=lambda p: p.name
)
def test_commands(page, server):
    Path("train.py").write_text(TRAIN)
    rebuilds = page.name == "going-back.md"
    if rebuilds:
        exec(TRAIN.replace("torch.utils.tensorboard", "tbshim") + "writer.close()", {})
    elif not any("train.py" in line for line in commands(page)):
        exec(TRAIN + "writer.close()", {})
    follow(commands(page))
    held = [(set(points(run.rows)), run.exit_code) for run in server.runs.values()]
    assert held == [({("loss", 1, 0.5)}, 0)] * (1 + rebuilds)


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
