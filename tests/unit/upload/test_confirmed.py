"""What the server has confirmed, and going on from there without reading it again."""

import json
import os
import sys

import pytest
from jobs import Job, command, losses, records, status, statuses, sync, write_plain_file

from tbshim._folder import journal_file
from tbshim._folder import record_kinds as kinds

SPARSE = range(0, 1000, 10)


def repair(how, logs, wandb):
    if how == "sync":
        sync(logs, wandb)
    else:
        Job(logs, wandb).close()


@pytest.mark.parametrize("how", ["sync", "restart"])
@pytest.mark.parametrize("hidden", [0, 30, 100])
@pytest.mark.parametrize("arrived", [100, 60])
def test_rows_that_are_counted_before_they_can_be_read(arrived, hidden, how, logs, wandb):
    job = Job(logs, wandb).train(SPARSE).drain()
    job.client.upload(arrived)
    job.kill()
    wandb.rows_hidden = hidden
    wandb.clock.schedule(lambda: setattr(wandb, "rows_hidden", 0), 30)
    repair(how, logs, wandb)
    assert wandb.run.points() == losses(SPARSE)
    assert [row["_step"] for row in wandb.run.rows] == list(SPARSE)


@pytest.mark.parametrize("how", ["sync", "restart"])
def test_rows_of_others_are_not_mistaken_for_ours(how, logs, wandb):
    job = Job(logs, wandb).train(range(5)).deliver().train(range(5, 10)).drain()
    job.client.upload(2)
    wandb.run.rows += [{"_step": step, "theirs": 1} for step in (7, 8, 9)]
    job.kill()
    repair(how, logs, wandb)
    wandb.run.rows[7:10] = []
    assert wandb.run.points() == losses(range(10))


def test_a_live_job_lacks_only_what_is_not_confirmed(logs, wandb):
    job = Job(logs, wandb).train(range(7)).drain()
    wandb.clock.advance(3)
    job.train(range(7, 10)).drain().client.upload(7)
    assert status(logs) == [("live", 10, 10)]
    job.confirm()
    (run,) = statuses(logs)
    assert (run.missing, run.in_flight, run.confirmation.confirmed_step) == (0, 3, 6)
    assert job.delivery.confirmation == run.confirmation
    job.kill()


def test_the_server_is_asked_only_while_rows_are_waiting(logs, wandb):
    job = Job(logs, wandb).train(range(10)).deliver()
    assert job.delivery.confirmation.confirmed_step == 9
    asked = wandb.counts_asked
    wandb.clock.advance(600)
    assert (wandb.counts_asked, wandb.rows_read) == (asked, 0)
    job.close()


def test_a_busy_job_is_confirmed_by_the_count_alone(logs, wandb):
    wandb.uploads_by_itself = True
    job = Job(logs, wandb)
    for step in range(200):
        job.train([step]).sync_once(), wandb.clock.advance(1)
    assert 200 - 60 < job.delivery.confirmation.confirmed_step < len(wandb.run.rows)
    assert (wandb.counts_asked <= 8, wandb.rows_read) == (True, 0)
    job.kill()


def test_a_stall_is_reported_once_and_so_is_its_end(logs, wandb):
    job = Job(logs, wandb).train(range(3)).drain()
    job.client.error = "HTTP 429: slow down"
    wandb.clock.advance(290)
    assert not job.reporter.lines
    wandb.clock.advance(600)
    assert statuses(logs)[0].confirmation.last_error == "memory: HTTP 429: slow down"
    stall, recovery = job.deliver().close().reporter.lines
    assert stall.startswith("W&B has confirmed no row for 5 minutes")
    assert recovery == "W&B confirms rows again, up to step 2"
    assert statuses(logs)[0].confirmation.last_error is None


def test_an_end_that_wandb_reports_as_complete_is_checked(logs, wandb):
    job = Job(logs, wandb).train(range(5)).drain()
    job.client.upload(3)
    job.client.in_flight.clear()
    assert job.close().reporter.warned("the last 2 points were uploaded, and are not confirmed yet")
    assert status(logs) == [("finished", 5, 2)]
    sync(logs, wandb)
    assert wandb.run.points() == losses(range(5))


_opened = []
sys.addaudithook(lambda event, details: event == "open" and _opened.append(details[0]))


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_no_work_grows_with_the_number_of_earlier_writers(ending, tmp_path, wandb):
    def work_after(writers):
        logs = tmp_path / str(writers)
        for step in range(writers):
            job = Job(logs, config={f"argument {n}": step for n in range(20)}, name=f"n{step}")
            job.journal(kinds.SummaryChange(values={"best": step}))
            getattr(job.train([step]), ending)()
        sync(logs, wandb)
        _opened.clear()
        job = Job(logs, wandb).train([writers]).close()
        status(logs), sync(logs, wandb)
        opened = len(_opened)
        run = wandb.runs[job.run_id]
        assert run.points(run.received) == losses(range(writers + 1))
        run.config.clear(), run.summary.clear(), run.rows.pop(), sync(logs, wandb, verifies=True)
        assert (set(run.config.values()), len(run.config)) == ({writers - 1}, 20)
        assert (run.summary["best"], run.labels["name"]) == (writers - 1, f"n{writers - 1}")
        assert records(logs, "*.finished")[0].read_bytes().count(b"argument 0") == 1
        return opened, len((logs / "tbshim.json").read_bytes())

    few, many = work_after(11), work_after(22)
    assert (many[0] <= few[0], many[1]) == (True, few[1])  # only the first warms the caches


@pytest.fixture
def lines_read(monkeypatch):
    """Grows by one for each line of a journal that is parsed."""
    lines = []

    def counting(parse):
        return lambda *arguments: lines.append(1) or parse(*arguments)

    monkeypatch.setattr(journal_file, "JournalLine", counting(journal_file.JournalLine))
    return lines


@pytest.mark.parametrize("ending", ["kill", "close"])
def test_no_work_grows_with_the_run(ending, tmp_path, wandb, lines_read):
    def work_after(steps):
        logs = tmp_path / str(steps)
        job = Job(logs, wandb)
        for start in range(0, steps, 10):
            job.train(range(start, start + 10)).flush()
        job.deliver().train(range(steps, steps + 10)).drain().client.upload(4)
        getattr(job, ending)()
        lines_read.clear()
        wandb.rows_read = 0
        status(logs), sync(logs, wandb), status(logs), sync(logs, wandb)
        Job(logs, wandb).train([steps + 10]).close()
        assert wandb.runs[job.run_id].points() == losses(range(steps + 11))
        return len(lines_read), wandb.rows_read

    (young_lines, young_rows), (old_lines, old_rows) = work_after(20), work_after(200)
    assert 0 < old_lines < 1.2 * young_lines
    assert old_rows == young_rows


@pytest.mark.parametrize("damage", ["lost", "torn", "old", "another run's"])
@pytest.mark.parametrize("pattern", ["*.checkpoint", "*.index"])
def test_a_bad_upload_state_or_index_costs_only_time(pattern, damage, logs, tmp_path, wandb):
    other = Job(tmp_path / "other", wandb).train(range(50, 53)).close()
    del wandb.runs[other.run_id]
    job = Job(logs, wandb, config={"lr": 1}, axes={"m": "micro"})
    job.scalar("m", 1.0, 7), job.journal(kinds.SummaryChange(values={"best": 2}))
    job.train(range(5)).deliver()
    path = records(logs, pattern)[0]
    old = path.read_bytes()
    job.train(range(5, 10)).deliver().train(range(10, 15)).kill()
    if damage == "lost":
        path.unlink()
    elif damage == "another run's":
        path.write_bytes(records(other.folder.path, pattern)[0].read_bytes())
    else:
        path.write_bytes(old if damage == "old" else old[:40] + bytes(50))
    wandb.run.config.clear(), wandb.run.summary.clear()
    assert status(logs, wandb) == [("killed", 16, 5)]
    sync(logs, wandb)
    assert sorted(wandb.run.points(wandb.run.received)) == [*losses(range(15)), ("m", 7, 1)]
    assert (wandb.run.config, wandb.run.summary["best"]) == ({"lr": 1}, 2)


def test_a_run_that_has_lost_confirmed_rows_gets_them_again(logs, wandb):
    Job(logs, wandb).train(range(10)).close()
    del wandb.run.rows[2:5]
    assert status(logs, wandb) == [("finished", 10, 3)]
    sync(logs, wandb), sync(logs, wandb, verifies=True)
    assert sorted(wandb.run.points()) == losses(range(10))


def test_verifying_after_a_step_back_finds_nothing_missing(logs, wandb):
    for steps in (range(1, 8), range(4, 10)):
        job = Job(logs, wandb)
        for step in steps:
            job.scalar("lr", 0.5, step), job.wandb_log({"lr": 0.5}, step)
        job.close()
    assert status(logs, wandb) == [("finished", 13, 0)]
    sync(logs, wandb, verifies=True)
    assert [x for _, x, _ in wandb.run.points()] == [*range(1, 8), *range(4, 10)]


def test_max_lag_passes_a_live_job_that_is_no_further_behind(logs, wandb, capsys):
    job = Job(logs, wandb).train(range(5)).deliver().train(range(5, 8)).flush()
    assert command(capsys, "status", logs)[0] == 0
    assert command(capsys, "status", logs, "--max-lag", "0.000001s")[0] == 1
    exit_code, text = command(capsys, "status", logs, "--max-lag", " 5 Min")
    assert (exit_code, "0 s ago, of step 4" in text) == (0, True)
    job.kill()
    exit_code, text = command(capsys, "status", logs, "--max-lag", "5m", "--json")
    (run,) = json.loads(text)["runs"]
    assert (exit_code, run["missing"], run["confirmed_step"], run["last_error"]) == (1, 3, 4, None)


def test_status_names_an_event_file_that_is_shorter_than_its_journal_says(logs, wandb, capsys):
    Job(logs, wandb).train(range(100)).close()
    (path,) = logs.glob("*tfevents*")
    os.truncate(path, int(0.45 * path.stat().st_size))
    exit_code, text = command(capsys, "status", logs)
    assert (exit_code, f"{path} is damaged" in text) == (1, True)


def test_files_of_another_writer_are_confirmed_too(logs, wandb):
    write_plain_file(logs, SPARSE), sync(logs, wandb)
    write_plain_file(logs, [1000]), sync(logs, wandb)
    assert (wandb.run.points(), wandb.rows_read) == (losses([*SPARSE, 1000]), 0)
