"""Several writers on one folder, and one id in several folders."""

import json
import os
import threading
import time

import pytest
from in_memory import MemoryWandb
from jobs import (
    Job,
    LiveJob,
    copy_folder,
    losses,
    records,
    status,
    sync,
    wait_until,
    write_plain_file,
)

from tbshim._folder import leases
from tbshim._folder import record_kinds as kinds
from tbshim._reading import plain_files


@pytest.fixture
def wandb():
    return MemoryWandb(is_real_time=True)


@pytest.fixture(autouse=True)
def quick(wandb):
    wandb.uploads_at_once = True


def has(wandb, points):
    wandb.let_time_fly_until(lambda: wandb.runs and sorted(wandb.run.points()) == sorted(points))
    return True


def test_the_leader_uploads_a_followers_points_on_their_own_steps(logs, wandb):
    trainer = LiveJob(logs, wandb, name="train", config={"lr": 1}).log("loss", range(100, 110))
    evaluator = LiveJob(logs, wandb, name="eval", job_type="eval", config={"lr": 2, "k": 3})
    evaluator.log("eval", [10, 20])
    assert has(wandb, losses(range(100, 110)) + losses([10, 20], "eval"))
    evaluator.close()
    assert (wandb.run.starts, wandb.run.exit_code) == (1, None)
    assert evaluator.upload.status().deliveries[evaluator.own.name].is_left_to_leader
    trainer.close(), sync(logs, wandb, verifies=True)
    assert (wandb.run.labels, wandb.run.config) == ({"name": "train"}, {"lr": 1, "k": 3})
    assert status(logs) == [("finished", 12, 0)]
    assert trainer.reporter.warned() == evaluator.reporter.warned() == []


def test_a_row_that_is_ahead_of_the_trainer_does_not_wait_for_it(logs, wandb):
    trainer, evaluator = LiveJob(logs, wandb), LiveJob(logs, wandb, role="evaluator")
    trainer.wandb_log({"held": 1}, step=3), trainer.flush()
    evaluator.scalar("eval", 2.0, 900), evaluator.flush()
    wandb.let_time_fly_until(lambda: wandb.run.rows)
    assert wandb.run.points() == [("eval", 900, 2.0)]
    evaluator.close(), trainer.close()


def test_files_of_other_libraries_and_of_disabled_writers_are_uploaded_too(logs, wandb):
    write_plain_file(logs, [0])
    trainer = LiveJob(logs, wandb, exclude=["noise"]).log("own", [1])
    disabled = Job(logs).flush()
    write_plain_file(logs, [], "later")
    assert has(wandb, losses([0]) + losses([1], "own"))
    disabled.scalar("disabled", 0.5, 2), disabled.scalar("noise", 1.0, 2, subfolder="")
    disabled.journal(kinds.Send()), disabled.flush()
    write_plain_file(logs, [3, 4], "later"), write_plain_file(logs, [5])
    wandb.let_time_fly_until(
        lambda: {("loss", 3, 0.75), ("disabled", 2, 0.5)} <= set(wandb.run.points())
    )
    disabled.close(), trainer.close()
    assert len(wandb.run.points()) == 7
    assert (status(logs), sync(logs, wandb).outcomes[0].sent) == ([("finished", 7, 0)], 0)


@pytest.mark.parametrize("ending", ["close", "kill"])
def test_a_follower_takes_over_and_a_requeued_trainer_continues(ending, logs, wandb):
    first = LiveJob(logs, wandb, name="train").log("loss", range(10))
    evaluator = LiveJob(logs, wandb, name="eval").log("eval", [5])
    getattr(first, ending)()
    wait_until(lambda: evaluator.is_leader)
    second = LiveJob(logs, wandb, name="train").log("loss", range(10, 20))
    evaluator.log("eval", [10])
    assert has(wandb, losses(range(20)) + losses([5, 10], "eval"))
    second.close(), evaluator.close()
    assert (wandb.run.exit_code, wandb.run.labels) == (0, {"name": "train"})
    assert status(logs, wandb) == status(logs) == [("finished", 22, 0)]


@pytest.mark.parametrize(
    ("story", "state"),
    [
        ("T E T-fails E-ends", "failed"),
        ("T E T-dies E-ends", "killed"),
        ("E T T-fails E-ends", "failed"),
        ("T E E-fails T-ends", "finished"),
        ("T E E-dies T-ends", "finished"),
        ("T E T-dies T T-ends E-ends", "finished"),
        ("T T-ends E T T-fails E-ends", "failed"),
        ("T E E-ends T-fails E E-ends", "failed"),
        ("T T-fails T T-ends", "finished"),
        ("T R R-fails T-ends", "failed"),
        ("T R T-fails R-ends", "failed"),
    ],
)
def test_the_run_has_failed_if_the_trainer_did(story, state, logs, wandb):
    """T is the trainer, R another rank of it, and E an evaluator."""
    jobs = {}
    for event in story.split():
        who, _, what = event.partition("-")
        if not what:
            tag, steps = ("eval", [1]) if who == "E" else ("loss", range(5))
            launch = (
                {} if who == "E" else {"launch": "l", "rank": "TR".index(who), "resume": "allow"}
            )
            jobs[who] = LiveJob(logs, wandb, **launch).log(tag, steps)
        else:
            jobs[who].kill() if what == "dies" else jobs[who].close(3 * (what == "fails"))
    assert wandb.run.exit_code == {"failed": 3, "killed": 1, "finished": 0}[state]
    assert [(run[0], run[2]) for run in status(logs)] == [(state, 0)]


def test_a_leader_hands_the_run_to_one_that_needs_it(logs, wandb):
    trainer = LiveJob(logs, wandb).log("loss", range(5))
    wait_until(lambda: trainer.is_leader)
    evaluator = LiveJob(logs, wandb).log("eval", [1]).request_leadership()
    trainer.log("loss", range(5, 10))
    assert has(wandb, losses(range(10)) + losses([1], "eval"))
    assert (evaluator.is_leader, trainer.is_leader) == (True, False)
    evaluator.close()
    assert trainer.request_leadership().is_leader
    trainer.close()
    assert (status(logs), trainer.reporter.warned()) == ([("finished", 11, 0)], [])


@pytest.mark.parametrize("run_id", [None, "abc"])
def test_if_both_need_the_run_the_later_gets_its_own(run_id, logs, wandb):
    named = {"run_id": run_id} if run_id else {}
    trainer = LiveJob(logs, wandb, **named).log("loss", range(5)).request_leadership()
    evaluator = LiveJob(logs, wandb, **named).log("eval", [1])
    as_follower = losses(range(5)) + losses([1], "eval")
    assert has(wandb, as_follower)
    evaluator.request_leadership()
    wait_until(lambda: len(trainer.upload._leader.streams.journals()) == 1)  # its next poll
    evaluator.log("eval", [2]).close()
    trainer.close()
    assert wandb.runs[evaluator.run_id].points() == losses([1, 2], "eval")
    assert sorted(wandb.runs[trainer.run_id].points()) == sorted(as_follower)
    assert [missing for _, _, missing in status(logs, wandb)] == [0, 0]
    assert len(evaluator.reporter.warned("has its own W&B run")) == 1
    assert Job(logs, wandb, **named).close().run_id == trainer.run_id


def test_a_leader_that_has_lost_its_lease_is_a_follower_and_takes_it_back(logs, wandb):
    trainer = LiveJob(logs, wandb).log("loss", range(5))
    assert has(wandb, losses(range(5)))
    (lease,) = records(logs, "*.run.lease")
    theirs = json.loads(lease.read_bytes()) | {"token": "theirs", "host": "another", "beat": 600}
    lease.write_bytes(json.dumps(theirs).encode())
    trainer.upload._leader.lease._lease._verify()  # as its next heartbeat would
    trainer.log("loss", range(5, 10))
    wait_until(lambda: trainer.upload._leader is None)
    assert wandb.run.points() == losses(range(5))
    lease.unlink()
    assert has(wandb, losses(range(10)))
    assert (trainer.close().reporter.warned(), status(logs)) == ([], [("finished", 10, 0)])


def test_a_lease_that_keeps_changing_is_live_whatever_its_clock_says(logs):
    logs.mkdir()
    content = {"host": "another", "process": [1, 0], "trainer": [], "holder": "LIVE", "beat": 2}
    (lease := logs / "tbshim-a.run.lease").write_text(json.dumps(content))
    states = []
    for behind in (3600, 3598):
        os.utime(lease, (time.time() - behind,) * 2)
        states.append(leases.state_of(lease))
    assert states == [leases.LeaseState.UNDECIDED, leases.LeaseState.LIVE]


def test_a_follower_is_uploaded_though_the_search_for_files_never_ends(logs, wandb, monkeypatch):
    trainer, searching = LiveJob(logs, wandb).log("loss", [1]), threading.Event()
    assert has(wandb, losses([1]))
    monkeypatch.setattr(plain_files, "find_run_folders", lambda *_: searching.wait() and {})
    LiveJob(logs, wandb, role="evaluator").log("eval", [1]).close(), trainer.close()
    searching.set()
    assert sorted(wandb.run.points()) == losses([1], "eval") + losses([1])


def test_a_leader_that_cannot_hand_over_is_not_waited_for(logs, wandb):
    stuck = Job(logs, wandb).train([1]).flush()
    waiting = LiveJob(logs, wandb)
    waiting.command(needs_run=True)
    wandb.let_time_fly_until(lambda: waiting.is_leader)
    assert waiting.close().run_id != stuck.run_id
    stuck.kill()


@pytest.mark.parametrize(
    "own", [{"slot": "rank1"}, {"run_id": "other", "name": "b"}, {"project": "q"}]
)
def test_who_keeps_a_run_of_their_own(own, logs, wandb):
    trainer = LiveJob(logs, wandb, project="p", name="a").log("loss", range(3))
    other = LiveJob(logs, wandb, **own).log("other", [1]).close()
    trainer.close()
    assert wandb.runs[other.run_id].points() == losses([1], "other")
    assert wandb.runs[trainer.run_id].points() == losses(range(3))
    assert Job(logs, wandb, project="p", name="a").close().run_id == trainer.run_id


def test_many_ranks_give_one_run_one_start_and_one_warning(logs, wandb):
    ranks = [LiveJob(logs, wandb, launch="l", rank=rank).log("loss", [rank]) for rank in range(16)]
    assert has(wandb, losses(range(16)))
    for rank in reversed(ranks):
        rank.close()
    (warning,) = [line for rank in ranks for line in rank.reporter.warned()]
    assert ("rank=" in warning, wandb.run.starts, wandb.run.exit_code) == (True, 1, 0)


def test_an_unchanged_folder_costs_a_listing_and_no_search(logs, monkeypatch):
    (logs / "checkpoint").mkdir(parents=True)
    job = Job(logs, wandb := MemoryWandb()).train([1]).deliver()
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    wandb.clock.advance(60)
    assert set(listed) == {str(logs)}
    job.close()


def test_one_id_in_several_folders_is_sent_in_turn(logs, wandb):
    for job, name in enumerate("cab"):
        Job(logs / name, run_id="abc").train(range(10 * job, 10 * job + 10)).close(int(job < 2))
    sync(logs, wandb)
    starts = wandb.run.starts
    sync(logs, wandb)
    assert [row["_step"] for row in wandb.run.rows] == list(range(30))
    assert (wandb.run.points(), wandb.run.starts) == (losses(range(30)), starts)
    assert (wandb.run.exit_code, wandb.run.labels["name"]) == (0, "c")
    assert status(logs) == status(logs, wandb)


@pytest.mark.parametrize("is_disabled", [False, True])
def test_a_writer_elsewhere_that_names_a_live_run_joins_it(is_disabled, logs, wandb, monkeypatch):
    trainer = LiveJob(logs / "train", wandb).log("loss", range(5))
    wait_until(lambda: trainer.is_leader)
    if is_disabled:
        evaluator = Job(logs / "eval", run_id=trainer.run_id, name="eval")
        evaluator.scalar("eval", 0.25, 1), evaluator.close()
        sync(logs / "eval", wandb, fails=True)  # the leader has yet to upload it
    else:
        LiveJob(logs / "eval", wandb, run_id=trainer.run_id, name="eval").log("eval", [1]).close()
    trainer.close(), sync(logs, wandb), sync(logs / "eval", wandb)
    assert sorted(wandb.run.points()) == losses([1], "eval") + losses(range(5))
    assert (wandb.run.labels["name"], wandb.run.starts) == ("train", 1)
    assert status(logs / "eval") == [("finished", 6, 0)]


def test_rows_that_an_unseen_job_wrote_over_are_sent_again(logs, wandb):
    Job(logs, wandb, run_id="abc").train([1]).close()
    wandb.run.rows[:] = [{"_step": step, "global_step": step + 50, "theirs": 1} for step in (1, 2)]
    sync(logs, wandb), sync(logs, wandb)
    assert wandb.run.points()[2:] == losses([1])


def test_a_run_of_a_second_writer_from_an_earlier_release_keeps_its_stream(logs, wandb):
    first = Job(logs, wandb).train([1]).close().run_id
    second = Job(logs, wandb, resume="never").train([2]).close().run_id
    registry = json.loads((logs / "tbshim.json").read_text())
    registry["runs"][1]["seat"] = "main-2"
    (logs / "tbshim.json").write_text(json.dumps(registry))
    Job(logs, wandb).train([3]).close(), sync(logs, wandb)
    assert (wandb.runs[first].points(), wandb.runs[second].points()) == (
        losses([1, 3]),
        losses([2]),
    )


def test_a_job_in_a_copy_that_names_the_live_run_hands_its_points_over(logs, tmp_path, wandb):
    trainer = LiveJob(logs, wandb, run_id="abc").log("loss", range(3))
    assert has(wandb, losses(range(3)))
    copy = copy_folder(logs, tmp_path / "copy")
    assert sync(copy, wandb, fails=True).reporter.warned("a live writer is already uploading")
    LiveJob(copy, wandb, run_id="abc").log("loss", [3]).close(), trainer.close()
    assert [run.points() for run in wandb.runs.values()] == [losses(range(4))]


def test_no_row_is_sent_while_a_second_writers_stream_is_expected(logs, wandb):
    def rows_after_a_round():
        assert job.upload._worker.put(job.upload._tick).wait(30)
        return len(job.client.in_flight) + sum(len(run.rows) for run in wandb.runs.values())

    job = LiveJob(logs, wandb)
    job.command(expected_streams=2)
    assert rows_after_a_round() == 0  # so no earlier round is still running
    job.train(range(5)).flush()
    assert rows_after_a_round() == 0
    job.command(expected_streams=1)
    wait_until(lambda: rows_after_a_round() >= 4)
    job.close()
