"""The rule of docs/runs.md, as a table. No file is read."""

import itertools
import math

import pytest

from tbshim._folder.record_kinds import StreamSettings
from tbshim._folder.series import SeriesTracker
from tbshim._runs.jobs import (
    CALLED_INIT,
    READ_RUN,
    DecisionKind,
    RunJobs,
    StreamFacts,
    Urgency,
    decide_run,
)

_numbers = itertools.count()


def job(series=(), config=None, exit_code=0, is_old_format=False, **settings):
    """Return the facts of a stream that logs `series`, steps by tag, one tag after another."""
    tracker = SeriesTracker()
    for tag, steps in dict(series).items():
        tracker.add([tag] * len(steps), [1.0] * len(steps), list(steps))
    key = str(next(_numbers))
    return StreamFacts(
        key=key,
        owner=key,
        series=tracker.starts,
        main_series=tracker.main,
        settings=StreamSettings(
            default_name="logs", main_went_back_to=tracker.main_went_back_to, **settings
        ),
        read_config=lambda: config or {},
        is_old_format=is_old_format,
        exit_code=exit_code,
    )


FIRST = job(
    {"val": [0, 50], "loss": range(10, 110, 10)},
    {"lr": 1, "f": "<function f at 0x7f01>", "seed": "0x1f"},
    name="a",
    scheduler_job="7",
)
CONTINUES, ADDS_POINTS, UNDECIDED, STARTS_OVER, CALLS_INIT, DIFFERS = DecisionKind
CAN_WAIT, OVERDUE, NEEDS_RUN, HAS_ENDED = Urgency
READS_RUN = {"asked_before_any_step": READ_RUN}


@pytest.mark.parametrize(
    ("second", "urgency", "kind"),
    [
        (job({"loss": [10]}, {"lr": 1}, name="a"), CAN_WAIT, STARTS_OVER),
        (job({"loss": [0]}), CAN_WAIT, STARTS_OVER),
        (job({"loss": [100, 200]}), CAN_WAIT, STARTS_OVER),
        (job({"loss": [60, 70]}, {"lr": 2}, name="b"), CAN_WAIT, CONTINUES),
        (job({"loss": [60]}), OVERDUE, UNDECIDED),
        (job({"loss": [60]}), HAS_ENDED, CONTINUES),
        (job({"val": [0, 1]}), OVERDUE, UNDECIDED),
        (job({"score": [0]}), OVERDUE, UNDECIDED),
        (job({"score": [50]}), CAN_WAIT, UNDECIDED),
        (job({"score": [50]}), OVERDUE, ADDS_POINTS),
        (job({"score": [0, 1]}, name="b"), HAS_ENDED, CONTINUES),
        (job({"loss": [0, 1]}, role="evaluator"), CAN_WAIT, CONTINUES),
        (job({"loss": [10]}, is_restart=True, scheduler_job="7"), CAN_WAIT, CONTINUES),
        (job({"loss": [10]}, is_restart=True, scheduler_job="8"), CAN_WAIT, STARTS_OVER),
        (job(asked_before_any_step=CALLED_INIT), NEEDS_RUN, CALLS_INIT),
        (job(asked_before_any_step=CALLED_INIT, is_restart=True), NEEDS_RUN, CONTINUES),
        (job({}, {"lr": 2}, **READS_RUN), NEEDS_RUN, DIFFERS),
        (job({}, {"seed": "0x2a"}, **READS_RUN), NEEDS_RUN, DIFFERS),
        (job({}, {"new": 1, "f": "<function f at 0x7f99>"}, **READS_RUN), NEEDS_RUN, CONTINUES),
        (job({"loss": [0]}, **READS_RUN), HAS_ENDED, CONTINUES),
        (job({"loss": [60]}, {"lr": 2}), NEEDS_RUN, CONTINUES),
        (job({"loss": [10]}, is_old_format=True), HAS_ENDED, CONTINUES),
        (job({"loss": [10]}, name="b", is_old_format=True), HAS_ENDED, STARTS_OVER),
    ],
)
def test_which_run(second, urgency, kind):
    assert decide_run(second, [RunJobs([FIRST])], urgency, resumes=False).kind is kind
    assert decide_run(second, [RunJobs([FIRST])], urgency, resumes=True).kind is CONTINUES


@pytest.mark.parametrize(("lr", "kind"), [(1, CONTINUES), (2, DIFFERS)])
def test_settings_decide_where_the_main_series_restarts_within_a_job(lr, kind):
    epochs = {"batch_loss": [0, 1, 2] * 2}
    run = RunJobs([job(epochs, {"lr": 1})])
    assert decide_run(job(epochs, {"lr": lr}), [run], CAN_WAIT, False).kind is kind


def test_the_run_that_differs_least_and_of_equals_the_latest():
    runs = [RunJobs([job({"loss": range(9)}, {"lr": lr, "b": 1})]) for lr in (1, 2, 3)]
    jobs = [job({"loss": [9]}, {"lr": lr}) for lr in (1, 2, 4)]
    assert [decide_run(second, runs, HAS_ENDED, False).run for second in jobs] == [0, 1, 2]


def test_a_restart_finds_the_run_of_its_own_job():
    runs = [RunJobs([job({"loss": range(9)}, scheduler_job=job_id)]) for job_id in "78"]
    assert decide_run(job(is_restart=True, scheduler_job="7"), runs, CAN_WAIT, False).run == 0


@pytest.mark.parametrize(
    ("jobs", "main"),
    [
        ([{"lr": [0, 1], "Val_LOSS": [0, 9], "loss": range(99)}], "Val_LOSS"),
        ([{"loss-scale": [0, 1], "lossScale": [0, 1], "lm loss": [0, 1]}], "lm loss"),
        ([{"epoch": [0, 1], "once_loss": [3, 3], "reward": [0, 1], "lr": range(9)}], "reward"),
        ([{"reward": [0, 1]}, {"reward": [2], "loss": [2, 3]}], "loss"),
        ([{"reward": [0, 1]}, {"eval_loss": range(99)}], "reward"),
        ([{"loss": [0, 1]}, {"other_loss": [2, 3], "loss": [2, 3]}], "loss"),
        ([{"loss": [0]}, {"loss": [1]}, {"score": range(99)}], "loss"),
    ],
)
def test_the_main_series(jobs, main):
    assert RunJobs(map(job, jobs)).main_series == main


def training(**facts):
    return job({"loss": range(10)}, name="a", **facts)


@pytest.mark.parametrize(
    ("jobs", "trainers", "exit_code"),
    [
        ([training(exit_code=3), job({"score": range(1000)}, name="e")], [0], 3),
        ([training(), job({"score": [9]}, name="e", exit_code=3)], [0], 0),
        ([job({"score": [0]}, name="e"), training(exit_code=None)], [1], None),
        ([training(exit_code=None), job({"loss": [10]}, name="a")], [0, 1], 0),
        ([training(), job(name="a", exit_code=2)], [0, 1], 2),
        ([training(), job(name="e", exit_code=2)], [0], 0),
        ([training(exit_code=1), job(name="a")], [0], 1),
        ([training(), job({"loss": range(99)}, role="evaluator", exit_code=1)], [0], 0),
        ([job({"score": range(9)}), training(role="trainer", exit_code=1)], [1], 1),
        ([job({"score": [0, 5]}, first_curve_at=9), training(first_curve_at=8)], [0], 0),
        (
            [
                job({"score": [0, 5]}, first_curve_at=9),
                training(first_curve_at=8, has_company=True),
            ],
            [1],
            0,
        ),
        ([job(exit_code=4)], [0], 4),
    ],
)
def test_whose_run(jobs, trainers, exit_code):
    run = RunJobs(jobs)
    assert ([run.jobs.index(j) for j in run.trainers()], run.exit_code()) == (trainers, exit_code)


def test_a_launch_has_each_rank_once():
    ranks = [(0, 3), (1, 0), (1, 0), (0, 0)]
    streams = [training(launch="l", rank=rank, exit_code=code) for rank, code in ranks]
    assert [RunJobs(streams[:count]).exit_code() for count in (2, 3, 4)] == [3, 0, 0]
    assert len(RunJobs(streams).jobs) == 2


def test_batches_change_nothing():
    points = [
        (tag, value, step)
        for epoch in range(3)
        for tag, value, step in [
            *(("lr", 1.0, 3 * epoch + batch) for batch in range(3)),
            *(("batch_loss", math.nan if epoch else 1.0, batch) for batch in range(3)),
            ("epoch_loss", 1.0, epoch),
        ]
    ]
    found = []
    for size in (1, 2, 5, len(points)):
        tracker = SeriesTracker()
        for start in range(0, len(points), size):
            tracker.add(*zip(*points[start : start + size], strict=True))
        found.append(
            (tracker.main, tracker.main_went_back_to, tracker.starts, tracker.pop_not_finite())
        )
    assert found[0][:2] == ("batch_loss", 0)
    assert found == [found[0]] * 4


@pytest.mark.parametrize(("earlier", "exit_code"), [(1, 0), (3, None)])
def test_a_start_that_died_early_fails_the_run_only_if_it_came_last(earlier, exit_code):
    died = job(name="a", earlier=earlier, exit_code=None)
    assert RunJobs([training(earlier=2), died]).exit_code() == exit_code
