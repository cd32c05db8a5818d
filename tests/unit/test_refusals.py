"""Uploads that the server refuses for good."""

import pytest
from jobs import Job, command, losses, statuses, sync

from tbshim._upload import uploader
from tbshim._upload.client import UploadRefused, UploadStopped


@pytest.fixture(autouse=True)
def prompt_uploads(wandb):
    wandb.uploads_at_each_count = True


@pytest.mark.parametrize("bad", [[0], [37], [99], [5, 6], [10, 60, 61]])
@pytest.mark.parametrize("how", ["live", "sync"])
def test_a_refused_row_is_found_and_the_rest_arrives(how, bad, logs, wandb, capsys):
    wandb.refuses = lambda row: row["global_step"] in bad
    if how == "live":
        reporter = Job(logs, wandb).train(range(100)).close().reporter
    else:
        Job(logs).train(range(100)).close()
        reporter = sync(logs, wandb, fails=True).reporter
    assert wandb.run.points() == losses(step for step in range(100) if step not in bad)
    assert reporter.said() == [
        f"W&B refuses the row of step {step} ('loss'); the rest goes on" for step in bad
    ]
    starts = wandb.run.starts
    assert starts <= 10 * len(bad)
    for server in (None, wandb):
        (run,) = statuses(logs, server)
        assert (run.points, run.missing, run.refused) == (100, 0, len(bad))
    assert command(capsys, "status", logs)[0] == 1
    sync(logs, wandb)
    assert wandb.run.starts == starts


def test_a_server_that_refuses_every_row_for_a_while_costs_none(logs, wandb):
    wandb.refuses = lambda row: wandb.run.starts < 20
    job = Job(logs, wandb).train(range(30)).drain().confirm().drain().close()
    assert sorted(wandb.run.points()) == losses(range(30))
    assert len(job.reporter.said()) == len(job.reporter.said("has refused an upload")) == 1


def test_a_server_that_refuses_every_row_leaves_them_missing(logs, wandb):
    wandb.refuses = lambda row: True
    with pytest.raises(UploadStopped):
        Job(logs, wandb).train(range(30)).close()
    (run,) = statuses(logs)
    assert (run.missing, run.refused) == (30, 0)
    assert "400 Bad Request" in run.health.last_error


def test_the_pause_after_a_refusal_grows_to_minutes(logs, wandb, monkeypatch):
    monkeypatch.setattr(uploader, "_PAUSES_AFTER_REFUSALS", (1, 60, 600))
    job, pauses = Job(logs, wandb).train(range(3)), []
    monkeypatch.setattr(job.signals.shutdown, "wait", pauses.append)
    wandb.faults = [("log", UploadRefused("402"))] * 4
    job.deliver()
    wandb.faults = [("log", UploadRefused("402"))]
    job.train([3]).deliver().close()
    assert (pauses, wandb.run.points()) == ([1, 60, 600, 600, 1], losses(range(4)))
