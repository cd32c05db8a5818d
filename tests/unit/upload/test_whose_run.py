"""Jobs in one folder: a live upload and a later sync give the same runs, names and statuses."""

import json
import os
import shutil

import pytest
from in_memory import MemoryWandb
from jobs import Job, LiveJob, losses, rebuild, status, sync, wait_until, write_plain_file

from tbshim._folder import record_kinds as kinds
from tbshim._runs import run_lease
from tbshim._settings.defaults import default_run_name


@pytest.fixture(params=["live", "synced"])
def start(request, logs, wandb):
    """Start a job, which logs its arguments as Megatron does."""

    def start(arguments=None, **settings):
        job = Job(logs, wandb if request.param == "live" else None, **settings)
        job.journal(kinds.Arguments({"iteration": 0, "lr": 1} | (arguments or {})))
        return job

    return start


def evaluate(job, steps, exit_code=0):
    for step in steps:
        job.scalar("eval", step / 4, step)
    return job.close(exit_code)


def runs(logs, wandb):
    sync(logs, wandb)
    held = [
        (r.labels["name"], r.config.get("lr"), r.exit_code, r.points()) for r in wandb.runs.values()
    ]
    return sorted(held, key=lambda run: run[:2])


def test_an_evaluation_after_a_crash_only_adds_its_point(start, logs, wandb):
    start(name="a", config={"lr": 1}).train(range(9)).close(3)
    evaluate(start({"lr": 5}, name="eval", job_type="eval", config={"lr": 5, "shots": 2}), [8])
    assert runs(logs, wandb) == [("a", 1, 3, losses(range(9)) + losses([8], "eval"))]
    assert (wandb.run.labels, wandb.run.config["shots"]) == ({"name": "a"}, 2)
    assert status(logs) == [("failed", 10, 0)]


def test_an_evaluator_that_crashes_fails_nothing(start, logs, wandb):
    start(name="a").train(range(9)).close()
    evaluate(start(name="eval"), [8], exit_code=1), start(name="eval").close(1)
    assert [run[:3] for run in runs(logs, wandb)] == [("a", 1, 0)]


@pytest.mark.parametrize("name", ["a", None])
def test_an_evaluator_may_come_first(name, start, logs, wandb):
    evaluate(start(name="eval", config={"lr": 5}), [0])
    start(config={"lr": 1}, **{"name": name} if name else {}).train(range(9)).close(3)
    assert [run[:3] for run in runs(logs, wandb)] == [(name or "logs", 1, 3)]


def test_an_evaluator_in_another_project_splits_nothing(start, logs, wandb):
    start(name="a", project="p").train(range(5)).close()
    evaluate(start(name="eval", project="q"), [4])
    start({"iteration": 5}, name="a", project="p").train(range(5, 9)).close()
    assert [run[3] for run in runs(logs, wandb)] == [losses(range(9)), losses([4], "eval")]


@pytest.mark.parametrize("change", [{"name": "b"}, {"name": "a", "config": {"lr": 2}}])
def test_a_second_experiment_gets_a_run_and_each_restart_its_own(change, start, logs, wandb):
    first = {"name": "a", "config": {"lr": 1}}
    start(**first).train(range(5)).close()
    second = start(**first | change).train(range(3)).close(1)
    start({"iteration": 3}, **first | change).train([3, 4, 5]).close()
    start({"iteration": 5}, **first).train([5, 6]).close(2)
    other = (change["name"], change.get("config", first["config"])["lr"], 0, losses(range(6)))
    assert runs(logs, wandb) == [("a", 1, 2, losses(range(7))), other]
    if second.uploader:
        (warning,) = second.reporter.warned()
        assert "since it logs from the first step again" in warning


def two_experiments(start, role):
    """`b` is the later one, though an evaluator has joined `a` since."""
    start(name="a").train(range(5)).close()
    start(name="b").train(range(3)).close()
    assert not evaluate(start(name="a", role=role), [4]).reporter.warned()


@pytest.mark.parametrize("role", ["evaluator", None])
@pytest.mark.parametrize("name", [{}, {"name": "misspelt"}])
def test_an_evaluator_does_not_make_its_experiment_the_latest(role, name, start, logs, wandb):
    two_experiments(start, role)
    evaluator = evaluate(start(role=role, **name), [2])
    assert [run[3] for run in runs(logs, wandb)] == [
        losses(range(5)) + losses([4], "eval"),
        losses(range(3)) + losses([2], "eval"),
    ]
    if evaluator.uploader:
        (warning,) = evaluator.reporter.warned()
        assert f"joins the latest, {evaluator.run_id}" in warning


def test_a_restart_makes_its_experiment_the_latest(start, logs, wandb):
    two_experiments(start, "evaluator")
    start(name="a").train([5]).close()
    evaluate(start(name="b", role="evaluator"), [2])
    evaluate(start(role="evaluator"), [5])
    assert ("eval", 5, 1.25) in runs(logs, wandb)[0][3]


def test_a_rebuild_takes_the_experiment_that_was_trained_last(start, logs, wandb):
    two_experiments(start, "evaluator")
    assert rebuild(logs, wandb).points() == losses(range(3))


def test_another_librarys_file_joins_the_experiment_that_was_trained_last(start, logs, wandb):
    two_experiments(start, "evaluator")
    write_plain_file(logs, [3])
    assert runs(logs, wandb)[1][3] == losses(range(4))


@pytest.mark.parametrize(
    ("arguments", "steps", "exit_code"),
    [({}, range(4), 0), ({"iteration": 2, "load": "b"}, [2, 3], 0), ({"iteration": 3}, [], 1)],
    ids=["crashed before a checkpoint", "another checkpoint", "crashes before its first scalar"],
)
def test_restarts_that_keep_the_run(arguments, steps, exit_code, start, logs, wandb):
    start({"load": "a"}, name="a").train(range(3)).close(1 - exit_code)
    is_requeued = 0 in steps
    start({"load": "a"} | arguments, name="a", is_restart=is_requeued).train(steps).close(exit_code)
    assert runs(logs, wandb) == [("a", 1, exit_code, losses(range(3)) + losses(steps))]


@pytest.mark.parametrize("first_step", [0, 9])
@pytest.mark.parametrize("is_synced_first", [False, True])
def test_an_old_experiment_stays_out_if_the_job_starts_over(
    first_step, is_synced_first, start, logs, wandb
):
    write_plain_file(logs, range(9))
    sync(logs, wandb) if is_synced_first else None
    start(name="new").train([first_step, first_step + 1]).close()
    expected = [losses(range(11))] if first_step else [losses(range(9)), losses(range(2))]
    assert sorted(sorted(run[3]) for run in runs(logs, wandb)) == sorted(expected)


def test_an_old_experiment_stays_out_of_a_run_that_the_script_has_started(logs, wandb):
    write_plain_file(logs, range(9))
    Job(logs, wandb, run_id="theirs", home=".").train(range(2)).close(), sync(logs, wandb)
    assert [run.points() for run in wandb.runs.values()] == [losses(range(2)), losses(range(9))]


@pytest.mark.parametrize("given", [{"run_id": "abc", "resume": "must"}, {"resume": "allow"}])
def test_what_the_user_gives_decides_in_a_copy_too(given, logs, tmp_path, wandb):
    Job(logs, wandb, run_id="abc").train(range(3)).close()
    Job(shutil.copytree(logs, tmp_path / "copy"), wandb, name="b", **given).train([0]).close()
    assert (list(wandb.runs), len(wandb.run.rows)) == (["abc"], 4)


def test_a_clock_that_is_behind_changes_nothing(logs, wandb):
    Job(logs, wandb).train(range(9)).close()
    restart = Job(logs, wandb, machine=wandb.machine(host="other", skew=-120))
    restart.scalar("loss", 7.0, 5), restart.close(3)
    assert (wandb.run.exit_code, status(logs)[0][0]) == (3, "failed")
    assert rebuild(logs, wandb).points() == [*losses(range(5)), ("loss", 5, 7.0)]


def test_an_evaluator_without_a_role_waits_for_a_minute(logs, wandb):
    Job(logs, wandb, name="a").train(range(9)).close()
    evaluator = Job(logs, wandb, name="eval")
    evaluator.scalar("eval", 1.0, 8)
    has_run = []
    for seconds in (100, 0, 59, 2):
        wandb.clock.advance(seconds)
        evaluator.try_to_lead(), evaluator.flush()
        has_run.append(evaluator.uploader is not None)
    assert has_run == [False, False, False, True]
    evaluator.close()


def test_later_ranks_of_a_launch_read_no_other_journal(logs, wandb, monkeypatch):
    Job(logs, name="old").train(range(9)).close(), sync(logs, wandb)
    ranks = [Job(logs, name="new", launch="l", rank=rank) for rank in range(3)]
    ranks[0].train([0, 1]).close(), sync(logs, wandb)
    monkeypatch.setattr("tbshim._upload.run_choice.read_jobs", None)
    for rank, job in enumerate(ranks[1:], start=1):
        job.scalar(f"rank{rank}", 1.0, 5), job.close(rank % 2)
    sync(logs, wandb)
    assert [(len(run.points()), run.exit_code) for run in wandb.runs.values()] == [(9, 0), (4, 1)]
    assert json.loads((logs / "tbshim.json").read_text())["runs"][1]["name"] == "new"


@pytest.mark.parametrize("exit_code", [0, 3])
def test_an_evaluator_in_another_folder_leaves_name_and_status_alone(exit_code, logs, wandb):
    Job(logs / "a", wandb, run_id="abc", name="a", config={"lr": 1}).train(range(9)).close(
        exit_code
    )
    evaluator = Job(logs / "b", wandb, run_id="abc", name="eval", config={"lr": 5})
    evaluate(evaluator, [8], exit_code=1 - bool(exit_code))
    assert (wandb.run.labels, wandb.run.config) == ({"name": "a"}, {"lr": 1})
    assert bool(wandb.run.exit_code) == bool(exit_code)


def test_an_evaluator_that_cannot_reach_the_leader_waits(logs, tmp_path, monkeypatch):
    wandb = MemoryWandb(is_real_time=True)
    wandb.uploads_at_once = True
    trainer = LiveJob(logs, wandb, run_id="abc").log("loss", range(9))
    wait_until(lambda: len(wandb.shown(wandb.run)) == 9)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "container"))
    run_lease._ids_in_use.clear()  # as in another process
    evaluator = LiveJob(tmp_path / "eval", wandb, run_id="abc").log("eval", [8]).close()
    assert (wandb.run.starts, len(evaluator.reporter.warned("cannot be reached"))) == (1, 2)
    assert [run[2] for run in status(tmp_path / "eval")] == [1]
    sync(tmp_path / "eval", wandb, fails=True)
    trainer.log("loss", [9]).close(), sync(tmp_path / "eval", wandb)
    assert wandb.run.points() == losses(range(10)) + losses([8], "eval")


def test_a_first_sample_that_differs_makes_no_other_experiment(logs, wandb):
    for attempt in range(2):
        job = Job(logs, wandb)
        for step in [0, 1, 2] * 2:  # so the steps cannot tell
            job.text("sample", f"text {attempt}.{step}", step)
        job.train([0, 1, 2] * 2)
        job.close(1)
    assert len(wandb.runs) == 1


def test_a_script_that_is_run_again_gets_another_run(start, logs, wandb):
    start().train(range(5)).close(1), start().train(range(3)).close()
    assert sorted(run[2:] for run in runs(logs, wandb)) == [
        (0, losses(range(3))),
        (1, losses(range(5))),
    ]


def test_a_job_with_more_steps_only_adds_its_points(start, logs, wandb):
    start(name="a").train(range(30)).kill()
    evaluate(start({"lr": 5}, name="eval"), range(100))
    assert [(*run[:3], len(run[3])) for run in runs(logs, wandb)] == [("a", 1, 1, 130)]


def test_lightning_logs_a_scalar_before_its_settings(logs, wandb):
    def fit(lr, steps):
        job = Job(logs, wandb)
        job.scalar("hp_metric", -1, 0), job.sync_once(), wandb.clock.advance(600)
        job.journal(kinds.Hparams({"lr": lr})), job.sync_once(), wandb.clock.advance(600)
        return job.sync_once().train(steps).close().run_id

    first, second = fit(0.1, range(5)), fit(0.01, range(3))
    assert (fit(0.1, [5, 6]), fit(0.01, [3, 4])) == (first, second)
    assert [wandb.runs[run_id].config["lr"] for run_id in (first, second)] == [0.1, 0.01]


def test_hparams_yaml_is_the_config_unless_an_earlier_job_has_written_it(logs, wandb):
    logs.mkdir()
    (logs / "hparams.yaml").write_text("lr: 0.1\npassword: made-up")
    os.utime(logs / "hparams.yaml", (1, 1))
    for _ in range(2):
        Job(logs, wandb).train(range(3)).close()
    assert [run.config for run in wandb.runs.values()] == [
        {"lr": 0.1, "password": "[redacted]"},
        {},
    ]


def test_one_warning_names_what_a_restart_changes(logs, wandb):
    Job(logs, wandb, name="a", config={"lr": 1, "same": 1}).train(range(5)).close()
    restart = Job(logs, wandb, name="b", config={"lr": 2, "same": 1}).train([5, 6]).close()
    (warning,) = restart.reporter.warned()
    assert warning.endswith("changes its name from 'a' to 'b', lr from 1 to 2")


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize(("lr", "count"), [(1, 1), (2, 2)])
def test_a_loss_by_batch_number(lr, count, is_slow, start, logs, wandb):
    def fit(lr, epochs):
        job = start({"lr": lr})
        for epoch in epochs:
            for tag, step in [
                *(("batch_loss", batch) for batch in range(3)),
                ("epoch_loss", epoch),
            ]:
                job.scalar(tag, float(epoch), step)
                job.sync_once() if is_slow else None
        return job.close()

    assert not [job for job in (fit(1, range(6)), fit(lr, [6, 7])) if job.reporter.warned("back")]
    assert len(runs(logs, wandb)) == count
    assert len(rebuild(logs, wandb).points()) == (32 if count == 1 else 8)


def test_two_experiments_that_start_together(logs, wandb):
    first, second = Job(logs, wandb), Job(logs, wandb)
    for steps in ([0], [1, 2]):
        first.train(steps).flush(), second.train(steps).sync_once()
    first.close(), second.close(), sync(logs, wandb)
    assert [run.points() for run in wandb.runs.values()] == [losses(range(3))] * 2


def test_the_ranks_of_a_launch_follow_the_one_with_the_loss(logs, wandb):
    Job(logs).train(range(5)).close()
    evaluate(Job(logs, launch="l", rank=0), [0, 1])
    Job(logs, launch="l", rank=1).train(range(2)).close()
    assert sorted(len(run[3]) for run in runs(logs, wandb)) == [4, 5]


@pytest.mark.parametrize("is_follower", [False, True])
@pytest.mark.parametrize("steps", [range(3), range(9, 12)], ids=["starts over", "goes on"])
def test_a_job_that_takes_long_to_its_first_loss(steps, is_follower, logs):
    wandb = MemoryWandb(is_real_time=True)
    wandb.uploads_at_once = True
    first = LiveJob(logs, wandb, name="a").log("loss", range(9))
    old = wandb.run
    first if is_follower else first.close()
    second = LiveJob(logs, wandb, name="b").log("memory", range(4))
    wandb.let_time_fly_until(lambda: len(old.points()) == 13)
    assert old.labels["name"] == "a"
    second.log("loss", steps).close(), first.close() if is_follower else None
    sync(logs, wandb)
    held = [(run.labels["name"], sorted(run.points())) for run in wandb.runs.values()]
    memory = losses(range(4), "memory")
    if 0 in steps:
        assert held == [("a", losses(range(9)) + memory), ("b", losses(steps) + memory)]
    else:
        assert held == [("b", losses(range(12)) + memory)]


def test_folders_with_one_id_are_rebuilt_as_one_run(tmp_path, wandb):
    out = tmp_path / "out"
    old = Job(out / "monday", wandb, run_id="abc").train(range(9)).close().run_id
    restart = Job(out / "friday", wandb, run_id="abc")
    restart.scalar("loss", 7.0, 5), restart.close()
    new = rebuild(out, wandb)
    assert new.points() == [*losses(range(5)), ("loss", 5, 7.0)]
    sync(out, wandb)
    assert (len(wandb.runs), len(wandb.runs[old].rows), status(out)) == (
        2,
        10,
        [("finished", 6, 0)],
    )


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("runs/small/train", "small/train"),
        ("small/tensorboard/Val", "small/Val"),
        ("project/runs/train", "train"),
        ("runs/latest", "run_2"),
        ("runs/latest/train", "run_2/train"),
    ],
)
def test_a_default_name_says_which_experiment(folder, name, tmp_path):
    (tmp_path / "runs/run_2").mkdir(parents=True)
    (tmp_path / "runs/latest").symlink_to("run_2")
    assert default_run_name(tmp_path / folder) == name


def test_a_sync_names_no_run_after_a_link(tmp_path, wandb):
    write_plain_file(tmp_path / "runs/run_2", range(3))
    (tmp_path / "runs/latest").symlink_to("run_2")
    sync(tmp_path / "runs", wandb)
    assert wandb.run.labels["name"] == "run_2"
