"""`tbshim rebuild`: a new run without the points that a restart has replaced."""

import random
import re
import shutil
import sys
import types

import pytest
from in_memory import MemoryWandb
from jobs import (
    Job,
    LiveJob,
    command,
    losses,
    rebuild,
    scalar_event,
    status,
    sync,
    write_plain_file,
)
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from tbshim._cli import output
from tbshim._cli.output import CommandFailed
from tbshim._folder import record_kinds as kinds
from tbshim._runs.run_record import SyncOverrides

AXES = {"* vs samples": "samples"}


def train(job, steps, value):
    for step in steps:
        job.scalar("loss", value, step), job.scalar("loss vs samples", value, 8 * step)
        job.wandb_log({"theirs": value}, step), job.wandb_log({"stepless": value + step})
        if step % 5 == 0:
            job.scalar("validation", value, step)
        job.journal(kinds.Send()) if step % 3 == 0 else None
    return job


def series(run, name):
    return [(x, value) for own, x, value in run.points() if own == name]


@pytest.fixture
def gone_back(logs, wandb):
    """Steps 1 to 20 have the value 1; after a restart, 11 to 14 have the value 2."""
    first = train(
        Job(logs, wandb, axes=AXES, name="n", config={"lr": 1}, tags=["t"]), range(1, 21), 1.0
    )
    (
        first.journal(kinds.SummaryChange(values={"best": 1})),
        first.journal(kinds.AlertCall(title="a", text="", level="INFO")),
    )
    first.kill()

    def restart(purges=False):
        job = Job(logs, wandb, axes=AXES, group="g")
        job.purge(11) if purges else None
        train(job, range(11, 15), 2.0).journal(kinds.SummaryChange(values={"best": 2}))
        return job.close()

    return restart


@pytest.mark.parametrize("purges", [False, True])
def test_later_points_replace_earlier_ones(purges, gone_back, logs, wandb):
    (warning,) = gone_back(purges).reporter.warned("gone back")
    assert ("step 11" in warning, warning.endswith(f"tbshim rebuild {logs}")) == (True, True)
    old, rows_before = wandb.run, list(wandb.run.rows)
    new = rebuild(logs, wandb)
    kept = [(step, 1 + (step > 10)) for step in range(1, 15)]
    assert series(new, "loss") == series(new, "theirs") == kept
    assert series(new, "loss vs samples") == [(8 * step, value) for step, value in kept]
    assert series(new, "stepless") == [(step, step + value) for step, value in kept]
    assert series(new, "validation") == [(step, 1) for step in (5, 10)]
    assert all(row["_step"] == row["global_step"] for row in new.rows)
    assert (new.labels, new.config) == ({"name": "n", "tags": ["t"], "group": "g"}, {"lr": 1})
    assert (new.summary["best"], new.alerts, new.exit_code, old.rows) == (2, [], 0, rows_before)
    assert status(logs) == status(logs, wandb) == [("finished", len(new.points()), 0)]


def test_restarts_and_syncs_continue_the_new_run(gone_back, logs, wandb):
    old_id = gone_back().run_id
    rows_before, new = (
        list(wandb.run.rows),
        rebuild(logs, wandb, overrides=SyncOverrides(name="new")),
    )
    for named in ({}, {"run_id": old_id}):
        step = len(series(new, "loss")) + 1
        assert not Job(logs, wandb, **named).train([step]).close().reporter.warned()
    Job(logs).train([17]).close(), sync(logs, wandb), sync(logs, wandb, verifies=True)
    assert [x for x, _ in series(new, "loss")] == list(range(1, 18))
    assert (len(wandb.runs), wandb.runs[old_id].rows, new.labels["name"]) == (2, rows_before, "new")


def test_a_copy_or_a_hole_of_a_rebuilt_run_gets_no_dropped_point(gone_back, logs, tmp_path, wandb):
    gone_back()
    new = rebuild(logs, wandb)
    whole = sorted(new.points())
    del new.rows[8:12]
    sync(logs, wandb), Job(shutil.copytree(logs, tmp_path / "copy"), wandb).close()
    assert [sorted(run.points()) for run in list(wandb.runs.values())[1:]] == [whole] * 2


def test_all_branches_keeps_everything(gone_back, logs, wandb):
    gone_back()
    old = wandb.run
    assert sorted(rebuild(logs, wandb, keeps_all_branches=True).points()) == sorted(old.points())


@pytest.mark.parametrize(
    ("batches", "then"), [(1, "rebuild"), (90, "rebuild"), (40, "sync"), (40, "restart")]
)
def test_an_interrupted_rebuild_continues(batches, then, gone_back, logs, tmp_path, wandb):
    gone_back(purges=True)
    expected = rebuild(shutil.copytree(logs, tmp_path / "copy"), wandb).points()
    new = rebuild(logs, wandb, stop_after=batches)
    assert len(new.points()) < len(expected)
    {"rebuild": rebuild, "sync": sync, "restart": lambda *how: Job(*how).close()}[then](logs, wandb)
    assert (new.points(), len(wandb.runs)) == (expected, 3)
    assert rebuild(logs, wandb) is not new


def test_it_fixes_a_project_a_deleted_run_and_tags_that_were_left_out(logs, wandb):
    job = Job(logs, wandb, project="wrong", exclude=["loss", "noise"])
    job.train([1]).scalar("noise", 1.0, 1), job.scalar("rate vs samples", 1.0, 8), job.close()
    wandb.deleted.add(job.run_id)
    overrides = SyncOverrides(
        exclude=["noise"], exclude_only_these=True, rename={"loss": "train/loss"}
    )
    new = rebuild(logs, wandb, project="right", axes=AXES, overrides=overrides)
    assert (new.project, new.labels["name"]) == ("right", "logs")
    assert new.points() == [("train/loss", 1, 0.25), ("rate vs samples", 8, 1)]


def test_the_runs_that_a_folder_once_got_become_one_with_a_row_for_each_step(logs, wandb):
    Job(logs, wandb).train(range(100)).close()
    evaluator = Job(logs, wandb, resume="never")
    evaluator.scalar("eval", 1.0, 30), evaluator.scalar("eval", 2.0, 60), evaluator.close()
    write_plain_file(logs, [scalar_event("torch", 3, 45)], "a")
    write_plain_file(logs, [scalar_event("other", 3, 15)], "b")
    new = rebuild(logs, wandb)
    assert [row["_step"] for row in new.rows] == list(range(100))
    others = [("other", 15, 3), ("eval", 30, 1), ("torch", 45, 3), ("eval", 60, 2)]
    assert [point for point in new.points() if point[0] != "loss"] == others
    assert len(status(logs)) == 1


def test_a_live_run_is_refused(logs, wandb):
    job = Job(logs, wandb).train([1]).sync_once()
    with pytest.raises(CommandFailed, match="is live: this process is writing"):
        rebuild(logs, wandb)
    assert (job.close().run_id,) == tuple(wandb.runs)


def test_a_dry_run_counts_and_writes_nothing(gone_back, logs, capsys):
    gone_back()
    before = {path: path.read_bytes() for path in logs.iterdir()}
    exit_code, text = command(capsys, "rebuild", logs, "--dry-run", "--exclude", "valid*")
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert exit_code == 0
    assert {"loss 14 10", "validation 0 2 left out of W&B", "in all 56 42"} <= set(lines)
    assert {path: path.read_bytes() for path in logs.iterdir()} == before


def test_a_parent_of_several_runs_is_refused(logs, capsys):
    write_plain_file(logs / "a", [1]), write_plain_file(logs / "b", [1])
    exit_code, text = command(capsys, "rebuild", logs)
    assert (exit_code, "holds 2 runs; name the folder of one" in text) == (1, True)


def test_only_a_restart_gets_a_warning_for_going_back(logs, wandb):
    assert not Job(logs, wandb).train([1, 2, 2]).close().reporter.warned()
    evaluator = Job(logs, wandb)
    evaluator.scalar("eval", 1.0, 0)
    assert not evaluator.close().reporter.warned()
    assert not Job(logs, wandb).train([3, 4, 9, 5, 9]).close().reporter.warned()
    job = Job(logs, wandb).train([4, 5]).sync_once().train([3]).close()
    assert len(job.reporter.warned()) == len(job.reporter.warned("gone back to step 4")) == 1


def test_a_writer_that_is_closed_before_its_start_is_recorded_still_warns(logs, wandb):
    Job(logs, wandb).train(range(9)).close()
    job = Job(logs, wandb).train([4])
    job.journal(kinds.End(exit_code=0, time=job.stream.spec.settings.time - 0.001))
    job.sync_once()._leader.sync_once()
    assert len(job.close().reporter.warned("gone back to step 4")) == 1


def evaluate(logs, steps, wandb=None):
    job = Job(logs, wandb)
    for step in steps:
        job.scalar("eval", 1.0, step)
    return job.close()


def test_an_evaluator_may_take_checkpoints_in_any_order_without_a_warning(logs, wandb):
    Job(logs, wandb).train(range(40)).close()
    assert not evaluate(logs, [30, 20], wandb).reporter.warned()
    assert not evaluate(logs, [10], wandb).reporter.warned()


@pytest.mark.parametrize(("first_step", "count"), [(20, 1), (40, 0)])
def test_an_evaluator_that_uploads_warns_for_the_trainer(first_step, count, logs):
    wandb = MemoryWandb(is_real_time=True)
    Job(logs, wandb).train(range(40)).close()
    evaluator = Job(logs, wandb, role="evaluator")
    evaluator.scalar("eval", 1.0, 30)
    trainer = LiveJob(logs, wandb).log("loss", [first_step, first_step + 1])
    warned = evaluator.close().reporter.warned()
    trainer.close()
    assert [line.split(",")[0] for line in warned] == ["training has gone back to step 20"] * count


def test_an_evaluators_points_go_only_where_training_goes_back(logs, wandb):
    Job(logs).train(range(40)).close()
    evaluate(logs, [30, 20]), evaluate(logs, [10])
    assert sorted(series(rebuild(logs, wandb), "eval")) == [(10, 1), (20, 1), (30, 1)]
    Job(logs).train([25, 26]).close()
    assert sorted(series(rebuild(logs, wandb), "eval")) == [(10, 1), (20, 1)]


def test_what_a_live_evaluator_logs_after_the_restart_stays(logs, wandb):
    Job(logs).train(range(40)).close()
    evaluator = Job(logs)
    evaluator.scalar("eval", 1.0, 30), evaluator.flush()
    Job(logs).train(range(25, 40)).close()
    evaluator.scalar("eval", 2.0, 30), evaluator.close()
    assert series(rebuild(logs, wandb), "eval") == [(30, 2)]


def test_several_values_of_a_tag_at_one_step_all_stay(logs, wandb):
    job = Job(logs).train(range(5))
    [job.scalar("validation", value, 4) for value in (1.0, 2.0, 3.0)], job.close()
    assert series(rebuild(logs, wandb), "validation") == [(4, 1), (4, 2), (4, 3)]


def test_only_the_last_experiment_is_rebuilt_from_all_its_runs(logs, wandb):
    first = Job(logs, wandb, name="a").train(range(9)).close().run_id
    Job(logs, wandb, name="b").train(range(5)).close()
    Job(logs, wandb, name="b", config={"load": 1}, resume="never").train([4, 5]).close()
    new = rebuild(logs, wandb)
    assert (new.labels["name"], new.points(), len(status(logs))) == ("b", losses(range(6)), 2)
    assert Job(logs, wandb, name="a").train([9]).close().run_id == first


@pytest.mark.parametrize("seed", range(8))
def test_any_history_gives_what_the_rule_gives(seed, logs, wandb):
    rng, shown, value, reached = random.Random(seed), [], 0.0, -1
    is_plain = seed % 2
    for attempt in range(rng.randrange(1, 5)):
        # Going back to the run's very first steps would be a counter that restarts.
        step, calls, own = rng.randrange(10, 30) if attempt else 0, [], []
        purge = step if rng.random() < 0.3 else None
        shown = [p for p in shown if p[1] < step or (purge is None and step > reached)]
        for index in range(rng.randrange(3, 30)):
            for tag in "a" + "b" * (index % 3 == 2):
                calls.append(point := (tag, step, value := value + 1))
                own = (
                    [p for p in own if p[0] != tag or p[1] < step] if has_gone_back(calls) else own
                )
                own.append(point)
            reached = max(reached, step)
            step += rng.choices([1, 3, -5], [9, 1, step > 15])[0]
        shown += own
        if is_plain:
            start = Event(step=purge, session_log=SessionLog(status=SessionLog.START))
            events = [scalar_event(tag, value, step) for tag, step, value in calls]
            write_plain_file(logs, [start] * (purge is not None) + events, str(attempt))
        else:
            job = Job(logs)
            job.purge(purge) if purge is not None else None
            [job.scalar(tag, value, step) for tag, step, value in calls]
            job.close()
    rebuild(logs, wandb, stop_after=rng.randrange(1, 6)), sync(logs, wandb)
    assert sorted(wandb.run.points()) == sorted(shown)


def has_gone_back(calls):
    steps = [step for tag, step, _ in calls if tag == calls[-1][0]]
    return len(steps) > 1 and steps[-1] < steps[-2]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_has_a_rate_and_the_time_left(is_terminal, capsys, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(output, "time", types.SimpleNamespace(monotonic=lambda: clock[0]))
    shown = output.Progress("uploading", "points")
    shown.expect("a", 500), shown.advance("a", 100, is_work=False)
    for thousands, seconds in enumerate((0, 1, 19), start=1):
        clock[0] += seconds
        shown.advance("a", 50), shown.count("a", 1000 * thousands)
    shown.expect("a", 0), shown.close()
    text = capsys.readouterr().err
    lines = [line.strip() for line in text.splitlines() if line]
    middle = "uploading: 38%, 3,000 points, 150 a second, 00:33 left"
    last = "uploading: 100%, 3,000 points, 150 a second"
    if is_terminal:
        assert [re.sub(r"\|#+[\d ]*\|", ",", line) for line in lines[1:]] == [middle, last]
        assert (len(lines), lines[1].count("#") < lines[2].count("#")) == (3, True)
    else:
        assert text == f"{middle}\n{last}\n"
