"""What the server confirms, refuses and shows, through the real SDK."""

from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
import wandb
from readback import counts, losses, points, status_here, sync_here, wait_until
from standin import HISTORY

from tbshim import SummaryWriter, WandBConfig

SPARSE = range(0, 1000, 10)


@pytest.fixture
def await_confirmation(server, time_flies):
    def wait(writer, step):
        wait_until(lambda: server.runs and ("loss", step, step / 4) in points(server.run.rows))
        wait_until(lambda: server.count_shown(server.run) == len(server.run.rows))
        with time_flies(most=100):  # a few questions, and too little for a stall
            wait_until(lambda: health(writer)["confirmed_step"] == step)

    return wait


def train(writer, steps):
    for step in steps:
        writer.add_scalar("loss", step / 4, step)
    writer.flush_all(), writer.flush()


def health(writer):
    return writer.stats()["wandb"]


@pytest.mark.parametrize(
    ("repair", "tail_share", "history_share"),
    [("uploader process", 0.7, 1), ("restart", 0, 1), ("sync", 0.7, 1), ("init", 0, 0)],
)
def test_sparse_steps_arrive_once(repair, tail_share, history_share, program, server, logs):
    server.tail_share, server.history_share = tail_share, history_share
    source = """
        writer = SummaryWriter("logs", config=WandBConfig(run_id="a"))
        train(writer, range(0, 1000, 10))
        writer.flush_all(), writer.flush()
        pause()
    """
    job, expected = program(source).wait_paused(), losses(SPARSE)
    wait_until(lambda: server.runs and len(server.run.rows) == 100)
    if repair == "uploader process":
        job.process.kill()
        wait_until(lambda: server.run.exit_code == 1)
    elif repair == "sync":
        job.kill()
        assert sync_here(logs) == 0
    else:
        job.kill()
        wait_until(lambda: server.count_shown(server.run) == 100 or repair != "init")
        wandb.init(id="a", resume="allow") if repair == "init" else None
        with SummaryWriter(logs) as writer:
            train(writer, [900, 1000])
        wandb.finish()
        expected += losses([900, 1000])
    assert points(server.run.rows) == expected
    assert len({row["_step"] for row in server.run.rows}) == len(expected)


@pytest.mark.parametrize("has_script_rows", [False, True])
def test_a_healthy_job_is_confirmed_while_it_runs(
    has_script_rows, logs, server, await_confirmation
):
    if has_script_rows:
        wandb.init()
        wandb.log({"early": 1}), wandb.log({"early": 2})
    with SummaryWriter(logs) as writer:
        for steps in (range(10, 20), range(20, 30)):
            pages = server.operations["HistoryPage"]
            train(writer, steps)
            await_confirmation(writer, steps[-1])
        assert server.operations["HistoryPage"] == pages  # by now the count says it all
        assert (health(writer)["confirmed_age"] >= 0, health(writer)["last_error"]) == (True, None)
        wait_until(lambda: status_here(logs, "--max-lag=1h") == [("live", 20, 0)])


@pytest.mark.parametrize("fault", ["429", "rows are not stored"])
def test_uploads_that_get_nowhere_are_noticed(
    fault, logs, server, await_confirmation, time_flies, warned
):
    with SummaryWriter(logs) as writer:
        train(writer, range(3))
        await_confirmation(writer, 2)
        server.upload_fault, server.stores_rows = (429, True) if fault == "429" else (None, False)
        train(writer, range(3, 6))
        with time_flies():
            wait_until(lambda: warned("has confirmed no row"))
        assert health(writer)["confirmed_step"] == 2
        if fault == "429":
            wait_until(lambda: health(writer)["last_error"])
            assert health(writer)["last_error"].startswith(f"{server.url}: HTTP 429")
            server.upload_fault = None
            await_confirmation(writer, 5)
            wait_until(lambda: warned("confirms rows again, up to step 5"))
            assert (len(warned()), health(writer)["last_error"]) == (2, None)
        writer.finish()
    server.stores_rows = True
    assert counts(writer)[:2] == ["closed", 6]
    assert bool(warned("the last 3 points were uploaded, and are not confirmed yet")) == (
        fault != "429"
    )
    assert (sync_here(logs), points(server.run.rows)) == (0, losses(range(6)))


def test_neighbouring_rows_that_are_always_refused(logs, server, warned, spawn):
    server.refused_text = "poison"
    with SummaryWriter(logs) as writer:
        train(writer, range(6))
        writer.add_scalar("poison", 1.0, 6), writer.add_scalar("poison", 1.0, 7)
        train(writer, range(8, 12))
        writer.finish()
    assert points(server.run.rows) == losses([*range(6), *range(8, 12)])
    assert len(server.run.received) == len(server.run.rows)
    assert (counts(writer), server.run.exit_code) == (["closed", 10, 0, 2], 0)
    assert warned()[0].startswith("tbshim: W&B refuses the row of step 6 ('poison'), so it is left")
    assert len(warned("refuses the row")) == 2
    assert not warned("tbshim sync")  # it would not help
    assert not list((Path.home() / ".cache/tbshim").iterdir())
    header, run, *_, refused = spawn("-m", "tbshim", "status", logs).ends(1).stdout.splitlines()
    assert (header.split()[-2:], run.split()[-2:]) == (["points", "missing"], ["12", "0"])
    assert refused == f"W&B has refused 2 points of {logs}."


def test_verifying_twice_changes_nothing_for_any_kind_of_value(logs, server):
    with SummaryWriter(logs) as writer:
        for step in range(0, 200, 10):
            writer.add_scalar("loss", float("nan") if step else 0.1, step)
            assert writer.run
            wandb.log({"a": {"b": step}, "list": [1, 2], "none": None, "flag": True}, step=step)
            wandb.log({"stepless": {"deep": {"er": 0.1}}, "theirs": wandb.Histogram([1, 2])})
        writer.add_text("text", "é", 200), writer.add_image("image", np.zeros((3, 2, 2)), 200)
        writer.add_histogram("histogram", np.arange(3), 200)
        writer.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.8]), 200)
    rows = server.run.rows
    for _ in range(2):
        assert status_here(logs, "--verify")[0][2] == sync_here(logs, "--verify") == 0
        assert (server.run.rows, len(rows)) == (rows, 21)


@pytest.mark.parametrize(("gap", "most_pages"), [(1, 9), (10**6, 14)])
def test_a_run_is_read_back_in_pages(gap, most_pages, logs, server):
    with SummaryWriter(logs) as writer:
        train(writer, range(0, 2500 * gap, gap))
        writer.finish()
    del server.run.streams[HISTORY][1200:1210]
    server.graphql_errors["HistoryPage"] = 2
    assert status_here(logs, "--verify") == [("finished", 2500, 10)]
    assert server.operations["HistoryPage"] <= most_pages


@pytest.mark.parametrize("caller", ["writer", "program"])
def test_an_image_with_a_long_tag_arrives(caller, logs, server, warned):
    with SummaryWriter(logs) as writer:
        train(writer, [1])
        for tag in ("x" * 240, "é" * 240):
            if caller == "writer":
                writer.add_image(tag, np.zeros((3, 2, 2)), 1)
            else:
                writer.run.log({tag: wandb.Image(np.zeros((2, 2), np.uint8))}, step=1)
    images = [value for name, _, value in points(server.run.rows) if name != "loss"]
    uploaded = {unquote(name) for name in server.run.files}
    assert ([image["path"] in uploaded for image in images], warned()) == ([True, True], [])


def test_a_sync_that_cannot_reach_the_server_says_so(logs, server, sync, monkeypatch):
    with SummaryWriter(logs, config=WandBConfig(mode="disabled")) as writer:
        train(writer, range(3))
    monkeypatch.delenv("WANDB_API_KEY")
    assert sync(logs).ends(1).warned("Run wandb login")
    assert not sync(logs, "--mode", "offline").ends().warned()
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert sync(logs).ends().warned("nothing reached the server")
    assert not server.runs
