"""The commands ask little of W&B, respect its rate limit, and keep what a job has recorded."""

import copy
import shutil

import pytest
from readback import losses, points, sync_here
from syncing import write


@pytest.mark.parametrize("is_sudden", [False, True], ids=["announced", "sudden"])
def test_a_sync_waits_out_a_rate_limit(is_sudden, server, sync, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")  # less than the limit lasts
    for number in range(5):
        write(tmp_path / "runs" / str(number), range(3))
    server.rate_limit, server.names_limit_only_in_429 = (20, 4), is_sudden
    done = sync("runs").ends()
    assert [points(run.rows) for run in server.runs.values()] == [losses(range(3))] * 5
    assert "for W&B's rate limit" in done.stderr
    assert done.warned() == []


def test_a_sync_makes_two_requests_a_run_more_than_wandb_alone(server, program, sync, tmp_path):
    source = """
        import wandb
        for number in range(4):
            with wandb.init(settings={"x_disable_meta": True}, resume="allow") as run:
                run.log({"loss": 1})
    """
    program(source).ends()
    alone = server.operations.total()
    server.operations.clear()
    server.lag = 0
    for number in range(4):
        write(tmp_path / "runs" / str(number), range(3))
    sync("runs").ends()
    assert server.operations.pop("GetDefaultEntity") == 1
    assert server.operations.total() <= alone + 2 * 4


def test_a_sync_keeps_what_the_job_has_recorded(server, program, sync, logs):
    source = """
        import wandb
        wandb.init()
        wandb.define_metric("reward", step_metric="episode", summary="max")
        with SummaryWriter("logs") as writer:
            train(writer, range(10))
        wandb.finish()
    """
    program(source).ends()
    sync("logs").ends()
    before = copy.deepcopy(server.run)
    server.bodies.clear()
    sync("logs", "--verify").ends()
    assert server.run == before
    assert not any(b"mutation" in body for body in server.bodies)

    sync("logs", "--tags", "new").ends()  # which resumes the run, and adds no row
    run = server.run
    assert run.fields["tags"] == ["new"]
    assert [run.fields[name] for name in ("program", "host")] == [
        before.fields[name] for name in ("program", "host")
    ]
    assert (run.axes, run.summary["_step"], run.summary["loss"]) == (before.axes, 9, 9 / 4)
    assert run.files["wandb-metadata.json"] == before.files["wandb-metadata.json"]


def test_a_synced_run_has_no_script_and_a_copy_verifies_it_untouched(server, logs, tmp_path):
    write(logs, range(3))
    shutil.copytree(logs, tmp_path / "copy")
    assert (sync_here(logs), "program" in server.run.fields) == (0, False)
    before = copy.deepcopy(server.run)
    assert (sync_here(tmp_path / "copy", "--verify"), server.run) == (0, before)
