"""One log folder is one W&B run."""

import json

import pytest
from readback import IS_OLD_WANDB, losses, offline_run, points, wait_until

from tbshim import SummaryWriter, WandBConfig
from tbshim._folder.log_folder import LogFolder
from tbshim._runs.registry import Registry


def train(folder, steps, **settings):
    with SummaryWriter(folder, config=WandBConfig(**settings)) as writer:
        for step in steps:
            writer.add_scalar("loss", step / 4, step)
        writer.finish()
    return writer.url and writer.url.rpartition("/")[2]


def test_a_restart_from_an_earlier_checkpoint_loses_nothing(program, server):
    source = "train(SummaryWriter('logs'), range(int(sys.argv[1]), int(sys.argv[2])))"
    program(source, 1, 101).ends()
    program(source, 81, 121).ends()
    assert points(server.run.rows) == losses(range(1, 101)) + losses(range(81, 121))
    assert [row["_step"] for row in server.run.rows] == list(range(1, 141))


@pytest.mark.skipif(IS_OLD_WANDB, reason="this wandb cannot join offline parts")
def test_wandbs_own_sync_makes_one_run_of_an_offline_restart(logs, server, spawn):
    server.lag = 0  # wandb does not wait between two parts
    train(logs, range(1, 101), mode="offline")
    train(logs, range(81, 121), mode="offline")
    spawn("-m", "wandb", "sync", *sorted(logs.glob("wandb/offline-run-*"))).ends()
    expected = losses(range(1, 101)) + losses(range(81, 121))
    assert points(server.run.rows) == points(offline_run(logs).rows) == expected
    train(logs, range(121, 125))
    assert points(server.run.rows) == expected + losses(range(121, 125))


@pytest.mark.parametrize("limit", ["WANDB_X_GRAPHQL_RETRY_MAX=1", "WANDB_INIT_TIMEOUT=3"])
def test_a_deleted_run_is_replaced(limit, logs, server, warned, monkeypatch):
    monkeypatch.setenv(*limit.split("="))  # wandb retries the 409 until either is reached
    server.deleted.add(first := train(logs, range(3)))
    second = train(logs, range(3, 6))
    assert train(logs, range(6, 9)) == second != first
    assert points(server.runs[second].rows) == losses(range(3, 9))
    assert len(warned(f"takes the place of {first}")) == 1


def test_any_other_conflict_is_retried_on_the_same_run(logs, server, monkeypatch):
    monkeypatch.setenv("WANDB_X_GRAPHQL_RETRY_MAX", "1")
    first = train(logs, range(3))
    server.conflicts = 2
    assert train(logs, range(3, 6)) == first
    assert (points(server.run.rows), server.conflicts) == (losses(range(6)), 0)


@pytest.mark.parametrize("variable", [False, True])
def test_writers_in_one_process_have_a_run_for_each_folder(variable, logs, server, monkeypatch):
    if variable:
        monkeypatch.setenv("WANDB_RUN_ID", "same")
    writers = [SummaryWriter(logs / folder) for folder in ("a", "a", "b")]
    for step in range(5):
        for index, writer in enumerate(writers):
            writer.add_scalar(f"writer{index}", index, step)
    ids = [writer.run.id for writer in writers]
    for writer in writers:
        writer.close()
    assert ids[0] == ids[1] != ids[2]
    expected = [[(f"writer{index}", n, index) for n in range(5)] for index in range(3)]
    assert sorted(points(server.runs[ids[0]].rows, "_step")) == expected[0] + expected[1]
    assert points(server.runs[ids[2]].rows) == expected[2]


@pytest.mark.parametrize("first_uploader", ["process", "thread"])
def test_of_two_folders_that_name_one_id_the_first_to_log_has_it(
    first_uploader, logs, server, warned
):
    """The second is uploaded first, and from another process if the first has a thread."""
    config = WandBConfig(run_id="same", uploader=first_uploader)
    with SummaryWriter(logs / "a", config=config) as first:
        first.add_scalar("first", 1, 0)
        with SummaryWriter(logs / "b", config=WandBConfig(run_id="same")) as second:
            second.add_scalar("second", 2, 0)
    assert {run_id: points(run.rows) for run_id, run in server.runs.items()} == {
        "same": [("first", 0, 1)],
        "same-2": [("second", 0, 2)],
    }
    assert len(warned("has its own W&B run, same-2")) == 1


def test_a_child_that_outlives_its_killed_parent_does_not_hold_the_run(program, server, logs):
    source = """
        writer = SummaryWriter("logs")
        print(writer.run.id, flush=True)
        if os.fork() == 0:
            pause()
        time.sleep(600)
    """
    job = program(source).wait_paused()
    job.process.kill()
    job.process.wait()
    assert train(logs, range(3)) == job.stdout.strip()


def test_the_id_is_stored_before_the_server_has_answered(logs, server):
    server.set_fault(500)
    with SummaryWriter(logs, config=WandBConfig(project="p")) as writer:
        writer.add_scalar("a", 1.0, 1)
        wait_until(Registry(LogFolder(logs)).read)
        (stored,) = json.loads((logs / "tbshim.json").read_text())["runs"]
        server.set_fault(None)
    assert list(server.runs) == [stored["id"]]
