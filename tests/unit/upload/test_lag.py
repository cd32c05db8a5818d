"""A server that shows a row to every query some seconds after its upload."""

import pytest
from jobs import Job, command, losses, status, statuses, sync

from tbshim._runs.protocols import UploadPolicy, UploadStopped


def is_sent_once(wandb, points):
    return wandb.run.points(wandb.run.received) == wandb.run.points() == points


@pytest.mark.parametrize("lag", [0, 3, 20])
def test_a_clean_job_waits_for_its_confirmation_and_no_longer(lag, logs, wandb, capsys):
    wandb.lag = lag
    job = Job(logs, wandb).train(range(20)).close()
    assert lag <= wandb.now <= lag + 0.5
    assert (job.reporter.warned(), job.delivery.confirmation.confirmed_step) == ([], 19)
    assert (command(capsys, "status", logs)[0], wandb.rows_read) == (0, 0)


def test_rows_that_take_longer_are_not_confirmed_yet(logs, wandb, capsys):
    wandb.lag = 30
    (warning,) = Job(logs, wandb).train(range(20)).close().reporter.warned()
    assert wandb.now == pytest.approx(20)
    assert warning.startswith("the last 20 points were uploaded, and are not confirmed yet")
    assert (status(logs), wandb.run.exit_code) == ([("finished", 20, 20)], 0)
    exit_code, text = command(capsys, "status", logs)
    assert (exit_code, "20 points are on their way" in text) == (0, True)
    assert command(capsys, "status", logs, "--max-lag", "0")[0] == 1
    assert status(logs, wandb) == [("finished", 20, 0)]
    sync(logs, wandb)
    assert (status(logs), wandb.run.starts) == ([("finished", 20, 0)], 1)


def test_a_sync_whose_rows_are_not_confirmed_yet_has_not_failed(logs, wandb):
    wandb.lag = 30
    Job(logs).train(range(20)).close()
    assert sync(logs, wandb).reporter.warned("not confirmed yet")
    assert not sync(logs, wandb).reporter.warned()
    assert is_sent_once(wandb, losses(range(20)))


@pytest.mark.parametrize("lag", [3, 20])
@pytest.mark.parametrize("ending", ["close", "kill"])
def test_three_writers_in_turn(ending, lag, logs, wandb):
    wandb.lag, wandb.uploads_at_once = lag, True
    for start in (0, 200, 400):
        job = Job(logs, wandb).train(range(start, start + 200, 10)).drain()
        assert getattr(job, ending)().reporter.warned() == []
    assert is_sent_once(wandb, losses(range(0, 600, 10)))


def test_a_sync_twice_in_a_row(logs, wandb):
    Job(logs).train(range(20)).close()
    assert [sync(logs, wandb).outcomes[0].sent for _ in range(2)] == [20, 0]
    assert is_sent_once(wandb, losses(range(20)))


def test_the_lag_of_many_runs_is_waited_for_once(logs, wandb):
    for number in range(12):
        Job(logs / str(number)).train(range(3)).close()
    sync(logs, wandb)
    assert wandb.now < 3 * wandb.lag
    assert status(logs) == [("finished", 3, 0)] * 12


@pytest.mark.parametrize("earlier", ["nothing", "a clean end", "a kill when all was confirmed"])
def test_a_new_or_idle_run_waits_for_nothing(earlier, logs, wandb):
    if earlier != "nothing":
        job = Job(logs, wandb).train(range(5))
        job.close() if earlier == "a clean end" else job.deliver().kill()
    before = wandb.now
    job = Job(logs, wandb).train([5, 6]).sync_once()
    assert wandb.now == before
    job.kill()


@pytest.mark.parametrize(
    ("how", "pause", "wait"),
    [
        ({}, 0, 20),
        ({}, 25, 5),
        ({}, 40, 0),
        ({"host": "another"}, 40, 20),
        ({"host": "another", "skew": 600}, 0, 20),
        ({"host": "another", "skew": 86400}, 86400, 0),
    ],
)
def test_after_a_kill_the_wait_goes_by_the_time_that_has_surely_passed(
    how, pause, wait, logs, wandb
):
    Job(logs, wandb).train(range(5)).drain().kill()
    wandb.clock.advance(pause)
    job = Job(logs, wandb, machine=wandb.machine(**how)).train([5, 6]).sync_once()
    assert wandb.now == pytest.approx(pause + wait)
    job.kill()


def test_rows_that_wandb_uploads_after_a_long_outage_are_waited_for(logs, wandb):
    job = Job(logs, wandb).train(range(5)).drain()
    wandb.clock.advance(3000), job.client.upload(), job.kill()
    Job(logs, wandb).train([5]).close()
    assert is_sent_once(wandb, losses(range(6)))


@pytest.mark.parametrize("lag", [3, 20.2])
def test_a_count_that_catches_up_during_the_start_overwrites_nothing(lag, logs, wandb):
    wandb.lag = lag
    job = Job(logs, wandb).train(range(1, 21)).drain()
    job.client.upload(), job.kill()
    client = wandb.client()
    connect = client.connect

    def slow_connect(request):
        connection = connect(request)
        wandb.clock.advance(3)
        return connection

    client.connect = slow_connect
    Job(logs, wandb, client=client).train(range(21, 51)).close()
    assert is_sent_once(wandb, losses(range(1, 51)))


def test_a_run_that_is_found_only_by_its_start_is_waited_for(logs, wandb, monkeypatch):
    """Without a project, only wandb knows where to look."""
    job = Job(logs, wandb).train(range(5)).drain()
    job.client.upload(), job.kill()
    for path in [logs / "tbshim.json", *logs.glob(f"tbshim-{job.run_id}.*")]:
        path.unlink()
    count_rows = wandb.count_rows
    monkeypatch.setattr(wandb, "count_rows", lambda run: count_rows(run) if run.project else None)
    wandb.run.project = "from-git"
    Job(logs, wandb).train([5]).close()
    assert is_sent_once(wandb, losses(range(6)))


def test_a_job_whose_time_runs_out_does_not_start_the_run_too_soon(logs, wandb):
    Job(logs, wandb).train(range(5)).drain().kill()
    job = Job(logs, wandb, UploadPolicy(idle_seconds=1)).train([5])
    wandb.clock.schedule(job.signals.deadline_passed.set, 5)
    with pytest.raises(UploadStopped, match="had yet to show"):
        job.close()
    assert (wandb.run.starts, wandb.now) == (1, pytest.approx(5, abs=0.3))


def test_the_scripts_run_is_confirmed_among_its_own_rows(logs, wandb):
    script_run = wandb.init("a")
    script_run.script_log({"early": 1}), script_run.script_log({"early": 2})
    job = Job(logs, wandb, client=script_run, run_id="a").train(range(10, 20)).deliver()
    assert status(logs) == [("live", 10, 0)]
    job.train(range(20, 30)).close()
    assert status(logs) == [("finished", 20, 10)]
    script_run.script_finish(), job.uploader.confirm()
    assert (status(logs), job.reporter.warned()) == ([("finished", 20, 0)], [])
    sync(logs, wandb)
    assert wandb.run.starts == 1


def test_a_script_that_never_finishes_its_run_misses_nothing(logs, wandb):
    script_run = wandb.init("a")
    Job(logs, wandb, client=script_run, run_id="a").train(range(20)).close()
    script_run.script_finish()  # wandb's own exit handler
    assert [run.missing for run in statuses(logs, wandb)] == [0]


def test_a_second_writer_in_the_scripts_run_does_not_wait_for_the_first(logs, wandb):
    script_run = wandb.init("a")
    for steps in (range(5), range(5, 10)):
        job = Job(logs, wandb, client=script_run, run_id="a").train(steps).close()
    assert wandb.now == 0
    script_run.script_finish(), job.uploader.confirm()
    assert is_sent_once(wandb, losses(range(10)))
    assert status(logs) == [("finished", 10, 0)]


@pytest.mark.parametrize("is_synced_by_wandb", [False, True])
@pytest.mark.parametrize("was_online", [False, True])
def test_an_offline_run_is_an_export(was_online, is_synced_by_wandb, logs, wandb):
    wandb.mode = "online" if was_online else "offline"
    Job(logs, wandb).train(range(5)).close()
    wandb.mode = "offline"
    for steps in (range(5, 10), range(10, 15)):
        Job(logs, wandb).train(steps).close()
    parts = len(wandb.offline_parts)
    sync(logs, wandb)
    exported = [point for _, part in wandb.offline_parts for point in part.points()]
    assert (exported, len(wandb.offline_parts)) == (losses(range(5 * was_online, 15)), parts)
    wandb.mode = "online"
    if is_synced_by_wandb:
        wandb.sync_offline_parts()
    sync(logs, wandb)
    assert is_sent_once(wandb, losses(range(15)))
    assert status(logs) == [("finished", 15, 0)]
