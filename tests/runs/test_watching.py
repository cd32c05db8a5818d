"""Alerts and thinning, with real processes and the real wandb."""

import json

import pytest
from readback import losses, points, scalars, wait_until

HANGS = """
    import ctypes, select, wandb
    config = WandBConfig(project="p", standby=sys.argv[1] != "no standby")
    writer = SummaryWriter("logs", config=config)
    wandb.init() if "its own run" in sys.argv[1] else None
    train(writer, range(5)), writer.url, writer.flush()
    library = ctypes.PyDLL(None) if "GIL" in sys.argv[1] else ctypes.CDLL(None)
    library.read(0, ctypes.create_string_buffer(1), 1)
    step = 5
    while not select.select([sys.stdin], [], [], 0.2)[0]:
        train(writer, [step]), writer.flush()
        step += 1
"""


def titles(server):
    return [alert["title"] for run in server.runs.values() for alert in run.alerts]


@pytest.mark.parametrize("how", ["GIL", "GIL, in its own run", "no standby"])
def test_a_hung_trainer(how, program, spawn, server, monkeypatch):
    monkeypatch.setenv("TBSHIM_MAX_IDLE", "1s")
    job = program(HANGS, how)
    wait_until(lambda: job.warned("the trainer has stalled"))
    assert job.warned()[0].endswith("since step 4")
    wait_until(lambda: titles(server) == ["The trainer has stalled"])
    (run,) = json.loads(spawn("-m", "tbshim", "status", "--json", "logs").ends().stdout)["runs"]
    assert (run["state"], run["health"], run["step"]) == ("live", "stalled", 4)
    job.resume()
    wait_until(lambda: "The trainer logs again" in titles(server))
    assert job.resume().ends().warned("the trainer logs again")


def test_a_diverged_and_thinned_job(program, server, monkeypatch):
    monkeypatch.setenv("TBSHIM_EVERY", "100")
    source = """
        with SummaryWriter("logs") as writer:
            train(writer, range(250))
            for step in range(250, 260):
                writer.add_scalar("loss", float("nan"), step)
        print(writer.stats()["wandb"])
    """
    done = program(source).ends()
    assert "'delivered': 5, 'pending': 0, 'dropped': 0" in done.stdout
    assert [row["global_step"] for row in server.run.rows] == [0, 100, 200, 250, 259]
    assert (points(server.run.rows)[:3], len(scalars("logs"))) == (losses([0, 100, 200]), 260)
    assert titles(server) == ["Training has diverged at step 250"]
    assert len(done.warned()) == len(done.warned("from step 250 on")) == 1


@pytest.mark.parametrize("how", ["in the script's run", "reopened", "at a prompt", "turned off"])
def test_what_the_journal_says_of_a_writer_that_may_be_silent(how, program, spawn, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    source = """
        import wandb
        how = sys.argv[1]
        if how == "at a prompt":
            sys.ps1 = ">>> "
        wandb.init() if how == "in the script's run" else None
        writer = SummaryWriter("logs", config=WandBConfig(alerts=how != "turned off"))
        for steps in ([0, 1], [2, 3]):
            train(writer, steps)
            writer.close() if how in ("in the script's run", "reopened") else writer.flush()
        pause()
    """
    job = program(source, how).wait_paused()
    status = spawn("-m", "tbshim", "status", "--json", "--max-idle", "1ms", "logs").ends(1)
    health = json.loads(status.stdout)["runs"][0]["health"]
    assert health == ("stalled" if how == "turned off" else "ok")
    assert not job.resume().ends().warned()
