"""`sync --verify` goes by the rows, and leaves alone a run that lacks nothing."""

import pytest
from jobs import Job, losses, status, sync, write_plain_file


def forget_uploads(logs):
    for path in logs.glob("tbshim*"):
        if path.suffix != ".journal":
            path.unlink()


@pytest.mark.parametrize("exit_code", [0, 1])
@pytest.mark.parametrize("is_forgotten", [False, True])
def test_a_run_that_lacks_nothing_is_not_started(is_forgotten, exit_code, logs, wandb):
    Job(logs, wandb).train(range(5)).close(exit_code)
    if is_forgotten:
        forget_uploads(logs)
    sync(logs, wandb, verifies=True)
    assert (wandb.run.starts, status(logs)) == (1, [("failed" if exit_code else "finished", 5, 0)])


def test_a_killed_jobs_run_lacks_its_end(logs, wandb):
    Job(logs, wandb).train(range(5)).deliver().kill()
    sync(logs, wandb, verifies=True)
    assert (wandb.run.exit_code, wandb.run.points(wandb.run.received)) == (1, losses(range(5)))


@pytest.mark.parametrize("is_forgotten", [False, True])
@pytest.mark.parametrize("steps", [range(30), range(1005), range(0, 50_000, 50)], ids=str)
def test_rows_that_the_count_leaves_out_are_not_sent_again(steps, is_forgotten, logs, wandb):
    write_plain_file(logs, steps), sync(logs, wandb)
    wandb.uncounted = 5
    if is_forgotten:
        forget_uploads(logs)
    sync(logs, wandb, verifies=True), sync(logs, wandb)
    assert wandb.run.points(wandb.run.received) == losses(steps)


@pytest.mark.parametrize("lost", [0, 1500, 2999])
def test_a_counted_row_that_cannot_be_read_is_missing(lost, logs, wandb):
    Job(logs, wandb).train(range(3000)).close()
    wandb.lost_steps = {lost}
    assert status(logs, wandb) == [("finished", 3000, 1)]
    assert len(wandb.pages) <= 8
    assert max(page.stop for page in wandb.pages) <= 4000
    sync(logs, wandb, verifies=True), sync(logs, wandb, verifies=True)
    assert wandb.run.points(wandb.run.received) == losses([*range(3000), lost])
    assert status(logs, wandb) == [("finished", 3000, 0)]


def test_a_run_that_shows_none_of_its_rows_is_not_sent_again(logs, wandb):
    Job(logs, wandb).train(range(5)).close()
    wandb.rows_hidden = 5
    assert sync(logs, wandb, verifies=True, fails=True).reporter.warned("shows none of them")
    assert wandb.run.starts == 1


def test_the_count_is_asked_for_less_and_less_often(logs, wandb):
    wandb.lag = 19
    Job(logs, wandb).train(range(5)).close()
    assert (status(logs), wandb.counts_asked) == ([("finished", 5, 0)], 8)


def test_a_sync_asks_twice_for_each_run(tmp_path, wandb):
    for number in range(5):
        write_plain_file(tmp_path / "runs" / str(number), range(number + 1))
    sync(tmp_path / "runs", wandb)
    assert (len(wandb.runs), wandb.counts_asked, wandb.pages) == (5, 10, [])
