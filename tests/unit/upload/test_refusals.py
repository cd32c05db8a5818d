"""Nothing blocks the rest for good: refused rows, a refused rewind, an odd record, or a table."""

import json

import pytest
from jobs import Job, command, losses, remove_records, statuses, sync

from tbshim._folder import record_kinds as kinds
from tbshim._rows.row_builder import RowBuilder
from tbshim._runs.protocols import StartRefused, UploadRefused, UploadStopped


@pytest.mark.parametrize(
    ("how", "bad"),
    [
        *(("live", bad) for bad in ([0], [99], [10, 60, 61], range(90, 100), range(10, 50))),
        *(("sync", bad) for bad in ([37], [99], [5, 6], range(10, 50))),
    ],
)
def test_refused_rows_are_found_and_the_rest_arrives(how, bad, logs, wandb, capsys):
    wandb.refuses = lambda row: row["global_step"] in bad
    if how == "live":
        reporter = Job(logs, wandb).train(range(100)).close().reporter
    else:
        Job(logs).train(range(100)).close()
        reporter = sync(logs, wandb, fails=True).reporter
    sent = sorted(wandb.run.points(wandb.run.received))
    assert sent == sorted(wandb.run.points()) == losses(s for s in range(100) if s not in bad)
    assert [warning.partition(", so")[0] for warning in reporter.warned("refuses the row")] == [
        f"W&B refuses the row of step {step} ('loss')" for step in bad
    ]
    assert len(reporter.warned()) == len(bad)
    starts = wandb.run.starts
    for server in (None, wandb):
        (run,) = statuses(logs, server)
        assert (run.points, run.missing, run.refused) == (100, 0, len(bad))
    assert command(capsys, "status", logs)[0] == 1
    sync(logs, wandb)
    assert wandb.run.starts == starts


@pytest.mark.parametrize(("lag", "rows", "first"), [(3, 60, 10), (20, 60, 10), (4, 4000, 2345)])
def test_ten_neighbours_cost_five_minutes_at_most(lag, rows, first, logs, wandb):
    wandb.lag, wandb.uploads_by_itself = lag, True
    wandb.refuses = lambda row: first <= row["global_step"] < first + 10
    job = Job(logs, wandb).train(range(rows))
    while len(wandb.run.rows if wandb.runs else ()) < rows - 11:  # the last is still open
        job.sync_once(), wandb.clock.advance(1)
    seconds_for_a_start = 2
    assert wandb.now + seconds_for_a_start * wandb.run.starts <= 300
    assert len(job.close().reporter.warned("refuses the row")) == 10


def test_a_server_that_refuses_every_row_for_a_while_costs_none(logs, wandb):
    wandb.refuses, wandb.uploads_by_itself = lambda row: wandb.now < 3600, True
    job = Job(logs, wandb)
    steps = 0
    while wandb.now < 5000:
        job.train(range(steps, steps := steps + 3)).sync_once(), wandb.clock.advance(30)
    job.close()
    assert sorted(wandb.run.points(wandb.run.received)) == losses(range(steps))
    assert wandb.run.starts < 40
    assert len(job.reporter.warned("has refused an upload")) == 1
    assert not job.reporter.warned("refuses the row")


@pytest.mark.parametrize("rows", [1, 30])
def test_a_server_that_refuses_every_row_leaves_them_missing(rows, logs, wandb):
    wandb.refuses = lambda row: True
    with pytest.raises(UploadStopped):
        Job(logs, wandb).train(range(rows)).close()
    (run,) = statuses(logs)
    assert (run.missing, run.refused) == (rows, 0)
    assert "400 Bad Request" in run.confirmation.last_error


def test_the_pause_after_a_refusal_grows_to_minutes(logs, wandb):
    job = Job(logs, wandb).train(range(3))
    wandb.faults = [("connect", UploadRefused("402"))] * 6
    job.drain()
    assert wandb.now == pytest.approx(0.25 + 5 + 60 + 300 + 600 + 600)
    job.deliver()
    wandb.faults, before = [("check", UploadRefused("402"))], wandb.now
    job.drain()
    assert wandb.now - before == pytest.approx(0.25)
    assert job.close() and wandb.run.points() == losses(range(3))


def test_a_refused_rewind_costs_a_warning_and_is_not_asked_for_again(logs, wandb):
    wandb.can_rewind = False
    Job(logs, wandb, run_id="a").train(range(10)).close()
    job = Job(logs, wandb, run_id="a", resume_from="a?_step=4").train([5, 6]).close()
    (warning,) = job.reporter.warned()
    assert warning.startswith("the run goes on without resume_from=a?_step=4, which W&B refuses")
    assert not Job(logs, wandb).train([7]).close().reporter.warned()
    assert wandb.run.points() == losses([*range(10), 5, 6, 7])


def test_one_temporary_error_does_not_cost_a_rewind(logs, wandb):
    Job(logs, wandb, run_id="a").train(range(10)).close()
    wandb.faults = [("connect", StartRefused("an internal error"))]
    job = Job(logs, wandb, run_id="a", resume_from="a?_step=4").train([5, 6]).close()
    sync(logs, wandb, verifies=True)
    assert (wandb.run.points(), job.reporter.warned()) == (losses(range(7)), [])


@pytest.mark.parametrize(
    "line",
    [
        ["alert", 3, 1.0, {"title": "t", "text": "x", "level": "WARN", "one too many": 1}],
        ["alert", 3, 1.0, {"title": "t", "text": "x", "level": "WARN"}, "one too many"],
        ["log", 3, 1.0, {"values": {"a": 1}}],
        ["summary", 3, 1.0, {"values": 5}],
        ["events", 3, 1.0, {"file": 0, "start": "x", "end": 9, "count": 1}],
        ["config", 3, 1.0, [1, 2]],
        ["settings", 3, 1.0, {"axes": 5}],
        ["define", 3, 1.0, {"a": {"step_metric": 5}}],
        ["end", 3, 1.0, {}],
    ],
    ids=lambda line: line[0],
)
def test_an_odd_record_is_named_and_skipped(line, logs, wandb):
    job = Job(logs).train(range(3))
    job.journal(kinds.Send()), job.train(range(3, 6)).close()
    (journal,) = logs.glob("*.journal")
    lines = journal.read_text().splitlines()
    lines[[text.startswith('["send"') for text in lines].index(True)] = json.dumps(line)
    journal.write_text("\n".join(lines) + "\n")
    (warned,) = Job(logs, wandb).train([6]).close().reporter.warned("corrupt")
    assert warned.startswith(f"{journal}: corrupt line at byte")
    assert (wandb.run.points(), wandb.run.starts) == (losses(range(7)), 1)


def test_a_fault_in_our_own_code_costs_one_record(logs, wandb, monkeypatch):
    monkeypatch.setattr(RowBuilder, "_add_script_log", lambda *_: 1 / 0)
    job = Job(logs, wandb).train(range(3))
    job.wandb_log({"theirs": 1}, 2), job.train(range(3, 6)).close()
    (warning,) = job.reporter.warned()
    assert f"entry 3 of log {job.stream.name} is skipped: ZeroDivisionError" in warning
    assert (wandb.run.points(), wandb.run.starts) == (losses(range(6)), 1)


@pytest.mark.parametrize("then", ["goes on", "closes", "is killed"])
def test_a_table_that_meets_an_outage_is_sent_afterwards(then, logs, wandb):
    job = Job(logs, wandb).train([0]).deliver()
    wandb.down_until = wandb.now + 75
    table = {"tag": "table", "step": 1, "walltime": 1.0, "header": [], "labels": None}
    job.journal(kinds.Table(cells=[[1]], **table)), job.train([2, 3]).sync_once()
    if then == "goes on":
        wandb.clock.advance(75)
        assert "table" in job.sync_once().client.in_flight[-1]
    job.kill() if then == "is killed" else job.close()
    wandb.clock.advance(75), sync(logs, wandb)
    sent = sorted(point[:2] for point in wandb.run.points(wandb.run.received))
    assert sent == [("loss", 0), ("loss", 2), ("loss", 3), ("table", 1)]
    assert [(run.points, run.missing, run.refused) for run in statuses(logs)] == [(4, 0, 0)]
    assert job.reporter.warned() == []


def test_a_value_past_a_limit_is_left_out_and_not_refused(logs, wandb, capsys):
    job = Job(logs, wandb).train([1])
    job.text("long", "x " * 10**6, 1)
    assert job.close().reporter.warned("'long' is left out of W&B")
    remove_records(logs, "*.checkpoint")
    (run,) = statuses(logs, wandb)
    assert (run.missing, run.refused, run.left_out) == (0, 0, 1)
    sync(logs, wandb)
    assert "1 values of" in command(capsys, "status", logs)[1]
