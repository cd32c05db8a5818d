"""The recipe for a cluster without internet, for a script with `wandb.log` calls of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from jobs import records
from readback import IS_OLD_WANDB, losses, points, sync_here, wait_until

from tbshim import SummaryWriter

JOB = """
import numpy as np, wandb
first = int(sys.argv[1])
wandb.init(project="p", id="job", resume="allow")
wandb.log({"before": first})
writer = SummaryWriter("logs", config=WandBConfig(project="p"))
train(writer, range(first, first + 5))
wandb.log({"picture": wandb.Image(np.full((4, 4), first, np.uint8))})
train(writer, range(first + 5, first + 10))
if "kill" in sys.argv:
    writer.flush()
    pause()
"""


def job(program, monkeypatch, *arguments, mode="offline", source=JOB):
    with monkeypatch.context() as on_the_cluster:
        on_the_cluster.setenv("WANDB_MODE", mode)
        return program(source, *arguments)


def received(run, name):
    assert len(run.received) == len(run.rows)  # none has gone over another
    return [point for point in points(run.rows) if point[0] == name]


def pictures(run):
    return [row["picture"]["path"] in run.files for row in run.rows if "picture" in row]


def verify(spawn, folder, exit_code=0):
    return spawn("-m", "tbshim", "status", "--verify", folder).ends(exit_code).stdout


@pytest.mark.skipif(IS_OLD_WANDB, reason="its sync cannot resume a run")
def test_two_starts_arrive_whole_and_once_from_a_copy(program, server, spawn, monkeypatch):
    for first in (0, 10):
        job(program, monkeypatch, first).ends()
    Path("login").mkdir()
    for name in ("logs", "wandb"):
        shutil.move(name, "login")
    assert "has yet to be sent" in verify(spawn, "login/logs", exit_code=1)
    assert sync_here("login/logs") == 0
    for results in Path("login/logs").glob("*.parts.json"):  # as a newer copy would lack it
        results.unlink()
    assert sync_here("login/logs") == 0
    assert received(server.run, "loss") == losses(range(20))
    assert [value for _, _, value in received(server.run, "before")] == [0, 10]
    assert (pictures(server.run), server.run.exit_code) == ([True, True], 0)
    assert "W&B has every point." in verify(spawn, "login/logs")


@pytest.mark.skipif(IS_OLD_WANDB, reason="its sync cannot resume a run")
def test_a_killed_part_is_named_and_filled_in(program, server, spawn, monkeypatch, warned):
    killed = job(program, monkeypatch, 0, "kill").wait_paused()
    wait_until(lambda: records(Path("logs"), "*.part.json"))
    killed.kill()
    job(program, monkeypatch, 10).ends()
    assert sync_here("logs") == sync_here("logs") == 0
    (warning,) = warned("ends early")
    assert str(min(Path("wandb").glob("offline-run-*"))) in warning
    assert sorted(received(server.run, "loss")) == losses(range(20))
    assert pictures(server.run)[-1]
    assert "W&B has every other point." in verify(spawn, "logs")


@pytest.mark.skipif(IS_OLD_WANDB, reason="its sync does not say that it was refused")
def test_a_part_that_the_server_refuses_is_sent_later(program, server, monkeypatch, warned):
    job(program, monkeypatch, 0).ends()
    server.upload_fault = 403
    assert sync_here("logs") == 1
    assert warned("wandb sync has failed")
    server.upload_fault = None
    assert sync_here("logs") == 0
    assert sorted(received(server.run, "loss")) == losses(range(10))
    assert pictures(server.run) == [True]


def test_the_part_of_a_run_that_tbshim_has_made_for_a_picture(program, server, monkeypatch):
    source = JOB.replace("wandb.init(", "dict(").replace('wandb.log({"before": first})', "")
    job(program, monkeypatch, 0, source=source).ends()
    assert sync_here("logs") == 0
    assert sorted(received(server.run, "loss")) == losses(range(10))
    assert pictures(server.run) == [True]


def test_verify_names_what_went_to_a_disabled_wandb(program, server, spawn, monkeypatch):
    job(program, monkeypatch, 0, mode="disabled").ends()
    assert sync_here("logs") == 0
    printed = verify(spawn, "logs")
    assert "disabled wandb: 'before', 'picture'" in printed
    assert "every point" not in printed


def test_copies_of_media_go_once_they_have_arrived(server, logs):
    with SummaryWriter(logs) as writer:
        for step in range(10):
            writer.add_image("sample", np.full((3, 4, 4), step, np.uint8), step)
        writer.finish()
    assert sum(row["sample"]["path"] in server.run.files for row in server.run.rows) == 10
    assert not list(logs.rglob("*.png"))
