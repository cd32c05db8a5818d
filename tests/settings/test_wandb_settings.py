"""Every setting of wandb's that the script has chosen applies, wherever it has chosen it."""

from pathlib import Path

import pytest
from readback import losses, points, scalars

TRAIN = """
        with SummaryWriter("logs") as writer:
            if "late" in sys.argv:
                set_up()
            train(writer, range(3))
"""


def job(program, settings, when="early"):
    source = f"""
        import wandb
        set_up = lambda: wandb.setup(wandb.Settings(**{settings!r}))
        if "early" in sys.argv:
            set_up()
    """
    return program(source + TRAIN, when).ends()


@pytest.mark.parametrize("source", ["early", "late", "variable", "file", "user's file"])
def test_from_any_source(source, program, server, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.2:9")  # only the proxy leads anywhere
    settings = {
        "http_proxy": server.url,
        "x_disable_meta": "true",
        "run_group": "g",
        "project": "p",
    }
    if source == "variable":
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name.upper()}", value)
    elif "file" in source:
        path = (
            Path("wandb/settings") if source == "file" else Path.home() / ".config/wandb/settings"
        )
        path.parent.mkdir(parents=True)
        path.write_text("\n".join(["[default]", *map(" = ".join, settings.items())]))
    assert job(program, settings, source).warned() == []
    run = server.run
    assert (points(run.rows), run.project, run.fields["groupName"]) == (losses(range(3)), "p", "g")
    assert "wandb-metadata.json" not in run.files


def test_wandb_setup_wins_over_a_variable(program, server, monkeypatch):
    monkeypatch.setenv("WANDB_TAGS", "of-variable")
    job(program, {"run_tags": ["a", "b"], "x_extra_http_headers": {"X-Gateway": "open"}})
    assert server.run.fields["tags"] == ["a", "b"]
    queries = [headers for path, headers in server.requests if path == "/graphql"]
    assert {headers["X-Gateway"] for headers in queries} == {"open"}


def test_an_identity_token_takes_the_place_of_a_key(program, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    (token := Path("token.jwt").absolute()).write_text("made.up.identity")
    files = {"identity_token_file": token, "credentials_file": token.with_name("credentials")}
    settings = {name: str(path) for name, path in files.items()} | {"base_url": server.url}
    assert job(program, settings).warned() == []
    assert points(server.run.rows) == losses(range(3))
    queries = [headers for path, headers in server.requests if path == "/graphql"]
    assert {headers["Authorization"] for headers in queries} == {"Bearer made-up-access"}


@pytest.mark.parametrize("value", [" TRUE", "1", "false"])
def test_wandb_disabled(value, program, server, monkeypatch):
    monkeypatch.setenv("WANDB_DISABLED", value)
    job(program, {}, "never")
    assert (scalars("logs"), bool(server.bodies)) == (losses(range(3)), value == "false")


def test_a_file_that_hides_the_wandb_package_is_named(no_torch, spawn, server):
    Path("wandb.py").write_text("def log_metrics(): pass")
    source = "from tbshim.tensorboardX import *; SummaryWriter('logs').add_scalar('a', 1, 1)"
    Path("train.py").write_text(source)
    done = spawn("train.py", fresh=True).ends()
    assert len(done.warned(f"{Path('wandb.py').absolute()} hides the wandb package")) == 1
