"""Whole scripts against a server that shows a row only some time after its upload."""

import json
import shutil

import numpy as np
import pytest
import wandb
from readback import (
    REPOSITORY,
    counts,
    losses,
    points,
    status_here,
    sync_here,
    trace,
    trace_points,
    wait_until,
)

from tbshim import SummaryWriter, WandBConfig


@pytest.fixture
def lagging(server, monkeypatch):
    """The server lags by a second, and tbshim assumes its default lag."""
    server.lag = 1
    monkeypatch.delenv("TBSHIM_SERVER_LAG")
    return server


@pytest.fixture
def lagging_past_a_restart(server, monkeypatch):
    """The server lags for longer than a restart takes. A restart waits the whole assumed lag."""
    server.lag = 2
    monkeypatch.setenv("TBSHIM_SERVER_LAG", "3")
    return server


def sent(server):
    return points(map(json.loads, server.run.received))


def train(logs, steps, **settings):
    with SummaryWriter(logs, config=WandBConfig(**settings)) as writer:
        for step in steps:
            writer.add_scalar("loss", step / 4, step)
        writer.finish()
    return writer


def test_two_clean_jobs_in_turn(lagging, logs, warned):
    for start in (0, 200):
        writer = train(logs, range(start, start + 200, 10))
        assert counts(writer) == ["closed", 20, 0, 0]
        assert writer.stats()["wandb"]["confirmed_step"] == start + 190
        assert status_here(logs) == [("finished", start // 10 + 20, 0)]
    assert (sent(lagging), warned()) == (losses(range(0, 400, 10)), [])


def test_a_sync_twice_in_a_row(lagging, logs, warned):
    train(logs, range(20), mode="disabled")
    assert (sync_here(logs), sync_here(logs)) == (0, 0)
    assert (sent(lagging), warned()) == (losses(range(20)), [])


def test_a_confirmation_that_does_not_come_in_time_is_no_failure(server, logs, warned, monkeypatch):
    server.lag = 10**6
    monkeypatch.setenv("TBSHIM_SERVER_LAG", "3000")
    writer = train(logs, range(20), close_timeout=6)
    (warning,) = warned()
    assert warning.startswith("tbshim: the last 20 points were uploaded, and are not confirmed yet")
    assert (counts(writer), server.run.exit_code) == (["closed", 20, 0, 0], 0)


HALF_A_TRACE = """
    sys.path[:0] = [f"{sys.argv[1]}/tests/support", f"{sys.argv[1]}/examples"]
    from readback import play, trace
    from tbshim import MEGATRON_AXES
    calls = trace(sys.argv[2])
    steps = [call["args"][2] if call.get("axis") == "iteration" else 0 for call in calls]
    half = steps.index(11)
    if sys.argv[3] == "restart":
        pause()
        writer = SummaryWriter("logs", config=WandBConfig(axes=MEGATRON_AXES))
        play([call for call in calls if call["method"] == "add_text"] + calls[half:], writer)
        writer.close()
    else:
        writer = SummaryWriter("logs", config=WandBConfig(axes=MEGATRON_AXES))
        play(calls[:half], writer)
        writer.flush()
        pause()
"""


@pytest.mark.parametrize(("fork", "kills_uploader"), [("bigscience", True), ("nvidia", False)])
def test_a_trace_that_is_killed_halfway_and_restarted_at_once(
    fork, kills_uploader, lagging_past_a_restart, program, logs
):
    lagging = lagging_past_a_restart
    restart = program(HALF_A_TRACE, REPOSITORY, fork, "restart").wait_paused()
    first = program(HALF_A_TRACE, REPOSITORY, fork, "first").wait_paused()
    wait_until(lambda: lagging.runs and lagging.run.rows)
    first.kill() if kills_uploader else first.process.kill()
    restart.resume().ends()
    rows = [json.loads(line) for line in lagging.run.received]
    assert rows == lagging.run.rows
    calls = trace(fork)
    for axis in {call["axis"] for call in calls if "axis" in call}:
        expected = {(name, x, np.float32(value)) for name, x, value in trace_points(calls, axis)}
        names, x_name = {name for name, _, _ in expected}, axis.replace("iteration", "global_step")
        held = [(name, x, np.float32(v)) for name, x, v in points(rows, x_name) if name in names]
        assert sorted(held) == sorted(expected)
    assert (first.warned(), restart.warned(), lagging.run.exit_code) == ([], [], 0)
    assert [run[::2] for run in status_here(logs)] == [("finished", 0)]


WITH_INIT = """
    import wandb
    pause()
    writer = SummaryWriter("logs")
    wandb.init(project="p", resume="allow")
    train(writer, range(int(sys.argv[1]), int(sys.argv[2])))
    writer.flush_all(), writer.flush()
    pause()
    wandb.finish()
"""


@pytest.mark.parametrize("kills_uploader", [True, False])
def test_the_scripts_init_waits_for_the_count(
    kills_uploader, lagging_past_a_restart, program, logs
):
    server = lagging_past_a_restart
    restart = program(WITH_INIT, 21, 51).wait_paused()
    first = program(WITH_INIT, 1, 21).wait_paused().resume().wait_paused()
    wait_until(lambda: server.runs and len(server.run.rows) == 20)
    first.kill() if kills_uploader else first.process.kill()
    restart.resume().wait_paused().resume().ends()
    assert sent(server) == points(server.run.rows) == losses(range(1, 51))
    assert status_here(logs) == [("finished", 50, 0)]


def test_a_script_that_never_finishes_its_run_is_confirmed_after_its_exit(lagging, program, logs):
    job = program("import wandb; wandb.init(); train(SummaryWriter('logs'), range(20))").ends()
    starts = lagging.operations["RunResumeStatus"]
    wait_until(lambda: status_here(logs) == [("finished", 20, 0)])
    assert status_here(logs, "--verify") == [("finished", 20, 0)]
    assert (sent(lagging), job.warned()) == (losses(range(20)), [])
    assert (sync_here(logs), lagging.operations["RunResumeStatus"]) == (0, starts)


def test_the_scripts_finish_does_not_wait_for_the_confirmation(server, logs, monkeypatch):
    server.lag = 10**6
    monkeypatch.setenv("TBSHIM_SERVER_LAG", "320")  # longer than a test may take
    wandb.init()
    writer = SummaryWriter(logs, config=WandBConfig(close_timeout=3000))
    writer.add_scalar("loss", 0.5, 1)
    wandb.finish()
    assert status_here(logs) == [("finished", 1, 1)]
    monkeypatch.setattr(server, "lag", 0)


def test_a_value_that_goes_to_wandb_log_first_is_one_point(server, logs):
    wandb.init()
    with SummaryWriter(logs) as writer:
        for step in range(9):
            wandb.log({"loss": step / 4, "trainer/global_step": step})
            writer.add_scalar("loss", step / 4, step)
    wandb.finish()
    assert [point for point in sent(server) if point[0] == "loss"] == losses(range(9))


@pytest.mark.parametrize("calls_init", [False, True])
def test_all_is_deleted_but_event_files_and_journals(calls_init, server, program, logs):
    source = """
        import wandb
        writer = SummaryWriter("logs")
        wandb.init(project="p", resume="allow") if sys.argv[1] == "True" else None
        train(writer, range(int(sys.argv[2]), int(sys.argv[2]) + 20))
        writer.close(), wandb.finish()
    """
    program(source, calls_init, 0).ends()
    shutil.rmtree(logs / "wandb", ignore_errors=True)
    for path in logs.glob("tbshim*"):
        path.unlink() if path.suffix != ".journal" else None
    program(source, calls_init, 20).ends()
    assert (sent(server), status_here(logs)) == (losses(range(40)), [("finished", 40, 0)])


def test_a_server_without_rewind(server, logs, warned, monkeypatch):
    server.can_rewind = False
    train(logs, range(10), run_id="a")
    with monkeypatch.context() as once:
        once.setenv("WANDB_RESUME_FROM", "a?_step=4")
        train(logs, [5, 6])
    train(logs, [7])
    assert len(warned("the run goes on without resume_from=a?_step=4")) == 1
    assert sent(server) == losses([*range(10), 5, 6, 7])


def test_a_table_that_meets_an_outage_is_sent_afterwards(server, logs, warned, monkeypatch):
    monkeypatch.setenv("WANDB_HTTP_TIMEOUT", "2")
    monkeypatch.setenv("WANDB_X_GRAPHQL_RETRY_MAX", "2")
    with SummaryWriter(logs) as writer:
        writer.add_scalar("loss", 0.25, 1)
        assert writer.run
        server.set_fault(503)
        writer.add_pr_curve("curve", np.array([0, 1]), np.array([0.2, 0.8]), 2)
        writer.add_scalar("loss", 0.75, 3), writer.flush_all()
        wait_until(lambda: server.faults_served and counts(writer)[1] == 3)
        wait_until(lambda: counts(writer)[1] == 2)  # wandb has given up on the table
        server.set_fault(None)
        writer.finish()
    assert sorted(name for name, _, _ in sent(server)) == ["curve_table", "loss", "loss"]
    assert (counts(writer), status_here(logs), warned()) == (
        ["closed", 3, 0, 0],
        [("finished", 3, 0)],
        [],
    )
