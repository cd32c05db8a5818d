"""The uploader of a live writer: what it sends when, and what it does after a fault."""

import functools
import logging

import pytest
from jobs import Job, losses, rebuild, status, sync

from tbshim._folder import record_kinds as kinds
from tbshim._runs.protocols import ServerUnreachable, UploadPolicy, UploadStopped


def test_a_row_is_sent_once_its_tag_has_moved_on(logs, wandb):
    job = Job(logs, wandb).train(range(3)).sync_once()
    assert [row["_step"] for row in job.client.in_flight] == [0, 1]
    job.close()
    assert (wandb.run.points(), wandb.run.exit_code) == (losses(range(3)), 0)


@pytest.mark.parametrize(("step", "rows"), [(None, 1), (7, 0)])
def test_an_idle_row_is_sent_unless_the_script_holds_it(step, rows, logs, wandb):
    job = Job(logs, wandb, UploadPolicy(idle_seconds=0)).train([7])
    job.wandb_log({"theirs": 1}, step)
    assert len(job.sync_once().client.in_flight) == rows
    job.kill()


@pytest.mark.parametrize("arrived", [0, 4, 9])
@pytest.mark.parametrize("repair", ["restart", "sync"])
def test_a_killed_job_gets_only_the_rows_that_never_arrived(repair, arrived, logs, wandb):
    job = Job(logs, wandb).train(range(10)).sync_once()
    job.client.upload(arrived)
    job.kill()
    assert status(logs) == [("killed", 10, 10)]
    assert status(logs, wandb) == [("killed", 10, 10 - arrived)]
    if repair == "sync":
        assert sync(logs, wandb).outcomes[0].sent == 10 - arrived
    else:
        assert Job(logs, wandb).close().uploader.totals().sent == 10 - arrived
    assert wandb.run.points() == losses(range(10))
    assert [row["_step"] for row in wandb.run.rows] == list(range(10))
    assert wandb.run.exit_code == 1  # a job without a scalar says nothing of training


@pytest.mark.parametrize("method", ["connect", "log", "check", "finish"])
def test_a_fault_costs_a_warning_and_no_point(method, logs, wandb):
    job = Job(logs, wandb).train(range(5))
    wandb.faults = [(method, ConnectionError("gone"))] * 2
    job.sync_once().train(range(5, 10)).close()
    assert (wandb.run.points(), wandb.faults) == (losses(range(10)), [])
    assert job.reporter.warned() == [
        "cannot upload to W&B; retrying in the background: ConnectionError: gone"
    ]


def test_while_training_runs_every_error_is_retried(logs, wandb):
    wandb.faults = [("connect", RuntimeError())] * 50
    Job(logs, wandb).train(range(3)).sync_once().close()
    assert wandb.run.points() == losses(range(3))


@pytest.mark.parametrize(
    ("error", "waits", "attempts"),
    [(RuntimeError(), True, 4), (ServerUnreachable(), False, 1), (UploadStopped(), True, 1)],
)
def test_at_shutdown_an_error_is_retried_a_few_times_at_most(error, waits, attempts, logs, wandb):
    wandb.faults = [("connect", error)] * 50
    with pytest.raises(UploadStopped):
        Job(logs, wandb, UploadPolicy(1, wait_out_outages=waits)).train(range(3)).close()
    assert 50 - len(wandb.faults) == attempts


@pytest.mark.parametrize("has_deadline_passed", [False, True])
def test_at_shutdown_an_outage_is_waited_out_until_the_deadline(has_deadline_passed, logs, wandb):
    wandb.faults = [("connect", ServerUnreachable())] * 50
    job = Job(logs, wandb).train(range(3))
    if has_deadline_passed:
        job.signals.deadline_passed.set()
        with pytest.raises(UploadStopped):
            job.close()
    else:
        job.close()
    assert len(wandb.faults) == 49 * has_deadline_passed


@pytest.mark.parametrize("way", ["live", "sync", "rebuild"])
def test_every_number_arrives_exactly(way, logs, wandb):
    values = [0.1, 1 / 3, 1e300, -1e-300, 2**60 + 1, 7]
    job = Job(logs, wandb if way == "live" else None)
    for step, value in enumerate(values):
        job.scalar("a", value, step), job.scalar("b", value, step, subfolder="b_key")
    job.close()
    run = rebuild(logs, wandb) if way == "rebuild" else sync(logs, wandb) and wandb.run
    for name in ("a", "b/key"):
        assert [repr(row[name]) for row in run.rows] == list(map(repr, values))


def test_a_sub_folder_that_cannot_be_written_costs_only_its_own_events(logs, wandb, monkeypatch):
    monkeypatch.setattr("tbshim._base.records.MAX_QUEUED_POINTS", 100)
    job = Job(logs, wandb)
    (logs / "a_key").write_text("in the way")
    for step in range(150):
        job.scalar("a", 1.0, step, subfolder="a_key"), job.train([step]).flush()
    job.close()
    assert wandb.run.points() == [p for n in range(150) for p in [("a/key", n, 1.0), *losses([n])]]
    assert job._appender.counts.stats("closed")["dropped"] == 150
    assert len(job.reporter.warned()) == len(job.reporter.warned("cannot write events in")) == 1
    assert status(logs, wandb) == [("finished", 300, 0)]


def test_a_file_that_fails_later_is_given_up_and_holds_up_no_other(logs, wandb):
    job = Job(logs, wandb)
    job.scalar("a", 0.0, 0, subfolder="a_key"), job.sync_once()
    (file,) = logs.glob("a_key/*")
    file.unlink(), file.mkdir()
    job.scalar("a", 1.0, 1, subfolder="a_key"), job.train(range(5)).flush()
    wandb.clock.advance(15)
    job.scalar("a", 2.0, 5, subfolder="a_key"), job.close()
    assert sorted(wandb.run.points()) == [("a/key", 0, 0.0), ("a/key", 5, 2.0), *losses(range(5))]
    assert job._appender.counts.stats("closed")["dropped"] == 1


def test_a_summary_value_stays_until_its_name_gets_a_later_point(logs, wandb):
    job = Job(logs, wandb)
    job.scalar("earlier", 1.0, 1)
    job.journal(kinds.SummaryChange(values={"earlier": 5, "later": 5}, by_script=True))
    job.scalar("later", 2.0, 1)
    job.close()
    for _ in range(2):
        assert wandb.run.summary == {"earlier": 5, "later": 2}
        Job(logs, wandb).close()


def test_an_alert_is_sent_once(logs, wandb):
    job = Job(logs, wandb)
    job.journal(kinds.AlertCall(title="t", text="x", level="WARN"))
    job.sync_once().kill()
    Job(logs, wandb).close()
    assert wandb.run.alerts == [("t", "x", "WARN")]


def test_every_axis_is_defined_again_at_a_restart(logs, wandb):
    job = Job(logs, wandb, axes={"m": "micro"})
    job.scalar("a", 1.0, 1), job.scalar("m", 1.0, 5)
    job.close()
    Job(logs, wandb).train([2]).close()
    assert wandb.run.axes == {"a": "global_step", "m": "micro", "loss": "global_step"}


def test_texts_before_the_first_scalar_are_the_config(logs, wandb):
    job = Job(logs, config={"given": 1.5})
    job.text("lr", "0.1", 0), job.text("given", "1", 0)
    job.train([1]).text("sample", "é", 1)
    job.close(), sync(logs, wandb)
    assert wandb.run.config == {"lr": 0.1, "given": 1.5}
    texts = [("lr", 0, "0.1"), ("given", 0, "1")]  # too few to be a dump
    assert wandb.run.points() == [*texts, *losses([1]), ("sample", 1, "é")]


@pytest.mark.parametrize("where", ["logger", "variable"])
def test_decisions_are_logged_at_debug_level(where, logs, wandb, caplog, capfd, monkeypatch):
    Job(logs, wandb).train(range(3)).close()
    assert (caplog.text, capfd.readouterr().err) == ("", "")
    if where == "logger":
        caplog.set_level(logging.DEBUG, "tbshim")
    else:
        monkeypatch.setenv("TBSHIM_DEBUG", " On")
    wandb.faults = [("connect", ConnectionError("gone"))]
    job = Job(logs, wandb).train([3]).close()
    job.reporter.wait_for_messages()
    text = caplog.text if where == "logger" else capfd.readouterr().err
    assert f"goes to run {job.run_id}: DecisionKind.CONTINUES" in text
    for decision in ("attempt 1 failed", "resumes at _step 3", "ends: exit_code=0"):
        assert decision in text


def log_as_lightning_does(job, is_writer_first):
    """Its two loggers get each value in turn, and that of W&B passes no `step=`."""
    expected = []
    for step in range(7):
        for name in ["loss", "val"] if step % 3 == 2 else ["loss"]:
            value = 0.1 + step
            calls = [
                functools.partial(job.scalar, name, value, step),
                functools.partial(job.wandb_log, {name: value, "trainer/global_step": step}),
            ]
            for call in calls if is_writer_first else reversed(calls):
                call()
            expected.append((name, step, pytest.approx(value)))
    return expected


@pytest.mark.parametrize("is_writer_first", [True, False])
@pytest.mark.parametrize("is_live", [True, False])
def test_a_value_that_is_logged_both_ways_is_one_point(is_live, is_writer_first, logs, wandb):
    job = Job(logs, wandb if is_live else None)
    expected = log_as_lightning_does(job, is_writer_first)
    job.close(), sync(logs, wandb)
    points = wandb.run.points()
    assert [point for point in points if point[0] != "trainer/global_step"] == expected
    assert [row["trainer/global_step"] for row in wandb.run.rows] == list(range(7))


def test_the_two_copies_of_a_recovered_value_share_a_row(logs, wandb):
    job = Job(logs, wandb)
    for step in range(7):
        job.scalar("lr", 0.1, step), job.wandb_log({"lr": 0.1}, step)
    job.sync_once().client.upload(3)
    job.kill(), sync(logs, wandb)
    assert wandb.run.points() == [("lr", step, pytest.approx(0.1)) for step in range(7)]


def test_a_stream_that_was_found_in_the_folder_before_it_was_added_to_the_uploader(logs, wandb):
    second = Job(logs).train(range(3)).flush()
    first = Job(logs, wandb, resume="allow").drain()
    first.uploader.add_stream(second._live)
    second.train(range(3, 6)).close(), first.close()
    assert wandb.run.points() == losses(range(6))


def test_exclude_and_rename_apply_to_the_scripts_keys_too(logs, wandb):
    job = Job(logs, wandb, exclude=["*-time"], rename={"lm loss": "loss"})
    job.journal(kinds.Definitions({"lm loss": {"step_metric": "global_step"}}))
    job.scalar("lm loss", 0.5, 1), job.wandb_log({"lm loss": 0.5, "step-time": 3, "own": 1}, 1)
    job.wandb_log({"step-time": 3}, 2), job.close()
    assert wandb.run.points() == [("loss", 1, 0.5), ("own", 1, 1)]
    assert (job.counts.stats("closed", 0, 0, False)["pending"], "lm loss" in wandb.run.axes) == (
        0,
        False,
    )


def test_no_row_overtakes_the_definitions_and_config_that_came_before_it(logs, wandb):
    job = Job(logs, wandb)
    connect = job.client.connect

    def log_and_connect(request):
        """The uploader has just looked at the journal, and has yet to read its points."""
        job.journal(kinds.Definitions({"val/*": {"step_metric": "epoch"}}))
        job.journal(kinds.Config({"lr": 0.1}))
        job.train(range(2)).flush()
        return connect(request)

    job.client.connect = log_and_connect
    assert len(job.sync_once().client.in_flight) == 1
    assert (wandb.run.axes.get("val/*"), wandb.run.config) == ("epoch", {"lr": 0.1})
    job.close()


def test_a_dump_of_arguments_as_json_becomes_config_keys(logs, wandb):
    job = Job(logs, wandb)
    job.text("args", '{\n "learning_rate": 5e-05,\n "hub_token": "abc", "seed": 1\n}', 0)
    job.text("model_config", '{"layers": 2, "seed": 7}', 0), job.text("ds", '{"a": 1}', 0)
    job.train([1]).close()
    expected = {"learning_rate": 5e-05, "hub_token": "[redacted]", "seed": 1, "layers": 2}
    assert wandb.run.config == expected | {"ds": '{"a": 1}'}
